//! The thread that owns the database: take all waiting writes, apply them, flush once, then answer.

use std::{
    io, process,
    sync::{
        Arc,
        mpsc::{Receiver, RecvTimeoutError},
    },
    time::{Duration, Instant},
};

use bytesize::{ByteSize, MIB};
use jiff::Timestamp;

use super::{Command, Read, store::Store};
use crate::{
    error::{Code, Error},
    message::Message,
    telemetry::Vital,
};

/// How long a write that nobody waits for stays unflushed.
const LAZY_FLUSH: Duration = Duration::from_millis(50);
const UPKEEP_EVERY: Duration = Duration::from_secs(1);
const GROUP_BYTES: u64 = 16 * MIB;
const GROUP_COMMANDS: usize = 16_384;

struct Writer {
    store: Store,
    max_size: ByteSize,
    /// When the oldest unflushed write was applied.
    dirty_since: Option<Instant>,
    last_upkeep: Instant,
    flushed_since_upkeep: bool,
    /// Whether the last append was refused. Only the changes are logged.
    full: bool,
}

#[derive(Default)]
struct Group {
    appended: u64,
    answers: Vec<Box<dyn FnOnce()>>,
    reads: Vec<Read>,
    closing: bool,
}

pub fn spawn(store: Store, max_size: ByteSize, inbox: Receiver<Command>) -> io::Result<()> {
    let mut writer = Writer {
        store,
        max_size,
        dirty_since: None,
        last_upkeep: Instant::now(),
        flushed_since_upkeep: false,
        full: false,
    };
    // sled spreads each flush over the current rayon pool. In a pool of one that costs no hand-overs and no spinning.
    let pool = rayon::ThreadPoolBuilder::new().num_threads(1).thread_name(|_| "journal".into()).build();
    pool.map_err(io::Error::other)?.spawn(move || {
        let _vital = Vital;
        if let Err(error) = writer.run(&inbox) {
            // The database is not dropped: after a failed flush that hangs.
            tracing::error!(%error, "the journal failed; stopping, so that a restart can recover it");
            process::exit(74);
        }
    });
    Ok(())
}

impl Writer {
    fn run(&mut self, inbox: &Receiver<Command>) -> io::Result<()> {
        loop {
            let patience = self.dirty_since.map_or(UPKEEP_EVERY, |since| LAZY_FLUSH.saturating_sub(since.elapsed()));
            let first = match inbox.recv_timeout(patience) {
                Ok(command) => Some(command),
                Err(RecvTimeoutError::Timeout) => None,
                Err(RecvTimeoutError::Disconnected) => return Ok(()),
            };
            let free = self.store.folder().free_space()?;
            let mut group = Group::default();
            for command in first.into_iter().chain(inbox.try_iter().take(GROUP_COMMANDS)) {
                self.apply(command, &mut group, free)?;
                if group.appended >= GROUP_BYTES || group.closing {
                    break;
                }
            }

            let needed = !group.answers.is_empty() || group.reads.iter().any(|read| matches!(read, Read::Scan { .. }));
            if self.dirty_since.is_some_and(|since| needed || since.elapsed() >= LAZY_FLUSH) {
                self.store.flush()?;
                self.dirty_since = None;
                self.flushed_since_upkeep = true;
            }
            group.answers.into_iter().for_each(|answer| answer());
            if group.closing {
                return Ok(());
            }
            group.reads.into_iter().try_for_each(|read| self.read(read))?;
            if self.dirty_since.is_none() {
                self.upkeep(free)?;
            }
        }
    }

    fn apply(&mut self, command: Command, group: &mut Group, free: u64) -> io::Result<()> {
        match command {
            Command::Append { broker, messages, done } => {
                if let Err(error) = self.admit(&messages, group.appended, free) {
                    done(Err(error));
                    return Ok(());
                }
                let (now, before) = (Timestamp::now(), self.store.bytes());
                let ids = messages.iter().map(|message| self.store.insert(&broker, message, now));
                let ids = ids.collect::<io::Result<_>>()?;
                group.appended += self.store.bytes() - before;
                group.answers.push(Box::new(|| done(Ok(ids))));
            }
            Command::Remove { id, flushed } => {
                self.store.remove(id)?;
                if let Some(flushed) = flushed {
                    group.answers.push(Box::new(|| _ = flushed.send(())));
                }
            }
            Command::SetAside { id, failure } => self.store.set_aside(id, failure)?,
            Command::Read(read) => {
                group.reads.push(read);
                return Ok(());
            }
            Command::Close(closed) => {
                group.closing = true;
                group.answers.push(Box::new(|| _ = closed.send(())));
                return Ok(());
            }
        }
        self.dirty_since.get_or_insert_with(Instant::now);
        Ok(())
    }

    fn admit(&mut self, messages: &[Arc<Message>], unflushed: u64, free: u64) -> Result<(), Error> {
        let incoming: u64 = messages.iter().map(|message| message.weight() as u64).sum();
        let floor = self.store.folder().floor();
        let cause = if self.store.bytes() + incoming > self.max_size.as_u64() {
            Some(format!("the journal would pass its limit of {} (journal.max_size)", self.max_size))
        } else if free < floor.saturating_add(2 * (unflushed + incoming)) {
            Some(format!("the journal's disk would have less than {} free (journal.min_free)", ByteSize(floor)))
        } else {
            None
        };
        match (&cause, self.full) {
            (Some(cause), false) => tracing::error!("refusing publishes: {cause}"),
            (None, true) => tracing::info!("the journal has room again"),
            _ => {}
        }
        self.full = cause.is_some();
        cause.map_or(Ok(()), |cause| Err(Code::JournalFull.with(format!("{cause}; send the request again later"))))
    }

    fn read(&mut self, read: Read) -> io::Result<()> {
        match read {
            Read::Scan { broker, shelf, ids, done } => done(self.store.scan(&broker, shelf, ids)?),
            Read::Load { ids, done } => {
                done(ids.into_iter().map(|id| Ok((id, self.store.load(id)?))).collect::<io::Result<_>>()?);
            }
        }
        Ok(())
    }

    fn upkeep(&mut self, free: u64) -> io::Result<()> {
        if self.last_upkeep.elapsed() >= UPKEEP_EVERY {
            if self.full || free < self.store.folder().floor() {
                self.store.release_disk(4 * MIB)?;
            } else if !self.flushed_since_upkeep {
                self.store.release_disk(64 * MIB)?;
            }
            self.last_upkeep = Instant::now();
            self.flushed_since_upkeep = false;
        }
        self.store.release_memory()
    }
}
