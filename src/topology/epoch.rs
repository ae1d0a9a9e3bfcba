//! Tells a queue's present messages from those that a full purge or a deletion has taken.
//!
//! Each of those two raises the queue's *epoch*. Whatever keeps one of its messages outside the queue, as a wait queue and a
//! persisted lease do, records the epoch. The message exists only until a later one begins.

/// The catalog's versions at a queue's last full purge and at its last deletion. They are 0 if there was none.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Epoch {
    pub purged: u64,
    pub deleted: u64,
}

impl Epoch {
    /// What a gateway records while it may have missed a purge. It outlasts every epoch, so that no new message is dropped.
    pub const UNKNOWN: u64 = i64::MAX as u64;

    pub fn number(self) -> u64 {
        self.purged.max(self.deleted).min(Self::UNKNOWN)
    }

    /// Whether a message that has recorded `number` is gone.
    pub fn has_taken(self, number: u64) -> bool {
        number < self.number()
    }
}
