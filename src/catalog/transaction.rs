//! One use of the broker's copy of the catalog, under its lock.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use bytes::Bytes;
use jiff::Timestamp;
use tokio::{sync::MutexGuard, time::timeout};

use super::{
    Catalog,
    entry::{Entry, Item, Key},
    snapshot::{MAX_ITEM_BYTES, Snapshot, UnreadableLine},
};
use crate::{
    broker::{Broker, LinkState, Lock, QueueStore, Taken},
    error::{Code, Error, Result, quoted},
    message::QueueName,
    quota::Tenant,
    topology::Binding,
};

/// How long a change waits for this gateway's other changes.
const TURN_WAIT: Duration = Duration::from_secs(60);
/// How long a sync waits for the publishing link, which comes up only after the catalog has been read.
const LINK_WAIT: Duration = Duration::from_secs(3);

/// What one sync leaves for the next.
pub struct Session {
    pub store: QueueStore,
    /// The copy that was last published, and its stored form. Finding that again saves decoding it.
    published: (Arc<Snapshot>, Bytes),
    /// Set when the broker turns out to have lost the catalog, until a repair has begun.
    pub was_lost: bool,
    /// The queues that were deleted while the catalog could not be written, each with its last recorded deletion.
    pub deleted_unrecorded: BTreeMap<QueueName, u64>,
}

/// The token that makes a change.
pub struct Author<'a> {
    pub name: &'a str,
    pub tenant: Tenant,
}

/// Dropping it records nothing, and frees the lock.
pub struct Transaction<'a> {
    pub(super) catalog: &'a Catalog,
    pub(super) session: MutexGuard<'a, Session>,
    lock: Option<Lock>,
    /// The catalog as the sync left it.
    pub(super) base: Arc<Snapshot>,
    /// The messages that were read and are not yet replaced.
    taken: Option<Taken>,
    unreadable_messages: BTreeSet<Bytes>,
    unreadable_lines: Vec<UnreadableLine>,
    /// Why the broker takes no publishes.
    unwritable: Option<Error>,
    changes: Snapshot,
    last_version: u64,
}

impl Author<'_> {
    pub(super) const GATEWAY: Self = Self { name: "", tenant: Tenant::WHOLE };
}

impl Session {
    pub fn new(store: QueueStore) -> Self {
        Self { store, published: Default::default(), was_lost: false, deleted_unrecorded: BTreeMap::new() }
    }
}

impl Catalog {
    /// Takes the lock, and syncs.
    pub async fn begin(&self) -> Result<Transaction<'_>> {
        let mut transaction = self.read().await?;
        // The broker reports an alarm only after a publish, and may still take that one.
        transaction.unwritable = self.broker.check_publishing().await.err();
        transaction.write_back().await?;
        if transaction.unwritable.is_none() {
            transaction.record_deletions().await?;
        }
        Ok(transaction)
    }

    /// The first half of a sync. [`Transaction::write_back`] is the second.
    pub(super) async fn read(&self) -> Result<Transaction<'_>> {
        let busy = |_| Code::Overloaded.with("too many changes to the catalog are waiting; try again shortly");
        let mut session = timeout(TURN_WAIT, self.session.lock()).await.map_err(busy)?;
        let lock = session.store.lock().await?;
        let taken = session.store.take().await?;
        let (mut unreadable_messages, mut unreadable_lines) = (BTreeSet::new(), Vec::new());
        let bodies = taken.iter().flat_map(|taken| &taken.messages).map(|message| message.body());
        for body in bodies.filter(|body| **body != session.published.1) {
            match Snapshot::decode(body, &self.snapshot()) {
                Some((copy, lines)) => {
                    self.merge(&copy, &lines);
                    unreadable_lines.extend(lines);
                }
                None => _ = unreadable_messages.insert(Bytes::copy_from_slice(body)),
            }
        }
        let base = self.snapshot();
        let is_replaced = |line: &UnreadableLine| {
            line.head
                .as_ref()
                .is_some_and(|head| base.entries.get(&head.key).is_some_and(|it| it.version > head.version))
        };
        unreadable_lines.retain(|line| !is_replaced(line));
        unreadable_lines.sort_by(|one, other| one.text.cmp(&other.text));
        unreadable_lines.dedup_by(|one, other| one.text == other.text);
        self.findings.lock().unreadable = describe(&unreadable_lines, unreadable_messages.len());
        if taken.is_none() && base.items().next().is_some() {
            self.broker.note_deleted("the catalog".into());
            session.was_lost = true;
        }
        let last_version = base.latest_version();
        let (unwritable, changes) = Default::default();
        Ok(Transaction {
            catalog: self,
            session,
            lock,
            base,
            taken,
            unreadable_messages,
            unreadable_lines,
            unwritable,
            changes,
            last_version,
        })
    }
}

