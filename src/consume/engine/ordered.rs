//! Serving an ordered queue: growing its [window](super::window) for the pulls, and closing it when it must.
//!
//! No message of the window is ever requeued or copied back to the queue, because either would move it. A retry waits in
//! its place. Messages go back to the broker only all together, by a close of the channel.

use std::time::{Duration, Instant};

use super::{
    Action, ChannelRequest, ChannelState, Engine, Now, RequestId,
    serve::Round,
    standing::MAX_PREFETCH,
    window::{Entry, History},
};
use crate::{
    broker::{ConsumerId, Delivery, Tag},
    consume::{Pull, PullKind, Settlement},
    error::Code,
    failure::Failure,
    journal::{Attempts, Time},
    message::{MessageId, later, until},
};

/// A recovery ends on an empty queue only after this long without a delivery. It must miss none that is on its way.
const RECOVERY_SILENCE: Duration = Duration::from_millis(200);
/// A window drops what arrives once it has this many times its size.
const DROP_FACTOR: usize = 2;
/// How long past its wait a pull waits for a recovery.
const RECOVERY_WAIT: Duration = Duration::from_secs(10);
const KEEP_AFTER_LOOK: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Closing {
    No,
    /// At a moment when there happens to be no lease.
    WhenIdle,
    /// It leases nothing more, and closes when the open leases have ended.
    AfterLeases,
    /// The open leases end with the channel.
    Now,
}

impl Engine {
    pub(super) fn receive_ordered(&mut self, id: ConsumerId, delivery: Delivery, now: Now) {
        let Some(standing) = self.channel.standing() else { return };
        standing.delivered(id, &delivery, now.instant);
        if self.ack_if_early_copy(&delivery) {
            return;
        }
        let Some(delivery) = self.replace_original(delivery, now) else { return };
        let policy = &self.settings.policy;
        let permit = self.settings.budget.charge_window(self.window_tenant, delivery.weight());
        let group = delivery.group(policy.group_header.as_deref());
        let expires_at = delivery.expires_at(policy.message_ttl).map(|at| now.instant + until(at, now.wall));
        let most_bytes = DROP_FACTOR * self.settings.budget.window_limit().1;
        let (tag, accepted_at) =
            (delivery.tag(), policy.delay.and_then(|_| delivery.id()?.parse().ok()).map(MessageId::time));
        let left = policy.delay.zip(accepted_at).map(|(delay, at)| until(later(at, delay), now.wall).min(delay));
        self.window.add(delivery, group, expires_at, permit, most_bytes, now.instant);
        if let Some(left) = left.filter(|left| !left.is_zero()) {
            self.window.put_back(tag, |history| history.not_before = history.not_before.max(Some(now.instant + left)));
        }
        self.set_retention(tag, now);
    }

    pub(super) fn set_retention(&mut self, tag: Tag, now: Now) {
        let until = self.window.get(tag).and_then(|entry| self.retained_until(&entry.delivery, now));
        self.window.set_retention(tag, until);
    }

    pub(super) fn recall_attempts(
        &mut self,
        fingerprint: u64,
        Attempts { failed, reason, retry_at, failures, .. }: Attempts,
        now: Now,
    ) {
        let not_before =
            retry_at.map(Time::get).filter(|at| *at > now.wall).map(|at| now.instant + until(at, now.wall));
        self.window
            .recall(fingerprint, History { failed_attempts: failed, was_leased: true, not_before, reason, failures });
    }

    /// Call it before a message leaves the window for good.
    pub(super) fn forget_attempts(&mut self, tag: Tag) {
        let has_failed_here = |entry: &&Entry| entry.history.failed_attempts > entry.delivery.failed_attempts();
        let fingerprint = self.window.get(tag).filter(has_failed_here).map(|entry| entry.delivery.fingerprint());
        self.actions.extend(fingerprint.map(|fingerprint| Action::RecordAttempts(fingerprint, Attempts::default())));
    }

    pub(super) fn consumer_ended_ordered(&mut self) {
        match self.channel.standing().map(|standing| standing.consumer_ended()) {
            Some(Ok(action)) => self.actions.extend(action),
            Some(Err(())) => self.lose_channel(&Code::BrokerUnavailable.with("the broker ended the queue's consumer")),
            None => {}
        }
    }

