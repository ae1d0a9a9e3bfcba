//! A queue's attributes, to and from its policy and the [`SqsAttributes`] that the catalog keeps for it.

use std::{collections::BTreeMap, time::Duration};

use jiff::Timestamp;
use serde::Deserialize;
use serde_json::json;
use serde_with::{DisplayFromStr, PickFirst, serde_as};

use super::{Call, Fault, Kind, Result};
use crate::{
    catalog::QueueChange,
    error::quoted,
    gateway::{QueueSettings, QueueState},
    message::{QueueName, duration::HumanDuration, whole_number::WholeNumber},
    topology::{DeadLetter, SqsAttributes},
};

pub const MAX_DELAY: u32 = 900;
pub const MAX_WAIT: u32 = 20;
pub const MAX_VISIBILITY: u32 = 43_200;
pub const MAX_MESSAGE: u32 = SqsAttributes::DEFAULT_MAX_SIZE;
pub const FIFO_SUFFIX: &str = ".fifo";
/// In microseconds, which tell a queue from an earlier one of its name.
pub const CREATED: &str = QueueChange::SQS_CREATED;
pub const MODIFIED: &str = QueueChange::SQS_MODIFIED;
pub const VISIBILITY: &str = "VisibilityTimeout";
pub const REDRIVE: &str = "RedrivePolicy";
const MAX_STORED_JSON: usize = 1024;
/// Without a `RedrivePolicy`, a message comes again until it is deleted.
const UNLIMITED: u32 = u32::MAX;

/// Each number's name, least and greatest value, and default.
const NUMBERS: [(&str, u32, u32, Option<u32>); 6] = [
    (SqsAttributes::DELAY, 0, MAX_DELAY, Some(0)),
    (SqsAttributes::RETENTION, 1, 1_209_600, None),
    (SqsAttributes::MAX_SIZE, 1024, MAX_MESSAGE, Some(MAX_MESSAGE)),
    ("ReceiveMessageWaitTimeSeconds", 0, MAX_WAIT, Some(0)),
    ("KmsDataKeyReusePeriodSeconds", 60, 86_400, None),
    (VISIBILITY, 0, MAX_VISIBILITY, None),
];
/// The attributes that are policy keys, each with its key.
pub const POLICY_KEYS: [(&str, &str); 3] =
    [(VISIBILITY, "visibility"), (SqsAttributes::DELAY, "delay"), (SqsAttributes::RETENTION, "retention")];
/// Each one's name and values, of which the first is the default. Only FIFO queues have them.
const CHOICES: [(&str, [&str; 2]); 3] = [
    ("ContentBasedDeduplication", ["false", "true"]),
    ("DeduplicationScope", ["queue", "messageGroup"]),
    ("FifoThroughputLimit", ["perQueue", "perMessageGroupId"]),
];
/// Each one's name, the only value that claims no protection, and why the others are refused.
const PROTECTIONS: [(&str, &str, &str); 3] = [
    ("KmsMasterKeyId", "", "The gateway does not encrypt messages; encrypt the disks of the broker and the journal."),
    (
        "SqsManagedSseEnabled",
        "false",
        "The gateway does not encrypt messages; encrypt the disks of the broker and the journal.",
    ),
    ("Policy", "", "Access is set by the grants of tokens."),
];
const COUNTS: [&str; 3] =
    ["ApproximateNumberOfMessages", "ApproximateNumberOfMessagesNotVisible", "ApproximateNumberOfMessagesDelayed"];

pub type Values = BTreeMap<String, String>;

#[serde_as]
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct RedrivePolicy {
    dead_letter_target_arn: String,
    #[serde_as(as = "PickFirst<(_, DisplayFromStr)>")]
    max_receive_count: u32,
}

pub fn is_fifo(QueueSettings { queue, .. }: &QueueSettings) -> bool {
    queue.ordered && queue.name.ends_with(FIFO_SUFFIX)
}

/// In seconds. A lease cannot last 0, so the catalog has that apart, beside a policy of one second.
pub fn visibility(QueueSettings { queue, policy, .. }: &QueueSettings) -> u32 {
    match policy.visibility.as_secs_f64().ceil() as u32 {
        1 if queue.sqs.number(VISIBILITY) == Some(0) => 0,
        seconds => seconds,
    }
}

/// The policy key that an attribute stands for, if it is one by itself.
pub fn policy_key(name: &str) -> Option<&'static str> {
    POLICY_KEYS.iter().find(|(attribute, _)| *attribute == name).map(|(_, key)| *key)
}

pub fn needs_counts(names: &[String]) -> bool {
    names.iter().any(|name| name == "All" || COUNTS.contains(&name.as_str()))
}

