//! Settling a persisted lease that the ledger does not have: another gateway's, or one that has ended.
//!
//! Only the journal's record is needed. A nack, a reject or a release is recorded as unsent, and is carried out by the
//! holder, or else when the waiting copy next comes by.

use std::time::{Duration, Instant};

use jiff::Timestamp;

use super::{Persisted, ended};
use crate::{
    broker::Tracked,
    cluster::tracking::{Completion, Progress},
    consume::{LeasedRequest, Receipt, SettleResult, Settlement, lease_ended_error},
    error::Result,
    journal::{Lease, Status, UnsentSettlement},
    message::{QueueName, ShortText, later},
    telemetry::metrics::METRICS,
};

/// The settlement that another gateway has taken, if that has yet to be carried out.
pub(super) fn unsent_settlement(record: &Lease) -> Option<Settlement> {
    let (unsent, reason) = record.unsent.as_ref().map(|unsent| (unsent, unsent.reason.clone()))?;
    let all = [
        Settlement::Release,
        Settlement::Reject { reason: reason.clone() },
        Settlement::Nack { delay: unsent.delay(Timestamp::now()), reason },
    ];
    all.into_iter().find(|how| record.ended_by.as_deref() == Some(how.name()))
}

fn tracked(record: &Lease) -> Option<Tracked> {
    let (origin, id) = (record.tracked_origin?.get(), record.message_id.as_ref()?.parse().ok()?);
    Some(Tracked { origin, id, is_by_queue: record.is_tracked_by_queue })
}

impl Persisted {
    /// The journal's record of a lease, if this receipt is valid for it.
    pub(super) async fn record_of(&self, queue: &QueueName, receipt: Receipt) -> Result<Option<Status>> {
        let Some(id) = self.journal.leases().id_of(receipt.number()) else { return Ok(None) };
        Ok(self.journal.look_up(id).await?.status.filter(|Status { metadata, progress, .. }| {
            (metadata.broker.as_str(), metadata.queue.as_deref()) == (self.broker.name(), Some(queue))
                && progress.lease.as_ref().is_some_and(|lease| lease.tenant == receipt.holder())
        }))
    }

    /// For a lease of any holder. `None` unless it is open or was acked.
    pub async fn leased_request(&self, queue: &QueueName, receipt: Receipt) -> Result<Option<LeasedRequest>> {
        self.loaded().await;
        let is_open_here =
            || self.ledger.lock().find(queue, receipt).is_some_and(|(_, entry)| entry.ends > Instant::now());
        if !is_open_here() {
            self.log.catch_up().await?;
        }
        let Some(status) = self.record_of(queue, receipt).await? else { return Ok(None) };
        let Some(record) = &status.progress.lease else { return Ok(None) };
        let is_open = if status.is_remote() { record.ends_at.get() > Timestamp::now() } else { is_open_here() };
        if record.ended_by.is_some() || !is_open {
            return Ok((record.ended_by.as_deref() == Some(Settlement::Ack.name())).then_some(LeasedRequest::Acked));
        }
        let text = |text: &Option<String>| text.as_deref().map(ShortText::new).transpose();
        let reply_to = match text(&record.reply_to)? {
            // Format 2 has it only with the message.
            None => self.journal.find(status.id).await?.and_then(|found| found.message?.properties.reply_to),
            recorded => recorded,
        };
        Ok(Some(LeasedRequest::Open { reply_to, correlation_id: text(&status.metadata.correlation_id)? }))
    }

    /// `at` is when the request arrived.
    pub(super) async fn settle_by_record(
        &self,
        queue: &QueueName,
        status: Status,
        how: &Settlement,
        at: Instant,
    ) -> SettleResult {
        let (is_remote, now) = (status.is_remote(), Timestamp::now());
        let record = *status.progress.lease.ok_or_else(lease_ended_error)?;
        let unsent = |record: Lease, delay: Option<Duration>, reason: &str| {
            let delay_ms = delay.map(|delay| delay.as_millis() as u64);
            Lease {
                unsent: Some(UnsentSettlement { at: now.into(), delay_ms, reason: reason.into() }),
                ..ended(record, how.name())
            }
        };
        let record = match how {
            _ if record.ended_by.as_deref() == Some(how.name()) => record,
            _ if record.ended_by.is_some() || !is_remote || later(record.ends_at.get(), at.elapsed()) <= now => {
                return Err(lease_ended_error());
            }
            Settlement::Extend { visibility } => self.extend(queue, record, *visibility, now)?,
            Settlement::Ack => {
                METRICS.queue(self.broker.name(), queue).acks.inc();
                let completion = Completion::of(tracked(&record), Some(queue), Progress::Consumed);
                self.log.report_completions(Vec::from_iter(completion)).await;
                ended(record, how.name())
            }
            Settlement::Nack { delay, reason } => unsent(record, *delay, reason),
            Settlement::Reject { reason } => unsent(record, None, reason),
            Settlement::Release => unsent(record, None, ""),
        };
        let ended_by = record.ended_by.clone();
        let holder = status.progress.holder.map_or(self.journal.origin(), Into::into);
        let written = self.write_for(holder, queue, status.id, record).await;
        // Another settlement may have come first.
        let merged =
            written?.progress.lease.filter(|merged| merged.ended_by == ended_by).ok_or_else(lease_ended_error)?;
        Ok(ended_by.is_none().then(|| merged.ends_at.get()))
    }
}
