//! The shared log, by which every gateway on a vhost learns what the others know.
//!
//! ```text
//! any gateway ── batch of events ──► fanout exchange ──► one queue for each journal ──► that gateway's journal
//! ```
//!
//! Events merge: any order and any number of repeats give the same state. So the log only has to get each event to each
//! gateway, and to know when it has. [`Log`] decides that. It reads no clock, does no I/O, and never looks at an event.
//! [`SharedLog`] is what the rest of the gateway uses, and [`sender`] and [`receiver`] do the I/O.
//!
//! # Numbers and gaps
//!
//! Each run of a gateway is a new [`Source`], so a journal that is restored from a backup uses no number twice. A source
//! numbers its batches, and sends one at least every [`Timing::heartbeat`]. Such a heartbeat says how far its sender has
//! read each source. A gateway that is behind on a source asks one that is not for a snapshot, a page at a time.
//!
//! A source leaves the heartbeats when it has been quiet for long. Nobody can miss its events for that: to have missed every
//! heartbeat that named it is to have a gap in the sources of those heartbeats.
//!
//! # Joining
//!
//! A gateway may have missed events whenever it has not been reading its queue. It then *joins*: it asks for heartbeats,
//! and closes the gaps that they show. A heartbeat that names the request comes from a gateway that has read its own queue
//! up to that request, and so has seen all that was confirmed before it.
//!
//! # Barriers
//!
//! A barrier is a marker that a gateway sends through its own queue. It has passed when the marker is back, and the gateway
//! has joined and has no gap. Every event that was confirmed before the barrier has then been merged. That holds unless:
//!
//! - no gateway that has the event answers within [`Timing::silence`]; or
//! - the broker dropped the event from this queue while it was being read, and no later message has shown that yet.

mod direct;
mod envelope;
mod handle;
mod message;
mod positions;
mod presence;
mod protocol;
mod receiver;
mod sender;
#[cfg(test)]
mod simulation;
mod snapshot;

use std::time::Duration;

pub use direct::{HasEverything, ShareEvents};
pub use handle::SharedLog;

use self::{
    message::{Cursor, Header, Position, Source},
    protocol::{Barrier, Log},
};

#[derive(Clone, Copy)]
pub struct Timing {
    pub heartbeat: Duration,
    /// A gateway that has sent nothing for this long counts as away. One whose own batches have not come back for this
    /// long joins again.
    pub silence: Duration,
    /// A batch reaches the queues at slightly different times, so a gap may close by itself within this time.
    pub reordering: Duration,
    /// When the broker deletes the queue of a journal that is not running.
    pub queue_expiry: Duration,
    /// For how long heartbeats name a source that is quiet. It is longer than `queue_expiry`.
    pub advertise: Duration,
    /// For how long such a source is remembered. A journal that returns later makes the others fetch its snapshot.
    pub remember: Duration,
}

impl Timing {
    pub const DEFAULT: Self = Self {
        heartbeat: Duration::from_secs(2),
        silence: Duration::from_secs(6),
        reordering: Duration::from_secs(1),
        queue_expiry: Duration::from_secs(15 * 60),
        advertise: Duration::from_secs(30 * 60),
        remember: Duration::from_secs(24 * 3600),
    };
}
