//! `consign request`.

use std::{
    borrow::Cow,
    collections::BTreeMap,
    ffi::OsString,
    io::{self, IsTerminal, Read, Write},
    path::PathBuf,
    time::Duration,
};

use clap::{ArgGroup, Args};
use percent_encoding::percent_decode;
use reqwest::{
    Method,
    header::{HeaderMap, HeaderName, HeaderValue},
};
use serde::Serialize;
use serde_json::json;

use super::{
    connection::Connection,
    listing::{Header, parse_header},
    parse_duration,
    publish::{self, input::MAX_BODY_BYTES},
    pull::print_bytes,
    remote::{RESPONSE_TIMEOUT, parse_name},
};
use crate::{
    api::model::content::PropertiesView,
    cli::{
        Exit, Failure,
        terminal::{json_line, print_json},
    },
    json::body_view,
    message::duration::HumanDuration,
};

/// Send a request, wait for its reply, and print that.
///
/// It is sent once. It exits with 7 if no reply came in time, when a server may still have handled it.
#[derive(Args)]
#[command(group = ArgGroup::new("destination").required(true).args(["queue", "exchange"]))]
#[command(after_help = "Examples:
  consign request --queue quotes 'EUR'
  consign request --exchange rpc --routing-key scan --file page.png --timeout 1m > page.txt")]
pub struct RequestArgs {
    /// The body [default: standard input].
    #[arg(conflicts_with = "file")]
    body: Option<OsString>,
    /// Read the body from this file.
    #[arg(long, short)]
    file: Option<PathBuf>,
    /// Send it to this queue.
    #[arg(long, short, value_parser = parse_name)]
    queue: Option<String>,
    /// Send it to this exchange.
    #[arg(long, short, value_parser = parse_name)]
    exchange: Option<String>,
    /// How long to wait for the reply. The request expires then.
    #[arg(long, default_value = "10s", value_name = "DURATION", value_parser = parse_duration)]
    timeout: Duration,
    /// An idempotency key. A second request with it is refused.
    #[arg(long, short)]
    key: Option<String>,
    /// A header with a text value. Repeat it for more.
    #[arg(long = "header", short = 'H', value_name = "NAME=VALUE", value_parser = parse_header)]
    headers: Vec<Header>,
    /// Such as gzip, if the body is compressed.
    #[arg(long, value_name = "ENCODING")]
    content_encoding: Option<String>,
    #[command(flatten)]
    query: Query,
    /// Print JSON, with the reply's headers and properties.
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    connection: Connection,
}

#[derive(Args, Serialize)]
struct Query {
    /// The routing key, for an exchange.
    #[arg(long, short, value_name = "KEY", conflicts_with = "queue")]
    routing_key: Option<String>,
    /// The group, within which an ordered queue keeps the order.
    #[arg(long, short, value_name = "TEXT", conflicts_with = "priority")]
    group: Option<String>,
    /// Such as application/json.
    #[arg(long, value_name = "TYPE")]
    content_type: Option<String>,
    /// The AMQP message id [default: the gateway's id].
    #[arg(long, value_name = "TEXT")]
    message_id: Option<String>,
    /// Ends the AMQP correlation id, which begins with a number of the gateway's.
    #[arg(long, value_name = "TEXT")]
    correlation_id: Option<String>,
    /// The AMQP type.
    #[arg(long = "type", value_name = "TEXT")]
    #[serde(rename = "type")]
    kind: Option<String>,
    /// The AMQP app id.
    #[arg(long, value_name = "TEXT")]
    app_id: Option<String>,
    /// From 0 to 255.
    #[arg(long, value_name = "N")]
    priority: Option<u8>,
}

pub async fn run(arguments: RequestArgs) -> Result<(), Failure> {
    let RequestArgs { body, file, queue, exchange, timeout, key, headers, content_encoding, query, json, connection } =
        arguments;
    let remote = connection.open()?;
    let mut bytes = Vec::new();
    publish::open(body, file)?.0.take(MAX_BODY_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    if bytes.len() > MAX_BODY_BYTES {
        return Err(Exit::Usage.with(format!("the body is larger than {} MiB", MAX_BODY_BYTES >> 20)));
    }
    let own: BTreeMap<_, _> = headers.into_iter().map(|Header { name, value }| (name, value)).collect();
    let mut headers = HeaderMap::new();
    for (name, option, text) in [
        ("consign-headers", "--header", Some(json_line(&json!(own)))),
        ("content-encoding", "--content-encoding", content_encoding),
        ("idempotency-key", "--key", key),
    ] {
        let value = text.as_deref().map(HeaderValue::from_str).transpose();
        let value = value.map_err(|_| Exit::Usage.with(format!("{option} has a control character")))?;
        headers.extend(value.map(|value| (HeaderName::from_static(name), value)));
    }
    let (kind, name) = queue.map_or_else(|| ("exchanges", exchange.unwrap_or_default()), |queue| ("queues", queue));
    let call = remote
        .call(Method::POST, &[kind, &name, "request"])
        .query(&query)
        .query(&[("timeout", HumanDuration(timeout))])
        .bytes(bytes, headers)
        .within(timeout + RESPONSE_TIMEOUT);
    let response = call.open().await?;
    let headers = response.headers().clone();
    if !headers.contains_key("consign-headers") {
        return Err(Failure::Run(call.foreign(response.status())));
    }
    let body = call.whole_body(response).await?;
    if json {
        let (text, encoding) = body_view(&body, None);
        let mut reply = json!(properties(&headers));
        reply["body"] = text.into();
        reply["body_encoding"] = json!(encoding);
        return Ok(print_json(&reply)?);
    }
    print_bytes(&body, !io::stdout().is_terminal() || body.ends_with(b"\n"))?;
    Ok(io::stdout().flush()?)
}

fn properties(headers: &HeaderMap) -> PropertiesView<'_> {
    let text = |name| headers.get(name).map(|value| String::from_utf8_lossy(value.as_bytes()));
    let decoded = |name| headers.get(name).map(|value| percent_decode(value.as_bytes()).decode_utf8_lossy());
    PropertiesView {
        content_type: text("content-type"),
        content_encoding: text("content-encoding"),
        headers: text("consign-headers").and_then(|json: Cow<str>| serde_json::from_str(&json).ok()),
        message_id: decoded("consign-message-id"),
        correlation_id: decoded("consign-correlation-id"),
        kind: decoded("consign-type"),
        app_id: decoded("consign-app-id"),
        ..PropertiesView::default()
    }
}
