//! The links to RabbitMQ, and the only code that knows lapin.

mod admin;
mod consume;
mod failover;
mod format_2;
mod link;
mod log;
mod publish;
mod recent;
mod store;
mod wire;

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use futures_util::FutureExt;
use parking_lot::{Mutex, RwLock};
use tokio::{
    sync::watch,
    time::{Instant, sleep, timeout},
};
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

pub use admin::check::check_broker;
pub use admin::lock::Lock;
pub use admin::lookup::Depth;
pub use admin::manage::{Manager, if_present};
pub use admin::management::{ListedQueue, ManagementApi};
pub use consume::consumer::{Consumer, ConsumerChannel, ConsumerId, QueueTraits, Unsettled};
pub use consume::temporary::{TemporaryBinding, TemporaryQueue};
pub use link::LinkState;
pub use link::nodes::Nodes;
pub use log::LogQueue;
pub use publish::publisher::Outcome;
pub use store::{QueueStore, Taken};
pub use wire::delivery::{Delivery, DueMessage, Received, Tag, Tracked};
pub use wire::due::{LeaseCopy, QueueEpoch};
pub use wire::moved::Moved;
pub use wire::outgoing::Outgoing;
pub use wire::waits::{LONGEST_WAIT, wait_within};

use self::{
    admin::{declarer::Declarer, policies::PolicyCheck, renew},
    consume::{expiry::ExpiryCheck, pool::ConsumerPool, streams::StreamCheck},
    failover::Failover,
    link::{Link, Prepare, Role, budget::ConnectionBudget, ping::Pinger, selection::NodeSelection},
    publish::{full::FullQueues, oversized::OversizedMessages, publisher::Publisher},
};
use crate::{
    config,
    error::{Code, Result},
    message::{Destination, ExchangeName, QueueName},
    topology::{Cataloged, KnownTopology, QueuePolicy, Topology},
};

/// After this long, a link comes up with the last known catalog.
const WAIT_FOR_CATALOG: Duration = Duration::from_secs(5);
/// A waiting message is tried at least once in this time and the longest backoff.
const RETRY_MARGIN: Duration = Duration::from_secs(20);
const TIDY_EVERY: Duration = Duration::from_millis(500);

/// One cluster or vhost. Publishing, consuming and managing have a link each, because an alarm stops every write on a
/// connection that publishes, acks included.
pub struct Broker {
    name: Arc<str>,
    nodes: Nodes,
    topology: Arc<Topology>,
    /// What `known` is made from: the config as last reloaded, and the catalog.
    sources: Mutex<(Topology, Cataloged)>,
    known: RwLock<Arc<KnownTopology>>,
    known_changed: watch::Sender<()>,
    /// Whether the catalog has been read since the broker was last out of reach.
    is_catalog_read: watch::Sender<bool>,
    /// The known queues and exchanges that a request has found missing, or not bound as they should be.
    suspects: watch::Sender<BTreeSet<Destination>>,
    management: Option<ManagementApi>,
    publishing: Link,
    consuming: Link,
    publisher: Publisher,
    pinger: Arc<Pinger>,
    failover: Failover,
    /// Whether a node that the gateway has left is silent, by its address.
    silent_nodes: recent::Answers<String, bool>,
    full: FullQueues,
    oversized: OversizedMessages,
    epochs: publish::epochs::Epochs,
    direct_replies: publish::direct_reply::DirectReplies,
    pool: ConsumerPool,
    streams: StreamCheck,
    expiries: ExpiryCheck,
    manager: Arc<Manager>,
    declarer: Arc<Declarer>,
    policy_check: Option<PolicyCheck>,
    consumer_timeout: Duration,
    closed: CancellationToken,
}

/// What is wrong on a broker, apart from its links. Each text names one problem.
pub struct Findings {
    /// What is configured and cannot be declared.
    pub conflicts: Vec<String>,
    /// What is missing, or was until recently.
    pub drift: Vec<String>,
    /// Policies and limits that do harm.
    pub policies: Vec<String>,
    /// A node that confirms nothing, or was left for that recently.
    pub nodes: Vec<String>,
    /// The full queues that messages are waiting for.
    pub full: Vec<String>,
    /// How many messages the journal keeps because they have become too large for the broker.
    pub oversized: usize,
}

