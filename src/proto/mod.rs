//! The generated `consign.v1` types, and conversions between them and the domain's.

use std::{collections::BTreeMap, time::Duration};

use jiff::Timestamp;

use crate::{
    error::{Error, Result, quoted},
    message::{Draft, Headers, MessageOptions, Value, duration::HumanDuration, time::Rfc3339Time},
};

#[expect(clippy::enum_variant_names, clippy::large_enum_variant, reason = "generated")]
pub mod v1 {
    tonic::include_proto!("consign.v1");
}

use v1::header_value::Kind;

pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/consign.descriptors"));

type Fields = BTreeMap<String, v1::HeaderValue>;

pub fn duration(field: &str, value: Option<prost_types::Duration>) -> Result<Option<Duration>> {
    value.map(Duration::try_from).transpose().map_err(|_| Error::invalid(format!("{field}: it must not be negative")))
}

pub fn duration_message(duration: Option<HumanDuration>) -> Option<prost_types::Duration> {
    duration?.0.try_into().ok()
}

pub fn timestamp(time: Timestamp) -> prost_types::Timestamp {
    prost_types::Timestamp { seconds: time.as_second(), nanos: time.subsec_nanosecond() }
}

pub fn optional_time(field: &str, stamp: Option<prost_types::Timestamp>) -> Result<Option<Timestamp>> {
    stamp.map(time).transpose().map_err(|error| error.at(field))
}

fn time(stamp: prost_types::Timestamp) -> Result<Timestamp> {
    let valid = (0..1_000_000_000).contains(&stamp.nanos).then(|| Timestamp::new(stamp.seconds, stamp.nanos).ok());
    valid.flatten().ok_or_else(|| Error::invalid("the timestamp is out of range"))
}

pub fn fields(headers: &Headers) -> Fields {
    headers.iter().map(|(name, value)| (name.clone(), value.into())).collect()
}

pub fn headers(fields: Fields) -> Result<Headers> {
    let convert = |(name, value): (String, v1::HeaderValue)| match value.try_into() {
        Ok(value) => Ok((name, value)),
        Err(error) => Err(Error::at(error, format_args!("header {}", quoted(&name)))),
    };
    fields.into_iter().map(convert).collect()
}

impl From<&Value> for v1::HeaderValue {
    fn from(value: &Value) -> Self {
        let kind = match value {
            Value::Null => Kind::NullValue(0),
            Value::Bool(flag) => Kind::BoolValue(*flag),
            Value::Int(int) => Kind::IntValue(*int),
            Value::Float(float) => Kind::DoubleValue(*float),
            Value::Text(text) => Kind::StringValue(text.clone()),
            Value::Bytes(bytes) => Kind::BytesValue(bytes.clone()),
            Value::Time(time) => Kind::TimestampValue(timestamp(*time)),
            Value::List(items) => Kind::ListValue(v1::HeaderList { values: items.iter().map(Self::from).collect() }),
            Value::Table(table) => Kind::TableValue(v1::HeaderTable { fields: fields(table) }),
        };
        Self { kind: Some(kind) }
    }
}

/// Copies decoded bytes. They are a slice of the whole request, which one message would otherwise keep in memory.
fn detached(bytes: &[u8]) -> bytes::Bytes {
    bytes::Bytes::copy_from_slice(bytes)
}

impl TryFrom<v1::HeaderValue> for Value {
    type Error = Error;

    fn try_from(value: v1::HeaderValue) -> Result<Self> {
        Ok(match value.kind {
            None | Some(Kind::NullValue(_)) => Self::Null,
            Some(Kind::BoolValue(flag)) => Self::Bool(flag),
            Some(Kind::IntValue(int)) => Self::Int(int),
            Some(Kind::DoubleValue(float)) => Self::Float(float),
            Some(Kind::StringValue(text)) => Self::Text(text),
            Some(Kind::BytesValue(bytes)) => Self::Bytes(detached(&bytes)),
            Some(Kind::TimestampValue(stamp)) => Self::Time(time(stamp)?),
            Some(Kind::ListValue(list)) => {
                Self::List(list.values.into_iter().map(Self::try_from).collect::<Result<_>>()?)
            }
            Some(Kind::TableValue(table)) => Self::Table(headers(table.fields)?),
        })
    }
}

impl TryFrom<v1::Message> for Draft {
    type Error = Error;

    fn try_from(message: v1::Message) -> Result<Self> {
        Ok(Self {
            queue: message.queue,
            exchange: message.exchange,
            routing_key: message.routing_key,
            content_type: message.content_type,
            content_encoding: message.content_encoding,
            idempotency_key: Some(message.idempotency_key).filter(|key| !key.is_empty()),
            deduplication: None,
            invocation: None,
            options: MessageOptions {
                message_id: Some(message.message_id),
                correlation_id: Some(message.correlation_id),
                reply_to: Some(message.reply_to),
                kind: Some(message.r#type),
                app_id: Some(message.app_id),
                priority: message.priority,
                group: Some(message.group),
                ttl: duration("ttl", message.ttl)?.map(HumanDuration),
                delay: duration("delay", message.delay)?.map(HumanDuration),
                deliver_at: optional_time("deliver_at", message.deliver_at)?.map(Rfc3339Time),
            },
            headers: headers(message.headers)?,
            body: detached(&message.body),
        })
    }
}

impl From<Draft> for v1::Message {
    fn from(draft: Draft) -> Self {
        let Draft { queue, exchange, routing_key, content_type, content_encoding, options, body, .. } = draft;
        Self {
            queue,
            exchange,
            routing_key,
            content_type,
            content_encoding,
            body,
            idempotency_key: draft.idempotency_key.unwrap_or_default(),
            headers: fields(&draft.headers),
            message_id: options.message_id.unwrap_or_default(),
            correlation_id: options.correlation_id.unwrap_or_default(),
            reply_to: options.reply_to.unwrap_or_default(),
            r#type: options.kind.unwrap_or_default(),
            app_id: options.app_id.unwrap_or_default(),
            priority: options.priority,
            group: options.group.unwrap_or_default(),
            ttl: duration_message(options.ttl),
            delay: duration_message(options.delay),
            deliver_at: options.deliver_at.map(|time| timestamp(time.0)),
        }
    }
}

impl From<&Error> for v1::Error {
    fn from(error: &Error) -> Self {
        Self { code: error.code.name().into(), detail: error.detail.clone(), retryable: error.retryable }
    }
}
