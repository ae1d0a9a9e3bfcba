use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    dead::LetterView,
    input::{BodyEncoding, Params},
    messages::StatusView,
    operation::Operation,
    output::Reply,
};
use crate::{
    error::Result,
    gateway::{FindRequest, FoundLease, Place, RequestContext},
    message::duration::HumanDuration,
};

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct FindQuery {
    /// A gateway id, a message id, a correlation id or an idempotency key. A dead letter also matches if each word of
    /// this occurs in its body, reason, ids or headers.
    #[schemars(length(min = 1, max = 1024), example = &"order-17")]
    q: String,
    /// Only this broker, by its name in the config.
    #[serde(default)]
    broker: String,
    /// Only this queue. It can be one that the gateway does not know of.
    queue: Option<String>,
    /// The most of each kind: 100 by default, and up to `limits.batch`.
    #[schemars(range(min = 1))]
    max: Option<u32>,
    /// For how long to search: 30 s by default, and up to 5 minutes.
    timeout: Option<HumanDuration>,
    /// `base64` asks for every body in base64. Otherwise a body that is UTF-8 comes as text.
    body_encoding: Option<BodyEncoding>,
}

/// What a search found, and where it looked.
#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Findings")]
struct FindingsView<'a> {
    /// Those that `q` names come first, and then the newest.
    dead_letters: Vec<FoundLetterView<'a>>,
    /// The open leases.
    leases: Vec<FoundLease>,
    /// The journal's records, newest first, without headers and bodies. `confirmed` says only that the broker took the
    /// message, which may since have been consumed or have died.
    journal: Vec<StatusView<'a>>,
    /// Where it looked, and where it did not.
    places: Vec<Place>,
    /// False if it left out a place that can be searched.
    complete: bool,
    /// True if more matched than are returned.
    truncated: bool,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "FoundDeadLetter")]
struct FoundLetterView<'a> {
    /// The broker's name in the config.
    broker: &'a str,
    /// The queue through whose routes it can be redriven or discarded.
    queue: &'a str,
    /// `id` if `q` is one of its ids, and `text` if the words of `q` occur in it.
    matched_by: &'static str,
    #[serde(flatten)]
    letter: LetterView<'a>,
}

pub fn operations() -> Vec<Operation> {
    vec![Operation::new("GET /v1/find", "findMessages", find)
        .summary(
            "Search for a message",
            "It looks in the journals and the leases of all replicas, and in the dead letters of the queues that the token \
             may inspect. It cannot look at a queue's ready messages.",
        )
        .success(200, "What it found. A place that it could not search is in `places`, and is no error.")]
}

async fn find(context: RequestContext, input: Params<FindQuery>) -> Result<Reply<FindingsView<'static>>> {
    let FindQuery { q, broker, queue, max, timeout, body_encoding } = input.query()?;
    let (max_bytes, timeout) = (context.limits().request.as_u64() as usize, timeout.map(Into::into));
    let findings = context.find_messages(FindRequest { text: q, broker, queue, max, max_bytes, timeout }).await?;
    let complete = findings.is_complete();
    let dead_letters = findings.dead_letters.iter().map(|found| FoundLetterView {
        broker: &found.broker,
        queue: &found.queue,
        matched_by: found.matched_by(),
        letter: LetterView::new(&found.letter, body_encoding),
    });
    Ok(Reply::ok(&FindingsView {
        dead_letters: dead_letters.collect(),
        leases: findings.leases,
        journal: findings.journal.iter().map(|found| StatusView::of(&context, found)).collect(),
        places: findings.places,
        complete,
        truncated: findings.truncated,
    }))
}
