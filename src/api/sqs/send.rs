//! `SendMessage` and `SendMessageBatch`.

use std::time::Duration;

use axum::{http::HeaderValue, response::Response};
use futures_util::future::join_all;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::{
    Call, Fault, Kind, Result,
    attributes::{self, FIFO_SUFFIX, MAX_DELAY, MAX_MESSAGE},
    batch::{Answer, Batch, Entry},
    content::{self, Attributes, md5, md5_of_attributes, size_of_attributes},
    reply, required, within,
};
use crate::{
    error::quoted,
    gateway::{PublishOptions, QueueSettings},
    journal::State,
    message::{Deduplication, Draft, Headers, MessageId, Value, duration::HumanDuration},
    publish::PublishOutcome,
    topology::SqsAttributes,
};

pub const TRACE: &str = "AWSTraceHeader";
pub const GROUP: &str = "MessageGroupId";
/// It is `pending` if the broker has yet to confirm a message that the answer calls sent.
const STATE: &str = "consign-state";
const MAX_ID: usize = 128;

/// A request, or an entry of a batch.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Outbound {
    queue_url: Option<String>,
    id: String,
    message_body: Option<String>,
    delay_seconds: Option<i64>,
    message_attributes: Option<Attributes>,
    message_system_attributes: Option<Attributes>,
    message_deduplication_id: Option<String>,
    message_group_id: Option<String>,
}

#[skip_serializing_none]
#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
struct Sent {
    message_id: MessageId,
    sequence_number: Option<String>,
    #[serde(rename = "MD5OfMessageBody")]
    md5_of_body: String,
    #[serde(rename = "MD5OfMessageAttributes")]
    md5_of_attributes: Option<String>,
    #[serde(rename = "MD5OfMessageSystemAttributes")]
    md5_of_system_attributes: Option<String>,
    #[serde(skip)]
    is_pending: bool,
}

impl Entry for Outbound {
    fn take_id(&mut self) -> String {
        std::mem::take(&mut self.id)
    }
}

/// Ids ascend in the order in which one replica accepts messages.
pub fn sequence_number(id: MessageId) -> String {
    u128::from_be_bytes(id.to_bytes()).to_string()
}

fn check_id(name: &str, id: Option<String>) -> Result<Option<String>> {
    match id {
        Some(id) if !(1..=MAX_ID).contains(&id.len()) || !id.bytes().all(|byte| byte.is_ascii_graphic()) => {
            Err(Fault::parameter(name, quoted(&id), "It has 1 to 128 ASCII letters, digits and punctuation marks."))
        }
        id => Ok(id),
    }
}

fn wrong_queue_type(name: &str, value: impl std::fmt::Display) -> Fault {
    Fault::parameter(name, value, "The request include parameter that is not valid for this queue type.")
}

impl Outbound {
    fn size(&self) -> usize {
        self.message_body.as_ref().map_or(0, String::len)
            + self.message_attributes.as_ref().map_or(0, size_of_attributes)
    }

    /// In a batch, these fail the whole request, so that no message of a group overtakes this one.
    fn check_fifo(&self, queue: &QueueSettings) -> Result<()> {
        if attributes::is_fifo(queue) {
            required(GROUP, self.message_group_id.as_ref())?;
            if self.message_deduplication_id.is_none() && !queue.queue.sqs.is_true("ContentBasedDeduplication") {
                return Err(Kind::InvalidParameterValue.with(
                    "The queue should either have ContentBasedDeduplication enabled or MessageDeduplicationId provided explicitly",
                ));
            }
        }
        Ok(())
    }

    /// The message, and its answer with no id yet.
    fn into_draft(self, settings @ QueueSettings { queue, .. }: &QueueSettings) -> Result<(Draft, Sent)> {
        let most = queue.sqs.number(SqsAttributes::MAX_SIZE).unwrap_or(MAX_MESSAGE);
        if self.size() > most as usize {
            let cause =
                format!("One or more parameters are invalid. Reason: Message must be shorter than {most} bytes.");
            return Err(Kind::InvalidParameterValue.with(cause));
        }
        let body = required("MessageBody", self.message_body.filter(|body| !body.is_empty()))?;
        let (attributes, system) =
            (self.message_attributes.unwrap_or_default(), self.message_system_attributes.unwrap_or_default());
        let sent = Sent {
            message_id: MessageId::MIN,
            sequence_number: attributes::is_fifo(settings).then(String::new),
            md5_of_body: md5(body.as_bytes()),
            md5_of_attributes: md5_of_attributes(&attributes),
            md5_of_system_attributes: md5_of_attributes(&system),
            is_pending: false,
        };
        let (mut draft, mut extras) = (Draft { queue: String::from(&*queue.name), ..Draft::default() }, Headers::new());
        for (name, attribute) in system {
            let unknown = || {
                Fault::parameter(
                    "MessageSystemAttributes",
                    quoted(&name),
                    format_args!("Only a String named {TRACE} is known."),
                )
            };
            extras.insert(
                TRACE.into(),
                Value::Text(attribute.string_value.filter(|_| name == TRACE).ok_or_else(unknown)?),
            );
        }
        let (delay, group) =
            (within("DelaySeconds", self.delay_seconds, 0, MAX_DELAY)?, check_id(GROUP, self.message_group_id)?);
        let key = check_id("MessageDeduplicationId", self.message_deduplication_id)?;
        if queue.ordered {
            // The queue's own delay is served by its owner, because a wait would change the order.
            if let Some(delay @ 1..) = delay {
                return Err(wrong_queue_type("DelaySeconds", delay));
            }
            let digest = || ring::digest::digest(&ring::digest::SHA256, body.as_bytes());
            let by_content = || digest().as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
            let key = key.or_else(|| queue.sqs.is_true("ContentBasedDeduplication").then(by_content));
            let scope = group.as_deref().filter(|_| queue.sqs.get("DeduplicationScope") == Some("messageGroup"));
            // A queue that is deleted and created again starts afresh.
            let scope = [queue.sqs.get(attributes::CREATED), scope].map(Option::unwrap_or_default).join(" ");
            (draft.deduplication, draft.options.group) = (key.map(|id| Deduplication { id, scope }), group);
        } else {
            key.map_or(Ok(()), |key| Err(wrong_queue_type("MessageDeduplicationId", key)))?;
            extras.extend(group.map(|group| (GROUP.into(), Value::Text(group))));
            draft.options.delay = delay.map(|seconds| HumanDuration(Duration::from_secs(seconds.into())));
        }
        (draft.body, draft.headers) = content::to_message(body, &attributes, extras)?;
        Ok((draft, sent))
    }
}

