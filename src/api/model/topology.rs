//! Exchanges and bindings.

use std::borrow::Cow;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use serde_with::skip_serializing_none;

use crate::{
    message::{ExchangeName, QueueName, ShortText, headers_to_json},
    topology::{Binding, Exchange},
};

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ExchangeSettings {
    /// `topic`, the default, `direct`, `fanout`, `headers`, or a plugin's `x-…`.
    #[serde(rename = "type")]
    #[schemars(example = &"topic")]
    pub kind: Option<String>,
    /// The exchange that gets what this one cannot route.
    pub alternate: Option<ExchangeName>,
    /// Only other exchanges route to it. The broker refuses a publish.
    pub internal: Option<bool>,
    /// Nobody need be listening: a publish that reaches no queue succeeds, and it takes listeners. Declaring the exchange
    /// again changes this, if it is given.
    pub broadcast: Option<bool>,
    /// Further arguments for RabbitMQ.
    pub arguments: Option<Map<String, Value>>,
}

/// One that the gateway did not declare has only a name, unless there is a `management_url`.
#[derive(Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Exchange")]
pub struct ExchangeView<'a> {
    /// Its name.
    pub name: Cow<'a, str>,
    #[serde(flatten)]
    pub settings: Option<SettingsView<'a>>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct SettingsView<'a> {
    /// How it routes, such as `topic`.
    #[serde(rename = "type")]
    pub kind: Cow<'a, str>,
    /// The exchange that gets what this one cannot route.
    #[schemars(extend("nullable" = true))]
    pub alternate: Option<Cow<'a, str>>,
    /// Whether only other exchanges route to it.
    pub internal: bool,
    /// Whether it takes listeners, and messages that reach no queue.
    pub broadcast: bool,
    /// Its further arguments.
    pub arguments: Map<String, Value>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct ExchangeList<'a> {
    /// Those that the token may inspect.
    pub exchanges: Vec<ExchangeView<'a>>,
    /// Why the list may be incomplete.
    pub note: Cow<'static, str>,
}

#[skip_serializing_none]
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct BindingRequest {
    /// Where messages come from.
    pub exchange: ExchangeName,
    /// The queue that they go to. Give this or `to_exchange`.
    pub queue: Option<QueueName>,
    /// The exchange that they go to.
    pub to_exchange: Option<ExchangeName>,
    /// The key or pattern that they must match; empty by default.
    pub routing_key: Option<ShortText>,
    /// What a headers exchange matches on.
    pub arguments: Option<Map<String, Value>>,
}

/// Some clients cannot send a body with DELETE, so a binding without arguments can also be named here.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct BindingQuery {
    /// The broker's name in the config; `default` if it is left out.
    #[serde(default)]
    pub broker: String,
    /// Instead of a body: where messages come from.
    pub exchange: Option<ExchangeName>,
    /// Instead of a body: the queue that they go to.
    pub queue: Option<QueueName>,
    /// Instead of a body: the exchange that they go to.
    pub to_exchange: Option<ExchangeName>,
    /// Instead of a body: the key or pattern that they must match.
    pub routing_key: Option<ShortText>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Binding")]
pub struct BindingView<'a> {
    /// Where messages come from.
    pub exchange: Cow<'a, str>,
    /// The queue that they go to. It is empty for a binding between exchanges.
    pub queue: Cow<'a, str>,
    /// The exchange that they go to.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub to_exchange: Option<Cow<'a, str>>,
    /// The key or pattern that they must match.
    pub routing_key: Cow<'a, str>,
    /// What a headers exchange matches on.
    pub arguments: Map<String, Value>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct BindingList<'a> {
    /// Those of which the token may inspect both ends.
    pub bindings: Vec<BindingView<'a>>,
    /// Why the list may be incomplete.
    pub note: Cow<'static, str>,
}

impl<'a> From<&'a Exchange> for ExchangeView<'a> {
    fn from(Exchange { name, kind, alternate, internal, broadcast, arguments, .. }: &'a Exchange) -> Self {
        let settings = || SettingsView {
            kind: kind.into(),
            alternate: alternate.as_deref().map(Cow::from),
            internal: *internal,
            broadcast: *broadcast,
            arguments: headers_to_json(arguments),
        };
        Self { name: (**name).into(), settings: (!kind.is_empty()).then(settings) }
    }
}

impl<'a> From<&'a Binding> for BindingView<'a> {
    fn from(binding @ Binding { exchange, routing_key, arguments, .. }: &'a Binding) -> Self {
        Self {
            exchange: (**exchange).into(),
            queue: binding.queue().map_or("", |queue| queue).into(),
            to_exchange: binding.onward_exchange().map(|exchange| (**exchange).into()),
            routing_key: (**routing_key).into(),
            arguments: headers_to_json(arguments),
        }
    }
}
