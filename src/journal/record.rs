//! The disk format, version 3. A *record* is the byte 1 followed by a protobuf message.
//!
//! Each version adds trees and fields, so an earlier one opens as it is. Version 2 begins at the row `scheduled`, and
//! version 3 at `facts`.
//!
//! | Tree | Key | Value |
//! | --- | --- | --- |
//! | `untried` | id | a [`Record`] with its content |
//! | `untried` | [`TOTALS_KEY`] | the [`super::Totals`] record |
//! | `retrying`, `parked`, `tracked`, `overdue`, `finished` | id | a [`Record`] with its progress |
//! | `contents` | id | the [`Content`] record of a message that has left `untried` and is not finished |
//! | `chunks` | id, then a big-endian `u32` | the next [`CHUNK_BYTES`] of a body that is larger than that |
//! | `keys` | id | the digest of its idempotency key, while that lasts |
//! | `timers` | [`timer_key`] | nothing |
//! | `scheduled`, `cancelled`, `leases` | id | a [`Record`] with its progress |
//! | `counts` | [`count_key`] | how many messages are scheduled for that queue, as a big-endian `u64`, and if any are retrying then those in the same way |
//! | `pack-0` to `pack-31` | `pack` | the writes of one flush to the other trees, as [`super::sled::packs`] describes |
//! | `facts` | id | the [`Facts`](super::Facts) record of that subject |
//! | `unsent` | a broker's name, a NUL and a big-endian `u64` | what the shared log has yet to carry, as [`super::sharing::unsent`] describes |
//! | `logs` | a broker's name | this gateway's place in that broker's shared log |
//!
//! The record of a message that another journal holds has no body. It is in `scheduled`, with its headers, or else in
//! `cancelled`, `leases` or `finished`. The record of a backoff is such a one too, in `scheduled` and then in `finished`.

use std::io;

use prost::Message as _;

use super::{
    StoredId, Time,
    content::Content,
    disk::damaged,
    lease::Lease,
    status::{Metadata, Progress, State, Status, TrackedQueue},
};
use crate::message::{FailedAttempt, MessageId};

pub const FORMAT_VERSION: u32 = 3;
const RECORD_VERSION: u8 = 1;

/// sled rewrites a whole leaf for each write, so no value may be large.
pub const CHUNK_BYTES: usize = 16 * 1024;

/// The key of the totals. It sorts after every id, so it lands in the leaf that each append rewrites anyway.
pub const TOTALS_KEY: [u8; 17] = [0xff; 17];

#[derive(prost::Message)]
pub struct Record {
    #[prost(message, required, tag = "1")]
    metadata: StoredMetadata,
    #[prost(message, required, tag = "2")]
    progress: StoredProgress,
    #[prost(message, optional, tag = "3")]
    pub content: Option<Content>,
}

/// A [`Record`] read without its content.
#[derive(prost::Message)]
struct StatusRecord {
    #[prost(message, required, tag = "1")]
    metadata: StoredMetadata,
    #[prost(message, required, tag = "2")]
    progress: StoredProgress,
}

