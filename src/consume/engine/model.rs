//! Runs the engine against a simulated broker and simulated callers, on virtual time. A seed fixes the whole run.

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};

use proptest::prelude::*;
use rand::{Rng, SeedableRng};

use super::*;
use crate::{
    config::Limits,
    consume::PullKind,
    message::{MessageId, ShortText, Value, tests::sample},
    quota::Tenant,
};

const OUT_OF_ORDER: &str = "a message is leased before an earlier one of its group is finished";

/// A fault that a test plants between the engine and the broker, to show that the checks notice it.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Planted {
    Nothing,
    LeasesAgain,
    BelievesEveryCopy,
    LosesRequeues,
    LosesEmptyAnswers,
    HidesGroups,
    HidesDeliveryCounts,
    BelievesEveryPersist,
    CopiesNoStranded,
}

/// A message in the broker. Its body is its number, and all its copies have the same.
struct Stored {
    message: Outgoing,
    deliveries: u32,
}

#[derive(Default)]
struct Channel {
    /// What the engine has sent and the broker has not seen, and the reverse.
    requests: VecDeque<Action>,
    answers: VecDeque<Event>,
    prefetches: BTreeMap<ConsumerId, usize>,
    unacked: BTreeMap<Tag, (Stored, Option<ConsumerId>)>,
    last_tag: u64,
    copies: Vec<(Tag, Outgoing)>,
    moves: Vec<(Tag, Option<Tag>, Outgoing)>,
    copied: HashSet<Tag>,
    may_be_stranded: HashSet<Tag>,
    is_node_lost: bool,
}

struct Lease {
    receipt: Receipt,
    body: Vec<u8>,
    ends: Timestamp,
}

struct World {
    engine: Engine,
    now: Now,
    random: StdRng,
    planted: Planted,
    traits: QueueTraits,
    ready: VecDeque<Stored>,
    /// On an ordered queue, how many at the front of `ready` have come back. The next to come back go behind them.
    returned: usize,
    /// The group of each message that has one.
    groups: HashMap<Vec<u8>, u32>,
    channel: Channel,
    last_request: RequestId,
    /// For a pull, a message that was ready when it came and that nobody has taken since.
    unanswered: HashMap<RequestId, Option<Vec<u8>>>,
    leases: Vec<Lease>,
    /// The batch of leases that is being persisted, with their bodies.
    persisting: Vec<(Receipt, Vec<u8>)>,
    /// Those of the last batch that the journal and the broker have taken.
    persisted: HashMap<Receipt, Vec<u8>>,
    reports: Vec<Vec<Receipt>>,
    published: u32,
    /// Acked by a caller, taken by another client, or dead.
    finished: HashSet<Vec<u8>>,
    /// A fault has put these in the broker twice.
    repeated: HashSet<Vec<u8>>,
    /// When each lease was granted.
    granted: Vec<Instant>,
    violations: Vec<&'static str>,
}

impl Stored {
    fn body(&self) -> Vec<u8> {
        self.message.body().into()
    }

    fn is_moved(&self) -> bool {
        self.deliver(Tag(0)).moved().is_some()
    }

    /// A moved copy that has never been delivered is dropped if its original is gone.
    fn would_be_leased(&self) -> bool {
        self.deliveries > 0 || !self.is_moved()
    }

    fn deliver(&self, tag: Tag) -> Box<Delivery> {
        Box::new(Delivery::simulated(tag, &self.message, self.deliveries))
    }
}

impl World {
    const PULL: Pull = Pull {
        max: 1,
        max_per_group: 1,
        max_bytes: 1,
        wait: Duration::ZERO,
        waited: Duration::ZERO,
        visibility: Duration::from_secs(30),
        subscription: None,
        tenant: Tenant::WHOLE,
        kind: PullKind::Runs,
    };

