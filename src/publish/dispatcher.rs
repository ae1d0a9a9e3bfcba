//! Sends one broker's journalled messages and acts on their outcomes. It reads no clock and never waits.
//!
//! A message whose caller is waiting is sent from memory at once. Any other belongs to the [`Backlog`]. The journal
//! holds back a message that has a group until the one before it is finished.

use std::{collections::BTreeSet, mem, ops::ControlFlow, sync::Arc, time::Duration};

use bytesize::MIB;
use foldhash::HashMap;
use futures_util::{FutureExt, future::BoxFuture};
use jiff::Timestamp;
use tokio::sync::{mpsc, oneshot};

use super::{
    Outbox, REVIEW_EVERY,
    backlog::{Backlog, MemoryUse, Request},
    decision::{self, Decision},
};
use crate::{
    broker::Outcome,
    config,
    error::{Code, Error, Result},
    journal::{
        Change, FoundMessage, Journal, JournalOutcome, MessageSummary, Notice, OutcomeSlot, Page, State, Status,
    },
    message::{Message, MessageId, Properties, QueueName, later, until},
    quota::Permit,
};

const SHARE: MemoryUse = MemoryUse { messages: 1024, bytes: 4 * MIB as usize };
const BUDGET: MemoryUse = MemoryUse { messages: 8192, bytes: 32 * MIB as usize };

/// Makes one send, which ends in an [`Event::Sent`].
pub type Sender = Box<dyn Fn(MessageId, &Message, Attempt) + Send>;

pub struct Attempt {
    /// Send it on a channel of its own, because it may be what closed a shared one.
    pub isolate: bool,
    /// The broker has refused or nacked an earlier send.
    pub has_failed: bool,
    /// The queues of its exchange that still lack an earlier message of its group.
    pub behind: Vec<QueueName>,
}

pub enum Event {
    Journalled {
        id: MessageId,
        message: Arc<Message>,
        permit: Permit,
        slot: Option<OutcomeSlot>,
        is_blocked: bool,
    },
    Sent(MessageId, Outcome),
    Notice(Notice),
    Scanned(Page),
    Loaded(Vec<(MessageId, Option<FoundMessage>)>),
    Cancel(MessageId, oneshot::Sender<Result<BoxFuture<'static, Result<Status>>>>),
    /// Whether to leave alone the messages that have no waiting caller.
    HoldReplay(bool),
    Drain(oneshot::Sender<()>),
    /// Undoes [`Self::Drain`].
    Resume,
    Stop(oneshot::Sender<()>),
}

struct Held {
    message: Arc<Message>,
    /// The failures that count towards parking, or `None` if this is not a retry.
    failures: Option<u32>,
    /// The sends that have had an outcome.
    attempts: u32,
    maybe_delivered: bool,
    /// `None` when the backlog accounts for its memory instead.
    caller: Option<(OutcomeSlot, Permit)>,
}

pub struct Dispatcher {
    broker: Arc<str>,
    journal: Journal,
    sender: Sender,
    link_is_up: bool,
    settings: config::Publish,
    events: mpsc::UnboundedSender<Event>,
    backlog: Backlog,
    held: HashMap<MessageId, Held>,
    /// Messages whose callers wait while the link is down.
    offline: BTreeSet<MessageId>,
    /// Messages whose callers wait while an earlier one of their group is unsent. The rest of `held` is in flight.
    blocked: BTreeSet<MessageId>,
    /// Retries that need not wait for their time, because their turn in their group has come.
    woken: BTreeSet<MessageId>,
    last_review: Timestamp,
    is_replay_held: bool,
    draining: bool,
    drained: Vec<oneshot::Sender<()>>,
}

impl Held {
    fn is_awaited(&self) -> bool {
        self.slot().is_some_and(OutcomeSlot::is_open)
    }

