//! Reads from RabbitMQ's management API what AMQP does not reveal. The `management` tag is all that its user needs.

mod client;

use std::sync::Arc;

use serde::Deserialize;
use serde_json::{Map, Value};

use self::client::Client;
use crate::{
    broker::Nodes,
    config::{self, Url},
    message::{Destination, ExchangeName, Headers, QueueName, ShortText, headers_from_json, is_reserved},
    topology::{Binding, Exchange},
};

const QUEUE_COLUMNS: &str = "?columns=name,type,arguments,exclusive,messages_ready,consumers&enable_queue_totals=true";

#[derive(Clone)]
pub struct ManagementApi {
    pub(in crate::broker) client: Arc<Client>,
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
    #[serde(default)]
    internal: bool,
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

/// What the broker has of an exchange.
pub struct Routing {
    pub kind: String,
    pub bindings: Vec<Binding>,
    /// False if it has further bindings, whose names or arguments cannot be read.
    pub is_whole: bool,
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
        let exchange = Exchange::new(ExchangeName::new(&self.name).ok()?, Some(&self.kind), alternate, arguments);
        Some(Exchange { internal: self.internal, ..exchange })
    }
}

impl ListedBinding {
    fn into_binding(self) -> Option<Binding> {
        let destination = match self.destination_type.as_str() {
            "queue" => Destination::Queue(QueueName::new(&self.destination).ok()?),
            _ => Destination::Exchange(ExchangeName::new(&self.destination).ok()?),
        };
        let (exchange, key) = (ExchangeName::new(&self.source).ok()?, ShortText::new(&self.routing_key).ok()?);
        Some(Binding::new(exchange, destination, key, headers_from_json(self.arguments).ok()?))
    }
}

impl ManagementApi {
    /// `None` without a `management_url`. The vhost, the certificates and, unless that URL has one, the login
    /// are those of the first node.
    pub(in crate::broker) fn new(settings: &config::Broker, nodes: &Nodes) -> Option<Self> {
        let base = settings.management_url.as_ref()?.0.trim().trim_end_matches('/');
        let url = Url(base.strip_suffix("/api").unwrap_or(base).into());
        Some(Self { client: Client::new(url, nodes.0[0].clone()) })
    }

    pub(in crate::broker) fn vhost(&self) -> &str {
        self.client.node.vhost()
    }

    pub(super) fn broker_user(&self) -> String {
        self.client.node.login().0
    }

    pub async fn queues(&self) -> Result<Vec<ListedQueue>, String> {
        self.client.get(&["queues", self.vhost()], QUEUE_COLUMNS).await
    }

    pub async fn queue(&self, name: &QueueName) -> Result<ListedQueue, String> {
        self.client.get(&["queues", self.vhost(), name], QUEUE_COLUMNS).await
    }

    pub async fn exchanges(&self) -> Result<Vec<Exchange>, String> {
        let listed: Vec<ListedExchange> = self.client.get(&["exchanges", self.vhost()], "?disable_stats=true").await?;
        Ok(listed.into_iter().filter_map(ListedExchange::into_exchange).collect())
    }

    pub async fn exchange(&self, name: &ExchangeName) -> Result<Option<Exchange>, String> {
        self.client
            .get(&["exchanges", self.vhost(), name], "?disable_stats=true")
            .await
            .map(ListedExchange::into_exchange)
    }

    pub(in crate::broker) async fn routing(&self, name: &ExchangeName) -> Result<Routing, String> {
        let path = ["exchanges", self.vhost(), name, "bindings", "source"];
        let (exchange, mut listed): (ListedExchange, Vec<ListedBinding>) =
            tokio::try_join!(self.client.get(&path[..3], "?disable_stats=true"), self.client.get(&path, ""))?;
        if exchange.kind != "headers" {
            listed.iter_mut().for_each(|binding| binding.arguments.clear());
        }
        // A listener's queue refuses nothing, and is owed nothing.
        listed.retain(|binding| !is_reserved(&binding.destination));
        let count = listed.len();
        let bindings: Vec<Binding> = listed.into_iter().filter_map(ListedBinding::into_binding).collect();
        Ok(Routing { kind: exchange.kind, is_whole: bindings.len() == count, bindings })
    }

    /// The bindings of one queue, or of all.
    pub async fn bindings(&self, queue: Option<&QueueName>) -> Result<Vec<Binding>, String> {
        let listed: Vec<ListedBinding> = match queue {
            Some(queue) => self.client.get(&["queues", self.vhost(), queue, "bindings"], "").await?,
            None => self.client.get(&["bindings", self.vhost()], "").await?,
        };
        Ok(listed.into_iter().filter_map(ListedBinding::into_binding).collect())
    }
}
