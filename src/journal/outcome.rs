//! The outcome of one message, shared by all the requests that wait for it.
//!
//! A timeout races with a refusal. Once any caller may have been told `pending`, the message must not be refused; once
//! a refusal has begun, no caller may be told `pending`. One lock decides this for all the requests that share a key.

use std::sync::{Arc, OnceLock};

use futures_util::task::AtomicWaker;
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::State;
use crate::error::Error;

#[derive(Clone, Debug, PartialEq)]
pub enum JournalOutcome {
    /// The state that the message reached, and its last error if it is parked.
    Reached(State, Option<String>),
    Refused(Error),
}

enum Stage {
    /// Every caller is still waiting, so the message can still be refused.
    Open(Option<WakeOnDrop>),
    Pending,
    Refusing,
    Resolved {
        outcome: JournalOutcome,
        never_pending: bool,
    },
}

#[derive(Clone)]
pub struct OutcomeSlot(Arc<Shared>);

struct Shared {
    stage: Mutex<Stage>,
    resolved: Notify,
    /// For a broadcast, whether it reached a queue. The journal does not keep that.
    is_routed: OnceLock<bool>,
}

/// One caller's wait. If it is dropped, the message stays in the journal and is still sent.
pub struct Waiter(OutcomeSlot);

/// Wakes a task when it is dropped.
pub struct WakeOnDrop(pub Arc<AtomicWaker>);

impl Drop for WakeOnDrop {
    fn drop(&mut self) {
        self.0.wake();
    }
}

impl OutcomeSlot {
    pub(super) fn new(open: bool) -> Self {
        let stage = Mutex::new(if open { Stage::Open(None) } else { Stage::Pending });
        Self(Arc::new(Shared { stage, resolved: Notify::new(), is_routed: OnceLock::new() }))
    }

    pub fn set_routed(&self, is_routed: bool) {
        let _ = self.0.is_routed.set(is_routed);
    }

    pub(super) fn join(&self) -> Waiter {
        Waiter(self.clone())
    }

    pub fn is_open(&self) -> bool {
        matches!(*self.0.stage.lock(), Stage::Open(_))
    }

    /// Keeps `wake` for as long as the slot is open.
    pub fn defer(&self, wake: WakeOnDrop) {
        if let Stage::Open(deferred) = &mut *self.0.stage.lock() {
            *deferred = Some(wake);
        }
    }

    /// Whether the dispatcher may still refuse the message, or is doing so.
    pub(super) fn is_with_dispatcher(&self) -> bool {
        matches!(*self.0.stage.lock(), Stage::Open(_) | Stage::Refusing)
    }

    /// Makes sure that the message will not be refused. False if it is being refused.
    pub(super) fn close(&self) -> bool {
        self.join().leave() || !self.is_with_dispatcher()
    }

    pub(super) fn is_abandoned(&self) -> bool {
        Arc::strong_count(&self.0) == 1
    }

    /// Claims the right to refuse the message. If it returns true, record [`super::Change::Refused`].
    pub fn begin_refusal(&self) -> bool {
        let mut stage = self.0.stage.lock();
        let open = matches!(*stage, Stage::Open(_));
        if open {
            *stage = Stage::Refusing;
        }
        open
    }

    /// Sets the outcome, unless one is set already. Returns whether it came before any caller could be told `pending`.
    pub fn resolve(&self, outcome: JournalOutcome) -> bool {
        let mut stage = self.0.stage.lock();
        if let Stage::Resolved { never_pending, .. } = *stage {
            return never_pending;
        }
        let never_pending = !matches!(*stage, Stage::Pending);
        *stage = Stage::Resolved { outcome, never_pending };
        self.0.resolved.notify_waiters();
        never_pending
    }
}

impl Waiter {
    pub fn slot(&self) -> OutcomeSlot {
        self.0.clone()
    }

    pub fn is_routed(&self) -> Option<bool> {
        self.0.0.is_routed.get().copied()
    }

    pub async fn outcome(&self) -> JournalOutcome {
        let Shared { stage, resolved, .. } = &*self.0.0;
        loop {
            let notified = resolved.notified();
            if let Stage::Resolved { outcome, .. } = &*stage.lock() {
                return outcome.clone();
            }
            notified.await;
        }
    }

    /// Stops waiting. Returns false if the outcome is decided or a refusal has begun: the caller must then await it.
    pub fn leave(&self) -> bool {
        let mut stage = self.0.0.stage.lock();
        let undecided = matches!(*stage, Stage::Open(_) | Stage::Pending);
        if undecided {
            *stage = Stage::Pending;
        }
        undecided
    }
}

impl Drop for Waiter {
    fn drop(&mut self) {
        self.leave();
    }
}
