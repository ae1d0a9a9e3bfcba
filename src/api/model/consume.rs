//! Pulls and settlements.

use std::borrow::Cow;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::{content::MessageView, outcome::ItemError};
use crate::{
    consume::Leased,
    json::BodyEncoding,
    message::{duration::HumanDuration, time::Rfc3339Time},
};

#[skip_serializing_none]
#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "PullRequest")]
pub struct PullBody {
    /// The most messages to lease: 1 by default, and up to `limits.batch`.
    #[schemars(range(min = 1))]
    #[serde(default, deserialize_with = "crate::message::whole_number::optional")]
    pub max: Option<u32>,
    /// On an ordered queue, the most messages of one group: 1 by default. Handle them in order. When one fails or is
    /// released, those after it go back, and spend no attempt.
    #[schemars(range(min = 1))]
    #[serde(default, deserialize_with = "crate::message::whole_number::optional")]
    pub max_per_group: Option<u32>,
    /// How long to wait if there is none: not at all by default, and up to `limits.wait`.
    pub wait: Option<HumanDuration>,
    /// How long the leases last; by default the queue's `visibility`.
    pub visibility: Option<HumanDuration>,
    /// `base64` asks for every body in base64. Otherwise a body that is UTF-8 comes as text.
    pub body_encoding: Option<BodyEncoding>,
    /// Receipts to ack first. If one fails, nothing is leased. An error from then on has their `results`.
    pub ack: Option<Vec<String>>,
}

#[skip_serializing_none]
#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "ReceiptsRequest")]
pub struct ReceiptsBody {
    /// The `receipt` of each pulled message; up to `limits.batch` of them.
    #[schemars(length(min = 1))]
    pub receipts: Vec<String>,
}

#[skip_serializing_none]
#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "ExtendRequest")]
pub struct ExtendBody {
    /// The `receipt` of each pulled message; up to `limits.batch` of them.
    #[schemars(length(min = 1))]
    pub receipts: Vec<String>,
    /// The leases end this long from now; by default the queue's `visibility`.
    pub visibility: Option<HumanDuration>,
}

#[skip_serializing_none]
#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "NackRequest")]
pub struct NackBody {
    /// The `receipt` of each pulled message; up to `limits.batch` of them.
    #[schemars(length(min = 1))]
    pub receipts: Vec<String>,
    /// The pause before they come again; by default the queue's backoff.
    pub delay: Option<HumanDuration>,
    /// Why it failed, which a dead letter shows. It is cut to 1,024 bytes.
    pub reason: Option<String>,
}

#[skip_serializing_none]
#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "RejectRequest")]
pub struct RejectBody {
    /// The `receipt` of each pulled message; up to `limits.batch` of them.
    #[schemars(length(min = 1))]
    pub receipts: Vec<String>,
    /// Why it failed, which a dead letter shows. It is cut to 1,024 bytes.
    pub reason: Option<String>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "PulledMessages")]
pub struct Messages<M> {
    /// Empty only if none was available.
    pub messages: Vec<M>,
}

/// A message, and the lease on it.
#[derive(Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "LeasedMessage")]
pub struct LeaseView<'a> {
    /// Names this lease, for settling or extending it. It is opaque.
    pub receipt: String,
    /// Unless it is settled or extended by then, the message is delivered again.
    #[schemars(with = "Rfc3339Time")]
    pub lease_expires_at: Timestamp,
    /// The lease cannot be extended past this.
    #[schemars(with = "Rfc3339Time")]
    pub lease_extendable_until: Timestamp,
    /// Which attempt this is, counting from 1.
    pub attempt: u32,
    /// A hint that a consumer may have seen it before. False proves nothing.
    pub redelivered: bool,
    #[serde(flatten)]
    pub message: MessageView<'a>,
}

#[skip_serializing_none]
#[derive(Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "ReceiptResult")]
pub struct ReceiptView<'a> {
    /// As it was given.
    pub receipt: Cow<'a, str>,
    /// After an extend, when the lease now ends.
    #[schemars(with = "Option<Rfc3339Time>")]
    pub lease_expires_at: Option<Timestamp>,
    /// Only if it failed.
    pub error: Option<ItemError<'a>>,
}

impl<'a> LeaseView<'a> {
    pub fn new(lease: &'a Leased, encoding: Option<BodyEncoding>) -> Self {
        Self {
            receipt: lease.receipt(),
            lease_expires_at: lease.expires_at,
            lease_extendable_until: lease.extendable_until,
            attempt: lease.message.attempt,
            redelivered: lease.message.redelivered,
            message: MessageView::new(&lease.message, encoding),
        }
    }
}
