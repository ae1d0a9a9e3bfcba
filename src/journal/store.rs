//! The trees, and the upkeep that keeps sled's memory and files small.

use std::{io, mem, ops::RangeInclusive, path::Path, thread};

use bytesize::MIB;
use jiff::Timestamp;

use super::{
    Counts, Failure, Page, Shelf, Stored,
    folder::Folder,
    record::{CHUNK_BYTES, Peek, Record, Setback, TALLY_KEY, Tally, chunk_key, damaged, decode, encode},
};
use crate::message::{Message, MessageId};

/// Part of the disk format.
const FANOUT: usize = 64;
const CACHE_BYTES: usize = 16 * MIB as usize;
const SCAN_RECORDS: usize = 512;
/// sled never evicts a leaf that was written since it opened, so it is reopened at this many bytes of them.
const REOPEN_AT: u64 = 32 * MIB;
/// Rebuilding stops the writer and holds everything in memory, so only a journal this small is rebuilt.
const REBUILD_UP_TO: u64 = 64 * MIB;

const ALWAYS_OPEN: &str = "a failed reopening ends the process";

type Tree = sled::Tree<FANOUT>;

struct Trees {
    messages: Tree,
    chunks: Tree,
    retrying: Tree,
    parked: Tree,
    db: sled::Db<FANOUT>,
}

pub struct Store {
    /// `None` only while it is being reopened.
    trees: Option<Trees>,
    folder: Folder,
    tally: Tally,
    last_id: MessageId,
    /// Ids above this were written since sled was opened.
    opened_at: MessageId,
    /// An estimate of the bytes that sled cannot evict.
    pinned: u64,
    /// Keys from before the opening that were removed since the last flush, and their bytes.
    old_removals: (u64, u64),
}

impl Trees {
    fn open(path: &Path) -> io::Result<Self> {
        let config = sled::Config::new().path(path).flush_every_ms(None).cache_capacity_bytes(CACHE_BYTES);
        // Opening waits for jobs on the current rayon pool, which on the writer's pool of one would never run.
        let opened = thread::scope(|scope| scope.spawn(|| config.zstd_compression_level(-7).open()).join());
        let db: sled::Db<FANOUT> = opened.map_err(|_| damaged("sled cannot read it"))??;
        // sled does not store the leaf of a tree that was never written to. Once its cache has evicted that leaf, every
        // read of the tree spins for ever.
        let tree = |name: &str| -> io::Result<Tree> {
            let tree = db.open_tree(name)?;
            tree.insert([], [].as_slice())?;
            tree.remove([])?;
            Ok(tree)
        };
        Ok(Self {
            messages: tree("messages")?,
            chunks: tree("chunks")?,
            retrying: tree("retrying")?,
            parked: tree("parked")?,
            db,
        })
    }

    fn all(&self) -> [&Tree; 4] {
        [&self.messages, &self.chunks, &self.retrying, &self.parked]
    }

    fn setback(&self, key: &[u8]) -> io::Result<Option<sled::InlineArray>> {
        match self.retrying.get(key)? {
            None => self.parked.get(key),
            found => Ok(found),
        }
    }
}

impl Store {
    pub fn open(folder: Folder) -> io::Result<Self> {
        let trees = Trees::open(&folder.database())?;
        let tally: Tally = trees.messages.get(TALLY_KEY)?.map(|bytes| decode(&bytes)).transpose()?.unwrap_or_default();
        let last_id = MessageId::from_bytes(&tally.last_id).unwrap_or(MessageId::MIN);
        Ok(Self { trees: Some(trees), folder, tally, last_id, opened_at: last_id, pinned: 0, old_removals: (0, 0) })
    }

    fn trees(&self) -> &Trees {
        self.trees.as_ref().expect(ALWAYS_OPEN)
    }

    pub fn folder(&mut self) -> &mut Folder {
        &mut self.folder
    }

    pub fn counts(&self) -> &Counts {
        &self.tally.counts
    }

