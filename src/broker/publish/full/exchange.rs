//! Sending to an exchange that has a full queue.
//!
//! The exchange's other queues take a message that it nacks. The message is then *owed* to the queues that may have
//! refused it, and goes straight to those. If the gateway cannot name them, it has to use the exchange again.

use std::time::Duration;

use futures_util::{
    FutureExt, StreamExt,
    future::{BoxFuture, join_all},
    stream,
};
use tokio::time::Instant;

use super::routes::{Coverage, Routes, Suspicion};
use crate::{
    broker::{Broker, Outcome, Outgoing},
    error::{Code, Error},
    message::{Destination, ExchangeName, QueueName},
};

const CONCURRENT_LOOKUPS: usize = 8;
const NAMES_SHOWN: usize = 3;
/// Counts that took this long may show a queue as healthy that had no leader at the nack.
const SHORTEST_ELECTION: Duration = Duration::from_millis(250);
/// For how long after its turn has come a pacing that nobody uses is kept.
const KEEP_PACING: Duration = Duration::from_secs(300);

/// Each try at a queue that cannot be named gives the others a duplicate. So one message tries for all that wait.
pub struct Pacing {
    tries: u32,
    next_try: Instant,
    /// A try was refused while no known queue was full. Until one passes, a known queue does not explain a nack.
    has_unknown_queue: bool,
}

impl Pacing {
    pub fn is_current(&self) -> bool {
        self.next_try.elapsed() < KEEP_PACING
    }
}

fn waits_for(queues: &[QueueName], exchange: &str) -> Error {
    let names: Vec<String> = queues.iter().take(NAMES_SHOWN).map(QueueName::to_string).collect();
    let more = if queues.len() > NAMES_SHOWN { " and more" } else { "" };
    Code::BrokerRefused.with(format!("it waits for room in {}{more}, bound to exchange {exchange:?}", names.join(", ")))
}

fn owed_to(queues: Vec<QueueName>, exchange: &str) -> Outcome {
    Outcome::Full { error: waits_for(&queues, exchange), owed: Some(queues) }
}

fn not_sent_for(queues: &[QueueName], exchange: &str) -> Outcome {
    Outcome::Full { error: waits_for(queues, exchange), owed: None }
}

