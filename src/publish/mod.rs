//! From an accepted message to its verdict: journal it, send it, and keep it until someone else does.

mod admission;
mod backlog;
mod dispatcher;
mod rule;
mod submission;

use std::sync::Arc;

use tokio::sync::{mpsc, oneshot};

pub use admission::Admission;
pub use submission::{Submission, Verdict};

use self::dispatcher::{Dispatcher, Event};
use crate::{broker::Broker, config, error::Result, journal::Journal, message::Message, telemetry::spawn_vital};

/// Publishing to one broker.
pub struct Outbox {
    broker: Arc<str>,
    journal: Journal,
    admission: Admission,
    /// Bounded by admission permits and the backlog's bounds: every event concerns messages that count against one.
    events: mpsc::UnboundedSender<Event>,
}

impl Outbox {
    /// `recovered` says whether the journal already holds messages for this broker.
    pub fn start(
        broker: &Broker,
        journal: Journal,
        admission: Admission,
        settings: config::Publish,
        recovered: bool,
    ) -> Self {
        let (events, inbox) = mpsc::unbounded_channel();
        spawn_vital(Dispatcher::new(broker, journal.clone(), settings, events.clone(), recovered).run(inbox));
        Self { broker: broker.name().clone(), journal, admission, events }
    }

    /// Takes all of `messages` or none, in the order of the calls. With `wait`, they may still be refused one by one.
    pub fn submit(&self, messages: Vec<Message>, wait: bool) -> Result<Submission> {
        let permits = messages.iter().map(|message| self.admission.admit(message)).collect::<Result<Vec<_>>>()?;
        let (waiters, decisions): (Vec<_>, Vec<_>) =
            (0..if wait { messages.len() } else { 0 }).map(|_| oneshot::channel()).unzip();
        let messages: Vec<Arc<Message>> = messages.into_iter().map(Arc::new).collect();
        let (answer, journalled) = oneshot::channel();
        let events = self.events.clone();

        self.journal.append(self.broker.clone(), messages.clone(), move |result| {
            let ids = result.as_ref().ok().cloned();
            let _ = answer.send(result);
            let mut waiters = waiters.into_iter();
            for ((id, message), permit) in ids.into_iter().flatten().zip(messages).zip(permits) {
                let _ = events.send(Event::Journalled { id, message, permit, waiter: waiters.next() });
            }
        });
        Ok(Submission::new(journalled, decisions))
    }

    /// Stops replaying. The future ends when nothing is in flight.
    pub fn drain(&self) -> impl Future<Output = ()> + use<> {
        self.ask(Event::Drain)
    }

    /// Tells those who still wait that their messages are pending.
    pub async fn stop(&self) {
        self.ask(Event::Stop).await;
    }

    fn ask(&self, event: fn(oneshot::Sender<()>) -> Event) -> impl Future<Output = ()> + use<> {
        let (done, wait) = oneshot::channel();
        let _ = self.events.send(event(done));
        async { _ = wait.await }
    }
}
