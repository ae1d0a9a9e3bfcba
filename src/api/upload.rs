//! Reading a request's body within the deadlines, and within `limits.request_memory`.

use std::time::Duration;

use axum::body::Body;
use bytes::Bytes;
use futures_util::FutureExt;
use http_body_util::BodyExt;
use tokio::time::{Instant, timeout};

use crate::{
    error::{Code, Error, Result},
    gateway::RequestContext,
    message::duration::show,
    quota::{Permit, Quota},
};

/// The first bytes of an upload are not metered, so that acks and probes get through when memory is full.
const FREE_BYTES: usize = 4 << 10;
/// The last quarter of the memory is kept for uploads up to this size, so that large ones cannot shut out the rest.
const SMALL_BYTES: u64 = 16 << 10;
/// While memory is short, an upload may be silent only this long.
const SILENCE_UNDER_PRESSURE: Duration = Duration::from_secs(2);

pub struct Upload {
    pub body: Body,
    pub permit: Permit,
    context: RequestContext,
    /// The time spent so far waiting for this message's bytes.
    waited: Duration,
}

pub fn charge(memory: &Quota, permit: &mut Permit, bytes: usize) -> Result<()> {
    let (limit, bytes) = (memory.limit(), bytes as u64);
    permit.grow(bytes, if permit.amount() + bytes <= SMALL_BYTES { limit } else { limit - limit / 4 })
}

impl Upload {
    pub fn new(body: Body, context: RequestContext) -> Self {
        Self { body, permit: context.quotas().memory.empty_permit(context.tenant()), context, waited: Duration::ZERO }
    }

    /// Reads the next chunk. A stream may be silent between messages for any length of time.
    pub async fn next_without_timeout(&mut self) -> Result<Option<Bytes>> {
        let frame = self.body.frame().await.transpose();
        let frame = frame.map_err(|error| Error::invalid(format!("the upload was cut short or malformed: {error}")))?;
        Ok(frame.map(|frame| frame.into_data().unwrap_or_default()))
    }

    pub async fn next(&mut self) -> Result<Option<Bytes>> {
        // Most bodies come with their headers, and need no timer.
        if let Some(next) = self.next_without_timeout().now_or_never() {
            return next;
        }
        Box::pin(self.wait_for_next()).await
    }

    async fn wait_for_next(&mut self) -> Result<Option<Bytes>> {
        let (limits, began) = (*self.context.limits(), Instant::now());
        loop {
            let next = timeout(SILENCE_UNDER_PRESSURE.min(limits.silence), self.next_without_timeout()).await;
            let (silent, memory) = (began.elapsed(), &self.context.quotas().memory);
            let cause = match next {
                _ if self.waited + silent >= limits.transfer => {
                    format!("took over {} (limits.transfer)", show(limits.transfer))
                }
                Ok(next) => {
                    self.waited += silent;
                    return next;
                }
                Err(_) if silent >= limits.silence => {
                    format!("was silent for {} (limits.silence)", show(limits.silence))
                }
                Err(_) if self.permit.amount() > 0 && memory.used() > memory.limit() / 2 => {
                    "stalled while the gateway was short of memory (limits.request_memory)".into()
                }
                Err(_) => continue,
            };
            return Err(Error {
                retryable: true,
                ..Code::RequestTimeout.with(format!("the upload {cause}; send it again"))
            });
        }
    }

    /// Grows the memory permit to cover `total` buffered bytes.
    pub fn hold(&mut self, total: usize) -> Result<()> {
        match total.saturating_sub(FREE_BYTES + self.permit.amount() as usize) {
            0 => Ok(()),
            more => charge(&self.context.quotas().memory, &mut self.permit, more),
        }
    }

    /// Resets the permit and the transfer time for a stream's next message.
    pub fn restart(&mut self) {
        self.permit.clear();
        self.waited = Duration::ZERO;
    }
}
