//! Writing JSON answers and RFC 9457 problem documents.

use axum::{
    http::{
        HeaderValue, StatusCode,
        header::{CONTENT_TYPE, RETRY_AFTER, WWW_AUTHENTICATE},
    },
    response::{IntoResponse, Response},
};
use serde::Serialize;

use crate::{api::Failure, error::Error, telemetry::metrics::METRICS};

/// An error inside `results`.
#[derive(Serialize)]
pub struct ItemError<'a> {
    code: &'static str,
    detail: &'a str,
    retryable: bool,
}

#[derive(Serialize)]
struct Problem<'a, T> {
    title: &'static str,
    status: u16,
    #[serde(flatten)]
    error: ItemError<'a>,
    #[serde(flatten)]
    more: T,
}

#[derive(Serialize)]
struct Results<T> {
    results: Vec<T>,
}

impl<'a> From<&'a Error> for ItemError<'a> {
    fn from(error: &'a Error) -> Self {
        Self { code: error.code.name(), detail: &error.detail, retryable: error.retryable }
    }
}

pub fn json(status: StatusCode, body: &impl Serialize) -> Response {
    let mut bytes = serde_json::to_vec(body).expect("answers have only string keys");
    bytes.push(b'\n');
    (status, [(CONTENT_TYPE, HeaderValue::from_static("application/json"))], bytes).into_response()
}

pub fn problem(error: &Error, retryable: bool, more: impl Serialize) -> Response {
    let status = error.code.http();
    let title = status.canonical_reason().unwrap_or_default();
    let body = Problem { title, status: status.as_u16(), error: ItemError { retryable, ..error.into() }, more };
    let mut response = json(status, &body);
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/problem+json"));
    if error.code.is_transient() {
        response.headers_mut().insert(RETRY_AFTER, error.retry_after.into());
    }
    if status == StatusCode::UNAUTHORIZED {
        response.headers_mut().insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
    }
    METRICS.count_error(error.code.name());
    response
}

/// `success` only if no item failed.
pub fn results(success: StatusCode, failure: Option<Failure>, results: Vec<impl Serialize>) -> Response {
    match failure {
        None => json(success, &Results { results }),
        Some(Failure { error, retryable }) => problem(&error, retryable, Results { results }),
    }
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        problem(&self, self.retryable, ())
    }
}
