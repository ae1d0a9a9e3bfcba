//! Decides what becomes of a message that has failed: a retry and its time, or a dead letter and its queue.
//!
//! The engine, the persisted leases and the wait queues all ask here. Each carries the decision out in its own way.

use std::time::Duration;

use jiff::Timestamp;

use crate::{
    message::{Cause, Death, QueueName, later, whole_millis},
    topology::{DeadLetter, QueuePolicy},
};

#[derive(Clone, Copy, Debug)]
pub enum Failure<'a> {
    Nacked {
        delay: Option<Duration>,
        reason: &'a str,
    },
    Rejected {
        reason: &'a str,
    },
    LeaseExpired,
    /// Its `ttl` ran out while it waited for its attempt, in a wait queue or in the window of an ordered queue.
    Expired,
}

#[derive(Debug, PartialEq)]
pub enum RetryDecision {
    Retry {
        due: Timestamp,
    },
    Dead(Death, DeadLetterRoute),
    /// It is a request, and its caller has stopped waiting or will have by the retry.
    Drop,
}

/// How a dead letter leaves its queue.
#[derive(Debug, PartialEq)]
pub enum DeadLetterRoute {
    /// As a confirmed copy in this queue.
    CopyTo(QueueName),
    /// Through the queue's own dead-letter exchange.
    Broker,
    /// The queue's name leaves no room for `.dlq`.
    None,
}

impl Failure<'_> {
    pub fn reason(&self) -> &str {
        match self {
            Self::Nacked { reason: "", .. } | Self::Rejected { reason: "" } => "it was nacked",
            Self::Nacked { reason, .. } | Self::Rejected { reason } => reason,
            Self::LeaseExpired | Self::Expired => "its lease expired",
        }
    }
}

/// `attempt` is the one that failed, counting from 1.
pub fn decide(
    failure: Failure,
    attempt: u32,
    expires_at: Option<Timestamp>,
    is_request: bool,
    queue: &QueueName,
    policy: &QueuePolicy,
    now: Timestamp,
) -> RetryDecision {
    let dead = |cause, reason| dead_letter(Death::new(cause, reason, attempt, now), queue, policy);
    let last = attempt >= policy.max_deliveries;
    let is_unwanted_at = |time| is_request && expires_at.is_some_and(|expiry| expiry <= time);
    let pause = match failure {
        _ if is_unwanted_at(now) => return RetryDecision::Drop,
        Failure::Expired if is_request => return RetryDecision::Drop,
        Failure::Rejected { reason } => return dead(Cause::Rejected, reason),
        Failure::Expired => return dead_letter(Death::new(Cause::Expired, "", attempt - 1, now), queue, policy),
        Failure::Nacked { reason, .. } if last => return dead(Cause::MaxDeliveries, reason),
        Failure::LeaseExpired if last => return dead(Cause::LeaseExpired, ""),
        _ if expires_at.is_some_and(|expiry| expiry <= now) => return dead(Cause::Expired, ""),
        Failure::Nacked { delay, .. } => delay.unwrap_or_else(|| policy.backoff.after(attempt)),
        Failure::LeaseExpired => Duration::ZERO,
    };
    if pause.is_zero() {
        return RetryDecision::Retry { due: now };
    }
    let due = later(now, pause);
    if is_unwanted_at(due) {
        return RetryDecision::Drop;
    }
    // One that expires during its wait comes out then, to become a dead letter.
    RetryDecision::Retry { due: whole_millis(expires_at.map_or(due, |expiry| expiry.min(due))) }
}

fn dead_letter(death: Death, queue: &QueueName, policy: &QueuePolicy) -> RetryDecision {
    // One that may have to be deleted joins those that the broker has put into `QUEUE.dlq`, which are sorted out there.
    let to_delete = queue.dead_letters().ok().filter(|_| policy.may_delete(&death));
    let route = match to_delete.or_else(|| policy.dead_letters_of(queue)) {
        _ if policy.dead_letter == DeadLetter::Broker => DeadLetterRoute::Broker,
        Some(target) => DeadLetterRoute::CopyTo(target),
        None => DeadLetterRoute::None,
    };
    RetryDecision::Dead(death.in_queue(queue), route)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::message::QueueName;

    const NOW: Timestamp = Timestamp::UNIX_EPOCH;
    const NACK: Failure = Failure::Nacked { delay: None, reason: "why" };

    fn queue() -> QueueName {
        QueueName::new("q").unwrap()
    }

    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    #[test]
    fn each_failure_has_its_pause() {
        let policy = QueuePolicy::default();
        let own = Failure::Nacked { delay: Some(Duration::from_secs(70)), reason: "" };
        for (failure, attempt, expires_at, due) in [
            (NACK, 1, None, 1),
            (NACK, 4, None, 8),
            (own, 1, None, 70),
            (own, 1, Some(at(9)), 9),
            (Failure::LeaseExpired, 4, None, 0),
        ] {
            assert_eq!(
                decide(failure, attempt, expires_at, false, &queue(), &policy, NOW),
                RetryDecision::Retry { due: at(due) }
            );
        }
        assert_eq!(
            decide(NACK, 1, Some(NOW), false, &queue(), &policy, NOW),
            RetryDecision::Dead(
                Death::new(Cause::Expired, "", 1, NOW).in_queue(&queue()),
                DeadLetterRoute::CopyTo(queue().dead_letters().unwrap())
            )
        );
    }

    #[test]
    fn a_request_is_dropped_once_no_reply_could_be_in_time() {
        let decided =
            |failure, expiry| decide(failure, 1, Some(at(expiry)), true, &queue(), &QueuePolicy::default(), NOW);
        let rejected = Failure::Rejected { reason: "why" };
        for (failure, expiry) in [(NACK, 1), (rejected, 0), (Failure::LeaseExpired, 0), (Failure::Expired, 1)] {
            assert_eq!(decided(failure, expiry), RetryDecision::Drop);
        }
        assert_eq!(decided(NACK, 2), RetryDecision::Retry { due: at(1) });
        assert!(matches!(decided(rejected, 1), RetryDecision::Dead(..)));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_message_that_keeps_failing_is_tried_exactly_max_deliveries_times(
            max_deliveries in 1..20u32,
            nacked in prop::collection::vec(any::<bool>(), 20),
        ) {
            let policy = QueuePolicy { max_deliveries, ..QueuePolicy::default() };
            let failures = nacked.iter().map(|nacked| if *nacked { NACK } else { Failure::LeaseExpired });
            let death = failures.zip(1..).find_map(|(failure, attempt)| match decide(failure, attempt, None, false, &queue(), &policy, NOW) {
                RetryDecision::Dead(death, _) => Some(death),
                RetryDecision::Retry { .. } | RetryDecision::Drop => None,
            });
            let death = death.unwrap();
            prop_assert_eq!(death.attempts, max_deliveries);
            prop_assert_eq!(death.reason, if nacked[max_deliveries as usize - 1] { "why" } else { "lease-expired" });
        }
    }
}
