//! Writing JSON answers and RFC 9457 problem documents.

use std::marker::PhantomData;

use axum::{
    body::Body,
    http::{
        HeaderValue, StatusCode,
        header::{CONTENT_TYPE, RETRY_AFTER, WWW_AUTHENTICATE},
    },
    response::{IntoResponse, Response},
};
use serde::Serialize;

use crate::{
    api::{
        BatchFailure,
        model::outcome::{ItemError, NoExtraFields, Problem, Results},
        retry_signals,
    },
    error::Error,
    telemetry::metrics::METRICS,
};

pub const JSON: &str = "application/json";
pub const PROBLEM_JSON: &str = "application/problem+json";

/// A response serialized from a `T`, or a problem document with the extra fields of `More`. The types only describe it
/// for OpenAPI, so a handler can name a borrowing view with the lifetime `'static`.
pub struct Reply<T, More = NoExtraFields> {
    pub response: Response,
    shape: PhantomData<fn(T, More)>,
}

/// Describes a body that is not JSON.
#[derive(Serialize, schemars::JsonSchema)]
#[schemars(inline, extend("format" = "binary"))]
pub struct Binary(String);

/// A reply with an outcome for each item of the request.
pub type BatchReply<T> = Reply<Results<T>, Results<T>>;

impl<T: Serialize, More: Serialize> Reply<T, More> {
    pub fn new(status: StatusCode, body: &T) -> Self {
        Self { response: json(status, JSON, body), shape: PhantomData }
    }

    pub fn ok(body: &T) -> Self {
        Self::new(StatusCode::OK, body)
    }

    /// For a body that is text already.
    pub fn written(media_type: &'static str, body: impl Into<Body>) -> Self {
        Self { response: respond(StatusCode::OK, media_type, body.into()), shape: PhantomData }
    }

    /// For a body of any kind.
    pub fn of_response(response: Response) -> Self {
        Self { response, shape: PhantomData }
    }

    pub fn problem(error: &Error, retryable: bool, more: More) -> Self {
        let status = error.code.http();
        let title = status.canonical_reason().unwrap_or_default();
        let body = Problem {
            title: title.into(),
            status: status.as_u16(),
            error: ItemError { retryable, ..error.into() },
            more,
        };
        let mut response = json(status, PROBLEM_JSON, &body);
        response.headers_mut().extend(retry_signals::for_http(error.code, retryable));
        if error.code.is_transient() {
            response.headers_mut().insert(RETRY_AFTER, error.retry_after.into());
        }
        if status == StatusCode::UNAUTHORIZED {
            response.headers_mut().insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
        }
        METRICS.count_error(error.code.name());
        Self { response, shape: PhantomData }
    }
}

impl<T: Serialize> BatchReply<T> {
    /// Responds with the status `success` if no item failed, and otherwise with a problem document.
    pub fn results(success: StatusCode, failure: Option<BatchFailure>, results: Vec<T>) -> Self {
        match failure {
            None => Self::new(success, &Results { results }),
            Some(BatchFailure { error, retryable }) => Self::problem(&error, retryable, Results { results }),
        }
    }
}

fn json(status: StatusCode, media_type: &'static str, body: &impl Serialize) -> Response {
    let mut bytes = serde_json::to_vec(body).expect("answers have only string keys");
    bytes.push(b'\n');
    respond(status, media_type, bytes.into())
}

fn respond(status: StatusCode, media_type: &'static str, body: Body) -> Response {
    (status, [(CONTENT_TYPE, HeaderValue::from_static(media_type))], body).into_response()
}

impl<T, More> IntoResponse for Reply<T, More> {
    fn into_response(self) -> Response {
        self.response
    }
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        Reply::<()>::problem(&self, self.retryable, NoExtraFields {}).response
    }
}
