//! Tells the replica that published a tracked message when that message has been acked or dead-lettered, and finds the
//! tracked messages that are overdue.
//!
//! A tracked message names the journal that has its retained copy, its *origin*. The gateway that takes its ack or makes
//! its dead letter records that in its own journal if it is the origin. Otherwise it publishes a *report* to the origin's
//! queue in the broker. The origin reads that queue to its end before it calls any message overdue, so a report counts
//! however long it has waited.

mod format;

use std::{sync::Arc, time::Duration};

use futures_util::{
    FutureExt, StreamExt,
    future::{OptionFuture, join_all},
};
use jiff::Timestamp;
use tokio::{
    sync::Semaphore,
    time::{sleep, timeout},
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use crate::{
    broker::{Broker, Consumer, ConsumerChannel, LinkState, Outcome, Outgoing, Tracked},
    error::{Code, Result},
    journal::{Change, Journal},
    message::{MessageId, QueueName},
};

const LISTEN_EVERY: Duration = Duration::from_millis(250);
const PREFETCH: u16 = 64;
/// How long a consumer's answer waits for a report's confirm. The report goes on trying after that.
const REPORT_WAIT: Duration = Duration::from_secs(2);
/// Messages whose reports are waiting for the broker. Past this they are dropped, and their messages become overdue.
const MAX_UNSENT: usize = 100_000;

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

/// An unbroken run of rounds in which every report was read. Only deadlines that pass during one make a message overdue.
#[derive(Clone, Copy)]
struct ReadingRun {
    since: Timestamp,
    last_round: Timestamp,
}

/// Consumes the reports that are addressed to one origin.
struct Reader {
    origin: MessageId,
    channel: ConsumerChannel,
    consumer: Consumer,
}

impl Completion {
    /// `queue` is where the message was consumed or died. Without one, it has ended in all its queues.
    pub fn of(tracked: Option<Tracked>, queue: Option<&QueueName>, progress: Progress) -> Option<Self> {
        let Tracked { origin, id, is_by_queue } = tracked?;
        Some(Self { origin, id, queue: queue.filter(|_| is_by_queue).cloned(), progress })
    }
}

#[derive(Clone)]
pub struct Tracker {
    broker: Arc<Broker>,
    journal: Journal,
    unsent: Arc<Semaphore>,
    senders: TaskTracker,
}

impl Tracker {
    pub fn new(broker: Arc<Broker>, journal: Journal) -> Self {
        Self { broker, journal, unsent: Arc::new(Semaphore::new(MAX_UNSENT)), senders: TaskTracker::new() }
    }

    /// The future ends once the completions are in the journal or the broker, or when that is taking too long. Dropping
    /// it does not stop the report.
    pub fn report(&self, completions: Vec<Completion>) -> impl Future<Output = ()> + use<> {
        let (tracker, has_any) = (self.clone(), !completions.is_empty());
        let report = async move {
            let (own, mut others): (Vec<_>, Vec<_>) =
                completions.into_iter().partition(|completion| tracker.journal.origins().contains(&completion.origin));
            if tracker.record(&own).await.is_err() {
                others.extend(own);
            }
            others.sort_by_key(|completion| completion.origin);
            let reports = others.chunk_by(|one, other| one.origin == other.origin);
            let sent =
                join_all(reports.map(|completions| tracker.senders.spawn(tracker.clone().send(completions.into()))));
            // Consumers are what clears a memory alarm, so they must not wait on one.
            let mut link = tracker.broker.publishing();
            tokio::select! {
                _ = timeout(REPORT_WAIT, sent) => {}
                _ = link.wait_for(|state| *state != LinkState::Up) => {}
            }
        };
        OptionFuture::from(has_any.then(|| self.senders.spawn(report))).map(drop)
    }

    /// Waits for the reports that are still on their way.
    pub async fn close(&self) {
        self.senders.close();
        self.senders.wait().await;
    }

    /// For completions of one origin.
    async fn send(self, completions: Vec<Completion>) {
        let Ok(_room) = self.unsent.try_acquire_many(completions.len().try_into().unwrap_or(u32::MAX)) else {
            return tracing::warn!(
                messages = completions.len(),
                "too many tracking reports are waiting; these will look overdue"
            );
        };
        let report =
            Outgoing::tracking_report(QueueName::tracking(completions[0].origin), format::write(&completions).into());
        let mut isolate = false;
        loop {
            match self.broker.send_copy(&report, isolate).await {
                Outcome::Confirmed => return,
                outcome => isolate = outcome == Outcome::Unknown { suspect: true },
            }
            sleep(LISTEN_EVERY).await;
        }
    }

    async fn record(&self, completions: &[Completion]) -> Result<()> {
        let change = |completion: &Completion| {
            let queue = completion.queue.clone();
            let change = match completion.progress {
                Progress::Consumed => Change::Consumed(queue),
                Progress::Dead => Change::Dead(queue),
                Progress::Redriven(at) => Change::Redriven(queue, at.into()),
            };
            self.journal.change(completion.id, change)
        };
        let mut errors = join_all(completions.iter().map(change)).await.into_iter().filter_map(Result::err);
        // A message that has been forgotten needs no record.
        errors.find(|error| error.code != Code::MessageNotFound).map_or(Ok(()), Err)
    }

    /// Reads this journal's reports and acts on its deadlines, until `draining`. It begins once a queue is tracked, or
    /// at once if it is `needed` for what the journal already holds.
    pub async fn listen(self, mut needed: bool, draining: CancellationToken) {
        let mut readers = Vec::new();
        let mut run = None;
        while draining.run_until_cancelled(sleep(LISTEN_EVERY)).await.is_some() {
            needed = needed || self.broker.known().tracks_any();
            if needed
                && let Some(Err(error)) = draining.run_until_cancelled(self.catch_up(&mut readers, &mut run)).await
            {
                readers.clear();
                run = None;
                if !matches!(error.code, Code::BrokerUnavailable | Code::QueueNotFound | Code::ShuttingDown) {
                    tracing::error!(%error, "tracking reports cannot be read, so nothing becomes overdue");
                    draining.run_until_cancelled(sleep(Duration::from_secs(10))).await;
                }
            }
        }
    }

    async fn catch_up(&self, readers: &mut Vec<Reader>, run: &mut Option<ReadingRun>) -> Result<()> {
        if readers.iter().any(|reader| reader.channel.is_retired()) {
            // A report that is delivered again does no harm.
            readers.clear();
        }
        for &origin in &self.journal.origins()[readers.len()..] {
            let channel = self.broker.tracking_channel(&QueueName::tracking(origin)).await?;
            // It is never cancelled: the death of a broker node can strand what a cancelled consumer has yet to ack.
            readers.push(Reader { origin, consumer: channel.consume(1, PREFETCH).await?, channel });
        }
        let began = Timestamp::now();
        for reader in readers {
            let mut left = reader.channel.count().await?;
            self.read_reports(reader, Duration::ZERO).await?;
            while left > 0 {
                match self.read_reports(reader, LISTEN_EVERY).await? {
                    0 => return Ok(()),
                    read => left = left.saturating_sub(read),
                }
            }
        }
        // During an alarm, other gateways' reports cannot reach the queue.
        if self.broker.trouble().is_some() {
            *run = None;
            return Ok(());
        }
        // A report that was on its way during the last round has been read by now.
        let since = run.map_or(began, |run| run.since);
        let Some(ReadingRun { last_round, .. }) = run.replace(ReadingRun { since, last_round: began }) else {
            return Ok(());
        };
        while self.journal.pass_deadlines(self.broker.name().clone(), since, last_round).await? > 0 {}
        Ok(())
    }

    /// Records and acks the reports that have come, waiting up to `wait` for the first. Returns how many.
    async fn read_reports(&self, reader: &mut Reader, wait: Duration) -> Result<usize> {
        let mut next = timeout(wait, reader.consumer.next()).await.ok();
        let (mut tags, mut completions) = (Vec::new(), Vec::new());
        while let Some(report) = next {
            let report =
                report.ok_or_else(|| Code::QueueNotFound.with("the queue of tracking reports was deleted"))??;
            tags.push(report.tag());
            completions.extend(format::read(reader.origin, report.body()));
            next = reader.consumer.next().now_or_never();
        }
        self.record(&completions).await?;
        reader.channel.ack(&tags).await.map(|()| tags.len())
    }
}
