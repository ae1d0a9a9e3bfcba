//! Hands the messages that only this journal has to another replica, at a shutdown and during a drain.
//!
//! They go in the order of their ids, and the receiver has them on disk before this journal lets go. So a failure can leave
//! a message in both journals, and never in neither. A group's messages all go to one replica, and
//! [those that stay](super::split_groups) wait for them.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::future::join_all;
use rand::seq::SliceRandom;
use tokio::time::{sleep, timeout};

use super::Components;
use crate::{
    cluster::{CallError, Peer, call, holdings::Holdings},
    error::{Error, Result},
    journal::{Change, Exported, Import, ImportKind, Imported, Page, Scope, State, Status},
    message::{
        MessageId,
        group::{self, Bucket},
    },
};

const PAGE_BYTES: usize = 2 << 20;
const DRAIN_EVERY: Duration = Duration::from_millis(500);
/// How long a drain waits for the sends that are in flight, before it tries again later.
const AWAIT_SENDS: Duration = Duration::from_secs(2);
const TRIES: usize = 3;

call! { HandOver { messages: Vec<Bytes> } -> (), Change, |_| Duration::from_secs(10) }

/// What is handed over, the most urgent first.
#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Unsent,
    Tracked,
    /// The others know of all scheduled messages, but only a retained copy can be tracked.
    ScheduledAndTracked,
}

enum Stopped {
    /// The receiver has taken none of the last page.
    Refused,
    /// It may have, so no other may be given that page.
    InDoubt,
}

fn bucket(status: &Status) -> Option<Bucket> {
    status.metadata.group.as_deref().map(group::bucket)
}

impl Kind {
    fn scope(self) -> Scope {
        if self == Self::ScheduledAndTracked { Scope::In(State::Scheduled) } else { Scope::Held }
    }

    fn has(self, status: &Status) -> bool {
        let is_unsent = matches!(status.state(), State::Pending | State::Parked);
        if self == Self::Unsent { is_unsent } else { !is_unsent && status.metadata.track_ms.is_some() }
    }
}

impl Components {
    async fn receivers(&self) -> Vec<Arc<Peer>> {
        let mut peers = self.relay().others().await;
        peers.retain(|peer| peer.is_serving());
        peers.shuffle(&mut rand::rng());
        peers
    }

    /// Hands over all that the replicas take. The outboxes must be sending nothing.
    pub async fn hand_over(&self) {
        let Ok(usage) = self.journal.usage().await else { return };
        let (unsent, retained) =
            (usage.totals.brokers.values().any(|it| it.pending + it.parked > 0), usage.totals.retained_bytes > 0);
        for (kind, has_any) in
            [(Kind::Unsent, unsent), (Kind::Tracked, retained), (Kind::ScheduledAndTracked, retained)]
        {
            for peer in self.receivers().await.iter().filter(|_| has_any) {
                let kept = self.buckets_to_keep_from(peer).await;
                let is_free =
                    move |it: &Status| kind != Kind::Unsent || bucket(it).is_none_or(|it| !kept.contains(&it));
                if let Err(Stopped::InDoubt) = self.hand_over_to(peer, kind, is_free).await {
                    return;
                }
            }
        }
    }

    /// A group's messages may only follow its earlier ones.
    async fn buckets_to_keep_from(&self, peer: &Peer) -> BTreeSet<Bucket> {
        let [theirs, elsewhere] = self.holdings.as_ref().map(|it| it.buckets_of(peer)).unwrap_or_default();
        &(&theirs - &self.split_groups.buckets().await) | &elsewhere
    }

