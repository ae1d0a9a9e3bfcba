//! Moves the messages of a group that is stuck to the back of its ordered queue, where they keep their order.
//!
//! A quorum queue keeps on disk everything that came after its oldest message, acked or not. So once much has been acked
//! behind a group's first message, the group's messages are copied, each with a [rank](Moved). A copy replaces its original
//! only when it has *come back* through the window. It has then been delivered, so every later owner reads it while it
//! [recovers](super::window), and puts it ahead of the rest of its group.
//!
//! A copy that has never been delivered still has its original, or that has been settled. So it is dropped if it cannot
//! replace the original, provided that the shared log has its move. Otherwise a shovel may have brought it from another broker.

use super::{Engine, Now};
use crate::{
    broker::{Delivery, Moved, Tag},
    message::later,
};

/// How much may be acked behind a group before it moves.
pub const MAX_PINNED_BYTES: u64 = 16 << 20;
/// The same, as a multiple of the group's own size. It bounds what the copies add to the broker's writes.
const PINNED_FACTOR: u64 = 4;
/// A copy that expired in the queue would become a dead letter beside its original.
const LEAST_TIME_LEFT: std::time::Duration = std::time::Duration::from_secs(3600);
const MAX_GROUPS_AT_ONCE: usize = 64;
pub const MAX_UNREAD_MOVES: usize = 100_000;

#[derive(Default)]
pub struct Moving {
    /// For each group that is moving, the original whose copy is being sent.
    sending: Vec<Tag>,
    last_rank: i64,
    /// The window's acked bytes at which it next looks for such groups.
    next_look: u64,
}

impl Moving {
    pub fn is_quiet(&self) -> bool {
        self.sending.is_empty()
    }
}

impl Engine {
    pub(super) fn move_stuck_groups(&mut self, now: Now) {
        let acked = self.window.acked_bytes();
        let Some(most) = self.settings.move_after.filter(|_| acked >= self.moving.next_look) else { return };
        self.moving.next_look = acked + most / 4;
        let stuck = self.window.stuck_heads(most, PINNED_FACTOR);
        let room = MAX_GROUPS_AT_ONCE.saturating_sub(self.moving.sending.len());
        // The others follow as soon as there is room.
        if stuck.len() > room {
            self.moving.next_look = acked + 1;
        }
        stuck.into_iter().take(room).for_each(|tag| self.send_to_back(tag, now));
    }

    fn send_to_back(&mut self, tag: Tag, now: Now) {
        let Some(delivery) = self.window.begin_move(tag) else { return };
        let expires_at = delivery.expires_at(self.settings.policy.message_ttl);
        if !delivery.can_move()
            || self.unread_moves.len() >= MAX_UNREAD_MOVES
            || expires_at.is_some_and(|at| at < later(now.wall, LEAST_TIME_LEFT))
        {
            return;
        }
        self.moving.last_rank = now.wall.as_microsecond().max(self.moving.last_rank + 1);
        let number = self.moving.last_rank;
        let moved = delivery.moved().unwrap_or(Moved { rank: number });
        let copy = delivery.moved_copy(&self.settings.queue, moved, number).expiring(expires_at);
        self.moving.sending.push(tag);
        self.unread_moves.insert(number);
        self.actions.push(super::Action::RecordMove(number, true));
        self.window.expect_copy(tag, true);
        self.actions.push(super::Action::Move(tag, self.window.next_in_group(tag), copy.into()));
    }

    /// The copies of one group are sent one at a time, so that they arrive in order.
    pub(super) fn moved(&mut self, tag: Tag, next: Option<Tag>, confirmed: bool, now: Now) {
        self.moving.sending.retain(|other| *other != tag);
        if !confirmed {
            return self.window.expect_copy(tag, false);
        }
        if let Some(next) = next.filter(|_| !self.freeze.is_on() && self.closing_deadline.is_none()) {
            self.send_to_back(next, now);
        }
    }

    /// Call it when the queue has been purged.
    pub(super) fn forget_moves(&mut self) {
        self.window.expect_no_copies();
        self.actions.extend(self.unread_moves.drain().map(|number| super::Action::RecordMove(number, false)));
    }

    /// Returns the delivery unless it is a copy that has come for the first time.
    pub(super) fn replace_original(&mut self, delivery: Delivery, now: Now) -> Option<Delivery> {
        let Some(moved) = delivery.moved() else { return Some(delivery) };
        self.moving.last_rank = self.moving.last_rank.max(moved.rank);
        let known_move = delivery.move_number().filter(|number| self.unread_moves.remove(number));
        self.actions.extend(known_move.map(|number| super::Action::RecordMove(number, false)));
        if delivery.is_redelivered() {
            return Some(delivery);
        }
        let (copy, group) = (delivery.tag(), delivery.group(self.settings.policy.group_header.as_deref()));
        self.window.finish_recovery();
        if self.window.original_of(&delivery, group.as_deref()).is_none() {
            if known_move.is_none() {
                return Some(delivery);
            }
            self.window.note_needless_copy();
        }
        match self.window.replace(delivery, group, now.instant) {
            Some(replaced) => {
                if let Some(held) = replaced.receipt.and_then(|receipt| self.leases.item_mut(receipt)) {
                    held.delivery = replaced.copy;
                }
                self.ack_tag(replaced.original);
            }
            None => self.ack_tag(copy),
        }
        None
    }
}
