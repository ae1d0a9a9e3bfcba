//! The status document as a gRPC message.

use crate::{
    monitor,
    proto::{
        self,
        v1::{self, GetStatusResponse},
    },
};

pub fn status_message(status: monitor::Status) -> GetStatusResponse {
    let journal = status.journal;
    let brokers = status.brokers.into_iter().map(|it| v1::BrokerStatus {
        name: it.name,
        links: it.links,
        alarm: it.alarm,
        problem: it.problem.unwrap_or_default(),
        pending: it.pending,
        parked: it.parked,
        tracked: it.tracked,
        overdue: it.overdue,
        scheduled: it.scheduled,
        cancellations: it.cancellations,
        caught_up: it.caught_up,
    });
    let alerts =
        status.alerts.into_iter().map(|it| v1::Alert { alert: it.alert, subject: it.subject, detail: it.detail });
    let peers = status.peers.into_iter().map(|it| v1::Peer {
        node: it.node.unwrap_or_default(),
        address: it.address,
        state: it.state,
        problem: it.problem.unwrap_or_default(),
        version: it.version.unwrap_or_default(),
    });
    let away = status.away.into_iter().map(|it| v1::AwayReplica {
        node: it.node,
        reported_at: Some(proto::timestamp(it.reported_at)),
        pending: it.pending,
        parked: it.parked,
        tracked: it.tracked,
        unshared: it.unshared,
        blocks_groups: it.blocks_groups,
        has_stopped: it.has_stopped,
    });
    GetStatusResponse {
        away: away.collect(),
        node: status.node.unwrap_or_default(),
        peers: peers.collect(),
        drained: status.drained,
        version: status.version,
        started_at: Some(proto::timestamp(status.started_at)),
        draining: status.draining,
        connections: status.connections,
        streams: status.streams,
        request_bytes: status.request_bytes,
        leases: status.leases,
        lease_copies: status.lease_copies,
        journal: Some(v1::JournalStatus {
            bytes: journal.bytes,
            max_bytes: journal.max_bytes,
            spare_bytes: journal.spare_bytes,
            max_spare_bytes: journal.max_spare_bytes,
            scheduled_bytes: journal.scheduled_bytes,
            max_scheduled_bytes: journal.max_scheduled_bytes,
            free_bytes: journal.free_bytes,
            min_free_bytes: journal.min_free_bytes,
            keys: journal.keys,
            max_keys: journal.max_keys,
            oldest_pending_at: journal.oldest_pending_at.map(proto::timestamp),
        }),
        brokers: brokers.collect(),
        alerts: alerts.collect(),
    }
}
