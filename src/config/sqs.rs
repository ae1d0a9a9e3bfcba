//! The settings of the SQS API, and what it keeps for each queue.

use std::{collections::BTreeMap, time::Duration};

use serde::{Deserialize, Serialize};

use super::{Config, ConfigError, DEFAULT_BROKER, Url, require};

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

/// The SQS attributes of a queue that are not part of its policy, by their SQS names. The catalog stores this.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SqsAttributes(pub BTreeMap<String, String>);

impl Default for Sqs {
    fn default() -> Self {
        let (broker, account_id) = (DEFAULT_BROKER.into(), "000000000000".into());
        Self { enabled: true, broker, account_id, public_url: None, wait_for_confirm: false }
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

impl SqsAttributes {
    pub const DELAY: &str = "DelaySeconds";
    pub const RETENTION: &str = "MessageRetentionPeriod";

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    pub fn is_true(&self, name: &str) -> bool {
        self.get(name) == Some("true")
    }

    pub fn number(&self, name: &str) -> Option<u32> {
        self.get(name)?.parse().ok()
    }

    /// `None` for zero too.
    pub(super) fn seconds(&self, name: &str) -> Option<Duration> {
        self.number(name).filter(|seconds| *seconds > 0).map(|seconds| Duration::from_secs(seconds.into()))
    }
}
