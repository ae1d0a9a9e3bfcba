//! The operations that the API offers. Each checks its caller's grants, calls the [components](crate::components), and
//! writes any audit line. The HTTP and gRPC layers only translate to and from these.

mod audit;
mod bulk;
mod caller;
mod cancel;
mod consume;
mod context;
mod dead;
mod dry_runs;
mod find;
mod forwarded;
mod groups;
mod indirect_routes;
mod invocations;
mod journal;
mod listen;
mod listing;
mod messages;
mod moves;
mod publish;
mod purge;
mod queues;
mod replicas;
mod reply;
mod request;
mod retrying;
mod schedules;
mod selection;
mod status;
mod topology;

use std::{sync::Arc, time::Duration};

use tokio_util::{sync::CancellationToken, task::TaskTracker};

pub use bulk::{BulkAction, BulkOutcome, BulkRequest};
pub use caller::CallerAccess;
pub use consume::{PullRequest, Pulled};
pub use context::{RequestContext, RequestInfo};
pub use dead::DeadPaging;
pub use find::{FindRequest, Findings, FoundLease, HistoryEntry, MatchedBy, MessageHistory, Place, QueueHistory};
pub use groups::GroupFilter;
pub use journal::{ExportPage, MAX_IMPORTED_LINES};
pub use listen::ListenRequest;
pub use listing::Listing;
pub use moves::{MoveOptions, Moves};
pub use publish::{InFlightPublish, PublishOptions};
pub use purge::PurgeOutcome;
pub use queues::{QueueFilter, QueueSettings, QueueState, queue_name};
pub use reply::ReplyState;
pub use schedules::ScheduleState;
pub use selection::{BulkLimit, Paging, Search};
pub use topology::exchange_name;

use crate::{
    components::{Components, Quotas},
    config::{CloudEvents, Config, Limits, Secret},
    error::{Error, Result},
    message::duration::show,
    monitor::Monitor,
};

tokio::task_local! {
    /// Set for a request that [runs to its end](Gateway::run_to_end).
    static CALLER_LEFT: CancellationToken;
}

/// What requests run against.
pub struct Gateway {
    components: Arc<Components>,
    monitor: Arc<Monitor>,
    cloudevents: CloudEvents,
    /// The changes in progress, which a shutdown waits for.
    changes: TaskTracker,
    snapshots: dry_runs::Snapshots,
}

impl Gateway {
    pub fn new(components: Arc<Components>, monitor: Arc<Monitor>, config: &Config) -> Self {
        Self {
            cloudevents: config.cloudevents,
            changes: TaskTracker::new(),
            snapshots: dry_runs::Snapshots::default(),
            components,
            monitor,
        }
    }

    pub fn limits(&self) -> &Limits {
        &self.components.limits
    }

    pub fn quotas(&self) -> &Quotas {
        &self.components.quotas
    }

    pub fn cloudevents(&self) -> CloudEvents {
        self.cloudevents
    }

    pub fn monitor(&self) -> &Monitor {
        &self.monitor
    }

    pub fn is_draining(&self) -> bool {
        self.components.gate.check().is_err()
    }

    /// Returns when it knows the queues' settings as well as the other replicas do.
    pub async fn until_catalogs_are_known(&self) {
        self.components.has_catalogs.wait().await;
    }

    pub fn has_tokens(&self) -> bool {
        self.components.access.borrow().has_tokens()
    }

    /// The secrets with which a token can sign a request.
    pub fn signing_secrets(&self, token: &str) -> Arc<[Secret]> {
        self.components.access.borrow().named(token).map(|token| token.signing_secrets.clone()).unwrap_or_default()
    }

    pub fn has_public_metrics(&self) -> bool {
        self.components.access.borrow().unauthenticated().monitor
    }

    /// Waits for the requests that [run to their end](Self::run_to_end), and began before the shutdown.
    pub async fn finish_changes(&self) {
        self.changes.close();
        self.changes.wait().await;
    }

    /// Has a shutdown wait for `task` too, within the grace period.
    pub fn awaited_at_shutdown<F: Future>(&self, task: F) -> impl Future<Output = F::Output> + use<F> {
        self.changes.track_future(task)
    }

    /// Runs a request in a task of its own, which goes on if the caller hangs up. The request must hold its permits, so
    /// that such tasks stay within the limits.
    pub fn run_to_end<F>(&self, request: F) -> impl Future<Output = F::Output> + use<F>
    where
        F: Future<Output: Send> + Send + 'static,
    {
        let caller_left = CancellationToken::new();
        let request = CALLER_LEFT.scope(caller_left.clone(), request);
        let caller = caller_left.drop_guard();
        // Requests that keep coming must not prolong a shutdown.
        let task =
            if self.components.stopping.is_cancelled() { tokio::spawn(request) } else { self.changes.spawn(request) };
        async move {
            let _caller = caller;
            match task.await {
                Ok(response) => response,
                Err(error) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
                // The runtime is ending.
                Err(_) => std::future::pending().await,
            }
        }
    }
}

fn at_most(field: &str, asked: Duration, limit: Duration) -> Result<Duration> {
    if asked > limit {
        let (asked, limit) = (show(asked), show(limit));
        return Err(Error::invalid(format!("{field}: {asked} is above the limit of {limit} (limits.{field})")));
    }
    Ok(asked)
}
