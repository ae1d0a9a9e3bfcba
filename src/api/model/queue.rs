//! A queue as answers show it, and lists of queues.

use std::{borrow::Cow, collections::BTreeMap};

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use serde_with::skip_serializing_none;

use super::{groups::GroupView, topology::BindingView};
use crate::{
    api::sqs::native_attributes,
    components::pushes::PushStatus,
    consume::WindowStatus,
    gateway::{PurgeOutcome, QueueState},
    message::{duration::HumanDuration, headers_to_json, time::Rfc3339Time},
    topology::{ShownPolicy, Tags},
};

#[skip_serializing_none]
#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct QueueListQuery {
    /// The broker's name in the config; `default` if it is left out.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub broker: String,
    /// Only those whose names start with this.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub prefix: String,
    /// Only those whose names contain this, in any letter case.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub contains: String,
    /// The most in one page, up to `limits.batch`. By default all are listed.
    #[schemars(range(min = 1))]
    #[serde(default, deserialize_with = "crate::message::whole_number::optional")]
    pub max: Option<u32>,
    /// The `next` of the page before.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub cursor: String,
}

#[serde_with::skip_serializing_none]
#[derive(Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "QueueList")]
pub struct QueueList<Q> {
    /// Those that the token may inspect.
    pub queues: Vec<Q>,
    /// The `cursor` of the following page. The last has none.
    pub next: Option<String>,
    /// How many match, on all pages.
    pub total: usize,
    /// What the list covers.
    pub note: Cow<'static, str>,
}

#[skip_serializing_none]
#[derive(Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Queue")]
pub struct QueueView<'a> {
    /// Its name.
    pub name: Cow<'a, str>,
    /// Whether the config file lists it.
    pub configured: bool,
    /// The policy keys and tags that the config file sets, as in `backoff.max` and `tags.team`.
    pub configured_keys: Cow<'a, [String]>,
    /// Whether the catalog has an entry for it.
    pub cataloged: bool,
    /// False, in a list, for one that the broker does not have.
    pub exists: bool,
    /// Messages that can be pulled.
    pub ready: usize,
    /// True if `ready` and `consumers` are not known. A list does not count a queue that this would keep from expiring.
    pub uncounted: Option<bool>,
    /// Messages that are leased through the gateway.
    pub leased: usize,
    /// Messages whose last attempt has failed, and that wait for the next.
    pub retrying: usize,
    /// Delayed messages that were published to it, and are not due yet.
    pub scheduled: usize,
    /// True if a running gateway has not said what it holds, so that these counts may be too low.
    pub incomplete: Option<bool>,
    /// Its dead letters.
    pub dead: usize,
    /// True if `dead` includes the letters of other queues that have the same dead-letter queue.
    pub dead_shared: Option<bool>,
    /// AMQP consumers, including the gateway's own.
    pub consumers: usize,
    /// No ready message has waited longer than this. It is null until the queue has been seen empty or moving.
    #[serialize_always]
    pub oldest_age_seconds: Option<u64>,
    /// Whether its pulls come back empty.
    pub paused: bool,
    /// The token that paused it. It is empty on a gateway that has no tokens.
    pub paused_by: Option<Cow<'a, str>>,
    /// When it was paused.
    #[schemars(with = "Option<Rfc3339Time>")]
    pub paused_at: Option<Timestamp>,
    pub policy: ShownPolicy,
    /// Its tags.
    pub tags: Cow<'a, Tags>,
    /// The SQS attributes that are set, and that its policy does not express. It is left out if there are none.
    pub sqs: Option<BTreeMap<String, String>>,
    /// `quorum` or `classic`. With `management_url` it is whatever the broker says, for any queue.
    #[serde(rename = "type")]
    pub kind: Option<Cow<'a, str>>,
    /// Publishes are refused while it holds this many ready messages.
    pub max_length: Option<u32>,
    /// A message that has waited this long in it expires.
    pub message_ttl: Option<HumanDuration>,
    /// The further arguments that it was declared with. With `management_url`, all that the broker has.
    pub arguments: Option<Map<String, Value>>,
    /// Its known bindings that the token may see. A list leaves them out.
    pub bindings: Option<Vec<BindingView<'a>>>,
    /// Whether the messages of one group are leased one at a time, in order.
    pub ordered: bool,
    /// For an ordered queue that a replica is consuming.
    pub window: Option<WindowView<'a>>,
    /// For a queue with a `push`. A list leaves it out.
    pub push_status: Option<PushStatus>,
}

