//! Exchanges and bindings, as the config file or the API describes them.

use serde::Deserialize;

use super::arguments;
use crate::{
    message::{ExchangeName, Headers, QueueName, ShortText},
    setting::{ConfigError, any_case, default_broker, require},
};

#[derive(Clone, Debug, Deserialize, PartialEq)]
#[serde(deny_unknown_fields)]
pub struct Exchange {
    pub name: ExchangeName,
    #[serde(default = "default_broker")]
    pub broker: String,
    /// One of AMQP's four exchange types, or a plugin's `x-…`.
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
    pub broker: String,
    #[serde(default, deserialize_with = "arguments")]
    pub arguments: Headers,
}

fn topic() -> String {
    "topic".into()
}

impl Exchange {
    pub fn new(name: ExchangeName, kind: Option<&str>, alternate: Option<ExchangeName>, arguments: Headers) -> Self {
        let kind = kind.map_or_else(topic, |kind| kind.trim().to_lowercase());
        Self { name, broker: default_broker(), kind, alternate, arguments }
    }

    /// The first setting in which `other` differs.
    pub fn difference(&self, other: &Self) -> Option<&'static str> {
        let settings = [
            ("type", self.kind == other.kind),
            ("alternate", self.alternate == other.alternate),
            ("arguments", self.arguments == other.arguments),
        ];
        settings.into_iter().find(|(_, is_same)| !is_same).map(|(name, _)| name)
    }

    pub fn check(&self) -> Result<(), ConfigError> {
        let plugin = self.kind.starts_with("x-") && crate::message::check_text(&self.kind).is_ok();
        let known = ["direct", "topic", "fanout", "headers"].contains(&self.kind.as_str());
        require(known || plugin, "type must be direct, topic, fanout, headers, or a plugin's x-… type")
    }
}

impl Binding {
    pub fn new(exchange: ExchangeName, queue: QueueName, routing_key: ShortText, arguments: Headers) -> Self {
        Self { exchange, queue, routing_key, broker: default_broker(), arguments }
    }

    pub fn same_as(&self, other: &Self) -> bool {
        *self == Self { broker: self.broker.clone(), ..other.clone() }
    }
}

impl std::fmt::Display for Binding {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "the binding of {} to {}", self.queue, self.exchange)
    }
}
