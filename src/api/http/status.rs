use axum::{
    Extension,
    http::{StatusCode, Uri, header::CONTENT_TYPE},
    response::{IntoResponse, Response},
};
use serde_json::json;

use super::{
    BrokerQuery, Shared,
    input::{Input, query},
    output,
};
use crate::error::Result;

pub async fn healthz() -> Response {
    output::json(StatusCode::OK, &json!({ "status": "ok" }))
}

/// It waits for no body, because it needs no token.
pub async fn readyz(Extension(client): Shared, uri: Uri) -> Result<Response> {
    let BrokerQuery { broker } = query(&uri)?;
    client.ready(Some(broker.as_str()).filter(|name| !name.is_empty()))?;
    Ok(output::json(StatusCode::OK, &json!({ "status": "ready" })))
}

pub async fn status(Extension(client): Shared, input: Input) -> Result<Response> {
    let BrokerQuery { broker } = input.query()?;
    Ok(output::json(StatusCode::OK, &client.status(&broker).await?))
}

pub async fn metrics(Extension(client): Shared) -> Result<Response> {
    let kind = [(CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")];
    Ok((kind, client.metrics().await?).into_response())
}