    pub(super) fn tick_ordered(&mut self, now: Now) {
        self.window.end_backoffs(now.instant);
        self.window.take_duplicates().into_iter().for_each(|tag| self.ack_tag(tag));
        self.has_had_pulls |= self.demand.has_pulls() || !self.limiter.line.is_empty();
        if self.demand.has_looks() {
            self.looked_at_until = Some(now.instant + KEEP_AFTER_LOOK);
        }
        let closing = self.closing(now.instant);
        if closing == Closing::Now {
            self.return_leases();
        }
        if closing < Closing::AfterLeases && !self.freeze.is_on() {
            self.dead_letter_expired(now);
            self.move_stuck_groups(now);
        }
        let has_leases = self.leases.len() > 0 || self.settling.has_deliveries() || !self.moving.is_quiet();
        let is_serving = !self.freeze.is_on() && (!self.settings.policy.is_paused || self.demand.has_looks());
        let is_over_bound = self.window.is_recovered()
            && (self.window.has_dropped() || self.window.bytes() > self.settings.budget.window_limit().1);
        let Some(standing) = self.channel.standing() else { return };
        if closing > Closing::No && !has_leases && !standing.is_busy() {
            let has_consumer = standing.is_live();
            (self.channel, self.round) = (ChannelState::Closing, None);
            return self.actions.push(Action::Ask(ChannelRequest::CloseInOrder { has_consumer }));
        }
        // Otherwise each ack would bring another message.
        if is_over_bound && standing.is_live() && standing.credit() == 0 && !standing.is_busy() {
            self.actions.push(standing.cancel(None));
        }
        if closing < Closing::AfterLeases && is_serving {
            while (!self.settings.policy.is_paused || self.demand.has_looks()) && self.serve_round(now) {}
        } else {
            standing.end_probe();
            self.round = None;
            // Without leases the channel is about to close, and the next one can serve the pulls.
            if (has_leases && !self.freeze.is_on()) || self.settings.policy.is_paused {
                self.answer_due_pulls(RequestId::MAX, now.instant);
            }
        }
    }

    fn closing(&self, now: Instant) -> Closing {
        let ChannelState::Ordered(standing) = &self.channel else { return Closing::No };
        let (timeout, bound) = (standing.traits.consumer_timeout, self.settings.budget.window_limit().1);
        let held_for = self.window.entries().next().map_or(Duration::ZERO, |oldest| now - oldest.arrived_at);
        let has_room_for_dropped =
            self.window.is_recovered() && self.window.has_dropped() && self.window.bytes() <= bound;
        let needs_dropped = has_room_for_dropped && self.window.leasable(1).next().is_none();
        // A gateway that nobody pulls from must not keep the queue from one that is no replica of it.
        let is_unwanted = self.settings.policy.is_paused || !self.has_had_pulls;
        let is_unwanted = is_unwanted && standing.has_consumed() && self.looked_at_until < Some(now);
        if self.closing_deadline.is_some() {
            Closing::Now
        } else if self.freeze.is_on() {
            Closing::No
        // With leases of at most two fifths of the consumer timeout, the last one ends before the broker acts.
        } else if is_unwanted
            || self.freeze.is_yielding()
            || self.is_draining
            || self.is_outdated
            || held_for >= timeout / 2
        {
            Closing::AfterLeases
        } else if self.is_retired || needs_dropped || (held_for >= timeout / 4 && !self.is_recovering()) {
            Closing::WhenIdle
        } else {
            Closing::No
        }
    }

    pub(super) fn is_recovering(&self) -> bool {
        !self.window.is_recovered() && self.window.len() > 0
    }

    /// Fetches for the waiting pulls, and answers them once they are satisfied or nothing more comes. Returns whether
    /// another round may get further.
    fn serve_round(&mut self, now: Now) -> bool {
        let round =
            self.round.take().filter(|round| self.demand.iter().next().is_some_and(|(id, _)| id <= round.last_pull));
        let new_round = self.demand.newest().map(|last_pull| Round { began: now.instant, last_pull, ready: None });
        if round.is_none() {
            self.channel.standing().into_iter().for_each(|standing| standing.end_probe());
        }
        let Some(round) = round.or(new_round) else { return false };
        if self.is_recovering() {
            let error =
                || Code::Overloaded.with("the queue is ordered, and its window is being read again; try again shortly");
            let overdue = now.instant.checked_sub(RECOVERY_WAIT).into_iter().flat_map(|time| self.demand.due(time));
            for id in overdue.collect::<Vec<_>>() {
                self.demand.remove(id);
                self.actions.push(Action::AnswerPull(id, Err(error())));
            }
        }
        let (wanted, _) = self.demand.total(round.last_pull);
        let per_group = self.demand.iter().map(|(_, pull)| pull.max_per_group).next().unwrap_or(1);
        let available = self.window.leasable(per_group).take(wanted).count();
        // Groups that are still in the broker go ahead of one that has come back.
        let in_line = self.window.in_line(per_group).take(wanted).count();
        if in_line < wanted && !self.fetch_more(round, available, now.instant) {
            return false;
        }
        self.window.line_up_returned();
        // A recovery may have just ended.
        if self.dead_letter_expired(now) {
            return true;
        }
        let pulls = self.demand.len();
        let is_look = |(id, pull): (_, &Pull)| (id <= round.last_pull && pull.kind == PullKind::Look).then_some(id);
        let looks = if self.demand.has_looks() { self.demand.iter().filter_map(is_look).collect() } else { Vec::new() };
        for id in looks {
            self.demand.remove(id);
            let nothing = self.look();
            self.actions.push(Action::AnswerPull(id, Ok(nothing)));
        }
        if self.settings.policy.is_paused {
            self.answer_due_pulls(round.last_pull, now.instant);
        } else {
            self.lease_available(round, now);
        }
        if available < wanted && self.window.leasable(1).next().is_none() {
            self.answer_due_pulls(round.last_pull, round.began);
        }
        self.channel.standing().into_iter().for_each(|standing| standing.end_probe());
        self.round = None;
        self.demand.len() < pulls || self.demand.due(now.instant).next().is_some()
    }

