//! The messages in the journal.

use std::borrow::Cow;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::{content::PropertiesView, filter::filtered};
use crate::{
    gateway::RequestContext,
    journal::{FoundMessage, Status, Time},
    json::BodyEncoding,
    message::MessageId,
};

filtered!(
    pub struct MessageListQuery {
        /// Only this broker, by its name in the config.
        #[serde(skip_serializing_if = "String::is_empty")]
        pub broker: String,
        /// Only those in this state.
        #[schemars(extend("enum" = [
            "pending", "parked", "overdue", "scheduled", "confirmed", "retrying", "consumed", "dead", "cancelled", "expired",
        ]))]
        pub state: Option<String>,
        /// The most in one page: 100 by default, and up to `limits.batch`.
        #[schemars(range(min = 1))]
        #[serde(default, deserialize_with = "crate::message::whole_number::optional")]
        pub max: Option<u32>,
        /// The `next` of the page before.
        #[serde(skip_serializing_if = "String::is_empty")]
        pub cursor: String,
        /// True for the delayed messages that are not due. With no `state`, those are the scheduled, pending and parked ones.
        pub delayed: Option<bool>,
        /// True to get the `total` too, which takes longer.
        pub count: Option<bool>,
        /// True for this replica's messages alone.
        pub local: bool,
        /// Only those published to this queue.
        pub queue: Option<String>,
        /// Only those published to this exchange.
        pub exchange: Option<String>,
    }
);

filtered!(
    /// Give `state`, `ids`, filters or `all`. A message must pass all that are given.
    #[schemars(rename = "MessageSelection")]
    pub struct SelectionBody {
        /// `pending`, `parked` or `overdue`; a retry takes the last two by default. A cancel also knows `scheduled`, and
        /// by default takes every delayed message that is not due.
        #[schemars(example = &"parked")]
        pub state: Option<String>,
        /// True for every one. It cannot go with `ids` or a filter.
        pub all: Option<bool>,
        /// The most to act on.
        #[schemars(range(min = 1))]
        #[serde(default, deserialize_with = "crate::message::whole_number::optional")]
        pub max: Option<u32>,
        /// Only those with one of these ids.
        #[schemars(length(min = 1))]
        pub ids: Option<Vec<String>>,
        /// Only those published to this queue.
        pub queue: Option<String>,
        /// Only those published to this exchange.
        pub exchange: Option<String>,
        /// True to change nothing, and get the `count` of the matches and a `snapshot` of them.
        pub dry_run: Option<bool>,
        /// Only those that the dry run with this `snapshot` counted. It lasts an hour, or until a replica starts.
        pub snapshot: Option<String>,
    }
);

#[derive(Default, serde::Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct GetQuery {
    /// Only this broker, by its name in the config.
    pub broker: String,
    /// `base64` asks for the body in base64 even if it is UTF-8.
    pub body_encoding: Option<BodyEncoding>,
}

/// The result of retrying many messages.
#[skip_serializing_none]
#[derive(Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "RetriedCount")]
pub struct Retried {
    /// How many were retried, or in a dry run how many match.
    pub count: usize,
    /// After a dry run: pass it with the same selection, to retry only those that were counted.
    pub snapshot: Option<MessageId>,
}

/// The result of cancelling many messages.
#[skip_serializing_none]
#[derive(Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "CancelledCount")]
pub struct Cancelled {
    /// How many were cancelled, or in a dry run how many match.
    pub count: usize,
    /// How many more matched, but are due too soon or are on their way to the broker.
    pub too_late: usize,
    /// After a dry run: pass it with the same selection, to cancel only those that were counted.
    pub snapshot: Option<MessageId>,
}

