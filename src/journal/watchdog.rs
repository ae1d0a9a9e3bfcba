//! Ends the process when the journal fails or stops answering. On some damage sled spins for ever.

use std::{
    fmt, io,
    path::{Path, PathBuf},
    process,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    thread,
    time::Duration,
};

use crate::message::duration::show;

/// Time is counted in ticks, so that a process that was paused is not taken for one that hangs.
const TICKS: u32 = 10;

/// Counts the starts and ends of calls into sled, so it is odd during one.
#[derive(Clone, Default)]
pub struct Pulse(Arc<AtomicU64>);

impl Pulse {
    pub fn watched(dir: PathBuf, limit: Duration) -> io::Result<Self> {
        let pulse = Self::default();
        let beats = Arc::downgrade(&pulse.0);
        thread::Builder::new().name("watchdog".into()).spawn(move || {
            let (mut last, mut still) = (0, 0);
            while let Some(now) = beats.upgrade().map(|beats| beats.load(Ordering::Relaxed)) {
                still = if now == last && now % 2 == 1 { still + 1 } else { 0 };
                if still == TICKS {
                    fail(&dir, format_args!("it has not answered for {} (journal.stall_after)", show(limit)));
                }
                last = now;
                thread::sleep(limit / TICKS);
            }
        })?;
        Ok(pulse)
    }

    pub fn during<T>(&self, call: impl FnOnce() -> T) -> T {
        self.0.fetch_add(1, Ordering::Relaxed);
        let result = call();
        self.0.fetch_add(1, Ordering::Relaxed);
        result
    }
}

/// What to do about a journal that may be damaged.
pub fn advice(dir: &Path) -> String {
    let dir = dir.display();
    format!(
        "if its disk is in order it may be damaged: copy the folder, check it with `consign journal verify --dir {dir}`, \
         and move what is readable to a new folder with `consign journal export` and `consign journal import`"
    )
}

/// The database is not dropped: after a failed flush that hangs.
pub fn fail(dir: &Path, error: impl fmt::Display) -> ! {
    tracing::error!(%error, "the journal failed; stopping. A restart recovers from a fault of the disk; {}", advice(dir));
    process::exit(74)
}
