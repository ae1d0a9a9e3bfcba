//! Looking through dead letters, and redriving or discarding them.
//!
//! A queue's dead letters are in `QUEUE.dlq`, where the broker puts those that expire, and in its `dead_letter_queue` if
//! it has one. Several queues may share that, so each letter names the queue that it died in.

mod filter;
mod holder;
mod listed;
mod moves;
mod ordered;
mod page;
mod position;
mod removal;
mod requests;
mod scan;
mod snapshot;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    time::{sleep, timeout},
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

pub use filter::{DeadFilter, Words};
pub use listed::Listed;
pub use moves::{Move, MoveSource, MoveState};
pub use ordered::{ClearWay, Scanning};
pub use page::{Page, PageRequest};
pub use position::Position;
pub use removal::{Disposal, Pace, Removal, RemovalRequest};
pub use snapshot::Snapshot;

use self::{
    holder::Holder,
    moves::Moves,
    page::PageBuilder,
    scan::{Scan, ScannedCounts},
    snapshot::{Counted, Identity, SnapshotBuilder},
};
use crate::{
    broker::{Broker, Lock, Received, if_present},
    cluster::log::SharedLog,
    error::{Code, Error, Result},
    keyed_semaphore::KeyedSemaphore,
    message::{Death, FailedAttempt, QueueName},
    quota::Tenant,
    topology,
};

/// At most this many scans run at once, apart from those of moves.
const SLOTS: u64 = 8;
const LOCK_WAIT: Duration = Duration::from_secs(30);

pub struct DeadLetter {
    pub message: Received,
    pub death: Death,
    pub position: Position,
    /// Those before its last attempt.
    pub failures: Vec<FailedAttempt>,
    /// It has been neither requeued nor copied, so no earlier scan has seen it.
    is_unseen: bool,
}

/// Whom a scan is for, and when it must stop.
#[derive(Clone)]
pub struct Scanner {
    pub tenant: Tenant,
    /// It is cancelled when the gateway stops, at the latest.
    pub stop: CancellationToken,
    /// A move can take hours, so it takes none of the slots that requests wait for. Its caller limits their number.
    pub is_move: bool,
}

/// The right to scan one queue.
struct Turn {
    lock: Lock,
    _slot: Option<[OwnedSemaphorePermit; 2]>,
    _queue: OwnedSemaphorePermit,
}

#[derive(Clone)]
pub struct DeadLetters(Arc<Shared>);

struct Shared {
    broker: Arc<Broker>,
    log: Arc<SharedLog>,
    clear_way: ClearWay,
    queues: KeyedSemaphore<QueueName>,
    slots: Arc<Semaphore>,
    /// Each tenant's share of the slots.
    shares: KeyedSemaphore<u64>,
    draining: CancellationToken,
    scans: TaskTracker,
    scanned: ScannedCounts,
    moves: Moves,
    requests: requests::Requests,
}

fn scan_lock_owner(holder: &QueueName) -> QueueName {
    holder.dead_letter_source().unwrap_or_else(|| holder.clone())
}

impl DeadLetters {
    pub fn new(broker: Arc<Broker>, log: Arc<SharedLog>, clear_way: ClearWay, draining: CancellationToken) -> Self {
        Self(Arc::new(Shared {
            broker,
            log,
            clear_way,
            queues: KeyedSemaphore::default(),
            slots: Arc::new(Semaphore::new(SLOTS as usize)),
            shares: KeyedSemaphore::default(),
            draining,
            scans: TaskTracker::new(),
            scanned: ScannedCounts::default(),
            moves: Moves::default(),
            requests: requests::Requests::default(),
        }))
    }

    /// For a request of `tenant`.
    pub fn scanner(&self, tenant: Tenant) -> Scanner {
        Scanner { tenant, stop: self.0.draining.child_token(), is_move: false }
    }

    /// The queues that may hold the dead letters of `queue`.
    pub fn holders(&self, queue: &QueueName) -> Result<Vec<QueueName>> {
        Holder::names_for(queue, &self.0.broker.known())
    }

    pub async fn list(
        &self,
        queue: QueueName,
        filter: DeadFilter,
        request: PageRequest,
        scanner: Scanner,
    ) -> Result<(Page, Snapshot)> {
        let holders = self.holders(&queue)?;
        self.detached(move |shared| async move {
            let mut page = PageBuilder::new(request);
            let mut snapshot = SnapshotBuilder::default();
            for holder in holders.into_iter().map(|name| Holder::named(name, &shared.broker.known())) {
                let read = shared.read(&holder, &queue, &scanner.stop, |letter, weight| {
                    if holder.covers(&queue, &letter) && filter.admits(&letter) {
                        snapshot.add(Identity::of(&letter));
                        page.add(letter.position.clone(), &letter.death.reason.clone(), letter, weight);
                    }
                });
                let truncated = shared.in_turn(&holder.name, &scanner, read).await?;
                page.truncated |= truncated;
            }
            Ok((page.finish(), snapshot.finish()))
        })
        .await
    }

