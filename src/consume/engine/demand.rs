//! The pulls that are waiting on one queue, oldest first.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Instant,
};

use super::RequestId;
use crate::consume::{Pull, PullKind, subscription::Slots};

/// The most that one round of fetching tries to satisfy.
const MAX_MESSAGES: usize = 4096;
const MAX_BYTES: usize = 32 << 20;

pub struct WaitingPull {
    pub pull: Pull,
    pub slots: Option<Slots>,
    /// When its `wait` ends. From then on it is *due*, and is answered even if the queue is empty.
    pub deadline: Instant,
    /// When its caller began to wait.
    pub since: Instant,
    /// What its caller asked for. The queue's limits may lower `pull.max`.
    pub asked: usize,
}

impl WaitingPull {
    pub fn new(pull: Pull, slots: Option<Slots>, now: Instant) -> Self {
        let since = now.checked_sub(pull.waited).unwrap_or(now);
        Self { pull, slots, deadline: now + pull.wait, since, asked: pull.max }
    }

    #[must_use]
    pub fn for_at_most(self, most: usize) -> Self {
        Self { pull: Pull { max: self.asked.min(most), ..self.pull }, ..self }
    }

    fn leases(&self) -> usize {
        if self.pull.leases_any() { self.pull.max } else { 0 }
    }
}

#[derive(Default)]
pub struct Demand {
    pulls: BTreeMap<RequestId, WaitingPull>,
    deadlines: BTreeSet<(Instant, RequestId)>,
    looks: usize,
    leases: usize,
}

impl Demand {
    pub fn is_empty(&self) -> bool {
        self.pulls.is_empty()
    }

    pub fn len(&self) -> usize {
        self.pulls.len()
    }

    /// Whether any of them only has the queue read.
    pub fn has_looks(&self) -> bool {
        self.looks > 0
    }

    pub fn has_pulls(&self) -> bool {
        self.pulls.len() > self.looks
    }

    /// The most leases that they could take together.
    pub fn leases(&self) -> usize {
        self.leases
    }

    pub fn add(&mut self, id: RequestId, pull: WaitingPull) {
        self.deadlines.insert((pull.deadline, id));
        self.looks += usize::from(pull.pull.kind == PullKind::Look);
        self.leases += pull.leases();
        self.pulls.insert(id, pull);
    }

    pub fn remove(&mut self, id: RequestId) -> Option<WaitingPull> {
        let pull = self.pulls.remove(&id)?;
        self.deadlines.remove(&(pull.deadline, id));
        self.looks -= usize::from(pull.pull.kind == PullKind::Look);
        self.leases -= pull.leases();
        Some(pull)
    }

    pub fn newest(&self) -> Option<RequestId> {
        self.pulls.last_key_value().map(|(id, _)| *id)
    }

    /// Removes the oldest, if its id is at most `last`.
    pub fn pop(&mut self, last: RequestId) -> Option<(RequestId, WaitingPull)> {
        let id = *self.pulls.range(..=last).next()?.0;
        Some((id, self.remove(id)?))
    }

    /// Removes the one whose caller has waited longest. A replica forwards a long poll in parts, so that can be a new one.
    pub fn pop_longest_waiting(&mut self) -> Option<(RequestId, WaitingPull)> {
        let id = *self.pulls.iter().min_by_key(|(_, waiting)| waiting.since)?.0;
        Some((id, self.remove(id)?))
    }

    pub fn iter(&self) -> impl Iterator<Item = (RequestId, &Pull)> {
        self.pulls.iter().map(|(id, waiting)| (*id, &waiting.pull))
    }

    pub fn due(&self, now: Instant) -> impl Iterator<Item = RequestId> {
        self.deadlines.range(..=(now, RequestId::MAX)).map(|(_, id)| *id)
    }

    /// When the next pull that is not yet due will be.
    pub fn next_deadline(&self, now: Instant) -> Option<Instant> {
        self.deadlines.range((now, RequestId::MAX)..).next().map(|(deadline, _)| *deadline)
    }

    /// How many messages, and how many bytes, the pulls up to `last` want.
    pub fn total(&self, last: RequestId) -> (usize, usize) {
        self.pulls.range(..=last).take(MAX_MESSAGES).fold((0, 0), |(messages, bytes), (_, WaitingPull { pull, .. })| {
            (MAX_MESSAGES.max(pull.max).min(messages + pull.max), MAX_BYTES.min(bytes + pull.max_bytes))
        })
    }
}
