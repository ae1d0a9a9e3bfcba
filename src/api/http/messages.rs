use std::borrow::Cow;

use schemars::JsonSchema;
use serde::Serialize;
use serde_with::skip_serializing_none;

use super::{
    EveryBrokerQuery,
    content::{PropertiesView, body_view},
    filter::filtered,
    input::{BodyEncoding, Params},
    operation::Operation,
    output::{Count, Reply},
};
use crate::{
    error::{Code, Result},
    gateway::{BulkAction, BulkOutcome, BulkRequest, Paging, RequestContext, Search},
    journal::{FoundMessage, Status, Time},
    message::MessageId,
};

filtered!(
    struct ListQuery {
        /// Only this broker, by its name in the config.
        broker: String,
        /// Only those in this state.
        #[schemars(extend("enum" = [
            "pending", "parked", "overdue", "scheduled", "confirmed", "consumed", "dead", "cancelled", "expired",
        ]))]
        state: Option<String>,
        /// The most in one page: 100 by default, and up to `limits.batch`.
        #[schemars(range(min = 1))]
        max: Option<u32>,
        /// The `next` of the page before.
        cursor: String,
        /// True for this replica's messages alone.
        local: bool,
        /// Only those published to this queue.
        queue: Option<String>,
        /// Only those published to this exchange.
        exchange: Option<String>,
    }
);

filtered!(
    /// Give `state`, `ids`, filters or `all`. A message must pass all that are given.
    #[schemars(rename = "MessageSelection")]
    struct SelectionBody {
        /// `pending`, `parked` or `overdue`; a retry takes the last two by default. A cancel also knows `scheduled`, and
        /// by default takes every delayed message that is not due.
        #[schemars(example = &"parked")]
        state: Option<String>,
        /// True for every one. It cannot go with `ids` or a filter.
        all: Option<bool>,
        /// The most to act on.
        #[schemars(range(min = 1))]
        max: Option<u32>,
        /// Only those with one of these ids.
        #[schemars(length(min = 1))]
        ids: Option<Vec<String>>,
        /// Only those published to this queue.
        queue: Option<String>,
        /// Only those published to this exchange.
        exchange: Option<String>,
        /// True to change nothing, and get the `count` of the matches and a `snapshot` of them.
        dry_run: Option<bool>,
        /// Only those that the dry run with this `snapshot` counted. It lasts an hour, or until a replica starts.
        snapshot: Option<String>,
    }
);

type BulkInput = Params<EveryBrokerQuery, SelectionBody>;

/// The result of retrying many messages.
#[skip_serializing_none]
#[derive(Serialize, JsonSchema)]
#[schemars(rename = "RetriedCount")]
struct Retried {
    /// How many were retried, or in a dry run how many match.
    count: usize,
    /// After a dry run: pass it with the same selection, to retry only those that were counted.
    snapshot: Option<MessageId>,
}

/// The result of cancelling many messages.
#[skip_serializing_none]
#[derive(Serialize, JsonSchema)]
#[schemars(rename = "CancelledCount")]
struct Cancelled {
    /// How many were cancelled, or in a dry run how many match.
    count: usize,
    /// How many more matched, but are due too soon or are on their way to the broker.
    too_late: usize,
    /// After a dry run: pass it with the same selection, to cancel only those that were counted.
    snapshot: Option<MessageId>,
}

#[derive(Default, serde::Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
struct GetQuery {
    /// Only this broker, by its name in the config.
    broker: String,
    /// `base64` asks for the body in base64 even if it is UTF-8.
    body_encoding: Option<BodyEncoding>,
}

