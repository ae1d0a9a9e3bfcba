//! `ReceiveMessage`.

use std::{borrow::Cow, collections::BTreeMap, time::Duration};

use axum::response::Response;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::{
    Call, Kind, Result,
    attributes::{self, MAX_VISIBILITY, MAX_WAIT},
    batch::MAX_ENTRIES,
    content::{self, Attributes, Wanted, md5, md5_of_attributes, system_attribute},
    reply,
    send::{GROUP, TRACE, sequence_number},
    within,
};
use crate::{
    api::bounds::Capped,
    broker::Received,
    consume::{Leased, PullKind, Settlement},
    gateway::{PullRequest, Pulled, QueueSettings},
    message::MessageId,
};

/// In each list of attributes that a receive asks for.
const MAX_NAMES: usize = 1000;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct ReceiveRequest {
    queue_url: Option<String>,
    attribute_names: Option<Capped<String>>,
    message_system_attribute_names: Option<Capped<String>>,
    message_attribute_names: Option<Capped<String>>,
    max_number_of_messages: Option<i64>,
    visibility_timeout: Option<i64>,
    wait_time_seconds: Option<i64>,
}

#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
struct Messages<'a> {
    #[serde(skip_serializing_if = "Vec::is_empty")]
    messages: Vec<MessageView<'a>>,
}

#[skip_serializing_none]
#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
struct MessageView<'a> {
    message_id: MessageId,
    receipt_handle: String,
    #[serde(rename = "MD5OfBody")]
    md5_of_body: String,
    body: Cow<'a, str>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    attributes: BTreeMap<&'static str, String>,
    #[serde(rename = "MD5OfMessageAttributes")]
    md5_of_attributes: Option<String>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    message_attributes: Attributes,
}

/// A visibility timeout of 0. It counts as a receive, and has no backoff.
pub(super) fn visible_again() -> Settlement {
    Settlement::Nack { delay: Some(Duration::ZERO), reason: "it was made visible again".into() }
}

pub(super) fn seconds(seconds: u32) -> Duration {
    Duration::from_secs(seconds.into())
}

fn names(field: &str, list: Option<Capped<String>>) -> Result<Vec<String>> {
    let Capped { items, count } = list.unwrap_or_default();
    if count > MAX_NAMES {
        let cause = format!("{field} has at most {MAX_NAMES} names, and this has {count}. Ask for All instead.");
        return Err(Kind::InvalidParameterValue.with(cause));
    }
    Ok(items)
}

/// Workers use it to tell the entries of a batch apart, so an AMQP publisher's message that has no UUID gets a new one.
fn message_id(message: &Received) -> MessageId {
    let ids = message.id.as_deref().into_iter().chain(message.properties.message_id.as_deref());
    ids.filter_map(|id| id.parse().ok()).next().or(message.later_id).unwrap_or_else(|| MessageId::new(Timestamp::now()))
}

/// Whether it is a dead letter, or was one. An ordered queue's messages are copied for no other reason.
fn has_moved(message: &Received) -> bool {
    message.is_copy || message.properties.headers.contains_key("x-death")
}

/// As in SQS, a message that has moved has its own id for one. Its first queue remembers the id that it was sent with, and
/// would take it for a repeat if it were sent back with that.
fn deduplication_id(message: &Received, id: MessageId, queue: &QueueSettings) -> Option<String> {
    let properties = &message.properties;
    let is_fifo = attributes::is_fifo(queue);
    if has_moved(message) {
        // The dead letters of a FIFO queue can be in `<queue>.dlq`, which is not one.
        let is_from_fifo = message.routing_key.ends_with(attributes::FIFO_SUFFIX);
        return (is_fifo || is_from_fifo).then(|| id.to_string());
    }
    properties.idempotency_key.clone().filter(|_| is_fifo)
}

