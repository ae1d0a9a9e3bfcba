//! The journal's messages, and filters, to and from their protobuf forms.

use super::status::with_metadata;
use crate::{
    dead_letters::DeadFilter,
    error::Result,
    gateway::{BulkOutcome, RequestContext, Search},
    journal::{FoundMessage, Status, Time},
    message::{Filter, ShortText},
    proto::{self, v1},
};

/// Both filter messages have these fields.
macro_rules! common_filter {
    ($filter:ident) => {
        Filter {
            ids: Some($filter.ids).filter(|ids| !ids.is_empty()).map(Into::into),
            message_id: $filter.message_id,
            correlation_id: $filter.correlation_id,
            idempotency_key: $filter.idempotency_key,
            header: $filter.header,
            header_value: $filter.header_value,
            since: proto::optional_time("since", $filter.since)?,
            until: proto::optional_time("until", $filter.until)?,
        }
    };
}

pub fn dead_filter(filter: Option<v1::DeadLetterFilter>) -> Result<DeadFilter> {
    let filter = filter.unwrap_or_default();
    let positions = Some(filter.positions).filter(|all| !all.is_empty());
    DeadFilter::new(common_filter!(filter), filter.cause, filter.reason, filter.text, positions)
}

pub fn search(broker: String, state: String, filter: Option<v1::MessageFilter>) -> Result<Search> {
    let (filter, state) = (filter.unwrap_or_default(), Some(state).filter(|state| !state.is_empty()));
    Ok(Search {
        local: false,
        delayed: false,
        broker,
        state,
        filter: common_filter!(filter),
        queue: filter.queue,
        exchange: filter.exchange,
    })
}

/// What a bulk retry or cancel did. Its error has the count so far.
pub fn changed(outcome: BulkOutcome) -> Result<v1::CancelMessagesResponse, tonic::Status> {
    if let Some(error) = &outcome.error {
        return Err(with_metadata(error, [("count".into(), outcome.count.to_string())]));
    }
    let snapshot = outcome.snapshot.map(|id| id.to_string()).unwrap_or_default();
    Ok(v1::CancelMessagesResponse { count: outcome.count as u64, too_late: outcome.too_late as u64, snapshot })
}

impl From<Status> for v1::MessageStatus {
    fn from(status: Status) -> Self {
        let time = |time: Option<Time>| time.map(|time| proto::timestamp(time.get()));
        let (id, state, Status { metadata, progress, .. }) = (status.message_id(), status.state(), status);
        Self {
            id: id.to_string(),
            state: state.name().into(),
            attempts: progress.attempts,
            resends: progress.resends,
            last_error: progress.last_error.unwrap_or_default(),
            accepted_at: time(Some(metadata.accepted_at)),
            deliver_at: time(metadata.deliver_at),
            expires_at: time(metadata.expires_at()),
            failed_at: time(progress.failed_at),
            next_attempt_at: time(progress.next_attempt_at),
            confirmed_at: time(progress.confirmed_at),
            overdue_at: time(progress.overdue_at),
            finished_at: time(progress.finished_at),
            size: metadata.body_bytes,
            awaited_queues: metadata.awaited_queues().map(|queue| queue.name.clone()).collect(),
            broker: metadata.broker,
            queue: metadata.queue.unwrap_or_default(),
            exchange: metadata.exchange.unwrap_or_default(),
            routing_key: metadata.routing_key,
            message_id: metadata.message_id.unwrap_or_default(),
            correlation_id: metadata.correlation_id.unwrap_or_default(),
            idempotency_key: metadata.idempotency_key.unwrap_or_default(),
            group: metadata.group.unwrap_or_default(),
            ..Self::default()
        }
    }
}

pub fn message_status(context: &RequestContext, FoundMessage { status, message }: FoundMessage) -> v1::MessageStatus {
    let broker_problem = context.broker_problem(&status).unwrap_or_default().into();
    let status = v1::MessageStatus { broker_problem, ..status.into() };
    let Some(message) = message else { return status };
    let (own, text) = (message.properties, |text: Option<ShortText>| text.as_deref().unwrap_or_default().to_owned());
    v1::MessageStatus {
        content_type: text(own.content_type),
        content_encoding: text(own.content_encoding),
        reply_to: text(own.reply_to),
        app_id: text(own.app_id),
        r#type: text(own.kind),
        priority: own.priority.map(u32::from),
        headers: proto::fields(&own.headers),
        body: message.body,
        ..status
    }
}
