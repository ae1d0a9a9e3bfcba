use futures_util::{StreamExt, TryStreamExt, stream::BoxStream};
use tonic::{Request, Status};

use super::{MAX_RESPONSE_BYTES, Reply, Service, deadline, nonzero, publish::CallMetadata, status, unpack};
use crate::{
    api::BatchFailure,
    broker::Received,
    consume::{Leased, PullKind, SettleResult, Settlement},
    gateway::{PullRequest, Pulled},
    message::ShortText,
    proto::{self, v1},
};

#[tonic::async_trait]
impl v1::consume_service_server::ConsumeService for Service {
    async fn pull(&self, request: Request<v1::PullRequest>) -> Reply<v1::PullResponse> {
        let (deadline, (context, request)) = (deadline(request.metadata()), unpack(request));
        let pull = PullRequest {
            kind: PullKind::Runs,
            max: nonzero(request.max),
            max_per_group: nonzero(request.max_per_group),
            max_bytes: MAX_RESPONSE_BYTES,
            wait: proto::duration("wait", request.wait)?,
            deadline,
            visibility: proto::duration("visibility", request.visibility)?,
        };
        let leases = match context.pull(&request.broker, &request.queue, pull, &request.ack).await? {
            Pulled::Messages(leases) => leases,
            Pulled::OnlyAcked(error) => return Err(status::with_metadata(&error, [("acked".into(), "true".into())])),
            Pulled::AckFailed(results) => {
                settled("ack", request.ack, &results, "AckResponse", |results| v1::AckResponse { results })?;
                Vec::new()
            }
        };
        Ok(v1::PullResponse { messages: leased(leases) }.into())
    }

    async fn ack(&self, request: Request<v1::AckRequest>) -> Reply<v1::AckResponse> {
        let (context, v1::AckRequest { queue, broker, receipts }) = unpack(request);
        let results = context.settle(&broker, &queue, &receipts, Settlement::Ack).await?;
        settled("receipts", receipts, &results, "AckResponse", |results| v1::AckResponse { results })
    }

    async fn extend(&self, request: Request<v1::ExtendRequest>) -> Reply<v1::ExtendResponse> {
        let (context, v1::ExtendRequest { queue, broker, receipts, visibility }) = unpack(request);
        let how = Settlement::Extend { visibility: proto::duration("visibility", visibility)? };
        let results = context.settle(&broker, &queue, &receipts, how).await?;
        settled("receipts", receipts, &results, "ExtendResponse", |results| v1::ExtendResponse { results })
    }

    async fn nack(&self, request: Request<v1::NackRequest>) -> Reply<v1::NackResponse> {
        let (context, v1::NackRequest { queue, broker, receipts, delay, reason }) = unpack(request);
        let how = Settlement::Nack { delay: proto::duration("delay", delay)?, reason };
        let results = context.settle(&broker, &queue, &receipts, how).await?;
        settled("receipts", receipts, &results, "NackResponse", |results| v1::NackResponse { results })
    }

    async fn release(&self, request: Request<v1::ReleaseRequest>) -> Reply<v1::ReleaseResponse> {
        let (context, v1::ReleaseRequest { queue, broker, receipts }) = unpack(request);
        let results = context.settle(&broker, &queue, &receipts, Settlement::Release).await?;
        settled("receipts", receipts, &results, "ReleaseResponse", |results| v1::ReleaseResponse { results })
    }

    async fn reject(&self, request: Request<v1::RejectRequest>) -> Reply<v1::RejectResponse> {
        let (context, v1::RejectRequest { queue, broker, receipts, reason }) = unpack(request);
        let results = context.settle(&broker, &queue, &receipts, Settlement::Reject { reason }).await?;
        settled("receipts", receipts, &results, "RejectResponse", |results| v1::RejectResponse { results })
    }

