//! The disk format, version 1. A *record* is a version byte followed by a protobuf message.
//!
//! | Tree | Key | Value |
//! | --- | --- | --- |
//! | `untried` | id | a [`Record`] with its content |
//! | `untried` | [`TALLY_KEY`] | the [`super::Tally`] record |
//! | `retrying`, `parked`, `tracked`, `overdue`, `finished` | id | a [`Record`] with its progress |
//! | `contents` | id | the [`Content`] record of a message that has left `untried` and is not finished |
//! | `chunks` | id, then a big-endian `u32` | the next [`CHUNK_BYTES`] of a body that is larger than that |
//! | `keys` | id | the digest of its idempotency key, while that lasts |
//! | `timers` | [`timer_key`] | nothing |

use std::{collections::BTreeMap, io, time::Duration};

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use serde_with::{base64::Base64, serde_as, skip_serializing_none};

use super::status::{Facts, Progress, Status, Time};
use crate::{
    message::{Headers, Message, MessageId, Properties, ShortText, Tracking},
    proto::{self, v1::HeaderValue},
};

pub const VERSION: u8 = 1;

/// sled rewrites a whole leaf for each write, so no value may be large.
pub const CHUNK_BYTES: usize = 16 * 1024;

/// It sorts after every id, into the leaf that each append rewrites anyway.
pub const TALLY_KEY: [u8; 17] = [0xff; 17];

#[derive(prost::Message)]
pub struct Record {
    #[prost(message, required, tag = "1")]
    pub facts: Facts,
    #[prost(message, optional, tag = "2")]
    pub progress: Option<Progress>,
    #[prost(message, optional, tag = "3")]
    pub content: Option<Content>,
}

/// A [`Record`] read without its content.
#[derive(prost::Message)]
struct Peek {
    #[prost(message, required, tag = "1")]
    facts: Facts,
    #[prost(message, required, tag = "2")]
    progress: Progress,
}

#[serde_as]
#[skip_serializing_none]
#[derive(Clone, PartialEq, prost::Message, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Content {
    #[prost(string, optional, tag = "1")]
    content_type: Option<String>,
    #[prost(string, optional, tag = "2")]
    content_encoding: Option<String>,
    #[prost(string, optional, tag = "3")]
    reply_to: Option<String>,
    #[prost(string, optional, tag = "4")]
    #[serde(rename = "type")]
    kind: Option<String>,
    #[prost(uint32, optional, tag = "5")]
    priority: Option<u32>,
    #[prost(btree_map = "string, message", tag = "6")]
    #[serde_as(as = "TypedHeaders")]
    headers: BTreeMap<String, HeaderValue>,
    /// Empty on disk when the body is in chunks.
    #[prost(bytes = "bytes", tag = "7")]
    #[serde_as(as = "Base64")]
    pub body: Bytes,
}

serde_with::serde_conv!(
    TypedHeaders,
    BTreeMap<String, HeaderValue>,
    |fields: &BTreeMap<String, HeaderValue>| proto::headers(fields.clone()).unwrap_or_default(),
    |headers: Headers| Ok::<_, std::convert::Infallible>(proto::fields(&headers))
);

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

pub fn decode_status(key: &[u8], value: &[u8]) -> io::Result<Status> {
    let Peek { facts, progress } = decode(value)?;
    Ok(Status { id: decode_id(key)?, facts, progress })
}

pub fn decode_id(key: &[u8]) -> io::Result<MessageId> {
    MessageId::from_bytes(key).ok_or_else(|| damaged("a key is not an id"))
}

pub fn unknown_version(version: impl std::fmt::Display) -> io::Error {
    io::Error::new(
        io::ErrorKind::Unsupported,
        format!(
            "it has format version {version}, and this release reads version {VERSION}; run the release that wrote it"
        ),
    )
}

pub fn damaged(cause: impl std::fmt::Display) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, cause.to_string())
}

pub fn chunk_key(id: MessageId, index: u32) -> Vec<u8> {
    [&id.to_bytes()[..], &index.to_be_bytes()].concat()
}

pub fn chunk_count(facts: &Facts) -> u32 {
    let chunks = facts.body_bytes.div_ceil(CHUNK_BYTES as u32);
    if chunks > 1 { chunks } else { 0 }
}

