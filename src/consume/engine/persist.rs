//! Handing the leases that have grown old over to the [persisted](crate::consume::persisted) ones.
//!
//! A lease stays an ordinary one, and can be settled, until the journal and the broker both have its message. Only then
//! is it handed over and its delivery acked. Leases go in batches, one batch at a time.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use jiff::Timestamp;

use super::{Action, ChannelState, Engine, Now};
use crate::{
    broker::Delivery,
    consume::{Receipt, persisted::Claim},
};

const MAX_BATCH: usize = 1024;
const MAX_BATCH_BYTES: usize = 8 << 20;
/// The least time between two looks at all the leases.
const SWEEP_GAP: Duration = Duration::from_millis(20);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(1);

/// A lease that is to be persisted.
pub struct OldLease {
    pub receipt: Receipt,
    pub delivery: Arc<Delivery>,
    pub ends_at: Timestamp,
    pub extendable_until: Timestamp,
}

#[derive(Default)]
pub struct Persisting {
    pub is_allowed: bool,
    /// The size of the batch that is in progress.
    batch: Option<usize>,
    next_sweep: Option<Instant>,
    /// The gateway is stopping, so every lease is old enough.
    wants_all: bool,
    has_failed: bool,
}

impl Persisting {
    pub fn next_wake(&self) -> Option<Instant> {
        self.next_sweep.filter(|_| self.batch.is_none())
    }
}

impl Engine {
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
        (self.persisting.wants_all, self.persisting.has_failed) = (true, false);
        self.note_new_leases(now);
    }

    /// Whether no more leases will be persisted soon.
    pub fn has_persisted_all(&self) -> bool {
        let Persisting { is_allowed, batch, has_failed, .. } = self.persisting;
        batch.is_none() && (!is_allowed || has_failed || self.leases.len() == 0 || self.channel.is_ordered())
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
        let (mut old, young): (Vec<_>, Vec<_>) =
            self.leases.iter().partition(|(_, lease)| lease.item.leased_at + after <= now.instant);
        let next = young.iter().map(|(_, lease)| lease.item.leased_at + after).min();
        self.persisting.next_sweep = next.map(|at| at.max(now.instant + SWEEP_GAP));
        if old.is_empty() {
            return;
        }
        if !self.persisting.is_allowed {
            self.persisting.next_sweep = Some(now.instant + PAUSE_AFTER_FAILURE);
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
            let (ends_at, extendable_until) = (now.wall_time(lease.ends), now.wall_time(lease.ceiling));
            batch.push(OldLease { receipt, delivery: lease.item.delivery.clone(), ends_at, extendable_until });
        }
        self.persisting.batch = Some(batch.len());
        self.actions.push(Action::Persist(batch));
    }

    /// `receipts` are those of the batch that the journal and the broker have taken.
    pub(super) fn persisted(&mut self, receipts: &[Receipt], now: Now) {
        self.persisting.has_failed = self.persisting.batch.take() != Some(receipts.len());
        if self.persisting.has_failed {
            self.persisting.next_sweep = Some(now.instant + PAUSE_AFTER_FAILURE);
        }
        for &receipt in receipts {
            let Some((ends, held)) = self.leases.take(receipt) else { continue };
            let [lease, _bytes] = held.charge;
            self.ack_unleased(&held.delivery);
            self.actions.push(Action::HandOver { receipt, ends, claim: Claim { _lease: lease, _slot: held._slot } });
        }
    }
}
