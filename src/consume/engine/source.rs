//! Gets deliveries from the broker on demand, so that the gateway holds only what its callers have asked for.
//!
//! To take N messages, it starts a consumer with prefetch N and cancels it when they have come. N is never more than
//! was just counted, because a cancel with unused prefetch can requeue a racing message unseen. On an empty queue it
//! keeps one consumer with prefetch 1. It makes one request at a time.
//!
//! # The keepalive consumer
//!
//! When a broker node that was lost returns, a quorum queue takes back the deliveries of its channels only if they had a
//! live consumer. So one is kept for as long as there are deliveries. It has prefetch 1 and already holds
//! a delivery, so the broker sends it nothing. Settling that delivery would give it credit, so it is cancelled first,
//! and another consumer that still holds a delivery is resumed in its place.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use super::{Action, ChannelRequest};
use crate::broker::{ConsumerId, Delivery, QueueTraits, Tag, Unsettled};

/// After this long without a delivery, a take checks whether another client took the messages that were counted.
const SILENCE: Duration = Duration::from_millis(100);
/// How long counted messages may fail to come, as they do when another client is the single active consumer.
const TAKE_TIMEOUT: Duration = Duration::from_secs(2);
/// How long a requeued message may take to show in a count.
const REQUEUE_LAG: Duration = Duration::from_millis(500);
const RECOUNTS: u8 = 50;
const FIND_KEEPALIVE_EVERY: Duration = Duration::from_millis(50);

pub struct Take {
    pub count: usize,
    /// Once this many bytes have come, the rest are requeued.
    pub max_bytes: usize,
}

/// How a count, a take or a get ended.
pub enum Fetched {
    Count(usize),
    Took { asked: usize, kept: usize, largest: Option<usize>, is_out_of_room: bool },
    Got,
}

enum Fetch {
    Count,
    Get,
    Take(Taking),
    Done(Fetched),
}

struct Taking {
    asked: usize,
    /// How many no consumer has been started for.
    unrequested: usize,
    kept: usize,
    largest: Option<usize>,
    room_bytes: usize,
    last_arrival: Instant,
    next_check: Instant,
}

#[derive(Clone, Copy, PartialEq)]
enum Role {
    Taking {
        missing: usize,
        prefetch: usize,
    },
    /// It waits for the next message of an empty queue.
    Watching,
    Keepalive,
    /// A keepalive whose own delivery is waiting to be settled.
    KeepaliveToReplace,
    ToCancel,
}

#[derive(Clone, Copy, PartialEq)]
enum Request {
    Count,
    /// A count in the middle of a take.
    Check,
    Get,
    Consume(ConsumerId),
    Cancel(ConsumerId),
}

struct Requeued {
    at: Instant,
    count: usize,
    fetches_left: u8,
}

pub struct Source {
    pub traits: QueueTraits,
    /// Those that are live in the broker, or are being started.
    consumers: BTreeMap<ConsumerId, Role>,
    last_consumer: ConsumerId,
    unsettled: Unsettled,
    /// What the broker has yet to answer.
    request: Option<Request>,
    fetch: Option<Fetch>,
    is_watching: bool,
    /// Messages that no count has shown since they were requeued.
    requeued: Option<Requeued>,
}

impl Source {
    pub fn new(traits: QueueTraits) -> Self {
        Self {
            traits,
            consumers: BTreeMap::new(),
            last_consumer: 0,
            unsettled: Unsettled::default(),
            request: None,
            fetch: None,
            is_watching: false,
            requeued: None,
        }
    }

    pub fn count(&mut self) {
        self.fetch = Some(Fetch::Count);
    }

    pub fn take(&mut self, Take { count, max_bytes }: Take, now: Instant) {
        self.watch(false);
        self.fetch = Some(Fetch::Take(Taking {
            asked: count,
            unrequested: count,
            kept: 0,
            largest: None,
            room_bytes: max_bytes,
            last_arrival: now,
            next_check: now + SILENCE,
        }));
    }

    /// Starts another fetch if a count may have missed a message that was just requeued, and says whether it did.
    ///
    /// A requeue is not answered, and a quorum queue lets one later request overtake it. Gets are answered in order,
    /// so after two of them the requeue has happened, whoever has the message by then. A queue that allows no get is
    /// counted again several times instead.
    pub fn fetch_again_if_requeued(&mut self, now: Instant) -> bool {
        let is_open = |it: &&mut Requeued| it.fetches_left > 0 && now < it.at + REQUEUE_LAG;
        let Some(requeued) = self.requeued.as_mut().filter(is_open) else { return false };
        requeued.fetches_left -= 1;
        self.fetch = Some(if self.traits.allows_get { Fetch::Get } else { Fetch::Count });
        true
    }

    pub fn is_fetching(&self) -> bool {
        self.fetch.is_some()
    }

