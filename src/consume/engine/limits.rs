//! Holds a queue to its `max_rate` and `max_in_flight`.
//!
//! Only the queue's owner leases its messages. A pull waits in a line of its own, and joins the engine's
//! [demand](super::demand) when the limits leave room for it. So the rest of the engine needs to know nothing of them.

use std::time::{Duration, Instant};

use super::{Action, ChannelRequest, Engine, RequestId, demand::Demand, pacer::Pacer};
use crate::error::Result;

/// Other replicas can have leases from before the limit was set, or from when they owned the queue.
const RECOUNT_EVERY: Duration = Duration::from_millis(200);
/// The engine is not told when a persisted lease ends.
const LOOK_AGAIN_EVERY: Duration = Duration::from_millis(20);

#[derive(Default)]
pub struct Limiter {
    pub line: Demand,
    /// The queue's persisted leases, whichever gateway holds them.
    pub persisted: usize,
    is_asking: bool,
    owner: Option<Owner>,
    pacer: Option<Pacer>,
    /// The pulls wait past their deadlines until then, because a new owner is only being careful.
    serves_from: Option<Instant>,
}

struct Owner {
    /// The other replicas' leases that are not persisted. `None` while that is in doubt.
    elsewhere: Option<usize>,
    counted_at: Instant,
}

impl Limiter {
    pub fn is_owner(&self) -> bool {
        self.owner.is_some()
    }

    pub fn spend(&mut self, deliveries: usize, now: Instant) {
        self.pacer.iter_mut().for_each(|pacer| pacer.spend(deliveries, now));
    }

    /// After a stall, the queue may have another owner.
    pub fn doubt_ownership(&mut self) {
        self.owner.iter_mut().for_each(|owner| owner.elsewhere = None);
    }

    /// The lock goes with the channel.
    pub fn lose_channel(&mut self) {
        (self.owner, self.is_asking) = (None, false);
    }

    /// Whether it is too soon after the last delivery to forget that.
    pub fn is_pacing(&self, now: Instant) -> bool {
        self.pacer.as_ref().is_some_and(|pacer| pacer.allowance(now) == 0)
    }

    fn elsewhere(&self) -> Option<usize> {
        self.owner.as_ref()?.elsewhere
    }

    fn recount_at(&self) -> Option<Instant> {
        let owner = self.owner.as_ref().filter(|owner| owner.elsewhere != Some(0) && !self.is_asking)?;
        Some(owner.counted_at + RECOUNT_EVERY)
    }

    fn start_pacing(&mut self, rate: f64, now: Instant) {
        let pacer = Pacer::new(rate, now);
        // The pace of its own earlier deliveries may be the stricter one.
        if self.pacer.as_ref().is_none_or(|own| own.time_to_exceed(0) < pacer.time_to_exceed(0)) {
            (self.serves_from, self.pacer) = (pacer.time_to_exceed(0), Some(pacer));
        }
    }
}

impl Engine {
    /// The answer to [`ChannelRequest::Own`].
    pub(super) fn owned(&mut self, elsewhere: Result<usize>, now: Instant) {
        self.limiter.is_asking = false;
        match elsewhere {
            Ok(elsewhere) => {
                if let Some(rate) = self.settings.policy.max_rate.filter(|_| self.limiter.elsewhere().is_none()) {
                    self.limiter.start_pacing(rate, now);
                }
                self.limiter.owner = Some(Owner { elsewhere: Some(elsewhere), counted_at: now });
            }
            Err(error) => {
                match &mut self.limiter.owner {
                    Some(owner) => owner.counted_at = now,
                    // It may have got as far as the lock.
                    None => self.actions.push(Action::Disown),
                }
                while let Some((id, _)) = self.limiter.line.pop(RequestId::MAX) {
                    self.actions.push(Action::AnswerPull(id, Err(error.clone())));
                }
            }
        }
    }

