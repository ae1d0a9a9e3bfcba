//! Looking at queues: their counts, their settings, and lists of them.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use futures_util::{StreamExt, TryStreamExt, stream};
use jiff::Timestamp;

use super::{Listing, RequestContext, listing::listed};
use crate::{
    access::Target,
    broker::{Depth, ListedQueue, if_present},
    cluster::{PROMPT, call},
    components::Backend,
    config::Right,
    consume::{Age, WindowStatus},
    error::{Code, Result},
    message::{Headers, QueueName},
    topology::{Binding, Queue, QueuePolicy},
};

/// How many queues of a list are counted at once.
const CONCURRENT_COUNTS: usize = 8;

/// A number for each queue.
type Counts = BTreeMap<String, usize>;

/// What the broker does not count.
struct ReplicaCounts {
    leased_elsewhere: Counts,
    scheduled: Counts,
    /// The dead-letter queues that other replicas are looking through.
    scanned: BTreeMap<QueueName, usize>,
}

pub struct QueueFilter {
    pub prefix: String,
    pub max: Option<u32>,
    /// The last name of the page before.
    pub cursor: String,
}

/// A queue as the config file and the catalog have it, whether or not it exists.
pub struct QueueSettings {
    pub queue: Arc<Queue>,
    pub policy: QueuePolicy,
}

pub struct QueueState {
    /// As the config file and the catalog have it.
    pub settings: Arc<Queue>,
    pub policy: QueuePolicy,
    /// The keys that the config file sets. `None` if it does not list the queue.
    pub configured_keys: Option<Vec<String>>,
    pub is_cataloged: bool,
    /// Its type and its arguments, if they are known.
    pub declaration: Option<(String, Headers)>,
    pub exists: bool,
    /// `None` if it was not counted.
    pub depth: Option<Depth>,
    pub leased: usize,
    pub scheduled: usize,
    pub dead: usize,
    /// `dead` includes the letters of other queues.
    pub is_dead_shared: bool,
    oldest_age: Option<Duration>,
    /// For an ordered queue that has an owner.
    pub window: Option<WindowStatus>,
    /// `None` in a list.
    pub bindings: Option<Vec<Binding>>,
}

impl QueueState {
    /// Rounded up, because it is an upper bound.
    pub fn oldest_age_seconds(&self) -> Option<u64> {
        self.oldest_age.map(|age| age.as_secs_f64().ceil() as u64)
    }
}

pub fn queue_name(name: &str) -> Result<QueueName> {
    QueueName::new(name).map_err(|error| error.at("queue"))
}

pub(super) fn inspectable_queue(name: &str) -> Result<QueueName> {
    QueueName::inspectable(name).map_err(|error| error.at("queue"))
}

call! { CountLeased { broker: String, queue: Option<String> } -> Counts, Control, |_| PROMPT }

impl RequestContext {
    pub async fn queues(&self, broker: &str, filter: QueueFilter) -> Result<Listing<QueueState>> {
        let backend = self.authorize_any(&[Right::Inspect])?.backend(broker)?;
        filter.max.map_or(Ok(()), |max| self.check_max(max as usize))?;
        let (elsewhere, (all, note)) = tokio::join!(
            self.replica_counts(backend, None),
            listed(backend.broker.management().map(|api| api.queues()))
        );
        let elsewhere = elsewhere?;
        let all: BTreeMap<String, ListedQueue> = all.into_iter().flatten().map(|it| (it.name.clone(), it)).collect();

        let mut known = backend.known_queues();
        known.extend(elsewhere.leased_elsewhere.keys().filter_map(|name| queue_name(name).ok()));
        let names = self.visible_names(backend, known.clone(), &all, &filter.prefix);
        let (total, mut rest) = (names.len(), names.into_iter().filter(|name| **name > *filter.cursor));
        let page: Vec<_> = rest.by_ref().take(filter.max.map_or(usize::MAX, |max| max as usize)).collect();
        let next = rest.next().and(page.last()).map(|name| String::from(&**name));
        let states: Vec<_> =
            page.iter().map(|name| self.listed_queue(backend, name, known.contains(name), &all, &elsewhere)).collect();
        let items = stream::iter(states).buffered(CONCURRENT_COUNTS).try_collect().await?;
        Ok(Listing { items, total, next, note })
    }

    /// `names`, and those that the management API has listed.
    fn visible_names(
        &self,
        backend: &Backend,
        mut names: BTreeSet<QueueName>,
        all: &BTreeMap<String, ListedQueue>,
        prefix: &str,
    ) -> BTreeSet<QueueName> {
        let others =
            all.values().filter(|it| it.exclusive != Some(true)).filter_map(|it| QueueName::new(&it.name).ok());
        names.extend(others.filter(|name| name.dead_letter_source().is_none_or(|source| !all.contains_key(&*source))));
        names.retain(|name| name.starts_with(prefix) && self.may(Right::Inspect, backend, Target::Queue(name)));
        names
    }