    fn new(seed: u64, planted: Planted, is_ordered: bool) -> Self {
        let (mut random, now) = (StdRng::seed_from_u64(seed), Now { instant: Instant::now(), wall: Timestamp::now() });
        let (is_managed, consumer_timeout) =
            (random.random() || is_ordered, Duration::from_secs(if is_ordered { 80 } else { 3600 }));
        let needs_keepalive = is_managed && !is_ordered && random.random_bool(0.8);
        let (leases, window) = (random.random_range(3..60), random.random_range(4..100));
        let window_size = bytesize::ByteSize::kb([40, 200, 64_000][random.random_range(0..3)]);
        let settings = Settings {
            queue: QueueName::new("q").unwrap(),
            policy: QueuePolicy { is_ordered, ..QueuePolicy::default() },
            budget: Budget::new(&Limits { leases, window, window_size, ..Limits::default() }),
            longest_lease: Duration::from_secs(60),
            persist_after: Duration::from_millis(300),
            replica: None,
            late: Arc::default(),
            move_after: (is_ordered && random.random()).then_some(1),
        };
        Self {
            engine: Engine::new(settings, StdRng::seed_from_u64(seed), now),
            now,
            random,
            planted,
            traits: QueueTraits {
                is_managed,
                is_ordered,
                needs_keepalive,
                allows_get: is_managed,
                consumer_timeout,
                expiry: None,
            },
            ready: VecDeque::new(),
            returned: 0,
            groups: HashMap::new(),
            channel: Channel::default(),
            last_request: 0,
            unanswered: HashMap::new(),
            leases: Vec::new(),
            persisting: Vec::new(),
            persisted: HashMap::new(),
            reports: Vec::new(),
            published: 0,
            finished: HashSet::new(),
            repeated: HashSet::new(),
            granted: Vec::new(),
            violations: Vec::new(),
        }
    }

    fn with_limits(mut self, max_rate: Option<f64>, max_in_flight: Option<u32>) -> Self {
        self.feed(Event::PolicyChanged(QueuePolicy { max_rate, max_in_flight, ..self.engine.policy().clone() }));
        self
    }

    fn check_limits(&mut self, leases: usize) {
        self.granted.extend([self.now.instant].repeat(leases));
        let QueuePolicy { max_rate, max_in_flight, .. } = *self.engine.policy();
        let recent =
            self.granted.iter().rev().take_while(|at| **at + Duration::from_secs(1) >= self.now.instant).count();
        self.require(max_rate.is_none_or(|rate| recent as f64 <= (rate + 1.0).ceil()), "a second has too many leases");
        self.require(
            max_in_flight.is_none_or(|most| self.engine.leased() <= most as usize),
            "too many leases are open",
        );
    }

    fn require(&mut self, holds: bool, violation: &'static str) {
        self.violations.extend((!holds).then_some(violation));
    }

    /// Returns the promises that were broken.
    fn run(mut self) -> Vec<&'static str> {
        for _ in 0..if self.traits.is_ordered { 1200 } else { 400 } {
            match self.random.random_range(0..100) {
                0..8 => self.publish(),
                8..18 => self.pull(),
                18..28 => self.settle(),
                28..30 => self.hang_up(),
                30 if self.traits.may_strand() && self.random.random() => self.lose_node(),
                30 => self.lose_channel(),
                31 if self.traits.is_ordered && self.random.random_bool(0.5) => self.change_owner(),
                31 if !self.traits.is_ordered => {
                    _ = self.take_ready().map(|stored| self.finished.insert(stored.body()))
                }
                32..38 => self.pass_time(1..200),
                38..46 => self.finish_copy(0.2),
                46 => self.set_paused(!self.engine.settings.policy.is_paused),
                47 => {
                    let may_persist = self.random.random_bool(0.7);
                    self.feed(Event::MayPersist(may_persist));
                }
                48..52 => self.finish_persisting(0.3),
                _ => self.exchange(),
            }
            if self.random.random_bool(0.7) {
                self.feed(Event::Tick);
            }
        }
        self.run_without_faults(30);
        let may_keep = !self.engine.settings.policy.is_paused || (self.traits.is_ordered && self.engine.leased() > 0);
        self.require(may_keep || self.engine.buffer.len() + self.engine.window.len() == 0, "a pause keeps messages");
        let has_leases = self.leases.iter().any(|lease| lease.ends > self.now.wall);
        let needs_keepalive = self.channel.unacked.values().any(|(_, consumer)| consumer.is_some()) && has_leases;
        let has_keepalive = !self.channel.prefetches.is_empty();
        self.require(has_keepalive || !needs_keepalive || !self.traits.needs_keepalive, "no keepalive consumer");

