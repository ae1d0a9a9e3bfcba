//! Counts the known queues in the background, for the alerts and the metrics.
//!
//! When it finds letters in a `QUEUE.dlq` that do not belong there, it has [`DeadLetters::collect`] move or delete them.
//!
//! [`DeadLetters::collect`]: crate::dead_letters::DeadLetters::collect

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
    time::{Duration, Instant},
};

use jiff::Timestamp;
use tokio::time::{sleep, timeout};

use super::Monitor;
use crate::{
    broker::if_present,
    cluster::{PROMPT, Relay, call},
    components::{
        Backend,
        counts::{Census, Counts},
    },
    config::Config,
    consume::{Age, Pull},
    error::Result,
    message::{Destination, QueueName},
    state_file::StateFile,
    topology::KnownTopology,
};

const ROUND_EVERY: Duration = Duration::from_secs(2);
/// The pause between two queues, so that thousands of them put little load on the broker.
const COUNT_GAP: Duration = Duration::from_millis(5);
/// How long a count that found nothing is left out. Asking for a missing queue logs an error in the broker.
const SKIP_FOR: Duration = Duration::from_secs(60);
/// The same for a queue that the config or the catalog has, whose absence raises an alert.
const SKIP_KNOWN_FOR: Duration = Duration::from_secs(10);
const SAVE_EVERY: Duration = Duration::from_secs(60);

pub type AgeBounds = BTreeMap<QueueName, Timestamp>;

#[derive(Clone, Copy, Default)]
pub struct Depths {
    /// `None` if it has not been counted.
    pub ready: Option<usize>,
    pub leased: usize,
    pub retrying: usize,
    pub scheduled: usize,
    /// The messages in `QUEUE.dlq`.
    dead: usize,
    /// All zeros, unless it is ordered and has an owner.
    pub window: WindowCounts,
    failing: Failing,
    /// Since when the broker has not had the queue.
    pub missing_since: Option<Instant>,
}

#[derive(Clone, Copy, Default)]
struct Failing {
    /// The first failure of the group that has been held up longest.
    since: Option<Timestamp>,
    /// A window has shown that the messages that began to fail before this have left the queue.
    not_before: Option<Timestamp>,
}

#[derive(Clone, Copy, Default)]
pub struct WindowCounts {
    pub messages: usize,
    pub bytes: usize,
    pub groups_in_flight: usize,
    pub groups_blocked: usize,
}

#[derive(PartialEq, Eq, Hash)]
enum Task {
    CountReady,
    CountDead,
    CollectDead,
    Retention,
}

pub struct DepthPoller {
    monitor: Arc<Monitor>,
    relay: Relay,
    backend: Arc<Backend>,
    /// Keeps the bounds on ages across a restart.
    file: StateFile,
    skipped: HashMap<(QueueName, Task), Instant>,
}

call! { GetAgeBounds { broker: String } -> AgeBounds, Control, |_| PROMPT }

impl Depths {
    pub fn failing_since(&self) -> Option<Timestamp> {
        self.failing.since
    }

    /// Whether the queue is gone, and has no dead letters either.
    pub fn has_left_nothing(&self) -> bool {
        self.missing_since.is_some() && self.dead == 0
    }

    fn set(&mut self, counts: &Counts, ready: Option<usize>, failing: Failing) {
        self.failing = failing;
        (self.ready, self.leased, self.retrying, self.scheduled) =
            (ready, counts.leased, counts.retrying, counts.scheduled);
        self.window = counts.window.as_ref().map_or_else(WindowCounts::default, |it| WindowCounts {
            messages: it.messages,
            bytes: it.bytes,
            groups_in_flight: it.groups_in_flight,
            groups_blocked: it.groups_blocked,
        });
    }

    /// A `dead_letter_queue` counts its letters as its own, so that those of a shared one are counted once.
    pub fn dead_letters(&self, queue: &QueueName, known: &KnownTopology) -> usize {
        let holds_letters = known.holds_letters(queue) && !queue.is_dead_letters();
        self.dead + self.ready.filter(|_| holds_letters).unwrap_or(0)
    }
}

impl DepthPoller {
    pub fn new(monitor: Arc<Monitor>, backend: Arc<Backend>, config: &Config) -> Self {
        let file = StateFile::new(&config.journal.dir, "ages", backend.broker.name(), backend.broker.vhost());
        advance_ages(&backend, file.read(|bytes| serde_json::from_slice(bytes).ok()).unwrap_or_default());
        Self { relay: monitor.components.relay(), monitor, backend, file, skipped: HashMap::new() }
    }

