//! Leases that outlast their channel, and the process.
//!
//! | Step | If the gateway dies after it |
//! | --- | --- |
//! | 1. The journal takes the lease and its message. | The broker delivers the original again, which is a repeat. |
//! | 2. The broker takes a *waiting copy*. | The same. |
//! | 3. The engine hands the lease over, and acks the original. | The lease goes on after a restart. |
//!
//! The [`ledger`] then has the lease, and [`settle`] ends it. Its record goes to every gateway through the shared log, so
//! any of them can settle it while its holder is away ([`remote`]). The waiting copy passes `consign.due` now and then, and
//! whichever gateway gets it does what the lease calls for ([`copies`]).

mod copies;
mod ledger;
mod remote;
mod send;
mod settle;

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use futures_util::{StreamExt, stream};
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::sync::{Notify, Semaphore, oneshot, watch};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use self::ledger::{Entry, Ledger};
use super::{Budget, Receipt, budget::Claim, lease::OpenLease};
use crate::{
    broker::{Broker, LeaseCopy, LinkState, Outgoing},
    cluster::log::SharedLog,
    config::{Config, Consume},
    crash,
    error::Result,
    forward::{self, OnFailure},
    journal::{Append, AppendItem, Change, Journal, Lease, Scope, State, Status},
    message::{Destination, Headers, Message, MessageId, Properties, QueueName, later, until},
    quota::Tenant,
};

/// The journal counts all leases as one token's, with this share. So they cannot crowd out publishes.
const OWNER: &str = "consign.leases";
const SHARE: Tenant = Tenant { share: 0.5, ..Tenant::WHOLE };
/// The journal holds at most this many times `limits.leases` of its own, with the leases that have ended.
const RECORDS_FACTOR: usize = 5;
const CONCURRENT_COPIES: usize = 256;
/// A worker could not settle or extend while this gateway was away. After a start it has at least this long.
const AFTER_START: Duration = Duration::from_secs(15);
/// A smaller difference between two ends of a lease is that of two clocks, and no extension.
const CLOCK_NOISE: Duration = Duration::from_millis(100);

pub struct Persisted {
    broker: Arc<Broker>,
    journal: Journal,
    log: Arc<SharedLog>,
    budget: Budget,
    settings: Consume,
    max_records: usize,
    longest_lease: Duration,
    ledger: Mutex<Ledger>,
    is_journal_full: AtomicBool,
    /// Whether the ledger has the leases that the journal had at the start.
    is_loaded: watch::Sender<bool>,
    /// Told when a deadline may have moved forward, and when a send has ended.
    changed: Notify,
    /// Bounds the bodies that are in memory to be sent from the journal, in bytes.
    sending: Semaphore,
    tasks: TaskTracker,
    closed: CancellationToken,
}

/// A lease that the journal and the broker have taken, and that the engine still has. Dropping it abandons that work.
pub struct Prepared {
    pub receipt: Receipt,
    id: MessageId,
    persisted: Option<Arc<Persisted>>,
}

impl Drop for Prepared {
    fn drop(&mut self) {
        self.persisted.take().inspect(|persisted| persisted.end_quietly(self.id));
    }
}

impl Prepared {
    /// `ends` differs from what the journal has if the lease was extended meanwhile.
    pub fn take_over(mut self, ends: Instant, claim: Claim) {
        let Some(persisted) = self.persisted.take() else { return };
        let (mut ledger, now) = (persisted.ledger.lock(), Instant::now());
        let Some(entry) = ledger.get(self.id) else { return };
        let mut record = entry.record.clone();
        if entry.ends.max(ends) - entry.ends.min(ends) > CLOCK_NOISE {
            record = extended(record, later(Timestamp::now(), ends.saturating_duration_since(now)));
            persisted.journal.record(self.id, Change::Lease(record.clone().into()));
        }
        ledger.open(self.id, claim);
        ledger.set_end(self.id, ends, record);
        persisted.changed.notify_waiters();
    }
}