    fn slot(&self) -> Option<&OutcomeSlot> {
        self.caller.as_ref().map(|(slot, _)| slot)
    }
}

fn summary(id: MessageId, message: &Message, due: Option<Timestamp>) -> MessageSummary {
    MessageSummary { id, destination: message.destination.clone(), weight: message.weight(), due }
}

/// A number from 0 to 1 that differs between messages and attempts.
fn spread(id: MessageId, attempts: u32) -> f64 {
    f64::from(crc32fast::hash(&[&id.to_bytes()[..], &attempts.to_be_bytes()].concat())) / f64::from(u32::MAX)
}

impl Dispatcher {
    pub fn new(outbox: &Outbox, sender: Sender, settings: config::Publish, recovered: bool) -> Self {
        Self {
            broker: outbox.broker.clone(),
            journal: outbox.journal.clone(),
            sender,
            link_is_up: false,
            settings,
            events: outbox.events.clone(),
            backlog: Backlog::new(SHARE, BUDGET, recovered),
            held: HashMap::default(),
            offline: BTreeSet::new(),
            blocked: BTreeSet::new(),
            woken: BTreeSet::new(),
            last_review: Timestamp::MIN,
            is_replay_held: false,
            draining: false,
            drained: Vec::new(),
        }
    }

    pub fn wake_at(&self) -> Option<Timestamp> {
        self.backlog.wake_at().filter(|_| self.replaying())
    }

    pub fn set_link(&mut self, up: bool, now: Timestamp) {
        if mem::replace(&mut self.link_is_up, up) != up {
            self.review_offline(now);
        }
    }

    pub fn handle(&mut self, event: Event, now: Timestamp) -> ControlFlow<()> {
        match event {
            Event::Journalled { id, message, permit, slot, is_blocked: false } => {
                self.accept(id, message, permit, slot)
            }
            Event::Journalled { id, message, permit, slot: Some(slot), .. } => {
                self.held.insert(
                    id,
                    Held { message, failures: None, attempts: 0, maybe_delivered: false, caller: Some((slot, permit)) },
                );
                self.blocked.insert(id);
            }
            Event::Journalled { .. } => {}
            Event::Sent(id, outcome) => self.handle_outcome(id, outcome, now),
            Event::Notice(Notice::Due(summary)) => self.backlog.schedule_retry(summary, now),
            Event::Notice(Notice::Unblocked(summary)) => self.unblock(summary, now),
            Event::Notice(Notice::Added(id)) => self.backlog.leave_on_disk(id),
            Event::HoldReplay(is_held) => self.is_replay_held = is_held,
            Event::Resume => self.draining = false,
            Event::Scanned(page) => self.load(page, now),
            Event::Loaded(messages) => self.replay(messages, now),
            Event::Cancel(id, done) => drop(done.send(self.cancel(id))),
            Event::Drain(done) => {
                self.draining = true;
                self.drained.push(done);
            }
            Event::Stop(_done) => return ControlFlow::Break(()),
        }
        ControlFlow::Continue(())
    }

    /// Call it after each run of events.
    pub fn advance(&mut self, now: Timestamp) {
        if self.draining || now.duration_since(self.last_review).unsigned_abs() >= REVIEW_EVERY {
            self.last_review = now;
            self.review_offline(now);
            let held = &mut self.held;
            self.blocked.retain(|id| held[id].is_awaited() || held.remove(id).is_none());
        }
        if self.held.is_empty() {
            self.drained.clear();
        }
        if self.replaying()
            && let Some(request) = self.backlog.next_request(now)
        {
            self.request(request);
        }
    }

    fn request(&self, request: Request) {
        let events = self.events.clone();
        match request {
            Request::Scan(index, ids) => {
                self.journal.scan(self.broker.clone(), index, ids, move |page| _ = events.send(Event::Scanned(page)))
            }
            Request::Load(ids) => self.journal.load(ids, move |messages| _ = events.send(Event::Loaded(messages))),
        }
    }

    fn replaying(&self) -> bool {
        self.link_is_up && !self.draining && !self.is_replay_held
    }

    fn accept(&mut self, id: MessageId, message: Arc<Message>, permit: Permit, slot: Option<OutcomeSlot>) {
        if slot.is_none() {
            if !self.link_is_up {
                return self.backlog.leave_on_disk(id);
            } else if !self.backlog.offer(summary(id, &message, None)) {
                return;
            }
        }
        let caller = slot.map(|slot| (slot, permit));
        self.held.insert(id, Held { message, failures: None, attempts: 0, maybe_delivered: false, caller });
        if self.link_is_up {
            self.send(id, false);
        } else {
            self.offline.insert(id);
        }
    }

    fn unblock(&mut self, summary: MessageSummary, now: Timestamp) {
        let id = summary.id;
        if self.blocked.remove(&id) {
            if self.held[&id].is_awaited() {
                return self.resend(id, false, now);
            }
            self.release(id);
        }
        if summary.due.is_some() || self.held.contains_key(&id) {
            self.woken.insert(id);
        }
        if !self.held.contains_key(&id) {
            self.backlog.unblock(summary, now);
        }
    }

