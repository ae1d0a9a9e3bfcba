//! Where a message from `consign.due` or `consign.held` goes next.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;

use super::held::MAX_PAUSE;
use crate::{
    broker::{Broker, Delivery, DueMessage, Outcome, Outgoing},
    config::Publish,
    error::{Code, Error},
    failure::{DeadLetterRoute, Failure, RetryDecision, decide},
    message::{Cause, Death, Destination, QueueName, later, until},
};

/// One copy to publish.
pub struct Hop {
    pub target: Target,
    pub copy: Outgoing,
}

pub enum Target {
    Destination(Destination),
    Wait,
    /// It is to wait for room. A message that is owed to some `queues` of its exchange becomes one message for each, and
    /// this copy is for the last of them.
    Held {
        queues: Vec<QueueName>,
        /// `consign.held` has not taken it, so it goes through a wait queue.
        in_wait: bool,
    },
    /// The dead-letter queue of its destination.
    Expired,
    /// The dead-letter queue of `consign.due`.
    Undeliverable {
        reason: String,
    },
}

/// What follows the outcome of a hop.
pub enum Next {
    Ack,
    Forward(Box<Hop>),
    /// The same after a pause.
    TryAgain(Box<Hop>),
    /// Not even a wait queue has taken it. It starts again after a pause.
    StartOver,
    /// Its destination is full.
    Full(Destination),
    /// The broker takes no copy of it, because of its body or its headers.
    TooLarge,
}

pub struct Router {
    broker: Arc<Broker>,
    settings: Publish,
}

impl Router {
    pub fn new(broker: Arc<Broker>, settings: Publish) -> Self {
        Self { broker, settings }
    }

    pub fn first_hop(&self, delivery: &Delivery, now: Timestamp) -> Hop {
        let Some(DueMessage { outgoing, destination, due, expires_at, .. }) = delivery.as_due() else {
            return undeliverable(delivery, Cause::Undeliverable, "it names no destination", now);
        };
        if due > now {
            return wait(delivery, until(due, now));
        }
        let has_expired = expires_at.is_some_and(|expiry| expiry <= now);
        match &destination {
            Destination::Queue(queue) if has_expired => {
                let policy = self.broker.policy(queue);
                match decide(
                    Failure::Expired,
                    delivery.attempt(),
                    expires_at,
                    delivery.is_request(),
                    queue,
                    &policy,
                    now,
                ) {
                    // It joins the requests that have expired in the queue itself, which are dropped from there.
                    RetryDecision::Drop => {
                        if let Ok(dead_letters) = queue.dead_letters() {
                            let death = Death::new(Cause::Expired, "", delivery.failed_attempts(), now).in_queue(queue);
                            return Hop { target: Target::Expired, copy: outgoing.dead(dead_letters, &death) };
                        }
                    }
                    RetryDecision::Dead(death, DeadLetterRoute::CopyTo(dead_letters)) => {
                        return Hop { target: Target::Expired, copy: outgoing.dead(dead_letters, &death) };
                    }
                    RetryDecision::Dead(_, DeadLetterRoute::None) => {
                        return undeliverable(delivery, Cause::Expired, "", now);
                    }
                    // It is sent with no time left, and the queue's own dead-lettering takes it.
                    RetryDecision::Dead(_, DeadLetterRoute::Broker) | RetryDecision::Retry { .. } => {}
                }
            }
            _ if has_expired => return undeliverable(delivery, Cause::Expired, "", now),
            _ => {}
        }
        Hop { target: Target::Destination(destination), copy: outgoing }
    }

