//! Gets the deliveries of an ordered queue, from one standing consumer at a time.
//!
//! A consumer's prefetch is fixed, and sizes are unknown until messages arrive. So the window grows by replacing the
//! consumer with one that has a larger prefetch. These rules keep the queue's order:
//!
//! - A consumer is cancelled only when its prefetch is used up, and none of its deliveries is settled meanwhile. A
//!   delivery that raced with the cancel would be requeued by itself, behind later ones.
//! - At most [`MAX_CONSUMERS`] have deliveries. Beyond that, RabbitMQ 3.10 takes theirs back in no order.
//! - No consumer is resumed. With a single active consumer, that makes RabbitMQ 3.10 close the connection.

use std::{
    collections::{BTreeMap, HashMap},
    time::{Duration, Instant},
};

use super::{Action, ChannelRequest};
use crate::broker::{ConsumerId, Delivery, QueueTraits, Tag};

const MAX_CONSUMERS: usize = 32;
pub const MAX_PREFETCH: usize = 2048;
const GROWTH: usize = 4;
/// The pause between counts, while messages are ready and have not come.
const RECOUNT_EVERY: Duration = Duration::from_millis(10);
/// How long ready messages may fail to come, as they do while another consumer is the active one.
const DELIVERY_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq)]
enum Request {
    Consume,
    /// With the prefetch of the consumer that is to follow, if any.
    Cancel(Option<usize>),
    Count,
    /// A count that began before the current probe.
    EarlierCount,
}

/// Finds out whether the broker has anything more to send.
struct Probe {
    /// How much of the credit that the consumer had when the probe began is unused.
    credit: usize,
    /// How many counts in a row have found the queue empty.
    empty_counts: u8,
    next_count: Instant,
}

pub struct Standing {
    pub traits: QueueTraits,
    last_consumer: ConsumerId,
    /// Whether the last consumer is live.
    is_live: bool,
    prefetch: usize,
    /// The size of the largest message that the last consumer got.
    largest: Option<usize>,
    owners: HashMap<Tag, ConsumerId>,
    /// How many unsettled deliveries each consumer has.
    holdings: BTreeMap<ConsumerId, usize>,
    request: Option<Request>,
    probe: Option<Probe>,
    last_progress: Instant,
}

impl Standing {
    pub fn new(traits: QueueTraits, now: Instant) -> Self {
        Self {
            traits,
            last_consumer: 0,
            is_live: false,
            prefetch: 0,
            largest: None,
            owners: HashMap::new(),
            holdings: BTreeMap::new(),
            request: None,
            probe: None,
            last_progress: now,
        }
    }

    pub fn has_consumed(&self) -> bool {
        self.last_consumer > 0
    }

    pub fn is_live(&self) -> bool {
        self.is_live
    }

    pub fn is_busy(&self) -> bool {
        self.request.is_some()
    }

    pub fn largest(&self) -> Option<usize> {
        self.largest
    }

    /// How many more messages the broker may send by itself.
    pub fn credit(&self) -> usize {
        let held = self.holdings.get(&self.last_consumer).copied().unwrap_or(0);
        if self.is_live { self.prefetch.saturating_sub(held) } else { 0 }
    }

    pub fn can_grow(&self) -> bool {
        self.credit() == 0 && self.holdings.len() < MAX_CONSUMERS
    }

    /// Starts a consumer for at most `room` more messages, in place of any that is live. Call it only if
    /// [`Self::can_grow`].
    pub fn grow(&mut self, room: usize) -> Action {
        let prefetch = (self.prefetch * GROWTH).min(room).clamp(1, MAX_PREFETCH);
        if self.is_live { self.cancel(Some(prefetch)) } else { self.consume(prefetch) }
    }

    /// Call it only while the consumer is live and has no credit.
    pub fn cancel(&mut self, next_prefetch: Option<usize>) -> Action {
        self.request = Some(Request::Cancel(next_prefetch));
        Action::Cancel(self.last_consumer)
    }

