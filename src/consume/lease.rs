//! What the engine and the persisted leases both know of a lease.

use std::sync::Arc;

use jiff::Timestamp;

use super::Receipt;
use crate::{
    broker::Delivery,
    error::{Code, Error},
};

/// A lease that the engine has.
pub struct OpenLease {
    pub receipt: Receipt,
    pub delivery: Arc<Delivery>,
    pub ends_at: Timestamp,
    pub extendable_until: Timestamp,
}

pub fn lease_ended_error() -> Error {
    Code::LeaseExpired
        .with("this lease has ended, or is not of this queue and token; the message will be, or was, delivered again")
}
