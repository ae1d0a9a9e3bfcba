//! Moves a delivered message elsewhere. The forwarder publishes a copy and waits for its confirm, and only then does
//! its owner ack the original. Retries, dead letters, redrives and due messages all move this way.

use std::{
    collections::{HashMap, VecDeque},
    future::poll_fn,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use futures_util::{FutureExt, StreamExt, future::BoxFuture, stream::FuturesUnordered};
use jiff::Timestamp;
use tokio::time::{Instant, sleep, timeout};

use crate::broker::{Broker, Outcome, Outgoing};

const MAX_SENDING: usize = 256;
/// Sending a body takes as much memory again. One copy may be larger than this.
const MAX_SENDING_BYTES: usize = 16 << 20;
/// For how long a copy that cannot be sent, or is refused, is tried again.
const KEEP_TRYING: Duration = Duration::from_secs(3);
const TRY_EVERY: Duration = Duration::from_millis(250);
/// Giving up on a copy that may yet be confirmed makes a repeat, so this is far longer.
const AWAIT_OUTCOME: Duration = Duration::from_secs(20);

/// What the forwarder does when a copy is not confirmed.
#[derive(Clone, Copy, PartialEq)]
pub enum OnFailure {
    /// It reports the outcome at once.
    Report,
    /// It tries again for a few seconds.
    Retry,
    /// As `Retry`, but a copy whose queue is full goes into a wait queue.
    RetryOrWait,
}

/// `T` stands for the original, and is handed back with the outcome of its copy.
pub struct Forwarder<T> {
    broker: Arc<Broker>,
    on_failure: OnFailure,
    queued: VecDeque<(T, Job)>,
    sending: FuturesUnordered<BoxFuture<'static, (u64, Outcome)>>,
    /// For each copy that is being sent, by its number: the original, and the size of the body.
    originals: HashMap<u64, (T, usize)>,
    sending_bytes: usize,
    last_number: u64,
}

struct Job {
    copy: Outgoing,
    pause: Duration,
    give_up_at: Instant,
}

impl<T> Forwarder<T> {
    pub fn new(broker: Arc<Broker>, on_failure: OnFailure) -> Self {
        Self {
            broker,
            on_failure,
            queued: VecDeque::new(),
            sending: FuturesUnordered::new(),
            originals: HashMap::new(),
            sending_bytes: 0,
            last_number: 0,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.sending.is_empty()
    }

    /// Copies are first sent in the order of these calls.
    pub fn start(&mut self, original: T, copy: Outgoing) {
        self.start_after(Duration::ZERO, original, copy);
    }

    pub fn start_after(&mut self, pause: Duration, original: T, copy: Outgoing) {
        self.queued.push_back((original, Job { copy, pause, give_up_at: Instant::now() + KEEP_TRYING }));
        self.send_queued();
    }

    /// Waits until at least one copy has its outcome. Safe to cancel.
    pub async fn next(&mut self) -> Vec<(T, Outcome)> {
        poll_fn(|context| self.poll_outcomes(context)).await
    }

    pub fn poll_outcomes(&mut self, context: &mut Context<'_>) -> Poll<Vec<(T, Outcome)>> {
        let mut ended = Vec::new();
        while let Poll::Ready(Some((number, outcome))) = self.sending.poll_next_unpin(context) {
            if let Some((original, bytes)) = self.originals.remove(&number) {
                self.sending_bytes -= bytes;
                ended.push((original, outcome));
            }
        }
        self.send_queued();
        if ended.is_empty() { Poll::Pending } else { Poll::Ready(ended) }
    }

    /// Gives all up.
    pub fn clear(&mut self) {
        *self = Self::new(self.broker.clone(), self.on_failure);
    }

    fn send_queued(&mut self) {
        while self.sending.len() < MAX_SENDING
            && self.sending_bytes < MAX_SENDING_BYTES
            && let Some((original, job)) = self.queued.pop_front()
        {
            self.last_number += 1;
            let (number, bytes) = (self.last_number, job.copy.body().len());
            self.sending_bytes += bytes;
            self.originals.insert(number, (original, bytes));
            let sent = job.run(self.broker.clone(), self.on_failure);
            self.sending.push(sent.map(move |outcome| (number, outcome)).boxed());
        }
    }
}

/// Sends one copy, for an owner that bounds their number by itself.
pub fn send(broker: Arc<Broker>, copy: Outgoing, on_failure: OnFailure) -> BoxFuture<'static, Outcome> {
    Job { copy, pause: Duration::ZERO, give_up_at: Instant::now() + KEEP_TRYING }.run(broker, on_failure).boxed()
}

impl Job {
    async fn run(mut self, broker: Arc<Broker>, on_failure: OnFailure) -> Outcome {
        if !self.pause.is_zero() {
            sleep(self.pause).await;
        }
        if on_failure == OnFailure::Report {
            return self.send(&broker).await;
        }
        loop {
            match timeout(AWAIT_OUTCOME, self.send(&broker)).await.unwrap_or(Outcome::Unknown { suspect: false }) {
                Outcome::Confirmed => return Outcome::Confirmed,
                outcome if outcome.is_queue_full() && on_failure == OnFailure::RetryOrWait && self.copy.can_wait() => {
                    let now = Timestamp::now();
                    self.copy = self.copy.not_before(now, now).waiting(TRY_EVERY);
                }
                _ if Instant::now() < self.give_up_at => sleep(TRY_EVERY).await,
                outcome => {
                    tracing::debug!(?outcome, "giving up on a copy");
                    return outcome;
                }
            }
        }
    }

    /// A copy that may have closed its channel is sent again alone, which gives it an outcome of its own.
    async fn send(&self, broker: &Broker) -> Outcome {
        match broker.send_copy(&self.copy, false).await {
            Outcome::Unknown { suspect: true } => broker.send_copy(&self.copy, true).await,
            outcome => outcome,
        }
    }
}
