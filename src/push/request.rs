//! The request that carries a message.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::header::{HeaderMap, HeaderName, HeaderValue};

use crate::{
    broker::Received,
    message::{
        QueueName, Value,
        cloudevents::AttributePrefix,
        http::{escaped, http_headers},
    },
};

const ESCAPED_IN_ID: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_');
const TRACE_HEADERS: [&str; 2] = ["traceparent", "tracestate"];
/// Any more are only in `Consign-Headers`.
const MAX_ATTRIBUTES: usize = 64;

/// The message's id. An AMQP publisher can have put any text there.
pub fn webhook_id(message: &Received) -> String {
    let id = message.id.clone().or_else(|| message.later_id.map(|id| id.to_string())).unwrap_or_default();
    utf8_percent_encode(&id, ESCAPED_IN_ID).to_string()
}

/// A message's own headers travel inside `Consign-Headers`. So its publisher names no header but those with `ce-`.
pub fn headers(queue: &QueueName, message: &Received, prefix: AttributePrefix) -> HeaderMap {
    let properties = &message.properties;
    let mut headers = http_headers(properties);
    let mut set = |name: &str, value: &str| {
        if let (Ok(name), Ok(value)) = (HeaderName::try_from(name), HeaderValue::from_bytes(value.as_bytes())) {
            headers.insert(name, value);
        }
    };
    let is_routed = !message.exchange.is_empty();
    for (name, value) in [
        ("consign-queue", Some(escaped(queue))),
        ("consign-attempt", Some(message.attempt.to_string())),
        ("consign-exchange", is_routed.then(|| escaped(&message.exchange))),
        ("consign-routing-key", is_routed.then(|| escaped(&message.routing_key))),
        ("consign-reply-to", properties.reply_to.as_deref().map(escaped)),
        ("consign-priority", properties.priority.map(|priority| priority.to_string())),
        ("consign-group", properties.group.as_deref().map(String::from)),
        ("idempotency-key", properties.idempotency_key.clone()),
    ] {
        value.inspect(|value| set(name, value));
    }
    let texts = properties.headers.iter().filter_map(|(name, value)| match value {
        Value::Text(text) => Some((name.as_str(), text.as_str())),
        _ => None,
    });
    texts.clone().filter(|(name, _)| TRACE_HEADERS.contains(name)).for_each(|(name, text)| set(name, text));
    let attributes = texts.filter_map(|(name, text)| prefix.http_header(name, text)).take(MAX_ATTRIBUTES);
    attributes.for_each(|(name, value)| set(&name, &value));
    headers
}
