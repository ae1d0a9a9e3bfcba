//! Sending with what the gateway knows about the destination.
//!
//! - One of the gateway's own queues that turns out to be missing is declared, and the message is sent again.
//! - When one queue bound to an exchange is full, the others still get each send. So a message is sent to an exchange
//!   again only when the queues that it is known to reach have room.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    sync::Arc,
};

use tokio::{sync::oneshot, time::sleep};

use super::{
    Broker, LinkState, Outcome, Outgoing, error::CALL_TIMEOUT, fields, if_present, outgoing::OwnQueue,
    topology::Declaration,
};
use crate::{
    config::{Queue, QueueType},
    error::{Code, Error, Result},
    message::{Destination, ExchangeName, Headers, QueueName},
};

/// A quorum queue takes one message more than its limit. Once it has refused one, it refuses more until it is down to
/// four fifths.
fn is_full(queue: &Queue, ready: usize, has_refused: bool) -> bool {
    queue.max_length.map(|limit| limit as usize).is_some_and(|limit| match queue.kind {
        QueueType::Classic => ready >= limit,
        QueueType::Quorum if has_refused => ready > limit * 4 / 5,
        QueueType::Quorum => ready > limit,
    })
}

impl Broker {
    /// Makes one send. `done` must not block. First sends to one destination keep the order of the calls.
    pub fn send(
        self: &Arc<Self>,
        message: Outgoing,
        isolate: bool,
        done: impl FnOnce(Outcome) + Send + Sync + 'static,
    ) {
        match &message.destination {
            queue @ Destination::Queue(_) if message.own_queue.is_none() => {
                let (broker, queue) = (self.clone(), queue.clone());
                self.publisher.send(message, isolate, move |outcome| {
                    if matches!(outcome, Outcome::Refused(Error { code: Code::QueueNotFound, .. })) {
                        broker.suspect(&queue);
                    }
                    done(outcome);
                });
            }
            Destination::Exchange(exchange) if !message.is_resend => {
                let (broker, exchange, key) = (self.clone(), exchange.clone(), message.routing_key.clone());
                self.publisher.send(message, isolate, move |outcome| match outcome {
                    Outcome::Confirmed => done(outcome),
                    _ => _ = tokio::spawn(async move { done(broker.diagnose(outcome, &exchange, &key).await) }),
                });
            }
            _ => {
                let broker = self.clone();
                tokio::spawn(async move { done(broker.send_and_wait(&message, isolate).await) });
            }
        }
    }

    /// Sends a copy of a message that is in the broker.
    pub async fn send_copy(&self, copy: &Outgoing, isolate: bool) -> Outcome {
        crate::crash::point("copied");
        let outcome = self.send_and_wait(copy, isolate).await;
        crate::crash::point("copy-confirmed");
        outcome
    }

    /// Whether the broker's `max_message_size` allows a body of `bytes`.
    pub async fn accepts_size(&self, bytes: usize) -> bool {
        let outcome = self.send_once(Outgoing::size_probe(bytes), true).await;
        matches!(outcome, Outcome::Refused(Error { code: Code::QueueNotFound, .. }))
    }

    /// Fails if the broker is not taking publishes. It reports an alarm only to a connection that has published, and
    /// may still take that one message, so this sends two probes.
    pub async fn check_publishing(&self) -> Result<()> {
        let mut state = self.publishing.watch();
        let trouble = tokio::select! {
            true = async { self.accepts_size(0).await && self.accepts_size(0).await } => return Ok(()),
            Ok(state) = state.wait_for(|state| *state != LinkState::Up) => state.trouble(),
            () = sleep(CALL_TIMEOUT) => None,
        };
        Err(Code::BrokerUnavailable.with(trouble.unwrap_or_else(|| "the broker does not confirm publishes".into())))
    }

