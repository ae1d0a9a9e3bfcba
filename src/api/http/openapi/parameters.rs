//! What an operation takes in its path, its query and its headers.

use serde_json::{Value, json};

use super::Components;
use crate::{
    api::http::operation::{Header, Operation},
    message::{ExchangeName, MessageId, QueueName},
};

const REQUEST_ID: Header = Header {
    name: "X-Request-Id",
    description: "Names the request in logs. The answer repeats it if it is up to 128 visible ASCII characters.",
    example: "checkout-5f3a",
};

pub fn of(operation: &Operation, components: &mut Components) -> Vec<Value> {
    let names = operation.path.split(['{', '}']).skip(1).step_by(2);
    let mut parameters: Vec<Value> = names.map(|name| in_path(name, components)).collect();
    let query = components.schemas.query(operation.query);
    for (name, schema) in query["properties"].as_object().into_iter().flatten() {
        if operation.refused_parameters.contains(&name.as_str()) {
            continue;
        }
        let required = query["required"].as_array().is_some_and(|names| names.contains(&json!(name)));
        parameters.push(parameter(name, "query", required, schema.clone()));
    }
    for Header { name, description, example } in operation.headers.iter().chain([&REQUEST_ID]) {
        let schema = json!({ "type": "string", "description": description, "examples": [example] });
        parameters.push(components.refer("parameters", name, parameter(name, "header", false, schema)));
    }
    parameters
}

fn in_path(name: &str, components: &mut Components) -> Value {
    let (mut schema, description) = match name {
        "queue" => (components.schemas.read(|it| it.subschema_for::<QueueName>()), "The queue's name."),
        "exchange" => (components.schemas.read(|it| it.subschema_for::<ExchangeName>()), "The exchange's name."),
        "id" => (components.schemas.read(|it| it.subschema_for::<MessageId>()), "The `id` that a publish returned."),
        "group" => (components.schemas.read(|it| it.subschema_for::<String>()), "The group's name."),
        "schedule" => (components.schemas.read(|it| it.subschema_for::<String>()), "The schedule's name."),
        "redrive" => (components.schemas.read(|it| it.subschema_for::<String>()), "The redrive's `id`."),
        "replica" => (components.schemas.read(|it| it.subschema_for::<String>()), "The replica's `cluster.node`."),
        _ => panic!("the path parameter {name} is not described"),
    };
    schema["description"] = description.into();
    components.refer("parameters", name, parameter(name, "path", true, schema))
}

fn parameter(name: &str, place: &str, required: bool, mut schema: Value) -> Value {
    let description = schema.as_object_mut().and_then(|schema| schema.remove("description"));
    json!({ "name": name, "in": place, "required": required, "description": description, "schema": schema })
}