    async fn reply(&self, request: Request<v1::ReplyRequest>) -> Reply<v1::ReplyResponse> {
        let call = CallMetadata::new(request.metadata())?;
        let (context, request) = unpack(request);
        let v1::ReplyRequest { body, content_type, content_encoding, headers, message_id, r#type, app_id, .. } =
            request;
        let content = v1::Message {
            body,
            content_type,
            content_encoding,
            headers,
            message_id,
            r#type,
            app_id,
            ..Default::default()
        };
        let state = context.reply(&request.broker, &request.queue, request.receipt, call.draft(Some(content))?).await?;
        Ok(v1::ReplyResponse { state: state.name().into() }.into())
    }

    type ListenStream = BoxStream<'static, Result<v1::ListenResponse, Status>>;

    async fn listen(&self, request: Request<v1::ListenRequest>) -> Reply<Self::ListenStream> {
        let (context, request) = unpack(request);
        Ok(super::listen::responses(context, request).await?.err_into().boxed().into())
    }

    type SubscribeStream = BoxStream<'static, Result<v1::SubscribeResponse, Status>>;

    async fn subscribe(&self, request: Request<v1::SubscribeRequest>) -> Reply<Self::SubscribeStream> {
        let (context, v1::SubscribeRequest { queue, broker, max_outstanding, visibility, max_per_group }) =
            unpack(request);
        let (max, visibility) = (nonzero(max_outstanding), proto::duration("visibility", visibility)?);
        let pull = PullRequest {
            kind: PullKind::Runs,
            max,
            max_per_group: nonzero(max_per_group),
            max_bytes: MAX_RESPONSE_BYTES,
            wait: None,
            deadline: None,
            visibility,
        };
        let batches = context.subscribe(&broker, &queue, pull).await?;
        Ok(batches.map_ok(|leases| v1::SubscribeResponse { messages: leased(leases) }).err_into().boxed().into())
    }
}

fn settled<T: prost::Message>(
    field: &str,
    receipts: Vec<String>,
    results: &[SettleResult],
    type_name: &str,
    response: fn(Vec<v1::ReceiptResult>) -> T,
) -> Reply<T> {
    let items = receipts.into_iter().zip(results).map(|(receipt, result)| v1::ReceiptResult {
        receipt,
        error: result.as_ref().err().map(Into::into),
        lease_expires_at: result.as_ref().ok().copied().flatten().map(proto::timestamp),
    });
    let errors = results.iter().map(|result| result.as_ref().err());
    let failure = BatchFailure::of(field, errors.clone());
    status::all_or_first_failure(failure, errors, (type_name, response(items.collect())))
}

fn leased(leases: Vec<Leased>) -> Vec<v1::LeasedMessage> {
    let convert = |lease: Leased| v1::LeasedMessage {
        receipt: lease.receipt(),
        attempt: lease.message.attempt,
        redelivered: lease.message.redelivered,
        lease_expires_at: Some(proto::timestamp(lease.expires_at)),
        lease_extendable_until: Some(proto::timestamp(lease.extendable_until)),
        ..received(lease.message)
    };
    leases.into_iter().map(convert).collect()
}

/// Converts a delivery, leaving the lease's fields empty.
pub fn received(message: Received) -> v1::LeasedMessage {
    let text = |text: Option<ShortText>| text.as_deref().unwrap_or_default().to_owned();
    let properties = message.properties;
    v1::LeasedMessage {
        id: message.id.unwrap_or_default(),
        body: message.body,
        content_type: text(properties.content_type),
        content_encoding: text(properties.content_encoding),
        headers: proto::fields(&properties.headers),
        message_id: text(properties.message_id),
        correlation_id: text(properties.correlation_id),
        idempotency_key: properties.idempotency_key.unwrap_or_default(),
        reply_to: text(properties.reply_to),
        r#type: text(properties.kind),
        group: text(properties.group),
        priority: properties.priority.map(u32::from),
        app_id: text(properties.app_id),
        user_id: message.user_id.unwrap_or_default(),
        exchange: message.exchange,
        routing_key: message.routing_key,
        published_at: message.published_at.map(proto::timestamp),
        ..Default::default()
    }
}