    pub fn bytes(&self) -> u64 {
        self.tally.bytes
    }

    // Writes use `insert` and `remove`: `apply_batch` leaks memory for every record.
    pub fn insert(&mut self, broker: &str, message: &Message, now: Timestamp) -> io::Result<MessageId> {
        let id = self.last_id.next(now, rand::random());
        let record = Record::new(broker, message);
        let value = encode(&record);
        let mut bytes = value.len() as u64;
        self.trees().messages.insert(id.to_bytes(), value)?;
        for (index, chunk) in (0..record.summary.chunks()).zip(message.body.chunks(CHUNK_BYTES)) {
            self.trees().chunks.insert(chunk_key(id, index), chunk)?;
            bytes += chunk.len() as u64;
        }
        self.last_id = id;
        self.tally.bytes += bytes;
        self.pinned += bytes;
        *self.tally.counts.entry(record.summary.broker).or_default() += 1;
        Ok(id)
    }

    pub fn remove(&mut self, id: MessageId) -> io::Result<()> {
        let (trees, key) = (self.trees(), id.to_bytes());
        let Some(value) = trees.messages.remove(key)? else { return Ok(()) };
        let summary = decode::<Peek>(&value)?.summary;
        let mut bytes = value.len() as u64;
        for index in 0..summary.chunks() {
            bytes += trees.chunks.remove(chunk_key(id, index))?.map_or(0, |chunk| chunk.len() as u64);
        }
        trees.retrying.remove(key)?;
        trees.parked.remove(key)?;

        self.tally.bytes -= bytes;
        if let Some(count) = self.tally.counts.get_mut(&summary.broker) {
            *count -= 1;
        }
        if id > self.opened_at {
            self.pinned = self.pinned.saturating_sub(bytes);
        } else {
            self.old_removals.0 += 1 + u64::from(summary.chunks());
            self.old_removals.1 += bytes;
        }
        Ok(())
    }

    pub fn set_aside(&mut self, id: MessageId, failure: Failure) -> io::Result<()> {
        let (trees, key) = (self.trees(), id.to_bytes());
        let Some(value) = trees.messages.get(key)? else { return Ok(()) };
        let (into, out_of) =
            if failure.due.is_some() { (&trees.retrying, &trees.parked) } else { (&trees.parked, &trees.retrying) };
        let setback = encode(&Setback::new(decode::<Peek>(&value)?.summary, failure));
        let bytes = setback.len() as u64;
        into.insert(key, setback)?;
        out_of.remove(key)?;
        self.pinned += bytes;
        Ok(())
    }

    pub fn flush(&mut self) -> io::Result<()> {
        self.tally.last_id = self.last_id.to_bytes().into();
        self.tally.counts.retain(|_, count| *count > 0);
        self.trees().messages.insert(TALLY_KEY, encode(&self.tally))?;
        self.folder.make_room()?;
        let stats = self.trees().db.flush()?;
        // Removing an old key pins whatever else its leaf holds.
        let (keys, bytes) = mem::take(&mut self.old_removals);
        self.pinned += keys.min(stats.objects_flushed) * FANOUT as u64 * bytes.checked_div(keys).unwrap_or(0);
        Ok(())
    }

    /// Call it only with everything flushed: dropping a sled iterator flushes, and would do so without the tally.
    pub fn scan(&mut self, broker: &str, shelf: Shelf, ids: RangeInclusive<MessageId>) -> io::Result<Page> {
        let trees = self.trees.as_ref().expect(ALWAYS_OPEN);
        let tree = match shelf {
            Shelf::Untried => &trees.messages,
            Shelf::Retrying => &trees.retrying,
        };
        let mut heads = Vec::new();
        for (seen, entry) in tree.range(ids.start().to_bytes()..=ids.end().to_bytes()).enumerate() {
            let (key, value) = entry?;
            let id = MessageId::from_bytes(&key).ok_or_else(|| damaged("a key is not an id"))?;
            // The cache never hears of what a short-lived iterator read, and so never evicts it.
            self.pinned += value.len() as u64;
            if seen == SCAN_RECORDS {
                return Ok(Page { heads, next: Some(id) });
            }
            let (summary, due) = match shelf {
                Shelf::Untried if trees.setback(&key)?.is_some() => continue,
                Shelf::Untried => (decode::<Peek>(&value)?.summary, None),
                Shelf::Retrying => {
                    let setback: Setback = decode(&value)?;
                    let due = setback.due()?;
                    (setback.summary, due)
                }
            };
            if summary.broker == broker {
                heads.push(summary.head(id, due)?);
            }
        }
        Ok(Page { heads, next: None })
    }

