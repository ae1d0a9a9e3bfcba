//! The queues, exchanges and bindings that this gateway knows of: those of the config file, laid over those of the
//! catalog. AMQP cannot list any others.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use serde::{Deserialize, Serialize};

use super::{
    Binding, DeadLetter, Epoch, Exchange, KnownSchedule, Queue, QueuePolicy, QueueType, Schedule, ScheduleEntry,
    Topology, routing,
};
use crate::{
    error::{Code, Result},
    message::{Destination, ExchangeName, Headers, Message, QueueName, Tracking},
};

/// What the catalog has.
#[derive(Default)]
pub struct Cataloged {
    pub queues: Vec<Arc<Queue>>,
    pub exchanges: Vec<Arc<Exchange>>,
    pub bindings: Vec<Arc<Binding>>,
    pub epochs: Arc<BTreeMap<QueueName, Epoch>>,
    pub letter_holders: Vec<Arc<LetterHolder>>,
    pub schedules: Vec<Arc<ScheduleEntry>>,
}

/// A queue that may have the dead letters of another, even after that has been deleted or has named a different one.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct LetterHolder {
    pub queue: QueueName,
    pub holder: QueueName,
}

pub struct KnownTopology {
    queues: BTreeMap<QueueName, Arc<Queue>>,
    exchanges: BTreeMap<ExchangeName, Arc<Exchange>>,
    bindings: BTreeMap<ExchangeName, Vec<Arc<Binding>>>,
    /// The exchanges that lead to a quorum queue with a length limit.
    with_limited_queue: BTreeSet<ExchangeName>,
    /// The headers exchanges that have bindings, and those that lead to one.
    routing_by_headers: BTreeSet<ExchangeName>,
    /// The queues of the config file by themselves.
    configured: BTreeMap<QueueName, Queue>,
    /// Each `dead_letter_queue`, with how many queues name it.
    dead_letter_queues: BTreeMap<QueueName, usize>,
    /// For each queue, those that may still have its dead letters, and are not its `dead_letter_queue`.
    former_holders: BTreeMap<QueueName, Vec<QueueName>>,
    epochs: Arc<BTreeMap<QueueName, Epoch>>,
    schedules: BTreeMap<Arc<str>, KnownSchedule>,
    defaults: QueuePolicy,
    tracks_any: bool,
}

fn known_schedules(configured: &[Arc<Schedule>], entries: &[Arc<ScheduleEntry>]) -> BTreeMap<Arc<str>, KnownSchedule> {
    let of_config = |it: &Arc<Schedule>| KnownSchedule { schedule: it.clone(), entry: None, is_configured: true };
    let mut all: BTreeMap<_, _> = configured.iter().map(|it| (it.name.clone(), of_config(it))).collect();
    for entry in entries {
        match (all.get_mut(&entry.name), entry.schedule.clone()) {
            (Some(known), _) => known.entry = Some(entry.clone()),
            (None, Some(schedule)) => {
                all.insert(
                    entry.name.clone(),
                    KnownSchedule { schedule, entry: Some(entry.clone()), is_configured: false },
                );
            }
            (None, None) => {}
        }
    }
    all
}

