//! One queue's leases: a map and a deadline index.
//!
//! Each item leaves exactly once: settled, expired, revoked or cleared.

use std::{
    collections::{BTreeSet, HashMap, VecDeque},
    mem::{self, Discriminant},
    time::{Duration, Instant},
};

use rand::{Rng, rngs::StdRng};

use crate::{
    consume::{Receipt, Settlement},
    quota::Tenant,
};

/// For how long, and for how many, a settled receipt may be settled the same way again.
pub const REMEMBER_FOR: Duration = Duration::from_secs(60);
const REMEMBER_AT_MOST: usize = 50_000;

#[derive(Debug, PartialEq)]
pub enum Denied {
    Stale,
    /// The lease can last only this much longer.
    TooLong(Duration),
}

pub struct Lease<T> {
    pub item: T,
    pub ends: Instant,
    /// It cannot be extended past this.
    pub ceiling: Instant,
}

pub struct Leases<T> {
    live: HashMap<Receipt, Lease<T>>,
    deadlines: BTreeSet<(Instant, Receipt)>,
    settled: HashMap<Receipt, Discriminant<Settlement>>,
    settled_order: VecDeque<(Instant, Receipt)>,
    random: StdRng,
}

impl<T> Leases<T> {
    pub fn new(random: StdRng) -> Self {
        let (live, settled) = (HashMap::new(), HashMap::new());
        Self { live, deadlines: BTreeSet::new(), settled, settled_order: VecDeque::new(), random }
    }

    /// Whether there is a settled receipt whose settlement may still be repeated.
    pub fn remembers_any(&self) -> bool {
        !self.settled.is_empty()
    }

    pub fn len(&self) -> usize {
        self.live.len()
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.deadlines.first().map(|(ends, _)| *ends)
    }

    pub fn grant(&mut self, holder: Tenant, item: T, ends: Instant, ceiling: Instant) -> Receipt {
        let receipt = Receipt::new(self.random.random(), holder);
        self.deadlines.insert((ends, receipt));
        self.live.insert(receipt, Lease { item, ends, ceiling });
        receipt
    }

    pub fn get(&self, receipt: Receipt, now: Instant) -> Option<&T> {
        self.live.get(&receipt).filter(|lease| lease.ends > now).map(|lease| &lease.item)
    }

    pub fn was_acked(&self, receipt: Receipt) -> bool {
        self.settled.get(&receipt) == Some(&mem::discriminant(&Settlement::Ack))
    }

    pub fn item_mut(&mut self, receipt: Receipt) -> Option<&mut T> {
        self.live.get_mut(&receipt).map(|lease| &mut lease.item)
    }

    /// Takes back a lease that its caller never heard of.
    pub fn revoke(&mut self, receipt: Receipt) -> Option<T> {
        self.take(receipt).map(|(_, item)| item)
    }

    /// Removes a lease, and returns its end and its item.
    pub fn take(&mut self, receipt: Receipt) -> Option<(Instant, T)> {
        let lease = self.live.remove(&receipt)?;
        self.deadlines.remove(&(lease.ends, receipt));
        Some((lease.ends, lease.item))
    }

    pub fn iter(&self) -> impl Iterator<Item = (Receipt, &Lease<T>)> {
        self.live.iter().map(|(receipt, lease)| (*receipt, lease))
    }

    /// Makes some leases run out now.
    pub fn end_where(&mut self, now: Instant, is_over: impl Fn(&T) -> bool) {
        for (receipt, lease) in self.live.iter_mut().filter(|(_, lease)| is_over(&lease.item)) {
            self.deadlines.remove(&(mem::replace(&mut lease.ends, now), *receipt));
            self.deadlines.insert((now, *receipt));
        }
    }

    /// Ends a lease and gives up its item. `None` means that it was already settled this way.
    pub fn settle(&mut self, receipt: Receipt, how: &Settlement, now: Instant) -> Result<Option<T>, Denied> {
        let kind = mem::discriminant(how);
        if self.live.get(&receipt).is_none_or(|lease| lease.ends <= now) {
            return if self.settled.get(&receipt) == Some(&kind) { Ok(None) } else { Err(Denied::Stale) };
        }
        if self.settled_order.len() >= REMEMBER_AT_MOST {
            self.forget_oldest();
        }
        self.settled.insert(receipt, kind);
        self.settled_order.push_back((now, receipt));
        Ok(self.revoke(receipt))
    }

    /// The settlement did not reach the broker, so repeating it must not succeed.
    pub fn forget_settlement(&mut self, receipt: Receipt) {
        self.settled.remove(&receipt);
    }

    pub fn extend(&mut self, receipt: Receipt, by: Duration, now: Instant) -> Result<Instant, Denied> {
        let lease = self.live.get_mut(&receipt).filter(|lease| lease.ends > now).ok_or(Denied::Stale)?;
        let left = lease.ceiling.saturating_duration_since(now);
        if by > left {
            return Err(Denied::TooLong(left));
        }
        self.deadlines.remove(&(lease.ends, receipt));
        lease.ends = now + by;
        self.deadlines.insert((lease.ends, receipt));
        Ok(lease.ends)
    }

