//! Whether everything that was due has come out of the wait queues. Only then does a message's absence mean anything.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use jiff::Timestamp;
use parking_lot::Mutex;

use crate::{
    cluster::log::SharedLog,
    config::Config,
    error::Result,
    message::{QueueName, later},
};

/// After an outage, the broker can take minutes to dead-letter what it was moving.
const RECOVERY: Duration = Duration::from_secs(300);
/// A scheduled message is given up on sooner, because its original is dropped if it comes after all.
const QUIET: Duration = Duration::from_secs(10);

pub struct WaitWatch {
    log: Arc<SharedLog>,
    recovery: Duration,
    /// Since when the broker and the shared log have worked without a break.
    working_since: Mutex<Option<Timestamp>>,
    /// When a scheduled message last came out late.
    late_at: Mutex<Option<Instant>>,
}

impl WaitWatch {
    pub fn new(log: Arc<SharedLog>, config: &Config) -> Self {
        let recovery = RECOVERY.min(config.publish.key_window);
        Self { log, recovery, working_since: Mutex::default(), late_at: Mutex::default() }
    }

    /// Call it several times a second, so that it misses no break.
    pub(super) fn working_since(&self) -> Option<Timestamp> {
        let mut since = self.working_since.lock();
        *since =
            (self.log.trouble().is_none() && self.log.has_caught_up()).then(|| since.unwrap_or_else(Timestamp::now));
        *since
    }

    pub(super) fn note_late_message(&self) {
        *self.late_at.lock() = Some(Instant::now());
    }

    async fn is_clear_after(&self, time: Duration) -> Result<bool> {
        let has_worked = self.working_since().is_some_and(|since| later(since, time) <= Timestamp::now());
        Ok(has_worked && self.log.broker().manager().depth(&QueueName::due()).await?.ready == 0)
    }

    /// Whether a scheduled message that is well past its time can be taken for lost.
    pub(super) async fn has_no_late_messages(&self) -> Result<bool> {
        let is_quiet = self.late_at.lock().is_none_or(|at| at.elapsed() >= QUIET);
        Ok(is_quiet && self.is_clear_after(QUIET).await?)
    }

    /// Whether a cancellation or a lease that is well past its time can be forgotten.
    pub(super) async fn has_no_late_copies(&self) -> Result<bool> {
        self.is_clear_after(self.recovery).await
    }
}