impl KnownTopology {
    /// A reload changes policies, tags and schedules, but not what is `declared`.
    pub fn new(declared: &Topology, reloaded: &Topology, cataloged: &Cataloged) -> Self {
        let configure = |name: &QueueName| {
            let unmanaged = Queue::unmanaged(name.clone());
            let queue = reloaded.queues.get(name).unwrap_or(&unmanaged).clone();
            (name.clone(), queue.declared_as(declared.queues.get(name).unwrap_or(&unmanaged)))
        };
        let configured: BTreeMap<_, _> = declared.queues.keys().chain(reloaded.queues.keys()).map(configure).collect();
        let mut queues: BTreeMap<_, _> = cataloged.queues.iter().map(|it| (it.name.clone(), it.clone())).collect();
        for (name, queue) in &configured {
            let merged = queues.get(name).map_or_else(|| queue.clone(), |cataloged| queue.over(cataloged));
            queues.insert(name.clone(), merged.into());
        }
        let exchanges = cataloged.exchanges.iter().cloned().chain(declared.exchanges.iter().cloned().map(Arc::new));

        let mut bindings = BTreeMap::<_, Vec<_>>::new();
        let added = cataloged.bindings.iter().filter(|it| !declared.bindings.iter().any(|other| other.same_as(it)));
        for binding in declared.bindings.iter().cloned().map(Arc::new).chain(added.cloned()) {
            bindings.entry(binding.exchange.clone()).or_default().push(binding);
        }
        let mut dead_letter_queues = BTreeMap::new();
        for name in queues.values().filter_map(|queue| queue.dead_letter_queue()) {
            *dead_letter_queues.entry(name.clone()).or_default() += 1;
        }
        let mut former_holders = BTreeMap::<_, Vec<_>>::new();
        for LetterHolder { queue, holder } in cataloged.letter_holders.iter().map(Arc::as_ref) {
            if queues.get(queue).and_then(|queue| queue.dead_letter_queue()) != Some(holder) {
                former_holders.entry(queue.clone()).or_default().push(holder.clone());
            }
        }
        let defaults = reloaded.defaults.clone();
        let tracks = |queue: &Arc<Queue>| queue.overrides.track.is_some_and(|within| !within.0.is_zero());
        let mut known = Self {
            tracks_any: defaults.tracking().is_some() || queues.values().any(tracks),
            exchanges: exchanges.map(|exchange| (exchange.name.clone(), exchange)).collect(),
            queues,
            bindings,
            with_limited_queue: BTreeSet::new(),
            routing_by_headers: BTreeSet::new(),
            configured,
            dead_letter_queues,
            former_holders,
            epochs: cataloged.epochs.clone(),
            schedules: known_schedules(&reloaded.schedules, &cataloged.schedules),
            defaults,
        };
        let is_limited = |queue: &Arc<Queue>| queue.kind == QueueType::Quorum && queue.max_length.is_some();
        known.with_limited_queue =
            known.leading_to(|binding| binding.queue().and_then(|name| known.queues.get(name)).is_some_and(is_limited));
        known.routing_by_headers = known.leading_to(|binding| known.kind_of(&binding.exchange) == Some("headers"));
        known
    }

    /// The exchanges from which a message can reach one of the chosen bindings.
    fn leading_to(&self, is_chosen: impl Fn(&Binding) -> bool) -> BTreeSet<ExchangeName> {
        let mut sources = BTreeMap::<_, Vec<_>>::new();
        for binding in self.bindings() {
            if let Some(onward) = binding.onward_exchange() {
                sources.entry(onward).or_default().push(&binding.exchange);
            }
        }
        let mut found = BTreeSet::new();
        let mut next: Vec<_> = self.bindings().filter(|it| is_chosen(it)).map(|it| &it.exchange).collect();
        while let Some(exchange) = next.pop() {
            if found.insert(exchange.clone()) {
                next.extend(sources.get(exchange).into_iter().flatten());
            }
        }
        found
    }

    /// The bindings of `exchange` that `passes` accepts, and in turn those of each exchange that they lead to.
    fn follow(&self, exchange: &ExchangeName, passes: impl Fn(&Binding) -> bool) -> Vec<&Binding> {
        let mut found: Vec<_> = self.bindings_of(exchange).filter(|it| passes(it)).collect();
        let mut seen = BTreeSet::new();
        let mut next = 0;
        while let Some(binding) = found.get(next).copied() {
            next += 1;
            if let Some(onward) = binding.onward_exchange().filter(|it| *it != exchange && seen.insert(*it)) {
                found.extend(self.bindings_of(onward).filter(|it| passes(it)));
            }
        }
        found
    }

    /// The queues that some message to `exchange` can reach.
    pub fn queues_behind(&self, exchange: &ExchangeName) -> BTreeSet<&QueueName> {
        self.follow(exchange, |_| true).into_iter().filter_map(Binding::queue).collect()
    }

