//! Cancelling messages that wait in the broker.
//!
//! A cancellation goes to every journal through the shared log, and into a [`list`] in the broker. A gateway passes a
//! barrier before it forwards a delayed message, and drops one that its journal then knows to be cancelled. So a
//! cancellation is needed only until the message has left the wait queue that it is in.

mod list;
mod store;

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::{
    sync::{oneshot, watch},
    time::{sleep, timeout},
};

use self::{list::Cancellation, store::StoredList};
use super::WaitWatch;
use crate::{
    broker::{LONGEST_WAIT, LinkState, QueueStore},
    cluster::{log::SharedLog, upgrade::Upgrade},
    config::Publish,
    error::{Code, Error, Result},
    journal::{Known, Status},
    message::{MessageId, later},
};

const AWAIT_LIST: Duration = Duration::from_secs(5);
const RETRY_PAUSE: Duration = Duration::from_millis(500);
/// The most cancellations in one message of a cancel, which any broker takes.
const ADDED_AT_ONCE: usize = 64;

pub struct Cancellations {
    log: Arc<SharedLog>,
    upgrade: Arc<Upgrade>,
    settings: Publish,
    /// Those who wait for their turn to add to the list. Whoever has the turn adds theirs too.
    waiting: Mutex<Vec<(Cancellation, oneshot::Sender<Result<()>>)>>,
    store: tokio::sync::Mutex<QueueStore>,
    /// Whether the list has been read since the broker was last out of reach.
    is_read: watch::Sender<bool>,
    /// Why it cannot be read.
    problem: Mutex<Option<Error>>,
    /// Set while nothing can be sent to the broker: since when.
    offline_since: Mutex<Option<Timestamp>>,
}

impl Cancellations {
    pub fn new(log: Arc<SharedLog>, upgrade: Arc<Upgrade>, settings: Publish) -> Self {
        Self {
            store: QueueStore::cancellations(log.broker().clone()).into(),
            offline_since: Mutex::new(Some(Timestamp::now())),
            is_read: watch::Sender::new(false),
            waiting: Mutex::default(),
            problem: Mutex::default(),
            log,
            upgrade,
            settings,
        }
    }

    /// Whether a cancellation that the broker has now is in time for a message that is due then.
    pub fn is_in_time(&self, due: Timestamp) -> bool {
        later(Timestamp::now(), self.settings.cancel_margin) < due
    }

    /// A look-up that began then has seen every cancellation of a message that is due by the time that this returns.
    pub(super) fn look_up_holds_until(&self, began: Timestamp) -> Timestamp {
        later(began, self.settings.cancel_margin / 4)
    }

    /// Whether a message that was accepted then is sure not to have reached the broker.
    pub fn was_never_sent(&self, accepted_at: Timestamp) -> bool {
        let is_down = matches!(*self.log.broker().publishing().borrow(), LinkState::Starting | LinkState::Down(_));
        is_down && self.offline_since.lock().is_some_and(|since| since < accepted_at)
    }

    /// Returns when every gateway is sure to drop the message. `stop_sending` runs once it can no longer be delivered.
    pub async fn add(
        &self,
        status: &Status,
        due: Timestamp,
        stop_sending: impl Future<Output = Result<()>>,
    ) -> Result<()> {
        if let Some(error) = self.log.trouble() {
            return Err(error);
        }
        let at = Timestamp::now();
        let cancellation = Cancellation { id: status.id, until: due.min(later(at, LONGEST_WAIT)), at };
        self.add_to_list(cancellation).await.map_err(|error| match error.code {
            Code::OutcomeUnknown => may_be_cancelled(&error.detail),
            _ => error,
        })?;
        let share = async {
            stop_sending.await?;
            let mut facts = cancellation.facts(self.log.broker().name());
            facts.holder = status.progress.holder;
            tokio::try_join!(self.log.journal().report(vec![facts.clone()]), self.log.flush())?;
            self.log.tell_holder(facts).await;
            Result::<()>::Ok(())
        };
        // The broker has the cancellation by now, so no error may say that nothing was done.
        share.await.map_err(|error| may_be_cancelled(&error.detail))?;
        if self.is_in_time(due) { Ok(()) } else { Err(may_be_cancelled("it became due meanwhile")) }
    }

