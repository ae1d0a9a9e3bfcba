//! A supervised connection: it reconnects to the [selected node](self::selection) or another, and hands out channels.

pub mod budget;
pub mod connection;
pub mod nodes;
pub mod ping;
pub mod selection;

use std::{
    pin::pin,
    sync::{Arc, Weak},
    time::Duration,
};

use backon::{BackoffBuilder, ExponentialBuilder};
use futures_util::{StreamExt, future::BoxFuture};
use lapin::Event;
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, watch},
    task::JoinHandle,
    time::{Instant, sleep, timeout},
};
use tracing::Instrument;

use self::{
    budget::ConnectionBudget,
    connection::{Channel, Connection},
    nodes::Node,
    selection::NodeSelection,
};
use super::wire::error::{AmqpError, CALL_TIMEOUT};
use crate::telemetry::spawn_vital;

const CHECK_EVERY: Duration = Duration::from_millis(250);
/// At the broker's connection limit, the gateway's other connections get this many attempts' time to fall idle.
const REFUSALS_BEFORE_CLOSING: usize = 5;
/// How long a request waits for a link's very first attempt.
const FIRST_ATTEMPT: Duration = Duration::from_secs(5);
const ELECTION_TIME: Duration = Duration::from_secs(30);
/// Longer than the pause between two attempts to connect.
const RECONNECT_WAIT: Duration = Duration::from_millis(2500);

#[derive(Clone, Debug, PartialEq)]
pub enum LinkState {
    Starting,
    Up,
    /// A memory or disk alarm: the broker has stopped reading.
    Blocked,
    Down(String),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Publish,
    Consume,
    Manage,
}

/// Runs each time a link has connected, and must succeed before the link counts as up.
pub type Prepare = Box<dyn Fn() -> BoxFuture<'static, Result<(), AmqpError>> + Send + Sync>;

#[derive(Clone)]
pub struct Link(Arc<Shared>);

struct Shared {
    state: watch::Sender<LinkState>,
    /// Where new channels open. `None` while the link is down or between connections.
    current: watch::Sender<Option<Arc<Connection>>>,
    /// The same, but from the moment of connecting, while the link is still being prepared.
    latest: watch::Sender<Option<Arc<Connection>>>,
    /// Tells the supervisor that the current connection has been retired or lost.
    unusable: Notify,
    /// When it last came up after having been down.
    recovered_at: Mutex<Option<Instant>>,
    budget: Arc<ConnectionBudget>,
    supervisor: Mutex<Option<JoinHandle<()>>>,
}

struct Supervisor {
    shared: Arc<Shared>,
    selection: Arc<NodeSelection>,
    role: Role,
    prepare: Option<Prepare>,
    /// The attempts that have failed since the link was last up.
    failures: usize,
    /// Every connection that still has channels.
    connections: Vec<Weak<Connection>>,
}

impl LinkState {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Starting => "starting",
            Self::Up => "up",
            Self::Blocked => "blocked",
            Self::Down(_) => "down",
        }
    }

    pub fn trouble(&self) -> Option<String> {
        match self {
            Self::Up => None,
            Self::Starting => Some("still connecting".into()),
            Self::Blocked => Some("a memory or disk alarm is blocking publishes".into()),
            Self::Down(cause) => Some(cause.clone()),
        }
    }
}

impl Link {
    pub fn spawn(
        broker: &str,
        role: Role,
        selection: Arc<NodeSelection>,
        budget: Arc<ConnectionBudget>,
        prepare: Option<Prepare>,
    ) -> Self {
        let shared = Arc::new(Shared {
            state: watch::Sender::new(LinkState::Starting),
            current: watch::Sender::new(None),
            latest: watch::Sender::new(None),
            unusable: Notify::new(),
            recovered_at: Mutex::default(),
            budget,
            supervisor: Mutex::default(),
        });
        let supervisor =
            Supervisor { shared: shared.clone(), selection, role, prepare, failures: 0, connections: Vec::new() };
        let span = tracing::error_span!("link", broker, role = role.name());
        *shared.supervisor.lock() = Some(spawn_vital(supervisor.run().instrument(span)));
        Self(shared)
    }

    pub fn state(&self) -> LinkState {
        self.0.state.borrow().clone()
    }