    /// Looks through one holder for the letters that requests about `subjects` cover. Each comes with
    /// such a subject. Those that `is_preferred` picks count as the newest.
    pub async fn search(
        &self,
        holder: QueueName,
        subjects: Vec<QueueName>,
        is_wanted: impl Fn(&DeadLetter) -> bool + Send + Sync + 'static,
        is_preferred: impl Fn(&DeadLetter) -> bool + Send + Sync + 'static,
        request: PageRequest,
        scanner: Scanner,
    ) -> Result<Page<(QueueName, DeadLetter)>> {
        self.detached(move |shared| async move {
            let (holder, mut page) = (Holder::named(holder, &shared.broker.known()), PageBuilder::new(request));
            let read = shared.read(&holder, &subjects[0], &scanner.stop, |letter, weight| {
                let own = subjects.iter().filter(|subject| letter.death.queue.as_ref() == Some(subject));
                if is_wanted(&letter)
                    && let Some(subject) = own.chain(&subjects).find(|subject| holder.covers(subject, &letter))
                {
                    let millisecond =
                        letter.position.millisecond + if is_preferred(&letter) { i64::MAX / 2 } else { 0 };
                    page.add(
                        Position { millisecond, ..letter.position.clone() },
                        "",
                        (subject.clone(), letter),
                        weight,
                    );
                }
            });
            let truncated = shared.in_turn(&holder.name, &scanner, read).await?;
            Ok(Page { truncated, ..page.finish() })
        })
        .await
    }

    fn holders_of(&self, request: &RemovalRequest) -> Result<Vec<QueueName>> {
        let mut holders = self.holders(&request.subject)?;
        holders.retain(|holder| request.kept_in.as_ref().is_none_or(|name| holder == name));
        Ok(holders)
    }

    pub async fn remove(&self, request: RemovalRequest) -> Result<Removal> {
        let holders = self.holders_of(&request)?;
        if matches!(request.disposal, Disposal::Redrive(_)) {
            self.0.broker.manager().depth(&request.subject).await?;
        }
        self.detached(move |shared| async move {
            let known = shared.broker.known();
            let holders: Vec<_> = holders.into_iter().map(|name| Holder::for_removal(name, &request, &known)).collect();
            let mut counted = shared.find_counted(&holders, &request).await?;
            let mut removal = Removal::default();
            for holder in holders {
                let removed = shared.remove(&holder, &request, counted.as_mut(), &mut removal);
                if let Err(error) = shared.in_turn(&holder.name, &request.pace.scanner, removed).await {
                    removal.error = Some(error);
                    break;
                }
            }
            removal.truncated &= removal.count < request.max;
            // The poll that asks for this does not wait for a slow one.
            if matches!(request.disposal, Disposal::Collect(_)) && removal.count > 0 {
                let (queue, count) = (&request.subject, removal.count);
                tracing::info!(%queue, count, "deleted messages past their retention, or moved dead letters");
            }
            Ok(removal)
        })
        .await
    }

    /// Applies [`Disposal::Collect`] to `QUEUE.dlq`. Returns how many letters left it.
    pub async fn collect(&self, queue: QueueName, policy: topology::QueuePolicy) -> Result<usize> {
        let request = RemovalRequest {
            kept_in: Some(queue.dead_letters()?),
            subject: queue,
            filter: DeadFilter::default(),
            listed: None,
            max: usize::MAX,
            disposal: Disposal::Collect(policy.into()),
            pace: Pace::new(self.scanner(Tenant::WHOLE), None),
        };
        let removal = self.remove(request).await?;
        removal.error.map_or(Ok(removal.count), Err)
    }

    /// Counts a holder's messages, with those that a scan of this gateway has taken. `None` if it does not exist.
    pub async fn count(&self, holder: &QueueName) -> Result<Option<usize>> {
        let before = self.scanned(holder);
        let depth = if_present(self.0.broker.manager().depth(holder).await)?;
        Ok(depth.map(|depth| depth.ready.max(before).max(self.scanned(holder))))
    }

    /// How many messages a holder has, if this gateway is looking through it, and otherwise 0. The broker does not count
    /// those that a scan has taken.
    pub fn scanned(&self, holder: &QueueName) -> usize {
        self.0.scanned.lock().get(holder).copied().unwrap_or(0)
    }