    /// Lists queues without counting them.
    pub async fn queue_names(&self, broker: &str, prefix: &str) -> Result<BTreeSet<QueueName>> {
        let backend = self.authorize_any(&[Right::Inspect])?.backend(broker)?;
        let (all, _) = listed(backend.broker.management().map(|api| api.queues())).await;
        let all = all.into_iter().flatten().map(|it| (it.name.clone(), it)).collect();
        Ok(self.visible_names(backend, backend.broker.known().queues().keys().cloned().collect(), &all, prefix))
    }

    /// The queues whose dead letters go to `name`.
    pub fn dead_letter_sources(&self, broker: &str, name: &QueueName) -> Result<Vec<QueueName>> {
        let backend = self.authorize(Right::Inspect, broker, Target::Queue(name))?;
        let known = backend.broker.known();
        let is_source = |queue: &&QueueName| {
            known.policy(queue).dead_letters_of(queue).as_ref() == Some(name)
                && self.may(Right::Inspect, backend, Target::Queue(queue))
        };
        Ok(known.queues().keys().filter(is_source).cloned().collect())
    }

    /// It takes any grant on the queue, and asks nothing of the broker.
    pub fn queue_settings(&self, broker: &str, name: &QueueName) -> Result<QueueSettings> {
        let known = self.require_any_on(broker, name)?.broker.known();
        let queue = known.queues().get(name).cloned().unwrap_or_else(|| Queue::unmanaged(name.clone()).into());
        Ok(QueueSettings { policy: queue.policy(known.defaults()), queue })
    }

    /// The same, for a queue that must exist.
    pub async fn find_queue(&self, broker: &str, name: &QueueName) -> Result<QueueSettings> {
        let backend = self.require_any_on(broker, name)?;
        self.charge_rate(1)?;
        match backend.broker.manager().find_queue(name).await {
            // A publisher that starts during an outage can still hand its messages to the journal.
            Err(error)
                if error.code == Code::BrokerUnavailable && backend.broker.known().queues().contains_key(name) => {}
            found => found?,
        }
        self.queue_settings(broker, name)
    }

    fn require_any_on(&self, broker: &str, name: &QueueName) -> Result<&Arc<Backend>> {
        let broker = self.broker_name(broker)?;
        let require = |right| self.require(right, broker, Target::Queue(name));
        let is_allowed = |right: &Right| self.token().may(*right, broker, Target::Queue(name));
        require([Right::Publish, Right::Consume].into_iter().find(is_allowed).unwrap_or(Right::Inspect))
    }

    pub async fn queue(&self, broker: &str, name: &str) -> Result<QueueState> {
        let name = inspectable_queue(name)?;
        self.queue_state(self.authorize(Right::Inspect, broker, Target::Queue(&name))?, &name).await
    }

    async fn queue_state(&self, backend: &Backend, name: &QueueName) -> Result<QueueState> {
        let api = backend.broker.management();
        let (elsewhere, (real, _), bindings) = tokio::join!(
            self.replica_counts(backend, Some(name)),
            listed(api.map(|api| api.queue(name))),
            self.visible_bindings(backend, Some(name)),
        );
        let state = self.counted_queue(backend, backend.uncounted_queue(name, real.as_ref()), &elsewhere?).await?;
        Ok(QueueState { bindings: Some(bindings.items), ..state })
    }

    /// The change has been made, so a failure to count the queue must not look like a refusal.
    pub(super) async fn changed_queue(&self, backend: &Backend, name: &QueueName) -> QueueState {
        self.queue_state(backend, name).await.unwrap_or_else(|error| QueueState {
            exists: error.code != Code::QueueNotFound,
            ..backend.uncounted_queue(name, None)
        })
    }

    async fn counted_queue(
        &self,
        backend: &Backend,
        state: QueueState,
        elsewhere: &ReplicaCounts,
    ) -> Result<QueueState> {
        let (depth, window) = backend.count(&self.relay(), &state.settings.name).await?;
        backend.complete(QueueState { depth: Some(depth), window, ..state }, elsewhere).await
    }

    /// A list is looked at often, so it counts no queue that this would keep from expiring.
    async fn listed_queue(
        &self,
        backend: &Backend,
        name: &QueueName,
        is_known: bool,
        all: &BTreeMap<String, ListedQueue>,
        elsewhere: &ReplicaCounts,
    ) -> Result<QueueState> {
        let real = all.get(&**name);
        let depth = real.and_then(|it| Some(Depth { ready: it.messages_ready?, consumers: it.consumers.unwrap_or(0) }));
        let scheduled = elsewhere.scheduled.get(&**name).copied().unwrap_or(0);
        let state = QueueState { depth, scheduled, ..backend.uncounted_queue(name, real) };
        if !is_known {
            let count = |holder: QueueName| {
                let scanned =
                    elsewhere.scanned.get(&holder).copied().unwrap_or_else(|| backend.dead_letters.scanned(&holder));
                all.get(&*holder).and_then(|it| it.messages_ready).unwrap_or(0).max(scanned)
            };
            return Ok(QueueState { dead: name.dead_letters().map_or(0, count), ..state });
        }
        let counted = match state.settings.is_renewed_by_counts() {
            true => {
                async {
                    backend.broker.manager().find_queue(name).await?;
                    backend.complete(state, elsewhere).await
                }
                .await
            }
            false => self.counted_queue(backend, state, elsewhere).await,
        };
        let missing =
            || QueueState { exists: false, depth: Some(Depth::default()), ..backend.uncounted_queue(name, None) };
        let mut state = if_present(counted)?.unwrap_or_else(missing);
        state.window.iter_mut().for_each(|window| window.busy_groups.clear());
        Ok(state)
    }

