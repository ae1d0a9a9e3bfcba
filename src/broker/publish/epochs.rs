//! Gives each copy that waits its queue's [epoch](Epoch), and sends no copy whose epoch is over.

use std::{
    collections::HashMap,
    sync::{
        OnceLock,
        atomic::{AtomicBool, Ordering},
    },
};

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::{
    broker::{Broker, QueueEpoch},
    message::QueueName,
    topology::Epoch,
};

/// Ends with true once the gateway has heard of every purge and deletion that was answered before the call.
pub type HearOfEpochs = Box<dyn Fn() -> BoxFuture<'static, bool> + Send + Sync>;

#[derive(Default)]
pub struct Epochs {
    hear: OnceLock<HearOfEpochs>,
    /// Whether the catalog has been read since the broker was last out of reach.
    are_current: AtomicBool,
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
        let has_heard = match self.epochs.hear.get() {
            Some(hear) => hear().await && self.epochs.are_current.load(Ordering::Relaxed),
            None => false,
        };
        let number = if has_heard { self.known().epoch(queue).number() } else { Epoch::UNKNOWN };
        QueueEpoch { queue: queue.clone(), number }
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