/// `by` is the name of the settlement, which may be repeated. It is empty if there was none.
fn ended(record: Lease, by: &str) -> Lease {
    Lease { ended_by: Some(by.into()), unsent: None, ..record }
}

fn extended(record: Lease, ends_at: Timestamp) -> Lease {
    Lease { ends_at: ends_at.into(), extensions: record.extensions.saturating_add(1), ..record }
}

impl Persisted {
    pub fn new(log: Arc<SharedLog>, budget: Budget, config: &Config) -> Arc<Self> {
        Arc::new(Self {
            broker: log.broker().clone(),
            journal: log.journal().clone(),
            log,
            budget,
            settings: config.consume,
            longest_lease: config.limits.lease,
            max_records: config.limits.leases.saturating_mul(RECORDS_FACTOR),
            ledger: Mutex::default(),
            is_journal_full: AtomicBool::new(false),
            is_loaded: watch::Sender::new(false),
            changed: Notify::new(),
            sending: Semaphore::new(settle::MAX_SENDING_BYTES),
            tasks: TaskTracker::new(),
            closed: CancellationToken::new(),
        })
    }

    /// Reads the leases that the journal has, and then expires leases until it is closed.
    pub async fn run(self: Arc<Self>) {
        // It fails only if the journal has closed.
        let _ = self.load().await;
        self.is_loaded.send_replace(true);
        self.closed.run_until_cancelled(self.keep_up()).await;
    }

    pub fn persist_after(&self) -> Duration {
        self.settings.persist_after
    }

    pub fn is_allowed(&self) -> bool {
        self.settings.persist_leases
    }

    async fn load(&self) -> Result<()> {
        let broker = self.broker.name().clone();
        let mut pages = self
            .journal
            .pages(Scope::In(State::Leased))
            .matching(move |it| !it.is_remote() && it.metadata.broker == *broker);
        while let Some(page) = pages.next().await? {
            page.into_iter().for_each(|found| _ = self.restore(found.status));
        }
        Ok(())
    }

    /// Takes up a lease that the journal has had since before the start, or has imported.
    pub fn restore(&self, Status { id, metadata, progress }: Status) -> Option<()> {
        let (record, queue) = (*progress.lease?, QueueName::new(&metadata.queue?).ok()?);
        if record.is_finished() {
            // Format 2 kept the times at which it forgot a lease only in memory. Any change sets them.
            return progress.finished_at.is_none().then(|| self.journal.record(id, Change::Lease(record.into())));
        }
        let (receipt, _) = Receipt::parse(&record.receipt, Tenant { id: record.tenant, share: 1.0 }).ok()?;
        let (ends_at, now) = (record.ends_at.get(), Timestamp::now());
        // Past the timeout, its message may have been delivered again.
        let is_in_time = record.ended_by.is_none() && later(ends_at, self.settings.holder_timeout) > now;
        let ends = Instant::now() + if is_in_time { until(ends_at, now).max(AFTER_START) } else { Duration::ZERO };
        let (mut ledger, claim) = (self.ledger.lock(), self.budget.restore_claim(record.tenant));
        ledger.add(id, Entry::new(queue, receipt, record, ends, metadata.weight as usize));
        ledger.open(id, claim);
        self.changed.notify_waiters();
        Some(())
    }

    /// Follows what another gateway has done with one of this gateway's leases.
    pub fn merge(&self, id: MessageId, other: &Lease) {
        let mut ledger = self.ledger.lock();
        let Some(entry) = ledger.get(id) else { return };
        let record = entry.record.merged(other);
        if record.is_finished() {
            ledger.remove(id);
        } else if record != entry.record {
            let left =
                if record.ended_by.is_some() { Duration::ZERO } else { until(record.ends_at.get(), Timestamp::now()) };
            ledger.set_end(id, Instant::now() + left, record);
        }
        self.changed.notify_waiters();
    }

