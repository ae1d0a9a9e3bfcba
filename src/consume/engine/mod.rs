//! The state machine that consumes one queue: [`Engine::handle`] takes an [`Event`] and the time, and returns
//! [`Action`]s. It does no I/O and reads no clock. The [driver](super::driver) carries the actions out.
//!
//! A message moves through these places, and is unacked in the broker until it has left the last:
//!
//! ```text
//! broker ── source ──► buffer ── serve ──► leases ── settle ──┬─► ack, requeue or reject
//!                                                             └─► copy, then ack
//! ```
//!
//! | File | Job |
//! | --- | --- |
//! | [`source`] | Gets deliveries from the broker: count, consume, cancel |
//! | [`serve`] | Decides how many to fetch for the waiting pulls ([`demand`], [`prefetch`]), and leases them |
//! | [`limits`] | Keeps pulls waiting that would pass the queue's `max_rate` ([`pacer`]) or `max_in_flight` |
//! | [`settle`] | Ends leases, when they are settled or expire, and has retries copied ([`failure`](crate::failure)) |
//! | [`persist`] | Has old leases persisted, and then acks their deliveries |
//! | [`gone`] | Drops what is past its retention, or was deleted late |
//! | [`freeze`] | Holds everything still for a purge, and discards it |
//!
//! An [`ordered`] queue has a [`standing`] consumer in place of the source, and a [`window`] in place of the buffer. Its
//! [`groups`] can be listed and unblocked, and one that is stuck is kept [`moving`].

mod demand;
mod freeze;
mod gone;
mod groups;
mod leases;
mod limits;
#[cfg(test)]
mod model;
mod moving;
mod ordered;
mod pacer;
mod persist;
mod prefetch;
mod serve;
mod settle;
mod source;
mod standing;
mod window;

pub use freeze::{LONGEST_FREEZE, Step};
pub use moving::MAX_UNREAD_MOVES;

use std::{
    collections::{HashSet, VecDeque},
    mem,
    sync::Arc,
    time::{Duration, Instant},
};

use jiff::Timestamp;
use rand::rngs::StdRng;

use self::{
    demand::Demand,
    leases::Leases,
    limits::Limiter,
    persist::Persisting,
    prefetch::PrefetchEstimator,
    serve::Round,
    settle::{Held, Settling},
    source::Source,
    standing::Standing,
    window::{Entry, Window},
};
use super::{
    Holding, Leased, Pull, Receipt, SettleResult, Settlement, Unblock,
    budget::{Budget, Claim},
    late::LateSettlements,
    lease::{LeasedRequest, OpenLease},
    subscription::Slots,
};
use crate::{
    broker::{ConsumerId, Delivery, Outgoing, QueueTraits, Tag},
    cluster::tracking::Completion,
    error::{Code, Error, Result},
    journal::{Attempts, LateSettlement, Retry},
    message::{QueueName, later},
    quota::Tenant,
    topology::QueuePolicy,
};

/// For how long a channel stays open after the last request. Remembered receipts keep it open for up to a minute.
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a shutdown waits for copies. One that is confirmed after its original was requeued is a duplicate.
const SHUTDOWN_COPY_TIMEOUT: Duration = Duration::from_secs(2);

/// Names a pull or a settle. A later request has a higher id.
pub type RequestId = u64;

#[derive(Clone, Copy)]
pub struct Now {
    pub instant: Instant,
    pub wall: Timestamp,
}

pub enum Event {
    Pull(RequestId, Pull, Option<Slots>),
    /// `at` is when the request arrived, which decides whether it came in time.
    Settle {
        id: RequestId,
        receipts: Vec<Receipt>,
        settlement: Settlement,
        at: Instant,
    },
    /// The caller has gone, and needs no answer.
    HungUp(RequestId),
    /// The answer to a pull found its caller gone.
    NotReceived(Vec<Leased>),
    /// The queue was deleted through the API, since the channel was opened.
    Deleted,
    Step(RequestId, Step),
    /// It is answered as a settle with one result.
    Unblock(RequestId, Unblock),
    PolicyChanged(QueuePolicy),
    /// Whether the gateway is draining. It then gives up an ordered queue, so that another replica can serve it.
    Draining(bool),
    /// Whether leases may be persisted.
    MayPersist(bool),
    /// Whether that is expected to fail for now, as during an alarm.
    PersistingHindered(bool),
    /// The gateway is about to stop. [`Engine::has_persisted_all`] says when this is done.
    PersistAll,
    /// The receipts of an [`Action::Persist`] whose leases the journal and the broker have taken.
    Persisted(Vec<Receipt>),
    Shutdown,
    /// How many persisted leases the queue has, on all gateways. Only `max_in_flight` needs that.
    PersistedLeases(usize),
    /// The process has not run for a while.
    Stalled,

