//! The states of a message, and what moves it between them. Nothing here reads a clock or a disk.
//!
//! | From | To | On |
//! | --- | --- | --- |
//! | pending | confirmed | the broker's confirm |
//! | pending | scheduled | the broker's confirm, before its due time |
//! | scheduled | confirmed | its due time |
//! | scheduled | cancelled | a cancellation that the broker has |
//! | pending | parked | the last failed attempt; a full queue fails none |
//! | confirmed, with a retained copy | overdue, or pending again | its tracking deadline |
//! | parked, overdue | pending | a retry |
//! | pending, parked, overdue | cancelled, expired | a cancel; the end of its `ttl` |
//! | any | consumed, dead | a consumer's ack or dead letter, which may come before the confirm; a message to an exchange still waits for that |
//! | dead | confirmed, with no retained copy | a redrive |
//!
//! A message that needs nothing more from the gateway is *finished*. Its content is deleted at once, its idempotency
//! key after `publish.key_window`, and its status after `journal.retention`. The record of a [`Lease`] changes only as its
//! holder says.

use std::time::Duration;

use super::{
    Time,
    disk::Tree,
    lease::Lease,
    status::{State, Status},
};
use crate::{
    error::{Code, Error, Result},
    message::QueueName,
};

/// After an outage, consumers get up to this long to catch up before anything is overdue.
const CATCH_UP: Duration = Duration::from_secs(300);
/// For how long a key that belongs to a queue is remembered, as in SQS.
const DEDUPLICATION_WINDOW: Duration = Duration::from_secs(300);

#[derive(Clone, Debug, PartialEq)]
pub enum Change {
    Confirmed,
    /// A send failed. Without a `retry_at`, the message is parked.
    Failed {
        error: String,
        retry_at: Option<Time>,
    },
    /// It has to wait for room, which never parks it.
    Waits {
        error: String,
        retry_at: Time,
        was_sent: bool,
        /// The queues of its exchange that may lack it, if that has changed. It is empty if they cannot be named.
        owed: Option<Vec<QueueName>>,
    },
    /// The publish is refused with this error, and the message is deleted.
    Refused(Error),
    Expired,
    Cancelled,
    /// The broker has its cancellation, and must keep that until this time.
    CancelledInBroker(Time),
    Retried,
    /// A message to an exchange is consumed, or dead, in one queue. Without a queue, it is dead in all of them, or
    /// consumed in the one that is left.
    Consumed(Option<QueueName>),
    Dead(Option<QueueName>),
    Redriven(Option<QueueName>, Time),
    /// Replaces the lease of a lease's record, or deletes the record.
    Lease(Option<Box<Lease>>),
    /// [`Status::deadline`] has passed. The value is the time since which consumers have been able to ack.
    DeadlinePassed(Time),
    /// [`Status::timer`] has passed.
    TimerFired,
}

#[derive(Clone, Copy, Debug)]
pub struct Lifetimes {
    pub key_window: Duration,
    pub retention: Duration,
}

