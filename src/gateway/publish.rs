use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use futures_util::future::BoxFuture;
use jiff::Timestamp;
use tokio::time::{Instant, timeout_at};

use super::{RequestContext, at_most};
use crate::{
    access::{Keys, Target},
    components::Backend,
    config::Right,
    crash,
    error::{Code, Error, Result},
    message::{Destination, Draft, Message, idempotency_key, later, whole_millis},
    publish::{Candidate, PublishOutcome},
    telemetry::traces::Span,
};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);
/// If the broker takes longer to say whether a destination exists, it counts as down and the message is accepted.
const DESTINATION_CHECK_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct PublishOptions {
    pub broker: String,
    pub timeout: Option<Duration>,
    /// The caller's own deadline, if it sent one. It shortens `timeout`, and replaces the default.
    pub deadline: Option<Instant>,
    pub respond_async: bool,
    /// The request's `Idempotency-Key`.
    pub key: Option<String>,
}

/// Submitted messages whose outcomes can be awaited, in the order in which they were accepted.
pub struct InFlightPublish {
    outcomes: BoxFuture<'static, Vec<PublishOutcome>>,
    backend: Arc<Backend>,
    /// One for each message, or none if tracing is off.
    spans: Vec<Span>,
}

/// Where a message spends its queue's delay.
enum QueueDelay {
    InWaitQueues(Duration),
    /// On an ordered queue, because a wait would change the order.
    InWindow(Duration),
}

impl PublishOptions {
    fn key(&self) -> Result<Option<String>> {
        self.key.as_deref().map(idempotency_key).transpose().map_err(|error| error.at("Idempotency-Key"))
    }
}

/// Only its queue's policy can have delayed a message that has a group.
pub(super) fn refuse_delayed_group(message: &Message) -> Option<Error> {
    let detail = "group: the queue has a delay, which changes the order; give delay=0s, or use an ordered queue";
    (message.deliver_at.is_some() && message.properties.group.is_some()).then(|| Error::invalid(detail))
}

pub(super) fn metric_label(outcome: &PublishOutcome) -> &'static str {
    match (&outcome.error, outcome.accepted) {
        (Some(error), _) => error.code.name(),
        (None, Some(accepted)) if accepted.duplicate => "duplicate",
        (None, _) => outcome.state(),
    }
}

impl InFlightPublish {
    pub async fn all(self) -> Vec<PublishOutcome> {
        let outcomes = self.outcomes.await;
        crash::point("ruled");
        for alike in outcomes.chunk_by(|one, other| metric_label(one) == metric_label(other)) {
            self.backend.publishes.count(metric_label(&alike[0]), alike.len() as u64);
        }
        for (span, outcome) in self.spans.into_iter().zip(&outcomes) {
            span.end_send(outcome.accepted.map(|accepted| accepted.id), outcome.error.as_ref());
        }
        outcomes
    }

    /// For a single message.
    pub async fn one(self) -> PublishOutcome {
        self.all().await.swap_remove(0)
    }
}

impl RequestContext {
    pub fn default_timeout(&self) -> Duration {
        DEFAULT_TIMEOUT.min(self.limits().timeout)
    }

    /// The draft is validated at once, which keeps it out of the future. Every request moves and allocates that.
    pub fn publish(
        &self,
        draft: Draft,
        options: &PublishOptions,
    ) -> impl Future<Output = Result<InFlightPublish>> + use<> {
        let accepted = self.accept_single(draft, options).map(|(messages, backend)| (messages, backend.clone()));
        let (context, wait, deadline) = (self.clone(), !options.respond_async, self.deadline(options));
        async move {
            let (messages, backend) = accepted?;
            context.submit(backend, messages, wait, deadline?).await
        }
    }

    pub(super) fn accept_single(
        &self,
        draft: Draft,
        options: &PublishOptions,
    ) -> Result<(Vec<Candidate>, &Arc<Backend>)> {
        self.broker_name(&options.broker)?;
        let (mut message, backend) = self.accept(draft, &options.broker, Timestamp::now())?;
        if let Some(key) = options.key()?
            && *message.properties.idempotency_key.get_or_insert_with(|| key.clone()) != key
        {
            return Err(Error::invalid("idempotency_key: the message and the call have different ones; give it once"));
        }
        Ok((vec![(message, None)], backend))
    }

    /// If one message is invalid, none is accepted.
    pub async fn publish_batch(
        &self,
        drafts: impl ExactSizeIterator<Item = Result<Draft>>,
        options: &PublishOptions,
    ) -> Result<InFlightPublish> {
        self.check_count("messages", drafts.len())?;
        self.broker_name(&options.broker)?;
        // Headers that a request shares among its messages can make it far larger in memory than on the wire.
        let (now, mut room) = (Timestamp::now(), 2 * self.limits().request.as_u64() as usize + 1024 * drafts.len());
        let (mut messages, key, mut authorized) = (Vec::with_capacity(drafts.len()), options.key()?, None);
        for (index, draft) in drafts.enumerate() {
            let accepted = draft.and_then(|draft| self.accept(draft, &options.broker, now));
            let (mut message, backend) = accepted.map_err(|error| error.at(format_args!("messages[{index}]")))?;
            room = room.checked_sub(message.weight()).ok_or_else(|| {
                Code::TooLarge.with(
format!("messages: with their headers they take over twice {} (limits.request) in memory; send fewer at once", self.limits().request),
                )
            })?;
            if let Some(key) = &key {
                message.properties.idempotency_key.get_or_insert_with(|| format!("{key}#{index}"));
            }
            messages.push((message, None));
            authorized = Some(backend);
        }
        let backend = authorized.expect("an empty batch is refused above");
        self.submit(backend.clone(), messages, !options.respond_async, self.deadline(options)?).await
    }