    /// What any gateway has recorded of an ordered queue's messages, by their fingerprints. It comes before the channel.
    EarlierAttempts(Vec<(u64, Attempts)>),
    /// The same, for the moves whose copies have not come back.
    EarlierMoves(Vec<i64>),
    ChannelOpened(QueueTraits),
    /// The channel's connection is waiting to close.
    ChannelRetired,
    ChannelClosed,
    /// This gateway owns the queue, and the other replicas have this many leases on it that are not persisted.
    Owned(Result<usize>),
    /// The channel failed, or could not be opened. The broker takes back all that it had delivered.
    ChannelLost(Error),
    Counted(usize),
    ConsumerStarted,
    /// The consumer was cancelled, and all that it had been sent has been delivered.
    ConsumerEnded(ConsumerId),
    Delivered(ConsumerId, Box<Delivery>),
    Got(Option<Box<Delivery>>),
    FramesSent,
    Copied {
        tag: Tag,
        confirmed: bool,
    },
    /// With what [`Action::Move`] had.
    Moved {
        tag: Tag,
        next: Option<Tag>,
        confirmed: bool,
    },
    Reported(Vec<Receipt>),

    /// Send it after each run of other events, and at [`Engine::next_wake`]. Work is batched between two of these.
    Tick,
}

pub enum Action {
    AnswerPull(RequestId, Result<Vec<Leased>>),
    AnswerSettle(RequestId, Vec<SettleResult>),
    /// With how many messages it discarded. `None` if the freeze had ended.
    AnswerStep(RequestId, Option<usize>),
    /// It ends in [`Event::ChannelOpened`].
    OpenChannel,
    /// Drop the channel and all that is in progress on it. No event about it may follow.
    DropChannel,
    /// Let another gateway own the queue.
    Disown,
    /// These were given back to the broker, and do not get there if the channel's node is lost.
    MayBeStranded(Vec<Arc<Delivery>>),
    Ask(ChannelRequest),
    /// It ends in [`Event::ConsumerEnded`].
    Cancel(ConsumerId),
    /// Publish this copy of a delivery. It ends in [`Event::Copied`].
    Copy(Tag, Box<Outgoing>),
    /// Publish this copy of the first delivery, which the second follows in its group. It ends in [`Event::Moved`].
    Move(Tag, Option<Tag>, Box<Outgoing>),
    /// Stop publishing the copies that have not been confirmed. No event about them may follow.
    AbortCopies,
    /// Report finished tracked messages, and record backoffs. It ends in [`Event::Reported`], with these receipts.
    Report(Vec<Completion>, Vec<Retry>, Vec<Receipt>),
    /// It ends in [`Event::Persisted`], even if the channel is dropped.
    Persist(Vec<OpenLease>),
    /// The engine has let go of a lease that the last [`Event::Persisted`] named. The others of those have ended.
    HandOver {
        receipt: Receipt,
        ends: Instant,
        claim: Claim,
    },
    /// For the next owner of an ordered queue: the attempts of the message with this fingerprint.
    RecordAttempts(u64, Attempts),
    /// The same, for whether the copy of the move with this number has yet to come back.
    RecordMove(i64, bool),
    RecordLate(LateSettlement),
    Record(Stats),
}

/// A request on the open channel. Each ends in the event that it names, or in [`Event::ChannelLost`].
pub enum ChannelRequest {
    /// [`Event::Owned`]. It can be repeated, and made beside any other.
    Own,
    /// [`Event::Counted`]
    Count,
    /// [`Event::ConsumerStarted`]
    Consume { id: ConsumerId, prefetch: u16 },
    /// [`Event::Got`]
    Get,
    /// [`Event::FramesSent`]. `flush_acks` waits for the acks before the requeues. At the close, that wait could take a
    /// message that was just requeued, and requeue it again.
    SendFrames { acks: Vec<Tag>, rejects: Vec<Tag>, requeues: Vec<Tag>, flush_acks: bool },
    /// [`Event::ChannelClosed`]
    Close,
    /// [`Event::ChannelClosed`], for an ordered queue, whose consumer is not cancelled first.
    CloseInOrder { has_consumer: bool },
}

