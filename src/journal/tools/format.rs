//! The export format, version 1: a [`Header`], a [`Line`] for each message, and a [`Trailer`] that reveals truncation.
//!
//! An unknown field is an error, so that an older release cannot silently drop what a newer one exported.

use serde::{Deserialize, Serialize};
use serde_with::{base64::Base64, serde_as, skip_serializing_none};

use crate::{
    journal::{
        Exported, Lease, Metadata, Progress, State, Status, StoredId, Time, Totals, TrackedQueue,
        content::{Content, ExportedContent},
    },
    message::{FailedAttempt, MessageId},
};

pub const EXPORT_FORMAT: &str = "consign-journal";
pub const EXPORT_VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
pub struct Header {
    pub format: String,
    pub version: u32,
    #[serde(default)]
    pub origins: Vec<MessageId>,
    /// How often the journal had been flushed when the export began.
    #[serde(default)]
    pub flushes: u64,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Trailer {
    pub messages: u64,
    pub faults: u64,
}

#[skip_serializing_none]
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Line {
    id: MessageId,
    #[serde(rename = "facts", with = "MetadataFields")]
    metadata: Metadata,
    #[serde(with = "ProgressFields")]
    progress: Progress,
    content: Option<ExportedContent>,
}

#[serde_as]
#[skip_serializing_none]
#[derive(Serialize, Deserialize)]
#[serde(remote = "Metadata", deny_unknown_fields)]
struct MetadataFields {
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
    group: Option<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    tracked_queues: Vec<TrackedQueue>,
    key_scope: Option<String>,
    invocation: Option<StoredId>,
}

#[skip_serializing_none]
#[derive(Serialize, Deserialize)]
#[serde(remote = "Progress", deny_unknown_fields)]
struct ProgressFields {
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
    cancellation_until: Option<Time>,
    lease: Option<Box<Lease>>,
    expected_by: Option<Time>,
    #[serde(default, skip_serializing_if = "is_default")]
    is_in_doubt: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    handovers: u32,
    #[serde(default, skip_serializing_if = "is_default")]
    epoch: u64,
    // Remote records are not exported.
    #[serde(skip)]
    holder: Option<StoredId>,
    #[serde(skip)]
    foreign_cluster: Option<u64>,
    #[serde(skip)]
    backoff_of: Option<StoredId>,
    #[serde(skip)]
    failed_deliveries: Vec<FailedAttempt>,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

impl Line {
    pub fn new(Status { id, metadata, progress }: Status, content: Option<Content>) -> Self {
        Self { id, metadata, progress, content: content.map(ExportedContent) }
    }

    pub fn into_parts(self) -> (Status, Option<Content>) {
        let Self { id, metadata, progress, content } = self;
        (Status { id, metadata, progress }, content.map(|content| content.0))
    }
}

fn line(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("its keys are text") + "\n"
}

pub fn header_line(totals: &Totals) -> String {
    line(&Header {
        format: EXPORT_FORMAT.into(),
        version: EXPORT_VERSION,
        origins: totals.origins(),
        flushes: totals.flushes,
    })
}

pub fn message_line(Exported { status, content }: Exported) -> String {
    line(&Line::new(status, content))
}

pub fn trailer_line(messages: u64, faults: u64) -> String {
    line(&Trailer { messages, faults })
}
