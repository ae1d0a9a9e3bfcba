//! Fetching what the waiting pulls ask for, and leasing it to them.
//!
//! Pulls are served in rounds. A round covers the pulls that were waiting when it began, fetches until they are
//! satisfied or the queue is empty, and then answers them. So a pull is answered empty only by a count that began after
//! the pull arrived, and a message that was confirmed before the pull is never missed.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use super::{Action, ChannelState, Engine, Now, RequestId, demand::WaitingPull, settle::Held, source::Fetched};
use crate::{
    broker::{ConsumerId, Delivery},
    consume::{Leased, Pull, PullKind, subscription::Slots},
    error::{Code, Error, Result},
    message::{ShortText, duration::show},
    quota::Tenant,
    topology,
};

#[derive(Clone, Copy)]
pub struct Round {
    pub began: Instant,
    pub last_pull: RequestId,
    /// How many messages the queue has left, if that is known.
    pub ready: Option<usize>,
}

enum Progress {
    Fetching,
    Satisfied,
    QueueIsEmpty,
}

impl Engine {
    pub(super) fn add_pull(&mut self, id: RequestId, pull: Pull, slots: Option<Slots>, now: Now) {
        self.last_request = now.instant;
        match self.check_visibility(pull.visibility) {
            Ok(()) if self.settings.policy.is_limited() && pull.leases_any() => {
                self.limiter.line.add(id, WaitingPull::new(pull, slots, now.instant))
            }
            Ok(()) => self.demand.add(id, WaitingPull::new(pull, slots, now.instant)),
            Err(error) => self.actions.push(Action::AnswerPull(id, Err(error))),
        }
    }

    pub(super) fn remove_pull(&mut self, id: RequestId) {
        self.demand.remove(id).or_else(|| self.limiter.line.remove(id));
    }

    /// The longest lease is known only once the channel is open.
    pub(super) fn refuse_long_visibilities(&mut self) {
        let check = |(id, pull): (_, &Pull)| Some((id, self.check_visibility(pull.visibility).err()?));
        for (id, error) in self.demand.iter().chain(self.limiter.line.iter()).filter_map(check).collect::<Vec<_>>() {
            self.remove_pull(id);
            self.actions.push(Action::AnswerPull(id, Err(error)));
        }
    }

    pub(super) fn refuse_pulls(&mut self, last: RequestId, error: &Error) {
        while let Some((id, _)) = self.demand.pop(last).or_else(|| self.limiter.line.pop(last)) {
            self.actions.push(Action::AnswerPull(id, Err(error.clone())));
        }
    }

    pub(super) fn receive(&mut self, consumer: Option<ConsumerId>, delivery: Delivery, now: Now) {
        let Some(source) = self.channel.source() else { return };
        if consumer.is_some_and(|id| !source.delivered(id, &delivery, now.instant)) {
            self.requeue_over_budget(&delivery);
        } else if !self.ack_if_early_copy(&delivery) && !self.reject_if_expired(&delivery) {
            self.buffer.push_back((now.instant, delivery.into()));
        }
    }

    /// Puts messages whose caller never got them back at the front of the buffer.
    pub(super) fn take_back(&mut self, leased: &[Leased]) {
        for held in leased.iter().rev().filter_map(|lease| self.leases.revoke(lease.receipt)) {
            match self.channel.is_ordered() {
                true => self.window.put_back(held.delivery.tag(), |_| {}),
                false => self.buffer.push_front((held.arrived_at, held.delivery)),
            }
        }
    }

    pub(super) fn serve(&mut self, now: Now) {
        if let (ChannelState::Closed, Some(newest)) =
            (&self.channel, self.demand.newest().max(self.limiter.line.newest()))
        {
            if self.freeze.is_yielding() {
                return self.answer_due_pulls(RequestId::MAX, now.instant);
            }
            (self.channel, self.opened_for) = (ChannelState::Opening, newest);
            self.actions.push(Action::OpenChannel);
        }
        if self.is_paused() {
            return self.serve_paused(now);
        }
        while let Some(mut round) = self.round.take().or_else(|| self.begin_round(now.instant)) {
            self.drop_gone(now);
            match self.fetch(&mut round, now.instant) {
                Ok(Progress::Fetching) => return self.round = Some(round),
                Ok(Progress::Satisfied) => self.lease_available(round, now),
                Ok(Progress::QueueIsEmpty) => {
                    self.dropped_in_a_row = 0;
                    self.lease_available(round, now);
                    self.answer_due_pulls(round.last_pull, round.began);
                    self.with_source(|source| source.watch(true));
                }
                Err(error) => self.refuse_pulls(round.last_pull, &error),
            }
        }
    }

