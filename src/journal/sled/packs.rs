//! Packs: all the writes of one flush as one sled record.
//!
//! sled rewrites each leaf that a flush has changed, and syncs one file for each size of leaf. A pack is alone in its
//! tree, so a flush that writes a pack rewrites one leaf, however many trees its writes are for. Those writes stay in
//! memory until a *checkpoint* applies them to their trees. Most messages are gone by then, and never reach a tree.
//!
//! Flush number `n` goes into the tree `pack-{n % SLOTS}`. A checkpoint also stores the totals, which have its number. So
//! the packs with higher numbers are the ones to replay, and a checkpoint is due before one of those is overwritten.
//!
//! A pack is its flush's number as a `u64`, followed by its writes. A write is a tree's index in [`Tree::ALL`] as a `u8`,
//! the lengths of the key and the value as `u32`s, the key and the value. A removal has the length [`REMOVED`] and no
//! value. All numbers are big-endian.

use std::{io, ops::Range};

use bytes::{Buf, BufMut};
use foldhash::HashMap;

use crate::journal::disk::{Blob, Tree, damaged};

/// Part of the disk format.
pub const SLOTS: u64 = 32;
/// A pack's key in its tree.
pub const KEY: &[u8] = b"pack";
/// A larger flush goes straight to the trees. sled keeps every pack in memory.
const MAX_PACK_BYTES: usize = 512 << 10;
/// A checkpoint is also due when the unapplied writes have this size.
const MAX_UNAPPLIED_BYTES: usize = 4 << 20;
const REMOVED: u32 = u32::MAX;
/// The size of the number with which a pack begins.
const NUMBER_BYTES: usize = size_of::<u64>();

/// The writes that are in packs, or are about to be, and are not in their trees yet.
pub struct Unapplied {
    /// For each tree, the last value of each key. `None` is a removal.
    trees: [HashMap<Blob, Option<Location>>; Tree::ALL.len()],
    bytes: usize,
    /// The packs since the last checkpoint. They share their memory with sled's copies.
    packs: Vec<Blob>,
    /// The next pack, which lacks only its number.
    unflushed: Vec<u8>,
}

/// Where a value is.
struct Location {
    /// An index in [`Unapplied::packs`]. The one after the last stands for the next pack.
    pack: usize,
    bytes: Range<usize>,
}

impl Default for Unapplied {
    fn default() -> Self {
        Self { trees: Default::default(), bytes: 0, packs: Vec::new(), unflushed: vec![0; NUMBER_BYTES] }
    }
}

pub fn tree_name(slot: u64) -> String {
    format!("pack-{slot}")
}

impl Unapplied {
    /// Replays those of `packs` that were written after flush number `checkpoint`. Also returns the error for a pack that
    /// is damaged or missing. The later ones are replayed all the same, for the tools that rescue what they can.
    pub fn replay(checkpoint: u64, packs: &[Blob]) -> (Self, io::Result<()>) {
        let numbered = packs.iter().map(|pack| pack.first_chunk().map(|number| (u64::from_be_bytes(*number), pack)));
        let mut result = Ok(());
        let numbered =
            numbered.filter_map(|pack| pack.ok_or_else(|| result = Err(damaged("a pack is too short"))).ok());
        let mut later: Vec<_> = numbered.filter(|(number, _)| *number > checkpoint).collect();
        later.sort_unstable_by_key(|(number, _)| *number);
        let mut unapplied = Self::default();
        for (number, pack) in later {
            let is_whole = unapplied.read_writes(pack).is_some();
            unapplied.packs.push(pack.clone());
            if !is_whole || number - checkpoint != unapplied.packs.len() as u64 {
                result = Err(damaged(format!("write {number} is damaged, or one before it is missing")));
            }
        }
        (unapplied, result)
    }

    fn read_writes(&mut self, pack: &[u8]) -> Option<()> {
        let mut writes = &pack[NUMBER_BYTES..];
        while !writes.is_empty() {
            let tree = *Tree::ALL.get(usize::from(writes.try_get_u8().ok()?))?;
            let (key_length, value_length) = (writes.try_get_u32().ok()?, writes.try_get_u32().ok()?);
            let key = writes.split_off(..key_length as usize)?;
            let value = if value_length == REMOVED { None } else { Some(writes.split_off(..value_length as usize)?) };
            self.remember(tree, key, value, pack.len() - writes.len());
        }
        Some(())
    }

    /// `None` if the tree itself has the key's last value.
    pub fn get(&self, tree: Tree, key: &[u8]) -> Option<Option<Blob>> {
        self.trees[tree as usize].get(key).map(|location| self.value(location.as_ref()))
    }

    fn value(&self, location: Option<&Location>) -> Option<Blob> {
        let Location { pack, bytes } = location?;
        Some(self.packs.get(*pack).map_or(&*self.unflushed, |pack| pack)[bytes.clone()].into())
    }

    /// The keys that have been written or removed.
    pub fn keys(&self, tree: Tree) -> impl Iterator<Item = &Blob> {
        self.trees[tree as usize].keys()
    }

    pub fn is_empty(&self) -> bool {
        self.trees.iter().all(HashMap::is_empty)
    }

    /// Inserts a value, or with `None` removes it.
    pub fn write(&mut self, tree: Tree, key: &[u8], value: Option<&[u8]>) {
        self.add_to_pack(tree, key, value);
        self.remember(tree, key, value, self.unflushed.len());
    }

