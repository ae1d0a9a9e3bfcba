//! The records of persisted leases by their receipts, and their counts. It is rebuilt at start.

use std::{
    collections::{BTreeMap, HashMap},
    hash::Hash,
    sync::Arc,
};

use parking_lot::Mutex;

use super::{Status, Time};
use crate::message::MessageId;

/// Only the journal's thread changes it.
#[derive(Clone, Default)]
pub struct LeaseIndex(Arc<Mutex<Index>>);

#[derive(Default)]
struct Index {
    ids: HashMap<u128, MessageId>,
    brokers: HashMap<String, Counts>,
}

#[derive(Default)]
struct Counts {
    own: usize,
    awaited_copies: usize,
    /// The open leases of other gateways, by queue and by holder.
    remote: HashMap<String, HashMap<MessageId, usize>>,
    /// The same, by queue and by the time at which they run out.
    remote_ends: HashMap<String, BTreeMap<Time, usize>>,
    /// Those that have ended, and whose messages have yet to be sent on, by queue.
    unsent: HashMap<String, usize>,
}

fn add<K: Eq + Hash>(counts: &mut HashMap<K, usize>, key: K, step: isize) {
    let count = counts.remove(&key).unwrap_or(0).saturating_add_signed(step);
    counts.extend((count > 0).then_some((key, count)));
}

impl LeaseIndex {
    /// Adds a record if `step` is 1, and removes it if `step` is -1.
    pub(super) fn count(&self, Status { id, metadata, progress }: &Status, step: isize) {
        let Some(lease) = &progress.lease else { return };
        let Index { ids, brokers } = &mut *self.0.lock();
        if let Ok(receipt) = u128::from_str_radix(&lease.receipt, 16) {
            // A receipt has several records if the first tries to persist its lease failed. The last one counts.
            match ids.get(&receipt) {
                known if step > 0 && known <= Some(id) => _ = ids.insert(receipt, *id),
                known if step < 0 && known == Some(id) => _ = ids.remove(&receipt),
                _ => {}
            }
        }
        let counts = brokers.entry(metadata.broker.clone()).or_default();
        match progress.holder.zip(metadata.queue.as_ref()) {
            Some((holder, queue)) if lease.ended_by.is_none() => {
                let holders = counts.remote.entry(queue.clone()).or_default();
                add(holders, holder.get(), step);
                if holders.is_empty() {
                    counts.remote.remove(queue);
                    counts.remote_ends.remove(queue);
                } else {
                    let ends = counts.remote_ends.entry(queue.clone()).or_default();
                    let count = ends.remove(&lease.ends_at).unwrap_or(0).saturating_add_signed(step);
                    ends.extend((count > 0).then_some((lease.ends_at, count)));
                }
            }
            Some((_, queue)) if !lease.is_finished() => add(&mut counts.unsent, queue.clone(), step),
            Some(_) => {}
            None => {
                let is_awaited = lease.is_finished() && !lease.is_copy_dropped;
                counts.own = counts.own.saturating_add_signed(step);
                counts.awaited_copies = counts.awaited_copies.saturating_add_signed(step * isize::from(is_awaited));
            }
        }
    }

    fn read<T: Default>(&self, broker: &str, read: impl FnOnce(&Counts) -> T) -> T {
        self.0.lock().brokers.get(broker).map(read).unwrap_or_default()
    }

    pub fn id_of(&self, receipt: u128) -> Option<MessageId> {
        self.0.lock().ids.get(&receipt).copied()
    }

    /// How many records of its own leases the journal has, open or ended.
    pub fn own(&self, broker: &str) -> usize {
        self.read(broker, |counts| counts.own)
    }

    /// How many of those have ended, and have a copy in the broker that has yet to be dropped.
    pub fn awaited_copies(&self, broker: &str) -> usize {
        self.read(broker, |counts| counts.awaited_copies)
    }

    /// How many of a queue's messages wait for an absent holder's copy, after another gateway has taken their settlement.
    pub fn unsent(&self, broker: &str, queue: &str) -> usize {
        self.read(broker, |counts| counts.unsent.get(queue).copied().unwrap_or(0))
    }

    /// How many open leases on a queue the other gateways have that last beyond `time`. A holder that is away ends none.
    pub fn remote_beyond(&self, broker: &str, queue: &str, time: Time) -> usize {
        self.read(broker, |counts| Some(counts.remote_ends.get(queue)?.range(time..).map(|(_, count)| count).sum()))
            .unwrap_or(0)
    }

    /// How many open leases on a queue the other gateways have, by holder.
    pub fn remote(&self, broker: &str, queue: &str) -> HashMap<MessageId, usize> {
        self.read(broker, |counts| counts.remote.get(queue).cloned().unwrap_or_default())
    }
}
