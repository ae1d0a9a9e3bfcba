use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering},
    },
    time::Duration,
};

use bytes::Bytes;
use futures_util::{Stream, StreamExt, stream};
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::{
    HeaderMap, Request, Response,
    body::{Frame, Incoming},
    http::request::Builder,
};
use hyper_util::{
    client::legacy::{Client, connect::HttpConnector},
    rt::TokioExecutor,
};
use tokio::task::JoinSet;

use super::{Events, PATIENCE, Value, eventually, json, text};

#[derive(Clone)]
pub struct Http {
    pub address: String,
    secret: Option<String>,
    patience: Duration,
    client: Client<HttpConnector, Full<Bytes>>,
}

#[derive(Debug)]
pub struct Answer {
    pub status: u16,
    pub headers: HeaderMap,
    pub json: Value,
}

impl Answer {
    #[track_caller]
    pub fn expect(self, status: u16) -> Value {
        assert_eq!(self.status, status, "{}", self.json);
        self.json
    }

    /// Checks that it is a problem document whose detail has `names` in it.
    #[track_caller]
    pub fn problem(self, status: u16, code: &str, names: &str) -> Value {
        assert_eq!((self.status, self.json["code"].as_str()), (status, Some(code)), "{}", self.json);
        assert_eq!(self.headers["content-type"], "application/problem+json");
        assert_eq!(self.headers.contains_key("retry-after"), matches!(status, 429 | 503));
        assert!(text(&self.json["detail"]).contains(names), "{} does not name {names:?}", self.json);
        assert!(self.json["retryable"].is_boolean());
        self.json
    }
}

/// With the prefix that gRPC puts before a message.
pub fn framed(message: &[u8]) -> Vec<u8> {
    [&[0][..], &(message.len() as u32).to_be_bytes(), message].concat()
}

impl Http {
    pub fn new(address: &str) -> Self {
        let mut connector = HttpConnector::new();
        connector.set_nodelay(true);
        Self {
            address: address.into(),
            secret: None,
            patience: PATIENCE,
            client: Client::builder(TokioExecutor::new()).build(connector),
        }
    }

    /// The same client, with a token.
    pub fn holding(&self, secret: &str) -> Self {
        Self { secret: Some(secret.into()), ..self.clone() }
    }

    /// The same client, for requests that the gateway itself lets take this long.
    pub fn waiting(&self, patience: Duration) -> Self {
        Self { patience, ..self.clone() }
    }

    fn request(&self, method: &str, path: &str, headers: &[(&str, &str)]) -> Builder {
        let request = Request::builder().method(method).uri(format!("http://{}{path}", self.address));
        let request =
            self.secret.iter().fold(request, |request, it| request.header("authorization", format!("Bearer {it}")));
        headers.iter().fold(request, |request, (name, value)| request.header(*name, value.as_bytes()))
    }

    /// Returns once the response has begun.
    pub async fn listen(&self, path: &str, headers: &[(&str, &str)]) -> Events {
        let response = self.client.request(self.request("GET", path, headers).body(Full::default()).unwrap());
        let response = tokio::time::timeout(self.patience, response).await.expect("the gateway hangs").unwrap();
        assert_eq!(response.status(), 200, "{:?}", response.into_body().collect().await.unwrap().to_bytes());
        let mut events = Events::new(response.into_body());
        assert_eq!(events.next().await.unwrap().0, "listening");
        events
    }

    pub async fn http2(
        &self,
        path: &str,
        headers: &[(&str, &str)],
        body: impl Stream<Item = Vec<u8>> + Send + Unpin + 'static,
    ) -> Response<Incoming> {
        let body = StreamBody::new(body.map(|bytes| Ok::<_, std::io::Error>(Frame::data(Bytes::from(bytes)))));
        let client = Client::builder(TokioExecutor::new()).http2_only(true).build_http();
        let response = client.request(self.request("POST", path, headers).body(body).unwrap());
        tokio::time::timeout(PATIENCE, response).await.expect("the gateway hangs").unwrap()
    }

    /// Calls any gRPC method with one encoded message. A stream of publishes counts as its one outcome.
    pub async fn rpc(&self, path: &str, message: &[u8]) -> tonic::Code {
        let response = self.http2(path, &[("content-type", "application/grpc")], stream::iter([framed(message)])).await;
        match response.headers().get("grpc-status") {
            Some(code) => tonic::Code::from_bytes(code.as_bytes()),
            None if path.ends_with("/PublishStream") => {
                let bytes = response.into_body().collect().await.unwrap().to_bytes();
                let outcome: super::pb::PublishStreamResponse = prost::Message::decode(&bytes[5..]).unwrap();
                outcome.error.map_or(tonic::Code::Ok, |error| {
                    if error.code == "forbidden" { tonic::Code::PermissionDenied } else { tonic::Code::Unknown }
                })
            }
            None => tonic::Code::Ok,
        }
    }

