//! Counters and histograms. Gauges are not kept: a scrape reads them from the gateway's status.
//!
//! A label's value is a broker or an endpoint from the config, a fixed word, or a queue. At most [`MAX_QUEUES`] queues have
//! counters. Every queue of the config and the catalog has gauges, and so do as many others.

use std::{collections::HashSet, sync::LazyLock, sync::atomic::AtomicU64, time::Duration};

use parking_lot::Mutex;
use prometheus_client::{
    encoding::text::{encode, encode_registry},
    metrics::{
        counter::Counter,
        family::Family,
        gauge::Gauge,
        histogram::{Histogram, exponential_buckets},
    },
    registry::{Metric, Registry},
};

pub const MAX_QUEUES: usize = 1000;
const OTHER_QUEUES: &str = "(other)";

pub type Labels = Vec<(&'static str, String)>;
type Counters = Family<Labels, Counter>;

pub static METRICS: LazyLock<Metrics> = LazyLock::new(Metrics::new);

pub struct Metrics {
    pub journal_flush: Histogram,
    confirms: Family<Labels, Histogram>,
    push_times: Family<Labels, Histogram>,
    pushes: Counters,
    publishes: Counters,
    errors: Counters,
    reloads: Counters,
    dropped_replies: Counters,
    listener_gaps: Counters,
    occurrences: Counters,
    /// In the order of [`QueueCounters`].
    by_queue: [Counters; 6],
    queues: Mutex<HashSet<(String, String)>>,
    registry: Registry,
}

pub struct QueueCounters {
    pub leases: Counter,
    pub acks: Counter,
    pub expiries: Counter,
    pub retries: Counter,
    pub dead_letters: Counter,
    pub past_retention: Counter,
}

/// Counts one broker's publishes by their outcomes.
pub struct PublishCounters {
    broker: String,
    /// These start at 0, and need no look-up.
    usual: [(&'static str, Counter); 2],
}

/// The gauges of one scrape.
pub struct Gauges(Registry);

fn latency() -> Histogram {
    Histogram::new(exponential_buckets(0.000_25, 2.0, 17))
}

fn register<M: Metric + Clone>(registry: &mut Registry, name: &str, help: &str, metric: M) -> M {
    registry.register(name, help, metric.clone());
    metric
}

impl Metrics {
    fn new() -> Self {
        let mut registry = Registry::with_prefix("consign");
        let journal_flush = register(&mut registry, "journal_flush_seconds", "The time to sync the journal", latency());
        let confirms = Family::new_with_constructor(latency as fn() -> Histogram);
        let confirms = register(&mut registry, "confirm_seconds", "The time from a send to its confirm", confirms);
        let push_times = Family::new_with_constructor(latency as fn() -> Histogram);
        let push_times =
            register(&mut registry, "push_seconds", "The time that a request to an endpoint took", push_times);
        let mut counters = |name, help| register(&mut registry, name, help, Counters::default());
        let metrics = Self {
            journal_flush,
            confirms,
            push_times,
            pushes: counters("pushes", "Requests to an endpoint, by how their messages were settled"),
            publishes: counters("publishes", "Valid messages, by what their publishers were told"),
            errors: counters("errors", "Requests that failed, by code"),
            reloads: counters("config_reloads", "Reloads of the settings"),
            dropped_replies: counters("dropped_replies", "Replies that were late or repeated, or that had no room"),
            listener_gaps: counters("listener_gaps", "Times that a listener was told that it may have missed messages"),
            occurrences: counters("occurrences", "Occurrences of schedules that this gateway has published"),
            by_queue: [
                counters("leases_granted", "Messages leased to consumers"),
                counters("acks", "Leases that were acked"),
                counters("lease_expiries", "Leases that ran out"),
                counters("retries", "Failed attempts that led to another"),
                counters("dead_letters", "Failed attempts that led to a dead letter"),
                counters("retention_deletes", "Messages that were deleted at the end of their queue's retention"),
            ],
            queues: Mutex::default(),
            registry,
        };
        // A counter that first appears at 1 shows no increase.
        for outcome in ["ok", "failed"] {
            metrics.reloads.get_or_create_owned(&vec![("outcome", outcome.into())]);
        }
        for code in
            ["overloaded", "journal-full", "too-many-leases", "rate-limited", "outcome-unknown", "unauthenticated"]
        {
            metrics.errors.get_or_create_owned(&vec![("code", code.into())]);
        }
        metrics
    }

    pub fn confirms(&self, broker: &str) -> Histogram {
        self.confirms.get_or_create_owned(&vec![("broker", broker.into())])
    }

    pub fn publishes(&self, broker: &str) -> PublishCounters {
        let usual = ["confirmed", "pending"].map(|outcome| (outcome, self.publish_counter(broker, outcome)));
        PublishCounters { broker: broker.into(), usual }
    }

    fn publish_counter(&self, broker: &str, outcome: &str) -> Counter {
        self.publishes.get_or_create_owned(&vec![("broker", broker.into()), ("outcome", outcome.into())])
    }

    pub fn dropped_replies(&self, broker: &str) -> Counter {
        self.dropped_replies.get_or_create_owned(&vec![("broker", broker.into())])
    }

    pub fn occurrences(&self, broker: &str) -> Counter {
        self.occurrences.get_or_create_owned(&vec![("broker", broker.into())])
    }

    pub fn listener_gaps(&self, broker: &str) -> Counter {
        self.listener_gaps.get_or_create_owned(&vec![("broker", broker.into())])
    }

    /// Starts an endpoint's series at 0.
    pub fn add_endpoint(&self, endpoint: &str) {
        self.push_times.get_or_create_owned(&vec![("endpoint", endpoint.into())]);
        ["ack", "nack", "reject", "release"].into_iter().for_each(|outcome| _ = self.push_counter(endpoint, outcome));
    }

    fn push_counter(&self, endpoint: &str, outcome: &str) -> Counter {
        self.pushes.get_or_create_owned(&vec![("endpoint", endpoint.into()), ("outcome", outcome.into())])
    }

    pub fn count_push(&self, endpoint: &str, outcome: &str) {
        self.push_counter(endpoint, outcome).inc();
    }

    pub fn time_push(&self, endpoint: &str, time: Duration) {
        self.push_times.get_or_create(&vec![("endpoint", endpoint.into())]).observe(time.as_secs_f64());
    }

    pub fn count_error(&self, code: &str) {
        self.errors.get_or_create(&vec![("code", code.into())]).inc();
    }

    pub fn count_reload(&self, worked: bool) {
        self.reloads.get_or_create(&vec![("outcome", if worked { "ok" } else { "failed" }.into())]).inc();
    }

    /// `None` once too many queues have had labels.
    fn queue_labels(&self, broker: &str, queue: &str) -> Option<Labels> {
        let (mut queues, key) = (self.queues.lock(), (broker.to_owned(), queue.to_owned()));
        let labelled = queues.contains(&key) || (queues.len() < MAX_QUEUES && queues.insert(key.clone()));
        labelled.then(|| vec![("broker", key.0), ("queue", key.1)])
    }

    /// Call it only for a queue that exists or is configured.
    pub fn queue(&self, broker: &str, queue: &str) -> QueueCounters {
        let others = || vec![("broker", broker.into()), ("queue", OTHER_QUEUES.into())];
        let labels = self.queue_labels(broker, queue).unwrap_or_else(others);
        let [leases, acks, expiries, retries, dead_letters, past_retention] =
            self.by_queue.each_ref().map(|it| it.get_or_create_owned(&labels));
        QueueCounters { leases, acks, expiries, retries, dead_letters, past_retention }
    }

    /// Drops the counters of a queue that has been deleted, which makes room for another's.
    pub fn forget_queue(&self, broker: &str, queue: &str) {
        if self.queues.lock().remove(&(broker.into(), queue.into())) {
            let labels = vec![("broker", broker.into()), ("queue", queue.into())];
            self.by_queue.iter().for_each(|counters| _ = counters.remove(&labels));
        }
    }

    pub fn render(&self, Gauges(gauges): &Gauges) -> String {
        let mut text = String::new();
        encode_registry(&mut text, &self.registry)
            .and_then(|()| encode(&mut text, gauges))
            .expect("a String grows as needed");
        text
    }
}

impl PublishCounters {
    pub fn count(&self, outcome: &str, messages: u64) {
        match self.usual.iter().find(|(usual, _)| *usual == outcome) {
            Some((_, counter)) => counter.inc_by(messages),
            None => METRICS.publish_counter(&self.broker, outcome).inc_by(messages),
        };
    }
}

impl Default for Gauges {
    fn default() -> Self {
        Self(Registry::with_prefix("consign"))
    }
}

impl Gauges {
    pub fn one(&mut self, name: &str, help: &str, value: f64) {
        register(&mut self.0, name, help, Gauge::<f64, AtomicU64>::default()).set(value);
    }

    pub fn each(&mut self, name: &str, help: &str, values: impl IntoIterator<Item = (Labels, u64)>) {
        let family = register(&mut self.0, name, help, Family::<Labels, Gauge>::default());
        values.into_iter().for_each(|(labels, value)| _ = family.get_or_create(&labels).set(value.cast_signed()));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn queue_labels_are_bounded_and_stay_text() {
        let metrics = Metrics::new();
        (0..2 * MAX_QUEUES).for_each(|n| _ = metrics.queue("a", &format!("q\"}} 1\\{n}")).acks.inc());
        let text = metrics.render(&Gauges::default());
        assert_eq!(text.lines().filter(|line| line.starts_with("consign_acks_total")).count(), MAX_QUEUES + 1);
        assert!(text.contains(r#"consign_acks_total{broker="a",queue="q\"} 1\\7"} 1"#));
        assert!(text.contains(r#"consign_acks_total{broker="a",queue="(other)"} 1000"#));
    }
}
