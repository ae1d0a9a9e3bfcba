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
    cluster::Relay,
    components::{
        Backend,
        counts::{Census, Counts},
        pushes::PushStatus,
    },
    config::Right,
    consume::Age,
    error::{Code, Result},
    message::{Headers, NameFilter, QueueName},
    topology::{Binding, Epoch, Queue, QueuePolicy},
};

/// How many queues of a list are counted at once.
const CONCURRENT_COUNTS: usize = 8;

pub struct QueueFilter {
    pub name: NameFilter,
    pub max: Option<u32>,
    /// The last name of the page before.
    pub cursor: String,
}

/// A queue as the config file and the catalog have it, whether or not it exists.
pub struct QueueSettings {
    pub queue: Arc<Queue>,
    pub policy: QueuePolicy,
    pub epoch: Epoch,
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
    pub counts: Counts,
    pub dead: usize,
    /// `dead` includes the letters of other queues.
    pub is_dead_shared: bool,
    oldest_age: Option<Duration>,
    /// `None` in a list.
    pub bindings: Option<Vec<Binding>>,
    /// `None` in a list, and without a `push`.
    pub push: Option<PushStatus>,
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

impl RequestContext {
    pub async fn queues(&self, broker: &str, filter: QueueFilter) -> Result<Listing<QueueState>> {
        let backend = self.authorize_any(&[Right::Inspect])?.backend(broker)?;
        filter.max.map_or(Ok(()), |max| self.check_max(max as usize))?;
        let (census, (all, note)) =
            tokio::join!(self.census(backend, None), listed(backend.broker.management().map(|api| api.queues())));
        let census = census?;
        let all: BTreeMap<String, ListedQueue> = all.into_iter().flatten().map(|it| (it.name.clone(), it)).collect();

        let mut known = backend.known_queues();
        known.extend(census.elsewhere.engines.keys().cloned());
        known.extend(backend.has_undeliverable(&census).await.then(QueueName::due));
        let names = self.visible_names(backend, known.clone(), &all, &filter.name);
        let (total, mut rest) = (names.len(), names.into_iter().filter(|name| **name > *filter.cursor));
        let page: Vec<_> = rest.by_ref().take(filter.max.map_or(usize::MAX, |max| max as usize)).collect();
        let next = rest.next().and(page.last()).map(|name| String::from(&**name));
        let states: Vec<_> =
            page.iter().map(|name| self.listed_queue(backend, name, known.contains(name), &all, &census)).collect();
        let items = stream::iter(states).buffered(CONCURRENT_COUNTS).try_collect().await?;
        Ok(Listing { items, total, next, note })
    }

    /// `names`, and those that the management API has listed.
    fn visible_names(
        &self,
        backend: &Backend,
        mut names: BTreeSet<QueueName>,
        all: &BTreeMap<String, ListedQueue>,
        filter: &NameFilter,
    ) -> BTreeSet<QueueName> {
        let others =
            all.values().filter(|it| it.exclusive != Some(true)).filter_map(|it| QueueName::new(&it.name).ok());
        names.extend(others.filter(|name| name.dead_letter_source().is_none_or(|source| !all.contains_key(&*source))));
        names.retain(|name| filter.admits(name) && self.may(Right::Inspect, backend, Target::Queue(name)));
        names
    }

    /// Lists queues without counting them.
    pub async fn queue_names(&self, broker: &str, prefix: &str) -> Result<BTreeSet<QueueName>> {
        let backend = self.authorize_any(&[Right::Inspect])?.backend(broker)?;
        let (all, _) = listed(backend.broker.management().map(|api| api.queues())).await;
        let all = all.into_iter().flatten().map(|it| (it.name.clone(), it)).collect();
        Ok(self.visible_names(
            backend,
            backend.broker.known().queues().keys().cloned().collect(),
            &all,
            &NameFilter::new(prefix.into(), ""),
        ))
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
        Ok(QueueSettings { policy: queue.policy(known.defaults()), epoch: known.epoch(name), queue })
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
        let counted = backend.dead_letters.holders(name).into_iter().flatten().chain([name.clone()]).collect();
        let (census, (real, _), bindings) = tokio::join!(
            self.census(backend, Some(counted)),
            listed(api.map(|api| api.queue(name))),
            self.visible_bindings(backend, Some(name)),
        );
        let (census, relay, bindings) = (census?, self.relay(), Some(bindings.items));
        let counts = self.count_with_retries(backend, name, backend.count(&relay, name, &census)).await?;
        let push = backend.push_status(&relay, name).await;
        backend
            .complete(
                &relay,
                QueueState { counts, bindings, push, ..backend.uncounted_queue(name, real.as_ref()) },
                &census,
            )
            .await
    }

