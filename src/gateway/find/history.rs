//! Puts what a search has found together by message: what has happened to each, and where it is now.

use std::collections::HashMap;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::{Findings, FoundLease, FoundLetter, FoundRecord, MatchedBy, window::FoundInWindow};
use crate::{
    journal::{State, Status, Time},
    message::{FailedAttempt, MessageId, QueueName, time::Rfc3339Time},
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
    /// `pending`, `parked`, `scheduled`, `cancelled`, `expired`, `leased`, `retrying`, `acked`, `dead` or `unknown`. In the
    /// window of an ordered queue also `ready`, or `waiting` for an earlier message of its group or for the queue's delay.
    pub stage: String,
    /// If it waits for an earlier message, their group.
    pub group: Option<String>,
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
    in_windows: Vec<&'a FoundInWindow>,
    letters: Vec<&'a FoundLetter>,
}

/// How many of a queue's leases, retries and dead letters the search has seen.
#[derive(Clone, Copy, PartialEq)]
pub enum Searched {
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
        Self {
            queue: queue.map(String::from),
            stage: stage.into(),
            group: None,
            possibilities: Vec::new(),
            tracked: false,
            history,
        }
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

    fn in_window(found: &FoundInWindow) -> Self {
        let stage = match found.behind_in.is_some() || found.due.is_some() {
            _ if found.is_retrying => "retrying",
            true => "waiting",
            false => "ready",
        };
        let mut history = failed(&found.failures);
        history.extend(found.due.map(|due| entry("next-attempt", Some(due))));
        Self { group: found.behind_in.clone(), ..Self::new(Some(&found.queue), stage, history) }
    }

    fn of_backoff(Status { metadata, progress, .. }: &Status) -> Self {
        let mut history = failed(&progress.failed_deliveries);
        let attempt = Some(progress.attempts.saturating_add(1));
        history.push(HistoryEntry { attempt, ..entry("next-attempt", progress.next_attempt_at.map(Time::get)) });
        Self::new(metadata.queue.as_deref(), "retrying", history)
    }
}

/// Those that matched by id come first, and then the newest. Both functions take a broker and a queue. With no queue,
/// `searched` is about all of them. `holders` names the queues that get its dead letters.
pub fn of(
    findings: &Findings,
    searched: impl Fn(&str, Option<&str>) -> Searched,
    holders: impl Fn(&str, &str) -> Vec<QueueName>,
) -> Vec<MessageHistory> {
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
    for found in &findings.in_windows {
        let ids = found.own_ids.each_ref().map(Option::as_deref);
        let place = place_of(&mut all, MessageHistory::new(found.id.clone(), &found.broker, found.matched_by, ids));
        all[place].1.in_windows.push(found);
    }
    for found in &findings.dead_letters {
        let (id, it) = (found.letter.message.id.clone(), &found.letter.message.properties);
        let ids = [it.message_id.as_deref(), it.correlation_id.as_deref(), it.idempotency_key.as_deref()];
        let place = place_of(&mut all, MessageHistory::new(id, &found.broker, found.matched_by, ids));
        all[place].1.letters.push(found);
    }
    let mut all: Vec<_> = all.into_iter().map(|(message, traces)| message.with(&traces, &searched, &holders)).collect();
    all.sort_by(|one, other| (one.matched_by, &other.id).cmp(&(other.matched_by, &one.id)));
    all
}

impl MessageHistory {
    fn new(id: Option<String>, broker: &str, matched_by: MatchedBy, ids: [Option<&str>; 3]) -> Self {
        let [message_id, correlation_id, idempotency_key] = ids.map(|id| id.map(String::from));
        let (broker, exchange, history, queues) = (broker.into(), None, Vec::new(), Vec::new());
        Self { id, broker, matched_by, message_id, correlation_id, idempotency_key, exchange, history, queues }
    }

