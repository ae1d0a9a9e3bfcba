//! The record of a message that waits in the broker for its next attempt.
//!
//! No journal has its body, so it is a remote record everywhere. Its id follows from the waiting copy's headers, so the
//! gateway that forwards the copy can end it. It only serves counts and searches: no message depends on it.

use std::{ops::RangeInclusive, time::Duration};

use jiff::Timestamp;

use super::{Event, Metadata, Progress, State, Status, Time, keys};
use crate::message::{FailedAttempt, Headers, MessageId, Properties, QueueName};

/// Beyond this many on one broker, no more are recorded.
pub const MAX_BACKOFFS: u64 = 1_000_000;
/// A record that nobody has ended goes this long after its due time.
const KEEP_OVERDUE: Duration = Duration::from_secs(60);
/// The record of one that has ended stays this long, so that a search still shows why the message failed.
const KEEP_ENDED: Duration = Duration::from_secs(300);
const UUID_VERSION: u128 = 0xf << 76;
const HASH: u128 = u32::MAX as u128;

/// What names one backoff.
#[derive(Clone)]
pub struct Backoff {
    pub id: MessageId,
    pub queue: QueueName,
    pub failed_attempts: u32,
    pub due: Timestamp,
}

/// A backoff, with what a search needs to know of its message.
#[derive(Clone)]
pub struct Retry {
    pub backoff: Backoff,
    pub failures: Vec<FailedAttempt>,
    pub properties: Properties,
    pub body_bytes: usize,
}

/// The records of a message's backoffs are among these ids. They are UUIDs of version 8, which no message has.
pub fn ids_of(message: MessageId) -> RangeInclusive<MessageId> {
    let first = u128::from(message) & !(UUID_VERSION | HASH) | 8 << 76;
    first.into()..=(first | HASH).into()
}

impl Backoff {
    fn record(&self, broker: &str, state: State, origin: MessageId) -> Status {
        let (due, attempts) = (Time::from(self.due), self.failed_attempts);
        let hash = keys::hash(&[&self.id.to_bytes(), self.queue.as_bytes(), &attempts.to_be_bytes(), &due.to_bytes()]);
        Status {
            id: (u128::from(*ids_of(self.id).start()) | u128::from_be_bytes(hash) & HASH).into(),
            metadata: Metadata {
                broker: broker.into(),
                queue: Some(String::from(&*self.queue)),
                accepted_at: self.id.time().into(),
                ..Metadata::default()
            },
            progress: Progress {
                state,
                attempts,
                forget_at: Some(due.plus(KEEP_OVERDUE)),
                holder: Some(origin.into()),
                backoff_of: Some(self.id.into()),
                ..Progress::default()
            },
        }
    }

    /// `origin` is the journal that records the end.
    pub fn ended(&self, broker: &str, origin: MessageId, now: Timestamp) -> Event {
        let mut status = self.record(broker, State::Confirmed, origin);
        status.progress.finished_at = Some(now.into());
        Event::Record(Box::new((status, None)))
    }
}

impl Retry {
    pub fn new(backoff: Backoff, failures: Vec<FailedAttempt>, properties: Properties, body_bytes: usize) -> Self {
        Self { backoff, failures, properties: Properties { headers: Headers::new(), ..properties }, body_bytes }
    }

    pub fn status(&self, broker: &str, origin: MessageId, epoch: u64) -> Status {
        let Self { backoff, failures, properties, body_bytes } = self;
        let Status { id, metadata, progress } = backoff.record(broker, State::Retrying, origin);
        let metadata = Metadata {
            message_id: properties.message_id.as_deref().map(String::from),
            correlation_id: properties.correlation_id.as_deref().map(String::from),
            idempotency_key: properties.idempotency_key.clone(),
            group: properties.group.as_deref().map(String::from),
            body_bytes: *body_bytes as u32,
            ..metadata
        };
        let progress = Progress {
            last_error: failures.last().map(|last| last.reason.clone()),
            failed_at: failures.last().map(|last| last.time().into()),
            failed_deliveries: failures.clone(),
            next_attempt_at: Some(backoff.due.into()),
            epoch,
            ..progress
        };
        Status { id, metadata, progress }
    }

    /// As [`Backoff::ended`], for a message that has gone back to its queue.
    pub fn ended(&self, broker: &str, origin: MessageId, now: Timestamp) -> Event {
        let mut status = self.status(broker, origin, 0);
        status.end_backoff(now.into());
        status.progress.forget_at = status.progress.forget_at.max(Some(Time::from(now).plus(KEEP_ENDED)));
        Event::Record(Box::new((status, None)))
    }
}

impl Status {
    /// `None` unless it is the record of one that has not ended.
    pub fn backoff(&self) -> Option<Backoff> {
        let (id, due) = (self.progress.backoff_of?.get(), self.progress.next_attempt_at?.get());
        let queue = QueueName::new(self.metadata.queue.as_deref()?).ok()?;
        Some(Backoff { id, queue, failed_attempts: self.progress.attempts, due })
    }

    /// The record stays for as long as it would have, so that no late copy of the open one brings it back.
    pub(super) fn end_backoff(&mut self, now: Time) {
        let progress = &mut self.progress;
        (progress.state, progress.finished_at, progress.next_attempt_at) = (State::Confirmed, Some(now), None);
    }
}
