//! The options of a publish, and its result.

use std::borrow::Cow;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::outcome::ItemError;
use crate::{
    message::{MessageId, duration::HumanDuration, time::Rfc3339Time, with_message_options},
    publish::PublishOutcome,
};

with_message_options! {
    #[derive(Default, Deserialize, JsonSchema)]
    #[serde(default, deny_unknown_fields)]
    pub struct MessageQuery {
        /// The broker's name in the config; `default` if it is left out.
        pub broker: String,
        /// How long to wait for confirms: 10 s by default, and up to `limits.timeout`.
        pub timeout: Option<HumanDuration>,
        /// For an exchange only; empty by default.
        #[schemars(length(max = 255))]
        pub routing_key: String,
        /// The body's media type, for a client that cannot set `Content-Type`. It takes the place of that header.
        #[schemars(length(max = 255))]
        pub content_type: Option<String>,
    }
}

#[skip_serializing_none]
#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct BatchQuery {
    /// The broker's name in the config; `default` if it is left out.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub broker: String,
    /// How long to wait for confirms: 10 s by default, and up to `limits.timeout`.
    pub timeout: Option<HumanDuration>,
}

#[skip_serializing_none]
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct PublishResult<'a> {
    /// The gateway's id for the message, if it was accepted.
    pub id: Option<MessageId>,
    /// `confirmed`: the broker has it. `pending`: the gateway has it. `refused`: you keep it. `unknown`: send it again
    /// with the same key. A duplicate has the first message's state.
    pub state: Cow<'static, str>,
    /// True if its idempotency key was known, so that nothing was published.
    pub duplicate: Option<bool>,
    /// When it is due, if it was delayed.
    #[schemars(with = "Option<Rfc3339Time>")]
    pub deliver_at: Option<Timestamp>,
    /// For a message to a broadcast exchange, whether it reached a queue or a listener. It is left out if that is not known,
    /// as for one that is pending, delayed or a duplicate.
    pub routed: Option<bool>,
    /// In a batch, why this message failed.
    pub error: Option<ItemError<'a>>,
}

impl<'a> From<&'a PublishOutcome> for PublishResult<'a> {
    fn from(outcome @ PublishOutcome { accepted, error, .. }: &'a PublishOutcome) -> Self {
        Self {
            id: accepted.map(|accepted| accepted.id),
            state: outcome.state().into(),
            duplicate: accepted.and_then(|accepted| accepted.duplicate.then_some(true)),
            deliver_at: accepted.and_then(|accepted| accepted.deliver_at),
            routed: accepted.and_then(|accepted| accepted.routed),
            error: error.as_ref().map(Into::into),
        }
    }
}
