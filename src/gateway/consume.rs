use std::time::Duration;

use tokio::time::Instant;

use super::{Backend, Gateway, at_most, queue_name};
use crate::{
    consume::{Action, Leased, Pull, Receipt, Settled, Subscription},
    error::{Error, Result},
    message::{Death, QueueName},
};

const DEFAULT_OUTSTANDING: usize = 10;

pub struct PullRequest {
    pub max: Option<u32>,
    /// What the caller's protocol can take in one answer.
    pub max_bytes: usize,
    pub wait: Option<Duration>,
    /// When the caller stops listening, if it said.
    pub deadline: Option<Instant>,
    pub visibility: Option<Duration>,
}

pub enum Pulled {
    Messages(Vec<Leased>),
    /// One of the acks that came with the pull failed, so nothing was leased.
    AckFailed(Vec<Settled>),
    /// The acks took effect, and then the pull failed.
    OnlyAcked(Error),
}

pub enum Settle {
    Ack,
    Extend { visibility: Option<Duration> },
    Nack { delay: Option<Duration>, reason: String },
    Release,
    Reject { reason: String },
}

impl Gateway {
    pub async fn pull(&self, broker: &str, queue: &str, request: PullRequest, ack: &[String]) -> Result<Pulled> {
        let (backend, queue) = (self.backend(broker)?, queue_name(queue)?);
        let max = request.max.unwrap_or(1) as usize;
        self.check_max(max)?;
        let wait = at_most("wait", request.wait.unwrap_or_default(), self.limits.wait)?;
        let visibility = backend.visibility(&queue, request.visibility)?;
        if !ack.is_empty() {
            self.check_count("ack", ack.len())?;
            let results = backend.settle(&queue, ack, Action::Ack).await;
            if results.iter().any(Result::is_err) {
                return Ok(Pulled::AckFailed(results));
            }
        }
        let wait =
            request.deadline.map_or(wait, |deadline| wait.min(deadline.saturating_duration_since(Instant::now())));
        let pull = Pull { max, max_bytes: request.max_bytes, wait, visibility };
        match backend.consumers.pull(&queue, pull).await {
            Err(error) if !ack.is_empty() => Ok(Pulled::OnlyAcked(error)),
            result => result.map(Pulled::Messages),
        }
    }

    /// One result for each receipt, in order.
    pub async fn settle(&self, broker: &str, queue: &str, receipts: &[String], how: Settle) -> Result<Vec<Settled>> {
        let (backend, queue) = (self.backend(broker)?, queue_name(queue)?);
        self.check_count("receipts", receipts.len())?;
        let action = match how {
            Settle::Ack => Action::Ack,
            Settle::Extend { visibility } => Action::Extend(backend.visibility(&queue, visibility)?),
            Settle::Nack { delay, reason } => {
                let delay = delay.map(|delay| at_most("delay", delay, self.limits.delay)).transpose()?;
                Action::Nack { delay, reason: Death::shorten(&reason).into() }
            }
            Settle::Release => Action::Release,
            Settle::Reject { reason } => Action::Reject { reason: Death::shorten(&reason).into() },
        };
        Ok(backend.settle(&queue, receipts, action).await)
    }

    /// `request.max` is the window. Returns the first leases too.
    pub async fn subscribe(
        &self,
        broker: &str,
        queue: &str,
        request: PullRequest,
    ) -> Result<(Subscription, Vec<Leased>)> {
        let (backend, queue) = (self.backend(broker)?, queue_name(queue)?);
        let window = request.max.map_or(self.limits.leases.min(DEFAULT_OUTSTANDING), |max| max as usize);
        if window > self.limits.leases {
            return Err(Error::invalid(format!(
                "max_outstanding: the limit is {} (limits.leases)",
                self.limits.leases
            )));
        }
        let visibility = backend.visibility(&queue, request.visibility)?;
        let pull = Pull { max: self.limits.batch, max_bytes: request.max_bytes, wait: Duration::ZERO, visibility };
        Subscription::start(backend.consumers.clone(), queue, pull, window).await
    }
}

impl Backend {
    fn visibility(&self, queue: &QueueName, asked: Option<Duration>) -> Result<Duration> {
        match asked {
            None => Ok(self.broker.topology().policy(queue).visibility),
            Some(asked) if asked < Duration::from_millis(1) => {
                Err(Error::invalid("visibility: it must be at least 1ms"))
            }
            Some(asked) => Ok(asked),
        }
    }

    async fn settle(&self, queue: &QueueName, receipts: &[String], action: Action) -> Vec<Settled> {
        let parsed: Vec<Result<Receipt>> = receipts.iter().map(|receipt| receipt.parse()).collect();
        let valid = parsed.iter().flatten().copied().collect();
        let mut results = self.consumers.settle(queue, valid, action).await.into_iter();
        parsed
            .into_iter()
            .map(|receipt| receipt.and_then(|_| results.next().expect("one result for each receipt")))
            .collect()
    }
}
