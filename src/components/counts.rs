//! Counts a queue's messages, wherever they are: in the broker, in a replica's engine or scan, or in the journal's records.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::Backend;
use crate::{
    broker::{Depth, if_present},
    cluster::{PROMPT, Relay, Replies, call},
    consume::{Holding, WindowStatus},
    error::{Code, Error, Result},
    journal::Waiting,
    message::{MessageId, QueueName},
};

/// What one replica has of some queues' messages. Replicas send this to each other.
#[derive(Default, Serialize, Deserialize)]
pub struct Held {
    pub engines: BTreeMap<QueueName, Holding>,
    /// How many messages each dead-letter queue has that a scan is looking through.
    pub scans: BTreeMap<QueueName, usize>,
}

call! { CountHeld { broker: String, queues: Option<Vec<QueueName>> } -> Held, Control, |_| PROMPT }

/// What neither the broker nor this replica's engines count.
#[derive(Default)]
pub struct Census {
    pub elsewhere: Held,
    waiting: BTreeMap<String, Waiting>,
    /// A gateway that is running has not said what it holds.
    lacks_a_gateway: bool,
    /// The journals of the replicas that have answered.
    answered: Vec<MessageId>,
}

/// The messages of one queue, without its dead letters.
#[derive(Default)]
pub struct Counts {
    /// `None` if the broker was not asked.
    pub depth: Option<Depth>,
    pub leased: usize,
    pub retrying: usize,
    pub scheduled: usize,
    pub is_incomplete: bool,
    /// For an ordered queue that has an owner.
    pub window: Option<WindowStatus>,
}

impl Counts {
    pub fn ready(&self) -> usize {
        self.depth.map_or(0, |depth| depth.ready)
    }

    pub fn not_ready(&self) -> usize {
        self.leased + self.retrying + self.scheduled
    }

    /// Those that a scan would find.
    pub fn scannable(&self) -> usize {
        self.ready() + self.window.as_ref().map_or(0, |it| it.holding.retrying + it.holding.delayed)
    }
}

impl Backend {
    /// Of some queues, or of all that this replica is consuming.
    pub async fn held(&self, queues: Option<Vec<QueueName>>) -> Held {
        let mut held = Held { scans: self.dead_letters.all_scanned(), ..Held::default() };
        for queue in queues.unwrap_or_else(|| self.consumers.active()) {
            let holding = self.consumers.holding(&queue).await;
            held.engines.insert(queue, holding);
        }
        held
    }

    /// Why a gateway that is running is not among those that have answered. Only a replica can be asked.
    pub(super) fn unreached<T>(&self, Replies(replies): &Replies<T>) -> Option<Error> {
        let running = self.log.running_journals();
        let mut failures = replies.iter().filter_map(|(peer, reply)| Some((peer, reply.as_ref().err()?)));
        let is_running = |journal| running.iter().flatten().any(|origin| *origin == journal);
        let failure = failures.find(|(peer, _)| peer.may_hold_deliveries() || peer.journal().is_some_and(is_running));
        let is_asked =
            |ids: &Vec<_>| replies.iter().any(|(peer, _)| peer.journal().is_some_and(|it| ids.contains(&it)));
        let other = || Code::TopologyConflict.with("a gateway that is no replica of this one is running on the broker");
        failure.map(|(_, error)| error.clone()).or_else(|| (!running.iter().all(is_asked)).then(other))
    }

    /// For some queues, or for all. The journal's part is as recent as the shared log has made it.
    pub async fn census(&self, relay: &Relay, queues: Option<Vec<QueueName>>) -> Result<Census> {
        let (broker, mut waiting) = (self.broker.name(), BTreeMap::new());
        match &queues {
            Some(queues) => {
                for queue in queues {
                    waiting.extend(self.log.journal().waiting(broker, Some(queue)).await?);
                }
            }
            None => waiting = self.log.journal().waiting(broker, None).await?,
        }
        let replies = relay.ask_answering(&CountHeld { broker: String::from(&**broker), queues }).await;
        let mut census = Census { waiting, lacks_a_gateway: self.unreached(&replies).is_some(), ..Census::default() };
        census
            .answered
            .extend(replies.0.iter().filter(|(_, reply)| reply.is_ok()).filter_map(|(peer, _)| peer.journal()));
        for Held { engines, scans } in replies.partial() {
            engines.into_iter().for_each(|(queue, it)| *census.elsewhere.engines.entry(queue).or_default() += it);
            census.elsewhere.scans.extend(scans);
        }
        Ok(census)
    }

    /// What has been fetched ahead counts as ready, and so does what waits its turn in the window of an ordered queue.
    pub async fn count(&self, relay: &Relay, name: &QueueName, census: &Census) -> Result<Counts> {
        let (began, scanned) = (Timestamp::now(), self.dead_letters.scanned(name));
        let mut depth = self.broker.manager().depth(name).await?;
        let scanned_elsewhere = census.elsewhere.scans.get(name).copied().unwrap_or(0);
        depth.ready = depth.ready.max(scanned).max(self.dead_letters.scanned(name)).max(scanned_elsewhere);
        let counts = self.count_beside(relay, name, Some(depth), census).await;
        // An owner that does not answer may hold any number.
        if !counts.is_incomplete || !self.broker.known().is_ordered(name) {
            self.consumers.ages().counted(name, counts.scannable(), began);
        }
        Ok(counts)
    }

    /// Adds to what the broker has said, if it was asked.
    pub async fn count_beside(&self, relay: &Relay, name: &QueueName, depth: Option<Depth>, census: &Census) -> Counts {
        let is_ordered = self.broker.known().is_ordered(name);
        let window = if is_ordered { self.window(relay, name).await } else { None };
        let mut held = window.as_ref().map(|window| window.holding).unwrap_or_default();
        if !is_ordered {
            held = self.consumers.holding(name).await;
            held += census.elsewhere.engines.get(name).copied().unwrap_or_default();
            held.leased += self.consumers.persisted().leased_by_absent(name, &census.answered);
            held.retrying += self.log.journal().leases().unsent(self.broker.name(), name);
        }
        let waiting = census.waiting.get(&**name).copied().unwrap_or_default();
        let is_scanned = census.elsewhere.scans.contains_key(name) || self.dead_letters.scanned(name) > 0;
        Counts {
            depth: depth.map(|depth| Depth { ready: depth.ready.saturating_sub(held.copies) + held.ready, ..depth }),
            leased: held.leased,
            retrying: held.retrying + waiting.retrying as usize,
            scheduled: held.delayed + waiting.scheduled as usize,
            is_incomplete: match is_ordered {
                true => window.is_none() && !is_scanned && depth.is_some_and(|depth| depth.consumers > 0),
                false => census.lacks_a_gateway,
            },
            window,
        }
    }

    /// How many messages a scan of a dead-letter queue would find. `None` if it does not exist.
    pub async fn count_letters(&self, relay: &Relay, holder: &QueueName, census: &Census) -> Result<Option<usize>> {
        Ok(if_present(self.count(relay, holder, census).await)?.map(|counts| counts.scannable()))
    }

    /// How many messages each dead-letter queue has that another replica is looking through.
    pub async fn scanned_elsewhere(&self, relay: &Relay) -> BTreeMap<QueueName, usize> {
        let call = CountHeld { broker: String::from(&**self.broker.name()), queues: Some(Vec::new()) };
        relay.ask_answering(&call).await.partial().into_iter().flat_map(|held| held.scans).collect()
    }
}
