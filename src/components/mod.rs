//! The parts of a running gateway, and how they are put together. Nothing here checks a grant.

mod backend;
pub mod catalogs;
pub mod counts;
mod epochs;
pub mod groups;
pub mod handover;
pub mod occurrences;
pub mod owned;
pub mod purge;
pub mod pushes;
mod split_groups;

use std::{collections::BTreeMap, sync::Arc};

use tokio::{
    sync::{RwLock, SetOnce, watch},
    time::Instant,
};
use tokio_util::sync::CancellationToken;

pub use backend::Backend;

use crate::{
    access::Access,
    broker::{Broker, Nodes},
    cluster::{Cluster, PeerSettings, Placement, Relay, holdings::Holdings, key_check::KeyCheck},
    config::{Config, Limits},
    consume::Budget,
    endpoint::Endpoints,
    error::{Code, Error, Result, quoted},
    gate::Gate,
    journal::{Journal, Totals},
    message::group,
    publish::{Candidate, PublishOutcome, refuse_all},
    quota::{Quota, Tenant},
    setting::DEFAULT_BROKER,
};

const RESERVED_STREAMS: usize = 1024;

/// The limits that all requests share.
pub struct Quotas {
    pub connections: Quota,
    pub streams: Quota,
    /// Streams beyond `limits.streams`, kept for settling, monitoring and health checks.
    pub reserved_streams: Quota,
    pub memory: Quota,
    /// Published messages that are in memory and have no outcome yet.
    pub in_flight: Quota,
}

pub struct Components {
    pub quotas: Quotas,
    pub limits: Limits,
    pub access: watch::Sender<Access>,
    pub endpoints: watch::Sender<Endpoints>,
    pub journal: Journal,
    pub budget: Budget,
    pub backends: BTreeMap<String, Arc<Backend>>,
    pub cluster: Option<Arc<Cluster>>,
    /// Set with `cluster`.
    pub holdings: Option<Arc<Holdings>>,
    /// A handover takes this for writing, and a cancel for reading. So no message is sent after it was cancelled.
    pub handing_over: RwLock<()>,
    split_groups: split_groups::SplitGroups,
    /// Set once a replica has asked the others for their catalogs, and at once on a lone gateway.
    pub has_catalogs: SetOnce<()>,
    pub gate: Gate,
    /// It is cancelled when the shutdown begins.
    pub stopping: CancellationToken,
}

