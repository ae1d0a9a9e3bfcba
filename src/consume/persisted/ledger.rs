//! This gateway's persisted leases of one broker, without their messages, until they end. It reads no clock.
//!
//! ```text
//! preparing ──► open ◄──► sending
//! ```
//!
//! The journal goes on to remember an ended lease, for its waiting copy and for a repeat of its settlement.

use std::{
    collections::{BTreeSet, HashMap},
    time::Instant,
};

use crate::{
    consume::{Receipt, budget::Claim},
    journal::Lease,
    message::{MessageId, QueueName},
};

#[derive(Clone, Copy, PartialEq)]
pub enum Phase {
    /// The engine still has the lease.
    Preparing,
    Open,
    /// Its message is being sent from the journal.
    Sending,
}

pub struct Entry {
    pub queue: QueueName,
    pub receipt: Receipt,
    /// As the journal has it.
    pub record: Lease,
    pub ends: Instant,
    pub weight: usize,
    pub phase: Phase,
    /// When an open lease is next looked at. It is past `ends` after a send has failed.
    wake_at: Instant,
    claim: Option<Claim>,
}

#[derive(Default)]
pub struct Ledger {
    entries: HashMap<MessageId, Entry>,
    ids: HashMap<Receipt, MessageId>,
    deadlines: BTreeSet<(Instant, MessageId)>,
    leased: HashMap<QueueName, usize>,
}

impl Entry {
    pub fn new(queue: QueueName, receipt: Receipt, record: Lease, ends: Instant, weight: usize) -> Self {
        Self { queue, receipt, record, ends, weight, phase: Phase::Preparing, wake_at: ends, claim: None }
    }
}

/// A change to a lease that has ended meanwhile has no effect.
impl Ledger {
    pub fn leased(&self) -> &HashMap<QueueName, usize> {
        &self.leased
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.deadlines.first().map(|(at, _)| *at)
    }

    pub fn add(&mut self, id: MessageId, entry: Entry) {
        self.remove(id);
        self.entries.insert(id, entry);
    }

    pub fn get(&self, id: MessageId) -> Option<&Entry> {
        self.entries.get(&id)
    }

    pub fn find(&self, queue: &QueueName, receipt: Receipt) -> Option<(MessageId, &Entry)> {
        let id = *self.ids.get(&receipt)?;
        Some((id, &self.entries[&id])).filter(|(_, entry)| entry.queue == *queue)
    }

    /// Changes an entry, and keeps the indexes and the counts in step.
    fn update(&mut self, id: MessageId, change: impl FnOnce(&mut Entry)) {
        let Some(mut entry) = self.remove(id) else { return };
        change(&mut entry);
        if entry.phase != Phase::Preparing {
            self.ids.insert(entry.receipt, id);
            *self.leased.entry(entry.queue.clone()).or_default() += 1;
        }
        if entry.phase == Phase::Open {
            self.deadlines.insert((entry.wake_at, id));
        }
        self.entries.insert(id, entry);
    }

    pub fn remove(&mut self, id: MessageId) -> Option<Entry> {
        let entry = self.entries.remove(&id)?;
        self.deadlines.remove(&(entry.wake_at, id));
        if entry.phase != Phase::Preparing {
            if self.ids.get(&entry.receipt) == Some(&id) {
                self.ids.remove(&entry.receipt);
            }
            match self.leased.get_mut(&entry.queue) {
                Some(count @ 2..) => *count -= 1,
                _ => _ = self.leased.remove(&entry.queue),
            }
        }
        Some(entry)
    }

    /// From now on its receipt is settled here.
    pub fn open(&mut self, id: MessageId, claim: Claim) {
        self.update(id, |entry| (entry.phase, entry.claim) = (Phase::Open, Some(claim)));
    }

    pub fn set_end(&mut self, id: MessageId, ends: Instant, record: Lease) {
        self.update(id, |entry| (entry.ends, entry.wake_at, entry.record) = (ends, ends, record));
    }

    pub fn begin_sending(&mut self, id: MessageId) {
        self.update(id, |entry| entry.phase = Phase::Sending);
    }

    /// The lease is open again. If it has run out, it expires no sooner than `retry_at`.
    pub fn reopen(&mut self, id: MessageId, retry_at: Instant) {
        self.update(id, |entry| (entry.phase, entry.wake_at) = (Phase::Open, entry.ends.max(retry_at)));
    }

    /// Begins to send the messages of up to `most` leases that have run out.
    pub fn take_expired(&mut self, now: Instant, most: usize) -> Vec<MessageId> {
        let due = self.deadlines.iter().take_while(|(at, _)| *at <= now).take(most);
        let ids: Vec<_> = due.map(|(_, id)| *id).collect();
        ids.iter().for_each(|id| self.begin_sending(*id));
        ids
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use proptest::prelude::*;

    use super::*;
    use crate::{config::Limits, consume::Budget, quota::Tenant};

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn its_indexes_and_its_claims_follow_its_entries(steps in prop::collection::vec((0..7u8, 0..4u128, 0..9u64), 0..60)) {
            let (mut ledger, budget, start) = (Ledger::default(), Budget::new(&Limits::default()), Instant::now());
            let queue = QueueName::new("jobs").unwrap();
            for (step, number, seconds) in steps {
                let (id, at) = (MessageId::from(number), start + Duration::from_secs(seconds));
                let is_prepared = ledger.get(id).is_some_and(|entry| entry.phase != Phase::Preparing);
                match step {
                    0 => ledger.add(id, Entry::new(queue.clone(), Receipt::new(number, Tenant::WHOLE), Lease::default(), at, 1)),
                    1 => ledger.open(id, budget.restore_claim(0)),
                    2 => ledger.set_end(id, at, Lease::default()),
                    3 if is_prepared => ledger.begin_sending(id),
                    4 if is_prepared => ledger.reopen(id, at),
                    5 => prop_assert!(ledger.take_expired(at, 9).iter().all(|id| ledger.entries[id].ends <= at)),
                    _ => drop(ledger.remove(id)),
                }
                let count = |phases: &[Phase]| ledger.entries.values().filter(|entry| phases.contains(&entry.phase)).count();
                let leased = count(&[Phase::Open, Phase::Sending]);
                prop_assert_eq!(ledger.deadlines.len(), count(&[Phase::Open]));
                prop_assert_eq!([ledger.ids.len(), ledger.leased.values().sum(), budget.leases() as usize], [leased; 3]);
            }
        }
    }
}
