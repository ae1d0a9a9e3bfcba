//! A message's body and properties, as pulls, dead letters and the journal show them.

use std::borrow::Cow;

use base64::{Engine, prelude::BASE64_STANDARD};
use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use serde_with::skip_serializing_none;

use crate::{
    broker::Received,
    json::{BodyEncoding, body_view},
    message::{Properties, headers_to_json, time::Rfc3339Time},
};

#[skip_serializing_none]
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct MessageView<'a> {
    /// The gateway's id. A message from an AMQP publisher has none until its first retry.
    pub id: Option<Cow<'a, str>>,
    /// Its bytes, as `body_encoding` says.
    pub body: Cow<'a, str>,
    pub body_encoding: BodyEncoding,
    #[serde(flatten)]
    pub properties: PropertiesView<'a>,
    /// The exchange of its first publish; empty if that was to a queue.
    pub exchange: Cow<'a, str>,
    /// The routing key of its first publish.
    pub routing_key: Cow<'a, str>,
    /// When it was published, if that is known.
    #[schemars(with = "Option<Rfc3339Time>")]
    pub published_at: Option<Timestamp>,
    /// The AMQP property. It proves nothing about the sender.
    pub user_id: Option<Cow<'a, str>>,
}

#[skip_serializing_none]
#[derive(Default, Serialize, Deserialize, JsonSchema)]
pub struct PropertiesView<'a> {
    /// The body's media type.
    pub content_type: Option<Cow<'a, str>>,
    /// The body's encoding, such as `gzip`.
    pub content_encoding: Option<Cow<'a, str>>,
    /// Its headers. Bytes come as `{"base64": "…"}`, and timestamps and decimals as strings.
    pub headers: Option<Map<String, Value>>,
    /// The AMQP message id.
    pub message_id: Option<Cow<'a, str>>,
    /// The AMQP correlation id.
    pub correlation_id: Option<Cow<'a, str>>,
    /// The key that it was published with.
    pub idempotency_key: Option<Cow<'a, str>>,
    /// Where a reply should go.
    pub reply_to: Option<Cow<'a, str>>,
    /// The AMQP message type.
    #[serde(rename = "type")]
    pub kind: Option<Cow<'a, str>>,
    /// The AMQP app id.
    pub app_id: Option<Cow<'a, str>>,
    /// The AMQP priority.
    pub priority: Option<u8>,
    /// Its group.
    pub group: Option<Cow<'a, str>>,
}

impl<'a> From<&'a Properties> for PropertiesView<'a> {
    fn from(properties: &'a Properties) -> Self {
        Self {
            content_type: properties.content_type.as_deref().map(Cow::from),
            content_encoding: properties.content_encoding.as_deref().map(Cow::from),
            headers: Some(headers_to_json(&properties.headers)),
            message_id: properties.message_id.as_deref().map(Cow::from),
            correlation_id: properties.correlation_id.as_deref().map(Cow::from),
            idempotency_key: properties.idempotency_key.as_deref().map(Cow::from),
            reply_to: properties.reply_to.as_deref().map(Cow::from),
            kind: properties.kind.as_deref().map(Cow::from),
            app_id: properties.app_id.as_deref().map(Cow::from),
            priority: properties.priority,
            group: properties.group.as_deref().map(Cow::from),
        }
    }
}

impl<'a> MessageView<'a> {
    pub fn body_bytes(&self) -> Result<Vec<u8>, base64::DecodeError> {
        match self.body_encoding {
            BodyEncoding::Base64 => BASE64_STANDARD.decode(&*self.body),
            BodyEncoding::Utf8 => Ok(self.body.as_bytes().into()),
        }
    }

    pub fn new(message: &'a Received, encoding: Option<BodyEncoding>) -> Self {
        let (body, body_encoding) = body_view(&message.body, encoding);
        Self {
            id: message.id.as_deref().map(Cow::from),
            body,
            body_encoding,
            properties: (&message.properties).into(),
            exchange: (&message.exchange).into(),
            routing_key: (&message.routing_key).into(),
            published_at: message.published_at,
            user_id: message.user_id.as_deref().map(Cow::from),
        }
    }
}
