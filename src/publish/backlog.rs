//! Decides which of the messages that nobody waits for are in memory, and where to look for the rest.
//!
//! One cursor follows the journal in order. A destination that has its share of memory is skipped, and catches up
//! with a cursor of its own when it has room, so a stuck one holds up no other. Messages that failed are on another
//! shelf, which is swept whenever one of them is due. One read is outstanding at a time.

use std::{
    collections::{BTreeMap, HashMap},
    ops::RangeInclusive,
    time::Duration,
};

use jiff::Timestamp;

use crate::{
    journal::{Head, Page, Shelf},
    message::{Destination, MessageId, later},
};

/// The least time between two sweeps of the retrying shelf.
const SWEEP_GAP: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, Debug, Default)]
pub struct Load {
    pub messages: usize,
    pub bytes: usize,
}

enum Read {
    Main,
    CatchUp(Destination),
    Retries,
    Bodies,
}

pub struct Backlog {
    /// What one destination may have in memory.
    share: Load,
    /// What all may have.
    budget: Load,
    claims: HashMap<MessageId, Head>,
    loads: HashMap<Destination, Load>,
    total: Load,
    /// No untried message before this is only on disk, apart from those in `lagging`.
    cursor: Option<MessageId>,
    lagging: BTreeMap<Destination, RangeInclusive<MessageId>>,
    next_due: Option<Timestamp>,
    sweep: Option<MessageId>,
    reading: Option<Read>,
    turn: usize,
}

impl Load {
    fn below(self, bound: Self) -> bool {
        self.messages < bound.messages && self.bytes < bound.bytes
    }

    fn eighths(self, count: usize) -> Self {
        Self { messages: (self.messages * count).div_ceil(8), bytes: (self.bytes * count).div_ceil(8) }
    }
}

fn lower<T: Ord + Copy>(slot: &mut Option<T>, to: T) {
    *slot = Some(slot.map_or(to, |now| now.min(to)));
}

impl Backlog {
    pub fn new(share: Load, budget: Load, recovered: bool) -> Self {
        Self {
            share,
            budget,
            claims: HashMap::new(),
            loads: HashMap::new(),
            total: Load::default(),
            cursor: recovered.then_some(MessageId::MIN),
            lagging: BTreeMap::new(),
            next_due: recovered.then_some(Timestamp::MIN),
            sweep: None,
            reading: None,
            turn: 0,
        }
    }

    /// A message that has just been journalled. True if it may stay in memory and be sent: it overtakes nothing.
    pub fn offer(&mut self, head: Head) -> bool {
        let caught_up =
            self.cursor.is_none() && self.reading.is_none() && !self.lagging.contains_key(&head.destination);
        let taken = caught_up && self.total.below(self.budget) && self.has_share(&head.destination);
        if taken {
            self.claim(head)
        } else {
            self.leave(head.id)
        }
        taken
    }

    /// An untried message is now only on disk.
    pub fn leave(&mut self, id: MessageId) {
        lower(&mut self.cursor, id);
    }

    /// A message on the retrying shelf is only on disk, and due then.
    pub fn retry_at(&mut self, due: Timestamp, now: Timestamp) {
        lower(&mut self.next_due, due.max(later(now, SWEEP_GAP)));
    }

    /// A message has left memory.
    pub fn release(&mut self, id: MessageId) {
        let Some(head) = self.claims.remove(&id) else { return };
        let load = self.loads.entry(head.destination.clone()).or_default();
        for load in [&mut *load, &mut self.total] {
            load.messages -= 1;
            load.bytes -= head.weight;
        }
        if load.messages == 0 {
            self.loads.remove(&head.destination);
        }
    }

    pub fn has_claimed(&self, id: MessageId) -> bool {
        self.claims.contains_key(&id)
    }

    /// When [`Self::next_scan`] will have work even if nothing else happens.
    pub fn wake_at(&self) -> Option<Timestamp> {
        self.next_due.filter(|_| self.can_read())
    }

