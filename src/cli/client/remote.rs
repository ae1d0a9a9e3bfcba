//! Requests to one gateway.

use std::{
    sync::atomic::{AtomicBool, Ordering},
    time::Duration,
};

use bytes::Bytes;
use http_body_util::{BodyExt, Limited};
use reqwest::{
    Client, Method, RequestBuilder, Response, StatusCode, Url,
    header::{self, HeaderMap, HeaderValue},
};
use serde::{Serialize, de::DeserializeOwned};
use tokio::time::{Instant, sleep};

use super::error::{Backoff, RequestError};
use crate::{
    api::model::{content::MessageView, outcome::Results},
    cli::Failure,
    error::Code,
    setting::DEFAULT_BROKER,
};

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
    headers: HeaderMap,
}

/// For a name that goes in a path.
pub fn parse_name(text: &str) -> Result<String, &'static str> {
    match text {
        "" | "." | ".." => Err("a URL cannot hold this name"),
        _ if text.contains(char::is_control) => Err("it has a control character"),
        _ => Ok(text.into()),
    }
}

pub fn body_of(message: &MessageView) -> Result<Vec<u8>, Failure> {
    message.body_bytes().map_err(|error| Failure::Run(format!("a body is not base64: {error}")))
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
        if let Some(broker) = &self.broker {
            url.query_pairs_mut().append_pair("broker", broker);
        }
        let headers = HeaderMap::from_iter([(header::CONTENT_TYPE, HeaderValue::from_static("application/json"))]);
        Call { remote: self, method, url, body: Bytes::new(), within: RESPONSE_TIMEOUT, headers }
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

    pub fn query(mut self, query: &impl Serialize) -> Self {
        query
            .serialize(serde_urlencoded::Serializer::new(&mut self.url.query_pairs_mut()))
            .expect("a query has no nested fields");
        self
    }

    pub fn within(self, within: Duration) -> Self {
        Self { within, ..self }
    }

    /// A body that is no JSON request, with all the headers that describe it.
    pub fn bytes(self, body: Vec<u8>, headers: HeaderMap) -> Self {
        Self { body: body.into(), headers, ..self }
    }

    pub fn respond_async(mut self, respond_async: bool) -> Self {
        if respond_async {
            self.headers.insert("prefer", HeaderValue::from_static("respond-async"));
        }
        self
    }

    fn request(&self) -> RequestBuilder {
        let request = self.remote.http.request(self.method.clone(), self.url.clone()).timeout(self.within);
        let closes = self.remote.always_reconnects || self.remote.is_turned_away.load(Ordering::Relaxed);
        let request = if closes { request.header(header::CONNECTION, "close") } else { request };
        request.headers(self.headers.clone()).body(self.body.clone())
    }

    pub async fn send<T: DeserializeOwned>(&self) -> Result<T, RequestError> {
        let answer = self.exchange().await;
        let is_turned_away = answer.as_ref().is_err_and(|fault| fault.code() == Some(Code::ShuttingDown));
        self.remote.is_turned_away.store(is_turned_away, Ordering::Relaxed);
        answer
    }

    async fn exchange<T: DeserializeOwned>(&self) -> Result<T, RequestError> {
        let response = self.open().await?;
        let status = response.status();
        serde_json::from_slice(&self.whole_body(response).await?)
            .map_err(|error| RequestError::NotAGateway(format!("{}: {error}", self.foreign(status))))
    }

    pub fn origin(&self) -> String {
        self.url.origin().ascii_serialization()
    }

    pub fn foreign(&self, status: StatusCode) -> String {
        format!("{} answered {status}, and not as a gateway does", self.origin())
    }

    pub async fn whole_body(&self, response: Response) -> Result<Bytes, RequestError> {
        let body = Limited::new(reqwest::Body::from(response), MAX_RESPONSE_BYTES).collect().await;
        let cut = |error| RequestError::Unanswered(format!("half an answer from {}: {error}", self.origin()));
        Ok(body.map_err(cut)?.to_bytes())
    }

    /// Sends the request, and returns a success whose body has yet to be read.
    pub async fn open(&self) -> Result<Response, RequestError> {
        let response = self.request().send().await.map_err(|error| RequestError::of(&error, &self.origin()))?;
        let status = response.status();
        if status.is_success() {
            return Ok(response);
        }
        let retry_after = response.headers().get(header::RETRY_AFTER);
        let seconds = retry_after.and_then(|value| value.to_str().ok()?.parse().ok()).unwrap_or(0);
        let foreign = || self.foreign(status);
        match serde_json::from_slice(&self.whole_body(response).await?) {
            Ok(problem) => {
                Err(RequestError::Problem(problem, Duration::from_secs(MAX_RETRY_AFTER_SECONDS.min(seconds))))
            }
            // A proxy returns these when the gateway behind it is down.
            _ if status.is_server_error() || status == StatusCode::TOO_MANY_REQUESTS => {
                Err(RequestError::Unanswered(foreign()))
            }
            _ if status == StatusCode::PAYLOAD_TOO_LARGE => Err(Code::TooLarge.with(foreign()).into()),
            _ => Err(RequestError::NotAGateway(foreign())),
        }
    }

    /// Sends a request with an outcome for each item, which its error may have too.
    pub async fn send_batch<T: DeserializeOwned>(&self) -> (Vec<T>, Result<(), RequestError>) {
        match self.send::<Results<T>>().await {
            Ok(answer) => (answer.results, Ok(())),
            Err(fault) => (fault.details::<Results<T>>().map(|it| it.results).unwrap_or_default(), Err(fault)),
        }
    }

    /// Sends a read-only request, for which a lost response is an ordinary failure.
    pub async fn read<T: DeserializeOwned>(&self) -> Result<T, Failure> {
        self.send().await.map_err(RequestError::into_read_failure)
    }

    /// Sends a request that is safe to repeat, at least once, and retries it until `until`.
    pub async fn send_with_retries<T: DeserializeOwned>(&self, until: Instant) -> Result<T, RequestError> {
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
