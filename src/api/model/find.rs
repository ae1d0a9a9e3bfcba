//! A search for a message.

use std::borrow::Cow;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::{dead::LetterView, messages::StatusView};
use crate::{
    gateway::{FoundLease, MatchedBy, MessageHistory, Place},
    json::BodyEncoding,
    message::duration::HumanDuration,
};

#[skip_serializing_none]
#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct FindQuery {
    /// A gateway id, a message id, a correlation id or an idempotency key. A message also matches, by text, if each word
    /// of this occurs in its publisher's ids, or for a dead letter in its body, reason or headers.
    #[schemars(length(min = 1, max = 1024), example = &"order-17")]
    pub q: String,
    /// Only this broker, by its name in the config.
    #[serde(default)]
    #[serde(skip_serializing_if = "String::is_empty")]
    pub broker: String,
    /// Only this queue. It can be one that the gateway does not know of.
    pub queue: Option<String>,
    /// The most of each kind: 100 by default, and up to `limits.batch`.
    #[schemars(range(min = 1))]
    #[serde(default, deserialize_with = "crate::message::whole_number::optional")]
    pub max: Option<u32>,
    /// For how long to search: 30 s by default, and up to 5 minutes.
    pub timeout: Option<HumanDuration>,
    /// `base64` asks for every body in base64. Otherwise a body that is UTF-8 comes as text.
    pub body_encoding: Option<BodyEncoding>,
}

/// What a search found, and where it looked.
#[derive(Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Findings")]
pub struct FindingsView<'a> {
    /// Each message that was found, with its history and its stage in each queue. In every list, the matches by id
    /// come first, and then the newest.
    pub messages: Vec<MessageHistory>,
    /// The dead letters, with their bodies.
    pub dead_letters: Vec<FoundLetterView<'a>>,
    /// The open leases.
    pub leases: Vec<FoundLease>,
    /// The journal's records, without headers and bodies. `confirmed` says only that the broker took the
    /// message, which may since have been consumed or have died.
    pub journal: Vec<FoundRecordView<'a>>,
    /// Where it looked, and where it did not.
    pub places: Vec<Place>,
    /// False if it left out a place that can be searched.
    pub complete: bool,
    /// True if more matched than are returned.
    pub truncated: bool,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "FoundDeadLetter")]
pub struct FoundLetterView<'a> {
    /// The broker's name in the config.
    pub broker: Cow<'a, str>,
    /// The queue through whose routes it can be redriven or discarded.
    pub queue: Cow<'a, str>,
    pub matched_by: MatchedBy,
    #[serde(flatten)]
    pub letter: LetterView<'a>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "FoundRecord")]
pub struct FoundRecordView<'a> {
    pub matched_by: MatchedBy,
    #[serde(flatten)]
    pub status: StatusView<'a>,
}
