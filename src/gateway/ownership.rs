//! Takes each pull from an ordered queue to the replica that owns the queue.
//!
//! The owner is whichever gateway holds the queue's lock in the broker. It keeps that for as long as it has messages in
//! its window, so a replica that returns takes nothing over. If no replica says that it is the owner, the one that has the
//! pull tries to become it.

use std::{collections::HashMap, sync::Arc, time::Duration};

use backon::{BackoffBuilder, ExponentialBuilder};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep};

use super::{Backend, RequestContext, queue_name};
use crate::{
    access::Target,
    cluster::{LeaseFrame, PROMPT, Peer, call},
    config::Right,
    consume::{Leased, Pull, Subscription, WindowStatus},
    error::{Code, Error, Result},
    message::QueueName,
};

/// How long a pull that does not wait rides out a change of owner.
const HANDOVER_WAIT: Duration = Duration::from_secs(3);
/// A long poll is forwarded in parts. Cancelling one when this replica drains could strand what it had just leased.
const FORWARDED_WAIT: Duration = Duration::from_secs(1);
const MAX_KNOWN_OWNERS: usize = 10_000;
/// With no pull for this long, it is unknown whether a queue can be served.
const FORGET_REFUSAL_AFTER: Duration = Duration::from_secs(60);

/// The ordered queues whose latest pulls here reached no owner, each with the times of the first and the last of those.
#[derive(Default)]
pub(super) struct UnservedQueues(Mutex<HashMap<QueueName, (Instant, Instant)>>);

impl UnservedQueues {
    fn note(&self, queue: &QueueName, is_refused: bool) {
        let mut queues = self.0.lock();
        let now = Instant::now();
        if is_refused {
            queues.entry(queue.clone()).or_insert((now, now)).1 = now;
        } else {
            queues.remove(queue);
        }
    }

    /// Those whose pulls have been refused for at least `time`.
    pub fn for_over(&self, time: Duration) -> Vec<QueueName> {
        let mut queues = self.0.lock();
        queues.retain(|_, (_, last)| last.elapsed() < FORGET_REFUSAL_AFTER);
        queues.iter().filter(|(_, (first, last))| *last - *first >= time).map(|(queue, _)| queue.clone()).collect()
    }
}

/// A [`Pull`] as replicas send it to each other.
#[derive(Serialize, Deserialize)]
pub(super) struct PullFrame {
    max: usize,
    max_per_group: usize,
    max_bytes: usize,
    wait: Duration,
    visibility: Duration,
    subscription: Option<Subscription>,
}

call! {
    PullFromOwner { broker: String, queue: String, pull: PullFrame } -> Vec<LeaseFrame>, Pull, |_| Duration::from_secs(30)
}
call! { GetWindow { broker: String, queue: String } -> Option<WindowStatus>, Control, |_| PROMPT }

impl RequestContext {
    /// Leases from any queue, here or on its owner.
    pub(super) async fn lease(&self, backend: &Backend, queue: &QueueName, pull: Pull) -> Result<Vec<Leased>> {
        if !backend.broker.known().is_ordered(queue) {
            return backend.consumers.pull(queue, pull).await;
        }
        let (ends_at, give_up_at) = (Instant::now() + pull.wait, Instant::now() + pull.wait.max(HANDOVER_WAIT));
        let backoff = ExponentialBuilder::new().with_min_delay(Duration::from_millis(25)).with_jitter();
        let mut pauses = backoff.with_max_delay(Duration::from_millis(400)).without_max_times().build();
        loop {
            self.check_not_draining()?;
            let pull = Pull { wait: ends_at.saturating_duration_since(Instant::now()), ..pull };
            let leased = match self.owner(backend, queue).await {
                Some(peer) => self.forward_pull(&peer, backend, queue, pull).await,
                None => backend.consumers.pull(queue, pull).await,
            };
            backend.unserved.note(queue, leased.as_ref().is_err_and(|error| error.code == Code::PeerUnavailable));
            match leased {
                Ok(leases) if leases.is_empty() && Instant::now() < ends_at => {}
                Err(error @ Error { code: Code::PeerUnavailable, .. }) => {
                    backend.owners.lock().remove(queue);
                    if Instant::now() >= give_up_at {
                        return Err(error);
                    }
                    sleep(pauses.next().unwrap_or_default()).await;
                }
                leased => return leased,
            }
        }
    }