/// What the journal knows of a message.
#[skip_serializing_none]
#[derive(Serialize, JsonSchema)]
#[schemars(rename = "MessageStatus")]
pub struct StatusView<'a> {
    /// The gateway's id.
    id: MessageId,
    /// `pending`, `parked`, `scheduled`, `confirmed`, `overdue`, `consumed`, `dead`, `cancelled` or `expired`.
    state: &'static str,
    /// The broker that it is for.
    broker: &'a str,
    /// Its destination, if that is a queue.
    queue: Option<&'a str>,
    /// Its destination, if that is an exchange.
    exchange: Option<&'a str>,
    /// With `exchange`, its routing key.
    routing_key: Option<&'a str>,
    /// With `exchange`, the tracked queues from which it has yet to be consumed.
    awaited_queues: Option<Vec<&'a str>>,
    /// The sends that got an outcome.
    attempts: u32,
    /// How often it was sent again from its retained copy.
    resends: u32,
    /// Why the last send failed.
    last_error: Option<&'a str>,
    /// What keeps it from being sent now, if that is the broker. A retry has no effect until this is gone.
    broker_problem: Option<&'static str>,
    /// When the gateway accepted it.
    accepted_at: Time,
    /// When it is due, if it was delayed.
    deliver_at: Option<Time>,
    /// When its `ttl` runs out.
    expires_at: Option<Time>,
    /// When a send last failed.
    failed_at: Option<Time>,
    /// When it will be sent again.
    next_attempt_at: Option<Time>,
    /// When the broker confirmed it.
    confirmed_at: Option<Time>,
    /// When it is overdue, if it is tracked.
    overdue_at: Option<Time>,
    /// When it reached its last state.
    finished_at: Option<Time>,
    /// Its body's size in bytes.
    size: u32,
    #[serde(flatten)]
    properties: PropertiesView<'a>,
    /// Only when one message is looked up, and while the journal has it.
    body: Option<Cow<'a, str>>,
    /// How `body` is written.
    body_encoding: Option<BodyEncoding>,
}

#[skip_serializing_none]
#[derive(Serialize, JsonSchema)]
#[schemars(rename = "MessagePage")]
struct PageView<'a> {
    /// Oldest first, and without bodies.
    messages: Vec<StatusView<'a>>,
    /// The `cursor` of the following page. The last has none.
    next: Option<MessageId>,
}

impl<'a> StatusView<'a> {
    fn new(context: &RequestContext, status @ Status { id, metadata, progress }: &'a Status) -> Self {
        Self {
            broker_problem: context.broker_problem(status),
            id: *id,
            state: status.state().name(),
            broker: &metadata.broker,
            queue: metadata.queue.as_deref(),
            exchange: metadata.exchange.as_deref(),
            routing_key: metadata.exchange.as_ref().map(|_| metadata.routing_key.as_str()),
            awaited_queues: (!metadata.tracked_queues.is_empty())
                .then(|| metadata.awaited_queues().map(|queue| &*queue.name).collect()),
            attempts: progress.attempts,
            resends: progress.resends,
            last_error: progress.last_error.as_deref(),
            accepted_at: metadata.accepted_at,
            deliver_at: metadata.deliver_at,
            expires_at: metadata.expires_at(),
            failed_at: progress.failed_at,
            next_attempt_at: progress.next_attempt_at,
            confirmed_at: progress.confirmed_at,
            overdue_at: progress.overdue_at,
            finished_at: progress.finished_at,
            size: metadata.body_bytes,
            properties: PropertiesView {
                message_id: metadata.message_id.as_deref(),
                correlation_id: metadata.correlation_id.as_deref(),
                idempotency_key: metadata.idempotency_key.as_deref(),
                group: metadata.group.as_deref(),
                ..PropertiesView::default()
            },
            body: None,
            body_encoding: None,
        }
    }

    pub fn of(context: &RequestContext, FoundMessage { status, message }: &'a FoundMessage) -> Self {
        match message {
            Some(message) => Self { properties: (&message.properties).into(), ..Self::new(context, status) },
            None => Self::new(context, status),
        }
    }
}

pub fn operations() -> Vec<Operation> {
    let errors = &[Code::MessageNotFound, Code::PeerUnavailable];
    let cancel_errors = &[Code::BrokerUnavailable, Code::BrokerRefused, Code::OutcomeUnknown];
    vec![
        Operation::new("GET /v1/messages", "listMessages", list)
            .summary("List messages in the journal", "A search that takes 5 s gives a short page, and a `next`.")
            .success(200, "One page of those that pass every filter.")
            .errors(&[Code::PeerUnavailable]),
        Operation::new("GET /v1/messages/{id}", "getMessage", get)
            .summary(
                "Find out where a message is",
                "A record is kept, for `journal.retention`, only if the message had a key, was tracked, was delayed or was ever \
                 pending.",
            )
            .success(200, "Its status, with its headers and body while the journal has them.")
            .errors(errors),
        Operation::new("DELETE /v1/messages/{id}", "cancelMessage", cancel)
            .summary(
                "Cancel a message",
                "It must be scheduled, pending, parked or overdue. A scheduled one is then never delivered. The token that \
                 published a delayed message may cancel it too. Repeating it succeeds.",
            )
            .success(200, "Its status.")
            .errors(errors)
            .errors(cancel_errors)
            .errors(&[Code::MessageInFlight]),
        Operation::new("POST /v1/messages/cancel", "cancelMessages", cancel_all)
            .summary("Cancel many messages", "Without a `state`, it takes the delayed messages that are not due.")
            .success(200, "How many were cancelled, and for how many it was too late.")
            .errors(cancel_errors)
            .errors(&[Code::SnapshotOutdated, Code::PeerUnavailable]),
        Operation::new("POST /v1/messages/{id}/retry", "retryMessage", retry)
            .summary(
                "Send a message now",
                "It must be pending, parked or overdue, and gets a new allowance of attempts.",
            )
            .success(200, "Its status.")
            .errors(errors)
            .errors(&[Code::MessageDecided]),
        Operation::new("POST /v1/messages/retry", "retryMessages", retry_all)
            .summary("Send many messages now", "Each gets a new allowance of attempts.")
            .success(200, "How many were retried.")
            .errors(&[Code::SnapshotOutdated, Code::PeerUnavailable]),
    ]
}