/// What the journal knows of a message.
#[skip_serializing_none]
#[derive(Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "MessageStatus")]
pub struct StatusView<'a> {
    /// The gateway's id.
    pub id: MessageId,
    /// `pending`, `parked`, `scheduled`, `confirmed`, `retrying`, `overdue`, `consumed`, `dead`, `cancelled` or `expired`.
    pub state: Cow<'static, str>,
    /// The broker that it is for.
    pub broker: Cow<'a, str>,
    /// Its destination, if that is a queue.
    pub queue: Option<Cow<'a, str>>,
    /// Its destination, if that is an exchange.
    pub exchange: Option<Cow<'a, str>>,
    /// With `exchange`, its routing key.
    pub routing_key: Option<Cow<'a, str>>,
    /// With `exchange`, the tracked queues from which it has yet to be consumed.
    pub awaited_queues: Option<Vec<Cow<'a, str>>>,
    /// The sends that got an outcome. If it is `retrying`, the deliveries that have failed.
    pub attempts: u32,
    /// How often it was sent again from its retained copy.
    pub resends: u32,
    /// Why the last of those failed.
    pub last_error: Option<Cow<'a, str>>,
    /// What keeps it from being sent now, if that is the broker. A retry has no effect until this is gone.
    pub broker_problem: Option<Cow<'static, str>>,
    /// When the gateway accepted it.
    pub accepted_at: Time,
    /// When it is due, if it was delayed.
    pub deliver_at: Option<Time>,
    /// When its `ttl` runs out.
    pub expires_at: Option<Time>,
    /// When the last of those failed.
    pub failed_at: Option<Time>,
    /// When it will be sent or delivered again.
    pub next_attempt_at: Option<Time>,
    /// When the broker confirmed it.
    pub confirmed_at: Option<Time>,
    /// When it is overdue, if it is tracked.
    pub overdue_at: Option<Time>,
    /// When it reached its last state.
    pub finished_at: Option<Time>,
    /// Its body's size in bytes.
    pub size: u32,
    #[serde(flatten)]
    pub properties: PropertiesView<'a>,
    /// Only when one message is looked up, and while the journal has it.
    pub body: Option<Cow<'a, str>>,
    /// How `body` is written.
    pub body_encoding: Option<BodyEncoding>,
}

#[skip_serializing_none]
#[derive(Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "MessagePage")]
pub struct MessagePage<M> {
    /// Oldest first, and without bodies.
    pub messages: Vec<M>,
    /// The `cursor` of the following page. The last has none.
    pub next: Option<MessageId>,
    /// With `count`, how many match, on all pages.
    pub total: Option<usize>,
    /// True if the count stopped early, at about 10,000 or after 5 s, so that more may match.
    pub total_truncated: Option<bool>,
}

impl<'a> StatusView<'a> {
    pub fn new(context: &RequestContext, status @ Status { metadata, progress, .. }: &'a Status) -> Self {
        Self {
            broker_problem: context.broker_problem(status).map(Cow::from),
            id: status.message_id(),
            state: status.state().name().into(),
            broker: (&metadata.broker).into(),
            queue: metadata.queue.as_deref().map(Cow::from),
            exchange: metadata.exchange.as_deref().map(Cow::from),
            routing_key: metadata.exchange.as_ref().map(|_| Cow::from(&metadata.routing_key)),
            awaited_queues: (!metadata.tracked_queues.is_empty())
                .then(|| metadata.awaited_queues().map(|queue| Cow::from(&queue.name)).collect()),
            attempts: progress.attempts,
            resends: progress.resends,
            last_error: progress.last_error.as_deref().map(Cow::from),
            accepted_at: metadata.accepted_at,
            deliver_at: metadata.deliver_at,
            expires_at: metadata.expires_at(),
            failed_at: progress.failed_at,
            next_attempt_at: progress.next_attempt_at,
            confirmed_at: progress.confirmed_at,
            overdue_at: progress.overdue_at,
            finished_at: progress.finished_at,
            size: metadata.body_bytes,
            properties: PropertiesView {
                message_id: metadata.message_id.as_deref().map(Cow::from),
                correlation_id: metadata.correlation_id.as_deref().map(Cow::from),
                idempotency_key: metadata.idempotency_key.as_deref().map(Cow::from),
                group: metadata.group.as_deref().map(Cow::from),
                ..PropertiesView::default()
            },
            body: None,
            body_encoding: None,
        }
    }

    pub fn of(context: &RequestContext, FoundMessage { status, message }: &'a FoundMessage) -> Self {
        match message {
            Some(message) => Self { properties: (&message.properties).into(), ..Self::new(context, status) },
            None => Self::new(context, status),
        }
    }
}
