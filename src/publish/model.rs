//! A seeded model test: the real outbox, dispatcher and journal, with simulated callers, operator and broker.
//!
//! Each history is played once as it is, and once more with a power cut after each of its steps.

use std::{
    collections::{BTreeMap, HashSet, VecDeque},
    sync::Arc,
    time::Duration,
};

use bytesize::ByteSize;
use futures_util::{FutureExt, StreamExt, future::BoxFuture, stream::FuturesUnordered};
use jiff::Timestamp;
use parking_lot::Mutex;
use proptest::prelude::*;
use tokio::sync::{mpsc, oneshot};

use super::{
    Outbox, PublishOutcome,
    dispatcher::{Dispatcher, Event},
    submission::Accepted,
};
use crate::{
    broker::Outcome,
    config::Config,
    error::{Code, Error, Result},
    journal::{
        Change, State, Status,
        simulated::{Memory, Simulated},
    },
    message::{Message, MessageId, ShortText, later, tests::sample},
    quota::{Quota, Tenant},
};

#[derive(Clone, Copy, Debug)]
enum Decision {
    Publish {
        key: Option<u8>,
        wait: bool,
        is_grouped: bool,
    },
    /// One of the waiting callers reaches its deadline, or hangs up.
    TimeOut(usize),
    HangUp(usize),
    Apply,
    Flush,
    Answer,
    Dispatch,
    /// Applies, answers and dispatches until nothing moves.
    Settle,
    Broker(Reply),
    Link(bool),
    Cancel(usize),
    Retry(usize),
    Wait,
    PowerCut,
}

#[derive(Clone, Copy, Debug)]
enum Reply {
    Confirm,
    Return,
    /// One queue of several takes it.
    PartialNack,
    QueueFull,
    BrokenConnection,
    Silence {
        delivered: bool,
    },
}

struct Caller {
    body: u8,
    deadline: Option<oneshot::Sender<()>>,
    /// This polls its one future only when that has been woken, as the runtime would.
    outcomes: FuturesUnordered<BoxFuture<'static, Option<Vec<PublishOutcome>>>>,
}

/// The state that a power cut destroys.
struct Process {
    journal: Simulated,
    outbox: Outbox,
    dispatcher: Dispatcher,
    inbox: mpsc::UnboundedReceiver<Event>,
    sends: Arc<Mutex<VecDeque<(MessageId, u8)>>>,
    callers: Vec<Caller>,
    cancels: Vec<BoxFuture<'static, Result<Status>>>,
}

/// A body identifies one logical message: requests have the same body exactly if they have the same key.
struct World {
    config: Config,
    now: Timestamp,
    process: Process,
    next_body: u8,
    /// Requests by body that have not been refused.
    unrefused: BTreeMap<u8, usize>,
    told: Vec<(u8, Accepted)>,
    delivered: Vec<(MessageId, u8)>,
    /// Messages that must never be sent again.
    sealed: HashSet<MessageId>,
    cancelled: HashSet<MessageId>,
    /// The bodies of the messages that have a group. There is only one.
    grouped: HashSet<u8>,
    /// Those that the broker has replied to.
    sent: Vec<MessageId>,
    faults: bool,
}

impl Process {
    fn start(disk: Memory, config: &Config) -> Self {
        let journal = Simulated::open(disk, config);
        let (outbox, inbox) = Outbox::new(
            "default".into(),
            journal.journal.clone(),
            Quota::bytes(ByteSize::mib(1), Code::Overloaded, ""),
        );
        let sends = Arc::new(Mutex::new(VecDeque::new()));
        let line = sends.clone();
        let sender = Box::new(move |id, message: &Message, _| line.lock().push_back((id, message.body[0])));
        let recovered = journal.totals().brokers.values().any(|counts| counts.pending > 0);
        let dispatcher = Dispatcher::new(&outbox, sender, config.publish, recovered);
        Self { journal, outbox, dispatcher, inbox, sends, callers: Vec::new(), cancels: Vec::new() }
    }
}

impl World {
    fn new() -> Self {
        let mut config = Config::default();
        config.publish.max_attempts = 2;
        // Only a full queue leads to a second pause.
        config.publish.backoff.max = config.publish.backoff.initial;
        let mut world = Self {
            process: Process::start(Memory::default(), &config),
            config,
            now: sample("q", vec![]).accepted_at,
            next_body: 100,
            unrefused: BTreeMap::new(),
            told: Vec::new(),
            delivered: Vec::new(),
            sealed: HashSet::new(),
            cancelled: HashSet::new(),
            grouped: HashSet::new(),
            sent: Vec::new(),
            faults: false,
        };
        world.decide(Decision::Link(true));
        world
    }

