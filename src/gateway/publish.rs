use std::{collections::BTreeMap, time::Duration};

use jiff::Timestamp;
use tokio::time::{Instant, timeout_at};

use super::{Backend, Gateway, at_most};
use crate::{
    error::{Code, Error, Result},
    message::{Destination, Draft, Message, idempotency_key},
    publish::{Submission, Verdict},
};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);
/// A broker that takes longer to say whether a destination exists counts as down, and the message is accepted.
const DESTINATION_CHECK: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct PublishOptions {
    pub broker: String,
    pub timeout: Option<Duration>,
    /// When the caller stops listening, if it said. It shortens `timeout`, and stands in for a missing one.
    pub deadline: Option<Instant>,
    pub respond_async: bool,
    /// The request's `Idempotency-Key`.
    pub key: Option<String>,
}

/// Messages on their way, in the order in which they were accepted.
pub struct Publishing {
    submission: Submission,
    deadline: Instant,
}

impl PublishOptions {
    fn key(&self) -> Result<Option<String>> {
        self.key.as_deref().map(idempotency_key).transpose().map_err(|error| error.at("Idempotency-Key"))
    }
}

impl Publishing {
    pub async fn all(self) -> Vec<Verdict> {
        self.submission.verdicts(self.deadline).await
    }

    /// For a single message.
    pub async fn one(self) -> Verdict {
        self.all().await.swap_remove(0)
    }
}

impl Gateway {
    pub fn default_timeout(&self) -> Duration {
        DEFAULT_TIMEOUT.min(self.limits.timeout)
    }

    pub async fn publish(&self, draft: Draft, options: &PublishOptions) -> Result<Publishing> {
        let mut message = draft.validate(self.limits.message(), Timestamp::now())?;
        if let Some(key) = options.key()?
            && *message.properties.idempotency_key.get_or_insert_with(|| key.clone()) != key
        {
            return Err(Error::invalid("idempotency_key: the message and the call have different ones; give it once"));
        }
        self.submit(vec![message], options).await
    }

    /// If one message is invalid, none is accepted.
    pub async fn publish_batch(
        &self,
        drafts: impl ExactSizeIterator<Item = Result<Draft>>,
        options: &PublishOptions,
    ) -> Result<Publishing> {
        self.check_count("messages", drafts.len())?;
        // Headers that a request shares among its messages can make it far larger in memory than on the wire.
        let (now, mut room) = (Timestamp::now(), 2 * self.limits.request.as_u64() as usize + 1024 * drafts.len());
        let (mut messages, key) = (Vec::with_capacity(drafts.len()), options.key()?);
        for (index, draft) in drafts.enumerate() {
            let message = draft.and_then(|draft| draft.validate(self.limits.message(), now));
            let mut message = message.map_err(|error| error.at(format_args!("messages[{index}]")))?;
            room = room.checked_sub(message.weight()).ok_or_else(|| {
                Code::TooLarge.with(
                    "messages: with their headers they take over twice limits.request in memory; send fewer at once",
                )
            })?;
            if let Some(key) = &key {
                message.properties.idempotency_key.get_or_insert_with(|| format!("{key}#{index}"));
            }
            messages.push(message);
        }
        self.submit(messages, options).await
    }

    async fn submit(&self, messages: Vec<Message>, options: &PublishOptions) -> Result<Publishing> {
        let backend = self.backend(&options.broker)?;
        let timeout = match (options.timeout, options.deadline) {
            (Some(timeout), _) => at_most("timeout", timeout, self.limits.timeout)?,
            (None, Some(_)) => self.limits.timeout,
            (None, None) => self.default_timeout(),
        };
        let deadline = Instant::now() + timeout;
        let deadline = options.deadline.map_or(deadline, |given| given.min(deadline));

        let missing = backend.missing_destinations(&messages, deadline).await;
        let prepare = |mut message: Message| {
            if let Destination::Queue(queue) = &message.destination {
                message.tracking = backend.broker.topology().policy(queue).tracking();
            }
            let barred = message.deliver_at.and(missing.get(&message.destination)).cloned();
            (message, barred)
        };
        self.admitting()?;
        let submission = backend.outbox.submit(messages.into_iter().map(prepare).collect(), !options.respond_async)?;
        Ok(Publishing { submission, deadline })
    }
}

impl Backend {
    /// A delayed message is confirmed by a wait queue, which says nothing about its destination.
    async fn missing_destinations(&self, messages: &[Message], deadline: Instant) -> BTreeMap<Destination, Error> {
        let mut delayed: Vec<&Destination> =
            messages.iter().filter_map(|it| it.deliver_at.and(Some(&it.destination))).collect();
        let mut missing = BTreeMap::new();
        if delayed.is_empty() {
            return missing;
        }
        delayed.sort();
        delayed.dedup();
        let check = async {
            for destination in delayed {
                match self.broker.find(destination).await {
                    Err(error) if error.code == Code::BrokerUnavailable => break,
                    Err(error) => drop(missing.insert(destination.clone(), error)),
                    Ok(()) => {}
                }
            }
        };
        let _ = timeout_at(deadline.min(Instant::now() + DESTINATION_CHECK), check).await;
        missing
    }
}
