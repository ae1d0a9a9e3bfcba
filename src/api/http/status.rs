use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    EveryBrokerQuery, NoFields,
    input::{Params, Query},
    openapi,
    operation::Operation,
    output::Reply,
};
use crate::{
    api::routes::Class,
    error::{Code, Result},
    gateway::{CallerAccess, RequestContext},
    monitor::Status,
};

const OPENMETRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct ReadyQuery {
    /// Also require that this broker's links are up and unblocked, and that its topology is as configured.
    #[serde(default)]
    broker: String,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct AccessQuery {
    /// The broker of `queue` or `exchange`; `default` if it is left out.
    #[serde(default)]
    broker: String,
    /// Give the rights on this queue.
    queue: Option<String>,
    /// Give the rights on this exchange.
    exchange: Option<String>,
}

#[derive(Serialize, JsonSchema)]
struct Health {
    /// `ok` from `/healthz`, and `ready` from `/readyz`.
    status: &'static str,
}

pub fn operations() -> Vec<Operation> {
    vec![
        Operation::new("GET /healthz", "checkHealth", healthz)
            .class(Class::Probe)
            .summary("Check that it is alive", "It does not depend on the broker, the journal or the load.")
            .success(200, "The process serves requests."),
        Operation::new("GET /readyz", "checkReadiness", readyz)
            .class(Class::Probe)
            .summary(
                "Check that it is ready",
                "A full journal does not count, nor a broker that is down unless it is named.",
            )
            .success(200, "It is neither draining nor shutting down, and its journal has not stalled.")
            .errors(&[Code::InvalidRequest, Code::ShuttingDown, Code::BrokerUnavailable]),
        Operation::new("GET /metrics", "getMetrics", metrics)
            .class(Class::Metrics)
            .summary("Get the metrics", "It takes a token with `monitor = true`, or none with `public_metrics`.")
            .success(200, "The metrics, for Prometheus.")
            .media_type(OPENMETRICS),
        Operation::new("GET /v1/status", "getStatus", status)
            .class(Class::Monitoring)
            .summary("Get the status", "Links, journal, replicas and alerts. It takes a token with `monitor = true`.")
            .success(200, "This replica's status."),
        Operation::new("GET /v1/access", "getAccess", access)
            .summary("Find out what this token may do", "Any token can ask about itself.")
            .success(200, "The token's name and rights, and the brokers' names."),
        Operation::new("POST /v1/drain", "drain", drain)
            .summary(
                "Start draining this replica",
                "It refuses new publishes and pulls, is no longer ready, and hands its messages to other replicas. It takes a \
                 token with `admin = true`.",
            )
            .success(200, "Its status, in which `drained` says when stopping it would strand nothing."),
        Operation::new("DELETE /v1/drain", "resume", resume)
            .summary(
                "Stop draining this replica",
                "It admits publishes and pulls again. It takes a token with `admin = true`.",
            )
            .success(200, "Its status."),
        Operation::new("DELETE /v1/replicas/{replica}", "forgetReplica", forget)
            .summary(
                "Give up on a replica that is away with messages",
                "Its groups take publishes again, and answers no longer say that they lack its messages. It takes a token \
                 with `admin = true`.",
            )
            .success(200, "This replica's status.")
            .errors(&[Code::ReplicaNotFound]),
        openapi::operation(),
    ]
}

async fn healthz(_: RequestContext, (): ()) -> Result<Reply<Health>> {
    Ok(Reply::ok(&Health { status: "ok" }))
}

/// It waits for no body, because it needs no token.
async fn readyz(context: RequestContext, Query(ReadyQuery { broker }): Query<ReadyQuery>) -> Result<Reply<Health>> {
    context.ready(Some(broker.as_str()).filter(|name| !name.is_empty())).await?;
    Ok(Reply::ok(&Health { status: "ready" }))
}

async fn status(context: RequestContext, input: Params<EveryBrokerQuery>) -> Result<Reply<Status>> {
    Ok(Reply::ok(&context.status(&input.query()?.broker).await?))
}

async fn access(context: RequestContext, input: Params<AccessQuery>) -> Result<Reply<CallerAccess>> {
    let AccessQuery { broker, queue, exchange } = input.query()?;
    Ok(Reply::ok(&context.caller_access(&broker, queue.as_deref(), exchange.as_deref())?))
}

async fn drain(context: RequestContext, input: Params<NoFields>) -> Result<Reply<Status>> {
    set_draining(&context, &input, true).await
}

async fn resume(context: RequestContext, input: Params<NoFields>) -> Result<Reply<Status>> {
    set_draining(&context, &input, false).await
}

async fn set_draining(context: &RequestContext, input: &Params<NoFields>, draining: bool) -> Result<Reply<Status>> {
    let (NoFields {}, NoFields {}) = (input.query()?, input.json()?);
    Ok(Reply::ok(&context.drain(draining).await?))
}

async fn forget(context: RequestContext, input: Params<NoFields>) -> Result<Reply<Status>> {
    let (NoFields {}, NoFields {}) = (input.query()?, input.json()?);
    Ok(Reply::ok(&context.forget_replica(&input.name()?).await?))
}

async fn metrics(context: RequestContext, (): ()) -> Result<Reply<String>> {
    Ok(Reply::written(OPENMETRICS, context.metrics().await?))
}
