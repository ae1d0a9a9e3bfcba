//! The catalog's entries, in the shape of the config file.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::Serialize;
use serde_json::{Map, Value};

use super::{bindings::BindingView, exchanges::ExchangeView};
use crate::{
    api::{
        http::{BrokerQuery, input::Params, operation::Operation, output::Reply},
        sqs_attributes,
    },
    error::Result,
    gateway::RequestContext,
    message::{duration::HumanDuration, headers_to_json},
    topology::{PolicyOverrides, Queue, Tags},
};

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Catalog")]
struct CatalogView<'a> {
    /// The queues, by name.
    queues: Vec<QueueEntry<'a>>,
    /// The exchanges, by name.
    exchanges: Vec<ExchangeView<'a>>,
    /// The bindings.
    bindings: Vec<BindingView<'a>>,
}

/// Only the keys that have been set for a queue.
#[serde_with::skip_serializing_none]
#[derive(Serialize, JsonSchema)]
struct QueueEntry<'a> {
    /// Its name.
    name: &'a str,
    /// False for a queue that someone else declares.
    declare: bool,
    /// `quorum` or `classic`.
    #[serde(rename = "type")]
    kind: Option<&'static str>,
    /// Whether the messages of one group are leased one at a time, in order.
    ordered: bool,
    /// Publishes are refused while it holds this many ready messages.
    max_length: Option<u32>,
    /// A message that has waited this long in it expires.
    message_ttl: Option<HumanDuration>,
    /// Its further arguments.
    arguments: Map<String, Value>,
    /// Its policy keys.
    policy: &'a PolicyOverrides,
    /// Its tags.
    tags: &'a Tags,
    /// Its SQS attributes, if it has any.
    sqs: Option<BTreeMap<String, String>>,
}

impl<'a> From<&'a Queue> for QueueEntry<'a> {
    fn from(queue: &'a Queue) -> Self {
        Self {
            name: &queue.name,
            declare: queue.declare,
            kind: queue.declare.then_some(queue.kind.name()),
            ordered: queue.ordered,
            max_length: queue.max_length,
            message_ttl: queue.message_ttl,
            arguments: headers_to_json(&queue.arguments),
            policy: &queue.overrides,
            tags: &queue.tags,
            sqs: Some(sqs_attributes::shown(queue)).filter(|sqs| !sqs.is_empty()),
        }
    }
}

pub fn operations() -> Vec<Operation> {
    vec![
        Operation::new("GET /v1/catalog", "getCatalog", get)
            .summary("Get the catalog", "Its entries as this replica has them, without what the config file adds.")
            .success(200, "The entries that the token may inspect."),
    ]
}

async fn get(context: RequestContext, input: Params<BrokerQuery>) -> Result<Reply<CatalogView<'static>>> {
    let catalog = context.catalog(&input.query()?.broker)?;
    Ok(Reply::ok(&CatalogView {
        queues: catalog.queues.iter().map(|it| it.as_ref().into()).collect(),
        exchanges: catalog.exchanges.iter().map(|it| it.as_ref().into()).collect(),
        bindings: catalog.bindings.iter().map(|it| it.as_ref().into()).collect(),
    }))
}
