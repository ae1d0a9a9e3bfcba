//! The sled database, and the maintenance that bounds its memory use and file size.

use std::{io, mem, path::Path, thread, time::Instant};

use bytesize::MIB;

use super::{
    metadata,
    packs::{self, Unapplied},
    slabs,
};
use crate::{
    journal::{
        disk::{Blob, Disk, Slice, Source, Tree, damaged},
        folder::Folder,
        record::TOTALS_KEY,
        store::read_totals,
        totals::Totals,
        watchdog::Heartbeat,
    },
    telemetry::metrics::METRICS,
};

/// Part of the disk format.
const FANOUT: usize = 64;
const CACHE_BYTES: usize = 8 * MIB as usize;
const SLICE_ENTRIES: usize = 512;
const SLICE_BYTES: usize = 4 * MIB as usize;
/// What an entry takes in sled's memory besides its value: its key, and its share of a leaf.
const ENTRY_BYTES: u64 = 128;
/// sled never evicts a leaf that was written since it opened, so it is reopened once this many bytes are pinned. Larger
/// files take longer to open, so the threshold grows from the first value to the second.
const REOPEN_AT: [u64; 2] = [12 * MIB, 32 * MIB];
/// sled's compaction would keep moving the packs, and make each flush sync more files. Smaller files are compacted only
/// when their space is given back.
const COMPACT_ABOVE: u64 = 128 * MIB;

#[derive(Clone)]
pub struct Trees {
    trees: Vec<sled::Tree<FANOUT>>,
    packs: Vec<sled::Tree<FANOUT>>,
    db: sled::Db<FANOUT>,
}

pub struct Database {
    /// `None` only while it is being reopened.
    trees: Option<Trees>,
    unapplied: Unapplied,
    /// Some writes since the last flush are in their trees already, so the next flush must be a checkpoint.
    has_applied: bool,
    /// sled may have packs, even if they are outdated.
    has_packs: bool,
    pub folder: Folder,
    pub heartbeat: Heartbeat,
    /// No message in sled's tree `untried` has a higher id.
    last_untried: Blob,
    /// Keys with this id or a later one were written since sled was opened.
    first_new: Option<[u8; 16]>,
    /// An estimate of the bytes that sled cannot evict.
    pinned: u64,
    reopen_at: u64,
    /// The count and total bytes of the writes under ids before `first_new`, since the last flush.
    old_writes: (u64, u64),
    /// The timers of scheduled messages that were written since the last flush.
    scattered_timers: u64,
    /// The lowest difference between file size and live bytes since the last truncation. Compression can make it
    /// negative.
    least_overhead: i64,
}

impl Trees {
    /// With compaction, a flush would move leaves to compact the files, and hang on a damaged one.
    pub fn open_without_compaction(path: &Path) -> io::Result<Self> {
        Self::open(path, sled::Config { target_heap_file_fill_ratio: 0.0, ..sled::Config::new() })
    }

    fn open(path: &Path, config: sled::Config) -> io::Result<Self> {
        metadata::finish_interrupted_opening(path)?;
        let config = config.path(path).flush_every_ms(None).cache_capacity_bytes(CACHE_BYTES);
        let open = || {
            let db: sled::Db<FANOUT> = config.zstd_compression_level(-7).open()?;
            let trees = Tree::ALL.iter().map(|tree| db.open_tree(tree.name())).collect::<io::Result<_>>()?;
            let packs =
                (0..packs::SLOTS).map(|slot| db.open_tree(packs::tree_name(slot))).collect::<io::Result<_>>()?;
            Ok(Self { trees, packs, db })
        };
        // Opening waits for jobs on the current rayon pool, which on the writer's pool of one would never run.
        thread::scope(|scope| scope.spawn(open).join()).map_err(|_| damaged("sled cannot read it"))?
    }

