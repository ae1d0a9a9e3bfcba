//! Pulls from a queue that is ordered or limited, and reads its window, on whichever replica
//! [owns](crate::cluster::Owners) it.

use std::{sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::Backend;
use crate::{
    cluster::{LeaseFrame, PROMPT, Peer, Relay, call},
    consume::{Leased, Pull, PullKind, Subscription, WindowStatus},
    error::{Code, Error, Result},
    gate::Gate,
    message::QueueName,
    quota::Tenant,
};

/// A long poll is forwarded in parts. Cancelling one when this replica drains could strand what it had just leased.
const FORWARDED_WAIT: Duration = Duration::from_secs(1);

/// A [`Pull`] as replicas send it to each other.
#[derive(Serialize, Deserialize)]
pub struct PullFrame {
    pub max: usize,
    max_per_group: usize,
    max_bytes: usize,
    wait: Duration,
    waited: Duration,
    visibility: Duration,
    subscription: Option<Subscription>,
    pub kind: PullKind,
}

call! {
    PullFromOwner { broker: String, queue: String, pull: PullFrame } -> Vec<LeaseFrame>, Pull, |_| Duration::from_secs(30)
}
call! { GetWindow { broker: String, queue: String } -> Option<WindowStatus>, Control, |_| PROMPT }

impl Backend {
    /// Leases from any queue, here or on its owner.
    pub async fn lease(
        &self,
        relay: impl FnOnce() -> Relay,
        gate: &Gate,
        queue: &QueueName,
        pull: Pull,
    ) -> Result<Vec<Leased>> {
        let (began, has_owner) = (Instant::now(), || self.broker.known().has_owner(queue));
        // Another gateway may have just declared it, as one that has an owner.
        if !self.consumers.is_pulling(queue) && !has_owner() {
            Box::pin(self.log.read_latest()).await;
        }
        if !has_owner() {
            match self.consumers.pull(queue, pull).await {
                // It got a limit during the wait, and another replica has become its owner.
                Err(Error { code: Code::PeerUnavailable, .. }) => {}
                leased => return leased,
            }
        }
        Box::pin(self.lease_from_owner(&relay(), gate, queue, pull, began)).await
    }

    async fn lease_from_owner(
        &self,
        relay: &Relay,
        gate: &Gate,
        queue: &QueueName,
        pull: Pull,
        began: Instant,
    ) -> Result<Vec<Leased>> {
        let find_owner = || self.consumers.find_owner(relay, queue);
        let pull_from = |owner: Option<Arc<Peer>>, wait| async move {
            let pull = Pull { wait, waited: began.elapsed(), ..pull };
            match owner {
                Some(peer) => self.forward_pull(relay, &peer, queue, pull).await,
                None => self.consumers.pull(queue, pull).await,
            }
        };
        self.owners.pull(relay, gate, queue, pull.wait.saturating_sub(began.elapsed()), find_owner, pull_from).await
    }

    async fn forward_pull(&self, relay: &Relay, peer: &Peer, queue: &QueueName, pull: Pull) -> Result<Vec<Leased>> {
        let Pull { max, max_per_group, max_bytes, wait, waited, visibility, subscription, tenant, kind } = pull;
        let pull = PullFrame {
            max,
            max_per_group,
            max_bytes,
            wait: wait.min(FORWARDED_WAIT),
            waited,
            visibility,
            subscription,
            kind,
        };
        let call = PullFromOwner { broker: String::from(&**self.broker.name()), queue: String::from(&**queue), pull };
        // An owner that has lost the broker has lost the queue too.
        let has_lost_queue = |error: Error| match error.code {
            Code::BrokerUnavailable => Code::PeerUnavailable.with(error.detail),
            _ => error,
        };
        let frames = relay.call_idempotent(peer, &call).await.map_err(has_lost_queue)?;
        let convert = |frame: LeaseFrame| {
            let (receipt, expires_at, extendable_until, message) = frame.into_parts();
            Leased::held_elsewhere(&receipt, tenant, expires_at, extendable_until, message)
        };
        frames.into_iter().map(convert).collect()
    }

    pub async fn lease_for_replica(
        &self,
        queue: &QueueName,
        frame: PullFrame,
        tenant: Tenant,
    ) -> Result<Vec<LeaseFrame>> {
        let PullFrame { max, max_per_group, max_bytes, wait, waited, visibility, subscription, kind } = frame;
        let pull = Pull {
            max,
            max_per_group,
            max_bytes,
            wait: wait.min(FORWARDED_WAIT),
            waited,
            visibility,
            subscription,
            tenant,
            kind,
        };
        let leases = self.consumers.pull(queue, pull).await?;
        Ok(leases
            .into_iter()
            .map(|it| LeaseFrame::new(it.receipt(), it.expires_at, it.extendable_until, it.message))
            .collect())
    }

    /// The window of an ordered queue, from whichever replica owns it. `None` if none does.
    pub async fn window(&self, relay: &Relay, queue: &QueueName) -> Option<WindowStatus> {
        if let window @ Some(_) = self.consumers.window(queue).await {
            return window;
        }
        let call = GetWindow { broker: String::from(&**self.broker.name()), queue: String::from(&**queue) };
        relay.ask_answering(&call).await.partial().into_iter().flatten().next()
    }
}