/// What has happened since the last [`Action::Record`].
#[derive(Default, PartialEq)]
pub struct Stats {
    pub leases: u64,
    pub acks: u64,
    pub expiries: u64,
    pub retries: u64,
    pub dead_letters: u64,
    pub failed_copies: u64,
    pub past_retention: u64,
    /// The messages that are still ready entered the queue after this.
    pub queued_after: Option<Timestamp>,
}

pub struct Settings {
    pub queue: QueueName,
    pub policy: QueuePolicy,
    pub budget: Budget,
    /// `limits.lease`.
    pub longest_lease: Duration,
    pub persist_after: Duration,
    /// This replica's name, which receipts carry.
    pub replica: Option<Arc<str>>,
    pub late: Arc<LateSettlements>,
    /// How many bytes may be acked behind a group before it is [moved](moving). `None` if no group may be.
    pub move_after: Option<u64>,
}

enum ChannelState {
    Closed,
    Opening,
    Open(Box<Source>),
    Ordered(Box<Standing>),
    Closing,
}

pub struct Engine {
    settings: Settings,
    channel: ChannelState,
    /// The channel was opened for the pulls up to this one.
    opened_for: RequestId,
    is_retired: bool,
    /// The policy has changed in how the queue is ordered, since the channel was opened.
    is_outdated: bool,
    is_draining: bool,
    demand: Demand,
    limiter: Limiter,
    round: Option<Round>,
    prefetch: PrefetchEstimator,
    /// Fetched and not yet leased, with when each arrived.
    buffer: VecDeque<(Instant, Arc<Delivery>)>,
    window: Window,
    /// Whose share the window's new messages count towards: that of the last pull for which it fetched.
    window_tenant: Tenant,
    leases: Leases<Held>,
    settling: Settling,
    persisting: Persisting,
    freeze: freeze::Freeze,
    moving: moving::Moving,
    /// The numbers of the moves whose copies have not come back.
    unread_moves: HashSet<i64>,
    /// How many fetched messages were gone, since the last that was not. As many more are fetched at once.
    dropped_in_a_row: usize,
    /// A paused ordered queue keeps its window until then, for whoever has had it read.
    looked_at_until: Option<Instant>,
    /// Whether the channel has served more than looks.
    has_had_pulls: bool,
    last_request: Instant,
    /// Set by a shutdown: when to stop waiting for copies.
    closing_deadline: Option<Instant>,
    stats: Stats,
    actions: Vec<Action>,
}

impl Now {
    /// The wall time of a later `instant`, in whole milliseconds.
    fn wall_time(self, instant: Instant) -> Timestamp {
        let time = later(self.wall, instant.saturating_duration_since(self.instant));
        Timestamp::from_millisecond(time.as_millisecond()).unwrap_or(time)
    }
}

impl ChannelState {
    fn source(&mut self) -> Option<&mut Source> {
        if let Self::Open(source) = self { Some(source) } else { None }
    }

    fn traits(&self) -> Option<QueueTraits> {
        match self {
            Self::Open(source) => Some(source.traits),
            Self::Ordered(standing) => Some(standing.traits),
            _ => None,
        }
    }

    fn standing(&mut self) -> Option<&mut Standing> {
        if let Self::Ordered(standing) = self { Some(standing) } else { None }
    }

    fn is_ordered(&self) -> bool {
        matches!(self, Self::Ordered(_))
    }
}

impl Engine {
    /// `random` makes the receipts.
    pub fn new(settings: Settings, random: StdRng, now: Now) -> Self {
        Self {
            settings,
            channel: ChannelState::Closed,
            opened_for: 0,
            is_retired: false,
            is_outdated: false,
            is_draining: false,
            demand: Demand::default(),
            limiter: Limiter::default(),
            round: None,
            prefetch: PrefetchEstimator::new(now.instant),
            buffer: VecDeque::new(),
            window: Window::default(),
            window_tenant: Tenant::WHOLE,
            leases: Leases::new(random),
            settling: Settling::default(),
            persisting: Persisting::default(),
            freeze: Default::default(),
            moving: Default::default(),
            unread_moves: HashSet::new(),
            dropped_in_a_row: 0,
            looked_at_until: None,
            has_had_pulls: false,
            last_request: now.instant,
            closing_deadline: None,
            stats: Stats::default(),
            actions: Vec::new(),
        }
    }

