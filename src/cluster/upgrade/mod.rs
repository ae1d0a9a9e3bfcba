//! Honours what the gateways of format 2 left in the broker, and then deletes it: their tracking reports, and the bindings
//! that stood for their cancellations.

mod reports;

use std::{sync::Arc, time::Duration};

use futures_util::{StreamExt, TryStreamExt};
use jiff::Timestamp;
use tokio::{sync::Mutex, time::timeout};

use super::log::SharedLog;
use crate::{
    broker::{Delivery, LONGEST_WAIT, if_present},
    error::{Code, Result},
    message::{ExchangeName, MessageId, QueueName, later},
};

const REPORTS_AT_ONCE: usize = 64;
const DELIVERY_WAIT: Duration = Duration::from_secs(5);
/// This long after the upgrade, every message that was cancelled before it has come out of its wait queue.
const BINDINGS_NEEDED_FOR: Duration = LONGEST_WAIT.saturating_add(Duration::from_secs(3600));

pub struct Upgrade {
    log: Arc<SharedLog>,
    /// Whether the exchange with the bindings exists. Asking for one that does not leaves an error in the broker's log,
    /// so that is done once, and only when it matters.
    has_bindings: Mutex<Option<bool>>,
    /// How many of the journal's origins have no reports left.
    origins_read: Mutex<usize>,
}

impl Upgrade {
    pub fn new(log: Arc<SharedLog>) -> Self {
        Self { log, has_bindings: Mutex::default(), origins_read: Mutex::default() }
    }

    async fn has_bindings(&self) -> Result<bool> {
        let mut known = self.has_bindings.lock().await;
        if known.is_none() {
            let found = self.log.broker().manager().find_exchange(&ExchangeName::cancellation_bindings()).await;
            *known = Some(if_present(found)?.is_some());
        }
        Ok(*known == Some(true))
    }

    pub async fn is_cancelled(&self, id: MessageId) -> Result<bool> {
        if !self.has_bindings().await? {
            return Ok(false);
        }
        let answer = if_present(self.log.broker().has_cancellation_binding(id).await)?;
        if answer.is_none() {
            *self.has_bindings.lock().await = Some(false);
        }
        Ok(answer == Some(true))
    }

    /// Whether [`Self::delete_bindings`] may be called, once the wait queues have nothing overdue.
    pub async fn has_outdated_bindings(&self) -> Result<bool> {
        let is_time = self.log.joined_at().is_some_and(|at| later(at, BINDINGS_NEEDED_FOR) < Timestamp::now());
        Ok(is_time && self.has_bindings().await?)
    }

    pub async fn delete_bindings(&self) -> Result<()> {
        if_present(self.log.broker().manager().delete_exchange(&ExchangeName::cancellation_bindings()).await)?;
        *self.has_bindings.lock().await = Some(false);
        Ok(())
    }

    /// Call it before any tracked message becomes overdue.
    pub async fn read_reports(&self) -> Result<()> {
        let mut read = self.origins_read.lock().await;
        let origins = self.log.journal().origins();
        if *read < origins.len() && self.log.journal().usage().await?.totals.retained_bytes > 0 {
            for origin in &origins[*read..] {
                self.read_reports_for(*origin).await?;
            }
        }
        *read = origins.len();
        Ok(())
    }

    async fn read_reports_for(&self, origin: MessageId) -> Result<()> {
        let (broker, queue) = (self.log.broker(), QueueName::tracking(origin));
        let Some(channel) = broker.tracking_channel(&queue).await? else { return Ok(()) };
        let mut left = channel.count().await?;
        let mut consumer = channel.consume(1, REPORTS_AT_ONCE as u16).await?;
        while left > 0 {
            let some = timeout(DELIVERY_WAIT, consumer.by_ref().take(left.min(REPORTS_AT_ONCE)).try_collect()).await;
            let some: Vec<Delivery> =
                some.map_err(|_| Code::BrokerUnavailable.with("tracking reports do not come"))??;
            let completions = some.iter().flat_map(|report| reports::read(origin, report.body()));
            self.log.journal().report(completions.map(|it| it.into_facts(broker.name())).collect()).await?;
            channel.ack(&some.iter().map(Delivery::tag).collect::<Vec<_>>()).await?;
            left = left.saturating_sub(some.len().max(1));
        }
        if_present(broker.manager().delete_queue(&queue).await).map(drop)
    }
}
