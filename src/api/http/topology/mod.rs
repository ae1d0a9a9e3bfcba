//! Declaring, inspecting and deleting what the broker routes by.

pub mod bindings;
pub mod catalog;
pub mod exchanges;
mod queue_settings;
mod queue_view;
pub mod queues;

use axum::http::StatusCode;
use serde::Serialize;
use serde_json::{Map, Value};

use super::{BrokerQuery, NoFields, input::Params, output::Reply};
use crate::{
    error::{Code, Result},
    message::{Headers, headers_from_json},
};

/// What any change to the catalog can fail with.
const CHANGE_ERRORS: &[Code] =
    &[Code::TopologyConflict, Code::BrokerUnavailable, Code::BrokerRefused, Code::OutcomeUnknown];

fn arguments(json: Option<Map<String, Value>>) -> Result<Headers> {
    headers_from_json(json.unwrap_or_default()).map_err(|error| error.at("arguments"))
}

fn declared<T: Serialize>(created: bool, view: &T) -> Result<Reply<T>> {
    Ok(Reply::new(if created { StatusCode::CREATED } else { StatusCode::OK }, view))
}

/// Reads the broker and the name, and refuses any body field, so that one such as `if_empty` is not silently ignored.
async fn subject(mut input: Params<BrokerQuery>) -> Result<(String, String)> {
    let (BrokerQuery { broker }, NoFields {}) = (input.query()?, input.json()?);
    Ok((broker, input.name()?))
}
