//! The thread that owns the database: take all waiting writes, apply them, flush once, then answer.

use std::{
    io,
    panic::{AssertUnwindSafe, catch_unwind},
    path::PathBuf,
    sync::mpsc::{Receiver, RecvTimeoutError},
    time::{Duration, Instant},
};

use bytesize::MIB;
use jiff::Timestamp;

use super::{
    Command,
    sled::database::Database,
    watchdog::fail,
    writer::{Space, Writer},
};
use crate::message::MessageId;

/// How long a write that nobody waits for stays unflushed.
const LAZY_FLUSH: Duration = Duration::from_millis(50);
/// Writes gather in steps, because waking for each command would cost more than applying it.
const GATHER_STEP: Duration = Duration::from_micros(500);
const GATHER_MOST: Duration = Duration::from_millis(5);
const TIMERS_EVERY: Duration = Duration::from_millis(200);
const RECLAIM_EVERY: Duration = Duration::from_secs(1);
const EVICT_EVERY: Duration = Duration::from_secs(5);
/// How much unused space the files may have. Reclaiming it pauses the writer, so a busy journal is allowed more.
const DISK_SLACK_WHEN_BUSY: u64 = 128 * MIB;
const DISK_SLACK_WHEN_IDLE: u64 = 16 * MIB;
const DISK_SLACK_WHEN_SHORT: u64 = 4 * MIB;
const GROUP_BYTES: u64 = 16 * MIB;
const GROUP_COMMANDS: usize = 16_384;

struct Thread {
    writer: Writer<Database>,
    max_size: u64,
    /// When the oldest unflushed write was applied.
    dirty_since: Option<Instant>,
    /// When to next fire timers, evict history, and check the size of the files.
    timers_at: Instant,
    evict_at: Instant,
    reclaim_at: Instant,
    evict_from: MessageId,
    flushes_at_reclaim: u64,
    free_at_reclaim: u64,
}

pub fn spawn(writer: Writer<Database>, dir: PathBuf, max_size: u64, inbox: Receiver<Command>) -> io::Result<()> {
    let now = Instant::now();
    let mut thread = Thread {
        writer,
        max_size,
        dirty_since: None,
        timers_at: now,
        evict_at: now,
        reclaim_at: now + RECLAIM_EVERY,
        evict_from: MessageId::MIN,
        flushes_at_reclaim: 0,
        free_at_reclaim: u64::MAX,
    };
    // sled spreads each flush over the current rayon pool. A pool of one avoids thread hand-offs and spinning.
    let pool = rayon::ThreadPoolBuilder::new().num_threads(1).thread_name(|_| "journal".into()).build();
    pool.map_err(io::Error::other)?.spawn(move || match catch_unwind(AssertUnwindSafe(|| thread.run(&inbox))) {
        Ok(Ok(())) => {}
        Ok(Err(error)) => fail(&dir, error),
        Err(_) => fail(&dir, "its thread panicked"),
    });
    Ok(())
}

impl Thread {
    fn run(&mut self, inbox: &Receiver<Command>) -> io::Result<()> {
        let heartbeat = self.writer.store.disk.heartbeat.clone();
        while !self.writer.closed {
            let mut wake_at = self.timers_at.min(self.evict_at);
            wake_at = self.dirty_since.map_or(wake_at, |since| wake_at.min(since + LAZY_FLUSH));
            let timeout = wake_at.saturating_duration_since(Instant::now());
            let first = match inbox.recv_timeout(if self.writer.has_answers() { Duration::ZERO } else { timeout }) {
                Ok(command) => Some(command),
                Err(RecvTimeoutError::Timeout) => None,
                Err(RecvTimeoutError::Disconnected) => return self.writer.store.flush(),
            };
            heartbeat.during(|| self.work(first, inbox))?;
        }
        Ok(())
    }