    /// Removes a key that its tree does not have. That leaves nothing for a checkpoint to do.
    pub fn remove_unapplied(&mut self, tree: Tree, key: &[u8]) {
        self.add_to_pack(tree, key, None);
        let old = self.trees[tree as usize].remove(key);
        self.uncount(key, old);
    }

    fn add_to_pack(&mut self, tree: Tree, key: &[u8], value: Option<&[u8]>) {
        self.unflushed.put_u8(tree as u8);
        self.unflushed.put_u32(key.len() as u32);
        self.unflushed.put_u32(value.map_or(REMOVED, |value| value.len() as u32));
        self.unflushed.put_slice(key);
        self.unflushed.put_slice(value.unwrap_or_default());
    }

    /// The value ends at the offset `end` in the next pack.
    fn remember(&mut self, tree: Tree, key: &[u8], value: Option<&[u8]>, end: usize) {
        self.bytes += key.len() + value.map_or(0, <[u8]>::len);
        let location = value.map(|value| Location { pack: self.packs.len(), bytes: end - value.len()..end });
        let old = self.trees[tree as usize].insert(key.into(), location);
        self.uncount(key, old);
    }

    fn uncount(&mut self, key: &[u8], old: Option<Option<Location>>) {
        self.bytes -= old.map_or(0, |old| key.len() + old.map_or(0, |old| old.bytes.len()));
    }

    /// Whether the next flush must be a checkpoint.
    pub fn needs_checkpoint(&self) -> bool {
        self.packs.len() as u64 >= SLOTS || self.unflushed.len() > MAX_PACK_BYTES || self.bytes > MAX_UNAPPLIED_BYTES
    }

    /// The pack of the writes since the last flush.
    pub fn take_pack(&mut self, number: u64) -> Blob {
        self.unflushed[..NUMBER_BYTES].copy_from_slice(&number.to_be_bytes());
        let pack = Blob::from(&*self.unflushed);
        self.unflushed.truncate(NUMBER_BYTES);
        self.packs.push(pack.clone());
        pack
    }

    /// All the writes, for a checkpoint. They are in order, which keeps sled's leaves full.
    pub fn take_all(&mut self) -> Vec<(Tree, Blob, Option<Blob>)> {
        let mut all = Vec::with_capacity(self.trees.iter().map(HashMap::len).sum());
        for (tree, writes) in Tree::ALL.into_iter().zip(&self.trees) {
            let first = all.len();
            all.extend(writes.iter().map(|(key, location)| (tree, key.clone(), self.value(location.as_ref()))));
            all[first..].sort_unstable_by(|one, other| one.1.cmp(&other.1));
        }
        self.trees.iter_mut().for_each(HashMap::clear);
        self.packs.clear();
        self.unflushed.truncate(NUMBER_BYTES);
        self.bytes = 0;
        all
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn any_write() -> impl Strategy<Value = (Tree, Vec<u8>, Option<Vec<u8>>)> {
        (prop::sample::select(&Tree::ALL[..]), prop::collection::vec(0..2u8, 0..3), any::<Option<Vec<u8>>>())
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_replay_gives_the_writes_after_the_checkpoint_and_notices_a_missing_pack(
            flushes in prop::collection::vec(prop::collection::vec(any_write(), 0..5), 3..9),
            checkpoint in 0..2u64,
        ) {
            let (mut written, mut packs) = (Unapplied::default(), Vec::new());
            for (number, writes) in (1..).zip(&flushes) {
                writes.iter().for_each(|(tree, key, value)| written.write(*tree, key, value.as_deref()));
                packs.insert(0, written.take_pack(number));
                if number == checkpoint {
                    written.take_all();
                }
            }
            let (mut replayed, result) = Unapplied::replay(checkpoint, &packs);
            prop_assert!(result.is_ok());
            prop_assert_eq!((replayed.bytes, replayed.take_all()), (written.bytes, written.take_all()));
            packs.remove(1);
            prop_assert!(Unapplied::replay(checkpoint, &packs).1.is_err());
        }

        #[test]
        fn each_key_has_its_last_value_whether_that_is_flushed_or_not(
            steps in prop::collection::vec((any_write(), any::<bool>(), any::<bool>()), 0..30),
        ) {
            let (mut unapplied, mut expected) = (Unapplied::default(), std::collections::BTreeMap::new());
            for ((tree, key, value), is_in_tree, flushes) in steps {
                if value.is_none() && !is_in_tree {
                    unapplied.remove_unapplied(tree, &key);
                    expected.remove(&(tree, key.clone()));
                } else {
                    unapplied.write(tree, &key, value.as_deref());
                    expected.insert((tree, key.clone()), value.map(Blob::from));
                }
                if flushes {
                    unapplied.take_pack(1);
                }
                prop_assert_eq!(unapplied.get(tree, &key), expected.get(&(tree, key)).cloned());
            }
            let bytes = expected.iter().map(|((_, key), value)| key.len() + value.as_ref().map_or(0, |it| it.len()));
            prop_assert_eq!(unapplied.bytes, bytes.sum::<usize>());
            let expected: Vec<_> = expected.into_iter().map(|((tree, key), value)| (tree, key.into(), value)).collect();
            prop_assert_eq!(unapplied.take_all(), expected);
        }

        #[test]
        fn no_pack_panics(pack in prop::collection::vec(prop_oneof![0..3u8, any::<u8>()], 0..40)) {
            let is_too_short = pack.len() < 8;
            prop_assert!(Unapplied::replay(0, &[pack.into()]).1.is_err() || !is_too_short);
        }
    }
}
