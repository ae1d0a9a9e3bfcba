//! Listening to a broadcast exchange.

use std::borrow::Cow;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::message::duration::HumanDuration;

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ListenQuery {
    /// The broker's name in the config; `default` if it is left out.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub broker: String,
    /// The key or pattern that messages must match. On a topic exchange it is `#` by default, and otherwise empty.
    #[schemars(length(max = 255))]
    pub routing_key: Option<String>,
    /// What a headers exchange matches on, as a JSON object.
    pub arguments: Option<String>,
    /// How long the stream may be silent before a comment is sent: 10 s by default, and from 1 s to an hour.
    pub heartbeat: Option<HumanDuration>,
}

/// The data of the event `missed`.
#[derive(Serialize, Deserialize)]
pub struct Missed<'a> {
    pub cause: Cow<'a, str>,
    pub detail: Cow<'a, str>,
}