fn with_state(mut response: Response, is_pending: bool) -> Response {
    response.headers_mut().insert(STATE, HeaderValue::from_static(if is_pending { "pending" } else { "confirmed" }));
    response
}

impl Call<'_> {
    fn publish_options(&self) -> PublishOptions {
        PublishOptions { broker: self.broker().into(), ..PublishOptions::default() }
    }

    /// A replica that has yet to hear of a new FIFO queue would send the message with no order and no deduplication.
    async fn check_is_known(&self, QueueSettings { queue, .. }: &QueueSettings, message: &Outbound) -> Result<()> {
        if queue.declare || queue.ordered || message.message_group_id.is_none() || !queue.name.ends_with(FIFO_SUFFIX) {
            return Ok(());
        }
        Box::pin(self.context.find_queue(self.broker(), &queue.name)).await?;
        Err(Kind::ServiceUnavailable
            .with("This gateway does not know the queue as a FIFO queue. If it was just created, send again shortly."))
    }

    pub(super) async fn send_message(&self, message: Outbound) -> Result<Response> {
        let queue = self.queue_at(message.queue_url.as_deref())?;
        self.check_is_known(&queue, &message).await?;
        message.check_fifo(&queue)?;
        let (draft, sent) = message.into_draft(&queue)?;
        let outcome = self.context.publish(draft, &self.publish_options()).await?.one().await;
        let sent = self.conclude(sent, outcome).await?;
        Ok(with_state(reply(&sent)?, sent.is_pending))
    }

    pub(super) async fn send_message_batch(&self, batch: Batch<Outbound>) -> Result<Response> {
        let queue = self.queue_at(batch.queue_url.as_deref())?;
        let (ids, messages) = batch.into_entries("SendMessage")?;
        if let size = messages.iter().map(Outbound::size).sum::<usize>()
            && size > MAX_MESSAGE as usize
        {
            let cause =
                format!("Batch requests cannot be longer than {MAX_MESSAGE} bytes. You have sent {size} bytes.");
            return Err(Kind::BatchRequestTooLong.with(cause));
        }
        for message in &messages {
            self.check_is_known(&queue, message).await?;
            message.check_fifo(&queue)?;
        }
        // One entry that is not valid must not fail the others, as it would in the gateway's own batch.
        let (limits, now, mut drafts) = (self.context.limits().message(), Timestamp::now(), Vec::new());
        let accept = |message: Outbound| {
            let (draft, sent) = message.into_draft(&queue)?;
            draft.clone().validate(limits, now)?;
            drafts.push(Ok(draft));
            Ok(sent)
        };
        let accepted: Vec<Result<Sent>> = messages.into_iter().map(accept).collect();
        let mut outcomes = match drafts.is_empty() {
            true => Vec::new(),
            false => self.context.publish_batch(drafts.into_iter(), &self.publish_options()).await?.all().await,
        }
        .into_iter();
        let concluded = accepted.into_iter().map(|sent| {
            let sent = sent.map(|sent| (sent, outcomes.next().expect("each message has an outcome")));
            async {
                let (sent, outcome) = sent?;
                self.conclude(sent, outcome).await
            }
        });
        let results = join_all(concluded.collect::<Vec<_>>()).await;
        let is_pending = results.iter().flatten().any(|sent| sent.is_pending);
        Ok(with_state(reply(&Answer::of(ids, results)?)?, is_pending))
    }

    /// SDKs send again after any 5xx, so a message that the journal has gets none.
    async fn conclude(&self, sent: Sent, outcome: PublishOutcome) -> Result<Sent> {
        let mut is_pending = outcome.is_with_gateway();
        let id = match (outcome.accepted, outcome.error) {
            (Some(accepted), Some(error)) if matches!(accepted.state, State::Expired | State::Cancelled) => {
                return Err(error.into());
            }
            (Some(accepted), _) => accepted.id,
            (None, error) => return Err(error.expect("a message that is not accepted has an error").into()),
        };
        if is_pending && self.settings.config.wait_for_confirm {
            Box::pin(self.context.until_confirmed(id)).await.map_err(|error| {
                Kind::MessagePending
                    .with(format!("Message {id} is not confirmed, and must not be sent again: {}", error.detail))
            })?;
            is_pending = false;
        }
        Ok(Sent {
            message_id: id,
            sequence_number: sent.sequence_number.map(|_| sequence_number(id)),
            is_pending,
            ..sent
        })
    }
}
