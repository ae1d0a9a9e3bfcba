//! The status of a journalled message: all that the journal knows of it except its headers and body.
//!
//! The disk format and the export each declare their own fields and convert from these types, so a change here cannot
//! alter them unnoticed. They share only [`State`] and [`Time`], whose encodings are fixed. Replicas send each other these
//! types as they are.

use std::{fmt, io, time::Duration};

use serde::{Deserialize, Serialize};

use super::{
    StoredId, Time,
    disk::{Tree, damaged},
    keys,
    lease::Lease,
};
use crate::message::{Destination, ExchangeName, FailedAttempt, Message, MessageId, QueueName, Tracking};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Status {
    pub id: MessageId,
    pub metadata: Metadata,
    pub progress: Progress,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, prost::Enumeration, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    Pending = 0,
    Parked = 1,
    Confirmed = 2,
    Overdue = 3,
    Consumed = 4,
    Dead = 5,
    Cancelled = 6,
    Expired = 7,
    /// The broker has confirmed it, and it is not due yet.
    Scheduled = 8,
    /// The record is not of a publish, but of a [`Lease`].
    Leased = 9,
    /// The record is not of a publish, but of a [backoff](super::Backoff).
    Retrying = 10,
}

/// What is known of a message when it is accepted.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Metadata {
    pub broker: String,
    /// The name of the token that published it.
    pub owner: String,
    pub queue: Option<String>,
    pub exchange: Option<String>,
    pub routing_key: String,
    pub accepted_at: Time,
    pub deliver_at: Option<Time>,
    pub ttl_ms: Option<u64>,
    pub message_id: Option<String>,
    pub correlation_id: Option<String>,
    pub idempotency_key: Option<String>,
    /// A hash of the destination and body. It is cleared when the idempotency key expires.
    pub fingerprint: Option<Vec<u8>>,
    pub body_bytes: u32,
    pub weight: u32,
    pub track_ms: Option<u64>,
    pub max_resends: u32,
    pub group: Option<String>,
    /// For a tracked message to an exchange. `track_ms` and `max_resends` follow from those that are still awaited.
    pub tracked_queues: Vec<TrackedQueue>,
    /// Whom the idempotency key belongs to, if that is not `owner`.
    pub key_scope: Option<String>,
    /// As in [`Message`].
    pub invocation: Option<StoredId>,
}

/// A tracked queue that an exchange routes a message to. It is its own stored and exported form.
#[derive(Clone, PartialEq, prost::Message, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TrackedQueue {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(uint64, tag = "2")]
    pub track_ms: u64,
    #[prost(uint32, tag = "3")]
    pub max_resends: u32,
    #[prost(bool, tag = "4")]
    pub consumed: bool,
    #[prost(bool, tag = "5")]
    pub dead: bool,
}

/// What has happened to a message since it was accepted. The default is pending, with no attempt made.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Progress {
    pub state: State,
    /// Sends that were confirmed or failed.
    pub attempts: u32,
    /// Failed attempts since it was accepted, retried by hand or resent.
    pub failures: u32,
    /// How often it was sent again from its retained copy.
    pub resends: u32,
    pub last_error: Option<String>,
    pub failed_at: Option<Time>,
    pub next_attempt_at: Option<Time>,
    pub confirmed_at: Option<Time>,
    pub overdue_at: Option<Time>,
    pub finished_at: Option<Time>,
    pub key_until: Option<Time>,
    pub forget_at: Option<Time>,
    /// By then a cancelled message has left the wait queue that it was in.
    pub cancellation_until: Option<Time>,
    /// Boxed, because it is large and most records have none.
    pub lease: Option<Box<Lease>>,
    /// By then it, or its waiting copy, should have come out of the wait queues. Format 2 did not record that.
    pub expected_by: Option<Time>,
    /// It was scheduled, and nobody may be left who knows whether it was forwarded.
    pub is_in_doubt: bool,
    /// How often a replica has handed it to another.
    pub handovers: u32,
    /// The journal that has the message itself, unless this one does. The record is then a *remote* one.
    pub holder: Option<StoredId>,
    /// The cluster that its idempotency key belongs to, if that is not this gateway's.
    pub foreign_cluster: Option<u64>,
    /// For a message that waits or is leased, the [epoch](crate::topology::Epoch) of its queue.
    pub epoch: u64,
    /// In the record of a backoff, the id of its message.
    pub backoff_of: Option<StoredId>,
    /// In that record, the deliveries that have failed.
    pub failed_deliveries: Vec<FailedAttempt>,
}

