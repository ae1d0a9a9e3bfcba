use super::CHANGE_ERRORS;
use crate::{
    api::{
        http::{BrokerQuery, input::Params, operation::Operation, output::Reply},
        model::topology::{BindingList, BindingQuery, BindingRequest, BindingView},
    },
    error::{Code, Error, Result},
    gateway::{Listing, RequestContext},
    json::arguments,
    topology::Binding,
};

type Named = Params<BindingQuery, BindingRequest>;

pub fn operations() -> Vec<Operation> {
    let errors = &[Code::QueueNotFound, Code::ExchangeNotFound, Code::BrokerUnavailable];
    let naming =
        "Give `exchange`, and `queue` or `to_exchange`, with any `routing_key`: all in the body, or all in the query.";
    vec![
        Operation::new("GET /v1/bindings", "listBindings", list)
            .summary(
                "List the known bindings",
                "Those of the config and the catalog, and with `management_url` all others.",
            )
            .success(200, "The bindings."),
        Operation::new("PUT /v1/bindings", "declareBinding", declare)
            .summary("Bind a queue or an exchange to an exchange", naming)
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
    Ok(Reply::ok(&BindingList { bindings: bindings.iter().map(Into::into).collect(), note: note.into() }))
}

async fn declare(context: RequestContext, input: Named) -> Result<Reply<BindingView<'static>>> {
    set(&context, &input, true).await
}

async fn delete(context: RequestContext, input: Named) -> Result<Reply<BindingView<'static>>> {
    set(&context, &input, false).await
}

async fn set(context: &RequestContext, input: &Named, bound: bool) -> Result<Reply<BindingView<'static>>> {
    let BindingQuery { broker, exchange, queue, to_exchange, routing_key } = input.query()?;
    let body = match (exchange, queue.is_some() || to_exchange.is_some(), routing_key) {
        (None, false, None) => input.json()?,
        (Some(exchange), true, routing_key) if input.has_no_fields() => {
            BindingRequest { exchange, queue, to_exchange, routing_key, arguments: None }
        }
        _ => {
            return Err(Error::invalid(
                "give exchange and queue or to_exchange, with any routing_key, either all in the query or all in the body",
            ));
        }
    };
    let destination =
        Binding::parse_destination(body.queue.as_deref().unwrap_or(""), body.to_exchange.as_deref().unwrap_or(""))?;
    let binding =
        Binding::new(body.exchange, destination, body.routing_key.unwrap_or_default(), arguments(body.arguments)?);
    context.set_binding(&broker, &binding, bound).await?;
    Ok(Reply::ok(&BindingView::from(&binding)))
}