/// A lane's length and name, a time, and an id. Each broker's tracking deadlines have a lane under its name; the
/// other timers share the one with no name.
pub fn timer_key(lane: &str, at: Time, id: MessageId) -> Vec<u8> {
    [&(lane.len() as u32).to_be_bytes()[..], lane.as_bytes(), &at.to_bytes(), &id.to_bytes()].concat()
}

pub fn decode_timer(key: &[u8]) -> io::Result<(Time, MessageId)> {
    let parts = key.split_last_chunk::<16>().and_then(|(rest, id)| Some((*rest.last_chunk()?, id)));
    let (at, id) = parts.ok_or_else(|| damaged("a timer's key is too short"))?;
    Ok((Time::from_bytes(at), decode_id(id)?))
}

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
        }
    }

    pub fn into_message(self, facts: &Facts) -> io::Result<Message> {
        let text = |text: &Option<String>| text.as_deref().map(ShortText::new).transpose().map_err(damaged);
        let tracking = |millis| Tracking { within: Duration::from_millis(millis), max_resends: facts.max_resends };
        Ok(Message {
            owner: facts.owner.as_str().into(),
            destination: facts.destination()?,
            routing_key: ShortText::new(&facts.routing_key).map_err(damaged)?,
            properties: Properties {
                content_type: text(&self.content_type)?,
                content_encoding: text(&self.content_encoding)?,
                message_id: text(&facts.message_id)?,
                correlation_id: text(&facts.correlation_id)?,
                reply_to: text(&self.reply_to)?,
                kind: text(&self.kind)?,
                priority: self.priority.map(u8::try_from).transpose().map_err(damaged)?,
                idempotency_key: facts.idempotency_key.clone(),
                headers: proto::headers(self.headers).map_err(damaged)?,
            },
            ttl: facts.ttl_ms.map(Duration::from_millis),
            accepted_at: facts.accepted_at.get(),
            deliver_at: facts.deliver_at.map(Time::get),
            tracking: facts.track_ms.map(tracking),
            body: self.body,
        })
    }
}

#[cfg(test)]
mod tests {
    use jiff::Timestamp;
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
        fn a_message_reads_back_whole_from_the_disk_and_from_json(
            headers in any_headers(),
            texts in prop::array::uniform7(option::of(".{1,40}")),
            priority in any::<Option<u8>>(),
            ttl in option::of(1..1u64 << 34),
            body in any::<Vec<u8>>(),
        ) {
            let idempotency_key = texts[6].clone();
            let [content_type, content_encoding, message_id, correlation_id, reply_to, kind, _] =
                texts.map(|text| text.map(|text| ShortText::new(&text).unwrap()));
            let message = Message {
                properties: Properties {
                    content_type, content_encoding, message_id, correlation_id, reply_to, kind, priority,
                    idempotency_key, headers,
                },
                ttl: ttl.map(Duration::from_millis),
                deliver_at: ttl.map(|millis| Timestamp::from_millisecond(millis as i64).unwrap()),
                tracking: ttl.map(|millis| Tracking { within: Duration::from_millis(millis), max_resends: 2 }),
                ..sample("orders", body)
            };
            let parts = (Facts::of("eu", &message), Content::of(&message));
            let bytes = encode(&Record { facts: parts.0.clone(), progress: None, content: Some(parts.1.clone()) });
            prop_assert_eq!(&decode_status(&[0; 16], &bytes).unwrap().facts, &parts.0);
            let record: Record = decode(&bytes).unwrap();
            prop_assert_eq!(record.content.unwrap().into_message(&record.facts).unwrap(), message);
            prop_assert_eq!(serde_json::from_str::<(Facts, Content)>(&serde_json::to_string(&parts).unwrap()).unwrap(), parts);
        }

        #[test]
        fn timers_sort_by_time_within_their_lane(lanes in ["[ab]{0,2}", "[ab]{0,2}"], times in [0..1i64 << 42, 0..1i64 << 42]) {
            let [one, other] = times.map(|millis| Time::from(Timestamp::from_millisecond(millis).unwrap()));
            let key = timer_key(&lanes[0], one, MessageId::MAX);
            prop_assert_eq!(decode_timer(&key).unwrap(), (one, MessageId::MAX));
            let range = timer_key(&lanes[1], Time::default(), MessageId::MIN)..=timer_key(&lanes[1], other, MessageId::MAX);
            prop_assert_eq!(range.contains(&key), lanes[0] == lanes[1] && one <= other);
        }
    }
}
