//! One entry of the catalog, and its stored form: a line of JSON.
//!
//! A reader refuses a line with a field that it does not know, because it could not obey that field. So a later release
//! writes a new field only while it is set. Every release can read a line's `key` and `version`.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use ring::digest::{SHA256, digest};
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use crate::{
    message::{
        Destination, Draft, ExchangeName, Headers, QueueName, ShortText, check_table, check_text,
        duration::HumanDuration,
    },
    topology::{
        Binding, Exchange, LetterHolder, Pause, PolicyOverrides, Queue, QueueType, Schedule, ScheduleEntry,
        SqsAttributes, Tags,
    },
};

/// Names what an entry is about: `queue/NAME`, `exchange/NAME`, `schedule/NAME`, `binding/DIGEST` or `letters/DIGEST`. The keys
/// `purged/NAME` and `deleted/NAME` have only tombstones, whose versions are that queue's [epoch](crate::topology::Epoch).
pub type Key = Arc<str>;

#[derive(Clone, Debug, PartialEq)]
pub enum Item {
    Queue(Arc<Queue>),
    Exchange(Arc<Exchange>),
    Binding(Arc<Binding>),
    LetterHolder(Arc<LetterHolder>),
    Schedule(Arc<ScheduleEntry>),
}

#[derive(Debug, PartialEq)]
pub struct Entry {
    pub key: Key,
    /// Of two entries with one key, the higher version wins. It is close to the microseconds since 1970.
    pub version: u64,
    /// The token that made the item. The entry counts against its share.
    pub owner: String,
    /// `None` in a tombstone, which records a deletion.
    pub item: Option<Item>,
    pub line: String,
}

/// The part of a line that every release can read.
#[derive(Deserialize)]
pub struct Head {
    pub key: Key,
    pub version: u64,
}

#[skip_serializing_none]
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Line {
    key: Key,
    version: u64,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    owner: String,
    queue: Option<StoredQueue>,
    exchange: Option<StoredExchange>,
    binding: Option<StoredBinding>,
    letters: Option<LetterHolder>,
    schedule: Option<StoredSchedule>,
}

