//! Requests to the management API.
//!
//! Callers have a fallback, so a node that is silent must not make them wait. A slow answer may only be a long list,
//! though. So beside a slow request the client asks for something trivial, and gives up if that gets no answer either.

use std::{
    future::pending,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use bytesize::MIB;
use http_body_util::{BodyExt, Limited};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::{Response, StatusCode, redirect};
use serde::de::DeserializeOwned;
use tokio::{
    task::spawn_blocking,
    time::{sleep, timeout},
};

use crate::{broker::link::nodes::Node, config::Url};

const TIMEOUT: Duration = Duration::from_secs(5);
const PING_AFTER: Duration = Duration::from_millis(250);
const PING_TIMEOUT: Duration = Duration::from_secs(1);
const MAX_ANSWER_BYTES: usize = 32 * MIB as usize;
const SILENT: &str = "management_url does not answer";

pub struct Client {
    /// It may hold a login.
    url: Url,
    pub node: Node,
    /// While this is set, one task pings the node until it answers.
    is_silent: AtomicBool,
}

impl Client {
    pub fn new(url: Url, node: Node) -> Arc<Self> {
        Arc::new(Self { url, node, is_silent: AtomicBool::new(false) })
    }

    /// For a request that somebody waits for. It fails at once while the node is known to be silent.
    pub async fn get<T: DeserializeOwned>(self: &Arc<Self>, path: &[&str], query: &str) -> Result<T, String> {
        if self.is_silent.load(Ordering::Relaxed) {
            return Err(SILENT.into());
        }
        tokio::select! {
            answer = self.get_patiently(path, query) => answer,
            () = self.until_silent() => Err(SILENT.into()),
        }
    }

    pub async fn get_patiently<T: DeserializeOwned>(&self, path: &[&str], query: &str) -> Result<T, String> {
        let encode = |part: &&str| format!("/{}", utf8_percent_encode(part, NON_ALPHANUMERIC));
        let path = format!("/api/{}{}", path[0], path[1..].iter().map(encode).collect::<String>());
        let response = self.send(&format!("{path}{query}")).await?;
        match response.status() {
            StatusCode::OK => {}
            status @ (StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN) => {
                return Err(format!(
                    "management_url answers {status} for {path}; its user needs the management tag and access to the vhost"
                ));
            }
            status => return Err(format!("management_url answers {status} for {path}")),
        }
        let body = Limited::new(reqwest::Body::from(response), MAX_ANSWER_BYTES).collect().await;
        let body = body.map_err(|error| format!("management_url: {path}: {error}"))?.to_bytes();
        serde_json::from_slice(&body).map_err(|_| format!("management_url does not answer {path} as RabbitMQ does"))
    }

    async fn until_silent(self: &Arc<Self>) {
        sleep(PING_AFTER).await;
        if self.answers_ping().await {
            return pending().await;
        }
        if !self.is_silent.swap(true, Ordering::Relaxed) {
            tracing::warn!("the management API does not answer; requests go without it until it does");
            tokio::spawn(await_recovery(Arc::downgrade(self)));
        }
    }

    async fn answers_ping(&self) -> bool {
        matches!(timeout(PING_TIMEOUT, self.send("/api/whoami")).await, Ok(Ok(_)))
    }

    async fn send(&self, path: &str) -> Result<Response, String> {
        let mut request = self.http_client().await?.get(format!("{}{path}", self.url.0));
        if !self.url.0.contains('@') {
            let (user, password) = self.node.login();
            request = request.basic_auth(user, Some(password));
        }
        request.send().await.map_err(describe)
    }

    /// A new one for each request, so that reloaded certificates apply.
    async fn http_client(&self) -> Result<reqwest::Client, String> {
        let builder = reqwest::Client::builder().timeout(TIMEOUT).redirect(redirect::Policy::none()).no_proxy();
        if self.url.0.starts_with("http:") {
            // The system may have no authorities to load.
            return builder.tls_certs_only([]).build().map_err(describe);
        }
        let tls = self.node.tls();
        let config = spawn_blocking(move || tls.config()).await.map_err(|error| error.to_string())?;
        let config = config.map_err(|error| format!("management_url cannot be reached: {error}"))?;
        builder.tls_backend_preconfigured(config).build().map_err(describe)
    }
}

async fn await_recovery(client: Weak<Client>) {
    while let Some(client) = client.upgrade() {
        if client.answers_ping().await {
            tracing::info!("the management API answers again");
            return client.is_silent.store(false, Ordering::Relaxed);
        }
        sleep(PING_TIMEOUT).await;
    }
}

/// The URL is left out, because it may hold a password.
fn describe(error: reqwest::Error) -> String {
    let error = error.without_url();
    let causes = std::iter::successors(Some(&error as &dyn std::error::Error), |error| error.source());
    format!("management_url cannot be reached: {}", causes.last().unwrap_or(&error))
}