/// The unacked messages that the owner of an ordered queue holds. A group is leased only if its first message is here.
#[skip_serializing_none]
#[derive(Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Window")]
pub struct WindowView<'a> {
    /// The replica that owns the queue, if there are several.
    pub owner: Option<Cow<'a, str>>,
    /// The messages in it, leased or not.
    pub messages: usize,
    /// `limits.window`.
    pub max_messages: usize,
    /// Their size.
    pub bytes: usize,
    /// `limits.window_size`.
    pub max_bytes: usize,
    /// How many of its messages did not fit in that size. They are read again at a moment when the queue has no lease.
    pub overflow: usize,
    /// The groups that have messages in it. A message with no group counts as one.
    pub groups: usize,
    /// Those that have a message leased.
    pub groups_in_flight: usize,
    /// Those whose first message has failed, and waits for its next attempt.
    pub groups_blocked: usize,
    /// The earliest `failing_since` of its groups.
    #[schemars(with = "Option<Rfc3339Time>")]
    pub failing_since: Option<Timestamp>,
    /// Up to 100 of the blocked groups and then of those in flight, oldest first. It is empty in a list of queues.
    pub busy_groups: Vec<GroupView<'a>>,
}

impl<'a> From<&'a QueueState> for QueueView<'a> {
    fn from(queue @ QueueState { settings, declaration, counts, .. }: &'a QueueState) -> Self {
        let depth = counts.depth.unwrap_or_default();
        Self {
            name: (*settings.name).into(),
            configured: queue.configured_keys.is_some(),
            configured_keys: queue.configured_keys.as_deref().unwrap_or_default().into(),
            cataloged: queue.is_cataloged,
            exists: queue.exists,
            ready: depth.ready,
            uncounted: counts.depth.is_none().then_some(true),
            leased: counts.leased,
            retrying: counts.retrying,
            scheduled: counts.scheduled,
            incomplete: counts.is_incomplete.then_some(true),
            dead: queue.dead,
            dead_shared: queue.is_dead_shared.then_some(true),
            consumers: depth.consumers,
            oldest_age_seconds: queue.oldest_age_seconds(),
            paused: settings.pause.is_some(),
            paused_by: settings.pause.as_ref().map(|pause| Cow::from(&pause.by)),
            paused_at: settings.pause.as_ref().map(|pause| pause.at),
            policy: queue.policy.shown(),
            tags: Cow::Borrowed(&settings.tags),
            sqs: Some(native_attributes::shown(settings)).filter(|sqs| !sqs.is_empty()),
            kind: declaration.as_ref().map(|(kind, _)| Cow::from(kind)),
            max_length: settings.max_length,
            message_ttl: settings.message_ttl,
            arguments: declaration.as_ref().map(|(_, arguments)| headers_to_json(arguments)),
            bindings: queue.bindings.as_ref().map(|bindings| bindings.iter().map(Into::into).collect()),
            ordered: settings.ordered,
            push_status: queue.push.clone(),
            window: counts.window.as_ref().map(Into::into),
        }
    }
}

impl<'a> From<&'a WindowStatus> for WindowView<'a> {
    fn from(window: &'a WindowStatus) -> Self {
        let WindowStatus { messages, max_messages, bytes, max_bytes, groups, groups_in_flight, groups_blocked, .. } =
            *window;

        Self {
            owner: window.owner.as_deref().map(Cow::from),
            messages,
            max_messages,
            bytes,
            max_bytes,
            overflow: window.overflow,
            groups,
            groups_in_flight,
            groups_blocked,
            failing_since: window.failing_since,
            busy_groups: window.busy_groups.iter().map(Into::into).collect(),
        }
    }
}

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[schemars(rename = "Purge")]
pub struct PurgeBody {
    /// True to remove the leased, retrying and scheduled messages too.
    pub all: Option<bool>,
}

/// The result of a purge.
#[skip_serializing_none]
#[derive(Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "PurgedCount")]
pub struct Purged {
    /// How many messages were removed.
    pub count: usize,
    /// How many leased, retrying and scheduled messages the queue still has.
    pub remaining: usize,
    /// False if a running gateway was not reached. What that has fetched or leased may still be delivered.
    pub complete: bool,
    /// Why it is not complete, for people.
    pub detail: Option<String>,
}

impl From<PurgeOutcome> for Purged {
    fn from(PurgeOutcome { count, remaining, missed }: PurgeOutcome) -> Self {
        Self { count, remaining, complete: missed.is_none(), detail: missed.map(|error| error.detail) }
    }
}
