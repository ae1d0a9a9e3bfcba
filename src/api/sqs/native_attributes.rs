//! A queue's SQS attributes as the other APIs show and take them: those that its policy cannot express.

use std::{collections::BTreeMap, time::Duration};

use super::{
    Fault,
    attributes::{self, CREATED, FIFO_SUFFIX, MODIFIED, POLICY_KEYS, REDRIVE, VISIBILITY, Values},
};
use crate::{
    catalog::QueueChange,
    error::{Error, Result},
    gateway::{RequestContext, queue_name},
    topology::{Queue, SqsAttributes},
};

/// It leaves out the timestamps, which a copy of the queue must not share, and what the policy has since overridden.
pub fn shown(Queue { sqs, overrides, .. }: &Queue) -> Values {
    let is_in_force = |name: &str, value: &str| match name {
        CREATED | MODIFIED => false,
        VISIBILITY => overrides.visibility.is_some_and(|visibility| visibility.0 == Duration::from_secs(1)),
        REDRIVE => attributes::parse_redrive(value).is_ok_and(|policy| {
            policy == overrides.dead_letter_queue.clone().zip(overrides.max_deliveries.map(|count| count.0))
        }),
        _ => true,
    };
    sqs.0.clone().into_iter().filter(|(name, value)| is_in_force(name, value)).collect()
}

/// Checks the values in `change.sqs` as `SetQueueAttributes` does, and adds the policy keys that they stand for.
fn checked(mut change: QueueChange, queue: &Queue) -> Result<QueueChange> {
    let invalid = |fault: Fault| Error::invalid(fault.message).at("sqs");
    for name in change.sqs.keys() {
        let is_timestamp = [CREATED, MODIFIED].contains(&name.as_str());
        if is_timestamp { Err(attributes::unknown(name)) } else { attributes::check_name(name) }.map_err(invalid)?;
    }
    let values: Values = change.sqs.extract_if(.., |_, value| value.is_some()).filter_map(given).collect();
    // Only the removals are left. That of `VisibilityTimeout` is of the stored "0", and leaves the policy alone.
    let removed_keys =
        change.sqs.keys().filter(|name| *name != VISIBILITY).filter_map(|name| attributes::policy_key(name));
    change.reset.extend(removed_keys.map(String::from));
    if values.is_empty() {
        return Ok(change);
    }
    let is_fifo = queue.ordered && queue.name.ends_with(FIFO_SUFFIX);
    let implied = attributes::to_change(&values, is_fifo, queue.sqs.get(CREATED).is_some()).map_err(invalid)?;
    let own = change.set.values();
    let differs = |(key, value): &(String, _)| own.get(key).is_some_and(|own| own != value);
    if let Some((key, _)) = implied.set.values().into_iter().find(differs) {
        let name = POLICY_KEYS.iter().find(|(_, own)| *own == key).map_or(REDRIVE, |(name, _)| name);
        return Err(Error::invalid(format!("sqs: {name} disagrees with {key}; change both, or leave one out")));
    }
    change.set = change.set.or(&implied.set);
    change.reset.extend(implied.reset);
    change.sqs.extend(implied.sqs);
    Ok(change)
}

/// The same, for a queue that exists.
pub fn checked_update(context: &RequestContext, broker: &str, name: &str, change: QueueChange) -> Result<QueueChange> {
    if change.sqs.is_empty() {
        return Ok(change);
    }
    checked(change, &context.queue_settings(broker, &queue_name(name)?)?.queue)
}

/// The same, for a declaration of `declared`. If that queue exists, it stays an SQS queue.
pub fn checked_declaration(
    context: &RequestContext,
    broker: &str,
    declared: &Queue,
    change: QueueChange,
) -> Result<QueueChange> {
    if change.sqs.is_empty() {
        return Ok(change);
    }
    let sqs = context.queue_settings(broker, &declared.name)?.queue.sqs.clone();
    checked(change, &Queue { sqs, ..declared.clone() })
}

/// The queue as a gateway will record it.
pub fn normalized(mut queue: Queue) -> Result<Queue> {
    if queue.sqs.get(SqsAttributes::DELAY).or(queue.sqs.get(SqsAttributes::RETENTION)).is_some() {
        queue.sqs.ensure_max_size();
    }
    let change =
        QueueChange { set: queue.overrides.clone(), sqs: to_set(queue.sqs.0.clone()), ..QueueChange::default() };
    // The gateway's config file may declare it as ordered.
    let change = checked(change, &Queue { ordered: queue.ordered || !queue.declare, ..queue.clone() })?;
    let mut queue = Queue { overrides: change.set, ..queue };
    queue.sqs.0 = change.sqs.into_iter().filter_map(given).collect();
    queue.sqs.0 = shown(&queue);
    Ok(queue)
}

pub fn to_set(values: Values) -> BTreeMap<String, Option<String>> {
    values.into_iter().map(|(name, value)| (name, Some(value))).collect()
}

fn given((name, value): (String, Option<String>)) -> Option<(String, String)> {
    Some((name, value?))
}
