use axum::{extract::State, http::StatusCode, response::Response};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::{
    BrokerQuery, Shared,
    consume::MessageView,
    input::{BodyEncoding, Input},
    output,
};
use crate::{
    consume::DeadLetter,
    error::Result,
    gateway::{Gateway, Paging, Removing, Selection},
    message::time::WrittenTime,
};

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct ListQuery {
    broker: String,
    max: Option<u32>,
    cursor: String,
    body_encoding: Option<BodyEncoding>,
    id: Option<String>,
    message_id: Option<String>,
    correlation_id: Option<String>,
    cause: Option<String>,
    header: Option<String>,
    header_value: Option<String>,
    since: Option<WrittenTime>,
    until: Option<WrittenTime>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct RemoveBody {
    all: Option<bool>,
    max: Option<u32>,
    ids: Option<Vec<String>>,
    message_id: Option<String>,
    correlation_id: Option<String>,
    cause: Option<String>,
    header: Option<String>,
    header_value: Option<String>,
    since: Option<WrittenTime>,
    until: Option<WrittenTime>,
}

#[skip_serializing_none]
#[derive(Serialize)]
struct PageView<'a> {
    messages: Vec<LetterView<'a>>,
    next: Option<String>,
    truncated: Option<bool>,
}

#[derive(Serialize)]
struct LetterView<'a> {
    #[serde(flatten)]
    message: MessageView<'a>,
    death: DeathView<'a>,
}

#[derive(Serialize)]
struct DeathView<'a> {
    reason: &'a str,
    cause: &'a str,
    attempts: u32,
    at: Timestamp,
}

#[skip_serializing_none]
#[derive(Serialize)]
struct Count {
    count: usize,
    truncated: Option<bool>,
}

fn time(written: Option<WrittenTime>) -> Option<Timestamp> {
    written.map(|written| written.0)
}

impl<'a> LetterView<'a> {
    fn new(DeadLetter { message, death }: &'a DeadLetter, encoding: Option<BodyEncoding>) -> Self {
        let death = DeathView { reason: &death.reason, cause: &death.cause, attempts: death.attempts, at: death.at };
        Self { message: MessageView::new(message, encoding), death }
    }
}

pub async fn list(State(gateway): Shared, mut input: Input) -> Result<Response> {
    let ListQuery {
        broker,
        max,
        cursor,
        body_encoding,
        id,
        message_id,
        correlation_id,
        cause,
        header,
        header_value,
        since,
        until,
    } = input.query()?;
    let (ids, since, until) = (id.map(|id| vec![id]), time(since), time(until));
    let selection = Selection { ids, message_id, correlation_id, cause, header, header_value, since, until };
    let paging = Paging { max, max_bytes: gateway.limits().request.as_u64() as usize, cursor: &cursor };
    let page = gateway.dead_letters(&broker, &input.name().await?, selection, paging).await?;
    let messages = page.letters.iter().map(|letter| LetterView::new(letter, body_encoding)).collect();
    let view =
        PageView { messages, next: page.next.map(|next| next.to_string()), truncated: page.truncated.then_some(true) };
    Ok(output::json(StatusCode::OK, &view))
}

pub async fn redrive(State(gateway): Shared, input: Input) -> Result<Response> {
    remove(&gateway, input, true).await
}

pub async fn discard(State(gateway): Shared, input: Input) -> Result<Response> {
    remove(&gateway, input, false).await
}

async fn remove(gateway: &Gateway, mut input: Input, redrive: bool) -> Result<Response> {
    let BrokerQuery { broker } = input.query()?;
    let RemoveBody { all, max, ids, message_id, correlation_id, cause, header, header_value, since, until } =
        input.json()?;
    let selection = Selection {
        ids,
        message_id,
        correlation_id,
        cause,
        header,
        header_value,
        since: time(since),
        until: time(until),
    };
    let how = Removing { redrive, all: all.unwrap_or_default(), max };
    let removal = gateway.remove_dead_letters(&broker, &input.name().await?, selection, how).await?;
    let count = Count { count: removal.count, truncated: removal.truncated.then_some(true) };
    Ok(match &removal.error {
        Some(error) => output::problem(error, error.code.retryable(), count),
        None => output::json(StatusCode::OK, &count),
    })
}
