//! The HTTP routes.

mod consume;
mod dead;
mod filter;
mod input;
mod messages;
mod output;
mod publish;
mod topology;

use std::sync::Arc;

use axum::{
    Router,
    extract::{Request, State},
    http::StatusCode,
    response::{IntoResponse, Response},
    routing::{get, post},
};
use serde::Deserialize;
use serde_json::json;

use self::input::Input;
use crate::{
    error::{Code, Error, Result, quoted},
    gateway::Gateway,
};

type Shared = State<Arc<Gateway>>;

/// The query of a route that takes nothing else.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct BrokerQuery {
    #[serde(default)]
    broker: String,
}

pub fn router(gateway: Arc<Gateway>) -> Router {
    Router::new()
        .route("/healthz", get(healthz))
        .route("/readyz", get(readyz))
        .route("/v1/publish", post(publish::batch))
        .route("/v1/exchanges/{exchange}/messages", post(publish::to_exchange))
        .route("/v1/queues/{queue}/messages", post(publish::to_queue))
        .route("/v1/queues/{queue}/pull", post(consume::pull))
        .route("/v1/queues/{queue}/ack", post(consume::ack))
        .route("/v1/queues/{queue}/extend", post(consume::extend))
        .route("/v1/queues/{queue}/nack", post(consume::nack))
        .route("/v1/queues/{queue}/release", post(consume::release))
        .route("/v1/queues/{queue}/reject", post(consume::reject))
        .route("/v1/queues/{queue}/dead", get(dead::list))
        .route("/v1/queues/{queue}/dead/redrive", post(dead::redrive))
        .route("/v1/queues/{queue}/dead/discard", post(dead::discard))
        .route("/v1/messages", get(messages::list))
        .route("/v1/messages/retry", post(messages::retry_all))
        .route("/v1/messages/{id}", get(messages::get).delete(messages::cancel))
        .route("/v1/messages/{id}/retry", post(messages::retry))
        .route("/v1/queues", get(topology::queues))
        .route("/v1/queues/{queue}", get(topology::queue).put(topology::declare_queue).delete(topology::delete_queue))
        .route("/v1/queues/{queue}/purge", post(topology::purge_queue))
        .route("/v1/exchanges", get(topology::exchanges))
        .route(
            "/v1/exchanges/{exchange}",
            get(topology::exchange).put(topology::declare_exchange).delete(topology::delete_exchange),
        )
        .route("/v1/bindings", get(topology::bindings).put(topology::declare_binding).delete(topology::delete_binding))
        .method_not_allowed_fallback(wrong_method)
        .with_state(gateway)
}

async fn healthz() -> Response {
    output::json(StatusCode::OK, &json!({ "status": "ok" }))
}

async fn readyz(State(gateway): Shared, input: Input) -> Result<Response> {
    let BrokerQuery { broker } = input.query()?;
    gateway.ready(Some(broker.as_str()).filter(|name| !name.is_empty()))?;
    Ok(output::json(StatusCode::OK, &json!({ "status": "ready" })))
}

pub async fn no_route(request: Request) -> Response {
    let path = quoted(request.uri().path());
    if request.headers().get("content-type").is_some_and(|kind| kind.as_bytes().starts_with(b"application/grpc")) {
        return tonic::Status::unimplemented(format!("there is no service at {path}")).into_http();
    }
    input::discard(request);
    Code::RouteNotFound.with(format!("there is no route {path}; a \"/\" in a name is written %2F")).into_response()
}

async fn wrong_method(request: Request) -> Error {
    let detail = format!("{} does not take {}; see the Allow header", quoted(request.uri().path()), request.method());
    input::discard(request);
    Code::MethodNotAllowed.with(detail)
}
