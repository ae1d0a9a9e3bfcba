//! The order of the grouped messages that the broker does not have yet. It is rebuilt at start.
//!
//! Of the messages of one group and destination, only the first may be sent. Two in flight at once could not keep their
//! order, because the broker can refuse the first and take the second. One that only some queues of its exchange have
//! refused goes on among the [`OwedMessages`].

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::{Metadata, State, Status, keys, owed::OwedMessages};
use crate::message::{
    MessageId, QueueName,
    group::{self, Bucket},
};

#[derive(Default)]
pub struct Groups {
    /// No group is empty.
    unsent: BTreeMap<keys::Digest, VecDeque<MessageId>>,
    pub owed: OwedMessages,
    /// How many groups each bucket has in `unsent` and in `owed`.
    buckets: BTreeMap<Bucket, usize>,
    /// The parked messages, each with its group and its broker.
    parked: BTreeMap<MessageId, (keys::Digest, String)>,
    /// The buckets whose groups have earlier messages with another replica.
    held: BTreeSet<Bucket>,
    /// The messages that have become the first of their groups.
    pub unblocked: Vec<MessageId>,
}

/// Identifies a group together with its destination.
fn digest(Metadata { broker, queue, exchange, group, .. }: &Metadata) -> keys::Digest {
    let [queue, exchange, group] = [queue, exchange, group].map(|text| text.as_deref().unwrap_or_default());
    digest_of(broker, queue, exchange, group)
}

pub(super) fn digest_of(broker: &str, queue: &str, exchange: &str, group: &str) -> keys::Digest {
    keys::hash(&[broker, queue, exchange, group].map(str::as_bytes))
}

impl Status {
    /// Whether it has a group, and the broker has yet to confirm it for the first time.
    pub fn holds_up_its_group(&self) -> bool {
        let is_unsent = matches!(self.state(), State::Pending | State::Parked) && self.progress.confirmed_at.is_none();
        self.metadata.group.is_some() && is_unsent && !self.is_remote()
    }
}

impl Groups {
    /// Call it for every change of a status.
    pub fn update(&mut self, old: Option<&Status>, new: Option<&Status>) {
        let [old, new] = [old, new].map(|status| status.filter(|status| status.holds_up_its_group()));
        match (old, new) {
            (None, Some(new)) => self.add(new),
            (Some(old), None) => {
                self.remove(old);
                self.owe(old, &[]);
            }
            _ => {}
        }
        old.map(|old| self.parked.remove(&old.id));
        if let Some(Status { id, metadata, .. }) = new.filter(|new| new.state() == State::Parked) {
            self.parked.insert(*id, (digest(metadata), metadata.broker.clone()));
        }
    }

    /// Call it when a message is owed to only these queues of its exchange.
    pub fn owe(&mut self, status: &Status, queues: &[QueueName]) {
        if !status.holds_up_its_group() || (queues.is_empty() && self.owed.is_empty()) {
            return;
        }
        let key = digest(&status.metadata);
        let was_owing = self.owed.has_group(&key);
        let advance = self.owed.set(key, status.id, queues);
        if was_owing != self.owed.has_group(&key) {
            self.count_group(&status.metadata, !was_owing);
        }
        if !queues.is_empty() {
            self.remove(status);
        }
        self.unblocked.extend(advance.firsts);
        if advance.has_emptied_a_line {
            self.unblocked.extend(self.unsent.get(&key).and_then(VecDeque::front));
        }
    }

    fn add(&mut self, Status { id, metadata, .. }: &Status) {
        let ids = self.unsent.entry(digest(metadata)).or_default();
        ids.insert(ids.partition_point(|earlier| earlier < id), *id);
        if ids.len() == 1 {
            self.count_group(metadata, true);
        }
    }

    fn remove(&mut self, Status { id, metadata, .. }: &Status) {
        let key = digest(metadata);
        let Some(ids) = self.unsent.get_mut(&key) else { return };
        let Ok(index) = ids.binary_search(id) else { return };
        ids.remove(index);
        self.unblocked.extend(ids.front().filter(|_| index == 0));
        if ids.is_empty() {
            self.unsent.remove(&key);
            self.count_group(metadata, false);
        }
    }

    fn count_group(&mut self, metadata: &Metadata, is_new: bool) {
        let bucket = group::bucket(metadata.group.as_deref().unwrap_or_default());
        match self.buckets.entry(bucket).or_default() {
            count if is_new => *count += 1,
            count @ 2.. => *count -= 1,
            _ => _ = self.buckets.remove(&bucket),
        }
    }

    /// Whether a new message would have to wait for another.
    pub fn has_unsent(&self, metadata: &Metadata) -> bool {
        metadata.group.is_some() && (self.unsent.contains_key(&digest(metadata)) || self.is_held(metadata))
    }

    /// Whether an earlier message of its group has to be sent first.
    pub fn blocks(&self, status: &Status) -> bool {
        if !status.holds_up_its_group() {
            return false;
        }
        if self.is_held(&status.metadata) {
            return true;
        }
        let key = digest(&status.metadata);
        let is_first_unsent = self.unsent.get(&key).and_then(VecDeque::front) == Some(&status.id);
        !is_first_unsent && self.owed.followers(&key, status.id).is_none()
    }

    pub fn is_held(&self, metadata: &Metadata) -> bool {
        !self.held.is_empty()
            && metadata.group.as_deref().is_some_and(|group| self.held.contains(&group::bucket(group)))
    }

    pub fn hold(&mut self, buckets: BTreeSet<Bucket>) {
        if !self.held.is_subset(&buckets) {
            self.unblocked.extend(self.unsent.values().filter_map(VecDeque::front).copied().chain(self.owed.firsts()));
        }
        self.held = buckets;
    }

    pub fn buckets(&self) -> BTreeSet<Bucket> {
        self.buckets.keys().copied().collect()
    }

    /// For each broker, how many messages wait behind a parked one.
    pub fn behind_parked(&self) -> BTreeMap<String, usize> {
        let mut counts = BTreeMap::<String, usize>::new();
        for (id, (digest, broker)) in &self.parked {
            let unsent = self.unsent.get(digest).filter(|ids| ids[0] == *id).map(|ids| ids.len() - 1);
            if let Some(followers @ 1..) = unsent.or_else(|| self.owed.followers(digest, *id)) {
                *counts.entry(broker.clone()).or_default() += followers;
            }
        }
        counts
    }
}
