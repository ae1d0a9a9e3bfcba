//! Finds out whether the cluster has lost the node that a channel was on.
//!
//! A node that is in touch with the others tells each queue of a requeue, and of a channel that has closed. One that has
//! died or is cut off tells them nothing.

use std::{sync::Arc, time::Duration};

use tokio::time::{Instant, sleep};

use crate::broker::{
    Broker, ConsumerChannel,
    failover::{Trial, try_node},
};

const CHECK_EVERY: Duration = Duration::from_millis(250);
/// A cut-off node is left well within this time. Later news of a node says little about what it did so long before.
const LONGEST_DOUBT: Duration = Duration::from_secs(60);
/// How long the gateway may take to notice a channel that has gone with its connection.
const NOTICING: Duration = Duration::from_secs(5);

impl Broker {
    /// Whether the gateway has another node to go to.
    pub fn has_several_nodes(&self) -> bool {
        self.nodes.0.len() > 1
    }

    /// Whether the channel's node may have failed to pass on what has happened on the channel so far. It waits until a
    /// later ping is confirmed through that node, or the gateway has gone to another. With neither, it ends as false.
    pub fn is_node_lost(self: &Arc<Self>, channel: &ConsumerChannel) -> impl Future<Output = bool> + use<> {
        let (broker, node, since) = (self.clone(), channel.node().clone(), Instant::now());
        async move {
            loop {
                // Read first, because a ping that is confirmed after a move went through the next node.
                let is_confirmed = broker.failover.has_confirmed_since(since);
                if node.is_left() {
                    let has_stopped_cleanly =
                        || node.forced_close_at().is_some_and(|at| at + NOTICING >= since.into_std());
                    // All the queues that were in use ask about that node at once.
                    let is_silent = async { try_node(&node).await == Trial::Silent };
                    return broker.silent_nodes.get(&node.address(), since, is_silent).await && !has_stopped_cleanly();
                }
                if is_confirmed || since.elapsed() >= LONGEST_DOUBT {
                    return false;
                }
                sleep(CHECK_EVERY).await;
            }
        }
    }
}
