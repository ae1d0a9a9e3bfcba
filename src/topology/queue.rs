//! A queue, as the config file or the API describes it.

use std::{collections::BTreeMap, time::Duration};

use serde::{
    Deserialize,
    de::{self, IntoDeserializer},
};

use super::{
    DeadLetter, LeaseRules, Pause, PolicyLimits, PolicyOverrides, PushOverrides, QueuePolicy, SqsAttributes, arguments,
    longest_hold, with_policy_overrides,
};
use crate::{
    error::{Error, quoted},
    message::{
        Headers, QueueName, Value,
        duration::{HumanDuration, show},
    },
    setting::{ConfigError, any_case, check_duration, default_broker, require},
};

pub const MAX_TAGS: usize = 50;
const MAX_TAG_NAME_CHARS: usize = 128;
const MAX_TAG_VALUE_CHARS: usize = 256;

pub type Tags = BTreeMap<String, String>;

#[derive(Clone, Debug, Deserialize, PartialEq)]
#[serde(from = "WrittenQueue")]
pub struct Queue {
    pub name: QueueName,
    pub broker: String,
    /// False for a queue that someone else declares. Its type, limits and arguments are then unknown.
    pub declare: bool,
    pub kind: QueueType,
    pub ordered: bool,
    pub max_length: Option<u32>,
    pub message_ttl: Option<HumanDuration>,
    pub arguments: Headers,
    pub overrides: PolicyOverrides,
    pub tags: Tags,
    pub pause: Option<Pause>,
    /// The token that set `push` through the API. The endpoint's replies are published with its grants.
    pub pushed_by: Option<String>,
    pub sqs: SqsAttributes,
}

with_policy_overrides!(
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct WrittenQueue {
        name: QueueName,
        #[serde(default = "default_broker")]
        broker: String,
        #[serde(default = "yes")]
        declare: bool,
        #[serde(default, rename = "type", deserialize_with = "any_case")]
        kind: QueueType,
        #[serde(default)]
        ordered: bool,
        #[serde(default, deserialize_with = "crate::message::whole_number::optional")]
        max_length: Option<u32>,
        message_ttl: Option<HumanDuration>,
        #[serde(default, deserialize_with = "arguments")]
        arguments: Headers,
        #[serde(default)]
        tags: Tags,
    }
);

impl From<WrittenQueue> for Queue {
    fn from(written: WrittenQueue) -> Self {
        let overrides = written.policy_overrides().or(&PolicyOverrides::default());
        let WrittenQueue { name, broker, declare, kind, ordered, max_length, message_ttl, arguments, tags, .. } =
            written;
        Self {
            name,
            broker,
            declare,
            kind,
            ordered,
            max_length,
            message_ttl,
            arguments,
            overrides,
            tags,
            pause: None,
            pushed_by: None,
            sqs: SqsAttributes::default(),
        }
    }
}

#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
pub enum QueueType {
    #[default]
    Quorum,
    Classic,
}

fn yes() -> bool {
    true
}

impl QueueType {
    pub fn name(self) -> &'static str {
        match self {
            Self::Quorum => "quorum",
            Self::Classic => "classic",
        }
    }

    /// Empty means the default.
    pub fn parse(name: &str) -> Result<Self, Error> {
        if name.is_empty() {
            return Ok(Self::default());
        }
        any_case(name.into_deserializer())
            .map_err(|_: de::value::Error| Error::invalid("type: expected \"quorum\" or \"classic\""))
    }
}

impl Queue {
    /// The queue arguments that have a dedicated setting, each paired with that setting.
    pub const SETTINGS: [(&str, &str); 3] =
        [("x-queue-type", "type"), ("x-max-length", "max_length"), ("x-message-ttl", "message_ttl")];

    /// The argument that an ordered queue has.
    pub const SINGLE_CONSUMER: &str = "x-single-active-consumer";
    /// How long a declared queue lets a delivery stay unacked: the longest default lease, with a margin.
    pub const CONSUMER_TIMEOUT: Duration = Duration::from_secs(13 * 3600);
    /// What to do about a queue that is to be ordered, and exists.
    pub const TO_ORDER: &str = "RabbitMQ cannot add a single active consumer to a queue that exists. To migrate, declare an \
        ordered queue under a new name, point the publishers and bindings at it, let the workers empty the old queue, and \
        then move them too. Or delete the queue while it is empty, and declare it again";

