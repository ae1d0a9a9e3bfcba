use super::{BrokerQuery, input::Params, operation::Operation, output::Reply};
use crate::{
    api::model::dead::{DeadListQuery, DeadPage, LetterView, ReasonCount, RemovalView, RemoveBody},
    dead_letters::DeadFilter,
    error::{Code, Result},
    gateway::{DeadPaging, Paging, RequestContext},
};

pub fn operations() -> Vec<Operation> {
    let errors = &[Code::QueueNotFound, Code::TopologyConflict, Code::BrokerUnavailable];
    vec![
        Operation::new("GET /v1/queues/{queue}/dead", "listDeadLetters", list)
            .summary("List a queue's dead letters", "Each request reads the whole dead-letter queue.")
            .success(200, "One page of those that pass every filter.")
            .errors(errors),
        Operation::new("POST /v1/queues/{queue}/dead/redrive", "redriveDeadLetters", redrive)
            .summary(
                "Put dead letters back in their queue",
                "They have no attempts and no `ttl`. If it stops early, the error has the `count` so far.",
            )
            .success(200, "How many were redriven.")
            .errors(errors)
            .errors(&[Code::SnapshotOutdated, Code::BrokerRefused]),
        Operation::new("POST /v1/queues/{queue}/dead/discard", "discardDeadLetters", discard)
            .summary("Delete dead letters", "If it stops early, the error has the `count` so far.")
            .success(200, "How many were discarded.")
            .errors(errors)
            .errors(&[Code::SnapshotOutdated]),
    ]
}

async fn list(
    context: RequestContext,
    input: Params<DeadListQuery>,
) -> Result<Reply<DeadPage<LetterView<'static>, ReasonCount<'static>>>> {
    let query = input.query()?;
    let common = query.filter(query.id.clone().map(|id| vec![id]));
    let DeadListQuery { broker, max, cursor, before, order, body_encoding, cause, reason, text, .. } = query;
    let which = DeadFilter::new(common, cause, reason, text, None)?;
    let paging = Paging { max, max_bytes: context.limits().request.as_u64() as usize, cursor: &cursor };
    let more = DeadPaging { order: order.as_deref().unwrap_or_default(), before: &before };
    let (page, snapshot) = context.dead_letters(&broker, &input.name()?, which, paging, more).await?;
    let messages: Vec<_> = page.letters.iter().map(|letter| LetterView::new(letter, body_encoding)).collect();
    let view = DeadPage {
        messages,
        next: page.next.map(|next| next.to_string()),
        previous: page.previous.map(|previous| previous.to_string()),
        offset: page.offset,
        total: page.total,
        snapshot,
        reasons: page
            .reasons
            .iter()
            .map(|(reason, count)| ReasonCount { reason: reason.into(), count: *count })
            .collect(),
        truncated: page.truncated.then_some(true),
    };
    Ok(Reply::ok(&view))
}

async fn redrive(
    context: RequestContext,
    input: Params<BrokerQuery, RemoveBody>,
) -> Result<Reply<RemovalView, RemovalView>> {
    remove(&context, input, true).await
}

async fn discard(
    context: RequestContext,
    input: Params<BrokerQuery, RemoveBody>,
) -> Result<Reply<RemovalView, RemovalView>> {
    remove(&context, input, false).await
}

async fn remove(
    context: &RequestContext,
    input: Params<BrokerQuery, RemoveBody>,
    redrive: bool,
) -> Result<Reply<RemovalView, RemovalView>> {
    let BrokerQuery { broker } = input.query()?;
    let body = input.json()?;
    let (which, extent) = body.selection()?;
    let removal =
        context.remove_dead_letters(&broker, &input.name()?, which, body.snapshot.as_deref(), extent, redrive).await?;
    let count = RemovalView {
        count: removal.count,
        failed: Some(removal.failed).filter(|failed| *failed > 0),
        may_repeat: removal.may_repeat.then_some(true),
        truncated: removal.truncated.then_some(true),
    };
    Ok(match &removal.error {
        Some(error) => Reply::problem(error, error.retryable, count),
        None => Reply::ok(&count),
    })
}