    pub(super) fn change_rate(&mut self, rate: Option<f64>, now: Instant) {
        let is_owner = self.limiter.is_owner();
        match (rate, &mut self.limiter.pacer) {
            (None, _) => (self.limiter.pacer, self.limiter.serves_from) = (None, None),
            (Some(rate), Some(pacer)) => {
                pacer.set_rate(rate);
                self.limiter.serves_from = self.limiter.serves_from.min(pacer.time_to_exceed(0));
            }
            (Some(rate), None) if is_owner => self.limiter.start_pacing(rate, now),
            (Some(_), None) => {}
        }
    }

    /// Call it before each serving. Afterwards the demand is within the limits.
    pub(super) fn apply_limits(&mut self, now: Instant) {
        self.follow_ownership(now);
        let allowance = self.allowance(now);
        if self.demand.leases() > allowance {
            let pulls: Vec<_> = self.demand.iter().filter(|(_, pull)| pull.leases_any()).map(|(id, _)| id).collect();
            for id in pulls {
                self.demand.remove(id).into_iter().for_each(|waiting| self.limiter.line.add(id, waiting));
            }
        }
        while let room @ 1.. = allowance - self.demand.leases()
            && let Some((id, waiting)) = self.limiter.line.pop_longest_waiting()
        {
            self.demand.add(id, waiting.for_at_most(room));
        }
        let is_taking_over = self.limiter.elsewhere().is_none() || self.limiter.serves_from > Some(now);
        if !is_taking_over || self.settings.policy.is_paused || self.freeze.is_yielding() {
            for id in self.limiter.line.due(now).collect::<Vec<_>>() {
                self.limiter.line.remove(id);
                self.actions.push(Action::AnswerPull(id, Ok(Vec::new())));
            }
        }
    }

    fn follow_ownership(&mut self, now: Instant) {
        // The next owner can ask a replica for its leases.
        let is_leaving = self.is_draining && (self.settings.replica.is_some() || self.leases.len() == 0);
        let limiter = &mut self.limiter;
        if !self.settings.policy.is_limited() || is_leaving {
            self.actions.extend(limiter.owner.take().map(|_| Action::Disown));
            return;
        }
        let is_wanted = limiter.elsewhere().is_none() && !(limiter.line.is_empty() && self.demand.leases() == 0);
        let is_due = is_wanted || limiter.recount_at().is_some_and(|at| at <= now);
        if is_due && !limiter.is_asking && self.channel.traits().is_some() {
            limiter.is_asking = true;
            self.actions.push(Action::Ask(ChannelRequest::Own));
        }
    }

    /// How many more leases there may be now.
    fn allowance(&self, now: Instant) -> usize {
        let by_rate = self.limiter.pacer.as_ref().map_or(usize::MAX, |pacer| pacer.allowance(now));
        by_rate.min(self.room_in_flight())
    }

    fn room_in_flight(&self) -> usize {
        let policy = &self.settings.policy;
        match (self.limiter.elsewhere(), policy.max_in_flight) {
            _ if !policy.is_limited() => usize::MAX,
            (None, _) => 0,
            (Some(_), None) => usize::MAX,
            (Some(elsewhere), Some(most)) => {
                (most as usize).saturating_sub(self.leases.len() + self.limiter.persisted + elsewhere)
            }
        }
    }

    pub(super) fn limits_wake_at(&self, now: Instant) -> Option<Instant> {
        let (limiter, admitted) = (&self.limiter, self.demand.leases());
        if limiter.line.is_empty() {
            return None;
        }
        let room_at = match &limiter.pacer {
            _ if self.room_in_flight() <= admitted => (limiter.persisted > 0).then_some(now + LOOK_AGAIN_EVERY),
            Some(pacer) => pacer.time_to_exceed(admitted),
            None => Some(now),
        };
        let end_of_takeover = limiter.serves_from.filter(|at| *at > now);
        let recount_at = limiter.recount_at().filter(|at| *at > now);
        [room_at, end_of_takeover, recount_at, limiter.line.next_deadline(now)].into_iter().flatten().min()
    }
}
