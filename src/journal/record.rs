//! The disk format, version 1. Every value but a chunk is a version byte followed by a protobuf message.
//!
//! | Tree | Key | Value |
//! | --- | --- | --- |
//! | `messages` | id | [`Record`] |
//! | `messages` | [`TALLY_KEY`] | [`Tally`] |
//! | `chunks` | id, then a big-endian `u32` | the next [`CHUNK_BYTES`] of a body that is larger than that |
//! | `retrying`, `parked` | id | [`Setback`]; a message is in at most one of the two |

use std::{collections::BTreeMap, io, time::Duration};

use bytes::Bytes;
use jiff::Timestamp;

use super::{Failure, Head};
use crate::{
    message::{Destination, ExchangeName, Message, MessageId, Properties, QueueName, ShortText},
    proto::{self, v1::HeaderValue},
};

pub const VERSION: u8 = 1;

/// sled rewrites a whole leaf for each write, so no value may be large.
pub const CHUNK_BYTES: usize = 16 * 1024;

/// It sorts after every id, into the leaf that each append rewrites anyway.
pub const TALLY_KEY: [u8; 17] = [0xff; 17];

#[derive(prost::Message)]
pub struct Tally {
    #[prost(bytes = "vec", tag = "1")]
    pub last_id: Vec<u8>,
    /// Of records and chunks.
    #[prost(uint64, tag = "2")]
    pub bytes: u64,
    #[prost(btree_map = "string, uint64", tag = "3")]
    pub counts: BTreeMap<String, u64>,
}

#[derive(Clone, prost::Message)]
pub struct Summary {
    #[prost(string, tag = "1")]
    pub broker: String,
    #[prost(string, tag = "2")]
    queue: String,
    #[prost(string, tag = "3")]
    exchange: String,
    #[prost(uint64, tag = "4")]
    pub body_bytes: u64,
    #[prost(uint64, tag = "5")]
    weight: u64,
}

#[derive(prost::Message)]
pub struct Record {
    #[prost(message, required, tag = "1")]
    pub summary: Summary,
    #[prost(string, tag = "2")]
    routing_key: String,
    #[prost(int64, tag = "3")]
    accepted_at_ms: i64,
    #[prost(uint64, optional, tag = "4")]
    ttl_ms: Option<u64>,
    #[prost(string, optional, tag = "5")]
    content_type: Option<String>,
    #[prost(string, optional, tag = "6")]
    content_encoding: Option<String>,
    #[prost(string, optional, tag = "7")]
    message_id: Option<String>,
    #[prost(string, optional, tag = "8")]
    correlation_id: Option<String>,
    #[prost(string, optional, tag = "9")]
    reply_to: Option<String>,
    #[prost(string, optional, tag = "10")]
    kind: Option<String>,
    #[prost(uint32, optional, tag = "11")]
    priority: Option<u32>,
    #[prost(btree_map = "string, message", tag = "12")]
    headers: BTreeMap<String, HeaderValue>,
    /// Empty on disk when the body is in chunks.
    #[prost(bytes = "bytes", tag = "13")]
    pub body: Bytes,
    #[prost(int64, optional, tag = "14")]
    deliver_at_ms: Option<i64>,
}

/// A [`Record`] read without its properties and body.
#[derive(prost::Message)]
pub struct Peek {
    #[prost(message, required, tag = "1")]
    pub summary: Summary,
}

#[derive(prost::Message)]
pub struct Setback {
    #[prost(message, required, tag = "1")]
    pub summary: Summary,
    #[prost(uint32, tag = "2")]
    attempts: u32,
    #[prost(string, tag = "3")]
    error: String,
    #[prost(int64, optional, tag = "4")]
    due_ms: Option<i64>,
}

pub fn encode(value: &impl prost::Message) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(1 + value.encoded_len());
    bytes.push(VERSION);
    value.encode(&mut bytes).expect("a Vec grows as needed");
    bytes
}

pub fn decode<T: prost::Message + Default>(bytes: &[u8]) -> io::Result<T> {
    match bytes.split_first() {
        Some((&VERSION, rest)) => T::decode(rest).map_err(damaged),
        Some((version, _)) => Err(unknown_version(version)),
        None => Err(damaged("a record is empty")),
    }
}

pub fn unknown_version(version: impl std::fmt::Display) -> io::Error {
    io::Error::other(format!(
        "it has format version {version}, and this release reads version {VERSION}; run the release that wrote it"
    ))
}

pub fn damaged(cause: impl std::fmt::Display) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("it is damaged: {cause}"))
}

pub fn chunk_key(id: MessageId, index: u32) -> [u8; 20] {
    let mut key = [0; 20];
    key[..16].copy_from_slice(&id.to_bytes());
    key[16..].copy_from_slice(&index.to_be_bytes());
    key
}

impl Summary {
    pub fn chunks(&self) -> u32 {
        let chunks = self.body_bytes.div_ceil(CHUNK_BYTES as u64) as u32;
        if chunks > 1 { chunks } else { 0 }
    }

    fn destination(&self) -> io::Result<Destination> {
        let destination = if self.queue.is_empty() {
            ExchangeName::new(&self.exchange).map(Destination::Exchange)
        } else {
            QueueName::new(&self.queue).map(Destination::Queue)
        };
        destination.map_err(damaged)
    }