pub fn check_name(name: &str) -> Result<()> {
    let others = [CREATED, MODIFIED, REDRIVE, "All", "QueueArn", "FifoQueue", "RedriveAllowPolicy"];
    let known = NUMBERS.map(|it| it.0).into_iter().chain(CHOICES.map(|it| it.0)).chain(PROTECTIONS.map(|it| it.0));
    if known.chain(COUNTS).chain(others).any(|known| known == name) { Ok(()) } else { Err(unknown(name)) }
}

pub fn unknown(name: &str) -> Fault {
    Kind::InvalidAttributeName.with(format!("Unknown Attribute {}.", quoted(name).trim_matches('"')))
}

fn invalid(name: &str, reason: impl std::fmt::Display) -> Fault {
    Kind::InvalidAttributeValue.with(format!("Invalid value for the parameter {name}. Reason: {reason}"))
}

/// The target and the count. `None` if the text removes the policy.
pub fn parse_redrive(text: &str) -> Result<Option<(QueueName, u32)>> {
    if matches!(text.trim(), "" | "{}") {
        return Ok(None);
    }
    let refuse = |reason: &str| Fault::parameter(REDRIVE, quoted(text), reason);
    let policy: RedrivePolicy = serde_json::from_str(text)
        .map_err(|_| refuse("It must be JSON with deadLetterTargetArn and maxReceiveCount."))?;
    if !(1..=1000).contains(&policy.max_receive_count) {
        return Err(refuse("maxReceiveCount must be from 1 to 1000."));
    }
    let target = Call::name_in("deadLetterTargetArn", Some(&policy.dead_letter_target_arn));
    Ok(Some((target.map_err(|_| refuse("Dead letter target does not exist."))?, policy.max_receive_count)))
}

/// What a new queue has where its creator says nothing.
pub fn defaults() -> Values {
    let max_size = MAX_MESSAGE.to_string();
    [(VISIBILITY, "30"), (SqsAttributes::RETENTION, "345600"), (SqsAttributes::MAX_SIZE, &max_size), (REDRIVE, "")]
        .map(|(name, value)| (name.into(), value.into()))
        .into()
}

/// `is_sqs_queue` says that the queue is or was created through this API.
pub fn to_change(values: &Values, is_fifo: bool, is_sqs_queue: bool) -> Result<QueueChange> {
    let mut change = QueueChange::default();
    for (name, value) in values {
        let (name, mut stored) = (name.as_str(), Some(value.trim().to_owned()));
        if let Some((_, least, most, _)) = NUMBERS.iter().find(|it| it.0 == name) {
            let number = value.trim().parse().ok().filter(|number| (least..=most).contains(&number));
            let number: u32 = number
                .ok_or_else(|| invalid(name, format_args!("It must be a whole number from {least} to {most}.")))?;
            let seconds = |number: u32| Some(HumanDuration(Duration::from_secs(number.into())));
            match name {
                VISIBILITY => change.set.visibility = seconds(number.max(1)),
                SqsAttributes::DELAY => change.set.delay = seconds(number),
                SqsAttributes::RETENTION => change.set.retention = seconds(number),
                _ => {}
            }
            stored = (policy_key(name).is_none() || (name == VISIBILITY && number == 0)).then(|| number.to_string());
        } else if let Some((_, choices)) = CHOICES.iter().find(|it| it.0 == name) {
            let choice = choices.iter().find(|choice| choice.eq_ignore_ascii_case(value.trim()));
            let choice =
                choice.ok_or_else(|| invalid(name, format_args!("It must be {} or {}.", choices[0], choices[1])))?;
            if !is_fifo && *choice != choices[0] {
                return Err(invalid(name, "Only a FIFO queue has it."));
            }
            stored = is_fifo.then(|| (*choice).into());
        } else if let Some((_, harmless, reason)) = PROTECTIONS.iter().find(|it| it.0 == name) {
            stored =
                if value.trim().eq_ignore_ascii_case(harmless) { None } else { return Err(invalid(name, reason)) };
        } else if name == "RedriveAllowPolicy" {
            stored = stored.filter(|text| !text.is_empty());
            let allows_all =
                |text: &String| serde_json::from_str(text).ok() == Some(json!({ "redrivePermission": "allowAll" }));
            if !stored.as_ref().is_none_or(allows_all) {
                return Err(invalid(
                    name,
                    "Only allowAll is possible. Naming a dead-letter queue takes the grant to manage it.",
                ));
            }
            // JSON can be padded, and every gateway keeps the text.
            if value.len() >= MAX_STORED_JSON {
                return Err(invalid(name, format_args!("It must be shorter than {MAX_STORED_JSON} bytes.")));
            }
        } else if name == REDRIVE {
            let redrive = parse_redrive(value)?;
            change.reset = vec!["dead_letter_queue".into(), "max_deliveries".into()];
            change.set.max_deliveries =
                redrive.as_ref().map(|(_, count)| *count).or(is_sqs_queue.then_some(UNLIMITED)).map(WholeNumber);
            change.set.dead_letter = is_sqs_queue.then_some(DeadLetter::Gateway);
            // It reads back as it was written, unless SQS would make a number of its count.
            let has_number =
                serde_json::from_str::<serde_json::Value>(value).is_ok_and(|it| it["maxReceiveCount"].is_number());
            (change.set.dead_letter_queue, stored) =
                (redrive.map(|(target, _)| target), stored.filter(|it| has_number && it.len() < MAX_STORED_JSON));
        } else if name == "FifoQueue" {
            if value.trim().eq_ignore_ascii_case("true") != is_fifo {
                return Err(invalid(name, "A queue's type cannot be changed."));
            }
            continue;
        } else {
            return Err(unknown(name));
        }
        change.sqs.insert(name.into(), stored);
    }
    change.sqs.insert(MODIFIED.into(), Some(Timestamp::now().as_microsecond().to_string()));
    Ok(change)
}

