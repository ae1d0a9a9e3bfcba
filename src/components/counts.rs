//! Counts a queue's ready messages, with those that the broker does not count because a replica holds them.

use std::collections::BTreeMap;

use jiff::Timestamp;

use super::Backend;
use crate::{
    broker::Depth,
    cluster::{PROMPT, Relay, call},
    consume::WindowStatus,
    error::Result,
    message::QueueName,
};

call! { CountScanned { broker: String } -> BTreeMap<QueueName, usize>, Control, |_| PROMPT }

impl Backend {
    /// What this replica has fetched ahead counts as ready, and so does what waits in the window of an ordered queue.
    pub async fn count(&self, relay: &Relay, name: &QueueName) -> Result<(Depth, Option<WindowStatus>)> {
        let began = Timestamp::now();
        let is_ordered = self.broker.known().is_ordered(name);
        let scanned = self.dead_letters.scanned(name);
        let mut depth = self.broker.manager().depth(name).await?;
        depth.ready = depth.ready.max(scanned).max(self.dead_letters.scanned(name));
        let window = if is_ordered { self.window(relay, name).await } else { None };
        let held = match &window {
            Some(window) => window.waiting,
            None => self.consumers.holding(name).await.buffered,
        };
        // An owner that does not answer may hold any number.
        if !is_ordered || window.is_some() || depth.consumers == 0 {
            self.consumers.ages().counted(name, depth.ready + held, began);
        }
        Ok((Depth { ready: depth.ready + held, ..depth }, window))
    }

    /// How many messages each dead-letter queue has that another replica is looking through.
    pub async fn scanned_elsewhere(&self, relay: &Relay) -> BTreeMap<QueueName, usize> {
        let answers = relay.ask_answering(&CountScanned { broker: String::from(&**self.broker.name()) }).await;
        answers.partial().into_iter().flatten().collect()
    }
}
