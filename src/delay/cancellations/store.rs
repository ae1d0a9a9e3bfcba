//! Keeps the [list of cancellations](super::list) in the broker: reads it, compacts it, and restores it if it is lost.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use bytes::Bytes;
use jiff::Timestamp;
use tokio::time::Instant;

use super::list::{self, Cancellation, MAX_ENTRIES};
use crate::{
    broker::{QueueStore, if_present},
    cluster::log::SharedLog,
    delay::WaitWatch,
    error::{Code, Error, Result},
    journal::{Event, Scope},
    message::{QueueName, later},
};

/// It is compacted when it has this many messages more than it had after that, or after this long.
const COMPACT_AFTER_MESSAGES: usize = 64;
const COMPACT_EVERY: Duration = Duration::from_secs(600);

pub struct StoredList {
    log: Arc<SharedLog>,
    waits: Arc<WaitWatch>,
    store: QueueStore,
    /// For how long past its time a cancellation is kept.
    margin: Duration,
    /// When it was last compacted here, and how many messages it had then.
    compacted: (Instant, usize),
    /// It is lowered when the broker refuses a message as too large.
    max_entries: usize,
}

impl StoredList {
    pub fn new(log: Arc<SharedLog>, waits: Arc<WaitWatch>, margin: Duration) -> Self {
        let store = QueueStore::cancellations(log.broker().clone());
        Self { log, waits, store, margin, compacted: (Instant::now(), 0), max_entries: MAX_ENTRIES }
    }

    /// `is_unread` says that it may have cancellations which this gateway has not heard of.
    pub async fn check(&mut self, is_unread: bool) -> Result<()> {
        let broker = self.log.broker();
        let counts =
            self.log.journal().usage().await?.totals.brokers.get(&**broker.name()).copied().unwrap_or_default();
        let depth = if_present(broker.manager().depth(&QueueName::cancellations()).await)?.unwrap_or_default();
        let (compacted_at, messages) = self.compacted;
        let is_empty = depth.ready + depth.consumers == 0;
        let is_due = is_unread
            || depth.ready > messages + COMPACT_AFTER_MESSAGES
            || compacted_at.elapsed() >= COMPACT_EVERY.min(self.margin);
        if if is_empty { counts.cancellations > 0 } else { is_due } {
            while self.compact().await? {}
        }
        Ok(())
    }

    /// Gives its cancellations to the journal, and replaces them with those that are still needed, and with the journal's.
    /// Returns whether it has more than could be read at once.
    async fn compact(&mut self) -> Result<bool> {
        let lock = self.store.lock().await?;
        let taken = self.store.take().await?;
        let (mut entries, mut unreadable) = (BTreeMap::new(), Vec::new());
        for message in taken.iter().flat_map(|taken| &taken.messages) {
            match list::decode(message.body()) {
                Some(read) => entries.extend(read.into_iter().map(|entry| ((entry.id, entry.until), entry))),
                None => unreadable.push(Bytes::copy_from_slice(message.body())),
            }
        }
        let (broker, now) = (self.log.broker().name().clone(), Timestamp::now());
        let has_passed = self.waits.has_no_late_copies().await?;
        let is_needed = |entry: &Cancellation| !has_passed || later(entry.until, self.margin) > now;
        let mut entries: Vec<_> = entries.into_values().filter(is_needed).collect();
        for some in entries.chunks(MAX_ENTRIES) {
            self.log
                .journal()
                .merge(some.iter().map(|entry| Event::Facts(entry.facts(&broker))).collect(), false)
                .await?;
        }
        let mut pages =
            self.log.journal().pages(Scope::Cancellations).matching(move |it| it.metadata.broker == *broker);
        while let Some(page) = pages.next().await? {
            entries.extend(page.iter().filter_map(|found| Cancellation::of(&found.status)).filter(is_needed));
        }
        entries.sort();
        entries.dedup_by_key(|entry| (entry.id, entry.until));
        if taken.is_none() && !entries.is_empty() && self.compacted.1 > 0 {
            self.log.broker().note_deleted("the list of cancellations".into());
        }
        let written = self.write(&entries, unreadable).await;
        let mut has_more = false;
        if let Some(taken) = taken {
            has_more = !taken.is_all && written.as_ref().is_ok_and(|written| *written < taken.messages.len());
            self.store.settle(taken, written.is_ok()).await?;
        }
        if let Some(lock) = lock {
            lock.release().await;
        }
        self.compacted = (Instant::now(), written?);
        Ok(has_more)
    }

    /// Returns how many messages that took.
    async fn write(&mut self, mut entries: &[Cancellation], unreadable: Vec<Bytes>) -> Result<usize> {
        let mut messages = unreadable.len();
        for body in unreadable {
            self.store.publish(body).await?;
        }
        while !entries.is_empty() {
            let (some, rest) = entries.split_at(entries.len().min(self.max_entries));
            match self.store.publish(list::encode(some)).await {
                Err(Error { code: Code::TooLarge, .. }) if self.max_entries > 1 => self.max_entries /= 2,
                published => (entries, messages) = (published.map(|()| rest)?, messages + 1),
            }
        }
        Ok(messages)
    }
}
