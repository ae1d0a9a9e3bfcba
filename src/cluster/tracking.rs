//! Reports that a tracked message has been acked or dead-lettered.
//!
//! A tracked message names the journal that had its retained copy when it was sent, its *origin*. The gateway that takes its
//! ack or makes its dead letter records that in its own journal if it has the message. Otherwise the report goes through the
//! shared log, and every journal keeps it until the holder has heard of it.

use std::sync::Arc;

use futures_util::{FutureExt, future::Either};
use jiff::Timestamp;

use super::log::SharedLog;
use crate::{
    broker::Tracked,
    journal::{Facts, Report},
    message::{MessageId, QueueName},
};

/// What has become of a tracked message.
#[derive(Clone, Debug, PartialEq)]
pub struct Completion {
    pub origin: MessageId,
    pub id: MessageId,
    /// Set for a message to an exchange, which is tracked in each of its queues.
    pub queue: Option<QueueName>,
    pub progress: Progress,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Progress {
    Consumed,
    Dead,
    /// It was a dead letter, and at this time went back to its queue.
    Redriven(Timestamp),
}

impl Completion {
    /// `queue` is where the message was consumed or died. Without one, it has ended in all its queues.
    pub fn of(tracked: Option<Tracked>, queue: Option<&QueueName>, progress: Progress) -> Option<Self> {
        let Tracked { origin, id, is_by_queue } = tracked?;
        Some(Self { origin, id, queue: queue.filter(|_| is_by_queue).cloned(), progress })
    }

    pub fn into_facts(self, broker: &str) -> Facts {
        let (queue, now) = (self.queue.as_deref().unwrap_or_default().into(), Timestamp::now());
        let (report, at) = match self.progress {
            Progress::Consumed => (Report::Consumed(queue), now),
            Progress::Dead => (Report::Dead(queue), now),
            Progress::Redriven(at) => (Report::Redriven(queue), at),
        };
        Facts::of_message(broker, self.id, Some(self.origin), report, at)
    }
}

impl SharedLog {
    /// The future ends once the completions are in the journal, and in the broker if they are for another journal. It does
    /// not wait for a broker that is down, or for an alarm, which consumers must clear. Dropping it does not stop the report.
    pub fn report_completions(self: &Arc<Self>, completions: Vec<Completion>) -> impl Future<Output = ()> + use<> {
        let origin = self.journal().origin();
        let are_own = !completions.is_empty() && completions.iter().all(|completion| completion.origin == origin);
        let facts = completions.into_iter().map(|completion| completion.into_facts(self.broker().name())).collect();
        if are_own { Either::Left(self.journal().report(facts).map(drop)) } else { Either::Right(self.report(facts)) }
    }
}
