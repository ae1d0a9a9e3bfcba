//! The HTTP routes.

mod consume;
mod dead;
mod find;
mod groups;
mod input;
mod journal;
mod listen;
mod messages;
mod openapi;
mod operation;
mod output;
mod publish;
mod redrives;
#[cfg(test)]
mod reference;
mod request;
mod status;
mod topology;

use std::future::ready;

use axum::{
    extract::Request,
    http::{Method, header::ACCEPT},
    response::{IntoResponse, Redirect, Response},
};
use schemars::JsonSchema;
use serde::Deserialize;

pub use input::{BATCH, EXPANDED, Input, discard};

use self::operation::Operation;
use super::{
    headers::is_grpc,
    routes::{Class, Handler, Routes},
};
use crate::{
    console,
    error::{Code, Error, quoted},
};

/// The query of a route whose only parameter is the broker.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct BrokerQuery {
    /// The broker's name in the config; `default` if it is left out.
    #[serde(default)]
    broker: String,
}

/// The same, for a route that covers every broker.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct EveryBrokerQuery {
    /// Only this broker, by its name in the config.
    #[serde(default)]
    broker: String,
}

/// A body or a query with no fields.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct NoFields {}

/// Operations that belong together. Generated clients get a class or a module for each group.
struct Group {
    name: &'static str,
    description: &'static str,
    operations: fn() -> Vec<Operation>,
}

const GROUPS: [Group; 12] = [
    Group { name: "publish", description: "Sending messages.", operations: publish::operations },
    Group { name: "consume", description: "Leasing messages, and settling them.", operations: consume::operations },
    Group { name: "requests", description: "Calling a server, and replying.", operations: request::operations },
    Group { name: "broadcasts", description: "Listening to an exchange.", operations: listen::operations },
    Group {
        name: "messages",
        description: "Messages in the journal.",
        operations: || find::operations().into_iter().chain(messages::operations()).collect(),
    },
    Group {
        name: "dead-letters",
        description: "Messages that have been given up on.",
        operations: || dead::operations().into_iter().chain(redrives::operations()).collect(),
    },
    Group {
        name: "queues",
        description: "Where messages wait.",
        operations: || topology::queues::operations().into_iter().chain(groups::operations()).collect(),
    },
    Group { name: "exchanges", description: "What routes messages.", operations: topology::exchanges::operations },
    Group { name: "bindings", description: "Which queues get what.", operations: topology::bindings::operations },
    Group { name: "schedules", description: "Messages that recur.", operations: topology::schedules::operations },
    Group { name: "catalog", description: "What the API has declared.", operations: topology::catalog::operations },
    Group {
        name: "gateway",
        description: "Health, metrics, draining and backups.",
        operations: || status::operations().into_iter().chain(journal::operations()).collect(),
    },
];

pub fn routes() -> Routes {
    let operations = GROUPS.iter().flat_map(|group| (group.operations)());
    let routes = operations.fold(Routes::default(), |routes, Operation { method, path, class, handler, .. }| {
        routes.route(Some(method), path, class, handler)
    });
    // A browser cannot send a token when it loads a page.
    let routes = console::pages().fold(routes, |routes, (path, page)| {
        routes.route(Some(Method::GET), path, Class::Public, Handler::new(move || ready(page)))
    });
    routes.route(None, "/", Class::Public, Handler::new(root))
}

pub async fn no_route(request: Request) -> Response {
    let path = quoted(request.uri().path());
    if is_grpc(request.headers()) {
        return tonic::Status::unimplemented(format!("there is no service at {path}")).into_http();
    }
    input::discard(request);
    Code::RouteNotFound.with(format!("there is no route {path}; a \"/\" in a name is written %2F")).into_response()
}

/// A browser that asks for `/` is looking for the console.
async fn root(request: Request) -> Response {
    let accepted = request.headers().get(ACCEPT).and_then(|value| value.to_str().ok());
    if request.method() == Method::GET && accepted.is_some_and(|types| types.contains("text/html")) {
        return Redirect::temporary("console").into_response();
    }
    no_route(request).await
}

pub fn wrong_method(request: Request) -> Error {
    let detail = format!("{} does not take {}; see the Allow header", quoted(request.uri().path()), request.method());
    input::discard(request);
    Code::MethodNotAllowed.with(detail)
}