    pub(super) fn accept(&self, draft: Draft, broker: &str, now: Timestamp) -> Result<(Message, &Arc<Backend>)> {
        let has_own_time = draft.options.delay.is_some() || draft.options.deliver_at.is_some();
        let mut message = draft.validate(self.limits().message(), now)?;
        let (backend, queue_delay) = self.authorize_message(&mut message, broker)?;
        match queue_delay {
            // A `ttl` counts from the end of a delay.
            Some(QueueDelay::InWindow(delay)) => message.ttl = message.ttl.map(|ttl| ttl + delay),
            Some(QueueDelay::InWaitQueues(delay)) if !has_own_time => {
                message.deliver_at = Some(whole_millis(later(now, at_most("delay", delay, self.limits().delay)?)));
            }
            _ => {}
        }
        Ok((message, backend))
    }

    /// Checks the grant to publish the message, and sets its owning token and what its queue's policy decides. Also returns
    /// the delay of that queue.
    fn authorize_message(&self, message: &mut Message, broker: &str) -> Result<(&Arc<Backend>, Option<QueueDelay>)> {
        let target = match &message.destination {
            Destination::Queue(queue) => Target::Queue(queue),
            Destination::Exchange(exchange) => Target::Exchange(exchange, Keys::One(&message.routing_key)),
        };
        let backend = self.require(Right::Publish, broker, target)?;
        let mut queue_delay = None;
        match &message.destination {
            Destination::Queue(queue) => {
                let policy = backend.broker.policy(queue);
                message.tracking = policy.tracking();
                queue_delay =
                    policy.delay.map(if policy.is_ordered { QueueDelay::InWindow } else { QueueDelay::InWaitQueues });
            }
            Destination::Exchange(exchange) => {
                message.tracked_queues = backend.broker.known().tracked_queues(exchange, message);
                message.tracking = message.tracked_queues.first().map(|(_, tracking)| *tracking);
            }
        }
        message.owner = self.token().name.clone();
        Ok((backend, queue_delay))
    }

    /// When the caller stops waiting.
    pub(super) fn deadline(&self, options: &PublishOptions) -> Result<Instant> {
        let timeout = match (options.timeout, options.deadline) {
            (Some(timeout), _) => at_most("timeout", timeout, self.limits().timeout)?,
            (None, Some(_)) => self.limits().timeout,
            (None, None) => self.default_timeout(),
        };
        let deadline = Instant::now() + timeout;
        Ok(options.deadline.map_or(deadline, |given| given.min(deadline)))
    }

    pub(super) async fn submit(
        &self,
        backend: Arc<Backend>,
        mut messages: Vec<Candidate>,
        wait: bool,
        deadline: Instant,
    ) -> Result<InFlightPublish> {
        // A duplicate must get its first outcome even at a limit, so these refusals wait for the key lookup.
        let rate_limited = self.charge_rate(messages.len()).err();
        let mut missing = BTreeMap::new();
        if rate_limited.is_none() && messages.iter().any(|(message, _)| message.deliver_at.is_some()) {
            let _permit = self.charge_request_memory(messages.iter().map(|(message, _)| message));
            missing = Box::pin(backend.missing_destinations(&messages, deadline)).await;
        }
        self.gate().check()?;
        crash::point("admitted");
        let spans = messages.iter_mut().filter_map(|(message, _)| Span::sending(message)).collect();
        for (message, refusal) in &mut messages {
            let error = rate_limited.as_ref().or(message.deliver_at.and(missing.get(&message.destination))).cloned();
            *refusal = error.or_else(|| refuse_delayed_group(message));
        }
        let outcomes = self.enqueue(&backend, messages, wait, deadline);
        Ok(InFlightPublish { outcomes, backend, spans })
    }

    pub(super) async fn publish_forwarded(
        &self,
        broker: &str,
        mut messages: Vec<Candidate>,
        wait: bool,
        timeout: Duration,
    ) -> Result<Vec<PublishOutcome>> {
        let (deadline, stopping) = (Instant::now() + timeout.min(self.limits().timeout), self.is_stopping());
        let authorized =
            messages.iter_mut().try_fold(None, |_, (it, _)| self.authorize_message(it, broker).map(Some))?;
        let Some((backend, _)) = authorized else { return Ok(Vec::new()) };
        let mut outcomes = self.enqueue(backend, messages, wait, deadline).await;
        // A closed journal cannot look up keys. It accepted nothing, so the sender may try a fallback.
        for error in outcomes.iter_mut().filter_map(|outcome| outcome.error.as_mut()) {
            if stopping && error.code == Code::OutcomeUnknown {
                *error = Error::shutting_down();
            }
        }
        Ok(outcomes)
    }
}

impl Backend {
    /// Checks the destinations of delayed messages. Their confirm comes from a wait queue, so it would not reveal this.
    async fn missing_destinations(&self, messages: &[Candidate], deadline: Instant) -> BTreeMap<Destination, Error> {
        let delayed: BTreeSet<_> =
            messages.iter().filter_map(|(it, _)| it.deliver_at.and(Some(&it.destination))).collect();
        let mut missing = BTreeMap::new();
        let check = async {
            for destination in delayed {
                match self.broker.find(destination).await {
                    Err(error) if error.code == Code::BrokerUnavailable => break,
                    Err(error) => drop(missing.insert(destination.clone(), error)),
                    Ok(()) => {}
                }
            }
        };
        let _ = timeout_at(deadline.min(Instant::now() + DESTINATION_CHECK_TIMEOUT), check).await;
        missing
    }
}
