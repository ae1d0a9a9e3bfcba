//! Declaring, inspecting and deleting what the catalog records.

pub mod bindings;
pub mod catalog;
pub mod exchanges;
pub mod queues;
pub mod schedules;

use axum::http::StatusCode;
use schemars::JsonSchema;
use serde::Serialize;

use super::{BrokerQuery, NoFields, input::Params, output::Reply};
use crate::error::{Code, Result};

/// What any change to the catalog can fail with.
const CHANGE_ERRORS: &[Code] =
    &[Code::TopologyConflict, Code::BrokerUnavailable, Code::BrokerRefused, Code::OutcomeUnknown];

#[derive(Serialize, JsonSchema)]
struct Empty {}

fn declared<T: Serialize>(created: bool, view: &T) -> Result<Reply<T>> {
    Ok(Reply::new(if created { StatusCode::CREATED } else { StatusCode::OK }, view))
}

/// Reads the broker and the name, and refuses any body field, so that one such as `if_empty` is not silently ignored.
async fn subject(input: Params<BrokerQuery>) -> Result<(String, String)> {
    let (BrokerQuery { broker }, NoFields {}) = (input.query()?, input.json()?);
    Ok((broker, input.name()?))
}
