//! Settling and expiring persisted leases.
//!
//! An ack and an extension need only the journal. Any other end sends the message from there, and the lease ends when
//! the broker has confirmed that. Until then it stays open, so a settlement that fails can be sent again.

use std::{
    pin::pin,
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::{FutureExt, future::join_all};
use jiff::Timestamp;
use tokio::time::sleep_until;

use super::{Persisted, ledger::Phase};
use crate::{
    broker::{Delivery, Outcome, Outgoing},
    cluster::tracking::{Completion, Progress},
    consume::{Receipt, SettleResult, Settlement, lease_ended_error},
    error::{Code, Error, Result},
    failure::{DeadLetterRoute, Failure, RetryDecision, decide},
    forward::{self, OnFailure},
    journal::{Change, Lease},
    message::{MessageId, QueueName, duration::show, later, until},
    telemetry::metrics::METRICS,
};

pub const MAX_SENDING_BYTES: usize = 16 << 20;
/// A small message counts as this large, which bounds how many are sent at once.
const LEAST_WEIGHT: usize = 64 << 10;
const MAX_EXPIRING: usize = 1024;
const TICK: Duration = Duration::from_millis(500);
const RETRY_EVERY: Duration = Duration::from_secs(1);

/// What is left to do for a settlement, once the ledger has taken it.
enum Begun<F> {
    Flush(F, Option<Timestamp>),
    /// Its message must be read from the journal.
    Send(MessageId),
    /// An earlier settlement of it is in progress.
    Wait,
}

impl Persisted {
    /// Gives a result to each receipt that the engine did not know, if it is of a persisted lease.
    pub async fn settle(
        self: &Arc<Self>,
        queue: &QueueName,
        unknown: Vec<(Receipt, &mut SettleResult)>,
        how: &Settlement,
        at: Instant,
    ) {
        self.loaded().await;
        // The other receipts keep the result that the engine gave them.
        let is_persisted = |(receipt, _): &(Receipt, _)| self.ledger.lock().find(queue, *receipt).is_some();
        let (receipts, results): (Vec<_>, Vec<_>) = unknown.into_iter().filter(is_persisted).unzip();
        let (persisted, queue, how) = (self.clone(), queue.clone(), how.clone());
        // A caller that hangs up must not leave a lease half settled.
        let settled = self.tasks.spawn(async move {
            join_all(receipts.iter().map(|receipt| persisted.settle_one(&queue, *receipt, &how, at))).await
        });
        results.into_iter().zip(settled.await.unwrap_or_default()).for_each(|(result, settled)| *result = settled);
    }

    async fn settle_one(&self, queue: &QueueName, receipt: Receipt, how: &Settlement, at: Instant) -> SettleResult {
        loop {
            let changed = self.changed.notified();
            match self.begin(queue, receipt, how, at)? {
                Begun::Flush(flushed, ends_at) => return flushed.await.map(|()| ends_at),
                Begun::Send(id) => return self.finish(id, Some(how)).await.map(|()| None),
                Begun::Wait => changed.await,
            }
        }
    }

    fn begin(
        &self,
        queue: &QueueName,
        receipt: Receipt,
        how: &Settlement,
        at: Instant,
    ) -> Result<Begun<impl Future<Output = Result<()>> + use<>>> {
        let mut ledger = self.ledger.lock();
        let (id, entry) = ledger.find(queue, receipt).ok_or_else(lease_ended_error)?;
        if self.closed.is_cancelled() {
            return Err(Error::shutting_down());
        }
        let (record, ends_at) = match (&entry.phase, how) {
            (Phase::Ended(_), _) if entry.record.ended_by.as_deref() == Some(how.name()) => {
                (entry.record.clone(), None)
            }
            (Phase::Sending, _) if entry.ends > at => return Ok(Begun::Wait),
            (Phase::Open, Settlement::Extend { visibility }) if entry.ends > at => {
                let (by, now) = (visibility.unwrap_or_else(|| self.broker.policy(queue).visibility), Timestamp::now());
                let possible = until(entry.record.extendable_until.get(), now);
                if by > possible {
                    let (by, possible) = (show(by), show(possible));
                    let limit = "a lease lasts at most limits.lease in all";
                    return Err(Code::LeaseTooLong
                        .with(format!("visibility: {by} is more than the {possible} possible; {limit}")));
                }
                let record = ledger.set_end(id, Instant::now() + by, later(now, by));
                self.changed.notify_waiters();
                (record.clone(), Some(record.ends_at.get()))
            }
            (Phase::Open, Settlement::Ack) if entry.ends > at && !entry.record.is_tracked => {
                METRICS.queue(self.broker.name(), queue).acks.inc();
                (ledger.end(id, how.name()), None)
            }
            (Phase::Open, _) if entry.ends > at => {
                ledger.begin_sending(id);
                return Ok(Begun::Send(id));
            }
            _ => return Err(lease_ended_error()),
        };
        Ok(Begun::Flush(self.write(id, record), ends_at))
    }

    /// Call it with the ledger locked, so that the journal gets a lease's changes in order.
    fn write(&self, id: MessageId, record: Lease) -> impl Future<Output = Result<()>> + use<> {
        self.journal.change(id, Change::Lease(Some(record.into()))).map(|written| written.map(drop))
    }

    /// Ends a lease that is in the phase `Sending`, by a settlement or else by its expiry.
    async fn finish(&self, id: MessageId, how: Option<&Settlement>) -> Result<()> {
        let mut sent = self.send(id, how).await;
        // The report goes first, because a repeat of a settlement that the journal has makes none.
        if let Some(completion) = sent.as_mut().ok().and_then(|(_, completion)| completion.take()) {
            self.tracker.report(vec![completion]).await;
        }
        let written = {
            let mut ledger = self.ledger.lock();
            self.changed.notify_waiters();
            match sent {
                Ok((is_as_asked, _)) => {
                    let by = how.filter(|_| is_as_asked).map_or("", Settlement::name);
                    Ok((self.write(id, ledger.end(id, by)), is_as_asked))
                }
                Err(error) => {
                    ledger.sending_failed(id, Instant::now() + RETRY_EVERY);
                    Err(error)
                }
            }
        };
        let (flushed, is_as_asked) = written?;
        flushed.await?;
        let cause = "the broker did not confirm the message's copy; it goes back and will be delivered again";
        if is_as_asked { Ok(()) } else { Err(Code::LeaseExpired.with(cause)) }
    }

    /// Sends what the end of the lease calls for. If the broker refuses that, the message goes back with no attempt
    /// spent, and the first result is false.
    async fn send(&self, id: MessageId, how: Option<&Settlement>) -> Result<(bool, Option<Completion>)> {
        let entry = self.ledger.lock().get(id).map(|entry| (entry.queue.clone(), entry.weight));
        let (queue, weight) = entry.ok_or_else(lease_ended_error)?;
        let _room = self.sending.acquire_many(weight.clamp(LEAST_WEIGHT, MAX_SENDING_BYTES) as u32).await;
        let body = self.journal.find(id).await?.and_then(|found| found.message).map(|message| message.body);
        let Some((copy, delivery)) = body.and_then(|body| Outgoing::from_stored(&body, &queue)) else {
            return Err(Code::BrokerUnavailable.with("the journal's record of the lease cannot be read"));
        };
        let counters = METRICS.queue(self.broker.name(), &queue);
        let failure = match how {
            Some(Settlement::Ack | Settlement::Extend { .. }) => {
                counters.acks.inc();
                return Ok((true, Completion::of(delivery.tracked(), Some(&queue), Progress::Consumed)));
            }
            Some(Settlement::Release) => None,
            Some(Settlement::Nack { delay, reason }) => Some(Failure::Nacked { delay: *delay, reason }),
            Some(Settlement::Reject { reason }) => Some(Failure::Rejected { reason }),
            None => Some(Failure::LeaseExpired),
        };
        let (next, is_dead) = match failure {
            Some(failure) => self.after_failure(copy.clone(), &delivery, &queue, failure),
            None => (Some(copy.clone()), false),
        };
        let sent = async {
            let send = |copy| forward::send(self.broker.clone(), copy, OnFailure::RetryOrWait);
            let outcome = match next {
                Some(next) => Some(send(next).await),
                None => None,
            };
            if let Some(outcome) = outcome.filter(|it| !matches!(it, Outcome::Refused(_) | Outcome::Faulted(_))) {
                return outcome.into_result().map(|()| true);
            }
            // From a wait queue, it becomes a dead letter of consign.due if its own queue is gone.
            let now = Timestamp::now();
            send(copy.not_before(now, now).waiting(RETRY_EVERY)).await.into_result().map(|()| false)
        };
        let is_as_asked = self.broker.while_publishing(sent).await?;
        counters.expiries.inc_by(how.is_none().into());
        if is_as_asked && failure.is_some() {
            if is_dead { &counters.dead_letters } else { &counters.retries }.inc();
        }
        Ok((
            is_as_asked,
            Completion::of(delivery.tracked().filter(|_| is_dead && is_as_asked), Some(&queue), Progress::Dead),
        ))
    }

    /// The retry or the dead letter, and whether it is the latter. There is no dead letter if it has no queue to go to.
    fn after_failure(
        &self,
        copy: Outgoing,
        delivery: &Delivery,
        queue: &QueueName,
        failure: Failure,
    ) -> (Option<Outgoing>, bool) {
        let now = Timestamp::now();
        let attempt = delivery.attempt();
        match decide(failure, attempt, copy.expires_at(), queue, &self.broker.policy(queue), now) {
            RetryDecision::Retry { due } => (Some(copy.with_failed_attempts(attempt).not_before(due, now)), false),
            RetryDecision::Dead(death, DeadLetterRoute::CopyTo(target)) => (Some(copy.dead(target, &death)), true),
            RetryDecision::Dead(_, DeadLetterRoute::Broker) => (Some(copy.marked_rejected()), true),
            RetryDecision::Dead(_, DeadLetterRoute::None) => (None, true),
        }
    }

    /// Expires leases, and forgets those that ended long ago.
    pub(super) async fn keep_up(self: &Arc<Self>) {
        let mut counted_at = Instant::now();
        loop {
            let (changed, now) = (pin!(self.changed.notified()), Instant::now());
            let (passed, mut wake_at) = (now - std::mem::replace(&mut counted_at, now), now + TICK);
            if self.can_publish() {
                let mut ledger = self.ledger.lock();
                ledger
                    .pass_uptime(passed.min(2 * TICK))
                    .into_iter()
                    .for_each(|id| self.journal.record(id, Change::Lease(None)));
                for id in ledger.take_expired(now, MAX_EXPIRING.saturating_sub(self.tasks.len())) {
                    let persisted = self.clone();
                    self.tasks.spawn(async move { _ = persisted.finish(id, None).await });
                }
                wake_at = ledger.next_deadline().filter(|at| *at > now).map_or(wake_at, |at| at.min(wake_at));
            }
            tokio::select! { () = changed => {}, () = sleep_until(wake_at.into()) => {} }
        }
    }
}
