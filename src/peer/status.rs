//! A journalled message's status as replicas send it to each other.
//!
//! Unlike an import, a replica ignores a field that it does not know. [`super::wire`] has the rules for changes.

use serde::{Deserialize, Serialize};
use serde_with::{base64::Base64, serde_as, skip_serializing_none};

use crate::{
    journal::{FoundMessage, Lease, Metadata, Page, Progress, State, Status, Time, TrackedQueue},
    message::{Message, MessageId},
};

#[derive(Serialize, Deserialize)]
pub struct PageFrame {
    items: Vec<FoundFrame>,
    next: Option<MessageId>,
}

#[derive(Serialize, Deserialize)]
pub struct FoundFrame {
    status: StatusFrame,
    message: Option<Message>,
}

/// The first release refuses an unknown field inside `facts` or `progress`, and ignores one beside them. So mark a new
/// field of the journal `#[serde(skip)]` below, and add it here if other replicas need it.
#[derive(Serialize, Deserialize)]
pub struct StatusFrame {
    id: MessageId,
    #[serde(rename = "facts", with = "MetadataFrame")]
    metadata: Metadata,
    #[serde(with = "ProgressFrame")]
    progress: Progress,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    group: Option<String>,
    /// The first release does not know this state, and is told `confirmed`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    is_scheduled: bool,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    tracked_queues: Vec<TrackedQueueFrame>,
}

/// A tracked queue's name, and whether the message is consumed or dead there.
#[derive(Serialize, Deserialize)]
struct TrackedQueueFrame {
    name: String,
    consumed: bool,
    dead: bool,
}

#[serde_as]
#[skip_serializing_none]
#[derive(Serialize, Deserialize)]
#[serde(remote = "Metadata")]
struct MetadataFrame {
    broker: String,
    owner: String,
    queue: Option<String>,
    exchange: Option<String>,
    routing_key: String,
    accepted_at: Time,
    deliver_at: Option<Time>,
    ttl_ms: Option<u64>,
    message_id: Option<String>,
    correlation_id: Option<String>,
    idempotency_key: Option<String>,
    #[serde_as(as = "Option<Base64>")]
    fingerprint: Option<Vec<u8>>,
    body_bytes: u32,
    weight: u32,
    track_ms: Option<u64>,
    max_resends: u32,
    #[serde(skip)]
    group: Option<String>,
    #[serde(skip)]
    tracked_queues: Vec<TrackedQueue>,
    #[serde(skip)]
    key_scope: Option<String>,
}

#[skip_serializing_none]
#[derive(Serialize, Deserialize)]
#[serde(remote = "Progress")]
struct ProgressFrame {
    state: State,
    attempts: u32,
    failures: u32,
    resends: u32,
    last_error: Option<String>,
    failed_at: Option<Time>,
    next_attempt_at: Option<Time>,
    confirmed_at: Option<Time>,
    overdue_at: Option<Time>,
    finished_at: Option<Time>,
    key_until: Option<Time>,
    forget_at: Option<Time>,
    #[serde(skip)]
    cancellation_until: Option<Time>,
    #[serde(skip)]
    lease: Option<Lease>,
}

impl From<Status> for StatusFrame {
    fn from(Status { id, metadata, progress }: Status) -> Self {
        let is_scheduled = progress.state == State::Scheduled;
        let progress = Progress { state: if is_scheduled { State::Confirmed } else { progress.state }, ..progress };
        let frame =
            |it: &TrackedQueue| TrackedQueueFrame { name: it.name.clone(), consumed: it.consumed, dead: it.dead };
        let tracked_queues = metadata.tracked_queues.iter().map(frame).collect();
        Self { id, group: metadata.group.clone(), is_scheduled, tracked_queues, metadata, progress }
    }
}

impl From<StatusFrame> for Status {
    fn from(StatusFrame { id, metadata, progress, group, is_scheduled, tracked_queues }: StatusFrame) -> Self {
        let progress = Progress { state: if is_scheduled { State::Scheduled } else { progress.state }, ..progress };
        let queue =
            |TrackedQueueFrame { name, consumed, dead }| TrackedQueue { name, consumed, dead, ..Default::default() };
        let tracked_queues = tracked_queues.into_iter().map(queue).collect();
        Self { id, metadata: Metadata { group, tracked_queues, ..metadata }, progress }
    }
}

impl From<FoundMessage> for FoundFrame {
    fn from(FoundMessage { status, message }: FoundMessage) -> Self {
        Self { status: status.into(), message }
    }
}

impl From<FoundFrame> for FoundMessage {
    fn from(FoundFrame { status, message }: FoundFrame) -> Self {
        Self { status: status.into(), message }
    }
}

impl From<Page<FoundMessage>> for PageFrame {
    fn from(Page { items, next }: Page<FoundMessage>) -> Self {
        Self { items: items.into_iter().map(Into::into).collect(), next }
    }
}

impl From<PageFrame> for Page<FoundMessage> {
    fn from(PageFrame { items, next }: PageFrame) -> Self {
        Self { items: items.into_iter().map(Into::into).collect(), next }
    }
}