    pub fn after(&self, delivery: &Delivery, target: &Target, outcome: Outcome, now: Timestamp) -> Next {
        let hop = match (target, outcome) {
            (Target::Held { queues, .. }, Outcome::Confirmed) if queues.len() > 1 => {
                hold(delivery, queues[..queues.len() - 1].into(), false)
            }
            (_, Outcome::Confirmed) => return Next::Ack,
            (_, Outcome::Refused(Error { code: Code::TooLarge, .. })) => return Next::TooLarge,
            (Target::Wait, _) => return Next::StartOver,
            // Starting over would give the other queues of its exchange a duplicate.
            (Target::Held { queues, in_wait }, _) => {
                return Next::TryAgain(hold(delivery, queues.clone(), !in_wait).into());
            }
            (Target::Destination(_), Outcome::Full { owed: Some(queues), .. }) if !queues.is_empty() => {
                hold(delivery, queues, false)
            }
            (Target::Destination(destination), outcome)
                if outcome.is_queue_full() || matches!(outcome, Outcome::Full { .. }) =>
            {
                return Next::Full(destination.clone());
            }
            (Target::Destination(_), Outcome::Refused(error)) => {
                undeliverable(delivery, Cause::Undeliverable, &error.to_string(), now)
            }
            (Target::Destination(_), Outcome::Faulted(error)) => self.after_fault(delivery, &error, now),
            (Target::Expired, Outcome::Refused(_)) => undeliverable(delivery, Cause::Expired, "", now),
            (Target::Undeliverable { .. }, Outcome::Refused(_)) => wait(delivery, MAX_PAUSE),
            // The link is down or the queue is stuck. The longer the message is overdue, the longer its pause.
            _ => {
                let overdue = delivery.as_due().map_or(Duration::ZERO, |waited| until(now, waited.due));
                wait(delivery, (overdue / 4).min(MAX_PAUSE))
            }
        };
        Next::Forward(Box::new(hop))
    }

    /// The message has broken its connection. Every try can give its queues a repeat, so the tries are counted.
    fn after_fault(&self, delivery: &Delivery, error: &Error, now: Timestamp) -> Hop {
        match delivery.as_due().map(|waited| (waited.nacks.saturating_add(1), waited.outgoing)) {
            Some((nacks, outgoing)) if nacks < self.settings.max_attempts => {
                let pause = self.settings.backoff.after(nacks).max(Duration::from_millis(1));
                Hop { target: Target::Wait, copy: outgoing.with_nacks(nacks).not_before(later(now, pause), now) }
            }
            _ => undeliverable(delivery, Cause::Undeliverable, &error.to_string(), now),
        }
    }
}

/// Another wait, of at most `time` unless that is below the shortest.
pub fn wait(delivery: &Delivery, time: Duration) -> Hop {
    Hop { target: Target::Wait, copy: unchanged_copy(delivery).waiting(time) }
}

/// See [`Target::Held`].
pub fn hold(delivery: &Delivery, queues: Vec<QueueName>, in_wait: bool) -> Hop {
    let copy = match (delivery.as_due(), queues.last()) {
        (Some(due), Some(queue)) => due.outgoing.only_for(queue),
        (Some(DueMessage { outgoing, destination: Destination::Exchange(_), nacks: 0, .. }), None) => {
            outgoing.with_nacks(1)
        }
        _ => unchanged_copy(delivery),
    };
    Hop { target: Target::Held { queues, in_wait }, copy: if in_wait { copy.waiting(MAX_PAUSE) } else { copy.held() } }
}

fn unchanged_copy(delivery: &Delivery) -> Outgoing {
    let copy = match delivery.as_due() {
        Some(DueMessage { outgoing, nacks: 0, .. }) => outgoing,
        Some(DueMessage { outgoing, nacks, .. }) => outgoing.with_nacks(nacks),
        None => delivery.copy(&QueueName::due()),
    };
    match delivery.lease_copy() {
        Some(mark) => copy.for_lease(&mark),
        None => copy,
    }
}

fn undeliverable(delivery: &Delivery, cause: Cause, reason: &str, now: Timestamp) -> Hop {
    let (due, death) = (QueueName::due(), Death::new(cause, reason, delivery.failed_attempts(), now));
    let copy = delivery.as_due().map_or_else(|| delivery.copy(&due), |waited| waited.outgoing.via(due.clone()));
    let copy = copy.dead(due.dead_letters().expect("the name is short"), &death);
    Hop { target: Target::Undeliverable { reason: death.reason }, copy }
}