    pub fn watch(&self) -> watch::Receiver<LinkState> {
        self.0.state.subscribe()
    }

    pub fn budget(&self) -> &ConnectionBudget {
        &self.0.budget
    }

    /// The current connection. It waits for a replacement, but fails at once while the link is down or blocked.
    pub async fn connection(&self) -> Result<Arc<Connection>, AmqpError> {
        let (mut state, mut current) = (self.watch(), self.0.current.subscribe());
        let _ = timeout(FIRST_ATTEMPT, state.wait_for(|state| *state != LinkState::Starting)).await;
        loop {
            if let Some(cause) = state.borrow_and_update().trouble() {
                return Err(AmqpError::new(cause));
            }
            match current.borrow_and_update().clone() {
                Some(connection) if connection.is_usable() => return Ok(connection),
                Some(_) => self.0.unusable.notify_one(),
                None => {}
            }
            let changed = async {
                tokio::select! { _ = state.changed() => {}, _ = current.changed() => {} }
            };
            timeout(CALL_TIMEOUT, changed).await.map_err(|_| AmqpError::new("still connecting"))?;
        }
    }

    /// Whether the link was down so recently that queues may still be electing leaders.
    pub fn may_be_in_election(&self) -> bool {
        self.0.recovered_at.lock().is_some_and(|at| at.elapsed() < ELECTION_TIME)
    }

    pub fn latest_connection(&self) -> Option<Arc<Connection>> {
        self.0.latest.borrow().clone()
    }

    /// The current connection, even if it is blocked or the link is not up yet. It waits a little for one.
    pub async fn early_connection(&self) -> Result<Arc<Connection>, AmqpError> {
        if self.latest_connection().is_some_and(|connection| !connection.is_usable()) {
            self.0.unusable.notify_one();
        }
        let mut latest = self.0.latest.subscribe();
        let usable = latest.wait_for(|latest| latest.as_ref().is_some_and(|connection| connection.is_usable()));
        let found = timeout(RECONNECT_WAIT, usable).await.ok().and_then(|found| found.ok()?.clone());
        found.ok_or_else(|| AmqpError::new(self.state().trouble().unwrap_or_else(|| "still connecting".into())))
    }

    pub async fn open(&self) -> Result<Channel, AmqpError> {
        loop {
            if let Some(opened) = self.connection().await?.open_channel().await {
                return opened;
            }
        }
    }

    /// A channel with a connection to itself, for a short request that could close its connection. `None` if the
    /// broker is at its connection limit.
    pub async fn open_isolated(&self, purpose: &str) -> Result<Option<Channel>, AmqpError> {
        let node = self.connection().await?.node.clone();
        match self.0.budget.connect_when_available(&node, purpose).await? {
            Some(connection) => connection.first_channel().await.map(Some),
            None => Ok(None),
        }
    }

    pub async fn close(&self) {
        if let Some(supervisor) = self.0.supervisor.lock().take() {
            supervisor.abort();
        }
        self.0.state.send_replace(LinkState::Down("the gateway is shutting down".into()));
        self.0.current.send_replace(None);
        if let Some(connection) = self.0.latest.send_replace(None) {
            connection.close().await;
        }
    }
}

impl Role {
    pub fn name(self) -> &'static str {
        match self {
            Self::Publish => "publish",
            Self::Consume => "consume",
            Self::Manage => "manage",
        }
    }
}

async fn until_unusable(connection: &Connection) {
    while connection.is_usable() {
        sleep(CHECK_EVERY).await;
    }
}

impl Supervisor {
    async fn run(mut self) {
        let backoff = ExponentialBuilder::new()
            .with_min_delay(Duration::from_millis(50))
            .with_max_delay(Duration::from_secs(1))
            .with_jitter()
            .without_max_times();
        let mut pauses = backoff.build();
        loop {
            if let Some(connection) = self.connect().await {
                self.shared.latest.send_replace(Some(connection.clone()));
                let lost = self.use_connection(&connection).await;
                self.shared.latest.send_replace(None);
                if self.failures == 0 {
                    pauses = backoff.build();
                }
                match lost {
                    Some(error) => self.fail(&connection.node, &error, true).await,
                    None => self.shared.budget.count_retired(&connection),
                }
            }
            if self.failures > 0 {
                sleep(pauses.next().unwrap_or_default()).await;
            }
        }
    }