    pub fn handle(&mut self, event: Event, now: Now) -> Vec<Action> {
        match event {
            Event::Pull(id, pull, slots) => self.add_pull(id, pull, slots, now),
            Event::Settle { id, receipts, settlement, at } => self.settle(id, &receipts, &settlement, at, now),
            Event::HungUp(id) => {
                self.remove_pull(id);
                self.settling.forget_request(id);
            }
            Event::NotReceived(leased) => self.take_back(&leased),
            Event::Deleted => {
                self.stats = Stats::default();
                self.drop_channel();
            }
            Event::Step(id, step) => self.begin_step(id, step, now),
            Event::Unblock(id, unblock) => self.unblock(id, &unblock, now),
            Event::PolicyChanged(policy) => {
                self.is_outdated |= self.window.len() > 0 && policy.group_header != self.settings.policy.group_header;
                self.is_outdated |= self.channel.traits().is_some_and(|traits| traits.is_ordered != policy.is_ordered);
                let has_new_retention = policy.retention != self.settings.policy.retention;
                if policy.max_rate != self.settings.policy.max_rate {
                    self.change_rate(policy.max_rate, now.instant);
                }
                self.settings.policy = policy;
                if has_new_retention {
                    let tags: Vec<Tag> = self.window.entries().map(|entry| entry.delivery.tag()).collect();
                    tags.into_iter().for_each(|tag| self.set_retention(tag, now));
                }
            }
            Event::Draining(is_draining) => self.is_draining = is_draining,
            Event::MayPersist(is_allowed) => self.persisting.is_allowed = is_allowed,
            Event::PersistingHindered(is_hindered) => self.persisting.is_hindered = is_hindered,
            Event::PersistAll => self.persist_all(now),
            Event::Persisted(receipts) => self.persisted(&receipts, now),
            Event::Shutdown => self.shut_down(now),
            Event::PersistedLeases(count) => self.limiter.persisted = count,
            Event::Stalled => self.limiter.doubt_ownership(),
            Event::Owned(elsewhere) => self.owned(elsewhere, now.instant),
            Event::EarlierAttempts(all) => {
                all.into_iter().for_each(|(fingerprint, it)| self.recall_attempts(fingerprint, it, now))
            }
            Event::EarlierMoves(numbers) => self.unread_moves.extend(numbers),
            Event::ChannelOpened(traits) => {
                self.channel = match traits.is_ordered {
                    true => ChannelState::Ordered(Box::new(Standing::new(traits, now.instant))),
                    false => ChannelState::Open(Box::new(Source::new(traits))),
                };
                self.refuse_long_visibilities();
            }
            Event::ChannelRetired => self.is_retired = true,
            Event::ChannelClosed => {
                self.freeze.note_return(now.instant);
                self.drop_channel();
            }
            Event::ChannelLost(error) => {
                self.has_deliveries().then(|| self.freeze.note_return(now.instant));
                self.lose_channel(&error);
            }
            Event::Counted(ready) if let Some(standing) = self.channel.standing() => {
                standing.counted(ready, now.instant)
            }
            Event::ConsumerStarted if let Some(standing) = self.channel.standing() => {
                standing.consumer_started(now.instant)
            }
            Event::ConsumerEnded(_) if self.channel.is_ordered() => self.consumer_ended_ordered(),
            Event::Delivered(id, delivery) if self.channel.is_ordered() => self.receive_ordered(id, *delivery, now),
            Event::Counted(ready) => self.with_source(|source| source.counted(ready, now.instant)),
            Event::ConsumerStarted => self.with_source(|source| source.consumer_started(now.instant)),
            Event::ConsumerEnded(id) => self.with_source(|source| source.consumer_ended(id)),
            Event::Delivered(id, delivery) => self.receive(Some(id), *delivery, now),
            Event::Got(delivery) => {
                self.with_source(Source::got);
                delivery.into_iter().for_each(|delivery| self.receive(None, *delivery, now));
            }
            Event::FramesSent => self.frames_sent(now),
            Event::Copied { tag, confirmed } => self.copied(tag, confirmed, now),
            Event::Moved { tag, next, confirmed } => self.moved(tag, next, confirmed, now),
            Event::Reported(receipts) => self.reported(receipts),
            Event::Tick => self.tick(now),
        }
        mem::take(&mut self.actions)
    }

