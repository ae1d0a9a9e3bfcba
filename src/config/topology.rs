//! The queues, exchanges and bindings of the config file, and each queue's policy.

use std::{
    collections::{BTreeMap, HashSet},
    time::Duration,
};

use serde::{Deserialize, Deserializer, de::Error as _};

use super::{Config, ConfigError, DEFAULT_BROKER, check_duration, load::any_case, require};
use crate::message::{
    ExchangeName, Headers, QueueName, ShortText,
    duration::{self, Written},
    headers_from_json,
};

/// What one broker is told to have, and how its queues are consumed.
#[derive(Clone, Debug)]
pub struct Topology {
    pub queues: BTreeMap<QueueName, Queue>,
    pub exchanges: Vec<Exchange>,
    pub bindings: Vec<Binding>,
    defaults: QueueDefaults,
}

#[derive(Clone, Debug, Deserialize, PartialEq)]
#[serde(deny_unknown_fields)]
pub struct Queue {
    pub name: QueueName,
    #[serde(default = "default_broker")]
    broker: String,
    #[serde(default = "yes")]
    pub declare: bool,
    #[serde(default, rename = "type", deserialize_with = "any_case")]
    pub kind: QueueType,
    pub max_length: Option<u32>,
    pub message_ttl: Option<Written>,
    #[serde(default, deserialize_with = "arguments")]
    pub arguments: Headers,
    visibility: Option<Written>,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
pub enum QueueType {
    #[default]
    Quorum,
    Classic,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq)]
#[serde(default, deny_unknown_fields)]
pub struct QueueDefaults {
    #[serde(deserialize_with = "duration::deserialize")]
    visibility: Duration,
}

/// How the gateway consumes one queue.
#[derive(Clone, Copy, Debug)]
pub struct QueuePolicy {
    pub visibility: Duration,
}

#[derive(Clone, Debug, Deserialize, PartialEq)]
#[serde(deny_unknown_fields)]
pub struct Exchange {
    pub name: ExchangeName,
    #[serde(default = "default_broker")]
    broker: String,
    /// One of AMQP's four, or a plugin's `x-…`.
    #[serde(default = "topic", rename = "type", deserialize_with = "any_case")]
    pub kind: String,
    pub alternate: Option<ExchangeName>,
    #[serde(default, deserialize_with = "arguments")]
    pub arguments: Headers,
}

#[derive(Clone, Debug, Deserialize, PartialEq)]
#[serde(deny_unknown_fields)]
pub struct Binding {
    pub exchange: ExchangeName,
    pub queue: QueueName,
    #[serde(default)]
    pub routing_key: ShortText,
    #[serde(default = "default_broker")]
    broker: String,
    #[serde(default, deserialize_with = "arguments")]
    pub arguments: Headers,
}

fn default_broker() -> String {
    DEFAULT_BROKER.into()
}

fn topic() -> String {
    "topic".into()
}

fn yes() -> bool {
    true
}

fn arguments<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Headers, D::Error> {
    let arguments = headers_from_json(Deserialize::deserialize(deserializer)?);
    let arguments = arguments.and_then(|arguments| crate::message::check_table(&arguments).map(|()| arguments));
    arguments.map_err(|error| D::Error::custom(error.detail))
}

impl Default for QueueDefaults {
    fn default() -> Self {
        Self { visibility: Duration::from_secs(30) }
    }
}

impl Topology {
    pub fn policy(&self, name: &QueueName) -> QueuePolicy {
        let queue = self.queues.get(name);
        QueuePolicy {
            visibility: queue.and_then(|queue| queue.visibility).map_or(self.defaults.visibility, Duration::from),
        }
    }
}

impl Queue {
    /// The arguments that a setting of its own writes.
    pub const SETTINGS: [(&str, &str); 3] =
        [("x-queue-type", "type"), ("x-max-length", "max_length"), ("x-message-ttl", "message_ttl")];

    fn check(&self, lease_limit: Duration) -> Result<(), ConfigError> {
        for (argument, setting) in Self::SETTINGS {
            require(
                !self.arguments.contains_key(argument),
                format_args!("use {setting}, not the argument {argument}"),
            )?;
        }
        if self.declare {
            require(self.name.dead_letters().is_ok(), "the name leaves no room for \".dlq\" in 255 bytes")?;
        } else {
            require(
                self.max_length.is_none() && self.message_ttl.is_none() && self.arguments.is_empty(),
                "max_length, message_ttl and arguments have no effect with declare = false",
            )?;
        }
        self.message_ttl.map_or(Ok(()), |ttl| check_duration("message_ttl", ttl.0))?;
        self.visibility.map_or(Ok(()), |visibility| check_visibility("visibility", visibility.0, lease_limit))
    }
}

fn check_visibility(key: &str, visibility: Duration, lease_limit: Duration) -> Result<(), ConfigError> {
    check_duration(key, visibility)?;
    require(visibility <= lease_limit, format_args!("{key} must not be above limits.lease"))
}

impl Exchange {
    fn check(&self) -> Result<(), ConfigError> {
        let plugin = self.kind.starts_with("x-") && self.kind.len() <= ShortText::MAX_BYTES;
        let known = ["direct", "topic", "fanout", "headers"].contains(&self.kind.as_str());
        require(known || plugin, "type must be direct, topic, fanout, headers, or a plugin's x-… type")
    }
}

impl Config {
    pub fn topology(&self, broker: &str) -> Topology {
        let queues = self.queues.iter().filter(|queue| queue.broker == broker);
        Topology {
            queues: queues.map(|queue| (queue.name.clone(), queue.clone())).collect(),
            exchanges: self.exchanges.iter().filter(|exchange| exchange.broker == broker).cloned().collect(),
            bindings: self.bindings.iter().filter(|binding| binding.broker == broker).cloned().collect(),
            defaults: self.queue_defaults,
        }
    }

    pub(super) fn check_topology(&self) -> Result<(), ConfigError> {
        check_visibility("queue_defaults.visibility", self.queue_defaults.visibility, self.limits.lease)?;
        let queues = self.queues.iter().map(|it| (it.name.to_string(), &it.broker, it.check(self.limits.lease)));
        let exchanges = self.exchanges.iter().map(|it| (it.name.to_string(), &it.broker, it.check()));
        let bindings = self.bindings.iter().enumerate().map(|(i, it)| (format!("bindings[{i}]"), &it.broker, Ok(())));

        let mut seen = HashSet::new();
        for (what, broker, checked) in queues.chain(exchanges).chain(bindings) {
            checked.map_err(|error| ConfigError(format!("{what}: {error}")))?;
            require(self.brokers.contains_key(broker), format_args!("{what}: there is no [brokers.{broker}]"))?;
            require(seen.insert((what.clone(), broker)), format_args!("{what} is listed twice"))?;
        }
        Ok(())
    }
}
