//! The catalog's entries, in the shape of the config file.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::{
    api::sqs::native_attributes,
    error::{Error, Result},
    json::arguments,
    message::{QueueName, duration::HumanDuration, headers_to_json},
    topology::{PolicyOverrides, Queue, QueueType, SqsAttributes, Tags},
};

#[derive(Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Catalog")]
pub struct CatalogView<E, B, S> {
    /// The broker's vhost.
    pub vhost: String,
    /// The queues, by name.
    pub queues: Vec<QueueEntry>,
    /// The exchanges, by name.
    pub exchanges: Vec<E>,
    /// The bindings.
    pub bindings: Vec<B>,
    /// The schedules, by name.
    pub schedules: Vec<S>,
}

/// Only the keys that have been set for a queue.
#[serde_with::skip_serializing_none]
#[derive(Serialize, Deserialize, JsonSchema)]
// The command line must not export or apply an entry of which it understands only a part.
#[serde(deny_unknown_fields)]
#[schemars(!deny_unknown_fields)]
pub struct QueueEntry {
    /// Its name.
    pub name: String,
    /// False for a queue that someone else declares.
    pub declare: bool,
    /// `quorum` or `classic`.
    #[serde(rename = "type")]
    pub kind: Option<String>,
    /// Whether the messages of one group are leased one at a time, in order.
    pub ordered: bool,
    /// Publishes are refused while it holds this many ready messages.
    pub max_length: Option<u32>,
    /// A message that has waited this long in it expires.
    pub message_ttl: Option<HumanDuration>,
    /// Its further arguments.
    pub arguments: Map<String, Value>,
    /// Its policy keys.
    pub policy: PolicyOverrides,
    /// Its tags.
    pub tags: Tags,
    /// Its SQS attributes, if it has any.
    pub sqs: Option<BTreeMap<String, String>>,
}

impl From<&Queue> for QueueEntry {
    fn from(queue: &Queue) -> Self {
        Self {
            name: String::from(&*queue.name),
            declare: queue.declare,
            kind: queue.declare.then(|| queue.kind.name().into()),
            ordered: queue.ordered,
            max_length: queue.max_length,
            message_ttl: queue.message_ttl,
            arguments: headers_to_json(&queue.arguments),
            policy: queue.overrides.clone(),
            tags: queue.tags.clone(),
            sqs: Some(native_attributes::shown(queue)).filter(|sqs| !sqs.is_empty()),
        }
    }
}

impl TryFrom<QueueEntry> for Queue {
    type Error = Error;

    fn try_from(entry: QueueEntry) -> Result<Self> {
        Ok(Self {
            declare: entry.declare,
            kind: QueueType::parse(&entry.kind.unwrap_or_default())?,
            ordered: entry.ordered,
            max_length: entry.max_length,
            message_ttl: entry.message_ttl,
            arguments: arguments(Some(entry.arguments))?,
            overrides: entry.policy,
            tags: entry.tags,
            sqs: SqsAttributes(entry.sqs.unwrap_or_default()),
            ..Self::named(QueueName::new(&entry.name)?)
        })
    }
}
