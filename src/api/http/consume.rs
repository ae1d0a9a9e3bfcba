use std::time::Duration;

use axum::http::StatusCode;
use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::{
    BrokerQuery,
    content::MessageView,
    input::{BodyEncoding, Params},
    operation::Operation,
    output::{BatchReply, ItemError, Reply, Results},
};
use crate::{
    api::{BatchFailure, routes::Class},
    consume::{Leased, SettleResult, Settlement},
    error::{Code, Result},
    gateway::{PullRequest, Pulled, RequestContext},
    message::{duration::HumanDuration, time::Rfc3339Time},
};

/// What settling a receipt can fail with.
const SETTLING: &[Code] =
    &[Code::QueueNotFound, Code::LeaseExpired, Code::BrokerRefused, Code::BrokerUnavailable, Code::PeerUnavailable];

type Outcomes = Result<BatchReply<ReceiptView<'static>>>;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "PullRequest")]
struct PullBody {
    /// The most messages to lease: 1 by default, and up to `limits.batch`.
    #[schemars(range(min = 1))]
    max: Option<u32>,
    /// On an ordered queue, the most messages of one group: 1 by default. Handle them in order. When one fails or is
    /// released, those after it go back, and spend no attempt.
    #[schemars(range(min = 1))]
    max_per_group: Option<u32>,
    /// How long to wait if there is none: not at all by default, and up to `limits.wait`.
    wait: Option<HumanDuration>,
    /// How long the leases last; by default the queue's `visibility`.
    visibility: Option<HumanDuration>,
    /// `base64` asks for every body in base64. Otherwise a body that is UTF-8 comes as text.
    body_encoding: Option<BodyEncoding>,
    /// Receipts to ack first. If one fails, nothing is leased. An error from then on has their `results`.
    ack: Option<Vec<String>>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "ReceiptsRequest")]
struct ReceiptsBody {
    /// The `receipt` of each pulled message; up to `limits.batch` of them.
    #[schemars(length(min = 1))]
    receipts: Vec<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "ExtendRequest")]
struct ExtendBody {
    /// The `receipt` of each pulled message; up to `limits.batch` of them.
    #[schemars(length(min = 1))]
    receipts: Vec<String>,
    /// The leases end this long from now; by default the queue's `visibility`.
    visibility: Option<HumanDuration>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "NackRequest")]
struct NackBody {
    /// The `receipt` of each pulled message; up to `limits.batch` of them.
    #[schemars(length(min = 1))]
    receipts: Vec<String>,
    /// The pause before they come again; by default the queue's backoff.
    delay: Option<HumanDuration>,
    /// Why it failed, which a dead letter shows. It is cut to 1,024 bytes.
    reason: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "RejectRequest")]
struct RejectBody {
    /// The `receipt` of each pulled message; up to `limits.batch` of them.
    #[schemars(length(min = 1))]
    receipts: Vec<String>,
    /// Why it failed, which a dead letter shows. It is cut to 1,024 bytes.
    reason: Option<String>,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "PulledMessages")]
struct Messages<'a> {
    /// Empty only if none was available.
    messages: Vec<LeaseView<'a>>,
}

/// A message, and the lease on it.
#[derive(Serialize, JsonSchema)]
#[schemars(rename = "LeasedMessage")]
struct LeaseView<'a> {
    /// Names this lease, for settling or extending it. It is opaque.
    receipt: String,
    /// Unless it is settled or extended by then, the message is delivered again.
    #[schemars(with = "Rfc3339Time")]
    lease_expires_at: Timestamp,
    /// The lease cannot be extended past this.
    #[schemars(with = "Rfc3339Time")]
    lease_extendable_until: Timestamp,
    /// Which attempt this is, counting from 1.
    attempt: u32,
    /// A hint that a consumer may have seen it before. False proves nothing.
    redelivered: bool,
    #[serde(flatten)]
    message: MessageView<'a>,
}

#[skip_serializing_none]
#[derive(Serialize, JsonSchema)]
#[schemars(rename = "ReceiptResult")]
struct ReceiptView<'a> {
    /// As it was given.
    receipt: &'a str,
    /// After an extend, when the lease now ends.
    #[schemars(with = "Option<Rfc3339Time>")]
    lease_expires_at: Option<Timestamp>,
    /// Only if it failed.
    error: Option<ItemError<'a>>,
}

impl<'a> LeaseView<'a> {
    fn new(lease: &'a Leased, encoding: Option<BodyEncoding>) -> Self {
        Self {
            receipt: lease.receipt(),
            lease_expires_at: lease.expires_at,
            lease_extendable_until: lease.extendable_until,
            attempt: lease.message.attempt,
            redelivered: lease.message.redelivered,
            message: MessageView::new(&lease.message, encoding),
        }
    }
}

