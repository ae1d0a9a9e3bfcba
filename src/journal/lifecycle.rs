//! The states of a message, and what moves it between them. Nothing here reads a clock or a disk.
//!
//! | From | To | On |
//! | --- | --- | --- |
//! | pending | confirmed | the broker's confirm |
//! | pending | scheduled | the broker's confirm, before its due time |
//! | scheduled | confirmed | a gateway's report that it has forwarded the message |
//! | scheduled | pending again, or overdue | [no such report](super::deadline) in time |
//! | scheduled | cancelled | a cancellation by any gateway; a full purge or a deletion of its queue |
//! | pending | parked | the last failed attempt; a full queue fails none |
//! | confirmed, with a retained copy | overdue, or pending again | its tracking deadline |
//! | parked, overdue | pending | a retry |
//! | pending, parked, overdue | cancelled, expired | a cancel; the end of its `ttl` |
//! | any | consumed, dead | a consumer's ack or dead letter, which may come before the confirm; a message to an exchange still waits for that |
//! | dead | confirmed, with no retained copy | a redrive |
//!
//! A message that needs nothing more from the gateway is *finished*. Its content is deleted at once, its idempotency
//! key after `publish.key_window`, and its status after `journal.retention`. A remote record changes only by what other
//! gateways report.

use std::time::Duration;

use super::{
    Time,
    deadline::Circumstances,
    disk::Tree,
    lease::Lease,
    status::{Progress, State, Status},
};
use crate::{
    error::{Code, Error, Result},
    message::{MessageId, QueueName},
};

/// A scheduled message should have been forwarded this long after it is due.
pub(super) const FORWARD_WITHIN: Duration = Duration::from_secs(10);
/// For how long an oversized message is expected to stay in the journal that has kept it.
const KEEP_WITHIN: Duration = Duration::from_secs(30 * 24 * 3600);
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
    /// It is to be dropped when it comes out of the wait queue that it is in, which is by this time.
    CancelledInBroker(Time),
    /// It is about to be sent to a wait queue, in this epoch of its own queue.
    InEpoch(u64),
    /// A full purge or a deletion has taken it from the wait queues, or from its lease.
    Purged,
    /// A gateway has taken it from the wait queues, and sent it on.
    Forwarded,
    /// It had become too large for the broker, so a gateway has taken it from the wait queues into its journal.
    Kept,
    /// An operator has given up on the journal that had it. If it was not sent, its key is free again.
    HolderForgotten,
    /// This journal has taken it over.
    HandedOver(MessageId),
    Retried,
    /// A message to an exchange is consumed, or dead, in one queue. Without a queue, it is dead in all of them, or
    /// consumed in the one that is left.
    Consumed(Option<QueueName>),
    Dead(Option<QueueName>),
    Redriven(Option<QueueName>, Time),
    /// Merges this into the lease of a lease's record.
    Lease(Box<Lease>),
    /// [`Status::deadline`] has passed.
    DeadlinePassed(Circumstances),
    /// [`Status::timer`] has passed.
    TimerFired,
}

