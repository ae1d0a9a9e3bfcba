//! One page of dead letters. Pages are sorted by time of death, so they do not depend on the queue's order.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, HashMap},
};

use super::{DeadLetter, Position, filter::pattern};

const MAX_REASONS_COUNTED: usize = 10_000;
const MAX_REASONS_SHOWN: usize = 50;

#[derive(Clone, Debug)]
pub struct PageRequest {
    pub is_newest_first: bool,
    pub cursor: Option<Position>,
    /// The page ends just before the cursor, instead of starting after it.
    pub is_backwards: bool,
    pub max: usize,
    pub max_bytes: usize,
}

pub struct Page<T = DeadLetter> {
    pub letters: Vec<T>,
    pub previous: Option<Position>,
    pub next: Option<Position>,
    /// How many are on earlier pages.
    pub offset: usize,
    /// How many pass the filter, on all pages.
    pub total: usize,
    /// The commonest patterns of their reasons, each with its count.
    pub reasons: Vec<(String, usize)>,
    /// The queue was too long to look through to its end.
    pub truncated: bool,
}

/// Keeps the `max` letters that are nearest to the cursor, or fewer if they would pass `max_bytes`.
pub struct PageBuilder<T = DeadLetter> {
    request: PageRequest,
    /// Each with its size.
    letters: BTreeMap<Position, (T, usize)>,
    bytes: usize,
    /// The nearest position that did not fit.
    end: Option<Position>,
    /// How many are at the cursor, or on its other side.
    behind_cursor: usize,
    total: usize,
    reasons: HashMap<String, usize>,
    pub truncated: bool,
}

impl<T> PageBuilder<T> {
    pub fn new(request: PageRequest) -> Self {
        let (letters, reasons) = (BTreeMap::new(), HashMap::new());
        Self { request, letters, bytes: 0, end: None, behind_cursor: 0, total: 0, reasons, truncated: false }
    }

    pub fn add(&mut self, position: Position, reason: &str, letter: T, weight: usize) {
        self.total += 1;
        let reason = pattern(reason);
        if self.reasons.len() < MAX_REASONS_COUNTED || self.reasons.contains_key(&reason) {
            *self.reasons.entry(reason).or_default() += 1;
        }
        let PageRequest { is_newest_first, ref cursor, is_backwards, max, max_bytes } = self.request;
        let descends = is_newest_first != is_backwards;
        let is_nearer = |one: &Position, other: &Position| if descends { one > other } else { one < other };
        if cursor.as_ref().is_some_and(|cursor| !is_nearer(cursor, &position)) {
            self.behind_cursor += 1;
        } else if self.end.as_ref().is_none_or(|end| is_nearer(&position, end)) {
            self.bytes += weight;
            self.letters.insert(position, (letter, weight));
        }
        while (self.letters.len() > max || (self.bytes > max_bytes && self.letters.len() > 1))
            && let Some((position, (_, weight))) =
                if descends { self.letters.pop_first() } else { self.letters.pop_last() }
        {
            self.bytes -= weight;
            self.end = Some(position);
        }
    }

    pub fn finish(self) -> Page<T> {
        let Self { request, letters, behind_cursor, total, reasons, truncated, .. } = self;
        let mut letters: Vec<_> = letters.into_iter().collect();
        if request.is_newest_first {
            letters.reverse();
        }
        let offset = if request.is_backwards { total - behind_cursor - letters.len() } else { behind_cursor };
        let previous = letters.first().filter(|_| offset > 0).map(|(position, _)| position.clone());
        let next = letters.last().filter(|_| offset + letters.len() < total).map(|(position, _)| position.clone());
        let mut reasons: Vec<_> = reasons.into_iter().collect();
        reasons.sort_by(|one, other| (Reverse(one.1), &one.0).cmp(&(Reverse(other.1), &other.0)));
        reasons.truncate(MAX_REASONS_SHOWN);
        let letters = letters.into_iter().map(|(_, (letter, _))| letter).collect();
        Page { letters, previous, next, offset, total, reasons, truncated }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::dead_letters::Position;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn paging_either_way_gives_each_letter_once_and_in_order(
            letters in prop::collection::vec((0..3i64, "[a_.]{0,2}", 1..5usize), 1..25),
            is_newest_first: bool,
            max in 1..6usize,
            max_bytes in 0..20usize,
        ) {
            let position = |n: usize| Position { millisecond: letters[n].0, id: letters[n].1.clone(), repeat: n as u32 };
            let page = |cursor: Option<Position>, is_backwards| {
                let cursor = cursor.map(|cursor| cursor.to_string().parse().unwrap());
                let mut page = PageBuilder::new(PageRequest { is_newest_first, cursor, is_backwards, max, max_bytes });
                (0..letters.len()).for_each(|n| page.add(position(n), "why 1", n, letters[n].2));
                page.finish()
            };
            let mut expected: Vec<usize> = (0..letters.len()).collect();
            expected.sort_by_key(|n| position(*n));
            if is_newest_first {
                expected.reverse();
            }
            let (mut current, mut seen) = (page(None, false), 0);
            loop {
                prop_assert_eq!((current.offset, &current.letters[..]), (seen, &expected[seen..][..current.letters.len()]));
                seen += current.letters.len();
                let Some(next) = current.next.clone() else { break };
                current = page(Some(next), false);
            }
            prop_assert_eq!((seen, &current.reasons), (letters.len(), &vec![("why *".to_owned(), letters.len())]));
            while let Some(previous) = current.previous {
                let end = current.offset;
                current = page(Some(previous), true);
                prop_assert_eq!(&current.letters[..], &expected[current.offset..end]);
            }
            prop_assert_eq!(current.offset, 0);
        }
    }
}