    /// sled does not store the leaf of a tree that was never written to. Once its cache has evicted that leaf, every
    /// read of the tree spins for ever.
    pub fn open_for_writing(path: &Path, compacts: bool) -> io::Result<Self> {
        let opened =
            if compacts { Self::open(path, sled::Config::new()) } else { Self::open_without_compaction(path) }?;
        for tree in opened.trees.iter().chain(&opened.packs) {
            tree.insert([], [].as_slice())?;
            tree.remove([])?;
        }
        Ok(opened)
    }

    pub fn tree(&self, tree: Tree) -> &sled::Tree<FANOUT> {
        &self.trees[tree as usize]
    }

    pub fn pack(&self, slot: u64) -> io::Result<Option<Blob>> {
        self.packs[slot as usize].get(packs::KEY)
    }
}

/// Fills the slice up to its limits. After an error, it holds the entries that were read before it.
pub fn fill(slice: &mut Slice, entries: impl Iterator<Item = io::Result<(Blob, Blob)>>) -> io::Result<()> {
    let mut bytes = 0;
    for entry in entries {
        let (key, value) = entry?;
        if slice.entries.len() == SLICE_ENTRIES || bytes >= SLICE_BYTES {
            slice.next = Some(key);
            break;
        }
        bytes += value.len();
        slice.entries.push((key, value));
    }
    Ok(())
}

impl Database {
    pub fn open(folder: Folder, heartbeat: Heartbeat) -> io::Result<Self> {
        folder.sync_all(&heartbeat)?;
        let trees = Some(heartbeat.during(|| Trees::open_for_writing(&folder.database(), false))?);
        folder.sync_all(&heartbeat)?;
        let mut database = Self {
            trees,
            unapplied: Unapplied::default(),
            has_applied: false,
            has_packs: false,
            folder,
            heartbeat,
            last_untried: Blob::default(),
            first_new: None,
            pinned: 0,
            reopen_at: REOPEN_AT[0],
            old_writes: (0, 0),
            scattered_timers: 0,
            least_overhead: 0,
        };
        database.replay()?;
        database.check_flushes()?;
        Ok(database)
    }

    fn replay(&mut self) -> io::Result<()> {
        let Totals { flushes: checkpoint, last_id, .. } = read_totals(self)?.unwrap_or_default();
        self.last_untried = last_id.into();
        let packs = (0..packs::SLOTS).filter_map(|slot| self.call(|trees| trees.pack(slot)).transpose());
        let packs = packs.collect::<io::Result<Vec<_>>>()?;
        let (unapplied, result) = Unapplied::replay(checkpoint, &packs);
        (self.unapplied, self.has_packs) = (unapplied, !packs.is_empty());
        result
    }

    fn write(&mut self, tree: Tree, key: &[u8], value: Option<&[u8]>) -> io::Result<()> {
        if self.has_applied {
            return self.apply(tree, key, value.map(Blob::from));
        }
        match value {
            None if self.is_beyond_tree(tree, key) => self.unapplied.remove_unapplied(tree, key),
            _ => self.unapplied.write(tree, key, value),
        }
        if self.unapplied.needs_checkpoint() { self.apply_all() } else { Ok(()) }
    }

    /// Whether this is a message that has not reached sled's tree. Most are confirmed before a checkpoint, and never do.
    fn is_beyond_tree(&self, tree: Tree, key: &[u8]) -> bool {
        tree == Tree::Untried && key != TOTALS_KEY && *key > *self.last_untried
    }

    // `apply_batch` leaks memory for every record.
    fn apply(&mut self, tree: Tree, key: &[u8], value: Option<Blob>) -> io::Result<()> {
        if self.is_beyond_tree(tree, key) {
            if value.is_none() {
                return Ok(());
            }
            self.last_untried = key.into();
        }
        let new = value.as_ref().map(|value| value.len());
        let old = self.call(|trees| match value {
            Some(value) => trees.tree(tree).insert(key, value),
            None => trees.tree(tree).remove(key),
        })?;
        if old.is_some() || new.is_some() {
            self.wrote(tree, key, old.map(|old| old.len()), new);
        }
        Ok(())
    }

    fn apply_all(&mut self) -> io::Result<()> {
        self.has_applied = true;
        self.unapplied.take_all().into_iter().try_for_each(|(tree, key, value)| self.apply(tree, &key, value))
    }

