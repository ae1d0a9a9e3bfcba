use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::{CHANGE_ERRORS, arguments, declared, subject};
use crate::{
    api::http::{BrokerQuery, input::Params, operation::Operation, output::Reply},
    error::{Code, Result},
    gateway::{Listing, RequestContext, exchange_name},
    message::{ExchangeName, headers_to_json},
    topology::Exchange,
};

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct ExchangeSettings {
    /// `topic`, the default, `direct`, `fanout`, `headers`, or a plugin's `x-…`.
    #[serde(rename = "type")]
    #[schemars(example = &"topic")]
    kind: Option<String>,
    /// The exchange that gets what this one cannot route.
    alternate: Option<ExchangeName>,
    /// Further arguments for RabbitMQ.
    arguments: Option<Map<String, Value>>,
}

/// One that the gateway did not declare has only a name, unless there is a `management_url`.
#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Exchange")]
pub(super) struct ExchangeView<'a> {
    /// Its name.
    name: &'a str,
    #[serde(flatten)]
    settings: Option<SettingsView<'a>>,
}

#[derive(Serialize, JsonSchema)]
struct SettingsView<'a> {
    /// How it routes, such as `topic`.
    #[serde(rename = "type")]
    kind: &'a str,
    /// The exchange that gets what this one cannot route.
    #[schemars(extend("nullable" = true))]
    alternate: Option<&'a str>,
    /// Its further arguments.
    arguments: Map<String, Value>,
}

#[derive(Serialize, JsonSchema)]
struct ExchangeList<'a> {
    /// Those that the token may inspect.
    exchanges: Vec<ExchangeView<'a>>,
    /// Why the list may be incomplete.
    note: &'static str,
}

#[derive(Serialize, JsonSchema)]
struct Empty {}

impl<'a> From<&'a Exchange> for ExchangeView<'a> {
    fn from(Exchange { name, kind, alternate, arguments, .. }: &'a Exchange) -> Self {
        let settings = || SettingsView { kind, alternate: alternate.as_deref(), arguments: headers_to_json(arguments) };
        Self { name, settings: (!kind.is_empty()).then(settings) }
    }
}

pub fn operations() -> Vec<Operation> {
    let errors = &[Code::ExchangeNotFound, Code::BrokerUnavailable];
    vec![
        Operation::new("GET /v1/exchanges", "listExchanges", list)
            .summary(
                "List the known exchanges",
                "Those of the config and the catalog, and with `management_url` all others.",
            )
            .success(200, "The exchanges, by name."),
        Operation::new("GET /v1/exchanges/{exchange}", "getExchange", get)
            .summary("Get an exchange", "Asks the broker whether it exists, and gives the settings that are known.")
            .success(200, "The exchange.")
            .errors(errors),
        Operation::new("PUT /v1/exchanges/{exchange}", "declareExchange", declare)
            .summary("Declare an exchange", "Declares it as the config file would, and records it in the catalog.")
            .success(200, "It existed, with the same settings.")
            .success(201, "It is new.")
            .errors(CHANGE_ERRORS),
        Operation::new("DELETE /v1/exchanges/{exchange}", "deleteExchange", delete)
            .summary("Delete an exchange", "Its bindings go with it.")
            .success(200, "It is gone.")
            .errors(errors)
            .errors(CHANGE_ERRORS),
    ]
}

async fn list(context: RequestContext, input: Params<BrokerQuery>) -> Result<Reply<ExchangeList<'static>>> {
    let Listing { items: exchanges, note, .. } = context.exchanges(&input.query()?.broker).await?;
    Ok(Reply::ok(&ExchangeList { exchanges: exchanges.iter().map(Into::into).collect(), note }))
}

async fn get(context: RequestContext, input: Params<BrokerQuery>) -> Result<Reply<ExchangeView<'static>>> {
    let (broker, name) = subject(input).await?;
    Ok(Reply::ok(&ExchangeView::from(&context.exchange(&broker, &name).await?)))
}

async fn declare(
    context: RequestContext,
    mut input: Params<BrokerQuery, ExchangeSettings>,
) -> Result<Reply<ExchangeView<'static>>> {
    let (BrokerQuery { broker }, body) = (input.query()?, input.json()?);
    let name = exchange_name(&input.name()?)?;
    let exchange = Exchange::new(name, body.kind.as_deref(), body.alternate, arguments(body.arguments)?);
    declared(context.declare_exchange(&broker, &exchange).await?, &ExchangeView::from(&exchange))
}

async fn delete(context: RequestContext, input: Params<BrokerQuery>) -> Result<Reply<Empty>> {
    let (broker, name) = subject(input).await?;
    context.delete_exchange(&broker, &name).await?;
    Ok(Reply::ok(&Empty {}))
}