    pub fn load(&self, id: MessageId) -> io::Result<Option<Stored>> {
        let (trees, key) = (self.trees(), id.to_bytes());
        let Some(value) = trees.messages.get(key)? else { return Ok(None) };
        let mut record: Record = decode(&value)?;
        if record.summary.chunks() > 0 {
            let chunk = |index| trees.chunks.get(chunk_key(id, index))?.ok_or_else(|| damaged("a chunk is missing"));
            let chunks = (0..record.summary.chunks()).map(chunk).collect::<io::Result<Vec<_>>>()?;
            record.body = chunks.concat().into();
        }
        let failure = trees.setback(&key)?.map(|value| decode::<Setback>(&value)?.into_failure()).transpose()?;
        Ok(Some(Stored { message: record.into_message()?, failure }))
    }

    /// Call it only straight after a flush.
    pub fn release_memory(&mut self) -> io::Result<()> {
        if self.pinned >= REOPEN_AT { self.reopen(|_| Ok(())) } else { Ok(()) }
    }

    /// sled does not shrink a file that it has emptied. When more than `slack` bytes are lost that way, this copies
    /// what is live into a new database. Call it only with everything flushed.
    pub fn release_disk(&mut self, slack: u64) -> io::Result<()> {
        let live = self.tally.bytes;
        let wasteful = live <= REBUILD_UP_TO && self.trees().db.size_on_disk()? > 4 * live + slack;
        if !wasteful || self.folder.free_space()? < 3 * live + MIB {
            return Ok(());
        }
        let replacement = Trees::open(&self.folder.replacement())?;
        for (from, to) in self.trees().all().into_iter().zip(replacement.all()) {
            for entry in from.iter() {
                let (key, value) = entry?;
                to.insert(key, value)?;
            }
        }
        if let Err(error) = replacement.db.flush() {
            // Dropping it would flush again, and hang.
            mem::forget(replacement);
            return Err(error);
        }
        drop(replacement);
        self.reopen(Folder::swap)
    }

