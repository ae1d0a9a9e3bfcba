//! A broker with a fanout exchange, whose queues take a batch at different times.

use std::{
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

use super::Header;
use crate::message::MessageId;

#[derive(Clone)]
pub struct Message {
    pub header: Header,
    pub events: Vec<u8>,
}

#[derive(Default)]
pub struct Queue {
    pub ready: VecDeque<Message>,
    pub unacked: Vec<Message>,
    pub has_consumer: bool,
    unused_for: Duration,
}

/// A batch on its way, with the queues that have yet to take it.
pub struct Routed {
    pub message: Message,
    pub queues: Vec<MessageId>,
}

#[derive(Default)]
pub struct Broker {
    pub queues: BTreeMap<MessageId, Queue>,
}

impl Broker {
    /// Returns how many other queues have a consumer.
    pub fn consume(&mut self, journal: MessageId) -> usize {
        self.queues.entry(journal).or_default().has_consumer = true;
        self.queues.values().filter(|queue| queue.has_consumer).count() - 1
    }

    pub fn close(&mut self, journal: MessageId) {
        if let Some(queue) = self.queues.get_mut(&journal) {
            queue.has_consumer = false;
            queue.unacked.drain(..).rev().for_each(|message| queue.ready.push_front(message));
        }
    }

    pub fn route(&self, message: Message) -> Routed {
        Routed { message, queues: self.queues.keys().copied().collect() }
    }

    pub fn enqueue(&mut self, journal: MessageId, message: Message) {
        if let Some(queue) = self.queues.get_mut(&journal) {
            queue.ready.push_back(message);
        }
    }

    pub fn pass(&mut self, time: Duration, expiry: Duration) {
        self.queues.retain(|_, queue| {
            queue.unused_for = if queue.has_consumer { Duration::ZERO } else { queue.unused_for + time };
            queue.unused_for < expiry
        });
    }
}