    /// `None` when no answer came. A body that is not JSON comes as a string.
    pub async fn attempt(&self, method: &str, path: &str, headers: &[(&str, &str)], body: Bytes) -> Option<Answer> {
        let response = self.client.request(self.request(method, path, headers).body(Full::new(body)).unwrap());
        let (parts, body) =
            tokio::time::timeout(self.patience, response).await.expect("the gateway hangs").ok()?.into_parts();
        let text = String::from_utf8(body.collect().await.ok()?.to_bytes().into()).unwrap();
        let is_json = parts.headers.get("content-type").is_some_and(|it| it.to_str().unwrap().contains("json"));
        let json = if is_json { serde_json::from_str(&text).unwrap() } else { text.into() };
        Some(Answer { status: parts.status.as_u16(), headers: parts.headers, json })
    }

    pub async fn get(&self, path: &str) -> Answer {
        self.attempt("GET", path, &[], Bytes::new()).await.expect("no answer")
    }

    pub async fn post(&self, path: &str, headers: &[(&str, &str)], body: impl Into<Bytes>) -> Answer {
        self.attempt("POST", path, headers, body.into()).await.expect("no answer")
    }

    pub async fn send(&self, method: &str, path: &str, body: Value) -> Answer {
        self.attempt(method, path, &[], body.to_string().into()).await.expect("no answer")
    }

    pub async fn put(&self, path: &str, body: Value) -> Answer {
        self.send("PUT", path, body).await
    }

    pub async fn patch(&self, path: &str, body: Value) -> Answer {
        self.send("PATCH", path, body).await
    }

    pub async fn queue_names(&self, query: &str) -> Vec<String> {
        let list = self.get(&format!("/v1/queues?{query}")).await.expect(200);
        list["queues"].as_array().unwrap().iter().map(|queue| text(&queue["name"]).into()).collect()
    }

    /// Waits until the alert fires, and returns its subject and detail.
    pub async fn alert(&self, name: &str) -> String {
        let mut found = None;
        eventually(&format!("the alert {name} fires"), async || {
            let status = self.get("/v1/status").await.expect(200);
            found = status["alerts"].as_array().unwrap().iter().find(|alert| alert["alert"] == name).cloned();
            found.is_some()
        })
        .await;
        found.map(|alert| format!("{}: {}", text(&alert["subject"]), text(&alert["detail"]))).unwrap()
    }

    /// A queue's ready, leased and dead messages.
    pub async fn depths(&self, queue: &str) -> [u64; 3] {
        let state = self.get(&format!("/v1/queues/{queue}")).await.expect(200);
        ["ready", "leased", "dead"].map(|name| state[name].as_u64().unwrap())
    }

    pub async fn reaches(&self, queue: &str, depths: [u64; 3]) {
        let mut last = None;
        eventually(&format!("{queue} has {depths:?} ready, leased and dead"), async || {
            let now = self.depths(queue).await;
            // The output of a test is shown if it fails.
            if last.replace(now) != Some(now) {
                eprintln!("{queue} has {now:?}");
            }
            now == depths
        })
        .await;
    }

    /// `series` has its labels, and no prefix.
    pub async fn metric(&self, series: &str) -> Option<f64> {
        let scrape = self.get("/metrics").await.expect(200);
        let value = |line: &str| line.strip_prefix("consign_")?.strip_prefix(series)?.strip_prefix(' ')?.parse().ok();
        text(&scrape).lines().find_map(value)
    }

    pub async fn dead(&self, queue: &str, query: &str) -> Vec<Value> {
        self.get(&format!("/v1/queues/{queue}/dead?{query}")).await.expect(200)["messages"].as_array().unwrap().clone()
    }

    pub async fn message(&self, id: &str) -> Value {
        self.get(&format!("/v1/messages/{id}")).await.expect(200)
    }

    pub async fn becomes(&self, id: &str, state: &str) -> Value {
        eventually(&format!("{id} is {state}"), async || self.message(id).await["state"] == state).await;
        self.message(id).await
    }

