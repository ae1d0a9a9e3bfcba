//! The real writer on a disk in memory, stepped by a test.

use std::{
    collections::BTreeMap,
    io,
    pin::pin,
    sync::{
        Arc,
        mpsc::{self, Receiver},
    },
};

use futures_util::FutureExt;
use jiff::Timestamp;

use super::{
    Command, Journal, Status, Totals,
    disk::{Blob, Disk, Slice, Source, Tree},
    store::Store,
    watchdog::Heartbeat,
    writer::Writer,
};
use crate::{config::Config, message::MessageId};

#[derive(Clone, Default)]
pub struct Memory {
    written: BTreeMap<(Tree, Vec<u8>), Blob>,
    /// What each key that has changed since the last flush had then.
    undo: BTreeMap<(Tree, Vec<u8>), Option<Blob>>,
}

pub struct Simulated {
    pub journal: Journal,
    writer: Writer<Memory>,
    inbox: Receiver<Command>,
}

impl Source for Memory {
    fn get(&mut self, tree: Tree, key: &[u8]) -> io::Result<Option<Blob>> {
        Ok(self.written.get(&(tree, key.into())).cloned())
    }
}

impl Disk for Memory {
    fn insert(&mut self, tree: Tree, key: &[u8], value: &[u8]) -> io::Result<()> {
        let old = self.written.insert((tree, key.into()), value.into());
        self.undo.entry((tree, key.into())).or_insert(old);
        Ok(())
    }

    fn remove(&mut self, tree: Tree, key: &[u8]) -> io::Result<()> {
        let old = self.written.remove(&(tree, key.into()));
        self.undo.entry((tree, key.into())).or_insert(old);
        Ok(())
    }

    /// Two at a time, so that every reader has to resume.
    fn range(&mut self, tree: Tree, first: &[u8], last: &[u8]) -> io::Result<Slice> {
        let range = self.written.range((tree, first.into())..=(tree, last.into()));
        let mut entries = range.map(|((_, key), value)| (key.as_slice().into(), value.clone()));
        Ok(Slice { entries: entries.by_ref().take(2).collect(), next: entries.next().map(|(key, _)| key) })
    }

    fn flush(&mut self, _: u64) -> io::Result<()> {
        self.undo.clear();
        Ok(())
    }
}

impl Simulated {
    pub fn open(disk: Memory, config: &Config) -> Self {
        let (store, (commands, inbox)) = (Store::open(disk, |_| Ok(())).unwrap(), mpsc::channel());
        let journal = Journal {
            commands,
            origins: Arc::new(store.totals().origins().into()),
            leases: store.leases.clone(),
            owed: store.groups.owed.clone(),
            stalled: Heartbeat::default().stalled(),
            turns: Default::default(),
        };
        Self { journal, writer: Writer::new(store, config.into()), inbox }
    }

    pub fn totals(&self) -> &Totals {
        self.writer.store.totals()
    }

    /// What a power cut would leave now.
    pub fn survivor(&self) -> Memory {
        let Memory { mut written, undo } = self.writer.store.disk.clone();
        for (key, old) in undo {
            match old {
                Some(old) => written.insert(key, old),
                None => written.remove(&key),
            };
        }
        Memory { written, undo: BTreeMap::new() }
    }

    pub fn durable(&self, id: MessageId) -> Option<Status> {
        Store::open(self.survivor(), |_| Ok(())).unwrap().status(id).unwrap()
    }

    /// Applies one command. False if there was none.
    pub fn apply(&mut self, now: Timestamp) -> bool {
        self.inbox.try_recv().map(|command| self.writer.apply(command, now).unwrap()).is_ok()
    }

    /// Serves a request, which must need nothing but the journal.
    pub fn serve<T>(&mut self, request: impl Future<Output = T>, now: Timestamp) -> T {
        let mut request = pin!(request);
        loop {
            if let Some(answer) = request.as_mut().now_or_never() {
                return answer;
            }
            assert!(self.apply(now), "it waits for something else");
            while self.apply(now) {}
            self.answer(now);
        }
    }

    /// The periodic flush of changes that no caller waits for.
    pub fn flush(&mut self) {
        self.writer.store.flush().unwrap();
    }

    pub fn answer(&mut self, now: Timestamp) {
        self.writer.commit().unwrap();
        self.writer.respond(now).unwrap();
    }

    pub fn run_maintenance(&mut self, now: Timestamp) {
        self.writer.review_slots().unwrap();
        self.writer.fire_timers(now).unwrap();
    }
}
