//! Queues, exchanges and bindings, to and from their protobuf messages.

use super::policy::{overrides, policy_message, settings_message};
use crate::{
    api::sqs::native_attributes,
    catalog::QueueChange,
    components::pushes::{LastAnswer, PushStatus},
    consume::{Group, WindowStatus},
    error::Result,
    gateway::{QueueState, exchange_name, queue_name},
    message::{ShortText, duration::HumanDuration},
    proto::{self, duration_message, v1},
    topology::{Binding, Exchange, Queue, QueueType},
};

pub fn given(text: &str) -> Option<&str> {
    Some(text).filter(|text| !text.is_empty())
}

fn duration(field: &str, value: Option<prost_types::Duration>) -> Result<Option<HumanDuration>> {
    Ok(proto::duration(field, value)?.map(HumanDuration))
}

pub fn declaration(request: &v1::DeclareQueueRequest) -> Result<(Queue, QueueChange)> {
    let queue = Queue {
        kind: QueueType::parse(&request.r#type)?,
        ordered: request.ordered,
        max_length: request.max_length,
        message_ttl: duration("message_ttl", request.message_ttl)?,
        arguments: proto::headers(request.arguments.clone())?,
        ..Queue::named(queue_name(&request.queue)?)
    };
    let change = QueueChange {
        set: overrides(request.policy.as_ref())?,
        replaces_policy: request.policy.is_some(),
        tags: request.tags.iter().map(|(name, value)| (name.clone(), Some(value.clone()))).collect(),
        replaces_tags: !request.tags.is_empty(),
        sqs: native_attributes::to_set(request.sqs.clone()),
        if_new: request.if_new,
        replaces_sqs: !request.sqs.is_empty(),
        ..QueueChange::default()
    };
    Ok((queue, change))
}

pub fn change(request: &v1::UpdateQueueRequest) -> Result<QueueChange> {
    let removed = request.remove_tags.iter().map(|name| (name.clone(), None));
    let removed_sqs = request.remove_sqs.iter().map(|name| (name.clone(), None));
    Ok(QueueChange {
        sqs: removed_sqs.chain(native_attributes::to_set(request.sqs.clone())).collect(),
        set: overrides(request.policy.as_ref())?,
        reset: request.reset_keys.clone(),
        tags: removed.chain(request.tags.iter().map(|(name, value)| (name.clone(), Some(value.clone())))).collect(),
        ..QueueChange::default()
    })
}

pub fn binding(binding: Option<v1::Binding>) -> Result<Binding> {
    let v1::Binding { exchange, queue, to_exchange, routing_key, arguments } = binding.unwrap_or_default();
    let routing_key = ShortText::new(&routing_key).map_err(|error| error.at("routing_key"))?;
    let destination = Binding::parse_destination(&queue, &to_exchange)?;
    Ok(Binding::new(exchange_name(&exchange)?, destination, routing_key, proto::headers(arguments)?))
}

fn push_status_message(status: PushStatus) -> v1::PushStatus {
    v1::PushStatus {
        state: status.state.name().into(),
        problem: status.problem.unwrap_or_default(),
        problem_since: status.problem_since.map(proto::timestamp),
        paused_until: status.paused_until.map(proto::timestamp),
        replica: status.replica.unwrap_or_default(),
        in_flight: status.in_flight as u64,
        concurrency: status.concurrency as u64,
        last_answer: status.last_answer.map(|LastAnswer { at, status, detail }| v1::LastAnswer {
            at: Some(proto::timestamp(at)),
            status: status.unwrap_or_default().into(),
            detail,
        }),
    }
}

pub fn queue_message(queue @ QueueState { settings, counts, .. }: &QueueState) -> v1::Queue {
    let (depth, (kind, arguments)) = (counts.depth.unwrap_or_default(), queue.declaration.clone().unwrap_or_default());
    v1::Queue {
        name: String::from(&*settings.name),
        push_status: queue.push.clone().map(push_status_message),
        configured: queue.configured_keys.is_some(),
        exists: queue.exists,
        ready: depth.ready as u64,
        leased: counts.leased as u64,
        retrying: counts.retrying as u64,
        incomplete: counts.is_incomplete,
        scheduled: counts.scheduled as u64,
        dead: queue.dead as u64,
        consumers: depth.consumers as u64,
        policy: Some(policy_message(&queue.policy)),
        r#type: kind,
        max_length: settings.max_length,
        message_ttl: duration_message(settings.message_ttl),
        arguments: proto::fields(&arguments),
        tags: settings.tags.clone(),
        sqs: native_attributes::shown(settings),
        cataloged: queue.is_cataloged,
        configured_keys: queue.configured_keys.clone().unwrap_or_default(),
        paused: settings.pause.is_some(),
        paused_by: settings.pause.as_ref().map(|pause| pause.by.clone()).unwrap_or_default(),
        paused_at: settings.pause.as_ref().map(|pause| proto::timestamp(pause.at)),
        oldest_age_seconds: queue.oldest_age_seconds(),
        uncounted: counts.depth.is_none(),
        dead_shared: queue.is_dead_shared,
        bindings: queue.bindings.iter().flatten().map(binding_message).collect(),
        ordered: settings.ordered,
        window: counts.window.clone().map(window_message),
    }
}

pub fn group_message(group: Group) -> v1::BusyGroup {
    v1::BusyGroup {
        state: group.state.name().into(),
        group: group.group.unwrap_or_default(),
        id: group.id.unwrap_or_default(),
        attempt: group.attempt,
        reason: group.reason,
        retry_at: group.retry_at.map(proto::timestamp),
        failing_since: group.failing_since.map(proto::timestamp),
        messages: group.messages as u64,
    }
}

fn window_message(window: WindowStatus) -> v1::Window {
    v1::Window {
        owner: window.owner.unwrap_or_default(),
        messages: window.messages as u64,
        max_messages: window.max_messages as u64,
        bytes: window.bytes as u64,
        max_bytes: window.max_bytes as u64,
        groups: window.groups as u64,
        groups_in_flight: window.groups_in_flight as u64,
        overflow: window.overflow as u64,
        groups_blocked: window.groups_blocked as u64,
        failing_since: window.failing_since.map(proto::timestamp),
        busy_groups: window.busy_groups.into_iter().map(group_message).collect(),
    }
}

/// A queue of the catalog, as the request that would declare it.
pub fn definition_message(queue @ Queue { overrides, .. }: &Queue, broker: &str) -> v1::DeclareQueueRequest {
    v1::DeclareQueueRequest {
        queue: String::from(&*queue.name),
        broker: broker.into(),
        r#type: if queue.declare { queue.kind.name() } else { "" }.into(),
        max_length: queue.max_length,
        message_ttl: duration_message(queue.message_ttl),
        arguments: proto::fields(&queue.arguments),
        policy: Some(settings_message(overrides)),
        tags: queue.tags.clone(),
        sqs: native_attributes::shown(queue),
        ordered: queue.ordered,
        if_new: false,
    }
}

pub fn exchange_message(exchange: &Exchange) -> v1::Exchange {
    v1::Exchange {
        name: String::from(&*exchange.name),
        r#type: exchange.kind.clone(),
        alternate: exchange.alternate.as_deref().unwrap_or_default().into(),
        internal: exchange.internal,
        broadcast: Some(exchange.broadcast),
        arguments: proto::fields(&exchange.arguments),
    }
}

pub fn binding_message(binding: &Binding) -> v1::Binding {
    v1::Binding {
        exchange: String::from(&*binding.exchange),
        queue: binding.queue().map(|it| String::from(&**it)).unwrap_or_default(),
        to_exchange: binding.destination.exchange().into(),
        routing_key: String::from(&*binding.routing_key),
        arguments: proto::fields(&binding.arguments),
    }
}