impl Call<'_> {
    pub(super) async fn receive_message(&self, request: ReceiveRequest) -> Result<Response> {
        let settings = self.queue_at(request.queue_url.as_deref())?;
        let QueueSettings { queue, .. } = &settings;
        let max = within("MaxNumberOfMessages", request.max_number_of_messages, 1, MAX_ENTRIES)?;
        let wait = within("WaitTimeSeconds", request.wait_time_seconds, 0, MAX_WAIT)?;
        let wait = wait.or_else(|| queue.sqs.number("ReceiveMessageWaitTimeSeconds")).map(seconds);
        let visibility = within("VisibilityTimeout", request.visibility_timeout, 0, MAX_VISIBILITY)?;
        let mut system = names("AttributeNames", request.attribute_names)?;
        system.extend(names("MessageSystemAttributeNames", request.message_system_attribute_names)?);
        let wanted = Wanted::new(names("MessageAttributeNames", request.message_attribute_names)?);
        let is_a_look = visibility.unwrap_or_else(|| attributes::visibility(&settings)) == 0;
        let pull = PullRequest {
            max,
            max_per_group: max,
            max_bytes: self.context.limits().request.as_u64() as usize,
            wait: wait.map(|wait| wait.min(self.context.limits().wait)),
            deadline: None,
            kind: PullKind::Separate,
            visibility: if is_a_look { Some(seconds(1)) } else { visibility.map(seconds) },
        };
        let Pulled::Messages(leases) = self.context.pull(self.broker(), &queue.name, pull, &[]).await? else {
            unreachable!("the pull has no acks");
        };
        if is_a_look && !leases.is_empty() {
            let receipts: Vec<String> = leases.iter().map(Leased::receipt).collect();
            // One that fails ends with its lease.
            self.context.settle(self.broker(), &queue.name, &receipts, visible_again()).await?;
        }
        reply(&Messages {
            messages: leases.iter().map(|lease| self.view(lease, &settings, &system, &wanted)).collect(),
        })
    }

    fn view<'a>(
        &self,
        lease: &'a Leased,
        queue: &QueueSettings,
        system: &[String],
        wanted: &Wanted,
    ) -> MessageView<'a> {
        let (message, message_id) = (&lease.message, message_id(&lease.message));
        let (body, message_attributes) = content::from_message(&message.body, &message.properties.headers, wanted);
        let mut attributes = BTreeMap::new();
        if !system.is_empty() {
            let all = self.system_attributes(message, message_id, queue);
            let is_wanted = |name: &str| system.iter().any(|it| it == name || it == "All" || it == ".*");
            attributes
                .extend(all.into_iter().filter_map(|(name, value)| Some((name, value.filter(|_| is_wanted(name))?))));
        }
        MessageView {
            message_id,
            receipt_handle: self.handle_of(lease, &queue.queue.name),
            md5_of_body: md5(body.as_bytes()),
            body,
            attributes,
            md5_of_attributes: md5_of_attributes(&message_attributes),
            message_attributes,
        }
    }

    fn system_attributes(
        &self,
        message: &Received,
        id: MessageId,
        queue: &QueueSettings,
    ) -> [(&'static str, Option<String>); 9] {
        let (properties, now) = (&message.properties, Timestamp::now());
        // AMQP's timestamp has whole seconds. The gateway's id has the milliseconds.
        let sent_at =
            message.published_at.map(|at| if id.time().as_second() == at.as_second() { id.time() } else { at });
        let earlier_receives = message.died_in.as_ref().map_or(0, |(_, attempts)| *attempts);
        let sent_with = |name| system_attribute(&properties.headers, name);
        [
            ("ApproximateReceiveCount", Some(message.attempt.saturating_add(earlier_receives).to_string())),
            (
                "ApproximateFirstReceiveTimestamp",
                Some(message.first_leased_at.unwrap_or(now).as_millisecond().to_string()),
            ),
            ("DeadLetterQueueSourceArn", message.died_in.as_ref().map(|(queue, _)| self.arn_of(queue))),
            ("SentTimestamp", Some(sent_at.unwrap_or(now).as_millisecond().to_string())),
            ("SenderId", Some(self.settings.config.account_id.clone())),
            (TRACE, sent_with(TRACE).map(String::from)),
            (GROUP, properties.group.as_deref().or_else(|| sent_with(GROUP)).map(String::from)),
            ("MessageDeduplicationId", deduplication_id(message, id, queue)),
            ("SequenceNumber", attributes::is_fifo(queue).then(|| sequence_number(id))),
        ]
    }
}