    /// Brings the trees up to date. Call it only with everything flushed.
    fn checkpoint(&mut self) -> io::Result<()> {
        if self.unapplied.is_empty() {
            return Ok(());
        }
        self.apply_all()?;
        self.sync()
    }

    /// Deletes the packs, which still have the bodies of messages that are gone. Call it only with everything flushed.
    pub fn delete_packs(&mut self) -> io::Result<()> {
        if !mem::take(&mut self.has_packs) {
            return Ok(());
        }
        self.apply_all()?;
        self.call(|trees| trees.packs.iter().try_for_each(|tree| tree.remove(packs::KEY).map(drop)))?;
        self.sync()
    }

    fn sync(&mut self) -> io::Result<()> {
        self.folder.make_room()?;
        let began = Instant::now();
        let stats = self.call(|trees| trees.db.flush())?;
        METRICS.journal_flush.observe(began.elapsed().as_secs_f64());
        self.has_applied = false;
        // A write under an old id pins whatever else its leaf holds.
        let (keys, bytes) = mem::take(&mut self.old_writes);
        self.pinned += keys.min(stats.objects_flushed) * FANOUT as u64 * bytes.checked_div(keys).unwrap_or(0);
        self.pinned += mem::take(&mut self.scattered_timers).min(stats.objects_flushed) * FANOUT as u64 * ENTRY_BYTES;
        Ok(())
    }

    /// Detects lost writes: sled can mistake an unreadable log for a torn write, and roll back to an earlier flush.
    fn check_flushes(&mut self) -> io::Result<()> {
        let flushes = read_totals(self)?.map_or(0, |totals| totals.flushes);
        self.folder.check_flushes(flushes)
    }

    fn call<T>(&self, call: impl FnOnce(&Trees) -> io::Result<T>) -> io::Result<T> {
        self.heartbeat.during(|| call(self.trees.as_ref().expect("a failed reopening ends the process")))
    }

    /// Updates the estimate of pinned memory after an entry changed from `old` bytes to `new`.
    fn wrote(&mut self, tree: Tree, key: &[u8], old: Option<usize>, new: Option<usize>) {
        let [old, new] = [old, new].map(|size| size.map_or(0, |size| size as u64 + ENTRY_BYTES));
        let id = if tree == Tree::Timers { key.last_chunk() } else { key.first_chunk() };
        if self.first_new.is_none() && matches!(tree, Tree::Untried | Tree::Leases) && old == 0 && key != TOTALS_KEY {
            self.first_new = id.copied();
        }
        // Its timer can lie anywhere among the others, and so pins a leaf of its own.
        if tree == Tree::Scheduled {
            self.scattered_timers += 1;
        }
        let is_rewritten = key == TOTALS_KEY || matches!(tree, Tree::Counts | Tree::Unsent | Tree::Logs);
        if is_rewritten || (self.first_new.is_some() && id >= self.first_new.as_ref()) {
            self.pinned = (self.pinned + new).saturating_sub(old);
        } else {
            self.old_writes = (self.old_writes.0 + 1, self.old_writes.1 + old.max(new));
        }
    }

    /// Reopens sled if it has pinned too much memory. Call it only with everything flushed.
    pub fn release_memory(&mut self) -> io::Result<()> {
        if self.pinned < self.reopen_at {
            return Ok(());
        }
        let file_bytes = self.file_bytes()?;
        self.reopen_at = (file_bytes / 16).clamp(REOPEN_AT[0], REOPEN_AT[1]);
        self.reopen(file_bytes > COMPACT_ABOVE, |_| Ok(()))
    }

