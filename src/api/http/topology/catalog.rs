use crate::{
    api::{
        http::{BrokerQuery, input::Params, operation::Operation, output::Reply},
        model::{
            catalog::CatalogView,
            schedules::ScheduleDefinition,
            topology::{BindingView, ExchangeView},
        },
    },
    error::Result,
    gateway::RequestContext,
};

pub fn operations() -> Vec<Operation> {
    vec![
        Operation::new("GET /v1/catalog", "getCatalog", get)
            .summary("Get the catalog", "Its entries as this replica has them, without what the config file adds.")
            .success(200, "The entries that the token may inspect."),
    ]
}

async fn get(
    context: RequestContext,
    input: Params<BrokerQuery>,
) -> Result<Reply<CatalogView<ExchangeView<'static>, BindingView<'static>, ScheduleDefinition>>> {
    let (vhost, catalog) = context.catalog(&input.query()?.broker)?;
    Ok(Reply::ok(&CatalogView {
        vhost,
        queues: catalog.queues.iter().map(|it| it.as_ref().into()).collect(),
        exchanges: catalog.exchanges.iter().map(|it| it.as_ref().into()).collect(),
        bindings: catalog.bindings.iter().map(|it| it.as_ref().into()).collect(),
        schedules: catalog.schedules.iter().filter_map(|it| it.schedule.as_deref().map(Into::into)).collect(),
    }))
}
