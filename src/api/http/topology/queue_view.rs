//! A queue as responses show it.

use std::collections::BTreeMap;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::{Map, Value};
use serde_with::skip_serializing_none;

use super::bindings::BindingView;
use crate::{
    api::sqs_attributes,
    consume::{BusyGroup, WindowStatus},
    gateway::QueueState,
    message::{duration::HumanDuration, headers_to_json, time::Rfc3339Time},
    topology::{ShownPolicy, Tags},
};

#[skip_serializing_none]
#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Queue")]
pub struct QueueView<'a> {
    /// Its name.
    name: &'a str,
    /// Whether the config file lists it.
    configured: bool,
    /// The policy keys and tags that the config file sets, as in `backoff.max` and `tags.team`.
    configured_keys: &'a [String],
    /// Whether the catalog has an entry for it.
    cataloged: bool,
    /// False, in a list, for one that the broker does not have.
    exists: bool,
    /// Messages that can be pulled.
    ready: usize,
    /// True if `ready` and `consumers` are not known. A list does not count a queue that this would keep from expiring.
    uncounted: Option<bool>,
    /// Messages that are leased through the gateway.
    leased: usize,
    /// Delayed messages that were published to it, and are not due yet.
    scheduled: usize,
    /// Its dead letters.
    dead: usize,
    /// True if `dead` includes the letters of other queues that have the same dead-letter queue.
    dead_shared: Option<bool>,
    /// AMQP consumers, including the gateway's own.
    consumers: usize,
    /// No ready message has waited longer than this. It is null until the queue has been seen empty or moving.
    #[serialize_always]
    oldest_age_seconds: Option<u64>,
    /// Whether its pulls come back empty.
    paused: bool,
    /// The token that paused it. It is empty on a gateway that has no tokens.
    paused_by: Option<&'a str>,
    /// When it was paused.
    #[schemars(with = "Option<Rfc3339Time>")]
    paused_at: Option<Timestamp>,
    policy: ShownPolicy,
    /// Its tags.
    tags: &'a Tags,
    /// The SQS attributes that are set, and that its policy does not express. It is left out if there are none.
    sqs: Option<BTreeMap<String, String>>,
    /// `quorum` or `classic`. With `management_url` it is whatever the broker says, for any queue.
    #[serde(rename = "type")]
    kind: Option<&'a str>,
    /// Publishes are refused while it holds this many ready messages.
    max_length: Option<u32>,
    /// A message that has waited this long in it expires.
    message_ttl: Option<HumanDuration>,
    /// The further arguments that it was declared with. With `management_url`, all that the broker has.
    arguments: Option<Map<String, Value>>,
    /// Its known bindings that the token may see. A list leaves them out.
    bindings: Option<Vec<BindingView<'a>>>,
    /// Whether the messages of one group are leased one at a time, in order.
    ordered: bool,
    /// For an ordered queue that a replica is consuming.
    window: Option<WindowView<'a>>,
}

/// The unacked messages that the owner of an ordered queue holds. A group is leased only if its first message is here.
#[skip_serializing_none]
#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Window")]
struct WindowView<'a> {
    /// The replica that owns the queue, if there are several.
    owner: Option<&'a str>,
    /// The messages in it, leased or not.
    messages: usize,
    /// `limits.window`.
    max_messages: usize,
    /// Their size.
    bytes: usize,
    /// `limits.window_size`.
    max_bytes: usize,
    /// How many of its messages did not fit in that size. They are read again at a moment when the queue has no lease.
    overflow: usize,
    /// The groups that have messages in it. A message with no group counts as one.
    groups: usize,
    /// Those that have a message leased.
    groups_in_flight: usize,
    /// Those whose first message has failed, and waits for its next attempt.
    groups_blocked: usize,
    /// Up to 100 of the blocked groups and then of those in flight, oldest first. It is empty in a list of queues.
    busy_groups: Vec<BusyGroupView<'a>>,
}

/// A group that cannot be leased now, and its first message.
#[skip_serializing_none]
#[derive(Serialize, JsonSchema)]
#[schemars(rename = "BusyGroup")]
struct BusyGroupView<'a> {
    /// Its name. A message with no group has none.
    group: Option<&'a str>,
    /// `blocked` or `in-flight`.
    state: &'static str,
    /// The gateway's id of its first message.
    id: Option<&'a str>,
    /// The attempt that this message is on, or waits for.
    attempt: u32,
    /// Why its last attempt failed.
    reason: Option<&'a str>,
    /// If it is blocked, when the message can be leased again.
    #[schemars(with = "Option<Rfc3339Time>")]
    retry_at: Option<Timestamp>,
    /// How many of the group's messages the window has.
    messages: usize,
}

impl<'a> From<&'a QueueState> for QueueView<'a> {
    fn from(queue @ QueueState { settings, declaration, .. }: &'a QueueState) -> Self {
        let depth = queue.depth.unwrap_or_default();
        Self {
            name: &settings.name,
            configured: queue.configured_keys.is_some(),
            configured_keys: queue.configured_keys.as_deref().unwrap_or_default(),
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
            paused_by: settings.pause.as_ref().map(|pause| &*pause.by),
            paused_at: settings.pause.as_ref().map(|pause| pause.at),
            policy: queue.policy.shown(),
            tags: &settings.tags,
            sqs: Some(sqs_attributes::shown(settings)).filter(|sqs| !sqs.is_empty()),
            kind: declaration.as_ref().map(|(kind, _)| kind.as_str()),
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
            group: group.group.as_deref(),
            state: group.state(),
            id: group.id.as_deref(),
            attempt: group.attempt,
            reason: Some(group.reason.as_str()).filter(|reason| !reason.is_empty()),
            retry_at: group.retry_at,
            messages: group.messages,
        };
        let WindowStatus { messages, max_messages, bytes, max_bytes, groups, groups_in_flight, groups_blocked, .. } =
            *window;
        let (owner, busy_groups) = (window.owner.as_deref(), window.busy_groups.iter().map(group_view).collect());
        Self {
            owner,
            messages,
            max_messages,
            bytes,
            max_bytes,
            overflow: window.overflow,
            groups,
            groups_in_flight,
            groups_blocked,
            busy_groups,
        }
    }
}