    /// A queue with every setting at its default.
    pub fn named(name: QueueName) -> Self {
        Self {
            name,
            broker: default_broker(),
            declare: true,
            kind: QueueType::default(),
            ordered: false,
            max_length: None,
            message_ttl: None,
            arguments: Headers::new(),
            overrides: PolicyOverrides::default(),
            tags: Tags::new(),
            pause: None,
            pushed_by: None,
            sqs: SqsAttributes::default(),
        }
    }

    /// A queue that someone else declares, with nothing set.
    pub fn unmanaged(name: QueueName) -> Self {
        Self { declare: false, ..Self::named(name) }
    }

    pub fn without_policy(&self) -> Self {
        Self { broker: self.broker.clone(), ..Self::named(self.name.clone()) }.declared_as(self)
    }

    /// Takes from `other` the settings that the broker fixes when a queue is declared.
    #[must_use]
    pub fn declared_as(self, other: &Self) -> Self {
        let Self { declare, kind, ordered, max_length, message_ttl, arguments, .. } = other.clone();
        Self { declare, kind, ordered, max_length, message_ttl, arguments, ..self }
    }

    /// The first of those settings in which `other` differs.
    pub fn declaration_difference(&self, other: &Self) -> Option<&'static str> {
        let settings = [
            ("type", self.kind == other.kind),
            ("ordered", self.ordered == other.ordered),
            ("max_length", self.max_length == other.max_length),
            ("message_ttl", self.message_ttl == other.message_ttl),
            ("arguments", self.arguments == other.arguments),
        ];
        settings.into_iter().find(|(_, is_same)| !is_same).map(|(name, _)| name)
    }

    /// Lays a queue of the config file over the same queue in the catalog. What the config sets wins, key by key.
    #[must_use]
    pub fn over(&self, cataloged: &Self) -> Self {
        let tags = cataloged.tags.clone().into_iter().chain(self.tags.clone()).collect();
        Self { overrides: self.overrides.or(&cataloged.overrides), tags, ..cataloged.clone() }
            .declared_as(if self.declare { self } else { cataloged })
    }

    pub fn policy(&self, defaults: &QueuePolicy) -> QueuePolicy {
        QueuePolicy {
            dead_letter_queue: self.dead_letter_queue().cloned(),
            message_ttl: self.message_ttl.map(Duration::from),
            is_paused: self.pause.is_some(),
            is_ordered: self.ordered,
            ..self.overrides.apply_to(defaults)
        }
    }

    /// The queue that takes its dead letters, if that is not the default one.
    pub fn dead_letter_queue(&self) -> Option<&QueueName> {
        self.overrides.dead_letter_queue.as_ref().filter(|name| self.name.dead_letters().as_ref() != Ok(name))
    }

    /// Whether its `dead_letter_queue` is where the broker's own dead-lettering ends, and so is not the gateway's to declare.
    pub fn has_external_dead_letter_queue(&self, defaults: &QueuePolicy) -> bool {
        self.dead_letter_queue().is_some() && self.policy(defaults).dead_letter == DeadLetter::Broker
    }

    /// Whether the broker deletes it when it goes unused.
    pub fn expires(&self) -> bool {
        self.arguments.contains_key("x-expires")
    }

    /// After how long unused the broker deletes a queue with these arguments.
    pub fn expiry_in(arguments: &Headers) -> Option<Duration> {
        duration_argument(arguments, "x-expires")
    }

    /// The consumer timeout of a queue that the gateway declares with these arguments, from RabbitMQ 3.12.
    pub fn consumer_timeout_in(arguments: &Headers) -> Duration {
        duration_argument(arguments, "x-consumer-timeout").unwrap_or(Self::CONSUMER_TIMEOUT)
    }

    /// Whether counting its messages would keep it from expiring. A quorum queue does not take that for a use.
    pub fn is_renewed_by_counts(&self) -> bool {
        self.expires() && self.kind == QueueType::Classic
    }

    /// Whether it has a length limit, and refuses new messages at that limit instead of dropping its oldest.
    pub fn can_refuse_publishes(&self) -> bool {
        let is_bounded = self.max_length.is_some() || self.arguments.contains_key("x-max-length-bytes");
        is_bounded && self.arguments.get("x-overflow") != Some(&Value::Text("drop-head".into()))
    }

    pub fn check(&self) -> Result<(), ConfigError> {
        for (argument, setting) in Self::SETTINGS {
            require(
                !self.arguments.contains_key(argument),
                format_args!("use {setting}, not the argument {argument}"),
            )?;
        }
        if self.declare {
            require(self.name.dead_letters().is_ok(), "the name leaves no room for \".dlq\" in 255 bytes")?;
        } else {
            require(
                self.max_length.is_none() && self.message_ttl.is_none() && self.arguments.is_empty(),
                "max_length, message_ttl and arguments have no effect with declare = false",
            )?;
        }
        if self.ordered {
            require(self.declare, format_args!("ordered needs a queue that the gateway declares; {}", Self::TO_ORDER))?;
            let is_single = self.arguments.get(Self::SINGLE_CONSUMER).is_none_or(|value| *value == Value::Bool(true));
            require(is_single, format_args!("ordered cannot go with this {}", Self::SINGLE_CONSUMER))?;
            for argument in ["x-delivery-limit", "x-max-priority"] {
                require(!self.arguments.contains_key(argument), format_args!("ordered cannot go with {argument}"))?;
            }
        }
        self.message_ttl.map_or(Ok(()), |ttl| check_duration("message_ttl", ttl.0))?;
        self.check_tags()
    }

    fn check_tags(&self) -> Result<(), ConfigError> {
        require(self.tags.len() <= MAX_TAGS, format_args!("tags: a queue has at most {MAX_TAGS}"))?;
        let fits = |text: &str, most| text.chars().count() <= most && !text.contains(char::is_control);
        self.tags.iter().try_for_each(|(name, value)| {
            require(
                !name.is_empty() && fits(name, MAX_TAG_NAME_CHARS) && fits(value, MAX_TAG_VALUE_CHARS),
                format_args!(
                    "tags: {}: a name has 1 to {MAX_TAG_NAME_CHARS} characters and a value up to \
                     {MAX_TAG_VALUE_CHARS}, with no control characters",
                    quoted(name)
                ),
            )
        })
    }

    /// Refuses a `visibility` that no pull could use, on a broker where the queue has this consumer timeout.
    pub fn check_visibility(
        &self,
        rules: LeaseRules,
        visibility: Duration,
        consumer_timeout: Duration,
    ) -> Result<(), ConfigError> {
        let longest = longest_hold(consumer_timeout, self.ordered);
        let is_persisted = rules.allows_persisting(self.ordered, Self::expiry_in(&self.arguments));
        require(
            is_persisted || visibility <= longest,
            format_args!(
                "visibility must not be above {}: this queue's leases are not persisted, and the broker's consumer_timeout \
                 takes a message back after {}",
                show(longest),
                show(consumer_timeout)
            ),
        )
    }

    /// Checks the policy that it gets with these `defaults`.
    pub fn check_policy(&self, defaults: &QueuePolicy, limits: PolicyLimits) -> Result<(), ConfigError> {
        self.overrides.push.as_ref().map_or(Ok(()), PushOverrides::check)?;
        let (policy, PolicyOverrides { max_resends, dead_letter_queue, .. }) = (self.policy(defaults), &self.overrides);
        require(max_resends.is_none() || policy.tracking().is_some(), "max_resends has no effect without track")?;
        require(dead_letter_queue.as_ref() != Some(&self.name), "dead_letter_queue must be another queue")?;
        let header = self.overrides.group_header.as_deref();
        require(header.is_none() || self.ordered, "group_header has no effect without ordered")?;
        require(header != Some(""), "group_header is empty")?;
        policy.check(limits)
    }
}

fn duration_argument(arguments: &Headers, name: &str) -> Option<Duration> {
    match arguments.get(name)? {
        Value::Int(millis) => Some(Duration::from_millis(millis.unsigned_abs())),
        _ => None,
    }
}
