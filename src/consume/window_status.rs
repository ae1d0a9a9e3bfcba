//! What the owner of an ordered queue reports of its window. Replicas send this to each other, so a new field must follow
//! the rules in `cluster/wire.rs`.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct WindowStatus {
    /// The replica's name, if it is one of several.
    pub owner: Option<String>,
    pub messages: usize,
    pub max_messages: usize,
    pub bytes: usize,
    pub max_bytes: usize,
    /// How many of its messages did not fit, and must be read again.
    pub overflow: usize,
    /// The messages that are not leased. The broker does not count them as ready, but callers do.
    pub waiting: usize,
    pub groups: usize,
    pub groups_in_flight: usize,
    /// The groups whose first message is in a backoff.
    pub groups_blocked: usize,
    /// Some of the blocked groups, and then of those in flight, oldest first.
    pub busy_groups: Vec<BusyGroup>,
}

/// A group that cannot be leased now, and its first message.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct BusyGroup {
    pub group: Option<String>,
    pub id: Option<String>,
    /// How many of the group's messages the window has.
    pub messages: usize,
    pub attempt: u32,
    /// Set if it is blocked.
    pub retry_at: Option<Timestamp>,
    /// Why the last attempt failed.
    pub reason: String,
}

impl BusyGroup {
    pub fn state(&self) -> &'static str {
        if self.retry_at.is_some() { "blocked" } else { "in-flight" }
    }
}
