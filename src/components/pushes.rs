//! How pushing is going for each queue, on whichever replica does it.

use std::{collections::BTreeMap, sync::Arc};

use jiff::Timestamp;
use parking_lot::Mutex;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::Backend;
use crate::{
    cluster::{PROMPT, Relay, call},
    message::{QueueName, time::Rfc3339Time},
};

/// How pushing to a queue's endpoint is going.
#[skip_serializing_none]
#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
pub struct PushStatus {
    /// `running`; `paused` with its queue; `failing` while the endpoint is down or asks for a pause; `stopped` while the gateway cannot push; or
    /// `unknown` if no replica that answers is pushing.
    pub state: PushState,
    /// Why it is failing or stopped.
    pub problem: Option<String>,
    /// Since when it has been.
    #[schemars(with = "Option<Rfc3339Time>")]
    pub problem_since: Option<Timestamp>,
    /// No request begins before this.
    #[schemars(with = "Option<Rfc3339Time>")]
    pub paused_until: Option<Timestamp>,
    /// The replica that pushes, if there are several.
    pub replica: Option<String>,
    /// The requests in progress.
    pub in_flight: usize,
    /// How many there may be at once now.
    pub concurrency: usize,
    pub last_answer: Option<LastAnswer>,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[schemars(inline, with = "String")]
pub enum PushState {
    #[default]
    Unknown,
    Running,
    Paused,
    Failing,
    Stopped,
}

/// How the latest request ended. It is kept in the memory of the replica that pushes.
#[skip_serializing_none]
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct LastAnswer {
    /// When it ended.
    #[schemars(with = "Rfc3339Time")]
    pub at: Timestamp,
    /// The HTTP status, if there was one.
    pub status: Option<u16>,
    /// The status, with the start of the body if that is a failure; or why there was no answer.
    pub detail: String,
}

/// The queues with a `push`. A status is `None` while another replica has the queue.
#[derive(Default)]
pub struct Pushes(Mutex<BTreeMap<QueueName, SharedPushStatus>>);

pub type SharedPushStatus = Arc<Mutex<Option<PushStatus>>>;

call! { GetPushStatus { broker: String, queue: QueueName } -> Option<PushStatus>, Control, |_| PROMPT }

impl PushState {
    pub fn name(self) -> &'static str {
        match self {
            Self::Unknown => "unknown",
            Self::Running => "running",
            Self::Paused => "paused",
            Self::Failing => "failing",
            Self::Stopped => "stopped",
        }
    }
}

impl Pushes {
    pub fn add(&self, queue: QueueName) -> SharedPushStatus {
        self.0.lock().entry(queue).insert_entry(Arc::default()).get().clone()
    }

    pub fn remove(&self, queue: &QueueName) {
        self.0.lock().remove(queue);
    }

    pub fn get(&self, queue: &QueueName) -> Option<PushStatus> {
        self.0.lock().get(queue)?.lock().clone()
    }

    pub fn all(&self) -> Vec<(QueueName, PushStatus)> {
        self.0.lock().iter().filter_map(|(queue, status)| Some((queue.clone(), status.lock().clone()?))).collect()
    }
}

impl Backend {
    /// `None` if the queue has no `push`.
    pub async fn push_status(&self, relay: &Relay, queue: &QueueName) -> Option<PushStatus> {
        let policy = self.broker.policy(queue);
        policy.push?;
        let call = GetPushStatus { broker: String::from(&**self.broker.name()), queue: queue.clone() };
        let all = relay.ask_answering(&call).await.partial().into_iter().chain([self.pushes.get(queue)]).flatten();
        let rank = |it: &PushStatus| (it.state != PushState::Stopped, it.last_answer.as_ref().map(|answer| answer.at));
        let status = all.max_by_key(rank).unwrap_or_default();
        Some(PushStatus {
            state: if policy.is_paused && status.problem.is_none() { PushState::Paused } else { status.state },
            ..status
        })
    }
}
