//! Tokens and certificates, as the config file names them.

use std::{collections::HashSet, path::PathBuf};

use serde::Deserialize;

use super::{Config, Secret, load::one_or_many};
use crate::setting::{ConfigError, default_broker, require};

#[derive(Clone, Debug, Deserialize, PartialEq)]
#[serde(deny_unknown_fields)]
pub struct Token {
    pub name: String,
    #[serde(default, deserialize_with = "one_or_many")]
    pub secrets: Vec<Secret>,
    #[serde(default, deserialize_with = "one_or_many")]
    pub secret_files: Vec<PathBuf>,
    #[serde(default, deserialize_with = "one_or_many")]
    pub secret_sha256: Vec<Secret>,
    #[serde(default)]
    pub admin: bool,
    /// Whether the token may read the metrics and the status.
    #[serde(default)]
    pub monitor: bool,
    #[serde(default)]
    pub grants: Vec<Grant>,
    /// The token's rate limit, in messages and requests a second.
    pub rate: Option<f64>,
    /// The fraction of each shared limit that the token may use.
    pub share: Option<f64>,
}

/// Rights on a set of names. Each name is a pattern, in which `*` matches any run of characters.
#[derive(Clone, Debug, Deserialize, PartialEq)]
#[serde(deny_unknown_fields)]
pub struct Grant {
    #[serde(default = "default_broker")]
    pub broker: String,
    pub queue: Option<String>,
    pub exchange: Option<String>,
    pub routing_key: Option<String>,
    pub endpoint: Option<String>,
    pub schedule: Option<String>,
    pub allow: Vec<Right>,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq)]
#[serde(try_from = "String")]
pub enum Right {
    Publish,
    Consume,
    Inspect,
    Bind,
    Manage,
    Push,
}

#[derive(Clone, Debug, Deserialize, PartialEq)]
#[serde(deny_unknown_fields)]
pub struct ListenerTls {
    pub cert: PathBuf,
    pub key: PathBuf,
    pub client_ca: Option<PathBuf>,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(deny_unknown_fields)]
pub struct TlsFiles {
    pub ca: Option<PathBuf>,
    pub cert: Option<PathBuf>,
    pub key: Option<PathBuf>,
}

impl Right {
    /// Those that apply to queues and exchanges.
    pub const IN_BROKER: [Self; 5] = [Self::Publish, Self::Consume, Self::Inspect, Self::Bind, Self::Manage];

    pub fn name(self) -> &'static str {
        match self {
            Self::Publish => "publish",
            Self::Consume => "consume",
            Self::Inspect => "inspect",
            Self::Bind => "bind",
            Self::Manage => "manage",
            Self::Push => "push",
        }
    }
}

impl TryFrom<String> for Right {
    type Error = &'static str;

    fn try_from(name: String) -> Result<Self, Self::Error> {
        let named =
            Self::IN_BROKER.into_iter().chain([Self::Push]).find(|it| it.name().eq_ignore_ascii_case(name.trim()));
        named.ok_or("expected publish, consume, inspect, bind, manage or push")
    }
}

impl Config {
    pub(super) fn check_tokens(&self) -> Result<(), ConfigError> {
        let mut names = HashSet::new();
        for token in &self.tokens {
            let mut check = || {
                let name = &token.name;
                require(
                    (1..=100).contains(&name.len()) && !name.contains(char::is_control),
                    "a name has 1 to 100 bytes",
                )?;
                require(names.insert(name), "it is listed twice; for rotation, give one token several secrets")?;
                require(token.rate.is_none_or(|rate| rate > 0.0 && rate.is_finite()), "rate must be above 0")?;
                require(
                    token.share.is_none_or(|share| share > 0.0 && share <= 1.0),
                    "share must be above 0, and at most 1",
                )?;
                token.grants.iter().enumerate().try_for_each(|(index, grant)| {
                    self.check_grant(grant).map_err(|error| ConfigError(format!("grants[{index}]: {error}")))
                })
            };
            check().map_err(|error| ConfigError(format!("token {:?}: {error}", token.name)))?;
        }
        Ok(())
    }

    fn check_grant(&self, grant: &Grant) -> Result<(), ConfigError> {
        let targets = [&grant.queue, &grant.exchange, &grant.endpoint, &grant.schedule];
        require(
            targets.into_iter().flatten().count() == 1,
            "give a queue or an exchange, or an endpoint or a schedule",
        )?;
        require(
            grant.allow.iter().all(|right| (*right == Right::Push) == grant.endpoint.is_some()),
            "push applies to an endpoint, and nothing else does",
        )?;
        require(
            grant.schedule.is_none() || grant.allow.iter().all(|right| matches!(right, Right::Inspect | Right::Manage)),
            "only inspect and manage apply to a schedule",
        )?;
        require(grant.exchange.is_some() || grant.routing_key.is_none(), "routing_key applies to an exchange")?;
        require(grant.queue.is_some() || !grant.allow.contains(&Right::Consume), "consume applies to a queue")?;
        let known = grant.endpoint.is_some() || grant.broker.contains('*') || self.brokers.contains_key(&grant.broker);
        require(known, format_args!("there is no [brokers.{}]", grant.broker))
    }
}
