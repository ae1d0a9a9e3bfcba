//! Syncs the catalog at every `check_interval`, and declares again what the broker has lost of it.
//!
//! A large catalog cannot be checked in one hold of its lock. So each sync checks what requests have found missing, and
//! then the next few entries in turn. Once anything is found lost, all of them are checked without a pause.

use std::{collections::HashMap, sync::Arc, time::Duration};

use tokio::time::{Instant, sleep, timeout};

use super::{
    Author, Catalog, Transaction,
    change::declare_dead_letter_queue,
    entry::{Entry, Item, Key},
    snapshot::Snapshot,
};
use crate::{
    broker::{LinkState, if_present},
    dead_letters::DeadLetters,
    error::{Code, Error, Result},
    message::{Destination, QueueName},
    topology::{Binding, Exchange, LetterHolder, Queue},
};

/// For how long one sync checks entries, while none is known to be lost.
const CHECK_TIME: Duration = Duration::from_millis(40);
const URGENT_CHECK_TIME: Duration = Duration::from_millis(500);
/// The least time between two syncs, in which other gateways can take the lock.
const SHORTEST_PAUSE: Duration = Duration::from_millis(100);
const RETRY_PAUSE: Duration = Duration::from_millis(500);
/// After a reconnect, publishing and consuming wait this long for the sync, and then go on by the copy in memory. RabbitMQ
/// keeps a lock that was held through a lost node until it has noticed the loss.
const RECONNECT_WAIT: Duration = Duration::from_millis(500);
/// Failing requests cause a sync only after this many times the length of the last, so that changes still get the lock.
const PAUSE_FACTOR: u32 = 4;
/// Asking for a queue that does not exist leaves an error in the broker's log. So while there is no catalog, it is
/// looked for only once in this many intervals.
const UNUSED_INTERVALS: u32 = 12;

const FORGET_EMPTY_HOLDER_AFTER: Duration = Duration::from_secs(10);

pub struct Repairer {
    catalog: Arc<Catalog>,
    dead_letters: DeadLetters,
    /// The entries to check out of turn, the last first.
    suspects: Vec<Key>,
    /// The entries that are left of this round, the last first. That puts queues and exchanges before bindings.
    round: Vec<Key>,
    is_urgent: bool,
    /// Whether the broker or this gateway has a catalog.
    is_in_use: bool,
    /// The queues that are gone, whose dead-letter queues are yet to be deleted.
    expired: Vec<QueueName>,
    /// Since when each former holder of dead letters has been found empty.
    empty_since: HashMap<Key, Instant>,
}

/// The broker has nothing for a schedule or a tombstone.
fn keys_to_check(snapshot: &Snapshot) -> Vec<Key> {
    let declared = snapshot.entries.values().filter(|entry| !matches!(entry.item, Some(Item::Schedule(_)) | None));
    declared.map(|entry| entry.key.clone()).collect()
}

impl Repairer {
    pub fn new(catalog: Arc<Catalog>, dead_letters: DeadLetters) -> Self {
        let (suspects, round, is_urgent, is_in_use, expired, empty_since) = Default::default();
        Self { catalog, dead_letters, suspects, round, is_urgent, is_in_use, expired, empty_since }
    }

    pub async fn run(mut self, interval: Duration) {
        let (catalog, broker) = (self.catalog.clone(), self.catalog.broker.clone());
        let (mut link, mut is_first, mut has_synced) = (broker.managing(), true, false);
        loop {
            if *link.borrow_and_update() != LinkState::Up {
                broker.set_catalog_read(false);
                broker.set_epochs_current(false);
                let _ = link.wait_for(|state| *state == LinkState::Up).await;
                is_first = true;
            }
            let began = Instant::now();
            let stop_waiting = async {
                sleep(RECONNECT_WAIT).await;
                broker.set_catalog_read(true);
                std::future::pending().await
            };
            let synced = tokio::select! {
                synced = self.sync(is_first) => synced,
                never = stop_waiting, if has_synced => never,
            };
            has_synced |= synced.is_ok();
            let shortest = RETRY_PAUSE.max(began.elapsed() * PAUSE_FACTOR);
            let has_failed = synced.as_ref().is_err_and(|error| error.code != Code::BrokerUnavailable);
            catalog.findings.lock().failure = synced.as_ref().err().filter(|_| has_failed).map(|it| it.detail.clone());
            if has_failed {
                broker.set_catalog_read(true);
            }
            is_first &= synced.is_err();
            // Gateways that started together would otherwise meet at the lock every time.
            let interval = interval.mul_f64(rand::random_range(0.75..1.0));
            let pause = match synced {
                Ok(()) if self.is_urgent || !self.suspects.is_empty() => SHORTEST_PAUSE,
                Err(_) if !has_failed => interval.min(RETRY_PAUSE),
                _ => interval,
            };
            let (mut current, is_unused) = (catalog.current.subscribe(), synced.is_ok() && !self.is_in_use);
            let next_sync = async {
                let _ = current.wait_for(|snapshot| !is_unused || !snapshot.entries.is_empty()).await;
                let _ = timeout(pause, async { tokio::join!(sleep(shortest), broker.until_suspects()) }).await;
            };
            tokio::select! {
                _ = timeout(interval * UNUSED_INTERVALS, next_sync) => {}
                _ = link.changed() => is_first = true,
            }
        }
    }

