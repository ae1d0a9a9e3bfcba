//! Runs the calls that other replicas forward. Each is an ordinary operation, so it checks the caller's grants again.

use super::{Paging, RequestContext, relay::Call};
use crate::{
    error::{Error, Result},
    peer::wire::{self, encode},
};

impl RequestContext {
    /// Returns the encoded result. An `Err` means that the call was not run.
    pub async fn handle_peer_call(&self, call: &[u8]) -> Result<Vec<u8>> {
        let call = wire::decode(call).ok_or_else(|| Error::invalid("the call cannot be read"))?;
        Ok(match call {
            Call::Publish { broker, messages, wait, timeout } => {
                encode(&self.publish_forwarded(&broker, messages, wait, timeout).await)
            }
            Call::Holds { keys } => encode(&self.holds_keys(&keys).await),
            Call::Moves { broker, source, cancel } => encode(&self.moves(&broker, &source, cancel).await),
            Call::Settle { broker, queue, receipts, how } => {
                encode(&self.settle(&broker, &queue, &receipts, how).await)
            }
            Call::Find { broker, id } => encode(&self.message(&broker, &id).await),
            Call::Retry { broker, id } => encode(&self.retry_message(&broker, &id).await),
            Call::Cancel { broker, id } => encode(&self.cancel_message(&broker, &id).await),
            Call::List { search, max, max_bytes, cursor } => {
                encode(&self.messages(search, Paging { max, max_bytes, cursor: &cursor }).await)
            }
            Call::Bulk(part) => encode(&self.run_bulk_part(part).await),
            Call::Leased { broker, queue } => encode(&self.leased_here(&broker, queue.as_deref()).await),
            Call::Emptied { broker, queue, deleted, at } => encode(&self.emptied(&broker, &queue, deleted, at).await),
            Call::CatalogChanged { broker, changes } => encode(&self.apply_catalog_changes(&broker, &changes).await),
            Call::PendingGroups { reports } => encode(&self.exchange_pending_groups(reports)),
            Call::Pull { broker, queue, pull } => encode(&self.pull_forwarded(&broker, &queue, pull).await),
            Call::Window { broker, queue } => encode(&self.window_here(&broker, &queue).await),
            Call::Scheduled { broker, queue } => encode(&self.scheduled_here(&broker, queue.as_deref()).await),
            Call::Lease { broker, origin, id } => encode(&self.lease_state(&broker, origin, id).await),
            Call::Search(query) => encode(&self.find_here(&query).await),
            Call::Scanned { broker } => encode(&self.scanned_here(&broker)),
            Call::AgeBounds { broker } => encode(&self.age_bounds(&broker)),
        })
    }
}
