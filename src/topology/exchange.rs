//! Exchanges and bindings, as the config file or the API describes them.

use std::collections::BTreeSet;

use serde::Deserialize;

use super::arguments;
use crate::{
    error::{Error, Result},
    message::{Destination, ExchangeName, Headers, QueueName, ShortText, Value},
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
    /// Only other exchanges route to it. The broker refuses a publish.
    #[serde(default)]
    pub internal: bool,
    /// Nobody need be listening, so a publish that reaches no queue succeeds. The broker does not know of this setting.
    #[serde(default)]
    pub broadcast: bool,
    #[serde(default, deserialize_with = "arguments")]
    pub arguments: Headers,
}

#[derive(Clone, Debug, Deserialize, PartialEq)]
#[serde(try_from = "WrittenBinding")]
pub struct Binding {
    pub exchange: ExchangeName,
    pub destination: Destination,
    pub routing_key: ShortText,
    pub broker: String,
    pub arguments: Headers,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct WrittenBinding {
    exchange: ExchangeName,
    #[serde(default)]
    queue: String,
    #[serde(default)]
    to_exchange: String,
    #[serde(default)]
    routing_key: ShortText,
    #[serde(default = "default_broker")]
    broker: String,
    #[serde(default, deserialize_with = "arguments")]
    arguments: Headers,
}

impl TryFrom<WrittenBinding> for Binding {
    type Error = String;

    fn try_from(written: WrittenBinding) -> Result<Self, String> {
        let WrittenBinding { exchange, queue, to_exchange, routing_key, broker, arguments } = written;
        let destination = Self::parse_destination(&queue, &to_exchange).map_err(|error| error.detail)?;
        Ok(Self { exchange, destination, routing_key, broker, arguments })
    }
}

fn topic() -> String {
    "topic".into()
}

impl Exchange {
    pub fn new(name: ExchangeName, kind: Option<&str>, alternate: Option<ExchangeName>, arguments: Headers) -> Self {
        let kind = kind.map_or_else(topic, |kind| kind.trim().to_lowercase());
        Self { name, broker: default_broker(), kind, alternate, internal: false, broadcast: false, arguments }
    }

    /// The first setting in which `other` differs.
    pub fn difference(&self, other: &Self) -> Option<&'static str> {
        let settings = [
            ("type", self.kind == other.kind),
            ("alternate", self.alternate == other.alternate),
            ("internal", self.internal == other.internal),
            ("broadcast", self.broadcast == other.broadcast),
            ("arguments", self.arguments == other.arguments),
        ];
        settings.into_iter().find(|(_, is_same)| !is_same).map(|(name, _)| name)
    }

    pub fn check(&self) -> Result<(), ConfigError> {
        let plugin = self.kind.starts_with("x-") && crate::message::check_text(&self.kind).is_ok();
        let known = ["direct", "topic", "fanout", "headers"].contains(&self.kind.as_str());
        let has_alternate = self.alternate.is_some() || self.arguments.contains_key("alternate-exchange");
        require(
            !(self.broadcast && has_alternate),
            "broadcast cannot go with alternate, because a listener counts as a route",
        )?;
        require(known || plugin, "type must be direct, topic, fanout, headers, or a plugin's x-… type")
    }
}

/// Refuses a route from an ordinary exchange to a broadcast one. A listener would make an unroutable message look routed.
pub fn check_broadcast_routes<'a, 'b>(
    exchanges: impl Iterator<Item = &'a Exchange> + Clone,
    bindings: impl Iterator<Item = &'b Binding>,
) -> Result<(), ConfigError> {
    let broadcast: BTreeSet<&str> = exchanges.clone().filter(|it| it.broadcast).map(|it| &*it.name).collect();
    let alternates = exchanges.filter_map(|it| {
        let argument =
            if let Some(Value::Text(name)) = it.arguments.get("alternate-exchange") { Some(&**name) } else { None };
        Some((&it.name, it.alternate.as_deref().or(argument)?))
    });
    let bound = bindings.filter_map(|it| Some((&it.exchange, &**it.onward_exchange()?)));
    match alternates.chain(bound).find(|(from, to)| broadcast.contains(to) && !broadcast.contains(&***from)) {
        Some((from, to)) => Err(ConfigError(format!(
            "{from} cannot lead to the broadcast exchange {to:?} unless it is a broadcast exchange too, because a listener \
             would make its unroutable messages look routed"
        ))),
        None => Ok(()),
    }
}

impl Binding {
    pub fn new(exchange: ExchangeName, destination: Destination, routing_key: ShortText, arguments: Headers) -> Self {
        Self { exchange, destination, routing_key, broker: default_broker(), arguments }
    }

    /// Reads the fields `queue` and `to_exchange`, where empty text means "not set".
    pub fn parse_destination(queue: &str, to_exchange: &str) -> Result<Destination> {
        match (queue, to_exchange) {
            ("", "") => Err(Error::invalid("give queue, or to_exchange for a binding between exchanges")),
            (name, "") => QueueName::new(name).map(Destination::Queue).map_err(|error| error.at("queue")),
            ("", name) => ExchangeName::new(name).map(Destination::Exchange).map_err(|error| error.at("to_exchange")),
            _ => Err(Error::invalid("give queue or to_exchange, not both")),
        }
    }

    pub fn queue(&self) -> Option<&QueueName> {
        if let Destination::Queue(queue) = &self.destination { Some(queue) } else { None }
    }

    pub fn onward_exchange(&self) -> Option<&ExchangeName> {
        if let Destination::Exchange(exchange) = &self.destination { Some(exchange) } else { None }
    }

    pub fn same_as(&self, other: &Self) -> bool {
        *self == Self { broker: self.broker.clone(), ..other.clone() }
    }
}

impl std::fmt::Display for Binding {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "the binding of {} to {}", self.destination, self.exchange)
    }
}