#[skip_serializing_none]
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct StoredQueue {
    name: QueueName,
    /// Absent for a queue that someone else declares.
    #[serde(rename = "type")]
    kind: Option<String>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    ordered: bool,
    max_length: Option<u32>,
    message_ttl: Option<HumanDuration>,
    #[serde(default, skip_serializing_if = "Headers::is_empty")]
    arguments: Headers,
    policy: PolicyOverrides,
    #[serde(default, skip_serializing_if = "Tags::is_empty")]
    tags: Tags,
    paused: Option<StoredPause>,
    pushed_by: Option<String>,
    #[serde(default, skip_serializing_if = "SqsAttributes::is_empty")]
    sqs: SqsAttributes,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct StoredPause {
    by: String,
    at: Timestamp,
}

#[skip_serializing_none]
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct StoredSchedule {
    name: String,
    /// These three are absent for a schedule of the config file.
    cron: Option<String>,
    timezone: Option<String>,
    message: Option<Draft>,
    token: String,
    created_at: Timestamp,
    since: Timestamp,
    paused: Option<StoredPause>,
}

#[skip_serializing_none]
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct StoredExchange {
    name: ExchangeName,
    #[serde(rename = "type")]
    kind: String,
    alternate: Option<ExchangeName>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    internal: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    broadcast: bool,
    #[serde(default, skip_serializing_if = "Headers::is_empty")]
    arguments: Headers,
}

#[skip_serializing_none]
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct StoredBinding {
    exchange: ExchangeName,
    queue: Option<QueueName>,
    to_exchange: Option<ExchangeName>,
    routing_key: ShortText,
    #[serde(default, skip_serializing_if = "Headers::is_empty")]
    arguments: Headers,
}

pub fn queue_key(name: &QueueName) -> Key {
    format!("queue/{}", &**name).into()
}

pub fn exchange_key(name: &ExchangeName) -> Key {
    format!("exchange/{}", &**name).into()
}

pub fn schedule_key(name: &str) -> Key {
    format!("schedule/{name}").into()
}

pub const PURGED: &str = "purged/";
pub const DELETED: &str = "deleted/";

/// `kind` is [`PURGED`] or [`DELETED`].
pub fn epoch_key(kind: &str, name: &QueueName) -> Key {
    format!("{kind}{}", &**name).into()
}

pub fn binding_key(binding: &Binding) -> Key {
    digest_key("binding", &StoredBinding::from(binding))
}

fn digest_key(kind: &str, item: &impl Serialize) -> Key {
    let digest = digest(&SHA256, to_json(item).as_bytes());
    format!("{kind}/{:032x}", u128::from_be_bytes(*digest.as_ref().first_chunk().expect("SHA-256 has 32 bytes"))).into()
}

fn to_json(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("every map has text keys")
}

impl Item {
    pub fn key(&self) -> Key {
        match self {
            Self::Queue(queue) => queue_key(&queue.name),
            Self::Exchange(exchange) => exchange_key(&exchange.name),
            Self::Binding(binding) => binding_key(binding),
            Self::LetterHolder(holder) => digest_key("letters", &**holder),
            Self::Schedule(entry) => schedule_key(&entry.name),
        }
    }

    /// Whether it can be sent to the broker. A damaged line may parse and still hold something that cannot.
    fn is_valid(&self) -> bool {
        match self {
            Self::Queue(it) => it.check().is_ok() && check_table(&it.arguments).is_ok(),
            Self::Exchange(it) => it.check().is_ok() && check_table(&it.arguments).is_ok(),
            Self::Binding(it) => check_text(&it.routing_key).is_ok() && check_table(&it.arguments).is_ok(),
            Self::LetterHolder(_) | Self::Schedule(_) => true,
        }
    }
}

impl Entry {
    /// The entry as every gateway will read it, with its durations in whole milliseconds.
    pub fn new(key: Key, version: u64, owner: &str, item: Option<&Item>) -> Option<Self> {
        let mut line = Line {
            key,
            version,
            owner: owner.into(),
            queue: None,
            exchange: None,
            binding: None,
            letters: None,
            schedule: None,
        };
        match item {
            Some(Item::Queue(queue)) => line.queue = Some(queue.as_ref().into()),
            Some(Item::Exchange(exchange)) => {
                let Exchange { name, kind, alternate, internal, broadcast, arguments, .. } = Exchange::clone(exchange);
                line.exchange = Some(StoredExchange { name, kind, alternate, internal, broadcast, arguments });
            }
            Some(Item::Binding(binding)) => line.binding = Some(binding.as_ref().into()),
            Some(Item::LetterHolder(holder)) => line.letters = Some(LetterHolder::clone(holder)),
            Some(Item::Schedule(entry)) => line.schedule = Some(entry.as_ref().into()),
            None => {}
        }
        Self::parse(&to_json(&line))
    }

    /// `None` if the line is damaged, or comes from a later release.
    pub fn parse(line: &str) -> Option<Self> {
        let Line { key, version, owner, queue, exchange, binding, letters, schedule } =
            serde_json::from_str(line).ok()?;
        let item = match (queue, exchange, binding) {
            (None, None, None) if schedule.is_none() => letters.map(|holder| Item::LetterHolder(holder.into())),
            (None, None, None) if letters.is_none() => Some(Item::Schedule(schedule?.into_entry()?.into())),
            _ if letters.is_some() || schedule.is_some() => return None,
            (Some(queue), None, None) => Some(Item::Queue(queue.into_queue()?.into())),
            (None, Some(StoredExchange { name, kind, alternate, internal, broadcast, arguments }), None) => {
                Some(Item::Exchange(
                    Exchange { internal, broadcast, ..Exchange::new(name, Some(&kind), alternate, arguments) }.into(),
                ))
            }
            (None, None, Some(StoredBinding { exchange, queue, to_exchange, routing_key, arguments })) => {
                let destination = queue.map(Destination::Queue).xor(to_exchange.map(Destination::Exchange))?;
                Some(Item::Binding(Binding::new(exchange, destination, routing_key, arguments).into()))
            }
            _ => return None,
        };
        let is_whole = item.as_ref().is_none_or(|item| item.key() == key && item.is_valid());
        is_whole.then(|| Self { key, version, owner, item, line: line.into() })
    }

    /// The text breaks a tie, so that every gateway chooses the same entry.
    pub fn replaces(&self, other: &Self) -> bool {
        (self.version, &self.line) > (other.version, &other.line)
    }
}

impl From<&Queue> for StoredQueue {
    fn from(queue: &Queue) -> Self {
        let Queue {
            name,
            declare,
            kind,
            ordered,
            max_length,
            message_ttl,
            arguments,
            overrides,
            tags,
            pause,
            pushed_by,
            sqs,
            ..
        } = queue.clone();
        let (kind, paused) =
            (declare.then(|| kind.name().into()), pause.map(|Pause { by, at }| StoredPause { by, at }));
        Self {
            name,
            kind,
            ordered,
            max_length,
            message_ttl,
            arguments,
            policy: overrides,
            tags,
            paused,
            pushed_by,
            sqs,
        }
    }
}

impl StoredQueue {
    fn into_queue(self) -> Option<Queue> {
        let Self {
            name,
            kind,
            ordered,
            max_length,
            message_ttl,
            arguments,
            mut policy,
            tags,
            paused,
            pushed_by,
            mut sqs,
        } = self;
        // Commit 7083193 stored these two keys among the SQS attributes.
        for (name, key) in
            [(SqsAttributes::DELAY, &mut policy.delay), (SqsAttributes::RETENTION, &mut policy.retention)]
        {
            if let Some(seconds) = sqs.0.remove(name) {
                *key = Some(HumanDuration(Duration::from_secs(seconds.parse().ok()?)));
                sqs.ensure_max_size();
            }
        }
        Some(Queue {
            declare: kind.is_some(),
            kind: QueueType::parse(&kind.unwrap_or_default()).ok()?,
            ordered,
            max_length,
            message_ttl,
            arguments,
            overrides: policy,
            tags,
            pause: paused.map(|StoredPause { by, at }| Pause { by, at }),
            pushed_by,
            sqs,
            ..Queue::named(name)
        })
    }
}

impl From<&ScheduleEntry> for StoredSchedule {
    fn from(entry: &ScheduleEntry) -> Self {
        let ScheduleEntry { name, schedule, token, created_at, since, pause } = entry.clone();
        Self {
            name: String::from(&*name),
            cron: schedule.as_ref().map(|it| it.timetable.cron().into()),
            timezone: schedule.as_ref().map(|it| it.timetable.zone().into()),
            message: schedule.map(|it| it.message.clone()),
            paused: pause.map(|Pause { by, at }| StoredPause { by, at }),
            token,
            created_at,
            since,
        }
    }
}

impl StoredSchedule {
    fn into_entry(self) -> Option<ScheduleEntry> {
        let Self { name, cron, timezone, message, token, created_at, since, paused } = self;
        let schedule = match (cron, timezone, message) {
            (None, None, None) => None,
            (cron, timezone, message) => Some(Schedule::new(&name, &cron?, &timezone?, message?).ok()?.into()),
        };
        let pause = paused.map(|StoredPause { by, at }| Pause { by, at });
        Some(ScheduleEntry { name: name.into(), schedule, token, created_at, since, pause })
    }
}

impl From<&Binding> for StoredBinding {
    fn from(binding: &Binding) -> Self {
        let Binding { exchange, routing_key, arguments, .. } = binding.clone();
        let to_exchange = binding.onward_exchange().cloned();
        Self { exchange, queue: binding.queue().cloned(), to_exchange, routing_key, arguments }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::{message::any_headers, topology::any_overrides};

    /// Lines as they are stored in brokers. They never change.
    const STORED: &str = include_str!("../../tests/fixtures/catalog-1.jsonl");

    #[test]
    fn stored_lines_are_read_whole_and_written_alike() {
        for line in STORED.lines().skip(1) {
            let Entry { key, version, owner, item, .. } = Entry::parse(line).expect(line);
            assert_eq!(Entry::new(key, version, &owner, item.as_ref()).unwrap().line, line);
        }
    }

    #[test]
    fn a_stored_schedule_and_a_stored_push_are_read_whole_and_written_alike() {
        for line in [
            r#"{"key":"schedule/s","version":1,"schedule":{"name":"s","cron":"0 3 * * *","timezone":"Europe/Paris","message":{"exchange":"e","routing_key":"k","content_type":"a/b","content_encoding":"gzip","options":{"message_id":"m","correlation_id":"c","reply_to":"r","kind":"t","app_id":"a","priority":1,"ttl":"1h","delay":"1s"},"headers":{"n":{"int":1}},"body":"/w=="},"token":"t","created_at":"2030-01-01T00:00:00Z","since":"2030-01-02T00:00:00Z"}}"#,
            r#"{"key":"schedule/s","version":1,"schedule":{"name":"s","token":"t","created_at":"2030-01-01T00:00:00Z","since":"2030-01-01T00:00:00Z","paused":{"by":"t","at":"2030-01-01T00:00:00Z"}}}"#,
            r#"{"key":"queue/q","version":1,"queue":{"name":"q","policy":{"max_rate":0.5,"max_in_flight":2,"push":{"endpoint":"e","path":"p"}},"pushed_by":"t"}}"#,
        ] {
            let Entry { key, item, .. } = Entry::parse(line).expect(line);
            assert_eq!(Entry::new(key, 1, "", item.as_ref()).unwrap().line, line);
        }
    }

    #[test]
    fn a_delay_and_a_retention_among_the_sqs_attributes_become_policy_keys() {
        let line = r#"{"key":"queue/q","version":1,"queue":{"name":"q","type":"quorum","policy":{"visibility":"30s"},"sqs":{"CreatedTimestamp":"7","DelaySeconds":"5","MessageRetentionPeriod":"345600"}}}"#;
        let Entry { key, item, .. } = Entry::parse(line).unwrap();
        assert_eq!(
            Entry::new(key, 1, "", item.as_ref()).unwrap().line,
            r#"{"key":"queue/q","version":1,"queue":{"name":"q","type":"quorum","policy":{"visibility":"30s","retention":"4d","delay":"5s"},"sqs":{"CreatedTimestamp":"7","MaximumMessageSize":"1048576"}}}"#
        );
    }

    #[test]
    fn a_line_that_could_be_misread_is_refused() {
        for rest in [
            r#""stream":{"name":"q"}"#,
            r#""queue":{"name":"q","policy":{"later":1}}"#,
            r#""queue":{"name":"other","policy":{}}"#,
            r#""queue":{"name":"q","type":"stream","policy":{}}"#,
            r#""queue":{"name":"q","type":"quorum","arguments":{"\u0000":"null"},"policy":{}}"#,
        ] {
            assert_eq!(Entry::parse(&format!(r#"{{"key":"queue/q","version":1,{rest}}}"#)), None, "{rest}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_queue_is_stored_whole(
            name in "[a-z \"\\\\é/]{1,9}",
            overrides in any_overrides(),
            arguments in any_headers(),
            tags in prop::collection::btree_map("[a-z\"é]{1,5}", "[a-z \\\\]{0,5}", 0..3),
        ) {
            prop_assume!(check_table(&arguments).is_ok());
            let queue = Queue { overrides, arguments, tags, ..Queue::named(QueueName::new(&name).unwrap()) };
            let item = Item::Queue(queue.into());
            let entry = Entry::new(item.key(), 1, "team", Some(&item)).unwrap();
            prop_assert!(!entry.line.contains('\n'));
            prop_assert_eq!(entry.item, Some(item));
        }
    }
}