    /// When the next [`Event::Tick`] is needed, if nothing else happens. Send one at least twice a second as well.
    pub fn next_wake(&self, now: Now) -> Option<Instant> {
        let source = match &self.channel {
            ChannelState::Open(source) => source.next_wake(now.instant),
            ChannelState::Ordered(standing) => {
                standing.next_wake().into_iter().chain(self.window.next_backoff_end()).min()
            }
            _ => None,
        };
        let closing = self.closing_deadline.filter(|deadline| *deadline > now.instant);
        let deadlines = [self.leases.next_deadline(), self.demand.next_deadline(now.instant), source, closing];
        let others = [self.persisting.next_wake(), self.freeze.next_wake(), self.limits_wake_at(now.instant)];
        deadlines.into_iter().chain(others).flatten().min()
    }

    /// Whether this gateway holds the queue's lock.
    pub fn is_owner(&self) -> bool {
        self.channel.is_ordered() || self.limiter.is_owner()
    }

    pub fn policy(&self) -> &QueuePolicy {
        &self.settings.policy
    }

    pub fn leased(&self) -> usize {
        self.leases.len()
    }

    pub fn open_leases(&self, now: Now) -> Vec<OpenLease> {
        let with_history = |lease: OpenLease| match self.window.get(lease.delivery.tag()) {
            Some(Entry { history, .. }) => OpenLease {
                attempt: history.failed_attempts.saturating_add(1),
                failures: history.failures.clone(),
                ..lease
            },
            None => lease,
        };
        self.leases.iter().map(|(receipt, lease)| with_history(OpenLease::of(receipt, lease, now))).collect()
    }

    pub fn leased_request(&self, receipt: Receipt, now: Now) -> Option<LeasedRequest> {
        let Some(held) = self.leases.get(receipt, now.instant) else {
            return self.leases.was_acked(receipt).then_some(LeasedRequest::Acked);
        };
        let properties = held.delivery.received().properties;
        Some(LeasedRequest::Open { reply_to: properties.reply_to, correlation_id: properties.correlation_id })
    }

    /// What it has, without the persisted leases.
    pub fn holding(&self, now: Now) -> Holding {
        let count = |is_counted: fn(&Entry, Instant) -> bool| {
            self.window.entries().filter(|entry| is_counted(entry, now.instant)).count()
        };
        let (retrying, delayed) = (count(Entry::is_retrying), count(Entry::is_delayed));
        let ready = self.buffer.len() + self.window.waiting().saturating_sub(retrying + delayed);
        Holding { leased: self.leases.len(), ready, retrying, delayed, copies: self.window.copies() }
    }

    /// That is of use only on a quorum queue, and would confuse a scan of dead letters.
    pub fn allow_moving_groups(&mut self, is_allowed: bool) {
        self.settings.move_after = is_allowed.then_some(moving::MAX_PINNED_BYTES);
    }

    /// Whether it has nothing to do and nothing to remember, and has had no use for its channel in a while.
    pub fn is_idle(&self, now: Now) -> bool {
        let is_unused = matches!(self.channel, ChannelState::Closed) || now.instant >= self.last_request + IDLE_TIMEOUT;
        let has_work = self.has_waiting_pulls() || self.has_deliveries() || self.closing_deadline.is_some();
        let remembers_any = self.leases.remembers_any() || self.limiter.is_pacing(now.instant);
        is_unused && !has_work && !self.freeze.is_in_use() && !remembers_any
    }

    /// Whether a shutdown is complete.
    pub fn is_finished(&self) -> bool {
        let is_closed = matches!(self.channel, ChannelState::Closed);
        self.closing_deadline.is_some() && is_closed && !self.settling.has_requests()
    }

    fn with_source(&mut self, update: impl FnOnce(&mut Source)) {
        if let Some(source) = self.channel.source() {
            update(source);
        }
    }