    /// Refuses the later messages of the same batch and group too, so that sending them all again keeps their order.
    fn refuse(&mut self, id: MessageId, error: Error) {
        let first = self.held[&id].message.clone();
        let follows = |later: &Message| {
            (&later.properties.group, &later.destination, &later.owner, later.accepted_at)
                == (&first.properties.group, &first.destination, &first.owner, first.accepted_at)
        };
        let is_refused = |id: &MessageId| {
            follows(&self.held[id].message) && self.held[id].slot().is_some_and(OutcomeSlot::begin_refusal)
        };
        let later: Vec<_> =
            first.properties.group.iter().flat_map(|_| self.blocked.range(id..)).copied().filter(is_refused).collect();
        for later in later {
            self.end(later, Change::Refused(error.clone().at("an earlier message of its group was refused")));
        }
        self.end(id, Change::Refused(error));
    }

    fn send(&self, id: MessageId, isolate: bool) {
        let Held { message, failures, .. } = &self.held[&id];
        let behind = self.journal.queues_behind(&self.broker, id, message);
        (self.sender)(id, message, Attempt { isolate, has_failed: failures.is_some(), behind });
    }

    /// Sends a message that has had to wait, unless its `ttl` ran out meanwhile.
    fn send_late(&mut self, id: MessageId, isolate: bool, now: Timestamp) {
        let held = &self.held[&id];
        if held.message.expires_at().is_none_or(|expiry| expiry > now) {
            return self.send(id, isolate);
        }
        let refused = !held.maybe_delivered && held.slot().is_some_and(OutcomeSlot::begin_refusal);
        let error = Code::MessageExpired.with("the message's ttl ran out before the broker could take it");
        self.end(id, if refused { Change::Refused(error) } else { Change::Expired });
    }

    fn handle_outcome(&mut self, id: MessageId, outcome: Outcome, now: Timestamp) {
        let Some(held) = self.held.get_mut(&id) else { return };
        // A queue that is deleted takes with it what it was owed.
        let is_owed = held.message.owed.as_ref().is_some_and(|queues| !queues.is_empty());
        let is_gone = is_owed && matches!(outcome, Outcome::Refused(Error { code: Code::QueueNotFound, .. }));
        let outcome = if is_gone { Outcome::Confirmed } else { outcome };
        if let (Outcome::Broadcast { is_routed }, Some(slot)) = (&outcome, held.slot()) {
            slot.set_routed(*is_routed);
        }
        match decision::decide(outcome, &mut held.maybe_delivered) {
            Decision::Confirm => {
                crate::crash::point("confirmed");
                // The journal answers for a message with a key or a group, since it may have to flush the confirm first.
                // A delayed one must be in the shared log before its caller hears of it.
                let Properties { idempotency_key, group, .. } = &held.message.properties;
                let is_plain = idempotency_key.is_none() && group.is_none() && held.message.deliver_at.is_none();
                if let Some(slot) = held.slot().filter(|_| is_plain) {
                    slot.resolve(JournalOutcome::Reached(State::Confirmed, None));
                }
                self.end(id, Change::Confirmed);
            }
            Decision::Refuse(error) | Decision::QueueFull { error, may_refuse: true }
                if held.slot().is_some_and(OutcomeSlot::begin_refusal) =>
            {
                self.refuse(id, error)
            }
            Decision::QueueFull { error, .. } => self.wait_for_room(id, &error, true, None, now),
            Decision::Wait { error, owed } => self.wait_for_room(id, &error, owed.is_some(), owed, now),
            Decision::Refuse(error) | Decision::Fail(error) => self.fail(id, &error, now),
            Decision::Resend { isolate } => self.resend(id, isolate, now),
        }
    }

    fn fail(&mut self, id: MessageId, error: &Error, now: Timestamp) {
        let failures = self.held[&id].failures.unwrap_or(0).saturating_add(1);
        let retry_at =
            (failures < self.settings.max_attempts).then(|| later(now, self.settings.backoff.after(failures)));
        tracing::debug!(%id, failures, %error, "a send failed");
        self.end(id, Change::Failed { error: error.to_string(), retry_at: retry_at.map(Into::into) });
    }

