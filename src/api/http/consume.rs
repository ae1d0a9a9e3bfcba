use std::time::Duration;

use axum::http::StatusCode;

use super::{
    BrokerQuery,
    input::Params,
    operation::Operation,
    output::{BatchReply, Reply},
};
use crate::{
    api::{
        BatchFailure,
        model::{
            consume::{ExtendBody, LeaseView, Messages, NackBody, PullBody, ReceiptView, ReceiptsBody, RejectBody},
            outcome::Results,
        },
        routes::Class,
    },
    consume::{PullKind, SettleResult, Settlement},
    error::{Code, Result},
    gateway::{PullRequest, Pulled, RequestContext},
};

/// What settling a receipt can fail with.
const SETTLING: &[Code] =
    &[Code::QueueNotFound, Code::LeaseExpired, Code::BrokerRefused, Code::BrokerUnavailable, Code::PeerUnavailable];

type Outcomes = Result<BatchReply<ReceiptView<'static>>>;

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
    input: Params<BrokerQuery, PullBody>,
) -> Result<Reply<Messages<LeaseView<'static>>, Results<ReceiptView<'static>>>> {
    let (BrokerQuery { broker }, body) = (input.query()?, input.json()?);
    let request = PullRequest {
        kind: PullKind::Runs,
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
            let messages: Vec<_> = leases.iter().map(|lease| LeaseView::new(lease, body.body_encoding)).collect();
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
    input: Params<BrokerQuery, B>,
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
        receipt: receipt.into(),
        lease_expires_at: result.as_ref().ok().copied().flatten(),
        error: result.as_ref().err().map(Into::into),
    });
    views.collect()
}
