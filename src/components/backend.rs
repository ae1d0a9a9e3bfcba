//! One broker, with everything that publishes to it and consumes from it.

use std::{collections::BTreeSet, sync::Arc};

use futures_util::FutureExt;
use jiff::Timestamp;

use super::Components;
use crate::{
    broker::Broker,
    catalog::Catalog,
    cluster::{Owners, log::SharedLog, upgrade::Upgrade},
    config::Config,
    consume::{Consumers, Persisted},
    dead_letters::DeadLetters,
    delay::{Cancellations, WaitWatch},
    journal::{Merged, Report},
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
    pub log: Arc<SharedLog>,
    pub waits: Arc<WaitWatch>,
    pub upgrade: Arc<Upgrade>,
    pub owners: Owners,
}

impl Backend {
    /// `has_pending` says whether the journal already holds messages to send to this broker.
    pub(super) fn new(broker: Arc<Broker>, components: &Components, config: &Config, has_pending: bool) -> Arc<Self> {
        let Components { journal, budget, gate, stopping, quotas, .. } = components;
        let node = components.cluster.as_ref().map(|cluster| cluster.node().clone());
        let catalog = Catalog::open(broker.clone(), config);
        let outbox = Outbox::start(&broker, journal.clone(), quotas.in_flight.clone(), config.publish, has_pending);
        let log = SharedLog::new(broker.clone(), journal.clone(), components.cluster.clone());
        let upgrade = Arc::new(Upgrade::new(log.clone()));
        let persisted = Persisted::new(log.clone(), budget.clone(), config);
        // Configured queues get their labels first, and every counter that an alert may watch starts at 0.
        broker.topology().queues.keys().for_each(|queue| drop(METRICS.queue(broker.name(), queue)));
        let backend = Arc::new(Self {
            catalog,
            outbox: outbox.into(),
            publishes: METRICS.publishes(broker.name()),
            consumers: Consumers::new(
                broker.clone(),
                log.clone(),
                persisted,
                budget.clone(),
                config.limits,
                gate.clone(),
                node,
            ),
            dead_letters: DeadLetters::new(broker.clone(), log.clone(), stopping.clone()),
            cancellations: Cancellations::new(log.clone(), upgrade.clone(), config.publish).into(),
            waits: WaitWatch::new(log.clone(), config).into(),
            owners: Owners::default(),
            upgrade,
            log,
            broker,
        });
        let listener = backend.clone();
        backend.log.listen(Box::new(move |merged| listener.clone().follow(merged).boxed()));
        backend
    }

    /// Acts on what other gateways have done.
    async fn follow(self: Arc<Self>, Merged { facts, leases }: Merged) {
        for status in leases {
            status.progress.lease.inspect(|lease| self.consumers.persisted().merge(status.id, lease));
        }
        let (mut catalog_changes, mut deleted) = (Vec::new(), Vec::new());
        for fact in facts {
            match fact.report {
                Some(Report::CatalogChanged(changes)) => catalog_changes.push(changes),
                Some(Report::QueueDeleted(name)) => {
                    deleted.extend(QueueName::new(&name).map(|name| (name, fact.at.get())))
                }
                _ => {}
            }
        }
        self.catalog.apply(catalog_changes).await;
        for (queue, at) in deleted {
            self.queue_deleted(&queue, at).await;
        }
    }

    pub async fn queue_deleted(&self, queue: &QueueName, at: Timestamp) {
        self.consumers.queue_deleted(queue, at).await;
        if !self.broker.known().queues().contains_key(queue) {
            METRICS.forget_queue(self.broker.name(), queue);
        }
    }

    /// The queues of the config and the catalog, their `dead_letter_queue`s, and those that are being consumed.
    pub fn known_queues(&self) -> BTreeSet<QueueName> {
        let known = self.broker.known();
        let targets = known.dead_letter_queues().keys().filter(|name| !name.is_dead_letters());
        known.queues().keys().chain(targets).cloned().chain(self.consumers.active()).collect()
    }
}
