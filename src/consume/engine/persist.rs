//! Handing the leases that have grown old over to the [persisted](crate::consume::persisted) ones.
//!
//! A lease stays an ordinary one, and can be settled, until the journal and the broker both have its message. Only then
//! is it handed over and its delivery acked. Leases go in batches, one batch at a time.

use std::{
    collections::{HashMap, HashSet},
    time::{Duration, Instant},
};

use super::{Action, ChannelState, Engine, Now, settle::Held};
use crate::{
    consume::{PullKind, Receipt, budget::Claim, lease::OpenLease},
    topology::LeaseRules,
};

const MAX_BATCH: usize = 1024;
const MAX_BATCH_BYTES: usize = 8 << 20;
/// The least time between two looks at all the leases.
const SWEEP_GAP: Duration = Duration::from_millis(20);
/// The pause before another try at a lease grows with its age, between these.
const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

impl OpenLease {
    pub(super) fn of(receipt: Receipt, lease: &super::leases::Lease<super::Held>, now: Now) -> Self {
        let (ends_at, extendable_until) = (now.wall_time(lease.ends), now.wall_time(lease.ceiling));
        let (delivery, age) = (lease.item.delivery.clone(), now.instant - lease.item.leased_at);
        let (began_at, attempt, failures) =
            (now.wall.checked_sub(age).unwrap_or(now.wall), delivery.attempt(), delivery.failures());
        Self { receipt, delivery, began_at, attempt, failures, ends_at, extendable_until }
    }
}

#[derive(Default)]
pub struct Persisting {
    pub is_allowed: bool,
    pub is_hindered: bool,
    /// The batch that is in progress.
    batch: Option<Vec<Receipt>>,
    /// When to try again at each lease that could not be persisted.
    retries: HashMap<Receipt, Instant>,
    next_sweep: Option<Instant>,
    /// The gateway is stopping, so every lease is old enough.
    wants_all: bool,
}

impl Persisting {
    pub fn next_wake(&self) -> Option<Instant> {
        self.next_sweep.filter(|_| self.batch.is_none())
    }
}

impl Engine {
    pub(super) fn may_persist(&self) -> bool {
        let rules = LeaseRules { longest: self.settings.longest_lease, persists: self.persisting.is_allowed };
        rules.allows_persisting(self.channel.is_ordered(), self.channel.traits().and_then(|traits| traits.expiry))
    }

    /// Whether a new lease is unlikely to be persisted, because of the gateway's state or by the queue's other leases.
    pub(super) fn expects_failure_to_persist(&self, now: Instant) -> bool {
        self.persisting.is_hindered || self.persisting.retries.keys().any(|it| self.leases.get(*it, now).is_some())
    }

    /// How long a lease has left at most, if persisting it has failed so far or is about to.
    pub(super) fn time_left_unpersisted(&self, receipt: Receipt, now: Instant) -> Option<Duration> {
        let is_failing = self.persisting.is_hindered || self.persisting.retries.contains_key(&receipt);
        let held =
            self.leases.get(receipt, now).filter(|_| is_failing && self.longest_hold() < self.longest_lease())?;
        Some((held.leased_at + self.longest_hold()).saturating_duration_since(now))
    }

    fn persist_after(&self) -> Duration {
        if self.persisting.wants_all {
            Duration::ZERO
        } else {
            self.settings.persist_after.min(self.longest_hold() / 2)
        }
    }

    pub(super) fn note_new_leases(&mut self, now: Now) {
        let at = now.instant + self.persist_after();
        self.persisting.next_sweep = self.persisting.next_sweep.into_iter().chain([at]).min();
    }

    pub(super) fn persist_all(&mut self, now: Now) {
        self.persisting.wants_all = true;
        self.persisting.retries.clear();
        self.note_new_leases(now);
    }

    /// Whether no more leases will be persisted soon.
    pub fn has_persisted_all(&self) -> bool {
        let Persisting { batch, retries, .. } = &self.persisting;
        let has_tried_all = || {
            self.leases
                .iter()
                .all(|(receipt, lease)| lease.item.kind == PullKind::Push || retries.contains_key(&receipt))
        };
        batch.is_none() && (!self.may_persist() || has_tried_all())
    }

    pub(super) fn persist_old_leases(&mut self, now: Now) {
        if self.persisting.next_wake().is_none_or(|at| at > now.instant) {
            return;
        }
        self.persisting.next_sweep = None;
        if !matches!(self.channel, ChannelState::Open(_)) {
            return;
        }
        // One that could not be persisted in time must end before the broker closes the channel over it.
        let (after, longest_hold) = (self.persist_after(), self.longest_hold());
        self.leases.end_where(now.instant, |held| held.leased_at + longest_hold < now.instant);
        self.expire_leases(now);
        let retries = &mut self.persisting.retries;
        retries.retain(|receipt, _| self.leases.get(*receipt, now.instant).is_some());
        let turn = |receipt: &Receipt, held: &Held| retries.get(receipt).copied().unwrap_or(held.leased_at + after);
        let (mut old, young): (Vec<_>, Vec<_>) = self
            .leases
            .iter()
            .filter(|(_, lease)| lease.item.kind != PullKind::Push)
            .partition(|(it, lease)| turn(it, &lease.item) <= now.instant);
        let next = young.iter().map(|(it, lease)| turn(it, &lease.item).min(lease.item.leased_at + longest_hold)).min();
        self.persisting.next_sweep = next.map(|at| at.max(now.instant + SWEEP_GAP));
        if old.is_empty() {
            return;
        }
        if !self.may_persist() {
            self.persisting.next_sweep = Some(now.instant + SHORTEST_PAUSE);
            return;
        }
        old.sort_by_key(|(_, lease)| lease.item.delivery.tag());
        let (mut batch, mut bytes) = (Vec::new(), 0);
        for (receipt, lease) in old {
            if batch.len() == MAX_BATCH || bytes >= MAX_BATCH_BYTES {
                self.persisting.next_sweep = Some(now.instant);
                break;
            }
            bytes += lease.item.delivery.weight();
            batch.push(OpenLease::of(receipt, lease, now));
        }
        self.persisting.batch = Some(batch.iter().map(|lease| lease.receipt).collect());
        self.actions.push(Action::Persist(batch));
    }

    /// `receipts` are those of the batch that the journal and the broker have taken.
    pub(super) fn persisted(&mut self, receipts: &[Receipt], now: Now) {
        let taken: HashSet<&Receipt> = receipts.iter().collect();
        for receipt in self.persisting.batch.take().into_iter().flatten().filter(|receipt| !taken.contains(receipt)) {
            let Some(held) = self.leases.get(receipt, now.instant) else { continue };
            let at = now.instant + ((now.instant - held.leased_at) / 10).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
            self.persisting.retries.insert(receipt, at);
            self.persisting.next_sweep =
                self.persisting.next_sweep.into_iter().chain([now.instant + SHORTEST_PAUSE]).min();
        }
        for &receipt in receipts {
            let Some((ends, held)) = self.leases.take(receipt) else { continue };
            let [lease, _bytes] = held.charge;
            self.ack_unleased(&held.delivery);
            self.actions.push(Action::HandOver { receipt, ends, claim: Claim { _lease: lease, _slot: held._slot } });
        }
    }
}