fn describe(lines: &[UnreadableLine], messages: usize) -> Vec<String> {
    let subjects = lines.iter().map(|line| match &line.head {
        Some(head) => format!("the entry {}", quoted(&head.key)),
        None => "an entry".into(),
    });
    let subjects = subjects.chain((0..messages).map(|_| "a message of consign.catalog".into()));
    subjects.map(|subject| format!("{subject} is damaged or from a later release, and is skipped")).collect()
}

impl<'a> Transaction<'a> {
    pub(super) fn broker(&self) -> &'a Broker {
        &self.catalog.broker
    }

    /// Replaces the messages that were read with one that has the merged catalog, and copies of the unreadable ones.
    pub(super) async fn write_back(&mut self) -> Result<()> {
        if self.unwritable.is_none() {
            self.unwritable = self.publish_copy().await.err();
        }
        match self.taken.take() {
            Some(taken) => self.session.store.settle(taken, self.unwritable.is_none()).await,
            None => Ok(()),
        }
    }

    async fn publish_copy(&mut self) -> Result<()> {
        if self.taken.is_none() && self.base.entries.is_empty() {
            return Ok(());
        }
        let mut link = self.broker().publishing();
        let _ = timeout(LINK_WAIT, link.wait_for(|state| matches!(state, LinkState::Up | LinkState::Blocked))).await;
        if let Some(cause) = link.borrow().trouble() {
            return Err(Code::BrokerUnavailable.with(cause));
        }
        if !Arc::ptr_eq(&self.session.published.0, &self.base) {
            self.session.published = (self.base.clone(), self.base.encode(&[]));
        }
        let copy = match &self.unreadable_lines[..] {
            [] => self.session.published.1.clone(),
            lines => self.base.encode(lines),
        };
        for body in [copy].into_iter().chain(self.unreadable_messages.iter().cloned()) {
            self.session.store.publish(body).await?;
        }
        Ok(())
    }

    /// Why the catalog could not be written back.
    pub(super) fn write_failure(&self) -> Option<&Error> {
        self.unwritable.as_ref()
    }

    fn is_oversized(&self) -> bool {
        self.unwritable.as_ref().is_some_and(|error| error.code == Code::TooLarge)
    }

    /// Stages an item. It fails, and the caller must then leave the broker alone, if the item cannot be recorded.
    pub(super) async fn put(&mut self, item: &Item, author: &Author<'_>) -> Result<()> {
        let key = item.key();
        self.check_readable(&key)?;
        let earlier = self.base.entries.get(&key).filter(|entry| entry.item.is_some()).cloned();
        let owner = earlier.as_ref().map_or(author.name, |entry| &entry.owner);
        let entry = Entry::new(key, self.next_version(), owner, Some(item));
        let entry = entry.ok_or_else(|| Error::invalid("these settings cannot be stored"))?;
        if earlier.as_ref().is_some_and(|earlier| earlier.item == entry.item) {
            return Ok(());
        }
        self.check_writable()?;
        self.check_room(&entry, earlier.as_deref(), author)?;
        if earlier.is_none_or(|earlier| entry.line.len() > earlier.line.len()) {
            // The margin is for the changes that shrink an entry, and may yet compress less well.
            let stored = self.session.published.1.len();
            self.session.store.check_size(stored + stored / 16 + entry.line.len()).await?;
        }
        self.changes.insert(entry.into());
        Ok(())
    }

    pub(super) fn check_writable(&self) -> Result<()> {
        let Some(Error { code, detail, .. }) = &self.unwritable else { return Ok(()) };
        // Only the sync's outcome is unknown. The change has not been sent.
        let code = if *code == Code::OutcomeUnknown { Code::BrokerUnavailable } else { *code };
        Err(code.with(format!("the catalog cannot be changed now: {detail}")))
    }

    /// Stages a tombstone, if the key has an item. Returns whether it has.
    ///
    /// This works during a broker alarm too, because deleting a queue is a way to end one. The tombstone is then in the
    /// gateways' copies only, until the next sync. It also works if the broker's `max_message_size` has been lowered
    /// below the size of the catalog.
    pub(super) fn remove(&mut self, key: Key) -> Result<bool> {
        self.check_readable(&key)?;
        let exists = self.base.item(&key).is_some();
        if exists { self.add_tombstone(key).map(|()| true) } else { Ok(false) }
    }

    pub(super) fn add_tombstone(&mut self, key: Key) -> Result<()> {
        if *self.broker().publishing().borrow() != LinkState::Blocked && !self.is_oversized() {
            self.check_writable()?;
        }
        let tombstone = Entry::new(key, self.next_version(), "", None).expect("a tombstone is valid");
        self.changes.insert(tombstone.into());
        Ok(())
    }

    /// Sends an entry to the other gateways again, with this transaction's changes.
    pub(super) fn repeat(&mut self, key: &Key) {
        self.base.entries.get(key).cloned().map(|entry| self.changes.insert(entry));
    }

    /// Stages tombstones for the bindings that go with a queue or an exchange.
    pub(super) fn remove_bindings(&mut self, is_chosen: impl Fn(&Binding) -> bool) -> Result<()> {
        let base = self.base.clone();
        let mut chosen =
            base.entries.values().filter(|it| matches!(&it.item, Some(Item::Binding(it)) if is_chosen(it)));
        chosen.try_for_each(|entry| self.remove(entry.key.clone()).map(drop))
    }

    /// It goes by the clock as well, so that it also beats a change that this copy has missed.
    fn next_version(&mut self) -> u64 {
        self.last_version = self.last_version.saturating_add(1).max(Timestamp::now().as_microsecond().unsigned_abs());
        self.last_version
    }

    pub(super) fn check_readable(&self, key: &Key) -> Result<()> {
        if self.unreadable_lines.iter().flat_map(|line| &line.head).any(|head| head.key == *key) {
            return Err(Code::TopologyConflict.with(format!(
                "the catalog's entry {} is damaged or from a later release, so this gateway cannot change it",
                quoted(key)
            )));
        }
        Ok(())
    }

    fn check_room(&self, entry: &Entry, earlier: Option<&Entry>, author: &Author) -> Result<()> {
        let (limit, tenant) = (self.catalog.limits.catalog_entries, author.tenant);
        let others = self.base.entries.values().filter(|other| other.item.is_some() && other.key != entry.key);
        let usage = |(count, bytes): (usize, usize), other: &Arc<Entry>| (count + 1, bytes + other.line.len());
        let all = others.clone().fold((1, entry.line.len()), usage);
        let own = others.filter(|other| other.owner == author.name).fold((1, entry.line.len()), usage);
        let has_grown = earlier.is_none_or(|earlier| entry.line.len() > earlier.line.len());
        let share = format!("this token is at its share, {}, of", tenant.share);
        for ((count, bytes), tenant, whose) in
            [(all, Tenant::WHOLE, "the catalog is at its limit of"), (own, tenant, &share)]
        {
            let refuse = |what: String| Err(Code::TooLarge.with(format!("{whose} {what}; delete what is not needed")));
            if earlier.is_none() && count as u64 > tenant.part_of(limit as u64) {
                return refuse(format!("{limit} entries (limits.catalog_entries)"));
            }
            if has_grown && bytes as u64 > tenant.part_of(MAX_ITEM_BYTES as u64) {
                return refuse(format!("{} MiB of settings and tags", MAX_ITEM_BYTES >> 20));
            }
        }
        Ok(())
    }

    /// Records what is staged, and puts it in force. Returns it for the other gateways, unless nothing is staged.
    pub async fn commit(mut self) -> Result<Option<Bytes>> {
        let changes = (!self.changes.entries.is_empty()).then(|| self.changes.encode(&[]));
        if let Some(changes) = changes.clone() {
            // Another gateway may have changed these entries since the sync. The broker has been changed all the same.
            if let Some(lock) = &mut self.lock {
                lock.check().await.map_err(|error| Code::OutcomeUnknown.with(error.detail))?;
            }
            if self.unwritable.is_none() || self.is_oversized() {
                self.session.store.publish(changes).await?;
            }
            self.catalog.merge(&self.changes, &[]);
        }
        if let Some(lock) = self.lock {
            lock.release().await;
        }
        drop(self.session);
        if changes.is_some() {
            self.catalog.until_saved().await;
        }
        Ok(changes)
    }
}
