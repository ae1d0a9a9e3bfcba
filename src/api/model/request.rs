//! Requests, and the replies that servers give to them.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value as Json, value::RawValue};
use serde_with::skip_serializing_none;

use crate::{
    error::Result,
    gateway::ReplyState,
    json::{BatchMessage, BodyEncoding, even_null},
    message::{Draft, Headers},
};

/// Give `body` or `json`.
#[skip_serializing_none]
#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "ReplyRequest")]
pub struct ReplyBody {
    /// The `receipt` of the pulled request.
    pub receipt: String,
    /// The reply's bytes, as `body_encoding` says.
    pub body: Option<String>,
    /// How `body` is written; `utf8` by default.
    pub body_encoding: Option<BodyEncoding>,
    /// Instead of `body`: any JSON value, even `null`, sent exactly as written.
    #[serde(default, deserialize_with = "even_null")]
    #[schemars(with = "Option<Json>")]
    pub json: Option<Box<RawValue>>,
    /// The body's media type. With `json` it is `application/json` by default.
    #[schemars(length(max = 255))]
    pub content_type: Option<String>,
    /// The body's encoding, such as `gzip`.
    #[schemars(length(max = 255))]
    pub content_encoding: Option<String>,
    /// Its headers. Any JSON value keeps its type.
    #[schemars(with = "Option<Map<String, Json>>")]
    pub headers: Option<Box<RawValue>>,
    /// The AMQP message id.
    #[schemars(length(max = 255))]
    pub message_id: Option<String>,
    /// The AMQP message type.
    #[serde(rename = "type")]
    #[schemars(length(max = 255))]
    pub kind: Option<String>,
    /// The AMQP app id.
    #[schemars(length(max = 255))]
    pub app_id: Option<String>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct ReplyResult {
    /// `confirmed`: the caller's queue has it. `pending`: the gateway has it, and will send it. `sent`: it went to a direct
    /// reply-to address, and RabbitMQ does not say if those arrive. `dropped`: the caller's queue is gone. `repeated`: the
    /// lease was acked before, so nothing was sent.
    pub state: ReplyState,
}

impl ReplyBody {
    /// Returns the receipt, and the reply. `shared` are the request's headers.
    pub fn into_parts(self, shared: &Headers) -> Result<(String, Draft)> {
        let Self {
            receipt,
            body,
            body_encoding,
            json,
            content_type,
            content_encoding,
            headers,
            message_id,
            kind,
            app_id,
        } = self;
        let message = BatchMessage {
            body,
            body_encoding,
            json,
            content_type,
            content_encoding,
            headers,
            message_id,
            kind,
            app_id,
            ..BatchMessage::default()
        };
        Ok((receipt, message.into_draft(shared)?))
    }
}