    /// Tries the selected node, and then each of the others. The one that answers is selected for all links.
    async fn connect(&mut self) -> Option<Arc<Connection>> {
        let nodes = self.selection.in_turn();
        for (index, node) in nodes.iter().enumerate() {
            match Connection::connect(node, self.role.name()).await {
                Ok(connection) => return self.selection.select(&nodes[0], node).then_some(connection),
                Err(error) => self.fail(node, &error, index + 1 == nodes.len()).await,
            }
        }
        None
    }

    /// While nodes remain untried, a link that has never been up is still starting.
    async fn fail(&mut self, node: &Node, error: &AmqpError, is_last_node: bool) {
        self.shared.budget.note_failure(error);
        if error.is_connection_limit() && self.failures >= REFUSALS_BEFORE_CLOSING {
            self.shared.budget.close_one().await;
        }
        self.failures += 1;
        if is_last_node || *self.shared.state.borrow() != LinkState::Starting {
            self.set(LinkState::Down(format!("no connection to {}: {error}", node.address())));
        }
    }

    /// Prepares the link unless it is up. Returns when that fails or the connection is lost, with the cause, or when
    /// the connection is retired.
    async fn use_connection(&mut self, connection: &Arc<Connection>) -> Option<AmqpError> {
        if matches!(*self.shared.state.borrow(), LinkState::Starting | LinkState::Down(_)) {
            if let Some(prepare) = &self.prepare {
                tokio::select! {
                    prepared = prepare() => if let Err(error) = prepared {
                        return Some(error);
                    },
                    // Preparing waits for pings on this connection.
                    () = until_unusable(connection) => return Some(AmqpError::new("the connection was lost")),
                }
            }
            tracing::info!(node = connection.node.address(), "connected");
        }
        self.failures = 0;
        self.connections.push(Arc::downgrade(connection));
        self.shared.current.send_replace(Some(connection.clone()));
        let lost = self.watch_over(connection).await;
        self.shared.current.send_replace(None);
        lost
    }

    /// Returns when the connection is lost, with the cause, or retired.
    async fn watch_over(&mut self, connection: &Connection) -> Option<AmqpError> {
        let mut events = pin!(connection.amqp.events_listener());
        let mut cause = AmqpError::new("the connection was lost");
        loop {
            if !connection.is_usable() {
                // Only a stuck queue makes a healthy node stop answering, and only on a connection that publishes.
                let is_node_silent = connection.is_unresponsive() && self.role != Role::Publish;
                return (!connection.is_connected() || is_node_silent).then_some(cause);
            }
            self.connections.retain(|connection| connection.strong_count() > 0);
            let mut statuses = self.connections.iter().filter_map(Weak::upgrade).map(|it| it.amqp.status().clone());
            let blocked = statuses.any(|status| status.connected() && status.blocked());
            self.set(if blocked { LinkState::Blocked } else { LinkState::Up });

            tokio::select! {
                biased;
                Some(event) = events.next() => if let Event::Error(error) = event {
                    cause = Some(AmqpError::from(error)).filter(|error| !error.closed_channel()).unwrap_or(cause);
                },
                () = self.shared.unusable.notified() => {}
                () = sleep(CHECK_EVERY) => {}
            }
        }
    }

    fn set(&self, state: LinkState) {
        let before = self.shared.state.borrow().clone();
        match (&before, &state) {
            _ if before == state => return,
            (LinkState::Down(_), LinkState::Down(cause)) => tracing::debug!(cause, "still down"),
            (_, LinkState::Down(cause)) => tracing::warn!(cause, "the link is down; reconnecting"),
            (_, LinkState::Blocked) => {
                tracing::warn!("the broker has a memory or disk alarm; publishes wait in the journal")
            }
            (LinkState::Blocked, _) => tracing::info!("the broker's alarm has cleared"),
            _ => {}
        }
        if matches!(before, LinkState::Down(_)) {
            *self.shared.recovered_at.lock() = Some(Instant::now());
        }
        self.shared.state.send_replace(state);
    }
}
