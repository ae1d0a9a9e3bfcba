//! What a message of the log says besides its events.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::message::MessageId;

/// One run of a gateway.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Source {
    /// The id of the journal's queue.
    pub journal: MessageId,
    pub run: u64,
}

/// How far a gateway has read a source.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Position {
    pub source: Source,
    /// It has the events of every batch up to this number.
    pub merged: u64,
    /// The highest number that it has heard of.
    pub latest: u64,
    /// It counts only the time in which heartbeats were sent. So no two clocks are compared, and a gateway that was cut
    /// off forgets nothing that the others have yet to hear of.
    pub quiet_for: Duration,
}

/// Where a page of a snapshot begins. It is empty for the first, and otherwise means something only to the page's sender.
pub type Cursor = Vec<u8>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Header {
    /// To every gateway, with events.
    Batch {
        from: Source,
        number: u64,
        heartbeat: Option<Heartbeat>,
    },
    /// To the sender's own queue. `confirmed` is its last batch that the broker had confirmed.
    Marker {
        from: Source,
        number: u64,
        confirmed: u64,
    },
    PageRequest {
        from: Source,
        to: Source,
        snapshot: u64,
        cursor: Cursor,
    },
    /// With events. Only the first page has `positions`, and the last has no `next`.
    Page {
        from: Source,
        to: Source,
        snapshot: u64,
        cursor: Cursor,
        next: Option<Cursor>,
        positions: Vec<Position>,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Heartbeat {
    /// Set while the sender is joining. Each gateway answers a request once.
    pub join: Option<JoinRequest>,
    pub is_caught_up: bool,
    /// In the order of their sources.
    pub positions: Vec<Position>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct JoinRequest {
    /// The number of the first batch that had it.
    pub batch: u64,
    /// How many other gateways the sender has counted, if it has.
    pub others: Option<usize>,
}

impl Header {
    /// The journal to whose queue it goes. `None` for one that goes to all.
    pub fn recipient(&self) -> Option<MessageId> {
        match self {
            Self::Batch { .. } => None,
            Self::Marker { from: to, .. } | Self::PageRequest { to, .. } | Self::Page { to, .. } => Some(to.journal),
        }
    }
}
