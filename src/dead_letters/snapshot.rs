//! Which dead letters a listing counted, in a few kilobytes that the caller keeps.
//!
//! A snapshot has a fingerprint of each of the newest letters, so those are recognised whatever else has come or gone. Of
//! any older ones it has only a summary. A first scan picks out the letters that could be those, and they count as found
//! only if their summary is the same. Times of death come from many clocks, so they only guide that choice.

use std::{
    cmp::Reverse,
    collections::{BinaryHeap, HashMap},
};

use ring::digest::{Context, SHA256};
use serde::{Deserialize, Serialize};

use super::DeadLetter;
use crate::message::Value;

const MAX_FINGERPRINTS: usize = 1000;

/// What stays the same when a letter is requeued, copied, or moved to another dead-letter queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Identity {
    millisecond: i64,
    fingerprint: u64,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Snapshot {
    newest: Vec<u64>,
    older: Summary,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
struct Summary {
    count: usize,
    /// Of the fingerprints, so it does not depend on their order.
    sum: u64,
    latest_millisecond: Option<i64>,
}

#[derive(Default)]
pub struct SnapshotBuilder {
    newest: BinaryHeap<Reverse<Identity>>,
    older: Summary,
}

/// How many letters there are with each fingerprint.
#[derive(Default)]
pub struct Counted(HashMap<u64, u32>);

/// Looks for a snapshot's letters, in the order of their queue.
pub struct Recount {
    newest: Counted,
    wanted: Summary,
    older: Summary,
    found: Counted,
}

impl Identity {
    pub fn of(DeadLetter { message, death, .. }: &DeadLetter) -> Self {
        let millisecond = death.at.as_millisecond();
        // The broker keeps the time of a message's first death, and only counts those that follow.
        let deaths = match message.properties.headers.get("x-death") {
            Some(Value::List(records)) => match records.first() {
                Some(Value::Table(record)) => record.get("count"),
                _ => None,
            },
            _ => None,
        };
        let deaths = if let Some(Value::Int(count)) = deaths { *count } else { 1 };
        let mut digest = Context::new(&SHA256);
        for number in [millisecond, deaths, death.attempts.into(), crc32fast::hash(&message.body).into()] {
            digest.update(&number.to_be_bytes());
        }
        for text in [message.id.as_deref(), death.queue.as_deref(), Some(&death.reason)].map(Option::unwrap_or_default)
        {
            digest.update(&(text.len() as u64).to_be_bytes());
            digest.update(text.as_bytes());
        }
        let fingerprint = u64::from_be_bytes(*digest.finish().as_ref().first_chunk().expect("SHA-256 has 32 bytes"));
        Self { millisecond, fingerprint }
    }
}

impl Summary {
    fn add(&mut self, letter: Identity) {
        self.count += 1;
        self.sum = self.sum.wrapping_add(letter.fingerprint);
        self.latest_millisecond = self.latest_millisecond.max(Some(letter.millisecond));
    }
}

impl SnapshotBuilder {
    pub fn add(&mut self, letter: Identity) {
        self.newest.push(Reverse(letter));
        if self.newest.len() > MAX_FINGERPRINTS
            && let Some(Reverse(oldest)) = self.newest.pop()
        {
            self.older.add(oldest);
        }
    }

    pub fn finish(self) -> Snapshot {
        let newest = self.newest.into_sorted_vec().into_iter().map(|Reverse(letter)| letter.fingerprint);
        Snapshot { newest: newest.collect(), older: self.older }
    }
}

impl Snapshot {
    pub(super) fn newest(&self) -> Counted {
        let mut newest = Counted::default();
        self.newest.iter().for_each(|fingerprint| newest.add(*fingerprint));
        newest
    }

    /// `None` if the newest letters are all that it has.
    pub(super) fn recount(&self) -> Option<Recount> {
        let recount = || Recount {
            newest: self.newest(),
            wanted: self.older,
            older: Summary::default(),
            found: Counted::default(),
        };
        (self.older.count > 0).then(recount)
    }
}

impl Counted {
    fn add(&mut self, fingerprint: u64) {
        *self.0.entry(fingerprint).or_default() += 1;
    }

    /// Whether it is one of them. Each is taken once, so a later repeat of a letter is not.
    pub fn take(&mut self, letter: Identity) -> bool {
        self.0.get_mut(&letter.fingerprint).filter(|left| **left > 0).map(|left| *left -= 1).is_some()
    }
}

impl Recount {
    pub fn add(&mut self, letter: Identity) {
        if self.newest.take(letter) {
            self.found.add(letter.fingerprint);
        } else if self.older.count < self.wanted.count && Some(letter.millisecond) <= self.wanted.latest_millisecond {
            self.older.add(letter);
            self.found.add(letter.fingerprint);
        }
    }

    /// The counted letters that are still there. `None` if they cannot be told from others.
    pub fn finish(self, is_truncated: bool) -> Option<Counted> {
        let is_certain = match is_truncated {
            true => self.older == self.wanted && self.newest.0.values().all(|left| *left == 0),
            false => self.older == self.wanted || self.older.count == 0,
        };
        is_certain.then_some(self.found)
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};
    use rand::{Rng, SeedableRng, rngs::StdRng};

    use super::*;

    /// The letters of `queue` that the snapshot of `listed` selects.
    fn selected(listed: &[Identity], queue: &[Identity]) -> Option<Vec<Identity>> {
        let mut builder = SnapshotBuilder::default();
        listed.iter().for_each(|letter| builder.add(*letter));
        let snapshot = builder.finish();
        let mut counted = match snapshot.recount() {
            None => snapshot.newest(),
            Some(mut recount) => {
                queue.iter().for_each(|letter| recount.add(*letter));
                recount.finish(false)?
            }
        };
        Some(queue.iter().copied().filter(|letter| counted.take(*letter)).collect())
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_snapshot_selects_the_counted_letters_that_are_left_or_nothing(
            seed: u64,
            count in prop_oneof![0..20usize, MAX_FINGERPRINTS - 2..MAX_FINGERPRINTS + 50],
            gone in vec(any::<prop::sample::Index>(), 0..3),
            arrivals in vec((0..12i64, any::<prop::sample::Index>(), prop::bool::weighted(0.3)), 0..4),
        ) {
            let mut random = StdRng::seed_from_u64(seed);
            let mut letter = |millisecond| Identity { millisecond, fingerprint: random.random() };
            let listed: Vec<Identity> = (0..count).map(|n| letter(n as i64 % 10)).collect();
            let mut left = listed.clone();
            for index in &gone {
                if !left.is_empty() {
                    left.remove(index.index(left.len()));
                }
            }
            let mut queue = left.clone();
            for (millisecond, index, is_amid) in &arrivals {
                queue.insert(if *is_amid { index.index(queue.len() + 1) } else { queue.len() }, letter(*millisecond));
            }
            match selected(&listed, &queue) {
                Some(selected) => prop_assert_eq!(selected, left),
                None => prop_assert!(count > MAX_FINGERPRINTS && (!gone.is_empty() || arrivals.iter().any(|it| it.2))),
            }
        }
    }

    #[test]
    fn a_later_repeat_of_a_counted_letter_is_not_selected() {
        let letter = Identity { millisecond: 0, fingerprint: 1 };
        for count in [2, MAX_FINGERPRINTS + 2] {
            assert_eq!(selected(&vec![letter; count], &vec![letter; count + 1]).unwrap().len(), count);
        }
    }
}
