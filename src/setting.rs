//! Reading and checking one setting, whether it comes from the config file or through the API.

use std::{fmt, time::Duration};

use serde::{
    Deserialize, Deserializer,
    de::{DeserializeOwned, IntoDeserializer},
};

use crate::message::duration;

pub const DEFAULT_BROKER: &str = "default";

#[derive(Debug, PartialEq, thiserror::Error)]
#[error("{0}")]
pub struct ConfigError(pub String);

pub fn default_broker() -> String {
    DEFAULT_BROKER.into()
}

pub fn require(holds: bool, otherwise: impl fmt::Display) -> Result<(), ConfigError> {
    if holds { Ok(()) } else { Err(ConfigError(otherwise.to_string())) }
}

pub fn check_duration(key: impl fmt::Display, value: Duration) -> Result<(), ConfigError> {
    let range = Duration::from_millis(1)..=duration::YEAR;
    require(range.contains(&value), format_args!("{key} must be between 1ms and 1 year"))
}

/// An enum whose variants are lower case, written in any case.
pub fn any_case<'de, D: Deserializer<'de>, T: DeserializeOwned>(deserializer: D) -> Result<T, D::Error> {
    T::deserialize(String::deserialize(deserializer)?.trim().to_lowercase().into_deserializer())
}
