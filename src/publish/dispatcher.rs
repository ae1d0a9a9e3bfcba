//! The task that sends one broker's journalled messages and acts on their outcomes.
//!
//! A message whose caller is waiting is sent from memory at once. Any other belongs to the [`Backlog`].

use std::{
    collections::{BTreeSet, HashMap},
    mem,
    sync::Arc,
    time::Duration,
};

use bytesize::MIB;
use jiff::Timestamp;
use tokio::{
    sync::{mpsc, oneshot, watch},
    time::{Instant, sleep},
};

use super::{
    admission::Permit,
    backlog::{Backlog, Load},
    rule::{self, Step},
    submission::Decision,
};
use crate::{
    broker::{Broker, LinkState, Outcome, Outgoing, Publisher},
    config,
    error::{Code, Error},
    journal::{Failure, Head, Journal, Page, Stored},
    message::{Message, MessageId, later, until},
};

const SHARE: Load = Load { messages: 1024, bytes: 4 * MIB as usize };
const BUDGET: Load = Load { messages: 8192, bytes: 32 * MIB as usize };
/// How often to look for callers that have stopped waiting.
const TIDY_EVERY: Duration = Duration::from_millis(200);

pub enum Event {
    Journalled { id: MessageId, message: Arc<Message>, permit: Permit, waiter: Option<oneshot::Sender<Decision>> },
    Sent(MessageId, Outcome),
    Scanned(Page),
    Loaded(Vec<(MessageId, Option<Stored>)>),
    Drain(oneshot::Sender<()>),
    Stop(oneshot::Sender<()>),
}

struct Held {
    message: Arc<Message>,
    failed_attempts: u32,
    maybe_delivered: bool,
    /// `None` when the backlog accounts for its memory instead.
    permit: Option<Permit>,
}

pub struct Dispatcher {
    broker: Arc<str>,
    journal: Journal,
    publisher: Publisher,
    link: watch::Receiver<LinkState>,
    settings: config::Publish,
    events: mpsc::UnboundedSender<Event>,
    backlog: Backlog,
    held: HashMap<MessageId, Held>,
    /// Held for a waiting caller until the link is up.
    offline: BTreeSet<MessageId>,
    waiters: HashMap<MessageId, oneshot::Sender<Decision>>,
    last_tidy: Instant,
    draining: bool,
    drained: Vec<oneshot::Sender<()>>,
}

impl Dispatcher {
    pub fn new(
        broker: &Broker,
        journal: Journal,
        settings: config::Publish,
        events: mpsc::UnboundedSender<Event>,
        recovered: bool,
    ) -> Self {
        Self {
            broker: broker.name().clone(),
            journal,
            publisher: broker.publisher().clone(),
            link: broker.publishing(),
            settings,
            events,
            backlog: Backlog::new(SHARE, BUDGET, recovered),
            held: HashMap::new(),
            offline: BTreeSet::new(),
            waiters: HashMap::new(),
            last_tidy: Instant::now(),
            draining: false,
            drained: Vec::new(),
        }
    }

    pub async fn run(mut self, mut inbox: mpsc::UnboundedReceiver<Event>) {
        let mut events = Vec::new();
        loop {
            let due = self.backlog.wake_at().filter(|_| self.replaying());
            let pause = due.map_or(TIDY_EVERY, |due| until(due, Timestamp::now()).min(TIDY_EVERY));
            tokio::select! {
                _ = inbox.recv_many(&mut events, 1024) => {}
                Ok(()) = self.link.changed() => self.review_offline(),
                () = sleep(pause) => {}
            }
            for event in events.drain(..) {
                match event {
                    Event::Journalled { id, message, permit, waiter } => self.accept(id, message, permit, waiter),
                    Event::Sent(id, outcome) => self.conclude(id, outcome),
                    Event::Scanned(page) => self.load(page),
                    Event::Loaded(messages) => self.replay(messages),
                    Event::Drain(done) => {
                        self.draining = true;
                        self.drained.push(done);
                    }
                    Event::Stop(done) => return drop(done),
                }
            }
            if self.draining || self.last_tidy.elapsed() >= TIDY_EVERY {
                self.last_tidy = Instant::now();
                self.waiters.retain(|_, waiter| !waiter.is_closed());
                self.review_offline();
            }
            if self.held.is_empty() {
                self.drained.clear();
            }
            self.scan();
        }
    }

    fn link_is_up(&self) -> bool {
        *self.link.borrow() == LinkState::Up
    }

    fn replaying(&self) -> bool {
        self.link_is_up() && !self.draining
    }

    fn is_awaited(&self, id: MessageId) -> bool {
        self.waiters.get(&id).is_some_and(|waiter| !waiter.is_closed())
    }

    fn accept(
        &mut self,
        id: MessageId,
        message: Arc<Message>,
        permit: Permit,
        waiter: Option<oneshot::Sender<Decision>>,
    ) {
        let up = self.link_is_up();
        let permit = match waiter {
            Some(waiter) => {
                self.waiters.insert(id, waiter);
                Some(permit)
            }
            None if !up => return self.backlog.leave(id),
            None => {
                let head = Head { id, destination: message.destination.clone(), weight: message.weight(), due: None };
                if !self.backlog.offer(head) {
                    return;
                }
                None
            }
        };
        self.held.insert(id, Held { message, failed_attempts: 0, maybe_delivered: false, permit });
        if up {
            self.send(id, false);
        } else {
            self.offline.insert(id);
        }
    }

