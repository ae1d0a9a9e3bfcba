//! Takes each pull from an ordered or limited queue to the replica that owns the queue.
//!
//! The owner is whichever gateway holds the queue's lock in the broker. It keeps that for as long as the queue is in
//! use, so a replica that returns takes nothing over. If no replica says that it is the owner, the one that has the
//! pull tries to become it.

use std::{collections::HashMap, sync::Arc, time::Duration};

use backon::{BackoffBuilder, ExponentialBuilder};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::{Peer, Relay};
use crate::{
    error::{Code, Error, Result},
    gate::Gate,
    message::QueueName,
};

/// How long a pull that does not wait rides out a change of owner.
const HANDOVER_WAIT: Duration = Duration::from_secs(3);
const MAX_KNOWN_OWNERS: usize = 10_000;
/// With no pull for this long, it is unknown whether a queue can be served.
const FORGET_REFUSAL_AFTER: Duration = Duration::from_secs(60);

/// What this replica knows of the owners of one broker's queues.
#[derive(Default)]
pub struct Owners {
    /// The replica that last owned each queue.
    known: Mutex<HashMap<QueueName, String>>,
    /// The queues whose latest pulls here reached no owner, each with the times of the first and the last of those.
    unserved: Mutex<HashMap<QueueName, (Instant, Instant)>>,
}

impl Owners {
    /// Pulls until there is a message or `wait` is over, and follows the queue when its owner changes.
    ///
    /// `find_owner` asks the replicas which of them has the queue. `pull_from` pulls once, on another replica or else on
    /// this one, and waits for at most the given time.
    pub async fn pull<T, Found, Pulled>(
        &self,
        relay: &Relay,
        gate: &Gate,
        queue: &QueueName,
        wait: Duration,
        find_owner: impl Fn() -> Found,
        pull_from: impl Fn(Option<Arc<Peer>>, Duration) -> Pulled,
    ) -> Result<Vec<T>>
    where
        Found: Future<Output = Option<String>>,
        Pulled: Future<Output = Result<Vec<T>>>,
    {
        let ends_at = Instant::now() + wait;
        let give_up_at = Instant::now() + wait.max(HANDOVER_WAIT);
        let backoff = ExponentialBuilder::new().with_min_delay(Duration::from_millis(25)).with_jitter();
        let mut pauses = backoff.with_max_delay(Duration::from_millis(400)).without_max_times().build();
        loop {
            gate.check()?;
            let wait = ends_at.saturating_duration_since(Instant::now());
            let leased = pull_from(self.owner(relay, queue, find_owner()).await, wait).await;
            self.note_pull(queue, leased.as_ref().is_err_and(|error| error.code == Code::PeerUnavailable));
            match leased {
                Ok(leases) if leases.is_empty() && Instant::now() < ends_at => {}
                Err(error @ Error { code: Code::PeerUnavailable, .. }) => {
                    self.known.lock().remove(queue);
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
    async fn owner(
        &self,
        relay: &Relay,
        queue: &QueueName,
        found: impl Future<Output = Option<String>>,
    ) -> Option<Arc<Peer>> {
        let cluster = relay.cluster()?;
        let known = self.known.lock().get(queue).cloned();
        let node = match known {
            Some(node) => node,
            None => {
                let node = found.await;
                let mut known = self.known.lock();
                if known.len() >= MAX_KNOWN_OWNERS {
                    known.clear();
                }
                known.entry(queue.clone()).or_insert(node.unwrap_or_else(|| String::from(&**cluster.node()))).clone()
            }
        };
        if node == **cluster.node() {
            return None;
        }
        cluster.others().await.into_iter().find(|peer| peer.node().as_ref() == Some(&node))
    }

    fn note_pull(&self, queue: &QueueName, is_refused: bool) {
        let mut queues = self.unserved.lock();
        let now = Instant::now();
        if is_refused {
            queues.entry(queue.clone()).or_insert((now, now)).1 = now;
        } else {
            queues.remove(queue);
        }
    }

    /// The queues whose pulls have been refused for at least `time`.
    pub fn unserved_for(&self, time: Duration) -> Vec<QueueName> {
        let mut queues = self.unserved.lock();
        queues.retain(|_, (_, last)| last.elapsed() < FORGET_REFUSAL_AFTER);
        queues.iter().filter(|(_, (first, last))| *last - *first >= time).map(|(queue, _)| queue.clone()).collect()
    }
}