    async fn replica_counts(&self, backend: &Backend, queue: Option<&str>) -> Result<ReplicaCounts> {
        let broker = &**backend.broker.name();
        let relay = self.relay();
        let sum = |all: Vec<Counts>| {
            let mut sums = Counts::new();
            all.into_iter().flatten().for_each(|(name, count)| *sums.entry(name).or_default() += count);
            sums
        };
        let leased = CountLeased { broker: broker.into(), queue: queue.map(String::from) };
        let scheduled = async {
            backend.log.catch_up().await?;
            self.scheduled_in_journal(broker, queue).await
        };
        let (leased, scheduled, scanned) =
            tokio::join!(relay.ask_answering(&leased), scheduled, backend.scanned_elsewhere(&relay));
        Ok(ReplicaCounts { leased_elsewhere: sum(leased.partial()), scheduled: scheduled?, scanned })
    }

    /// Counts this replica's leases on one queue, or on every queue that it is consuming.
    pub(super) async fn leased_here(&self, broker: &str, queue: Option<&str>) -> Result<Counts> {
        let (backend, mut counts) = (self.authorize_any(&[Right::Inspect])?.backend(broker)?, Counts::new());
        let names =
            queue.map_or_else(|| Ok(backend.consumers.active()), |it| inspectable_queue(it).map(|it| vec![it]))?;
        for name in names.iter().filter(|name| self.may(Right::Inspect, backend, Target::Queue(name))) {
            counts.insert(String::from(&**name), backend.consumers.holding(name).await.leased);
        }
        Ok(counts)
    }
}

impl Backend {
    fn uncounted_queue(&self, name: &QueueName, real: Option<&ListedQueue>) -> QueueState {
        let known = self.broker.known();
        let settings = known.queues().get(name).cloned().unwrap_or_else(|| Queue::unmanaged(name.clone()).into());
        let declared = settings.declare.then(|| (settings.kind.name().into(), settings.arguments.clone()));
        let keys = |it: &Queue| {
            it.overrides.values().into_keys().chain(it.tags.keys().map(|tag| format!("tags.{tag}"))).collect()
        };
        QueueState {
            policy: known.policy(name),
            configured_keys: known.configured(name).map(keys),
            is_cataloged: self.catalog.queue_changed_at(name).is_some(),
            declaration: real.map(|real| (real.kind.clone(), real.arguments())).or(declared),
            settings,
            exists: true,
            depth: None,
            leased: 0,
            scheduled: 0,
            dead: 0,
            is_dead_shared: false,
            oldest_age: None,
            window: None,
            bindings: None,
        }
    }

    /// Adds the age, the leases and the dead letters.
    async fn complete(&self, mut state: QueueState, elsewhere: &ReplicaCounts) -> Result<QueueState> {
        let (name, known) = (&state.settings.name, self.broker.known());
        let age = state.depth.map(|depth| self.consumers.ages().oldest(name, depth.ready, Timestamp::now()));
        state.oldest_age = age.filter(|age| matches!(age, Age::AtMost(_))).map(Age::duration);
        state.leased = self.consumers.holding(name).await.leased
            + elsewhere.leased_elsewhere.get(&**name).unwrap_or(&0)
            + self.consumers.persisted().leased_by_absent(name);
        state.scheduled = elsewhere.scheduled.get(&**name).copied().unwrap_or(0);
        let scanned = |holder: &QueueName| elsewhere.scanned.get(holder).copied().unwrap_or(0);
        state.depth.iter_mut().for_each(|depth| depth.ready = depth.ready.max(scanned(name)));
        for holder in name.dead_letters().iter().chain(&state.policy.dead_letter_queue) {
            state.dead += self.dead_letters.count(holder).await?.unwrap_or(0).max(scanned(holder));
        }
        let sharers = |name: &QueueName| known.dead_letter_queues().get(name).copied().unwrap_or(0);
        state.is_dead_shared = name.dead_letters().is_ok_and(|own| sharers(&own) > 0);
        if let Some(target) = &state.policy.dead_letter_queue {
            state.is_dead_shared |= sharers(target) > 1 || target.is_dead_letters();
        }
        state.dead += state.depth.filter(|_| sharers(name) > 0).map_or(0, |depth| depth.ready);
        Ok(state)
    }
}
