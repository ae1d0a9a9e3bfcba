//! The groups of an ordered queue.

use super::{BrokerQuery, input::Params, operation::Operation, output::Reply};
use crate::{
    api::model::{
        content::MessageView,
        groups::{GroupHead, GroupHeadQuery, GroupList, GroupListQuery, GroupView, RejectBody, RetryBody},
        outcome::Count,
    },
    consume::Unblock,
    error::{Code, Result},
    gateway::{GroupFilter, Paging, RequestContext},
    message::NameFilter,
};

pub fn operations() -> Vec<Operation> {
    let errors = &[Code::QueueNotFound, Code::BrokerUnavailable, Code::PeerUnavailable];
    let refusals = &[Code::MessageNotFound, Code::MessageDecided, Code::MessageInFlight];
    vec![
        Operation::new("GET /v1/queues/{queue}/groups", "listGroups", list)
            .summary("List an ordered queue's groups", "Gives those that have messages in the queue's window.")
            .success(200, "The groups, each with its first message.")
            .errors(errors),
        Operation::new("GET /v1/queues/{queue}/groups/{group}", "getGroup", get)
            .summary("Show a group's first message", "It stays where it is, and spends no attempt.")
            .success(200, "The group, and that message with its body.")
            .errors(errors)
            .errors(&[Code::MessageNotFound]),
        Operation::new("POST /v1/queues/{queue}/groups/{group}/retry", "retryGroup", retry)
            .summary("End a group's backoff", "Its first message can be pulled at once.")
            .body_is_optional()
            .success(200, "The count is 1.")
            .errors(errors)
            .errors(refusals),
        Operation::new("POST /v1/queues/{queue}/groups/{group}/reject", "rejectGroup", reject)
            .summary("Make a dead letter of a group's first message", "The group goes on with its next one.")
            .body_is_optional()
            .success(200, "The count is 1.")
            .errors(errors)
            .errors(refusals),
    ]
}

async fn list(context: RequestContext, input: Params<GroupListQuery>) -> Result<Reply<GroupList<GroupView<'static>>>> {
    let GroupListQuery { broker, state, prefix, contains, max, cursor } = input.query()?;
    let paging = Paging { max, max_bytes: usize::MAX, cursor: &cursor };
    let page = context
        .groups(&broker, &input.name()?, GroupFilter { state, name: NameFilter::new(prefix, &contains) }, paging)
        .await?;
    let groups = page.groups.iter().map(GroupView::from).collect();
    Ok(Reply::ok(&GroupList { groups, next: page.next, total: page.total, complete: page.is_complete }))
}

async fn get(context: RequestContext, input: Params<GroupHeadQuery>) -> Result<Reply<GroupHead<'static>>> {
    let GroupHeadQuery { broker, body_encoding } = input.query()?;
    let (queue, group) = input.names()?;
    let (group, message) = context.group(&broker, &queue, group).await?;
    Ok(Reply::ok(&GroupHead { group: (&group).into(), message: MessageView::new(&message, body_encoding) }))
}

async fn retry(context: RequestContext, input: Params<BrokerQuery, RetryBody>) -> Result<Reply<Count>> {
    let (BrokerQuery { broker }, RetryBody { id }) = (input.query()?, input.json()?);
    let (queue, group) = input.names()?;
    context.unblock_group(&broker, &queue, Unblock { group, id, reject_for: None }).await?;
    Ok(Reply::ok(&Count { count: 1 }))
}

async fn reject(context: RequestContext, input: Params<BrokerQuery, RejectBody>) -> Result<Reply<Count>> {
    let (BrokerQuery { broker }, RejectBody { id, reason }) = (input.query()?, input.json()?);
    let (queue, group) = input.names()?;
    context.unblock_group(&broker, &queue, Unblock { group, id, reject_for: Some(reason.unwrap_or_default()) }).await?;
    Ok(Reply::ok(&Count { count: 1 }))
}
