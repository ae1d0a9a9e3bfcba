//! Sends what the end of a persisted lease calls for: a retry, a dead letter, or the message as it was.

use std::time::Duration;

use jiff::Timestamp;

use super::Persisted;
use crate::{
    broker::{Outcome, Outgoing, Tracked},
    cluster::tracking::{Completion, Progress},
    consume::{
        Settlement,
        lease::{record_retries, retry_of},
    },
    error::Result,
    failure::{DeadLetterRoute, Failure, RetryDecision, decide},
    forward::{self, OnFailure},
    journal::Retry,
    message::{FailedAttempt, QueueName},
    telemetry::metrics::METRICS,
};

const WAIT_AFTER_REFUSAL: Duration = Duration::from_secs(1);

/// The message of a lease, from the journal or from the waiting copy.
pub(super) struct LeasedMessage {
    pub queue: QueueName,
    /// For the back of that queue, with no attempt spent.
    pub copy: Outgoing,
    pub attempt: u32,
    pub tracked: Option<Tracked>,
}

impl Persisted {
    /// Without `how`, the lease has expired. If the broker refuses what is sent, the message goes back with no attempt
    /// spent, and the result is false.
    pub(super) async fn send(&self, message: LeasedMessage, how: Option<&Settlement>) -> Result<bool> {
        let counters = METRICS.queue(self.broker.name(), &message.queue);
        // The report goes before the lease's end, because a repeat of a settlement that the journal has makes none.
        let report = |progress| {
            self.log.report_completions(Vec::from_iter(Completion::of(message.tracked, Some(&message.queue), progress)))
        };
        let failure = match how {
            Some(Settlement::Ack | Settlement::Extend { .. }) => {
                counters.acks.inc();
                report(Progress::Consumed).await;
                return Ok(true);
            }
            Some(Settlement::Release) => None,
            Some(Settlement::Nack { delay, reason }) => Some(Failure::Nacked { delay: *delay, reason }),
            Some(Settlement::Reject { reason }) => Some(Failure::Rejected { reason }),
            None => Some(Failure::LeaseExpired),
        };
        let mut retry = None;
        let (next, is_dead) = match failure {
            Some(failure) => match self.after_failure(&message, failure, &mut retry) {
                Some(next) => next,
                None => return Ok(true),
            },
            None => (Some(message.copy.clone()), false),
        };
        let sent = async {
            let send = |copy| forward::send(self.broker.clone(), copy, OnFailure::RetryOrWait);
            let outcome = match next {
                Some(next) => Some(send(next).await),
                None => None,
            };
            if let Some(outcome) = outcome.filter(|it| !matches!(it, Outcome::Refused(_) | Outcome::Faulted(_))) {
                return outcome.into_result().map(|()| true);
            }
            // From a wait queue, it becomes a dead letter of consign.due if its own queue is gone.
            let now = Timestamp::now();
            send(message.copy.clone().not_before(now, now).waiting(WAIT_AFTER_REFUSAL))
                .await
                .into_result()
                .map(|()| false)
        };
        let is_as_asked = self.broker.while_publishing(sent).await?;
        counters.expiries.inc_by(how.is_none().into());
        if is_as_asked && failure.is_some() {
            if is_dead { &counters.dead_letters } else { &counters.retries }.inc();
        }
        if let Some(retry) = retry.filter(|_| is_as_asked) {
            let current = self.broker.known().epoch(&message.queue).number();
            // A copy from an earlier epoch has not been sent.
            if message.copy.epoch().is_none_or(|epoch| !self.broker.is_over(epoch)) {
                record_retries(self.log.clone(), vec![retry], current).await;
            }
        }
        if is_as_asked && is_dead {
            report(Progress::Dead).await;
        }
        Ok(is_as_asked)
    }

    /// The retry or the dead letter, and whether it is the latter. There is no dead letter if it has no queue to go to.
    /// It sets `retry` if the message is to wait. `None` if the message is dropped.
    fn after_failure(
        &self,
        LeasedMessage { queue, copy, attempt, .. }: &LeasedMessage,
        failure: Failure,
        retry: &mut Option<Retry>,
    ) -> Option<(Option<Outgoing>, bool)> {
        let (copy, attempt, now) = (copy.clone(), *attempt, Timestamp::now());
        let policy = self.broker.policy(queue);
        Some(match decide(failure, attempt, copy.expires_at(), copy.is_request(), queue, &policy, now) {
            RetryDecision::Drop => return None,
            RetryDecision::Retry { due } => {
                let delivery = copy.as_delivery();
                let failures = FailedAttempt::new(attempt, now, failure.reason()).after(delivery.failures());
                let copy = copy.with_failed_attempts(attempt).with_failures(&failures);
                *retry = (due > now).then(|| retry_of(&delivery, queue, attempt, due, failures)).flatten();
                (Some(copy.not_before(due, now)), false)
            }
            RetryDecision::Dead(death, DeadLetterRoute::CopyTo(target)) => (Some(copy.dead(target, &death)), true),
            RetryDecision::Dead(_, DeadLetterRoute::Broker) => (Some(copy.marked_rejected()), true),
            RetryDecision::Dead(_, DeadLetterRoute::None) => (None, true),
        })
    }
}