impl Status {
    /// The status after `change`, or `None` if the record is to be deleted. Only a cancel or a retry can fail: any
    /// other change that comes too late has no effect.
    pub(super) fn after(&self, change: &Change, lifetimes: Lifetimes, now: Time) -> Result<Option<Self>> {
        use State::*;
        let (state, mut next) = (self.state(), self.clone());
        let waiting = matches!(state, Pending | Parked | Overdue);
        let expired = self.metadata.expires_at().is_some_and(|expiry| expiry <= now);
        match change {
            Change::Lease(Some(lease)) if state == Leased => next.progress.lease = Some(Lease::clone(lease)),
            Change::Lease(None) if state == Leased => return Ok(None),
            _ if state == Leased => {}
            Change::Refused(_) => return Ok(None),
            Change::Confirmed => {
                next.progress.attempts = next.progress.attempts.saturating_add(1);
                next.progress.confirmed_at = Some(now);
                match state {
                    Pending if self.metadata.deliver_at > Some(now) => next.schedule(),
                    Pending => next.enter_destination(lifetimes, now),
                    // The ttl can expire while a send is in flight. The confirm then wins.
                    Expired => next.finish(Confirmed, lifetimes, now),
                    _ => {}
                }
            }
            Change::Failed { error, retry_at } if state == Pending => {
                let progress = &mut next.progress;
                progress.attempts = progress.attempts.saturating_add(1);
                progress.failures = progress.failures.saturating_add(1);
                (progress.last_error, progress.failed_at) = (Some(error.clone()), Some(now));
                progress.next_attempt_at = *retry_at;
                progress.state = if retry_at.is_some() { Pending } else { Parked };
            }
            Change::Waits { error, retry_at, was_sent, .. } if state == Pending => {
                let progress = &mut next.progress;
                progress.attempts = progress.attempts.saturating_add((*was_sent).into());
                progress.last_error = Some(error.clone());
                progress.failed_at = Some(now);
                progress.next_attempt_at = Some(*retry_at);
            }
            Change::Expired if waiting => next.finish(Expired, lifetimes, now),
            Change::Cancelled if waiting => next.finish(Cancelled, lifetimes, now),
            Change::Cancelled if !matches!(state, Cancelled | Expired) => {
                return Err(Code::MessageInFlight.with(format!("it is too late to cancel: the message is {state}")));
            }
            Change::CancelledInBroker(until) => {
                if state != Cancelled {
                    next.finish(Cancelled, lifetimes, now);
                }
                next.progress.cancellation_until = Some(*until);
            }
            Change::Retried if !waiting => {
                let detail = format!("the message is {state}; only a pending, parked or overdue one can be retried");
                return Err(Code::MessageDecided.with(detail));
            }
            Change::Retried if self.tree() != Tree::Untried => next.send_again(now),
            Change::Consumed(queue) => next.complete(queue.as_ref(), Consumed, lifetimes, now),
            Change::Dead(queue) => next.complete(queue.as_ref(), Dead, lifetimes, now),
            // A report from another replica can arrive after the message has died again.
            Change::Redriven(_, at) if state == Dead && self.progress.finished_at > Some(*at) => {}
            Change::Redriven(queue, _) => next.redrive(queue.as_ref(), lifetimes, now),
            Change::DeadlinePassed(serving_since) if self.deadline().is_some_and(|deadline| deadline <= now) => {
                let caught_up =
                    serving_since.plus(Duration::from_millis(self.metadata.track_ms.unwrap_or(0)).min(CATCH_UP));
                match expired {
                    _ if caught_up > now => next.progress.overdue_at = Some(caught_up),
                    true => next.finish(Expired, lifetimes, now),
                    false if self.progress.resends < self.metadata.max_resends => next.send_again(now),
                    false => next.progress.state = Overdue,
                }
            }
            Change::TimerFired => {
                if waiting && expired {
                    next.finish(Expired, lifetimes, now);
                }
                if state == Scheduled && self.metadata.deliver_at <= Some(now) {
                    next.enter_destination(lifetimes, now);
                }
                next.progress.cancellation_until.take_if(|until| *until <= now);
                if next.key_ends_at().is_some_and(|end| end <= now) {
                    next.metadata.fingerprint = None;
                }
                if next.tree() == Tree::Finished
                    && next.metadata.fingerprint.is_none()
                    && next.progress.forget_at <= Some(now)
                {
                    return Ok(None);
                }
            }
            _ => {}
        }
        Ok(Some(next))
    }

    /// When a tracked message becomes overdue, unless it is acked first.
    pub(super) fn deadline(&self) -> Option<Time> {
        (self.tree() == Tree::Tracked).then(|| self.progress.overdue_at.unwrap_or_default())
    }

    /// The next time at which the message is due, or its ttl, key window, cancellation or retention ends.
    pub(super) fn timer(&self) -> Option<Time> {
        let own = match self.tree() {
            Tree::Finished if self.metadata.fingerprint.is_some() => None,
            Tree::Finished => Some(self.progress.forget_at.unwrap_or_default()),
            Tree::Scheduled => Some(self.metadata.deliver_at.unwrap_or_default()),
            Tree::Cancelled => self.progress.cancellation_until,
            Tree::Tracked | Tree::Leases => None,
            _ => self.metadata.expires_at(),
        };
        own.into_iter().chain(self.key_ends_at()).min()
    }

    fn key_ends_at(&self) -> Option<Time> {
        let ends_at = self.progress.key_until.or((!self.is_held()).then(Time::default));
        self.metadata.fingerprint.as_ref().and(ends_at)
    }

    fn schedule(&mut self) {
        self.decide(State::Scheduled);
        let tracked = self.metadata.deliver_at.zip(self.metadata.track_ms);
        self.progress.overdue_at = tracked.map(|(due, within)| due.plus(Duration::from_millis(within)));
    }

    fn enter_destination(&mut self, lifetimes: Lifetimes, now: Time) {
        let Some(within) = self.metadata.track_ms else { return self.finish(State::Confirmed, lifetimes, now) };
        let queues = &self.metadata.tracked_queues;
        if !queues.is_empty() && self.metadata.awaited_queues().next().is_none() {
            let outcome = if queues.iter().any(|queue| queue.dead) { State::Dead } else { State::Consumed };
            return self.finish(outcome, lifetimes, now);
        }
        self.decide(State::Confirmed);
        self.progress.overdue_at = Some(now.plus(Duration::from_millis(within)));
    }