    pub fn head(&self, id: MessageId, due: Option<Timestamp>) -> io::Result<Head> {
        Ok(Head { id, destination: self.destination()?, weight: self.weight as usize, due })
    }
}

impl Record {
    pub fn new(broker: &str, message: &Message) -> Self {
        let (queue, exchange) = match &message.destination {
            Destination::Queue(queue) => (&**queue, ""),
            Destination::Exchange(exchange) => ("", &**exchange),
        };
        let summary = Summary {
            broker: broker.into(),
            queue: queue.into(),
            exchange: exchange.into(),
            body_bytes: message.body.len() as u64,
            weight: message.weight() as u64,
        };
        let text = |text: &Option<ShortText>| text.as_deref().map(String::from);
        let properties = &message.properties;
        Self {
            routing_key: String::from(&*message.routing_key),
            accepted_at_ms: message.accepted_at.as_millisecond(),
            deliver_at_ms: message.deliver_at.map(Timestamp::as_millisecond),
            ttl_ms: message.ttl.map(|ttl| ttl.as_millis() as u64),
            content_type: text(&properties.content_type),
            content_encoding: text(&properties.content_encoding),
            message_id: text(&properties.message_id),
            correlation_id: text(&properties.correlation_id),
            reply_to: text(&properties.reply_to),
            kind: text(&properties.kind),
            priority: properties.priority.map(u32::from),
            headers: proto::fields(&properties.headers),
            body: if summary.chunks() == 0 { message.body.clone() } else { Bytes::new() },
            summary,
        }
    }

    pub fn into_message(self) -> io::Result<Message> {
        if self.body.len() as u64 != self.summary.body_bytes {
            return Err(damaged("a body has the wrong length"));
        }
        let text = |text: Option<String>| text.as_deref().map(ShortText::new).transpose().map_err(damaged);
        Ok(Message {
            destination: self.summary.destination()?,
            routing_key: ShortText::new(&self.routing_key).map_err(damaged)?,
            properties: Properties {
                content_type: text(self.content_type)?,
                content_encoding: text(self.content_encoding)?,
                message_id: text(self.message_id)?,
                correlation_id: text(self.correlation_id)?,
                reply_to: text(self.reply_to)?,
                kind: text(self.kind)?,
                priority: self.priority.map(u8::try_from).transpose().map_err(damaged)?,
                headers: proto::headers(self.headers).map_err(damaged)?,
            },
            ttl: self.ttl_ms.map(Duration::from_millis),
            accepted_at: Timestamp::from_millisecond(self.accepted_at_ms).map_err(damaged)?,
            deliver_at: self.deliver_at_ms.map(Timestamp::from_millisecond).transpose().map_err(damaged)?,
            body: self.body,
        })
    }
}

impl Setback {
    pub fn new(summary: Summary, failure: Failure) -> Self {
        let due_ms = failure.due.map(Timestamp::as_millisecond);
        Self { summary, attempts: failure.attempts, error: failure.error, due_ms }
    }

    pub fn due(&self) -> io::Result<Option<Timestamp>> {
        self.due_ms.map(Timestamp::from_millisecond).transpose().map_err(damaged)
    }

    pub fn into_failure(self) -> io::Result<Failure> {
        Ok(Failure { due: self.due()?, attempts: self.attempts, error: self.error })
    }
}

#[cfg(test)]
mod tests {
    use proptest::{option, prelude::*};

    use super::*;
    use crate::message::{any_headers, tests::sample};

    #[test]
    fn another_version_is_named() {
        let error = decode::<Record>(&[2, 0]).unwrap_err().to_string();
        assert!(error.contains("format version 2"), "{error}");
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_message_reads_back_whole(
            headers in any_headers(),
            texts in prop::array::uniform6(option::of(".{1,40}")),
            priority in any::<Option<u8>>(),
            ttl in option::of(1..1u64 << 34),
            body in any::<Vec<u8>>(),
        ) {
            let [content_type, content_encoding, message_id, correlation_id, reply_to, kind] =
                texts.map(|text| text.map(|text| ShortText::new(&text).unwrap()));
            let message = Message {
                properties: Properties {
                    content_type, content_encoding, message_id, correlation_id, reply_to, kind, priority, headers,
                },
                ttl: ttl.map(Duration::from_millis),
                deliver_at: ttl.map(|millis| Timestamp::from_millisecond(millis as i64).unwrap()),
                ..sample("orders", body)
            };
            let bytes = encode(&Record::new("eu", &message));
            prop_assert_eq!(decode::<Peek>(&bytes).unwrap().summary.broker, "eu");
            prop_assert_eq!(decode::<Record>(&bytes).unwrap().into_message().unwrap(), message);
        }

        #[test]
        fn a_truncated_record_is_an_error(cut in any::<prop::sample::Index>()) {
            let bytes = encode(&Record::new("eu", &sample("orders", vec![7; 50])));
            let short = &bytes[..cut.index(bytes.len())];
            prop_assert!(decode::<Record>(short).and_then(Record::into_message).is_err());
        }
    }
}
