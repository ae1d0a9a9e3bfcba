//! One broker's shared log, as the rest of the gateway uses it.

use std::{
    collections::{HashSet, VecDeque},
    sync::{Arc, OnceLock},
    time::{Duration, Instant},
};

use futures_util::{FutureExt, future::BoxFuture};
use jiff::Timestamp;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::{
    sync::Notify,
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;

use super::{Barrier, Log, Position, Source, Timing, presence::Presence};
use crate::{
    broker::{Broker, LinkState},
    cluster::{Cluster, wire},
    error::{Code, Error, Result},
    journal::{ClusterTags, Event, Facts, Journal, Merged},
    message::MessageId,
};

/// How long a barrier is waited for. It outlasts the wait for a gateway that has just died.
const BARRIER_PATIENCE: Duration = Timing::DEFAULT.silence.saturating_mul(2);
/// How long a flush is waited for.
const PATIENCE: Duration = Duration::from_secs(5);
/// The same, for work that goes on whether or not the log has answered.
pub(super) const SHORT_PATIENCE: Duration = Duration::from_secs(2);
/// What waits for the first catch-up goes ahead after this much reading.
const LONGEST_START: Duration = Duration::from_secs(60);
/// By then, the other gateways have finished what they began while this one was away.
const KNOWN_AFTER: Duration = Duration::from_secs(3);
/// The most events that the journal takes at once, so that publishes are served in between.
const EVENTS_AT_ONCE: usize = 1024;
/// The events of one message, before compression.
const MAX_BYTES: usize = 1 << 20;

pub type MergeListener = Box<dyn Fn(Merged) -> BoxFuture<'static, ()> + Send + Sync>;

pub struct SharedLog {
    pub(super) broker: Arc<Broker>,
    pub(super) journal: Journal,
    pub(super) cluster: Option<Arc<Cluster>>,
    pub(super) state: Mutex<State>,
    /// Told of each change of `state` that somebody may wait for.
    pub(super) changed: Notify,
    /// Each wakes one of the log's tasks.
    pub(super) wake_sender: Notify,
    pub(super) wake_ticker: Notify,
    pub(super) reconnect: Notify,
    /// It is held until the listener has acted, so that whoever finds an event merged also finds it in force.
    merging: tokio::sync::Mutex<()>,
    listener: OnceLock<MergeListener>,
    pub(super) closing: CancellationToken,
    closed: CancellationToken,
}

pub(super) struct State {
    pub log: Log,
    pub presence: Presence,
    /// When this journal first took part. `None` until that has been read.
    pub joined_at: Option<Timestamp>,
    /// Since when the journal's queue has had its present consumer.
    pub reading_since: Option<Instant>,
    pub has_caught_up: bool,
    /// Why the log does not work, if that is not for a link being down.
    pub problem: Option<(Instant, Error)>,
    /// Each flush takes a number. Those up to `flushed` are done.
    pub flushes: u64,
    pub flushed: u64,
    /// When the sender last had nothing left to send.
    pub idle_at: Option<Instant>,
    /// The number of the journal's next unsent event.
    pub next_event: u64,
    /// The batches that the stored positions do not cover, each with the `next_event` after it.
    pub unsaved: VecDeque<(u64, u64)>,
    /// It is lowered when the broker refuses a message as too large.
    pub max_bytes: usize,
    pub is_leaving: bool,
}

/// What the journal keeps of the log. It is a stored format.
#[derive(Serialize, Deserialize)]
struct Stored {
    queue: MessageId,
    positions: Vec<Position>,
    joined_at: Timestamp,
    has_replicas: bool,
}

impl SharedLog {
    pub fn new(broker: Arc<Broker>, journal: Journal, cluster: Option<Arc<Cluster>>) -> Arc<Self> {
        let state = State {
            log: new_log(MessageId::MIN, Vec::new()),
            presence: Presence::default(),
            joined_at: None,
            reading_since: None,
            has_caught_up: false,
            problem: None,
            flushes: 0,
            flushed: 0,
            idle_at: None,
            next_event: 0,
            unsaved: VecDeque::new(),
            max_bytes: MAX_BYTES,
            is_leaving: false,
        };
        let (changed, wake_sender, wake_ticker, reconnect, merging, listener, closing, closed) = Default::default();
        let state = Mutex::new(state);
        Arc::new(Self {
            broker,
            journal,
            cluster,
            state,
            changed,
            wake_sender,
            wake_ticker,
            reconnect,
            merging,
            listener,
            closing,
            closed,
        })
    }

    /// Call it once, before [`Self::run`]. The listener must not wait for the log.
    pub fn listen(&self, listener: MergeListener) {
        let _ = self.listener.set(listener);
    }

    /// Takes part in the log until it is closed. `has_records` says whether the journal had any when it was opened.
    pub async fn run(self: Arc<Self>, has_records: bool) {
        let _closed = self.closed.clone().drop_guard();
        let Ok(added) = self.load(has_records).await else { return };
        tokio::select! {
            () = self.keep_receiving() => {}
            _ = self.keep_sending(&added) => {}
            () = self.keep_ticking() => {}
        }
    }

    async fn load(&self, has_records: bool) -> Result<Arc<Notify>> {
        let (stored, added) = self.journal.open_log(self.broker.name().clone()).await?;
        let stored: Option<Stored> = stored.as_deref().and_then(wire::decode);
        let is_current = stored.as_ref().is_some_and(|stored| stored.has_replicas == self.cluster.is_some());
        let now = Timestamp::now();
        let (queue, positions, joined_at) =
            stored.map_or_else(|| (MessageId::new(now), Vec::new(), now), |it| (it.queue, it.positions, it.joined_at));
        {
            let mut state = self.state.lock();
            (state.log, state.joined_at) = (new_log(queue, positions), Some(joined_at));
        }
        if !is_current {
            // What it had before has never been shared, or not with its keys.
            has_records.then(|| self.journal.add_gap(self.broker.name().clone()));
        }
        self.save().await?;
        Ok(added)
    }

    /// Stores the positions, and forgets the journal's events that they cover.
    pub(super) async fn save(&self) -> Result<()> {
        let (stored, sent) = {
            let State { log, unsaved, joined_at, .. } = &mut *self.state.lock();
            let covered = std::iter::from_fn(|| unsaved.pop_front_if(|(batch, _)| *batch <= log.returned_batch()));
            let (queue, joined_at, has_replicas) =
                (log.own().journal, joined_at.unwrap_or_default(), self.cluster.is_some());
            (
                Stored { queue, positions: log.positions(), joined_at, has_replicas },
                covered.last().map_or(0, |(_, next)| next),
            )
        };
        self.journal.save_log(self.broker.name().clone(), wire::encode(&stored), sent).await
    }

    pub fn journal(&self) -> &Journal {
        &self.journal
    }

    pub fn broker(&self) -> &Arc<Broker> {
        &self.broker
    }

    pub(super) fn tags(&self) -> ClusterTags {
        self.cluster.as_ref().map(|cluster| cluster.tags()).unwrap_or_default()
    }

    /// Gives events to the journal, and has the gateway act on them.
    pub(super) async fn merge(&self, events: Vec<Event>, passes_on: bool) -> Result<()> {
        let (_turn, mut events) = (self.merging.lock().await, events.into_iter().peekable());
        while events.peek().is_some() {
            let merged = self.journal.merge(events.by_ref().take(EVENTS_AT_ONCE).collect(), passes_on).await?;
            if let Some(listener) = self.listener.get() {
                listener(merged).await;
            }
        }
        Ok(())
    }

    /// What keeps the log from working now.
    pub fn trouble(&self) -> Option<Error> {
        self.link_trouble().or_else(|| self.state.lock().problem.as_ref().map(|(_, error)| error.clone()))
    }

    pub(super) fn link_trouble(&self) -> Option<Error> {
        let mut links = self.broker.links().into_iter().filter(|(_, state)| *state != LinkState::Starting);
        links.find_map(|(_, state)| state.trouble()).map(|cause| Code::BrokerUnavailable.with(cause))
    }

    /// What is wrong with the log itself, and for how long it has been.
    pub fn problem(&self) -> Option<(Duration, Error)> {
        self.state.lock().problem.as_ref().map(|(since, error)| (since.elapsed(), error.clone()))
    }

    pub(super) fn set_problem(&self, error: Error) {
        let mut state = self.state.lock();
        let since = state.problem.take().map_or_else(Instant::now, |(since, _)| since);
        state.problem = Some((since, error.at("the shared log")));
        self.changed.notify_waiters();
    }

    pub fn is_alone(&self) -> bool {
        self.state.lock().log.is_alone()
    }

    pub fn is_caught_up(&self) -> bool {
        self.state.lock().log.is_caught_up(Instant::now())
    }

    /// Whether it has been caught up at any time since the start.
    pub fn has_caught_up(&self) -> bool {
        self.state.lock().has_caught_up
    }

    /// Whether it has all that the running gateways have, or had that when the log last worked.
    pub fn has_everything(&self) -> bool {
        let has_gap = self.trouble().is_none() && !self.state.lock().log.has_everything(Instant::now());
        self.has_caught_up() && !has_gap
    }

    /// Whether it is caught up, and its own events are going out promptly.
    pub fn is_in_sync(&self) -> bool {
        let is_sending = self.state.lock().idle_at.is_some_and(|at| at.elapsed() < 2 * Timing::DEFAULT.heartbeat);
        is_sending && self.is_caught_up() && self.trouble().is_none()
    }

    pub fn joined_at(&self) -> Option<Timestamp> {
        self.state.lock().joined_at
    }

    pub fn has_other_gateways(&self) -> bool {
        self.state.lock().presence.has_any(Instant::now())
    }

    /// Whether another gateway is running on the journal with this id.
    pub fn is_running(&self, origin: MessageId) -> bool {
        self.state.lock().presence.is_running(origin, Instant::now())
    }

    /// For each other gateway that is running, the ids of its journal.
    pub fn running_journals(&self) -> Vec<Vec<MessageId>> {
        self.state.lock().presence.journals(Instant::now())
    }

    /// The other journals that are sure to have heard what this one heard a minute ago.
    pub fn informed_journals(&self) -> HashSet<MessageId> {
        self.state.lock().presence.caught_up(Instant::now())
    }

    /// Returns when `is_done` holds.
    pub(super) async fn until(&self, mut is_done: impl FnMut(&mut State) -> bool) {
        loop {
            let changed = self.changed.notified();
            if is_done(&mut self.state.lock()) {
                return;
            }
            changed.await;
        }
    }

    /// The same, but it fails when the log is in trouble, or after `patience`.
    async fn wait(&self, patience: Duration, is_done: impl FnMut(&mut State) -> bool) -> Result<()> {
        let mut link = self.broker.publishing();
        let trouble = async {
            loop {
                let changed = self.changed.notified();
                if let Some(error) = self.trouble() {
                    return error;
                }
                tokio::select! { () = changed => {}, Ok(()) = link.changed() => {} }
            }
        };
        tokio::select! {
            biased;
            () = self.until(is_done) => Ok(()),
            error = trouble => Err(error),
            () = self.closed.cancelled() => Err(Error::shutting_down()),
            () = sleep(patience) => {
                Err(Code::BrokerUnavailable.with("this gateway has not caught up with the shared log; try again shortly"))
            }
        }
    }

    async fn pass_marker(&self, patience: Duration, is_enough: impl Fn(&Log, Barrier) -> bool) -> Result<()> {
        let mut barrier = None;
        self.wait(patience, |state| {
            if barrier.is_none() && state.reading_since.is_some() {
                barrier = Some(state.log.begin_barrier());
                self.wake_ticker.notify_one();
            }
            barrier.is_some_and(|barrier| is_enough(&state.log, barrier))
        })
        .await
    }

    /// Returns when the journal has every event that was confirmed before the call.
    pub async fn barrier(&self) -> Result<()> {
        self.pass_marker(BARRIER_PATIENCE, |log, barrier| log.has_passed(barrier, Instant::now())).await
    }

    /// The same, for an answer that has to be given while the broker is down too. It fails only if the log works, and
    /// has more that this gateway has yet to read.
    pub async fn catch_up(&self) -> Result<()> {
        if self.is_alone() {
            return Ok(());
        }
        self.barrier().await.or_else(|error| if self.trouble().is_some() { Ok(()) } else { Err(error) })
    }

    /// Reads the latest events. It waits for a snapshot only after the start, and briefly: a gateway that was alone until
    /// then has sent none of its events.
    pub async fn read_latest(&self) {
        let has_started = self.has_caught_up();
        let is_read =
            |log: &Log, barrier| log.has_returned(barrier) && (has_started || log.is_caught_up(Instant::now()));
        if !self.is_alone() {
            let _ = self.pass_marker(SHORT_PATIENCE, is_read).await;
        }
    }

    /// The same, with no wait for a snapshot. Returns whether it has got to the end.
    pub async fn has_read_latest(&self) -> bool {
        self.is_alone() || self.pass_marker(SHORT_PATIENCE, |log, barrier| log.has_returned(barrier)).await.is_ok()
    }

    /// Gives records to the journal, and sends them. The future ends when other gateways can find them.
    pub async fn record(&self, events: Vec<Event>) {
        if !events.is_empty() && self.journal.merge(events, true).await.is_ok() {
            self.try_flush().await;
        }
    }

    /// Returns when the broker has every event that the journal was given before the call. They are sent at once, even
    /// if the future is dropped.
    pub fn flush(&self) -> impl Future<Output = Result<()>> + use<'_> {
        self.flush_within(PATIENCE)
    }

    /// The same, for an answer that does not depend on it. The events wait in the journal if the broker is down.
    pub fn try_flush(&self) -> impl Future<Output = ()> + use<'_> {
        self.flush_within(SHORT_PATIENCE).map(drop)
    }

    pub(super) fn flush_within(&self, patience: Duration) -> impl Future<Output = Result<()>> + use<'_> {
        let mut state = self.state.lock();
        if !state.log.is_alone() {
            state.flushes += 1;
            self.wake_sender.notify_one();
        }
        let number = state.flushes;
        self.wait(patience, move |state| state.flushed >= number)
    }

    /// Gives facts to the journal, and tries to send them. Both are requested at once.
    pub fn report(self: &Arc<Self>, facts: Vec<Facts>) -> impl Future<Output = ()> + use<> {
        let reported = (!facts.is_empty()).then(|| (self.journal.report(facts.clone()), self.clone()));
        reported.iter().for_each(|_| drop(self.try_flush()));
        async {
            if let Some((reported, log)) = reported {
                let _ = tokio::join!(reported, log.flush_or_send(facts.into_iter().map(Event::Facts).collect()));
            }
        }
    }

    /// Returns when it has caught up for the first time, or when waiting for that is of no use.
    pub async fn until_started(&self) {
        let is_overdue = |state: &State| state.reading_since.is_some_and(|since| since.elapsed() >= LONGEST_START);
        self.until(|state| state.has_caught_up || state.problem.is_some() || is_overdue(state)).await;
    }

    /// Returns when no other gateway can still be acting as if this one were away.
    pub async fn until_known(&self) {
        let is_known = |state: &mut State| {
            state.log.is_alone() || state.reading_since.is_some_and(|it| it.elapsed() >= KNOWN_AFTER)
        };
        let _ = self.wait(PATIENCE, is_known).await;
    }

    /// Sends the remaining events, and leaves. Returns whether they have reached the broker, or else a replica.
    pub async fn close(&self) -> bool {
        {
            let mut state = self.state.lock();
            state.is_leaving = true;
            state.log.send_heartbeat();
        }
        let is_sent = self.flush_within(SHORT_PATIENCE).await.is_ok()
            || timeout(PATIENCE, self.send_unsent_directly()).await == Ok(true);
        self.closing.cancel();
        let _ = timeout(SHORT_PATIENCE, self.closed.cancelled()).await;
        is_sent
    }
}

pub(super) fn new_log(queue: MessageId, positions: Vec<Position>) -> Log {
    Log::new(Source { journal: queue, run: rand::random() }, positions, Timing::DEFAULT)
}
