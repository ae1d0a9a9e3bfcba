//! Drops the requests that have expired in their queues.
//!
//! The broker makes a dead letter of whatever expires, and AMQP cannot exempt a message from that. So every scan drops such
//! letters, and one is started when the dead letters of a queue that takes requests have grown.

use std::{collections::HashMap, time::Duration};

use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::time::{Instant, timeout};

use super::{DeadLetter, DeadLetters, holder::Holder};
use crate::{
    error::Result,
    journal::Facts,
    message::{QueueName, is_request},
    quota::Tenant,
};

const REPORT_EVERY: Duration = Duration::from_secs(3600);
/// The pause between two scans, for each real letter that they have to read.
const PAUSE_PER_LETTER: Duration = Duration::from_millis(10);
/// A longer scan goes on by itself.
const WAIT_FOR_SCAN: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(super) struct Requests {
    /// When the other gateways were last told that each queue takes requests.
    reported_at: Mutex<HashMap<QueueName, Instant>>,
    /// For each queue that has them, how many letters are known to be real, and when the next scan may begin.
    real_letters: Mutex<HashMap<QueueName, (usize, Instant)>>,
}

/// Stands for the queues behind bindings that the gateway does not know of. No queue has this name.
fn any_queue() -> QueueName {
    QueueName::probe()
}

impl DeadLetter {
    pub(super) fn is_expired_request(&self) -> bool {
        self.death.cause == "expired" && is_request(self.message.properties.reply_to.as_deref())
    }
}

impl DeadLetters {
    /// Call it when a request has been sent, with the queues that it is known to have reached. Any gateway can then drop
    /// it, even if this one is lost.
    pub fn note_request(&self, queues: &[QueueName]) {
        match queues {
            [] => self.report_request(&any_queue()),
            queues => queues.iter().for_each(|queue| self.report_request(queue)),
        }
    }

    async fn has_had_requests(&self, queue: &QueueName) -> bool {
        let (journal, broker) = (self.0.log.journal(), self.0.broker.name());
        journal.has_had_requests(broker, queue).await == Ok(true)
            || journal.has_had_requests(broker, &any_queue()).await == Ok(true)
    }

    fn report_request(&self, queue: &QueueName) {
        let mut reported_at = self.0.requests.reported_at.lock();
        if reported_at.get(queue).is_none_or(|at| at.elapsed() >= REPORT_EVERY) {
            reported_at.retain(|_, at| at.elapsed() < REPORT_EVERY);
            reported_at.insert(queue.clone(), Instant::now());
            self.0.log.journal().report_later(Facts::of_request(self.0.broker.name(), queue, Timestamp::now()));
        }
    }

    /// `counted` is how many messages `QUEUE.dlq` has. Returns how many it has without the expired requests.
    pub async fn drop_expired_requests(&self, queue: &QueueName, counted: usize) -> usize {
        let is_due = {
            let mut real_letters = self.0.requests.real_letters.lock();
            if counted == 0 {
                real_letters.remove(queue);
                return 0;
            }
            let (real, not_before) = real_letters.entry(queue.clone()).or_insert((0, Instant::now()));
            *real = counted.min(*real);
            counted > *real && *not_before <= Instant::now()
        };
        if !is_due || !self.has_had_requests(queue).await {
            return counted;
        }
        timeout(WAIT_FOR_SCAN, self.count_real_letters(queue.clone(), counted))
            .await
            .ok()
            .and_then(Result::ok)
            .unwrap_or(counted)
    }

    async fn count_real_letters(&self, queue: QueueName, counted: usize) -> Result<usize> {
        let scanner = self.scanner(Tenant::WHOLE);
        let pause = |letters: usize| PAUSE_PER_LETTER.saturating_mul(letters.try_into().unwrap_or(u32::MAX));
        // Callers that stop waiting must not pile up scans of a large queue.
        if pause(counted) > WAIT_FOR_SCAN {
            self.0
                .requests
                .real_letters
                .lock()
                .entry(queue.clone())
                .and_modify(|it| it.1 = Instant::now() + pause(counted));
        }
        self.detached(move |shared| async move {
            let holder = Holder::named(queue.dead_letters()?, &shared.broker.known());
            let mut real = 0;
            let read = shared.read(&holder, &queue, &scanner.stop, |_, _| real += 1);
            let scanned = shared.in_turn(&holder.name, &scanner, read).await;
            let (real, next) = match scanned {
                Ok(false) => (real, pause(real)),
                Ok(true) => (counted, pause(counted)),
                Err(_) => (0, pause(counted) + WAIT_FOR_SCAN),
            };
            shared.requests.real_letters.lock().insert(queue, (real, Instant::now() + next));
            scanned.map(|_| real)
        })
        .await
    }
}
