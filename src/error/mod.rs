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

/// Defines [`Code`] from a table of each code's cause, name, HTTP status and gRPC code. The causes go into the OpenAPI
/// document and `docs/reference.md`.
macro_rules! codes {
    ($($(#[doc = $doc:literal])+ $code:ident = $name:literal, $http:ident, $grpc:ident;)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
        pub enum Code {
            $($(#[doc = $doc])+ #[serde(rename = $name)] $code,)*
        }

        impl Code {
            pub const ALL: &[Self] = &[$(Self::$code),*];

            pub fn cause(self) -> &'static str {
                match self { $(Self::$code => concat!($($doc),+).trim_start(),)* }
            }
        }

        fn row(code: Code) -> (&'static str, StatusCode, tonic::Code) {
            match code { $(Code::$code => ($name, StatusCode::$http, tonic::Code::$grpc),)* }
        }
    };
}

codes! {
    /// A field is wrong. `detail` names it.
    InvalidRequest = "invalid-request", BAD_REQUEST, InvalidArgument;
    /// The lease would pass a limit. `detail` names it.
    LeaseTooLong = "lease-too-long", BAD_REQUEST, InvalidArgument;
    /// The request has no token, or an unknown one.
    Unauthenticated = "unauthenticated", UNAUTHORIZED, Unauthenticated;
    /// The token has no grant for this, the name is reserved, the request came from a web page, or the broker refused
    /// the gateway access.
    Forbidden = "forbidden", FORBIDDEN, PermissionDenied;
    /// The upload was too slow. Nothing was accepted.
    RequestTimeout = "request-timeout", REQUEST_TIMEOUT, DeadlineExceeded;
    /// There is no such route.
    RouteNotFound = "route-not-found", NOT_FOUND, Unimplemented;
    /// The route does not take this method.
    MethodNotAllowed = "method-not-allowed", METHOD_NOT_ALLOWED, Unimplemented;
    /// The queue does not exist.
    QueueNotFound = "queue-not-found", NOT_FOUND, NotFound;
    /// The exchange does not exist.
    ExchangeNotFound = "exchange-not-found", NOT_FOUND, NotFound;
    /// The journal has no record of the message.
    MessageNotFound = "message-not-found", NOT_FOUND, NotFound;
    /// No replica knows the background redrive.
    RedriveNotFound = "redrive-not-found", NOT_FOUND, NotFound;
    /// Neither the config file nor the catalog has the schedule.
    ScheduleNotFound = "schedule-not-found", NOT_FOUND, NotFound;
    /// No replica of this name is away with messages.
    ReplicaNotFound = "replica-not-found", NOT_FOUND, NotFound;
    /// The queue or exchange exists with other settings, the config file sets that key or schedule, the queue is another's
    /// `dead_letter_queue`, its catalog entry cannot be read, or its dead letters are being redriven. `detail` says which.
    TopologyConflict = "topology-conflict", CONFLICT, FailedPrecondition;
    /// It is too late to cancel the message: it is on its way to the broker, is due within `publish.cancel_margin`, or
    /// is past its due time.
    MessageInFlight = "message-in-flight", CONFLICT, FailedPrecondition;
    /// The message is not pending, parked or overdue, so there is nothing to retry.
    MessageDecided = "message-decided", CONFLICT, FailedPrecondition;
    /// What the `snapshot` counted cannot be found again. Nothing was changed. Count again.
    SnapshotOutdated = "snapshot-outdated", CONFLICT, FailedPrecondition;
    /// An earlier request had the same idempotency key, so this one was not sent. The reply goes to the earlier caller.
    RequestRepeated = "request-repeated", CONFLICT, AlreadyExists;
    /// The lease has ended. The message will be, or was, delivered again.
    LeaseExpired = "lease-expired", GONE, FailedPrecondition;
    /// The request passes a size limit, or the catalog is full. `detail` names the limit.
    TooLarge = "too-large", PAYLOAD_TOO_LARGE, InvalidArgument;
    /// No binding matches the message.
    Unroutable = "unroutable", UNPROCESSABLE_ENTITY, FailedPrecondition;
    /// The key was used for another message.
    IdempotencyConflict = "idempotency-conflict", UNPROCESSABLE_ENTITY, FailedPrecondition;
    /// The message's `ttl`, or a request's `timeout`, ran out before the broker took it. If the error has an `id`, an earlier send may have been delivered.
    MessageExpired = "message-expired", UNPROCESSABLE_ENTITY, FailedPrecondition;
    /// The message was cancelled. If the error has an `id`, an earlier send may have been delivered.
    MessageCancelled = "message-cancelled", UNPROCESSABLE_ENTITY, FailedPrecondition;
    /// The token is over its rate.
    RateLimited = "rate-limited", TOO_MANY_REQUESTS, ResourceExhausted;
    /// Too many messages are leased. Settle some first.
    TooManyLeases = "too-many-leases", TOO_MANY_REQUESTS, ResourceExhausted;
    /// It may have taken effect; send a message again with the same key. The journal failed, or did not answer within
    /// 10 s of the request's deadline. Or the key's replica did not answer, or the gateway was too overloaded to look the
    /// key up. Or the broker did not confirm a change to the catalog, or a cancellation, in time.
    OutcomeUnknown = "outcome-unknown", BAD_GATEWAY, Unknown;
    /// The request was answered, but the gateway had no memory for the reply (`limits.request_memory`).
    ReplyDropped = "reply-dropped", BAD_GATEWAY, DataLoss;
    /// A queue nacked the message, usually because it is full.
    BrokerRefused = "broker-refused", SERVICE_UNAVAILABLE, Unavailable;
    /// The broker cannot be used now. A publish never gets this, because the journal keeps the message.
    BrokerUnavailable = "broker-unavailable", SERVICE_UNAVAILABLE, Unavailable;
    /// The request needs another replica, which does not answer. Or a gateway that is no replica owns the queue.
    PeerUnavailable = "peer-unavailable", SERVICE_UNAVAILABLE, Unavailable;
    /// The journal or its disk is at a size limit, or at `limits.pending_in_groups`.
    JournalFull = "journal-full", SERVICE_UNAVAILABLE, Unavailable;
    /// The gateway, or the token's share of it, is at a limit.
    Overloaded = "overloaded", SERVICE_UNAVAILABLE, Unavailable;
    /// The gateway is draining or stopping.
    ShuttingDown = "shutting-down", SERVICE_UNAVAILABLE, Unavailable;
    /// The broker did not confirm in time. The gateway keeps the message and will send it, so send it again only with an
    /// idempotency key.
    ConfirmTimeout = "confirm-timeout", GATEWAY_TIMEOUT, DeadlineExceeded;
    /// No reply came in time. A server may have handled the request, or may still be doing so.
    ReplyTimeout = "reply-timeout", GATEWAY_TIMEOUT, DeadlineExceeded;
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