    async fn add_to_list(&self, cancellation: Cancellation) -> Result<()> {
        let (done, mut added) = oneshot::channel();
        self.waiting.lock().push((cancellation, done));
        let mut store = self.store.lock().await;
        loop {
            match added.try_recv() {
                Err(oneshot::error::TryRecvError::Empty) => {}
                result => {
                    return result.unwrap_or_else(|_| Err(Code::OutcomeUnknown.with("its confirm was not awaited")));
                }
            }
            let (entries, waiters): (Vec<_>, Vec<_>) = {
                let mut waiting = self.waiting.lock();
                let count = waiting.len().min(ADDED_AT_ONCE);
                waiting.drain(..count).unzip()
            };
            let published = store.publish(list::encode(&entries)).await;
            waiters.into_iter().for_each(|done| _ = done.send(published.clone()));
        }
    }

    /// What the journal knows of a message, once it has every cancellation that was confirmed before the call.
    pub(super) async fn look_up(&self, id: MessageId) -> Result<Known> {
        let unread = |_| Code::BrokerUnavailable.with("the list of cancellations has not been read");
        let mut is_read = self.is_read.subscribe();
        self.log.barrier().await?;
        timeout(AWAIT_LIST, is_read.wait_for(|is_read| *is_read)).await.map(drop).map_err(unread)?;
        let mut known = self.log.journal().look_up(id).await?;
        known.is_cancelled = known.is_cancelled || self.upgrade.is_cancelled(id).await?;
        Ok(known)
    }

    /// Set while delayed messages wait, because the list cannot be read.
    pub fn problem(&self) -> Option<String> {
        let problem = self.problem.lock().clone().filter(|_| !*self.is_read.borrow())?;
        Some(format!(
            "delayed messages wait for another gateway, because the cancellations cannot be read: {}",
            problem.detail
        ))
    }

    /// Watches the link, and keeps the list. It never returns.
    pub async fn keep_up(self: Arc<Self>, waits: Arc<WaitWatch>, interval: Duration) {
        tokio::join!(self.watch_link(), self.keep_list(waits, interval));
    }

    async fn watch_link(&self) {
        let mut link = self.log.broker().publishing();
        loop {
            let is_down = matches!(*link.borrow_and_update(), LinkState::Starting | LinkState::Down(_));
            let since = self.offline_since.lock().unwrap_or_else(Timestamp::now);
            *self.offline_since.lock() = is_down.then_some(since);
            self.is_read.send_if_modified(|is_read| is_down && std::mem::take(is_read));
            if link.changed().await.is_err() {
                return;
            }
        }
    }

    async fn keep_list(&self, waits: Arc<WaitWatch>, interval: Duration) {
        let mut list = StoredList::new(self.log.clone(), waits.clone(), self.settings.key_window);
        let (mut link, mut is_read) = (self.log.broker().publishing(), self.is_read.subscribe());
        while link.wait_for(|state| *state == LinkState::Up).await.is_ok() {
            let is_unread = !*is_read.borrow();
            let checked = list.check(is_unread).await;
            *self.problem.lock() = checked.clone().err().filter(|error| error.code != Code::BrokerUnavailable);
            if checked.is_err() {
                sleep(if is_unread { RETRY_PAUSE } else { interval }).await;
                continue;
            }
            self.is_read.send_if_modified(|is_read| is_unread && !std::mem::replace(is_read, true));
            if self.upgrade.has_outdated_bindings().await == Ok(true) && waits.has_no_late_copies().await == Ok(true) {
                let _ = self.upgrade.delete_bindings().await;
            }
            let _ = timeout(interval, is_read.wait_for(|is_read| !is_read)).await.map(drop);
        }
    }
}

/// The error of a cancel that failed after the broker may have taken the cancellation.
pub fn may_be_cancelled(cause: &str) -> Error {
    let detail = format!("the message may or may not be delivered, unless a repeat of this succeeds: {cause}");
    Error { retryable: true, ..Code::OutcomeUnknown.with(detail) }
}
