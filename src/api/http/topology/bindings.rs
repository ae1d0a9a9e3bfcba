use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::{CHANGE_ERRORS, arguments};
use crate::{
    api::http::{BrokerQuery, input::Params, operation::Operation, output::Reply},
    error::{Code, Error, Result},
    gateway::{Listing, RequestContext},
    message::{ExchangeName, QueueName, ShortText, headers_to_json},
    topology::Binding,
};

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct BindingRequest {
    /// Where messages come from.
    exchange: ExchangeName,
    /// Where they go.
    queue: QueueName,
    /// The key or pattern that they must match; empty by default.
    routing_key: Option<ShortText>,
    /// What a headers exchange matches on.
    arguments: Option<Map<String, Value>>,
}

/// Some clients cannot send a body with DELETE, so a binding without arguments can also be named here.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct BindingQuery {
    /// The broker's name in the config; `default` if it is left out.
    #[serde(default)]
    broker: String,
    /// Instead of a body: where messages come from.
    exchange: Option<ExchangeName>,
    /// Instead of a body: where they go.
    queue: Option<QueueName>,
    /// Instead of a body: the key or pattern that they must match.
    routing_key: Option<ShortText>,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Binding")]
pub(super) struct BindingView<'a> {
    /// Where messages come from.
    exchange: &'a str,
    /// Where they go.
    queue: &'a str,
    /// The key or pattern that they must match.
    routing_key: &'a str,
    /// What a headers exchange matches on.
    arguments: Map<String, Value>,
}

#[derive(Serialize, JsonSchema)]
struct BindingList<'a> {
    /// Those of which the token may inspect both ends.
    bindings: Vec<BindingView<'a>>,
    /// Why the list may be incomplete.
    note: &'static str,
}

type Named = Params<BindingQuery, BindingRequest>;

impl<'a> From<&'a Binding> for BindingView<'a> {
    fn from(Binding { exchange, queue, routing_key, arguments, .. }: &'a Binding) -> Self {
        Self { exchange, queue, routing_key, arguments: headers_to_json(arguments) }
    }
}

pub fn operations() -> Vec<Operation> {
    let errors = &[Code::QueueNotFound, Code::ExchangeNotFound, Code::BrokerUnavailable];
    let naming = "Give `exchange` and `queue`, with any `routing_key`, either all in the body or all in the query.";
    vec![
        Operation::new("GET /v1/bindings", "listBindings", list)
            .summary(
                "List the known bindings",
                "Those of the config and the catalog, and with `management_url` all others.",
            )
            .success(200, "The bindings."),
        Operation::new("PUT /v1/bindings", "declareBinding", declare)
            .summary("Bind a queue to an exchange", naming)
            .body_is_optional()
            .success(200, "The binding exists.")
            .errors(errors)
            .errors(CHANGE_ERRORS),
        Operation::new("DELETE /v1/bindings", "deleteBinding", delete)
            .summary("Remove a binding", naming)
            .body_is_optional()
            .success(200, "The binding is gone, or was not there.")
            .errors(errors)
            .errors(CHANGE_ERRORS),
    ]
}

async fn list(context: RequestContext, input: Params<BrokerQuery>) -> Result<Reply<BindingList<'static>>> {
    let Listing { items: bindings, note, .. } = context.bindings(&input.query()?.broker).await?;
    Ok(Reply::ok(&BindingList { bindings: bindings.iter().map(Into::into).collect(), note }))
}

async fn declare(context: RequestContext, input: Named) -> Result<Reply<BindingView<'static>>> {
    set(&context, &input, true).await
}

async fn delete(context: RequestContext, input: Named) -> Result<Reply<BindingView<'static>>> {
    set(&context, &input, false).await
}

async fn set(context: &RequestContext, input: &Named, bound: bool) -> Result<Reply<BindingView<'static>>> {
    let BindingQuery { broker, exchange, queue, routing_key } = input.query()?;
    let body = match (exchange, queue, routing_key) {
        (None, None, None) => input.json()?,
        (Some(exchange), Some(queue), routing_key) if input.has_no_fields() => {
            BindingRequest { exchange, queue, routing_key, arguments: None }
        }
        _ => {
            return Err(Error::invalid(
                "give exchange and queue, with any routing_key, either all in the query or all in the body",
            ));
        }
    };
    let binding =
        Binding::new(body.exchange, body.queue, body.routing_key.unwrap_or_default(), arguments(body.arguments)?);
    context.set_binding(&broker, &binding, bound).await?;
    Ok(Reply::ok(&BindingView::from(&binding)))
}
