//! A message that the broker has delivered and still keeps.

use std::time::Duration;

use bytes::Bytes;
use jiff::Timestamp;
use lapin::{
    BasicProperties,
    types::{AMQPValue, FieldTable, ShortString},
};

use super::{
    fields,
    outgoing::{Outgoing, header, with_texts},
};
use crate::message::{
    Destination, MessageId, Properties, QueueName, ShortText, Value, duration, is_gateway_header, later, table_size,
};

/// The properties stay in AMQP's own types, so that a copy keeps a foreign publisher's exactly.
#[derive(Debug)]
pub struct Delivery {
    pub(super) tag: u64,
    exchange: ShortString,
    routing_key: ShortString,
    redelivered: bool,
    properties: BasicProperties,
    body: Bytes,
    arrived_at: Timestamp,
    weight: usize,
}

/// A delivery as a consumer sees it.
#[derive(Debug)]
pub struct Received {
    pub id: Option<String>,
    pub attempt: u32,
    pub redelivered: bool,
    pub exchange: String,
    pub routing_key: String,
    pub published_at: Option<Timestamp>,
    pub properties: Properties,
    pub body: Bytes,
}

/// The broker's count of its own deliveries, which would mislead on a copy and in a consumer.
fn is_broker_counter(name: &str) -> bool {
    matches!(name, "x-delivery-count" | "x-acquired-count")
}

/// On a copy, `CC` and `BCC` would route it to other queues too, and a death record can make it look like a cycle.
fn is_harmful_on_copy(name: &str) -> bool {
    matches!(name, "CC" | "BCC" | "x-death") || is_broker_counter(name)
}

fn text(property: &Option<ShortString>) -> Option<&str> {
    property.as_ref().map(ShortString::as_str)
}

impl From<lapin::message::Delivery> for Delivery {
    fn from(delivery: lapin::message::Delivery) -> Self {
        const BOOKKEEPING: usize = 512;
        let headers = delivery.properties.headers().as_ref().map_or(0, |table| table_size(&fields::headers(table)));
        Self {
            weight: BOOKKEEPING + headers + delivery.data.len(),
            tag: delivery.delivery_tag,
            exchange: delivery.exchange,
            routing_key: delivery.routing_key,
            redelivered: delivery.redelivered,
            properties: delivery.properties,
            body: delivery.data.into(),
            arrived_at: Timestamp::now(),
        }
    }
}

impl Delivery {
    /// What it counts for against memory bounds, in bytes.
    pub fn weight(&self) -> usize {
        self.weight
    }

    fn headers(&self) -> impl Iterator<Item = (&ShortString, &AMQPValue)> {
        self.properties.headers().iter().flatten()
    }

    // Any AMQP publisher can write these headers, so one of the wrong type counts as absent.
    fn header(&self, name: &str) -> Option<Value> {
        self.properties.headers().as_ref()?.inner().get(name).map(fields::value)
    }

    fn text_header(&self, name: &str) -> Option<String> {
        if let Value::Text(text) = self.header(name)? { Some(text) } else { None }
    }

    fn int_header(&self, name: &str) -> Option<i64> {
        if let Value::Int(int) = self.header(name)? { Some(int) } else { None }
    }

    fn failed_attempts(&self) -> u32 {
        self.int_header(header::ATTEMPTS).and_then(|count| count.try_into().ok()).unwrap_or(0)
    }

    pub fn attempt(&self) -> u32 {
        self.failed_attempts().saturating_add(1)
    }

    /// The exchange and routing key of the first publish.
    fn route(&self) -> (String, String) {
        let original = self.text_header(header::EXCHANGE).zip(self.text_header(header::ROUTING_KEY));
        original.unwrap_or_else(|| (self.exchange.to_string(), self.routing_key.to_string()))
    }

    /// A foreign message does not say when it was queued, so its `expiration` counts from this delivery.
    fn expires_at(&self) -> Option<Timestamp> {
        let left = Duration::from_millis(text(self.properties.expiration())?.parse().ok()?);
        let latest = later(self.arrived_at, left.min(duration::YEAR * 9));
        let stated = self.int_header(header::EXPIRES_AT).and_then(|millis| Timestamp::from_millisecond(millis).ok());
        Some(stated.map_or(latest, |stated| stated.min(latest)))
    }

    pub fn received(&self) -> Received {
        let own = &self.properties;
        let short = |property| text(property).and_then(|text| ShortText::new(text).ok());
        let visible =
            self.headers().filter(|(name, _)| !is_gateway_header(name.as_str()) && !is_broker_counter(name.as_str()));
        let (exchange, routing_key) = self.route();
        Received {
            id: self.text_header(header::ID),
            attempt: self.attempt(),
            redelivered: self.redelivered || self.failed_attempts() > 0,
            exchange,
            routing_key,
            published_at: own.timestamp().and_then(fields::time),
            properties: Properties {
                content_type: short(own.content_type()),
                content_encoding: short(own.content_encoding()),
                message_id: short(own.message_id()),
                correlation_id: short(own.correlation_id()),
                reply_to: short(own.reply_to()),
                kind: short(own.kind()),
                priority: *own.priority(),
                headers: visible.map(|(name, field)| (name.to_string(), fields::value(field))).collect(),
            },
            body: self.body.clone(),
        }
    }

    /// A copy for the back of `queue`, with this attempt counted as failed.
    pub fn retry(&self, queue: &QueueName) -> Outgoing {
        let mut copy = self.copy(queue);
        copy.headers.insert(header::ATTEMPTS.into(), AMQPValue::LongLongInt(self.attempt().into()));
        copy
    }

    fn copy(&self, queue: &QueueName) -> Outgoing {
        let own = &self.properties;
        let mut properties = with_texts([
            (text(own.content_type()), BasicProperties::with_content_type),
            (text(own.content_encoding()), BasicProperties::with_content_encoding),
            (text(own.message_id()), BasicProperties::with_message_id),
            (text(own.correlation_id()), BasicProperties::with_correlation_id),
            (text(own.reply_to()), BasicProperties::with_reply_to),
            (text(own.kind()), BasicProperties::with_type),
            (text(own.app_id()), BasicProperties::with_app_id),
            (text(own.cluster_id()), BasicProperties::with_cluster_id),
        ]);
        if let Some(priority) = *own.priority() {
            properties = properties.with_priority(priority);
        }
        if let Some(timestamp) = *own.timestamp() {
            properties = properties.with_timestamp(timestamp);
        }

        let mut headers = FieldTable::default();
        for (name, field) in self.headers().filter(|(name, _)| !is_harmful_on_copy(name.as_str())) {
            headers.insert(name.clone(), field.clone());
        }
        let id = self.text_header(header::ID).unwrap_or_else(|| MessageId::new(Timestamp::now()).to_string());
        let (exchange, routing_key) = self.route();
        let texts = [(header::ID, id.as_str()), (header::EXCHANGE, &exchange), (header::ROUTING_KEY, &routing_key)];
        for (name, value) in texts.into_iter().chain(text(own.user_id()).map(|user| (header::USER_ID, user))) {
            headers.insert(name.into(), fields::text(value));
        }
        Outgoing {
            destination: Destination::Queue(queue.clone()),
            routing_key: ShortText::default(),
            properties,
            headers,
            expires_at: self.expires_at(),
            body: self.body.clone(),
        }
    }
}
