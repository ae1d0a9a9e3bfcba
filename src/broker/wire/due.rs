//! The mark on the waiting copy of a persisted lease.

use std::time::Duration;

use jiff::Timestamp;

use super::outgoing::header;
use crate::{
    broker::{Delivery, Outgoing},
    message::MessageId,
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

impl Outgoing {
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
    pub fn lease_copy(&self) -> Option<LeaseCopy> {
        Some(LeaseCopy {
            id: self.text_header(header::LEASE)?.parse().ok()?,
            origin: self.text_header(header::LEASE_ORIGIN)?.parse().ok()?,
            ends_at: self.time_header(header::LEASE_ENDS_AT)?,
            unanswered: Duration::from_millis(self.int_header(header::LEASE_UNANSWERED)?.try_into().ok()?),
        })
    }
}
