//! Redrives that run in the background.

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::dead::selecting_dead_letters;
use crate::{dead_letters::Move, message::time::Rfc3339Time};

selecting_dead_letters!(
    /// Give `ids`, filters or `all`. A dead letter must pass all that are given.
    #[schemars(rename = "RedriveRequest")]
    pub struct RedriveBody {
        /// The most to redrive in a second. There is no limit if it is left out.
        #[schemars(range(min = 1))]
        #[serde(default, deserialize_with = "crate::message::whole_number::optional")]
        pub rate: Option<u32>,
        /// The queue that they go to, which takes `manage` too. If it is left out, each goes to the one that it died in.
        pub destination: Option<String>,
    }
);

/// A redrive that runs, or ran, in the background.
#[skip_serializing_none]
#[derive(Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Redrive")]
pub struct RedriveView {
    /// Names it in a cancel.
    pub id: String,
    /// The queue whose dead letters it redrives.
    pub queue: String,
    /// The queue that they go to, if the request named one.
    pub destination: Option<String>,
    /// The most that it redrives in a second, if the request gave a limit.
    pub rate: Option<u32>,
    /// `running`, `cancelling`, `completed`, `cancelled` or `failed`.
    pub state: String,
    /// How many dead letters it is for. They were counted when it started.
    pub total: usize,
    /// How many it has redriven. It can end below `total`: another request may have taken some, or the token may not
    /// manage their queue.
    pub count: usize,
    /// True if the count stopped, after 1,000,000 messages or 5 minutes, before the end of the queue.
    pub truncated: Option<bool>,
    /// Why it failed.
    pub error: Option<String>,
    /// When it started.
    #[schemars(with = "Rfc3339Time")]
    pub started_at: Timestamp,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "RedriveList")]
pub struct RedriveList<R> {
    /// Newest first.
    pub redrives: Vec<R>,
    /// False if a replica did not answer, so that its redrives are missing.
    pub complete: bool,
}

impl From<Move> for RedriveView {
    fn from(task: Move) -> Self {
        Self {
            id: task.id.to_string(),
            queue: String::from(&*task.queue),
            destination: task.destination.as_deref().map(String::from),
            rate: task.rate,
            state: task.state.name().into(),
            total: task.total,
            count: task.moved,
            truncated: task.is_truncated.then_some(true),
            error: task.failure,
            started_at: task.id.time(),
        }
    }
}