#[derive(Clone, Copy, Debug)]
pub struct Lifetimes {
    pub key_window: Duration,
    pub retention: Duration,
    /// When this process opened the journal.
    pub started_at: Time,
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
            Change::Lease(lease) if state == Leased => next.merge_lease(lease, now),
            Change::DeadlinePassed(circumstances) if self.deadline().is_some_and(|(_, deadline)| deadline <= now) => {
                return Ok(self.after_deadline(*circumstances, lifetimes, now));
            }
            Change::Purged if let Some(lease) = self.progress.lease.as_deref().filter(|it| !it.is_finished()) => {
                next.merge_lease(&Lease { ended_by: Some(String::new()), unsent: None, ..lease.clone() }, now);
            }
            _ if state == Leased => {}
            Change::Purged if state == Retrying => next.end_backoff(now),
            Change::TimerFired if self.progress.backoff_of.is_some() && self.timer() <= Some(now) => return Ok(None),
            _ if self.progress.backoff_of.is_some() => {}
            Change::Purged if state == Scheduled => next.finish(Cancelled, lifetimes, now),
            Change::InEpoch(epoch) if state == Pending => next.progress.epoch = *epoch,
            Change::Cancelled | Change::Retried if self.is_remote() && !self.is_finished() && state != Scheduled => {
                return Err(
                    Code::PeerUnavailable.with("the replica that has the message does not answer; try again shortly")
                );
            }
            Change::Refused(_)
            | Change::Confirmed
            | Change::Failed { .. }
            | Change::Waits { .. }
            | Change::Expired
            | Change::HandedOver(_)
                if self.is_remote() => {}
            Change::Refused(_) => return Ok(None),
            Change::HolderForgotten if self.is_remote() && matches!(state, Pending | Parked) => return Ok(None),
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
                if self.awaits_forwarding() {
                    next.finish(Cancelled, lifetimes, now);
                }
                if next.state() == Cancelled && next.progress.cancellation_until < Some(*until) {
                    next.keep_cancellation(*until, lifetimes);
                }
            }
            // A cancel that came too late has said that its outcome is unknown.
            Change::Forwarded if self.awaits_forwarding() || self.is_cancelled_in_time() => {
                next.progress.confirmed_at.get_or_insert(now);
                if self.is_finished() {
                    // Its body is gone, so it cannot be tracked.
                    next.finish(Confirmed, lifetimes, now);
                } else {
                    next.enter_destination(lifetimes, now);
                }
            }
            Change::Kept if state == Scheduled => {
                next.progress.expected_by = next.progress.expected_by.max(Some(now.plus(KEEP_WITHIN)))
            }
            Change::HandedOver(holder) => {
                next.progress.handovers = next.progress.handovers.saturating_add(1);
                next.progress.holder = (!self.is_finished()).then_some((*holder).into());
            }
            Change::Retried if !waiting => {
                let detail = format!("the message is {state}; only a pending, parked or overdue one can be retried");
                return Err(Code::MessageDecided.with(detail));
            }
            Change::Retried if self.tree() != Tree::Untried => next.send_again(now),
            Change::Consumed(queue) => next.complete(queue.as_ref(), Consumed, lifetimes, now),
            Change::Dead(_) if self.progress.finished_at > Some(now) => {}
            Change::Dead(queue) => next.complete(queue.as_ref(), Dead, lifetimes, now),
            // A report from another replica can arrive after the message has died again.
            Change::Redriven(_, at) if state == Dead && self.progress.finished_at > Some(*at) => {}
            Change::Redriven(queue, _) => next.redrive(queue.as_ref(), lifetimes, now),
            Change::TimerFired => {
                if waiting && expired && !self.is_remote() {
                    next.finish(Expired, lifetimes, now);
                }
                if self.progress.expected_by.is_none() {
                    next.pass_format_2_timer(lifetimes, now);
                }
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
        if next.is_remote() && next.progress.forget_at.is_none() {
            next.limit_remote_lifetime(lifetimes, now);
        }
        Ok(Some(next))
    }

    /// Whether it is delayed, and may be in the wait queues as far as this record knows.
    fn awaits_forwarding(&self) -> bool {
        let Progress { expected_by, is_in_doubt, confirmed_at, .. } = self.progress;
        self.metadata.deliver_at.is_some()
            && match self.state() {
                State::Scheduled => true,
                State::Pending | State::Parked | State::Overdue => expected_by.is_some() || confirmed_at.is_none(),
                _ => is_in_doubt,
            }
    }

    /// The record outlasts the message's due time, so that no journal from an old backup sends it.
    fn keep_cancellation(&mut self, until: Time, lifetimes: Lifetimes) {
        let progress = &mut self.progress;
        (progress.cancellation_until, progress.expected_by) = (Some(until), Some(until.plus(lifetimes.key_window)));
        progress.forget_at = progress.forget_at.max(self.metadata.deliver_at);
    }

    /// The gateways of format 2 reported nothing of what they forwarded, and kept cancellations by themselves.
    fn pass_format_2_timer(&mut self, lifetimes: Lifetimes, now: Time) {
        self.progress.cancellation_until.take_if(|until| *until <= now);
        let due = self.metadata.deliver_at.unwrap_or_default();
        if self.state() == State::Scheduled && due <= lifetimes.started_at {
            self.enter_destination(lifetimes, now);
        } else if self.state() == State::Scheduled {
            self.progress.expected_by = Some(due.plus(FORWARD_WITHIN));
        }
    }

    /// A remote record of a message that is on its way lasts for one key window, unless its holder renews it.
    pub(super) fn limit_remote_lifetime(&mut self, lifetimes: Lifetimes, now: Time) {
        self.progress.next_attempt_at = None;
        if self.tree() == Tree::Finished && !self.is_finished() {
            let end = Some(now.plus(lifetimes.key_window));
            (self.progress.key_until, self.progress.forget_at) = (end, end);
        }
    }

    /// The next time at which its ttl, key window or retention ends.
    pub(super) fn timer(&self) -> Option<Time> {
        let own = match self.tree() {
            _ if self.progress.backoff_of.is_some() => Some(self.progress.forget_at.unwrap_or_default()),
            Tree::Finished if self.metadata.fingerprint.is_some() => None,
            Tree::Finished => Some(self.progress.forget_at.unwrap_or_default()),
            Tree::Scheduled | Tree::Cancelled if self.progress.expected_by.is_some() => None,
            Tree::Scheduled => Some(self.metadata.deliver_at.unwrap_or_default()),
            Tree::Cancelled => self.progress.cancellation_until,
            Tree::Tracked | Tree::Leases => None,
            _ => self.metadata.expires_at(),
        };
        own.into_iter().chain(self.key_ends_at()).min()
    }

    fn key_ends_at(&self) -> Option<Time> {
        let ends_at = self.progress.key_until.or(self.is_finished().then(Time::default));
        self.metadata.fingerprint.as_ref().and(ends_at)
    }

    fn schedule(&mut self) {
        self.decide(State::Scheduled);
        self.progress.expected_by = self.metadata.deliver_at.map(|due| due.plus(FORWARD_WITHIN));
        // A remote record no longer needs renewing.
        (self.progress.key_until, self.progress.forget_at) = (None, None);
        let tracked = self.metadata.deliver_at.zip(self.metadata.track_ms);
        self.progress.overdue_at = tracked.map(|(due, within)| due.plus(Duration::from_millis(within)));
    }

    pub(super) fn enter_destination(&mut self, lifetimes: Lifetimes, now: Time) {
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

    pub(super) fn send_again(&mut self, now: Time) {
        let is_resend = matches!(self.state(), State::Confirmed | State::Overdue | State::Scheduled);
        let progress = &mut self.progress;
        progress.resends = progress.resends.saturating_add(is_resend.into());
        (progress.failures, progress.next_attempt_at, progress.overdue_at) = (0, Some(now), None);
        (progress.state, progress.is_in_doubt) = (State::Pending, false);
    }

    fn decide(&mut self, state: State) {
        let progress = &mut self.progress;
        (progress.state, progress.next_attempt_at, progress.expected_by, progress.is_in_doubt) =
            (state, None, None, false);
    }

    pub(super) fn finish(&mut self, state: State, lifetimes: Lifetimes, now: Time) {
        self.decide(state);
        self.progress.cancellation_until = None;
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
        journal::{Lane, status::Metadata},
        message::{MessageId, Tracking, tests::sample},
    };

    const LIFETIMES: Lifetimes =
        Lifetimes { key_window: Duration::from_secs(20), retention: Duration::from_secs(10), started_at: Time::EPOCH };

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
            Forwarded,
            Kept,
            Consumed(None),
            Dead(None),
            Redriven(None, Time::from(jiff::Timestamp::MAX)),
            DeadlinePassed(Circumstances::default()),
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
                prop_assert!(status.is_held() || !next.is_held(), "its body is gone");
                match change {
                    Change::TimerFired => prop_assert!(next.timer().is_none_or(|at| at > now)),
                    Change::DeadlinePassed(_) => prop_assert!(next.deadline().is_none_or(|(_, at)| at > now)),
                    _ => {}
                }
                prop_assert!(next.is_held() || next.timer().is_some() || next.deadline().is_some(), "it would stay for ever");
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
                prop_assert_eq!(&status.after(&Change::DeadlinePassed(Circumstances::default()), LIFETIMES, now).unwrap().unwrap(), &status);
                now = now.plus(Duration::from_secs(5));
                status = status.after(&Change::DeadlinePassed(Circumstances::default()), LIFETIMES, now).unwrap().unwrap();
            }
            prop_assert_eq!((status.state(), status.progress.attempts), (State::Overdue, max_resends + 1));
        }
    }

    #[test]
    fn an_outage_does_not_count_against_consumers() {
        let status = accepted(None, Some(1));
        let confirmed = status.after(&Change::Confirmed, LIFETIMES, status.metadata.accepted_at).unwrap().unwrap();
        let back = status.metadata.accepted_at.plus(Duration::from_secs(3600));
        let waiting = confirmed
            .after(
                &Change::DeadlinePassed(Circumstances {
                    hearing_since: back,
                    is_holder_present: true,
                    ..Default::default()
                }),
                LIFETIMES,
                back,
            )
            .unwrap()
            .unwrap();
        assert_eq!(
            (waiting.state(), waiting.deadline()),
            (State::Confirmed, Some((Lane::Tracking, back.plus(Duration::from_secs(5)))))
        );
    }

    #[test]
    fn an_ack_before_the_confirm_counts() {
        let (status, now) = (accepted(None, Some(1)), Time::default());
        let consumed = status.after(&Change::Consumed(None), LIFETIMES, now).unwrap().unwrap();
        let confirmed = consumed.after(&Change::Confirmed, LIFETIMES, now).unwrap().unwrap();
        assert_eq!((confirmed.state(), confirmed.deadline(), confirmed.is_held()), (State::Consumed, None, false));
    }
}
