//! What becomes of a lease's waiting copy when it comes out of the wait queues.
//!
//! It is dropped if the lease has ended. While the lease's holder is running, that ends the lease, and the copy waits. While
//! the holder is away, the copy stands in for the message: once another gateway has taken a nack, or the lease has been over
//! for `consume.holder_timeout`.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;

use super::{Persisted, ended, send::LeasedMessage};
use crate::{
    broker::{LeaseCopy, Outgoing, wait_within},
    delay::{Checked, WaitingCopy},
    error::Result,
    journal::{Change, Event, Lease, Status},
    message::until,
};

/// A copy comes by at growing intervals between these two. The broker writes it twice in each round, so the first is
/// longer than most jobs.
const SHORTEST_ROUND: Duration = Duration::from_secs(16);
const LONGEST_ROUND: Duration = Duration::from_secs(128);
/// For a copy that nothing could be done with.
const RETRY_ROUND: Duration = Duration::from_secs(4);
/// A running holder gets this much longer. It lacks the message if its journal has come from a backup.
const AWAIT_RUNNING_HOLDER: Duration = Duration::from_secs(300);

/// The copy's new mark, and its wait. Waits are added up, so that an outage of the broker does not count against the
/// holder. `patience` is for how long it is to wait past the lease's end.
fn next_round(mark: LeaseCopy, patience: Duration, now: Timestamp) -> (LeaseCopy, Duration) {
    let (left, age) = (until(mark.ends_at, now), until(now, mark.id.time()));
    let wait =
        wait_within(age.clamp(SHORTEST_ROUND, LONGEST_ROUND).min(left + patience.saturating_sub(mark.unanswered)));
    (LeaseCopy { unanswered: mark.unanswered + wait.saturating_sub(left), ..mark }, wait)
}

pub(super) fn for_next_round(message: Outgoing, mark: LeaseCopy, patience: Duration, now: Timestamp) -> Outgoing {
    let (mark, wait) = next_round(mark, patience, now);
    message.for_lease(&mark).waiting(wait)
}

impl Persisted {
    pub async fn check_copy(self: Arc<Self>, copy: WaitingCopy) -> Checked {
        let again = copy.message.clone().for_lease(&copy.mark).waiting(RETRY_ROUND);
        self.follow_copy(copy).await.unwrap_or_else(|_| Checked::Wait(again.into()))
    }

    async fn follow_copy(&self, copy: WaitingCopy) -> Result<Checked> {
        let id = copy.mark.id;
        let mut status = self.journal.look_up(id).await?.status;
        if status.as_ref().is_none_or(|status| status.is_remote() && !status.is_finished()) {
            self.log.barrier().await?;
            status = self.journal.look_up(id).await?.status;
        }
        let is_own = status.as_ref().is_some_and(Status::is_held);
        let holder = status.as_ref().and_then(|status| status.progress.holder).map_or(copy.mark.origin, Into::into);
        let record = status.and_then(|status| status.progress.lease).map(|lease| *lease);
        if let Some(record) = record.as_ref().filter(|record| record.is_finished()) {
            self.journal.record(id, Change::Lease(Lease { is_copy_dropped: true, ..record.clone() }.into()));
            return Ok(Checked::Drop);
        }
        let mark = match record.as_ref().map(|record| record.ends_at.get()) {
            Some(ends_at) if ends_at != copy.mark.ends_at => {
                LeaseCopy { ends_at, unanswered: Duration::ZERO, ..copy.mark }
            }
            _ => copy.mark,
        };
        let (is_running, now) = (is_own || self.log.is_running(holder), Timestamp::now());
        let patience = self.settings.holder_timeout + if is_running { AWAIT_RUNNING_HOLDER } else { Duration::ZERO };
        let is_settled = !is_running && record.as_ref().is_some_and(|record| record.unsent.is_some());
        if is_settled || (!is_own && mark.ends_at <= now && mark.unanswered >= patience) {
            self.end_by_copy(copy, record).await?;
            return Ok(Checked::Drop);
        }
        // The holder itself has just seen it, so its time starts anew.
        let mark = if is_own { LeaseCopy { unanswered: Duration::ZERO, ..mark } } else { mark };
        let patience =
            if mark.unanswered < self.settings.holder_timeout { self.settings.holder_timeout } else { patience };
        Ok(Checked::Wait(for_next_round(copy.message, mark, patience, now).into()))
    }

    /// Sends what the lease's end calls for, and tells its holder not to.
    async fn end_by_copy(
        &self,
        WaitingCopy { mark, queue, message, attempt, tracked }: WaitingCopy,
        record: Option<Lease>,
    ) -> Result<()> {
        let record = record.unwrap_or_else(|| Lease { ends_at: mark.ends_at.into(), ..Lease::default() });
        let now = Timestamp::now();
        let copy = message.with_failed_attempts(attempt - 1).not_before(now, now);
        let how = super::remote::unsent_settlement(&record);
        self.send(LeasedMessage { queue: queue.clone(), copy, attempt, tracked }, how.as_ref()).await?;
        let by = record.ended_by.clone().unwrap_or_default();
        let record = Lease { is_copy_dropped: true, ..ended(record, &by) };
        // The message is on its way, so the copy must be dropped whatever becomes of this.
        let _ = self
            .journal
            .merge(vec![Event::of_lease(self.broker.name(), &queue, mark.id, mark.origin, record)], true)
            .await;
        self.log.try_flush().await;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::message::{MessageId, later};

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_copy_is_due_just_after_the_timeout_and_takes_few_rounds(lease_ms in 0..900_000u64, patience_ms in 1..90_000u64) {
            let (mut now, patience) = (Timestamp::UNIX_EPOCH, Duration::from_millis(patience_ms));
            let ends_at = later(now, Duration::from_millis(lease_ms));
            let mut mark = LeaseCopy { origin: MessageId::MIN, id: MessageId::MIN, ends_at, unanswered: Duration::ZERO };
            let mut rounds = 0;
            while mark.unanswered < patience {
                let wait;
                (mark, wait) = next_round(mark, patience, now);
                (now, rounds) = (later(now, wait), rounds + 1);
            }
            let late = until(now, ends_at);
            prop_assert!(late >= patience && late <= patience + Duration::from_millis(250), "{late:?}");
            prop_assert!(rounds <= 22, "{rounds}");
        }
    }
}
