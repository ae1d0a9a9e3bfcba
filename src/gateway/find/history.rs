//! Puts what a search has found together by message: what has happened to each, and where it is now.

use std::collections::HashMap;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::{Findings, FoundLease, FoundLetter, FoundRecord, MatchedBy};
use crate::{
    journal::{State, Status, Time},
    message::{FailedAttempt, MessageId, time::Rfc3339Time},
};

/// One message, from all that the search has found of it.
#[skip_serializing_none]
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct MessageHistory {
    /// The gateway's id.
    pub id: Option<String>,
    /// The broker's name in the config.
    pub broker: String,
    pub matched_by: MatchedBy,
    /// The AMQP message id.
    pub message_id: Option<String>,
    /// The AMQP correlation id.
    pub correlation_id: Option<String>,
    /// The key that it was published with.
    pub idempotency_key: Option<String>,
    /// The exchange that it was published to, if that is known.
    pub exchange: Option<String>,
    /// Its way to the broker, oldest first.
    pub history: Vec<HistoryEntry>,
    /// Where it is now. A queue is listed twice if the message is there twice.
    pub queues: Vec<QueueHistory>,
}

/// A message in one of its queues.
#[skip_serializing_none]
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct QueueHistory {
    /// It is left out for the queues of its exchange that cannot be named.
    pub queue: Option<String>,
    /// `pending`, `parked`, `scheduled`, `cancelled`, `expired`, `leased`, `retrying`, `acked`, `dead` or `unknown`.
    pub stage: String,
    /// If the stage is unknown, all that it can be: `ready`, `acked`, `amqp-consumer` (one has it, or has acked it), or
    /// `removed` (it was purged or discarded, or has expired). Also `leased`, `retrying` and `dead`, if the search could
    /// have missed those.
    pub possibilities: Vec<String>,
    /// Whether the gateway records its ack here.
    pub tracked: bool,
    /// What is known to have happened here, oldest first.
    pub history: Vec<HistoryEntry>,
}

/// Something that has happened to a message, or is going to.
#[skip_serializing_none]
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct HistoryEntry {
    /// On its way: `accepted`, `send-failed`, `next-send`, `confirmed`, `due`, `cancelled` or `expired`. In a queue: `failed`,
    /// `next-attempt`, `leased`, `lease-ends`, `overdue`, `acked` or `dead`.
    pub event: String,
    /// When, if that is known.
    #[schemars(with = "Option<Rfc3339Time>")]
    pub at: Option<Timestamp>,
    /// Which attempt it is about, counting from 1.
    pub attempt: Option<u32>,
    /// Why it failed.
    pub reason: Option<String>,
}

/// All that was found of one message.
#[derive(Default)]
struct Traces<'a> {
    publish: Option<&'a Status>,
    backoffs: Vec<&'a Status>,
    leases: Vec<&'a FoundLease>,
    letters: Vec<&'a FoundLetter>,
}

/// How many of a queue's leases, retries and dead letters the search has seen.
#[derive(Clone, Copy, PartialEq)]
enum Searched {
    All,
    AllButLetters,
    Partly,
}

fn entry(event: &str, at: Option<Timestamp>) -> HistoryEntry {
    HistoryEntry { event: event.into(), at, attempt: None, reason: None }
}

fn failed(failures: &[FailedAttempt]) -> Vec<HistoryEntry> {
    let failed = |it: &FailedAttempt| HistoryEntry {
        attempt: Some(it.attempt),
        reason: Some(it.reason.clone()),
        ..entry("failed", Some(it.time()))
    };
    failures.iter().map(failed).collect()
}

impl QueueHistory {
    fn new(queue: Option<&str>, stage: &str, history: Vec<HistoryEntry>) -> Self {
        Self { queue: queue.map(String::from), stage: stage.into(), possibilities: Vec::new(), tracked: false, history }
    }

    fn of_letter(FoundLetter { queue, letter, .. }: &FoundLetter) -> Self {
        let (death, mut history) = (&letter.death, failed(&letter.failures));
        let attempt = Some(death.attempts).filter(|attempts| *attempts > 0);
        history.push(HistoryEntry { attempt, reason: Some(death.reason.clone()), ..entry("dead", death.time()) });
        Self::new(Some(death.queue.as_ref().unwrap_or(queue)), "dead", history)
    }

    fn of_lease(lease: &FoundLease) -> Self {
        let mut history = failed(&lease.failures);
        history.push(HistoryEntry { attempt: lease.attempt, ..entry("leased", lease.leased_at) });
        history.push(entry("lease-ends", Some(lease.expires_at)));
        Self::new(Some(&lease.queue), "leased", history)
    }

    fn of_backoff(Status { metadata, progress, .. }: &Status) -> Self {
        let mut history = failed(&progress.failed_deliveries);
        let attempt = Some(progress.attempts.saturating_add(1));
        history.push(HistoryEntry { attempt, ..entry("next-attempt", progress.next_attempt_at.map(Time::get)) });
        Self::new(metadata.queue.as_deref(), "retrying", history)
    }
}

