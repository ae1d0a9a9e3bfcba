//! The catalog: the queues, exchanges, bindings and schedules that were made or changed through the API, shared by every gateway on
//! a vhost.
//!
//! The broker holds it in the queue `consign.catalog`, and each gateway keeps a copy in memory and on disk. Copies only
//! ever [merge](snapshot), so none can undo a later change, and any of them can restore a catalog that the broker lost.
//!
//! Every use of the broker's copy is a [`Transaction`], which holds a lock that all gateways see:
//!
//! 1. It *syncs*: it merges the queue's messages with its own copy, and replaces them with the result.
//! 2. It declares or deletes in the broker.
//! 3. It publishes the entries that it has changed, and puts them in force once they are confirmed.
//!
//! [`repair`] runs one at every `check_interval`. Only a transaction declares from the catalog, so a stale copy never
//! brings back what was deleted.

mod change;
mod entry;
mod repair;
mod schedules;
mod snapshot;
mod transaction;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::{Stream, stream};
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::{sync::watch, time::timeout};
use tracing::Instrument;

pub use change::QueueChange;
pub use repair::Repairer;
pub use schedules::schedule_not_found;
pub use transaction::{Author, Transaction};

use self::{
    entry::{Key, queue_key},
    snapshot::{Snapshot, UnreadableLine},
};
use crate::{
    broker::{Broker, QueueStore},
    config::{Config, Limits},
    message::QueueName,
    state_file::StateFile,
    topology::{Cataloged, LeaseRules},
};

/// How long a change waits for the copy on disk. The broker has the change either way.
const SAVE_WAIT: Duration = Duration::from_secs(1);

pub struct Catalog {
    broker: Arc<Broker>,
    limits: Limits,
    lease_rules: LeaseRules,
    /// The copy that is in force.
    current: watch::Sender<Arc<Snapshot>>,
    file: StateFile,
    /// The copy that was last written to disk.
    saved: watch::Sender<Arc<Snapshot>>,
    /// This gateway's transactions take turns by it.
    session: tokio::sync::Mutex<transaction::Session>,
    findings: Mutex<CatalogFindings>,
}

/// What is wrong with the catalog. Each text names one problem.
#[derive(Clone, Default)]
pub struct CatalogFindings {
    /// What is skipped, because it is damaged or from a later release.
    pub unreadable: Vec<String>,
    /// Why the last sync failed, if the broker was reachable.
    pub failure: Option<String>,
    /// What cannot be declared as it is recorded.
    pub conflicts: BTreeMap<Key, String>,
}

impl Catalog {
    /// Puts the copy on disk in force at once. The broker's is read when a [`Repairer`] runs.
    pub fn open(broker: Arc<Broker>, config: &Config) -> Arc<Self> {
        let file = StateFile::new(&config.journal.dir, "catalog", broker.name(), broker.vhost());
        let stored = file.read(|bytes| Snapshot::decode(bytes, &Snapshot::default()));
        let stored = Arc::new(stored.map(|(snapshot, _)| snapshot).unwrap_or_default());
        broker.set_cataloged(stored.cataloged());
        Arc::new(Self {
            limits: config.limits,
            lease_rules: config.lease_rules(),
            current: watch::Sender::new(stored.clone()),
            saved: watch::Sender::new(stored),
            session: transaction::Session::new(QueueStore::catalog(broker.clone())).into(),
            findings: Mutex::default(),
            broker,
            file,
        })
    }

    /// Writes each change to the copy on disk. It never returns.
    pub async fn keep_saved(self: Arc<Self>) {
        let span = tracing::error_span!("catalog", broker = &**self.broker.name());
        let mut current = self.current.subscribe();
        if !Arc::ptr_eq(&self.snapshot(), &self.saved.borrow()) {
            current.mark_changed();
        }
        while current.changed().await.is_ok() {
            let snapshot = current.borrow_and_update().clone();
            if !self.file.write(snapshot.encode(&[])).instrument(span.clone()).await {
                tokio::time::sleep(10 * SAVE_WAIT).await;
                current.mark_changed();
            }
            self.saved.send_replace(snapshot);
        }
    }

    /// Each item says that the copy in force has changed.
    pub fn changes(&self) -> impl Stream<Item = ()> + use<> {
        stream::unfold(self.current.subscribe(), async |mut current| {
            current.changed().await.ok().map(|()| ((), current))
        })
    }

    async fn until_saved(&self) {
        let mut saved = self.saved.subscribe();
        let _ = timeout(SAVE_WAIT, saved.wait_for(|saved| Arc::ptr_eq(saved, &self.snapshot()))).await;
    }

    fn snapshot(&self) -> Arc<Snapshot> {
        self.current.borrow().clone()
    }

    /// Merges another copy into the one in force.
    fn merge(&self, other: &Snapshot, unreadable: &[UnreadableLine]) {
        self.current.send_if_modified(|current| {
            let mut merged = Snapshot::clone(current);
            let has_changed = merged.merge(other, unreadable) | merged.trim();
            if has_changed {
                self.broker.set_cataloged(merged.cataloged());
                *current = merged.into();
            }
            has_changed
        });
    }

    /// Puts in force what other gateways' [`Transaction::commit`] returned. The next sync reports what cannot be read.
    pub async fn apply(&self, changes: Vec<Bytes>) {
        let mut all = Snapshot::default();
        for (changes, _) in changes.iter().filter_map(|changes| Snapshot::decode(changes, &Snapshot::default())) {
            changes.entries.into_values().for_each(|entry| _ = all.insert(entry));
        }
        if !all.entries.is_empty() {
            self.merge(&all, &[]);
            self.until_saved().await;
        }
    }

    /// The whole copy, for another gateway to [apply](Self::apply).
    pub fn encoded(&self) -> Bytes {
        self.snapshot().encode(&[])
    }

    /// The entries by themselves, without the config file.
    pub fn entries(&self) -> Cataloged {
        self.snapshot().cataloged()
    }

    /// When the queue's entry was last changed. `None` if it has none.
    pub fn queue_changed_at(&self, name: &QueueName) -> Option<Timestamp> {
        let snapshot = self.snapshot();
        let entry = snapshot.entries.get(&queue_key(name)).filter(|entry| entry.item.is_some())?;
        Some(Timestamp::from_microsecond(entry.version.cast_signed()).unwrap_or(Timestamp::MAX))
    }

    pub fn findings(&self) -> CatalogFindings {
        let (mut findings, snapshot) = (self.findings.lock(), self.snapshot());
        findings.conflicts.retain(|key, _| snapshot.item(key).is_some());
        findings.clone()
    }
}
