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
    reply, required,
    tries::Try,
    within,
};
use crate::{
    error::{Code, quoted},
    gateway::{PublishOptions, QueueSettings},
    journal::{Invoked, State},
    message::{Deduplication, Draft, Headers, MessageId, Value, duration::HumanDuration},
    publish::PublishOutcome,
    topology::SqsAttributes,
};

pub const TRACE: &str = "AWSTraceHeader";
pub const GROUP: &str = "MessageGroupId";
/// It is `pending` if the broker has yet to confirm a message that the answer calls sent.
const STATE: &str = "consign-state";
const MAX_ID: usize = 128;
const MAX_TRACE: usize = 1024;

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
    /// Set if an SDK's retry would join this message.
    #[serde(skip)]
    invocation: Option<MessageId>,
    /// The message has a deduplication id, or an invocation.
    #[serde(skip)]
    is_safe_to_repeat: bool,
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
    fn check_fifo(&self, queue: &QueueSettings, without_group: Kind) -> Result<()> {
        if attributes::is_fifo(queue) {
            self.message_group_id.as_ref().ok_or_else(|| without_group.with(Fault::missing(GROUP).message))?;
            if self.message_deduplication_id.is_none() && !queue.queue.sqs.is_true("ContentBasedDeduplication") {
                return Err(Kind::InvalidParameterValue.with(
                    "The queue should either have ContentBasedDeduplication enabled or MessageDeduplicationId provided explicitly",
                ));
            }
        }
        Ok(())
    }

    /// The message, and its answer with no id yet.
    fn into_draft(
        self,
        settings @ QueueSettings { queue, epoch, .. }: &QueueSettings,
        trace: Option<&str>,
    ) -> Result<(Draft, Sent)> {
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
            invocation: None,
            is_safe_to_repeat: false,
        };
        let (mut draft, mut extras) = (Draft { queue: String::from(&*queue.name), ..Draft::default() }, Headers::new());
        extras.extend(trace.map(|trace| (TRACE.into(), Value::Text(trace.into()))));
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
            // A queue that is purged, or deleted and created again, starts afresh.
            let purged = Some(epoch.purged).filter(|purged| *purged > epoch.deleted).map(|it| it.to_string());
            let deleted = Some(epoch.deleted).filter(|deleted| *deleted > 0).map(|it| it.to_string());
            let scope = [purged.as_deref().or(queue.sqs.get(attributes::CREATED)).or(deleted.as_deref()), scope]
                .map(Option::unwrap_or_default)
                .join(" ");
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

