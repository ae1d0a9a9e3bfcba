//! The part of a search that looks through the windows of the ordered queues that a replica owns.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{MatchedBy, Query};
use crate::{
    consume::Unleased,
    gateway::{RequestContext, context::PartialAccess},
    message::FailedAttempt,
};

/// A message that waits in a window. Part of the format between replicas.
#[derive(Serialize, Deserialize)]
pub struct FoundInWindow {
    pub broker: String,
    pub queue: String,
    pub matched_by: MatchedBy,
    pub id: Option<String>,
    /// Its message id, correlation id and idempotency key.
    pub own_ids: [Option<String>; 3],
    /// Its group, unless it is the first of that.
    pub behind_in: Option<String>,
    pub is_retrying: bool,
    pub due: Option<Timestamp>,
    pub failures: Vec<FailedAttempt>,
}

impl Query {
    fn in_window(&self, broker: &str, queue: &str, unleased: Unleased) -> Option<FoundInWindow> {
        let Unleased { delivery, behind_in, is_retrying, due, failures } = unleased;
        let message = delivery.received();
        let (id, it) = (message.id, message.properties);
        let matched_by = self.matches_ids(id.as_deref(), it.ids())?;
        let own_ids = [it.message_id.as_deref(), it.correlation_id.as_deref(), it.idempotency_key.as_deref()];
        let (broker, queue, own_ids) = (broker.into(), queue.into(), own_ids.map(|id| id.map(String::from)));
        Some(FoundInWindow { broker, queue, matched_by, id, own_ids, behind_in, is_retrying, due, failures })
    }
}

impl RequestContext {
    /// Returns the best matches, up to one more than the query's `max`.
    pub(super) async fn find_in_windows(&self, access: PartialAccess<'_>, query: &Query) -> Vec<FoundInWindow> {
        let mut found = Vec::new();
        for (backend, queue) in self.searched_queues(access, query) {
            let known = backend.broker.known();
            // What waits in a dead-letter queue is found among the dead letters.
            if !known.is_ordered(&queue) || known.holds_letters(&queue) {
                continue;
            }
            let unleased = backend.consumers.unleased(&queue).await.into_iter();
            found.extend(unleased.filter_map(|it| query.in_window(backend.broker.name(), &queue, it)));
            found.sort_by_key(|it| it.matched_by);
            found.truncate(query.max + 1);
        }
        found
    }
}