impl Components {
    /// The links to the brokers begin to connect. The other background work is for the server to start.
    pub fn new(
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
        let limits = config.limits;
        let cluster = config.node().zip(peers).map(|(node, peers)| Cluster::new(node, peers, journal.origin()));
        let mut components = Self {
            quotas: Quotas {
                connections: Quota::count(connections, Code::Overloaded, "connections (limits.connections)"),
                streams: Quota::count(limits.streams, Code::Overloaded, "requests in progress (limits.streams)"),
                reserved_streams: Quota::count(RESERVED_STREAMS, Code::Overloaded, "requests beyond limits.streams"),
                memory: Quota::bytes(
                    limits.request_memory,
                    Code::Overloaded,
                    "of request memory (limits.request_memory)",
                ),
                in_flight: Quota::bytes(
                    limits.in_flight_size,
                    Code::Overloaded,
                    "of publishes in flight (limits.in_flight_size)",
                ),
            },
            holdings: cluster.as_ref().map(|cluster| Holdings::new(cluster, journal.clone(), config).into()),
            handing_over: RwLock::default(),
            split_groups: split_groups::SplitGroups::open(journal.clone(), config),
            has_catalogs: SetOnce::new_with(cluster.is_none().then_some(())),
            access: watch::Sender::new(access),
            endpoints: watch::Sender::default(),
            budget: Budget::new(&limits),
            backends: BTreeMap::new(),
            gate: Gate::new(),
            stopping: CancellationToken::new(),
            limits,
            journal,
            cluster,
        };
        for (name, nodes) in nodes {
            let has_pending = recovered.brokers.get(&name).is_some_and(|counts| counts.pending > 0);
            let backend = Backend::new(Broker::start(&name, nodes, config), &components, config, has_pending);
            components.backends.insert(name, backend);
        }
        components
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

    /// An empty name means the default broker.
    pub fn backend(&self, name: &str) -> Result<&Arc<Backend>> {
        let only = self.backends.keys().next().filter(|_| self.backends.len() == 1);
        let name = if name.is_empty() { only.map_or(DEFAULT_BROKER, String::as_str) } else { name };
        self.backends.get(name).ok_or_else(|| {
            let known: Vec<&String> = self.backends.keys().collect();
            Error::invalid(format!("broker: there is none named {}; the gateway has {known:?}", quoted(name)))
        })
    }

    /// The other replicas, for this one's own background work.
    pub fn relay(&self) -> Relay {
        Relay::of_replica(self.cluster.as_ref())
    }

    /// Whether another replica takes new work.
    pub fn has_serving_peer(&self) -> bool {
        self.cluster.iter().flat_map(|cluster| cluster.known()).any(|peer| peer.is_serving())
    }

    /// `None` on a lone gateway.
    pub fn key_check<'a>(&'a self, backend: &'a Backend) -> Option<KeyCheck<'a>> {
        Some(KeyCheck { cluster: self.cluster.as_ref()?, holdings: self.holdings.as_ref()?, log: &backend.log })
    }

    /// Publishes messages that have been routed to this replica by their keys and groups.
    pub async fn publish_routed(
        self: Arc<Self>,
        backend: Arc<Backend>,
        mut messages: Vec<Candidate>,
        tenant: Tenant,
        wait: bool,
        deadline: Instant,
    ) -> Vec<PublishOutcome> {
        let keyed = messages.iter().filter(|(message, _)| message.properties.idempotency_key.is_some());
        let keys = keyed.filter_map(|(message, _)| Placement::of(message));
        let fallback = self.cluster.as_ref().and_then(|cluster| cluster.note_accepted_keys(keys));
        if let Some(check) = self.key_check(&backend) {
            check.run(&mut messages, fallback.is_some()).await;
        }
        self.enqueue(&backend, messages, tenant, wait, deadline).await
    }

    /// Hands messages to the outbox at once. The future ends with their outcomes. While the gateway drains, it still
    /// reports duplicates but accepts no new message.
    pub fn enqueue(
        &self,
        backend: &Backend,
        mut messages: Vec<Candidate>,
        tenant: Tenant,
        wait: bool,
        deadline: Instant,
    ) -> impl Future<Output = Vec<PublishOutcome>> + use<> {
        let bucket = |(message, _): &Candidate| message.properties.group.as_deref().map(group::bucket);
        let holdings =
            self.holdings.clone().map(|holdings| (holdings, messages.iter().map(bucket).collect::<Vec<_>>()));
        let log = messages.iter().any(|(message, _)| wait && message.deliver_at.is_some()).then(|| backend.log.clone());
        let mut submission = self.gate.pass(|open| {
            refuse_all(&mut messages, open.as_ref().err());
            backend.outbox.submit(messages, tenant, wait)
        });
        async move {
            let outcomes = submission.outcomes(deadline).await;
            if let Some((holdings, buckets)) = holdings.filter(|_| outcomes.iter().any(PublishOutcome::is_with_gateway))
            {
                let pending = outcomes.iter().zip(buckets).filter(|(outcome, _)| outcome.is_with_gateway());
                let pending: Vec<_> = pending.map(|(_, bucket)| bucket).collect();
                Box::pin(holdings.announce(pending.len() as u64, pending.into_iter().flatten())).await;
            }
            // From the answer on, any gateway must be able to list and cancel a scheduled message.
            if let Some(log) = log {
                Box::pin(log.try_flush()).await;
            }
            outcomes
        }
    }
}
