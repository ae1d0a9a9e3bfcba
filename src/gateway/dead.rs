//! Dead letters.

use super::{Backend, BulkLimit, Paging, RequestContext, Selection, queues::inspectable_queue};
use crate::{
    access::Target,
    config::Right,
    consume::{DeadFilter, Disposal, Page, Removal},
    error::Result,
    message::QueueName,
};

/// The common filter, and optionally a cause of death.
pub type DeadSelection = (Selection, Option<String>);

impl RequestContext {
    pub async fn dead_letters(
        &self,
        broker: &str,
        queue: &str,
        which: DeadSelection,
        paging: Paging<'_>,
    ) -> Result<Page> {
        let queue = inspectable_queue(queue)?;
        let dead_letters = &self.authorize(Right::Inspect, broker, Target::Queue(&queue))?.dead_letters;
        let max = self.page_size(&paging)?;
        let cursor = Some(paging.cursor).filter(|cursor| !cursor.is_empty()).map(str::parse).transpose()?;
        dead_letters.list(queue, self.dead_filter(which)?, cursor, max, paging.max_bytes).await
    }

    pub async fn remove_dead_letters(
        &self,
        broker: &str,
        queue: &str,
        which: DeadSelection,
        extent: BulkLimit,
        redrive: bool,
    ) -> Result<Removal> {
        let queue = inspectable_queue(queue)?;
        let backend = self.authorize(Right::Manage, broker, Target::Queue(&queue))?;
        let max = extent.limit(which != DeadSelection::default())?;
        let subject = format!("the dead letters of {queue}: {}", which.0.describe([("cause", &which.1)]));
        let filter = self.dead_filter(which)?;
        let mut audit = self.audit(if redrive { "redrive" } else { "discard" }, backend.broker.name(), subject);
        let disposal = if redrive { self.redrive_where_allowed(backend) } else { Disposal::Discard };
        match backend.dead_letters.remove(queue, filter, max, disposal, backend.dead_letters.pace(None)).await {
            Ok(removal) => {
                audit.count = Some(removal.count);
                let _ = audit.finish(removal.error.clone().map_or(Ok(()), Err));
                Ok(Removal { error: removal.error.map(|error| extent.stopped(removal.count, error)), ..removal })
            }
            failed => audit.finish(failed),
        }
    }

    pub(super) fn redrive_where_allowed(&self, backend: &Backend) -> Disposal {
        let (context, broker) = (self.clone(), backend.broker.name().clone());
        Disposal::Redrive(Box::new(move |queue: &QueueName| {
            context.token().may(Right::Manage, &broker, Target::Queue(queue))
        }))
    }

    fn dead_filter(&self, (selection, cause): DeadSelection) -> Result<DeadFilter> {
        let cause = cause.map(|cause| cause.trim().to_lowercase());
        Ok(DeadFilter { filter: self.filter(selection)?, cause, kept_in: None })
    }
}
