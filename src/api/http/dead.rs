use jiff::Timestamp;
use schemars::JsonSchema;
use serde::Serialize;
use serde_with::skip_serializing_none;

use super::{
    BrokerQuery,
    content::MessageView,
    filter::filtered,
    input::{BodyEncoding, Params},
    operation::Operation,
    output::Reply,
};
use crate::{
    dead_letters::{DeadFilter, DeadLetter},
    error::{Code, Result},
    gateway::{BulkLimit, DeadPaging, Paging, RequestContext},
    message::time::Rfc3339Time,
};

filtered!(
    struct ListQuery {
        /// The broker's name in the config; `default` if it is left out.
        broker: String,
        /// The most in one page: 100 by default, and up to `limits.batch`.
        #[schemars(range(min = 1))]
        max: Option<u32>,
        /// The `next` of the page before.
        cursor: String,
        /// The `previous` of the page after.
        before: String,
        /// Which deaths come first; `oldest` if it is left out.
        #[schemars(extend("enum" = ["oldest", "newest"]))]
        order: Option<String>,
        /// `base64` asks for every body in base64. Otherwise a body that is UTF-8 comes as text.
        body_encoding: Option<BodyEncoding>,
        /// Only the one with this `id`.
        id: Option<String>,
        /// Only those with this `death.cause`.
        cause: Option<String>,
        /// Only those with this `death.reason`, or with this entry of a page's `reasons`.
        reason: Option<String>,
        /// Only those in which each of these words occurs, in the body, the reason, an id or a header. Letter case is ignored.
        text: Option<String>,
    }
);

filtered!(
    /// Give `ids`, filters, a `snapshot` or `all`. A dead letter must pass all that are given.
    #[schemars(rename = "DeadLetterSelection")]
    struct RemoveBody {
        /// True for every dead letter. It cannot go with `ids` or a filter.
        all: Option<bool>,
        /// Only those that the listing with this `snapshot` counted in its `total`.
        snapshot: Option<String>,
        /// The most to act on.
        #[schemars(range(min = 1))]
        max: Option<u32>,
        /// Only those with one of these ids.
        #[schemars(length(min = 1))]
        ids: Option<Vec<String>>,
        /// Only the letters with these `position`s. Unlike an id, a position is not shared by the repeats of a message.
        #[schemars(length(min = 1))]
        positions: Option<Vec<String>>,
        /// Only those with this `death.cause`.
        cause: Option<String>,
        /// Only those with this `death.reason`, or with this entry of a page's `reasons`.
        reason: Option<String>,
        /// Only those in which each of these words occurs, in the body, the reason, an id or a header. Letter case is ignored.
        text: Option<String>,
    }
);

#[skip_serializing_none]
#[derive(Serialize, JsonSchema)]
#[schemars(rename = "DeadLetterPage")]
struct PageView<'a> {
    /// By time of death.
    messages: Vec<LetterView<'a>>,
    /// The `cursor` of the following page. The last has none.
    next: Option<String>,
    /// The `before` of the preceding page. The first has none.
    previous: Option<String>,
    /// How many are on earlier pages.
    offset: usize,
    /// How many pass the filters, on all pages. With `truncated` there may be more.
    total: usize,
    /// The 50 commonest reasons among those, commonest first.
    reasons: Vec<ReasonCount<'a>>,
    /// Limits a redrive or a discard to the letters that `total` counts.
    snapshot: String,
    /// True if it stopped, after 1,000,000 messages or 5 minutes, before the end of the queue.
    truncated: Option<bool>,
}

#[derive(Serialize, JsonSchema)]
struct ReasonCount<'a> {
    /// A reason, with `*` for each word that has a digit. The filter `reason` takes it.
    reason: &'a str,
    /// How many dead letters have it.
    count: usize,
}

/// A message that has been given up on.
#[derive(Serialize, JsonSchema)]
#[schemars(rename = "DeadLetter")]
pub struct LetterView<'a> {
    #[serde(flatten)]
    message: MessageView<'a>,
    death: DeathView<'a>,
    /// Names this one letter in a redrive or a discard.
    position: String,
}

/// Why and when a message became a dead letter.
#[skip_serializing_none]
#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Death")]
struct DeathView<'a> {
    /// The consumer's words if it gave any, and otherwise the cause.
    reason: &'a str,
    /// `rejected`, `max-deliveries`, `lease-expired`, `expired`, `undeliverable`, or the broker's own word.
    cause: &'a str,
    /// How many attempts it had.
    attempts: u32,
    /// When it died. It is left out if the letter has no record of that.
    #[schemars(with = "Option<Rfc3339Time>")]
    at: Option<Timestamp>,
    /// The queue that it died in, and that a redrive sends it to.
    queue: &'a str,
}

