//! The links to RabbitMQ, and the only code that knows lapin.

mod confirms;
mod connect;
mod delivery;
mod fields;
mod inlet;
mod link;
mod outgoing;
mod publisher;
mod topology;

use std::{sync::Arc, time::Duration};

use tokio::sync::watch;

pub use connect::Nodes;
pub use delivery::{Delivery, Received};
pub use inlet::Inlet;
pub use link::LinkState;
pub use outgoing::Outgoing;
pub use publisher::{Outcome, Publisher};

use self::{
    inlet::Terms,
    link::{Link, Role},
};
use crate::{
    config::{self, Topology},
    error::{Code, Result},
    message::QueueName,
};

/// One cluster or vhost. Publishing and consuming have a connection each, because an alarm stops every write on a
/// connection that publishes, acks included.
pub struct Broker {
    name: Arc<str>,
    topology: Arc<Topology>,
    publishing: Link,
    consuming: Link,
    publisher: Publisher,
    consumer_timeout: Duration,
}

impl Broker {
    /// Returns at once; the links connect in the background, for as long as it takes.
    pub fn start(name: &str, nodes: Nodes, config: &config::Config) -> Self {
        let topology = Arc::new(config.topology(name));
        let link = |role| Link::spawn(name, role, nodes.clone(), topology.clone());
        let publishing = link(Role::Publish);
        Self {
            name: name.into(),
            consuming: link(Role::Consume),
            publisher: Publisher::spawn(publishing.clone(), &config.publish),
            consumer_timeout: config.brokers[name].consumer_timeout,
            publishing,
            topology,
        }
    }

    pub fn name(&self) -> &Arc<str> {
        &self.name
    }

    pub fn topology(&self) -> &Topology {
        &self.topology
    }

    pub fn publisher(&self) -> &Publisher {
        &self.publisher
    }

    pub fn publishing(&self) -> watch::Receiver<LinkState> {
        self.publishing.watch()
    }

    /// Opens a channel for consuming `queue`.
    pub async fn inlet(&self, queue: &QueueName) -> Result<Inlet> {
        let in_conflict = self.publishing.conflicts().iter().any(|conflict| conflict.starts_with(&queue.to_string()));
        let declared = self.topology.queues.get(queue).filter(|queue| queue.declare && !in_conflict);
        let terms =
            Terms { own_timeout: declared.map(topology::consumer_timeout), broker_timeout: self.consumer_timeout };
        Inlet::open(self.consuming.clone(), self.name.clone(), queue.clone(), terms).await
    }

    /// Whether both links are up, with the configured topology in place.
    pub fn check(&self) -> Result<()> {
        let down = [&self.publishing, &self.consuming].into_iter().find_map(|link| link.state().trouble());
        let conflicts = self.publishing.conflicts();
        match down.or_else(|| (!conflicts.is_empty()).then(|| conflicts.join("; "))) {
            Some(cause) => Err(Code::BrokerUnavailable.with(format!("broker {:?}: {cause}", self.name))),
            None => Ok(()),
        }
    }

    pub async fn close(&self) {
        tokio::join!(self.publishing.close(), self.consuming.close());
    }
}
