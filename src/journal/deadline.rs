//! The deadlines that may pass only once the gateway has heard from the others, and what becomes of a record then.
//!
//! Each broker has a [`Lane`] for each kind, because each kind needs more or less to be known first.

use std::time::Duration;

use super::{Lease, State, Status, Time, disk::Tree, lifecycle::Lifetimes};
use crate::message::until;

/// After an outage, consumers get up to this long to catch up before anything is overdue.
const CATCH_UP: Duration = Duration::from_secs(300);
/// The broker keeps each cancellation for at least this long, or until its message is due. A journal that was away for
/// longer, as a backup is, may have missed one.
pub(super) const CANCELLATIONS_KEPT_FOR: Duration = Duration::from_secs(18 * 3600);
/// The holder of a scheduled message gets this long to send it again, before the others give up on it.
const AWAIT_HOLDER: Duration = Duration::from_secs(30);
/// A waiting copy that is this late was most likely never sent, so a drain no longer waits for it.
const AWAIT_COPY: Duration = Duration::from_secs(180);
/// For how long an ended lease is remembered after its copy was dropped, or was given up on. A copy whose lease is not
/// known is delivered, so forgetting too early makes a repeat and never a loss.
const REMEMBER_DROPPED: Duration = Duration::from_secs(120);
const REMEMBER_GIVEN_UP: Duration = Duration::from_secs(1800);
/// For how long past its end another gateway's lease is remembered, if nobody ends it.
const REMEMBER_OPEN: Duration = Duration::from_secs(3600);
/// For how long something is kept for a holder that stays away.
const LONGEST_ABSENCE: Duration = Duration::from_secs(30 * 24 * 3600);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Lane {
    /// Tracked messages that should have been acked.
    Tracking,
    /// Scheduled messages that should have been forwarded.
    Scheduled,
    /// Cancellations and leases, whose copies should have come out of the wait queues.
    Copies,
    /// What is kept until its holder has heard of it.
    Holders,
}

/// What is known when a deadline passes.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Circumstances {
    /// Since when the gateway has been hearing from the others without a break.
    pub hearing_since: Time,
    /// Whether the record's holder is running, and has caught up with the shared log.
    pub is_holder_present: bool,
    /// When the journal last returned from an absence of over [`CANCELLATIONS_KEPT_FOR`].
    pub returned_at: Time,
}

impl Lane {
    pub const ALL: [Self; 4] = [Self::Tracking, Self::Scheduled, Self::Copies, Self::Holders];

    /// Its name among the timers. Facts have lanes of their own, because their subjects share ids with records.
    pub(super) fn name(self, broker: &str, is_of_facts: bool) -> String {
        match (self, is_of_facts) {
            (Self::Tracking, false) => broker.into(),
            _ => format!("{broker}\0{}{}", self as u8, u8::from(is_of_facts)),
        }
    }
}

/// When to look again at something from `since` that an absent holder has yet to hear of. `None` after too long.
pub(super) fn next_review(since: Time, now: Time) -> Option<Time> {
    let age = until(now.get(), since.get());
    (age < LONGEST_ABSENCE).then(|| now.plus(age.clamp(Duration::from_secs(60), Duration::from_secs(24 * 3600))))
}

impl Status {
    pub(super) fn deadline(&self) -> Option<(Lane, Time)> {
        let progress = &self.progress;
        Some(match self.tree() {
            Tree::Tracked => (Lane::Tracking, progress.overdue_at.unwrap_or_default()),
            Tree::Scheduled if self.is_remote() => (Lane::Scheduled, progress.expected_by?.plus(AWAIT_HOLDER)),
            Tree::Scheduled => (Lane::Scheduled, progress.expected_by?),
            Tree::Cancelled => (Lane::Copies, progress.expected_by?),
            Tree::Leases => match progress.lease.as_ref()? {
                lease if !lease.is_finished() => {
                    progress.holder.map(|_| (Lane::Copies, lease.ends_at.plus(REMEMBER_OPEN)))?
                }
                lease if lease.is_copy_dropped => (Lane::Holders, progress.forget_at?),
                _ => (Lane::Copies, progress.expected_by?),
            },
            _ => return None,
        })
    }

    /// `None` if the record is to be deleted.
    pub(super) fn after_deadline(&self, circumstances: Circumstances, lifetimes: Lifetimes, now: Time) -> Option<Self> {
        let mut next = self.clone();
        match self.tree() {
            Tree::Tracked => next.pass_tracking_deadline(circumstances.hearing_since, lifetimes, now),
            Tree::Scheduled => next.give_up_on_wait(circumstances, lifetimes, now),
            Tree::Leases => return next.pass_lease_deadline(circumstances.is_holder_present, now),
            _ => (next.progress.cancellation_until, next.progress.expected_by) = (None, None),
        }
        Some(next)
    }

