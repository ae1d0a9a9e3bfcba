use std::time::Duration;

use jiff::Timestamp;
use tokio::time::Instant;

use super::{Gateway, at_most};
use crate::{
    error::Result,
    message::{Draft, Message},
    publish::{Submission, Verdict},
};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct PublishOptions {
    pub broker: String,
    pub timeout: Option<Duration>,
    /// When the caller stops listening, if it said. It shortens `timeout`, and stands in for a missing one.
    pub deadline: Option<Instant>,
    pub respond_async: bool,
}

/// Messages on their way, in the order in which the gateway was called.
pub struct Publishing {
    submission: Submission,
    deadline: Instant,
}

impl Publishing {
    pub async fn verdicts(self) -> Result<Vec<Verdict>> {
        self.submission.verdicts(self.deadline).await
    }

    /// For a single message.
    pub async fn verdict(self) -> Verdict {
        self.verdicts().await.map_or_else(Verdict::Refused, |mut verdicts| verdicts.swap_remove(0))
    }
}

impl Gateway {
    pub fn default_timeout(&self) -> Duration {
        DEFAULT_TIMEOUT.min(self.limits.timeout)
    }

    pub fn publish(&self, draft: Draft, options: &PublishOptions) -> Result<Publishing> {
        self.submit(vec![draft.validate(self.limits.message(), Timestamp::now())?], options)
    }

    /// If one message is invalid, none is accepted.
    pub fn publish_batch(
        &self,
        drafts: impl ExactSizeIterator<Item = Result<Draft>>,
        options: &PublishOptions,
    ) -> Result<Publishing> {
        self.check_count("messages", drafts.len())?;
        let now = Timestamp::now();
        let validate = |(index, draft): (usize, Result<Draft>)| {
            let message = draft.and_then(|draft| draft.validate(self.limits.message(), now));
            message.map_err(|error| error.at(format_args!("messages[{index}]")))
        };
        self.submit(drafts.enumerate().map(validate).collect::<Result<_>>()?, options)
    }

    fn submit(&self, messages: Vec<Message>, options: &PublishOptions) -> Result<Publishing> {
        let backend = self.backend(&options.broker)?;
        let timeout = match (options.timeout, options.deadline) {
            (Some(timeout), _) => at_most("timeout", timeout, self.limits.timeout)?,
            (None, Some(_)) => self.limits.timeout,
            (None, None) => self.default_timeout(),
        };
        let deadline = Instant::now() + timeout;
        self.admitting()?;
        Ok(Publishing {
            submission: backend.outbox.submit(messages, !options.respond_async)?,
            deadline: options.deadline.map_or(deadline, |given| given.min(deadline)),
        })
    }
}
