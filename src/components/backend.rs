//! One broker, with everything that publishes to it and consumes from it.

use std::{collections::BTreeSet, sync::Arc};

use super::Components;
use crate::{
    broker::Broker,
    catalog::Catalog,
    cluster::{Owners, tracking::Tracker},
    config::Config,
    consume::{Consumers, Persisted},
    dead_letters::DeadLetters,
    delay::Cancellations,
    message::QueueName,
    publish::Outbox,
    telemetry::metrics::{METRICS, PublishCounters},
};

pub struct Backend {
    pub broker: Arc<Broker>,
    pub catalog: Arc<Catalog>,
    pub outbox: Arc<Outbox>,
    pub publishes: PublishCounters,
    pub consumers: Consumers,
    pub dead_letters: DeadLetters,
    pub cancellations: Arc<Cancellations>,
    pub tracker: Tracker,
    pub owners: Owners,
}

impl Backend {
    /// `has_pending` says whether the journal already holds messages to send to this broker.
    pub(super) fn new(broker: Arc<Broker>, components: &Components, config: &Config, has_pending: bool) -> Self {
        let Components { journal, budget, gate, stopping, quotas, .. } = components;
        let node = components.cluster.as_ref().map(|cluster| cluster.node().clone());
        let catalog = Catalog::open(broker.clone(), config);
        let outbox = Outbox::start(&broker, journal.clone(), quotas.in_flight.clone(), config.publish, has_pending);
        let tracker = Tracker::new(broker.clone(), journal.clone());
        let persisted = Persisted::new(broker.clone(), journal.clone(), tracker.clone(), node.clone(), config);
        // Configured queues get their labels first, and every counter that an alert may watch starts at 0.
        broker.topology().queues.keys().for_each(|queue| drop(METRICS.queue(broker.name(), queue)));
        Self {
            catalog,
            outbox: outbox.into(),
            publishes: METRICS.publishes(broker.name()),
            consumers: Consumers::new(
                broker.clone(),
                tracker.clone(),
                persisted,
                budget.clone(),
                config.limits,
                gate.clone(),
                node,
            ),
            dead_letters: DeadLetters::new(broker.clone(), tracker.clone(), stopping.clone()),
            cancellations: Cancellations::new(broker.clone(), config.publish).into(),
            owners: Owners::default(),
            tracker,
            broker,
        }
    }

    /// The queues of the config and the catalog, their `dead_letter_queue`s, and those that are being consumed.
    pub fn known_queues(&self) -> BTreeSet<QueueName> {
        let known = self.broker.known();
        let targets = known.dead_letter_queues().keys().filter(|name| !name.is_dead_letters());
        known.queues().keys().chain(targets).cloned().chain(self.consumers.active()).collect()
    }
}