/// Declares the stored form of a domain type, and the conversions between the two.
macro_rules! stored {
    ($domain:ident as $stored:ident: $(#[$encoding:meta] $field:ident: $kind:ty,)*) => {
        #[derive(prost::Message)]
        struct $stored { $(#[$encoding] $field: $kind,)* }

        impl From<$domain> for $stored {
            fn from(value: $domain) -> Self { Self { $($field: value.$field.into(),)* } }
        }

        // Only an enum can fail to convert. As usual in protobuf, an unknown value reads as the default.
        impl From<$stored> for $domain {
            fn from(value: $stored) -> Self { Self { $($field: value.$field.try_into().unwrap_or_default(),)* } }
        }
    };
}

stored! { Metadata as StoredMetadata:
    #[prost(string, tag = "1")] broker: String,
    #[prost(string, tag = "2")] owner: String,
    #[prost(string, optional, tag = "3")] queue: Option<String>,
    #[prost(string, optional, tag = "4")] exchange: Option<String>,
    #[prost(string, tag = "5")] routing_key: String,
    #[prost(message, required, tag = "6")] accepted_at: Time,
    #[prost(message, optional, tag = "7")] deliver_at: Option<Time>,
    #[prost(uint64, optional, tag = "8")] ttl_ms: Option<u64>,
    #[prost(string, optional, tag = "9")] message_id: Option<String>,
    #[prost(string, optional, tag = "10")] correlation_id: Option<String>,
    #[prost(string, optional, tag = "11")] idempotency_key: Option<String>,
    #[prost(bytes = "vec", optional, tag = "12")] fingerprint: Option<Vec<u8>>,
    #[prost(uint32, tag = "13")] body_bytes: u32,
    #[prost(uint32, tag = "14")] weight: u32,
    #[prost(uint64, optional, tag = "15")] track_ms: Option<u64>,
    #[prost(uint32, tag = "16")] max_resends: u32,
    #[prost(string, optional, tag = "17")] group: Option<String>,
    #[prost(message, repeated, tag = "18")] tracked_queues: Vec<TrackedQueue>,
    #[prost(string, optional, tag = "19")] key_scope: Option<String>,
    #[prost(message, optional, tag = "20")] invocation: Option<StoredId>,
}

stored! { Progress as StoredProgress:
    #[prost(enumeration = "State", tag = "1")] state: i32,
    #[prost(uint32, tag = "2")] attempts: u32,
    #[prost(uint32, tag = "3")] failures: u32,
    #[prost(uint32, tag = "4")] resends: u32,
    #[prost(string, optional, tag = "5")] last_error: Option<String>,
    #[prost(message, optional, tag = "6")] failed_at: Option<Time>,
    #[prost(message, optional, tag = "7")] next_attempt_at: Option<Time>,
    #[prost(message, optional, tag = "8")] confirmed_at: Option<Time>,
    #[prost(message, optional, tag = "9")] overdue_at: Option<Time>,
    #[prost(message, optional, tag = "10")] finished_at: Option<Time>,
    #[prost(message, optional, tag = "11")] key_until: Option<Time>,
    #[prost(message, optional, tag = "12")] forget_at: Option<Time>,
    #[prost(message, optional, tag = "13")] cancellation_until: Option<Time>,
    #[prost(message, optional, boxed, tag = "14")] lease: Option<Box<Lease>>,
    #[prost(message, optional, tag = "15")] expected_by: Option<Time>,
    #[prost(bool, tag = "16")] is_in_doubt: bool,
    #[prost(uint32, tag = "17")] handovers: u32,
    #[prost(message, optional, tag = "18")] holder: Option<StoredId>,
    #[prost(fixed64, optional, tag = "19")] foreign_cluster: Option<u64>,
    #[prost(uint64, tag = "20")] epoch: u64,
    #[prost(message, optional, tag = "21")] backoff_of: Option<StoredId>,
    #[prost(message, repeated, tag = "22")] failed_deliveries: Vec<FailedAttempt>,
}

impl Record {
    pub fn new(Status { metadata, progress, .. }: Status, content: Option<Content>) -> Self {
        Self { metadata: metadata.into(), progress: progress.into(), content }
    }

    pub fn into_parts(self, id: MessageId) -> (Status, Option<Content>) {
        (Status { id, metadata: self.metadata.into(), progress: self.progress.into() }, self.content)
    }
}

/// The encoded size of a status. The stored totals are sums of it, so it is part of the format.
pub fn status_bytes(status: &Status) -> u64 {
    let Record { metadata, progress, .. } = Record::new(status.clone(), None);
    (metadata.encoded_len() + progress.encoded_len()) as u64
}

pub fn encode(value: &impl prost::Message) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(1 + value.encoded_len());
    encode_into(value, &mut bytes);
    bytes
}

pub fn encode_into(value: &impl prost::Message, bytes: &mut Vec<u8>) {
    bytes.push(RECORD_VERSION);
    value.encode(bytes).expect("a Vec grows as needed");
}

pub fn decode<T: prost::Message + Default>(bytes: &[u8]) -> io::Result<T> {
    match bytes.split_first() {
        Some((&RECORD_VERSION, rest)) => T::decode(rest).map_err(damaged),
        Some((version, _)) => Err(unknown_version(format_args!("a record of version {version}"))),
        None => Err(damaged("a record is empty")),
    }
}

pub fn decode_status(key: &[u8], value: &[u8]) -> io::Result<Status> {
    let StatusRecord { metadata, progress } = decode(value)?;
    Ok(Status { id: decode_id(key)?, metadata: metadata.into(), progress: progress.into() })
}

pub fn decode_id(key: &[u8]) -> io::Result<MessageId> {
    MessageId::from_bytes(key).ok_or_else(|| damaged("a key is not an id"))
}

pub fn unknown_version(found: impl std::fmt::Display) -> io::Error {
    io::Error::new(
        io::ErrorKind::Unsupported,
        format!(
            "it has {found}, and this release reads formats up to version {FORMAT_VERSION}; run the release that wrote it"
        ),
    )
}

pub fn chunk_key(id: MessageId, index: u32) -> Vec<u8> {
    [&id.to_bytes()[..], &index.to_be_bytes()].concat()
}

pub fn chunk_count(metadata: &Metadata) -> u32 {
    let chunks = metadata.body_bytes.div_ceil(CHUNK_BYTES as u32);
    if chunks > 1 { chunks } else { 0 }
}

/// The key of a queue's count: its broker's name, a NUL, which no queue's name has, and its own name.
pub fn count_key(broker: &str, queue: &str) -> String {
    format!("{broker}\0{queue}")
}

/// The key of a timer: the length and name of its *lane*, its time, and its message's id. A lane is a key prefix that
/// is scanned by itself. Each broker has [several](super::Lane), and the timers that need no broker share "".
pub fn timer_key(lane: &str, at: Time, id: MessageId) -> Vec<u8> {
    [&(lane.len() as u32).to_be_bytes()[..], lane.as_bytes(), &at.to_bytes(), &id.to_bytes()].concat()
}

pub fn decode_timer(key: &[u8]) -> io::Result<(Time, MessageId)> {
    let parts = key.split_last_chunk::<16>().and_then(|(rest, id)| Some((*rest.last_chunk()?, id)));
    let (at, id) = parts.ok_or_else(|| damaged("a timer's key is too short"))?;
    Ok((Time::from_bytes(at), decode_id(id)?))
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use jiff::Timestamp;
    use proptest::{option, prelude::*};

    use super::*;
    use crate::{
        journal::tools::format::Line,
        message::{Message, ShortText, Tracking, any_headers, tests::sample},
    };

    #[test]
    fn another_version_is_named() {
        let error = decode::<Record>(&[2, 0]).unwrap_err().to_string();
        assert!(error.contains("a record of version 2"), "{error}");
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_message_reads_back_whole_from_the_disk_and_from_json(
            headers in any_headers(),
            texts in prop::array::uniform8(option::of(".{1,40}")),
            priority in any::<Option<u8>>(),
            ttl in option::of(1..1u64 << 34),
            body in any::<Vec<u8>>(),
        ) {
            let mut message = Message {
                ttl: ttl.map(Duration::from_millis),
                deliver_at: ttl.map(|millis| Timestamp::from_millisecond(millis as i64).unwrap()),
                tracking: ttl.map(|millis| Tracking { within: Duration::from_millis(millis), max_resends: 2 }),
                ..sample("orders", body)
            };
            let it = &mut message.properties;
            [it.content_type, it.content_encoding, it.message_id, it.correlation_id, it.reply_to, it.kind, it.group, it.app_id] =
                texts.each_ref().map(|text| text.as_ref().map(|text| ShortText::new(text).unwrap()));
            (it.priority, it.idempotency_key, it.headers) = (priority, texts[6].clone(), headers);
            let status = Status { id: MessageId::MIN, metadata: Metadata::of("eu", &message), progress: Progress::default() };
            let parts = (status.clone(), Some(Content::of(&message)));
            let bytes = encode(&Record::new(status.clone(), parts.1.clone()));
            prop_assert_eq!(&decode_status(&[0; 16], &bytes).unwrap(), &status);
            let record: Record = decode(&bytes).unwrap();
            prop_assert_eq!(record.content.unwrap().into_message(&record.metadata.into()).unwrap(), message);
            let json = serde_json::to_string(&Line::new(status, parts.1.clone())).unwrap();
            prop_assert_eq!(serde_json::from_str::<Line>(&json).unwrap().into_parts(), parts);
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
