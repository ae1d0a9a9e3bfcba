//! Sending to queues that are full, without harm to them or to the other queues of their exchange.

mod exchange;
mod queue;
mod routes;

use std::{collections::HashMap, sync::Arc, time::Duration};

use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::time::Instant;

use self::{exchange::Pacing, queue::Room, routes::Limit};
use crate::{
    broker::{
        Broker, Depth,
        admin::management::Routing,
        recent::{Answers, Sightings},
    },
    error::Result,
    message::{Destination, ExchangeName, QueueName},
    topology::Backoff,
};

/// For how long a queue that was seen full explains a nack, although its consumers have made room since.
const STAYS_FULL: Duration = Duration::from_secs(5);

/// What this gateway has learnt about full queues.
pub struct FullQueues {
    backoff: Backoff,
    /// The destinations that messages are waiting for.
    awaited: Sightings<Destination>,
    seen_full: Sightings<QueueName>,
    /// The queues that have refused the last message that was sent straight to them.
    refusing: Sightings<QueueName>,
    rooms: Mutex<HashMap<QueueName, Arc<Room>>>,
    /// The exchanges with a full queue that the gateway cannot name.
    paced: Mutex<HashMap<ExchangeName, Pacing>>,
    depths: Answers<QueueName, Result<Depth>>,
    limits: Answers<QueueName, Option<Limit>>,
    routings: Answers<ExchangeName, Option<Arc<Routing>>>,
    /// Whether a ping was confirmed.
    pings: Answers<(), bool>,
}

impl FullQueues {
    /// A waiting message is tried again within `longest_gap`.
    pub fn new(backoff: Backoff, longest_gap: Duration) -> Self {
        Self {
            backoff,
            awaited: Sightings::new(longest_gap),
            seen_full: Sightings::new(STAYS_FULL),
            refusing: Sightings::new(longest_gap),
            rooms: Mutex::default(),
            paced: Mutex::default(),
            depths: Answers::default(),
            limits: Answers::default(),
            routings: Answers::default(),
            pings: Answers::default(),
        }
    }

    pub fn problems(&self) -> Vec<String> {
        let mut awaited = self.awaited.all();
        awaited.sort();
        let describe = |destination: &Destination| match destination {
            Destination::Queue(queue) => format!("messages wait for room in {queue}"),
            Destination::Exchange(exchange) => format!(
                "messages wait for room in a queue of {exchange} that the gateway cannot name, so each try gives the \
                 other queues a duplicate"
            ),
        };
        awaited.iter().map(describe).collect()
    }

    pub fn prune(&self) {
        self.awaited.prune();
        self.seen_full.prune();
        self.refusing.prune();
        self.rooms.lock().retain(|_, room| room.is_current());
        self.paced.lock().retain(|_, pacing| pacing.is_current());
        self.depths.prune();
        self.limits.prune();
        self.routings.prune();
    }
}

impl Broker {
    /// A count that began after this call.
    async fn fresh_depth(&self, queue: &QueueName) -> Result<Depth> {
        self.full.depths.get(queue, Instant::now(), self.manager.depth(queue)).boxed().await
    }
}
