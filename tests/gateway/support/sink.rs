//! A loopback HTTP server that keeps what is posted to it.

use std::{sync::Arc, time::Instant};

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::{HeaderMap, Request, Response, body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::net::TcpListener;

use super::{Value, eventually};

#[derive(Clone)]
pub struct Sink {
    pub url: String,
    posted: Arc<Mutex<Vec<Posted>>>,
}

#[derive(Clone, Debug)]
pub struct Posted {
    pub path: String,
    pub headers: HeaderMap,
    pub body: Bytes,
    pub at: Instant,
}

impl Posted {
    pub fn header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", |value| value.to_str().unwrap())
    }
}

pub fn response(status: u16, headers: &[(&str, &str)], body: impl Into<Bytes>) -> Response<Full<Bytes>> {
    let head =
        headers.iter().fold(Response::builder().status(status), |head, (name, value)| head.header(*name, *value));
    head.body(Full::new(body.into())).unwrap()
}

impl Sink {
    pub async fn start(status: u16) -> Self {
        Self::answering(0, move |_| async move { response(status, &[], "") }).await
    }

    /// Port 0 is any that is free.
    pub async fn answering<F>(port: u16, answer: impl Fn(Posted) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Response<Full<Bytes>>> + Send,
    {
        let (listener, answer) = (TcpListener::bind(("127.0.0.1", port)).await.unwrap(), Arc::new(answer));
        let sink = Self { url: format!("http://{}", listener.local_addr().unwrap()), posted: Arc::default() };
        let all = sink.posted.clone();
        let keep = move |request: Request<Incoming>| {
            let (all, answer, (head, body)) = (all.clone(), answer.clone(), request.into_parts());
            async move {
                let body = body.collect().await?.to_bytes();
                let posted = Posted { path: head.uri.to_string(), headers: head.headers, body, at: Instant::now() };
                all.lock().push(posted.clone());
                Ok::<_, hyper::Error>(answer(posted).await)
            }
        };
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), service_fn(keep.clone())));
            }
        });
        sink
    }

    pub fn posted(&self) -> Vec<Posted> {
        self.posted.lock().clone()
    }

    pub fn count(&self) -> usize {
        self.posted.lock().len()
    }

    /// Waits for at least `count` requests.
    pub async fn gets(&self, count: usize) -> Vec<Posted> {
        eventually(&format!("{count} requests have come"), async || self.count() >= count).await;
        self.posted()
    }

    pub fn bodies(&self) -> Vec<Bytes> {
        self.posted().into_iter().map(|it| it.body).collect()
    }

    pub fn alerts(&self, alert: &str, status: &str) -> Vec<Value> {
        let all = self.bodies().into_iter().map(|body| serde_json::from_slice::<Value>(&body).unwrap());
        all.filter(|it| it["alert"] == alert && it["status"] == status).collect()
    }

    pub async fn hears(&self, alert: &str, status: &str) -> Value {
        eventually(&format!("{alert} is {status}"), async || !self.alerts(alert, status).is_empty()).await;
        self.alerts(alert, status).remove(0)
    }
}