    fn wait_for_room(
        &mut self,
        id: MessageId,
        error: &Error,
        was_sent: bool,
        owed: Option<Vec<QueueName>>,
        now: Timestamp,
    ) {
        let Held { message, attempts, .. } = &self.held[&id];
        let backoff = self.settings.backoff;
        let pause = match was_sent {
            _ if self.woken.contains(&id) => Duration::ZERO,
            true => backoff.after(attempts.saturating_add(1)),
            // Counting these would pass the long backoff of a group's first message on to each that follows.
            false => until(now, message.accepted_at).clamp(backoff.initial, backoff.max),
        };
        // Retries that came all at once would fill a short queue, and then leave it empty for the whole pause.
        let retry_at = later(now, pause.mul_f64(0.5 + spread(id, *attempts) / 2.0)).into();
        self.end(id, Change::Waits { error: error.to_string(), retry_at, was_sent, owed });
    }

    fn resend(&mut self, id: MessageId, isolate: bool, now: Timestamp) {
        let awaited = self.held[&id].is_awaited();
        let has_expired = self.held[&id].message.expires_at().is_some_and(|expiry| expiry <= now);
        if (self.link_is_up && (awaited || isolate)) || (awaited && has_expired) {
            self.send_late(id, isolate, now);
        } else if awaited && !self.draining {
            self.offline.insert(id);
        } else if let Some(Held { message, failures: Some(_), .. }) = self.release(id) {
            self.backlog.schedule_retry(summary(id, &message, Some(now)), now);
        } else {
            self.backlog.leave_on_disk(id);
        }
    }

    /// Sends the offline messages if the link is up, and hands those with no waiting caller to the backlog.
    fn review_offline(&mut self, now: Timestamp) {
        for id in mem::take(&mut self.offline) {
            self.resend(id, false, now);
        }
    }

    fn cancel(&mut self, id: MessageId) -> Result<BoxFuture<'static, Result<Status>>> {
        if self.held.contains_key(&id) && !self.offline.remove(&id) && !self.blocked.contains(&id) {
            return Err(Code::MessageInFlight.with("it is too late to cancel: the message is on its way to the broker"));
        }
        self.release(id);
        Ok(self.journal.change(id, Change::Cancelled).boxed())
    }

    fn end(&mut self, id: MessageId, change: Change) {
        self.journal.record(id, change);
        self.release(id);
    }

    fn release(&mut self, id: MessageId) -> Option<Held> {
        self.backlog.release(id);
        self.blocked.remove(&id);
        self.woken.remove(&id);
        self.held.remove(&id)
    }

    fn load(&mut self, page: Page, now: Timestamp) {
        let ids = self.backlog.scanned(page, now, |id| self.held.contains_key(&id));
        if ids.is_empty() {
            return self.backlog.loaded();
        }
        self.request(Request::Load(ids));
    }

    fn replay(&mut self, messages: Vec<(MessageId, Option<FoundMessage>)>, now: Timestamp) {
        self.backlog.loaded();
        for (id, found) in messages {
            let is_woken = self.woken.remove(&id);
            // The message may have been confirmed or have failed since the scan, or been cancelled since the load.
            let ready = |FoundMessage { status, .. }: &FoundMessage| {
                let is_due = is_woken || status.progress.next_attempt_at.is_none_or(|due| due.get() <= now);
                status.state() == State::Pending && is_due
            };
            // If it is not sent now, as when the clock has gone back, nothing else would bring it up again.
            match found.as_ref().filter(|found| self.draining || !ready(found)).map(|it| MessageSummary::of(&it.status))
            {
                Some(Ok(summary @ MessageSummary { due: Some(_), .. })) => self.backlog.schedule_retry(summary, now),
                Some(_) if self.draining => self.backlog.leave_on_disk(id),
                _ => {}
            }
            match found.filter(|found| !self.draining && self.backlog.has_claimed(id) && ready(found)) {
                Some(FoundMessage { status: Status { progress, .. }, message: Some(message) }) => {
                    let failures = progress.next_attempt_at.map(|_| progress.failures);
                    self.held.insert(
                        id,
                        Held {
                            message: message.into(),
                            failures,
                            attempts: progress.attempts,
                            maybe_delivered: true,
                            caller: None,
                        },
                    );
                    self.send_late(id, false, now);
                }
                _ => self.backlog.release(id),
            }
        }
    }
}
