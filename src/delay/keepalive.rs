//! Keeps the consumers of held messages live. When a broker node is lost, a quorum queue takes back only the deliveries of
//! live consumers, and the gateway has no copy of a held message to publish.
//!
//! A cancelled consumer is resumed with prefetch 1. It already has a delivery, so the broker sends it nothing. Settling
//! one would give it credit, so it is cancelled again first.

use std::{collections::BTreeMap, time::Instant};

use futures_util::TryStreamExt;

use crate::{
    broker::{Consumer, ConsumerChannel, ConsumerId, Delivery, Tag, Unsettled},
    error::Result,
};

#[derive(Default)]
pub struct Keepalives {
    unsettled: Unsettled,
    resumed: BTreeMap<ConsumerId, Consumer>,
}

impl Keepalives {
    pub fn delivered(&mut self, tag: Tag, consumer: ConsumerId) {
        self.unsettled.add(tag, consumer);
    }

    /// Resumes one of the cancelled consumers that still have deliveries. `running` is not among those.
    pub async fn resume_one(&mut self, channel: &ConsumerChannel, running: Option<ConsumerId>) -> Result<()> {
        let is_cancelled = |id: &ConsumerId| Some(*id) != running && !self.resumed.contains_key(id);
        let next = self.unsettled.without_credit(Instant::now()).find(is_cancelled);
        if let Some(id) = next {
            self.resumed.insert(id, channel.consume(id, 1).await?);
        }
        Ok(())
    }

    /// Call it just before `tags` are settled. Returns what the consumers that it cancels have been sent. That is nothing,
    /// unless an earlier settle reached the queue after a resume.
    pub async fn prepare_to_settle(&mut self, tags: &[Tag]) -> Result<Vec<(ConsumerId, Delivery)>> {
        let mut sent = Vec::new();
        for tag in tags {
            if let Some((id, mut consumer)) = self.unsettled.owner(*tag).and_then(|id| self.resumed.remove_entry(&id)) {
                consumer.cancel();
                sent.extend(consumer.map_ok(|delivery| (id, delivery)).try_collect::<Vec<_>>().await?);
            }
        }
        let now = Instant::now();
        tags.iter().for_each(|tag| self.unsettled.remove(*tag, now));
        Ok(sent)
    }
}
