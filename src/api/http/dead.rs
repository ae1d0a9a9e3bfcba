use axum::{Extension, http::StatusCode, response::Response};
use jiff::Timestamp;
use serde::Serialize;
use serde_with::skip_serializing_none;

use super::{
    BrokerQuery, Shared,
    consume::MessageView,
    filter::filtered,
    input::{BodyEncoding, Input},
    output,
};
use crate::{
    consume::DeadLetter,
    error::Result,
    gateway::{Client, Extent, Paging},
};

filtered!(
    struct ListQuery {
        broker: String,
        max: Option<u32>,
        cursor: String,
        body_encoding: Option<BodyEncoding>,
        id: Option<String>,
        cause: Option<String>,
    }
);

filtered!(
    struct RemoveBody {
        all: Option<bool>,
        max: Option<u32>,
        ids: Option<Vec<String>>,
        cause: Option<String>,
    }
);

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

impl<'a> LetterView<'a> {
    fn new(DeadLetter { message, death }: &'a DeadLetter, encoding: Option<BodyEncoding>) -> Self {
        let death = DeathView { reason: &death.reason, cause: &death.cause, attempts: death.attempts, at: death.at };
        Self { message: MessageView::new(message, encoding), death }
    }
}

pub async fn list(Extension(client): Shared, mut input: Input) -> Result<Response> {
    let query: ListQuery = input.query()?;
    let selection = query.selection(query.id.clone().map(|id| vec![id]));
    let ListQuery { broker, max, cursor, body_encoding, cause, .. } = query;
    let paging = Paging { max, max_bytes: client.limits().request.as_u64() as usize, cursor: &cursor };
    let page = client.dead_letters(&broker, &input.name().await?, (selection, cause), paging).await?;
    let messages = page.letters.iter().map(|letter| LetterView::new(letter, body_encoding)).collect();
    let view =
        PageView { messages, next: page.next.map(|next| next.to_string()), truncated: page.truncated.then_some(true) };
    Ok(output::json(StatusCode::OK, &view))
}

pub async fn redrive(Extension(client): Shared, input: Input) -> Result<Response> {
    remove(&client, input, true).await
}

pub async fn discard(Extension(client): Shared, input: Input) -> Result<Response> {
    remove(&client, input, false).await
}

async fn remove(client: &Client, mut input: Input, redrive: bool) -> Result<Response> {
    let BrokerQuery { broker } = input.query()?;
    let body: RemoveBody = input.json()?;
    let extent = Extent { all: body.all.unwrap_or_default(), max: body.max };
    let which = (body.selection(body.ids.clone()), body.cause);
    let removal = client.remove_dead_letters(&broker, &input.name().await?, which, extent, redrive).await?;
    let count = Count { count: removal.count, truncated: removal.truncated.then_some(true) };
    Ok(match &removal.error {
        Some(error) => output::problem(error, error.retryable, count),
        None => output::json(StatusCode::OK, &count),
    })
}
