//! The status document, the metrics made from it, and draining.

use std::collections::BTreeMap;

use futures_util::future::join_all;
use jiff::Timestamp;
use schemars::JsonSchema;
use serde::Serialize;

use super::{RequestContext, depths::QUEUE_GAUGES, monitor::Alert};
use crate::{
    broker::LinkState,
    cluster::PeerStatus,
    error::Result,
    gate,
    journal::State,
    message::{MessageId, time::Rfc3339Time, until},
    telemetry::metrics::{Gauges, Labels, METRICS},
};

#[derive(Serialize, JsonSchema)]
pub struct Status {
    pub version: &'static str,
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
    /// The waiting copies of persisted leases that have ended. They are delivered if this replica leaves for good first.
    pub lease_copies: u64,
    pub journal: JournalStatus,
    pub brokers: Vec<BrokerStatus>,
    /// The other replicas.
    pub peers: Vec<PeerStatus>,
    /// Those that are firing.
    pub alerts: Vec<Alert>,
}

#[derive(Serialize, JsonSchema)]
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
    /// Idempotency keys that last.
    pub keys: u64,
    pub max_keys: u64,
    #[schemars(with = "Option<Rfc3339Time>")]
    pub oldest_pending_at: Option<Timestamp>,
}

#[derive(Serialize, JsonSchema)]
pub struct BrokerStatus {
    pub name: String,
    /// `up`, `starting`, `blocked` or `down`, by role. A broker that has left the config has none.
    pub links: BTreeMap<String, String>,
    /// A memory or disk alarm blocks publishing.
    pub alarm: bool,
    /// What keeps it from being ready.
    pub problem: Option<String>,
    pub pending: u64,
    pub parked: u64,
    pub tracked: u64,
    pub overdue: u64,
    pub scheduled: u64,
    /// Cancelled messages that may still wait in the broker.
    pub cancellations: u64,
}

impl RequestContext {
    /// Stops accepting publishes and pulls, or resumes if `draining` is false.
    pub async fn drain(&self, draining: bool) -> Result<Status> {
        let gateway = self.authorize_admin("drain a replica")?;
        let audit = self.audit(if draining { "drain" } else { "resume" }, "*", "this replica");
        self.cluster().inspect(|cluster| cluster.mark_unstable());
        gateway.gate.set(if draining { gate::State::Draining } else { gate::State::Open });
        audit.finish(if draining { Ok(()) } else { gateway.gate.check() })?;
        self.status("").await
    }

