//! Finds the messages that wait for their next attempt. The journal has records of them, except on an ordered queue.

use tokio::time::timeout;

use super::{RequestContext, context::PartialAccess};
use crate::{
    access::Target,
    cluster::{PROMPT, call},
    components::Backend,
    config::Right,
    error::Result,
    journal::{FoundMessage, Progress, Status},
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

    /// Call it before counting or finding the retrying messages of a queue.
    pub(super) async fn reveal_retries(&self, backend: &Backend, queue: &QueueName) {
        if Box::pin(backend.has_hidden_waits(&self.relay(), queue)).await {
            let _ =
                timeout(PROMPT, Box::pin(backend.fill_window(&self.relay(), self.gate(), queue, self.limits().window)))
                    .await;
        }
    }

    /// The same, for one queue or for all that the caller may inspect.
    pub(super) async fn reveal_all_retries(&self, access: PartialAccess<'_>, only: Option<&str>) {
        for backend in access.backends() {
            let known = backend.broker.known();
            let is_wanted = |name: &&QueueName| only.is_none_or(|only| *only == ***name);
            for queue in known.queues().keys().filter(is_wanted) {
                if self.may(Right::Inspect, backend, Target::Queue(queue)) {
                    self.reveal_retries(backend, queue).await;
                }
            }
        }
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
