//! The wire formats.

mod grpc;
mod http;

use std::sync::Arc;

use axum::Router;

use crate::{error::Error, gateway::Gateway};

/// Every route of both protocols.
pub async fn router(gateway: Arc<Gateway>) -> Router {
    http::router(gateway.clone()).merge(grpc::router(gateway).await).fallback(http::no_route)
}

/// The failure that stands for a request with several items, if any failed.
struct Failure {
    error: Error,
    /// Sending the whole request again repeats nothing only if no item took effect.
    retryable: bool,
}

impl Failure {
    fn of<'a>(field: &str, errors: impl Iterator<Item = Option<&'a Error>> + Clone) -> Option<Self> {
        let (index, first) = errors.clone().enumerate().find_map(|(index, error)| Some((index, error?)))?;
        Some(Self {
            error: first.clone().at(format_args!("{field}[{index}]")),
            retryable: errors.into_iter().all(|error| error.is_some_and(|error| error.code.retryable())),
        })
    }
}

/// Ignoring a key would let a caller believe that its retries are free of duplicates.
fn refuse_idempotency_key(present: bool) -> Result<(), Error> {
    if present {
        return Err(Error::invalid(
            "Idempotency-Key: this release does not deduplicate publishes; send the request without it",
        ));
    }
    Ok(())
}