    /// `is_first` says that the broker has been out of reach since the last sync.
    async fn sync(&mut self, is_first: bool) -> Result<()> {
        let (catalog, broker) = (self.catalog.clone(), self.catalog.broker.clone());
        let known = broker.known();
        // The catalog records these in advance, because it never hears of a change to the config file.
        let configured_holders: Vec<_> = known
            .queues()
            .keys()
            .filter_map(|name| Some((name, known.configured(name)?.dead_letter_queue()?)))
            .collect();
        self.is_in_use = !catalog.snapshot().entries.is_empty()
            || !configured_holders.is_empty()
            || if_present(broker.manager().depth(&QueueName::catalog()).await)?.is_some();
        if !self.is_in_use {
            broker.set_epochs_current(true);
            broker.set_catalog_read(true);
            return Ok(());
        }
        // The catalog cannot be written back now, and each requeue might count towards a delivery limit.
        if !is_first && *broker.publishing().borrow() == LinkState::Blocked {
            return Ok(());
        }
        let mut transaction = catalog.read().await?;
        broker.set_epochs_current(true);
        if std::mem::take(&mut transaction.session.was_lost) {
            self.hurry();
            self.check_entries(&mut transaction).await?;
        }
        broker.set_catalog_read(true);
        transaction.write_back().await?;
        let failure = transaction.write_failure().cloned();
        if failure.is_none() {
            transaction.record_deletions().await?;
            for (queue, holder) in configured_holders {
                // A full catalog is no reason to stop the repair.
                let _ = transaction.note_letters(queue, holder, &Author::GATEWAY).await;
            }
            self.empty_since.retain(|key, _| transaction.base.item(key).is_some());
            self.add_suspects(&transaction);
            self.check_entries(&mut transaction).await?;
        }
        transaction.commit().await?;
        while let Some(queue) = self.expired.pop() {
            self.dead_letters.delete_if_none(&queue).await?;
        }
        failure.map_or(Ok(()), Err)
    }

    /// Starts a new round, which goes on without a pause.
    fn hurry(&mut self) {
        if !std::mem::replace(&mut self.is_urgent, true) {
            self.round = keys_to_check(&self.catalog.snapshot());
        }
    }

    fn add_suspects(&mut self, transaction: &Transaction) {
        let suspects = transaction.broker().take_suspects();
        let is_queue = |name: &QueueName| suspects.contains(&Destination::Queue(name.clone()));
        let is_suspect = |entry: &&Arc<Entry>| match &entry.item {
            _ if suspects.is_empty() => false,
            Some(Item::Queue(it)) => is_queue(&it.name) || it.dead_letter_queue().is_some_and(is_queue),
            Some(Item::Exchange(it)) => suspects.contains(&Destination::Exchange(it.name.clone())),
            Some(Item::Binding(it)) => {
                suspects.contains(&it.destination) || suspects.contains(&Destination::Exchange(it.exchange.clone()))
            }
            Some(Item::LetterHolder(_) | Item::Schedule(_)) | None => false,
        };
        self.suspects.extend(transaction.base.entries.values().filter(is_suspect).map(|entry| entry.key.clone()));
        self.suspects.sort();
        self.suspects.dedup();
    }

