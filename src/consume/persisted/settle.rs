//! Settling and expiring this gateway's persisted leases.
//!
//! An ack and an extension need only the journal. Any other end sends the message from there, and the lease ends when
//! the broker has confirmed that. Until then it stays open, so a settlement that fails can be sent again.

use std::{
    pin::pin,
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::{TryFutureExt, future::join_all};
use jiff::Timestamp;
use tokio::time::sleep_until;

use super::{
    Persisted, ended, extended,
    ledger::{Entry, Phase},
    remote::unsent_settlement,
    send::LeasedMessage,
};
use crate::{
    broker::{Outgoing, QueueEpoch},
    consume::{Receipt, SettleResult, Settlement, lease_ended_error},
    error::{Code, Error, Result},
    journal::{Change, Event, FoundMessage, Lease, Status},
    message::{MessageId, QueueName, duration::show, later, until},
    telemetry::metrics::METRICS,
};

pub const MAX_SENDING_BYTES: usize = 16 << 20;
/// A small message counts as this large, which bounds how many are sent at once.
const LEAST_WEIGHT: usize = 64 << 10;
const MAX_EXPIRING: usize = 1024;
const TICK: Duration = Duration::from_millis(500);
const RETRY_EVERY: Duration = Duration::from_secs(1);

/// What is left to do for a settlement, once the ledger has seen it.
enum Begun<F> {
    Flush(F, Option<Timestamp>),
    /// Its message must be read from the journal.
    Send(MessageId),
    /// An earlier settlement of it is in progress.
    Wait,
    /// The ledger has no such lease that is open.
    NotOpen,
}

impl Persisted {
    /// One result for each receipt, in order. It is `None` if no lease was persisted under that receipt.
    pub async fn settle(
        self: &Arc<Self>,
        queue: &QueueName,
        receipts: Vec<Receipt>,
        how: &Settlement,
        at: Instant,
    ) -> Vec<Option<SettleResult>> {
        self.loaded().await;
        let (persisted, queue, how, count) = (self.clone(), queue.clone(), how.clone(), receipts.len());
        // A caller that hangs up must not leave a lease half settled.
        let settled = self.tasks.spawn(async move {
            let settle = |receipt: &Receipt| persisted.settle_one(&queue, *receipt, &how, at);
            join_all(receipts.iter().map(settle)).await.into_iter().map(Result::transpose).collect()
        });
        settled.await.unwrap_or_else(|_| vec![None; count])
    }

    async fn settle_one(
        &self,
        queue: &QueueName,
        receipt: Receipt,
        how: &Settlement,
        at: Instant,
    ) -> Result<Option<Option<Timestamp>>> {
        let mut caught_up = None;
        loop {
            let changed = self.changed.notified();
            match (self.begin(queue, receipt, how, at)?, &caught_up) {
                (Begun::Flush(flushed, ends_at), _) => return flushed.await.map(|()| Some(ends_at)),
                (Begun::Send(id), _) => return self.finish(id, Some(how)).await.map(|()| Some(None)),
                (Begun::Wait, _) => changed.await,
                // Another gateway may have persisted it, or extended it.
                (Begun::NotOpen, None) => caught_up = Some(self.log.catch_up().await),
                (Begun::NotOpen, Some(caught_up)) => {
                    return match self.record_of(queue, receipt).await? {
                        Some(_) if self.closed.is_cancelled() => Err(Error::shutting_down()),
                        Some(status) => self.settle_by_record(queue, status, how, at).await.map(Some),
                        None => caught_up.clone().map(|()| None),
                    };
                }
            }
        }
    }

    fn begin<'a>(
        &'a self,
        queue: &QueueName,
        receipt: Receipt,
        how: &Settlement,
        at: Instant,
    ) -> Result<Begun<impl Future<Output = Result<()>> + use<'a>>> {
        let mut ledger = self.ledger.lock();
        let is_open = |(_, entry): &(MessageId, &Entry)| entry.ends > at && entry.record.ended_by.is_none();
        let Some((id, entry)) = ledger.find(queue, receipt).filter(is_open) else { return Ok(Begun::NotOpen) };
        if self.closed.is_cancelled() {
            return Err(Error::shutting_down());
        }
        let record = match how {
            _ if entry.phase == Phase::Sending => return Ok(Begun::Wait),
            Settlement::Extend { visibility } => {
                let now = Timestamp::now();
                let record = self.extend(queue, entry.record.clone(), *visibility, now)?;
                ledger.set_end(id, Instant::now() + until(record.ends_at.get(), now), record.clone());
                self.changed.notify_waiters();
                record
            }
            Settlement::Ack if !entry.record.is_tracked => {
                METRICS.queue(self.broker.name(), queue).acks.inc();
                let record = ended(entry.record.clone(), how.name());
                ledger.remove(id);
                record
            }
            _ => {
                ledger.begin_sending(id);
                return Ok(Begun::Send(id));
            }
        };
        let ends_at = record.ended_by.is_none().then(|| record.ends_at.get());
        Ok(Begun::Flush(self.write(queue, id, record), ends_at))
    }

    pub(super) fn extend(
        &self,
        queue: &QueueName,
        record: Lease,
        visibility: Option<Duration>,
        now: Timestamp,
    ) -> Result<Lease> {
        let by = visibility.unwrap_or_else(|| self.broker.policy(queue).visibility);
        let possible = until(record.extendable_until.get(), now);
        if by > possible {
            let (by, possible) = (show(by), show(possible));
            let limit = format!("a lease lasts at most {} in all (limits.lease)", show(self.longest_lease));
            return Err(
                Code::LeaseTooLong.with(format!("visibility: {by} is more than the {possible} possible; {limit}"))
            );
        }
        Ok(extended(record, later(now, by)))
    }

    /// The change is requested at once. The future ends when the journal has it, and the other gateways if they can.
    fn write(&self, queue: &QueueName, id: MessageId, record: Lease) -> impl Future<Output = Result<()>> + use<'_> {
        self.write_for(self.journal.origin(), queue, id, record).map_ok(drop)
    }

    /// The same for a lease of any holder. It gives the record as it then is.
    pub(super) fn write_for(
        &self,
        holder: MessageId,
        queue: &QueueName,
        id: MessageId,
        record: Lease,
    ) -> impl Future<Output = Result<Status>> + use<'_> {
        let event = Event::of_lease(self.broker.name(), queue, id, holder, record.clone());
        let (written, shared) =
            (self.journal.change(id, Change::Lease(record.into())), self.log.flush_or_send(vec![event]));
        async { tokio::join!(written, shared).0 }
    }

    /// Ends a lease that has run out, unless another gateway has extended or ended it.
    async fn expire(&self, id: MessageId) -> Result<()> {
        let record = || self.ledger.lock().get(id).map(|entry| (entry.ends, entry.record.clone()));
        let may_be_sent_by_copy = |(_, record): (Instant, Lease)| {
            record.unsent.is_some() || later(record.ends_at.get(), self.settings.holder_timeout / 2) <= Timestamp::now()
        };
        if record().is_some_and(may_be_sent_by_copy) {
            self.log.until_known().await;
        }
        let caught_up = self.log.catch_up().await;
        match record() {
            Some((ends, record)) if caught_up.is_ok() && ends <= Instant::now() => {
                self.finish(id, unsent_settlement(&record).as_ref()).await
            }
            _ => {
                self.reopen(id, if caught_up.is_ok() { Duration::ZERO } else { RETRY_EVERY });
                caught_up
            }
        }
    }

    fn reopen(&self, id: MessageId, pause: Duration) {
        self.ledger.lock().reopen(id, Instant::now() + pause);
        self.changed.notify_waiters();
    }

    /// Ends a lease that is in the phase `Sending`, by a settlement or else by its expiry.
    async fn finish(&self, id: MessageId, how: Option<&Settlement>) -> Result<()> {
        let is_as_asked = self.send_from_journal(id, how).await.inspect_err(|_| self.reopen(id, RETRY_EVERY))?;
        let written = {
            let (mut ledger, by) = (self.ledger.lock(), how.filter(|_| is_as_asked).map_or("", Settlement::name));
            self.changed.notify_waiters();
            ledger.remove(id).map(|entry| self.write(&entry.queue, id, ended(entry.record, by)))
        };
        if let Some(written) = written {
            written.await?;
        }
        let cause = "the broker did not confirm the message's copy; it goes back and will be delivered again";
        if is_as_asked { Ok(()) } else { Err(Code::LeaseExpired.with(cause)) }
    }

    async fn send_from_journal(&self, id: MessageId, how: Option<&Settlement>) -> Result<bool> {
        let entry = self.ledger.lock().get(id).map(|entry| (entry.queue.clone(), entry.weight));
        let (queue, weight) = entry.ok_or_else(lease_ended_error)?;
        let _room = self.sending.acquire_many(weight.clamp(LEAST_WEIGHT, MAX_SENDING_BYTES) as u32).await;
        let Some(FoundMessage { status, message: Some(stored) }) = self.journal.find(id).await? else {
            self.ledger.lock().remove(id);
            return Err(lease_ended_error());
        };
        let Some((copy, delivery)) = Outgoing::from_stored(&stored.body, &queue) else {
            return Err(Code::BrokerUnavailable.with("the journal's record of the lease cannot be read"));
        };
        let copy = copy.in_epoch(QueueEpoch { queue: queue.clone(), number: status.progress.epoch });
        self.send(LeasedMessage { queue, copy, attempt: delivery.attempt(), tracked: delivery.tracked() }, how).await
    }

    /// Expires leases.
    pub(super) async fn keep_up(self: &Arc<Self>) {
        loop {
            let (changed, now) = (pin!(self.changed.notified()), Instant::now());
            let mut wake_at = now + TICK;
            if self.can_publish() {
                let mut ledger = self.ledger.lock();
                for id in ledger.take_expired(now, MAX_EXPIRING.saturating_sub(self.tasks.len())) {
                    let persisted = self.clone();
                    self.tasks.spawn(async move { _ = persisted.expire(id).await });
                }
                wake_at = ledger.next_deadline().filter(|at| *at > now).map_or(wake_at, |at| at.min(wake_at));
            }
            tokio::select! { () = changed => {}, () = sleep_until(wake_at.into()) => {} }
        }
    }
}
