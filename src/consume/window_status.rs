//! What the owner of an ordered queue reports of its window. Replicas send this to each other, so a new field must follow
//! the rules in `cluster/wire.rs`.

use std::sync::Arc;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::Holding;
use crate::{
    broker::Delivery,
    error::{Error, Result, quoted},
    message::{FailedAttempt, NameFilter},
};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct WindowStatus {
    /// The replica's name, if it is one of several.
    pub owner: Option<String>,
    /// Until it has read the messages that were delivered before, it has no groups.
    pub is_recovered: bool,
    pub messages: usize,
    pub max_messages: usize,
    pub bytes: usize,
    pub max_bytes: usize,
    /// How many of its messages did not fit, and must be read again.
    pub overflow: usize,
    pub holding: Holding,
    pub groups: usize,
    pub groups_in_flight: usize,
    /// The groups whose first message is in a backoff.
    pub groups_blocked: usize,
    /// The earliest `failing_since` of its groups.
    pub failing_since: Option<Timestamp>,
    /// Some of the blocked groups, and then of those in flight, oldest first.
    pub busy_groups: Vec<Group>,
}

/// A group, and its first message.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Group {
    pub group: Option<String>,
    pub id: Option<String>,
    /// How many of the group's messages the window has.
    pub messages: usize,
    pub state: GroupState,
    pub attempt: u32,
    /// Set if it is blocked.
    pub retry_at: Option<Timestamp>,
    /// When its first attempt failed.
    pub failing_since: Option<Timestamp>,
    /// Why the last attempt failed.
    pub reason: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum GroupState {
    /// Its first message is in a backoff.
    Blocked,
    InFlight,
    Waiting,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum StateFilter {
    Is(GroupState),
    /// Its first message has failed, whichever state it is in now.
    Failing,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct GroupQuery {
    pub state: Option<StateFilter>,
    pub name: NameFilter,
    pub max: usize,
    /// The last name of the page before.
    pub cursor: String,
}

#[derive(Serialize, Deserialize)]
pub struct GroupPage {
    /// By name.
    pub groups: Vec<Group>,
    pub next: Option<String>,
    pub total: usize,
    /// Whether the window has all of the queue's messages.
    pub is_complete: bool,
}

/// A message in a window that is not leased.
pub struct Unleased {
    pub delivery: Arc<Delivery>,
    /// Its group, unless it is the first of that.
    pub behind_in: Option<String>,
    pub is_retrying: bool,
    /// The end of its backoff, or of its queue's delay.
    pub due: Option<Timestamp>,
    pub failures: Vec<FailedAttempt>,
}

/// What to do with a group's first message.
#[derive(Clone, Serialize, Deserialize)]
pub struct Unblock {
    pub group: String,
    /// The first message that the caller has seen.
    pub id: Option<String>,
    /// With a reason it becomes a dead letter. Otherwise its backoff ends.
    pub reject_for: Option<String>,
}

impl GroupState {
    pub fn name(self) -> &'static str {
        match self {
            Self::Blocked => "blocked",
            Self::InFlight => "in-flight",
            Self::Waiting => "waiting",
        }
    }
}

impl StateFilter {
    pub fn parse(name: &str) -> Result<Self> {
        let states = [GroupState::Blocked, GroupState::InFlight, GroupState::Waiting];
        let mut all =
            states.map(|state| (state.name(), Self::Is(state))).into_iter().chain([("failing", Self::Failing)]);
        all.find(|(known, _)| known.eq_ignore_ascii_case(name.trim())).map(|(_, filter)| filter).ok_or_else(|| {
            Error::invalid(format!("state: expected blocked, in-flight, waiting or failing, not {}", quoted(name)))
        })
    }
}