    /// Polls until the gateway stops. A count that fails keeps its last value.
    pub async fn run(mut self) {
        let stopping = self.monitor.components.stopping.clone();
        let mut saved_at = None::<Instant>;
        while !stopping.is_cancelled() {
            stopping.run_until_cancelled(self.round()).await;
            let bounds = self.backend.consumers.ages().bounds();
            if !bounds.is_empty() && (stopping.is_cancelled() || saved_at.is_none_or(|at| at.elapsed() >= SAVE_EVERY)) {
                self.file.write(serde_json::json!(bounds).to_string()).await;
                saved_at = Some(Instant::now());
            }
        }
    }

    async fn round(&mut self) {
        sleep(ROUND_EVERY).await;
        let known = self.backend.broker.known();
        self.skipped.retain(|(queue, task), since| {
            since.elapsed()
                < if *task == Task::CountReady && known.queues().contains_key(queue) {
                    SKIP_KNOWN_FOR
                } else {
                    SKIP_FOR
                }
        });
        let queues = self.watched_queues();
        let mut census = (Instant::now(), self.census().await);
        for queue in &queues {
            if census.0.elapsed() >= ROUND_EVERY {
                census = (Instant::now(), self.census().await);
            }
            self.count_ready(queue, &census.1).await;
            self.apply_retention(queue).await;
            self.count_dead(queue).await;
            sleep(COUNT_GAP).await;
        }
        if self.monitor.depths_of(&self.backend).values().any(|depths| depths.ready > Some(0)) {
            let call = GetAgeBounds { broker: String::from(&**self.backend.broker.name()) };
            for bounds in self.relay.ask_answering(&call).await.partial() {
                advance_ages(&self.backend, bounds);
            }
        }
    }

    async fn census(&self) -> Census {
        self.backend.census(&self.relay, None).await.unwrap_or_default()
    }

    /// Has the first messages fetched if they may be past their retention, which deletes those that are.
    async fn apply_retention(&mut self, queue: &QueueName) {
        let (backend, task) = (self.backend.clone(), (queue.clone(), Task::Retention));
        let Some(retention) = backend.broker.policy(queue).retention else { return };
        let ready = self.monitor.depths_of(&backend).get(queue).and_then(|depths| depths.ready).unwrap_or(0);
        let may_be_past = || match backend.consumers.ages().oldest(queue, ready, Timestamp::now()) {
            Age::AtMost(age) => age >= retention,
            // A pull usually reveals the age first.
            unknown => unknown.duration() >= retention.min(SKIP_FOR),
        };
        if ready > 0 && may_be_past() && self.skipped.get(&task).is_none_or(|since| since.elapsed() >= retention) {
            let look = backend.lease(|| self.relay.clone(), &self.monitor.components.gate, queue, Pull::look(1));
            // A look that is cut short goes on in the next round.
            if timeout(ROUND_EVERY, look).await.is_ok() && may_be_past() {
                self.skipped.insert(task, Instant::now());
            }
        }
    }

    /// A queue that is no longer known stays watched while it has dead letters.
    fn watched_queues(&self) -> BTreeSet<QueueName> {
        let Backend { broker, consumers, .. } = &*self.backend;
        let mut queues = self.backend.known_queues();
        queues.extend(broker.known().dead_letter_queues().keys().filter_map(QueueName::dead_letter_source));
        queues.insert(QueueName::due());
        let mut depths = self.monitor.depths_of(&self.backend);
        depths.retain(|queue, it| it.dead > 0 || queues.contains(queue));
        queues.extend(depths.keys().cloned());
        if broker.trouble().is_none() {
            consumers.ages().retain(|queue| queues.contains(queue));
        }
        queues
    }

    async fn count_ready(&mut self, queue: &QueueName, census: &Census) {
        let (backend, known) = (self.backend.clone(), self.backend.broker.known().queues().get(queue).cloned());
        // One that the gateway declares is expected back at once.
        let is_expected = known.as_ref().is_some_and(|it| it.declare);
        if known.is_some_and(|it| it.is_renewed_by_counts()) {
            let counts = backend.count_beside(&self.relay, queue, None, census).await;
            let failing = self.failing(queue, Some(&counts)).await;
            self.monitor.depths_of(&backend).entry(queue.clone()).or_default().set(&counts, None, failing);
        } else if (is_expected || !self.skipped.contains_key(&(queue.clone(), Task::CountReady)))
            && let Ok(count) = if_present(backend.count(&self.relay, queue, census).await)
        {
            let ready = count.as_ref().map(Counts::ready);
            let ready = match backend.broker.known().holds_letters(queue) {
                true => {
                    let before = self.monitor.depths_of(&backend).get(queue).and_then(|depths| depths.ready);
                    self.with_scans(queue, ready, before.unwrap_or(0)).await
                }
                false => ready,
            };
            let failing = self.failing(queue, count.as_ref()).await;
            self.record(queue, Task::CountReady, ready, |depths| {
                depths.set(&count.unwrap_or_default(), ready.or(Some(0)), failing);
                depths.missing_since = ready.is_none().then(|| depths.missing_since.unwrap_or_else(Instant::now));
            });
        }
    }

