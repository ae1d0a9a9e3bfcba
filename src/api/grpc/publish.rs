use futures_util::{
    FutureExt, StreamExt,
    future::{BoxFuture, ready},
    stream::{self, BoxStream, FuturesUnordered},
};
use prost::Message as _;
use tokio::{sync::mpsc, time::Instant};
use tonic::{Request, Status, Streaming, metadata::MetadataMap};

use super::{MAX_RESPONSE_BYTES, Reply, Service, deadline, status, unpack};
use crate::{
    api::BatchFailure,
    error::{Error, Result},
    gateway::{InFlightPublish, PublishOptions, RequestContext},
    message::{Draft, Headers, Value},
    proto::{self, v1},
    publish::PublishOutcome,
    when_woken::when_woken,
};

/// Reading pauses while this many of a stream's messages, or bytes, await an outcome or have an unread one.
const STREAM_MESSAGES: usize = 1024;
const STREAM_BYTES: usize = 8 << 20;

/// The request metadata that applies to each message of the call.
pub struct CallMetadata {
    deadline: Option<Instant>,
    trace: Headers,
    key: Option<String>,
}

impl CallMetadata {
    pub fn new(metadata: &MetadataMap) -> Result<Self> {
        let key = metadata.get("idempotency-key").map(|key| key.to_str().map(String::from)).transpose();
        let header = |name: &str| Some((name.into(), Value::Text(metadata.get(name)?.to_str().ok()?.into())));
        Ok(Self {
            deadline: deadline(metadata),
            key: key.map_err(|_| Error::invalid("idempotency-key: metadata must be ASCII; use the field instead"))?,
            trace: ["traceparent", "tracestate"].into_iter().filter_map(header).collect(),
        })
    }

    pub fn draft(&self, message: Option<v1::Message>) -> Result<Draft> {
        let mut draft = Draft::try_from(message.ok_or_else(|| Error::invalid("message: it is missing"))?)?;
        for (name, value) in &self.trace {
            draft.headers.entry(name.clone()).or_insert_with(|| value.clone());
        }
        Ok(draft)
    }

    fn options(
        &self,
        broker: String,
        timeout: Option<prost_types::Duration>,
        respond_async: bool,
    ) -> Result<PublishOptions> {
        Ok(PublishOptions {
            broker,
            timeout: proto::duration("timeout", timeout)?,
            deadline: self.deadline,
            respond_async,
            key: self.key.clone(),
        })
    }
}

fn result(outcome @ PublishOutcome { accepted, error, .. }: &PublishOutcome) -> v1::PublishResult {
    v1::PublishResult {
        id: accepted.map(|accepted| accepted.id.to_string()).unwrap_or_default(),
        state: outcome.state().into(),
        duplicate: accepted.is_some_and(|accepted| accepted.duplicate),
        deliver_at: accepted.and_then(|accepted| accepted.deliver_at).map(proto::timestamp),
        routed: accepted.and_then(|accepted| accepted.routed),
        error: error.as_ref().map(Into::into),
    }
}

#[tonic::async_trait]
impl v1::publish_service_server::PublishService for Service {
    async fn publish(&self, request: Request<v1::PublishRequest>) -> Reply<v1::PublishResponse> {
        let (call, (context, request)) = (CallMetadata::new(request.metadata())?, unpack(request));
        let options = call.options(request.broker, request.timeout, request.respond_async)?;
        let outcome = context.publish(call.draft(request.message)?, &options).await?.one().await;
        let v1::PublishResult { id, state, duplicate, deliver_at, routed, .. } = result(&outcome);
        match outcome.error {
            Some(error) if outcome.accepted.is_none() => Err(error.into()),
            Some(error) => {
                let metadata = [("id", id), ("state", state), ("duplicate", duplicate.to_string())];
                Err(status::with_metadata(&error, metadata.map(|(name, value)| (name.into(), value))))
            }
            None => Ok(v1::PublishResponse { id, state, duplicate, deliver_at, routed }.into()),
        }
    }

    async fn request(&self, request: Request<v1::RequestRequest>) -> Reply<v1::RequestResponse> {
        let call = CallMetadata::new(request.metadata())?;
        let (context, v1::RequestRequest { message, broker, timeout }) = unpack(request);
        let reply = context.request(call.draft(message)?, &call.options(broker, timeout, false)?).await?;
        Ok(v1::RequestResponse { reply: Some(super::consume::received(reply.message)) }.into())
    }

