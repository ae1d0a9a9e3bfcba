//! A queue as answers show it, and lists of queues.

use std::{borrow::Cow, collections::BTreeMap};

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use serde_with::skip_serializing_none;

use super::topology::BindingView;
use crate::{
    api::sqs::native_attributes,
    consume::{BusyGroup, WindowStatus},
    gateway::QueueState,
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
    /// The most in one page, up to `limits.batch`. By default all are listed.
    #[schemars(range(min = 1))]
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
    /// How many have the prefix, on all pages.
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
    /// Delayed messages that were published to it, and are not due yet.
    pub scheduled: usize,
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
    /// Up to 100 of the blocked groups and then of those in flight, oldest first. It is empty in a list of queues.
    pub busy_groups: Vec<BusyGroupView<'a>>,
}

/// A group that cannot be leased now, and its first message.
#[skip_serializing_none]
#[derive(Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "BusyGroup")]
pub struct BusyGroupView<'a> {
    /// Its name. A message with no group has none.
    pub group: Option<Cow<'a, str>>,
    /// `blocked` or `in-flight`.
    pub state: Cow<'static, str>,
    /// The gateway's id of its first message.
    pub id: Option<Cow<'a, str>>,
    /// The attempt that this message is on, or waits for.
    pub attempt: u32,
    /// Why its last attempt failed.
    pub reason: Option<Cow<'a, str>>,
    /// If it is blocked, when the message can be leased again.
    #[schemars(with = "Option<Rfc3339Time>")]
    pub retry_at: Option<Timestamp>,
    /// How many of the group's messages the window has.
    pub messages: usize,
}

impl<'a> From<&'a QueueState> for QueueView<'a> {
    fn from(queue @ QueueState { settings, declaration, .. }: &'a QueueState) -> Self {
        let depth = queue.depth.unwrap_or_default();
        Self {
            name: (*settings.name).into(),
            configured: queue.configured_keys.is_some(),
            configured_keys: queue.configured_keys.as_deref().unwrap_or_default().into(),
            cataloged: queue.is_cataloged,
            exists: queue.exists,
            ready: depth.ready,
            uncounted: queue.depth.is_none().then_some(true),
            leased: queue.leased,
            scheduled: queue.scheduled,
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
            window: queue.window.as_ref().map(Into::into),
        }
    }
}

impl<'a> From<&'a WindowStatus> for WindowView<'a> {
    fn from(window: &'a WindowStatus) -> Self {
        let group_view = |group: &'a BusyGroup| BusyGroupView {
            group: group.group.as_deref().map(Cow::from),
            state: group.state().into(),
            id: group.id.as_deref().map(Cow::from),
            attempt: group.attempt,
            reason: Some(Cow::from(&group.reason)).filter(|reason| !reason.is_empty()),
            retry_at: group.retry_at,
            messages: group.messages,
        };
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
            busy_groups: window.busy_groups.iter().map(group_view).collect(),
        }
    }
}
