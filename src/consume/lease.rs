//! What the engine and the persisted leases both know of a lease.

use std::sync::Arc;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::Receipt;
use crate::{
    broker::Delivery,
    cluster::log::SharedLog,
    error::{Code, Error},
    journal::{Backoff, Event, Retry},
    message::{FailedAttempt, QueueName, ShortText},
};

/// A lease that the engine has.
pub struct OpenLease {
    pub receipt: Receipt,
    pub delivery: Arc<Delivery>,
    pub began_at: Timestamp,
    pub attempt: u32,
    pub failures: Vec<FailedAttempt>,
    pub ends_at: Timestamp,
    pub extendable_until: Timestamp,
}

/// What a reply needs to know of a lease. Replicas send this to each other.
#[derive(Serialize, Deserialize)]
pub enum LeasedRequest {
    Open {
        reply_to: Option<ShortText>,
        correlation_id: Option<ShortText>,
    },
    /// It was acked, so this reply is a repeat.
    Acked,
}

pub fn lease_ended_error() -> Error {
    Code::LeaseExpired
        .with("this lease has ended, or is not of this queue and token; the message will be, or was, delivered again")
}

/// Call it once the broker has their copies.
pub async fn record_retries(log: Arc<SharedLog>, retries: Vec<Retry>, epoch: u64) {
    let status = |retry: &Retry| retry.status(log.broker().name(), log.journal().origin(), epoch);
    log.record(retries.iter().map(|retry| Event::Record(Box::new((status(retry), None)))).collect()).await;
}

/// What the journal records of a backoff. `None` if the message's id is not one that a gateway made.
pub fn retry_of(
    delivery: &Delivery,
    queue: &QueueName,
    failed_attempts: u32,
    due: Timestamp,
    failures: Vec<FailedAttempt>,
) -> Option<Retry> {
    let message = delivery.received();
    let id = message.later_id.or_else(|| message.id.as_ref()?.parse().ok())?;
    Some(Retry::new(
        Backoff { id, queue: queue.clone(), failed_attempts, due },
        failures,
        message.properties,
        message.body.len(),
    ))
}