async fn get(context: RequestContext, mut input: Params<GetQuery>) -> Result<Reply<StatusView<'static>>> {
    let query = input.query()?;
    let found = context.message(&query.broker, &input.name()?).await?;
    let (body, body_encoding) = found.message.as_ref().map(|it| body_view(&it.body, query.body_encoding)).unzip();
    Ok(Reply::ok(&StatusView { body, body_encoding, ..StatusView::of(&context, &found) }))
}

async fn list(context: RequestContext, input: Params<ListQuery>) -> Result<Reply<PageView<'static>>> {
    let query = input.query()?;
    let filter = query.filter(None);
    let ListQuery { broker, state, max, cursor, local, queue, exchange, .. } = query;
    let paging = Paging { max, max_bytes: context.limits().request.as_u64() as usize, cursor: &cursor };
    let page = context.messages(Search { local, broker, state, queue, exchange, filter }, paging).await?;
    Ok(Reply::ok(&PageView {
        messages: page.items.iter().map(|it| StatusView::of(&context, it)).collect(),
        next: page.next,
    }))
}

async fn retry(context: RequestContext, mut input: Params<EveryBrokerQuery>) -> Result<Reply<StatusView<'static>>> {
    let EveryBrokerQuery { broker } = input.query()?;
    let status = context.retry_message(&broker, &input.name()?).await?;
    Ok(Reply::ok(&StatusView::new(&context, &status)))
}

async fn retry_all(context: RequestContext, input: BulkInput) -> Result<Reply<Retried, Count>> {
    let outcome = context.change_messages(bulk_request(BulkAction::Retry, &input)?).await?;
    Ok(bulk_reply(&outcome, &Retried { count: outcome.count, snapshot: outcome.snapshot }))
}

async fn cancel_all(context: RequestContext, input: BulkInput) -> Result<Reply<Cancelled, Count>> {
    let outcome = context.change_messages(bulk_request(BulkAction::Cancel, &input)?).await?;
    let BulkOutcome { count, too_late, snapshot, .. } = outcome;
    Ok(bulk_reply(&outcome, &Cancelled { count, too_late, snapshot }))
}

fn bulk_request(action: BulkAction, input: &BulkInput) -> Result<BulkRequest> {
    let EveryBrokerQuery { broker } = input.query()?;
    let body = input.json()?;
    let filter = body.filter(body.ids.clone());
    let SelectionBody { state, all, max, queue, exchange, dry_run, snapshot, .. } = body;
    let search = Search { local: false, broker, state, queue, exchange, filter };
    Ok(BulkRequest { action, extent: search.extent(all, max), search, dry_run: dry_run.unwrap_or_default(), snapshot })
}

fn bulk_reply<T: Serialize>(outcome: &BulkOutcome, answer: &T) -> Reply<T, Count> {
    match &outcome.error {
        Some(error) => Reply::problem(error, error.retryable, Count { count: outcome.count }),
        None => Reply::ok(answer),
    }
}

async fn cancel(context: RequestContext, mut input: Params<EveryBrokerQuery>) -> Result<Reply<StatusView<'static>>> {
    let EveryBrokerQuery { broker } = input.query()?;
    let status = context.cancel_message(&broker, &input.name()?).await?;
    Ok(Reply::ok(&StatusView::new(&context, &status)))
}
