//! The limit on a gateway's connections to one broker, `brokers.NAME.max_connections`.
//!
//! The three links have one connection each. The others are extra: they keep a request that could close its connection
//! away from other traffic. So when there are none left, or the broker refuses one, the request shares a connection.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    time::{Instant, timeout},
};

use super::{connection::Connection, nodes::Node};
use crate::broker::wire::error::AmqpError;

const LINKS: usize = 3;
/// How long a short request waits for other short requests to give a connection back.
const WAIT_FOR_PERMIT: Duration = Duration::from_secs(5);
/// For how long no lasting extra connection is opened after the broker has refused a connection over its limit.
const PAUSE_AT_LIMIT: Duration = Duration::from_secs(600);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(10);

pub struct ConnectionBudget {
    max_extras: usize,
    permits: Arc<Semaphore>,
    extras: Mutex<Vec<Weak<Connection>>>,
    paused_until: Mutex<Instant>,
}

impl ConnectionBudget {
    pub fn new(max_connections: usize) -> Self {
        let max_extras = max_connections - LINKS;
        Self {
            max_extras,
            permits: Arc::new(Semaphore::new(max_extras)),
            extras: Mutex::default(),
            paused_until: Mutex::new(Instant::now()),
        }
    }

    /// How many more connections there may be.
    pub fn available(&self) -> usize {
        self.permits.available_permits()
    }

    /// Whether routine work may keep an extra connection, and still leave one for short requests.
    pub fn is_ample(&self) -> bool {
        self.max_extras >= 2 && Instant::now() >= *self.paused_until.lock()
    }

    /// A connection that may last long, if that leaves at least `reserve` for other uses.
    pub async fn connect_if_available(&self, node: &Node, purpose: &str, reserve: usize) -> Option<Arc<Connection>> {
        if self.available() <= reserve || Instant::now() < *self.paused_until.lock() {
            return None;
        }
        let connected = self.connect(node, purpose, self.permits.clone().try_acquire_owned().ok()?).await;
        if connected.is_err() {
            // Each failure can take seconds, and other queues are waiting for their channels.
            let mut paused_until = self.paused_until.lock();
            *paused_until = (Instant::now() + PAUSE_AFTER_FAILURE).max(*paused_until);
        }
        connected.ok()
    }

    /// A connection for a short request. `None` if the broker is at its connection limit.
    pub async fn connect_when_available(
        &self,
        node: &Node,
        purpose: &str,
    ) -> Result<Option<Arc<Connection>>, AmqpError> {
        let Ok(Ok(permit)) = timeout(WAIT_FOR_PERMIT, self.permits.clone().acquire_owned()).await else {
            return Err(AmqpError::new("all connections that max_connections allows are busy"));
        };
        match self.connect(node, purpose, permit).await {
            Err(error) if error.is_connection_limit() => Ok(None),
            connected => connected.map(Some),
        }
    }

    async fn connect(
        &self,
        node: &Node,
        purpose: &str,
        permit: OwnedSemaphorePermit,
    ) -> Result<Arc<Connection>, AmqpError> {
        let connection = Connection::connect(node, purpose).await.inspect_err(|error| self.note_failure(error))?;
        self.add(&connection, Some(permit));
        Ok(connection)
    }

    fn add(&self, connection: &Arc<Connection>, permit: Option<OwnedSemaphorePermit>) {
        permit.into_iter().for_each(|permit| connection.hold(permit));
        let mut extras = self.extras.lock();
        extras.retain(|connection| connection.strong_count() > 0);
        extras.push(Arc::downgrade(connection));
    }

    /// Closes one extra connection although it is in use, which ends its leases. A link needs the room more.
    pub async fn close_one(&self) {
        let open = self.extras.lock().iter().filter_map(Weak::upgrade).find(|it| it.is_connected());
        if let Some(connection) = open {
            tracing::warn!("closing a connection that is in use, to make room under the broker's connection limit");
            connection.close().await;
        }
    }

    /// Counts a link's former connection, which stays open while it has channels. The link needs a new connection
    /// whatever the budget says, so with no permit left the count is exceeded until the former one has closed.
    pub fn count_retired(&self, connection: &Arc<Connection>) {
        self.add(connection, self.permits.clone().try_acquire_owned().ok());
    }

    /// Call it when a connection could not be opened. At the broker's limit it retires every extra connection, to
    /// leave room for the links and for the broker's other clients.
    pub fn note_failure(&self, error: &AmqpError) {
        if !error.is_connection_limit() {
            return;
        }
        let now = Instant::now();
        if std::mem::replace(&mut *self.paused_until.lock(), now + PAUSE_AT_LIMIT) <= now {
            tracing::warn!(%error, "the broker refused a connection; queues will share the connections that are open");
        }
        self.extras.lock().iter().filter_map(Weak::upgrade).for_each(|connection| connection.retire());
    }
}