#[skip_serializing_none]
#[derive(Serialize, JsonSchema)]
struct Removal {
    /// How many dead letters were redriven or discarded.
    count: usize,
    /// In an error: how many were not taken by their queue, and are still dead letters.
    failed: Option<usize>,
    /// In an error: true if more than `count` may have been redriven, and another redrive may repeat some.
    may_repeat: Option<bool>,
    /// True if it stopped, after 1,000,000 messages or 5 minutes, before the end of the queue.
    truncated: Option<bool>,
}

impl<'a> LetterView<'a> {
    pub fn new(DeadLetter { message, death, position, .. }: &'a DeadLetter, encoding: Option<BodyEncoding>) -> Self {
        let queue = death.queue.as_deref().unwrap_or_default();
        let death =
            DeathView { reason: &death.reason, cause: &death.cause, attempts: death.attempts, at: death.time(), queue };
        Self { message: MessageView::new(message, encoding), death, position: position.to_string() }
    }
}

pub fn operations() -> Vec<Operation> {
    let errors = &[Code::QueueNotFound, Code::TopologyConflict, Code::BrokerUnavailable];
    vec![
        Operation::new("GET /v1/queues/{queue}/dead", "listDeadLetters", list)
            .summary("List a queue's dead letters", "Each request reads the whole dead-letter queue.")
            .success(200, "One page of those that pass every filter.")
            .errors(errors),
        Operation::new("POST /v1/queues/{queue}/dead/redrive", "redriveDeadLetters", redrive)
            .summary(
                "Put dead letters back in their queue",
                "They have no attempts and no `ttl`. If it stops early, the error has the `count` so far.",
            )
            .success(200, "How many were redriven.")
            .errors(errors)
            .errors(&[Code::SnapshotOutdated, Code::BrokerRefused]),
        Operation::new("POST /v1/queues/{queue}/dead/discard", "discardDeadLetters", discard)
            .summary("Delete dead letters", "If it stops early, the error has the `count` so far.")
            .success(200, "How many were discarded.")
            .errors(errors)
            .errors(&[Code::SnapshotOutdated]),
    ]
}

async fn list(context: RequestContext, mut input: Params<ListQuery>) -> Result<Reply<PageView<'static>>> {
    let query = input.query()?;
    let common = query.filter(query.id.clone().map(|id| vec![id]));
    let ListQuery { broker, max, cursor, before, order, body_encoding, cause, reason, text, .. } = query;
    let which = DeadFilter::new(common, cause, reason, text, None)?;
    let paging = Paging { max, max_bytes: context.limits().request.as_u64() as usize, cursor: &cursor };
    let more = DeadPaging { order: order.as_deref().unwrap_or_default(), before: &before };
    let (page, snapshot) = context.dead_letters(&broker, &input.name()?, which, paging, more).await?;
    let messages = page.letters.iter().map(|letter| LetterView::new(letter, body_encoding)).collect();
    let view = PageView {
        messages,
        next: page.next.map(|next| next.to_string()),
        previous: page.previous.map(|previous| previous.to_string()),
        offset: page.offset,
        total: page.total,
        snapshot,
        reasons: page.reasons.iter().map(|(reason, count)| ReasonCount { reason, count: *count }).collect(),
        truncated: page.truncated.then_some(true),
    };
    Ok(Reply::ok(&view))
}

async fn redrive(context: RequestContext, input: Params<BrokerQuery, RemoveBody>) -> Result<Reply<Removal, Removal>> {
    remove(&context, input, true).await
}

async fn discard(context: RequestContext, input: Params<BrokerQuery, RemoveBody>) -> Result<Reply<Removal, Removal>> {
    remove(&context, input, false).await
}

async fn remove(
    context: &RequestContext,
    mut input: Params<BrokerQuery, RemoveBody>,
    redrive: bool,
) -> Result<Reply<Removal, Removal>> {
    let BrokerQuery { broker } = input.query()?;
    let body = input.json()?;
    let extent = BulkLimit { all: body.all.unwrap_or_default(), max: body.max };
    let common = body.filter(body.ids.clone());
    let RemoveBody { cause, reason, text, positions, snapshot, .. } = body;
    let which = DeadFilter::new(common, cause, reason, text, positions)?;
    let removal =
        context.remove_dead_letters(&broker, &input.name()?, which, snapshot.as_deref(), extent, redrive).await?;
    let count = Removal {
        count: removal.count,
        failed: Some(removal.failed).filter(|failed| *failed > 0),
        may_repeat: removal.may_repeat.then_some(true),
        truncated: removal.truncated.then_some(true),
    };
    Ok(match &removal.error {
        Some(error) => Reply::problem(error, error.retryable, count),
        None => Reply::ok(&count),
    })
}
