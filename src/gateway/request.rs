//! Publishing a request, and waiting for its reply.

use std::{pin::pin, time::Duration};

use jiff::Timestamp;
use tokio::time::{Instant, timeout, timeout_at};

use super::{PublishOptions, RequestContext};
use crate::{
    components::Backend,
    error::{Code, Error, Result},
    message::{Destination, Draft, Message, QueueName, duration::HumanDuration, until},
    publish::PublishOutcome,
    request::Reply,
};

/// The dispatcher needs this long to refuse a request that has expired in an outage.
const EXPIRY_GRACE: Duration = Duration::from_millis(500);
/// A reply can overtake the confirm. Leaving without that would make the journal keep a record of a pending message.
const CONFIRM_GRACE: Duration = Duration::from_millis(100);

fn check_options(draft: &Draft, options: &PublishOptions) -> Result<()> {
    let given = [
        ("reply_to", draft.options.reply_to.as_ref().is_some_and(|address| !address.is_empty())),
        ("ttl", draft.options.ttl.is_some()),
        ("delay", draft.options.delay.is_some()),
        ("deliver_at", draft.options.deliver_at.is_some()),
        ("respond-async", options.respond_async),
    ];
    match given.into_iter().find(|(_, is_given)| *is_given) {
        Some((option, _)) => Err(Error::invalid(format!(
            "{option}: a request is sent at once, expires at its timeout, and is answered to this call; leave it out"
        ))),
        None if options.timeout.is_some_and(|it| it.is_zero()) => Err(Error::invalid("timeout: give at least 1ms")),
        None => Ok(()),
    }
}

fn queues_of(backend: &Backend, message: &Message) -> Vec<QueueName> {
    match &message.destination {
        Destination::Queue(queue) => vec![queue.clone()],
        Destination::Exchange(exchange) => {
            let headers = Some(&message.properties.headers);
            Vec::from_iter(backend.broker.known().routed_queues(exchange, &message.routing_key, headers))
        }
    }
}

/// Fails if no reply can come. Otherwise it gives what to say if none does.
fn timeout_error(outcome: PublishOutcome) -> Result<Error> {
    let detail = match (outcome.accepted, outcome.error) {
        (Some(accepted), _) if accepted.duplicate => {
            let id = accepted.id;
            return Err(
                Code::RequestRepeated.with(format!("message {id} had this key, so the request was not sent again"))
            );
        }
        (Some(accepted), None) => {
            format!("the broker took the request, message {}, but no reply came in time", accepted.id)
        }
        (Some(_), Some(_)) | (None, Some(Error { code: Code::OutcomeUnknown, .. })) => {
            "neither a confirm of the request nor a reply came in time".into()
        }
        (None, error) => return Err(error.expect("a message that is not accepted has an error")),
    };
    Ok(Code::ReplyTimeout.with(format!("{detail}; a server may have handled it")))
}

impl RequestContext {
    pub async fn request(&self, mut draft: Draft, options: &PublishOptions) -> Result<Reply> {
        check_options(&draft, options)?;
        let deadline = self.deadline(options)?;
        // A request skips its queue's delay.
        draft.options.delay = Some(HumanDuration(Duration::ZERO));
        let (mut messages, backend) = self.accept_single(draft, options)?;
        self.gate().check()?;

        let (message, _) = &mut messages[0];
        // Its caller learns whether it was handled, and no ack is due once it has expired.
        (message.tracking, message.tracked_queues) = Default::default();
        let mut call = backend.replies.begin(self.tenant(), message.properties.correlation_id.take())?;
        let unsent = self.charge_request_memory([&*message].into_iter());
        let address = timeout_at(deadline, call.address()).await.map_err(|_| {
            let detail = "the request was never delivered: the broker was unavailable until its timeout";
            Error { retryable: true, ..Code::MessageExpired.with(detail) }
        })?;
        drop(unsent);
        message.properties.reply_to = Some(address?);
        message.properties.correlation_id = Some(call.correlation_id());
        let waited = until(Timestamp::now(), message.accepted_at);
        message.ttl = Some(waited + deadline.saturating_duration_since(Instant::now()));
        let queues = queues_of(backend, message);

        let confirm_by = options.deadline.map_or(deadline + EXPIRY_GRACE, |given| given.min(deadline + EXPIRY_GRACE));
        let mut publishing = pin!(self.submit(backend.clone(), messages, true, confirm_by).await?.one());
        let outcome = tokio::select! {
            biased;
            outcome = &mut publishing => outcome,
            reply = call.reply() => {
                let _ = timeout(CONFIRM_GRACE, publishing).await;
                return reply;
            }
        };
        let no_reply = timeout_error(outcome)?;
        backend.dead_letters.note_request(&queues);
        timeout_at(deadline, call.reply()).await.unwrap_or(Err(no_reply))
    }
}
