//! The caller's side of a publish: waits for each message's outcome, and reports only what the journal has flushed.

use std::{
    future::poll_fn,
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    task::Poll,
    time::Duration,
};

use futures_util::{FutureExt, task::AtomicWaker};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use tokio::{
    sync::oneshot::{self, error::TryRecvError},
    time::{Instant, timeout_at},
};

use crate::{
    error::{Code, Error, Result},
    journal::{Entry, JournalOutcome, State, Waiter, WakeOnDrop},
    message::MessageId,
    quota::Permit,
};

/// How long past its deadline a caller is kept waiting for a flush.
const FLUSH_GRACE: Duration = Duration::from_secs(10);

/// The result of publishing one message. Its serde form is sent between replicas.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PublishOutcome {
    /// `None` if the message was refused, or if the error is `outcome-unknown`.
    #[serde(rename = "kept")]
    pub accepted: Option<Accepted>,
    pub error: Option<Error>,
    pub keyed: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Accepted {
    pub id: MessageId,
    pub state: State,
    /// An earlier request with the same idempotency key published it.
    pub duplicate: bool,
    pub deliver_at: Option<Timestamp>,
    /// For a broadcast whose confirm the caller has seen, whether it reached a queue or a listener.
    pub routed: Option<bool>,
}

/// The permit covers the memory of the entries, and of the outcomes that are made from them.
type Journalled = (Vec<Result<Entry>>, Permit);

/// Messages that were handed to the journal. If this is dropped, they are still sent.
pub struct Submission {
    journalled: oneshot::Receiver<Journalled>,
    /// Until its deadline, a caller who waits for the broker is woken through this, and not by `journalled`.
    caller: Arc<AtomicWaker>,
    /// For each message, whether it has a key.
    keyed: Vec<bool>,
    wait: bool,
}

/// Gives a [`Submission`] the journal's answer. If it is dropped unused, the outcomes are unknown.
pub(super) struct Responder {
    // This is dropped first, so that the caller finds it closed.
    journalled: oneshot::Sender<Journalled>,
    wake: WakeOnDrop,
}

impl Responder {
    /// A caller who waits for the broker has nothing to do until the last new message has an outcome, so it sleeps on.
    pub fn send(self, entries: Vec<Result<Entry>>, permit: Permit) {
        let last_new = entries.iter().flatten().rfind(|entry| !entry.duplicate);
        let slot = last_new.and_then(|entry| entry.waiter.as_ref()).map(Waiter::slot);
        let _ = self.journalled.send((entries, permit));
        if let Some(slot) = slot {
            slot.defer(self.wake);
        }
    }
}

impl From<Error> for PublishOutcome {
    fn from(error: Error) -> Self {
        Self { accepted: None, error: Some(error), keyed: false }
    }
}

impl PublishOutcome {
    pub fn state(&self) -> &'static str {
        match (self.accepted, &self.error) {
            (Some(accepted), _) => accepted.state.name(),
            (None, Some(Error { code: Code::OutcomeUnknown, .. })) => "unknown",
            (None, _) => "refused",
        }
    }

    /// Whether the gateway has it and the broker, as far as is known, does not.
    pub fn is_with_gateway(&self) -> bool {
        self.accepted.is_some_and(|accepted| matches!(accepted.state, State::Pending | State::Parked))
    }
}

impl Submission {
    pub(super) fn new(keyed: Vec<bool>, wait: bool) -> (Self, Responder) {
        let ((sender, journalled), caller) = (oneshot::channel(), Arc::<AtomicWaker>::default());
        let responder = Responder { journalled: sender, wake: WakeOnDrop(caller.clone()) };
        (Self { journalled, caller, keyed, wait }, responder)
    }

    /// For messages that never reach the journal.
    pub(super) fn failed(errors: Vec<Error>, keyed: Vec<bool>, permit: Permit) -> Self {
        let (submission, responder) = Self::new(keyed, false);
        responder.send(errors.into_iter().map(Err).collect(), permit);
        submission
    }

