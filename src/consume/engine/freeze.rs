//! Keeps a queue's messages where they are, so that a purge or a scan misses none.
//!
//! A *frozen* engine fetches, leases and gives back nothing. So each ready message is either in the broker or here, and all
//! that is here was in the queue before the purge's answer. A freeze ends by itself, and a discard that comes later takes
//! nothing. That needs no comparison of two gateways' clocks.

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::{Action, ChannelRequest, ChannelState, Engine, Now, RequestId};

pub const LONGEST_FREEZE: Duration = Duration::from_secs(10);
/// How long a message that was given back may take to be ready in the broker.
const RETURN_LAG: Duration = Duration::from_millis(250);
/// A scan that wants an ordered queue asks again within this time.
const YIELD_FOR: Duration = Duration::from_secs(2);
/// The answer to one count can overtake the last deliveries.
const COUNTS_BEFORE_DISCARD: u8 = 2;

/// One step of a purge or a scan. Each number names a purge. Replicas send this to each other.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Step {
    /// Begins or renews a freeze, and ends when nothing is on its way to or from the broker.
    Freeze(u64),
    /// Acks the messages that are ready, and with `takes_leases` all others too.
    Discard {
        purge: u64,
        takes_leases: bool,
    },
    Thaw(u64),
    /// Gives back what is not leased. An ordered queue is given up once its leases have ended, and stays so for a moment.
    Yield,
    /// Ends that moment.
    Resume,
}

#[derive(Default)]
pub struct Freeze {
    /// Each with when it ends.
    purges: Vec<(u64, Instant)>,
    /// The steps that have no answer yet.
    steps: Vec<WaitingStep>,
    yields_until: Option<Instant>,
    returned_at: Option<Instant>,
}

struct WaitingStep {
    id: RequestId,
    step: Step,
    counts_left: u8,
    discarded: Option<usize>,
}

impl Freeze {
    pub fn is_on(&self) -> bool {
        !self.purges.is_empty()
    }

    pub fn is_yielding(&self) -> bool {
        self.yields_until.is_some()
    }

    pub fn wants_buffer_back(&self) -> bool {
        self.steps.iter().any(|waiting| matches!(waiting.step, Step::Yield))
    }

    pub fn is_in_use(&self) -> bool {
        self.is_on() || self.is_yielding() || !self.steps.is_empty() || self.returned_at.is_some()
    }

    /// Call it when messages have gone back to the broker.
    pub fn note_return(&mut self, now: Instant) {
        self.returned_at = Some(now);
    }

    pub fn next_wake(&self) -> Option<Instant> {
        self.returned_at.filter(|_| !self.steps.is_empty()).map(|at| at + RETURN_LAG)
    }

    fn has(&self, purge: u64) -> bool {
        self.purges.iter().any(|(other, _)| *other == purge)
    }
}

impl Engine {
    pub(super) fn begin_step(&mut self, id: RequestId, step: Step, now: Now) {
        let freeze = &mut self.freeze;
        match step {
            Step::Freeze(purge) => {
                freeze.purges.retain(|(other, _)| *other != purge);
                freeze.purges.push((purge, now.instant + LONGEST_FREEZE));
            }
            Step::Thaw(purge) => freeze.purges.retain(|(other, _)| *other != purge),
            Step::Yield => freeze.yields_until = self.settings.policy.is_ordered.then_some(now.instant + YIELD_FOR),
            Step::Resume => freeze.yields_until = None,
            Step::Discard { .. } => {}
        }
        freeze.steps.push(WaitingStep { id, step, counts_left: COUNTS_BEFORE_DISCARD, discarded: None });
    }

    pub(super) fn end_old_freezes(&mut self, now: Now) {
        let freeze = &mut self.freeze;
        freeze.purges.retain(|(_, end)| *end > now.instant && self.closing_deadline.is_none());
        freeze.yields_until.take_if(|end| *end <= now.instant);
        freeze.returned_at.take_if(|at| *at + RETURN_LAG <= now.instant);
    }

    pub(super) fn advance_steps(&mut self, now: Now) {
        for mut waiting in std::mem::take(&mut self.freeze.steps) {
            let answer = match waiting.step {
                Step::Thaw(_) | Step::Resume => Some(Some(0)),
                Step::Yield => self.has_yielded().then_some(Some(0)),
                Step::Freeze(purge) | Step::Discard { purge, .. } if !self.freeze.has(purge) => Some(None),
                _ if !self.is_quiet() => None,
                Step::Freeze(_) => Some(Some(0)),
                Step::Discard { takes_leases, .. } => self.discard(&mut waiting, takes_leases, now).map(Some),
            };
            match answer {
                Some(answer) => self.actions.push(Action::AnswerStep(waiting.id, answer)),
                None => self.freeze.steps.push(waiting),
            }
        }
    }

    /// What has been fetched for a waiting pull is as good as leased.
    fn has_yielded(&self) -> bool {
        let is_back = self.buffer.is_empty() && !self.settling.has_deliveries() && self.freeze.returned_at.is_none();
        is_back || self.freeze.is_yielding() || !self.demand.is_empty()
    }

    fn is_quiet(&self) -> bool {
        let is_channel_quiet = match &self.channel {
            ChannelState::Closed | ChannelState::Opening => true,
            ChannelState::Open(source) => source.is_quiet(),
            ChannelState::Ordered(standing) => !standing.is_busy(),
            ChannelState::Closing => false,
        };
        is_channel_quiet && self.freeze.returned_at.is_none() && self.settling.is_quiet() && self.moving.is_quiet()
    }

    /// Returns how many messages went, once their acks have been sent.
    fn discard(&mut self, waiting: &mut WaitingStep, takes_leases: bool, now: Now) -> Option<usize> {
        if waiting.discarded.is_some() {
            return waiting.discarded;
        }
        // A standing consumer may have been sent more just before the broker's purge.
        if let Some(standing) = self.channel.standing().filter(|it| it.is_live() && waiting.counts_left > 0) {
            waiting.counts_left -= 1;
            standing.begin_round_trip();
            self.actions.push(Action::Ask(ChannelRequest::Count));
            return None;
        }
        waiting.discarded = Some(self.discard_fetched(takes_leases, now));
        self.send_frames(now);
        waiting.discarded.filter(|_| self.settling.is_quiet())
    }
}