    /// The same, for every holder.
    pub fn all_scanned(&self) -> BTreeMap<QueueName, usize> {
        self.0.scanned.lock().clone()
    }

    /// Deletes the dead-letter queue of a queue that is gone, if it is the gateway's and holds nothing.
    pub async fn delete_if_none(&self, queue: &QueueName) -> Result<()> {
        let Ok(dead_letters) = queue.dead_letters() else { return Ok(()) };
        let known = self.0.broker.known();
        if known.queues().contains_key(&dead_letters) || known.holds_letters(&dead_letters) {
            return Ok(());
        }
        let scanner = self.scanner(Tenant::WHOLE);
        let queue = queue.clone();
        // During a scan it looks empty.
        self.detached(|shared| async move {
            let deleted = shared.broker.manager().delete_unused_dead_letters(&dead_letters);
            shared.under_lock(&dead_letters, &scanner, deleted).await?;
            // While it has letters, another scan may be waiting for its lock.
            if !shared.exists(&dead_letters).await? {
                shared.broker.delete_locks(&queue).await;
            }
            Ok(())
        })
        .await
    }

    /// Whether a queue that the broker counts as empty may have letters all the same.
    pub async fn is_in_use(&self, holder: &QueueName) -> Result<bool> {
        let Shared { broker, log, .. } = &*self.0;
        let lock = if_present(broker.manager().depth(&scan_lock_owner(holder).scan_lock()).await)?;
        Ok(lock.is_some_and(|it| it.consumers > 0)
            || !log.journal().waiting(broker.name(), Some(holder)).await?.is_empty())
    }

    /// Runs `work` while no scan has taken any of the queue's messages.
    pub async fn between_scans<T>(
        &self,
        queue: &QueueName,
        tenant: Tenant,
        work: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        match queue.is_dead_letters() || self.0.broker.known().holds_letters(queue) {
            true => self.0.under_lock(queue, &self.scanner(tenant), work).await,
            false => work.await,
        }
    }

    /// Waits for the scans in progress, which stop early when the gateway drains.
    pub async fn close(&self) {
        self.0.scans.close();
        self.0.scans.wait().await;
    }

    /// It outlives its caller: a scan that stopped halfway could leave a confirmed copy beside its original.
    async fn detached<T: Send + 'static, F>(&self, scan: impl FnOnce(Arc<Shared>) -> F) -> Result<T>
    where
        F: Future<Output = Result<T>> + Send + 'static,
    {
        self.0.scans.spawn(scan(self.0.clone())).await.unwrap_or_else(|_| Err(Error::shutting_down()))
    }
}

impl Shared {
    /// The letters to which the request's snapshot limits it, if it has one.
    async fn find_counted(&self, holders: &[Holder], request: &RemovalRequest) -> Result<Option<Counted>> {
        let RemovalRequest { subject, listed, pace: Pace { scanner, .. }, .. } = request;
        let Some(listed) = listed else { return Ok(None) };
        let Some(mut recount) = listed.snapshot.recount() else { return Ok(Some(listed.snapshot.newest())) };
        let mut is_truncated = false;
        for holder in holders {
            let read = self.read(holder, subject, &scanner.stop, |letter, _| {
                if holder.covers(subject, &letter) && listed.may_include(&letter) {
                    recount.add(Identity::of(&letter));
                }
            });
            is_truncated |= self.in_turn(&holder.name, scanner, read).await?;
        }
        if scanner.stop.is_cancelled() {
            return Err(Error::shutting_down());
        }
        recount.finish(is_truncated).map(Some).ok_or_else(|| {
            Code::SnapshotOutdated.with(
                "the dead letters have changed since the listing, and those that it counted can no longer be told from \
                 others. Nothing was changed; list them again",
            )
        })
    }

    /// Passes each letter and its size to `visit`, and leaves it where it is. It drops expired requests.
    /// Returns whether it stopped early.
    async fn read(
        &self,
        holder: &Holder,
        subject: &QueueName,
        stop: &CancellationToken,
        mut visit: impl FnMut(DeadLetter, usize),
    ) -> Result<bool> {
        let Some(mut scan) = self.begin(holder, subject, true).await? else { return Ok(false) };
        while let Some(chunk) = scan.next(stop).await? {
            let mut expired = Vec::new();
            for mut delivery in chunk {
                let letter = holder.read(&mut delivery, &mut scan);
                if letter.as_ref().is_some_and(DeadLetter::is_expired_request) {
                    expired.push(delivery);
                    continue;
                }
                letter.into_iter().for_each(|letter| visit(letter, delivery.weight()));
                scan.keep(&delivery);
            }
            scan.discard(expired).await?;
        }
        scan.finish().await
    }

