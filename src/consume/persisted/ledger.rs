//! The persisted leases of one broker, without their messages. It reads no clock.
//!
//! ```text
//! preparing ──► open ◄──► sending ──► ended ──► forgotten
//!     └──────────┴──────────────────────┘
//! ```
//!
//! An ended lease is remembered until its waiting copy has come by, and a while longer in case that comes twice. A copy
//! whose lease is not known is delivered, so forgetting too early makes a repeat and never a loss.

use std::{
    collections::{BTreeSet, HashMap},
    time::{Duration, Instant},
};

use crate::{
    consume::{Receipt, budget::Claim},
    delay::LeaseState,
    journal::Lease,
    message::{MessageId, QueueName},
};

/// In these times only that counts in which the broker takes publishes. A copy that is this late was most likely never
/// sent, so a drain no longer waits for it.
const AWAIT_COPY: Duration = Duration::from_secs(180);
/// For how long an ended lease is remembered after its copy was dropped, or was given up on.
const REMEMBER_DROPPED: Duration = Duration::from_secs(120);
const REMEMBER_GIVEN_UP: Duration = Duration::from_secs(1800);

pub enum Phase {
    /// The engine still has the lease.
    Preparing,
    Open,
    /// Its message is being sent from the journal.
    Sending,
    /// With the time on the ledger's own clock at which it is forgotten.
    Ended(Duration),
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
    to_forget: BTreeSet<(Duration, MessageId)>,
    leased: HashMap<QueueName, usize>,
    awaited_copies: usize,
    /// For how long the broker has been taking publishes.
    uptime: Duration,
}

impl Entry {
    pub fn new(queue: QueueName, receipt: Receipt, record: Lease, ends: Instant, weight: usize) -> Self {
        Self { queue, receipt, record, ends, weight, phase: Phase::Preparing, wake_at: ends, claim: None }
    }
}

impl Ledger {
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn leased(&self) -> &HashMap<QueueName, usize> {
        &self.leased
    }

    /// How many ended leases have a copy in the broker that has yet to be dropped.
    pub fn awaited_copies(&self) -> usize {
        self.awaited_copies
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.deadlines.first().map(|(at, _)| *at)
    }

    pub fn add(&mut self, id: MessageId, entry: Entry) {
        self.entries.insert(id, entry);
    }

    pub fn get(&self, id: MessageId) -> Option<&Entry> {
        self.entries.get(&id)
    }

    pub fn find(&self, queue: &QueueName, receipt: Receipt) -> Option<(MessageId, &Entry)> {
        let id = *self.ids.get(&receipt)?;
        Some((id, &self.entries[&id])).filter(|(_, entry)| entry.queue == *queue)
    }

    pub fn open_on(&self, queue: &QueueName) -> Vec<MessageId> {
        self.deadlines.iter().map(|(_, id)| *id).filter(|id| self.entries[id].queue == *queue).collect()
    }

    /// Changes an entry, and keeps the indexes and the counts in step. Returns its record.
    fn update(&mut self, id: MessageId, change: impl FnOnce(&mut Entry)) -> Lease {
        self.index(id, false);
        let entry = self.entries.get_mut(&id).expect("only ended leases are forgotten, and never while they change");
        change(entry);
        let record = entry.record.clone();
        self.index(id, true);
        record
    }

    fn index(&mut self, id: MessageId, is_added: bool) {
        fn set<T: Ord>(index: &mut BTreeSet<T>, key: T, is_added: bool) {
            _ = if is_added { index.insert(key) } else { index.remove(&key) };
        }
        let (entry, step) = (&self.entries[&id], if is_added { 1 } else { -1 });
        match entry.phase {
            Phase::Preparing => return,
            Phase::Ended(forget_at) => {
                set(&mut self.to_forget, (forget_at, id), is_added);
                self.awaited_copies =
                    self.awaited_copies.strict_add_signed(step * isize::from(!entry.record.is_copy_dropped));
                return;
            }
            Phase::Open => set(&mut self.deadlines, (entry.wake_at, id), is_added),
            Phase::Sending => {}
        }
        let count = self.leased.entry(entry.queue.clone()).or_default();
        *count = count.strict_add_signed(step);
        if *count == 0 {
            self.leased.remove(&entry.queue);
        }
    }

    /// From now on its receipt is settled here.
    pub fn open(&mut self, id: MessageId, claim: Claim) {
        self.update(id, |entry| (entry.phase, entry.claim) = (Phase::Open, Some(claim)));
        self.ids.insert(self.entries[&id].receipt, id);
    }

    pub fn set_end(&mut self, id: MessageId, ends: Instant, ends_at: jiff::Timestamp) -> Lease {
        self.update(id, |entry| (entry.ends, entry.wake_at, entry.record.ends_at) = (ends, ends, ends_at.into()))
    }

    pub fn begin_sending(&mut self, id: MessageId) {
        self.update(id, |entry| entry.phase = Phase::Sending);
    }

    /// The lease is open again. If it has run out, it expires no sooner than `retry_at`.
    pub fn sending_failed(&mut self, id: MessageId, retry_at: Instant) {
        self.update(id, |entry| (entry.phase, entry.wake_at) = (Phase::Open, entry.ends.max(retry_at)));
    }

