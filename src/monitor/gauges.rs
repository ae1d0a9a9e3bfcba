//! The gauges of a scrape, which are read from the status and from the depths of the queues.

use std::{collections::BTreeMap, sync::Arc};

use jiff::Timestamp;

use super::{
    Monitor,
    depths::{Depths, WindowCounts},
    status::{BrokerStatus, Status},
};
use crate::{
    components::{Backend, pushes::PushStatus},
    error::Result,
    message::{QueueName, until},
    telemetry::metrics::{Gauges, Labels, MAX_QUEUES, METRICS},
};

/// What one watched queue's gauges show. A gauge that is `None` is left out.
struct QueueReading {
    labels: Labels,
    ready: Option<usize>,
    /// The leased, the retrying and the scheduled messages.
    others: Option<[usize; 3]>,
    dead: Option<usize>,
    oldest_age_seconds: Option<usize>,
    is_paused: bool,
    window: Option<WindowCounts>,
    blocked_seconds: Option<usize>,
}

impl Monitor {
    /// In the OpenMetrics text format.
    pub async fn metrics(&self) -> Result<String> {
        let components = &self.components;
        let status = self.status(None).await?;
        let mut gauges = Gauges::default();
        let Status { journal, brokers, .. } = &status;
        gauges.each("build_info", "The version", [(vec![("version", status.version.clone())], 1)]);
        gauges.one("start_time_seconds", "When the process started", status.started_at.as_millisecond() as f64 / 1e3);
        let peers = status.peers.iter().map(|peer| {
            let name = peer.node.as_ref().unwrap_or(&peer.address);
            (vec![("peer", name.clone())], matches!(&*peer.state, "up" | "draining").into())
        });
        gauges.each("peer_up", "1 while another replica answers", peers);
        let mut away: BTreeMap<&str, u64> =
            status.peers.iter().map(|it| (&**it.node.as_ref().unwrap_or(&it.address), 0)).collect();
        for replica in &status.away {
            *away.entry(&replica.node).or_default() +=
                (replica.pending + replica.parked + replica.tracked + replica.unshared).max(1);
        }
        let away = away.into_iter().map(|(node, messages)| (vec![("peer", node.into())], messages));
        gauges.each("away_messages", "The messages that a replica is away with, by its last report", away);
        let age = journal.oldest_pending_at.map(|at| until(Timestamp::now(), at)).unwrap_or_default();
        gauges.one("backlog_age_seconds", "The age of the oldest pending message", age.as_secs_f64());
        let persisted: usize = components.backends.values().map(|it| it.consumers.persisted().total_leased()).sum();
        let listeners: usize = components.backends.values().map(|it| it.broadcasts.listeners()).sum();
        let waiting: usize = components.backends.values().map(|it| it.replies.waiting()).sum();
        for (name, help, value) in [
            ("draining", "1 while it refuses new publishes and pulls", status.draining.into()),
            ("connections", "Open connections", status.connections),
            ("streams", "Requests and gRPC streams in progress", status.streams),
            ("request_memory_bytes", "Uploads in progress and large answers not yet sent", status.request_bytes),
            ("waiting_requests", "Requests that wait for their replies", waiting as u64),
            ("listeners", "Listeners to broadcasts", listeners as u64),
            ("leases", "Open leases", status.leases),
            ("persisted_leases", "Open leases that are persisted", persisted as u64),
            ("lease_copies", "Waiting copies of leases that have ended", status.lease_copies),
            ("leases_limit", "The setting limits.leases", components.limits.leases as u64),
            ("window_limit_messages", "The setting limits.window", components.limits.window as u64),
            ("window_limit_bytes", "The setting limits.window_size", components.limits.window_size.as_u64()),
            ("journal_bytes", "What counts towards journal.max_size", journal.bytes),
            ("journal_limit_bytes", "The setting journal.max_size", journal.max_bytes),
            ("spare_bytes", "The size of the retained copies of tracked messages", journal.spare_bytes),
            ("spare_limit_bytes", "The setting journal.spare_size", journal.max_spare_bytes),
            ("scheduled_bytes", "The size of the scheduled messages that are not tracked", journal.scheduled_bytes),
            ("scheduled_limit_bytes", "The setting journal.scheduled_size", journal.max_scheduled_bytes),
            ("disk_free_bytes", "Free space on the journal's volume", journal.free_bytes),
            ("disk_floor_bytes", "The setting journal.min_free", journal.min_free_bytes),
            ("idempotency_keys", "Idempotency keys that are remembered", journal.keys),
            ("idempotency_keys_limit", "The setting limits.keys", journal.max_keys),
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
        by_broker("log_caught_up", "1 while the gateway has read all of the shared log", |it| it.caught_up.into());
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

        let queues: Vec<_> = components.backends.values().flat_map(|backend| self.queue_readings(backend)).collect();
        let mut by_queue = |name, help, value: fn(&QueueReading) -> Option<usize>| {
            gauges.each(
                name,
                help,
                queues.iter().filter_map(|queue| Some((queue.labels.clone(), value(queue)? as u64))),
            );
        };
        by_queue("queue_ready_messages", "Messages that can be pulled", |it| it.ready);
        by_queue("queue_leased_messages", "Messages that are leased, through any replica", |it| Some(it.others?[0]));
        by_queue("queue_retrying_messages", "Messages that wait for their next attempt", |it| Some(it.others?[1]));
        by_queue("queue_scheduled_messages", "Delayed messages that are not due yet", |it| Some(it.others?[2]));
        by_queue("queue_dead_messages", "Dead letters", |it| it.dead);
        by_queue("queue_oldest_age_seconds", "The longest that a ready message may have waited", |it| {
            it.oldest_age_seconds
        });
        by_queue("queue_paused", "1 while the queue is paused", |it| Some(it.is_paused.into()));
        by_queue("window_messages", "Messages that the owner of an ordered queue holds", |it| {
            Some(it.window?.messages)
        });
        by_queue("window_bytes", "The size of the messages that the owner of an ordered queue holds", |it| {
            Some(it.window?.bytes)
        });
        by_queue("groups_in_flight", "Groups of an ordered queue that have a message leased", |it| {
            Some(it.window?.groups_in_flight)
        });
        by_queue("groups_blocked", "Groups of an ordered queue whose first message waits for its next attempt", |it| {
            Some(it.window?.groups_blocked)
        });
        by_queue("group_blocked_seconds", "The longest that a group's first message has been failing", |it| {
            it.blocked_seconds
        });
        self.push_gauges(&mut gauges);
        let mut by_backend = |name, help, value: fn(&Backend) -> usize| {
            let reading =
                |(broker, backend): (&String, &Arc<Backend>)| (vec![("broker", broker.clone())], value(backend) as u64);
            gauges.each(name, help, components.backends.iter().map(reading));
        };
        by_backend("schedules", "Schedules of the config and the catalog", |it| it.broker.known().schedules().len());
        by_backend("schedules_stopped", "Schedules that cannot publish, and are not paused", |it| {
            it.occurrences.problem_count()
        });
        Ok(METRICS.render(&gauges))
    }

    /// Only the replica that pushes a queue has its gauges.
    fn push_gauges(&self, gauges: &mut Gauges) {
        let of_broker = |(broker, backend): (&String, &Arc<Backend>)| {
            let labels = |queue: QueueName| vec![("broker", broker.clone()), ("queue", String::from(&*queue))];
            backend.pushes.all().into_iter().map(|(queue, status)| (labels(queue), status)).collect::<Vec<_>>()
        };
        let pushes: Vec<_> = self.components.backends.iter().flat_map(of_broker).collect();
        let mut by_queue = |name, help, value: fn(&PushStatus) -> u64| {
            gauges.each(name, help, pushes.iter().map(|(labels, status)| (labels.clone(), value(status))));
        };
        by_queue("push_failing", "1 while a queue's endpoint is down, or cannot be pushed to", |it| {
            it.problem.is_some().into()
        });
        by_queue("push_concurrency", "How many requests a queue's endpoint may get at once", |it| {
            it.concurrency as u64
        });
    }

    /// While the broker is unavailable, only the pause is known.
    fn queue_readings(&self, backend: &Backend) -> Vec<QueueReading> {
        let known = backend.broker.known();
        let broker = backend.broker.name();
        let now = Timestamp::now();
        let is_live = backend.broker.trouble().is_none_or(|(is_alarm, _)| is_alarm);
        let reading = |(queue, depths): (&QueueName, &Depths)| {
            let labels = vec![("broker", String::from(&**broker)), ("queue", String::from(&**queue))];
            let ready = depths.ready.filter(|_| is_live);
            let age = ready.map(|ready| backend.consumers.ages().oldest(queue, ready, now).duration());
            QueueReading {
                labels,
                ready,
                others: is_live.then_some([depths.leased, depths.retrying, depths.scheduled]),
                dead: is_live.then(|| depths.dead_letters(queue, &known)),
                oldest_age_seconds: age.map(|age| age.as_secs() as usize),
                is_paused: known.policy(queue).is_paused,
                window: (is_live && known.is_ordered(queue)).then_some(depths.window),
                blocked_seconds: (is_live && known.is_ordered(queue) && !known.holds_letters(queue))
                    .then(|| depths.failing_since().map_or(0, |since| until(now, since).as_secs() as usize)),
            }
        };
        let all = self.depths_of(backend);
        let (listed, others): (Vec<_>, Vec<_>) = all.iter().partition(|(queue, _)| known.queues().contains_key(*queue));
        // A deleted queue stays watched for as long as its engine remembers a receipt.
        let others = others.into_iter().filter(|(_, depths)| !depths.has_left_nothing()).take(MAX_QUEUES);
        listed.into_iter().chain(others).map(reading).collect()
    }
}
