//! The pulls that are waiting on one queue, oldest first.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    sync::atomic::{AtomicU64, Ordering},
};

use tokio::sync::{OwnedSemaphorePermit, oneshot};

use super::{Leased, Pull};
use crate::error::{Error, Result};

/// The most that one round of fetching tries to satisfy.
const MAX_MESSAGES: usize = 4096;
const MAX_BYTES: usize = 32 << 20;

pub struct Waiter {
    pub ticket: u64,
    pub pull: Pull,
    /// For a subscription, a place in its window for each message that it may get.
    pub slots: Option<OwnedSemaphorePermit>,
    pub reply: oneshot::Sender<Result<Vec<Leased>>>,
}

#[derive(Default)]
pub struct Demand {
    waiters: BTreeMap<u64, Waiter>,
    /// Those whose wait is over: they get what there is, or nothing.
    hurried: BTreeSet<u64>,
}

impl Waiter {
    pub fn new(pull: Pull, slots: Option<OwnedSemaphorePermit>, reply: oneshot::Sender<Result<Vec<Leased>>>) -> Self {
        static TICKETS: AtomicU64 = AtomicU64::new(0);
        Self { ticket: TICKETS.fetch_add(1, Ordering::Relaxed), pull, slots, reply }
    }

    pub fn refuse(self, error: Error) {
        let _ = self.reply.send(Err(error));
    }
}

impl Demand {
    pub fn is_empty(&self) -> bool {
        self.waiters.is_empty()
    }

    pub fn any_hurried(&self) -> bool {
        !self.hurried.is_empty()
    }

    pub fn all_hurried(&self) -> bool {
        self.hurried.len() == self.waiters.len()
    }

    pub fn add(&mut self, waiter: Waiter) {
        if waiter.pull.wait.is_zero() {
            self.hurried.insert(waiter.ticket);
        }
        self.waiters.insert(waiter.ticket, waiter);
    }

    pub fn hurry(&mut self, ticket: u64) {
        if self.waiters.contains_key(&ticket) {
            self.hurried.insert(ticket);
        }
    }

    pub fn remove(&mut self, ticket: u64) -> Option<Waiter> {
        self.hurried.remove(&ticket);
        self.waiters.remove(&ticket)
    }

    pub fn pop(&mut self) -> Option<Waiter> {
        self.remove(*self.waiters.first_key_value()?.0)
    }

    /// How many messages, and how many bytes, are wanted.
    pub fn total(&self) -> (usize, usize) {
        let present = self.waiters.values().filter(|waiter| !waiter.reply.is_closed()).take(MAX_MESSAGES);
        present.fold((0, 0), |(messages, bytes), Waiter { pull, .. }| {
            (MAX_MESSAGES.max(pull.max).min(messages + pull.max), MAX_BYTES.min(bytes + pull.max_bytes))
        })
    }

    /// The queue has nothing to give.
    pub fn answer_hurried(&mut self) {
        for ticket in mem::take(&mut self.hurried) {
            if let Some(waiter) = self.waiters.remove(&ticket) {
                let _ = waiter.reply.send(Ok(Vec::new()));
            }
        }
    }

    pub fn refuse_all(&mut self, error: &Error) {
        mem::take(self).waiters.into_values().for_each(|waiter| waiter.refuse(error.clone()));
    }
}