    /// While nobody pulls, the queue has no window. A message then goes on failing for as long as its attempts are on record.
    async fn failing(&self, queue: &QueueName, counts: Option<&Counts>) -> Failing {
        let known = self.backend.broker.known();
        let Some(counts) = counts.filter(|_| known.is_ordered(queue)) else { return Failing::default() };
        let last = self.monitor.depths_of(&self.backend).get(queue).map(|depths| depths.failing).unwrap_or_default();
        if let Some(window) = counts.window.as_ref().filter(|window| window.is_recovered) {
            // A failure may have come just after the window was read.
            let not_before = window.failing_since.unwrap_or_else(|| Timestamp::now() - ROUND_EVERY);
            return Failing { since: window.failing_since, not_before: Some(not_before) };
        }
        if counts.is_incomplete {
            return last;
        }
        let Ok(attempts) = self.backend.log.journal().attempts(queue).await else { return last };
        let holding_up = attempts.iter().filter(|(_, it)| it.has_group && it.epoch == known.epoch(queue).number());
        let first_failures = holding_up.filter_map(|(_, it)| Some(it.failures.first()?.time()));
        let since = first_failures.filter(|at| Some(*at) >= last.not_before).min();
        let may_have_messages = counts.depth.is_none() || counts.scannable() > 0;
        Failing { since: since.filter(|_| may_have_messages), ..last }
    }

    async fn count_dead(&mut self, queue: &QueueName) {
        let backend = self.backend.clone();
        if self.skipped.contains_key(&(queue.clone(), Task::CountDead)) {
            return;
        }
        let Ok(holder) = queue.dead_letters() else { return };
        let Ok(Ok(count)) = timeout(ROUND_EVERY, backend.dead_letters.count(&holder)).await else { return };
        let before = self.monitor.depths_of(&backend).get(queue).map_or(0, |depths| depths.dead);
        let count = match self.with_scans(&holder, count, before).await {
            Some(count) => Some(backend.dead_letters.drop_expired_requests(queue, count).await),
            None => None,
        };
        self.record(queue, Task::CountDead, count, |depths| depths.dead = count.unwrap_or(0));
        if count > Some(0) && backend.dead_letters.scanned(&holder) == 0 {
            self.collect_dead(queue).await;
        }
    }

    async fn collect_dead(&mut self, queue: &QueueName) {
        let backend = self.backend.clone();
        let (task, policy) = ((queue.clone(), Task::CollectDead), backend.broker.policy(queue));
        if (policy.dead_letter_queue.is_some() || policy.retention.is_some()) && !self.skipped.contains_key(&task) {
            // A long move goes on by itself.
            match timeout(ROUND_EVERY, backend.dead_letters.collect(queue.clone(), policy)).await {
                Ok(Ok(0) | Err(_)) => _ = self.skipped.insert(task, Instant::now()),
                Ok(Ok(_)) => self.monitor.depths_of(&backend).entry(queue.clone()).or_default().dead = 0,
                Err(_) => {}
            }
        }
    }

    /// A count of dead letters that has fallen may only mean that another replica is looking through them.
    async fn with_scans(&self, holder: &QueueName, count: Option<usize>, before: usize) -> Option<usize> {
        let count = count?;
        if count >= before {
            return Some(count);
        }
        let scanned = self.backend.scanned_elsewhere(&self.relay).await.get(holder).copied();
        // Such a scan may also have just ended.
        let again = self.backend.dead_letters.count(holder).await.ok().flatten();
        scanned.max(again).or(Some(count))
    }

    /// `count` is `None` if the queue is missing.
    fn record(&mut self, queue: &QueueName, task: Task, count: Option<usize>, update: impl FnOnce(&mut Depths)) {
        let broker = &self.backend.broker;
        if broker.trouble().is_none_or(|(is_alarm, _)| is_alarm) {
            if count.is_none() {
                // Each suspect costs a sync of the catalog, and someone else's queue need not have a `QUEUE.dlq`.
                if task == Task::CountReady || broker.known().queues().get(queue).is_some_and(|it| it.declare) {
                    broker.suspect(&Destination::Queue(queue.clone()));
                }
                self.skipped.insert((queue.clone(), task), Instant::now());
            }
            update(self.monitor.depths_of(&self.backend).entry(queue.clone()).or_default());
        }
    }
}

fn advance_ages(backend: &Backend, bounds: AgeBounds) {
    bounds.iter().for_each(|(queue, time)| backend.consumers.ages().advance(queue, *time));
}

impl Monitor {
    /// What this replica knows of its queues' ages. Another replica may have seen none of their messages being taken.
    pub fn age_bounds(&self, broker: &str) -> Result<AgeBounds> {
        Ok(self.components.backend(broker)?.consumers.ages().bounds())
    }
}