    /// Returns true when the round should end with what there is.
    fn fetch_more(&mut self, round: Round, available: usize, now: Instant) -> bool {
        self.window_tenant = self.demand.iter().next().map_or(self.window_tenant, |(_, pull)| pull.tenant);
        let (room, is_recovering) = (self.room(available), self.is_recovering());
        let has_due_pull = self.due_in(round).next().is_some();
        let Some(standing) = self.channel.standing() else { return false };
        let can_grow = standing.can_grow() && room > 0;
        // Long polls on an empty queue need only a consumer that has credit.
        if can_grow || available > 0 || has_due_pull || is_recovering {
            self.round = Some(round);
        }
        if can_grow && !standing.is_busy() {
            self.actions.push(standing.grow(room));
        }
        if can_grow || self.round.is_none() {
            return false;
        }
        self.actions.extend(standing.probe(now));
        if standing.is_busy() || !standing.is_exhausted(now) {
            return false;
        }
        if is_recovering {
            let is_complete = standing.is_queue_empty() && now >= standing.last_progress() + RECOVERY_SILENCE;
            if is_complete || standing.credit() == 0 {
                self.window.finish_recovery();
            } else if standing.is_queue_empty() {
                standing.recount_at(standing.last_progress() + RECOVERY_SILENCE);
                return false;
            }
        }
        true
    }

    /// How many more messages the window may take. It is 0 if they are too few to be worth a new consumer.
    fn room(&self, available: usize) -> usize {
        let ChannelState::Ordered(standing) = &self.channel else { return 0 };
        let (held, (most, most_bytes)) = (self.window.len(), self.settings.budget.window_limit());
        let size = standing.largest().unwrap_or(1).max(self.window.bytes().checked_div(held).unwrap_or(usize::MAX));
        if !self.window.is_recovered() {
            // It must read all that came back, but few new messages, which it might have to drop.
            let fitting = most.div_ceil(4).min(most_bytes / 4 / size);
            let step = match self.window.returned() {
                0 => fitting.max(held / 2),
                returned if held < returned => returned - held,
                returned => fitting.min(4 * (held - returned)).max((held - returned) / 2),
            };
            return step.max(1);
        }
        let room_bytes = self.settings.budget.window_room(self.window_tenant, self.window.bytes());
        let room = most.saturating_sub(held).min(room_bytes / size);
        let is_worthwhile = !self.window.has_dropped() && (available == 0 || room >= (held / 8).min(MAX_PREFETCH));
        (if is_worthwhile { room } else { 0 }).max(usize::from(held == 0))
    }

    /// Returns whether there were any.
    fn dead_letter_expired(&mut self, now: Now) -> bool {
        let has_expired = self.window.first_expired(now.instant).is_some();
        while let Some(delivery) = self.window.first_expired(now.instant) {
            match self.is_past_retention(&delivery, now) {
                true => self.drop_past_retention(&delivery),
                false if self.window.has_expired(delivery.tag(), now.instant) => {
                    self.fail_unleased(&delivery, Failure::Expired, now)
                }
                // The wall clock has gone back.
                false => self.set_retention(delivery.tag(), now),
            }
        }
        has_expired
    }

    /// When a message of a run fails or is released, those after it go back, and spend no attempt. Settling one of
    /// them as `how` still succeeds. A lease that an SQS client has keeps its own timeout.
    pub(super) fn return_rest_of_run(&mut self, tag: Tag, how: &Settlement, now: Now) {
        for (behind, receipt) in self.window.leases_after(tag) {
            if self.leases.item_mut(receipt).is_some_and(|held| held.kind == PullKind::Separate) {
                continue;
            }
            if self.leases.settle(receipt, how, now.instant).is_err() {
                self.leases.revoke(receipt);
            }
            self.window.put_back(behind, |_| {});
        }
    }
}