    /// `by` is the name of the settlement, which may be repeated. It is empty if there was none.
    pub fn end(&mut self, id: MessageId, by: &str) -> Lease {
        let is_dropped = self.entries[&id].record.is_copy_dropped;
        let forget_at = self.uptime + if is_dropped { REMEMBER_DROPPED } else { AWAIT_COPY };
        if !by.is_empty() {
            self.ids.insert(self.entries[&id].receipt, id);
        }
        self.update(id, |entry| {
            (entry.phase, entry.claim, entry.record.ended_by) = (Phase::Ended(forget_at), None, Some(by.into()));
        })
    }

    /// Begins to send the messages of up to `most` leases that have run out.
    pub fn take_expired(&mut self, now: Instant, most: usize) -> Vec<MessageId> {
        let due = self.deadlines.iter().take_while(|(at, _)| *at <= now).take(most);
        let ids: Vec<_> = due.map(|(_, id)| *id).collect();
        ids.iter().for_each(|id| self.begin_sending(*id));
        ids
    }

    /// Answers for a waiting copy that has come by. It also returns the lease's record, if that changes.
    pub fn copy_came(&mut self, id: MessageId, now: Instant) -> Option<(LeaseState, Option<Lease>)> {
        let entry = self.entries.get(&id)?;
        let Phase::Ended(_) = entry.phase else {
            return Some((LeaseState::Open { left: entry.ends.saturating_duration_since(now) }, None));
        };
        let (is_news, forget_at) = (!entry.record.is_copy_dropped, self.uptime + REMEMBER_DROPPED);
        let record =
            self.update(id, |entry| (entry.phase, entry.record.is_copy_dropped) = (Phase::Ended(forget_at), true));
        Some((LeaseState::Ended, is_news.then_some(record)))
    }

    /// Counts time in which the broker took publishes. Returns the leases that are forgotten.
    pub fn pass_uptime(&mut self, time: Duration) -> Vec<MessageId> {
        self.uptime += time;
        let due = self.to_forget.range(..(self.uptime, MessageId::MIN)).map(|(_, id)| *id);
        let (ids, awaited): (Vec<_>, Vec<_>) = due.partition(|id| self.entries[id].record.is_copy_dropped);
        let forget_at = self.uptime + REMEMBER_GIVEN_UP;
        for id in awaited {
            self.update(id, |entry| (entry.phase, entry.record.is_copy_dropped) = (Phase::Ended(forget_at), true));
        }
        for id in &ids {
            self.index(*id, false);
            if let Some(entry) = self.entries.remove(id).filter(|entry| self.ids.get(&entry.receipt) == Some(id)) {
                self.ids.remove(&entry.receipt);
            }
        }
        ids
    }
}

#[cfg(test)]
mod tests {
    use jiff::Timestamp;
    use proptest::prelude::*;

    use super::*;
    use crate::{config::Limits, consume::Budget, quota::Tenant};

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn counts_stay_right_and_a_copy_is_dropped_only_after_its_lease_has_ended(
            steps in prop::collection::vec((0..7u8, 0..4u8, 0..900u64), 0..60),
        ) {
            let (mut ledger, mut now, budget) = (Ledger::default(), Instant::now(), Budget::new(&Limits::default()));
            let (queue, mut ended) = (QueueName::new("q").unwrap(), BTreeSet::new());
            for (step, number, seconds) in steps {
                let (id, time) = (MessageId::from_bytes(&[number; 16]).unwrap(), Duration::from_secs(seconds));
                match (step, ledger.get(id).map(|entry| &entry.phase)) {
                    (0, None) => {
                        let receipt = Receipt::new(number.into(), Tenant::WHOLE);
                        ledger.add(id, Entry::new(queue.clone(), receipt, Lease::default(), now + time, 0));
                        ended.remove(&id);
                    }
                    (1, Some(Phase::Preparing)) => ledger.open(id, budget.restore_claim(0)),
                    (1, Some(Phase::Open)) => _ = ledger.set_end(id, now + time, Timestamp::now()),
                    (1, Some(Phase::Sending)) => ledger.sending_failed(id, now + time),
                    (2, Some(Phase::Preparing | Phase::Open | Phase::Sending)) => _ = (ledger.end(id, "ack"), ended.insert(id)),
                    (3, Some(_)) => prop_assert_eq!(ledger.copy_came(id, now).unwrap().0 == LeaseState::Ended, ended.contains(&id)),
                    (4, _) => prop_assert!(ledger.take_expired(now, 9).into_iter().all(|id| ledger.entries[&id].ends <= now)),
                    (5, _) => prop_assert!(ledger.pass_uptime(time).iter().all(|id| ended.contains(id))),
                    _ => now += time,
                }
                let count = |is_it: fn(&Entry) -> bool| ledger.entries.values().filter(|it| is_it(it)).count();
                let leased = count(|it| matches!(it.phase, Phase::Open | Phase::Sending));
                prop_assert_eq!((ledger.leased().values().sum::<usize>(), budget.leases()), (leased, leased as u64));
                prop_assert_eq!(ledger.awaited_copies(), count(|it| matches!(it.phase, Phase::Ended(_)) && !it.record.is_copy_dropped));
            }
            ledger.pass_uptime(AWAIT_COPY * 2);
            prop_assert_eq!(ledger.awaited_copies(), 0);
            ledger.pass_uptime(REMEMBER_GIVEN_UP * 2);
            prop_assert!(ledger.to_forget.is_empty() && ledger.ids.values().all(|id| ledger.entries.contains_key(id)));
        }
    }
}
