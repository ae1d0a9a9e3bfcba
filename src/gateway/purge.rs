//! Purging and deleting a queue.

use super::{RequestContext, queue_name, topology::begin};
use crate::{
    access::Target,
    components::purge::{Purged, WindowFill},
    config::Right,
    error::{Error, Result},
};

pub struct PurgeOutcome {
    pub count: usize,
    /// The leased, retrying and scheduled messages that stay.
    pub remaining: usize,
    /// Why more may be left.
    pub missed: Option<Error>,
}

impl RequestContext {
    /// With `all`, it takes the messages that are not ready too.
    pub async fn purge_queue(&self, broker: &str, name: &str, all: bool) -> Result<PurgeOutcome> {
        let (name, relay) = (queue_name(name)?, self.relay());
        let backend = self.require(Right::Manage, broker, Target::Queue(&name))?;
        self.charge_rate(1)?;
        let mut audit = self.audit(if all { "purge-all" } else { "purge" }, backend.broker.name(), &name);
        let purge = async {
            let mut raise_epoch = None;
            // This comes first, so that nothing is taken if the catalog cannot be changed.
            if all {
                let mut transaction = begin(backend).await?;
                transaction.raise_epoch(&name)?;
                raise_epoch = Some(self.commit(backend, transaction));
            }
            backend
                .purge(&relay, &name, WindowFill { gate: self.gate(), most: self.limits().window }, raise_epoch)
                .await
        };
        let purged = backend.dead_letters.between_scans(&name, self.tenant(), Box::pin(purge)).await;
        audit.count = purged.as_ref().ok().map(|purged| purged.count);
        let Purged { count, remaining, missed, .. } = audit.finish(purged)?;
        Ok(PurgeOutcome { count, remaining, missed })
    }

    /// Returns how many ready messages went with it.
    pub async fn delete_queue(&self, broker: &str, name: &str) -> Result<usize> {
        let (name, relay) = (queue_name(name)?, self.relay());
        let backend = self.require(Right::Manage, broker, Target::Queue(&name))?;
        self.charge_rate(1)?;
        let audit = self.audit("delete", backend.broker.name(), &name);
        let delete = async {
            let mut transaction = begin(backend).await?;
            let census = backend.census(&relay, Some(vec![name.clone()])).await?;
            let fetched = backend.count_beside(&relay, &name, Some(Default::default()), &census).await.ready();
            let count = transaction.delete_queue(&name, &self.author()).await?;
            self.commit(backend, transaction).await.map(|()| count + fetched)
        };
        let count = audit.finish_with_count(delete.await)?;
        backend.finish_deletion(&relay, &name).await;
        if let Err(error) = backend.dead_letters.delete_if_none(&name).await {
            tracing::warn!(queue = &*name, %error, "the queue is deleted, but its dead-letter queue may be left");
        }
        Ok(count)
    }
}