    fn has_waiting_pulls(&self) -> bool {
        !self.demand.is_empty() || !self.limiter.line.is_empty()
    }

    fn has_deliveries(&self) -> bool {
        !self.buffer.is_empty() || self.window.len() > 0 || self.leases.len() > 0 || self.settling.has_deliveries()
    }

    /// Whether pulls are to wait, and come back empty.
    fn is_paused(&self) -> bool {
        self.settings.policy.is_paused || self.freeze.is_on()
    }

    fn can_leave_connection(&self) -> bool {
        (self.is_retired || self.is_outdated) && !self.has_deliveries()
    }

    fn tick(&mut self, now: Now) {
        self.end_old_freezes(now);
        self.expire_leases(now);
        // A new owner would not know of a pause that the endpoint has asked for.
        if self.has_waiting_pulls() || (self.settings.policy.push.is_some() && self.limiter.is_owner()) {
            self.last_request = now.instant;
        }
        self.persist_old_leases(now);
        self.apply_limits(now.instant);
        if self.channel.is_ordered() {
            self.give_up_copies(now);
            self.send_frames(now);
            self.tick_ordered(now);
            self.send_frames(now);
        } else {
            self.tick_unordered(now);
        }
        self.advance_steps(now);
        if self.stats != Stats::default() {
            self.actions.push(Action::Record(mem::take(&mut self.stats)));
        }
    }

    fn tick_unordered(&mut self, now: Now) {
        self.serve(now);
        let is_closing = self.closing_deadline.is_some() || (self.can_leave_connection() && self.round.is_none());
        if is_closing {
            self.with_source(Source::stop);
        }
        // A late settlement may have come through another replica, while the message was here.
        if self.round.is_none() && !self.freeze.is_on() && self.settings.late.has_any(&self.settings.queue) {
            self.drop_gone(now);
        }
        self.return_buffered(now);
        self.give_up_copies(now);
        self.send_frames(now);
        let has_deliveries = self.has_deliveries();
        if let Some(source) = self.channel.source() {
            self.actions.extend(source.next_request(is_closing, now.instant));
            if is_closing && !has_deliveries && source.is_stopped() {
                self.channel = ChannelState::Closing;
                self.actions.push(Action::Ask(ChannelRequest::Close));
            }
        }
    }

    fn shut_down(&mut self, now: Now) {
        self.closing_deadline = Some(now.instant + SHUTDOWN_COPY_TIMEOUT);
        self.round = None;
        self.refuse_pulls(RequestId::MAX, &Error::shutting_down());
        self.return_leases();
        if matches!(self.channel, ChannelState::Opening) {
            self.drop_channel();
        }
    }

    fn lose_channel(&mut self, error: &Error) {
        // A channel can break because its queue was recreated since it opened. So a pull that came after the opening
        // gets a try on a new channel.
        let last_refused = if error.code == Code::BrokerUnavailable { self.opened_for } else { RequestId::MAX };
        self.refuse_pulls(last_refused, error);
        let buffered = self.buffer.iter().map(|(_, delivery)| delivery);
        let leased = self.leases.iter().map(|(_, lease)| &lease.item.delivery);
        self.report_stranded(buffered.chain(leased).chain(self.settling.unfinished()).cloned().collect());
        self.drop_channel();
    }

    /// Of the deliveries that are going back to the broker, it reports those that a lost node would strand.
    fn report_stranded(&mut self, mut deliveries: Vec<Arc<Delivery>>) {
        let Some(source) = self.channel.source() else { return };
        deliveries.retain(|delivery| source.may_strand(delivery.tag()));
        if !deliveries.is_empty() {
            deliveries.sort_by_key(|delivery| delivery.tag());
            self.actions.push(Action::MayBeStranded(deliveries));
        }
    }

    /// Every lease ends, because the broker takes back all that the channel was delivered.
    fn drop_channel(&mut self) {
        (self.channel, self.is_retired, self.round) = (ChannelState::Closed, false, None);
        (self.is_outdated, self.has_had_pulls) = (false, false);
        self.limiter.lose_channel();
        self.window.clear();
        self.moving = Default::default();
        self.prefetch.restart();
        self.buffer.clear();
        self.leases.clear();
        self.actions.push(Action::DropChannel);
        self.abandon_settling();
    }
}
