//! Requests to one gateway.

use std::{
    sync::atomic::{AtomicBool, Ordering},
    time::Duration,
};

use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use http_body_util::{BodyExt, Limited};
use reqwest::{Client, Method, RequestBuilder, StatusCode, Url, header};
use serde::Serialize;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use super::error::{Backoff, RequestError};
use crate::{cli::Failure, setting::DEFAULT_BROKER};

/// How long an answer may take, beyond any wait that the request asks for.
pub const RESPONSE_TIMEOUT: Duration = Duration::from_secs(30);
/// The gateway reads dead letters for up to five minutes.
pub const SEARCH_TIMEOUT: Duration = Duration::from_secs(330);
const MAX_RESPONSE_BYTES: usize = 1 << 30;
const MAX_RETRY_AFTER_SECONDS: u64 = 60;

pub struct Remote {
    http: Client,
    url: Url,
    broker: Option<String>,
    /// A load balancer chooses a replica for each connection, so one that is kept always reaches the same replica.
    always_reconnects: bool,
    is_turned_away: AtomicBool,
}

pub struct Call<'a> {
    remote: &'a Remote,
    method: Method,
    url: Url,
    body: Bytes,
    within: Duration,
    respond_async: bool,
}

/// For a name that goes in a path.
pub fn parse_name(text: &str) -> Result<String, &'static str> {
    match text {
        "" | "." | ".." => Err("a URL cannot hold this name"),
        _ if text.contains(char::is_control) => Err("it has a control character"),
        _ => Ok(text.into()),
    }
}

/// A list in an answer; empty if it is absent.
pub fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

pub fn body_of(message: &Value) -> Result<Vec<u8>, Failure> {
    let text = message["body"].as_str().unwrap_or_default();
    match message["body_encoding"] == "base64" {
        true => BASE64_STANDARD.decode(text).map_err(|error| Failure::Run(format!("a body is not base64: {error}"))),
        false => Ok(text.into()),
    }
}

impl Remote {
    pub fn new(http: Client, url: Url, broker: Option<String>) -> Self {
        Self { http, url, broker, always_reconnects: false, is_turned_away: AtomicBool::new(false) }
    }

    pub fn reconnecting(self) -> Self {
        Self { always_reconnects: true, ..self }
    }

    pub fn broker(&self) -> &str {
        self.broker.as_deref().filter(|name| !name.is_empty()).unwrap_or(DEFAULT_BROKER)
    }

    /// `path` is what follows `/v1`.
    pub fn call(&self, method: Method, path: &[&str]) -> Call<'_> {
        let mut url = self.url.clone();
        url.path_segments_mut().expect("an HTTP URL has a path").pop_if_empty().push("v1").extend(path);
        let call =
            Call { remote: self, method, url, body: Bytes::new(), within: RESPONSE_TIMEOUT, respond_async: false };
        call.query(&json!({ "broker": self.broker }))
    }

    pub fn get(&self, path: &[&str]) -> Call<'_> {
        self.call(Method::GET, path)
    }

    pub fn post(&self, path: &[&str], body: &impl Serialize) -> Call<'_> {
        self.call(Method::POST, path).json(body)
    }
}

impl Call<'_> {
    pub fn json(self, body: &impl Serialize) -> Self {
        Self { body: serde_json::to_vec(body).expect("requests have only string keys").into(), ..self }
    }

    /// Adds an object's fields, apart from those that are null.
    pub fn query(mut self, fields: &Value) -> Self {
        for (name, value) in fields.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null()) {
            self.url.query_pairs_mut().append_pair(name, &value.as_str().map_or_else(|| value.to_string(), Into::into));
        }
        self
    }

    pub fn within(self, within: Duration) -> Self {
        Self { within, ..self }
    }

    pub fn respond_async(self, respond_async: bool) -> Self {
        Self { respond_async, ..self }
    }

    fn request(&self) -> RequestBuilder {
        let request = self.remote.http.request(self.method.clone(), self.url.clone()).timeout(self.within);
        let request = if self.respond_async { request.header("prefer", "respond-async") } else { request };
        let closes = self.remote.always_reconnects || self.remote.is_turned_away.load(Ordering::Relaxed);
        let request = if closes { request.header(header::CONNECTION, "close") } else { request };
        request.header(header::CONTENT_TYPE, "application/json").body(self.body.clone())
    }

    pub async fn send(&self) -> Result<Value, RequestError> {
        let answer = self.exchange().await;
        let is_turned_away = answer.as_ref().is_err_and(|fault| fault.code() == "shutting-down");
        self.remote.is_turned_away.store(is_turned_away, Ordering::Relaxed);
        answer
    }

    async fn exchange(&self) -> Result<Value, RequestError> {
        let origin = self.url.origin().ascii_serialization();
        let response = self.request().send().await.map_err(|error| RequestError::of(&error, &origin))?;
        let (status, retry_after) = (response.status(), response.headers().get(header::RETRY_AFTER));
        let seconds = retry_after.and_then(|value| value.to_str().ok()?.parse().ok()).unwrap_or(0);
        let body = Limited::new(reqwest::Body::from(response), MAX_RESPONSE_BYTES).collect().await;
        let body = body.map_err(|error| RequestError::Unanswered(format!("half an answer from {origin}: {error}")))?;
        let foreign = || format!("{origin} answered {status}, and not as a gateway does");
        match serde_json::from_slice::<Value>(&body.to_bytes()) {
            Ok(json) if status.is_success() && json.is_object() => Ok(json),
            Ok(json) if json["code"].is_string() && json["retryable"].is_boolean() => {
                Err(RequestError::Problem(json, Duration::from_secs(MAX_RETRY_AFTER_SECONDS.min(seconds))))
            }
            // A proxy returns these when the gateway behind it is down.
            _ if status.is_server_error() || status == StatusCode::TOO_MANY_REQUESTS => {
                Err(RequestError::Unanswered(foreign()))
            }
            _ if status == StatusCode::PAYLOAD_TOO_LARGE => Err(RequestError::too_large(foreign())),
            _ => Err(RequestError::NotAGateway(foreign())),
        }
    }

    /// Sends a read-only request, for which a lost response is an ordinary failure.
    pub async fn read(&self) -> Result<Value, Failure> {
        self.send().await.map_err(RequestError::into_read_failure)
    }

    /// Sends a request that is safe to repeat, at least once, and retries it until `until`.
    pub async fn send_with_retries(&self, until: Instant) -> Result<Value, RequestError> {
        let mut backoff = Backoff::new();
        loop {
            match self.send().await {
                Err(fault) if fault.is_retryable() && Instant::now() < until => {
                    sleep(backoff.after(&fault).min(until - Instant::now())).await;
                }
                result => return result,
            }
        }
    }
}
