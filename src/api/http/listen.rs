//! A broadcast exchange's messages, as server-sent events.

use std::{
    io,
    sync::{Arc, Weak},
};

use axum::{body::Body, http::HeaderValue};
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use serde::Serialize;

use super::{
    input::Params,
    operation::{Header, Operation},
    output::Reply,
};
use crate::{
    api::{
        model::{
            content::MessageView,
            listen::{ListenQuery, Missed},
            outcome::ItemError,
        },
        routes::Class,
    },
    broadcast::{Broadcast, Gap, Heard},
    error::{Code, Result},
    gateway::{ListenRequest, RequestContext},
    json::{arguments, json_object},
};

const EVENT_STREAM: &str = "text/event-stream";
/// A larger event is copied out in parts of this size. So a listener that stops reading keeps no whole message in memory.
const PART_BYTES: usize = 4096;
/// The id only makes a client say that it is reconnecting. Nothing is replayed.
const ID_LINE: &str = "id: 0\n";

const HEADERS: &[Header] = &[Header {
    name: "Last-Event-ID",
    description: "A client sends it when it reconnects. It then gets the event `missed`.",
    example: "0",
}];

pub fn operations() -> Vec<Operation> {
    vec![
        Operation::new("GET /v1/exchanges/{exchange}/events", "listen", listen)
            .class(Class::Interruptible)
            .summary(
                "Listen to a broadcast exchange",
                "The response begins, with the event `listening`, once the binding exists. The `data` of each unnamed event \
                 is a message as in a pull, with no lease. \
                 The event `missed` says that messages may have been missed, with a `cause`: `slow`, \
                 `disconnected` or `reconnected`. The event `end` is the last, and has an error's `code` and `detail`.",
            )
            .headers(HEADERS)
            .media_type(EVENT_STREAM)
            .success(200, "Server-sent events.")
            .errors(&[Code::ExchangeNotFound, Code::TopologyConflict, Code::BrokerUnavailable]),
    ]
}

async fn listen(context: RequestContext, input: Params<ListenQuery>) -> Result<Reply<String>> {
    let ListenQuery { broker, routing_key, arguments: json, heartbeat } = input.query()?;
    let arguments = arguments(json.map(|json| json_object("arguments", json.as_bytes())).transpose()?)?;
    let request =
        ListenRequest { exchange: input.name()?, routing_key, arguments, heartbeat: heartbeat.map(Into::into) };
    let heard = context.listen(&broker, request).await?;
    let is_reconnect = input.headers().contains_key("last-event-id");
    let heard = stream::iter(is_reconnect.then_some(Ok(Heard::Missed(Gap::Reconnected)))).chain(heard);
    // Some clients take an id only from an event that has data.
    let opening = stream::iter([Ok(event(Some("listening"), &serde_json::json!({})))]);
    let body = Body::from_stream(opening.chain(heard.flat_map(|heard| stream::iter(parts(heard)))));
    let mut reply = Reply::written(EVENT_STREAM, body);
    let headers = reply.response.headers_mut();
    headers.insert("cache-control", HeaderValue::from_static("no-store, no-transform"));
    // nginx would otherwise buffer the events.
    headers.insert("x-accel-buffering", HeaderValue::from_static("no"));
    Ok(reply)
}

/// JSON has no line break, so nothing in a message can begin another field or event.
fn event(name: Option<&str>, data: &impl Serialize) -> Bytes {
    let name = name.map(|name| format!("event: {name}\n")).unwrap_or_default();
    let data = serde_json::to_string(data).expect("answers have only string keys");
    format!("{name}{ID_LINE}data: {data}\n\n").into()
}

fn missed(gap: Gap) -> Bytes {
    event(Some("missed"), &Missed { cause: gap.name().into(), detail: gap.detail().into() })
}

fn event_of(broadcast: &Arc<Broadcast>) -> &Bytes {
    broadcast.event.get_or_init(|| event(None, &MessageView::new(&broadcast.message, None)))
}

/// An event, in one part or in several.
fn parts(heard: Result<Heard>) -> impl Iterator<Item = io::Result<Bytes>> {
    let (whole, large) = match heard {
        Ok(Heard::Message(message)) => match message.upgrade().as_ref().map(event_of) {
            Some(event) if event.len() > PART_BYTES => (None, Some((message, event.len()))),
            Some(event) => (Some(event.clone()), None),
            None => (Some(missed(Gap::Slow)), None),
        },
        Ok(Heard::Missed(gap)) => (Some(missed(gap)), None),
        Ok(Heard::Heartbeat) => (Some(Bytes::from_static(b":\n")), None),
        Err(error) => (Some(event(Some("end"), &ItemError::from(&error))), None),
    };
    let in_parts = |(message, length): (Weak<Broadcast>, usize)| {
        (0..length).step_by(PART_BYTES).map(move |start| {
            // Half an event cannot be taken back, so this breaks the connection. A client drops the half, and reconnects.
            let broadcast = message.upgrade().ok_or_else(|| io::Error::other("the listener is too slow"))?;
            Ok(Bytes::copy_from_slice(&event_of(&broadcast)[start..length.min(start + PART_BYTES)]))
        })
    };
    whole.map(Ok).into_iter().chain(large.into_iter().flat_map(in_parts))
}
