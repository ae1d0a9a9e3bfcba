//! Reads and writes messages, and keeps the status trees, timers, key index and totals consistent with each other.

use std::{collections::HashMap, io, ops::RangeInclusive};

use jiff::Timestamp;

use super::{
    Facts, Lane, LeaseIndex, Time,
    content::Content,
    disk::{Blob, Disk, Slice, Source, Tree, damaged},
    groups::Groups,
    invocations::Invocations,
    keys::{Digest, Index},
    record::{
        CHUNK_BYTES, Record, TOTALS_KEY, chunk_count, chunk_key, decode, decode_id, decode_status, decode_timer,
        encode, encode_into, timer_key,
    },
    scheduled::ScheduledCounts,
    sharing::unsent::{Item, Unsent},
    status::Status,
    totals::Totals,
};
use crate::message::{MessageId, QueueName};

const CONTENTS_BETWEEN_READS: usize = 256;
/// About twice what a stream or a replay has in flight.
const MAX_CACHED: usize = 2048;

/// Takes an entry's key and value.
type Visit<'a> = &'a mut dyn FnMut(&[u8], &[u8]) -> io::Result<()>;

pub struct Store<D> {
    pub disk: D,
    totals: Totals,
    last_id: MessageId,
    index: Index,
    pub groups: Groups,
    pub scheduled: ScheduledCounts,
    pub leases: LeaseIndex,
    pub invocations: Invocations,
    pub unsent: Unsent,
    /// A lower bound on the next timer that is in no broker's lane.
    pub next_timer: Option<Time>,
    /// The same for each lane that has been read, by its name.
    pub next_deadlines: HashMap<String, Time>,
    /// The statuses of messages that are about to be sent, so that their confirms read and decode no record.
    cached: foldhash::HashMap<MessageId, Box<Status>>,
    /// Each record is encoded here in turn.
    buffer: Vec<u8>,
    dirty: bool,
}

pub fn read_totals(disk: &mut impl Source) -> io::Result<Option<Totals>> {
    disk.get(Tree::Untried, &TOTALS_KEY)?.map(|bytes| decode(&bytes)).transpose()
}

/// The content of an unfinished message. A body that is stored in chunks is read only if `whole`.
pub fn read_content(disk: &mut impl Source, status: &Status, whole: bool) -> io::Result<Content> {
    let key = status.id.to_bytes();
    let content = match status.tree() {
        Tree::Untried => {
            disk.get(Tree::Untried, &key)?.map(|it| decode::<Record>(&it)).transpose()?.and_then(|it| it.content)
        }
        _ => disk.get(Tree::Contents, &key)?.map(|it| decode(&it)).transpose()?,
    };
    let mut content: Content = content.ok_or_else(|| damaged("a message's content is missing"))?;
    if whole && chunk_count(&status.metadata) > 0 {
        let chunk =
            |index| disk.get(Tree::Chunks, &chunk_key(status.id, index))?.ok_or_else(|| damaged("a chunk is missing"));
        content.body = (0..chunk_count(&status.metadata)).map(chunk).collect::<io::Result<Vec<_>>>()?.concat().into();
    }
    if whole && content.body.len() != status.metadata.body_bytes as usize {
        return Err(damaged("a body has the wrong length"));
    }
    Ok(content)
}

/// The content without the body, if the journal has that.
pub fn read_headers(disk: &mut impl Source, status: &Status) -> io::Result<Option<Content>> {
    if status.is_held() {
        return read_content(disk, status, false).map(|content| Some(content.without_body()));
    }
    let record =
        if status.tree() == Tree::Scheduled { disk.get(Tree::Scheduled, &status.id.to_bytes())? } else { None };
    Ok(record.map(|it| decode::<Record>(&it)).transpose()?.and_then(|it| it.content))
}

fn may_be_owed(status: &Status) -> bool {
    status.metadata.exchange.is_some() && status.is_held() && status.tree() != Tree::Untried
}

pub fn timer_keys(status: &Status) -> [Option<Vec<u8>>; 2] {
    let deadline = |(lane, at): (Lane, Time)| timer_key(&lane.name(&status.metadata.broker, false), at, status.id);
    [status.timer().map(|at| timer_key("", at, status.id)), status.deadline().map(deadline)]
}

