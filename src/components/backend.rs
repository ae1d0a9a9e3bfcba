//! One broker, with everything that publishes to it and consumes from it.

use std::{collections::BTreeSet, sync::Arc};

use futures_util::{FutureExt, future::OptionFuture};

use super::{Components, occurrences::Occurrences, purge, pushes::Pushes};
use crate::{
    broadcast::Broadcasts,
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
    request::Replies,
    telemetry::metrics::{METRICS, PublishCounters},
};

pub struct Backend {
    pub broker: Arc<Broker>,
    pub catalog: Arc<Catalog>,
    pub outbox: Arc<Outbox>,
    pub publishes: PublishCounters,
    pub consumers: Consumers,
    pub replies: Arc<Replies>,
    pub broadcasts: Arc<Broadcasts>,
    pub dead_letters: DeadLetters,
    pub cancellations: Arc<Cancellations>,
    pub log: Arc<SharedLog>,
    pub waits: Arc<WaitWatch>,
    pub upgrade: Arc<Upgrade>,
    pub owners: Owners,
    pub pushes: Pushes,
    pub occurrences: Occurrences,
    pub(super) sweeping: tokio::sync::Mutex<()>,
}

impl Backend {
    /// `has_pending` says whether the journal already holds messages to send to this broker.
    pub(super) fn new(broker: Arc<Broker>, components: &Components, config: &Config, has_pending: bool) -> Arc<Self> {
        let Components { journal, budget, gate, stopping, quotas, .. } = components;
        let catalog = Catalog::open(broker.clone(), config);
        let outbox = Outbox::start(&broker, journal.clone(), quotas.in_flight.clone(), config.publish, has_pending);
        let log = SharedLog::new(broker.clone(), journal.clone(), components.cluster.clone());
        let upgrade = Arc::new(Upgrade::new(log.clone()));
        let persisted = Persisted::new(log.clone(), budget.clone(), config);
        // Configured queues get their labels first, and every counter that an alert may watch starts at 0.
        broker.topology().queues.keys().for_each(|queue| drop(METRICS.queue(broker.name(), queue)));
        METRICS.occurrences(broker.name());
        let consumers = Consumers::new(
            broker.clone(),
            log.clone(),
            persisted,
            budget.clone(),
            config.limits,
            gate.clone(),
            components.relay(),
        );
        let reader = Arc::downgrade(&log);
        broker.hear_of_epochs_by(Box::new(move || {
            let log = reader.upgrade();
            async move { OptionFuture::from(log.as_deref().map(SharedLog::has_read_latest)).await == Some(true) }
                .boxed()
        }));
        let clear_way = purge::clear_way(broker.name().clone(), consumers.clone(), components.relay());
        let backend = Arc::new(Self {
            catalog,
            outbox: outbox.into(),
            publishes: METRICS.publishes(broker.name()),
            dead_letters: DeadLetters::new(broker.clone(), log.clone(), clear_way, stopping.clone()),
            cancellations: Cancellations::new(log.clone(), upgrade.clone(), config.publish).into(),
            waits: WaitWatch::new(log.clone(), config).into(),
            owners: Owners::default(),
            pushes: Pushes::default(),
            occurrences: Occurrences::default(),
            broadcasts: Broadcasts::new(broker.clone(), config.brokers[&**broker.name()].check_interval),
            replies: Replies::new(broker.clone(), quotas.memory.clone()),
            sweeping: tokio::sync::Mutex::default(),
            consumers,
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
        let mut catalog_changes = Vec::new();
        for fact in facts {
            match fact.report {
                Some(Report::CatalogChanged(changes)) => catalog_changes.push(changes),
                Some(Report::SettledLate(settlement)) => _ = self.consumers.late().add(settlement, fact.at),
                _ => self.occurrences.hear(fact),
            }
        }
        self.catalog.apply(catalog_changes).await;
    }

    /// The queues of the config and the catalog, those that have or left dead letters, and those that are being consumed.
    pub fn known_queues(&self) -> BTreeSet<QueueName> {
        let known = self.broker.known();
        let holders = known.dead_letter_queues().keys().chain(known.former_holders().values().flatten());
        let with_letters = holders.filter(|name| !name.is_dead_letters()).chain(known.former_holders().keys());
        known.queues().keys().chain(with_letters).cloned().chain(self.consumers.active()).collect()
    }
}
