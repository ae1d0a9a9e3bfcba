//! Ends the records of the messages that a full purge or a deletion has taken.
//!
//! Those messages are never delivered, whatever their records say. But the counts and the searches go by the records.

use std::{pin::pin, sync::Arc, time::Duration};

use futures_util::{StreamExt, future::join_all};
use tokio::time::{Instant, timeout_at};

use super::Backend;
use crate::{
    error::Result,
    journal::{Change, Scope, State, Status},
    message::QueueName,
    telemetry::metrics::METRICS,
};

/// Another gateway's record from the old epoch may still be on its way.
const SWEEP_AGAIN_AFTER: Duration = Duration::from_secs(5);

impl Backend {
    /// It never returns.
    pub async fn keep_following_epochs(self: Arc<Self>) {
        let (mut changes, mut followed) = (pin!(self.catalog.changes()), self.broker.known().epochs().clone());
        let mut sweep_at = Some(Instant::now() + SWEEP_AGAIN_AFTER);
        let _ = self.sweep().await;
        loop {
            let is_due = match sweep_at {
                Some(at) => timeout_at(at, changes.next()).await.is_err(),
                None => changes.next().await.is_none(),
            };
            let known = self.broker.known();
            let before = std::mem::replace(&mut followed, known.epochs().clone());
            let raised: Vec<_> = followed.iter().filter(|(queue, epoch)| before.get(*queue) != Some(epoch)).collect();
            for (queue, epoch) in &raised {
                if before.get(*queue).map_or(0, |it| it.deleted) < epoch.deleted {
                    self.forget_deleted(queue).await;
                }
            }
            if is_due || !raised.is_empty() {
                let _ = self.sweep().await;
                sweep_at = (!raised.is_empty()).then(|| Instant::now() + SWEEP_AGAIN_AFTER);
            }
        }
    }

    pub(super) async fn forget_deleted(&self, queue: &QueueName) {
        self.consumers.follow_catalog(queue).await;
        if !self.broker.known().queues().contains_key(queue) {
            METRICS.forget_queue(self.broker.name(), queue);
        }
    }

    pub(super) async fn sweep(&self) -> Result<()> {
        let _alone = self.sweeping.lock().await;
        let (epochs, broker, journal) = (self.broker.known().epochs().clone(), self.broker.name(), self.log.journal());
        if epochs.is_empty() {
            return Ok(());
        }
        let waiting = journal.waiting(broker, None).await?;
        let may_have_waiting = epochs.keys().any(|queue| waiting.contains_key(&**queue));
        for state in [State::Leased].into_iter().chain(may_have_waiting.then_some(State::Scheduled)) {
            let (epochs, broker) = (epochs.clone(), broker.clone());
            let is_taken = move |status @ Status { metadata, progress, .. }: &Status| {
                let epoch = metadata.queue.as_deref().and_then(|queue| epochs.get(&QueueName::new(queue).ok()?));
                epoch.is_some_and(|it| it.has_taken(progress.epoch))
                    && metadata.broker == *broker
                    && !status.is_finished()
            };
            let mut pages = journal.pages(Scope::In(state)).matching(is_taken);
            while let Some(page) = pages.next().await? {
                let ids = page.iter().map(|found| found.status.id);
                ids.clone().for_each(|id| self.consumers.persisted().forget(id));
                join_all(ids.map(|id| journal.change(id, Change::Purged))).await;
            }
        }
        Ok(())
    }
}
