//! The one error type that callers see, and its mapping onto HTTP and gRPC.

use std::fmt;

use axum::http::StatusCode;
use serde::{Deserialize, Serialize};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Debug, PartialEq, thiserror::Error, Serialize, Deserialize)]
#[error("{}: {detail}", code.name())]
pub struct Error {
    pub code: Code,
    /// What happened and what to do about it.
    pub detail: String,
    /// Whether sending the same request again is both useful and free of duplicates.
    pub retryable: bool,
    /// The seconds to wait, if the code is transient.
    #[serde(default)]
    pub retry_after: u32,
}

/// Defines [`Code`] from a table of each code's name, HTTP status and gRPC code.
macro_rules! codes {
    ($($(#[$doc:meta])* $code:ident = $name:literal, $http:ident, $grpc:ident;)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
        pub enum Code {
            $($(#[$doc])* #[serde(rename = $name)] $code,)*
        }

        impl Code {
            pub const ALL: &[Self] = &[$(Self::$code),*];
        }

        fn row(code: Code) -> (&'static str, StatusCode, tonic::Code) {
            match code { $(Code::$code => ($name, StatusCode::$http, tonic::Code::$grpc),)* }
        }
    };
}

codes! {
    InvalidRequest = "invalid-request", BAD_REQUEST, InvalidArgument;
    LeaseTooLong = "lease-too-long", BAD_REQUEST, InvalidArgument;
    Unauthenticated = "unauthenticated", UNAUTHORIZED, Unauthenticated;
    Forbidden = "forbidden", FORBIDDEN, PermissionDenied;
    RequestTimeout = "request-timeout", REQUEST_TIMEOUT, DeadlineExceeded;
    RouteNotFound = "route-not-found", NOT_FOUND, Unimplemented;
    MethodNotAllowed = "method-not-allowed", METHOD_NOT_ALLOWED, Unimplemented;
    QueueNotFound = "queue-not-found", NOT_FOUND, NotFound;
    ExchangeNotFound = "exchange-not-found", NOT_FOUND, NotFound;
    MessageNotFound = "message-not-found", NOT_FOUND, NotFound;
    RedriveNotFound = "redrive-not-found", NOT_FOUND, NotFound;
    TopologyConflict = "topology-conflict", CONFLICT, FailedPrecondition;
    MessageInFlight = "message-in-flight", CONFLICT, FailedPrecondition;
    MessageDecided = "message-decided", CONFLICT, FailedPrecondition;
    SnapshotOutdated = "snapshot-outdated", CONFLICT, FailedPrecondition;
    LeaseExpired = "lease-expired", GONE, FailedPrecondition;
    TooLarge = "too-large", PAYLOAD_TOO_LARGE, InvalidArgument;
    Unroutable = "unroutable", UNPROCESSABLE_ENTITY, FailedPrecondition;
    IdempotencyConflict = "idempotency-conflict", UNPROCESSABLE_ENTITY, FailedPrecondition;
    MessageExpired = "message-expired", UNPROCESSABLE_ENTITY, FailedPrecondition;
    MessageCancelled = "message-cancelled", UNPROCESSABLE_ENTITY, FailedPrecondition;
    RateLimited = "rate-limited", TOO_MANY_REQUESTS, ResourceExhausted;
    TooManyLeases = "too-many-leases", TOO_MANY_REQUESTS, ResourceExhausted;
    OutcomeUnknown = "outcome-unknown", BAD_GATEWAY, Unknown;
    BrokerRefused = "broker-refused", SERVICE_UNAVAILABLE, Unavailable;
    BrokerUnavailable = "broker-unavailable", SERVICE_UNAVAILABLE, Unavailable;
    PeerUnavailable = "peer-unavailable", SERVICE_UNAVAILABLE, Unavailable;
    JournalFull = "journal-full", SERVICE_UNAVAILABLE, Unavailable;
    Overloaded = "overloaded", SERVICE_UNAVAILABLE, Unavailable;
    ShuttingDown = "shutting-down", SERVICE_UNAVAILABLE, Unavailable;
    ConfirmTimeout = "confirm-timeout", GATEWAY_TIMEOUT, DeadlineExceeded;
}

impl Code {
    pub fn name(self) -> &'static str {
        row(self).0
    }

    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.iter().copied().find(|code| code.name() == name)
    }

    pub fn http(self) -> StatusCode {
        row(self).1
    }

    pub fn grpc(self) -> tonic::Code {
        row(self).2
    }

    /// Whether the condition is temporary, and the request had no effect.
    pub fn is_transient(self) -> bool {
        matches!(self.http(), StatusCode::SERVICE_UNAVAILABLE | StatusCode::TOO_MANY_REQUESTS)
    }

    pub fn with(self, detail: impl Into<String>) -> Error {
        Error { code: self, detail: detail.into(), retryable: self.is_transient(), retry_after: 1 }
    }
}

impl Error {
    pub fn invalid(detail: impl Into<String>) -> Self {
        Code::InvalidRequest.with(detail)
    }

    pub fn shutting_down() -> Self {
        Code::ShuttingDown.with("this gateway is draining or shutting down; send the request again")
    }

    /// Names the field or item that the error is about.
    #[must_use]
    pub fn at(self, place: impl fmt::Display) -> Self {
        Self { detail: format!("{place}: {}", self.detail), ..self }
    }
}

/// Quotes, escapes and truncates a caller's text for an error or a log line.
pub fn quoted(text: &str) -> String {
    let shown = &text[..text.floor_char_boundary(80)];
    format!("{shown:?}{}", if shown.len() < text.len() { "…" } else { "" })
}