impl Broker {
    /// Returns at once; the links connect in the background, for as long as it takes.
    pub fn start(name: &str, nodes: Nodes, config: &config::Config) -> Arc<Self> {
        let (settings, topology) = (&config.brokers[name], Arc::new(config.topology(name)));
        let budget = Arc::new(ConnectionBudget::new(settings.max_connections));
        let selection = Arc::new(NodeSelection::new(&nodes));
        let link = |role, prepare| Link::spawn(name, role, selection.clone(), budget.clone(), prepare);
        let manager = Arc::new(Manager::new(link(Role::Manage, None), name.into()));
        let declarer = Arc::new(Declarer::new(manager.clone(), topology.clone()));
        let is_catalog_read = watch::Sender::new(false);
        let [publishing, consuming] = [Role::Publish, Role::Consume].map(|role| {
            let (declarer, is_catalog_read) = (declarer.clone(), is_catalog_read.subscribe());
            let declare: Prepare = Box::new(move || {
                let (declarer, mut is_catalog_read) = (declarer.clone(), is_catalog_read.clone());
                async move {
                    declarer.declare().await?;
                    // Otherwise a new replica would lease from a paused queue, or dead-letter by the default policy.
                    let _ = timeout(WAIT_FOR_CATALOG, is_catalog_read.wait_for(|is_read| *is_read)).await;
                    Ok(())
                }
                .boxed()
            });
            link(role, Some(declare))
        });
        let pinger = Arc::new(Pinger::new(publishing.clone()));
        let longest_gap = config.publish.backoff.max + RETRY_MARGIN;
        let management = ManagementApi::new(settings, &nodes);
        Arc::new(Self {
            name: name.into(),
            sources: Mutex::new((Topology::clone(&topology), Cataloged::default())),
            known: RwLock::new(KnownTopology::new(&topology, &topology, &Cataloged::default()).into()),
            known_changed: watch::Sender::new(()),
            is_catalog_read,
            suspects: watch::Sender::default(),
            management: management.clone(),
            publisher: Publisher::spawn(publishing.clone(), &config.publish),
            failover: Failover::new(selection, pinger.clone(), manager.clone()),
            silent_nodes: recent::Answers::default(),
            pinger,
            expiries: ExpiryCheck::default(),
            full: FullQueues::new(config.publish.backoff, longest_gap),
            oversized: OversizedMessages::new(longest_gap),
            epochs: Default::default(),
            direct_replies: Default::default(),
            pool: ConsumerPool::new(consuming.clone()),
            streams: StreamCheck::default(),
            policy_check: management.map(|api| PolicyCheck::new(api, &topology)),
            consumer_timeout: settings.consumer_timeout,
            closed: CancellationToken::new(),
            nodes,
            topology,
            publishing,
            consuming,
            manager,
            declarer,
        })
    }

    /// The periodic work, until the broker is closed.
    pub async fn keep_up(self: Arc<Self>, interval: Duration) {
        let check_policies = async {
            if let Some(check) = &self.policy_check {
                check.check_repeatedly(interval, || self.known().queues().values().cloned().collect()).await;
            }
        };
        let tidy = async {
            loop {
                sleep(TIDY_EVERY).await;
                self.manager.drop_retired_channels();
                self.full.prune();
                self.pinger.drop_retired_channel();
            }
        };
        let declare = self.declarer.declare_repeatedly(interval);
        let renew = renew::renew_repeatedly(&self, interval);
        let all = async { tokio::join!(declare, renew, self.failover.run(), check_policies, tidy) };
        self.closed.run_until_cancelled(all).instrument(tracing::error_span!("upkeep", broker = &*self.name)).await;
    }

    pub fn name(&self) -> &Arc<str> {
        &self.name
    }

    pub fn topology(&self) -> &Topology {
        &self.topology
    }

    pub fn known(&self) -> Arc<KnownTopology> {
        self.known.read().clone()
    }

    pub fn policy(&self, queue: &QueueName) -> QueuePolicy {
        self.known.read().policy(queue)
    }

    pub fn reload(&self, config: &config::Config, nodes: &Nodes) {
        self.update_known(|(reloaded, _)| *reloaded = config.topology(&self.name));
        self.nodes.renew(nodes);
    }

    /// Puts the catalog's entries in force.
    pub fn set_cataloged(&self, entries: Cataloged) {
        self.update_known(|(_, cataloged)| *cataloged = entries);
    }

    fn update_known(&self, update: impl FnOnce(&mut (Topology, Cataloged))) {
        let mut sources = self.sources.lock();
        update(&mut sources);
        let known = Arc::new(KnownTopology::new(&self.topology, &sources.0, &sources.1));
        let _earlier = std::mem::replace(&mut *self.known.write(), known);
        self.known_changed.send_replace(());
    }