    /// The result of the fetch, once it has ended.
    pub fn fetched(&mut self) -> Option<Fetched> {
        if let Some(Fetch::Take(Taking { asked, unrequested: 0, kept, largest, room_bytes, .. })) = self.fetch
            && !self.has(|role| matches!(role, Role::Taking { .. }))
            // A consumer that did not get all of its messages can still get some before it ends.
            && (kept >= asked || !self.has(|role| role == Role::ToCancel))
        {
            self.fetch = Some(Fetch::Done(Fetched::Took { asked, kept, largest, is_out_of_room: room_bytes == 0 }));
        }
        match self.fetch.take_if(|fetch| matches!(fetch, Fetch::Done(_))) {
            Some(Fetch::Done(fetched)) => Some(fetched),
            _ => None,
        }
    }

    /// While it is on, a consumer waits for the next message. That message turns it off.
    pub fn watch(&mut self, on: bool) {
        self.is_watching = on;
        if !on {
            self.cancel_all(|role| role == Role::Watching);
        }
    }

    pub fn is_watching(&self) -> bool {
        self.is_watching
    }

    /// Cancels every consumer.
    pub fn stop(&mut self) {
        (self.fetch, self.is_watching) = (None, false);
        self.cancel_all(|_| true);
    }

    /// Whether the broker has nothing more to send it.
    pub fn is_quiet(&self) -> bool {
        self.request.is_none() && self.fetch.is_none() && !self.has(|role| role != Role::Keepalive)
    }

    pub fn is_stopped(&self) -> bool {
        self.consumers.is_empty() && self.request.is_none()
    }

    /// Whether `tag` can be settled now without making the broker send another message. If not, it can be soon.
    pub fn prepare_to_settle(&mut self, tag: Tag, now: Instant) -> bool {
        self.unsettled.expect_settle(tag, now);
        let Some(role) = self.unsettled.owner(tag).and_then(|id| self.consumers.get_mut(&id)) else { return true };
        if *role == Role::Keepalive {
            *role = Role::KeepaliveToReplace;
        }
        false
    }

    /// Whether the delivery stays unacked if the channel's node is lost. It does unless its consumer is certainly live.
    pub fn may_strand(&self, tag: Tag) -> bool {
        let is_live = |id: ConsumerId| {
            let is_starting = self.request == Some(Request::Consume(id));
            !is_starting && self.consumers.get(&id).is_some_and(|role| *role != Role::ToCancel)
        };
        self.traits.may_strand() && !self.unsettled.owner(tag).is_some_and(is_live)
    }

    pub fn settled(&mut self, tag: Tag, now: Instant) {
        self.unsettled.remove(tag, now);
    }

    pub fn note_requeued(&mut self, count: usize, now: Instant) {
        let earlier = self.requeued.take().filter(|it| now < it.at + REQUEUE_LAG).map_or(0, |it| it.count);
        let fetches_left = if self.traits.allows_get { 2 } else { RECOUNTS };
        self.requeued = self.traits.is_managed.then_some(Requeued { at: now, count: earlier + count, fetches_left });
    }

    /// The next request for the broker, if none is open.
    pub fn next_request(&mut self, is_closing: bool, now: Instant) -> Option<Action> {
        if self.request.is_some() {
            return None;
        }
        // A take leaves a new keepalive by itself.
        let may_resume = !is_closing && !matches!(self.fetch, Some(Fetch::Take(_)));
        let candidates = (may_resume && self.lacks_keepalive()).then(|| self.unsettled.without_credit(now));
        let resumed = candidates.into_iter().flatten().find(|id| !self.consumers.contains_key(id));
        self.cancel_all(|role| role == Role::KeepaliveToReplace);
        let (request, action) = match resumed {
            Some(id) => self.consume(id, Role::Keepalive, 1),
            None => self.continue_take(now).or_else(|| self.cancel_next()).or_else(|| self.begin_fetch())?,
        };
        self.request = Some(request);
        Some(action)
    }

    pub fn next_wake(&self, now: Instant) -> Option<Instant> {
        match &self.fetch {
            _ if self.request.is_some() => None,
            Some(Fetch::Take(taking)) => Some(taking.next_check),
            _ => self.lacks_keepalive().then_some(now + FIND_KEEPALIVE_EVERY),
        }
    }

    pub fn counted(&mut self, ready: usize, now: Instant) {
        self.requeued.take_if(|requeued| ready >= requeued.count);
        match (self.request.take(), &mut self.fetch) {
            (Some(Request::Count), Some(fetch @ Fetch::Count)) => *fetch = Fetch::Done(Fetched::Count(ready)),
            (Some(Request::Check), Some(Fetch::Take(taking))) => {
                let silence = now - taking.last_arrival;
                taking.next_check = now + SILENCE;
                if silence >= TAKE_TIMEOUT || (ready == 0 && silence >= SILENCE) {
                    taking.unrequested = 0;
                    self.cancel_all(|role| matches!(role, Role::Taking { .. }));
                }
            }
            _ => {}
        }
    }

    pub fn got(&mut self) {
        self.request = None;
        self.fetch = self.fetch.take().map(|_| Fetch::Done(Fetched::Got));
    }

