//! What replicas ask each other about a queue that has an owner.

use std::{sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep};

use super::{Consumers, Shared, driver::Command};
use crate::{
    broker::ConsumerChannel,
    cluster::{PROMPT, Relay, Replies, call},
    error::{Code, Result},
    message::QueueName,
};

/// How long a new owner waits for the other replicas to hear of the queue's limits.
const LIMITS_KNOWN_WITHIN: Duration = Duration::from_secs(1);
/// The leases of a replica that has just fallen silent. It leaves no room under any `max_in_flight`.
const ANY_NUMBER: usize = u32::MAX as usize;
const ASK_EVERY: Duration = Duration::from_millis(20);

/// What one replica does with a queue.
#[derive(Default, Serialize, Deserialize)]
pub struct QueueUse {
    /// The replica's name, if it is the owner.
    pub(super) owner: Option<String>,
    /// Those that are not persisted.
    pub(super) leases: usize,
    /// It knows that only the owner may add to those.
    pub(super) is_limited: bool,
}

call! { GetQueueUse { broker: String, queue: QueueName } -> QueueUse, Control, |_| PROMPT }

impl Shared {
    async fn uses_elsewhere(&self, relay: &Relay, queue: &QueueName) -> Replies<QueueUse> {
        let call = GetQueueUse { broker: String::from(&**self.broker.name()), queue: queue.clone() };
        relay.ask_answering(&call).await
    }

    /// Takes the queue's lock, and returns how many leases the other replicas have that are not persisted. The journal then
    /// knows of those that are.
    pub(super) async fn own(self: Arc<Self>, channel: ConsumerChannel, queue: QueueName) -> Result<usize> {
        self.broker.become_owner(&channel).await?;
        let give_up_at = Instant::now() + LIMITS_KNOWN_WITHIN;
        let (others, silent) = loop {
            let (others, silent) = self.uses_elsewhere(&self.relay, &queue).await.split();
            if others.iter().all(|other| other.is_limited) || Instant::now() >= give_up_at {
                break (others, silent);
            }
            sleep(ASK_EVERY).await;
        };
        // In this order, a lease that is being persisted meanwhile is not missed.
        self.persisted.loaded().await;
        let caught_up = self.log.catch_up().await;
        let is_open =
            channel.is_open().then_some(()).ok_or_else(|| Code::BrokerUnavailable.with("the channel was closed"));
        let is_in_doubt = silent.iter().any(|(peer, _)| peer.may_hold_deliveries());
        caught_up
            .and(is_open)
            .map(|()| if is_in_doubt { ANY_NUMBER } else { others.iter().map(|other| other.leases).sum() })
    }
}

impl Consumers {
    pub async fn queue_use(&self, queue: &QueueName) -> QueueUse {
        let is_limited = self.0.broker.policy(queue).is_limited();
        QueueUse { is_limited, ..self.ask(queue, Command::Use).await.unwrap_or_default() }
    }

    /// The name of the replica that owns the queue, which may be this one.
    pub async fn find_owner(&self, relay: &Relay, queue: &QueueName) -> Option<String> {
        match self.queue_use(queue).await.owner {
            None => self.0.uses_elsewhere(relay, queue).await.partial().into_iter().find_map(|other| other.owner),
            own => own,
        }
    }
}
