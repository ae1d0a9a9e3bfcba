//! How many messages are scheduled for each queue. The totals are rewritten with every flush, so these counts have a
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

#[derive(Default)]
pub struct ScheduledCounts {
    counts: BTreeMap<String, u64>,
    changed: BTreeSet<String>,
}

impl ScheduledCounts {
    /// Takes in one entry of the tree.
    pub fn load(&mut self, key: &[u8], value: &[u8]) -> io::Result<()> {
        let count = value.try_into().map(u64::from_be_bytes).map_err(damaged)?;
        self.counts.insert(String::from_utf8(key.into()).map_err(damaged)?, count);
        Ok(())
    }

    /// Adds a message if `sign` is 1, and subtracts it if `sign` is -1.
    pub fn count(&mut self, status: &Status, sign: i64) {
        if let Some(queue) = status.metadata.queue.as_ref().filter(|_| status.state() == State::Scheduled) {
            let key = count_key(&status.metadata.broker, queue);
            let count = self.counts.entry(key.clone()).or_default();
            *count = count.saturating_add_signed(sign);
            self.changed.insert(key);
        }
    }

    pub fn write(&mut self, disk: &mut impl Disk) -> io::Result<()> {
        for key in mem::take(&mut self.changed) {
            match self.counts[&key] {
                0 => {
                    self.counts.remove(&key);
                    disk.remove(Tree::Counts, key.as_bytes())?;
                }
                count => disk.insert(Tree::Counts, key.as_bytes(), &count.to_be_bytes())?,
            }
        }
        Ok(())
    }

    /// The counts of one queue of a broker, or of all its queues, by name.
    pub fn of(&self, broker: &str, queue: Option<&str>) -> BTreeMap<String, usize> {
        let prefix = count_key(broker, "");
        let from = self.counts.range(count_key(broker, queue.unwrap_or_default())..);
        let counts = from.map_while(|(key, count)| Some((key.strip_prefix(&prefix)?, *count as usize)));
        counts.take_while(|(name, _)| queue.is_none_or(|it| it == *name)).map(|(name, it)| (name.into(), it)).collect()
    }
}