    /// It is finished when no tracked queue is awaited, and is dead if it is dead in any of them.
    fn complete(&mut self, queue: Option<&QueueName>, outcome: State, lifetimes: Lifetimes, now: Time) {
        // A report that was stored before reports named their queue does not say where it was consumed.
        if queue.is_none() && outcome == State::Consumed && self.metadata.awaited_queues().count() > 1 {
            return;
        }
        let (metadata, allowed) = (&mut self.metadata, self.progress.overdue_at);
        for tracked in metadata.tracked_queues.iter_mut().filter(|it| queue.is_none_or(|name| **name == *it.name)) {
            tracked.consumed |= outcome == State::Consumed;
            tracked.dead = !tracked.consumed;
        }
        if metadata.awaited_queues().next().is_some() {
            let before = metadata.track_ms.unwrap_or(0);
            metadata.follow_awaited_queues();
            let shorter_by = Duration::from_millis(before.saturating_sub(metadata.track_ms.unwrap_or(0)));
            self.progress.overdue_at = allowed.map(|at| at.get().checked_sub(shorter_by).map_or(at, Time::from));
            return;
        }
        // A queue of its exchange that is not tracked may have refused it.
        let is_unsent =
            matches!(self.progress.state, State::Pending | State::Parked) && self.progress.confirmed_at.is_none();
        if is_unsent && !metadata.tracked_queues.is_empty() {
            return;
        }
        let is_dead = match metadata.tracked_queues.as_slice() {
            [] => outcome == State::Dead && self.progress.state != State::Consumed,
            queues => queues.iter().any(|queue| queue.dead),
        };
        let state = if is_dead { State::Dead } else { State::Consumed };
        if state != self.state() || outcome == State::Dead && state == State::Dead {
            self.finish(state, lifetimes, now);
        }
    }

    fn redrive(&mut self, queue: Option<&QueueName>, lifetimes: Lifetimes, now: Time) {
        let queues = &mut self.metadata.tracked_queues;
        queues.iter_mut().filter(|it| queue.is_none_or(|name| **name == *it.name)).for_each(|it| it.dead = false);
        if self.progress.state == State::Dead && !queues.iter().any(|queue| queue.dead) {
            self.finish(State::Confirmed, lifetimes, now);
        }
        self.metadata.follow_awaited_queues();
        let allowed = now.plus(Duration::from_millis(self.metadata.track_ms.unwrap_or(0)));
        self.progress.overdue_at = self.progress.overdue_at.map(|at| at.max(allowed));
    }

    fn send_again(&mut self, now: Time) {
        let is_resend = matches!(self.state(), State::Confirmed | State::Overdue);
        let progress = &mut self.progress;
        progress.resends = progress.resends.saturating_add(is_resend.into());
        (progress.failures, progress.next_attempt_at, progress.overdue_at) = (0, Some(now), None);
        progress.state = State::Pending;
    }

    fn decide(&mut self, state: State) {
        (self.progress.state, self.progress.next_attempt_at) = (state, None);
    }

