//! Looking through dead letters, and redriving or discarding them.
//!
//! A queue's dead letters are in `QUEUE.dlq`, where the broker puts those that expire, and in its `dead_letter_queue` if
//! it has one. Several queues may share that, so each letter names the queue that it died in.

mod page;
mod scan;

use std::{
    collections::BTreeMap,
    hash::{BuildHasher, RandomState},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use jiff::Timestamp;
use tokio::{
    sync::Mutex,
    time::{sleep, timeout},
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

pub use self::page::{Page, Position};
use self::{page::PageBuilder, scan::Scan};
use crate::{
    broker::{Broker, Delivery, Lock, Outgoing, Received, if_present},
    config,
    error::{Code, Error, Result},
    message::{Death, Filter, QueueName, passes},
};

/// At most this many scans run at once, and at most one for each queue among all gateways.
const LOCKS: usize = 8;
const LOCK_WAIT: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct DeadFilter {
    pub filter: Filter,
    pub cause: Option<String>,
    /// Only the letters in this dead-letter queue are removed.
    pub kept_in: Option<QueueName>,
}

pub struct DeadLetter {
    pub message: Received,
    pub death: Death,
}

/// What becomes of the dead letters that are removed.
pub enum Disposal {
    Discard,
    /// Each goes back to the queue that it died in. Those of the queues that this function refuses stay.
    Redrive(Box<dyn Fn(&QueueName) -> bool + Send + Sync>),
    /// Each is redriven to this queue.
    RedriveTo(QueueName),
    /// Those that this policy deletes are discarded. The others move to its `dead_letter_queue`, as dead letters.
    Collect(Box<config::QueuePolicy>),
}

/// What becomes of one dead letter.
enum Step<'a> {
    Keep,
    Discard,
    SendTo(&'a QueueName),
}

/// How fast letters are removed, and until when.
#[derive(Clone)]
pub struct Pace {
    /// Letters a second.
    rate: Option<u32>,
    /// It is cancelled when the gateway stops, at the latest.
    pub stop: CancellationToken,
    pub removed: Arc<AtomicUsize>,
}

/// A queue that may hold dead letters which a request about `subject` covers.
struct Holder {
    name: QueueName,
    subject: QueueName,
    /// It may hold the letters of other queues too.
    is_shared: bool,
}

/// What a redrive or a discard did, and what stopped it early.
pub struct Removal {
    pub count: usize,
    pub truncated: bool,
    pub error: Option<Error>,
}

#[derive(Clone)]
pub struct DeadLetters(Arc<Shared>);

struct Shared {
    broker: Arc<Broker>,
    locks: [Mutex<()>; LOCKS],
    hasher: RandomState,
    draining: CancellationToken,
    scans: TaskTracker,
}

impl DeadFilter {
    fn admits_all(&self) -> bool {
        self.cause.is_none() && self.filter == Filter::default()
    }

    fn admits(&self, DeadLetter { message, death }: &DeadLetter) -> bool {
        passes(&self.cause, Some(&death.cause))
            && self.filter.admits(message.id.as_deref(), &message.properties, death.at)
    }
}

impl Holder {
    /// `None` for a message that the request does not cover. A request about a shared dead-letter queue itself covers the
    /// letters of all its queues, but no message that was simply published to it.
    fn read(&self, delivery: &mut Delivery, scan: &mut Scan) -> Option<DeadLetter> {
        let mut death = scan.read_death(delivery);
        let queue = match self.is_shared {
            true => death.queue.take().or_else(|| self.name.dead_letter_source())?,
            false => death.queue.take().unwrap_or_else(|| self.subject.clone()),
        };
        // One that is no longer shared may still hold another queue's letters, which no other request would show.
        let is_covered =
            !self.is_shared || if self.name == self.subject { queue != self.subject } else { queue == self.subject };
        is_covered.then(|| DeadLetter { death: death.in_queue(&queue), message: delivery.received() })
    }
}

impl Disposal {
    fn step<'a>(&'a self, death: &'a Death) -> Step<'a> {
        let destination = match self {
            Self::Discard => return Step::Discard,
            Self::Collect(policy) if policy.deletes(death) => return Step::Discard,
            Self::Collect(policy) => policy.dead_letter_queue.as_ref(),
            Self::Redrive(allows) => death.queue.as_ref().filter(|queue| allows(queue)),
            Self::RedriveTo(queue) => Some(queue),
        };
        destination.map_or(Step::Keep, Step::SendTo)
    }

    fn copy(&self, delivery: &Delivery, death: &Death, destination: &QueueName) -> Outgoing {
        match self {
            Self::Collect(_) => delivery.copy(destination).dead(destination.clone(), death),
            _ => delivery.copy(destination).for_redrive(Timestamp::now()),
        }
    }
}

impl DeadLetters {
    pub fn new(broker: Arc<Broker>, draining: CancellationToken) -> Self {
        Self(Arc::new(Shared {
            broker,
            locks: Default::default(),
            hasher: RandomState::new(),
            draining,
            scans: TaskTracker::new(),
        }))
    }

    /// The oldest `max` after `cursor`, or fewer if they would pass `max_bytes`.
    pub async fn list(
        &self,
        queue: QueueName,
        filter: DeadFilter,
        cursor: Option<Position>,
        max: usize,
        max_bytes: usize,
    ) -> Result<Page> {
        self.detached(move |shared| async move {
            let mut page = PageBuilder::new(cursor, max, max_bytes);
            for holder in shared.holders(&queue)? {
                shared.in_turn(&holder.name, shared.list(&holder, &filter, &mut page)).await?;
            }
            Ok(page.finish())
        })
        .await
    }

    pub fn pace(&self, rate: Option<u32>) -> Pace {
        Pace { rate, stop: self.0.draining.child_token(), removed: Arc::default() }
    }

    /// Removes up to `max` that pass `filter`. One that goes elsewhere is removed only after its copy is confirmed.
    pub async fn remove(
        &self,
        queue: QueueName,
        filter: DeadFilter,
        max: usize,
        disposal: Disposal,
        pace: Pace,
    ) -> Result<Removal> {
        self.detached(move |shared| async move {
            let (mut removal, mut holders) =
                (Removal { count: 0, truncated: false, error: None }, shared.holders(&queue)?);
            match disposal {
                Disposal::Discard | Disposal::RedriveTo(_) => {}
                Disposal::Redrive(_) => _ = shared.broker.manager().depth(&queue).await?,
                Disposal::Collect(_) => holders.retain(|it| it.name.dead_letter_source().as_ref() == Some(&queue)),
            }
            holders.retain(|holder| filter.kept_in.as_ref().is_none_or(|name| holder.name == *name));
            for holder in holders {
                let removed = shared.remove(&holder, &filter, max, &disposal, &pace, &mut removal);
                if let Err(error) = shared.in_turn(&holder.name, removed).await {
                    removal.error = Some(error);
                    break;
                }
            }
            removal.truncated &= removal.count < max;
            Ok(removal)
        })
        .await
    }

    /// Applies [`Disposal::Collect`] to `QUEUE.dlq`. Returns how many letters left it.
    pub async fn collect(&self, queue: QueueName, policy: config::QueuePolicy) -> Result<usize> {
        let disposal = Disposal::Collect(policy.into());
        let removal = self.remove(queue, DeadFilter::default(), usize::MAX, disposal, self.pace(None)).await?;
        removal.error.map_or(Ok(removal.count), Err)
    }

    /// Counts `QUEUE.dlq`. `None` if that does not exist.
    pub async fn count(&self, queue: &QueueName) -> Result<Option<usize>> {
        let Ok(dead_letters) = queue.dead_letters() else { return Ok(None) };
        Ok(if_present(self.0.broker.manager().depth(&dead_letters).await)?.map(|depth| depth.ready))
    }

    /// As [`Self::count`], or `None` if the broker cannot say, or a scan may be holding some.
    pub async fn settled_count(&self, queue: &QueueName) -> Option<Option<usize>> {
        let _turn = self.0.lock(queue).try_lock().ok()?;
        self.count(queue).await.ok()
    }

    /// Deletes the dead-letter queue of a queue that is gone, if it is the gateway's and holds nothing.
    pub async fn delete_if_none(&self, queue: &QueueName) -> Result<()> {
        let Ok(dead_letters) = queue.dead_letters() else { return Ok(()) };
        let known = self.0.broker.known();
        if known.queues().contains_key(&dead_letters) || known.dead_letter_queues().contains_key(&dead_letters) {
            return Ok(());
        }
        // During a scan it looks empty.
        self.detached(|shared| async move {
            shared.in_turn(&dead_letters, shared.broker.manager().delete_unused_dead_letters(&dead_letters)).await
        })
        .await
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
    fn holders(&self, queue: &QueueName) -> Result<Vec<Holder>> {
        let known = self.broker.known();
        let is_shared = |name: &QueueName| known.dead_letter_queues().contains_key(name);
        let others = known.policy(queue).dead_letter_queue.into_iter().chain(is_shared(queue).then(|| queue.clone()));
        let own = queue.dead_letters().map_err(|error| error.at("the dead-letter queue's name"));
        let names: Vec<_> = own.clone().into_iter().chain(others).collect();
        if names.is_empty() {
            own?;
        }
        Ok(names.into_iter().map(|name| Holder { is_shared: is_shared(&name), subject: queue.clone(), name }).collect())
    }

    async fn list(&self, holder: &Holder, filter: &DeadFilter, page: &mut PageBuilder) -> Result<()> {
        let Some(mut scan) = self.begin(holder, true).await? else { return Ok(()) };
        while let Some(chunk) = scan.next(&self.draining).await? {
            for mut delivery in chunk {
                let letter = holder.read(&mut delivery, &mut scan).filter(|letter| filter.admits(letter));
                scan.keep(&delivery);
                letter.into_iter().for_each(|letter| page.add(letter, delivery.weight()));
            }
        }
        page.truncated |= scan.finish().await?;
        Ok(())
    }

    async fn remove(
        &self,
        holder: &Holder,
        filter: &DeadFilter,
        max: usize,
        disposal: &Disposal,
        pace: &Pace,
        removal: &mut Removal,
    ) -> Result<()> {
        let discards_all = matches!(disposal, Disposal::Discard) && max == usize::MAX && filter.admits_all();
        let Some(mut scan) = self.begin(holder, holder.is_shared || !discards_all).await? else { return Ok(()) };
        let mut failures = BTreeMap::<QueueName, usize>::new();
        // It reads to the end even with nothing left to do, so that those that stay keep their order.
        pace.rate.into_iter().for_each(|rate| scan.limit_chunks(rate as usize));
        while let Some(chunk) = scan.next(&pace.stop).await? {
            let (mut discarded, mut copies) = (Vec::new(), Vec::new());
            for mut delivery in chunk {
                let has_room = removal.count + discarded.len() + copies.len() < max;
                let letter = holder.read(&mut delivery, &mut scan).filter(|letter| has_room && filter.admits(letter));
                match letter.as_ref().map(|letter| (&letter.death, disposal.step(&letter.death))) {
                    Some((_, Step::Discard)) => discarded.push(delivery),
                    Some((death, Step::SendTo(queue))) if !failures.contains_key(queue) => {
                        copies.push((disposal.copy(&delivery, death, queue), delivery, queue.clone()));
                    }
                    _ => scan.keep(&delivery),
                }
            }
            discarded.extend(scan.forward(copies, |queue| *failures.entry(queue).or_default() += 1).await);
            let removed = scan.discard(discarded).await?;
            removal.count += removed;
            pace.removed.fetch_add(removed, Ordering::Relaxed);
            if let Some(rate) = pace.rate.filter(|_| removal.count < max) {
                pace.stop.run_until_cancelled(sleep(Duration::from_secs(removed as u64) / rate)).await;
            }
        }
        removal.truncated |= scan.finish().await?;
        let Some((queue, failed)) = failures.pop_first() else { return Ok(()) };
        Err(Code::BrokerRefused.with(format!(
            "{queue} did not confirm {failed} messages, perhaps because it is full or missing; they are still dead letters"
        )))
    }

    /// Runs `scan` while no other request, on any gateway, looks through `dead_letters`.
    async fn in_turn<T>(&self, dead_letters: &QueueName, scan: impl Future<Output = Result<T>>) -> Result<T> {
        // Every release names the lock of `QUEUE.dlq` after the queue.
        let (_turn, lock) =
            self.turn(&dead_letters.dead_letter_source().unwrap_or_else(|| dead_letters.clone())).await?;
        let result = scan.await;
        lock.release().await;
        result
    }

    fn lock(&self, queue: &QueueName) -> &Mutex<()> {
        &self.locks[self.hasher.hash_one(queue) as usize % LOCKS]
    }

    async fn turn(&self, queue: &QueueName) -> Result<(tokio::sync::MutexGuard<'_, ()>, Lock)> {
        let lock = async {
            let here = self.lock(queue).lock().await;
            loop {
                match self.broker.try_lock(queue.scan_lock()).await? {
                    Some(lock) => return Ok((here, lock)),
                    None => sleep(Duration::from_millis(rand::random_range(50..400))).await,
                }
            }
        };
        let turn =
            self.draining.run_until_cancelled(timeout(LOCK_WAIT, lock)).await.ok_or_else(Error::shutting_down)?;
        turn.map_err(|_| Code::Overloaded.with("other requests are looking through dead letters; try again shortly"))?
    }

    /// `None` if the queue has never had a dead letter. `keeps_any` is false if the scan will discard them all.
    async fn begin(&self, Holder { name, subject: queue, .. }: &Holder, keeps_any: bool) -> Result<Option<Scan>> {
        let Some(channel) = if_present(self.broker.dead_letter_channel(name).await)? else {
            self.broker.manager().depth(queue).await?;
            if self.broker.policy(queue).dead_letter == config::DeadLetter::Broker {
                return Err(Error::invalid(format!(
                    "{queue} has dead_letter = \"broker\": its dead letters go to its own exchange"
                )));
            }
            return Ok(None);
        };
        let copy_back = keeps_any && self.broker.may_limit_dead_letters(name).await;
        Scan::begin(self.broker.clone(), channel, copy_back.then(|| name.clone())).await.map(Some)
    }
}
