//! The wire formats.

mod grpc;
mod http;

use std::sync::Arc;

use axum::Router;

use crate::{error::Error, gateway::Gateway, publish::Verdict};

/// Every route of both protocols.
pub async fn router(gateway: Arc<Gateway>) -> Router {
    http::router(gateway.clone()).merge(grpc::router(gateway).await).fallback(http::no_route)
}

/// The failure that stands for a request with several items, if any failed.
struct Failure {
    error: Error,
    /// Whether the whole request can be sent again.
    retryable: bool,
}

impl Failure {
    fn of<'a>(field: &str, errors: impl Iterator<Item = Option<&'a Error>> + Clone) -> Option<Self> {
        let (index, first) = errors.clone().enumerate().find_map(|(index, error)| Some((index, error?)))?;
        Some(Self {
            error: first.clone().at(format_args!("{field}[{index}]")),
            retryable: errors.into_iter().all(|error| error.is_some_and(|error| error.retryable)),
        })
    }

    /// A message that succeeded can be sent again if it has a key.
    fn of_batch(verdicts: &[Verdict]) -> Option<Self> {
        let retryable = verdicts.iter().all(|it| it.error.as_ref().map_or(it.keyed, |error| error.retryable));
        Self::of("messages", verdicts.iter().map(|it| it.error.as_ref())).map(|failure| Self { retryable, ..failure })
    }
}
