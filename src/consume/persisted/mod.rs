//! Leases that outlast their channel, and the process.
//!
//! | Step | If the gateway dies after it |
//! | --- | --- |
//! | 1. The journal takes the lease and its message. | The broker delivers the original again, which is a repeat. |
//! | 2. The broker takes a *waiting copy*. | The same. |
//! | 3. The engine hands the lease over, and acks the original. | The lease goes on after a restart. |
//!
//! The [`ledger`] then has the lease, and [`settle`] ends it. The waiting copy passes `consign.due` now and then, where
//! a gateway asks the holder about it. It is delivered only if the holder stays away.

mod ledger;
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
    cluster::tracking::Tracker,
    config::{Config, Consume},
    crash,
    delay::{LeaseState, next_round},
    error::Result,
    forward::{self, OnFailure},
    journal::{Append, AppendItem, Change, Journal, Lease, Scope, State, Status},
    message::{Destination, Headers, Message, MessageId, Properties, QueueName, later, until},
    quota::Tenant,
};

/// The journal counts all leases as one token's, with this share. So they cannot crowd out publishes.
const OWNER: &str = "consign.leases";
const SHARE: Tenant = Tenant { share: 0.5, ..Tenant::WHOLE };
/// The ledger holds at most this many times `limits.leases`, with the leases that have ended.
const LEDGER_FACTOR: usize = 5;
const CONCURRENT_COPIES: usize = 256;
/// A worker could not settle or extend while this gateway was away. After a start it has at least this long.
const AFTER_START: Duration = Duration::from_secs(15);
/// A smaller difference between two ends of a lease is that of two clocks, and no extension.
const CLOCK_NOISE: Duration = Duration::from_millis(100);

pub struct Persisted {
    broker: Arc<Broker>,
    journal: Journal,
    tracker: Tracker,
    /// This replica's name, if it is one of several.
    node: Option<Arc<str>>,
    settings: Consume,
    max_entries: usize,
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
        let has_moved = ledger.get(self.id).is_some_and(|it| it.ends.max(ends) - it.ends.min(ends) > CLOCK_NOISE);
        ledger.open(self.id, claim);
        let record = ledger.set_end(self.id, ends, later(Timestamp::now(), ends.saturating_duration_since(now)));
        if has_moved {
            persisted.journal.record(self.id, Change::Lease(Some(record.into())));
        }
        persisted.changed.notify_waiters();
    }
}

