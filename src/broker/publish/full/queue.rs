//! Trying a full queue again.
//!
//! With the overflow `reject-publish-dlx`, the broker makes a dead letter of every message that it refuses. So a queue
//! that may have that setting is counted first, and is sent only as many messages as it has room for.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use tokio::time::Instant;

use crate::{
    broker::{Broker, Outcome, Outgoing},
    error::{Code, Error},
    message::{Destination, QueueName, Value},
    topology::{Queue, QueueType},
};

/// A limit that was inferred from a refusal may have been raised since, and only another try shows that.
const TRUST_LIMIT_FOR: Duration = Duration::from_secs(60);
/// Other publishers use up the room too.
const TRUST_COUNT_FOR: Duration = Duration::from_millis(100);

pub struct Room {
    limit: AtomicUsize,
    learnt_at: parking_lot::Mutex<Instant>,
    /// When the last count began, and how many more sends it allows.
    credit: tokio::sync::Mutex<Option<(Instant, usize)>>,
    /// Each send in flight holds a clone.
    in_flight: Arc<()>,
}

impl Room {
    fn new(limit: usize) -> Arc<Self> {
        let learnt_at = Instant::now().into();
        Arc::new(Self { limit: limit.into(), learnt_at, credit: Default::default(), in_flight: Arc::default() })
    }

    pub fn is_current(&self) -> bool {
        self.learnt_at.lock().elapsed() < TRUST_LIMIT_FOR
    }
}

fn dead_letters_refusals(queue: &Queue) -> bool {
    queue.kind == QueueType::Classic
        && queue.arguments.get("x-overflow") == Some(&Value::Text("reject-publish-dlx".into()))
}

impl Broker {
    /// Sends a message that has had to wait, unless the queue is still full and a refusal could do harm.
    pub(in crate::broker) async fn send_if_room(
        &self,
        queue: &QueueName,
        message: &Outgoing,
        isolate: bool,
    ) -> Outcome {
        let outcome = match self.reserve_room(queue).await {
            Some(_in_flight) => {
                let outcome = self.send_once(message.clone(), isolate).await;
                if outcome.is_queue_full() {
                    self.learn_limit(queue).await;
                }
                match outcome {
                    // A classic queue whose node is down is left out of routing too.
                    Outcome::Refused(Error { code: Code::QueueNotFound, .. }) if self.may_exist(queue).await => {
                        Outcome::Refused(Code::BrokerRefused.with(format!("{queue} is unavailable")))
                    }
                    outcome => outcome,
                }
            }
            None => Outcome::Refused(Code::BrokerRefused.with(format!("{queue} is still full"))),
        };
        if outcome.is_queue_full() {
            self.full.awaited.note(Destination::Queue(queue.clone()));
            self.full.refusing.note(queue.clone());
        } else {
            self.full.refusing.forget(queue);
        }
        outcome
    }

    async fn may_exist(&self, queue: &QueueName) -> bool {
        self.fresh_depth(queue).await.err().is_none_or(|error| error.code == Code::BrokerUnavailable)
    }

    /// Call it when `queue` has refused a message. What it holds now is taken for its limit.
    pub(in crate::broker) async fn learn_limit(&self, queue: &QueueName) {
        // On a classic queue, the overflow that the gateway declares takes precedence over a policy's.
        if self.known().queues().get(queue).is_some_and(|known| known.declare && !dead_letters_refusals(known)) {
            return;
        }
        let Ok(depth) = self.fresh_depth(queue).await else { return };
        // It has been emptied since, or refused for another cause.
        let limit @ 1.. = depth.ready else { return };
        let room = self.full.rooms.lock().entry(queue.clone()).or_insert_with(|| Room::new(limit)).clone();
        // Consumers may have taken some since the refusal.
        if room.limit.fetch_max(limit, Ordering::Relaxed) <= limit {
            *room.learnt_at.lock() = Instant::now();
        }
    }

    fn room(&self, queue: &QueueName) -> Option<Arc<Room>> {
        let known = self.known();
        let declared_limit =
            known.queues().get(queue).filter(|it| dead_letters_refusals(it)).and_then(|it| it.max_length);
        let mut rooms = self.full.rooms.lock();
        match declared_limit {
            Some(limit) => Some(rooms.entry(queue.clone()).or_insert_with(|| Room::new(limit as usize)).clone()),
            None => rooms.get(queue).cloned(),
        }
    }

    /// `None` if the queue has no room. Keep the value until the send has its outcome.
    async fn reserve_room(&self, queue: &QueueName) -> Option<Arc<()>> {
        let Some(room) = self.room(queue) else { return Some(Arc::default()) };
        let asked_at = Instant::now();
        let mut credit = room.credit.lock().await;
        let is_usable = |(counted_at, left): &(Instant, usize)| {
            *counted_at >= asked_at || (*left > 0 && counted_at.elapsed() < TRUST_COUNT_FOR)
        };
        if !credit.as_ref().is_some_and(is_usable) {
            let began = Instant::now();
            let in_flight = Arc::strong_count(&room.in_flight) - 1;
            // The send finds out why the queue cannot be counted.
            let Ok(depth) = self.fresh_depth(queue).await else { return Some(Arc::default()) };
            *credit = Some((began, room.limit.load(Ordering::Relaxed).saturating_sub(depth.ready + in_flight)));
        }
        let (_, left) = credit.as_mut()?;
        *left = left.checked_sub(1)?;
        Some(room.in_flight.clone())
    }
}