    /// The replica that most likely owns the queue. `None` for this one.
    async fn owner(&self, backend: &Backend, queue: &QueueName) -> Option<Arc<Peer>> {
        let cluster = self.cluster()?;
        let known = backend.owners.lock().get(queue).cloned();
        let node = match known {
            Some(node) => node,
            None => {
                let node = self.window(backend, queue).await.and_then(|window| window.owner);
                let mut owners = backend.owners.lock();
                if owners.len() >= MAX_KNOWN_OWNERS {
                    owners.clear();
                }
                owners.entry(queue.clone()).or_insert(node.unwrap_or_else(|| String::from(&**cluster.node()))).clone()
            }
        };
        if node == **cluster.node() {
            return None;
        }
        self.others().await.into_iter().find(|peer| peer.node().as_ref() == Some(&node))
    }

    async fn forward_pull(&self, peer: &Peer, backend: &Backend, queue: &QueueName, pull: Pull) -> Result<Vec<Leased>> {
        let Pull { max, max_per_group, max_bytes, wait, visibility, subscription, tenant } = pull;
        let pull =
            PullFrame { max, max_per_group, max_bytes, wait: wait.min(FORWARDED_WAIT), visibility, subscription };
        let call =
            PullFromOwner { broker: String::from(&**backend.broker.name()), queue: String::from(&**queue), pull };
        // An owner that has lost the broker has lost the queue too.
        let has_lost_queue = |error: Error| match error.code {
            Code::BrokerUnavailable => Code::PeerUnavailable.with(error.detail),
            _ => error,
        };
        let frames = self.call_idempotent(peer, &call).await.map_err(has_lost_queue)?;
        let convert = |frame: LeaseFrame| {
            let (receipt, expires_at, extendable_until, message) = frame.into_parts();
            Leased::held_elsewhere(&receipt, tenant, expires_at, extendable_until, message)
        };
        frames.into_iter().map(convert).collect()
    }

    pub(super) async fn pull_forwarded(&self, broker: &str, queue: &str, frame: PullFrame) -> Result<Vec<LeaseFrame>> {
        let queue = queue_name(queue)?;
        let backend = self.require(Right::Consume, broker, Target::Queue(&queue))?;
        let PullFrame { max, max_per_group, max_bytes, wait, visibility, subscription } = frame;
        self.check_max(max)?;
        let (wait, tenant) = (wait.min(FORWARDED_WAIT), self.tenant());
        let pull = Pull { max, max_per_group, max_bytes, wait, visibility, subscription, tenant };
        let leases = backend.consumers.pull(&queue, pull).await?;
        Ok(leases
            .into_iter()
            .map(|it| LeaseFrame::new(it.receipt(), it.expires_at, it.extendable_until, it.message))
            .collect())
    }

    /// The window of an ordered queue, from whichever replica owns it. `None` if none does.
    pub(super) async fn window(&self, backend: &Backend, queue: &QueueName) -> Option<WindowStatus> {
        if let window @ Some(_) = backend.consumers.window(queue).await {
            return window;
        }
        let call = GetWindow { broker: String::from(&**backend.broker.name()), queue: String::from(&**queue) };
        self.ask_answering(&call).await.partial().into_iter().flatten().next()
    }

    /// The replica that asks has checked its caller's grant, which may be to consume, inspect or manage.
    pub(super) async fn window_here(&self, broker: &str, queue: &str) -> Result<Option<WindowStatus>> {
        Ok(self.authorize_replica()?.backend(broker)?.consumers.window(&queue_name(queue)?).await)
    }
}
