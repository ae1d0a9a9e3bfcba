//! Puts back the messages that a lost broker node strands.
//!
//! When a node dies or is cut off, a quorum queue takes back only the deliveries of its live consumers. Most of the
//! gateway's are cancelled, so their messages would stay unacked until the node returned or was removed. The gateway still
//! has those messages in memory, and publishes a copy of each. The originals are duplicates if they ever come back.

use std::{
    sync::Arc,
    task::{Context, Poll},
};

use futures_util::{FutureExt, StreamExt, future::BoxFuture, stream::FuturesUnordered};

use super::budget::Budget;
use crate::{
    broker::{Broker, ConsumerChannel, Delivery, Outcome},
    forward::{Forwarder, OnFailure},
    message::QueueName,
    quota::Permit,
};

type Kept = (Arc<Delivery>, Permit);

/// The messages of one queue that may be stranded.
pub struct Stranded {
    broker: Arc<Broker>,
    queue: QueueName,
    budget: Budget,
    /// Each ends with its messages if their node is lost, and otherwise with none.
    in_doubt: FuturesUnordered<BoxFuture<'static, Vec<Kept>>>,
    copies: Forwarder<Kept>,
}

impl Stranded {
    pub fn new(broker: Arc<Broker>, queue: QueueName, budget: Budget) -> Self {
        let copies = Forwarder::new(broker.clone(), OnFailure::RetryOrWait);
        Self { broker, queue, budget, in_doubt: FuturesUnordered::new(), copies }
    }

    pub fn is_empty(&self) -> bool {
        self.in_doubt.is_empty() && self.copies.is_empty()
    }

    /// Keeps deliveries that have just been given back on `channel`, until it is known what became of its node.
    pub fn keep(&mut self, deliveries: Vec<Arc<Delivery>>, channel: &ConsumerChannel) {
        if !self.broker.has_several_nodes() {
            return;
        }
        let (count, is_node_lost, queue) = (deliveries.len(), self.broker.is_node_lost(channel), self.queue.clone());
        let charge = |it: Arc<Delivery>| self.budget.charge_stranded(it.weight()).map(|permit| (it, permit));
        let kept: Vec<Kept> = deliveries.into_iter().filter_map(charge).collect();
        if kept.is_empty() {
            return;
        }
        let decided = async move {
            if !is_node_lost.await {
                return Vec::new();
            }
            let (queue, copied, not_copied) = (&*queue, kept.len(), count - kept.len());
            tracing::warn!(queue, copied, not_copied, "a lost broker node has stranded messages; publishing copies");
            kept
        };
        self.in_doubt.push(decided.boxed());
    }

    /// For a queue that was purged or deleted.
    pub fn clear(&mut self) {
        self.in_doubt.clear();
        self.copies.clear();
    }

    /// Does the work that is due.
    pub fn poll(&mut self, context: &mut Context<'_>) {
        while let Poll::Ready(Some(stranded)) = self.in_doubt.poll_next_unpin(context) {
            for kept in stranded {
                tracing::info!(queue = &*self.queue, id = kept.0.id(), "copying a stranded message");
                self.copy(kept);
            }
        }
        while let Poll::Ready(outcomes) = self.copies.poll_outcomes(context) {
            for (kept, outcome) in outcomes {
                match &outcome {
                    Outcome::Confirmed => {}
                    Outcome::Refused(error) | Outcome::Faulted(error) if !outcome.is_queue_full() => {
                        tracing::warn!(queue = &*self.queue, id = kept.0.id(), %error, "a stranded message stays so");
                    }
                    _ => self.copy(kept),
                }
            }
        }
    }

    /// It counts no attempt.
    fn copy(&mut self, kept: Kept) {
        let expires_at = kept.0.expires_at(self.broker.policy(&self.queue).message_ttl);
        let copy = kept.0.copy(&self.queue).expiring(expires_at);
        self.copies.start(kept, copy);
    }
}
