//! Whether a message from `consign.due` is still wanted. A delayed message may be cancelled, and the lease of a waiting
//! copy may be settled.

use std::{sync::Arc, time::Duration};

use futures_util::{FutureExt, future::BoxFuture};
use jiff::Timestamp;

use super::{Cancellations, WaitWatch, held::MAX_PAUSE};
use crate::{
    broker::{Delivery, DueMessage, LeaseCopy, Outgoing, Tracked},
    journal::{State, Status},
    message::{Destination, MessageId, QueueName, until},
};

/// A scheduled message that comes out of the wait queues this late shows that they are behind.
const LATE: Duration = Duration::from_secs(2);

/// The waiting copy of a persisted lease.
pub struct WaitingCopy {
    pub mark: LeaseCopy,
    pub queue: QueueName,
    /// Addressed to that queue.
    pub message: Outgoing,
    /// The attempt that was leased.
    pub attempt: u32,
    pub tracked: Option<Tracked>,
}

/// Does what a copy's lease calls for.
pub type CheckCopy = Arc<dyn Fn(WaitingCopy) -> BoxFuture<'static, Checked> + Send + Sync>;

pub enum Checked {
    /// It may go to its destination, if it is due by this time.
    Deliver(Timestamp),
    Drop,
    /// This takes its place in a wait queue.
    Wait(Box<Outgoing>),
    /// It may be cancelled, and this gateway cannot find out now. It waits this long, for this gateway or another.
    Unknown(Duration),
}

#[derive(Clone)]
pub struct Checker {
    pub cancellations: Arc<Cancellations>,
    pub waits: Arc<WaitWatch>,
    pub check_copy: CheckCopy,
}

impl Checker {
    /// `None` if it needs no check.
    pub(super) fn check(&self, delivery: &Delivery) -> Option<BoxFuture<'static, Checked>> {
        if delivery.is_probe_or_note() {
            return Some(async { Checked::Drop }.boxed());
        }
        if let Some(mark) = delivery.lease_copy() {
            let DueMessage { outgoing: message, destination: Destination::Queue(queue), .. } = delivery.as_due()?
            else {
                return None;
            };
            let (attempt, tracked) = (delivery.failed_attempts().max(1), delivery.tracked());
            return Some((self.check_copy)(WaitingCopy { mark, queue, message, attempt, tracked }));
        }
        Some(self.clone().check_delayed(delivery.cancellable_id()?, delivery.due_at().unwrap_or_default()).boxed())
    }

    async fn check_delayed(self, id: MessageId, due: Timestamp) -> Checked {
        let began = Timestamp::now();
        let Ok(known) = self.cancellations.look_up(id).await else {
            return Checked::Unknown(unchecked_round(due, began));
        };
        // A later copy of it, as after a redrive, has another due time.
        let status = known.status.filter(|status| status.metadata.deliver_at == Some(due.into()));
        if status.as_ref().is_some_and(|status| status.state() == State::Scheduled) && until(began, due) > LATE {
            self.waits.note_late_message();
        }
        match known.is_cancelled || status.as_ref().is_some_and(was_sent_again) {
            true => Checked::Drop,
            false => Checked::Deliver(self.cancellations.look_up_holds_until(began)),
        }
    }
}

/// Whether it was taken for lost, and the broker has confirmed it anew.
fn was_sent_again(status: &Status) -> bool {
    status.progress.resends > 0 && matches!(status.state(), State::Confirmed | State::Consumed | State::Dead)
}

/// The length is random, so that gateways which take turns do not always get the same messages.
fn unchecked_round(due: Timestamp, now: Timestamp) -> Duration {
    now.duration_until(due).unsigned_abs().min(MAX_PAUSE).mul_f64(rand::random_range(0.25..1.0))
}
