//! Learns that the broker has dropped a message from a listeners' queue, as a policy's length limit or TTL makes it do.
//!
//! Those queues all dead-letter to one more, of which only the arrivals matter. A policy can trim that one too, so an
//! arrival counts for every listener.

use std::sync::Arc;

use jiff::Timestamp;
use tokio::{sync::watch, time::interval};

use super::CHECK_EVERY;
use crate::{
    broker::{Broker, TemporaryQueue},
    error::{Code, Result},
    message::{MessageId, QueueName},
    telemetry::spawn_vital,
};

/// Its queue goes with the last clone.
#[derive(Clone)]
pub struct Losses {
    pub queue: QueueName,
    arrivals: watch::Receiver<()>,
}

impl Losses {
    pub async fn open(broker: Arc<Broker>) -> Result<Self> {
        let name = QueueName::missed(MessageId::new(Timestamp::now()));
        let queue = TemporaryQueue::open(&broker, name.clone(), QueueName::probe()).await?;
        let (sender, arrivals) = watch::channel(());
        spawn_vital(async move { _ = read(&broker, queue, sender).await });
        Ok(Self { queue: name, arrivals })
    }

    /// Another, which has seen all the losses so far. `None` if its queue is lost.
    pub fn share(&self) -> Option<Self> {
        let mut shared = self.clone();
        shared.arrivals.mark_unchanged();
        shared.arrivals.has_changed().is_ok().then_some(shared)
    }

    /// Returns at the next loss. It fails once losses would go unseen. Safe to cancel.
    pub async fn next(&mut self) -> Result<()> {
        self.arrivals.changed().await.map_err(|_| Code::BrokerUnavailable.with("the gateway's own queue was lost"))
    }
}

async fn read(broker: &Broker, mut queue: TemporaryQueue, arrivals: watch::Sender<()>) -> Result<()> {
    let mut checks = interval(CHECK_EVERY);
    loop {
        let has_arrivals = tokio::select! {
            deliveries = queue.next() => queue.ack(&deliveries?).await.map(|()| true)?,
            _ = checks.tick() => !queue.follow_link(broker).await?.is_empty(),
            () = arrivals.closed() => return Ok(()),
        };
        arrivals.send_if_modified(|()| has_arrivals);
    }
}
