//! Writes `docs/reference.md` from the code's own tables, and checks that the copy in the repository is current.

#![expect(dead_code, reason = "only the schema of `OnlyOptions` is used")]

use std::{env, fs};

use heck::ToShoutySnakeCase;
use serde_json::Value;

use super::{GROUPS, publish};
use crate::{error::Code, message::with_message_options, topology::QueuePolicy};

const COPY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/reference.md");

with_message_options! {
    #[derive(serde::Deserialize, schemars::JsonSchema)]
    struct OnlyOptions {}
}

fn table<const N: usize>(head: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    let rows = [head.map(String::from), ["---"; N].map(String::from)].into_iter().chain(rows);
    rows.map(|cells| format!("| {} |\n", cells.join(" | "))).collect()
}

fn routes() -> String {
    let operations = GROUPS.iter().flat_map(|group| (group.operations)());
    table(["Route", "Purpose"], operations.map(|it| [format!("`{} {}`", it.method, it.path), it.summary.into()]))
}

fn errors() -> String {
    let row = |code: &Code| {
        let grpc = format!("{:?}", code.grpc()).to_shouty_snake_case();
        [format!("`{}`", code.name()), code.http().as_str().into(), grpc, code.cause().into()]
    };
    table(["`code`", "HTTP", "gRPC", "Cause"], Code::ALL.iter().map(row))
}

fn message_options() -> String {
    let schema = schemars::schema_for!(OnlyOptions).to_value();
    let row = |(name, option): (&String, &Value)| {
        [format!("`{name}`"), option["description"].as_str().unwrap().replace('\n', " ")]
    };
    table(["Option", "Meaning"], schema["properties"].as_object().unwrap().iter().map(row))
}

fn publish_headers() -> String {
    let headers = publish::operations()[0].headers;
    table(["Header", "Meaning"], headers.iter().map(|it| [format!("`{}`", it.name), it.description.into()]))
}

fn policy_keys() -> String {
    let defaults = serde_json::json!(QueuePolicy::default().shown());
    let rows = QueuePolicy::fields().into_iter().map(|field| {
        let default = match field.name.split('.').fold(&defaults, |value, part| &value[part]) {
            Value::Null => "None".into(),
            Value::String(text) => format!("`{text}`"),
            number => format!("`{number}`"),
        };
        [format!("`{}`", field.name), default, if field.in_defaults { "Yes" } else { "No" }.into(), field.help.into()]
    });
    table(["Key", "Default", "In `[queue_defaults]`", "Meaning"], rows)
}

#[test]
fn the_reference_is_current() {
    let text = format!(
        "# Reference tables

These are [generated](development.md#generated-docs) from the code, as is the table of [metrics](metrics.md).
[API](api.md) has the rules around them.

## Routes

{}
## Errors

{}
## Message options

Give them in the query of a single publish, or as fields of a message in a batch. Names, routing keys and the AMQP properties
have at most 255 bytes, and no NUL.

{}
A publish also takes these headers. A single one keeps the request's `Content-Type` too.

{}
## Policy keys

A queue takes them in the config file, in a `PUT` or `PATCH`, and as options of `consign queue`.

{}",
        routes(),
        errors(),
        message_options(),
        publish_headers(),
        policy_keys()
    );
    if env::var_os("UPDATE_DOCS").is_some() {
        fs::write(COPY, &text).unwrap();
    }
    assert!(
        fs::read_to_string(COPY).is_ok_and(|copy| copy == text),
        "docs/reference.md is out of date; rewrite it with: UPDATE_DOCS=1 scripts/test is_current"
    );
}
