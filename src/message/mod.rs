//! Validated domain types. Input is parsed into them once, at the edge.

pub mod cloudevents;
mod death;
mod draft;
pub mod duration;
mod failures;
mod filter;
pub mod group;
pub mod http;
mod id;
mod name;
mod options;
pub mod time;
mod value;
pub mod whole_number;

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

pub use death::{Cause, Death};
pub use draft::{Deduplication, Draft, MessageLimits, check_header_name, check_headers, check_table, idempotency_key};
pub use failures::FailedAttempt;
pub use filter::{Filter, NameFilter, passes};
pub use id::MessageId;
pub use name::{Destination, ExchangeName, QueueName, ShortText, check_text, is_request, is_reserved};
pub(crate) use options::with_message_options;
pub use options::{MessageOptions, Properties};
pub use value::{Headers, Value, headers_from_json, headers_to_json};

/// Header names with this prefix belong to the gateway.
pub const HEADER_PREFIX: &str = "consign-";

/// A validated message: nothing in its form can make RabbitMQ close a channel. Its serde form is sent between replicas.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Message {
    /// The name of the token that published it.
    pub owner: Arc<str>,
    pub destination: Destination,
    /// Empty when the destination is a queue.
    pub routing_key: ShortText,
    pub properties: Properties,
    pub ttl: Option<Duration>,
    pub accepted_at: Timestamp,
    /// Set only if it was in the future at acceptance.
    pub deliver_at: Option<Timestamp>,
    /// Set if its idempotency key is a [`Deduplication`] id. It stands in for the owner.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub key_scope: Option<String>,
    /// A digest that is the same for each try of one call of an AWS SDK.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub invocation: Option<MessageId>,
    pub tracking: Option<Tracking>,
    /// For a message to an exchange, the tracked queues that it is routed to and has not been consumed from.
    #[serde(skip)]
    pub tracked_queues: Vec<(QueueName, Tracking)>,
    /// It has been confirmed before, so it goes only to its `tracked_queues`, if it has any.
    #[serde(skip)]
    pub is_retained_copy: bool,
    /// Set once its exchange has nacked it: the queues that may lack it. It is empty if they cannot be named.
    #[serde(skip)]
    pub owed: Option<Vec<QueueName>>,
    pub body: Bytes,
}

/// How long the journal keeps a retained copy of a confirmed message, and how often it may resend it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Tracking {
    /// It is overdue this long after its confirm, or after its due time.
    pub within: Duration,
    pub max_resends: u32,
}

impl Message {
    /// One that the gateway keeps for its own ends, with no times and no tracking. `owner` stands for a token's name.
    pub fn internal(
        owner: &str,
        destination: Destination,
        properties: Properties,
        body: Bytes,
        now: Timestamp,
    ) -> Self {
        Self {
            owner: owner.into(),
            destination,
            routing_key: ShortText::default(),
            properties,
            ttl: None,
            accepted_at: now,
            deliver_at: None,
            key_scope: None,
            invocation: None,
            tracking: None,
            tracked_queues: Vec::new(),
            is_retained_copy: false,
            owed: None,
            body,
        }
    }

    /// Whom its idempotency key belongs to.
    pub fn key_owner(&self) -> &str {
        self.key_scope.as_deref().unwrap_or(&self.owner)
    }

    pub fn expires_at(&self) -> Option<Timestamp> {
        self.ttl.map(|ttl| later(self.deliver_at.unwrap_or(self.accepted_at), ttl))
    }

    /// The message's approximate size in memory, in bytes, which is charged against the limits.
    pub fn weight(&self) -> usize {
        const BOOKKEEPING: usize = 512;
        BOOKKEEPING + self.body.len() + value::footprint(&self.properties.headers)
    }
}

pub fn later(time: Timestamp, by: Duration) -> Timestamp {
    time.checked_add(by).unwrap_or(Timestamp::MAX)
}

/// Rounded up, because headers and the journal keep milliseconds and a message must never be early.
pub fn whole_millis(time: Timestamp) -> Timestamp {
    Timestamp::from_millisecond(later(time, Duration::from_nanos(999_999)).as_millisecond()).unwrap_or(time)
}

/// Zero once `time` has passed.
pub fn until(time: Timestamp, now: Timestamp) -> Duration {
    time.duration_since(now).try_into().unwrap_or_default()
}

pub fn is_gateway_header(name: &str) -> bool {
    name.get(..HEADER_PREFIX.len()).is_some_and(|start| start.eq_ignore_ascii_case(HEADER_PREFIX))
}

#[cfg(test)]
pub use value::tests::any_headers;

#[cfg(test)]
pub mod tests {
    use super::*;

    pub fn sample(queue: &str, body: Vec<u8>) -> Message {
        Message {
            destination: Destination::Queue(QueueName::new(queue).unwrap()),
            routing_key: ShortText::default(),
            properties: Properties::default(),
            owner: "".into(),
            key_scope: None,
            invocation: None,
            tracking: None,
            tracked_queues: Vec::new(),
            is_retained_copy: false,
            owed: None,
            ttl: None,
            deliver_at: None,
            accepted_at: Timestamp::from_millisecond(1_700_000_000_123).unwrap(),
            body: body.into(),
        }
    }
}