    fn consume(&mut self, prefetch: usize) -> Action {
        (self.last_consumer, self.is_live, self.prefetch) = (self.last_consumer + 1, true, prefetch);
        (self.request, self.largest) = (Some(Request::Consume), None);
        if let Some(probe) = &mut self.probe {
            (probe.credit, probe.empty_counts) = (prefetch, 0);
        }
        Action::Ask(ChannelRequest::Consume { id: self.last_consumer, prefetch: prefetch as u16 })
    }

    pub fn consumer_started(&mut self, now: Instant) {
        (self.request, self.last_progress) = (None, now);
    }

    /// `Err` if the broker ended it, which it does when the queue is deleted or a delivery times out.
    pub fn consumer_ended(&mut self) -> Result<Option<Action>, ()> {
        let Some(Request::Cancel(next_prefetch)) = self.request.take() else { return Err(()) };
        self.is_live = false;
        Ok(next_prefetch.map(|prefetch| self.consume(prefetch)))
    }

    pub fn delivered(&mut self, id: ConsumerId, delivery: &Delivery, now: Instant) {
        self.owners.insert(delivery.tag(), id);
        *self.holdings.entry(id).or_default() += 1;
        (self.largest, self.last_progress) = (self.largest.max(Some(delivery.weight())), now);
        if let Some(probe) = &mut self.probe {
            probe.credit = probe.credit.saturating_sub(1);
        }
    }

    pub fn may_settle(&self, tag: Tag) -> bool {
        let is_cancelling = matches!(self.request, Some(Request::Cancel(_)));
        !is_cancelling || self.owners.get(&tag).is_none_or(|owner| *owner != self.last_consumer)
    }

    pub fn settled(&mut self, tag: Tag) {
        let Some(owner) = self.owners.remove(&tag) else { return };
        match self.holdings[&owner] {
            1 => self.holdings.remove(&owner),
            held => self.holdings.insert(owner, held - 1),
        };
    }

    /// Call it with a count whose number nobody needs.
    pub fn begin_round_trip(&mut self) {
        self.request = Some(Request::EarlierCount);
    }

    pub fn end_probe(&mut self) {
        self.probe = None;
        if self.request == Some(Request::Count) {
            self.request = Some(Request::EarlierCount);
        }
    }

    /// Begins or continues a probe. Returns the next count, if one is due.
    pub fn probe(&mut self, now: Instant) -> Option<Action> {
        if self.probe.is_none() {
            self.probe = Some(Probe { credit: self.credit(), empty_counts: 0, next_count: now });
            self.last_progress = self.last_progress.max(now.checked_sub(DELIVERY_TIMEOUT / 2).unwrap_or(now));
        }
        let is_due = self.request.is_none() && !self.is_exhausted(now) && self.next_wake().is_some_and(|at| at <= now);
        is_due.then(|| {
            self.request = Some(Request::Count);
            Action::Ask(ChannelRequest::Count)
        })
    }

    /// Has the queue found empty again, from `time` on.
    pub fn recount_at(&mut self, time: Instant) {
        self.probe = Some(Probe { credit: self.credit(), empty_counts: 0, next_count: time });
    }

    pub fn counted(&mut self, ready: usize, now: Instant) {
        if let (Some(Request::Count), Some(probe)) = (self.request.take(), &mut self.probe) {
            (probe.empty_counts, probe.next_count) =
                if ready == 0 { (probe.empty_counts.saturating_add(1), now) } else { (0, now + RECOUNT_EVERY) };
        }
    }

    /// Whether all that was ready when the probe began has come. The answer to one count can overtake the last
    /// deliveries, so it takes two.
    pub fn is_queue_empty(&self) -> bool {
        self.probe.as_ref().is_some_and(|probe| probe.empty_counts >= 2)
    }

    /// Whether the probe has found that nothing more comes for now.
    pub fn is_exhausted(&self, now: Instant) -> bool {
        let is_over = |probe: &Probe| probe.credit == 0 || now >= self.last_progress + DELIVERY_TIMEOUT;
        self.is_queue_empty() || self.probe.as_ref().is_some_and(is_over)
    }

    pub fn last_progress(&self) -> Instant {
        self.last_progress
    }

    pub fn next_wake(&self) -> Option<Instant> {
        self.probe.as_ref().filter(|_| self.request.is_none()).map(|probe| probe.next_count)
    }
}
