//! Calling a server through a queue or an exchange, and the server's reply.

use std::fmt::Write;

use axum::{
    http::{HeaderMap, HeaderValue},
    response::IntoResponse,
};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

use super::{
    BrokerQuery,
    input::{BATCH, Input},
    operation::{Header, Operation},
    output::{Binary, Reply},
    publish::{HEADERS, Single, message_headers, read_single},
};
use crate::{
    api::{
        model::request::{ReplyBody, ReplyResult},
        routes::Class,
    },
    error::{Code, Result},
    gateway::RequestContext,
    message::{Draft, Properties, headers_to_json},
};

const BYTES: &str = "application/octet-stream";
const ESCAPED: &AsciiSet = &CONTROLS.add(b' ').add(b'%');

const REPLY_HEADERS: &[Header] = &[
    Header { name: "Content-Encoding", description: "The reply's encoding.", example: "gzip" },
    Header { name: "Consign-Headers", description: "The reply's own headers, as a JSON object.", example: "{}" },
    Header { name: "Consign-Correlation-Id", description: "That of the request, percent-encoded.", example: "17" },
    Header { name: "Consign-Message-Id", description: "The reply's AMQP message id, percent-encoded.", example: "17" },
    Header { name: "Consign-Type", description: "The reply's AMQP type, percent-encoded.", example: "quote" },
    Header { name: "Consign-App-Id", description: "The reply's AMQP app id, percent-encoded.", example: "pricing" },
];

const ERRORS: &[Code] = &[
    Code::QueueNotFound,
    Code::ExchangeNotFound,
    Code::RequestRepeated,
    Code::Unroutable,
    Code::IdempotencyConflict,
    Code::MessageExpired,
    Code::ReplyDropped,
    Code::BrokerRefused,
    Code::PeerUnavailable,
    Code::JournalFull,
    Code::ReplyTimeout,
];

pub fn operations() -> Vec<Operation> {
    let description = "It is published as any message is, and expires at its `timeout`. `reply-timeout` and `reply-dropped` \
                       mean that a server may have handled it. After any other error, no queue got it from this call.";
    let calling = |operation: Operation, summary| {
        Operation {
            answer_headers: REPLY_HEADERS,
            refused_parameters: &["reply_to", "ttl", "delay", "deliver_at"],
            ..operation
        }
        .class(Class::Interruptible)
        .summary(summary, description)
        .headers(&HEADERS[..HEADERS.len() - 1])
        .media_type(BYTES)
        .success(200, "The reply's body, with its own `Content-Type`.")
        .errors(ERRORS)
    };
    vec![
        calling(
            Operation::new("POST /v1/queues/{queue}/request", "requestFromQueue", to_queue),
            "Send a request to a queue, and wait for its reply",
        ),
        calling(
            Operation::new("POST /v1/exchanges/{exchange}/request", "requestFromExchange", to_exchange),
            "Send a request to an exchange, and wait for its reply",
        ),
        Operation::new("POST /v1/queues/{queue}/reply", "reply", reply)
            .class(Class::Settling)
            .summary(
                "Reply to a leased message, and ack it",
                "The reply goes to the message's `reply_to`, with its `correlation_id`. If that names an ordinary queue, it \
                 takes `publish` on that queue. A reply that fails leaves the lease open.",
            )
            .success(200, "The message is acked.")
            .errors(&[
                Code::QueueNotFound,
                Code::LeaseExpired,
                Code::OutcomeUnknown,
                Code::BrokerRefused,
                Code::BrokerUnavailable,
                Code::PeerUnavailable,
                Code::JournalFull,
            ]),
    ]
}

async fn to_queue(context: RequestContext, input: Single) -> Result<Reply<Binary>> {
    request(context, input, |queue| Draft { queue, ..Draft::default() }).await
}

async fn to_exchange(context: RequestContext, input: Single) -> Result<Reply<Binary>> {
    request(context, input, |exchange| Draft { exchange, ..Draft::default() }).await
}

async fn request(context: RequestContext, input: Single, to: fn(String) -> Draft) -> Result<Reply<Binary>> {
    let (draft, options) = read_single(&context, input, to)?;
    let reply = context.request(draft, &options).await?.message;
    Ok(Reply::of_response((http_headers(&reply.properties), reply.body).into_response()))
}

/// A server chooses every value here, so each is made safe for a header, and for a browser.
fn http_headers(properties: &Properties) -> HeaderMap {
    let mut headers = HeaderMap::new();
    let mut set = |name: &'static str, value: &str| {
        if let Ok(value) = HeaderValue::from_str(value) {
            headers.insert(name, value);
        }
    };
    set("x-content-type-options", "nosniff");
    set("content-security-policy", "sandbox");
    set("content-type", BYTES);
    for (name, text) in [("content-type", &properties.content_type), ("content-encoding", &properties.content_encoding)]
    {
        text.iter().filter(|text| !text.is_empty()).for_each(|text| set(name, text));
    }
    for (name, text) in [
        ("consign-correlation-id", &properties.correlation_id),
        ("consign-message-id", &properties.message_id),
        ("consign-type", &properties.kind),
        ("consign-app-id", &properties.app_id),
    ] {
        text.iter().for_each(|text| set(name, &utf8_percent_encode(text, ESCAPED).to_string()));
    }
    set("consign-headers", &ascii_json(&headers_to_json(&properties.headers).into()));
    headers
}

/// Many clients read a header as Latin-1.
fn ascii_json(value: &serde_json::Value) -> String {
    let mut text = String::new();
    for unit in value.to_string().encode_utf16() {
        match u8::try_from(unit) {
            Ok(byte @ ..0x7f) => text.push(byte.into()),
            _ => _ = write!(text, "\\u{unit:04x}"),
        }
    }
    text
}

async fn reply(context: RequestContext, mut input: Input<BATCH, BrokerQuery, ReplyBody>) -> Result<Reply<ReplyResult>> {
    let BrokerQuery { broker } = input.query()?;
    let (receipt, draft) = input.json()?.into_parts(&message_headers(&context, &input)?)?;
    Ok(Reply::ok(&ReplyResult { state: context.reply(&broker, &input.name()?, receipt, draft).await? }))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::message::{ShortText, any_headers};

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_replys_properties_read_back_from_the_http_headers(headers in any_headers(), text in "(?s).{1,40}") {
            let short = ShortText::new(&text).ok();
            let properties = Properties { headers, kind: short.clone(), content_type: short, ..Properties::default() };
            let written = http_headers(&properties);
            let json: serde_json::Map<_, _> = serde_json::from_str(written["consign-headers"].to_str().unwrap()).unwrap();
            prop_assert_eq!(json, headers_to_json(&properties.headers));
            let kind = percent_encoding::percent_decode_str(written["consign-type"].to_str().unwrap());
            prop_assert_eq!(kind.decode_utf8().unwrap(), text);
        }
    }
}
