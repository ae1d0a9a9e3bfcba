//! Whether a message from `consign.due` is still wanted. A delayed message may be cancelled, and the lease of a waiting
//! copy may be settled.

use std::{sync::Arc, time::Duration};

use futures_util::{FutureExt, future::BoxFuture};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Cancellations, held::MAX_PAUSE};
use crate::{
    broker::{Broker, Delivery, LeaseCopy, Note, Outgoing},
    config::Config,
    error::{Code, Error},
    message::{MessageId, later, until},
};

/// A waiting copy comes by at growing intervals between these two, so that it is dropped soon after its lease is settled.
const SHORTEST_ROUND: Duration = Duration::from_secs(4);
const LONGEST_ROUND: Duration = Duration::from_secs(128);
/// A holder that is no replica cannot be asked. It must receive the copy itself, so that comes by often. With one
/// length of wait, gateways that take turns could each get the other's copy every time.
const QUICK_ROUNDS: [Duration; 2] = [Duration::from_millis(250), Duration::from_millis(500)];

/// What the holder of a persisted lease says of it. Replicas send this to each other.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum LeaseState {
    /// Its holder has done all that its end calls for.
    Ended,
    Open {
        left: Duration,
    },
}

/// Asks the holder of a lease. It gives `None` if that does not answer, or does not know the lease.
pub type AskHolder = Arc<dyn Fn(LeaseCopy) -> BoxFuture<'static, Option<LeaseState>> + Send + Sync>;

pub enum Checked {
    /// It may go to its destination, if it is due by this time.
    Deliver(Timestamp),
    Drop,
    /// This takes its place in a wait queue.
    Wait(Box<Outgoing>),
    /// It may be cancelled, and this gateway is not allowed to find out. It waits this long for a gateway that is.
    Unknown(Duration),
    /// The broker did not answer, so it is checked again.
    Failed,
}

#[derive(Clone)]
pub struct Checker {
    broker: Arc<Broker>,
    cancellations: Arc<Cancellations>,
    ask_holder: AskHolder,
    holder_timeout: Duration,
    forget_after: Duration,
}

/// For how long a waiting copy waits, while its lease is not known to be over.
pub fn next_round(copy: &LeaseCopy, now: Timestamp) -> Duration {
    until(copy.ends_at, now).min(until(now, copy.id.time())).clamp(SHORTEST_ROUND, LONGEST_ROUND)
}

/// The new mark of a copy whose lease has not ended, and its wait. `None` if the message is to be delivered.
fn keep_waiting(
    copy: LeaseCopy,
    left: Option<Duration>,
    timeout: Duration,
    now: Timestamp,
) -> Option<(LeaseCopy, Duration)> {
    let copy = match left {
        Some(left) => LeaseCopy { ends_at: later(now, left), unanswered: Duration::ZERO, ..copy },
        None if copy.ends_at > now => copy,
        None if copy.unanswered >= timeout => return None,
        None => {
            // Waits are added up, so that an outage of the broker does not count against the holder.
            let is_quick = copy.holder.is_none() || timeout < 4 * SHORTEST_ROUND;
            let wait = if is_quick { QUICK_ROUNDS[rand::random_range(0..2)] } else { SHORTEST_ROUND };
            return Some((LeaseCopy { unanswered: copy.unanswered + wait, ..copy }, wait));
        }
    };
    let wait = next_round(&copy, now);
    Some((copy, wait))
}

impl Checker {
    pub fn new(broker: Arc<Broker>, cancellations: Arc<Cancellations>, ask_holder: AskHolder, config: &Config) -> Self {
        let (holder_timeout, forget_after) = (config.consume.holder_timeout, config.publish.key_window);
        Self { broker, cancellations, ask_holder, holder_timeout, forget_after }
    }

    /// `None` if it needs no check.
    pub fn check(&self, delivery: &Delivery) -> Option<BoxFuture<'static, Checked>> {
        let checker = self.clone();
        if let Some((note, id, due)) = delivery.note() {
            return Some(checker.follow_note(note, id, due).boxed());
        }
        if let Some(copy) = delivery.lease_copy() {
            return Some(checker.check_lease(copy, delivery.as_due()?.outgoing).boxed());
        }
        let id = delivery.cancellable_id()?;
        let due = delivery.due_at().unwrap_or_default();
        let check = async move {
            let holds_until = checker.cancellations.probe_holds_until(Timestamp::now());
            match checker.cancellations.has(id).await {
                Ok(true) => Checked::Drop,
                Ok(false) => Checked::Deliver(holds_until),
                Err(Error { code: Code::Forbidden, .. }) => Checked::Unknown(checker.unchecked_round(due)),
                Err(_) => Checked::Failed,
            }
        };
        Some(check.boxed())
    }

    /// An unchecked message must come by many times before its cancellation is forgotten. The length is random, so that
    /// gateways which take turns do not always get the same messages.
    fn unchecked_round(&self, due: Timestamp) -> Duration {
        let distance = Timestamp::now().duration_until(due).unsigned_abs();
        distance.min(MAX_PAUSE).min(self.forget_after / 16).mul_f64(rand::random_range(0.25..1.0))
    }

    async fn check_lease(self, copy: LeaseCopy, message: Outgoing) -> Checked {
        let left = match (self.ask_holder)(copy.clone()).await {
            Some(LeaseState::Ended) => return Checked::Drop,
            Some(LeaseState::Open { left }) => Some(left),
            None => None,
        };
        match keep_waiting(copy, left, self.holder_timeout, Timestamp::now()) {
            Some((copy, wait)) => Checked::Wait(message.for_lease(&copy, self.holder_timeout).waiting(wait).into()),
            None => Checked::Deliver(Timestamp::MAX),
        }
    }

    async fn follow_note(self, note: Note, id: MessageId, due: Timestamp) -> Checked {
        let now = Timestamp::now();
        let wait = |note, due| Checked::Wait(Outgoing::note(note, id).not_before(due, now).into());
        match note {
            Note::Probe => Checked::Drop,
            _ if due > now => wait(note, due),
            // The message may have passed this gateway unchecked.
            Note::Passed(until) | Note::Forget(until) if self.cancellations.problem().is_some() => {
                wait(Note::Passed(until), later(now, MAX_PAUSE))
            }
            Note::Passed(until) => wait(Note::Forget(until), later(now, self.forget_after)),
            Note::Forget(until) => match self.broker.remove_cancellation(id, until).await {
                Ok(()) => Checked::Drop,
                Err(_) => wait(note, later(now, LONGEST_ROUND)),
            },
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_copy_is_delivered_only_when_its_holder_has_been_silent_for_the_timeout_past_the_leases_end(
            length in 0..2000u64,
            timeout in 1..100u64,
            outage in 0..5000u64,
            holder in prop::option::of("a"),
        ) {
            let ([length, timeout, outage], start) = ([length, timeout, outage].map(Duration::from_secs), Timestamp::now());
            let (id, ends_at) = (MessageId::new(start), later(start, length));
            let mut copy = LeaseCopy { origin: id, id, holder, ends_at, unanswered: Duration::ZERO };
            let mut now = later(start, outage);
            let back = now.max(ends_at);
            while let Some((next, wait)) = keep_waiting(copy.clone(), None, timeout, now) {
                prop_assert!(keep_waiting(next.clone(), Some(Duration::ZERO), timeout, now).unwrap().0.unanswered.is_zero());
                (copy, now) = (next, later(now, wait));
            }
            prop_assert!((timeout..=timeout + 2 * SHORTEST_ROUND).contains(&until(now, back)));
        }
    }
}
