//! Reads the journal's queue, and merges what it has.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::FutureExt;
use jiff::Timestamp;
use tokio::{
    sync::Semaphore,
    time::{sleep, timeout},
};

use super::{Header, SharedLog, Timing, envelope::Envelope, handle::new_log};
use crate::{
    broker::{Delivery, LinkState, LogQueue, Tag},
    error::{Code, Error, Result},
    journal::Event,
    message::{MessageId, QueueName},
};

const PREFETCH: u16 = 64;
/// The positions are stored when this many messages wait for that, or when the oldest has waited this long.
const MAX_UNACKED: usize = PREFETCH as usize / 2;
const SAVE_AFTER: Duration = Duration::from_secs(10);
/// Nobody else has heard of a lone gateway's batches. It only has to record that it is running.
const SAVE_ALONE_EVERY: Duration = Duration::from_secs(3600);
/// Messages are merged together until they have this size.
const MERGE_BYTES: usize = 256 << 10;
const CHECK_EVERY: Duration = Duration::from_millis(500);
const RETRY_PAUSE: Duration = Duration::from_millis(250);
const PAUSE_AFTER_ERROR: Duration = Duration::from_secs(2);
/// A queue can be broken for good, as when it has lost its majority, or its node died while it was being declared.
const REPLACE_QUEUE_AFTER: Duration = Duration::from_secs(30);
/// How long a stopping gateway reads on for its own last batch.
const AWAIT_LAST_BATCH: Duration = Duration::from_millis(500);
const PAGES_AT_ONCE: usize = 4;

/// One consumer on the journal's queue.
struct Receiver<'a> {
    log: &'a Arc<SharedLog>,
    queue: LogQueue,
    /// The messages that the stored positions do not cover, and when the first came.
    unacked: Vec<Tag>,
    unacked_since: Instant,
    /// When it last stored its positions, if it was alone then.
    saved_alone_at: Option<Instant>,
    has_heard_itself: bool,
    /// The batches that another run of this journal has sent since then.
    from_other_run: usize,
    pages: Arc<Semaphore>,
}

impl SharedLog {
    /// Returns when the log is closed.
    pub(super) async fn keep_receiving(self: &Arc<Self>) {
        let id = || self.state.lock().log.own().journal;
        let open = || self.broker.open_log_queue(id(), Timing::DEFAULT.queue_expiry, PREFETCH);
        let mut worked_at = Instant::now();
        while let Some(opened) = self.closing.run_until_cancelled(open()).await {
            let received = async { Receiver::new(self, opened?).run(&mut worked_at).await }.await;
            {
                let mut state = self.state.lock();
                state.log.stop_reading();
                state.reading_since = None;
            }
            if self.link_trouble().is_some() {
                worked_at = Instant::now();
            }
            let pause = match received {
                Ok(()) => Duration::ZERO,
                Err(error) => self.recover_from(error, &mut worked_at).await,
            };
            self.closing.run_until_cancelled(sleep(pause)).await;
        }
    }

    /// Returns how long to pause.
    async fn recover_from(&self, error: Error, worked_at: &mut Instant) -> Duration {
        let may_pass = matches!(error.code, Code::BrokerUnavailable | Code::QueueNotFound | Code::ExchangeNotFound);
        if may_pass && worked_at.elapsed() < Timing::DEFAULT.silence {
            return RETRY_PAUSE;
        }
        self.set_problem(error);
        if may_pass && worked_at.elapsed() >= REPLACE_QUEUE_AFTER {
            tracing::warn!("the queue of the shared log does not work, so the gateway takes a new one");
            let broken = self.take_new_queue();
            let _ = self.closing.run_until_cancelled(self.broker.delete_log_queue(broken)).await;
            let _ = self.save().await;
            *worked_at = Instant::now();
        }
        PAUSE_AFTER_ERROR
    }

    /// Returns the id of the old one.
    fn take_new_queue(&self) -> MessageId {
        let mut state = self.state.lock();
        let old = state.log.own().journal;
        state.log = new_log(MessageId::new(Timestamp::now()), state.log.positions());
        state.log.skip_batch();
        state.unsaved.clear();
        old
    }
}

impl<'a> Receiver<'a> {
    fn new(log: &'a Arc<SharedLog>, queue: LogQueue) -> Self {
        let (mut state, now) = (log.state.lock(), Instant::now());
        tracing::debug!(queue = &*QueueName::log(state.log.own().journal), "reading the shared log");
        state.log.begin_reading(queue.others, now);
        state.reading_since = Some(now);
        log.wake_ticker.notify_one();
        let (unacked, saved_alone_at, has_heard_itself, from_other_run) = Default::default();
        let pages = Arc::new(Semaphore::new(PAGES_AT_ONCE));
        Self { log, queue, unacked, unacked_since: now, saved_alone_at, has_heard_itself, from_other_run, pages }
    }

