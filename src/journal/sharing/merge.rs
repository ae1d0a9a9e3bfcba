//! Which records are shared, and how two versions of one merge. Nothing here reads a clock or a disk.
//!
//! The version that has got further wins. So journals that have seen the same versions agree, in whatever order they
//! came. A journal never gives up a message of its own for a version that is only a guess.

use crate::{
    journal::{
        State, Status, Time,
        lifecycle::{FORWARD_WITHIN, Lifetimes},
    },
    message::MessageId,
};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Stage {
    Unsent,
    Guessed,
    Scheduled,
    Tracked,
    Finished,
}

impl Status {
    /// Whether other gateways need to know of it.
    pub(in crate::journal) fn is_shared(&self, has_replicas: bool) -> bool {
        let is_delayed =
            self.metadata.deliver_at.is_some() && (self.stage() > Stage::Unsent || self.progress.resends > 0);
        self.is_remote()
            || is_delayed
            || self.state() == State::Leased
            || self.progress.handovers > 0
            || (has_replicas && self.has_key())
    }

    /// The record as the other gateways keep it.
    pub(in crate::journal) fn into_remote(mut self, origin: MessageId, lifetimes: Lifetimes, now: Time) -> Self {
        if !self.is_remote() {
            self.progress.holder = Some(origin.into());
            self.limit_remote_lifetime(lifetimes, now);
        }
        self
    }

    fn stage(&self) -> Stage {
        match self.state() {
            State::Scheduled | State::Retrying => Stage::Scheduled,
            _ if self.progress.is_in_doubt => Stage::Guessed,
            State::Pending | State::Parked => Stage::Unsent,
            _ if self.is_finished() => Stage::Finished,
            _ => Stage::Tracked,
        }
    }

    /// How far it has got. Only within one stage can a state go back, as from parked to pending.
    pub(in crate::journal) fn advance(&self) -> impl Ord + use<> {
        (self.progress.resends, self.stage(), self.progress.handovers, self.progress.finished_at)
    }

    /// A remote record that this journal has no version of, as it is to be stored.
    pub(in crate::journal) fn into_stored(mut self, now: Time) -> Self {
        let (is_scheduled, is_finished) = (self.state() == State::Scheduled, self.is_finished());
        let due = self.metadata.deliver_at.unwrap_or_default();
        let progress = &mut self.progress;
        if is_scheduled {
            progress.expected_by.get_or_insert(due.plus(FORWARD_WITHIN));
            progress.is_in_doubt |= due.plus(FORWARD_WITHIN) < now;
        } else if let Some(lease) = progress.lease.clone() {
            self.merge_lease(&lease, now);
        } else if is_finished
            && self.metadata.deliver_at.is_none()
            && progress.handovers == 0
            && progress.backoff_of.is_none()
        {
            // Only its key is of use here.
            progress.forget_at = progress.forget_at.min(progress.key_until);
        }
        self
    }

    /// What becomes of this record when `other`, a remote one, arrives. `None` if nothing does. `origins` are this
    /// journal's ids.
    pub(in crate::journal) fn merged(
        &self,
        other: &Self,
        origins: &[MessageId],
        lifetimes: Lifetimes,
        now: Time,
    ) -> Option<Self> {
        let next = match (&other.progress.lease, self.state() == State::Leased) {
            (Some(lease), true) => {
                let mut next = self.clone();
                if self.is_remote() && self.metadata.owner.is_empty() {
                    (next.metadata, next.progress.epoch) = (other.metadata.clone(), other.progress.epoch);
                }
                next.merge_lease(lease, now);
                next
            }
            (None, false) if self.is_remote() => self.merged_remote(other, now),
            (None, false) => self.merged_own(other, origins, lifetimes, now)?,
            _ => return None,
        };
        (next != *self).then_some(next)
    }

    fn merged_remote(&self, other: &Self, now: Time) -> Self {
        let order = |it: &Self| (it.advance(), it.progress.attempts, it.state(), it.progress.key_until);
        if order(other) > order(self) { other.clone().into_stored(now) } else { self.clone() }
    }

    /// Others are ahead of a journal that comes from a backup, or that stopped in the middle of a handover.
    fn merged_own(&self, other: &Self, origins: &[MessageId], lifetimes: Lifetimes, now: Time) -> Option<Self> {
        if other.advance() <= self.advance() || other.progress.is_in_doubt {
            return None;
        }
        let has_moved = other.progress.handovers > self.progress.handovers
            && other.progress.holder.is_some_and(|holder| !origins.contains(&holder.get()));
        let mut next = Self { progress: other.progress.clone(), ..self.clone() };
        next.metadata.tracked_queues.clone_from(&other.metadata.tracked_queues);
        next.progress.foreign_cluster = None;
        if has_moved {
            return Some(next.into_stored(now));
        }
        let is_finished = other.is_finished();
        let progress = &mut next.progress;
        progress.holder = None;
        if is_finished {
            progress.key_until.get_or_insert(now.plus(lifetimes.key_window));
        } else {
            (progress.key_until, progress.forget_at) = (None, None);
            progress.next_attempt_at = (progress.state == State::Pending).then_some(now);
        }
        // It cannot send a body that it has deleted.
        (is_finished || self.is_held()).then_some(next)
    }

    /// Of two messages with one idempotency key, the key stays with the one that needs it for longer.
    pub(in crate::journal) fn keeps_key_against(&self, other: &Self) -> bool {
        let order = |it: &Self| (!it.is_finished(), it.progress.key_until.filter(|_| it.is_finished()), it.id);
        order(self) > order(other)
    }
}
