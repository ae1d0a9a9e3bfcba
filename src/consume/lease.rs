//! What the engine and the persisted leases both know of a lease.

use std::sync::Arc;

use jiff::Timestamp;

use super::Receipt;
use crate::{
    broker::{Delivery, Received},
    cluster::log::SharedLog,
    error::{Code, Error},
    journal::{Backoff, Event, Retry},
    message::{Headers, Properties, QueueName},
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

/// What the journal records of a backoff. `None` if the message's id is not one that a gateway made.
pub fn retry_of(
    delivery: &Delivery,
    queue: &QueueName,
    failed_attempts: u32,
    due: Timestamp,
    reason: &str,
) -> Option<Retry> {
    let Received { id, later_id, properties, body, .. } = delivery.received();
    let backoff = Backoff { id: later_id.or_else(|| id?.parse().ok())?, queue: queue.clone(), failed_attempts, due };
    let properties = Properties { headers: Headers::new(), ..properties };
    Some(Retry { backoff, reason: reason.into(), properties, body_bytes: body.len() })
}

/// Call it once the broker has their copies.
pub async fn record_retries(log: Arc<SharedLog>, retries: Vec<Retry>, epoch: u64) {
    let status =
        |retry: &Retry| retry.status(log.broker().name(), log.journal().origin(), epoch, Some(Timestamp::now()));
    log.record(retries.iter().map(|retry| Event::Record(Box::new((status(retry), None)))).collect()).await;
}