    /// The queues that `binding` can bring messages to.
    pub fn queues_fed_by<'a>(&'a self, binding: &'a Binding) -> BTreeSet<&'a QueueName> {
        match &binding.destination {
            Destination::Queue(queue) => [queue].into(),
            Destination::Exchange(exchange) => self.queues_behind(exchange),
        }
    }

    pub fn queues(&self) -> &BTreeMap<QueueName, Arc<Queue>> {
        &self.queues
    }

    pub fn schedules(&self) -> &BTreeMap<Arc<str>, KnownSchedule> {
        &self.schedules
    }

    pub fn exchanges(&self) -> &BTreeMap<ExchangeName, Arc<Exchange>> {
        &self.exchanges
    }

    pub fn bindings(&self) -> impl Iterator<Item = &Binding> {
        self.bindings.values().flatten().map(Arc::as_ref)
    }

    pub fn bindings_of(&self, exchange: &ExchangeName) -> impl Iterator<Item = &Binding> {
        self.bindings.get(exchange).into_iter().flatten().map(Arc::as_ref)
    }

    /// Whether [`Self::routes`] has every known binding that routes a message. That takes the type of each exchange.
    pub fn can_route(&self, exchange: &ExchangeName) -> bool {
        let onward = self.follow(exchange, |_| true).into_iter().filter_map(Binding::onward_exchange);
        onward.chain([exchange]).all(|exchange| routing::can_match(self.kind_of(exchange)))
    }

    pub fn is_broadcast(&self, exchange: &ExchangeName) -> bool {
        self.exchanges.get(exchange).is_some_and(|exchange| exchange.broadcast)
    }

    pub fn has_limited_queue(&self, exchange: &ExchangeName) -> bool {
        self.with_limited_queue.contains(exchange)
    }

    pub fn routes_by_headers(&self, exchange: &ExchangeName) -> bool {
        self.routing_by_headers.contains(exchange)
    }

    /// What the config file alone says of a queue.
    pub fn configured(&self, name: &QueueName) -> Option<&Queue> {
        self.configured.get(name)
    }

    /// Each queue that is a `dead_letter_queue`, with how many queues name it.
    pub fn dead_letter_queues(&self) -> &BTreeMap<QueueName, usize> {
        &self.dead_letter_queues
    }

    pub fn former_holders(&self) -> &BTreeMap<QueueName, Vec<QueueName>> {
        &self.former_holders
    }

    /// Whether it is a `dead_letter_queue`, or was one and may still have letters.
    pub fn holds_letters(&self, name: &QueueName) -> bool {
        let is_former = |(queue, holders): (&QueueName, &Vec<QueueName>)| {
            holders.contains(name) && name.dead_letter_source().as_ref() != Some(queue)
        };
        self.dead_letter_queues.contains_key(name) || self.former_holders.iter().any(is_former)
    }

    /// Whether `holder` may have the dead letters of another queue than `queue`.
    pub fn may_have_letters_besides(&self, holder: &QueueName, queue: &QueueName) -> bool {
        let is_current = self.queues.get(queue).and_then(|it| it.dead_letter_queue()) == Some(holder);
        self.dead_letter_queues.get(holder).is_some_and(|sources| *sources > usize::from(is_current))
            || holder.dead_letter_source().is_some_and(|source| source != *queue)
            || self.former_holders.iter().any(|(other, holders)| other != queue && holders.contains(holder))
    }

    pub fn epoch(&self, name: &QueueName) -> Epoch {
        self.epochs.get(name).copied().unwrap_or_default()
    }

    pub fn epochs(&self) -> &Arc<BTreeMap<QueueName, Epoch>> {
        &self.epochs
    }

    /// The queues whose `dead_letter_queue` is set to `name`, even if that is their default one.
    pub fn naming_as_dead_letter_queue<'a>(&'a self, name: &'a QueueName) -> impl Iterator<Item = &'a Queue> {
        self.queues.values().map(Arc::as_ref).filter(move |it| it.overrides.dead_letter_queue.as_ref() == Some(name))
    }