    fn has_expired(&self, now: Time) -> bool {
        self.metadata.expires_at().is_some_and(|expiry| expiry <= now)
    }

    fn pass_tracking_deadline(&mut self, hearing_since: Time, lifetimes: Lifetimes, now: Time) {
        let caught_up = hearing_since.plus(Duration::from_millis(self.metadata.track_ms.unwrap_or(0)).min(CATCH_UP));
        if caught_up > now {
            self.progress.overdue_at = Some(caught_up);
        } else if self.has_expired(now) {
            self.finish(State::Expired, lifetimes, now);
        } else if self.progress.resends < self.metadata.max_resends {
            self.send_again(now);
        } else {
            self.progress.state = State::Overdue;
        }
    }

    /// Whether the gateways may have forwarded it, and then forgotten that, without this journal hearing of it.
    pub(super) fn may_have_been_missed(&self, lifetimes: Lifetimes) -> bool {
        let due = self.metadata.deliver_at.unwrap_or_default();
        self.progress.is_in_doubt || due < lifetimes.started_at
    }

    /// No gateway has reported forwarding it, so the broker has most likely lost it.
    fn give_up_on_wait(&mut self, circumstances: Circumstances, lifetimes: Lifetimes, now: Time) {
        let Circumstances { is_holder_present, returned_at, .. } = circumstances;
        let cause = "no gateway reported taking it from the broker's wait queues";
        if self.is_remote() {
            self.finish(if is_holder_present { State::Confirmed } else { State::Expired }, lifetimes, now);
            let error = format!("{cause}, and the replica that has its body is not running; it may be lost");
            (self.progress.last_error, self.progress.is_in_doubt) = ((!is_holder_present).then_some(error), true);
        } else if self.may_have_been_missed(lifetimes) || self.metadata.accepted_at < returned_at {
            let error = format!("{cause}, but this journal has been away; it may have been delivered or cancelled");
            (self.progress.state, self.progress.is_in_doubt) = (State::Overdue, true);
            (self.progress.last_error, self.progress.overdue_at) = (Some(error), Some(now));
        } else {
            self.send_again(now);
            self.progress.last_error = Some(format!("{cause}, so it is sent again"));
        }
    }

    fn pass_lease_deadline(mut self, is_holder_present: bool, now: Time) -> Option<Self> {
        let is_unheard = self.is_remote() && !is_holder_present;
        let progress = &mut self.progress;
        let lease = progress.lease.as_mut().filter(|lease| lease.is_finished())?;
        progress.forget_at = Some(match std::mem::replace(&mut lease.is_copy_dropped, true) {
            false => now.plus(REMEMBER_GIVEN_UP),
            true => next_review(progress.finished_at.unwrap_or_default(), now).filter(|_| is_unheard)?,
        });
        Some(self)
    }

    /// Takes in another version of its lease, and sets the deadlines of one that has ended.
    pub(super) fn merge_lease(&mut self, other: &Lease, now: Time) {
        let progress = &mut self.progress;
        let merged = progress.lease.as_ref().map_or_else(|| other.clone(), |own| own.merged(other));
        let lease = progress.lease.insert(merged.into());
        if lease.is_finished() {
            progress.finished_at.get_or_insert(now);
            progress.expected_by.get_or_insert(now.plus(AWAIT_COPY));
        }
        if lease.is_finished() && lease.is_copy_dropped {
            progress.forget_at.get_or_insert(now.plus(REMEMBER_DROPPED));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        journal::{Metadata, Progress, Totals},
        message::{MessageId, tests::sample},
    };

    #[test]
    fn a_lost_scheduled_message_is_sent_again_unless_the_journal_may_have_missed_its_cancellation() {
        let hour = |hours: u64| Time::EPOCH.plus(Duration::from_secs(hours * 3600));
        let metadata =
            Metadata { accepted_at: hour(0), deliver_at: Some(hour(99)), ..Metadata::of("b", &sample("q", vec![])) };
        let progress = Progress { state: State::Scheduled, expected_by: Some(hour(100)), ..Progress::default() };
        let status = Status { id: MessageId::MIN, metadata, progress };
        for (away_for, expected) in [(17, State::Pending), (19, State::Overdue)] {
            let (mut totals, started_at) = (Totals::default(), hour(1 + away_for));
            [hour(1), started_at].into_iter().for_each(|now| totals.note_running(now));
            let circumstances =
                Circumstances { returned_at: totals.returned_at.unwrap_or_default(), ..Default::default() };
            let lifetimes = Lifetimes { key_window: Duration::ZERO, retention: Duration::ZERO, started_at };
            assert_eq!(status.after_deadline(circumstances, lifetimes, hour(100)).unwrap().state(), expected);
        }
    }
}
