//! Keeping one lease alive. Only this machine's monotonic clock is used, because the gateway's may differ.

use std::time::Duration;

use reqwest::Method;
use serde::de::IgnoredAny;
use tokio::time::{Instant, sleep, sleep_until, timeout_at};

use crate::{
    api::model::{
        consume::{ExtendBody, LeaseView, ReceiptsBody, RejectBody},
        request::{ReplyBody, ReplyResult},
    },
    cli::client::{error::RequestError, remote::Remote},
    error::Code,
    message::{
        duration::{self, HumanDuration},
        until,
    },
};

/// An extension takes time to reach the gateway, and must not pass the lease's limit when it does.
const MARGIN: Duration = Duration::from_millis(500);

/// A persisted lease does not end while its holder is away for up to this long, by default.
const HOLDER_AWAY: Duration = Duration::from_secs(60);

/// The last try within a lease needs this long to be answered.
const LAST_TRY: Duration = Duration::from_millis(100);

fn is_holder_away(fault: &RequestError) -> bool {
    matches!(fault.code(), Some(Code::PeerUnavailable | Code::ShuttingDown))
}

pub struct Lease<'a> {
    remote: &'a Remote,
    queue: &'a str,
    receipt: String,
    visibility: Duration,
    ends: Instant,
    /// It cannot be extended past this.
    limit: Instant,
    /// How long past its end it may wait for its holder.
    holder_away: Duration,
}

impl<'a> Lease<'a> {
    /// Call it as soon as the message arrives, because the lease is timed from now.
    pub fn new(remote: &'a Remote, queue: &'a str, lease: &LeaseView, visibility: Duration) -> Self {
        let ends = Instant::now() + visibility;
        let limit = ends + until(lease.lease_extendable_until, lease.lease_expires_at).min(duration::YEAR);
        // The leases of an ordered queue are not persisted.
        let holder_away = if lease.message.properties.group.is_some() { Duration::ZERO } else { HOLDER_AWAY };
        Self { remote, queue, receipt: lease.receipt.clone(), visibility, ends, limit, holder_away }
    }

    /// Extends the lease each time a third of it has passed. Returns only when the lease is lost, with the reason.
    pub async fn keep(&mut self) -> String {
        loop {
            sleep_until(self.ends - self.visibility * 2 / 3).await;
            let mut asked_at = Instant::now();
            let length = self.visibility.min((self.limit - asked_at).saturating_sub(MARGIN));
            if asked_at + length > self.ends {
                let body = ExtendBody { receipts: vec![self.receipt.clone()], visibility: Some(HumanDuration(length)) };
                // A request that hangs must leave time for another.
                let call = self.remote.post(&["queues", self.queue, "extend"], &body).within(self.visibility / 3);
                let mut extended =
                    timeout_at(self.ends, call.send_with_retries::<IgnoredAny>(self.ends - LAST_TRY)).await;
                // The lease goes on while its holder restarts. Silence does not show that, so it ends the lease on time.
                while Instant::now() < self.ends + self.holder_away
                    && extended.as_ref().is_ok_and(|it| it.as_ref().is_err_and(is_holder_away))
                {
                    sleep(Duration::from_secs(1)).await;
                    asked_at = Instant::now();
                    extended = Ok(call.send().await);
                }
                match extended {
                    Ok(Ok(_)) if length == self.visibility => {
                        self.ends = asked_at + length;
                        continue;
                    }
                    Ok(Ok(_)) => self.ends = asked_at + length,
                    Ok(Err(fault)) if fault.code() == Some(Code::LeaseTooLong) => {}
                    Ok(Err(fault)) => return fault.to_string(),
                    Err(_) => return "it ran out while the gateway could not extend it".into(),
                }
            }
            sleep_until(self.ends).await;
            return "it has lasted as long as the gateway allows".into();
        }
    }

    /// Replies, which also acks. It retries as [`Self::settle`] does.
    pub async fn reply(&self, body: &ReplyBody) -> Result<ReplyResult, RequestError> {
        let call = self.remote.post(&["queues", self.queue, "reply"], body);
        call.send_with_retries(self.ends + HOLDER_AWAY).await
    }

    /// Settles the message, and retries for as long as the lease may last.
    pub async fn settle(self, verb: &str, reason: Option<&str>) -> Result<(), RequestError> {
        let receipts = vec![self.receipt];
        let call = self.remote.call(Method::POST, &["queues", self.queue, verb]);
        let call = match reason {
            // A nack takes the same body.
            Some(reason) => call.json(&RejectBody { receipts, reason: Some(reason.into()) }),
            None => call.json(&ReceiptsBody { receipts }),
        };
        call.send_with_retries::<IgnoredAny>(self.ends + HOLDER_AWAY).await.map(drop)
    }
}
