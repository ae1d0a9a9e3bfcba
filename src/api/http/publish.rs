use std::time::Duration;

use axum::http::{HeaderValue, StatusCode};

use super::{
    input::{BATCH, Input, MESSAGE, header_text},
    operation::{Header, Operation},
    output::{BatchReply, Reply},
};
use crate::{
    api::{
        BatchFailure,
        headers::values,
        model::{
            batch::Batch,
            publish::{BatchQuery, MessageQuery, PublishResult},
        },
        routes::Class,
    },
    error::{Code, Error, Result, quoted},
    gateway::{PublishOptions, RequestContext},
    json::json_object,
    message::{Draft, Headers, Value, cloudevents, duration::HumanDuration, headers_from_json},
    publish::PublishOutcome,
};

/// A batch takes all but the first, and a request all but the last.
pub const HEADERS: &[Header] = &[
    Header { name: "Content-Encoding", description: "Kept with the message, which is not decoded.", example: "gzip" },
    Header {
        name: "Consign-Group",
        description: "The same as the option `group`. In a batch, the group of each message that has none.",
        example: "order-17",
    },
    Header {
        name: "Idempotency-Key",
        description: "The same key again publishes nothing, and gives the first `id` with `duplicate`. It has at most \
                      255 bytes. In a batch, a message with no key of its own gets `KEY#POSITION`, counting from 0.",
        example: "order-17",
    },
    Header {
        name: "Consign-Headers",
        description: "The message's own headers, as a JSON object. Request headers that start with `ce-` are added to \
                      them, under the names that the setting `cloudevents.header_prefix` gives.",
        example: r#"{"tenant": "a"}"#,
    },
    Header {
        name: "traceparent",
        description: "W3C trace context, which is copied into the message's headers.",
        example: "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01",
    },
    Header { name: "tracestate", description: "Copied along with `traceparent`.", example: "vendor=value" },
    Header {
        name: "Prefer",
        description: "With `respond-async` the answer is 202, as soon as the journal has the messages. A routing \
                      mistake then parks them.",
        example: "respond-async",
    },
];

const ERRORS: &[Code] = &[
    Code::QueueNotFound,
    Code::ExchangeNotFound,
    Code::Unroutable,
    Code::IdempotencyConflict,
    Code::MessageExpired,
    Code::MessageCancelled,
    Code::OutcomeUnknown,
    Code::BrokerRefused,
    Code::PeerUnavailable,
    Code::JournalFull,
    Code::ConfirmTimeout,
];

pub type Single = Input<MESSAGE, MessageQuery>;
type Outcome = Result<Reply<PublishResult<'static>, PublishResult<'static>>>;

pub fn operations() -> Vec<Operation> {
    let one = |operation: Operation| {
        operation
            .class(Class::Interruptible)
            .headers(HEADERS)
            .success(201, "The broker has confirmed it.")
            .success(202, "The gateway has it on disk, and will send it.")
            .errors(ERRORS)
    };
    vec![
        one(Operation::new("POST /v1/queues/{queue}/messages", "publishToQueue", to_queue)).summary(
            "Publish a message to a queue",
            "It is synced to the journal and sent, and the answer waits for the broker's confirm.",
        ),
        one(Operation::new("POST /v1/exchanges/{exchange}/messages", "publishToExchange", to_exchange)).summary(
            "Publish a message to an exchange",
            "It is synced to the journal and sent, and the answer waits for the broker's confirm. A message that \
             reaches no queue is refused, unless that is a broadcast exchange.",
        ),
        Operation::new("POST /v1/publish", "publishBatch", batch)
            .class(Class::Interruptible)
            .summary(
                "Publish many messages",
                "If one is invalid, none is accepted. Otherwise each has its own outcome in `results`, even when the \
                 answer is an error. After a partial failure, send the whole batch again with the same keys.",
            )
            .headers(&HEADERS[1..])
            .success(201, "The broker has confirmed them all.")
            .success(202, "All are accepted, and the gateway will send those that are pending.")
            .errors(ERRORS),
    ]
}

fn to_queue(context: RequestContext, input: Single) -> impl Future<Output = Outcome> {
    single(context, input, |queue| Draft { queue, ..Draft::default() })
}

fn to_exchange(context: RequestContext, input: Single) -> impl Future<Output = Outcome> {
    single(context, input, |exchange| Draft { exchange, ..Draft::default() })
}

/// The request is dropped before the wait, so that a caller who waits keeps little in memory.
fn single(context: RequestContext, input: Single, to: fn(String) -> Draft) -> impl Future<Output = Outcome> {
    let publishing = read_single(&context, input, to).map(|(draft, options)| context.publish(draft, &options));
    async move {
        let outcome = publishing?.await?.one().await;
        let answer = PublishResult { error: None, ..PublishResult::from(&outcome) };
        match &outcome.error {
            Some(error) if outcome.accepted.is_none() => Err(error.clone()),
            Some(error) => Ok(Reply::problem(error, error.retryable, answer)),
            None => Ok(with_preference(Reply::new(success(std::slice::from_ref(&outcome)), &answer))),
        }
    }
}

