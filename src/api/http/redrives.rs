//! Redrives that run in the background.

use axum::http::StatusCode;

use super::{BrokerQuery, input::Params, operation::Operation, output::Reply};
use crate::{
    api::model::redrives::{RedriveBody, RedriveList, RedriveView},
    error::{Code, Result},
    gateway::{MoveOptions, Moves, RequestContext},
};

pub fn operations() -> Vec<Operation> {
    vec![
        Operation::new("POST /v1/queues/{queue}/dead/redrives", "startRedrive", start)
            .summary(
                "Start a redrive in the background",
                "It counts the dead letters first. If the gateway stops, the redrive ends, and the rest stay dead.",
            )
            .success(201, "It has started.")
            .errors(&[Code::QueueNotFound, Code::TopologyConflict, Code::BrokerUnavailable]),
        Operation::new("GET /v1/queues/{queue}/dead/redrives", "listRedrives", list)
            .summary("List a queue's background redrives", "A gateway remembers its latest 1,000, until it restarts.")
            .success(200, "Those of all replicas that answered.")
            .errors(&[Code::QueueNotFound, Code::BrokerUnavailable]),
        Operation::new("DELETE /v1/queues/{queue}/dead/redrives/{redrive}", "cancelRedrive", cancel)
            .summary("Cancel a background redrive", "What it has redriven stays so. One that has ended is not changed.")
            .success(200, "The redrive as it is now.")
            .errors(&[Code::RedriveNotFound, Code::PeerUnavailable]),
    ]
}

async fn start(context: RequestContext, input: Params<BrokerQuery, RedriveBody>) -> Result<Reply<RedriveView>> {
    let BrokerQuery { broker } = input.query()?;
    let body = input.json()?;
    let (which, extent) = body.selection()?;
    let options = MoveOptions::new(body.destination.as_deref(), body.rate)?;
    let task = context.start_redrive(&broker, &input.name()?, which, extent, options).await?;
    Ok(Reply::new(StatusCode::CREATED, &task.into()))
}

async fn list(context: RequestContext, input: Params<BrokerQuery>) -> Result<Reply<RedriveList<RedriveView>>> {
    let BrokerQuery { broker } = input.query()?;
    let Moves { moves, unanswered } = context.redrives(&broker, &input.name()?).await?;
    Ok(Reply::ok(&RedriveList {
        redrives: moves.into_iter().map(Into::into).collect(),
        complete: unanswered.is_none(),
    }))
}

async fn cancel(context: RequestContext, input: Params<BrokerQuery>) -> Result<Reply<RedriveView>> {
    let BrokerQuery { broker } = input.query()?;
    let (queue, id) = input.names()?;
    Ok(Reply::ok(&context.cancel_redrive(&broker, &queue, &id).await?.into()))
}
