//! Gives each copy that waits its queue's [epoch](Epoch), and sends no copy whose epoch is over.

use std::{
    collections::HashMap,
    sync::{
        OnceLock,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::{sync::Notify, time::sleep};

use crate::{
    broker::{Broker, QueueEpoch},
    message::QueueName,
    topology::Epoch,
};

/// A deletion waits longer than this for a replica that has stalled.
const HEARD_FOR: Duration = Duration::from_secs(1);

/// After a long stall, the shared log needs a moment to work again. If it takes longer, messages go on without it.
const RECOVERY_WAIT: Duration = Duration::from_secs(5);
const TRY_EVERY: Duration = Duration::from_millis(100);

/// Ends with true once the gateway has heard of every purge and deletion that was answered before the call.
pub type HearOfEpochs = Box<dyn Fn() -> BoxFuture<'static, bool> + Send + Sync>;

#[derive(Default)]
pub struct Epochs {
    hear: OnceLock<HearOfEpochs>,
    /// Whether the catalog has been read since the broker was last out of reach.
    are_current: AtomicBool,
    /// What was answered before this is known.
    heard_at: Mutex<Option<Instant>>,
    /// The first failure to read the shared log since then.
    failed_at: Mutex<Option<Instant>>,
    /// How many copies of each epoch are on their way.
    sending: Mutex<HashMap<QueueEpoch, usize>>,
    sent: Notify,
}

/// Counts a copy while it is on its way.
pub(super) struct Sending<'a>(&'a Epochs, &'a QueueEpoch);

impl Drop for Sending<'_> {
    fn drop(&mut self) {
        let mut sending = self.0.sending.lock();
        match sending.get_mut(self.1) {
            Some(count @ 2..) => *count -= 1,
            _ => {
                sending.remove(self.1);
                self.0.sent.notify_waiters();
            }
        }
    }
}

impl Broker {
    pub fn hear_of_epochs_by(&self, hear: HearOfEpochs) {
        let _ = self.epochs.hear.set(hear);
    }

    pub fn set_epochs_current(&self, are_current: bool) {
        self.epochs.are_current.store(are_current, Ordering::Relaxed);
    }

    /// The epoch for a message that the queue has now. An earlier one would get the message dropped, so it is never guessed.
    pub async fn current_epoch(&self, queue: &QueueName) -> QueueEpoch {
        let has_heard = self.hear_of_epochs().await && self.epochs.are_current.load(Ordering::Relaxed);
        let number = if has_heard { self.known().epoch(queue).number() } else { Epoch::UNKNOWN };
        QueueEpoch { queue: queue.clone(), number }
    }

    /// The same, for a message that was taken from the queue. If that turns out to be deleted, the epoch is over.
    pub async fn epoch_of_taken(&self, queue: &QueueName) -> QueueEpoch {
        let before = self.known().epoch(queue);
        let current = self.current_epoch(queue).await;
        let is_deleted = self.known().epoch(queue).deleted > before.deleted;
        QueueEpoch { number: if is_deleted { before.number() } else { current.number }, ..current }
    }

    /// Returns whether it has got to the end of the shared log.
    async fn hear_of_epochs(&self) -> bool {
        let (began, Some(hear)) = (Instant::now(), self.epochs.hear.get()) else { return false };
        let has_heard = hear().await;
        if has_heard {
            (*self.epochs.heard_at.lock(), *self.epochs.failed_at.lock()) = (Some(began), None);
        } else {
            self.epochs.failed_at.lock().get_or_insert_with(Instant::now);
        }
        has_heard
    }

    /// Call it before a message enters its queue again, in case this process has stalled since the message left.
    pub async fn refresh_epochs(&self) {
        let is_stale = || self.epochs.heard_at.lock().is_none_or(|at| at.elapsed() > HEARD_FOR);
        let may_recover = || self.epochs.failed_at.lock().is_some_and(|at| at.elapsed() < RECOVERY_WAIT);
        while is_stale() && !self.hear_of_epochs().await && may_recover() {
            sleep(TRY_EVERY).await;
        }
    }

    pub fn is_over(&self, epoch: &QueueEpoch) -> bool {
        self.known().epoch(&epoch.queue).has_taken(epoch.number)
    }

    /// `None` if the copy must not be sent.
    pub(super) fn begin_sending<'a>(&'a self, epoch: &'a QueueEpoch) -> Option<Sending<'a>> {
        *self.epochs.sending.lock().entry(epoch.clone()).or_default() += 1;
        Some(Sending(&self.epochs, epoch)).filter(|_| !self.is_over(epoch))
    }

    /// Returns when no copy from an earlier epoch can still enter the queue.
    pub async fn until_earlier_epochs_sent(&self, queue: &QueueName) {
        loop {
            let sent = self.epochs.sent.notified();
            if !self.epochs.sending.lock().keys().any(|epoch| epoch.queue == *queue && self.is_over(epoch)) {
                return;
            }
            sent.await;
        }
    }
}
