use serde::Serialize;

use super::{EveryBrokerQuery, input::Params, operation::Operation, output::Reply};
use crate::{
    api::model::{
        messages::{Cancelled, GetQuery, MessageListQuery, MessagePage, Retried, SelectionBody, StatusView},
        outcome::Count,
    },
    error::{Code, Result},
    gateway::{BulkAction, BulkOutcome, BulkRequest, Paging, RequestContext, Search},
    json::body_view,
};

type BulkInput = Params<EveryBrokerQuery, SelectionBody>;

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

async fn get(context: RequestContext, input: Params<GetQuery>) -> Result<Reply<StatusView<'static>>> {
    let query = input.query()?;
    let found = context.message(&query.broker, &input.name()?).await?;
    let whole = found.message.as_ref().filter(|_| found.status.is_held());
    let (body, body_encoding) = whole.map(|it| body_view(&it.body, query.body_encoding)).unzip();
    Ok(Reply::ok(&StatusView { body, body_encoding, ..StatusView::of(&context, &found) }))
}

async fn list(
    context: RequestContext,
    input: Params<MessageListQuery>,
) -> Result<Reply<MessagePage<StatusView<'static>>>> {
    let query = input.query()?;
    let filter = query.filter(None);
    let MessageListQuery { broker, state, max, cursor, local, queue, exchange, delayed, count, .. } = query;
    let paging = Paging { max, max_bytes: context.limits().request.as_u64() as usize, cursor: &cursor };
    let search = Search { local, broker, state, queue, exchange, delayed: delayed == Some(true), filter };
    let page = context.messages(search.clone(), paging).await?;
    let counted = if count == Some(true) { Some(context.count_messages(&search).await?) } else { None };
    Ok(Reply::ok(&MessagePage {
        messages: page.items.iter().map(|it| StatusView::of(&context, it)).collect(),
        next: page.next,
        total: counted.map(|(total, _)| total),
        total_truncated: counted.and_then(|(_, is_truncated)| is_truncated.then_some(true)),
    }))
}

async fn retry(context: RequestContext, input: Params<EveryBrokerQuery>) -> Result<Reply<StatusView<'static>>> {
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
    let search = Search { local: false, broker, state, queue, exchange, delayed: false, filter };
    Ok(BulkRequest { action, extent: search.extent(all, max), search, dry_run: dry_run.unwrap_or_default(), snapshot })
}

fn bulk_reply<T: Serialize>(outcome: &BulkOutcome, answer: &T) -> Reply<T, Count> {
    match &outcome.error {
        Some(error) => Reply::problem(error, error.retryable, Count { count: outcome.count }),
        None => Reply::ok(answer),
    }
}

async fn cancel(context: RequestContext, input: Params<EveryBrokerQuery>) -> Result<Reply<StatusView<'static>>> {
    let EveryBrokerQuery { broker } = input.query()?;
    let status = context.cancel_message(&broker, &input.name()?).await?;
    Ok(Reply::ok(&StatusView::new(&context, &status)))
}
