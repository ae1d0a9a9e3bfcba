//! The settings of the SQS API.

use serde::Deserialize;

use super::{Config, Url};
use crate::setting::{ConfigError, DEFAULT_BROKER, require};

#[derive(Clone, Debug, Deserialize, PartialEq)]
#[serde(default, deny_unknown_fields)]
pub struct Sqs {
    pub enabled: bool,
    pub broker: String,
    pub account_id: String,
    /// What the URLs of queues start with, if that is not the request's own host.
    pub public_url: Option<Url>,
    /// A send is answered only when the broker has confirmed it, and never as pending.
    pub wait_for_confirm: bool,
}

impl Default for Sqs {
    fn default() -> Self {
        let (broker, account_id) = (DEFAULT_BROKER.into(), "000000000000".into());
        Self { enabled: true, broker, account_id, public_url: None, wait_for_confirm: true }
    }
}

impl Config {
    pub(super) fn check_sqs(&self) -> Result<(), ConfigError> {
        let Sqs { broker, account_id, public_url, .. } = &self.sqs;
        // A config that has no default broker stays valid. Its SQS requests are told what is missing.
        require(
            broker == DEFAULT_BROKER || self.brokers.contains_key(broker),
            format_args!("sqs.broker: there is no [brokers.{broker}]"),
        )?;
        require(
            account_id.len() == 12 && account_id.bytes().all(|byte| byte.is_ascii_digit()),
            "sqs.account_id has 12 digits",
        )?;
        public_url.as_ref().map_or(Ok(()), |url| url.check_http("sqs.public_url"))
    }
}
