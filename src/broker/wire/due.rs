//! The marks on a message that waits: its queue's epoch, and the lease that it is the waiting copy of.

use std::time::Duration;

use jiff::Timestamp;
use lapin::types::AMQPValue;

use super::outgoing::{OwnQueue, header};
use crate::{
    broker::{Delivery, Outgoing},
    message::{Destination, MessageId, QueueName},
    topology::Epoch,
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LeaseCopy {
    /// The journal that has the lease, and the id of its record there.
    pub origin: MessageId,
    pub id: MessageId,
    /// The end of the lease, as far as the last gateway that had the copy knew.
    pub ends_at: Timestamp,
    /// How long it has waited since then.
    pub unanswered: Duration,
}

/// The [epoch](Epoch) in which a queue had a message.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct QueueEpoch {
    pub queue: QueueName,
    pub number: u64,
}

impl Outgoing {
    /// The queue that it is for, if it is going to wait and has no epoch yet.
    pub fn needs_epoch_of(&self) -> Option<QueueName> {
        let AMQPValue::LongString(name) = self.headers.get(header::TO_QUEUE)? else { return None };
        let is_needed = self.is_going_to_wait() && !self.headers.contains_key(header::EPOCH);
        QueueName::new(str::from_utf8(name.as_bytes()).ok()?).ok().filter(|_| is_needed)
    }

    pub fn epoch(&self) -> Option<&QueueEpoch> {
        self.epoch.as_deref()
    }

    /// The redrive of a dead letter of `consign.due` goes straight to that queue.
    fn is_going_to_wait(&self) -> bool {
        matches!(self.own_queue, Some(OwnQueue::Wait)) || self.destination == Destination::Queue(QueueName::due())
    }

    #[must_use]
    pub fn in_epoch(mut self, epoch: QueueEpoch) -> Self {
        if self.is_going_to_wait() {
            self.set_int(header::EPOCH, epoch.number.cast_signed());
        }
        Self { epoch: (epoch.number != Epoch::UNKNOWN).then(|| epoch.into()), ..self }
    }

    /// Marks it as a waiting copy.
    #[must_use]
    pub fn for_lease(mut self, copy: &LeaseCopy) -> Self {
        self.set_text(header::LEASE, &copy.id.to_string());
        self.set_text(header::LEASE_ORIGIN, &copy.origin.to_string());
        self.set_int(header::LEASE_ENDS_AT, copy.ends_at.as_millisecond());
        self.set_int(header::LEASE_UNANSWERED, copy.unanswered.as_millis() as i64);
        self.set_int(header::DUE_AT, copy.ends_at.as_millisecond());
        self
    }
}

impl Delivery {
    pub fn waits_for_queue(&self) -> Option<QueueName> {
        QueueName::new(&self.text_header(header::TO_QUEUE)?).ok()
    }

    /// For a delivery from `consign.due` or `consign.held`. `None` if it is not known.
    pub fn epoch(&self) -> Option<QueueEpoch> {
        let queue = self.waits_for_queue()?;
        // A release that had no epochs has sent one that comes from a wait queue with none.
        let number = self.int_header(header::EPOCH).or(self.header("x-death").map(|_| 0))?.try_into().ok()?;
        (number != Epoch::UNKNOWN).then_some(QueueEpoch { queue, number })
    }

    pub fn lease_copy(&self) -> Option<LeaseCopy> {
        Some(LeaseCopy {
            id: self.text_header(header::LEASE)?.parse().ok()?,
            origin: self.text_header(header::LEASE_ORIGIN)?.parse().ok()?,
            ends_at: self.time_header(header::LEASE_ENDS_AT)?,
            unanswered: Duration::from_millis(self.int_header(header::LEASE_UNANSWERED)?.try_into().ok()?),
        })
    }
}