        if self.random.random() {
            self.feed(Event::Shutdown);
            self.run_without_faults(2);
            self.require(self.engine.is_finished(), "a shutdown does not end");
        } else if self.traits.is_ordered {
            self.work_off();
        }
        self.run_without_faults(500);
        if self.traits.is_ordered && self.engine.is_idle(self.now) {
            self.feed(Event::Shutdown);
            self.run_without_faults(1);
        }
        self.require(self.unanswered.is_empty(), "a request is never answered");
        self.require(self.channel.unacked.is_empty() && self.channel.prefetches.is_empty(), "a message is stranded");
        self.finished.extend(self.ready.iter().filter(|it| it.would_be_leased()).map(Stored::body));
        self.require(self.finished.len() == self.published as usize, "a message is lost");
        self.violations
    }

    /// One worker takes and acks all that is left, which shows that no group stays blocked.
    fn work_off(&mut self) {
        self.set_paused(false);
        for _ in 0..2000 {
            if self.ready.is_empty() && self.channel.unacked.is_empty() {
                return;
            }
            let (id, wait) = (self.next_request(None), Duration::ZERO);
            let pull = Pull { max: 50, max_per_group: 50, max_bytes: 1 << 20, wait, ..Self::PULL };
            self.feed(Event::Pull(id, pull, None));
            self.run_without_faults(1);
            let leases = mem::take(&mut self.leases);
            self.end_leases(&leases, &Settlement::Ack);
        }
        self.require(false, "a group stays blocked");
    }

    fn run_without_faults(&mut self, rounds: usize) {
        for _ in 0..rounds {
            self.pass_time(150..151);
            for step in 0.. {
                assert!(step < 5000, "the engine keeps making requests while no time passes");
                self.finish_persisting(0.0);
                self.feed(Event::Tick);
                let Channel { requests, answers, copies, moves, .. } = &self.channel;
                if requests.is_empty() && answers.is_empty() && copies.is_empty() && moves.is_empty() {
                    break;
                }
                self.exchange();
                self.finish_copy(0.0);
            }
        }
    }

    fn pass_time(&mut self, millis: std::ops::Range<u64>) {
        let time = Duration::from_millis(self.random.random_range(millis));
        self.now = Now { instant: self.now.instant + time, wall: later(self.now.wall, time) };
    }

    fn publish(&mut self) {
        let is_large = self.traits.is_ordered && self.random.random_bool(0.05);
        for _ in 0..self.random.random_range(1..if is_large { 12 } else { 6 }) {
            self.published += 1;
            let (mut message, group) = (sample("q", self.published.to_string().into()), self.random.random_range(0..6));
            if is_large {
                message.properties.headers.insert("padding".into(), Value::Text("x".repeat(30_000)));
            }
            if self.traits.is_ordered && group > 0 {
                self.groups.insert(message.body.to_vec(), group);
                let is_shown = self.planted != Planted::HidesGroups;
                message.properties.group = is_shown.then(|| ShortText::new(&group.to_string()).unwrap());
            }
            let id = MessageId::from_bytes(&u128::from(self.published).to_be_bytes()).unwrap();
            let message = Outgoing::new(id, &message, id);
            self.ready.push_back(Stored { message, deliveries: 0 });
        }
    }

    fn next_request(&mut self, ready: Option<Vec<u8>>) -> RequestId {
        self.last_request += 1;
        self.unanswered.insert(self.last_request, ready);
        self.last_request
    }

    fn pull(&mut self) {
        let mut choose = |millis: [u64; 3]| Duration::from_millis(millis[self.random.random_range(0..3)]);
        let (wait, visibility) = (choose([0, 0, 700]), choose([50, 900, 30_000]));
        let (max, max_bytes) = (self.random.random_range(1..9), self.random.random_range(1..9000));
        let id = self.next_request(self.ready.back().map(Stored::body).filter(|_| !self.traits.is_ordered));
        let max_per_group = self.random.random_range(1..4);
        let kind = [PullKind::Runs, PullKind::Separate][self.random.random_range(0..2)];
        self.feed(Event::Pull(id, Pull { max, max_per_group, max_bytes, wait, visibility, kind, ..Self::PULL }, None));
    }

    fn settle(&mut self) {
        let settlement = match self.random.random_range(0..7) {
            0 => Settlement::Nack { delay: None, reason: String::new() },
            1 => Settlement::Reject { reason: String::new() },
            2 | 3 => Settlement::Release,
            _ => Settlement::Ack,
        };
        let chosen: Vec<Lease> = self.leases.extract_if(.., |_| self.random.random_bool(0.4)).collect();
        self.end_leases(&chosen, &settlement);
    }

    fn end_leases(&mut self, chosen: &[Lease], settlement: &Settlement) {
        if matches!(settlement, Settlement::Ack) {
            let in_time = chosen.iter().filter(|lease| lease.ends > self.now.wall);
            self.finished.extend(in_time.map(|lease| lease.body.clone()));
        }
        // Callers who get no answer send it again.
        for _ in 0..self.random.random_range(1..3) {
            let (id, receipts) = (self.next_request(None), chosen.iter().map(|lease| lease.receipt).collect());
            self.feed(Event::Settle { id, receipts, settlement: settlement.clone(), at: self.now.instant });
        }
    }

    fn hang_up(&mut self) {
        if let Some(id) = self.unanswered.keys().copied().max() {
            self.unanswered.remove(&id);
            // Otherwise the answer is on its way before the engine hears of it.
            if self.random.random() {
                self.feed(Event::HungUp(id));
            }
        }
    }

    fn set_paused(&mut self, is_paused: bool) {
        self.feed(Event::PolicyChanged(QueuePolicy { is_paused, ..self.engine.settings.policy.clone() }));
    }

    fn lose_channel(&mut self) {
        self.feed(Event::ChannelLost(Code::BrokerUnavailable.with("the link is down")));
    }

    /// What the broker has sent still arrives.
    fn lose_node(&mut self) {
        while let Some(answer) = self.channel.answers.pop_front() {
            self.feed(answer);
        }
        self.channel.is_node_lost = true;
        self.lose_channel();
    }

    /// The new one knows nothing, and its window may be far smaller.
    fn change_owner(&mut self) {
        let Self { engine, .. } = Self::new(self.random.random(), self.planted, true);
        let policy = QueuePolicy { is_paused: false, ..mem::replace(&mut self.engine, engine).settings.policy };
        self.feed(Event::PolicyChanged(policy));
        self.unanswered.clear();
        self.close_channel();
    }

    fn feed(&mut self, event: Event) {
        for action in self.engine.handle(event, self.now) {
            match action {
                Action::AnswerPull(_, Ok(leased))
                    if leased.is_empty() && self.planted == Planted::LosesEmptyAnswers => {}
                Action::AnswerPull(id, answer) => self.answered(id, answer),
                Action::AnswerSettle(id, _) => _ = self.unanswered.remove(&id),
                Action::Copy(tag, _) if self.planted == Planted::BelievesEveryCopy => {
                    self.channel.answers.push_back(Event::Copied { tag, confirmed: true });
                }
                Action::Copy(tag, copy) => self.channel.copies.push((tag, *copy)),
                Action::Persist(leases) => {
                    self.require(
                        self.persisting.is_empty() && !self.traits.is_ordered,
                        "a lease is persisted out of turn",
                    );
                    self.persisting = leases.iter().map(|it| (it.receipt, it.delivery.body().to_vec())).collect();
                }
                // From here on the message is the journal's, so its delivery may be acked.
                Action::HandOver { receipt, .. } => {
                    self.finished.extend(self.persisted.remove(&receipt));
                    self.leases.retain(|lease| lease.receipt != receipt);
                }
                Action::Move(tag, next, copy) => self.channel.moves.push((tag, next, *copy)),
                Action::AbortCopies => (self.channel.copies, self.channel.moves) = Default::default(),
                Action::DropChannel => self.close_channel(),
                Action::MayBeStranded(_) if self.planted == Planted::CopiesNoStranded => {}
                Action::MayBeStranded(all) => self.channel.may_be_stranded.extend(all.iter().map(|it| it.tag())),
                Action::Report(_, _, receipts) => self.reports.push(receipts),
                Action::RecordAttempts(..) | Action::RecordMove(..) | Action::Record(_) | Action::Disown => {}
                request => self.channel.requests.push_back(request),
            }
        }
    }

    fn answered(&mut self, id: RequestId, answer: Result<Vec<Leased>>) {
        let (waiting, Ok(leased)) = (self.unanswered.remove(&id), answer) else { return };
        let Some(was_ready) = waiting else { return self.feed(Event::NotReceived(leased)) };
        let is_paused = self.engine.settings.policy.is_paused;
        let may_be_empty = was_ready.is_none() || is_paused || self.engine.policy().is_limited();
        self.check_limits(leased.len());
        self.require(!leased.is_empty() || may_be_empty, "a pull misses a message that was ready");
        self.require(leased.is_empty() || !is_paused, "a paused queue leases a message");
        for (index, Leased { receipt, expires_at, message, .. }) in leased.iter().enumerate() {
            if let Some(group) = self.groups.get(&message.body[..]).copied() {
                let number = |body: &[u8]| str::from_utf8(body).unwrap().parse::<u32>().unwrap();
                let in_broker = self.ready.iter().chain(self.channel.unacked.values().map(|(stored, _)| stored));
                let in_broker = in_broker.filter(|it| !self.finished.contains(&it.body()) || !it.is_moved());
                let mut earlier = in_broker.map(Stored::body).filter(|body| number(body) < number(&message.body));
                let is_in_run = |body: &[u8]| leased[..index].iter().any(|lease| lease.message.body == body);
                let is_in_order = earlier.all(|body| self.groups.get(&body) != Some(&group) || is_in_run(&body));
                self.require(is_in_order, OUT_OF_ORDER);
                // The rest of a run has gone back, unknown to its worker.
                let is_revoked = |lease: &mut Lease| self.engine.leases.get(lease.receipt, self.now.instant).is_none();
                self.leases.extract_if(.., is_revoked).for_each(drop);
            }
            let is_leased = self.leases.iter().any(|lease| lease.body == message.body && lease.ends > self.now.wall);
            self.require(!is_leased || self.repeated.contains(&message.body[..]), "a message is leased twice");
            // The time that a caller is told is rounded down.
            self.leases.push(Lease { receipt: *receipt, body: message.body.to_vec(), ends: *expires_at });
        }
        if self.planted == Planted::LeasesAgain {
            self.feed(Event::NotReceived(leased));
        }
    }

    fn take_ready(&mut self) -> Option<Stored> {
        let stored = self.ready.pop_front()?;
        self.returned = self.returned.saturating_sub(1);
        let body = Some(stored.body());
        self.unanswered.values_mut().filter(|ready| **ready == body).for_each(|ready| *ready = None);
        Some(stored)
    }

    fn close_channel(&mut self) {
        let Channel { mut unacked, copied, prefetches, may_be_stranded, is_node_lost, .. } =
            mem::take(&mut self.channel);
        // A lost node leaves only the deliveries of live consumers, and the copies of those that were reported.
        unacked.retain(|tag, (_, consumer)| {
            !is_node_lost || consumer.is_some_and(|id| prefetches.contains_key(&id)) || may_be_stranded.contains(tag)
        });
        let place = self.returned;
        self.returned += if self.traits.is_ordered { unacked.len() } else { 0 };
        for (tag, (mut stored, _)) in unacked.into_iter().rev() {
            self.repeated.extend(copied.contains(&tag).then(|| stored.body()));
            stored.deliveries = if self.planted == Planted::HidesDeliveryCounts { 1 } else { stored.deliveries };
            self.ready.insert(place, stored);
        }
        self.leases.clear();
    }

    /// A copy that is not confirmed may have reached its queue all the same.
    fn finish_copy(&mut self, failure_rate: f64) {
        if let Some((tag, next, message)) = self.channel.moves.pop() {
            let confirmed = !self.random.random_bool(failure_rate);
            self.ready.extend((confirmed || self.random.random()).then_some(Stored { message, deliveries: 0 }));
            self.channel.answers.push_back(Event::Moved { tag, next, confirmed });
        }
        if self.channel.copies.is_empty() {
            return;
        }
        let (tag, message) = self.channel.copies.remove(self.random.random_range(0..self.channel.copies.len()));
        let (stored, confirmed) = (Stored { message, deliveries: 0 }, !self.random.random_bool(failure_rate));
        if confirmed {
            self.channel.copied.insert(tag);
        }
        if confirmed || self.random.random() {
            self.repeated.extend((!confirmed).then(|| stored.body()));
            match stored.deliver(tag).read_death(&mut HashMap::new()).cause.as_str() {
                "unknown" => self.ready.push_back(stored),
                _ => _ = self.finished.insert(stored.body()),
            }
        }
        self.channel.answers.push_back(Event::Copied { tag, confirmed });
    }

    fn finish_persisting(&mut self, failure_rate: f64) {
        mem::take(&mut self.reports).into_iter().for_each(|receipts| self.feed(Event::Reported(receipts)));
        let batch = mem::take(&mut self.persisting);
        if !batch.is_empty() {
            self.persisted = batch.iter().filter(|_| !self.random.random_bool(failure_rate)).cloned().collect();
            let is_named = |receipt: &Receipt| {
                self.planted == Planted::BelievesEveryPersist || self.persisted.contains_key(receipt)
            };
            self.feed(Event::Persisted(batch.iter().map(|(receipt, _)| *receipt).filter(is_named).collect()));
        }
    }

    /// Moves one frame, in either direction.
    fn exchange(&mut self) {
        if self.random.random() {
            self.channel.requests.pop_front().into_iter().for_each(|request| self.serve(request));
            for (id, prefetch) in self.channel.prefetches.clone() {
                while self.channel.unacked.values().filter(|(_, owner)| *owner == Some(id)).count() < prefetch
                    && let Some(delivery) = self.deliver(Some(id))
                {
                    self.channel.answers.push_back(Event::Delivered(id, delivery));
                }
            }
        } else if let Some(answer) = self.channel.answers.pop_front() {
            self.feed(answer);
        }
    }

    fn deliver(&mut self, consumer: Option<ConsumerId>) -> Option<Box<Delivery>> {
        let mut stored = self.take_ready()?;
        self.channel.last_tag += 1;
        let delivery = stored.deliver(Tag(self.channel.last_tag));
        stored.deliveries += 1;
        self.channel.unacked.insert(delivery.tag(), (stored, consumer));
        Some(delivery)
    }

    fn serve(&mut self, request: Action) {
        let answer = match request {
            Action::Cancel(id) => {
                let prefetch = self.channel.prefetches.remove(&id);
                self.require(prefetch.is_some(), "a consumer is cancelled twice");
                let held = self.channel.unacked.values().filter(|(_, owner)| *owner == Some(id)).count();
                self.require(!self.traits.is_ordered || prefetch == Some(held), "a delivery can race with a cancel");
                Event::ConsumerEnded(id)
            }
            Action::Ask(ChannelRequest::Consume { id, prefetch }) => {
                let is_new = self.channel.prefetches.insert(id, prefetch.into()).is_none();
                self.require(is_new && prefetch > 0, "a consume is invalid");
                Event::ConsumerStarted
            }
            Action::Ask(ChannelRequest::Own) => Event::Owned(Ok(0)),
            Action::Ask(ChannelRequest::Count) => Event::Counted(self.ready.len()),
            Action::Ask(ChannelRequest::Get) => Event::Got(self.deliver(None)),
            Action::Ask(ChannelRequest::SendFrames { acks, requeues, .. }) => {
                self.require(!self.traits.is_ordered || requeues.is_empty(), "a message is requeued out of order");
                for tag in acks {
                    let body = self.remove_unacked(tag).body();
                    let mut others = self.ready.iter().chain(self.channel.unacked.values().map(|(stored, _)| stored));
                    let is_moved = self.traits.is_ordered && others.any(|it| it.body() == body && it.would_be_leased());
                    let is_safe = self.channel.copied.contains(&tag) || self.finished.contains(&body) || is_moved;
                    self.require(is_safe, "a message is acked before its copy is confirmed");
                }
                for tag in
                    requeues.into_iter().rev().filter(|_| self.planted != Planted::LosesRequeues).collect::<Vec<_>>()
                {
                    let stored = self.remove_unacked(tag);
                    self.repeated.extend(self.channel.copied.contains(&tag).then(|| stored.body()));
                    self.ready.push_front(stored);
                    // It can take the place of one that was counted.
                    self.unanswered.values_mut().for_each(|ready| *ready = None);
                }
                Event::FramesSent
            }
            Action::Ask(ChannelRequest::Close | ChannelRequest::CloseInOrder { .. }) => Event::ChannelClosed,
            _ => Event::ChannelOpened(self.traits),
        };
        self.channel.answers.push_back(answer);
    }

    fn remove_unacked(&mut self, tag: Tag) -> Stored {
        let (stored, consumer) = self.channel.unacked.remove(&tag).expect("a delivery is settled once");
        let is_live = consumer.is_some_and(|id| self.channel.prefetches.contains_key(&id));
        self.require(
            !is_live || self.traits.is_ordered,
            "a settle makes the broker send a message that nobody asked for",
        );
        stored
    }
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn no_message_is_leased_twice_lost_or_stranded_and_every_request_is_answered(seed in any::<u64>()) {
        prop_assert_eq!(World::new(seed, Planted::Nothing, false).run(), [""; 0]);
    }

    #[test]
    fn on_an_ordered_queue_each_group_also_keeps_its_order_and_gets_its_turn(seed in any::<u64>()) {
        prop_assert_eq!(World::new(seed, Planted::Nothing, true).run(), [""; 0]);
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 96, ..crate::seeded() })]

    #[test]
    fn with_limits_all_that_holds_and_so_do_the_limits(
        (seed, is_ordered) in any::<(u64, bool)>(),
        max_rate in prop::option::weighted(0.7, 4.0..200.0),
        max_in_flight in prop::option::weighted(0.7, 1..9u32),
    ) {
        let world = World::new(seed, Planted::Nothing, is_ordered).with_limits(max_rate, max_in_flight);
        prop_assert_eq!(world.run(), [""; 0]);
    }
}

#[test]
fn each_kind_of_planted_fault_is_caught() {
    for (planted, violation) in [
        (Planted::LeasesAgain, "a message is leased twice"),
        (Planted::BelievesEveryCopy, "a message is acked before its copy is confirmed"),
        (Planted::BelievesEveryPersist, "a message is acked before its copy is confirmed"),
        (Planted::CopiesNoStranded, "a message is lost"),
        (Planted::LosesRequeues, "a message is stranded"),
        (Planted::LosesEmptyAnswers, "a request is never answered"),
        (Planted::HidesGroups, OUT_OF_ORDER),
        (Planted::HidesDeliveryCounts, OUT_OF_ORDER),
    ] {
        let is_ordered = violation == OUT_OF_ORDER;
        assert!(
            (0..200).any(|seed| World::new(seed, planted, is_ordered).run().contains(&violation)),
            "not caught: {planted:?}"
        );
    }
}