impl Persisted {
    pub fn new(
        broker: Arc<Broker>,
        journal: Journal,
        tracker: Tracker,
        node: Option<Arc<str>>,
        config: &Config,
    ) -> Arc<Self> {
        Arc::new(Self {
            broker,
            journal,
            tracker,
            node,
            settings: config.consume,
            max_entries: config.limits.leases.saturating_mul(LEDGER_FACTOR),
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
    pub async fn run(self: Arc<Self>, budget: Budget) {
        // It fails only if the journal has closed.
        let _ = self.load(&budget).await;
        self.is_loaded.send_replace(true);
        self.closed.run_until_cancelled(self.keep_up()).await;
    }

    pub fn persist_after(&self) -> Duration {
        self.settings.persist_after
    }

    pub fn is_allowed(&self) -> bool {
        self.settings.persist_leases
    }

    async fn load(&self, budget: &Budget) -> Result<()> {
        let mut open = Vec::new();
        let mut pages = self.journal.pages(Scope::In(State::Leased));
        while let Some(page) = pages.next().await? {
            let statuses = page.into_iter().map(|found| found.status);
            open.extend(
                statuses.filter(|it| it.metadata.broker == **self.broker.name()).filter_map(|it| self.restore(it)),
            );
        }
        let (mut ledger, instant, now) = (self.ledger.lock(), Instant::now(), Timestamp::now());
        for (id, tenant, ends_at) in open {
            // Past the timeout, its message may have been delivered again.
            let is_in_time = later(ends_at, self.settings.holder_timeout) > now;
            let left = if is_in_time { until(ends_at, now).max(AFTER_START) } else { Duration::ZERO };
            ledger.open(id, budget.restore_claim(tenant));
            ledger.set_end(id, instant + left, later(now, left));
        }
        Ok(())
    }

    /// Adds a record to the ledger. If its lease is open, returns its id, tenant and end.
    fn restore(&self, Status { id, metadata, progress }: Status) -> Option<(MessageId, u64, Timestamp)> {
        let (record, queue) = (progress.lease?, QueueName::new(&metadata.queue?).ok()?);
        let (receipt, _) = Receipt::parse(&record.receipt, Tenant { id: record.tenant, share: 1.0 }).ok()?;
        let (ended_by, open) = (record.ended_by.clone(), (id, record.tenant, record.ends_at.get()));
        let mut ledger = self.ledger.lock();
        ledger.add(id, Entry::new(queue, receipt, record, Instant::now(), metadata.weight as usize));
        ended_by.map(|by| ledger.end(id, &by)).is_none().then_some(open)
    }

    pub(super) async fn loaded(&self) {
        let _ = self.is_loaded.subscribe().wait_for(|is_loaded| *is_loaded).await;
    }

    fn can_publish(&self) -> bool {
        *self.broker.publishing().borrow() == LinkState::Up
    }

    fn has_room(&self) -> bool {
        self.ledger.lock().len() < self.max_entries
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
            let _ = done.send(copied.filter_map(std::future::ready).collect().await);
        });
        prepared
    }

    /// Returns each lease that the journal has taken, with its waiting copy.
    async fn journal_leases(self: &Arc<Self>, queue: &QueueName, leases: Vec<OpenLease>) -> Vec<(Prepared, Outgoing)> {
        let (queue_ttl, now) = (self.broker.policy(queue).message_ttl, Timestamp::now());
        let (mut items, mut rest) = (Vec::new(), Vec::new());
        for OpenLease { receipt, delivery, ends_at, extendable_until } in leases {
            let copy = delivery.copy(queue).expiring(delivery.expires_at(queue_ttl));
            let (Some(body), shown) = (copy.clone().into_stored(), delivery.received()) else { continue };
            let record = Lease {
                receipt: receipt.to_string(),
                tenant: receipt.holder(),
                ends_at: ends_at.into(),
                extendable_until: extendable_until.into(),
                message_id: shown.id,
                is_tracked: delivery.tracked().is_some(),
                ..Lease::default()
            };
            let properties = Properties { headers: Headers::new(), group: None, ..shown.properties };
            let message = Message::internal(OWNER, Destination::Queue(queue.clone()), properties, body, now);
            let ends = Instant::now() + until(ends_at, Timestamp::now());
            let entry = Entry::new(queue.clone(), receipt, record.clone(), ends, message.weight());
            items.push(AppendItem::leased(self.broker.name(), message, record));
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
            let origin = self.journal.origins()[0];
            let holder = self.node.as_deref().map(String::from);
            let mark =
                LeaseCopy { origin, id, holder, ends_at: entry.record.ends_at.get(), unanswered: Duration::ZERO };
            let prepared = Prepared { receipt: entry.receipt, id, persisted: Some(self.clone()) };
            self.ledger.lock().add(id, entry);
            Some((prepared, copy.for_lease(&mark, self.settings.holder_timeout).waiting(next_round(&mark, now))))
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
        let mut ledger = self.ledger.lock();
        self.journal.record(id, Change::Lease(Some(ledger.end(id, "").into())));
    }

    /// Says what has become of a lease, because its waiting copy has come by. `None` if it is not known here.
    pub async fn answer_for(&self, origin: MessageId, id: MessageId) -> Option<LeaseState> {
        self.journal.origins().contains(&origin).then_some(())?;
        self.loaded().await;
        let mut ledger = self.ledger.lock();
        let (state, changed) = ledger.copy_came(id, Instant::now())?;
        changed.into_iter().for_each(|record| self.journal.record(id, Change::Lease(Some(record.into()))));
        Some(state)
    }

    pub fn leased(&self, queue: &QueueName) -> usize {
        self.ledger.lock().leased().get(queue).copied().unwrap_or(0)
    }

    pub fn total_leased(&self) -> usize {
        self.ledger.lock().leased().values().sum()
    }

    /// The queues that have open leases.
    pub fn queues(&self) -> Vec<QueueName> {
        self.ledger.lock().leased().keys().cloned().collect()
    }

    /// How many leases have ended, and still have a copy in the broker. It would be delivered if this gateway left.
    pub async fn awaited_copies(&self) -> usize {
        self.loaded().await;
        self.ledger.lock().awaited_copies()
    }

    /// Ends the leases on a queue that was deleted at this time. Their messages go with it.
    pub async fn queue_deleted(&self, queue: &QueueName, at: Timestamp) {
        self.loaded().await;
        let mut ledger = self.ledger.lock();
        for id in ledger.open_on(queue).into_iter().filter(|id| id.time() <= at) {
            self.journal.record(id, Change::Lease(Some(ledger.end(id, "").into())));
        }
    }

    /// Settles nothing more, and waits for what is in progress. Call it before the journal closes.
    pub async fn close(&self) {
        self.closed.cancel();
        self.tasks.close();
        self.tasks.wait().await;
    }
}
