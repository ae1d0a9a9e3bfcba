use super::{CHANGE_ERRORS, Empty, declared, subject};
use crate::{
    api::{
        http::{BrokerQuery, input::Params, operation::Operation, output::Reply},
        model::topology::{ExchangeList, ExchangeSettings, ExchangeView},
    },
    error::{Code, Result},
    gateway::{Listing, RequestContext, exchange_name},
    json::arguments,
    topology::Exchange,
};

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
    Ok(Reply::ok(&ExchangeList { exchanges: exchanges.iter().map(Into::into).collect(), note: note.into() }))
}

async fn get(context: RequestContext, input: Params<BrokerQuery>) -> Result<Reply<ExchangeView<'static>>> {
    let (broker, name) = subject(input).await?;
    Ok(Reply::ok(&ExchangeView::from(&context.exchange(&broker, &name).await?)))
}

async fn declare(
    context: RequestContext,
    input: Params<BrokerQuery, ExchangeSettings>,
) -> Result<Reply<ExchangeView<'static>>> {
    let (BrokerQuery { broker }, body) = (input.query()?, input.json()?);
    let name = exchange_name(&input.name()?)?;
    let exchange = Exchange::new(name, body.kind.as_deref(), body.alternate, arguments(body.arguments)?);
    let mut exchange = Exchange { internal: body.internal.unwrap_or(false), ..exchange };
    let is_new = context.declare_exchange(&broker, &mut exchange, body.broadcast).await?;
    declared(is_new, &ExchangeView::from(&exchange))
}

async fn delete(context: RequestContext, input: Params<BrokerQuery>) -> Result<Reply<Empty>> {
    let (broker, name) = subject(input).await?;
    context.delete_exchange(&broker, &name).await?;
    Ok(Reply::ok(&Empty {}))
}
