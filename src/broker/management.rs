//! Reads from RabbitMQ's management API what AMQP does not reveal. The `management` tag is all that its user needs.

use std::time::Duration;

use bytesize::MIB;
use http_body_util::{BodyExt, Limited};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::{Certificate, Client, StatusCode, redirect};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Map, Value};

use super::{Nodes, nodes::Node};
use crate::{
    config::{self, Binding, Exchange, Url},
    message::{ExchangeName, Headers, QueueName, ShortText, headers_from_json},
};

const QUEUE_COLUMNS: &str = "?columns=name,type,arguments,exclusive,messages_ready,consumers&enable_queue_totals=true";
const TIMEOUT: Duration = Duration::from_secs(5);
const MAX_ANSWER_BYTES: usize = 32 * MIB as usize;

pub struct ManagementApi {
    /// It may hold a login.
    url: Url,
    node: Node,
}

/// A queue as the management API has it. Its counts are a few seconds old, and a new queue has none.
#[derive(Deserialize)]
pub struct ListedQueue {
    pub name: String,
    #[serde(rename = "type")]
    pub kind: String,
    #[serde(default)]
    arguments: Map<String, Value>,
    pub exclusive: Option<bool>,
    pub messages_ready: Option<usize>,
    pub consumers: Option<usize>,
}

#[derive(Deserialize)]
struct ListedExchange {
    name: String,
    #[serde(rename = "type")]
    kind: String,
    arguments: Map<String, Value>,
}

#[derive(Deserialize)]
struct ListedBinding {
    source: String,
    destination: String,
    destination_type: String,
    routing_key: String,
    arguments: Map<String, Value>,
}

impl ListedQueue {
    pub fn arguments(&self) -> Headers {
        headers_from_json(self.arguments.clone()).unwrap_or_default()
    }
}

impl ListedExchange {
    /// `None` for one that callers cannot name, such as the default exchange.
    fn into_exchange(mut self) -> Option<Exchange> {
        let alternate = self.arguments.remove("alternate-exchange");
        let alternate = alternate.and_then(|name| ExchangeName::new(name.as_str()?).ok());
        let arguments = headers_from_json(self.arguments).unwrap_or_default();
        Some(Exchange::new(ExchangeName::new(&self.name).ok()?, Some(&self.kind), alternate, arguments))
    }
}

impl ListedBinding {
    fn into_binding(self) -> Option<Binding> {
        let queue = QueueName::new(&self.destination).ok().filter(|_| self.destination_type == "queue")?;
        let (exchange, key) = (ExchangeName::new(&self.source).ok()?, ShortText::new(&self.routing_key).ok()?);
        Some(Binding::new(exchange, queue, key, headers_from_json(self.arguments).ok()?))
    }
}

impl ManagementApi {
    /// `None` without a `management_url`. The vhost, the certificate authority and, unless that URL has one, the login
    /// are those of the first node.
    pub(super) fn new(settings: &config::Broker, nodes: &Nodes) -> Option<Self> {
        let base = settings.management_url.as_ref()?.0.trim().trim_end_matches('/');
        Some(Self { url: Url(base.strip_suffix("/api").unwrap_or(base).into()), node: nodes.0[0].clone() })
    }

    pub(super) fn vhost(&self) -> &str {
        self.node.vhost()
    }

    pub(super) fn broker_user(&self) -> String {
        self.node.login().0
    }

    pub async fn queues(&self) -> Result<Vec<ListedQueue>, String> {
        self.get(&["queues", self.vhost()], QUEUE_COLUMNS).await
    }

    pub async fn queue(&self, name: &QueueName) -> Result<ListedQueue, String> {
        self.get(&["queues", self.vhost(), name], QUEUE_COLUMNS).await
    }

    pub async fn exchanges(&self) -> Result<Vec<Exchange>, String> {
        let listed: Vec<ListedExchange> = self.get(&["exchanges", self.vhost()], "?disable_stats=true").await?;
        Ok(listed.into_iter().filter_map(ListedExchange::into_exchange).collect())
    }

    pub async fn exchange(&self, name: &ExchangeName) -> Result<Option<Exchange>, String> {
        self.get(&["exchanges", self.vhost(), name], "?disable_stats=true").await.map(ListedExchange::into_exchange)
    }

    /// The bindings of one queue, or of all.
    pub async fn bindings(&self, queue: Option<&QueueName>) -> Result<Vec<Binding>, String> {
        let listed: Vec<ListedBinding> = match queue {
            Some(queue) => self.get(&["queues", self.vhost(), queue, "bindings"], "").await?,
            None => self.get(&["bindings", self.vhost()], "").await?,
        };
        Ok(listed.into_iter().filter_map(ListedBinding::into_binding).collect())
    }

    /// A new one for each request, so that a reloaded certificate authority applies.
    fn client(&self) -> Result<Client, String> {
        let builder = Client::builder().timeout(TIMEOUT).redirect(redirect::Policy::none()).no_proxy();
        let authorities: Result<Vec<_>, _> =
            self.node.tls().authorities.iter().map(|it| Certificate::from_der(it)).collect();
        let built = authorities.and_then(|authorities| match authorities.is_empty() {
            // The system may have no authorities to load.
            true if self.url.0.starts_with("http:") => builder.tls_certs_only([]).build(),
            true => builder.build(),
            false => builder.tls_certs_merge(authorities).build(),
        });
        built.map_err(describe)
    }

    pub(super) async fn get<T: DeserializeOwned>(&self, path: &[&str], query: &str) -> Result<T, String> {
        let encode = |part: &&str| format!("/{}", utf8_percent_encode(part, NON_ALPHANUMERIC));
        let path = format!("/api/{}{}", path[0], path[1..].iter().map(encode).collect::<String>());
        let mut request = self.client()?.get(format!("{}{path}{query}", self.url.0));
        if !self.url.0.contains('@') {
            let (user, password) = self.node.login();
            request = request.basic_auth(user, Some(password));
        }
        let response = request.send().await.map_err(describe)?;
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
}

/// The URL is left out, because it may hold a password.
fn describe(error: reqwest::Error) -> String {
    let error = error.without_url();
    let causes = std::iter::successors(Some(&error as &dyn std::error::Error), |error| error.source());
    format!("management_url cannot be reached: {}", causes.last().unwrap_or(&error))
}
