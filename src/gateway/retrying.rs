//! Finds the messages that wait for their next attempt. The journal has records of them, except on an ordered queue.

use futures_util::future::join_all;

use super::{RequestContext, context::PartialAccess};
use crate::{
    access::Target,
    broker::if_present,
    cluster::{PROMPT, call},
    components::{Backend, counts::Counts, groups::is_retrying},
    config::Right,
    error::{Error, Result},
    journal::{Attempts, FoundMessage, Progress, Status},
    message::{MessageId, QueueName, passes},
};

call! { FindRetry { broker: String, id: String } -> Option<FoundMessage>, Control, |_| PROMPT }

impl RequestContext {
    /// Shows a confirmed message as retrying if it is.
    pub(super) async fn with_backoff(&self, mut found: FoundMessage) -> Result<FoundMessage> {
        let Status { id, metadata, progress } = &mut found.status;
        let (access, call) = (
            self.require_any(&[Right::Inspect, Right::Publish])?,
            FindRetry { broker: metadata.broker.clone(), id: id.to_string() },
        );
        let mut retry = self.find_retry(access, &call.broker, &call.id).await.unwrap_or_default();
        if retry.is_none() && metadata.group.is_some() {
            retry = self.relay().ask_answering(&call).await.partial().into_iter().flatten().next();
        }
        if let Some(Progress { state, attempts, last_error, failed_at, next_attempt_at, .. }) =
            retry.map(|it| it.status.progress)
        {
            *progress = Progress {
                state,
                attempts,
                last_error,
                failed_at,
                next_attempt_at,
                finished_at: None,
                ..progress.clone()
            };
        }
        Ok(found)
    }

    /// Counts a queue while a window has its retrying messages, if it needs one for that.
    pub(super) async fn count_with_retries(
        &self,
        backend: &Backend,
        queue: &QueueName,
        count: impl Future<Output = Result<Counts>>,
    ) -> Result<Counts> {
        let revealed = self.reveal(backend, queue, is_retrying).await;
        let counts = count.await?;
        let is_missed = revealed.map_or(true, |is_needed| is_needed && counts.window.is_none());
        Ok(Counts { is_incomplete: counts.is_incomplete || is_missed, ..counts })
    }

    async fn reveal(&self, backend: &Backend, queue: &QueueName, is_wanted: fn(&Attempts) -> bool) -> Result<bool> {
        Box::pin(backend.reveal_waiting(&self.relay(), self.gate(), queue, self.limits().window, is_wanted)).await
    }

    /// Call it before looking in the windows, of one queue or of all that the caller may inspect. Returns the brokers
    /// and queues that have no window to look in, and why.
    pub(super) async fn reveal_all(
        &self,
        access: PartialAccess<'_>,
        broker: &Option<String>,
        only: Option<&str>,
        is_wanted: fn(&Attempts) -> bool,
    ) -> Vec<(String, Error)> {
        let mut reveals = Vec::new();
        for backend in access.backends().filter(|it| passes(broker, Some(it.broker.name()))) {
            let known = backend.broker.known();
            let ordered =
                known.queues().keys().filter(|it| known.is_ordered(it) && only.is_none_or(|only| *only == ***it));
            for queue in ordered.filter(|queue| self.may(Right::Inspect, backend, Target::Queue(queue))) {
                let queue = queue.clone();
                reveals.push(async move {
                    let error = if_present(self.reveal(backend, &queue, is_wanted).await).err()?;
                    Some((format!("{queue} of broker {:?}", backend.broker.name()), error))
                });
            }
        }
        join_all(reveals).await.into_iter().flatten().collect()
    }

    /// Those of the ordered queues that this replica owns, and that the caller may inspect.
    pub(super) async fn retries_in_windows(&self, access: PartialAccess<'_>) -> Vec<FoundMessage> {
        let mut found = Vec::new();
        for backend in access.backends() {
            let known = backend.broker.known();
            for queue in backend.consumers.active().iter().filter(|queue| known.is_ordered(queue)) {
                let retries = backend.consumers.retries(queue).await;
                found.extend(retries.iter().map(|it| it.status(backend.broker.name(), access.journal().origin(), 0)));
            }
        }
        found.retain(|status| self.may_access(Right::Inspect, &status.metadata));
        found.into_iter().map(|status| FoundMessage { status, message: None }).collect()
    }

    pub(super) async fn find_retry(
        &self,
        access: PartialAccess<'_>,
        broker: &str,
        id: &str,
    ) -> Result<Option<FoundMessage>> {
        let (broker, id): (_, MessageId) = (self.named_broker(broker)?, id.parse()?);
        let in_windows = self.retries_in_windows(access).await.into_iter().map(|found| found.status);
        let recorded = access.journal().backoffs_of(id).await?.into_iter().filter(|status| self.answers_for(status));
        let is_wanted = |status: &Status| {
            status.message_id() == id
                && passes(&broker, Some(&status.metadata.broker))
                && self.may_access(Right::Inspect, &status.metadata)
        };
        Ok(recorded.chain(in_windows).find(is_wanted).map(|status| FoundMessage { status, message: None }))
    }
}
