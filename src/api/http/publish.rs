use std::time::Duration;

use axum::{
    Extension,
    http::{HeaderValue, StatusCode},
    response::Response,
};
use base64::{
    Engine, alphabet,
    engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig},
};
use bytes::Bytes;
use jiff::Timestamp;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::value::RawValue;
use serde_with::skip_serializing_none;

use super::{
    Shared,
    bounds::{Capped, depth},
    input::{BATCH, BodyEncoding, Input, MESSAGE, json_object},
    output::{self, ItemError},
};
use crate::{
    api::Failure,
    error::{Code, Error, Result},
    gateway::{Client, PublishOptions},
    message::{Draft, Headers, MessageId, Value, duration::Written, headers_from_json, time::WrittenTime},
    publish::Verdict,
};

const MAX_HEADERS_JSON: usize = 1 << 20;
const MAX_JSON_DEPTH: usize = 128;

const BASE64: GeneralPurpose = GeneralPurpose::new(
    &alphabet::STANDARD,
    GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent),
);

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct MessageQuery {
    broker: String,
    timeout: Option<Written>,
    routing_key: String,
    message_id: String,
    correlation_id: String,
    reply_to: String,
    #[serde(rename = "type")]
    kind: String,
    priority: Option<u32>,
    ttl: Option<Written>,
    delay: Option<Written>,
    deliver_at: Option<WrittenTime>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct BatchQuery {
    broker: String,
    timeout: Option<Written>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Batch {
    messages: Capped<BatchMessage>,
    timeout: Option<Written>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a message object")]
struct BatchMessage {
    queue: Option<String>,
    exchange: Option<String>,
    routing_key: Option<String>,
    body: Option<String>,
    body_encoding: Option<BodyEncoding>,
    #[serde(default, deserialize_with = "even_null")]
    json: Option<Box<RawValue>>,
    content_type: Option<String>,
    content_encoding: Option<String>,
    /// Parsed only once its size is known to be sane.
    headers: Option<Box<RawValue>>,
    idempotency_key: Option<String>,
    message_id: Option<String>,
    correlation_id: Option<String>,
    reply_to: Option<String>,
    #[serde(rename = "type")]
    kind: Option<String>,
    priority: Option<u32>,
    ttl: Option<Written>,
    delay: Option<Written>,
    deliver_at: Option<WrittenTime>,
}

#[skip_serializing_none]
#[derive(Serialize)]
struct Answer<'a> {
    id: Option<MessageId>,
    state: &'static str,
    duplicate: Option<bool>,
    deliver_at: Option<Timestamp>,
    error: Option<ItemError<'a>>,
}

fn even_null<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Box<RawValue>>, D::Error> {
    Deserialize::deserialize(deserializer).map(Some)
}

impl<'a> From<&'a Verdict> for Answer<'a> {
    fn from(verdict @ Verdict { kept, error, .. }: &'a Verdict) -> Self {
        Self {
            id: kept.map(|kept| kept.id),
            state: verdict.state(),
            duplicate: kept.and_then(|kept| kept.duplicate.then_some(true)),
            deliver_at: kept.and_then(|kept| kept.deliver_at),
            error: error.as_ref().map(Into::into),
        }
    }
}

pub async fn to_queue(Extension(client): Shared, mut input: Input<MESSAGE>) -> Result<Response> {
    let draft = Draft { queue: input.name().await?, ..Draft::default() };
    single(&client, input, draft).await
}

pub async fn to_exchange(Extension(client): Shared, mut input: Input<MESSAGE>) -> Result<Response> {
    let draft = Draft { exchange: input.name().await?, ..Draft::default() };
    single(&client, input, draft).await
}

async fn single(client: &Client, input: Input<MESSAGE>, destination: Draft) -> Result<Response> {
    let query: MessageQuery = input.query()?;
    let options = options(&input, query.broker, query.timeout)?;
    let draft = Draft {
        routing_key: query.routing_key,
        content_type: input.header("Content-Type")?.into(),
        content_encoding: input.header("Content-Encoding")?.into(),
        message_id: query.message_id,
        correlation_id: query.correlation_id,
        reply_to: query.reply_to,
        kind: query.kind,
        priority: query.priority,
        ttl: query.ttl.map(Duration::from),
        delay: query.delay.map(Duration::from),
        deliver_at: query.deliver_at.map(|time| time.0),
        headers: message_headers(&input)?,
        body: input.body,
        ..destination
    };
    let verdict = client.publish(draft, &options).await?.one().await;
    let answer = Answer { error: None, ..Answer::from(&verdict) };
    match &verdict.error {
        Some(error) if verdict.kept.is_none() => Err(error.clone()),
        Some(error) => Ok(output::problem(error, error.retryable, answer)),
        None => Ok(with_preference(output::json(success(std::slice::from_ref(&verdict)), &answer))),
    }
}

pub async fn batch(Extension(client): Shared, input: Input<BATCH>) -> Result<Response> {
    let (query, batch): (BatchQuery, Batch) = (input.query()?, input.json()?);
    if query.timeout.zip(batch.timeout).is_some_and(|(one, other)| one != other) {
        return Err(Error::invalid("timeout: the query and the body disagree; give it once"));
    }
    let options = options(&input, query.broker, query.timeout.or(batch.timeout))?;
    let shared = message_headers(&input)?;
    drop(input);
    client.check_count("messages", batch.messages.count)?;
    let drafts = batch.messages.items.into_iter().map(|message| message.into_draft(&shared));
    let verdicts = client.publish_batch(drafts, &options).await?.all().await;
    let answers = verdicts.iter().map(Answer::from).collect();
    Ok(with_preference(output::results(success(&verdicts), Failure::of_batch(&verdicts), answers)))
}

fn options<const KIND: u8>(input: &Input<KIND>, broker: String, timeout: Option<Written>) -> Result<PublishOptions> {
    let key = input.headers().contains_key("idempotency-key").then(|| input.header("Idempotency-Key")).transpose()?;
    let lists = input.headers().get_all("prefer").iter().filter_map(|value| value.to_str().ok());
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

fn success(verdicts: &[Verdict]) -> StatusCode {
    if verdicts.iter().any(Verdict::is_with_gateway) { StatusCode::ACCEPTED } else { StatusCode::CREATED }
}

fn with_preference(mut response: Response) -> Response {
    if response.status() == StatusCode::ACCEPTED {
        response.headers_mut().insert("preference-applied", HeaderValue::from_static("respond-async"));
    }
    response
}

/// The message headers that the request's headers give: trace context, CloudEvents attributes and `Consign-Headers`.
fn message_headers<const KIND: u8>(input: &Input<KIND>) -> Result<Headers> {
    let mut headers = Headers::new();
    for name in input.headers().keys().map(|name| name.as_str()) {
        if name == "traceparent" || name.starts_with("ce-") {
            headers.insert(name.into(), Value::Text(input.header(name)?.into()));
        }
    }
    let states: Vec<&str> = input.headers().get_all("tracestate").iter().filter_map(|it| it.to_str().ok()).collect();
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

impl BatchMessage {
    /// `shared` are the request's headers; the message's own take their place.
    fn into_draft(self, shared: &Headers) -> Result<Draft> {
        let default_type = if self.json.is_some() { "application/json" } else { "" };
        let body: Bytes = match (self.body, self.json, self.body_encoding) {
            (Some(text), None, None | Some(BodyEncoding::Utf8)) => text.into(),
            (Some(mut text), None, Some(BodyEncoding::Base64)) => {
                // Many encoders break lines.
                text.retain(|it| !it.is_ascii_whitespace());
                BASE64.decode(text).map_err(|error| Error::invalid(format!("body: it is not base64: {error}")))?.into()
            }
            (None, Some(json), None) if depth(json.get()) > MAX_JSON_DEPTH => {
                return Err(Code::TooLarge
                    .with(format!("json: it is nested over {MAX_JSON_DEPTH} levels deep; send it as body")));
            }
            (None, Some(json), None) => String::from(Box::<str>::from(json)).into(),
            (None, Some(_), Some(_)) => return Err(Error::invalid("body_encoding: it applies to body, not to json")),
            (Some(_), Some(_), _) => return Err(Error::invalid("give body or json, not both")),
            (None, None, _) => return Err(Error::invalid("give body or json; an empty message has \"body\": \"\"")),
        };
        let mut headers = shared.clone();
        match self.headers.as_deref().map(RawValue::get) {
            Some(own) if own.len() > MAX_HEADERS_JSON => {
                return Err(Code::TooLarge.with("headers: they are far above limits.headers"));
            }
            Some(own) => headers
                .extend(headers_from_json(json_object("headers", own.as_bytes())?).map_err(|it| it.at("headers"))?),
            None => {}
        }
        Ok(Draft {
            queue: self.queue.unwrap_or_default(),
            exchange: self.exchange.unwrap_or_default(),
            routing_key: self.routing_key.unwrap_or_default(),
            content_type: self.content_type.unwrap_or_else(|| default_type.into()),
            content_encoding: self.content_encoding.unwrap_or_default(),
            message_id: self.message_id.unwrap_or_default(),
            correlation_id: self.correlation_id.unwrap_or_default(),
            reply_to: self.reply_to.unwrap_or_default(),
            kind: self.kind.unwrap_or_default(),
            idempotency_key: self.idempotency_key,
            priority: self.priority,
            ttl: self.ttl.map(Duration::from),
            delay: self.delay.map(Duration::from),
            deliver_at: self.deliver_at.map(|time| time.0),
            headers,
            body,
        })
    }
}