    async fn get_message(&self, request: Request<v1::GetMessageRequest>) -> Reply<v1::GetMessageResponse> {
        let (context, v1::GetMessageRequest { id, broker }) = &unpack(request);
        let mut message = super::messages::message_status(context, context.message(broker, id).await?);
        if message.body.len() > MAX_RESPONSE_BYTES {
            message.body.clear();
        }
        Ok(v1::GetMessageResponse { message: Some(message) }.into())
    }

    async fn publish_batch(&self, request: Request<v1::PublishBatchRequest>) -> Reply<v1::PublishBatchResponse> {
        let (call, (context, request)) = (CallMetadata::new(request.metadata())?, unpack(request));
        let mut options = call.options(request.broker, request.timeout, request.respond_async)?;
        if let key @ Some(_) = Some(request.idempotency_key).filter(|key| !key.is_empty()) {
            if options.key.is_some() && options.key != key {
                return Err(Error::invalid("idempotency_key: the field and the metadata disagree; give it once").into());
            }
            options.key = key;
        }
        let drafts = request.messages.into_iter().map(|message| call.draft(Some(message)));
        let outcomes = context.publish_batch(drafts, &options).await?.all().await;
        let response = v1::PublishBatchResponse { results: outcomes.iter().map(result).collect() };
        let errors = outcomes.iter().map(|it| it.error.as_ref());
        status::all_or_first_failure(BatchFailure::of_batch(&outcomes), errors, ("PublishBatchResponse", response))
    }

    type PublishStreamStream = BoxStream<'static, Result<v1::PublishStreamResponse, Status>>;

    async fn publish_stream(
        &self,
        request: Request<Streaming<v1::PublishStreamRequest>>,
    ) -> Reply<Self::PublishStreamStream> {
        let call = CallMetadata::new(request.metadata())?;
        if call.key.is_some() {
            return Err(
                Error::invalid("idempotency-key: a stream has none; set idempotency_key on each message").into()
            );
        }
        let (answers, mut outbox) = mpsc::channel(STREAM_MESSAGES);
        let (context, requests) = unpack(request);
        tokio::spawn(pipeline(context, call, requests, answers));
        Ok(stream::poll_fn(move |context| outbox.poll_recv(context)).boxed().into())
    }
}

/// Runs a publish stream until its input ends and every outcome is sent. A disconnect cancels no accepted message.
async fn pipeline(
    context: RequestContext,
    call: CallMetadata,
    mut requests: Streaming<v1::PublishStreamRequest>,
    answers: mpsc::Sender<Result<v1::PublishStreamResponse, Status>>,
) {
    let mut pending: FuturesUnordered<BoxFuture<(u64, usize, PublishOutcome)>> = FuturesUnordered::new();
    let mut pending_bytes = 0;
    let mut stopped = std::pin::pin!(when_woken(async {
        tokio::select! { () = context.until_draining() => Error::shutting_down(), error = context.revoked() => error }
    }));
    let mut end: Option<Result<(), Status>> = None;
    while end.is_none() || !pending.is_empty() {
        let room = pending.len() < STREAM_MESSAGES && pending_bytes < STREAM_BYTES;
        tokio::select! {
            biased;
            error = &mut stopped, if end.is_none() => end = Some(Err(error.into())),
            Some((sequence, bytes, outcome)) = pending.next() => {
                pending_bytes -= bytes;
                let v1::PublishResult { id, state, duplicate, error, deliver_at, routed } = result(&outcome);
                let response = v1::PublishStreamResponse { sequence, id, state, duplicate, error, deliver_at, routed };
                if answers.send(Ok(response)).await.is_err() {
                    return;
                }
            }
            request = requests.message(), if room && end.is_none() => match request {
                Ok(Some(request)) => {
                    let (sequence, bytes) = (request.sequence, request.encoded_len());
                    let outcome = match submit(&context, &call, request).await {
                        Ok(publishing) => publishing.one().left_future(),
                        Err(error) => ready(error.into()).right_future(),
                    };
                    pending_bytes += bytes;
                    pending.push(outcome.map(move |outcome| (sequence, bytes, outcome)).boxed());
                }
                Ok(None) => end = Some(Ok(())),
                Err(error) => end = Some(Err(error)),
            },
        }
    }
    if let Some(Err(status)) = end {
        let _ = answers.send(Err(status)).await;
    }
}

async fn submit(
    context: &RequestContext,
    call: &CallMetadata,
    request: v1::PublishStreamRequest,
) -> Result<InFlightPublish> {
    let mut options = call.options(request.broker, request.timeout, request.respond_async)?;
    options.timeout.get_or_insert(context.default_timeout());
    context.publish(call.draft(request.message)?, &options).await
}
