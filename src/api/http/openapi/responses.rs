//! What an operation answers with each status.

use std::collections::BTreeMap;

use axum::http::StatusCode;
use serde_json::{Map, Value, json};

use super::Components;
use crate::{
    api::http::{operation::Operation, output::PROBLEM_JSON},
    error::Code,
};

pub fn of(operation: &Operation, components: &mut Components) -> Map<String, Value> {
    let mut responses = Map::new();
    for &(status, meaning) in &operation.successes {
        let content = json!({ operation.media_type: { "schema": components.schemas.written(operation.answer) } });
        let response = json!({ "description": meaning, "headers": headers(status, components), "content": content });
        responses.insert(status.to_string(), response);
    }
    let mut by_status: BTreeMap<StatusCode, BTreeMap<&str, Code>> = BTreeMap::new();
    for &code in &operation.errors {
        by_status.entry(code.http()).or_default().insert(code.name(), code);
    }
    for (status, codes) in by_status {
        let schema = components.schemas.written(operation.problem);
        let shape = schema["$ref"].as_str().and_then(|path| path.rsplit('/').next()).expect("a problem has a name");
        let name = [shape].into_iter().chain(codes.keys().copied()).collect::<Vec<_>>().join(".");
        let causes: Vec<String> = codes.iter().map(|(name, code)| format!("- `{name}`: {}", cause(*code))).collect();
        let response = json!({
            "description": causes.join("\n"),
            "headers": headers(status.as_u16(), components),
            "content": { PROBLEM_JSON: { "schema": schema } },
        });
        responses.insert(status.as_str().into(), components.refer("responses", &name, response));
    }
    responses
}

fn headers(status: u16, components: &mut Components) -> Map<String, Value> {
    let own = match status {
        202 => Some(("Preference-Applied", "string", "`respond-async`.")),
        401 => Some(("WWW-Authenticate", "string", "`Bearer`.")),
        429 | 503 => Some(("Retry-After", "integer", "The seconds to wait before sending the request again.")),
        _ => None,
    };
    let refer = |(name, kind, description): (&str, &str, &str)| {
        let header = json!({ "description": description, "required": true, "schema": { "type": kind } });
        (name.into(), components.refer("headers", name, header))
    };
    own.into_iter().chain([("X-Request-Id", "string", "The request's own, or else a new one.")]).map(refer).collect()
}

fn cause(code: Code) -> &'static str {
    match code {
        Code::InvalidRequest => "`detail` names the field.",
        Code::LeaseTooLong => "the lease would last too long; `detail` names the limit.",
        Code::Unauthenticated => "no token, or an unknown one.",
        Code::Forbidden => "no grant, a reserved name, a web page, or the broker refused the gateway access.",
        Code::RequestTimeout => "the upload was too slow; nothing was accepted.",
        Code::RouteNotFound => "there is no such route.",
        Code::MethodNotAllowed => "the route does not take this method.",
        Code::QueueNotFound => "the queue does not exist.",
        Code::ExchangeNotFound => "the exchange does not exist.",
        Code::MessageNotFound => "the journal has no record of the message.",
        Code::RedriveNotFound => "no replica knows the background redrive.",
        Code::TopologyConflict => "the queue or exchange exists with other settings.",
        Code::MessageInFlight => "it is too late to cancel the message.",
        Code::MessageDecided => "the message is no longer pending, parked or overdue.",
        Code::SnapshotOutdated => {
            "what the `snapshot` counted cannot be found again. Nothing was changed. Count again."
        }
        Code::LeaseExpired => "the message will be, or was, delivered again.",
        Code::TooLarge => "`detail` names the limit.",
        Code::Unroutable => "no binding matches.",
        Code::IdempotencyConflict => "the key was used for another message.",
        Code::MessageExpired => "its `ttl` ran out. With an `id`, an earlier send may have been delivered.",
        Code::MessageCancelled => "it was cancelled. With an `id`, an earlier send may have been delivered.",
        Code::RateLimited => "the token is over its rate.",
        Code::TooManyLeases => "settle some leases first.",
        Code::OutcomeUnknown => "the message may have been accepted; send it again with the same key.",
        Code::BrokerRefused => "a queue nacked the message, usually because it is full.",
        Code::BrokerUnavailable => "the broker is down, or not ready.",
        Code::PeerUnavailable => "another replica is needed, and does not answer.",
        Code::JournalFull => "the journal, or its disk, has no room.",
        Code::Overloaded => "the gateway, or the token's share of it, is at a limit.",
        Code::ShuttingDown => "the gateway is draining or shutting down.",
        Code::ConfirmTimeout => "the gateway keeps the message, and will send it. Send it again only with a key.",
    }
}
