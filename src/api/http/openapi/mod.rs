//! The OpenAPI 3.1 document, which is put together from the operations when it is first asked for.

mod parameters;
mod responses;
mod schemas;

use std::sync::LazyLock;

use serde::Serialize;
use serde_json::{Map, Value, json};

use self::schemas::Schemas;
use super::{
    GROUPS,
    operation::{Body, Operation},
    output::{JSON, Reply},
};
use crate::{api::routes::Class, error::Result, gateway::RequestContext};

/// A struct keeps the parts in the order in which people read them.
#[derive(Serialize)]
struct Document {
    openapi: &'static str,
    info: Value,
    servers: Value,
    security: Value,
    tags: Vec<Value>,
    paths: Value,
    components: Value,
}

/// What operations refer to by name.
struct Components {
    schemas: Schemas,
    others: Value,
}

impl Components {
    fn refer(&mut self, kind: &str, name: &str, component: Value) -> Value {
        let earlier = std::mem::replace(&mut self.others[kind][name], component);
        assert!(earlier.is_null() || earlier == self.others[kind][name], "two {kind} are named {name}");
        json!({ "$ref": format!("#/components/{kind}/{name}") })
    }
}

pub fn operation() -> Operation {
    Operation::new("GET /openapi.json", "getOpenApi", serve)
        .class(Class::Public)
        .summary("Get the OpenAPI document", "It describes the version that is running.")
        .success(200, "An OpenAPI 3.1 document.")
}

async fn serve(_: RequestContext, (): ()) -> Result<Reply<Map<String, Value>>> {
    static TEXT: LazyLock<String> =
        LazyLock::new(|| serde_json::to_string_pretty(&document()).expect("it has only string keys") + "\n");
    Ok(Reply::written(JSON, TEXT.as_str()))
}

fn document() -> Document {
    let bearer = json!({
        "type": "http",
        "scheme": "bearer",
        "description": "One of a token's secrets. A gateway that has no tokens in its config needs none.",
    });
    let mut components =
        Components { schemas: Schemas::new(), others: json!({ "securitySchemes": { "bearer": bearer } }) };
    let mut paths = json!({});
    for group in GROUPS {
        for operation in (group.operations)() {
            paths[operation.path][operation.method.as_str().to_lowercase()] =
                describe(&operation, group.name, &mut components);
        }
    }
    components.others["schemas"] = components.schemas.finish().into();
    Document {
        openapi: "3.1.0",
        info: json!({
            "title": "Consign",
            "version": env!("CARGO_PKG_VERSION"),
            "summary": env!("CARGO_PKG_DESCRIPTION"),
            "description": include_str!("introduction.md").trim_end(),
        }),
        servers: json!([{ "url": "/", "description": "The gateway that serves this document." }]),
        security: json!([{ "bearer": [] }]),
        tags: GROUPS.iter().map(|group| json!({ "name": group.name, "description": group.description })).collect(),
        paths,
        components: components.others,
    }
}

fn describe(operation: &Operation, tag: &str, components: &mut Components) -> Value {
    let mut described = json!({
        "operationId": operation.id,
        "tags": [tag],
        "summary": operation.summary,
        "description": operation.description,
        "parameters": parameters::of(operation, components),
        "responses": responses::of(operation, components),
    });
    if operation.class.is_public() {
        described["security"] = json!([]);
    }
    match operation.body {
        Body::None => {}
        // With `*/*` or JSON among the types, client generators would choose that one for every message.
        Body::Bytes => {
            described["requestBody"] = json!({
                "description": "The message itself: any bytes, or none, of any media type. The request's `Content-Type` \
                                is kept with it, unless `content_type` is given.",
                "content": { "application/octet-stream": { "schema": { "type": "string", "format": "binary" } } },
            });
        }
        Body::Json { schema, required } => {
            let content = json!({ JSON: { "schema": components.schemas.read(schema) } });
            described["requestBody"] = json!({ "required": required, "content": content });
        }
    }
    described
}
