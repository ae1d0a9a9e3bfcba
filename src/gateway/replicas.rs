//! What replicas do for each other, whoever their caller is, and what an answer lacks while one is away.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::future::join_all;
use tokio::time::timeout;

use super::{RequestContext, context::PartialAccess};
use crate::{
    cluster::{
        Peer,
        holdings::{AwayReplica, Reports},
        key_check::FoundKeys,
        not_a_peer,
    },
    error::{Code, Error, Result, quoted},
    journal::State,
    monitor::Status,
};

/// How long the news of a stop waits for the stopped replica's last events.
const AWAIT_LAST_EVENTS: Duration = Duration::from_secs(1);

/// Which of the other replicas' records an answer is about.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Needed {
    /// The shared log has brought them all.
    Scheduled,
    /// The pending and the parked messages.
    Unsent,
    /// Those too that are tracked.
    Held,
    /// The finished ones too, which nobody counts.
    All,
}

impl Needed {
    pub fn of(state: Option<State>) -> Self {
        match state {
            Some(State::Scheduled | State::Retrying) => Self::Scheduled,
            Some(State::Pending | State::Parked) => Self::Unsent,
            Some(State::Overdue) => Self::Held,
            _ => Self::All,
        }
    }
}

impl PartialAccess<'_> {
    /// Whether an answer can do without a replica that has not answered, unless that is [away](Self::away) with messages.
    pub(super) fn can_do_without(self, peer: &Peer, needed: Needed) -> bool {
        self.holdings().is_some_and(|holdings| match needed {
            Needed::Scheduled => true,
            Needed::Unsent | Needed::Held => {
                holdings.has_reported(peer) || (peer.node().is_none() && holdings.is_informed())
            }
            Needed::All => holdings.has_stopped(peer),
        })
    }

    /// The replicas that are away with messages which an answer is about. `failed` have just failed to answer.
    pub(super) fn away(self, failed: &[Arc<Peer>], needed: Needed) -> Vec<AwayReplica> {
        let mut away = self.holdings().map(|holdings| holdings.away_besides(failed)).unwrap_or_default();
        away.retain(|replica| match needed {
            Needed::Scheduled => replica.unshared > 0,
            Needed::Unsent => replica.unshared > 0 || replica.has_unsent(),
            Needed::Held | Needed::All => true,
        });
        away
    }

    /// Fails if an answer is incomplete without the replicas that have failed to answer, or that are away.
    pub(super) fn check_complete(self, failures: Vec<(Arc<Peer>, Error)>, needed: Needed) -> Result<()> {
        let is_missed = |(peer, error): &&(Arc<Peer>, Error)| {
            error.code != Code::PeerUnavailable || !self.can_do_without(peer, needed)
        };
        let failed: Vec<_> = failures.iter().map(|(peer, _)| peer.clone()).collect();
        let away = self.away(&failed, needed).first().map(AwayReplica::error);
        away.or_else(|| failures.iter().find(is_missed).map(|(_, error)| error.clone())).map_or(Ok(()), Err)
    }
}

impl RequestContext {
    /// Gives up on the messages that a replica is away with.
    pub async fn forget_replica(&self, name: &str) -> Result<Status> {
        let holdings = self.authorize_admin("forget a replica")?.holdings.as_ref();
        let holdings = holdings.ok_or_else(|| Code::ReplicaNotFound.with("this gateway has no replicas"))?;
        let audit = self.audit("forget", "*", format_args!("replica {}", quoted(name)));
        audit.finish(holdings.forget_replica(name).await)?;
        self.status("").await
    }

    pub(super) async fn find_keys(
        &self,
        broker: &str,
        keys: &[(String, String)],
        as_fallback: bool,
    ) -> Result<FoundKeys> {
        let components = self.authorize_replica()?;
        components.key_check(components.backend(broker)?).ok_or_else(not_a_peer)?.find(keys, as_fallback).await
    }

    pub(super) async fn exchange_holdings(&self, reports: Reports) -> Result<Reports> {
        let components = self.authorize_replica()?;
        let holdings = components.holdings.as_ref().ok_or_else(not_a_peer)?;
        // From now on its keys are accepted here without asking it.
        if holdings.tell_of_a_stop(&reports) {
            let _ =
                timeout(AWAIT_LAST_EVENTS, join_all(components.backends.values().map(|it| it.log.read_latest()))).await;
        }
        Ok(holdings.answer(reports))
    }

    pub(super) async fn take_over(&self, messages: &[Bytes]) -> Result<()> {
        self.authorize_replica()?.take_over(messages).await
    }

    pub(super) async fn take_events(&self, broker: &str, events: &[u8], passes_on: bool) -> Result<()> {
        self.authorize_replica()?.backend(broker)?.log.take_events(events, passes_on).await
    }
}