    /// Waits until the leases that the journal had at the start are counted.
    pub async fn loaded(&self) {
        let _ = self.is_loaded.subscribe().wait_for(|is_loaded| *is_loaded).await;
    }

    fn can_publish(&self) -> bool {
        *self.broker.publishing().borrow() == LinkState::Up
    }

    fn has_room(&self) -> bool {
        self.journal.leases().own(self.broker.name()) < self.max_records
    }

    /// Whether something is known to keep leases from being persisted for now.
    pub fn is_hindered(&self) -> bool {
        !self.can_publish() || !self.has_room() || self.is_journal_full.load(Ordering::Relaxed)
    }

    pub fn set_journal_full(&self, is_full: bool) {
        self.is_journal_full.store(is_full, Ordering::Relaxed);
    }

    /// The first two steps, for a batch. It returns the leases for which both succeeded, and runs to its end even if
    /// the future is dropped.
    pub fn prepare(self: &Arc<Self>, queue: &QueueName, leases: Vec<OpenLease>) -> oneshot::Receiver<Vec<Prepared>> {
        let (persisted, queue, (done, prepared)) = (self.clone(), queue.clone(), oneshot::channel());
        self.tasks.spawn(async move {
            if !persisted.has_room() || !persisted.can_publish() || persisted.closed.is_cancelled() {
                return;
            }
            let journalled = persisted.journal_leases(&queue, leases).await;
            let copies = journalled.into_iter().map(|(prepared, copy)| persisted.send_waiting_copy(prepared, copy));
            let copied = stream::iter(copies.collect::<Vec<_>>()).buffer_unordered(CONCURRENT_COPIES);
            // A lease that the others have not heard of only costs a repeat, and only if this journal is lost.
            let (prepared, ()) =
                tokio::join!(copied.filter_map(std::future::ready).collect(), persisted.log.try_flush());
            let _ = done.send(prepared);
        });
        prepared
    }

    /// Returns each lease that the journal has taken, with its waiting copy.
    async fn journal_leases(self: &Arc<Self>, queue: &QueueName, leases: Vec<OpenLease>) -> Vec<(Prepared, Outgoing)> {
        let epoch = self.broker.epoch_of_taken(queue).await;
        let (queue_ttl, now) = (self.broker.policy(queue).message_ttl, Timestamp::now());
        let (mut items, mut rest) = (Vec::new(), Vec::new());
        for OpenLease { receipt, delivery, began_at, attempt, failures, ends_at, extendable_until } in leases {
            let copy = delivery.copy(queue).expiring(delivery.expires_at(queue_ttl));
            let (Some(body), shown) = (copy.clone().into_stored(), delivery.received()) else { continue };
            let record = Lease {
                receipt: receipt.to_string(),
                tenant: receipt.holder(),
                ends_at: ends_at.into(),
                extendable_until: extendable_until.into(),
                message_id: shown.id,
                reply_to: shown.properties.reply_to.as_deref().map(String::from),
                began_at: Some(began_at.into()),
                attempt: Some(attempt),
                failures,
                is_tracked: delivery.tracked().is_some(),
                tracked_origin: delivery.tracked().map(|tracked| tracked.origin.into()),
                is_tracked_by_queue: delivery.tracked().is_some_and(|tracked| tracked.is_by_queue),
                ..Lease::default()
            };
            let properties = Properties { headers: Headers::new(), group: None, ..shown.properties };
            let message = Message::internal(OWNER, Destination::Queue(queue.clone()), properties, body, now);
            let ends = Instant::now() + until(ends_at, Timestamp::now());
            let entry = Entry::new(queue.clone(), receipt, record.clone(), ends, message.weight());
            items.push(AppendItem::leased(self.broker.name(), message, record, epoch.number));
            // If the copy is ever delivered, the lease has expired.
            rest.push((entry, copy.with_failed_attempts(delivery.attempt())));
        }
        let (done, appended) = oneshot::channel();
        if !items.is_empty() {
            self.journal.append(Append { items, wait: false, tenant: SHARE }, |entries| _ = done.send(entries));
        } else {
            drop(done);
        }
        let taken = appended.await.unwrap_or_default().into_iter().zip(rest).filter_map(|(appended, (entry, copy))| {
            let id = appended.inspect_err(|error| tracing::debug!(%error, "a lease was not persisted")).ok()?.id;
            let ends_at = entry.record.ends_at.get();
            let mark = LeaseCopy { origin: self.journal.origin(), id, ends_at, unanswered: Duration::ZERO };
            let prepared = Prepared { receipt: entry.receipt, id, persisted: Some(self.clone()) };
            self.ledger.lock().add(id, entry);
            Some((
                prepared,
                copies::for_next_round(copy, mark, self.settings.holder_timeout, now).in_epoch(epoch.clone()),
            ))
        });
        taken.collect()
    }