    async fn hand_over_to(
        &self,
        peer: &Peer,
        kind: Kind,
        is_chosen: impl Fn(&Status) -> bool + Send + Sync + 'static,
    ) -> Result<(), Stopped> {
        let (brokers, holder): (Vec<_>, _) =
            (self.backends.keys().cloned().collect(), peer.journal().ok_or(Stopped::Refused)?);
        let is_wanted =
            Arc::new(move |it: &Status| kind.has(it) && brokers.contains(&it.metadata.broker) && is_chosen(it));
        let mut next = Some(MessageId::MIN);
        while let Some(first) = next {
            let (_alone, is_wanted) = (self.handing_over.write().await, is_wanted.clone());
            let page = self.journal.export(kind.scope(), move |it| is_wanted(it), first, PAGE_BYTES).await;
            let Page { items, next: rest } = page.map_err(|_| Stopped::InDoubt)?;
            let ids: Vec<_> = items.iter().map(|message| message.status.id).collect();
            let buckets = items.iter().filter(|_| kind == Kind::Unsent).filter_map(|message| bucket(&message.status));
            if !self.split_groups.add(buckets.collect()).await {
                return Err(Stopped::Refused);
            }
            if !ids.is_empty() {
                tracing::debug!(to = %peer, messages = ids.len(), "handing messages over");
                self.send_page(peer, &HandOver { messages: items.into_iter().map(Exported::encode).collect() }).await?;
                join_all(ids.iter().map(|id| self.journal.change(*id, Change::HandedOver(holder)))).await;
                tracing::info!(to = %peer, messages = ids.len(), "handed messages over");
            }
            next = rest;
        }
        Ok(())
    }

    async fn send_page(&self, peer: &Peer, call: &HandOver) -> Result<(), Stopped> {
        let mut stopped = Stopped::Refused;
        for _ in 0..TRIES {
            let cause = match self.relay().call(peer, call).await {
                Ok(Ok(())) => return Ok(()),
                Err(CallError::OutcomeUnknown(_)) => {
                    stopped = Stopped::InDoubt;
                    continue;
                }
                Ok(Err(error)) => error.detail,
                Err(error) => error.to_string(),
            };
            tracing::warn!(to = %peer, cause, "a replica does not take a handover");
            break;
        }
        Err(stopped)
    }

    /// Answers [`HandOver`].
    pub async fn take_over(&self, messages: &[Bytes]) -> Result<()> {
        self.gate.check()?;
        let decode = |bytes: &Bytes| Exported::decode(bytes).map_err(|error| Error::invalid(error.to_string()));
        let messages = messages.iter().map(decode).collect::<Result<Vec<_>>>()?;
        messages.iter().try_for_each(|message| self.backend(&message.status.metadata.broker).map(drop))?;
        // A group that this replica once handed over whole may be coming back.
        self.split_groups.retain(|_| true).await;
        self.import(Import { kind: ImportKind::Handover, origins: Vec::new(), messages }).await.map(drop)
    }

    /// Adds another journal's messages to this one. The other replicas then know that this one has them.
    pub async fn import(&self, import: Import) -> Result<Imported> {
        let unsent = || import.messages.iter().map(|message| &message.status).filter(|status| Kind::Unsent.has(status));
        let buckets = unsent().next().map(|_| unsent().filter_map(bucket).collect::<Vec<_>>());
        let mut imported = self.journal.import(import).await?;
        for lease in std::mem::take(&mut imported.leases) {
            self.backends.get(&lease.metadata.broker).and_then(|it| it.consumers.persisted().restore(lease));
        }
        self.cluster.iter().for_each(|cluster| cluster.mark_unstable());
        if let Some((holdings, buckets)) = self.holdings.as_ref().zip(buckets) {
            holdings.announce(imported.added, buckets.into_iter()).await;
        }
        Ok(imported)
    }

    /// Hands messages over whenever the gateway drains, and lets the rest of each split group follow. It never returns.
    pub async fn keep_handing_over(&self, holdings: &Holdings) {
        holdings.started().await;
        loop {
            sleep(DRAIN_EVERY).await;
            self.split_groups.retain(|bucket| holdings.holders(bucket).iter().any(|it| !it.is_this_replica)).await;
            if self.gate.check().is_ok() || !self.has_serving_peer() {
                continue;
            }
            let has_any = self
                .journal
                .usage()
                .await
                .is_ok_and(|it| it.totals.retained_bytes > 0 || it.totals.brokers.values().any(|it| it.held() > 0));
            if !has_any {
                continue;
            }
            let outboxes = || self.backends.values().map(|backend| &backend.outbox);
            if timeout(AWAIT_SENDS, join_all(outboxes().map(|outbox| outbox.drain()))).await.is_ok() {
                self.hand_over().await;
            }
            outboxes().for_each(|outbox| outbox.resume());
        }
    }
}