    fn send(&self, id: MessageId, alone: bool) {
        let events = self.events.clone();
        let message = Outgoing::new(id, &self.held[&id].message);
        self.publisher.send(message, alone, move |outcome| _ = events.send(Event::Sent(id, outcome)));
    }

    /// Sends a message that has had to wait, unless its `ttl` ran out meanwhile.
    fn send_late(&mut self, id: MessageId, alone: bool) {
        if self.held[&id].message.expires_at().is_none_or(|expiry| expiry > Timestamp::now()) {
            return self.send(id, alone);
        }
        let held = self.let_go(id);
        let error = Code::MessageExpired.with("the message's ttl ran out before the broker could take it");
        if held.maybe_delivered || !self.refuse(id, error) {
            tracing::warn!(%id, to = %held.message.destination, "a message's ttl ran out in the journal; it is not sent");
            self.give_up(
                id,
                "an earlier send may have been delivered, and the ttl ran out before another could be made".into(),
            );
            self.journal.remove(id);
        }
    }

    fn conclude(&mut self, id: MessageId, outcome: Outcome) {
        let Some(held) = self.held.get_mut(&id) else { return };
        match rule::step(outcome, &mut held.maybe_delivered) {
            Step::Confirm => {
                self.let_go(id);
                self.journal.remove(id);
                if let Some(waiter) = self.waiters.remove(&id) {
                    let _ = waiter.send(Decision::Confirmed);
                }
            }
            Step::Refuse(error) if self.refuse(id, error.clone()) => drop(self.let_go(id)),
            Step::Refuse(error) | Step::Fail(error) => self.fail(id, &error),
            Step::Resend { alone } => self.resend(id, alone),
        }
    }

    /// False if nobody is left to tell, in which case the gateway still keeps the message.
    fn refuse(&mut self, id: MessageId, error: Error) -> bool {
        let (flushed, removed) = oneshot::channel();
        let told =
            self.waiters.remove(&id).is_some_and(|waiter| waiter.send(Decision::Refused { error, removed }).is_ok());
        if told {
            self.journal.remove_now(id, flushed);
        }
        told
    }

    fn give_up(&mut self, id: MessageId, why: String) {
        if let Some(waiter) = self.waiters.remove(&id) {
            let _ = waiter.send(Decision::GivenUp(why));
        }
    }

    fn fail(&mut self, id: MessageId, error: &Error) {
        let held = self.let_go(id);
        let (attempts, now, to) = (held.failed_attempts + 1, Timestamp::now(), &held.message.destination);
        let due = (attempts < self.settings.max_attempts).then(|| later(now, self.settings.backoff.after(attempts)));
        self.journal.set_aside(id, Failure { attempts, error: error.to_string(), due });
        if let Some(due) = due {
            tracing::debug!(%id, %to, attempts, %error, "a send failed; it will be retried");
            self.backlog.retry_at(due, now);
        } else {
            let broker = &*self.broker;
            tracing::error!(%id, broker, %to, attempts, %error, "message parked: it stays in the journal and is not retried");
            self.give_up(
                id,
                format!("the message may have reached a queue, so the gateway keeps it, parked, after this: {error}"),
            );
        }
    }

    fn resend(&mut self, id: MessageId, alone: bool) {
        let awaited = self.held[&id].permit.is_some() && self.is_awaited(id);
        if self.link_is_up() && (awaited || alone) {
            self.send_late(id, alone);
        } else if awaited && !self.draining {
            self.offline.insert(id);
        } else if self.let_go(id).failed_attempts == 0 {
            self.backlog.leave(id);
        } else {
            self.backlog.retry_at(Timestamp::MIN, Timestamp::now());
        }
    }

    /// Sends what waited for the link if it is up, and leaves to the backlog what nobody waits for any more.
    fn review_offline(&mut self) {
        for id in mem::take(&mut self.offline) {
            self.resend(id, false);
        }
    }

    fn let_go(&mut self, id: MessageId) -> Held {
        self.backlog.release(id);
        self.held.remove(&id).expect("only a held message is let go")
    }

    fn scan(&mut self) {
        if self.replaying()
            && let Some((shelf, ids)) = self.backlog.next_scan(Timestamp::now())
        {
            let events = self.events.clone();
            self.journal.scan(self.broker.clone(), shelf, ids, move |page| _ = events.send(Event::Scanned(page)));
        }
    }

    fn load(&mut self, page: Page) {
        let ids = self.backlog.scanned(page, Timestamp::now(), |id| self.held.contains_key(&id));
        if ids.is_empty() {
            return self.backlog.loaded();
        }
        let events = self.events.clone();
        self.journal.load(ids, move |messages| _ = events.send(Event::Loaded(messages)));
    }

    fn replay(&mut self, messages: Vec<(MessageId, Option<Stored>)>) {
        self.backlog.loaded();
        let now = Timestamp::now();
        let ready = |failure: &Failure| failure.due.is_some_and(|due| due <= now);
        for (id, stored) in messages {
            // Since the scan, it may have been confirmed, or have failed again.
            match stored.filter(|stored| !self.draining && stored.failure.as_ref().is_none_or(ready)) {
                Some(Stored { message, failure }) => {
                    let failed_attempts = failure.map_or(0, |failure| failure.attempts);
                    self.held.insert(
                        id,
                        Held { message: message.into(), failed_attempts, maybe_delivered: true, permit: None },
                    );
                    self.send_late(id, false);
                }
                None => self.backlog.release(id),
            }
        }
    }
}
