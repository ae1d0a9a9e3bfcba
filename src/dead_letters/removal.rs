//! Redriving, discarding and moving dead letters. One that goes elsewhere is removed only after its copy is confirmed.

use std::{
    collections::BTreeSet,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use jiff::Timestamp;
use tokio::time::sleep;

use super::{
    DeadFilter, DeadLetter, Listed, Scanner, Shared,
    holder::Holder,
    scan::Scan,
    snapshot::{Counted, Identity},
};
use crate::{
    broker::{Delivery, Outcome, Outgoing},
    cluster::tracking::{Completion, Progress},
    error::{Code, Error, Result},
    message::{Death, QueueName},
    topology::QueuePolicy,
};

/// More moves than requests can run at once, so each holds less in memory.
const MOVE_CHUNK_BYTES: usize = 2 << 20;

/// What becomes of the dead letters that are removed.
#[derive(Clone)]
pub enum Disposal {
    Discard,
    /// Each goes back to the queue that it died in. Those of the queues that this function refuses stay.
    Redrive(Arc<dyn Fn(&QueueName) -> bool + Send + Sync>),
    /// Each is redriven to this queue.
    RedriveTo(QueueName),
    /// Those that this policy deletes are discarded. The others move to its `dead_letter_queue`, as dead letters.
    Collect(Box<QueuePolicy>),
}

/// What becomes of one dead letter.
enum Step<'a> {
    Keep,
    Discard,
    SendTo(&'a QueueName),
}

/// How fast letters are removed, and until when.
#[derive(Clone)]
pub struct Pace {
    /// Letters a second.
    pub rate: Option<u32>,
    pub scanner: Scanner,
    pub removed: Arc<AtomicUsize>,
}

impl Pace {
    pub fn new(scanner: Scanner, rate: Option<u32>) -> Self {
        Self { rate, scanner, removed: Arc::default() }
    }
}

/// What a redrive or a discard did, and what stopped it early.
#[derive(Default)]
pub struct Removal {
    pub count: usize,
    /// Those that were to be redriven, and that their queue did not take.
    pub failed: usize,
    /// More than `count` may have reached their queue, and any of those may also still be a dead letter.
    pub may_repeat: bool,
    /// Those that were to go back, and had been published straight to their dead-letter queue.
    pub of_no_queue: usize,
    pub truncated: bool,
    pub error: Option<Error>,
}

/// Which dead letters to remove, and what becomes of them.
#[derive(Clone)]
pub struct RemovalRequest {
    /// The queue whose dead letters they are.
    pub subject: QueueName,
    /// Only the letters in this dead-letter queue.
    pub kept_in: Option<QueueName>,
    pub filter: DeadFilter,
    /// Only the letters that this listing counted.
    pub listed: Option<Arc<Listed>>,
    pub max: usize,
    pub disposal: Disposal,
    pub pace: Pace,
}

/// A letter's copy, the letter, and the queue that the copy is for.
type Copy = (Outgoing, Delivery, QueueName);

impl Disposal {
    fn step<'a>(&'a self, death: &'a Death, letter: &Delivery) -> Step<'a> {
        let destination = match self {
            Self::Discard => return Step::Discard,
            Self::Collect(policy) if policy.deletes(death, letter.lifetime(death)) => return Step::Discard,
            Self::Collect(policy) => policy.dead_letter_queue.as_ref(),
            Self::Redrive(allows) => death.queue.as_ref().filter(|queue| allows(queue)),
            Self::RedriveTo(queue) => Some(queue),
        };
        destination.map_or(Step::Keep, Step::SendTo)
    }

    fn copy(&self, delivery: &Delivery, death: &Death, destination: &QueueName) -> Outgoing {
        match self {
            Self::Collect(_) => delivery.copy(destination).dead(destination.clone(), death),
            _ => delivery.copy(destination).for_redrive(Timestamp::now()),
        }
    }
}

impl Shared {
    pub(super) async fn remove(
        &self,
        holder: &Holder,
        request: &RemovalRequest,
        mut counted: Option<&mut Counted>,
        removal: &mut Removal,
    ) -> Result<()> {
        let RemovalRequest { subject, filter, listed, max, disposal, pace, .. } = request;
        // An ordered queue's messages come back from a window in any order, and this puts them right.
        if self.broker.known().is_ordered(&holder.name) {
            self.read(holder, subject, &pace.scanner.stop, |_, _| {}).await?;
        }
        let discards_all =
            matches!(disposal, Disposal::Discard) && *max == usize::MAX && filter.admits_all() && listed.is_none();
        let Some(mut scan) = self.begin(holder, subject, holder.is_shared || !discards_all).await? else {
            return Ok(());
        };
        let (mut refusing, mut has_sent) = (BTreeSet::new(), false);
        if pace.scanner.is_move {
            scan.limit_chunks(pace.rate.map_or(usize::MAX, |rate| rate as usize), MOVE_CHUNK_BYTES);
        }
        // It reads to the end even with nothing left to do, so that those that stay keep their order.
        let scanned = async {
            while let Some(chunk) = scan.next(&pace.scanner.stop).await? {
                let (mut done, mut copies) = (Vec::new(), Vec::new());
                let mut expired = Vec::new();
                for mut delivery in chunk {
                    let has_room = removal.count + removal.failed + done.len() + copies.len() < *max;
                    let letter = holder.read(&mut delivery, &mut scan);
                    if letter.as_ref().is_some_and(DeadLetter::is_expired_request) {
                        expired.push(delivery);
                        continue;
                    }
                    let letter = letter.filter(|it| has_room && holder.covers(subject, it) && filter.admits(it));
                    let letter = letter.filter(|it| listed.as_ref().is_none_or(|listed| listed.may_include(it)));
                    let letter = letter.filter(|it| counted.as_mut().is_none_or(|left| left.take(Identity::of(it))));
                    match letter.as_ref().map(|letter| (&letter.death, disposal.step(&letter.death, &delivery))) {
                        Some((_, Step::Discard)) => done.push(delivery),
                        Some((_, Step::SendTo(queue))) if refusing.contains(queue) => {
                            removal.failed += 1;
                            scan.keep(&delivery);
                        }
                        Some((death, Step::SendTo(queue))) => {
                            copies.push((disposal.copy(&delivery, death, queue), delivery, queue.clone()));
                        }
                        Some((death, Step::Keep)) => {
                            removal.of_no_queue += usize::from(death.queue.is_none());
                            scan.keep(&delivery);
                        }
                        None => scan.keep(&delivery),
                    }
                }
                has_sent |= !copies.is_empty();
                done.extend(self.send(&mut scan, copies, disposal, &mut refusing, removal).await);
                let removed = done.len();
                removal.count += removed;
                pace.removed.fetch_add(removed, Ordering::Relaxed);
                done.append(&mut expired);
                scan.discard(done).await?;
                if let Some(rate) = pace.rate.filter(|_| removal.count < *max) {
                    pace.scanner.stop.run_until_cancelled(sleep(Duration::from_secs(removed as u64) / rate)).await;
                }
            }
            scan.finish().await
        };
        let scanned = scanned.await;
        // AMQP does not confirm an ack, so any of them may have been lost with the channel.
        removal.may_repeat |= has_sent && scanned.is_err();
        removal.truncated |= scanned?;
        let Some(queue) = refusing.first() else { return Ok(()) };
        let others = if refusing.len() > 1 { " and other queues" } else { "" };
        let (code, cause) = match self.broker.trouble() {
            Some((true, _)) => (Code::BrokerUnavailable, "because the broker has a memory or disk alarm"),
            Some((false, _)) => (Code::BrokerUnavailable, "because the broker is unavailable"),
            None => (Code::BrokerRefused, "perhaps because it is full or missing"),
        };
        Err(code.with(format!(
            "{queue}{others} did not take {} of the messages, {cause}; those are still dead letters",
            removal.failed
        )))
    }

    /// Returns the letters whose copies were confirmed. The others are kept, and their queues join `refusing`.
    async fn send(
        &self,
        scan: &mut Scan,
        copies: Vec<Copy>,
        disposal: &Disposal,
        refusing: &mut BTreeSet<QueueName>,
        removal: &mut Removal,
    ) -> Vec<Delivery> {
        let completion = |letter: &Delivery, queue: &QueueName, progress| {
            let queue = Some(queue).filter(|queue| **queue != QueueName::due());
            Completion::of(letter.tracked(), queue, progress).filter(|_| !matches!(disposal, Disposal::Collect(_)))
        };
        // This comes first, so that its time is before that of the message's next death.
        let now = Timestamp::now();
        self.log
            .report_completions(
                copies.iter().filter_map(|(_, it, queue)| completion(it, queue, Progress::Redriven(now))).collect(),
            )
            .await;
        let (mut sent, mut still_dead) = (Vec::new(), Vec::new());
        for ((letter, queue), outcome) in scan.forward(copies).await {
            if outcome == Outcome::Confirmed {
                sent.push(letter);
                continue;
            }
            scan.keep(&letter);
            still_dead.extend(completion(&letter, &queue, Progress::Dead));
            removal.failed += 1;
            removal.may_repeat |= !matches!(outcome, Outcome::Refused(_) | Outcome::NotSent);
            refusing.insert(queue);
        }
        self.log.report_completions(still_dead).await;
        sent
    }
}