    /// The scan to make now, if any. Pass its page to [`Self::scanned`].
    pub fn next_scan(&mut self, now: Timestamp) -> Option<(Shelf, RangeInclusive<MessageId>)> {
        if !self.can_read() {
            return None;
        }
        if self.sweep.is_none() && self.next_due.take_if(|due| *due <= now).is_some() {
            self.sweep = Some(MessageId::MIN);
        }
        for _ in 0..3 {
            self.turn += 1;
            let scan = match self.turn % 3 {
                0 => self.cursor.take().map(|from| (Read::Main, Shelf::Untried, from..=MessageId::MAX)),
                1 => self.sweep.take().map(|from| (Read::Retries, Shelf::Retrying, from..=MessageId::MAX)),
                _ => {
                    let hungry = self.lagging.iter().filter(|(it, _)| self.load(it).below(self.share.eighths(4)));
                    let oldest = hungry.min_by_key(|(_, ids)| *ids.start());
                    oldest.map(|(it, ids)| (Read::CatchUp(it.clone()), Shelf::Untried, ids.clone()))
                }
            };
            if let Some((read, shelf, ids)) = scan {
                self.reading = Some(read);
                return Some((shelf, ids));
            }
        }
        None
    }

    /// Claims what fits from a page. Load those, then call [`Self::loaded`]. `in_memory` knows the messages that are
    /// there because a caller waits for them.
    pub fn scanned(&mut self, mut page: Page, now: Timestamp, in_memory: impl Fn(MessageId) -> bool) -> Vec<MessageId> {
        let Some(read) = self.reading.replace(Read::Bodies) else { return Vec::new() };
        page.items.retain(|head| !self.claims.contains_key(&head.id) && !in_memory(head.id));
        let mut claimed = Vec::new();
        for head in page.items {
            let full = !self.total.below(self.budget);
            let has_share = self.has_share(&head.destination);
            match &read {
                Read::CatchUp(destination) if head.destination != *destination => continue,
                _ if full || (!has_share && matches!(read, Read::CatchUp(_))) => {
                    page.next = Some(head.id);
                    break;
                }
                Read::Main if !has_share || self.lagging.contains_key(&head.destination) => {
                    let ids = self.lagging.entry(head.destination).or_insert(head.id..=head.id);
                    *ids = head.id.min(*ids.start())..=head.id.max(*ids.end());
                }
                Read::Retries if !has_share || head.due > Some(now) => self.retry_at(head.due.unwrap_or(now), now),
                _ => {
                    claimed.push(head.id);
                    self.claim(head);
                }
            }
        }
        match (read, page.next) {
            (Read::Main, Some(next)) => self.leave(next),
            (Read::Retries, next) => self.sweep = next,
            (Read::CatchUp(destination), next) => {
                if let (Some(ids), Some(next)) = (self.lagging.remove(&destination), next) {
                    self.lagging.insert(destination, next..=*ids.end());
                }
            }
            _ => {}
        }
        claimed
    }

    pub fn loaded(&mut self) {
        self.reading = None;
    }

    fn can_read(&self) -> bool {
        self.reading.is_none() && self.total.below(self.budget.eighths(7))
    }

    fn load(&self, destination: &Destination) -> Load {
        self.loads.get(destination).copied().unwrap_or_default()
    }

    fn has_share(&self, destination: &Destination) -> bool {
        self.load(destination).below(self.share)
    }

