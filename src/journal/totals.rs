//! The journal's totals. They are written with every flush, so that opening reads no messages.
//! These types are the stored record itself, so their tags are part of the disk format.

use std::collections::BTreeMap;

use super::{State, Status, Time, deadline::CANCELLATIONS_KEPT_FOR, disk::Tree, record::status_bytes};
use crate::message::MessageId;

/// What a status takes on disk beyond its own bytes: its key, its timer and its idempotency key's digest.
const STATUS_OVERHEAD: u64 = 96;

#[derive(Clone, PartialEq, prost::Message)]
pub struct Totals {
    #[prost(bytes = "vec", tag = "1")]
    pub(super) last_id: Vec<u8>,
    #[prost(uint64, tag = "2")]
    pub flushes: u64,
    /// The id to which consumers address tracking reports, then the ids of the journals imported into this one.
    #[prost(bytes = "vec", repeated, tag = "3")]
    pub(super) origins: Vec<Vec<u8>>,
    /// The bytes of unfinished messages that are not tracked.
    #[prost(uint64, tag = "4")]
    pub message_bytes: u64,
    /// The bytes of unfinished messages that are tracked.
    #[prost(uint64, tag = "5")]
    pub retained_bytes: u64,
    /// The bytes of the statuses of finished messages.
    #[prost(uint64, tag = "6")]
    pub history_bytes: u64,
    #[prost(btree_map = "string, message", tag = "7")]
    pub brokers: BTreeMap<String, Counts>,
    /// By token name.
    #[prost(btree_map = "string, message", tag = "8")]
    pub owners: BTreeMap<String, TokenUsage>,
    /// The messages that have a group, and that the broker has yet to confirm.
    #[prost(uint64, tag = "9")]
    pub(super) unsent_in_groups: u64,
    /// The bytes of scheduled messages that are not tracked. They are not part of `message_bytes`.
    #[prost(uint64, tag = "10")]
    pub scheduled_bytes: u64,
    /// The bytes of remote records. Their holders' limits bound them, so they count against none here.
    #[prost(uint64, tag = "11")]
    pub remote_bytes: u64,
    /// When it last stored its place in a shared log, which it does at least hourly.
    #[prost(message, optional, tag = "12")]
    pub(super) running_at: Option<Time>,
    /// When it last returned from a long absence.
    #[prost(message, optional, tag = "13")]
    pub(super) returned_at: Option<Time>,
    /// The messages that an AWS SDK has sent, and that the broker has yet to confirm.
    #[prost(uint64, tag = "14")]
    pub(super) unsent_invocations: u64,
}

#[derive(Clone, Copy, PartialEq, prost::Message)]
pub struct Counts {
    #[prost(uint64, tag = "1")]
    pub pending: u64,
    #[prost(uint64, tag = "2")]
    pub parked: u64,
    /// Confirmed, with a retained copy.
    #[prost(uint64, tag = "3")]
    pub tracked: u64,
    #[prost(uint64, tag = "4")]
    pub overdue: u64,
    #[prost(uint64, tag = "5")]
    pub finished: u64,
    #[prost(uint64, tag = "6")]
    pub scheduled: u64,
    /// Cancelled, and perhaps still in a wait queue. Remote records are among them.
    #[prost(uint64, tag = "7")]
    pub cancellations: u64,
    /// The records of persisted leases, open or ended.
    #[prost(uint64, tag = "8")]
    pub leases: u64,
    /// The other remote records.
    #[prost(uint64, tag = "9")]
    pub remote: u64,
    /// How many of those are of messages in their backoff.
    #[prost(uint64, tag = "10")]
    pub retrying: u64,
}

#[derive(Clone, Copy, PartialEq, prost::Message)]
pub struct TokenUsage {
    #[prost(uint64, tag = "1")]
    pub message_bytes: u64,
    #[prost(uint64, tag = "2")]
    pub retained_bytes: u64,
    #[prost(uint64, tag = "3")]
    pub keys: u64,
    #[prost(uint64, tag = "4")]
    pub scheduled_bytes: u64,
    #[prost(uint64, tag = "5")]
    pub cancellations: u64,
}

fn entry<'a, T: Default>(map: &'a mut BTreeMap<String, T>, name: &str) -> &'a mut T {
    if !map.contains_key(name) {
        map.insert(name.into(), T::default());
    }
    map.get_mut(name).expect("it was just inserted")
}

impl Counts {
    /// The messages that would be stranded if this journal were never opened again.
    pub fn held(&self) -> u64 {
        self.pending + self.parked + self.tracked + self.overdue
    }
}

impl Totals {
    /// What counts against `journal.max_size`.
    pub fn bytes(&self) -> u64 {
        self.message_bytes + self.history_bytes
    }

    pub fn keys(&self) -> u64 {
        self.owners.values().map(|holdings| holdings.keys).sum()
    }

