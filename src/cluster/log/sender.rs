//! Sends this gateway's part of the log: its batches, its markers, and the pages that others ask for.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::{
    sync::Notify,
    time::{sleep, timeout},
};

use super::{Cursor, Header, SharedLog, Timing, envelope::Envelope};
use crate::{
    broker::Outcome,
    error::{Code, Error, Result},
    journal::{Event, UnsentEvents},
};

/// How long events that nobody waits for gather.
const GATHER: Duration = Duration::from_millis(50);
const TICK: Duration = Duration::from_millis(250);
const RETRY_PAUSE: Duration = Duration::from_millis(250);
/// One queue that is full, or has no majority, keeps the broker from confirming any batch. So a batch counts as sent this
/// long after it has come back. The gateway that lacks it will find the gap.
const AWAIT_CONFIRM: Duration = Duration::from_secs(1);

impl SharedLog {
    /// It ends only when the journal has closed. `added` is notified of the journal's new events.
    pub(super) async fn keep_sending(&self, added: &Notify) -> Result<()> {
        let mut has_gap_ready = false;
        loop {
            let (is_alone, flushes) = {
                let state = self.state.lock();
                (state.log.is_alone(), state.flushes)
            };
            if is_alone && !has_gap_ready {
                self.journal.add_gap(self.broker.name().clone());
            }
            has_gap_ready = is_alone;
            let unsent = if is_alone { UnsentEvents::default() } else { self.read_unsent().await? };
            let header = {
                let mut state = self.state.lock();
                // A gateway that has just come must get no batch before the gap.
                if is_alone && !state.log.is_alone() {
                    continue;
                }
                if unsent.has_gap {
                    state.log.skip_batch();
                }
                state.log.next_batch(!unsent.events.is_empty(), Instant::now())
            };
            let has_more = match header {
                Some(header) => self.send_batch(header, unsent).await?,
                // It is not reading its queue.
                None if unsent.has_gap || !unsent.events.is_empty() => {
                    self.until(|state| state.reading_since.is_some()).await;
                    true
                }
                None => false,
            };
            if !has_more {
                self.note_flushed(flushes);
                let gathered = async {
                    added.notified().await;
                    sleep(GATHER).await;
                };
                tokio::select! { () = gathered => {}, () = self.wake_sender.notified() => {} }
            }
        }
    }

    fn note_flushed(&self, flushes: u64) {
        let mut state = self.state.lock();
        (state.flushed, state.idle_at) = (flushes, Some(Instant::now()));
        self.changed.notify_waiters();
    }

    async fn read_unsent(&self) -> Result<UnsentEvents> {
        let (first, max_bytes) = {
            let state = self.state.lock();
            (state.next_event, state.max_bytes / 4)
        };
        self.journal.unsent_events(self.broker.name().clone(), first, max_bytes).await
    }

    /// Sends it until the broker has it. Returns whether the journal has more events.
    async fn send_batch(&self, header: Header, mut unsent: UnsentEvents) -> Result<bool> {
        let Header::Batch { from, number, heartbeat } = &header else { return Ok(true) };
        loop {
            let mut envelope = Envelope::new(header.clone(), Event::encode_all(unsent.events.clone(), &self.tags()));
            envelope.origins = heartbeat.as_ref().map(|_| self.journal.origins()).unwrap_or_default();
            envelope.is_last = self.state.lock().is_leaving;
            let body = envelope.encode();
            // If the journal has taken another queue meanwhile, its events are read again.
            let is_back = || self.until(|state| state.log.returned_batch() >= *number || state.log.own() != *from);
            let given_up = async {
                is_back().await;
                sleep(AWAIT_CONFIRM).await;
            };
            let outcome = tokio::select! {
                outcome = self.broker.send_to_log(None, body) => outcome,
                () = given_up => Outcome::Confirmed,
            };
            match outcome {
                Outcome::Confirmed => break,
                Outcome::Full { .. } if timeout(AWAIT_CONFIRM, is_back()).await.is_ok() => break,
                Outcome::Refused(Error { code: Code::TooLarge, .. }) if unsent.events.len() > 1 => {
                    self.lower_max_bytes();
                    let fewer = self.read_unsent().await?;
                    // A gap that it has read only now is not in this batch's number.
                    (fewer.has_gap && !unsent.has_gap).then(|| self.state.lock().log.skip_batch());
                    unsent = fewer;
                    continue;
                }
                Outcome::Refused(Error { code: Code::TooLarge, .. }) if unsent.events.pop().is_some() => {
                    log_too_large()
                }
                Outcome::Refused(Error { code: Code::ExchangeNotFound | Code::Unroutable, .. }) => {
                    self.reconnect.notify_waiters()
                }
                Outcome::Refused(error) => self.set_problem(error),
                _ => {}
            }
            sleep(RETRY_PAUSE).await;
        }
        let mut state = self.state.lock();
        if state.log.own() != *from {
            return Ok(true);
        }
        state.log.batch_confirmed();
        if unsent.next > state.next_event {
            state.next_event = unsent.next;
            state.unsaved.push_back((*number, unsent.next));
        }
        Ok(unsent.has_more)
    }

    fn lower_max_bytes(&self) {
        self.state.lock().max_bytes /= 2;
    }

    /// Sends markers and requests for pages, and wakes the sender for its heartbeats. It never returns.
    pub(super) async fn keep_ticking(self: &Arc<Self>) {
        loop {
            let (headers, is_heartbeat_due) = {
                let (mut state, now) = (self.state.lock(), Instant::now());
                let headers = state.log.tick(now);
                state.has_caught_up |= state.log.is_caught_up(now);
                (headers, state.reading_since.is_some() && state.log.is_heartbeat_due(now))
            };
            for header in headers {
                let log = self.clone();
                tokio::spawn(async move { log.send_to_one(header, Vec::new()).await });
            }
            if is_heartbeat_due {
                self.wake_sender.notify_one();
            }
            self.changed.notify_waiters();
            let _ = timeout(TICK, self.wake_ticker.notified()).await;
        }
    }

    /// Makes one try, because whoever waits for it asks again.
    async fn send_to_one(&self, header: Header, events: Vec<Event>) -> Option<Outcome> {
        let recipient = header.recipient();
        let body = Envelope::new(header, Event::encode_all(events, &self.tags())).encode();
        timeout(Timing::DEFAULT.silence, self.broker.send_to_log(recipient, body)).await.ok()
    }

    /// `header` makes the page's header from the cursor of the next.
    pub(super) async fn send_page(&self, cursor: Cursor, header: impl Fn(Option<Cursor>) -> Header) -> Result<()> {
        loop {
            let max_bytes = self.state.lock().max_bytes;
            let (events, next) = self.journal.snapshot(self.broker.name().clone(), cursor.clone(), max_bytes).await?;
            let count = events.len();
            match self.send_to_one(header(next.clone()), events).await {
                Some(Outcome::Refused(Error { code: Code::TooLarge, .. })) if count > 1 => self.lower_max_bytes(),
                Some(Outcome::Refused(Error { code: Code::TooLarge, .. })) => {
                    log_too_large();
                    self.send_to_one(header(next), Vec::new()).await;
                    return Ok(());
                }
                _ => return Ok(()),
            }
        }
    }
}

fn log_too_large() {
    tracing::error!("an event is larger than the broker's max_message_size, so the other gateways do not get it");
}