fn accepted(outcome: PublishOutcome) -> Result<Invoked> {
    let is_confirmed = !outcome.is_with_gateway();
    match (outcome.accepted, outcome.error) {
        (Some(accepted), Some(error)) if matches!(accepted.state, State::Expired | State::Cancelled) => {
            Err(error.into())
        }
        (Some(accepted), _) => Ok(Invoked { id: accepted.id, is_confirmed }),
        (None, error) => Err(error.expect("a message that is not accepted has an error").into()),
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
        message.check_fifo(&queue, Kind::MissingParameter)?;
        let (draft, sent) = self.draft(message, "", &queue)?;
        let sent = match self.earlier_tries(&queue, [&sent].into_iter()).await?.pop().flatten() {
            Some(earlier) => self.conclude(sent, Ok(earlier)).await?,
            None => {
                self.conclude(sent, accepted(self.context.publish(draft, &self.publish_options()).await?.one().await))
                    .await?
            }
        };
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
            message.check_fifo(&queue, Kind::InvalidParameterValue)?;
        }
        // One entry that is not valid must not fail the others, as it would in the gateway's own batch.
        let (limits, now) = (self.context.limits().message(), Timestamp::now());
        let check = |(message, id): (Outbound, &String)| {
            let (draft, sent) = self.draft(message, id, &queue)?;
            draft.clone().validate(limits, now)?;
            Ok((draft, sent))
        };
        let checked: Vec<Result<(Draft, Sent)>> = messages.into_iter().zip(&ids).map(check).collect();
        let mut earlier = self.earlier_tries(&queue, checked.iter().flatten().map(|(_, sent)| sent)).await?.into_iter();
        let mut drafts = Vec::new();
        let mut keep_if_new = |(draft, sent)| {
            let earlier = earlier.next().flatten();
            drafts.extend(earlier.is_none().then_some(Ok(draft)));
            (sent, earlier)
        };
        let entries: Vec<_> = checked.into_iter().map(|entry| entry.map(&mut keep_if_new)).collect();
        let mut outcomes = match drafts.is_empty() {
            true => Vec::new(),
            false => self.context.publish_batch(drafts.into_iter(), &self.publish_options()).await?.all().await,
        }
        .into_iter();
        let concluded = entries.into_iter().map(|entry| {
            let mut outcome = || accepted(outcomes.next().expect("each new message has an outcome"));
            let entry = entry.map(|(sent, earlier)| (sent, earlier.map_or_else(&mut outcome, Ok)));
            async {
                let (sent, message) = entry?;
                self.conclude(sent, message).await
            }
        });
        let results = join_all(concluded.collect::<Vec<_>>()).await;
        let is_pending = results.iter().flatten().any(|sent| sent.is_pending);
        Ok(with_state(reply(&Answer::of(ids, results)?)?, is_pending))
    }

    /// `entry` is its id in a batch.
    fn draft(&self, message: Outbound, entry: &str, queue: &QueueSettings) -> Result<(Draft, Sent)> {
        let trace = self.headers.get("x-amzn-trace-id").and_then(|value| value.to_str().ok());
        let (mut draft, sent) = message.into_draft(queue, trace.filter(|it| (1..=MAX_TRACE).contains(&it.len())))?;
        // An SDK's id for a call is not always random.
        let digest = |Try { invocation, .. }| {
            let content = [&*sent.md5_of_body, sent.md5_of_attributes.as_deref().unwrap_or_default()];
            let parts = [invocation, self.broker(), &draft.queue, entry, content[0], content[1]];
            self.context.digest(&parts.map(str::as_bytes))
        };
        let invocation = Try::of(self.headers).filter(|_| draft.deduplication.is_none()).map(digest);
        let is_safe_to_repeat = invocation.is_some() || draft.deduplication.is_some();
        draft.invocation = invocation;
        Ok((draft, Sent { invocation, is_safe_to_repeat, ..sent }))
    }

    /// For each message, what an earlier try of this call has made of it. It is empty in a first try.
    async fn earlier_tries(
        &self,
        queue: &QueueSettings,
        all: impl Iterator<Item = &Sent>,
    ) -> Result<Vec<Option<Invoked>>> {
        let digests = all.map(|sent| sent.invocation.unwrap_or(MessageId::MIN));
        match Try::of(self.headers).is_some_and(|it| it.is_retry) {
            true => {
                Ok(Box::pin(self.context.find_invocations(self.broker(), &queue.queue.name, digests.collect())).await?)
            }
            false => Ok(Vec::new()),
        }
    }

    /// SDKs send again after any 5xx, so a message that the journal has gets one only if that would join it.
    async fn conclude(&self, sent: Sent, message: Result<Invoked>) -> Result<Sent> {
        let Invoked { id, is_confirmed } = message?;
        let is_pending = !is_confirmed && !self.settings.config.wait_for_confirm;
        if !is_confirmed && !is_pending {
            Box::pin(self.context.until_confirmed(id)).await.map_err(|error| match error.code {
                Code::ShuttingDown if sent.is_safe_to_repeat => {
                    Kind::InternalError.with(format!("Message {id} is not confirmed yet: {}", error.detail))
                }
                _ => Kind::MessagePending
                    .with(format!("Message {id} is not confirmed, and must not be sent again: {}", error.detail)),
            })?;
        }
        Ok(Sent {
            message_id: id,
            sequence_number: sent.sequence_number.map(|_| sequence_number(id)),
            is_pending,
            ..sent
        })
    }
}