/// Those that matched by id come first, and then the newest. `is_searched` says whether all leases, retries and dead
/// letters of a broker's queue were seen. With no queue, it is about all of them.
pub fn of(findings: &Findings, is_searched: impl Fn(&str, Option<&str>) -> bool) -> Vec<MessageHistory> {
    let (mut all, mut places) = (Vec::<(MessageHistory, Traces)>::new(), HashMap::new());
    let mut place_of = |all: &mut Vec<(MessageHistory, _)>, found: MessageHistory| {
        let key = found.id.clone().map(|id| (found.broker.clone(), id));
        let place = key.map_or(all.len(), |key| *places.entry(key).or_insert(all.len()));
        match all.get_mut(place) {
            Some((known, _)) => known.matched_by = known.matched_by.min(found.matched_by),
            None => all.push((found, Traces::default())),
        }
        place
    };
    for FoundRecord { matched_by, status } in &findings.journal {
        let (id, it) = (Some(status.message_id().to_string()), &status.metadata);
        let ids = [&it.message_id, &it.correlation_id, &it.idempotency_key].map(Option::as_deref);
        let place = place_of(&mut all, MessageHistory::new(id, &it.broker, *matched_by, ids));
        match status.progress.backoff_of {
            Some(_) => all[place].1.backoffs.push(status),
            None => all[place].1.publish = Some(status),
        }
    }
    for lease in &findings.leases {
        let ids = [&lease.message_id, &lease.correlation_id, &lease.idempotency_key].map(Option::as_deref);
        let place = place_of(&mut all, MessageHistory::new(lease.id.clone(), &lease.broker, lease.matched_by, ids));
        all[place].1.leases.push(lease);
    }
    for found in &findings.dead_letters {
        let (id, it) = (found.letter.message.id.clone(), &found.letter.message.properties);
        let ids = [it.message_id.as_deref(), it.correlation_id.as_deref(), it.idempotency_key.as_deref()];
        let place = place_of(&mut all, MessageHistory::new(id, &found.broker, found.matched_by, ids));
        all[place].1.letters.push(found);
    }
    let searched = |broker: &str, queue: Option<&str>| {
        let mut unsearchable = findings.unsearchable_letters.iter();
        match is_searched(broker, queue) {
            false => Searched::Partly,
            true if unsearchable.any(|it| it.0 == broker && queue.is_none_or(|queue| it.1 == queue)) => {
                Searched::AllButLetters
            }
            true => Searched::All,
        }
    };
    let mut all: Vec<_> = all.into_iter().map(|(message, traces)| message.with(&traces, searched)).collect();
    all.sort_by(|one, other| (one.matched_by, &other.id).cmp(&(other.matched_by, &one.id)));
    all
}

impl MessageHistory {
    fn new(id: Option<String>, broker: &str, matched_by: MatchedBy, ids: [Option<&str>; 3]) -> Self {
        let [message_id, correlation_id, idempotency_key] = ids.map(|id| id.map(String::from));
        let (broker, exchange, history, queues) = (broker.into(), None, Vec::new(), Vec::new());
        Self { id, broker, matched_by, message_id, correlation_id, idempotency_key, exchange, history, queues }
    }

    fn with(mut self, traces: &Traces, searched: impl Fn(&str, Option<&str>) -> Searched) -> Self {
        let of_letter =
            || traces.letters.first().map(|it| it.letter.message.exchange.clone()).filter(|it| !it.is_empty());
        self.exchange = traces.publish.map_or_else(of_letter, |publish| publish.metadata.exchange.clone());
        // An id has the time at which a gateway first had the message.
        let first_seen = self.id.as_ref().and_then(|id| id.parse().ok()).map(MessageId::time);
        self.history = traces.publish.map_or_else(
            || {
                Vec::from_iter(
                    first_seen.filter(|at| *at > Timestamp::UNIX_EPOCH).map(|at| entry("accepted", Some(at))),
                )
            },
            way_to_broker,
        );
        self.queues = traces.found_in_queues();
        for queue in traces.expected_queues(self.exchange.is_some()) {
            if !self.queues.iter().any(|it| it.queue.as_deref() == queue) {
                self.queues.push(traces.by_the_records(queue, searched(&self.broker, queue)));
            }
        }
        self.queues.iter_mut().for_each(|it| it.tracked = traces.is_tracked_in(it.queue.as_deref()));
        self
    }
}