impl<D: Disk> Store<D> {
    /// `between_reads` runs now and then while the keys and the groups are read, with everything flushed.
    pub fn open(mut disk: D, mut between_reads: impl FnMut(&mut D) -> io::Result<()>) -> io::Result<Self> {
        let totals = read_totals(&mut disk)?.unwrap_or_default();
        let mut each = |tree, last: &[u8], visit: Visit| {
            let mut next = Some(Blob::from(&[]));
            while let Some(first) = next {
                let slice = disk.range(tree, &first, last)?;
                slice.entries.iter().try_for_each(|(key, value)| visit(key, value))?;
                next = slice.next;
                between_reads(&mut disk)?;
            }
            io::Result::Ok(())
        };
        let (mut index, last) = (Index::new(), &MessageId::MAX.to_bytes());
        each(Tree::Keys, last, &mut |id, digest| {
            let digest = digest.try_into().map_err(|_| damaged("a key's digest has the wrong length"))?;
            decode_id(id).map(|id| _ = index.insert(u128::from_be_bytes(digest), id))
        })?;
        if index.len() as u64 != totals.keys() {
            return Err(damaged(format!("it has {} idempotency keys, and should have {}", index.len(), totals.keys())));
        }
        let (mut groups, mut scheduled) = (Groups::default(), ScheduledCounts::default());
        let (mut maybe_owed, mut invocations) = (Vec::new(), Invocations::default());
        let has_indexed = totals.unsent_in_groups + totals.unsent_invocations > 0;
        for tree in [Tree::Untried, Tree::Retrying, Tree::Parked].into_iter().filter(|_| has_indexed) {
            each(tree, last, &mut |key, value| {
                let status = decode_status(key, value)?;
                groups.update(None, Some(&status));
                invocations.update(None, Some(&status));
                maybe_owed.extend((status.holds_up_its_group() && may_be_owed(&status)).then_some(status.id));
                Ok(())
            })?;
        }
        each(Tree::Counts, last, &mut |key, value| scheduled.load(key, value))?;
        let (leases, mut unsent) = (LeaseIndex::default(), Unsent::default());
        each(Tree::Leases, last, &mut |key, value| decode_status(key, value).map(|status| leases.count(&status, 1)))?;
        each(Tree::Unsent, last, &mut |key, value| unsent.load(key, value))?;
        let last_id = MessageId::from_bytes(&totals.last_id).unwrap_or(MessageId::MIN);
        let mut store = Self {
            disk,
            totals,
            last_id,
            index,
            groups,
            scheduled,
            leases,
            invocations,
            unsent,
            next_timer: Some(Time::default()),
            next_deadlines: HashMap::new(),
            cached: Default::default(),
            buffer: Vec::new(),
            dirty: false,
        };
        for ids in maybe_owed.chunks(CONTENTS_BETWEEN_READS) {
            ids.iter().try_for_each(|id| store.status(*id)?.map_or(Ok(()), |status| store.load_owed(&status)))?;
            between_reads(&mut store.disk)?;
        }
        store.groups.unblocked.clear();
        if store.totals.origins.is_empty() {
            store.add_origin(MessageId::new(Timestamp::now()));
            store.flush()?;
        }
        Ok(store)
    }

    pub fn totals(&self) -> &Totals {
        &self.totals
    }

    pub fn is_dirty(&self) -> bool {
        self.dirty
    }

    /// Makes this journal stand for the one with the id `origin`.
    pub fn add_origin(&mut self, origin: MessageId) {
        if !self.totals.origins().contains(&origin) {
            self.totals.origins.push(origin.to_bytes().into());
            self.dirty = true;
        }
    }

    pub fn next_id(&self, now: Timestamp) -> MessageId {
        self.last_id.next(now, rand::random())
    }

    pub fn id_by_key(&self, key: Digest) -> Option<MessageId> {
        self.index.get(&u128::from_be_bytes(key)).copied()
    }