impl Broker {
    /// The future is large, and few sends need it.
    pub(in crate::broker) fn send_to_exchange<'a>(
        &'a self,
        exchange: &'a ExchangeName,
        message: &'a Outgoing,
        isolate: bool,
    ) -> BoxFuture<'a, Outcome> {
        match message.owed.as_deref() {
            Some(queues @ [_, ..]) => self.send_to_each(exchange, queues, message, isolate).boxed(),
            Some([]) => self.resend_to_exchange(exchange, message, isolate).boxed(),
            None if !message.behind.is_empty() => self.send_ahead(exchange, message, isolate).boxed(),
            None => self
                .send_once(message.clone(), isolate)
                .then(|outcome| self.diagnose(outcome, exchange, message))
                .boxed(),
        }
    }

    /// Sends it straight to each of `queues` in which no earlier message of its group has to go first.
    async fn send_to_each(
        &self,
        exchange: &ExchangeName,
        queues: &[QueueName],
        message: &Outgoing,
        isolate: bool,
    ) -> Outcome {
        let (mut owed, open): (Vec<QueueName>, Vec<QueueName>) =
            queues.iter().cloned().partition(|queue| message.behind.contains(queue));
        let send = async |queue: &QueueName| self.send_if_room(queue, &message.clone().only_for(queue), isolate).await;
        let outcomes = join_all(open.iter().map(send)).await;
        let mut has_arrived = false;
        let mut missing = None;
        let mut failure = None;
        for (queue, outcome) in open.into_iter().zip(outcomes) {
            match outcome {
                Outcome::Confirmed => has_arrived = true,
                Outcome::Refused(Error { code: Code::QueueNotFound, .. }) => missing = Some(outcome),
                _ => {
                    owed.push(queue);
                    // A refusal would say that no queue has it.
                    if !outcome.is_queue_full() && !matches!(failure, Some(Outcome::Unknown { .. })) {
                        failure = Some(outcome);
                    }
                }
            }
        }
        match failure {
            Some(failure) if !has_arrived => failure,
            _ if !owed.is_empty() => owed_to(owed, exchange),
            _ => missing.filter(|_| !has_arrived).unwrap_or(Outcome::Confirmed),
        }
    }

    /// Sends a message whose group has earlier messages that some queues are still owed. It must reach the other queues
    /// now, and those only later.
    async fn send_ahead(&self, exchange: &ExchangeName, message: &Outgoing, isolate: bool) -> Outcome {
        let Routes { queues, coverage } = self.routes(exchange, message).await;
        let queues = Vec::from_iter(queues);
        if coverage == Coverage::Complete {
            return self.send_to_each(exchange, &queues, message, isolate).await;
        }
        // Only the exchange reaches the queues that the gateway does not know of, and it cannot leave a queue out. So it
        // is used only while the queues that are behind are sure to refuse.
        let known = self.known();
        let bound = known.queues_behind(exchange);
        let mut can_pass = coverage == Coverage::Known;
        let behind: Vec<QueueName> = queues.into_iter().filter(|queue| message.behind.contains(queue)).collect();
        // A binding that has left the config file is still in the broker.
        let unbound = message.behind.iter().filter(|queue| !bound.contains(queue));
        for queue in behind.iter().chain(unbound).collect::<Vec<_>>() {
            can_pass = can_pass && self.depth_if_full(queue).await.is_some_and(|depth| depth.consumers == 0);
        }
        if !can_pass {
            return not_sent_for(&message.behind, exchange);
        }
        // A consumer can still make room at this moment.
        let outcome = self.send_once(message.clone().not_for(&behind), isolate).await;
        match self.diagnose(outcome, exchange, message).await {
            Outcome::Confirmed if !behind.is_empty() => owed_to(behind, exchange),
            Outcome::Full { owed: Some(mut owed), .. } if !owed.is_empty() => {
                owed.retain(|queue| !behind.contains(queue));
                owed_to([behind, owed].concat(), exchange)
            }
            outcome => outcome,
        }
    }

    /// Sends a message again that a queue which cannot be named has refused.
    async fn resend_to_exchange(&self, exchange: &ExchangeName, message: &Outgoing, isolate: bool) -> Outcome {
        let Routes { queues, coverage } = self.routes(exchange, message).await;
        // The management API is back. This gives the queues with room one duplicate, and frees the group for them.
        if coverage == Coverage::Complete {
            return self.send_to_each(exchange, &Vec::from_iter(queues), message, isolate).await;
        }
        if !message.behind.is_empty() {
            return not_sent_for(&message.behind, exchange);
        }
        self.full.awaited.note(Destination::Exchange(exchange.clone()));
        for queue in queues {
            if self.depth_if_full(&queue).await.is_some() {
                return not_sent_for(&[queue], exchange);
            }
        }
        if !self.take_turn(exchange) {
            let error = Code::BrokerRefused.with(format!("a queue bound to {exchange} is still full"));
            return Outcome::Full { error, owed: None };
        }
        let outcome = self.send_once(message.clone(), isolate).await;
        if outcome == Outcome::Confirmed {
            self.full.paced.lock().remove(exchange);
        }
        self.diagnose(outcome, exchange, message).await
    }

    /// Until a try is refused, all that wait may try.
    fn take_turn(&self, exchange: &ExchangeName) -> bool {
        let now = Instant::now();
        let mut paced = self.full.paced.lock();
        let Some(pacing) = paced.get_mut(exchange) else { return true };
        if pacing.next_try > now {
            return false;
        }
        pacing.tries = pacing.tries.saturating_add(1);
        pacing.next_try = now + self.full.backoff.after(pacing.tries);
        true
    }

    /// Whether a queue that is nearly full refuses messages. To take it for full on a guess would lose the message in a
    /// queue that the gateway does not know, so this sends it the message if it may.
    async fn is_refusing(&self, queue: &QueueName, message: &Outgoing, coverage: Coverage) -> bool {
        if coverage != Coverage::Known || message.behind.contains(queue) {
            return self.full.refusing.has(queue);
        }
        !message.is_only_route
            && message.owed.is_none()
            && self.send_if_room(queue, &message.clone().only_for(queue), false).boxed().await.is_queue_full()
    }

    /// Finds the queues that may have refused a message which `exchange` has nacked with `error`.
    pub(in crate::broker) async fn explain_nack(
        &self,
        exchange: &ExchangeName,
        message: &Outgoing,
        error: Error,
    ) -> Outcome {
        let nacked_at = Instant::now();
        let Routes { queues, coverage } = self.routes(exchange, message).await;
        let judge = |queue: QueueName| async move { (self.suspicion_of(&queue, nacked_at).await, queue) };
        let mut suspects: Vec<(Suspicion, QueueName)> =
            stream::iter(queues).map(judge).buffered(CONCURRENT_LOOKUPS).collect().await;
        let are_counts_slow = nacked_at.elapsed() >= SHORTEST_ELECTION;
        let is_resend = message.owed.is_some();
        let mut is_any_full = suspects.iter().any(|(suspicion, _)| *suspicion == Suspicion::Full);
        for (suspicion, queue) in &suspects {
            if !is_any_full && *suspicion == Suspicion::NearlyFull {
                is_any_full = self.is_refusing(queue, message, coverage).await;
            }
        }
        let may_have_elected = !is_any_full && are_counts_slow;
        if !may_have_elected && self.is_settled().await {
            suspects.retain(|(suspicion, _)| *suspicion != Suspicion::Cleared);
        }

        let mut paced = self.full.paced.lock();
        let is_explained = match coverage {
            Coverage::Complete => !suspects.is_empty(),
            Coverage::Known => is_any_full && !is_resend && !paced.get(exchange).is_some_and(|it| it.has_unknown_queue),
            Coverage::Partial => false,
        };
        if is_explained {
            if is_resend {
                paced.remove(exchange);
            }
            return owed_to(suspects.into_iter().map(|(_, queue)| queue).collect(), exchange);
        }
        let first = Pacing { tries: 0, next_try: Instant::now(), has_unknown_queue: false };
        paced.entry(exchange.clone()).or_insert(first).has_unknown_queue |= is_resend && !is_any_full;
        Outcome::Full { error, owed: Some(Vec::new()) }
    }
}