    /// Truncates the files if over `slack` bytes of them may have become free. `live` is the size of what the journal
    /// holds, before compression. Call it only with everything flushed.
    pub fn release_disk(&mut self, live: u64, slack: u64) -> io::Result<()> {
        let file_bytes = self.file_bytes()?;
        let overhead = file_bytes.cast_signed() - live.cast_signed();
        self.least_overhead = self.least_overhead.min(overhead);
        let maybe_free = overhead.abs_diff(self.least_overhead).min(file_bytes);
        // Each opening writes a snapshot, with a few dozen bytes for each leaf.
        if maybe_free <= slack || !self.folder.has_room_beside_reserve(MIB + file_bytes / 256)? {
            return Ok(());
        }
        // sled counts the slots that were freed last only after an opening. The flush then moves leaves into them.
        self.delete_packs()?;
        self.reopen(true, |_| Ok(()))?;
        self.call(|trees| trees.db.flush())?;
        self.reopen(live > COMPACT_ABOVE, |path| {
            // An opening replaces sled's logs with one synced snapshot, which names only the slots that are in use.
            drop(Trees::open_without_compaction(path)?);
            metadata::wait_until_unlocked(path)?;
            match slabs::truncate_unused(path) {
                Err(error) if error.kind() == io::ErrorKind::InvalidData => {
                    tracing::warn!(%error, "cannot give back the journal's unused disk space");
                    Ok(())
                }
                result => result,
            }
        })?;
        self.least_overhead = self.file_bytes()?.cast_signed() - live.cast_signed();
        Ok(())
    }

    fn file_bytes(&self) -> io::Result<u64> {
        // sled deletes outdated metadata files in the background, which can fail a count of the whole folder.
        self.heartbeat.during(|| slabs::total_bytes(&self.folder.database()))
    }

    fn reopen(&mut self, compacts: bool, while_closed: impl FnOnce(&Path) -> io::Result<()>) -> io::Result<()> {
        self.checkpoint()?;
        // Closing flushes, and opening writes a snapshot.
        self.folder.make_room()?;
        let path = self.folder.database();
        self.heartbeat.during(|| self.trees = None);
        self.heartbeat.during(|| metadata::wait_until_unlocked(&path))?;
        self.heartbeat.during(|| while_closed(&path))?;
        self.trees = Some(self.heartbeat.during(|| Trees::open_for_writing(&path, compacts))?);
        (self.first_new, self.pinned) = (None, 0);
        self.check_flushes()
    }
}

impl Source for Database {
    fn get(&mut self, tree: Tree, key: &[u8]) -> io::Result<Option<Blob>> {
        self.unapplied.get(tree, key).map_or_else(|| self.call(|trees| trees.tree(tree).get(key)), Ok)
    }
}

impl Disk for Database {
    fn insert(&mut self, tree: Tree, key: &[u8], value: &[u8]) -> io::Result<()> {
        self.write(tree, key, Some(value))
    }

    fn remove(&mut self, tree: Tree, key: &[u8]) -> io::Result<()> {
        self.write(tree, key, None)
    }

    fn range(&mut self, tree: Tree, first: &[u8], last: &[u8]) -> io::Result<Slice> {
        if self.unapplied.keys(tree).any(|key| (first..=last).contains(&&**key)) {
            self.checkpoint()?;
        }
        let mut slice = Slice::default();
        self.call(|trees| fill(&mut slice, trees.tree(tree).range(first..=last)))?;
        // sled's cache does not track what a short-lived iterator read, and so never evicts it. Timers are read
        // repeatedly, so they are counted once instead, when they are removed.
        if tree != Tree::Timers {
            self.pinned += slice.entries.iter().map(|(_, value)| value.len() as u64 + ENTRY_BYTES).sum::<u64>();
        }
        Ok(slice)
    }

    fn flush(&mut self, number: u64) -> io::Result<()> {
        if !self.has_applied {
            let pack = self.unapplied.take_pack(number);
            self.call(|trees| trees.packs[(number % packs::SLOTS) as usize].insert(packs::KEY, pack))?;
            self.has_packs = true;
        }
        self.sync()?;
        self.folder.note_flush(number)
    }
}

#[cfg(test)]
mod tests {
    use jiff::Timestamp;
    use proptest::prelude::{ProptestConfig, any, prop, prop_assert_eq, proptest};
    use rand::{RngCore, SeedableRng, rngs::StdRng};

