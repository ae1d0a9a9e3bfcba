//! Moves the gateway off a node that is cut off from the majority of its cluster.
//!
//! Such a node still answers heartbeats and opens channels, but no quorum queue confirms through it. So the gateway keeps
//! pinging one. A ping can also be late behind a busy connection, or while that queue elects a leader, and a move ends
//! every lease that is not persisted. So the gateway moves only if a new connection to its node gets no confirm either,
//! both before and after another node has given one.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};

use super::{
    Manager,
    admin::topology,
    link::{
        connection::Connection,
        nodes::Node,
        ping::{Pinged, Pinger, ping_on, unless_blocked},
        selection::NodeSelection,
    },
    wire::error::AmqpError,
};
use crate::message::QueueName;

const PING_EVERY: Duration = Duration::from_secs(2);
const PING_TIMEOUT: Duration = Duration::from_secs(3);
const RETRY_PAUSE: Duration = Duration::from_secs(1);
/// A refusal, as at the vhost's limit of queues, says nothing about the node. Each leaves an error in the broker's log.
const PAUSE_AFTER_REFUSAL: Duration = Duration::from_secs(60);
/// How long a move is reported, so that an alert about it outlasts a scrape interval.
const REPORT_MOVE_FOR: Duration = Duration::from_secs(60);

#[derive(PartialEq)]
pub enum Trial {
    Confirmed,
    Silent,
    /// As at the broker's limit of connections, or during an alarm. That says nothing about the node's place in its cluster.
    Refused,
}

pub struct Failover {
    selection: Arc<NodeSelection>,
    pinger: Arc<Pinger>,
    manager: Arc<Manager>,
    /// The selected node, while nothing is confirmed through it.
    silent: Mutex<Option<Node>>,
    last_move: Mutex<Option<(Instant, String)>>,
    /// When the latest ping was sent that the broker has confirmed.
    last_confirmed: Mutex<Option<Instant>>,
}

impl Failover {
    pub fn new(selection: Arc<NodeSelection>, pinger: Arc<Pinger>, manager: Arc<Manager>) -> Self {
        let (silent, last_move, last_confirmed) = Default::default();
        Self { selection, pinger, manager, silent, last_move, last_confirmed }
    }

    /// Whether a ping that was sent after `time` has been confirmed.
    pub fn has_confirmed_since(&self, time: Instant) -> bool {
        *self.last_confirmed.lock() >= Some(time)
    }

    /// What is wrong with the selected node.
    pub fn trouble(&self) -> Option<String> {
        let address = self.silent.lock().as_ref().filter(|node| !node.is_left())?.address();
        let queue = QueueName::ping();
        Some(format!("{address} confirms nothing to the quorum {queue}; it may be cut off from its cluster"))
    }

    /// The trouble, and any recent move.
    pub fn findings(&self) -> Vec<String> {
        let recent_move = self.last_move.lock().clone().filter(|(at, _)| at.elapsed() < REPORT_MOVE_FOR);
        self.trouble().into_iter().chain(recent_move.map(|(_, text)| text)).collect()
    }

    pub async fn run(&self) {
        loop {
            let investigate = async {
                sleep(PING_TIMEOUT).await;
                self.investigate().await;
            };
            tokio::select! {
                pause = self.ping_until_answered() => {
                    *self.silent.lock() = None;
                    sleep(pause).await;
                }
                () = investigate => {}
            }
        }
    }

    /// Returns the pause before the next ping. It also returns when there is no connection, which the links report.
    async fn ping_until_answered(&self) -> Duration {
        loop {
            let sent_at = Instant::now();
            let failure = match self.pinger.ping(&QueueName::ping(), "").await {
                Ok(Pinged::Blocked) => return PING_EVERY,
                Ok(Pinged::Confirmed) => {
                    *self.last_confirmed.lock() = Some(sent_at);
                    return PING_EVERY;
                }
                Ok(Pinged::Returned) => match self.manager.run(&topology::ping_declaration()).await {
                    Ok(()) => return PING_EVERY,
                    Err(error) => error,
                },
                Err(error) if error.is_connection_lost() => return PING_EVERY,
                Err(error) => error,
            };
            if failure.is_refusal() {
                tracing::warn!(error = %failure, "cannot check whether the broker's node is cut off from its cluster");
                return PAUSE_AFTER_REFUSAL;
            }
            sleep(RETRY_PAUSE).await;
        }
    }

    async fn investigate(&self) {
        let nodes = self.selection.in_turn();
        let selected = &nodes[0];
        let is_silent = try_node(selected).await == Trial::Silent;
        *self.silent.lock() = is_silent.then(|| selected.clone());
        for other in nodes[1..].iter().filter(|_| is_silent) {
            if try_node(other).await == Trial::Confirmed {
                if try_node(selected).await == Trial::Silent && self.selection.select(selected, other) {
                    self.abandon(selected, other);
                }
                return;
            }
        }
    }

    fn abandon(&self, from: &Node, to: &Node) {
        let (from_address, to_address) = (from.address(), to.address());
        tracing::warn!(from = from_address, to = to_address, "the broker's node confirms nothing; moving to another");
        from.sever();
        let text = format!("{from_address} confirmed nothing while {to_address} did, so the gateway has moved there");
        *self.last_move.lock() = Some((Instant::now(), text));
    }
}

/// Sends a ping on a new connection to `node`. That connection is outside the budget, which requests that
/// hang on a silent node may have used up.
pub async fn try_node(node: &Node) -> Trial {
    let node = node.anew();
    let trial = async {
        let connection = Connection::connect(&node, "node check").await?;
        let channel = connection.first_channel().await?.confirming().await?;
        let queue = QueueName::ping();
        let Some(pinged) = unless_blocked(&connection, ping_on(&channel, &queue, "")).await else { return Ok(None) };
        if pinged? == Pinged::Returned {
            topology::ping_declaration().run(&channel).await?;
        }
        Ok::<_, AmqpError>(Some(connection))
    };
    let outcome = match timeout(PING_TIMEOUT, trial).await {
        Ok(Ok(None)) => Trial::Refused,
        Ok(Ok(Some(connection))) => {
            connection.close().await;
            Trial::Confirmed
        }
        Ok(Err(error)) if error.is_refusal() => Trial::Refused,
        _ => Trial::Silent,
    };
    node.sever();
    outcome
}