    fn with(
        mut self,
        traces: &Traces,
        searched: impl Fn(&str, Option<&str>) -> Searched,
        holders: impl Fn(&str, &str) -> Vec<QueueName>,
    ) -> Self {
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
            let is_found_in = |queue: Option<&str>| self.queues.iter().any(|it| it.queue.as_deref() == queue);
            if is_found_in(queue) {
                continue;
            }
            // A dead letter that a consumer has pulled is in no list of dead letters.
            let holders = queue.map(|queue| holders(&self.broker, queue)).unwrap_or_default();
            let is_pulled_letter = traces.publish.is_some_and(|it| it.metadata.queue.as_deref() == queue)
                && holders.iter().any(|holder| is_found_in(Some(holder)));
            self.queues.push(match is_pulled_letter {
                true => QueueHistory::new(queue, "dead", traces.failures_in(queue)),
                false => traces.by_the_records(queue, searched(&self.broker, queue)),
            });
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

/// What tracking has heard of it in one of its queues.
fn tracked_outcome(status @ Status { metadata, progress, .. }: &Status, queue: Option<&str>) -> Option<HistoryEntry> {
    let (own, state) = (metadata.tracked_queues.iter().find(|it| Some(&*it.name) == queue), status.state());
    // The record has only the time of the last of its queues.
    let ended_at = progress.finished_at.filter(|_| metadata.tracked_queues.len() < 2).map(Time::get);
    if own.map_or(state == State::Consumed, |it| it.consumed) {
        Some(entry("acked", ended_at))
    } else if own.map_or(state == State::Dead, |it| it.dead) {
        Some(entry("dead", ended_at))
    } else {
        (state == State::Overdue).then(|| entry("overdue", progress.overdue_at.map(Time::get)))
    }
}

impl Traces<'_> {
    fn found_in_queues(&self) -> Vec<QueueHistory> {
        let retrying = self.backoffs.iter().filter(|backoff| backoff.state() == State::Retrying);
        let letters = self.letters.iter().map(|letter| QueueHistory::of_letter(letter));
        let leases = self.leases.iter().map(|lease| QueueHistory::of_lease(lease));
        let mut found: Vec<_> = leases.chain(retrying.map(|backoff| QueueHistory::of_backoff(backoff))).collect();
        // A window's retries are among the backoffs too, and a lease may have ended during the search.
        let is_new = |it: &&&FoundInWindow| found.iter().all(|other| other.queue.as_ref() != Some(&it.queue));
        let in_windows: Vec<_> = self.in_windows.iter().filter(is_new).map(|it| QueueHistory::in_window(it)).collect();
        found.extend(in_windows);
        letters.chain(found).collect()
    }

    /// Those that it was sent to, or has failed in. `None` stands for the other queues of its exchange.
    fn expected_queues(&self, is_to_exchange: bool) -> Vec<Option<&str>> {
        let records = self.publish.into_iter().chain(self.backoffs.iter().copied());
        let tracked = self.publish.into_iter().flat_map(|it| &it.metadata.tracked_queues).map(|it| &*it.name);
        let mut queues: Vec<_> =
            records.filter_map(|it| it.metadata.queue.as_deref()).chain(tracked).map(Some).collect();
        let is_unrouted = self.letters.iter().any(|found| found.queue == QueueName::due());
        let has_others = is_to_exchange && !is_unrouted && (queues.is_empty() || self.has_reached_its_queues());
        queues.extend(has_others.then_some(None));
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

    fn failures_in(&self, queue: Option<&str>) -> Vec<HistoryEntry> {
        let backoffs = self.backoffs.iter().filter(|it| it.metadata.queue.as_deref() == queue).map(|it| &it.progress);
        backoffs.max_by_key(|it| it.failed_at).map(|it| failed(&it.failed_deliveries)).unwrap_or_default()
    }

    /// What the journal says of a queue in which the search has not found it.
    fn by_the_records(&self, queue: Option<&str>, searched: Searched) -> QueueHistory {
        let tracked = self.publish.filter(|_| self.is_tracked_in(queue));
        let outcome = tracked.and_then(|status| tracked_outcome(status, queue));
        let has_outcome = |event: &str| outcome.as_ref().is_some_and(|it| it.event == event);
        let (is_acked, is_dead) = (has_outcome("acked"), has_outcome("dead"));
        let history = Vec::from_iter(self.failures_in(queue).into_iter().chain(outcome));
        if is_acked {
            return QueueHistory::new(queue, "acked", history);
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