    /// Applies one group of commands, answers them, and runs any maintenance that is due.
    fn work(&mut self, first: Option<Command>, inbox: &Receiver<Command>) -> io::Result<()> {
        let folder = &mut self.writer.store.disk.folder;
        self.writer.space = Space { free: folder.free_space()?, min_free: folder.min_free() };
        self.gather(first, inbox)?;
        if self.dirty_since.is_some_and(|since| since.elapsed() >= LAZY_FLUSH) {
            self.writer.store.flush()?;
        }
        self.writer.commit()?;
        if self.writer.closed {
            self.writer.store.flush()?;
            self.writer.store.disk.delete_packs()?;
        }
        let flushed = !self.writer.store.is_dirty();
        self.writer.respond(Timestamp::now())?;
        if self.writer.closed {
            return self.writer.store.flush();
        }
        self.run_maintenance()?;
        let since = self.dirty_since.filter(|_| !flushed).unwrap_or_else(Instant::now);
        self.dirty_since = self.writer.store.is_dirty().then_some(since);
        Ok(())
    }

    /// Applies the commands that are waiting, and those that arrive for as long as the flush can wait.
    fn gather(&mut self, mut first: Option<Command>, inbox: &Receiver<Command>) -> io::Result<()> {
        let (began, mut room) = (Instant::now(), GROUP_COMMANDS);
        loop {
            for command in first.take().into_iter().chain(inbox.try_iter()) {
                self.writer.apply(command, Timestamp::now())?;
                room -= 1;
                if room == 0 || self.writer.appended >= GROUP_BYTES || self.writer.closed {
                    return Ok(());
                }
            }
            if began.elapsed() >= GATHER_MOST || !self.writer.can_gather(Timestamp::now()) {
                return Ok(());
            }
            std::thread::sleep(GATHER_STEP);
        }
    }

    /// Each task handles one slice at a time, so that commands are served in between.
    fn run_maintenance(&mut self) -> io::Result<()> {
        let now = Instant::now();
        let maintenance_is_due = now >= self.timers_at || now >= self.evict_at;
        if maintenance_is_due || !self.writer.store.is_dirty() {
            self.writer.store.flush()?;
            self.reclaim(now)?;
        }
        if now >= self.timers_at && !self.writer.fire_timers(Timestamp::now())? {
            self.timers_at = now + TIMERS_EVERY;
        }
        if now >= self.evict_at {
            let next = self.history_needs_eviction().then(|| self.writer.evict_history(self.evict_from)).transpose()?;
            match next.flatten() {
                Some(next) => self.evict_from = next,
                None => (self.evict_from, self.evict_at) = (MessageId::MIN, now + EVICT_EVERY),
            }
        }
        Ok(())
    }

    /// The records of finished messages must not crowd out new messages, or trigger the alert for a journal 80% full.
    fn history_needs_eviction(&self) -> bool {
        let (totals, Space { free, min_free }) = (self.writer.store.totals(), self.writer.space);
        let (history, all) = (totals.history_bytes + totals.remote_bytes, totals.bytes() + totals.remote_bytes);
        let short_of_disk = free < 2 * min_free && history > 16 * MIB;
        (short_of_disk || all > self.max_size / 2) && history > all / 4
    }

    fn reclaim(&mut self, now: Instant) -> io::Result<()> {
        if now >= self.reclaim_at {
            self.writer.review_slots()?;
            let (totals, Space { free, min_free }) = (self.writer.store.totals(), self.writer.space);
            let (live, flushes) =
                (totals.bytes() + totals.retained_bytes + totals.scheduled_bytes + totals.remote_bytes, totals.flushes);
            let slack = match flushes == self.flushes_at_reclaim {
                _ if self.writer.full || free < min_free => DISK_SLACK_WHEN_SHORT,
                true => DISK_SLACK_WHEN_IDLE,
                false => DISK_SLACK_WHEN_BUSY,
            };
            if flushes == self.flushes_at_reclaim {
                self.writer.store.disk.delete_packs()?;
            }
            // If another process is filling the disk, it would take the reclaimed space, and reopening sled could fail.
            let filling_up = free < min_free && self.free_at_reclaim.saturating_sub(free) > DISK_SLACK_WHEN_SHORT;
            if !filling_up {
                self.writer.store.disk.release_disk(live, slack)?;
            }
            (self.flushes_at_reclaim, self.free_at_reclaim) = (flushes, free);
            self.reclaim_at = Instant::now() + RECLAIM_EVERY;
        }
        self.writer.store.disk.release_memory()
    }
}
