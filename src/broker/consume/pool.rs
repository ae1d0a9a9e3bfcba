//! Spreads the queues that are being consumed over connections.
//!
//! RabbitMQ closes the whole connection when a quorum queue is deleted during a consume, which ends the leases of every
//! queue on it. So each queue gets its own connection while the budget lasts, and after that the one that has the
//! fewest channels. Names that the broker [cannot quote](crate::broker::wire::unquotable) close a connection more easily, so those
//! queues share one among themselves.

use std::sync::{Arc, Weak};

use tokio::sync::Mutex;

use crate::broker::{
    link::{
        Link,
        connection::{Channel, Connection},
    },
    wire::{error::AmqpError, unquotable::Quoting},
};

/// Connections left for short requests.
const RESERVE_AFTER_UNQUOTABLE: usize = 1;
/// Connections left for short requests, a cached look-up channel, and the unquotable names.
const RESERVE_AFTER_ORDINARY: usize = 3;

pub struct ConsumerPool {
    link: Link,
    /// The lock is held while connecting, so that a burst of new queues cannot overrun the broker's limit.
    extras: Mutex<Extras>,
}

#[derive(Default)]
struct Extras {
    ordinary: Vec<Weak<Connection>>,
    unquotable: Weak<Connection>,
}

impl ConsumerPool {
    pub fn new(link: Link) -> Self {
        Self { link, extras: Mutex::default() }
    }

    /// A channel for consuming `queue`.
    pub async fn open(&self, queue: &str) -> Result<Channel, AmqpError> {
        self.open_on(&self.choose(queue).await?).await
    }

    /// A channel on `connection`, or on the link's own if that one has been retired.
    pub async fn open_on(&self, connection: &Arc<Connection>) -> Result<Channel, AmqpError> {
        match connection.open_channel().await {
            Some(opened) => opened,
            None => self.link.open().await,
        }
    }

    async fn choose(&self, queue: &str) -> Result<Arc<Connection>, AmqpError> {
        let mut extras = self.extras.lock().await;
        let shared = self.link.connection().await?;
        let usable = |connection: &Weak<Connection>| connection.upgrade().filter(|connection| connection.is_usable());
        let connect = |reserve| self.link.budget().connect_if_available(&shared.node, "consume", reserve);
        if Quoting::Queue(queue).is_unquotable() {
            if let Some(connection) = usable(&extras.unquotable) {
                return Ok(connection);
            }
            let connected = connect(RESERVE_AFTER_UNQUOTABLE).await;
            return Ok(connected
                .inspect(|connection| extras.unquotable = Arc::downgrade(connection))
                .unwrap_or(shared));
        }
        extras.ordinary.retain(|connection| usable(connection).is_some());
        if let Some(connection) = connect(RESERVE_AFTER_ORDINARY).await {
            extras.ordinary.push(Arc::downgrade(&connection));
            return Ok(connection);
        }
        // Each channel holds one reference to its connection.
        let connections = extras.ordinary.iter().filter_map(usable).chain([shared.clone()]);
        Ok(connections.min_by_key(Arc::strong_count).unwrap_or(shared))
    }
}
