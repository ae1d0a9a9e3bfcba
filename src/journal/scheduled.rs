//! How many messages are scheduled or retrying for each queue. The totals are rewritten with every flush, so these counts have a
//! tree of their own, in which only those that changed are written.

use std::{
    collections::{BTreeMap, BTreeSet},
    io, mem,
};

use super::{
    State, Status,
    disk::{Disk, Tree, damaged},
    record::count_key,
};

/// The messages of one queue that wait in the broker.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Waiting {
    pub scheduled: u64,
    pub retrying: u64,
}

#[derive(Default)]
pub struct ScheduledCounts {
    counts: BTreeMap<String, Waiting>,
    changed: BTreeSet<String>,
}

impl ScheduledCounts {
    /// Takes in one entry of the tree.
    pub fn load(&mut self, key: &[u8], value: &[u8]) -> io::Result<()> {
        let (scheduled, retrying) = match value.as_chunks() {
            ([scheduled], []) => (u64::from_be_bytes(*scheduled), 0),
            ([scheduled, retrying], []) => (u64::from_be_bytes(*scheduled), u64::from_be_bytes(*retrying)),
            _ => return Err(damaged("a count has the wrong length")),
        };
        self.counts.insert(String::from_utf8(key.into()).map_err(damaged)?, Waiting { scheduled, retrying });
        Ok(())
    }

    /// Adds a message if `sign` is 1, and subtracts it if `sign` is -1.
    pub fn count(&mut self, status: &Status, sign: i64) {
        if let (Some(queue), state @ (State::Scheduled | State::Retrying)) = (&status.metadata.queue, status.state()) {
            let key = count_key(&status.metadata.broker, queue);
            let Waiting { scheduled, retrying } = self.counts.entry(key.clone()).or_default();
            let count = if state == State::Scheduled { scheduled } else { retrying };
            *count = count.saturating_add_signed(sign);
            self.changed.insert(key);
        }
    }

    pub fn write(&mut self, disk: &mut impl Disk) -> io::Result<()> {
        for key in mem::take(&mut self.changed) {
            match self.counts[&key] {
                Waiting { scheduled: 0, retrying: 0 } => {
                    self.counts.remove(&key);
                    disk.remove(Tree::Counts, key.as_bytes())?;
                }
                Waiting { scheduled, retrying } => {
                    let counts = [scheduled.to_be_bytes(), retrying.to_be_bytes()];
                    disk.insert(Tree::Counts, key.as_bytes(), counts[..1 + usize::from(retrying > 0)].as_flattened())?;
                }
            }
        }
        Ok(())
    }

    /// The counts of one queue of a broker, or of all its queues, by name.
    pub fn of(&self, broker: &str, queue: Option<&str>) -> BTreeMap<String, Waiting> {
        let prefix = count_key(broker, "");
        let from = self.counts.range(count_key(broker, queue.unwrap_or_default())..);
        let counts = from.map_while(|(key, count)| Some((key.strip_prefix(&prefix)?, *count)));
        counts.take_while(|(name, _)| queue.is_none_or(|it| it == *name)).map(|(name, it)| (name.into(), it)).collect()
    }
}
