//! Replying to a leased message, and then acking it.
//!
//! A reply to a named queue is an ordinary publish. One to a caller's temporary address is of no use after a crash, so it
//! skips the journal. The lease stays open until the reply is sent, so a failure brings the request back.

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{PublishOptions, RequestContext, queue_name};
use crate::{
    access::Target,
    broker::{Outcome, Outgoing},
    cluster::{PROMPT, call},
    components::Backend,
    config::Right,
    consume::{LeasedRequest, Receipt, Settlement, lease_ended_error},
    error::{Code, Error, Result},
    forward::{self, OnFailure},
    message::{Destination, Draft, MessageId, QueueName, ShortText},
};

/// What became of a reply.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[schemars(inline, with = "String")]
pub enum ReplyState {
    Confirmed,
    Pending,
    Sent,
    Dropped,
    Repeated,
}

impl ReplyState {
    pub fn name(self) -> &'static str {
        match self {
            Self::Confirmed => "confirmed",
            Self::Pending => "pending",
            Self::Sent => "sent",
            Self::Dropped => "dropped",
            Self::Repeated => "repeated",
        }
    }
}

call! { GetLeasedRequest { broker: String, queue: String, receipt: String } -> LeasedRequest, Control, |_| 5 * PROMPT }

impl RequestContext {
    /// `draft` has the reply's content, and no destination.
    pub async fn reply(&self, broker: &str, queue: &str, receipt: String, draft: Draft) -> Result<ReplyState> {
        let name = self.broker_name(broker).and_then(|_| queue_name(queue))?;
        let backend = self.require(Right::Consume, broker, Target::Queue(&name))?;
        let LeasedRequest::Open { reply_to, correlation_id } = self.find_request(broker, queue, &receipt).await? else {
            backend.replies.count_dropped();
            return Ok(ReplyState::Repeated);
        };
        let reply_to = reply_to.filter(|address| !address.is_empty());
        let reply_to = reply_to.ok_or_else(|| Error::invalid("the message has no reply_to; ack it instead"))?;
        let state = self.reply_to(backend, &reply_to, correlation_id, draft).await?;
        let acked = self.end_leases(backend, &name, &[receipt], Settlement::Ack).await.swap_remove(0);
        acked.map(|_| state).map_err(|error| error.at("the reply was sent, but the ack failed"))
    }

    /// Sends the reply to a message of `backend` that the caller has leased.
    pub async fn reply_to(
        &self,
        backend: &Backend,
        address: &ShortText,
        correlation_id: Option<ShortText>,
        draft: Draft,
    ) -> Result<ReplyState> {
        let state = match QueueName::temporary_address(address) {
            Some(address) => self.send_reply(backend, address, correlation_id, draft).await?,
            None => self.publish_reply(backend, address, correlation_id, draft).await?,
        };
        if state == ReplyState::Dropped {
            backend.replies.count_dropped();
        }
        Ok(state)
    }

    /// As with a settle, the holder comes first, and the record of a persisted lease stands in for it.
    pub(super) async fn find_request(&self, broker: &str, queue: &str, receipt: &str) -> Result<LeasedRequest> {
        let name = queue_name(queue)?;
        let backend = self.require(Right::Consume, broker, Target::Queue(&name))?;
        let (receipt, replica) = Receipt::parse(receipt, self.tenant()).map_err(|error| error.at("receipt"))?;
        let Some(holder) = self.other_replica(replica) else {
            return backend.consumers.leased_request(&name, receipt).await?.ok_or_else(lease_ended_error);
        };
        let call = GetLeasedRequest { broker: broker.into(), queue: queue.into(), receipt: receipt.to_string() };
        match self.call_holder(&holder, &call).await {
            Err(error @ Error { code: Code::PeerUnavailable | Code::ShuttingDown, .. }) => {
                let persisted = backend.consumers.persisted().leased_request(&name, receipt).await?;
                persisted.ok_or_else(|| if self.is_gone(&holder) { lease_ended_error() } else { error })
            }
            answer => answer,
        }
    }

    async fn send_reply(
        &self,
        backend: &Backend,
        address: QueueName,
        correlation_id: Option<ShortText>,
        draft: Draft,
    ) -> Result<ReplyState> {
        let broker = backend.broker.clone();
        let is_direct = address.is_direct_reply_to();
        let now = Timestamp::now();
        let mut message = draft.validate_for(Destination::Queue(address), self.limits().message(), now)?;
        message.properties.correlation_id = correlation_id;
        let permit = self.quotas().in_flight.take(self.tenant(), message.weight() as u64)?;
        let outgoing = Outgoing::new(MessageId::new(now), &message, MessageId::MIN);
        // The permit stays with the message if the caller hangs up.
        let sending = tokio::spawn(async move {
            let _permit = permit;
            let send = async {
                if is_direct {
                    let may_arrive = broker.send_direct_reply(outgoing).await?;
                    return Ok(if may_arrive { ReplyState::Sent } else { ReplyState::Dropped });
                }
                match forward::send(broker.clone(), outgoing, OnFailure::Report).await {
                    Outcome::Refused(Error { code: Code::QueueNotFound, .. }) => Ok(ReplyState::Dropped),
                    outcome => outcome.into_result().map(|()| ReplyState::Confirmed),
                }
            };
            broker.while_publishing(send).await
        });
        sending.await.map_err(|_| Error::shutting_down())?
    }

    async fn publish_reply(
        &self,
        backend: &Backend,
        reply_to: &str,
        correlation_id: Option<ShortText>,
        mut draft: Draft,
    ) -> Result<ReplyState> {
        let queue = QueueName::new(reply_to).map_err(|error| error.at("the message's reply_to"))?;
        // The journal takes no more messages, but the request has been handled and should not be again.
        if self.gate().check().is_err() {
            self.require(Right::Publish, backend.broker.name(), Target::Queue(&queue))?;
            return self.send_reply(backend, queue, correlation_id, draft).await;
        }
        draft.queue = reply_to.into();
        draft.options.correlation_id = correlation_id.as_deref().map(String::from);
        let options = PublishOptions { broker: backend.broker.name().to_string(), ..PublishOptions::default() };
        let outcome = self.publish(draft, &options).await?.one().await;
        let is_expected_back = || backend.broker.known().queues().get(&queue).is_some_and(|it| !it.expires());
        match outcome.error {
            _ if outcome.is_with_gateway() => Ok(ReplyState::Pending),
            None => Ok(ReplyState::Confirmed),
            Some(Error { code: Code::QueueNotFound, .. }) if !is_expected_back() => Ok(ReplyState::Dropped),
            Some(error) => Err(error),
        }
    }
}