    fn decide(&mut self, decide: Decision) {
        let (process, now) = (&mut self.process, self.now);
        let (waiting, known) = (process.callers.len(), self.told.len());
        match decide {
            Decision::Publish { key, wait, is_grouped } => self.publish(key, wait, is_grouped),
            Decision::TimeOut(n) if waiting > 0 => drop(process.callers[n % waiting].deadline.take()),
            Decision::HangUp(n) if waiting > 0 => drop(process.callers.remove(n % waiting)),
            Decision::Apply => drop(process.journal.apply(now)),
            Decision::Flush => process.journal.flush(),
            Decision::Answer => process.journal.answer(now),
            Decision::Dispatch => drop(self.dispatch()),
            Decision::Settle => self.settle(),
            Decision::Broker(reply) => self.reply(reply),
            Decision::Link(up) => process.dispatcher.set_link(up, now),
            Decision::Cancel(n) if known > 0 => {
                process.cancels.push(process.outbox.cancel(self.told[n % known].1.id).boxed())
            }
            Decision::Retry(n) if known > 0 => {
                process.journal.journal.record(self.told[n % known].1.id, Change::Retried)
            }
            Decision::Wait => {
                self.now = later(now, Duration::from_millis(1100));
                process.journal.run_maintenance(self.now);
            }
            Decision::PowerCut => {
                self.delivered.extend(process.sends.lock().drain(..));
                self.process = Process::start(self.process.journal.survivor(), &self.config);
                self.process.dispatcher.set_link(true, now);
                self.faults = true;
            }
            _ => {}
        }
        self.listen();
    }

    fn publish(&mut self, key: Option<u8>, wait: bool, is_grouped: bool) {
        self.next_body += 1;
        let body = key.unwrap_or(self.next_body);
        let mut message = sample("q", vec![body]);
        message.properties.idempotency_key = key.map(|key| key.to_string());
        let is_grouped = key.map_or(is_grouped, |key| key == 0);
        message.properties.group = is_grouped.then(|| ShortText::new("group").unwrap());
        self.grouped.extend(is_grouped.then_some(body));
        let (deadline, reached) = oneshot::channel();
        let mut submission = self.process.outbox.submit(vec![(message, None)], Tenant::WHOLE, wait);
        let outcomes = async move { submission.outcomes_by(reached.map(drop)).await };
        self.process.callers.push(Caller {
            body,
            deadline: Some(deadline),
            outcomes: [outcomes.boxed()].into_iter().collect(),
        });
        *self.unrefused.entry(body).or_default() += 1;
    }

    fn dispatch(&mut self) -> bool {
        let Process { dispatcher, inbox, sends, journal, .. } = &mut self.process;
        let before = sends.lock().len();
        let handled = inbox.try_recv().map(|event| dispatcher.handle(event, self.now)).is_ok();
        dispatcher.advance(self.now);
        for (id, _) in sends.lock().iter().skip(before) {
            assert!(journal.durable(*id).is_some(), "{id} was sent before it was flushed");
            assert!(!self.sealed.contains(id), "{id} was sent after its last word");
        }
        handled
    }

    fn settle(&mut self) {
        for _ in 0..1000 {
            let mut moved = self.dispatch();
            moved |= self.process.journal.apply(self.now);
            self.process.journal.answer(self.now);
            self.listen();
            if !moved && self.process.inbox.is_empty() {
                return;
            }
        }
        panic!("it never comes to rest");
    }

    fn reply(&mut self, reply: Reply) {
        let Some((id, body)) = self.process.sends.lock().pop_front() else { return };
        let (outcome, delivered) = match reply {
            Reply::Confirm => (Outcome::Confirmed, true),
            Reply::Return => (Outcome::Refused(Code::Unroutable.with("no")), false),
            Reply::PartialNack => (Outcome::Full { error: Error::invalid("no"), owed: Some(Vec::new()) }, true),
            Reply::QueueFull => (Outcome::Refused(Code::BrokerRefused.with("no")), false),
            Reply::BrokenConnection => (Outcome::Faulted(Error::invalid("no")), true),
            Reply::Silence { delivered } => (Outcome::Unknown { suspect: false }, delivered),
        };
        self.sent.push(id);
        self.faults |= delivered && outcome != Outcome::Confirmed;
        self.delivered.extend(delivered.then_some((id, body)));
        self.process.outbox.events.send(Event::Sent(id, outcome)).unwrap();
    }