    pub fn status(&mut self, id: MessageId) -> io::Result<Option<Status>> {
        let key = id.to_bytes();
        for tree in Tree::STATUS_TREES {
            if let Some(value) = self.disk.get(tree, &key)? {
                return decode_status(&key, &value).map(Some);
            }
        }
        Ok(None)
    }

    /// Like [`Self::status`], but it takes the status out of the cache if it is there.
    pub fn take_status(&mut self, id: MessageId) -> io::Result<Option<Box<Status>>> {
        match self.cached.remove(&id) {
            Some(status) => Ok(Some(status)),
            None => Ok(self.status(id)?.map(Box::new)),
        }
    }

    /// Keeps a stored status for [`Self::take_status`], if it is of an untried message.
    pub fn cache(&mut self, status: Status) {
        // Everything in such a status is small, except its list of tracked queues.
        if status.tree() != Tree::Untried || !status.metadata.tracked_queues.is_empty() {
            return;
        }
        // This drops the statuses of a backlog. Any other then costs one read more.
        if self.cached.len() == MAX_CACHED {
            self.cached.clear();
        }
        self.cached.insert(status.id, status.into());
    }

    /// `content` must be given exactly if the journal is to hold the message. A remote record may have its headers.
    pub fn add(&mut self, status: Status, mut content: Option<Content>) -> io::Result<()> {
        let id = status.id;
        if !status.is_remote() {
            self.last_id = self.last_id.max(id);
        }
        self.account(None, Some(&status))?;
        if let Some(content) = content.as_mut().filter(|_| status.is_held() && chunk_count(&status.metadata) > 0) {
            for (index, chunk) in (0..).zip(std::mem::take(&mut content.body).chunks(CHUNK_BYTES)) {
                self.disk.insert(Tree::Chunks, &chunk_key(id, index), chunk)?;
            }
        }
        let record = self.write_record(status, content)?;
        self.cache(record.into_parts(id).0);
        Ok(())
    }

    /// Replaces a message's status. Without `new`, deletes the message.
    pub fn replace(&mut self, old: &Status, new: Option<&Status>) -> io::Result<()> {
        let (key, stays_held) = (old.id.to_bytes(), new.is_some_and(Status::is_held));
        self.cached.remove(&old.id);
        self.account(Some(old), new)?;
        let mut content = None;
        if old.tree() == Tree::Untried && stays_held {
            content = Some(read_content(&mut self.disk, old, false)?);
        } else if new.is_some_and(|new| new.is_remote() && new.tree() == Tree::Scheduled) {
            content = read_headers(&mut self.disk, old)?;
        }
        if Some(old.tree()) != new.map(Status::tree) {
            self.disk.remove(old.tree(), &key)?;
        }
        if old.is_held() && !stays_held {
            if old.tree() != Tree::Untried {
                self.disk.remove(Tree::Contents, &key)?;
            }
            for index in 0..chunk_count(&old.metadata) {
                self.disk.remove(Tree::Chunks, &chunk_key(old.id, index))?;
            }
        }
        new.map_or(Ok(()), |new| self.write_record(new.clone(), content).map(drop))
    }

    /// Records which queues of its exchange may lack a message that has been tried.
    pub fn set_owed(&mut self, status: &Status, queues: Option<&[QueueName]>) -> io::Result<()> {
        if !may_be_owed(status) {
            return Ok(());
        }
        let mut content = read_content(&mut self.disk, status, false)?;
        if content.owed()?.as_deref() == queues {
            return Ok(());
        }
        content.set_owed(queues);
        self.dirty = true;
        self.groups.owe(status, queues.unwrap_or_default());
        self.disk.insert(Tree::Contents, &status.id.to_bytes(), &encode(&content))
    }

    /// Call it for a message that may have come with queues that it is owed to.
    pub fn load_owed(&mut self, status: &Status) -> io::Result<()> {
        if !status.holds_up_its_group() || !may_be_owed(status) {
            return Ok(());
        }
        let owed = read_content(&mut self.disk, status, false)?.owed()?;
        self.groups.owe(status, &owed.unwrap_or_default());
        Ok(())
    }