    pub fn records(&self) -> u64 {
        self.brokers
            .values()
            .map(|counts| {
                counts.held()
                    + counts.finished
                    + counts.scheduled
                    + counts.cancellations
                    + counts.leases
                    + counts.remote
            })
            .sum()
    }

    pub fn origins(&self) -> Vec<MessageId> {
        self.origins.iter().filter_map(|bytes| MessageId::from_bytes(bytes)).collect()
    }

    /// Adds a message to the totals if `sign` is 1, and subtracts it if `sign` is -1.
    pub(super) fn count(&mut self, status: &Status, sign: i64) {
        let add = |total: &mut u64, amount: u64| *total = total.saturating_add_signed(sign * amount.cast_signed());
        let metadata = &status.metadata;
        let (counts, owner) = (entry(&mut self.brokers, &metadata.broker), entry(&mut self.owners, &metadata.owner));
        add(&mut self.unsent_in_groups, status.holds_up_its_group().into());
        add(&mut owner.keys, status.has_key().into());
        add(&mut counts.retrying, (status.state() == State::Retrying).into());
        add(&mut self.unsent_invocations, status.unsent_invocation().is_some().into());
        let count = match status.tree() {
            Tree::Cancelled => &mut counts.cancellations,
            _ if status.is_remote() => &mut counts.remote,
            Tree::Untried | Tree::Retrying => &mut counts.pending,
            Tree::Parked => &mut counts.parked,
            Tree::Tracked => &mut counts.tracked,
            Tree::Overdue => &mut counts.overdue,
            Tree::Scheduled => &mut counts.scheduled,
            Tree::Leases => &mut counts.leases,
            _ => &mut counts.finished,
        };
        add(count, 1);
        add(&mut owner.cancellations, (status.tree() == Tree::Cancelled).into());
        let totals = match metadata.track_ms {
            _ if status.is_remote() => {
                let headers = metadata.weight.saturating_sub(metadata.body_bytes);
                let headers = if status.tree() == Tree::Scheduled { headers.into() } else { 0 };
                return add(&mut self.remote_bytes, status_bytes(status) + headers + STATUS_OVERHEAD);
            }
            _ if !status.is_held() => return add(&mut self.history_bytes, status_bytes(status) + STATUS_OVERHEAD),
            Some(_) => [&mut self.retained_bytes, &mut owner.retained_bytes],
            None if status.tree() == Tree::Scheduled => [&mut self.scheduled_bytes, &mut owner.scheduled_bytes],
            None => [&mut self.message_bytes, &mut owner.message_bytes],
        };
        totals.into_iter().for_each(|total| add(total, metadata.weight.into()));
    }

    pub(super) fn note_running(&mut self, now: Time) {
        if self.running_at.replace(now).is_some_and(|last| last.plus(CANCELLATIONS_KEPT_FOR) < now) {
            self.returned_at = Some(now);
        }
    }

    pub(super) fn prune(&mut self) {
        self.brokers.retain(|_, counts| *counts != Counts::default());
        self.owners.retain(|_, holdings| *holdings != TokenUsage::default());
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::journal::record::{decode, encode};

    /// Every field is named, so a new one cannot reach the disk without a change here.
    #[test]
    fn the_totals_keep_the_bytes_of_format_1() {
        let totals = Totals {
            running_at: None,
            returned_at: None,
            unsent_invocations: 0,
            remote_bytes: 0,
            scheduled_bytes: 0,
            last_id: vec![1],
            flushes: 2,
            origins: vec![vec![3]],
            message_bytes: 4,
            retained_bytes: 5,
            history_bytes: 6,
            brokers: [(
                "b".into(),
                Counts { pending: 7, parked: 8, tracked: 9, overdue: 10, finished: 11, ..Counts::default() },
            )]
            .into(),
            owners: [(
                "t".into(),
                TokenUsage { message_bytes: 12, retained_bytes: 13, keys: 14, ..TokenUsage::default() },
            )]
            .into(),
            unsent_in_groups: 15,
        };
        let own: &[u8] = &[1, 0x0a, 1, 1, 0x10, 2, 0x1a, 1, 3, 0x20, 4, 0x28, 5, 0x30, 6];
        let brokers: &[u8] = &[0x3a, 15, 0x0a, 1, b'b', 0x12, 10, 0x08, 7, 0x10, 8, 0x18, 9, 0x20, 10, 0x28, 11];
        let owners: &[u8] = &[0x42, 11, 0x0a, 1, b't', 0x12, 6, 0x08, 12, 0x10, 13, 0x18, 14];
        let stored = [own, brokers, owners, &[0x48, 15]].concat();
        assert_eq!(encode(&totals), stored);
        assert_eq!(decode::<Totals>(&stored).unwrap(), totals);
    }
}
