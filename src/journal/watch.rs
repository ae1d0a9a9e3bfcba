//! What those who wait on one message have been told, or may still be.
//!
//! Once anyone may have heard `pending`, the message can no longer be refused; once a refusal has begun, nobody hears
//! `pending`. One lock settles that race for every request that shares a key.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::State;
use crate::error::Error;

#[derive(Clone, Debug, PartialEq)]
pub enum Ruling {
    /// With the error of its last failed attempt, if it is parked.
    Reached(State, Option<String>),
    Refused(Error),
}

enum Stage {
    /// Everyone who knows of the message is still waiting.
    Open,
    Kept,
    Refusing,
    Ruled {
        ruling: Ruling,
        never_pending: bool,
    },
}

#[derive(Clone)]
pub struct Watch(Arc<(Mutex<Stage>, Notify)>);

/// One caller's wait. Dropping it leaves the message with the gateway.
pub struct Waiting(Watch);

impl Watch {
    pub(super) fn new(open: bool) -> Self {
        Self(Arc::new((Mutex::new(if open { Stage::Open } else { Stage::Kept }), Notify::new())))
    }

    pub(super) fn join(&self) -> Waiting {
        Waiting(self.clone())
    }

    pub fn is_open(&self) -> bool {
        matches!(*self.0.0.lock(), Stage::Open)
    }

    /// Whether the dispatcher has yet to say how it ends.
    pub(super) fn is_with_dispatcher(&self) -> bool {
        matches!(*self.0.0.lock(), Stage::Open | Stage::Refusing)
    }

    pub(super) fn is_abandoned(&self) -> bool {
        Arc::strong_count(&self.0) == 1
    }

    /// If true, follow it with [`super::Change::Refused`].
    pub fn begin_refusal(&self) -> bool {
        let mut stage = self.0.0.lock();
        let open = matches!(*stage, Stage::Open);
        if open {
            *stage = Stage::Refusing;
        }
        open
    }

    /// The first ruling stands. Returns whether it came before anyone could hear `pending`.
    pub fn rule(&self, ruling: Ruling) -> bool {
        let mut stage = self.0.0.lock();
        if let Stage::Ruled { never_pending, .. } = *stage {
            return never_pending;
        }
        let never_pending = !matches!(*stage, Stage::Kept);
        *stage = Stage::Ruled { ruling, never_pending };
        self.0.1.notify_waiters();
        never_pending
    }
}

impl Waiting {
    pub fn watch(&self) -> Watch {
        self.0.clone()
    }

    pub async fn ruling(&self) -> Ruling {
        let (stage, ruled) = &*self.0.0;
        loop {
            let notified = ruled.notified();
            if let Stage::Ruled { ruling, .. } = &*stage.lock() {
                return ruling.clone();
            }
            notified.await;
        }
    }

    /// Stops waiting. False if it is too late for that, and the ruling must be heard.
    pub fn leave(&self) -> bool {
        let mut stage = self.0.0.0.lock();
        let undecided = matches!(*stage, Stage::Open | Stage::Kept);
        if undecided {
            *stage = Stage::Kept;
        }
        undecided
    }
}

impl Drop for Waiting {
    fn drop(&mut self) {
        self.leave();
    }
}