    /// Fetches nothing more, and answers each pull as empty when its wait ends.
    fn serve_paused(&mut self, now: Now) {
        let Some(source) = self.channel.source() else { return };
        source.watch(false);
        // A fetch that has begun runs to its end, so that no later round takes its result for its own.
        if source.fetched().is_some() || !source.is_fetching() {
            self.round = None;
        }
        // A pull is not answered as empty for a freeze, which is short.
        if self.settings.policy.is_paused {
            self.answer_due_pulls(RequestId::MAX, now.instant);
        }
    }

    /// Answers as empty the pulls up to `last` whose wait had ended by `time`.
    pub(super) fn answer_due_pulls(&mut self, last: RequestId, time: Instant) {
        for id in self.demand.due(time).filter(|id| *id <= last).collect::<Vec<_>>() {
            self.demand.remove(id);
            self.actions.push(Action::AnswerPull(id, Ok(Vec::new())));
        }
    }

    /// `None` if there is no pull, or if all are long polls on a queue that is being watched.
    fn begin_round(&mut self, now: Instant) -> Option<Round> {
        let stays = !self.can_leave_connection();
        let source = self.channel.source().filter(|_| stays)?;
        if self.demand.next_deadline(now).is_none() {
            source.watch(false);
        }
        let is_waiting = source.is_watching() && self.buffer.is_empty() && self.demand.due(now).next().is_none();
        let last_pull = self.demand.newest().filter(|_| !is_waiting)?;
        Some(Round { began: now, last_pull, ready: None })
    }

    pub(super) fn due_in(&self, round: Round) -> impl Iterator<Item = RequestId> {
        self.demand.due(round.began).filter(move |id| *id <= round.last_pull)
    }

    /// Takes in the result of the last fetch, and starts the next. It fails if the budget for leases is used up.
    fn fetch(&mut self, round: &mut Round, now: Instant) -> Result<Progress> {
        let Some(source) = self.channel.source() else { return Ok(Progress::Fetching) };
        match source.fetched() {
            None if source.is_fetching() => return Ok(Progress::Fetching),
            None => {}
            Some(Fetched::Count(ready)) => round.ready = Some(ready),
            Some(Fetched::Got) => round.ready = None,
            Some(Fetched::Took { asked, kept, largest, is_out_of_room }) => {
                self.prefetch.took(kept, largest);
                let left = round.ready.map(|ready| if kept < asked { 0 } else { ready - asked });
                round.ready = left.filter(|_| !is_out_of_room);
            }
        }

        let (budget, budget_bytes) = self.settings.budget.room(Tenant::WHOLE)?;
        let (messages, bytes) = self.demand.total(round.last_pull);
        let messages = if self.buffer.is_empty() { messages.max(self.dropped_in_a_row) } else { messages };
        let wanted = messages.min(budget).saturating_sub(self.buffer.len());
        let wanted = self.fitting(wanted, bytes, budget_bytes);
        let has_due_pull = self.due_in(*round).next().is_some();
        let Some(source) = self.channel.source() else { return Ok(Progress::Fetching) };
        match round.ready {
            Some(0) if wanted > 0 && has_due_pull && source.fetch_again_if_requeued(now) => {}
            Some(0) if wanted > 0 => return Ok(Progress::QueueIsEmpty),
            _ if wanted == 0 => return Ok(Progress::Satisfied),
            None => source.count(),
            Some(ready) => {
                source.take(self.prefetch.plan(wanted, ready, budget_bytes, source.traits.is_managed, now), now)
            }
        }
        Ok(Progress::Fetching)
    }

    /// How many of `wanted` more messages fit beside those in the buffer. One always fits in an empty buffer.
    fn fitting(&self, wanted: usize, answer_bytes: usize, budget_bytes: usize) -> usize {
        if wanted == 0 || self.buffer.is_empty() {
            return self.prefetch.fitting(wanted, answer_bytes, budget_bytes).max(wanted.min(1));
        }
        let buffered: usize = self.buffer.iter().map(|(_, delivery)| delivery.weight()).sum();
        self.prefetch.fitting(wanted, answer_bytes.saturating_sub(buffered), budget_bytes.saturating_sub(buffered))
    }

    pub(super) fn lease_available(&mut self, round: Round, now: Now) {
        while (!self.buffer.is_empty() || self.window.leasable(1).next().is_some())
            && let Some((id, waiting)) = self.demand.pop(round.last_pull)
        {
            self.dropped_in_a_row = 0;
            let leased =
                if waiting.pull.kind == PullKind::Look { Ok(self.look()) } else { self.lease_to(waiting, now) };
            self.actions.push(Action::AnswerPull(id, leased));
        }
    }