impl State {
    pub fn name(self) -> &'static str {
        match self {
            Self::Pending => "pending",
            Self::Parked => "parked",
            Self::Confirmed => "confirmed",
            Self::Overdue => "overdue",
            Self::Consumed => "consumed",
            Self::Dead => "dead",
            Self::Cancelled => "cancelled",
            Self::Expired => "expired",
            Self::Scheduled => "scheduled",
            Self::Leased => "leased",
            Self::Retrying => "retrying",
        }
    }
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl Metadata {
    pub(super) fn of(broker: &str, message: &Message) -> Self {
        let (queue, exchange) = match &message.destination {
            Destination::Queue(queue) => (Some(String::from(&**queue)), None),
            Destination::Exchange(exchange) => (None, Some(String::from(&**exchange))),
        };
        let properties = &message.properties;
        let tracked = |(name, tracking): &(QueueName, Tracking)| TrackedQueue {
            name: String::from(&**name),
            track_ms: tracking.within.as_millis() as u64,
            max_resends: tracking.max_resends,
            ..TrackedQueue::default()
        };
        let mut metadata = Self {
            broker: broker.into(),
            owner: String::from(&*message.owner),
            queue,
            exchange,
            routing_key: String::from(&*message.routing_key),
            accepted_at: message.accepted_at.into(),
            deliver_at: message.deliver_at.map(Time::from),
            ttl_ms: message.ttl.map(|ttl| ttl.as_millis() as u64),
            message_id: properties.message_id.as_deref().map(String::from),
            correlation_id: properties.correlation_id.as_deref().map(String::from),
            idempotency_key: properties.idempotency_key.clone(),
            fingerprint: properties.idempotency_key.as_ref().map(|_| keys::fingerprint(broker, message).into()),
            body_bytes: message.body.len() as u32,
            weight: message.weight().try_into().unwrap_or(u32::MAX),
            track_ms: message.tracking.map(|tracking| tracking.within.as_millis() as u64),
            max_resends: message.tracking.map_or(0, |tracking| tracking.max_resends),
            group: properties.group.as_deref().map(String::from),
            key_scope: message.key_scope.clone(),
            invocation: message.invocation.map(Into::into),
            tracked_queues: message.tracked_queues.iter().map(tracked).collect(),
        };
        metadata.follow_awaited_queues();
        metadata
    }

    /// The tracked queues in which it is neither consumed nor dead.
    pub fn awaited_queues(&self) -> impl Iterator<Item = &TrackedQueue> {
        self.tracked_queues.iter().filter(|queue| !queue.consumed && !queue.dead)
    }

    /// A resend goes to every awaited queue, so it comes no sooner and no more often than each of them allows.
    pub(super) fn follow_awaited_queues(&mut self) {
        self.track_ms = self.awaited_queues().map(|queue| queue.track_ms).max().or(self.track_ms);
        self.max_resends = self.awaited_queues().map(|queue| queue.max_resends).min().unwrap_or(self.max_resends);
    }

    /// The ids that its publisher gave it.
    pub fn ids(&self) -> impl Iterator<Item = &str> + Clone {
        [&self.message_id, &self.correlation_id, &self.idempotency_key].into_iter().filter_map(Option::as_deref)
    }

    pub fn destination(&self) -> io::Result<Destination> {
        let destination = match &self.queue {
            Some(queue) => QueueName::new(queue).map(Destination::Queue),
            None => ExchangeName::new(self.exchange.as_deref().unwrap_or_default()).map(Destination::Exchange),
        };
        destination.map_err(damaged)
    }

    pub fn expires_at(&self) -> Option<Time> {
        self.ttl_ms.map(|ttl| self.deliver_at.unwrap_or(self.accepted_at).plus(Duration::from_millis(ttl)))
    }

    /// The digest of the idempotency key, or `None` once that has expired.
    pub(super) fn live_key(&self) -> Option<keys::Digest> {
        self.fingerprint
            .as_ref()
            .and(self.idempotency_key.as_ref())
            .map(|key| keys::digest(self.key_scope.as_ref().unwrap_or(&self.owner), key))
    }
}

impl Status {
    pub fn state(&self) -> State {
        self.progress.state
    }

    /// The id by which callers know its message.
    pub fn message_id(&self) -> MessageId {
        self.progress.backoff_of.map_or(self.id, Into::into)
    }

    pub fn is_remote(&self) -> bool {
        self.progress.holder.is_some()
    }

    /// Whether its holder needs its headers and body no more.
    pub fn is_finished(&self) -> bool {
        match self.state() {
            State::Pending | State::Parked | State::Overdue | State::Scheduled | State::Retrying => false,
            State::Confirmed => self.progress.finished_at.is_some(),
            State::Leased => self.progress.lease.as_deref().is_none_or(Lease::is_finished),
            State::Consumed | State::Dead | State::Cancelled | State::Expired => true,
        }
    }

    /// Whether this journal has its headers and body.
    pub fn is_held(&self) -> bool {
        !self.is_remote() && !self.is_finished()
    }

    /// Whether it has an idempotency key that lasts, and that counts on this gateway.
    pub(super) fn has_key(&self) -> bool {
        self.metadata.fingerprint.is_some() && self.progress.foreign_cluster.is_none()
    }

    pub(super) fn key(&self) -> Option<keys::Digest> {
        self.metadata.live_key().filter(|_| self.has_key())
    }

    /// Whether it was cancelled before it was due, so that no consumer gets it.
    pub fn is_cancelled_in_time(&self) -> bool {
        self.state() == State::Cancelled && self.progress.finished_at < self.metadata.deliver_at
    }

    pub(super) fn tree(&self) -> Tree {
        match self.state() {
            State::Pending | State::Parked | State::Confirmed | State::Overdue if self.is_remote() => Tree::Finished,
            State::Pending if self.progress.next_attempt_at.is_none() => Tree::Untried,
            State::Pending => Tree::Retrying,
            State::Parked => Tree::Parked,
            State::Confirmed if self.progress.finished_at.is_none() => Tree::Tracked,
            State::Overdue => Tree::Overdue,
            State::Scheduled | State::Retrying => Tree::Scheduled,
            State::Leased => Tree::Leases,
            _ if self.progress.cancellation_until.is_some() => Tree::Cancelled,
            _ => Tree::Finished,
        }
    }
}
