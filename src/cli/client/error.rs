//! A failed request, classified by what the caller can do next.

use std::{error::Error, fmt, io, iter, time::Duration};

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use serde::de::DeserializeOwned;
use serde_json::json;

use super::answer::Answer;
use crate::{
    api::model::outcome::ItemError,
    cli::{Exit, Failure, terminal::plain},
    error::Code,
};

#[derive(Clone, Debug)]
pub enum RequestError {
    /// A problem document, with its `Retry-After`.
    Problem(Box<Answer<ItemError<'static>>>, Duration),
    /// The request was not sent.
    Unreachable(String),
    /// The request may have taken effect.
    Unanswered(String),
    /// One side refused the other's certificate, or does not speak TLS.
    Tls(String),
    /// Something other than a gateway answered.
    NotAGateway(String),
}

fn causes<'a>(error: &'a (dyn Error + 'static)) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
    // An io::Error's `source` skips the error that it wraps.
    iter::successors(Some(error), |&error| match error.downcast_ref::<io::Error>() {
        Some(error) => error.get_ref().map(|inner| inner as _),
        None => error.source(),
    })
}

/// The innermost cause, which is the most specific.
pub fn cause(error: &reqwest::Error) -> String {
    causes(error).last().map(ToString::to_string).unwrap_or_default()
}

fn is_about_certificates(error: &rustls::Error) -> bool {
    use rustls::AlertDescription::*;
    matches!(
        error,
        rustls::Error::AlertReceived(
            CertificateRequired | UnknownCA | BadCertificate | CertificateExpired | CertificateUnknown | DecryptError
        )
    )
}

impl RequestError {
    /// One that has no other fields than those of `error`.
    pub fn refused(error: ItemError<'static>, retry_after: Duration) -> Self {
        Self::Problem(Answer { json: json!(error), value: error }.into(), retry_after)
    }

    pub fn of(error: &reqwest::Error, origin: &str) -> Self {
        let why = cause(error);
        // TLS 1.3 refuses a client certificate after the handshake. Any other late failure leaves the outcome unknown.
        let refusal = |tls: &rustls::Error| error.is_connect() || is_about_certificates(tls);
        if causes(error).filter_map(|it| it.downcast_ref()).any(refusal) {
            Self::Tls(format!("TLS with {origin} failed: {why}; check --url, --ca and --client-cert"))
        } else if error.is_connect() {
            Self::Unreachable(format!("cannot reach a gateway at {origin}: {why}"))
        } else {
            Self::Unanswered(format!("no answer from {origin}: {why}"))
        }
    }

    /// `None` unless the gateway answered.
    pub fn problem(&self) -> Option<&Answer<ItemError<'static>>> {
        if let Self::Problem(problem, _) = self { Some(problem) } else { None }
    }

    /// The further fields of the problem document, if it has these.
    pub fn details<T: DeserializeOwned>(&self) -> Option<T> {
        T::deserialize(&self.problem()?.json).ok()
    }

    /// `None` also for a code that only a newer gateway has.
    pub fn code(&self) -> Option<Code> {
        Code::named(&self.problem()?.code)
    }

    pub fn is_in_doubt(&self) -> bool {
        matches!(self, Self::Unanswered(_)) || self.code() == Some(Code::OutcomeUnknown)
    }

    /// Whether it is worth repeating a request that is safe to repeat.
    pub fn is_retryable(&self) -> bool {
        self.is_in_doubt() || matches!(self, Self::Unreachable(_)) || self.problem().is_some_and(|it| it.retryable)
    }

    /// For a request whose unknown outcome does not matter. A lost response is reported as "unavailable".
    pub fn into_read_failure(self) -> Failure {
        if self.is_in_doubt() { Exit::Unavailable.with(self.to_string()) } else { self.into() }
    }

    pub fn exit(&self) -> Exit {
        match (self, self.code()) {
            _ if self.is_in_doubt() => Exit::Unknown,
            (_, Some(Code::ReplyTimeout | Code::ReplyDropped)) => Exit::Unknown,
            _ if self.is_retryable() => Exit::Unavailable,
            (Self::Tls(_), _) | (_, Some(Code::Unauthenticated | Code::Forbidden)) => Exit::Denied,
            (
                _,
                Some(
                    Code::QueueNotFound
                    | Code::ExchangeNotFound
                    | Code::MessageNotFound
                    | Code::RedriveNotFound
                    | Code::ReplicaNotFound,
                ),
            ) => Exit::NotFound,
            (_, Some(Code::InvalidRequest | Code::LeaseTooLong)) => Exit::Usage,
            _ => Exit::Failed,
        }
    }
}

impl fmt::Display for RequestError {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Problem(problem, _) => {
                let hint = if self.code() == Some(Code::Unauthenticated) {
                    " (the token is read from CONSIGN_TOKEN)"
                } else {
                    ""
                };
                write!(f, "{}: {}{hint}", plain(&problem.code), plain(&problem.detail))
            }
            Self::Unreachable(text) | Self::Unanswered(text) | Self::Tls(text) | Self::NotAGateway(text) => {
                f.write_str(text)
            }
        }
    }
}

/// For a request that is known to be wrong before it is sent.
impl From<crate::error::Error> for RequestError {
    fn from(crate::error::Error { code, detail, retryable, .. }: crate::error::Error) -> Self {
        Self::refused(ItemError { code: code.name().into(), detail: detail.into(), retryable }, Duration::ZERO)
    }
}

impl From<RequestError> for Failure {
    fn from(fault: RequestError) -> Self {
        fault.exit().with(fault.to_string())
    }
}

/// The pauses between the tries of one request.
pub struct Backoff(ExponentialBackoff);

impl Backoff {
    const LONGEST: Duration = Duration::from_secs(2);

    pub fn new() -> Self {
        let growth = ExponentialBuilder::new().with_min_delay(Duration::from_millis(50)).with_max_delay(Self::LONGEST);
        Self(growth.with_jitter().without_max_times().build())
    }

    pub fn after(&mut self, fault: &RequestError) -> Duration {
        let asked = if let RequestError::Problem(_, asked) = fault { *asked } else { Duration::ZERO };
        self.0.next().unwrap_or(Self::LONGEST).max(asked)
    }
}