    fn write_record(&mut self, status: Status, mut content: Option<Content>) -> io::Result<Record> {
        let (tree, key) = (status.tree(), status.id.to_bytes());
        if let Some(content) = content.take_if(|_| tree != Tree::Untried && !status.is_remote()) {
            self.disk.insert(Tree::Contents, &key, &encode(&content))?;
        }
        let record = Record::new(status, content);
        self.buffer.clear();
        encode_into(&record, &mut self.buffer);
        self.disk.insert(tree, &key, &self.buffer).map(|()| record)
    }

    /// Updates the totals, the indexes and the timers for a change of status.
    fn account(&mut self, old: Option<&Status>, new: Option<&Status>) -> io::Result<()> {
        self.dirty = true;
        for (status, sign) in [(old, -1), (new, 1)].into_iter().filter_map(|(status, sign)| Some((status?, sign))) {
            self.totals.count(status, sign);
            self.scheduled.count(status, sign);
            self.leases.count(status, sign as isize);
        }

        self.groups.update(old, new);
        self.invocations.update(old, new);
        let keyed = |status: &&Status| status.has_key();
        match (old.filter(keyed), new.filter(keyed)) {
            (None, Some(Status { id, metadata, .. })) if let Some(key) = metadata.live_key() => {
                self.index.insert(u128::from_be_bytes(key), *id);
                self.disk.insert(Tree::Keys, &id.to_bytes(), &key)?;
            }
            (Some(Status { id, metadata, .. }), None) if let Some(key) = metadata.live_key() => {
                self.index.remove(&u128::from_be_bytes(key));
                self.disk.remove(Tree::Keys, &id.to_bytes())?;
            }
            _ => {}
        }

        let [before, after] = [old, new].map(|status| status.map(timer_keys).unwrap_or_default());
        for (before, after) in before.into_iter().zip(after).filter(|(before, after)| before != after) {
            self.move_timer(before, after)?;
        }
        self.next_timer = self.next_timer.into_iter().chain(new.and_then(Status::timer)).min();
        if let Some((new, (lane, at))) = new.and_then(|new| Some((new, new.deadline()?))) {
            self.note_deadline(&lane.name(&new.metadata.broker, false), at);
        }
        Ok(())
    }

    fn move_timer(&mut self, before: Option<Vec<u8>>, after: Option<Vec<u8>>) -> io::Result<()> {
        before.map(|key| self.disk.remove(Tree::Timers, &key)).transpose()?;
        after.map_or(Ok(()), |key| self.disk.insert(Tree::Timers, &key, &[]))
    }

    fn note_deadline(&mut self, lane: &str, at: Time) {
        self.next_deadlines.get_mut(lane).into_iter().for_each(|next| *next = at.min(*next));
    }

    pub fn facts(&mut self, subject: MessageId) -> io::Result<Option<Facts>> {
        self.disk.get(Tree::Facts, &subject.to_bytes())?.map(|bytes| decode(&bytes)).transpose()
    }

    /// Without `new`, deletes them.
    pub fn replace_facts(&mut self, subject: MessageId, old: Option<&Facts>, new: Option<&Facts>) -> io::Result<()> {
        self.dirty = true;
        let deadline = |facts: &Facts| (facts.deadline().0.name(&facts.broker, true), facts.deadline().1);
        let [before, after] = [old, new].map(|facts| facts.map(deadline));
        after.iter().for_each(|(lane, at)| self.note_deadline(lane, *at));
        let [before, after] = [before, after].map(|deadline| deadline.map(|(lane, at)| timer_key(&lane, at, subject)));
        self.move_timer(before, after)?;
        match new {
            Some(new) => self.disk.insert(Tree::Facts, &subject.to_bytes(), &encode(new)),
            None => self.disk.remove(Tree::Facts, &subject.to_bytes()),
        }
    }

    /// The first page of facts, and the subject at which the next page begins.
    pub fn list_facts(&mut self, subjects: RangeInclusive<MessageId>) -> io::Result<(Vec<Facts>, Option<MessageId>)> {
        let Slice { entries, next } =
            self.range(Tree::Facts, &subjects.start().to_bytes(), &subjects.end().to_bytes())?;
        let facts = entries.iter().map(|(_, value)| decode(value)).collect::<io::Result<_>>()?;
        Ok((facts, next.map(|key| decode_id(&key)).transpose()?))
    }

