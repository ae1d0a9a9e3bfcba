//! Drops the fetched messages that exist no more, before any is leased: by their retention, or by a late delete.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use super::{Engine, Now};
use crate::{
    broker::Delivery,
    journal::LateSettlement,
    message::{later, until},
};

/// A copy that waits cannot be recalled, and a later request may shorten the time. The message is hidden again if need be.
const LONGEST_HIDING: Duration = Duration::from_secs(60);

impl Engine {
    /// When its queue's `retention` ends for it.
    pub(super) fn retained_until(&self, delivery: &Delivery, now: Now) -> Option<Instant> {
        let policy = &self.settings.policy;
        // An ordered queue's messages spend its delay in the window.
        let retention = policy.retention? + policy.delay.filter(|_| policy.is_ordered).unwrap_or_default();
        let end = later(delivery.retained_since()?, retention);
        Some(now.instant + until(end, now.wall))
    }

    pub(super) fn is_past_retention(&self, delivery: &Delivery, now: Now) -> bool {
        self.retained_until(delivery, now).is_some_and(|end| end <= now.instant)
    }

    /// Takes from the buffer what no pull may get.
    pub(super) fn drop_gone(&mut self, now: Now) {
        let has_late = self.settings.late.has_any(&self.settings.queue);
        if !has_late && self.settings.policy.retention.is_none() {
            return;
        }
        for (arrived_at, delivery) in std::mem::take(&mut self.buffer) {
            match has_late.then(|| self.settings.late.of(&self.settings.queue, &delivery, now.wall)).flatten() {
                _ if self.is_past_retention(&delivery, now) => self.drop_past_retention(&delivery),
                Some(late) => self.carry_out(late, &delivery, now),
                None => self.buffer.push_back((arrived_at, delivery)),
            }
        }
    }

    pub(super) fn drop_past_retention(&mut self, delivery: &Delivery) {
        self.stats.past_retention += 1;
        self.dropped_in_a_row += 1;
        self.window.begin_ending(delivery.tag());
        self.ack_unleased(delivery);
    }

    fn carry_out(&mut self, late: LateSettlement, delivery: &Arc<Delivery>, now: Now) {
        match late.hidden_until {
            Some(until) => self.hide(delivery, until.get().min(later(now.wall, LONGEST_HIDING)), now),
            None => {
                self.dropped_in_a_row += 1;
                self.ack_as_consumed(delivery);
                self.actions.push(super::Action::RecordLate(LateSettlement { is_done: true, ..late }));
            }
        }
    }
}