fn way_to_broker(status @ Status { metadata, progress, .. }: &Status) -> Vec<HistoryEntry> {
    let state = status.state();
    let is_given_up = matches!(state, State::Cancelled | State::Expired);
    let events = [
        ("accepted", Some(metadata.accepted_at), None),
        ("send-failed", progress.failed_at, progress.last_error.clone()),
        ("next-send", progress.next_attempt_at.filter(|_| state == State::Pending), None),
        ("confirmed", progress.confirmed_at, None),
        ("due", metadata.deliver_at.filter(|_| !is_given_up), None),
        (state.name(), progress.finished_at.filter(|_| is_given_up), None),
    ];
    let dated =
        |(event, at, reason): (_, Option<Time>, _)| Some(HistoryEntry { reason, ..entry(event, Some(at?.get())) });
    let mut history: Vec<_> = events.into_iter().filter_map(dated).collect();
    history.sort_by_key(|entry| entry.at);
    history
}

impl Traces<'_> {
    fn found_in_queues(&self) -> Vec<QueueHistory> {
        let retrying = self.backoffs.iter().filter(|backoff| backoff.state() == State::Retrying);
        let letters = self.letters.iter().map(|letter| QueueHistory::of_letter(letter));
        let leases = self.leases.iter().map(|lease| QueueHistory::of_lease(lease));
        letters.chain(leases).chain(retrying.map(|backoff| QueueHistory::of_backoff(backoff))).collect()
    }

    /// Those that it was sent to, or has failed in. `None` stands for the other queues of its exchange.
    fn expected_queues(&self, is_to_exchange: bool) -> Vec<Option<&str>> {
        let records = self.publish.into_iter().chain(self.backoffs.iter().copied());
        let tracked = self.publish.into_iter().flat_map(|it| &it.metadata.tracked_queues).map(|it| &*it.name);
        let mut queues: Vec<_> =
            records.filter_map(|it| it.metadata.queue.as_deref()).chain(tracked).map(Some).collect();
        queues.extend((is_to_exchange && (queues.is_empty() || self.has_reached_its_queues())).then_some(None));
        queues
    }

    fn has_reached_its_queues(&self) -> bool {
        self.publish
            .is_none_or(|it| matches!(it.state(), State::Confirmed | State::Overdue | State::Consumed | State::Dead))
    }

    fn is_tracked_in(&self, queue: Option<&str>) -> bool {
        let Some((Status { metadata, .. }, queue)) = self.publish.zip(queue) else { return false };
        (metadata.queue.as_deref() == Some(queue) && metadata.track_ms.is_some())
            || metadata.tracked_queues.iter().any(|tracked| tracked.name == queue)
    }

    /// What the journal says of a queue in which the search has not found it.
    fn by_the_records(&self, queue: Option<&str>, searched: Searched) -> QueueHistory {
        let backoffs = self.backoffs.iter().filter(|it| it.metadata.queue.as_deref() == queue).map(|it| &it.progress);
        let mut history =
            backoffs.max_by_key(|it| it.failed_at).map(|it| failed(&it.failed_deliveries)).unwrap_or_default();
        let (mut is_dead, tracked) = (false, self.publish.filter(|_| self.is_tracked_in(queue)));
        if let Some(status @ Status { metadata, progress, .. }) = tracked {
            let (own, state) = (metadata.tracked_queues.iter().find(|it| Some(&*it.name) == queue), status.state());
            // The record has only the time of the last of its queues.
            let ended_at = progress.finished_at.filter(|_| metadata.tracked_queues.len() < 2).map(Time::get);
            if own.map_or(state == State::Consumed, |it| it.consumed) {
                history.push(entry("acked", ended_at));
                return QueueHistory::new(queue, "acked", history);
            }
            is_dead = own.map_or(state == State::Dead, |it| it.dead);
            history.extend(is_dead.then(|| entry("dead", ended_at)));
            let is_overdue = state == State::Overdue && !is_dead;
            history.extend(is_overdue.then(|| entry("overdue", progress.overdue_at.map(Time::get))));
        }
        // One that is sent again, or is given up, after it has reached the broker may be in its queue all the same.
        let stays_outside = |it: &&Status| match it.state() {
            State::Scheduled => true,
            State::Cancelled if it.is_cancelled_in_time() => true,
            _ => !self.has_reached_its_queues() && it.progress.confirmed_at.is_none(),
        };
        if let Some(publish) = self.publish.filter(stays_outside).filter(|_| history.is_empty()) {
            return QueueHistory::new(queue, publish.state().name(), history);
        }
        let hears_of_acks = tracked.is_some_and(|it| it.state() != State::Expired);
        let possibilities = [
            ("ready", !is_dead),
            ("acked", !hears_of_acks),
            ("leased", searched == Searched::Partly && !is_dead),
            ("retrying", searched == Searched::Partly && !is_dead),
            ("dead", searched != Searched::All),
            ("amqp-consumer", true),
            ("removed", true),
        ];
        let possibilities =
            possibilities.into_iter().filter(|(_, is_possible)| *is_possible).map(|(name, _)| name.into());
        QueueHistory { possibilities: possibilities.collect(), ..QueueHistory::new(queue, "unknown", history) }
    }
}
