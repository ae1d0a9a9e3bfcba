//! Sending with what the gateway knows about the destination.
//!
//! - One of the gateway's own queues that turns out to be missing is declared, and the message is sent again.
//! - A message for a queue that is full, or for its exchange, is sent as [`super::full`] describes.

use std::sync::Arc;

use futures_util::FutureExt;
use tokio::{sync::oneshot, time::sleep};

use crate::{
    broker::{
        Broker, LinkState, Outcome, Outgoing,
        admin::topology::{self, Declaration},
        if_present,
        wire::{error::CALL_TIMEOUT, fields, outgoing::OwnQueue},
    },
    error::{Code, Error, Result},
    message::{Destination, ExchangeName, QueueName},
    topology::{Queue, QueueType},
};

impl Broker {
    /// Makes one send. `done` must not block. Sends to one destination keep the order of the calls, unless they have to
    /// look for room first.
    pub fn send(
        self: &Arc<Self>,
        message: Outgoing,
        isolate: bool,
        done: impl FnOnce(Outcome) + Send + Sync + 'static,
    ) {
        let broker = self.clone();
        match message.destination.clone() {
            _ if !message.is_plain() => {
                let mut sending = Box::pin(async move {
                    done(match message.kept {
                        Some(kept) => broker.send_kept(kept, &message).await,
                        None => broker.send_and_wait(&message, isolate).await,
                    });
                });
                // Tasks start in any order, and the first poll is what queues the send.
                if sending.as_mut().now_or_never().is_none() {
                    tokio::spawn(sending);
                }
            }
            Destination::Queue(queue) => self.publisher.send(message, isolate, move |outcome| {
                if outcome.is_queue_full() {
                    // The limit has to be known before the retry.
                    tokio::spawn(async move {
                        broker.learn_limit(&queue).await;
                        done(outcome);
                    });
                    return;
                }
                if matches!(outcome, Outcome::Refused(Error { code: Code::QueueNotFound, .. })) {
                    broker.suspect(&Destination::Queue(queue));
                }
                done(outcome);
            }),
            Destination::Exchange(exchange) => {
                let known = broker.known();
                // After a nack, it may take the message itself to tell whether a queue is full.
                let route = match known.has_limited_queue(&exchange) {
                    true => message.clone(),
                    false => message.route(known.routes_by_headers(&exchange)),
                };
                let is_broadcast = known.is_broadcast(&exchange);
                self.publisher.send(message, isolate, move |outcome| match outcome {
                    Outcome::Confirmed if is_broadcast => done(Outcome::Broadcast { is_routed: true }),
                    Outcome::Confirmed => done(outcome),
                    _ if broker.has_no_listener(&outcome, &exchange, &route) => {
                        done(Outcome::Broadcast { is_routed: false })
                    }
                    _ => _ = tokio::spawn(async move { done(broker.diagnose(outcome, &exchange, &route).await) }),
                });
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

    /// A message that may have closed its channel is sent again alone, which gives it an outcome of its own.
    pub(in crate::broker) async fn send_alone_if_suspect(&self, message: Outgoing) -> Outcome {
        match self.send_once(message.clone(), false).await {
            Outcome::Unknown { suspect: true } => self.send_once(message, true).await,
            outcome => outcome,
        }
    }

    /// A copy whose message a purge or a deletion has taken counts as confirmed, so that its original is dropped.
    pub(super) async fn send_and_wait(&self, message: &Outgoing, isolate: bool) -> Outcome {
        let with_epoch = match message.needs_epoch_of() {
            Some(queue) if message.own_queue.is_some() => Some(self.epoch_of_taken(&queue).await),
            Some(queue) => Some(self.current_epoch(&queue).await),
            None => None,
        };
        let with_epoch = with_epoch.map(|epoch| Box::new(message.clone().in_epoch(epoch)));
        if message.epoch.is_some() && message.own_queue.is_none() {
            self.refresh_epochs().await;
        }
        let message = with_epoch.as_deref().unwrap_or(message);
        match message.epoch.as_deref().map(|epoch| self.begin_sending(epoch)) {
            Some(None) => Outcome::Confirmed,
            _sending => self.send_where_known(message, isolate).await,
        }
    }

    async fn send_where_known(&self, message: &Outgoing, isolate: bool) -> Outcome {
        let queue = match &message.destination {
            Destination::Exchange(exchange) => return self.send_to_exchange(exchange, message, isolate).await,
            Destination::Queue(queue) => queue,
        };
        if message.has_waited && message.own_queue.is_none() {
            let outcome = self.send_if_room(queue, message, isolate).await;
            if matches!(outcome, Outcome::Refused(Error { code: Code::QueueNotFound, .. })) {
                self.suspect(&message.destination);
            }
            return outcome;
        }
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
            OwnQueue::Store => {
                self.manager.declare(&topology::plain_declaration(queue.clone(), QueueType::Quorum)).await
            }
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

    /// Call it when `missing`, one of the queues in which messages wait, has been found deleted.
    pub(in crate::broker) async fn redeclare_waits(&self, missing: &QueueName) -> Result<()> {
        self.declarer.note_deleted(missing.to_string());
        self.manager.declare_waits().await
    }

    /// Whether a broadcast has come back only because nobody listens. One that a known queue should have got has not.
    fn has_no_listener(&self, outcome: &Outcome, exchange: &ExchangeName, message: &Outgoing) -> bool {
        let known = self.known();
        matches!(outcome, Outcome::Refused(Error { code: Code::Unroutable, .. }))
            && known.is_broadcast(exchange)
            && !message.is_request()
            && known.routed_queues(exchange, &message.routing_key, Some(&fields::headers(&message.headers))).is_empty()
    }

    /// Names the full queues behind a nack, and notices when a known exchange or binding has been deleted.
    pub(in crate::broker) async fn diagnose(
        &self,
        outcome: Outcome,
        exchange: &ExchangeName,
        message: &Outgoing,
    ) -> Outcome {
        match outcome {
            _ if self.has_no_listener(&outcome, exchange, message) => return Outcome::Confirmed,
            Outcome::Full { error, .. } => return self.explain_nack(exchange, message, error).boxed().await,
            Outcome::Refused(Error { code: Code::Unroutable, .. }) => {
                let known = self.known();
                let routes = known.routes(exchange, &message.routing_key, None);
                // A route that ends at an exchange explains the return.
                if routes.iter().any(|binding| binding.queue().is_some()) {
                    for binding in routes {
                        self.declarer.note_deleted(Declaration::Binding(binding).subject());
                        self.suspect(&Destination::Exchange(binding.exchange.clone()));
                    }
                }
            }
            Outcome::Refused(Error { code: Code::ExchangeNotFound, .. }) => {
                self.suspect(&Destination::Exchange(exchange.clone()));
            }
            _ => {}
        }
        outcome
    }
}