    async fn census(&self, backend: &Backend, queues: Option<Vec<QueueName>>) -> Result<Census> {
        backend.log.catch_up().await?;
        backend.census(&self.relay(), queues).await
    }

    /// The change has been made, so a failure to count the queue must not look like a refusal.
    pub(super) async fn changed_queue(&self, backend: &Backend, name: &QueueName) -> QueueState {
        self.queue_state(backend, name).await.unwrap_or_else(|error| QueueState {
            exists: error.code != Code::QueueNotFound,
            ..backend.uncounted_queue(name, None)
        })
    }

    /// A list is looked at often, so it counts no queue that this would keep from expiring.
    async fn listed_queue(
        &self,
        backend: &Backend,
        name: &QueueName,
        is_known: bool,
        all: &BTreeMap<String, ListedQueue>,
        census: &Census,
    ) -> Result<QueueState> {
        let real = all.get(&**name);
        let depth = real.and_then(|it| Some(Depth { ready: it.messages_ready?, consumers: it.consumers.unwrap_or(0) }));
        let (mut state, relay) = (backend.uncounted_queue(name, real), self.relay());
        if !is_known {
            let count = |holder: QueueName| {
                let scanned = census.elsewhere.scans.get(&holder).copied();
                let scanned = scanned.unwrap_or_else(|| backend.dead_letters.scanned(&holder));
                all.get(&*holder).and_then(|it| it.messages_ready).unwrap_or(0).max(scanned)
            };
            let counts = backend.count_beside(&relay, name, depth, census).await;
            return Ok(QueueState { counts, dead: name.dead_letters().map_or(0, count), ..state });
        }
        let count = async {
            match state.settings.is_renewed_by_counts() {
                true => backend
                    .broker
                    .manager()
                    .find_queue(name)
                    .await
                    .and(Ok(backend.count_beside(&relay, name, depth, census).await)),
                false => backend.count(&relay, name, census).await,
            }
        };
        let counts = self.count_with_retries(backend, name, count).await;
        match if_present(counts)? {
            Some(counts) => state.counts = counts,
            None => (state.exists, state.counts.depth) = (false, Some(Depth::default())),
        }
        state.counts.window.iter_mut().for_each(|window| window.busy_groups.clear());
        backend.complete(&relay, state, census).await
    }
}

impl Backend {
    /// Whether `consign.due` has dead letters, which are the delayed messages that no queue took.
    async fn has_undeliverable(&self, census: &Census) -> bool {
        let Ok(holder) = QueueName::due().dead_letters() else { return false };
        census.elsewhere.scans.contains_key(&holder) || matches!(self.dead_letters.count(&holder).await, Ok(Some(1..)))
    }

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
            counts: Counts::default(),
            dead: 0,
            is_dead_shared: false,
            oldest_age: None,
            bindings: None,
            push: None,
        }
    }

    /// Adds the age and the dead letters.
    async fn complete(&self, relay: &Relay, mut state: QueueState, census: &Census) -> Result<QueueState> {
        let (name, known) = (&state.settings.name, self.broker.known());
        let depth = state.counts.depth.filter(|_| state.exists);
        let age = depth.map(|depth| self.consumers.ages().oldest(name, depth.ready, Timestamp::now()));
        state.oldest_age = age.filter(|age| matches!(age, Age::AtMost(_))).map(Age::duration);
        for holder in self.dead_letters.holders(name).unwrap_or_default() {
            if holder == *name {
                state.dead += state.counts.scannable();
            } else {
                let counted = self.count_letters(relay, &holder, census).await?.unwrap_or(0);
                let is_own = holder.dead_letter_source().as_ref() == Some(name);
                state.dead +=
                    if is_own { self.dead_letters.drop_expired_requests(name, counted).await } else { counted };
                state.is_dead_shared |= known.may_have_letters_besides(&holder, name);
            }
        }
        Ok(state)
    }
}
