//! Gets a dead-letter queue's messages back from the replicas that are consuming it.
//!
//! The owner of an ordered queue holds its messages in a window, and can give them back only all together. So a scan has the
//! owner let go, and takes the owner's lock. Until the scan ends, pulls from that queue come back empty.

use std::time::Duration;

use futures_util::future::BoxFuture;
use tokio::time::{sleep, timeout};

use super::{LOCK_WAIT, Scanner, Shared};
use crate::{
    broker::Lock,
    error::{Code, Result},
    message::QueueName,
};

const TRY_EVERY: Duration = Duration::from_millis(50);
const YIELD_EVERY: Duration = Duration::from_millis(500);

pub enum Scanning {
    /// It is repeated while the scan of an ordered queue lasts.
    Begins,
    HasEnded,
}

/// Tells the queue's engine of a scan, on every replica that answers.
pub type ClearWay = Box<dyn Fn(QueueName, Scanning) -> BoxFuture<'static, ()> + Send + Sync>;

impl Shared {
    pub(super) async fn with_way_cleared<T>(
        &self,
        holder: &QueueName,
        scanner: &Scanner,
        scan: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        (self.clear_way)(holder.clone(), Scanning::Begins).await;
        if !self.broker.known().is_ordered(holder) {
            return scan.await;
        }
        let keep_clear = async {
            loop {
                sleep(YIELD_EVERY).await;
                (self.clear_way)(holder.clone(), Scanning::Begins).await;
            }
        };
        let as_owner = async {
            let lock = scanner.stop.run_until_cancelled(timeout(LOCK_WAIT, self.owner_lock(holder))).await;
            let lock = lock.and_then(|it| it.ok()).ok_or_else(|| {
                Code::Overloaded.with(format!(
                    "{holder} is ordered, and can be looked through only while none of its messages is leased; try again shortly"
                ))
            })??;
            lock.hold_for(scan).await
        };
        let result = tokio::select! { result = as_owner => result, never = keep_clear => never };
        (self.clear_way)(holder.clone(), Scanning::HasEnded).await;
        result
    }

    async fn owner_lock(&self, holder: &QueueName) -> Result<Lock> {
        loop {
            match self.broker.try_lock(holder.owner_lock()).await? {
                Some(lock) => return Ok(lock),
                None => sleep(TRY_EVERY).await,
            }
        }
    }
}