    /// Whether the gateway knows where the dead letters of `name` end up.
    pub fn knows_dead_letters_of(&self, name: &QueueName) -> bool {
        self.policy(name).dead_letter == DeadLetter::Gateway
            || self.queues.get(name).is_some_and(|queue| queue.overrides.dead_letter_queue.is_some())
    }

    pub fn defaults(&self) -> &QueuePolicy {
        &self.defaults
    }

    pub fn policy(&self, name: &QueueName) -> QueuePolicy {
        self.queues.get(name).map_or_else(|| self.defaults.clone(), |queue| queue.policy(&self.defaults))
    }

    pub fn is_ordered(&self, name: &QueueName) -> bool {
        self.queues.get(name).is_some_and(|queue| queue.ordered)
    }

    pub fn has_owner(&self, name: &QueueName) -> bool {
        self.queues.get(name).is_some_and(|queue| queue.policy(&self.defaults).has_owner())
    }

    /// The tracked queues that a message to an exchange is known to reach.
    pub fn tracked_queues(&self, exchange: &ExchangeName, message: &Message) -> Vec<(QueueName, Tracking)> {
        let routes =
            self.tracks_any.then(|| self.routes(exchange, &message.routing_key, Some(&message.properties.headers)));
        let tracked = |binding: &Binding| Some((binding.queue()?.clone(), self.policy(binding.queue()?).tracking()?));
        routes.into_iter().flatten().filter_map(tracked).collect::<BTreeMap<_, _>>().into_iter().collect()
    }

    pub fn is_tracked(&self, queue: &QueueName) -> bool {
        self.policy(queue).tracking().is_some()
    }

    /// Fails if `binding` leads to a tracked queue, and the gateway cannot tell which messages it routes.
    pub fn check_trackable(&self, binding: &Binding, is_tracked: impl Fn(&QueueName) -> bool) -> Result<()> {
        let (kind, exchange) = (self.kind_of(&binding.exchange), &binding.exchange);
        if routing::can_match(kind) {
            return Ok(());
        }
        let Some(queue) = self.queues_fed_by(binding).into_iter().find(|queue| is_tracked(queue)) else {
            return Ok(());
        };
        let cause = match kind {
            Some(kind) => format!("only its plugin knows how the type {kind} routes. Set track to 0 for that queue"),
            None => "the gateway does not know its type. Declare it through the API or in the config file".into(),
        };
        let detail = format!("{queue} cannot be tracked through {exchange}: {cause}");
        Err(Code::TopologyConflict.with(detail))
    }

    /// What is wrong with each binding of a tracked queue that tracking cannot follow.
    pub fn untrackable_bindings(&self) -> Vec<String> {
        let bindings = self.tracks_any.then(|| self.bindings()).into_iter().flatten();
        bindings.filter_map(|it| Some(self.check_trackable(it, |queue| self.is_tracked(queue)).err()?.detail)).collect()
    }

    fn kind_of(&self, exchange: &ExchangeName) -> Option<&str> {
        self.exchanges.get(exchange).map(|exchange| exchange.kind.as_str()).or_else(|| routing::built_in_kind(exchange))
    }

    pub fn has(&self, destination: &Destination) -> bool {
        match destination {
            Destination::Queue(name) => self.queues.contains_key(name) || self.dead_letter_queues.contains_key(name),
            Destination::Exchange(name) => self.exchanges.contains_key(name) || self.bindings.contains_key(name),
        }
    }

    /// The bindings that route a message, on its way through any further exchanges too. Without its `headers`, none of a
    /// headers exchange do.
    pub fn routes(&self, exchange: &ExchangeName, routing_key: &str, headers: Option<&Headers>) -> Vec<&Binding> {
        self.follow(exchange, |binding| {
            routing::matches(self.kind_of(&binding.exchange), binding, routing_key, headers)
        })
    }

    /// The queues among their destinations.
    pub fn routed_queues(
        &self,
        exchange: &ExchangeName,
        routing_key: &str,
        headers: Option<&Headers>,
    ) -> BTreeSet<QueueName> {
        self.routes(exchange, routing_key, headers).into_iter().filter_map(Binding::queue).cloned().collect()
    }
}