    /// It changes whenever [`Self::known`] does.
    pub fn known_changes(&self) -> watch::Receiver<()> {
        self.known_changed.subscribe()
    }

    /// Whether this gateway has found the exchange deleted from the broker after `since`.
    pub fn found_deleted(&self, exchange: &ExchangeName, since: Instant) -> bool {
        self.declarer.found_deleted_at(&exchange.to_string()).is_some_and(|at| at > since)
    }

    pub async fn until_catalog_read(&self) {
        let _ = self.is_catalog_read.subscribe().wait_for(|is_read| *is_read).await;
    }

    /// The links that publish and consume wait for this before they come up.
    pub fn set_catalog_read(&self, is_read: bool) {
        self.is_catalog_read.send_replace(is_read);
    }

    /// Asks for a known queue or exchange to be checked soon, with its bindings.
    pub fn suspect(&self, destination: &Destination) {
        if self.known.read().has(destination) {
            self.suspects.send_if_modified(|suspects| suspects.insert(destination.clone()));
        }
    }

    pub async fn until_suspects(&self) {
        let _ = self.suspects.subscribe().wait_for(|suspects| !suspects.is_empty()).await;
    }

    pub fn take_suspects(&self) -> BTreeSet<Destination> {
        self.suspects.send_replace(BTreeSet::new())
    }

    /// Raises the alert `topology-drift` for a while.
    pub fn note_deleted(&self, subject: String) {
        tracing::warn!(subject, "it was deleted from the broker; declaring it again");
        self.declarer.note_deleted(subject);
    }

    /// `None` without a `management_url`.
    pub fn management(&self) -> Option<&ManagementApi> {
        self.management.as_ref()
    }

    pub fn vhost(&self) -> &str {
        self.nodes.0[0].vhost()
    }

    pub fn managing(&self) -> watch::Receiver<LinkState> {
        self.manager.link().watch()
    }

    pub fn publishing(&self) -> watch::Receiver<LinkState> {
        self.publishing.watch()
    }

    pub fn manager(&self) -> &Manager {
        &self.manager
    }

    /// Checks that a destination exists. Before the topology is declared, the broker counts as unavailable.
    pub async fn find(&self, destination: &Destination) -> Result<()> {
        let mut state = self.publishing.watch();
        let up = state
            .wait_for(|state| *state != LinkState::Starting)
            .await
            .is_ok_and(|it| !matches!(*it, LinkState::Down(_)));
        if up { self.manager.find(destination).await } else { Err(Code::BrokerUnavailable.with("the link is down")) }
    }

    /// Each link's role and state. A link to a node that confirms nothing is shown as down.
    pub fn links(&self) -> [(&'static str, LinkState); 3] {
        let links =
            [(Role::Publish, &self.publishing), (Role::Consume, &self.consuming), (Role::Manage, self.manager.link())];
        let trouble = self.failover.trouble();
        links.map(|(role, link)| (role.name(), trouble.clone().map_or_else(|| link.state(), LinkState::Down)))
    }

    /// What is wrong with the first link that is not up, and whether that is an alarm.
    pub fn trouble(&self) -> Option<(bool, String)> {
        self.links().into_iter().find_map(|(_, state)| Some((state == LinkState::Blocked, state.trouble()?)))
    }

    pub fn findings(&self) -> Findings {
        let policies = self.policy_check.as_ref().map(PolicyCheck::problems).unwrap_or_default();
        Findings {
            conflicts: self.declarer.conflicts(),
            drift: self.declarer.drift(),
            policies,
            nodes: self.failover.findings(),
            full: self.full.problems(),
            oversized: self.oversized.count(),
        }
    }

    /// Whether every link is up, with the configured topology in place and no harmful policy known.
    pub fn check(&self) -> Result<()> {
        let Findings { conflicts, policies, .. } = self.findings();
        let problems = [conflicts, policies].concat();
        let down = self.trouble().map(|(_, cause)| cause);
        match down.or_else(|| (!problems.is_empty()).then(|| problems.join("; "))) {
            Some(cause) => Err(Code::BrokerUnavailable.with(format!("broker {:?}: {cause}", self.name))),
            None => Ok(()),
        }
    }

    pub async fn close(&self) {
        self.closed.cancel();
        tokio::join!(self.publishing.close(), self.consuming.close(), self.manager.link().close());
    }
}
