//! The HTTP and gRPC interfaces, and the admission of their requests.

mod admission;
mod bounds;
mod connection;
mod grpc;
mod headers;
mod http;
pub mod model;
mod peer;
mod response;
mod retry_signals;
mod routes;
pub mod sqs;
mod upload;

use bytesize::ByteSize;

pub use admission::Admission;
pub use connection::{Connection, Health};

use crate::{
    config::Limits,
    error::{Code, Error, Result},
    publish::PublishOutcome,
};

/// The size limit of a request's body, or of one message of a stream.
#[derive(Clone, Copy)]
struct BodyLimit {
    size: ByteSize,
    field: &'static str,
    source: &'static str,
}

impl BodyLimit {
    fn message(limits: &Limits) -> Self {
        Self { size: limits.body, field: "body", source: "limits.body" }
    }

    fn batch(limits: &Limits) -> Self {
        Self { size: limits.request, field: "request", source: "limits.request" }
    }

    /// A batch that is forwarded or exported is already expanded, so its limit is the most that a batch may take in memory.
    fn expanded(limits: &Limits) -> Self {
        Self { size: limits.request * 2_u64 + ByteSize::kib(4 * limits.batch as u64), ..Self::batch(limits) }
    }

    /// For requests that publish nothing. It is low because a list of tiny items grows a hundredfold when decoded.
    fn small(limits: &Limits) -> Self {
        let fixed = Self { size: ByteSize::mib(1), field: "request", source: "for a request that publishes nothing" };
        if limits.request <= fixed.size { Self::batch(limits) } else { fixed }
    }

    const PROBE: Self = Self { size: ByteSize::kib(1), field: "request", source: "for a health check" };

    fn check(self, bytes: u64) -> Result<()> {
        let Self { size, field, source } = self;
        if bytes > size.as_u64() {
            return Err(Code::TooLarge.with(format!("{field}: it is larger than the limit of {size} ({source})")));
        }
        Ok(())
    }
}

/// The first failure among a request's items, which is reported as the request's error.
struct BatchFailure {
    error: Error,
    /// Whether the whole request can be sent again.
    retryable: bool,
}

impl BatchFailure {
    fn of<'a>(field: &str, errors: impl Iterator<Item = Option<&'a Error>> + Clone) -> Option<Self> {
        let (index, first) = errors.clone().enumerate().find_map(|(index, error)| Some((index, error?)))?;
        Some(Self {
            error: first.clone().at(format_args!("{field}[{index}]")),
            retryable: errors.into_iter().all(|error| error.is_some_and(|error| error.retryable)),
        })
    }

    /// A batch is retryable only if each message that succeeded has an idempotency key.
    fn of_batch(outcomes: &[PublishOutcome]) -> Option<Self> {
        let retryable = outcomes.iter().all(|it| it.error.as_ref().map_or(it.keyed, |error| error.retryable));
        Self::of("messages", outcomes.iter().map(|it| it.error.as_ref())).map(|failure| Self { retryable, ..failure })
    }
}
