//! The publish path: journals each accepted message, sends it, and keeps it until the broker confirms it.

mod admission;
mod backlog;
mod decision;
mod dispatcher;
#[cfg(test)]
mod model;
mod retry_schedule;
mod submission;

use std::{sync::Arc, time::Duration};

use futures_util::{FutureExt, future::OptionFuture};
use jiff::Timestamp;
use tokio::{
    sync::{mpsc, oneshot, watch},
    time::{Instant, sleep},
};

pub use submission::{PublishOutcome, Submission};

use self::dispatcher::{Attempt, Dispatcher, Event, Sender};
use crate::{
    broker::{Broker, LinkState, Outcome, Outgoing},
    config,
    error::{Error, Result},
    journal::{Change, Journal, Status},
    message::{Message, MessageId, until},
    quota::Quota,
    telemetry::{metrics::METRICS, spawn_vital},
};

/// How often to look for callers that have stopped waiting.
const REVIEW_EVERY: Duration = Duration::from_millis(200);

/// A message to publish, and the error that refuses it unless its idempotency key shows it to be a duplicate.
pub type Candidate = (Message, Option<Error>);

/// Publishing to one broker.
pub struct Outbox {
    broker: Arc<str>,
    journal: Journal,
    admission: Quota,
    /// Counts the messages whose callers await an answer, or whose append is still queued.
    unanswered: Quota,
    /// It needs no bound: every event concerns messages that hold an admission permit or count against the backlog.
    events: mpsc::UnboundedSender<Event>,
}

impl Outbox {
    /// `recovered` says whether the journal already holds messages for this broker. They wait for [`Self::begin_replay`].
    pub fn start(
        broker: &Arc<Broker>,
        journal: Journal,
        admission: Quota,
        settings: config::Publish,
        recovered: bool,
    ) -> Self {
        let (outbox, inbox) = Self::new(broker.name().clone(), journal, admission);
        let (publisher, events, origin) = (broker.clone(), outbox.events.clone(), outbox.journal.origin());
        let journal = outbox.journal.clone();
        let confirms = METRICS.confirms(broker.name());
        let sender: Sender = Box::new(move |id, message, Attempt { isolate, has_failed, behind }| {
            let (events, confirms, began) = (events.clone(), confirms.clone(), Instant::now());
            let outgoing = Outgoing::new(id, message, origin)
                .sent_at(Timestamp::now(), message)
                .after_waiting(has_failed)
                .behind(behind);
            let done = move |outcome| {
                if matches!(outcome, Outcome::Confirmed | Outcome::Broadcast { .. }) {
                    confirms.observe(began.elapsed().as_secs_f64());
                }
                let _ = events.send(Event::Sent(id, outcome));
            };
            match (outgoing.cancellable_kept_id(), message.deliver_at.and_then(|_| outgoing.needs_epoch_of())) {
                (Some(_), _) => {
                    drop(tokio::spawn(send_kept(publisher.clone(), journal.clone(), id, outgoing).map(done)))
                }
                (None, Some(queue)) => {
                    let (publisher, journal) = (publisher.clone(), journal.clone());
                    tokio::spawn(async move {
                        let epoch = publisher.current_epoch(&queue).await;
                        if epoch.number > 0 {
                            journal.record(id, Change::InEpoch(epoch.number));
                        }
                        publisher.send(outgoing.in_epoch(epoch), isolate, done);
                    });
                }
                (None, None) => publisher.send(outgoing, isolate, done),
            }
        });
        let _ = outbox.events.send(Event::HoldReplay(recovered));
        spawn_vital(run(Dispatcher::new(&outbox, sender, settings, recovered), inbox, broker.publishing()));
        outbox
    }

    fn new(broker: Arc<str>, journal: Journal, admission: Quota) -> (Self, mpsc::UnboundedReceiver<Event>) {
        let (events, inbox) = mpsc::unbounded_channel();
        let dues = events.clone();
        journal.listen(broker.clone(), move |notice| _ = dues.send(Event::Notice(notice)));
        (Self { broker, journal, unanswered: admission::unanswered_quota(&admission), admission, events }, inbox)
    }

    /// Fails if the message is on its way to the broker.
    pub fn cancel(&self, id: MessageId) -> impl Future<Output = Result<Status>> + use<> {
        let (done, cancelling) = oneshot::channel();
        let _ = self.events.send(Event::Cancel(id, done));
        async { cancelling.await.map_err(|_| Error::shutting_down())??.await }
    }

    /// Stops replaying. The future ends when nothing is in flight.
    pub fn drain(&self) -> impl Future<Output = ()> + use<> {
        self.ask(Event::Drain)
    }

    /// Undoes [`Self::drain`].
    pub fn resume(&self) {
        let _ = self.events.send(Event::Resume);
    }

    pub fn begin_replay(&self) {
        let _ = self.events.send(Event::HoldReplay(false));
    }

    /// After this, nothing more is sent or refused.
    pub async fn stop(&self) {
        self.ask(Event::Stop).await;
    }

    fn ask(&self, event: fn(oneshot::Sender<()>) -> Event) -> impl Future<Output = ()> + use<> {
        let (done, wait) = oneshot::channel();
        let _ = self.events.send(event(done));
        async { _ = wait.await }
    }
}

/// An oversized message can outlast its cancellation in the journal, so each try looks for one.
async fn send_kept(broker: Arc<Broker>, journal: Journal, id: MessageId, message: Outgoing) -> Outcome {
    let known = OptionFuture::from(message.cancellable_kept_id().map(|id| journal.look_up(id))).await;
    if known.is_some_and(|known| known.is_ok_and(|known| known.is_cancelled)) {
        broker.forget_kept(id);
        return Outcome::Confirmed;
    }
    let (done, outcome) = oneshot::channel();
    broker.send(message, false, |outcome| _ = done.send(outcome));
    outcome.await.unwrap_or(Outcome::NotSent)
}

async fn run(
    mut dispatcher: Dispatcher,
    mut inbox: mpsc::UnboundedReceiver<Event>,
    mut link: watch::Receiver<LinkState>,
) {
    let mut events = Vec::new();
    loop {
        let pause = dispatcher.wake_at().map_or(REVIEW_EVERY, |due| until(due, Timestamp::now()).min(REVIEW_EVERY));
        tokio::select! {
            _ = inbox.recv_many(&mut events, 1024) => {}
            Ok(()) = link.changed() => {}
            () = sleep(pause) => {}
        }
        let now = Timestamp::now();
        dispatcher.set_link(*link.borrow() == LinkState::Up, now);
        for event in events.drain(..) {
            if dispatcher.handle(event, now).is_break() {
                return;
            }
        }
        dispatcher.advance(now);
    }
}

/// Sets `error`, if there is one, as the refusal of each message that has none yet.
pub fn refuse_all(messages: &mut [Candidate], error: Option<&Error>) {
    messages.iter_mut().filter(|(_, refusal)| refusal.is_none()).for_each(|(_, refusal)| *refusal = error.cloned());
}