    /// Has a broker's shared log carry this.
    pub fn share(&mut self, broker: &str, item: Item) {
        self.dirty |= self.unsent.add(broker, item);
    }

    pub fn save_log(&mut self, broker: &str, state: &[u8], sent: u64, now: Time) -> io::Result<()> {
        self.totals.note_running(now);
        self.dirty = true;
        self.unsent.remove(broker, sent, &mut self.disk)?;
        self.disk.insert(Tree::Logs, broker.as_bytes(), state)
    }

    /// The first page of statuses in a tree, and the id at which the next page begins.
    pub fn list(&mut self, tree: Tree, ids: RangeInclusive<MessageId>) -> io::Result<(Vec<Status>, Option<MessageId>)> {
        let Slice { entries, next } = self.range(tree, &ids.start().to_bytes(), &ids.end().to_bytes())?;
        let statuses = entries.iter().map(|(key, value)| decode_status(key, value)).collect::<io::Result<_>>()?;
        Ok((statuses, next.map(|key| decode_id(&key)).transpose()?))
    }

    /// The first timers of a lane from `first` on, due or not.
    pub fn timers(&mut self, lane: &str, (at, id): (Time, MessageId)) -> io::Result<Vec<(Time, MessageId)>> {
        let last = timer_key(lane, Timestamp::MAX.into(), MessageId::MAX);
        self.range(Tree::Timers, &timer_key(lane, at, id), &last)?
            .entries
            .iter()
            .map(|(key, _)| decode_timer(key))
            .collect()
    }

    fn range(&mut self, tree: Tree, first: &[u8], last: &[u8]) -> io::Result<Slice> {
        // Dropping a sled iterator flushes. Flush first, so that no write reaches the disk without its totals.
        self.flush()?;
        self.disk.range(tree, first, last)
    }

    pub fn flush(&mut self) -> io::Result<()> {
        if self.dirty {
            self.totals.last_id = self.last_id.to_bytes().into();
            self.totals.flushes += 1;
            self.totals.prune();
            self.scheduled.write(&mut self.disk)?;
            self.unsent.write(&mut self.disk)?;
            self.disk.insert(Tree::Untried, &TOTALS_KEY, &encode(&self.totals))?;
            self.disk.flush(self.totals.flushes)?;
            self.dirty = false;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        journal::{Metadata, Progress, State, TrackedQueue, simulated::Memory},
        message::tests::sample,
    };

    fn add(store: &mut Store<Memory>, tracked_queues: Vec<TrackedQueue>) -> Status {
        let message = sample("orders", vec![]);
        let metadata = Metadata { tracked_queues, ..Metadata::of("default", &message) };
        let status = Status { id: store.next_id(Timestamp::now()), metadata, progress: Progress::default() };
        store.add(status.clone(), Some(Content::of(&message))).unwrap();
        status
    }

    #[test]
    fn a_status_that_has_been_replaced_does_not_come_from_the_cache() {
        let mut store = Store::open(Memory::default(), |_| Ok(())).unwrap();
        let [kept, old, deleted] = [(); 3].map(|()| add(&mut store, Vec::new()));
        let parked = Status { progress: Progress { state: State::Parked, ..Progress::default() }, ..old.clone() };
        store.replace(&old, Some(&parked)).unwrap();
        store.replace(&deleted, None).unwrap();
        let taken = [kept.id, old.id, deleted.id].map(|id| store.take_status(id).unwrap().map(|status| *status));
        assert_eq!(taken, [Some(kept), Some(parked), None]);
    }

    #[test]
    fn the_cache_holds_a_bounded_number_of_small_statuses() {
        let mut store = Store::open(Memory::default(), |_| Ok(())).unwrap();
        add(&mut store, vec![TrackedQueue::default()]);
        assert!(store.cached.is_empty());
        for _ in 0..=MAX_CACHED {
            add(&mut store, Vec::new());
            assert!((1..=MAX_CACHED).contains(&store.cached.len()));
        }
    }
}