    fn finish(&mut self, state: State, lifetimes: Lifetimes, now: Time) {
        self.decide(state);
        if self.metadata.fingerprint.is_some() {
            let window = if self.metadata.key_scope.is_some() { DEDUPLICATION_WINDOW } else { lifetimes.key_window };
            self.progress.key_until = Some(now.plus(window));
        }
        let progress = &mut self.progress;
        (progress.overdue_at, progress.finished_at) = (None, Some(now));
        progress.forget_at = Some(now.plus(lifetimes.retention));
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::{
        journal::status::{Metadata, Progress},
        message::{MessageId, Tracking, tests::sample},
    };

    const LIFETIMES: Lifetimes = Lifetimes { key_window: Duration::from_secs(20), retention: Duration::from_secs(10) };

    fn accepted(ttl: Option<u64>, max_resends: Option<u32>) -> Status {
        let mut message = sample("orders", vec![]);
        message.properties.idempotency_key = Some("key".into());
        message.ttl = ttl.map(Duration::from_secs);
        message.tracking = max_resends.map(|max_resends| Tracking { within: Duration::from_secs(5), max_resends });
        Status { id: MessageId::MIN, metadata: Metadata::of("default", &message), progress: Progress::default() }
    }

    fn any_change() -> impl Strategy<Value = Change> {
        let failed = |retry_at| Change::Failed { error: "no".into(), retry_at };
        use Change::*;
        let (again, parked) = (failed(Some(Time::default())), failed(None));
        prop::sample::select(vec![
            Confirmed,
            again,
            parked,
            Cancelled,
            Retried,
            CancelledInBroker(Time::default()),
            Consumed(None),
            Dead(None),
            Redriven(None, Time::from(jiff::Timestamp::MAX)),
            DeadlinePassed(Time::default()),
            TimerFired,
            TimerFired,
        ])
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn no_key_or_content_goes_early_and_no_timer_fires_in_vain(
            ttl in prop::option::of(1..30u64),
            max_resends in prop::option::of(0..2u32),
            delay in prop::option::of(1..60u64),
            steps in prop::collection::vec((any_change(), 0..9u64), 0..20),
        ) {
            let mut status = accepted(ttl, max_resends);
            status.metadata.deliver_at = delay.map(|delay| status.metadata.accepted_at.plus(Duration::from_secs(delay)));
            let (mut now, mut decided_at) = (status.metadata.accepted_at, None);
            for (change, seconds) in steps {
                now = now.plus(Duration::from_secs(seconds));
                let Ok(next) = status.after(&change, LIFETIMES, now) else { continue };
                if next.as_ref().is_none_or(|it| it.metadata.live_key().is_none()) {
                    prop_assert!(decided_at.is_some_and(|at: Time| at.plus(LIFETIMES.key_window) <= now));
                }
                let Some(next) = next else {
                    prop_assert!(status.progress.finished_at.is_some_and(|at| at.plus(LIFETIMES.retention) <= now));
                    break;
                };
                prop_assert!(status.is_held() || !next.is_held());
                match change {
                    Change::TimerFired => prop_assert!(next.timer().is_none_or(|at| at > now)),
                    Change::DeadlinePassed(_) => prop_assert!(next.deadline().is_none_or(|at| at > now)),
                    _ => {}
                }
                prop_assert!(next.is_held() || next.timer().is_some(), "it would stay for ever");
                if !next.is_held() {
                    decided_at.get_or_insert(now);
                }
                status = next;
            }
        }

        #[test]
        fn a_redrive_counts_only_if_it_came_after_the_last_death(redriven_at in 0..9u64) {
            let mut status = accepted(None, Some(0));
            let at = |seconds| Time::default().plus(Duration::from_secs(seconds));
            for (change, now) in [(Change::Dead(None), 1), (Change::Dead(None), 5), (Change::Redriven(None, at(redriven_at)), 9)] {
                status = status.after(&change, LIFETIMES, at(now)).unwrap().unwrap();
            }
            prop_assert_eq!(status.state(), if redriven_at < 5 { State::Dead } else { State::Confirmed });
        }

        #[test]
        fn a_lost_message_is_resent_exactly_max_resends_times(max_resends in 0..5u32) {
            let mut status = accepted(None, Some(max_resends));
            let mut now = status.metadata.accepted_at;
            while status.state() == State::Pending {
                status = status.after(&Change::Confirmed, LIFETIMES, now).unwrap().unwrap();
                prop_assert_eq!(&status.after(&Change::DeadlinePassed(Time::default()), LIFETIMES, now).unwrap().unwrap(), &status);
                now = now.plus(Duration::from_secs(5));
                status = status.after(&Change::DeadlinePassed(Time::default()), LIFETIMES, now).unwrap().unwrap();
            }
            prop_assert_eq!((status.state(), status.progress.attempts), (State::Overdue, max_resends + 1));
        }
    }

    #[test]
    fn an_outage_does_not_count_against_consumers() {
        let status = accepted(None, Some(1));
        let confirmed = status.after(&Change::Confirmed, LIFETIMES, status.metadata.accepted_at).unwrap().unwrap();
        let back = status.metadata.accepted_at.plus(Duration::from_secs(3600));
        let waiting = confirmed.after(&Change::DeadlinePassed(back), LIFETIMES, back).unwrap().unwrap();
        assert_eq!((waiting.state(), waiting.deadline()), (State::Confirmed, Some(back.plus(Duration::from_secs(5)))));
    }

    #[test]
    fn an_ack_before_the_confirm_counts() {
        let (status, now) = (accepted(None, Some(1)), Time::default());
        let consumed = status.after(&Change::Consumed(None), LIFETIMES, now).unwrap().unwrap();
        let confirmed = consumed.after(&Change::Confirmed, LIFETIMES, now).unwrap().unwrap();
        assert_eq!((confirmed.state(), confirmed.deadline(), confirmed.is_held()), (State::Consumed, None, false));
    }
}
