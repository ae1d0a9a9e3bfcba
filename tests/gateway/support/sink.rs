//! A loopback HTTP server that keeps what is posted to it.

use std::{convert::Infallible, sync::Arc};

use bytes::Bytes;
use http_body_util::{BodyExt, Empty};
use hyper::{Request, Response, body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::net::TcpListener;

use super::{Value, eventually};

pub struct Sink {
    pub url: String,
    bodies: Arc<Mutex<Vec<Bytes>>>,
}

impl Sink {
    pub async fn start(status: u16) -> Self {
        let (listener, bodies) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), Arc::new(Mutex::new(Vec::new())));
        let sink = Self { url: format!("http://{}", listener.local_addr().unwrap()), bodies: bodies.clone() };
        let keep = move |request: Request<Incoming>| {
            let bodies = bodies.clone();
            async move {
                if let Ok(body) = request.into_body().collect().await {
                    bodies.lock().push(body.to_bytes());
                }
                Ok::<_, Infallible>(Response::builder().status(status).body(Empty::<Bytes>::new()).unwrap())
            }
        };
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), service_fn(keep.clone())));
            }
        });
        sink
    }

    pub fn bodies(&self) -> Vec<Bytes> {
        self.bodies.lock().clone()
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