pub fn read_single(
    context: &RequestContext,
    input: Single,
    to: fn(String) -> Draft,
) -> Result<(Draft, PublishOptions)> {
    let destination = to(input.name()?);
    let mut query = if input.parts.uri.query().is_some() { input.query()? } else { MessageQuery::default() };
    let options = options(&input, std::mem::take(&mut query.broker), query.timeout)?;
    if let header @ Some(_) = group_header(&input)?
        && std::mem::replace(&mut query.group, header.clone()).is_some_and(|group| Some(group) != header)
    {
        return Err(Error::invalid("group: the parameter and the header Consign-Group disagree; give it once"));
    }
    let draft = Draft {
        options: query.take_options(),
        routing_key: query.routing_key,
        content_type: query.content_type.map_or_else(|| input.header("Content-Type").map(String::from), Ok)?,
        content_encoding: input.header("Content-Encoding")?.into(),
        headers: message_headers(context, &input)?,
        body: input.body,
        ..destination
    };
    Ok((draft, options))
}

async fn batch(
    context: RequestContext,
    input: Input<BATCH, BatchQuery, Batch>,
) -> Result<BatchReply<PublishResult<'static>>> {
    let (query, batch) = (input.query()?, input.json()?);
    if query.timeout.zip(batch.timeout).is_some_and(|(one, other)| one != other) {
        return Err(Error::invalid("timeout: the query and the body disagree; give it once"));
    }
    let options = options(&input, query.broker, query.timeout.or(batch.timeout))?;
    let (shared, group) = (message_headers(&context, &input)?, group_header(&input)?);
    drop(input);
    context.check_count("messages", batch.messages.count)?;
    let drafts = batch.messages.items.into_iter().map(|message| {
        let mut draft = message.into_draft(&shared)?;
        draft.options.group = draft.options.group.or_else(|| group.clone());
        Ok(draft)
    });
    let outcomes = context.publish_batch(drafts, &options).await?.all().await;
    let answers = outcomes.iter().map(PublishResult::from).collect();
    Ok(with_preference(Reply::results(success(&outcomes), BatchFailure::of_batch(&outcomes), answers)))
}

fn group_header<const KIND: u8, Q, B>(input: &Input<KIND, Q, B>) -> Result<Option<String>> {
    Ok(Some(input.header("Consign-Group")?.to_owned()).filter(|group| !group.is_empty()))
}

fn options<const KIND: u8, Q, B>(
    input: &Input<KIND, Q, B>,
    broker: String,
    timeout: Option<HumanDuration>,
) -> Result<PublishOptions> {
    let mut keys = values(input.headers(), "idempotency-key").peekable();
    let key = keys.peek().is_some().then(|| header_text("Idempotency-Key", keys)).transpose()?;
    let lists = values(input.headers(), "prefer").filter_map(|value| value.to_str().ok());
    let respond_async =
        lists.flat_map(|list| list.split([',', ';'])).any(|it| it.trim().eq_ignore_ascii_case("respond-async"));
    Ok(PublishOptions {
        broker,
        timeout: timeout.map(Duration::from),
        deadline: None,
        respond_async,
        key: key.map(String::from),
    })
}

fn success(outcomes: &[PublishOutcome]) -> StatusCode {
    if outcomes.iter().any(PublishOutcome::is_with_gateway) { StatusCode::ACCEPTED } else { StatusCode::CREATED }
}

fn with_preference<T, More>(mut reply: Reply<T, More>) -> Reply<T, More> {
    if reply.response.status() == StatusCode::ACCEPTED {
        reply.response.headers_mut().insert("preference-applied", HeaderValue::from_static("respond-async"));
    }
    reply
}

/// The message headers that the request's headers give: trace context, CloudEvents attributes and `Consign-Headers`.
pub fn message_headers<const KIND: u8, Q, B>(context: &RequestContext, input: &Input<KIND, Q, B>) -> Result<Headers> {
    let mut headers = Headers::new();
    for name in input.headers().keys().map(|name| name.as_str()) {
        // There can be thousands of these, so each is looked up in the map.
        let text = || header_text(name, input.headers().get_all(name).iter());
        if name == "traceparent" {
            headers.insert(name.into(), Value::Text(text()?.into()));
        } else if let Some(attribute) = cloudevents::attribute_of(name) {
            let header = context.cloudevents().header_prefix.message_header(attribute, text()?);
            let (name, value) = header.map_err(|error| error.at(quoted(name)))?;
            headers.insert(name, Value::Text(value));
        }
    }
    let states: Vec<&str> = values(input.headers(), "tracestate").filter_map(|it| it.to_str().ok()).collect();
    if !states.is_empty() {
        headers.insert("tracestate".into(), Value::Text(states.join(",")));
    }
    let own = input.header("Consign-Headers")?;
    if !own.is_empty() {
        let fields = json_object("Consign-Headers", own.as_bytes())?;
        headers.extend(headers_from_json(fields).map_err(|error| error.at("Consign-Headers"))?);
    }
    Ok(headers)
}