    fn claim(&mut self, head: Head) {
        for load in [self.loads.entry(head.destination.clone()).or_default(), &mut self.total] {
            load.messages += 1;
            load.bytes += head.weight;
        }
        self.claims.insert(head.id, head);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use proptest::prelude::*;

    use super::*;
    use crate::message::QueueName;

    const SHARE: Load = Load { messages: 3, bytes: usize::MAX / 8 };
    const BUDGET: Load = Load { messages: 8, bytes: usize::MAX / 8 };

    /// A journal, a dispatcher and a broker around the backlog, with reads that take time.
    struct World {
        backlog: Backlog,
        now: Timestamp,
        last_id: MessageId,
        disk: BTreeMap<MessageId, Head>,
        page: Option<Page>,
        loading: Option<Vec<MessageId>>,
        in_flight: [VecDeque<MessageId>; 4],
        published: [Vec<MessageId>; 4],
        confirmed: [Vec<MessageId>; 4],
    }

    impl World {
        fn new() -> Self {
            Self {
                backlog: Backlog::new(SHARE, BUDGET, false),
                now: Timestamp::UNIX_EPOCH,
                last_id: MessageId::MIN,
                disk: BTreeMap::new(),
                page: None,
                loading: None,
                in_flight: Default::default(),
                published: Default::default(),
                confirmed: Default::default(),
            }
        }

        fn publish(&mut self, queue: usize) {
            self.last_id = self.last_id.next(self.now, [0; 10]);
            let destination = Destination::Queue(QueueName::new(&queue.to_string()).unwrap());
            let head = Head { id: self.last_id, destination, weight: queue, due: None };
            self.disk.insert(head.id, head.clone());
            self.published[queue].push(head.id);
            if self.backlog.offer(head) {
                self.in_flight[queue].push_back(self.last_id);
            }
        }

        fn read(&mut self) {
            self.now = later(self.now, Duration::from_millis(20));
            if let Some(page) = self.page.take() {
                self.loading = Some(self.backlog.scanned(page, self.now, |_| false));
            } else if let Some(ids) = self.loading.take() {
                self.backlog.loaded();
                for id in ids {
                    match self.disk.get(&id) {
                        Some(head) if head.due <= Some(self.now) => self.in_flight[head.weight].push_back(id),
                        _ => self.backlog.release(id),
                    }
                }
            } else if let Some((shelf, ids)) = self.backlog.next_scan(self.now) {
                let retrying = matches!(shelf, Shelf::Retrying);
                let mut heads =
                    self.disk.range(ids).map(|(_, head)| head.clone()).filter(|it| it.due.is_some() == retrying);
                self.page = Some(Page { items: heads.by_ref().take(5).collect(), next: heads.next().map(|it| it.id) });
            }
            assert!(self.in_flight.iter().all(|sent| sent.len() <= SHARE.messages));
            assert!(self.in_flight.iter().map(VecDeque::len).sum::<usize>() <= BUDGET.messages);
        }

        fn end(&mut self, queue: usize) -> Option<MessageId> {
            self.in_flight[queue].pop_front().inspect(|id| self.backlog.release(*id))
        }

        fn confirm(&mut self, queue: usize) {
            if let Some(id) = self.end(queue) {
                self.disk.remove(&id);
                self.confirmed[queue].push(id);
            }
        }

        fn fail(&mut self, queue: usize) {
            if let Some(id) = self.end(queue) {
                let due = later(self.now, Duration::from_millis(100));
                self.disk.get_mut(&id).unwrap().due = Some(due);
                self.backlog.retry_at(due, self.now);
            }
        }

        fn lose_link(&mut self, queue: usize) {
            while let Some(id) = self.end(queue) {
                match self.disk[&id].due {
                    None => self.backlog.leave(id),
                    Some(due) => self.backlog.retry_at(due, self.now),
                }
            }
        }

        /// Queue 0 never gets a verdict.
        fn play(steps: &[(u8, usize)]) -> Self {
            let mut world = Self::new();
            let rest = (0..1500).flat_map(|_| [(2, 0), (4, 1), (4, 2), (4, 3)]);
            for (step, queue) in steps.iter().copied().chain(rest) {
                match step {
                    0 | 1 => world.publish(queue),
                    2 | 3 => world.read(),
                    4 if queue > 0 => world.confirm(queue),
                    5 if queue > 0 => world.fail(queue),
                    6 => world.lose_link(queue),
                    _ => {}
                }
            }
            world
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn with_no_failure_each_destination_gets_its_messages_once_and_in_order_past_a_stuck_one(
            steps in prop::collection::vec((0..5u8, 0..4usize), 0..200),
        ) {
            let world = World::play(&steps);
            prop_assert_eq!(&world.confirmed[1..], &world.published[1..]);
        }

        #[test]
        fn through_failures_every_message_is_confirmed_once(steps in prop::collection::vec((0..7u8, 0..4usize), 0..200)) {
            let mut world = World::play(&steps);
            world.confirmed.iter_mut().for_each(|ids| ids.sort());
            prop_assert_eq!(&world.confirmed[1..], &world.published[1..]);
        }
    }
}