    /// The ids on the first page.
    pub async fn listed(&self, query: &str) -> Vec<String> {
        let page = self.get(&format!("/v1/messages?{query}")).await.expect(200);
        page["messages"].as_array().unwrap().iter().map(|message| text(&message["id"]).into()).collect()
    }

    /// Calls the SQS API with no signature, which suits a gateway that has no tokens.
    pub async fn sqs(&self, action: &str, body: Value) -> Answer {
        self.post("/", &[("x-amz-target", &format!("AmazonSQS.{action}"))], body.to_string()).await
    }

    pub async fn json(&self, path: &str, body: Value) -> Answer {
        self.post(path, &[], body.to_string()).await
    }

    /// Returns the id of the confirmed message.
    pub async fn publish(&self, queue: &str, body: impl Into<Bytes>) -> String {
        let answer = self.post(&format!("/v1/queues/{queue}/messages?timeout=60s"), &[], body).await.expect(201);
        assert_eq!(answer["state"], "confirmed");
        text(&answer["id"]).into()
    }

    /// Returns the id of the pending message.
    pub async fn publish_async(&self, path: &str, body: impl Into<Bytes>) -> String {
        let answer = self.post(path, &[("Prefer", "respond-async")], body).await.expect(202);
        assert_eq!(answer["state"], "pending");
        text(&answer["id"]).into()
    }

    /// Publishes the bodies "0", "1" and so on.
    pub async fn fill(&self, queue: &str, count: usize) {
        for numbers in (0..count).collect::<Vec<_>>().chunks(1000) {
            let messages: Vec<Value> = numbers.iter().map(|n| json!({"queue": queue, "body": n.to_string()})).collect();
            self.json("/v1/publish?timeout=60s", json!({"messages": messages})).await.expect(201);
        }
    }

    pub async fn on(&self, queue: &str, verb: &str, body: Value) -> Answer {
        self.json(&format!("/v1/queues/{queue}/{verb}"), body).await
    }

    pub async fn pull(&self, queue: &str, options: Value) -> Vec<Value> {
        self.on(queue, "pull", options).await.expect(200)["messages"].as_array().unwrap().clone()
    }

    pub async fn pull_one(&self, queue: &str, visibility: &str) -> Value {
        self.pull(queue, json!({"wait": "60s", "visibility": visibility})).await.pop().expect("no message came")
    }

    pub async fn settle(&self, queue: &str, verb: &str, messages: &[Value]) -> Answer {
        self.on(queue, verb, json!({"receipts": messages.iter().map(|it| &it["receipt"]).collect::<Vec<_>>()})).await
    }
}

/// Clients that each publish one numbered message at a time, until they are stopped or get no answer.
pub struct Load {
    clients: JoinSet<Vec<(usize, Option<Answer>)>>,
    started: Arc<AtomicUsize>,
    stop: Arc<AtomicBool>,
}

impl Load {
    pub fn start(
        http: &Http,
        clients: usize,
        limit: usize,
        request: impl Fn(usize) -> String + Send + Sync + 'static,
    ) -> Self {
        let mut load = Self { clients: JoinSet::new(), started: Arc::default(), stop: Arc::default() };
        let request = Arc::new(request);
        for _ in 0..clients {
            let (http, request, started, stop) =
                (http.clone(), request.clone(), load.started.clone(), load.stop.clone());
            load.clients.spawn(async move {
                let mut answers: Vec<(usize, Option<Answer>)> = Vec::new();
                while !stop.load(Ordering::Relaxed) && answers.last().is_none_or(|(_, answer)| answer.is_some()) {
                    let number = started.fetch_add(1, Ordering::Relaxed);
                    if number >= limit {
                        break;
                    }
                    let path = request(number);
                    let (path, headers) = match path.strip_prefix("async ") {
                        Some(path) => (path, vec![("Prefer", "respond-async")]),
                        None => (path.as_str(), vec![]),
                    };
                    answers.push((number, http.attempt("POST", path, &headers, number.to_string().into()).await));
                }
                answers
            });
        }
        load
    }

    /// Waits until `count` more publishes have begun.
    pub async fn advance(&self, count: usize) {
        let goal = self.started.load(Ordering::Relaxed) + count;
        eventually("the load advances", async || self.started.load(Ordering::Relaxed) >= goal).await;
    }

    pub async fn finish(self) -> Vec<(usize, Option<Answer>)> {
        self.clients.join_all().await.into_iter().flatten().collect()
    }

    pub async fn stop(self) -> Vec<(usize, Option<Answer>)> {
        self.stop.store(true, Ordering::Relaxed);
        self.finish().await
    }
}