    pub fn consumer_started(&mut self, now: Instant) {
        self.request = None;
        if let Some(Fetch::Take(taking)) = &mut self.fetch {
            (taking.last_arrival, taking.next_check) = (now, now + SILENCE);
        }
    }

    pub fn consumer_ended(&mut self, id: ConsumerId) {
        let role = self.consumers.remove(&id);
        if self.request.take_if(|request| *request == Request::Cancel(id)).is_none() {
            // The queue was deleted. One that is made under the same name knows none of these consumers.
            self.unsettled = Unsettled::default();
            self.is_watching &= role != Some(Role::Watching);
            if let Some(Fetch::Take(taking)) = &mut self.fetch {
                taking.unrequested = 0;
            }
        }
    }

    /// False if there is no room for it, and it should be requeued.
    pub fn delivered(&mut self, id: ConsumerId, delivery: &Delivery, now: Instant) -> bool {
        self.unsettled.add(delivery.tag(), id);
        let role = match self.consumers.get(&id).copied() {
            Some(Role::Taking { missing: missing @ 2.., prefetch }) => Role::Taking { missing: missing - 1, prefetch },
            Some(role @ (Role::Taking { prefetch: 1, .. } | Role::Watching)) => {
                self.is_watching &= role != Role::Watching;
                self.cancel_all(|role| role == Role::Keepalive);
                if self.traits.needs_keepalive { Role::Keepalive } else { Role::ToCancel }
            }
            Some(Role::Taking { .. }) | None => Role::ToCancel,
            Some(unchanged) => unchanged,
        };
        self.consumers.entry(id).and_modify(|old| *old = role);

        let Some(Fetch::Take(taking)) = &mut self.fetch else { return true };
        (taking.last_arrival, taking.next_check) = (now, now + SILENCE);
        taking.largest = taking.largest.max(Some(delivery.weight()));
        // A policy may have set a delivery limit, so no message is requeued twice.
        let is_kept = taking.room_bytes > 0 || delivery.was_requeued_and_counted();
        taking.room_bytes = taking.room_bytes.saturating_sub(delivery.weight());
        taking.kept += usize::from(is_kept);
        if taking.room_bytes == 0 {
            taking.unrequested = 0;
        }
        is_kept
    }

    fn has(&self, is_wanted: impl Fn(Role) -> bool) -> bool {
        self.consumers.values().copied().any(is_wanted)
    }

    fn cancel_all(&mut self, is_chosen: impl Fn(Role) -> bool) {
        self.consumers.values_mut().filter(|role| is_chosen(**role)).for_each(|role| *role = Role::ToCancel);
    }

    fn lacks_keepalive(&self) -> bool {
        let has_live = self.has(|role| !matches!(role, Role::KeepaliveToReplace | Role::ToCancel));
        self.traits.needs_keepalive && !self.unsettled.is_empty() && !has_live && !self.is_watching
    }

    fn consume(&mut self, id: ConsumerId, role: Role, prefetch: usize) -> (Request, Action) {
        self.last_consumer = self.last_consumer.max(id);
        self.consumers.insert(id, role);
        (Request::Consume(id), Action::Ask(ChannelRequest::Consume { id, prefetch: prefetch as u16 }))
    }

    fn continue_take(&mut self, now: Instant) -> Option<(Request, Action)> {
        let is_waiting = self.has(|role| matches!(role, Role::Taking { .. }));
        let has_to_cancel = self.has(|role| role == Role::ToCancel);
        let Some(Fetch::Take(taking)) = &mut self.fetch else { return None };
        if is_waiting {
            return (now >= taking.next_check).then_some((Request::Check, Action::Ask(ChannelRequest::Count)));
        }
        let is_first = taking.unrequested == taking.asked;
        // An earlier consumer that is still live could take one of the messages that were counted.
        if taking.unrequested == 0 || (is_first && has_to_cancel) {
            return None;
        }
        // The last message gets a consumer of its own, which stays as the keepalive. It is likely to be settled last.
        let prefetch = taking.unrequested - usize::from(self.traits.needs_keepalive && taking.unrequested > 1);
        taking.unrequested -= prefetch;
        Some(self.consume(self.last_consumer + 1, Role::Taking { missing: prefetch, prefetch }, prefetch))
    }

    fn cancel_next(&self) -> Option<(Request, Action)> {
        let (id, _) = self.consumers.iter().find(|(_, role)| **role == Role::ToCancel)?;
        Some((Request::Cancel(*id), Action::Cancel(*id)))
    }

    fn begin_fetch(&mut self) -> Option<(Request, Action)> {
        match self.fetch {
            Some(Fetch::Count) => Some((Request::Count, Action::Ask(ChannelRequest::Count))),
            Some(Fetch::Get) => Some((Request::Get, Action::Ask(ChannelRequest::Get))),
            None if self.is_watching && !self.has(|role| role == Role::Watching) => {
                Some(self.consume(self.last_consumer + 1, Role::Watching, 1))
            }
            _ => None,
        }
    }
}
