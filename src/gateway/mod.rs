//! The operations that the API offers. The HTTP and gRPC layers only translate to and from these.

mod audit;
mod bulk;
mod caller;
mod cancel;
mod consume;
mod context;
mod dead;
mod dead_snapshot;
mod depths;
mod find;
mod forwarded;
mod health;
mod holders;
mod indirect_routes;
mod key_routing;
mod messages;
mod monitor;
mod moves;
mod ownership;
mod pending_groups;
mod publish;
mod queues;
mod relay;
mod searches;
mod selection;
mod status;
mod topology;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
    time::Duration,
};

use futures_util::{FutureExt, future::join_all};
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::{
    sync::watch,
    task::JoinHandle,
    time::{sleep, timeout},
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

pub use bulk::{BulkAction, BulkOutcome, BulkRequest};
pub use caller::CallerAccess;
pub use consume::{PullRequest, Pulled};
pub use context::{RequestContext, RequestInfo};
pub use dead::{DeadPaging, DeadSelection};
pub use find::{FindRequest, Findings, FoundLease, Place};
pub use monitor::Monitor;
pub use moves::{Move, MoveState};
pub use publish::{InFlightPublish, PublishOptions};
pub use queues::{QueueFilter, QueueSettings, QueueState, queue_name};
pub use selection::{BulkLimit, Paging, Search, Selection};
pub use status::Status;
pub use topology::{Listing, exchange_name};

use crate::{
    access::Access,
    broker::{Broker, Nodes},
    catalog::{Catalog, Repairer},
    cluster::{Cluster, PeerSettings, Placement, tracking::Tracker},
    config::{CloudEvents, Config, Limits, Secret},
    consume::{Budget, Consumers, Persisted},
    dead_letters::DeadLetters,
    delay::{self, Cancellations},
    error::{Code, Error, Result, quoted},
    gate::{self, Gate},
    journal::{Journal, Totals},
    message::{Message, QueueName, duration::show},
    publish::{Outbox, Submission},
    quota::{Quota, Tenant},
    setting::DEFAULT_BROKER,
    telemetry::{
        metrics::{METRICS, PublishCounters},
        spawn_vital,
    },
};

/// How long releasing the open leases may take, after the grace period.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(5);

/// How long the settlements of persisted leases that are in progress may take, after the grace period.
const SETTLE_TIMEOUT: Duration = Duration::from_secs(1);
const RESERVED_STREAMS: usize = 1024;

tokio::task_local! {
    /// Set for a request that [runs to its end](Gateway::run_to_end).
    static CALLER_LEFT: CancellationToken;
}

/// The limits that all requests share.
pub struct Quotas {
    pub connections: Quota,
    pub streams: Quota,
    /// Streams beyond `limits.streams`, kept for settling, monitoring and health checks.
    pub reserved_streams: Quota,
    pub memory: Quota,
    /// Published messages that are in memory and have no outcome yet.
    in_flight: Quota,
}

/// A message to publish, and the error that refuses it unless its idempotency key shows it to be a duplicate.
type Candidate = (Message, Option<Error>);

pub struct Gateway {
    pub quotas: Quotas,
    cloudevents: CloudEvents,
    limits: Limits,
    access: watch::Sender<Access>,
    journal: Journal,
    budget: Budget,
    /// The alerts that are firing.
    alerts: Mutex<Vec<monitor::Alert>>,
    started_at: Timestamp,
    backends: BTreeMap<String, Arc<Backend>>,
    cluster: Option<Arc<Cluster>>,
    pending_groups: Option<pending_groups::PendingGroups>,
    pub gate: Gate,
    stopping: CancellationToken,
    /// The changes in progress, which a shutdown waits for.
    changes: TaskTracker,
    searches: searches::JournalSearches,
    snapshots: bulk::Snapshots,
}

/// One broker, with everything that publishes to it and consumes from it.
struct Backend {
    broker: Arc<Broker>,
    catalog: Arc<Catalog>,
    outbox: Outbox,
    publishes: PublishCounters,
    consumers: Consumers,
    dead_letters: DeadLetters,
    moves: moves::Moves,
    oversized: delay::Oversized,
    cancellations: Arc<Cancellations>,
    tracker: Tracker,
    /// The replica that last owned each ordered queue.
    owners: Mutex<HashMap<QueueName, String>>,
    unserved: ownership::UnservedQueues,
    /// The queue depths that the monitor last read.
    depths: Mutex<BTreeMap<QueueName, depths::Depths>>,
    /// The tasks that move due messages, read tracking reports and count queues.
    tasks: Mutex<Vec<JoinHandle<()>>>,
}

impl Gateway {
    pub fn start(
        config: &Config,
        access: Access,
        nodes: BTreeMap<String, Nodes>,
        peers: Option<PeerSettings>,
        connections: usize,
        journal: Journal,
        recovered: &Totals,
    ) -> Self {
        for (broker, counts) in recovered.brokers.iter().filter(|(_, counts)| counts.held() > 0) {
            let messages = counts.held();
            if nodes.contains_key(broker) {
                tracing::info!(broker, messages, "the journal holds messages; those that are pending will be sent");
            } else {
                tracing::error!(
                    broker,
                    messages,
                    "the journal holds messages for a broker that is not configured; they are kept"
                );
            }
        }
        let (limits, gate, stopping) = (config.limits, Gate::new(), CancellationToken::new());
        let cluster =
            config.node().zip(peers).map(|(node, peers)| Cluster::start(node, peers, config.publish.key_window));
        let node = cluster.as_ref().map(|cluster| cluster.node());
        let in_flight =
            Quota::bytes(limits.in_flight_size, Code::Overloaded, "of publishes in flight (limits.in_flight_size)");
        let memory = Quota::bytes(limits.request_memory, Code::Overloaded, "of request memory (limits.request_memory)");
        let budget = Budget::new(&limits);
        let backend = |(name, nodes): (String, Nodes)| {
            let broker = Broker::start(&name, nodes, config);
            let catalog = Catalog::open(broker.clone(), config);
            let counts = recovered.brokers.get(&name).copied().unwrap_or_default();
            let outbox = Outbox::start(&broker, journal.clone(), in_flight.clone(), config.publish, counts.pending > 0);
            let tracker = Tracker::new(broker.clone(), journal.clone());
            let persisted = Persisted::start(
                broker.clone(),
                journal.clone(),
                tracker.clone(),
                budget.clone(),
                cluster.clone(),
                config,
            );
            let consumers = Consumers::new(
                broker.clone(),
                tracker.clone(),
                persisted,
                budget.clone(),
                limits,
                gate.clone(),
                node.cloned(),
            );
            let dead_letters = DeadLetters::new(broker.clone(), tracker.clone(), stopping.clone());
            let repairs =
                Repairer::new(catalog.clone(), dead_letters.clone()).run(config.brokers[&name].check_interval);
            spawn_vital(stopping.clone().run_until_cancelled_owned(repairs).map(drop));
            let oversized = delay::Oversized::default();
            let cancellations = Arc::new(Cancellations::new(broker.clone(), config.publish));
            let (kept, kept_in, interval) =
                (cancellations.clone(), journal.clone(), config.brokers[&name].check_interval);
            let upkeep = async move { kept.keep_up(&kept_in, interval).await };
            spawn_vital(stopping.clone().run_until_cancelled_owned(upkeep).map(drop));
            let tasks = Mutex::new(vec![tracker.listen(recovered.retained_bytes > 0, stopping.clone())]);
            // Configured queues get their labels first, and every counter that an alert may watch starts at 0.
            broker.topology().queues.keys().for_each(|queue| drop(METRICS.queue(&name, queue)));
            let publishes = METRICS.publishes(&name);
            let (owners, depths, moves) = Default::default();
            (
                name,
                Arc::new(Backend {
                    broker,
                    catalog,
                    outbox,
                    publishes,
                    consumers,
                    dead_letters,
                    moves,
                    oversized,
                    cancellations,
                    tracker,
                    owners,
                    unserved: Default::default(),
                    depths,
                    tasks,
                }),
            )
        };
        Self {
            backends: nodes.into_iter().map(backend).collect(),
            quotas: Quotas {
                connections: Quota::count(connections, Code::Overloaded, "connections (limits.connections)"),
                streams: Quota::count(limits.streams, Code::Overloaded, "requests in progress (limits.streams)"),
                reserved_streams: Quota::count(RESERVED_STREAMS, Code::Overloaded, "requests beyond limits.streams"),
                memory,
                in_flight,
            },
            pending_groups: node.map(|node| pending_groups::PendingGroups::new(node, config)),
            cloudevents: config.cloudevents,
            access: watch::Sender::new(access),
            alerts: Mutex::default(),
            started_at: Timestamp::now(),
            snapshots: bulk::Snapshots::default(),
            searches: searches::JournalSearches::new(journal.clone()),
            limits,
            journal,
            budget,
            cluster,
            gate,
            stopping,
            changes: TaskTracker::new(),
        }
    }

    pub fn has_tokens(&self) -> bool {
        self.access.borrow().has_tokens()
    }

    /// The secrets with which a token can sign a request.
    pub fn signing_secrets(&self, token: &str) -> Arc<[Secret]> {
        self.access.borrow().named(token).map(|token| token.signing_secrets.clone()).unwrap_or_default()
    }

    pub fn has_public_metrics(&self) -> bool {
        self.access.borrow().unauthenticated().monitor
    }

    pub fn reload(
        &self,
        config: &Config,
        access: Access,
        nodes: &BTreeMap<String, Nodes>,
        peers: Option<PeerSettings>,
    ) {
        if let Some((cluster, peers)) = self.cluster.as_ref().zip(peers) {
            cluster.reload(peers);
        }
        self.access.send_replace(access);
        for (name, backend) in &self.backends {
            nodes.get(name).inspect(|nodes| backend.broker.reload(config, nodes));
        }
    }

    pub fn limits(&self) -> &Limits {
        &self.limits
    }

    /// Runs a request in a task of its own, which goes on if the caller hangs up. The request must hold its permits, so
    /// that such tasks stay within the limits.
    pub fn run_to_end<F>(&self, request: F) -> impl Future<Output = F::Output> + use<F>
    where
        F: Future<Output: Send> + Send + 'static,
    {
        let caller_left = CancellationToken::new();
        let request = CALLER_LEFT.scope(caller_left.clone(), request);
        let caller = caller_left.drop_guard();
        // Requests that keep coming must not prolong a shutdown.
        let task = if self.stopping.is_cancelled() { tokio::spawn(request) } else { self.changes.spawn(request) };
        async move {
            let _caller = caller;
            match task.await {
                Ok(response) => response,
                Err(error) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
                // The runtime is ending.
                Err(_) => std::future::pending().await,
            }
        }
    }

    /// Shuts down in order. Callers can still settle until their leases are released.
    pub async fn shut_down(self: &Arc<Self>, grace: Duration) {
        self.gate.set(gate::State::Stopping);
        self.stopping.cancel();
        self.changes.close();
        let outboxes = || self.backends.values().map(|backend| &backend.outbox);
        let in_flight = async {
            join_all(outboxes().map(Outbox::drain)).await;
            // Messages that were still being journalled during the first drain have been sent since.
            while self.quotas.in_flight.used() > 0 {
                sleep(Duration::from_millis(5)).await;
            }
            join_all(outboxes().map(Outbox::drain)).await;
        };
        let consumers = || self.backends.values().map(|backend| &backend.consumers);
        let persisted = timeout(grace, join_all(consumers().map(Consumers::persist_all)));
        if tokio::join!(timeout(grace, in_flight), persisted, timeout(grace, self.changes.wait())).0.is_err() {
            tracing::warn!("the grace period is over; unconfirmed messages stay in the journal");
        }
        let _ = timeout(SETTLE_TIMEOUT, join_all(consumers().map(|it| it.persisted().close()))).await;
        join_all(outboxes().map(Outbox::stop)).await;
        if let Some(pending_groups) = &self.pending_groups {
            pending_groups.withdraw(self).await;
        }
        self.journal.close().await;
        let _ = timeout(RELEASE_TIMEOUT, join_all(self.backends.values().map(|it| it.release_leases()))).await;
        join_all(self.backends.values().map(|backend| backend.broker.close())).await;
    }

    /// Hands messages to the outbox. While draining, it still reports duplicates but accepts no new message.
    fn enqueue(&self, backend: &Backend, mut messages: Vec<Candidate>, tenant: Tenant, wait: bool) -> Submission {
        let keyed = messages.iter().filter(|(message, _)| message.properties.idempotency_key.is_some());
        let keys = keyed.filter_map(|(message, _)| Placement::of(message));
        self.cluster.as_ref().inspect(|cluster| cluster.note_accepted_keys(keys));
        self.gate.pass(|open| {
            refuse_all(&mut messages, open.as_ref().err());
            backend.outbox.submit(messages, tenant, wait)
        })
    }

    /// An empty name means the default broker.
    fn backend(&self, name: &str) -> Result<&Arc<Backend>> {
        let only = self.backends.keys().next().filter(|_| self.backends.len() == 1);
        let name = if name.is_empty() { only.map_or(DEFAULT_BROKER, String::as_str) } else { name };
        self.backends.get(name).ok_or_else(|| {
            let known: Vec<&String> = self.backends.keys().collect();
            Error::invalid(format!("broker: there is none named {}; the gateway has {known:?}", quoted(name)))
        })
    }
}

impl Backend {
    fn known_queues(&self) -> BTreeSet<QueueName> {
        let known = self.broker.known();
        let targets = known.dead_letter_queues().keys().filter(|name| !name.is_dead_letters());
        known.queues().keys().chain(targets).cloned().chain(self.consumers.active()).collect()
    }

    async fn release_leases(&self) {
        let tasks = std::mem::take(&mut *self.tasks.lock());
        tokio::join!(self.consumers.close(), self.dead_letters.close(), join_all(tasks));
        self.tracker.close().await;
    }
}

/// Sets `error`, if there is one, as the refusal of each message that has none yet.
fn refuse_all(messages: &mut [Candidate], error: Option<&Error>) {
    messages.iter_mut().filter(|(_, refusal)| refusal.is_none()).for_each(|(_, refusal)| *refusal = error.cloned());
}

fn at_most(field: &str, asked: Duration, limit: Duration) -> Result<Duration> {
    if asked > limit {
        let (asked, limit) = (show(asked), show(limit));
        return Err(Error::invalid(format!("{field}: {asked} is above the limit of {limit} (limits.{field})")));
    }
    Ok(asked)
}