    /// Runs `work`, which publishes, unless or until the broker takes no publishes.
    pub async fn while_publishing<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let mut state = self.publishing.watch();
        let trouble = async { state.wait_for(|state| *state != LinkState::Up).await.ok()?.trouble() };
        tokio::select! {
            biased;
            trouble = trouble => Err(Code::BrokerUnavailable.with(trouble.unwrap_or_else(|| "the link is down".into()))),
            result = work => result,
        }
    }

    pub(super) async fn send_once(&self, message: Outgoing, isolate: bool) -> Outcome {
        let (done, outcome) = oneshot::channel();
        self.publisher.send(message, isolate, |outcome| _ = done.send(outcome));
        outcome.await.unwrap_or(Outcome::Unknown { suspect: false })
    }

    async fn send_and_wait(&self, message: &Outgoing, isolate: bool) -> Outcome {
        let queue = match &message.destination {
            Destination::Exchange(exchange) => return self.send_to_exchange(exchange, message, isolate).await,
            Destination::Queue(queue) => queue,
        };
        match (self.send_once(message.clone(), isolate).await, message.own_queue) {
            (Outcome::Refused(Error { code: Code::QueueNotFound, .. }), Some(own_queue)) => {
                match self.declare_own(own_queue, queue).await {
                    Ok(()) => self.send_once(message.clone(), isolate).await,
                    Err(error) => Outcome::Refused(error),
                }
            }
            (outcome, _) => outcome,
        }
    }

    async fn declare_own(&self, own_queue: OwnQueue, queue: &QueueName) -> Result<()> {
        match own_queue {
            OwnQueue::Wait => self.redeclare_waits(queue).await,
            OwnQueue::DeadLetters => self.declare_dead_letter_queue(queue).await,
            OwnQueue::Catalog => self.manager.declare_catalog().await,
            OwnQueue::Tracking => self.manager.declare_tracking(queue).await,
        }
    }

    /// Declares a queue that takes dead letters, unless it exists. One that users named gets an ordinary queue's
    /// settings, so that they can consume it and declare it like any other.
    pub async fn declare_dead_letter_queue(&self, name: &QueueName) -> Result<()> {
        match self.known().queues().get(name).filter(|queue| queue.declare) {
            _ if if_present(self.manager.depth(name).await)?.is_some() => Ok(()),
            Some(queue) => self.manager.declare_queue(queue).await,
            None if name.is_dead_letters() => self.manager.ensure_dead_letters(name).await.map(drop),
            None => self.manager.declare_queue(&Queue::named(name.clone())).await,
        }
    }

    /// Call it when `missing`, a wait queue or `consign.due`, has been found deleted.
    pub(super) async fn redeclare_waits(&self, missing: &QueueName) -> Result<()> {
        self.declarer.note_deleted(missing.to_string());
        self.manager.declare_waits().await
    }

    async fn send_to_exchange(&self, exchange: &ExchangeName, message: &Outgoing, isolate: bool) -> Outcome {
        let key = &message.routing_key;
        let bounded = match message.is_resend {
            true => self.bounded_queues(exchange, key, Some(&fields::headers(&message.headers))),
            false => Vec::new(),
        };
        if bounded.is_empty() {
            return self.diagnose(self.send_once(message.clone(), isolate).await, exchange, key).await;
        }
        // Resends take turns, so that no two count on the same room.
        let mut hasher = DefaultHasher::new();
        exchange.hash(&mut hasher);
        let _turn = self.resend_turns[hasher.finish() as usize % self.resend_turns.len()].lock().await;
        match self.full_queue(exchange, bounded, false).await {
            Some(error) => Outcome::Faulted(error),
            None => self.diagnose(self.send_once(message.clone(), isolate).await, exchange, key).await,
        }
    }

    /// Names the full queue behind a nack, and notices when a known exchange or binding has been deleted.
    async fn diagnose(&self, outcome: Outcome, exchange: &ExchangeName, key: &str) -> Outcome {
        match outcome {
            Outcome::Faulted(error) => {
                let bounded = self.bounded_queues(exchange, key, None);
                return Outcome::Faulted(self.full_queue(exchange, bounded, true).await.unwrap_or(error));
            }
            Outcome::Refused(Error { code: Code::Unroutable, .. }) => {
                for binding in self.known().routes(exchange, key, None) {
                    self.declarer.note_deleted(Declaration::Binding(binding).subject());
                    self.suspect(&Destination::Exchange(exchange.clone()));
                }
            }
            Outcome::Refused(Error { code: Code::ExchangeNotFound, .. }) => {
                self.suspect(&Destination::Exchange(exchange.clone()));
            }
            _ => {}
        }
        outcome
    }

    fn bounded_queues(&self, exchange: &ExchangeName, key: &str, headers: Option<&Headers>) -> Vec<Arc<Queue>> {
        let known = self.known();
        let queues = known.routes(exchange, key, headers).filter_map(|binding| known.queues().get(&binding.queue));
        queues.filter(|queue| queue.max_length.is_some() && queue.can_refuse_publishes()).cloned().collect()
    }

    async fn full_queue(&self, exchange: &ExchangeName, queues: Vec<Arc<Queue>>, after_nack: bool) -> Option<Error> {
        for queue in queues {
            let Ok(depth) = self.manager.depth(&queue.name).await else { continue };
            let mut refusing = self.refusing.lock();
            if is_full(&queue, depth.ready, refusing.remove(&queue.name) || after_nack) {
                refusing.insert(queue.name.clone());
                return Some(
                    Code::BrokerRefused.with(format!("{}, which is bound to {exchange}, is full", queue.name)),
                );
            }
        }
        None
    }
}
