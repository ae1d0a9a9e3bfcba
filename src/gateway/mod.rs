//! The operations as callers see them. HTTP and gRPC only translate to and from these.

mod consume;
mod dead;
mod publish;
mod topology;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::{task::JoinHandle, time::timeout};
use tokio_util::sync::CancellationToken;

pub use consume::{PullRequest, Pulled, Settle};
pub use dead::{Paging, Removing, Selection};
pub use publish::{PublishOptions, Published, Publishing};
pub use topology::{LIST_NOTE, QueueState, exchange_name, queue_name};

use crate::{
    broker::{Broker, Nodes},
    config::{Config, DEFAULT_BROKER, Limits},
    consume::{Budget, Consumers, DeadLetters},
    delay,
    error::{Code, Error, Result, quoted},
    journal::{Counts, Journal},
    message::duration::show,
    publish::{Admission, Outbox},
};

/// How long handing leases back may take, after the grace period.
const HAND_BACK: Duration = Duration::from_secs(5);

pub struct Gateway {
    limits: Limits,
    journal: Journal,
    admission: Admission,
    backends: BTreeMap<String, Backend>,
    draining: CancellationToken,
}

struct Backend {
    broker: Arc<Broker>,
    outbox: Outbox,
    consumers: Consumers,
    dead_letters: DeadLetters,
    known: Mutex<topology::Known>,
    /// The task that moves due messages.
    mover: Mutex<Option<JoinHandle<()>>>,
}

impl Gateway {
    pub fn start(config: &Config, nodes: BTreeMap<String, Nodes>, journal: Journal, recovered: &Counts) -> Self {
        for (broker, messages) in recovered {
            if nodes.contains_key(broker) {
                tracing::info!(broker, messages, "the journal holds messages; those that are not parked will be sent");
            } else {
                tracing::error!(
                    broker,
                    messages,
                    "the journal holds messages for a broker that is not configured; they are kept"
                );
            }
        }
        let (limits, draining) = (config.limits, CancellationToken::new());
        let (admission, budget) = (Admission::new(limits.in_flight_size), Budget::new(&limits));
        let backend = |(name, nodes): (String, Nodes)| {
            let broker = Arc::new(Broker::start(&name, nodes, config));
            let outbox = Outbox::start(
                &broker,
                journal.clone(),
                admission.clone(),
                config.publish,
                recovered.contains_key(&name),
            );
            let consumers = Consumers::new(broker.clone(), budget.clone(), limits, draining.clone());
            let dead_letters = DeadLetters::new(broker.clone(), draining.clone());
            let known = Mutex::new(topology::Known::new(broker.topology()));
            let mover = Mutex::new(Some(delay::spawn(broker.clone(), config.publish, draining.clone())));
            (name, Backend { broker, outbox, consumers, dead_letters, known, mover })
        };
        Self { backends: nodes.into_iter().map(backend).collect(), limits, journal, admission, draining }
    }

    pub fn limits(&self) -> &Limits {
        &self.limits
    }

    /// Ends when the gateway stops admitting.
    pub async fn draining(&self) {
        self.draining.cancelled().await;
    }

    /// Ready means started and not draining. With a broker named, it also means that its links and topology are up.
    pub fn ready(&self, broker: Option<&str>) -> Result<()> {
        self.admitting()?;
        broker.map_or(Ok(()), |name| self.backend(name)?.broker.check())
    }

    /// The ordered shutdown. Settling goes on until the leases are handed back.
    pub async fn shut_down(&self, grace: Duration) {
        self.draining.cancel();
        let outboxes = || self.backends.values().map(|backend| &backend.outbox);
        let in_flight = async {
            join_all(outboxes().map(Outbox::drain)).await;
            // What was still being journalled then has been sent since.
            self.admission.idle().await;
            join_all(outboxes().map(Outbox::drain)).await;
        };
        if timeout(grace, in_flight).await.is_err() {
            tracing::warn!("the grace period is over; unconfirmed messages stay in the journal");
        }
        join_all(outboxes().map(Outbox::stop)).await;
        self.journal.close().await;
        let _ = timeout(HAND_BACK, join_all(self.backends.values().map(Backend::hand_back))).await;
        join_all(self.backends.values().map(|backend| backend.broker.close())).await;
    }

    fn admitting(&self) -> Result<()> {
        if self.draining.is_cancelled() { Err(Error::shutting_down()) } else { Ok(()) }
    }

    /// An empty name means the default broker.
    fn backend(&self, name: &str) -> Result<&Backend> {
        let name = if name.is_empty() { DEFAULT_BROKER } else { name };
        self.backends.get(name).ok_or_else(|| {
            let known: Vec<&String> = self.backends.keys().collect();
            Error::invalid(format!("broker: there is none named {}; the gateway has {known:?}", quoted(name)))
        })
    }

    /// Asking for too many is a wrong field, not a request that is too large.
    fn check_max(&self, max: usize) -> Result<()> {
        self.check_count("max", max).map_err(|error| Error::invalid(error.detail))
    }

    fn check_count(&self, field: &str, count: usize) -> Result<()> {
        match count {
            0 => Err(Error::invalid(format!("{field}: give at least 1"))),
            _ if count > self.limits.batch => Err(Code::TooLarge
                .with(format!("{field}: {count} items; the limit is {} (limits.batch)", self.limits.batch))),
            _ => Ok(()),
        }
    }
}

impl Backend {
    async fn hand_back(&self) {
        let mover = self.mover.lock().take();
        tokio::join!(self.consumers.close(), self.dead_letters.close(), join_all(mover));
    }
}

fn at_most(field: &str, asked: Duration, limit: Duration) -> Result<Duration> {
    if asked > limit {
        return Err(Error::invalid(format!(
            "{field}: {} is above the limit of {} (limits.{field})",
            show(asked),
            show(limit)
        )));
    }
    Ok(asked)
}