    /// Notes the age of the oldest message.
    pub(super) fn look(&mut self) -> Vec<Leased> {
        let oldest = self.buffer.front().map(|(_, it)| it).or_else(|| Some(&self.window.entries().next()?.delivery));
        self.stats.queued_after = self.stats.queued_after.max(oldest.and_then(|delivery| delivery.queued_after()));
        Vec::new()
    }

    fn lease_to(&mut self, WaitingPull { pull, mut slots, .. }: WaitingPull, now: Now) -> Result<Vec<Leased>> {
        let (ends, ceiling) = (now.instant + pull.visibility, now.instant + self.longest_lease());
        // The lease may yet be persisted and last longer, but no more is promised. Refusing the pull would prolong an alarm.
        let certain =
            if self.expects_failure_to_persist(now.instant) { now.instant + self.longest_hold() } else { ceiling };
        let (expires_at, extendable_until) = (now.wall_time(ends.min(certain)), now.wall_time(certain));
        let in_window =
            self.window.leasable(pull.max_per_group).map(|entry| (entry.arrived_at, entry.delivery.clone()));
        let candidates: Vec<(Instant, Arc<Delivery>)> =
            self.buffer.iter().cloned().chain(in_window).take(pull.max).collect();
        let (mut leased, mut bytes, mut last) = (Vec::new(), 0, None);
        for (arrived_at, delivery) in candidates {
            bytes += delivery.weight();
            if bytes > pull.max_bytes && !leased.is_empty() {
                break;
            }
            let charge = match self.settings.budget.charge(pull.tenant, delivery.weight()) {
                Ok(charge) => charge,
                Err(error) if leased.is_empty() => return Err(error),
                Err(_) => break,
            };
            delivery.note_lease(now.wall);
            let (tag, mut message) = (delivery.tag(), delivery.received());
            let (_slot, replica) = (slots.as_mut().and_then(|slots| slots.split(1)), self.settings.replica.clone());
            let receipt = self.leases.grant(
                pull.tenant,
                Held { delivery, arrived_at, leased_at: now.instant, kind: pull.kind, charge, _slot },
                ends,
                ceiling,
            );
            match self.window.get(tag) {
                Some(entry) => {
                    message.attempt = entry.history.failed_attempts.saturating_add(1);
                    message.redelivered |= entry.history.was_leased;
                    message.properties.group = entry.group().and_then(|group| ShortText::new(group).ok());
                    self.window.lease(tag, receipt);
                }
                None => last = self.buffer.pop_front().map(|(_, delivery)| delivery),
            }
            leased.push(Leased { receipt, replica, expires_at, extendable_until, message });
        }
        // In a window, earlier messages may still be waiting behind their groups.
        let last = last.or_else(|| self.window.entries().next().map(|oldest| oldest.delivery.clone()));
        self.stats.queued_after = self.stats.queued_after.max(last.and_then(|delivery| delivery.queued_after()));
        self.prefetch.served(leased.len(), now.instant);
        self.limiter.spend(leased.len(), now.instant);
        self.note_new_leases(now);
        self.stats.leases += leased.len() as u64;
        Ok(leased)
    }

    pub(super) fn longest_lease(&self) -> Duration {
        if self.may_persist() { self.settings.longest_lease } else { self.longest_hold() }
    }

    /// How long a lease may last that is not persisted.
    pub(super) fn longest_hold(&self) -> Duration {
        let timeout = self.channel.traits().map_or(Duration::MAX, |traits| traits.consumer_timeout);
        self.settings.longest_lease.min(topology::longest_hold(timeout, self.channel.is_ordered()))
    }

    fn check_visibility(&self, visibility: Duration) -> Result<()> {
        let is_too_long = self.channel.traits().is_some() && visibility > self.longest_lease();
        if is_too_long { Err(self.too_long(visibility, self.longest_lease(), !self.may_persist())) } else { Ok(()) }
    }

    pub(super) fn too_long(&self, asked: Duration, possible: Duration, is_unpersisted: bool) -> Error {
        let limit = match self.channel.traits() {
            Some(traits) if is_unpersisted && self.longest_hold() < self.settings.longest_lease => {
                format!(
                    "the lease cannot be persisted, and the broker's consumer_timeout takes a message back after {}",
                    show(traits.consumer_timeout)
                )
            }
            _ => format!("a lease lasts at most {} in all (limits.lease)", show(self.settings.longest_lease)),
        };
        let (asked, possible) = (show(asked), show(possible));
        Code::LeaseTooLong.with(format!("visibility: {asked} is more than the {possible} possible; {limit}"))
    }
}
