//! What passes through the wait queues besides delayed messages and retries.

use std::time::Duration;

use jiff::Timestamp;

use super::outgoing::header;
use crate::{
    broker::{Delivery, Outgoing},
    message::{MessageId, QueueName, later},
};

/// Marks a message as the waiting copy of a persisted lease.
#[derive(Clone, Debug, PartialEq)]
pub struct LeaseCopy {
    /// The journal that has the lease, and the id of its record there.
    pub origin: MessageId,
    pub id: MessageId,
    /// The replica that holds the lease.
    pub holder: Option<String>,
    /// The end of the lease, as its holder last said.
    pub ends_at: Timestamp,
    /// How long it has waited since then without an answer from its holder.
    pub unanswered: Duration,
}

/// An empty message about the cancellation of another.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Note {
    /// It has served its purpose once it is routed.
    Probe,
    /// It is due at this time, by which the cancelled message has left the wait queue that it was in.
    Passed(Timestamp),
    /// When it is due, the cancellation that was needed until this time is removed.
    Forget(Timestamp),
}

impl Note {
    fn name(self) -> &'static str {
        match self {
            Self::Probe => "probe",
            Self::Passed(_) => "passed",
            Self::Forget(_) => "forget",
        }
    }
}

impl Outgoing {
    pub fn note(note: Note, about: MessageId) -> Self {
        let mut message = Self::empty(QueueName::due());
        message.set_text(header::NOTE, note.name());
        message.set_text(header::ID, &about.to_string());
        if let Note::Passed(until) | Note::Forget(until) = note {
            message.set_int(header::NOTE_UNTIL, until.as_millisecond());
        }
        message
    }

    /// Marks it as a waiting copy. A release that does not know the mark delivers it `timeout` after the lease's end.
    #[must_use]
    pub fn for_lease(mut self, copy: &LeaseCopy, timeout: Duration) -> Self {
        self.set_text(header::LEASE, &copy.id.to_string());
        self.set_text(header::LEASE_ORIGIN, &copy.origin.to_string());
        copy.holder.iter().for_each(|holder| self.set_text(header::LEASE_HOLDER, holder));
        self.set_int(header::LEASE_ENDS_AT, copy.ends_at.as_millisecond());
        self.set_int(header::LEASE_UNANSWERED, copy.unanswered.as_millis() as i64);
        self.set_int(header::DUE_AT, later(copy.ends_at, timeout).as_millisecond());
        self
    }
}

impl Delivery {
    /// Its kind, the id that it is about, and when it is due.
    pub fn note(&self) -> Option<(Note, MessageId, Timestamp)> {
        let name = self.text_header(header::NOTE)?;
        let until = self.time_header(header::NOTE_UNTIL).unwrap_or_default();
        let note =
            [Note::Probe, Note::Passed(until), Note::Forget(until)].into_iter().find(|note| note.name() == name)?;
        Some((note, self.id()?.parse().ok()?, self.time_header(header::DUE_AT).unwrap_or_default()))
    }

    pub fn lease_copy(&self) -> Option<LeaseCopy> {
        Some(LeaseCopy {
            id: self.text_header(header::LEASE)?.parse().ok()?,
            origin: self.text_header(header::LEASE_ORIGIN)?.parse().ok()?,
            holder: self.text_header(header::LEASE_HOLDER),
            ends_at: self.time_header(header::LEASE_ENDS_AT)?,
            unanswered: Duration::from_millis(self.int_header(header::LEASE_UNANSWERED)?.try_into().ok()?),
        })
    }
}
