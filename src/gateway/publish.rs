use std::{collections::BTreeMap, time::Duration};

use jiff::Timestamp;
use tokio::time::{Instant, timeout_at};

use super::{Backend, Gateway, at_most};
use crate::{
    error::{Code, Error, Result},
    message::{Destination, Draft, Message},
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
}

/// Messages on their way, in the order in which they were accepted.
pub struct Publishing {
    submission: Option<Submission>,
    deadline: Instant,
    /// For each message, its due time if it is delayed, or why it was not submitted.
    items: Vec<Result<Option<Timestamp>>>,
}

pub struct Published {
    pub verdict: Verdict,
    pub deliver_at: Option<Timestamp>,
}

impl From<Error> for Published {
    fn from(error: Error) -> Self {
        Self { verdict: Verdict::Refused(error), deliver_at: None }
    }
}

impl Publishing {
    pub async fn all(self) -> Result<Vec<Published>> {
        let mut verdicts = match self.submission {
            Some(submission) => submission.verdicts(self.deadline).await?.into_iter(),
            None => Vec::new().into_iter(),
        };
        let mut published = |deliver_at: Option<Timestamp>| {
            let verdict = verdicts.next().expect("one verdict for each message submitted");
            Published { deliver_at: verdict.id().and(deliver_at), verdict }
        };
        Ok(self.items.into_iter().map(|item| item.map_or_else(Published::from, &mut published)).collect())
    }

    /// For a single message.
    pub async fn one(self) -> Published {
        self.all().await.map_or_else(Published::from, |mut all| all.swap_remove(0))
    }
}

impl Gateway {
    pub fn default_timeout(&self) -> Duration {
        DEFAULT_TIMEOUT.min(self.limits.timeout)
    }

    pub async fn publish(&self, draft: Draft, options: &PublishOptions) -> Result<Publishing> {
        self.submit(vec![draft.validate(self.limits.message(), Timestamp::now())?], options).await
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
        let mut messages = Vec::with_capacity(drafts.len());
        for (index, draft) in drafts.enumerate() {
            let message = draft.and_then(|draft| draft.validate(self.limits.message(), now));
            let message = message.map_err(|error| error.at(format_args!("messages[{index}]")))?;
            room = room.checked_sub(message.weight()).ok_or_else(|| {
                Code::TooLarge.with(
                    "messages: with their headers they take over twice limits.request in memory; send fewer at once",
                )
            })?;
            messages.push(message);
        }
        self.submit(messages, options).await
    }

    async fn submit(&self, mut messages: Vec<Message>, options: &PublishOptions) -> Result<Publishing> {
        let backend = self.backend(&options.broker)?;
        let timeout = match (options.timeout, options.deadline) {
            (Some(timeout), _) => at_most("timeout", timeout, self.limits.timeout)?,
            (None, Some(_)) => self.limits.timeout,
            (None, None) => self.default_timeout(),
        };
        let deadline = Instant::now() + timeout;
        let deadline = options.deadline.map_or(deadline, |given| given.min(deadline));

        let missing = backend.missing_destinations(&messages, deadline).await;
        let refusal = |message: &Message| message.deliver_at.and(missing.get(&message.destination));
        let items =
            messages.iter().map(|message| refusal(message).cloned().map_or(Ok(message.deliver_at), Err)).collect();
        messages.retain(|message| refusal(message).is_none());
        self.admitting()?;
        let submission = (!messages.is_empty()).then(|| backend.outbox.submit(messages, !options.respond_async));
        Ok(Publishing { submission: submission.transpose()?, deadline, items })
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