pub fn operations() -> Vec<Operation> {
    let settling = |operation: Operation| {
        operation.class(Class::Settling).success(200, "It took effect for every receipt.").errors(SETTLING)
    };
    vec![
        Operation::new("POST /v1/queues/{queue}/pull", "pull", pull)
            .class(Class::Interruptible)
            .summary(
                "Lease messages",
                "It returns as soon as it has any. A message is hidden from others until it is settled or its lease \
                 expires. A pull that fails leases nothing.",
            )
            .success(200, "The leased messages.")
            .errors(SETTLING)
            .errors(&[Code::LeaseTooLong, Code::TooManyLeases]),
        settling(Operation::new("POST /v1/queues/{queue}/ack", "ack", ack))
            .summary("Remove leased messages from the queue", "Repeating it succeeds for a minute."),
        settling(Operation::new("POST /v1/queues/{queue}/extend", "extend", extend))
            .summary("Extend leases", "The receipts stay the same. No lease passes its `lease_extendable_until`.")
            .errors(&[Code::LeaseTooLong]),
        settling(Operation::new("POST /v1/queues/{queue}/nack", "nack", nack)).summary(
            "Have leased messages tried again later",
            "It spends an attempt. They come again after the pause, or are dead letters after `max_deliveries`.",
        ),
        settling(Operation::new("POST /v1/queues/{queue}/release", "release", release))
            .summary("Give leased messages back", "They are available again at once, and no attempt is spent."),
        settling(Operation::new("POST /v1/queues/{queue}/reject", "reject", reject))
            .summary("Give up on leased messages", "They are dead letters now, whatever attempts they have left."),
    ]
}

async fn pull(
    context: RequestContext,
    mut input: Params<BrokerQuery, PullBody>,
) -> Result<Reply<Messages<'static>, Results<ReceiptView<'static>>>> {
    let (BrokerQuery { broker }, body) = (input.query()?, input.json()?);
    let request = PullRequest {
        max: body.max,
        max_per_group: body.max_per_group,
        max_bytes: context.limits().request.as_u64() as usize,
        wait: body.wait.map(Duration::from),
        deadline: None,
        visibility: body.visibility.map(Duration::from),
    };
    let ack = body.ack.unwrap_or_default();
    let (failure, results) = match context.pull(&broker, &input.name()?, request, &ack).await? {
        Pulled::Messages(leases) => {
            let messages = leases.iter().map(|lease| LeaseView::new(lease, body.body_encoding)).collect();
            return Ok(Reply::ok(&Messages { messages }));
        }
        Pulled::AckFailed(results) => (failure("ack", &results).expect("one of the acks failed"), results),
        Pulled::OnlyAcked(error) => (BatchFailure { retryable: error.retryable, error }, vec![Ok(None); ack.len()]),
    };
    Ok(Reply::problem(&failure.error, failure.retryable, Results { results: views(&ack, &results) }))
}

async fn ack(context: RequestContext, input: Params<BrokerQuery, ReceiptsBody>) -> Outcomes {
    settle(context, input.json()?.receipts, Settlement::Ack, input).await
}

async fn extend(context: RequestContext, input: Params<BrokerQuery, ExtendBody>) -> Outcomes {
    let ExtendBody { receipts, visibility } = input.json()?;
    settle(context, receipts, Settlement::Extend { visibility: visibility.map(Duration::from) }, input).await
}

async fn nack(context: RequestContext, input: Params<BrokerQuery, NackBody>) -> Outcomes {
    let NackBody { receipts, delay, reason } = input.json()?;
    let how = Settlement::Nack { delay: delay.map(Duration::from), reason: reason.unwrap_or_default() };
    settle(context, receipts, how, input).await
}

async fn release(context: RequestContext, input: Params<BrokerQuery, ReceiptsBody>) -> Outcomes {
    settle(context, input.json()?.receipts, Settlement::Release, input).await
}

async fn reject(context: RequestContext, input: Params<BrokerQuery, RejectBody>) -> Outcomes {
    let RejectBody { receipts, reason } = input.json()?;
    settle(context, receipts, Settlement::Reject { reason: reason.unwrap_or_default() }, input).await
}

async fn settle<B>(
    context: RequestContext,
    receipts: Vec<String>,
    how: Settlement,
    mut input: Params<BrokerQuery, B>,
) -> Outcomes {
    let BrokerQuery { broker } = input.query()?;
    let results = context.settle(&broker, &input.name()?, &receipts, how).await?;
    Ok(Reply::results(StatusCode::OK, failure("receipts", &results), views(&receipts, &results)))
}

fn failure(field: &str, results: &[SettleResult]) -> Option<BatchFailure> {
    BatchFailure::of(field, results.iter().map(|result| result.as_ref().err()))
}

fn views<'a>(receipts: &'a [String], results: &'a [SettleResult]) -> Vec<ReceiptView<'a>> {
    let views = receipts.iter().zip(results).map(|(receipt, result)| ReceiptView {
        receipt,
        lease_expires_at: result.as_ref().ok().copied().flatten(),
        error: result.as_ref().err().map(Into::into),
    });
    views.collect()
}