    use super::*;
    use crate::{
        journal::{
            content::Content,
            record::CHUNK_BYTES,
            status::{Metadata, Progress, State, Status},
            store::{Store, read_content},
        },
        message::{Message, tests::sample},
    };

    fn open(path: &Path) -> Store<Database> {
        Store::open(Database::open(Folder::open(path, None).unwrap(), Heartbeat::default()).unwrap(), |_| Ok(()))
            .unwrap()
    }

    fn noise(size: usize) -> Message {
        let mut body = vec![0; size];
        StdRng::seed_from_u64(size as u64).fill_bytes(&mut body);
        sample("orders", body)
    }

    fn add(store: &mut Store<Database>, message: &Message) -> Status {
        let (id, metadata) = (store.next_id(Timestamp::now()), Metadata::of("default", message));
        let status = Status { id, metadata, progress: Progress::default() };
        store.add(status.clone(), Some(Content::of(message))).unwrap();
        status
    }

    fn park(store: &mut Store<Database>, status: &Status) -> Status {
        let parked = Status { progress: Progress { state: State::Parked, ..Progress::default() }, ..status.clone() };
        store.replace(status, Some(&parked)).unwrap();
        parked
    }

    #[test]
    fn bodies_around_the_chunk_size_read_back_and_leave_nothing_behind() {
        let _turn = crate::journal::take_turn();
        let dir = tempfile::tempdir().unwrap();
        let mut store = open(dir.path());
        let messages = [0, 1, CHUNK_BYTES, CHUNK_BYTES + 1, 2 * CHUNK_BYTES, 70 * CHUNK_BYTES + 5].map(noise);
        let statuses = messages.each_ref().map(|message| add(&mut store, message));
        store.flush().unwrap();
        drop(store);

        let mut store = open(dir.path());
        for (status, message) in statuses.into_iter().zip(messages) {
            assert_eq!(read_content(&mut store.disk, &status, true).unwrap(), Content::of(&message));
            let parked = park(&mut store, &status);
            assert_eq!(read_content(&mut store.disk, &parked, true).unwrap(), Content::of(&message));
            store.replace(&parked, None).unwrap();
        }
        store.flush().unwrap();
        store.disk.delete_packs().unwrap();
        let entries = store
            .disk
            .call(|trees| Ok(trees.trees.iter().chain(&trees.packs).map(|tree| tree.iter().count()).sum::<usize>()));
        assert_eq!((store.totals().bytes(), store.totals().records(), entries.unwrap()), (0, 0, 1));
    }

    #[test]
    fn every_flush_is_there_after_an_opening_whether_it_was_packed_or_not() {
        let _turn = crate::journal::take_turn();
        let (dir, mut held) = (tempfile::tempdir().unwrap(), Vec::new());
        for flushes in [1, packs::SLOTS - 1, packs::SLOTS, packs::SLOTS + 1, 2 * packs::SLOTS + 5] {
            let mut store = open(dir.path());
            for flush in 0..flushes {
                let message = noise(if flush == 40 { 600_000 } else { flush as usize });
                held.push((add(&mut store, &message), message));
                if flush % 3 == 2 {
                    store.replace(&held.swap_remove(flush as usize / 2).0, None).unwrap();
                }
                store.flush().unwrap();
            }
            drop(store);
            let mut store = open(dir.path());
            for (status, message) in &held {
                assert_eq!(read_content(&mut store.disk, status, true).unwrap(), Content::of(message));
            }
            let all = crate::message::MessageId::MIN..=crate::message::MessageId::MAX;
            assert_eq!(store.list(Tree::Untried, all).unwrap().0.len(), held.len());
        }
    }

    #[test]
    fn ids_ascend_after_a_restart_with_an_empty_journal_and_an_earlier_clock() {
        let _turn = crate::journal::take_turn();
        let dir = tempfile::tempdir().unwrap();
        let mut store = open(dir.path());
        let first = add(&mut store, &noise(1));
        store.replace(&first, None).unwrap();
        store.flush().unwrap();
        drop(store);
        assert!(open(dir.path()).next_id(Timestamp::UNIX_EPOCH) > first.id);
    }