    fn reopen(&mut self, while_closed: impl FnOnce(&Folder) -> io::Result<()>) -> io::Result<()> {
        self.trees = None;
        while_closed(&self.folder)?;
        self.trees = Some(Trees::open(&self.folder.database())?);
        self.opened_at = self.last_id;
        self.pinned = 0;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use rand::{RngCore, SeedableRng, rngs::StdRng};

    use super::*;
    use crate::message::tests::sample;

    const ALL: RangeInclusive<MessageId> = MessageId::MIN..=MessageId::MAX;

    fn open(path: &Path) -> Store {
        Store::open(Folder::open(path, None).unwrap()).unwrap()
    }

    fn noise(size: usize) -> Message {
        let mut body = vec![0; size];
        StdRng::seed_from_u64(size as u64).fill_bytes(&mut body);
        sample("orders", body)
    }

    fn listed(store: &mut Store, broker: &str, shelf: Shelf) -> Vec<MessageId> {
        store.scan(broker, shelf, ALL).unwrap().heads.iter().map(|head| head.id).collect()
    }

    #[test]
    fn bodies_around_the_chunk_size_read_back_and_leave_nothing_behind() {
        let dir = tempfile::tempdir().unwrap();
        let mut store = open(dir.path());
        let messages = [0, 1, CHUNK_BYTES, CHUNK_BYTES + 1, 2 * CHUNK_BYTES, 70 * CHUNK_BYTES + 5].map(noise);
        let ids = messages.each_ref().map(|message| store.insert("default", message, Timestamp::now()).unwrap());
        store.flush().unwrap();
        drop(store);

        let mut store = open(dir.path());
        for (id, message) in ids.into_iter().zip(messages) {
            assert_eq!(store.load(id).unwrap(), Some(Stored { message, failure: None }));
            store.remove(id).unwrap();
        }
        store.flush().unwrap();
        assert_eq!((store.bytes(), store.counts().len(), store.trees().chunks.len()), (0, 0, 0));
    }

    #[test]
    fn ids_ascend_after_a_restart_with_an_empty_journal_and_an_earlier_clock() {
        let dir = tempfile::tempdir().unwrap();
        let mut store = open(dir.path());
        let first = store.insert("default", &noise(1), Timestamp::now()).unwrap();
        store.remove(first).unwrap();
        store.flush().unwrap();
        drop(store);
        assert!(open(dir.path()).insert("default", &noise(1), Timestamp::UNIX_EPOCH).unwrap() > first);
    }

    #[test]
    fn a_message_is_on_one_shelf_of_one_broker() {
        let dir = tempfile::tempdir().unwrap();
        let mut store = open(dir.path());
        let [untried, retrying, parked, other] =
            ["a", "a", "a", "b"].map(|broker| store.insert(broker, &noise(1), Timestamp::now()).unwrap());
        let failure = |due| Failure { attempts: 1, error: "unroutable".into(), due };
        store.set_aside(retrying, failure(Some(Timestamp::UNIX_EPOCH))).unwrap();
        store.set_aside(parked, failure(Some(Timestamp::UNIX_EPOCH))).unwrap();
        store.set_aside(parked, failure(None)).unwrap();

        assert_eq!(listed(&mut store, "a", Shelf::Untried), [untried]);
        assert_eq!(listed(&mut store, "a", Shelf::Retrying), [retrying]);
        assert_eq!(listed(&mut store, "b", Shelf::Untried), [other]);
        assert_eq!(store.load(parked).unwrap().unwrap().failure, Some(failure(None)));
    }

    #[test]
    fn a_backlog_larger_than_the_cache_reads_back_beside_empty_trees() {
        let dir = tempfile::tempdir().unwrap();
        let (mut store, message) = (open(dir.path()), sample("orders", vec![0; 1024]));
        let ids: Vec<_> = (0..25_000).map(|_| store.insert("a", &message, Timestamp::now()).unwrap()).collect();
        store.flush().unwrap();
        drop(store);

        // The fault is an endless loop.
        let (store, (done, finished)) = (open(dir.path()), std::sync::mpsc::channel());
        thread::spawn(move || done.send(ids.iter().step_by(8).all(|id| store.load(*id).unwrap().is_some())));
        assert_eq!(finished.recv_timeout(std::time::Duration::from_secs(90)), Ok(true));
    }

    #[test]
    fn disk_space_comes_back_and_what_is_live_stays() {
        let dir = tempfile::tempdir().unwrap();
        let mut store = open(dir.path());
        let ids: Vec<_> = (0..100).map(|_| store.insert("a", &noise(100_000), Timestamp::now()).unwrap()).collect();
        let failure = Failure { attempts: 3, error: "unroutable".into(), due: None };
        store.set_aside(ids[99], failure.clone()).unwrap();
        store.flush().unwrap();
        ids[..99].iter().for_each(|id| store.remove(*id).unwrap());
        store.flush().unwrap();

        store.release_disk(MIB).unwrap();
        assert!(store.trees().db.size_on_disk().unwrap() < 2 * MIB);
        assert_eq!(store.load(ids[99]).unwrap(), Some(Stored { message: noise(100_000), failure: Some(failure) }));
    }
}