    async fn send_waiting_copy(&self, prepared: Prepared, copy: Outgoing) -> Option<Prepared> {
        crash::point("lease-journalled");
        let sent = async { forward::send(self.broker.clone(), copy, OnFailure::Retry).await.into_result() };
        self.closed.run_until_cancelled(self.broker.while_publishing(sent)).await?.ok()?;
        crash::point("lease-copied");
        Some(prepared)
    }

    /// Ends a lease whose message needs nothing more from this gateway.
    fn end_quietly(&self, id: MessageId) {
        if let Some(entry) = self.ledger.lock().remove(id) {
            self.journal.record(id, Change::Lease(ended(entry.record, "").into()));
        }
    }

    pub fn leased(&self, queue: &QueueName) -> usize {
        self.ledger.lock().leased().get(queue).copied().unwrap_or(0)
    }

    /// With those of the other gateways, as far as the shared log has brought them.
    pub fn leased_anywhere(&self, queue: &QueueName) -> usize {
        /// For an extension that is on its way, and for the holder's clock.
        const MARGIN: Duration = Duration::from_secs(2);
        let (index, broker) = (self.journal.leases(), self.broker.name());
        let by_holder = index.remote(broker, queue);
        // A holder that runs ends its own leases, so no clocks need to agree.
        let remote = match by_holder.keys().all(|holder| self.log.is_running(*holder)) {
            true => by_holder.values().sum(),
            false => {
                index.remote_beyond(broker, queue, Timestamp::now().checked_sub(MARGIN).unwrap_or_default().into())
            }
        };
        self.leased(queue) + remote
    }

    pub fn total_leased(&self) -> usize {
        self.ledger.lock().leased().values().sum()
    }

    /// The queues that have open leases.
    pub fn queues(&self) -> Vec<QueueName> {
        self.ledger.lock().leased().keys().cloned().collect()
    }

    /// The open leases on a queue whose holders are away. The journals that have `answered` have counted their own.
    pub fn leased_by_absent(&self, queue: &QueueName, answered: &[MessageId]) -> usize {
        let by_holder = self.journal.leases().remote(self.broker.name(), queue);
        let is_away = |holder: &MessageId| !answered.contains(holder) && !self.log.is_running(*holder);
        by_holder.into_iter().filter(|(holder, _)| is_away(holder)).map(|(_, count)| count).sum()
    }

    /// How many leases have ended, and still have a copy in the broker.
    pub fn awaited_copies(&self) -> usize {
        self.journal.leases().awaited_copies(self.broker.name())
    }

    /// Forgets a lease that a purge or a deletion has taken. The caller ends its record.
    pub fn forget(&self, id: MessageId) {
        self.ledger.lock().remove(id);
        self.changed.notify_waiters();
    }

    /// Settles nothing more, and waits for what is in progress. Call it before the journal closes.
    pub async fn close(&self) {
        self.closed.cancel();
        self.tasks.close();
        self.tasks.wait().await;
    }
}