    /// Checks each answer at the moment when the caller receives it.
    fn listen(&mut self) {
        let Process { callers, cancels, journal, .. } = &mut self.process;
        callers.retain_mut(|caller| {
            let Some(outcomes) = caller.outcomes.next().now_or_never().flatten() else { return true };
            let outcome = outcomes.unwrap().remove(0);
            let Some(accepted @ Accepted { id, state, .. }) = outcome.accepted else {
                *self.unrefused.get_mut(&caller.body).unwrap() -= 1;
                return false;
            };
            let delivered = self.delivered.iter().any(|(other, _)| *other == id);
            assert!(state != State::Confirmed || delivered, "{id} is confirmed, and the broker does not have it");
            assert!(delivered || journal.durable(id).is_some(), "{id} is {state}, and is not on the disk");
            self.sealed.extend((state == State::Confirmed && outcome.keyed).then_some(id));
            self.told.push((caller.body, accepted));
            false
        });
        cancels.retain_mut(|cancel| match cancel.now_or_never() {
            Some(Ok(Status { id, .. })) => {
                self.sealed.insert(id);
                self.cancelled.insert(id);
                false
            }
            unfinished => unfinished.is_none(),
        });
    }

    /// Confirms every send until nothing is pending, then checks for lost and repeated messages.
    fn finish(mut self) {
        self.decide(Decision::Link(true));
        for round in 0..9 {
            self.decide(Decision::Wait);
            self.settle();
            while !self.process.sends.lock().is_empty() {
                self.reply(Reply::Confirm);
                self.settle();
            }
            (0..if round == 2 { self.told.len() } else { 0 }).for_each(|n| self.decide(Decision::Retry(n)));
            // One whose caller hung up can be parked too, and hold up its group.
            let parked = self.sent.iter().filter(|_| round == 4);
            parked.for_each(|id| self.process.journal.journal.record(*id, Change::Retried));
        }
        assert!(self.process.callers.is_empty(), "a caller never got its outcome");
        assert!(self.process.journal.totals().brokers.values().all(|counts| counts.pending == 0), "a message is stuck");
        for (body, Accepted { id, .. }) in &self.told {
            assert!(self.delivered.contains(&(*id, *body)) || self.cancelled.contains(id), "{id} was lost");
            assert!(
                self.told.iter().all(|(other, accepted)| other != body || accepted.id == *id),
                "one key has two ids"
            );
        }
        let mut seen = HashSet::new();
        let first_deliveries =
            self.delivered.iter().filter(|(id, body)| self.grouped.contains(body) && seen.insert(*id));
        assert!(first_deliveries.map(|(id, _)| id).collect::<Vec<_>>().is_sorted(), "a message overtook its group");
        for (id, body) in &self.delivered {
            assert!(self.unrefused[body] > 0, "{id} was refused, and delivered");
            let copies: Vec<_> = self.delivered.iter().filter(|(_, other)| other == body).collect();
            assert!(copies.iter().all(|(other, _)| other == id), "one message arrived under two ids");
            assert!(self.faults || copies.len() == 1, "{id} was repeated with no fault");
        }
    }
}

fn any_step() -> impl Strategy<Value = Decision> {
    use Reply::*;
    let replies = vec![
        Confirm,
        Confirm,
        Return,
        Return,
        Return,
        PartialNack,
        QueueFull,
        BrokenConnection,
        Silence { delivered: true },
        Silence { delivered: false },
    ];
    prop_oneof![
        5 => (prop::option::weighted(0.5, 0..2u8), prop::bool::weighted(0.7), any::<bool>())
            .prop_map(|(key, wait, is_grouped)| Decision::Publish { key, wait, is_grouped }),
        9 => prop::sample::select(vec![Decision::Apply, Decision::Apply, Decision::Flush, Decision::Answer, Decision::Dispatch, Decision::Dispatch]),
        5 => Just(Decision::Settle),
        5 => prop::sample::select(replies).prop_map(Decision::Broker),
        1 => prop::bool::weighted(0.6).prop_map(Decision::Link),
        2 => Just(Decision::Wait),
        3 => (0..4usize, 0..9usize).prop_map(|(kind, n)| [Decision::TimeOut, Decision::HangUp, Decision::Cancel, Decision::Retry][kind](n)),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 150, ..crate::seeded() })]

    #[test]
    fn the_keeper_rule_holds_with_a_power_cut_at_any_step(steps in prop::collection::vec(any_step(), 10..45)) {
        for cut in (0..=steps.len()).map(Some).chain([None]) {
            let (mut world, (before, after)) = (World::new(), steps.split_at(cut.unwrap_or(0)));
            let history = before.iter().copied().chain(cut.map(|_| Decision::PowerCut)).chain(after.iter().copied());
            history.for_each(|decide| world.decide(decide));
            world.finish();
        }
    }
}