    /// Runs `scan` with all of the messages of `holder` that are not leased back in the broker.
    async fn in_turn<T>(
        &self,
        holder: &QueueName,
        scanner: &Scanner,
        scan: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        self.under_lock(holder, scanner, self.with_way_cleared(holder, scanner, Box::pin(scan))).await
    }

    /// Runs `scan` while no other request, on any gateway, looks through `holder`.
    async fn under_lock<T>(
        &self,
        holder: &QueueName,
        scanner: &Scanner,
        scan: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        // A lock is a queue, which a look at any made-up name must not leave behind.
        if !self.exists(holder).await? {
            let found = scan.await?;
            // Otherwise it may have run beside another scan.
            return match self.exists(holder).await? {
                false => Ok(found),
                true => Err(Code::Overloaded.with("the dead-letter queue has just been made; try again shortly")),
            };
        }
        let name = scan_lock_owner(holder);
        let turn = scanner.stop.run_until_cancelled(timeout(LOCK_WAIT, self.turn(&name, scanner))).await;
        let turn = turn.and_then(|it| it.ok()).ok_or_else(|| match self.draining.is_cancelled() {
            true => Error::shutting_down(),
            false => Code::Overloaded
                .with("other requests or a move task are looking through dead letters; try again shortly"),
        })??;
        // A scan that has lost its lock may have missed the letters that another one had taken.
        turn.lock.hold_for(scan).await
    }

    async fn exists(&self, holder: &QueueName) -> Result<bool> {
        Ok(if_present(self.broker.manager().find_queue(holder).await)?.is_some())
    }

    /// No slot is held while the queue is busy, because a move on another gateway can keep it so for minutes.
    async fn turn(&self, queue: &QueueName, scanner: &Scanner) -> Result<Turn> {
        let here = self.queues.acquire(queue.clone(), 1).await;
        loop {
            let slot = if scanner.is_move { None } else { Some(self.slot(scanner.tenant).await) };
            match self.broker.try_lock(queue.scan_lock()).await? {
                Some(lock) => return Ok(Turn { lock, _slot: slot, _queue: here }),
                None => drop(slot),
            }
            sleep(Duration::from_millis(rand::random_range(50..400))).await;
        }
    }

    async fn slot(&self, tenant: Tenant) -> [OwnedSemaphorePermit; 2] {
        let share = self.shares.acquire(tenant.id, tenant.part_of(SLOTS) as usize).await;
        [share, self.slots.clone().acquire_owned().await.expect("it is never closed")]
    }

    /// `None` if the queue has never had a dead letter. `keeps_any` is false if the scan will discard them all.
    async fn begin(&self, Holder { name, .. }: &Holder, subject: &QueueName, keeps_any: bool) -> Result<Option<Scan>> {
        let Some((channel, may_have_limit)) = if_present(self.broker.dead_letter_channel(name).await)? else {
            let known = self.broker.known();
            if !known.former_holders().contains_key(subject) {
                self.broker.manager().depth(subject).await?;
            }
            if !known.knows_dead_letters_of(subject) {
                return Err(Error::invalid(format!(
                    "{subject} has dead_letter = \"broker\": its dead letters go to its own exchange. Set its \
                     dead_letter_queue to the queue in which they end up"
                )));
            }
            let policy = known.policy(subject);
            if policy.dead_letter == topology::DeadLetter::Broker
                && policy.dead_letters_of(subject).as_ref() == Some(name)
            {
                return Err(
                    Code::QueueNotFound.with(format!("{name}, the dead_letter_queue of {subject}, does not exist"))
                );
            }
            return Ok(None);
        };
        let known = self.broker.known();
        let (is_at_risk, is_ordered) = (keeps_any && may_have_limit, known.is_ordered(name));
        let is_managed = known.queues().get(name).is_some_and(|queue| queue.declare);
        // Copies would lose their order. With no management API, a managed queue is taken to have no limit.
        if is_at_risk && is_ordered && (self.broker.management().is_some() || !is_managed) {
            return Err(Code::TopologyConflict.with(format!(
                "{name} is ordered, and may have a delivery limit, which each look through it would count towards. Pull \
                 its letters instead, or have the gateway declare it, exempt it from any delivery-limit policy, and check \
                 that management_url answers"
            )));
        }
        let copies_back = is_at_risk && !is_ordered;
        Scan::begin(self.broker.clone(), channel, name.clone(), copies_back, self.scanned.clone()).await.map(Some)
    }
}
