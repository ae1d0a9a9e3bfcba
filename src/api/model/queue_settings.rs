//! The bodies that declare and change a queue.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize, de::IgnoredAny};
use serde_json::{Map, Value};

use crate::{
    api::sqs::native_attributes,
    catalog::QueueChange,
    error::{Error, Result},
    json::arguments,
    message::{QueueName, duration::HumanDuration},
    topology::{PolicyOverrides, Queue, QueueType, Tags, with_policy_overrides},
};

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct DeclareQuery {
    /// The broker's name in the config; `default` if it is left out.
    pub broker: String,
    /// True to get a `topology-conflict`, and change nothing, if the queue exists.
    pub if_new: bool,
}

/// The same body, untyped. Only this tells a key that is `null` from one that is left out.
type Fields = Map<String, Value>;

with_policy_overrides!(
    #[serde_with::skip_serializing_none]
    #[derive(Default, Serialize, Deserialize, JsonSchema)]
    #[serde(deny_unknown_fields)]
    pub struct QueueSettings {
        /// `quorum`, the default, or `classic`.
        #[serde(rename = "type")]
        #[schemars(example = &"quorum")]
        pub kind: Option<String>,
        /// Whether the messages of one group are leased one at a time, in order. It cannot be changed later.
        pub ordered: Option<bool>,
        /// Publishes are refused while it holds this many ready messages.
        #[serde(default, deserialize_with = "crate::message::whole_number::optional")]
        pub max_length: Option<u32>,
        /// A message that has waited this long in it expires.
        pub message_ttl: Option<HumanDuration>,
        /// Further arguments for RabbitMQ, such as `x-max-priority`.
        pub arguments: Option<Map<String, Value>>,
        /// Up to 50 labels of your own, such as the team that owns it.
        pub tags: Option<Tags>,
        /// Its SQS attributes, such as `MaximumMessageSize`, with the values that SQS takes.
        pub sqs: Option<BTreeMap<String, String>>,
    }
);

with_policy_overrides!(
    /// A key that is left out stays as it is, and one that is `null` goes back to its default.
    #[derive(Deserialize, JsonSchema)]
    #[serde(deny_unknown_fields)]
    pub struct QueuePatch {
        /// The tags to set. One that is `null` is removed.
        tags: Option<BTreeMap<String, Option<String>>>,
        /// The SQS attributes to set, such as `MaximumMessageSize`. One that is `null` is removed.
        sqs: Option<BTreeMap<String, Option<String>>>,
        #[schemars(skip)]
        ordered: Option<bool>,
        #[serde(rename = "type")]
        #[schemars(skip)]
        _kind: Option<IgnoredAny>,
        #[serde(rename = "max_length")]
        #[schemars(skip)]
        _max_length: Option<IgnoredAny>,
        #[serde(rename = "message_ttl")]
        #[schemars(skip)]
        _message_ttl: Option<IgnoredAny>,
        #[serde(rename = "arguments")]
        #[schemars(skip)]
        _arguments: Option<IgnoredAny>,
    }
);

impl QueueSettings {
    pub fn into_declaration(self, name: QueueName, fields: &Fields) -> Result<(Queue, QueueChange)> {
        let change = QueueChange {
            set: self.policy_overrides(),
            replaces_policy: fields.keys().any(|key| PolicyOverrides::default().reset(key).is_ok()),
            replaces_tags: fields.contains_key("tags"),
            tags: self.tags.into_iter().flatten().map(|(name, value)| (name, Some(value))).collect(),
            replaces_sqs: fields.contains_key("sqs"),
            sqs: native_attributes::to_set(self.sqs.unwrap_or_default()),
            ..QueueChange::default()
        };
        let queue = Queue {
            kind: QueueType::parse(&self.kind.unwrap_or_default())?,
            ordered: self.ordered.unwrap_or_default(),
            max_length: self.max_length,
            message_ttl: self.message_ttl,
            arguments: arguments(self.arguments)?,
            ..Queue::named(name)
        };
        Ok((queue, change))
    }
}

impl QueuePatch {
    pub fn into_change(self, fields: &Fields) -> Result<QueueChange> {
        if let Some(key) =
            ["type", "max_length", "message_ttl", "arguments"].iter().find(|key| fields.contains_key(**key))
        {
            return Err(Error::invalid(format!(
                "{key}: RabbitMQ fixes this when a queue is declared; delete the queue and declare it again"
            )));
        }
        let nulls = |fields: &Fields, prefix: &str| -> Vec<String> {
            let keys = fields.iter().filter(|(key, value)| value.is_null() && *key != "tags" && *key != "sqs");
            keys.map(|(key, _)| format!("{prefix}{key}")).collect()
        };
        let with_parts = fields.iter().filter(|(key, _)| PolicyOverrides::default().reset(key).is_ok());
        let in_parts = with_parts.filter_map(|(key, value)| Some(nulls(value.as_object()?, &format!("{key}."))));
        Ok(QueueChange {
            set: self.policy_overrides(),
            reset: nulls(fields, "").into_iter().chain(in_parts.flatten()).collect(),
            replaces_tags: fields.get("tags").is_some_and(Value::is_null),
            tags: self.tags.unwrap_or_default(),
            replaces_sqs: fields.get("sqs").is_some_and(Value::is_null),
            sqs: self.sqs.unwrap_or_default(),
            ordered: self.ordered,
            ..QueueChange::default()
        })
    }
}