    #[test]
    fn a_backlog_larger_than_the_cache_reads_back_beside_empty_trees() {
        let _turn = crate::journal::take_turn();
        let dir = tempfile::tempdir().unwrap();
        let (mut store, message) = (open(dir.path()), sample("orders", vec![0; 1024]));
        let ids: Vec<_> = (0..25_000).map(|_| add(&mut store, &message).id).collect();
        store.flush().unwrap();
        drop(store);

        // The bug that this guards against is an endless loop, so the reads run on another thread.
        let (mut store, (done, finished)) = (open(dir.path()), std::sync::mpsc::channel());
        let absent = store.next_id(Timestamp::now());
        let mut found = move |id| store.status(id).unwrap().is_some() && store.status(absent).unwrap().is_none();
        thread::spawn(move || done.send(ids.into_iter().step_by(8).all(&mut found)));
        assert_eq!(finished.recv_timeout(std::time::Duration::from_secs(90)), Ok(true));
    }

    /// Does what the journal's thread does after a group of writes.
    fn flush_and_release_memory(store: &mut Store<Database>) {
        store.flush().unwrap();
        store.disk.release_memory().unwrap();
    }

    #[test]
    fn disk_space_comes_back_and_what_is_live_stays() {
        let _turn = crate::journal::take_turn();
        type Stays = fn(usize) -> bool;
        let patterns: [Stays; 3] = [|index| index >= 180, |index| index % 10 == 0, |index| index < 20];
        for (stays, size) in patterns.into_iter().zip([100_000, 100_001, 100_002]) {
            let dir = tempfile::tempdir().unwrap();
            let mut store = open(dir.path());
            let message = |index| noise(size + 3 * index);
            let statuses: Vec<_> = (0..200).map(|index| add(&mut store, &message(index))).collect();
            flush_and_release_memory(&mut store);
            store.disk.release_disk(store.totals().bytes(), MIB).unwrap();
            for (index, status) in statuses.iter().enumerate().filter(|(index, _)| !stays(*index)) {
                store.replace(status, None).unwrap();
                // As in the replay of a large backlog, little of a file becomes free between two openings.
                if index % 8 == 1 {
                    store.flush().unwrap();
                    store.disk.reopen(false, |_| Ok(())).unwrap();
                }
            }
            flush_and_release_memory(&mut store);

            let live = store.totals().bytes();
            store.disk.release_disk(live, MIB).unwrap();
            let file_bytes = store.disk.file_bytes().unwrap();
            // A leaf takes up to a mebibyte, and each slab may keep a free slot.
            assert!(file_bytes < live + 5 * MIB, "{file_bytes} bytes of files hold {live}");
            drop(store);
            let mut store = open(dir.path());
            for (index, status) in statuses.iter().enumerate().filter(|(index, _)| stays(*index)) {
                assert_eq!(read_content(&mut store.disk, status, true).unwrap(), Content::of(&message(index)));
            }
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 8, ..crate::seeded() })]

        #[test]
        fn truncating_the_files_loses_no_message(
            rounds in prop::collection::vec((0..17u32, 1..80usize, any::<u64>()), 1..6),
        ) {
            let _turn = crate::journal::take_turn();
            let dir = tempfile::tempdir().unwrap();
            let (mut store, mut held) = (open(dir.path()), Vec::new());
            for (size_bits, count, removal_mask) in rounds {
                for message in (0..count).map(|index| noise((1 << size_bits) + index)) {
                    held.push((add(&mut store, &message), message));
                }
                store.flush().unwrap();
                let mut removals = (0..).map(|index| removal_mask.rotate_right(index / 8) & 1 == 1);
                for (status, _) in held.extract_if(.., |_| removals.next().unwrap()) {
                    store.replace(&status, None).unwrap();
                }
                store.flush().unwrap();
                store.disk.least_overhead = 0;
                store.disk.release_disk(0, 0).unwrap();
                for (status, message) in &held {
                    prop_assert_eq!(read_content(&mut store.disk, status, true).unwrap(), Content::of(message));
                }
            }
        }
    }
}
