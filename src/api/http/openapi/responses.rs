//! What an operation answers with each status.

use std::collections::BTreeMap;

use axum::http::StatusCode;
use serde_json::{Map, Value, json};

use super::Components;
use crate::{
    api::http::{
        operation::{Header, Operation},
        output::PROBLEM_JSON,
    },
    error::Code,
};

pub fn of(operation: &Operation, components: &mut Components) -> Map<String, Value> {
    let mut responses = Map::new();
    for &(status, meaning) in &operation.successes {
        let content = json!({ operation.media_type: { "schema": components.schemas.written(operation.answer) } });
        let mut headers = headers(status, components);
        for Header { name, description, .. } in operation.answer_headers {
            let header = json!({ "description": description, "schema": { "type": "string" } });
            headers.insert((*name).into(), components.refer("headers", name, header));
        }
        let response = json!({ "description": meaning, "headers": headers, "content": content });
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
        let causes: Vec<String> = codes.iter().map(|(name, code)| format!("- `{name}`: {}", code.cause())).collect();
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