    /// Waits until `deadline` for the outcome of each message.
    pub async fn outcomes(&mut self, deadline: Instant) -> Vec<PublishOutcome> {
        // One timer runs at a time. The second wait polls at once, so setting the flag needs no wake-up.
        let is_late = AtomicBool::new(false);
        let passed = poll_fn(|_| if is_late.load(Ordering::Relaxed) { Poll::Ready(()) } else { Poll::Pending });
        {
            let mut outcomes = pin!(self.outcomes_by(passed));
            for limit in [deadline, deadline + FLUSH_GRACE] {
                match timeout_at(limit, &mut outcomes).await {
                    Ok(Some(outcomes)) => return outcomes,
                    Ok(None) => break,
                    Err(_) => is_late.store(true, Ordering::Relaxed),
                }
            }
        }
        self.keyed.iter().copied().map(outcome_unknown).collect()
    }

    /// `None` if the journal never answered.
    pub(super) async fn outcomes_by(&mut self, deadline: impl Future<Output = ()>) -> Option<Vec<PublishOutcome>> {
        let (mut deadline, mut late) = (pin!(deadline), !self.wait);
        let journalled = poll_fn(|context| {
            late = late || deadline.as_mut().poll(context).is_ready();
            if late {
                return self.journalled.poll_unpin(context).map(Result::ok);
            }
            self.caller.register(context.waker());
            match self.journalled.try_recv() {
                Err(TryRecvError::Empty) => Poll::Pending,
                answer => Poll::Ready(answer.ok()),
            }
        });
        let (entries, _permit) = journalled.await?;
        let mut outcomes = Vec::with_capacity(entries.len());
        for (entry, keyed) in entries.into_iter().zip(self.keyed.iter().copied()) {
            let Entry { id, duplicate, deliver_at, waiter, .. } = match entry {
                Ok(entry) => entry,
                Err(error) => {
                    outcomes.push(PublishOutcome { keyed, ..error.into() });
                    continue;
                }
            };
            let mut outcome = JournalOutcome::Reached(State::Pending, None);
            if let Some(waiter) = &waiter {
                if !late && waiter.outcome().now_or_never().is_none() {
                    late = tokio::select! { biased; _ = waiter.outcome() => false, () = &mut deadline => true };
                }
                if !waiter.leave() {
                    outcome = waiter.outcome().await;
                }
            }
            outcomes.push(match outcome {
                JournalOutcome::Refused(error) => PublishOutcome { keyed, ..error.into() },
                JournalOutcome::Reached(state, cause) => {
                    let error = failure(state, cause, self.wait, keyed);
                    // The first publisher learns only whether the broker took the message. A duplicate gets its real
                    // state.
                    let state = match state {
                        State::Consumed | State::Dead | State::Overdue if !duplicate => State::Confirmed,
                        State::Parked if !duplicate => State::Pending,
                        state => state,
                    };
                    let routed = waiter.as_ref().and_then(Waiter::is_routed);
                    PublishOutcome {
                        accepted: Some(Accepted { id, state, duplicate, deliver_at, routed }),
                        error,
                        keyed,
                    }
                }
            });
        }
        Some(outcomes)
    }
}

fn failure(state: State, cause: Option<String>, wait: bool, keyed: bool) -> Option<Error> {
    match state {
        State::Pending if wait => {
            let advice = if keyed { "the same request again waits for it" } else { "do not send it again" };
            let detail = format!(
                "the broker has not confirmed the message; the gateway keeps it and goes on trying, so {advice}"
            );
            Some(Error { retryable: keyed, ..Code::ConfirmTimeout.with(detail) })
        }
        State::Parked if wait => Some(Code::ConfirmTimeout.with(format!(
            "the gateway keeps the message, parked until an operator retries it, after this: {}",
            cause.unwrap_or_default()
        ))),
        State::Expired => Some(
            Code::MessageExpired
                .with("the message's ttl ran out in the gateway; an earlier send may have been delivered"),
        ),
        State::Cancelled => {
            Some(Code::MessageCancelled.with("an operator cancelled the message; it is not sent again"))
        }
        _ => None,
    }
}

