use super::{CHANGE_ERRORS, declared, subject};
use crate::{
    api::{
        http::{BrokerQuery, input::Params, operation::Operation, output::Reply},
        model::{
            outcome::Count,
            queue::{PurgeBody, Purged, QueueList, QueueListQuery, QueueView},
            queue_settings::{DeclareQuery, QueuePatch, QueueSettings},
        },
        sqs::native_attributes,
    },
    catalog::QueueChange,
    error::{Code, Result},
    gateway::{QueueFilter, RequestContext, queue_name},
    message::NameFilter,
};

pub fn operations() -> Vec<Operation> {
    let errors = &[Code::QueueNotFound, Code::BrokerUnavailable];
    vec![
        Operation::new("GET /v1/queues", "listQueues", list)
            .summary("List the known queues", "Those of the config and the catalog, and with `management_url` all others.")
            .success(200, "The queues, by name.")
            .errors(&[Code::BrokerUnavailable]),
        Operation::new("GET /v1/queues/{queue}", "getQueue", get)
            .summary("Get a queue", "Gives its counts of messages, and its policy.")
            .success(200, "The queue.")
            .errors(errors),
        Operation::new("PUT /v1/queues/{queue}", "declareQueue", declare)
            .summary(
                "Declare a queue",
                "Declares it with its dead-letter queue, and records it in the catalog. A body with any policy key \
                 replaces the whole policy, one with `tags` all tags, and one with `sqs` all SQS attributes. \
                 Otherwise they stay as they are.",
            )
            .success(200, "It existed, with the same type, limits and arguments.")
            .success(201, "It is new.")
            .errors(errors)
            .errors(CHANGE_ERRORS),
        Operation::new("PATCH /v1/queues/{queue}", "updateQueue", update)
            .summary(
                "Change a queue's policy, tags or SQS attributes",
                "It works on any queue. A key that is left out stays as it is, and `null` resets a key or removes a tag or an attribute.",
            )
            .success(200, "The queue, with the change in force.")
            .errors(errors)
            .errors(CHANGE_ERRORS),
        Operation::new("POST /v1/queues/{queue}/pause", "pauseQueue", pause)
            .summary("Pause a queue", "Its pulls wait and come back empty. Publishing and settling go on.")
            .success(200, "It is paused.")
            .errors(errors)
            .errors(CHANGE_ERRORS),
        Operation::new("POST /v1/queues/{queue}/resume", "resumeQueue", resume)
            .summary("Resume a queue", "Pulls get its messages again.")
            .success(200, "It is not paused.")
            .errors(errors)
            .errors(CHANGE_ERRORS),
        Operation::new("DELETE /v1/queues/{queue}", "deleteQueue", delete)
            .summary("Delete a queue", "All its messages go with it, and so does its dead-letter queue if that is empty.")
            .success(200, "How many ready messages went with it.")
            .errors(errors)
            .errors(CHANGE_ERRORS),
        Operation::new("POST /v1/queues/{queue}/purge", "purgeQueue", purge)
            .summary("Remove a queue's ready messages", "With `all`, the leased, retrying and scheduled ones go too. Dead letters stay.")
            .body_is_optional()
            .success(200, "How many were removed, and how many others remain.")
            .errors(errors)
            .errors(CHANGE_ERRORS),
    ]
}

async fn list(context: RequestContext, input: Params<QueueListQuery>) -> Result<Reply<QueueList<QueueView<'static>>>> {
    let QueueListQuery { broker, prefix, contains, max, cursor } = input.query()?;
    let page = context.queues(&broker, QueueFilter { name: NameFilter::new(prefix, &contains), max, cursor }).await?;
    let queues = page.items.iter().map(QueueView::from).collect();
    Ok(Reply::ok(&QueueList { queues, next: page.next, total: page.total, note: page.note.into() }))
}

async fn get(context: RequestContext, input: Params<BrokerQuery>) -> Result<Reply<QueueView<'static>>> {
    let (broker, name) = subject(input).await?;
    Ok(Reply::ok(&QueueView::from(&context.queue(&broker, &name).await?)))
}

async fn declare(
    context: RequestContext,
    input: Params<DeclareQuery, QueueSettings>,
) -> Result<Reply<QueueView<'static>>> {
    let (DeclareQuery { broker, if_new }, body) = (input.query()?, input.json()?);
    let (queue, change) = body.into_declaration(queue_name(&input.name()?)?, &input.json_as()?)?;
    let change = native_attributes::checked_declaration(&context, &broker, &queue, QueueChange { if_new, ..change })?;
    let (state, created) = context.declare_queue(&broker, &queue, &change).await?;
    declared(created, &QueueView::from(&state))
}

async fn update(context: RequestContext, input: Params<BrokerQuery, QueuePatch>) -> Result<Reply<QueueView<'static>>> {
    let (BrokerQuery { broker }, change) = (input.query()?, input.json()?.into_change(&input.json_as()?)?);
    let name = input.name()?;
    let change = native_attributes::checked_update(&context, &broker, &name, change)?;
    Ok(Reply::ok(&QueueView::from(&context.update_queue(&broker, &name, &change).await?)))
}

async fn pause(context: RequestContext, input: Params<BrokerQuery>) -> Result<Reply<QueueView<'static>>> {
    let (broker, name) = subject(input).await?;
    Ok(Reply::ok(&QueueView::from(&context.set_paused(&broker, &name, true).await?)))
}

async fn resume(context: RequestContext, input: Params<BrokerQuery>) -> Result<Reply<QueueView<'static>>> {
    let (broker, name) = subject(input).await?;
    Ok(Reply::ok(&QueueView::from(&context.set_paused(&broker, &name, false).await?)))
}

async fn delete(context: RequestContext, input: Params<BrokerQuery>) -> Result<Reply<Count>> {
    let (broker, name) = subject(input).await?;
    Ok(Reply::ok(&Count { count: context.delete_queue(&broker, &name).await? }))
}

async fn purge(context: RequestContext, input: Params<BrokerQuery, PurgeBody>) -> Result<Reply<Purged>> {
    let (BrokerQuery { broker }, PurgeBody { all }) = (input.query()?, input.json()?);
    Ok(Reply::ok(&context.purge_queue(&broker, &input.name()?, all == Some(true)).await?.into()))
}
