//! A message's content, which is deleted once it is finished: as stored on disk, and as written to an export.

use std::{collections::BTreeMap, io, time::Duration};

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use serde_with::{base64::Base64, serde_as, skip_serializing_none};

use super::{
    Time,
    disk::damaged,
    status::{Metadata, TrackedQueue},
};
use crate::{
    message::{Headers, Message, Properties, QueueName, ShortText, Tracking},
    proto::{self, v1::HeaderValue},
};

#[derive(Clone, PartialEq, prost::Message)]
pub struct Content {
    #[prost(string, optional, tag = "1")]
    content_type: Option<String>,
    #[prost(string, optional, tag = "2")]
    content_encoding: Option<String>,
    #[prost(string, optional, tag = "3")]
    reply_to: Option<String>,
    #[prost(string, optional, tag = "4")]
    kind: Option<String>,
    #[prost(uint32, optional, tag = "5")]
    priority: Option<u32>,
    #[prost(btree_map = "string, message", tag = "6")]
    headers: BTreeMap<String, HeaderValue>,
    /// Empty on disk when the body is in chunks.
    #[prost(bytes = "bytes", tag = "7")]
    pub body: Bytes,
    /// The one part that changes.
    #[prost(message, optional, tag = "8")]
    owed: Option<QueueNames>,
    #[prost(string, optional, tag = "9")]
    app_id: Option<String>,
}

#[derive(Clone, PartialEq, prost::Message, Serialize, Deserialize)]
#[serde(transparent)]
struct QueueNames {
    #[prost(string, repeated, tag = "1")]
    names: Vec<String>,
}

#[derive(Serialize, Deserialize)]
pub struct ExportedContent(#[serde(with = "ContentFields")] pub Content);

#[serde_as]
#[skip_serializing_none]
#[derive(Serialize, Deserialize)]
#[serde(remote = "Content", deny_unknown_fields)]
struct ContentFields {
    content_type: Option<String>,
    content_encoding: Option<String>,
    reply_to: Option<String>,
    #[serde(rename = "type")]
    kind: Option<String>,
    priority: Option<u32>,
    #[serde_as(as = "TypedHeaders")]
    headers: BTreeMap<String, HeaderValue>,
    #[serde_as(as = "Base64")]
    body: Bytes,
    owed: Option<QueueNames>,
    app_id: Option<String>,
}

serde_with::serde_conv!(
    TypedHeaders,
    BTreeMap<String, HeaderValue>,
    |fields: &BTreeMap<String, HeaderValue>| proto::headers(fields.clone()).unwrap_or_default(),
    |headers: Headers| Ok::<_, std::convert::Infallible>(proto::fields(&headers))
);

impl Content {
    pub fn of(message: &Message) -> Self {
        let text = |text: &Option<ShortText>| text.as_deref().map(String::from);
        let properties = &message.properties;
        Self {
            content_type: text(&properties.content_type),
            content_encoding: text(&properties.content_encoding),
            reply_to: text(&properties.reply_to),
            kind: text(&properties.kind),
            priority: properties.priority.map(u32::from),
            headers: proto::fields(&properties.headers),
            body: message.body.clone(),
            owed: None,
            app_id: text(&properties.app_id),
        }
    }

    #[must_use]
    pub fn without_body(self) -> Self {
        Self { body: Bytes::new(), ..self }
    }

    /// See [`Message::owed`].
    pub fn owed(&self) -> io::Result<Option<Vec<QueueName>>> {
        let parse = |owed: &QueueNames| owed.names.iter().map(|name| QueueName::new(name).map_err(damaged)).collect();
        self.owed.as_ref().map(parse).transpose()
    }

    pub fn set_owed(&mut self, queues: Option<&[QueueName]>) {
        self.owed = queues.map(|queues| QueueNames { names: queues.iter().map(|it| String::from(&**it)).collect() });
    }

    pub fn into_message(self, metadata: &Metadata) -> io::Result<Message> {
        let text = |text: &Option<String>| text.as_deref().map(ShortText::new).transpose().map_err(damaged);
        let tracking = |millis, max_resends| Tracking { within: Duration::from_millis(millis), max_resends };
        let awaited = |queue: &TrackedQueue| {
            Ok((QueueName::new(&queue.name).map_err(damaged)?, tracking(queue.track_ms, queue.max_resends)))
        };
        Ok(Message {
            owed: self.owed()?,
            owner: metadata.owner.as_str().into(),
            destination: metadata.destination()?,
            routing_key: ShortText::new(&metadata.routing_key).map_err(damaged)?,
            properties: Properties {
                content_type: text(&self.content_type)?,
                content_encoding: text(&self.content_encoding)?,
                message_id: text(&metadata.message_id)?,
                correlation_id: text(&metadata.correlation_id)?,
                reply_to: text(&self.reply_to)?,
                kind: text(&self.kind)?,
                app_id: text(&self.app_id)?,
                priority: self.priority.map(u8::try_from).transpose().map_err(damaged)?,
                idempotency_key: metadata.idempotency_key.clone(),
                headers: proto::headers(self.headers).map_err(damaged)?,
                group: text(&metadata.group)?,
            },
            ttl: metadata.ttl_ms.map(Duration::from_millis),
            accepted_at: metadata.accepted_at.get(),
            deliver_at: metadata.deliver_at.map(Time::get),
            tracking: metadata.track_ms.map(|millis| tracking(millis, metadata.max_resends)),
            tracked_queues: metadata.awaited_queues().map(awaited).collect::<io::Result<_>>()?,
            is_retained_copy: false,
            key_scope: metadata.key_scope.clone(),
            invocation: metadata.invocation.map(Into::into),
            body: self.body,
        })
    }
}