fn outcome_unknown(keyed: bool) -> PublishOutcome {
    let detail = "the journal failed or did not answer in time; what was sent may or may not be delivered";
    PublishOutcome { keyed, ..Error { retryable: keyed, ..Code::OutcomeUnknown.with(detail) }.into() }
}

#[cfg(test)]
mod tests {
    use std::{
        sync::atomic::AtomicUsize,
        task::{Context, Wake, Waker},
    };

    use bytesize::ByteSize;
    use futures_util::future::BoxFuture;
    use tokio::sync::mpsc;

    use super::*;
    use crate::{
        config::Config,
        journal::{
            Change,
            simulated::{Memory, Simulated},
        },
        message::tests::sample,
        publish::{Outbox, dispatcher::Event},
        quota::{Quota, Tenant},
    };

    #[derive(Default)]
    struct WakeCount(AtomicUsize);

    impl Wake for WakeCount {
        fn wake(self: Arc<Self>) {
            self.0.fetch_add(1, Ordering::Relaxed);
        }
    }

    /// One publish that has been polled once.
    struct Caller {
        outcomes: BoxFuture<'static, Option<Vec<PublishOutcome>>>,
        deadline: Option<oneshot::Sender<()>>,
        wakes: Arc<WakeCount>,
        events: mpsc::UnboundedReceiver<Event>,
    }

    impl Caller {
        fn new() -> (Self, Simulated) {
            let journal = Simulated::open(Memory::default(), &Config::default());
            let quota = Quota::bytes(ByteSize::mib(1), Code::Overloaded, "");
            let (outbox, events) = Outbox::new("default".into(), journal.journal.clone(), quota);
            let (deadline, passed) = oneshot::channel();
            let mut submission = outbox.submit(vec![(sample("q", vec![]), None)], Tenant::WHOLE, true);
            let outcomes = async move { submission.outcomes_by(passed.map(drop)).await }.boxed();
            let mut caller = Self { outcomes, deadline: Some(deadline), wakes: Arc::default(), events };
            assert!(caller.poll().is_pending());
            (caller, journal)
        }

        fn poll(&mut self) -> Poll<Option<&'static str>> {
            let waker = Waker::from(self.wakes.clone());
            let outcomes = self.outcomes.poll_unpin(&mut Context::from_waker(&waker));
            outcomes.map(|outcomes| Some(outcomes?[0].state()))
        }

        fn take_wakes(&self) -> usize {
            self.wakes.0.swap(0, Ordering::Relaxed)
        }
    }

    fn flush(journal: &mut Simulated) {
        while journal.apply(Timestamp::now()) {}
        journal.answer(Timestamp::now());
    }

    #[test]
    fn a_caller_is_woken_by_the_confirm_and_not_by_the_flush() {
        let (mut caller, mut journal) = Caller::new();
        flush(&mut journal);
        assert_eq!(caller.take_wakes(), 0);
        let Ok(Event::Journalled { id, .. }) = caller.events.try_recv() else { panic!("it was not journalled") };
        journal.journal.record(id, Change::Confirmed);
        flush(&mut journal);
        assert_eq!((caller.take_wakes(), caller.poll()), (1, Poll::Ready(Some("confirmed"))));
    }

    #[test]
    fn a_caller_who_is_past_the_deadline_is_woken_by_the_flush() {
        let (mut caller, mut journal) = Caller::new();
        caller.deadline.take();
        assert_eq!((caller.take_wakes(), caller.poll()), (1, Poll::Pending));
        flush(&mut journal);
        assert!(caller.take_wakes() > 0);
        assert_eq!(caller.poll(), Poll::Ready(Some("pending")));
    }

    #[test]
    fn a_caller_is_woken_when_the_journal_goes_without_answering() {
        let (mut caller, journal) = Caller::new();
        drop(journal);
        assert_eq!((caller.take_wakes(), caller.poll()), (1, Poll::Ready(None)));
    }
}