    async fn check_entries(&mut self, transaction: &mut Transaction<'_>) -> Result<()> {
        if self.round.is_empty() {
            self.round = keys_to_check(&transaction.base);
        }
        let (began, base) = (Instant::now(), transaction.base.clone());
        while began.elapsed() < if self.is_urgent { URGENT_CHECK_TIME } else { CHECK_TIME }
            && let Some(key) = self.suspects.pop().or_else(|| self.round.pop())
        {
            let checked = match base.item(&key).filter(|_| transaction.check_readable(&key).is_ok()) {
                Some(Item::Queue(queue)) => self.check_queue(transaction, queue).await,
                Some(Item::Exchange(exchange)) => self.check_exchange(exchange).await,
                Some(Item::Binding(binding)) => check_binding(transaction, binding, &key).await,
                Some(Item::LetterHolder(holder)) => self.check_letter_holder(transaction, holder, &key).await,
                Some(Item::Schedule(_)) | None => Ok(()),
            };
            let conflicts = &mut self.catalog.findings.lock().conflicts;
            match checked {
                Ok(()) => _ = conflicts.remove(&key),
                Err(error @ Error { code: Code::BrokerUnavailable, .. }) => return Err(error),
                Err(error) => _ = conflicts.insert(key, format!("in the catalog, {}", error.detail)),
            }
        }
        self.is_urgent &= !self.round.is_empty();
        Ok(())
    }

    async fn check_queue(&mut self, transaction: &mut Transaction<'_>, queue: &Queue) -> Result<()> {
        let (broker, name) = (self.catalog.broker.clone(), &queue.name);
        let is_configured = broker.topology().queues.get(name).is_some_and(|it| it.declare);
        if queue.declare && !is_configured {
            let exists = if_present(broker.manager().find_queue(name).await)?.is_some();
            match (exists, queue.expires()) {
                // Declaring it would count as a use.
                (true, true) => {}
                (false, true) => {
                    tracing::info!(queue = &**name, "the queue has expired, and leaves the catalog");
                    self.expired.push(name.clone());
                    return transaction.forget_queue(name, &Author::GATEWAY).await.map(drop);
                }
                (_, false) => {
                    broker.manager().declare_queue(queue).await?;
                    self.note(exists, name.to_string());
                }
            }
        }
        declare_dead_letter_queue(&broker, queue).await
    }

    /// Forgets a former holder of dead letters once it has had none for a while. A scan hides them, and one may be on its way.
    async fn check_letter_holder(
        &mut self,
        transaction: &mut Transaction<'_>,
        LetterHolder { queue, holder }: &LetterHolder,
        key: &Key,
    ) -> Result<()> {
        let broker = transaction.broker();
        let is_former = broker.known().former_holders().get(queue).is_some_and(|all| all.contains(holder));
        let depth = if is_former { if_present(broker.manager().depth(holder).await)? } else { None };
        if !is_former || depth.is_some_and(|depth| depth.ready + depth.consumers > 0) {
            self.empty_since.remove(key);
            return Ok(());
        }
        if self.empty_since.entry(key.clone()).or_insert_with(Instant::now).elapsed() >= FORGET_EMPTY_HOLDER_AFTER
            && !self.dead_letters.is_in_use(holder).await?
        {
            self.empty_since.remove(key);
            transaction.remove(key.clone())?;
            if if_present(broker.manager().find_queue(queue).await)?.is_none() {
                self.expired.push(queue.clone());
            }
        }
        Ok(())
    }

    async fn check_exchange(&mut self, exchange: &Exchange) -> Result<()> {
        let broker = self.catalog.broker.clone();
        if broker.topology().exchanges.iter().all(|configured| configured.name != exchange.name) {
            let exists = if_present(broker.manager().find_exchange(&exchange.name).await)?.is_some();
            broker.manager().declare_exchange(exchange).await?;
            self.note(exists, exchange.name.to_string());
        }
        Ok(())
    }

    fn note(&mut self, existed: bool, subject: String) {
        if !existed {
            self.catalog.broker.note_deleted(subject);
            self.hurry();
        }
    }
}

/// AMQP cannot tell whether a binding exists, so it is made again. As in AMQP, it ends with its destination, unless the
/// gateway knows that and so expects it back.
async fn check_binding(transaction: &mut Transaction<'_>, binding: &Binding, key: &Key) -> Result<()> {
    let broker = transaction.broker();
    let bound = broker.manager().bind(binding).await;
    let is_gone = match (&bound, &binding.destination) {
        (Err(Error { code: Code::QueueNotFound, .. }), Destination::Queue(queue)) => {
            !broker.known().queues().contains_key(queue)
        }
        (Err(Error { code: Code::ExchangeNotFound, .. }), Destination::Exchange(exchange)) => {
            !broker.known().exchanges().contains_key(exchange)
                && if_present(broker.manager().find_exchange(exchange).await)?.is_none()
        }
        _ => false,
    };
    if is_gone { transaction.remove(key.clone()).map(drop) } else { bound.map_err(|error| error.at(binding)) }
}
