//! Finds the message that an earlier try of an AWS SDK's call has made.
//!
//! Unlike an idempotency key, that costs a publish no flush and no call to another replica. In return, a message that the
//! broker has confirmed is found only in the memory of the process that sent it.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use super::{State, Status};
use crate::message::MessageId;

const MAX_CONFIRMED: usize = 100_000;

/// The message of an earlier try.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Invoked {
    pub id: MessageId,
    pub is_confirmed: bool,
}

/// By the digests of their calls.
#[derive(Default)]
pub struct Invocations {
    found: foldhash::HashMap<MessageId, Invoked>,
    /// Those that are confirmed, oldest first.
    confirmed: VecDeque<MessageId>,
}

impl Status {
    pub(super) fn unsent_invocation(&self) -> Option<MessageId> {
        let is_unsent = matches!(self.state(), State::Pending | State::Parked) && self.progress.confirmed_at.is_none();
        self.metadata.invocation.filter(|_| is_unsent && !self.is_remote()).map(Into::into)
    }
}

impl Invocations {
    pub fn get(&self, digest: MessageId) -> Option<Invoked> {
        self.found.get(&digest).copied()
    }

    /// Call it for each change of a record.
    pub fn update(&mut self, old: Option<&Status>, new: Option<&Status>) {
        if let Some(digest) = old.and_then(Status::unsent_invocation) {
            self.found.remove(&digest);
        }
        if let Some((digest, new)) = new.and_then(Status::unsent_invocation).zip(new) {
            self.found.insert(digest, Invoked { id: new.id, is_confirmed: false });
        }
    }

    /// Call it after [`Self::update`], with the record as it was before the broker's confirm.
    pub fn confirm(&mut self, old: &Status) {
        let Some(digest) = old.unsent_invocation() else { return };
        if self.confirmed.len() >= MAX_CONFIRMED
            && let Some(oldest) =
                self.confirmed.pop_front().filter(|it| self.get(*it).is_some_and(|it| it.is_confirmed))
        {
            self.found.remove(&oldest);
        }
        self.found.insert(digest, Invoked { id: old.id, is_confirmed: true });
        self.confirmed.push_back(digest);
    }
}