    pub async fn status(&self, broker: &str) -> Result<Status> {
        let gateway = self.authorize_monitor()?;
        let only = self.named_broker(broker)?;
        // Read in the order that a message passes these stages, so that `drained` cannot miss one that moves on.
        let draining = gateway.gate.check().is_err();
        let copies = || join_all(gateway.backends.values().map(|it| it.consumers.persisted().awaited_copies()));
        // This waits until the persisted leases have been read.
        copies().await;
        let idle = gateway.quotas.in_flight.used() == 0 && gateway.budget.is_unused();
        let lease_copies = copies().await.into_iter().sum::<usize>() as u64;
        let usage = gateway.journal.usage().await?;
        let mut names: Vec<&String> = gateway.backends.keys().chain(usage.totals.brokers.keys()).collect();
        names.retain(|name| only.as_ref().is_none_or(|only| only == *name));
        names.sort();
        names.dedup();
        let brokers = names.into_iter().map(|name| {
            let (broker, counts) = (gateway.backends.get(name).map(|it| &it.broker), usage.totals.brokers.get(name));
            let links: Vec<_> = broker.into_iter().flat_map(|broker| broker.links()).collect();
            let counts = counts.copied().unwrap_or_default();
            BrokerStatus {
                name: name.clone(),
                alarm: links.iter().any(|(_, state)| *state == LinkState::Blocked),
                links: links.iter().map(|(role, state)| ((*role).into(), state.name().into())).collect(),
                problem: broker.map_or(Some("it is not configured".into()), |it| it.check().err().map(|it| it.detail)),
                pending: counts.pending,
                parked: counts.parked,
                tracked: counts.tracked,
                overdue: counts.overdue,
                scheduled: counts.scheduled,
                cancellations: counts.cancellations,
            }
        });
        let oldest = gateway.journal.list(State::Pending, MessageId::MIN).await?.items.into_iter().next();
        Ok(Status {
            version: env!("CARGO_PKG_VERSION"),
            started_at: gateway.started_at,
            node: self.cluster().map(|cluster| String::from(&**cluster.node())),
            draining,
            drained: draining
                && idle
                && lease_copies == 0
                && usage.totals.brokers.values().all(|counts| counts.held() == 0),
            peers: gateway.peers(),
            connections: gateway.quotas.connections.used(),
            streams: gateway.quotas.streams.used(),
            request_bytes: gateway.quotas.memory.used(),
            leases: gateway.budget.leases(),
            lease_copies,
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
                max_keys: gateway.limits.keys,
                oldest_pending_at: oldest.map(|found| found.status.metadata.accepted_at.get()),
            },
            alerts: gateway.alerts.lock().clone(),
        })
    }

    /// In the OpenMetrics text format.
    pub async fn metrics(&self) -> Result<String> {
        let (gateway, status, mut gauges) = (self.authorize_monitor()?, self.status("").await?, Gauges::default());
        let Status { journal, brokers, .. } = &status;
        gauges.each("build_info", "The version", [(vec![("version", status.version.into())], 1)]);
        gauges.one("start_time_seconds", "When the process started", status.started_at.as_millisecond() as f64 / 1e3);
        let peers = status.peers.iter().map(|peer| {
            let name = peer.node.as_ref().unwrap_or(&peer.address);
            (vec![("peer", name.clone())], matches!(peer.state, "up" | "draining").into())
        });
        gauges.each("peer_up", "1 while another replica answers", peers);
        let age = journal.oldest_pending_at.map(|at| until(Timestamp::now(), at)).unwrap_or_default();
        gauges.one("backlog_age_seconds", "The age of the oldest pending message", age.as_secs_f64());
        let persisted: usize = gateway.backends.values().map(|it| it.consumers.persisted().total_leased()).sum();
        for (name, help, value) in [
            ("draining", "1 while it refuses new publishes and pulls", status.draining.into()),
            ("connections", "Open connections", status.connections),
            ("streams", "Requests and gRPC streams in progress", status.streams),
            ("request_memory_bytes", "Uploads in progress and large answers not yet sent", status.request_bytes),
            ("leases", "Open leases", status.leases),
            ("persisted_leases", "Open leases that are persisted", persisted as u64),
            ("lease_copies", "Waiting copies of leases that have ended", status.lease_copies),
            ("leases_limit", "limits.leases", gateway.limits.leases as u64),
            ("window_limit_messages", "limits.window", gateway.limits.window as u64),
            ("window_limit_bytes", "limits.window_size", gateway.limits.window_size.as_u64()),
            ("journal_bytes", "What counts towards journal.max_size", journal.bytes),
            ("journal_limit_bytes", "journal.max_size", journal.max_bytes),
            ("spare_bytes", "Tracked messages", journal.spare_bytes),
            ("spare_limit_bytes", "journal.spare_size", journal.max_spare_bytes),
            ("scheduled_bytes", "Scheduled messages that are not tracked", journal.scheduled_bytes),
            ("scheduled_limit_bytes", "journal.scheduled_size", journal.max_scheduled_bytes),
            ("disk_free_bytes", "Free space on the journal's volume", journal.free_bytes),
            ("disk_floor_bytes", "journal.min_free", journal.min_free_bytes),
            ("idempotency_keys", "Keys that last", journal.keys),
            ("idempotency_keys_limit", "limits.keys", journal.max_keys),
        ] {
            gauges.one(name, help, value as f64);
        }

        let label = |broker: &BrokerStatus| -> Labels { vec![("broker", broker.name.clone())] };
        let mut by_broker = |name, help, value: fn(&BrokerStatus) -> u64| {
            gauges.each(name, help, brokers.iter().map(|broker| (label(broker), value(broker))));
        };
        by_broker("backlog_messages", "Pending messages", |it| it.pending);
        by_broker("parked_messages", "Parked messages", |it| it.parked);
        by_broker("tracked_messages", "Confirmed messages with a retained copy", |it| it.tracked);
        by_broker("overdue_messages", "Overdue messages", |it| it.overdue);
        by_broker("scheduled_messages", "Scheduled messages", |it| it.scheduled);
        by_broker("cancellations", "Cancelled messages that may still wait in the broker", |it| it.cancellations);
        by_broker("broker_alarm", "1 while a memory or disk alarm blocks publishing", |it| it.alarm.into());
        by_broker("broker_ready", "1 while every link is up and the topology is as configured", |it| {
            it.problem.is_none().into()
        });
        let links = brokers.iter().flat_map(|broker| {
            let up = |state: &str| matches!(state, "up" | "blocked").into();
            broker
                .links
                .iter()
                .map(move |(role, state)| ([label(broker), vec![("role", role.clone())]].concat(), up(state)))
        });
        gauges.each("link_up", "1 while the link is connected", links);

        let queues: Vec<_> = gateway.backends.values().flat_map(|backend| backend.queue_gauges()).collect();
        for (index, (name, help)) in QUEUE_GAUGES.into_iter().enumerate() {
            gauges.each(
                name,
                help,
                queues.iter().filter_map(|(labels, values)| Some((labels.clone(), values[index]?))),
            );
        }
        Ok(METRICS.render(&gauges))
    }
}
