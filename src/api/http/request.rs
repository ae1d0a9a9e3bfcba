//! Calling a server through a queue or an exchange, and the server's reply.

use axum::{http::HeaderValue, response::IntoResponse};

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
    message::{
        Draft,
        http::{BYTES, http_headers},
    },
};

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
    let mut headers = http_headers(&reply.properties);
    // A server chooses the body and its type, which a browser must not run.
    headers.insert("x-content-type-options", HeaderValue::from_static("nosniff"));
    headers.insert("content-security-policy", HeaderValue::from_static("sandbox"));
    Ok(Reply::of_response((headers, reply.body).into_response()))
}

async fn reply(context: RequestContext, input: Input<BATCH, BrokerQuery, ReplyBody>) -> Result<Reply<ReplyResult>> {
    let BrokerQuery { broker } = input.query()?;
    let (receipt, draft) = input.json()?.into_parts(&message_headers(&context, &input)?)?;
    Ok(Reply::ok(&ReplyResult { state: context.reply(&broker, &input.name()?, receipt, draft).await? }))
}