    /// Returns when the log is closed, or the queue is to be opened again. It moves `worked_at` while the queue works.
    async fn run(mut self, worked_at: &mut Instant) -> Result<()> {
        let save_after = SAVE_AFTER.min(self.queue.consumer_timeout() / 4);
        while !self.queue.is_retired() {
            tokio::select! {
                delivery = self.queue.next() => self.receive(delivery?).await?,
                () = sleep(CHECK_EVERY) => {}
                () = self.log.reconnect.notified() => break,
                () = self.log.closing.cancelled() => {
                    let _ = timeout(AWAIT_LAST_BATCH, self.read_own_batches()).await;
                    break;
                }
            }
            if self.from_other_run > 1 {
                // It takes half of the queue's messages.
                tracing::warn!(
                    "another gateway runs on a copy of this journal; both may send the messages that it had"
                );
                self.log.take_new_queue();
                return self.log.save().await;
            }
            if self.unacked.len() >= MAX_UNACKED || self.unacked_since.elapsed() >= save_after {
                self.save().await?;
            }
            self.check_hearing()?;
            if self.has_heard_itself {
                *worked_at = Instant::now();
            }
        }
        self.save().await
    }

    async fn read_own_batches(&mut self) -> Result<()> {
        let is_awaited = |log: &SharedLog| {
            let state = log.state.lock();
            state.log.returned_batch() < state.log.confirmed_batch()
        };
        while is_awaited(self.log) {
            let delivery = self.queue.next().await?;
            self.receive(delivery).await?;
        }
        Ok(())
    }

    /// Its binding may have been deleted, or its node be cut off from the others.
    fn check_hearing(&self) -> Result<()> {
        let mut state = self.log.state.lock();
        if state.log.is_reading(Instant::now()) {
            return Ok(());
        }
        if *self.log.broker.publishing().borrow() != LinkState::Up {
            // Once the link is back, the batches get their time to come back too.
            state.log.begin_reading(self.queue.others, Instant::now());
            return Ok(());
        }
        drop(state);
        let error = Code::BrokerUnavailable.with("what this gateway sends does not come back through its queue");
        self.log.set_problem(error.clone());
        Err(error)
    }

    async fn save(&mut self) -> Result<()> {
        let is_alone = self.log.is_alone();
        let is_saved = self.unacked.is_empty()
            || (is_alone && self.saved_alone_at.is_some_and(|at| at.elapsed() < SAVE_ALONE_EVERY));
        if !is_saved {
            self.log.save().await?;
            self.saved_alone_at = is_alone.then(Instant::now);
        }
        self.unacked_since = Instant::now();
        self.queue.ack(&std::mem::take(&mut self.unacked)).await
    }

    /// Takes in a message, and those that have come with it.
    async fn receive(&mut self, first: Delivery) -> Result<()> {
        let (own, tags) = (self.log.state.lock().log.own(), self.log.tags());
        let (mut envelopes, mut events, mut done, mut bytes) = (Vec::new(), Vec::new(), Vec::new(), 0);
        let mut next = Some(first);
        while let Some(delivery) = next {
            let decoded = Envelope::decode(delivery.body()).and_then(|envelope| match envelope.header {
                Header::Batch { from, .. } if from == own => Some((envelope, Vec::new())),
                _ => Event::decode_all(&envelope.events, Some(self.log.broker.name()), &tags)
                    .ok()
                    .map(|it| (envelope, it)),
            });
            let moves_positions =
                matches!(&decoded, Some((Envelope { header: Header::Batch { .. } | Header::Page { .. }, .. }, _)));
            if moves_positions { &mut self.unacked } else { &mut done }.push(delivery.tag());
            match decoded {
                Some((envelope, more)) => {
                    bytes += envelope.events.len();
                    events.extend(more);
                    envelopes.push(envelope);
                }
                None => {
                    tracing::warn!("a message of the shared log is damaged, or is from a release with another protocol")
                }
            }
            next = (bytes < MERGE_BYTES).then(|| self.queue.next().now_or_never()).flatten().transpose()?;
        }
        self.log.merge(events, false).await?;
        for envelope in envelopes {
            self.follow(&envelope);
            self.answer(&envelope.header).await;
        }
        self.log.wake_ticker.notify_one();
        self.queue.ack(&done).await
    }

    fn follow(&mut self, envelope: &Envelope) {
        let (mut state, now) = (self.log.state.lock(), Instant::now());
        let own = state.log.own();
        state.log.receive(&envelope.header, now);
        match envelope.header {
            Header::Batch { from, .. } if from == own => (self.has_heard_itself, state.problem) = (true, None),
            Header::Batch { from, .. } if from.journal == own.journal => {
                self.from_other_run += usize::from(self.has_heard_itself)
            }
            _ => state.presence.hear(envelope, now),
        }
    }

    async fn answer(&mut self, request: &Header) {
        let Header::PageRequest { cursor, .. } = request else { return };
        let Some(header) = self.log.state.lock().log.page_for(request) else { return };
        let (log, cursor, turn) = (self.log.clone(), cursor.clone(), self.pages.clone().acquire_owned().await);
        tokio::spawn(async move {
            let _ = (log.send_page(cursor, header).await, turn);
        });
    }
}
