//! The deletes and changes of visibility that SQS clients have sent after a lease had run out.
//!
//! The message has gone back to its queue by then, where AMQP cannot reach it. So every gateway keeps these in mind, and
//! whichever fetches the message next carries them out.

use std::{collections::HashMap, time::Duration};

use jiff::Timestamp;
use parking_lot::Mutex;

use super::{Consumers, Pull, Shared};
use crate::{
    broker::Delivery,
    error::{Code, Result},
    journal::{Facts, LateSettlement, Report, Status, Time},
    message::{MessageId, QueueName},
};

const LOOK_AHEAD: usize = 10;
const MAX_LATE: usize = 250_000;
const MAX_LATE_IN_QUEUE: usize = 50_000;
/// A queue may have this many whatever the others have.
const RESERVED_FOR_QUEUE: usize = 100;

/// Each with when it was reported.
type ByMessage = HashMap<MessageId, (Time, LateSettlement)>;

/// By queue.
#[derive(Default)]
pub struct LateSettlements(Mutex<HashMap<String, ByMessage>>);

/// Of two for one message, the higher counts.
fn precedence(late: &LateSettlement, at: Time) -> impl Ord + use<> {
    (late.stay, if late.hidden_until.is_some() { late.attempt } else { u32::MAX }, at)
}

impl LateSettlements {
    /// Returns whether it counts.
    pub fn add(&self, late: LateSettlement, at: Time) -> bool {
        let mut all = self.0.lock();
        let queue = all.entry(late.queue.clone()).or_default();
        let counts =
            queue.get(&late.id.get()).is_none_or(|(since, known)| precedence(known, *since) <= precedence(&late, at));
        counts.then(|| queue.insert(late.id.get(), (at, late))).is_some()
    }

    fn check_room(&self, queue: &QueueName) -> Result<()> {
        let all = self.0.lock();
        let (own, total) = (all.get(&**queue).map_or(0, HashMap::len), all.values().map(HashMap::len).sum::<usize>());
        if own >= MAX_LATE_IN_QUEUE || (total >= MAX_LATE && own >= RESERVED_FOR_QUEUE) {
            return Err(Code::Overloaded.with("too many receipt handles have been used after their visibility timeout"));
        }
        Ok(())
    }

    fn forget_old(&self, now: Timestamp) {
        self.0.lock().retain(|_, queue| {
            queue.retain(|_, (at, late)| late.needed_until(*at).get() > now);
            !queue.is_empty()
        });
    }

    pub fn has_any(&self, queue: &QueueName) -> bool {
        self.0.lock().contains_key(&**queue)
    }

    pub fn get(&self, queue: &QueueName, id: MessageId) -> Option<LateSettlement> {
        self.0.lock().get(&**queue)?.get(&id).map(|(_, late)| late.clone())
    }

    /// The one that applies to a delivery. None does to a message that has been redriven since, or is hidden no longer.
    pub fn of(&self, queue: &QueueName, delivery: &Delivery, now: Timestamp) -> Option<LateSettlement> {
        // A lease that ended with its channel has counted no attempt.
        let leases =
            Some(delivery.failed_attempts().saturating_add(delivery.is_redelivered().into())).filter(|it| *it > 0)?;
        let late = self
            .get(queue, delivery.id()?.parse().ok()?)
            .filter(|late| leases >= late.attempt && late.stay == delivery.stay())?;
        match late.hidden_until {
            None => Some(late),
            Some(until) => (until.get() > now && delivery.failed_attempts() <= late.attempt).then_some(late),
        }
    }
}

impl Consumers {
    /// Reads the late settlements that the journal has, and then forgets those that are old. It never returns.
    pub async fn keep_late_settlements(self) {
        let Shared { broker, log, late, .. } = &*self.0;
        let stored = log.journal().late_settlements(MAX_LATE).await.unwrap_or_default();
        for fact in stored.into_iter().filter(|facts| facts.broker == **broker.name()).flat_map(|facts| facts.facts) {
            if let Some(Report::SettledLate(settlement)) = fact.report {
                late.add(settlement, fact.at);
            }
        }
        loop {
            late.forget_old(Timestamp::now());
            tokio::time::sleep(Duration::from_secs(10)).await;
        }
    }

    /// Returns when every replica that answers knows of them.
    pub async fn settle_late(&self, queue: &QueueName, mut settlements: Vec<LateSettlement>) -> Result<()> {
        let (Shared { broker, log, late, .. }, now) = (&*self.0, Timestamp::now());
        late.check_room(queue)?;
        let mut ended = Vec::new();
        settlements.retain(|settlement| late.add(settlement.clone(), now.into()));
        for settlement in &settlements {
            if settlement.hidden_until.is_none() {
                let backoffs = log.journal().backoffs_of(settlement.id.get()).await?;
                let backoffs = backoffs.iter().filter_map(Status::backoff).filter(|backoff| backoff.queue == *queue);
                ended.extend(backoffs.map(|backoff| backoff.ended(broker.name(), log.journal().origin(), now)));
            }
        }
        let facts = settlements.into_iter().map(|it| Facts::of_late_settlement(broker.name(), it, now)).collect();
        tokio::join!(log.put_in_force(facts), log.record(ended));
        // In a short queue, the counts are then right at once.
        let _ = self.pull(queue, Pull::look(LOOK_AHEAD)).await;
        Ok(())
    }
}
