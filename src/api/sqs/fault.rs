//! SQS's errors. Each has a type in its body, and an older code in a header, from which SDKs take theirs.

use std::fmt::Display;

use axum::{
    http::{HeaderValue, StatusCode},
    response::{IntoResponse, Response},
};
use serde_json::json;

use crate::{
    error::{Code, Error},
    telemetry::metrics::METRICS,
};

#[derive(Clone, Debug)]
pub struct Fault {
    pub kind: Kind,
    pub message: String,
    /// The gateway's own code for it, under which it is counted.
    counted_as: Code,
}

/// Defines [`Kind`] from a table of each type's older code and HTTP status.
macro_rules! kinds {
    ($($kind:ident = $code:literal, $status:ident;)*) => {
        #[derive(Clone, Copy, Debug, PartialEq)]
        pub enum Kind { $($kind,)* }

        fn row(kind: Kind) -> (&'static str, &'static str, StatusCode) {
            match kind { $(Kind::$kind => (stringify!($kind), $code, StatusCode::$status),)* }
        }
    };
}

kinds! {
    InvalidAction = "InvalidAction", BAD_REQUEST;
    UnsupportedOperation = "AWS.SimpleQueueService.UnsupportedOperation", BAD_REQUEST;
    MissingParameter = "MissingParameter", BAD_REQUEST;
    InvalidParameterValue = "InvalidParameterValue", BAD_REQUEST;
    InvalidAttributeName = "InvalidAttributeName", BAD_REQUEST;
    InvalidAttributeValue = "InvalidAttributeValue", BAD_REQUEST;
    InvalidMessageContents = "InvalidMessageContents", BAD_REQUEST;
    QueueDoesNotExist = "AWS.SimpleQueueService.NonExistentQueue", BAD_REQUEST;
    QueueNameExists = "QueueAlreadyExists", BAD_REQUEST;
    ResourceNotFoundException = "ResourceNotFoundException", NOT_FOUND;
    EmptyBatchRequest = "AWS.SimpleQueueService.EmptyBatchRequest", BAD_REQUEST;
    TooManyEntriesInBatchRequest = "AWS.SimpleQueueService.TooManyEntriesInBatchRequest", BAD_REQUEST;
    InvalidBatchEntryId = "AWS.SimpleQueueService.InvalidBatchEntryId", BAD_REQUEST;
    BatchEntryIdsNotDistinct = "AWS.SimpleQueueService.BatchEntryIdsNotDistinct", BAD_REQUEST;
    BatchRequestTooLong = "AWS.SimpleQueueService.BatchRequestTooLong", BAD_REQUEST;
    ReceiptHandleIsInvalid = "ReceiptHandleIsInvalid", NOT_FOUND;
    MessageNotInflight = "AWS.SimpleQueueService.MessageNotInflight", BAD_REQUEST;
    // SQS has no such error. It is no 5xx, because SDKs would send the message again.
    MessagePending = "MessagePending", BAD_REQUEST;
    MissingAuthenticationToken = "MissingAuthenticationToken", FORBIDDEN;
    IncompleteSignature = "IncompleteSignature", BAD_REQUEST;
    InvalidClientTokenId = "InvalidClientTokenId", FORBIDDEN;
    SignatureDoesNotMatch = "SignatureDoesNotMatch", FORBIDDEN;
    AccessDenied = "AccessDenied", FORBIDDEN;
    RequestThrottled = "RequestThrottled", FORBIDDEN;
    OverLimit = "OverLimit", FORBIDDEN;
    RequestTimeout = "RequestTimeout", REQUEST_TIMEOUT;
    InternalError = "InternalError", INTERNAL_SERVER_ERROR;
    ServiceUnavailable = "ServiceUnavailable", SERVICE_UNAVAILABLE;
}

impl Kind {
    pub fn with(self, message: impl Into<String>) -> Fault {
        let counted_as =
            if row(self).2 == StatusCode::FORBIDDEN { Code::Unauthenticated } else { Code::InvalidRequest };
        Fault { kind: self, message: message.into(), counted_as }
    }
}

impl Fault {
    pub fn no_queue() -> Self {
        Self { counted_as: Code::QueueNotFound, ..Kind::QueueDoesNotExist.with("The specified queue does not exist.") }
    }

    pub fn missing(name: &str) -> Self {
        Kind::MissingParameter.with(format!("The request must contain the parameter {name}."))
    }

    pub fn parameter(name: &str, value: impl Display, reason: impl Display) -> Self {
        Kind::InvalidParameterValue.with(format!("Value {value} for parameter {name} is invalid. Reason: {reason}"))
    }

    pub fn code(&self) -> &'static str {
        row(self.kind).1
    }

    /// Whether sending the same again cannot help.
    pub fn is_senders(&self) -> bool {
        row(self.kind).2.is_client_error() && !matches!(self.kind, Kind::RequestThrottled | Kind::OverLimit)
    }
}

impl From<Error> for Fault {
    fn from(Error { code, detail, .. }: Error) -> Self {
        let kind = match code {
            Code::QueueNotFound => return Self::no_queue(),
            Code::Unauthenticated => Kind::InvalidClientTokenId,
            Code::Forbidden => Kind::AccessDenied,
            Code::RateLimited => Kind::RequestThrottled,
            Code::TooManyLeases => Kind::OverLimit,
            Code::RequestTimeout => Kind::RequestTimeout,
            Code::LeaseExpired => Kind::MessageNotInflight,
            _ if code.is_transient() => Kind::ServiceUnavailable,
            _ if code.http().is_server_error() => Kind::InternalError,
            _ => Kind::InvalidParameterValue,
        };
        Self { kind, message: detail, counted_as: code }
    }
}

impl IntoResponse for Fault {
    fn into_response(self) -> Response {
        let (name, code, status) = row(self.kind);
        let mut response =
            super::json(status, &json!({ "__type": format!("com.amazonaws.sqs#{name}"), "message": self.message }));
        let side = if status.is_server_error() { "Receiver" } else { "Sender" };
        let header = HeaderValue::from_str(&format!("{code};{side}")).expect("the codes are ASCII");
        response.headers_mut().insert("x-amzn-query-error", header);
        METRICS.count_error(self.counted_as.name());
        response
    }
}
