//! A message in the form in which it is sent, and the headers that the gateway leaves on it.

use bytes::Bytes;
use jiff::Timestamp;
use lapin::{
    BasicProperties,
    types::{AMQPValue, FieldTable, ShortString},
};

use super::fields;
use crate::message::{Destination, Message, MessageId, ShortText, until};

/// The names are a stored format: messages in the broker carry them from one release to the next.
pub mod header {
    pub const ID: &str = "consign-id";
    /// Unique to each send, to match a return with it.
    pub const SEND: &str = "consign-send";
    /// Milliseconds since 1970. AMQP's `expiration` would restart with every copy.
    pub const EXPIRES_AT: &str = "consign-expires-at";
    /// How many attempts have failed.
    pub const ATTEMPTS: &str = "consign-attempts";
    pub const EXCHANGE: &str = "consign-exchange";
    pub const ROUTING_KEY: &str = "consign-routing-key";
    /// The broker accepts `user_id` only from that user.
    pub const USER_ID: &str = "consign-user-id";
}

const PERSISTENT: u8 = 2;

#[derive(Clone)]
pub struct Outgoing {
    pub(super) destination: Destination,
    /// Not used when the destination is a queue.
    pub(super) routing_key: ShortText,
    /// Without headers or expiration.
    pub(super) properties: BasicProperties,
    pub(super) headers: FieldTable,
    pub(super) expires_at: Option<Timestamp>,
    pub(super) body: Bytes,
}

type Setter = fn(BasicProperties, ShortString) -> BasicProperties;

/// Sets each property that has a value.
pub(super) fn with_texts<const N: usize>(texts: [(Option<&str>, Setter); N]) -> BasicProperties {
    let present = texts.into_iter().filter_map(|(text, set)| Some((text?, set)));
    present.fold(BasicProperties::default().with_delivery_mode(PERSISTENT), |all, (text, set)| set(all, text.into()))
}

impl Outgoing {
    pub fn new(id: MessageId, message: &Message) -> Self {
        let (id, own) = (id.to_string(), &message.properties);
        let mut properties = with_texts([
            (own.content_type.as_deref(), BasicProperties::with_content_type),
            (own.content_encoding.as_deref(), BasicProperties::with_content_encoding),
            (own.message_id.as_deref().or(Some(&id)), BasicProperties::with_message_id),
            (own.correlation_id.as_deref(), BasicProperties::with_correlation_id),
            (own.reply_to.as_deref(), BasicProperties::with_reply_to),
            (own.kind.as_deref(), BasicProperties::with_type),
        ])
        .with_timestamp(message.accepted_at.as_second().unsigned_abs());
        if let Some(priority) = own.priority {
            properties = properties.with_priority(priority);
        }
        let mut headers = fields::table(&own.headers);
        headers.insert(header::ID.into(), fields::text(&id));
        Self {
            destination: message.destination.clone(),
            routing_key: message.routing_key.clone(),
            properties,
            headers,
            expires_at: message.expires_at(),
            body: message.body.clone(),
        }
    }

    pub(super) fn exchange(&self) -> &str {
        match &self.destination {
            Destination::Queue(_) => "",
            Destination::Exchange(exchange) => exchange,
        }
    }

    pub(super) fn key(&self) -> &str {
        match &self.destination {
            Destination::Queue(queue) => queue,
            Destination::Exchange(_) => &self.routing_key,
        }
    }

    /// The properties and body for one send, made now.
    pub(super) fn stamp(mut self, token: u64) -> (BasicProperties, Bytes) {
        self.headers.insert(header::SEND.into(), AMQPValue::LongLongInt(token.cast_signed()));
        if let Some(expires_at) = self.expires_at {
            self.headers.insert(header::EXPIRES_AT.into(), AMQPValue::LongLongInt(expires_at.as_millisecond()));
            let left = until(expires_at, Timestamp::now()).as_millis();
            self.properties = self.properties.with_expiration(left.to_string().into());
        }
        (self.properties.with_headers(self.headers), self.body)
    }

    /// An upper bound on the frame that carries the properties.
    pub(super) fn header_frame_size(&self) -> usize {
        const SHORT_PROPERTIES_AND_STAMP: usize = 2560;
        let headers = amq_protocol::types::generation::gen_field_table(&self.headers)(Vec::new().into());
        headers.map_or(usize::MAX, |written| written.write.len() + SHORT_PROPERTIES_AND_STAMP)
    }
}
