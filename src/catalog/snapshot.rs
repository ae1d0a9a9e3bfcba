//! A copy of the catalog, its stored form, and how two copies merge.
//!
//! A merge keeps the later entry of each key. Its result does not depend on the order of merges, or on repeats. So
//! gateways that have seen the same copies agree, however the copies reached them.
//!
//! The stored form is a zstd frame with a checksum. It holds a [`Header`] and then one line for each entry.

use std::{
    collections::{BTreeMap, HashMap},
    io::{Read, Write},
    sync::Arc,
};

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::entry::{DELETED, Entry, Head, Item, Key, PURGED, queue_key};
use crate::{
    message::QueueName,
    topology::{Cataloged, Epoch},
};

const FORMAT: u32 = 1;
/// The most text that the entries of items may have together.
pub const MAX_ITEM_BYTES: usize = 32 << 20;
const MAX_TEXT_BYTES: usize = 2 * MAX_ITEM_BYTES;
const MAX_TOMBSTONES: usize = 10_000;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Snapshot {
    pub entries: BTreeMap<Key, Arc<Entry>>,
    /// Tombstones up to this version have been dropped. So if another copy has an entry that old, and this one lacks
    /// its key, the item was deleted. A copy that holds only some changes has 0.
    horizon: u64,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Header {
    catalog: u32,
    horizon: u64,
}

/// A line that is damaged, or that a later release wrote. It is written back as it is.
pub struct UnreadableLine {
    pub text: String,
    pub head: Option<Head>,
}

impl Snapshot {
    pub fn insert(&mut self, entry: Arc<Entry>) -> bool {
        let is_later = self.entries.get(&entry.key).is_none_or(|known| entry.replaces(known));
        is_later.then(|| self.entries.insert(entry.key.clone(), entry)).is_some()
    }

    /// Returns whether anything changed. `unreadable` are the lines of `other` that it has no entries for.
    pub fn merge(&mut self, other: &Self, unreadable: &[UnreadableLine]) -> bool {
        let (count, horizon) = (self.entries.len(), self.horizon);
        let other_has = |key: &Key| {
            other.entries.contains_key(key) || unreadable.iter().flat_map(|it| &it.head).any(|head| head.key == *key)
        };
        self.entries.retain(|key, entry| entry.version > other.horizon || other_has(key));
        let mut has_changed = self.entries.len() < count || other.horizon > horizon;
        for (key, entry) in &other.entries {
            has_changed |= (entry.version > horizon || self.entries.contains_key(key)) && self.insert(entry.clone());
        }
        self.horizon = horizon.max(other.horizon);
        has_changed
    }

    /// Drops the oldest tombstones, if there are too many, except the epochs of queues that have an entry. Returns whether it did.
    pub fn trim(&mut self) -> bool {
        self.trim_to(MAX_TOMBSTONES)
    }

    fn trim_to(&mut self, most: usize) -> bool {
        let is_kept = |entry: &Entry| {
            let queue = [PURGED, DELETED].iter().find_map(|kind| QueueName::new(entry.key.strip_prefix(kind)?).ok());
            entry.item.is_some() || queue.is_some_and(|queue| self.item(&queue_key(&queue)).is_some())
        };
        let droppable: HashMap<Key, u64> =
            self.entries.values().filter(|it| !is_kept(it)).map(|it| (it.key.clone(), it.version)).collect();
        let mut versions: Vec<u64> = droppable.values().copied().collect();
        let Some(last_dropped) = versions.len().checked_sub(most + 1) else { return false };
        self.horizon = self.horizon.max(*versions.select_nth_unstable(last_dropped).1);
        self.entries.retain(|key, _| droppable.get(key).is_none_or(|version| *version > self.horizon));
        true
    }

    pub fn latest_version(&self) -> u64 {
        self.entries.values().map(|entry| entry.version).fold(self.horizon, u64::max)
    }

    pub fn item(&self, key: &str) -> Option<&Item> {
        self.entries.get(key)?.item.as_ref()
    }

    pub fn items(&self) -> impl Iterator<Item = &Item> {
        self.entries.values().filter_map(|entry| entry.item.as_ref())
    }

    pub fn cataloged(&self) -> Cataloged {
        let mut all = Cataloged::default();
        for item in self.items().cloned() {
            match item {
                Item::Queue(queue) => all.queues.push(queue),
                Item::Exchange(exchange) => all.exchanges.push(exchange),
                Item::Binding(binding) => all.bindings.push(binding),
                Item::LetterHolder(holder) => all.letter_holders.push(holder),
                Item::Schedule(entry) => all.schedules.push(entry),
            }
        }
        let mut epochs = BTreeMap::<QueueName, Epoch>::new();
        for Entry { key, version, .. } in self.entries.values().map(Arc::as_ref) {
            let queue = |kind| QueueName::new(key.strip_prefix(kind)?).ok();
            queue(PURGED).into_iter().for_each(|queue| epochs.entry(queue).or_default().purged = *version);
            queue(DELETED).into_iter().for_each(|queue| epochs.entry(queue).or_default().deleted = *version);
        }
        Cataloged { epochs: epochs.into(), ..all }
    }

    pub fn encode(&self, unreadable: &[UnreadableLine]) -> Bytes {
        let header = serde_json::json!(Header { catalog: FORMAT, horizon: self.horizon }).to_string();
        let lines = self.entries.values().map(|entry| &entry.line).chain(unreadable.iter().map(|line| &line.text));
        let text = lines.fold(header + "\n", |text, line| text + line + "\n");
        let compress = || {
            let mut encoder = zstd::Encoder::new(Vec::new(), 1)?;
            encoder.include_checksum(true)?;
            encoder.write_all(text.as_bytes())?;
            encoder.finish()
        };
        compress().expect("a Vec grows as needed").into()
    }

    /// `None` if the whole is damaged, or has a later format. Lines that `known` has are not parsed again.
    pub fn decode(bytes: &[u8], known: &Self) -> Option<(Self, Vec<UnreadableLine>)> {
        let mut text = String::new();
        zstd::Decoder::new(bytes).ok()?.take(MAX_TEXT_BYTES as u64).read_to_string(&mut text).ok()?;
        let mut lines = text.lines();
        let Header { catalog: FORMAT, horizon } = serde_json::from_str(lines.next()?).ok()? else { return None };
        let known: HashMap<&str, &Arc<Entry>> = known.entries.values().map(|it| (it.line.as_str(), it)).collect();
        let (mut snapshot, mut unreadable) = (Self { horizon, ..Self::default() }, Vec::new());
        for line in lines {
            match known.get(line).map(|entry| Arc::clone(entry)).or_else(|| Entry::parse(line).map(Arc::new)) {
                Some(entry) => _ = snapshot.insert(entry),
                None => unreadable.push(UnreadableLine { text: line.into(), head: serde_json::from_str(line).ok() }),
            }
        }
        (text.len() < MAX_TEXT_BYTES).then_some((snapshot, unreadable))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::{message::QueueName, topology::Queue};

    fn entry(name: u8, version: u64, is_deleted: bool) -> Arc<Entry> {
        let item = Item::Queue(Queue::named(QueueName::new(&name.to_string()).unwrap()).into());
        Entry::new(item.key(), version, "", Some(&item).filter(|_| !is_deleted)).unwrap().into()
    }

    fn copy_of(changes: &[(u8, u64, bool)]) -> Snapshot {
        let mut snapshot = Snapshot::default();
        changes.iter().for_each(|&(name, version, is_deleted)| _ = snapshot.insert(entry(name, version, is_deleted)));
        snapshot
    }

    fn merged<'a>(copies: impl IntoIterator<Item = &'a Snapshot>) -> Snapshot {
        let mut all = Snapshot::default();
        copies.into_iter().for_each(|copy| _ = all.merge(copy, &[]));
        all
    }

    #[test]
    fn the_stored_form_of_the_first_catalog_is_read() {
        let text = include_str!("../../tests/fixtures/catalog-1.jsonl");
        let stored = zstd::encode_all(text.as_bytes(), 0).unwrap();
        let (snapshot, unreadable) = Snapshot::decode(&stored, &Snapshot::default()).unwrap();
        assert_eq!((snapshot.items().count(), snapshot.horizon, unreadable.len()), (4, 7, 0));
        assert_eq!(zstd::decode_all(&snapshot.encode(&[])[..]).unwrap(), text.as_bytes());
    }

    #[test]
    fn trimming_keeps_the_epoch_of_a_queue_that_has_an_entry() {
        let mut snapshot = copy_of(&[(1, 1, false)]);
        for (key, version) in [("purged/1", 2), ("deleted/1", 3), ("purged/2", 4), ("deleted/3", 5)] {
            snapshot.insert(Entry::new(key.into(), version, "", None).unwrap().into());
        }
        let old = snapshot.clone();
        assert!(snapshot.trim_to(1));
        for copy in [merged([&old, &snapshot]), merged([&snapshot, &old]), snapshot] {
            let epochs = copy.cataloged().epochs;
            let numbers: Vec<_> = epochs.iter().map(|(queue, it)| (&**queue, it.purged, it.deleted)).collect();
            assert_eq!(numbers, [("1", 2, 3), ("3", 0, 5)]);
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn copies_agree_in_whatever_order_they_merge(
            changes in prop::collection::vec(prop::collection::vec((0..4u8, 1..5u64, any::<bool>()), 0..6), 3),
        ) {
            let [a, b, c] = [0, 1, 2].map(|index| copy_of(&changes[index]));
            prop_assert_eq!(merged([&a, &b, &c]), merged([&merged([&c, &a]), &b, &a]));
        }

        #[test]
        fn an_old_copy_brings_back_nothing_even_after_tombstones_are_dropped(
            history in prop::collection::vec((0..6u8, any::<bool>()), 0..40),
            away_from in 0..40usize,
            kept in 0..3usize,
        ) {
            let history: Vec<_> = history.into_iter().zip(1..).map(|((name, gone), version)| (name, version, gone)).collect();
            let (mut old, mut current) = (copy_of(&history[..away_from.min(history.len())]), copy_of(&history));
            let expected: Vec<Item> = current.items().cloned().collect();
            current.trim_to(kept);
            prop_assert!(current.entries.len() <= expected.len() + kept);
            let stale = old.clone();
            old.merge(&current, &[]);
            prop_assert!(!current.merge(&stale, &[]));
            prop_assert_eq!(old.items().cloned().collect::<Vec<_>>(), expected);
        }

        #[test]
        fn damage_is_never_read_as_another_catalog(place in any::<prop::sample::Index>(), bit in 0..8) {
            let snapshot = copy_of(&[(1, 1, false), (2, 2, true), (3, 3, false)]);
            let mut bytes = snapshot.encode(&[]).to_vec();
            *place.get_mut(&mut bytes) ^= 1u8 << bit;
            prop_assert!(Snapshot::decode(&bytes, &Snapshot::default()).is_none_or(|(read, _)| read == snapshot));
        }
    }
}