    pub fn expire(&mut self, now: Instant) -> Vec<T> {
        while self.settled_order.front().is_some_and(|(at, _)| *at + REMEMBER_FOR <= now) {
            self.forget_oldest();
        }
        let mut expired = Vec::new();
        while let Some(&(_, receipt)) = self.deadlines.first().filter(|(ends, _)| *ends <= now) {
            expired.extend(self.revoke(receipt));
        }
        expired
    }

    /// Ends every lease, because the channel is gone or about to be.
    pub fn clear(&mut self) -> Vec<T> {
        let receipts = mem::take(&mut self.deadlines).into_iter();
        receipts.filter_map(|(_, receipt)| Some(self.live.remove(&receipt)?.item)).collect()
    }

    fn forget_oldest(&mut self) {
        if let Some((_, receipt)) = self.settled_order.pop_front() {
            self.settled.remove(&receipt);
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, sample::Index};

    use rand::SeedableRng;

    use super::*;

    const MESSAGES: usize = 4;
    const CEILING: u64 = 12;

    /// What a consumer knows of a lease that it was given.
    struct KnownLease {
        receipt: Receipt,
        message: usize,
        ends: u64,
        ceiling: u64,
        settled: Option<&'static str>,
        lost: bool,
    }

    impl KnownLease {
        fn live(&self, now: u64) -> bool {
            self.settled.is_none() && !self.lost && now < self.ends
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        /// Time moves in whole ticks, so that an ack often falls exactly on the deadline, and expiry runs late.
        #[test]
        fn a_message_has_one_lease_at_a_time_and_is_settled_or_returned(
            steps in prop::collection::vec((0..16u8, any::<Index>(), 1..6u64), 0..150),
        ) {
            let start = Instant::now();
            let at = |tick: u64| start + Duration::from_millis(tick);
            let (mut leases, mut now) = (Leases::new(StdRng::seed_from_u64(0)), 0);
            let mut ready: VecDeque<usize> = (0..MESSAGES).collect();
            let (mut known, mut acked): (Vec<KnownLease>, Vec<usize>) = Default::default();

            for (step, pick, ticks) in steps {
                let picked = (!known.is_empty()).then(|| pick.index(known.len()));
                match (step, picked.map(|index| &mut known[index])) {
                    (0..=3, _) => if let Some(message) = ready.pop_front() {
                        let receipt = leases.grant(Tenant::WHOLE, message, at(now + ticks), at(now + CEILING));
                        known.push(KnownLease { receipt, message, ends: now + ticks, ceiling: now + CEILING, settled: None, lost: false });
                    },
                    (4..=5, Some(lease)) => {
                        let (nack, reject) = (Settlement::Nack { delay: None, reason: "".into() }, Settlement::Reject { reason: "".into() });
                        let how = &[Settlement::Ack, Settlement::Ack, nack, Settlement::Release, reject][ticks as usize - 1];
                        let expected = match lease.settled {
                            _ if lease.live(now) => Ok(Some(lease.message)),
                            Some(earlier) if earlier == how.name() => Ok(None),
                            _ => Err(Denied::Stale),
                        };
                        prop_assert_eq!(&leases.settle(lease.receipt, how, at(now)), &expected);
                        if let Ok(Some(message)) = expected {
                            lease.settled = Some(how.name());
                            if matches!(how, Settlement::Ack | Settlement::Reject { .. }) { acked.push(message) } else { ready.push_back(message) }
                        }
                    }
                    (6..=8, Some(lease)) => {
                        let result = leases.extend(lease.receipt, Duration::from_millis(ticks), at(now));
                        if !lease.live(now) {
                            prop_assert_eq!(result, Err(Denied::Stale));
                        } else if now + ticks > lease.ceiling {
                            prop_assert_eq!(result, Err(Denied::TooLong(Duration::from_millis(lease.ceiling - now))));
                        } else {
                            lease.ends = now + ticks;
                            prop_assert_eq!(result, Ok(at(lease.ends)));
                        }
                    }
                    (9..=12, _) => now += 1,
                    (13..=14, _) => ready.extend(leases.expire(at(now))),
                    (15, _) => {
                        ready.extend(leases.clear());
                        known.iter_mut().for_each(|lease| lease.lost = true);
                    }
                    _ => {}
                }
                for message in 0..MESSAGES {
                    let holders = known.iter().filter(|lease| lease.message == message && lease.live(now)).count();
                    prop_assert!(holders + ready.iter().chain(&acked).filter(|it| **it == message).count() <= 1);
                }
            }

            ready.extend(leases.expire(at(now + CEILING) + REMEMBER_FOR));
            let mut all: Vec<usize> = ready.into_iter().chain(acked).collect();
            all.sort_unstable();
            prop_assert_eq!(all, (0..MESSAGES).collect::<Vec<_>>());
            prop_assert!(leases.len() == 0 && !leases.remembers_any());
        }
    }
}
