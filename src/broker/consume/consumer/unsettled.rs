//! A channel's unsettled deliveries, by the consumer that took each.

use std::{
    collections::{BTreeMap, HashMap},
    time::{Duration, Instant},
};

use crate::broker::{ConsumerId, Tag};

/// An ack reaches its queue later than a consume that was sent after it, but not by this much.
const ACK_LAG: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct Unsettled {
    owners: HashMap<Tag, ConsumerId>,
    holdings: BTreeMap<ConsumerId, Holding>,
}

#[derive(Default)]
struct Holding {
    count: usize,
    last_settled: Option<Instant>,
}

impl Unsettled {
    pub fn add(&mut self, tag: Tag, consumer: ConsumerId) {
        self.owners.insert(tag, consumer);
        self.holdings.entry(consumer).or_default().count += 1;
    }

    pub fn remove(&mut self, tag: Tag, now: Instant) {
        let Some(consumer) = self.owners.remove(&tag) else { return };
        match self.holdings[&consumer].count - 1 {
            0 => self.holdings.remove(&consumer),
            count => self.holdings.insert(consumer, Holding { count, last_settled: Some(now) }),
        };
    }

    /// Its consumer is about to get credit, and so must not be resumed.
    pub fn expect_settle(&mut self, tag: Tag, now: Instant) {
        if let Some(holding) = self.owner(tag).and_then(|consumer| self.holdings.get_mut(&consumer)) {
            holding.last_settled = Some(now);
        }
    }

    pub fn owner(&self, tag: Tag) -> Option<ConsumerId> {
        self.owners.get(&tag).copied()
    }

    pub fn is_empty(&self) -> bool {
        self.owners.is_empty()
    }

    /// The consumers that would be sent nothing if they were resumed with prefetch 1, newest first. Each holds a
    /// delivery, and has no ack on its way.
    pub fn without_credit(&self, now: Instant) -> impl Iterator<Item = ConsumerId> {
        let is_quiet = move |(_, it): &(_, &Holding)| it.last_settled.is_none_or(|at| at + ACK_LAG <= now);
        self.holdings.iter().rev().filter(is_quiet).map(|(consumer, _)| *consumer)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_consumer_has_no_credit_while_it_holds_something_and_no_ack_is_on_its_way(
            deliveries in prop::collection::vec((0..4u64, any::<bool>()), 0..9),
        ) {
            let (mut unsettled, now) = (Unsettled::default(), Instant::now());
            (0..).zip(&deliveries).for_each(|(tag, (consumer, _))| unsettled.add(Tag(tag), *consumer));
            for (tag, (consumer, _)) in (0..).zip(&deliveries).filter(|(_, (_, settled))| *settled) {
                prop_assert_eq!(unsettled.owner(Tag(tag)), Some(*consumer));
                unsettled.remove(Tag(tag), now);
                prop_assert_eq!(unsettled.owner(Tag(tag)), None);
            }
            let holders = || deliveries.iter().filter(|(_, settled)| !settled).map(|(consumer, _)| *consumer);
            prop_assert_eq!(unsettled.without_credit(now).next(), holders().filter(|it| !deliveries.contains(&(*it, true))).max());
            prop_assert_eq!(unsettled.without_credit(now + ACK_LAG).next(), holders().max());
            prop_assert_eq!(unsettled.is_empty(), holders().count() == 0);
        }
    }
}