/// The first of `values` in which the queue differs.
pub fn difference<'a>(values: &'a Values, queue: &QueueSettings, current: &Values) -> Result<Option<&'a str>> {
    let wanted = to_change(values, is_fifo(queue), true)?;
    let differs = |name: &&String| match (name.as_str(), current.get(*name)) {
        (attribute, now) if policy_key(attribute).is_some() => {
            now.and_then(|it| it.parse::<u32>().ok()) != values[*name].trim().parse().ok()
        }
        (REDRIVE, now) => parse_redrive(now.map_or("", String::as_str)).ok() != parse_redrive(&values[*name]).ok(),
        (_, now) => wanted.sqs.get(*name).and_then(Option::as_ref).is_some_and(|value| Some(value) != now),
    };
    Ok(values.keys().find(differs).map(String::as_str))
}

impl Call<'_> {
    /// All its attributes. The counts need its `state`.
    pub(super) fn attributes(
        &self,
        settings @ QueueSettings { queue, policy, .. }: &QueueSettings,
        state: Option<&QueueState>,
    ) -> Values {
        let numbers = NUMBERS
            .iter()
            .filter_map(|(name, _, _, default)| Some((*name, queue.sqs.number(name).or(*default)?.to_string())));
        let mut values: BTreeMap<&str, String> = numbers.collect();
        values.insert(VISIBILITY, visibility(settings).to_string());
        for (name, time) in [(SqsAttributes::DELAY, policy.delay), (SqsAttributes::RETENTION, policy.retention)] {
            values.extend(time.map(|time| (name, time.as_millis().div_ceil(1000).to_string())));
        }
        values.extend([("QueueArn", self.arn_of(&queue.name)), ("SqsManagedSseEnabled", "false".into())]);
        for name in [CREATED, MODIFIED] {
            let micros: u64 = queue.sqs.get(name).and_then(|micros| micros.parse().ok()).unwrap_or(0);
            values.insert(name, (micros / 1_000_000).to_string());
        }
        values.extend(queue.sqs.get("RedriveAllowPolicy").map(|policy| ("RedriveAllowPolicy", policy.into())));
        if is_fifo(settings) {
            values.insert("FifoQueue", "true".into());
            values.extend(CHOICES.map(|(name, [default, _])| (name, queue.sqs.get(name).unwrap_or(default).into())));
        }
        let has_limit = policy.max_deliveries != UNLIMITED && policy.dead_letter == DeadLetter::Gateway;
        if let Some(target) = policy.dead_letters_of(&queue.name).filter(|_| has_limit) {
            let made = json!({ "deadLetterTargetArn": self.arn_of(&target), "maxReceiveCount": policy.max_deliveries });
            let in_force = Some((target, policy.max_deliveries));
            let written = queue.sqs.get(REDRIVE).filter(|text| parse_redrive(text).is_ok_and(|it| it == in_force));
            values.insert(REDRIVE, written.map_or_else(|| made.to_string(), String::from));
        }
        let counts =
            state.map(|QueueState { counts, .. }| [counts.ready(), counts.leased + counts.retrying, counts.scheduled]);
        values.extend(COUNTS.into_iter().zip(counts.into_iter().flatten().map(|count| count.to_string())));
        values.into_iter().map(|(name, value)| (name.into(), value)).collect()
    }
}
