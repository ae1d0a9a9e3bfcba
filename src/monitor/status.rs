//! The status document.

use std::{collections::BTreeMap, sync::Arc};

use futures_util::future::join_all;
use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Alert, Monitor};
use crate::{
    broker::LinkState,
    cluster::{PeerStatus, holdings::AwayReplica},
    components::Backend,
    error::Result,
    journal::{Scope, State},
    message::time::Rfc3339Time,
};

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct Status {
    pub version: String,
    /// This replica's name, if it is one of several.
    pub node: Option<String>,
    #[schemars(with = "Rfc3339Time")]
    pub started_at: Timestamp,
    /// It refuses new publishes and pulls.
    pub draining: bool,
    /// It is draining, and stopping it for good would strand nothing.
    pub drained: bool,
    pub connections: u64,
    /// Requests and gRPC streams in progress.
    pub streams: u64,
    /// Uploads in progress, and large answers not yet sent.
    pub request_bytes: u64,
    pub leases: u64,
    /// The waiting copies of persisted leases that have ended. They are delivered if every journal on the vhost is lost first.
    pub lease_copies: u64,
    pub journal: JournalStatus,
    pub brokers: Vec<BrokerStatus>,
    /// The other replicas.
    pub peers: Vec<PeerStatus>,
    /// The replicas that do not answer, and had messages that no other has.
    pub away: Vec<AwayReplica>,
    /// Those that are firing.
    pub alerts: Vec<Alert>,
}

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct JournalStatus {
    pub bytes: u64,
    pub max_bytes: u64,
    /// Of tracked messages.
    pub spare_bytes: u64,
    pub max_spare_bytes: u64,
    /// Of scheduled messages that are not tracked.
    pub scheduled_bytes: u64,
    pub max_scheduled_bytes: u64,
    /// On the journal's volume.
    pub free_bytes: u64,
    pub min_free_bytes: u64,
    /// Idempotency keys that last, on all replicas.
    pub keys: u64,
    pub max_keys: u64,
    #[schemars(with = "Option<Rfc3339Time>")]
    pub oldest_pending_at: Option<Timestamp>,
}

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct BrokerStatus {
    pub name: String,
    /// `up`, `starting`, `blocked` or `down`, by role. A broker that has left the config has none.
    pub links: BTreeMap<String, String>,
    /// A memory or disk alarm blocks publishing.
    pub alarm: bool,
    /// What keeps it from being ready.
    pub problem: Option<String>,
    /// The gateway has read all that the other gateways have sent through the shared log.
    pub caught_up: bool,
    pub pending: u64,
    pub parked: u64,
    pub tracked: u64,
    pub overdue: u64,
    /// Those that this replica has accepted. A queue's own count has those of all gateways.
    pub scheduled: u64,
    /// Cancelled messages that may still wait in the broker, whichever gateway cancelled them.
    pub cancellations: u64,
}

impl Monitor {
    /// Of every broker, or `only` of one.
    pub async fn status(&self, only: Option<&str>) -> Result<Status> {
        let components = &self.components;
        // Read in the order that a message passes these stages, so that `drained` cannot miss one that moves on.
        let draining = components.gate.check().is_err();
        let backends = || components.backends.values();
        join_all(backends().map(|it| it.consumers.persisted().loaded())).await;
        let idle = components.quotas.in_flight.used() == 0 && components.budget.is_unused();
        let usage = components.journal.usage().await?;
        let copies = |backend: &Arc<Backend>| backend.consumers.persisted().awaited_copies() as u64;
        // Another gateway that has heard of a lease's end drops its copy.
        let is_shared =
            |it: &Arc<Backend>| if it.log.has_other_gateways() { it.log.is_in_sync() } else { copies(it) == 0 };
        let mut names: Vec<&String> = components.backends.keys().chain(usage.totals.brokers.keys()).collect();
        names.retain(|name| only.is_none_or(|only| only == *name));
        names.sort();
        names.dedup();
        let brokers = names.into_iter().map(|name| {
            let (broker, counts) = (components.backends.get(name).map(|it| &it.broker), usage.totals.brokers.get(name));
            let links: Vec<_> = broker.into_iter().flat_map(|broker| broker.links()).collect();
            let counts = counts.copied().unwrap_or_default();
            BrokerStatus {
                name: name.clone(),
                alarm: links.iter().any(|(_, state)| *state == LinkState::Blocked),
                links: links.iter().map(|(role, state)| ((*role).into(), state.name().into())).collect(),
                problem: broker.map_or(Some("it is not configured".into()), |it| it.check().err().map(|it| it.detail)),
                caught_up: components.backends.get(name).is_some_and(|it| it.log.is_caught_up()),
                pending: counts.pending,
                parked: counts.parked,
                tracked: counts.tracked,
                overdue: counts.overdue,
                scheduled: counts.scheduled,
                cancellations: counts.cancellations,
            }
        });
        let oldest = components.journal.pages(Scope::In(State::Pending)).next().await?.into_iter().flatten().next();
        Ok(Status {
            version: env!("CARGO_PKG_VERSION").into(),
            started_at: self.started_at,
            node: components.cluster.as_ref().map(|cluster| String::from(&**cluster.node())),
            draining,
            drained: draining
                && idle
                && backends().all(is_shared)
                && usage.totals.brokers.values().all(|counts| counts.held() == 0),
            peers: self.peers(),
            connections: components.quotas.connections.used(),
            streams: components.quotas.streams.used(),
            request_bytes: components.quotas.memory.used(),
            leases: components.budget.leases(),
            lease_copies: backends().map(copies).sum(),
            away: components.holdings.as_ref().map(|holdings| holdings.away()).unwrap_or_default(),
            brokers: brokers.collect(),
            journal: JournalStatus {
                bytes: usage.totals.bytes(),
                max_bytes: usage.limits.max_size.as_u64(),
                spare_bytes: usage.totals.retained_bytes,
                max_spare_bytes: usage.limits.spare_size.as_u64(),
                scheduled_bytes: usage.totals.scheduled_bytes,
                max_scheduled_bytes: usage.limits.scheduled_size.as_u64(),
                free_bytes: usage.free,
                min_free_bytes: usage.min_free,
                keys: usage.totals.keys(),
                max_keys: components.limits.keys,
                oldest_pending_at: oldest.map(|found| found.status.metadata.accepted_at.get()),
            },
            alerts: self.alerts.lock().clone(),
        })
    }
}
