//! What gateways report to each other besides their records. The types are their own stored form.
//!
//! The facts about one subject are kept together. Of two that say the same kind of thing, the later one counts. So the
//! order of merges makes no difference.

use std::{mem, time::Duration};

use bytes::Bytes;
use jiff::Timestamp;

use crate::{
    journal::{Change, Lane, StoredId, Time, deadline::next_review, keys},
    message::{FailedAttempt, MessageId, QueueName},
};

const MINUTE: Duration = Duration::from_secs(60);
/// More than the tracked queues of any exchange.
const MAX_FACTS: usize = 4096;

#[derive(Clone, PartialEq, prost::Message)]
pub struct Facts {
    /// A message's id, or a hash that stands for anything else.
    #[prost(message, required, tag = "1")]
    pub subject: StoredId,
    #[prost(string, tag = "2")]
    pub broker: String,
    /// The journal that has the message. The facts are kept until it has heard of them.
    #[prost(message, optional, tag = "3")]
    pub holder: Option<StoredId>,
    /// The oldest first.
    #[prost(message, repeated, tag = "4")]
    pub facts: Vec<Fact>,
    /// When this journal next considers forgetting them.
    #[prost(message, required, tag = "5")]
    pub(in crate::journal) review_at: Time,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, prost::Message)]
pub struct Fact {
    #[prost(message, required, tag = "1")]
    pub at: Time,
    #[prost(oneof = "Report", tags = "2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14")]
    pub report: Option<Report>,
}

/// Each text is a queue's name. It is empty for a message that is tracked as a whole.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, prost::Oneof)]
pub enum Report {
    /// With the time by which the message leaves the wait queue that it is in.
    #[prost(message, tag = "2")]
    Cancelled(Time),
    #[prost(message, tag = "3")]
    Kept(()),
    #[prost(message, tag = "4")]
    Forwarded(()),
    #[prost(string, tag = "5")]
    Dead(String),
    #[prost(string, tag = "6")]
    Redriven(String),
    #[prost(string, tag = "7")]
    Consumed(String),
    #[prost(message, tag = "8")]
    Attempts(Attempts),
    #[prost(message, tag = "9")]
    SettledLate(LateSettlement),
    /// The changed entries, as the catalog encodes them.
    #[prost(bytes = "bytes", tag = "10")]
    CatalogChanged(Bytes),
    /// Whether the copy that a move has put at the back of an ordered queue has yet to be read.
    #[prost(bool, tag = "11")]
    Moving(bool),
    /// A request was sent to a queue. If it expires there, the broker makes a dead letter that must be dropped.
    #[prost(message, tag = "12")]
    Requested(()),
    #[prost(message, tag = "13")]
    Occurred(Occurrence),
    #[prost(message, tag = "14")]
    Claimed(Claim),
}

/// The latest occurrence of a schedule that a gateway has published. Its fact has the occurrence's time, and not the
/// gateway's, so a later occurrence always wins.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, prost::Message)]
pub struct Occurrence {
    #[prost(message, required, tag = "1")]
    pub time: Time,
    /// It is raised when the message's state changes.
    #[prost(uint32, tag = "2")]
    pub revision: u32,
    #[prost(string, tag = "3")]
    pub schedule: String,
    /// The schedule's zone and expression, for as long as the config file has it.
    #[prost(string, tag = "4")]
    pub timetable: String,
    #[prost(message, optional, tag = "5")]
    pub id: Option<StoredId>,
    /// If it is empty, this only marks when a schedule of the config file began.
    #[prost(string, tag = "6")]
    pub state: String,
    #[prost(string, tag = "7")]
    pub error: String,
    #[prost(message, required, tag = "8")]
    pub needed_until: Time,
}

/// The schedules whose occurrences a gateway is about to publish. It takes the place of that gateway's last claim.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, prost::Message)]
pub struct Claim {
    #[prost(message, required, tag = "1")]
    pub journal: StoredId,
    /// Each is a [`Claim::hash`].
    #[prost(fixed64, repeated, tag = "2")]
    pub schedules: Vec<u64>,
}

impl Claim {
    pub fn hash(schedule: &str) -> u64 {
        hashed_subject(&[b"schedule", schedule.as_bytes()]) as u64
    }
}

/// The failed attempts of a message in an ordered queue, where no copy carries them. The default is none.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, prost::Message)]
pub struct Attempts {
    #[prost(uint32, tag = "1")]
    pub failed: u32,
    #[prost(string, tag = "2")]
    pub reason: String,
    #[prost(message, optional, tag = "3")]
    pub retry_at: Option<Time>,
    #[prost(message, repeated, tag = "4")]
    pub failures: Vec<FailedAttempt>,
    /// Whether the message has a group, which it holds up.
    #[prost(bool, tag = "5")]
    pub has_group: bool,
    /// The queue's epoch when this was recorded.
    #[prost(uint64, tag = "6")]
    pub epoch: u64,
}

/// What an SQS client has asked for a message whose lease had run out.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, prost::Message)]
pub struct LateSettlement {
    #[prost(string, tag = "1")]
    pub queue: String,
    #[prost(message, required, tag = "2")]
    pub id: StoredId,
    /// The attempt that the lease was for.
    #[prost(uint32, tag = "3")]
    pub attempt: u32,
    /// Without it, the message is deleted.
    #[prost(message, optional, tag = "4")]
    pub hidden_until: Option<Time>,
    /// A gateway has deleted the message.
    #[prost(bool, tag = "5")]
    pub is_done: bool,
    /// The [stay](crate::broker::Delivery::stay) that the lease was in.
    #[prost(int64, tag = "6")]
    pub stay: i64,
}

impl LateSettlement {
    /// `at` is when it was reported.
    pub fn needed_until(&self, at: Time) -> Time {
        self.hidden_until.unwrap_or(at.plus(if self.is_done { MINUTE } else { 24 * 60 * MINUTE }))
    }
}

/// The subjects of late settlements are a range, which begins here.
pub(in crate::journal) fn first_late_subject() -> MessageId {
    (hashed_subject(&[b"late"]) << 64).into()
}

fn hashed_subject(parts: &[&[u8]]) -> u128 {
    u128::from_be_bytes(keys::hash(parts))
}

/// The subject of a message in an ordered queue. Those of one queue are a range.
pub(in crate::journal) fn attempts_subject(queue: &QueueName, fingerprint: u64) -> MessageId {
    (hashed_subject(&[b"attempts", queue.as_bytes()]) << 64 | u128::from(fingerprint)).into()
}

/// The subject of a move in an ordered queue. Those of one queue are a range.
pub(in crate::journal) fn move_subject(queue: &QueueName, number: i64) -> MessageId {
    (hashed_subject(&[b"moves", queue.as_bytes()]) << 64 | u128::from(number.cast_unsigned())).into()
}

/// The subjects of one broker's schedules are a range.
pub(in crate::journal) fn occurrence_subject(broker: &str, hash: u64) -> MessageId {
    (hashed_subject(&[b"occurrences", broker.as_bytes()]) << 64 | u128::from(hash)).into()
}

/// So are those of the claims on them.
pub(in crate::journal) fn claim_subject(broker: &str, journal: u64) -> MessageId {
    (hashed_subject(&[b"claims", broker.as_bytes()]) << 64 | u128::from(journal)).into()
}

pub(in crate::journal) fn requests_subject(broker: &str, queue: &QueueName) -> MessageId {
    (hashed_subject(&[b"requests", broker.as_bytes(), queue.as_bytes()]) << 64).into()
}

impl Fact {
    fn is_about_the_same(&self, other: &Self) -> bool {
        let kind = |fact: &Self| fact.report.as_ref().map(mem::discriminant);
        kind(self) == kind(other) && self.queue() == other.queue()
    }

    fn queue(&self) -> Option<&str> {
        match self.report.as_ref()? {
            Report::Dead(queue) | Report::Redriven(queue) | Report::Consumed(queue) => Some(queue),
            _ => None,
        }
    }

    /// What it does to the record of its message.
    pub(in crate::journal) fn change(&self) -> Option<Change> {
        let queue = self.queue().filter(|name| !name.is_empty()).map(QueueName::new).transpose().ok()?;
        Some(match self.report.as_ref()? {
            Report::Cancelled(until) => Change::CancelledInBroker(*until),
            Report::Kept(()) => Change::Kept,
            Report::Forwarded(()) => Change::Forwarded,
            Report::Dead(_) => Change::Dead(queue),
            Report::Redriven(_) => Change::Redriven(queue, self.at),
            Report::Consumed(_) => Change::Consumed(queue),
            Report::Attempts(_)
            | Report::SettledLate(_)
            | Report::CatalogChanged(_)
            | Report::Moving(_)
            | Report::Occurred(_)
            | Report::Claimed(_)
            | Report::Requested(()) => {
                return None;
            }
        })
    }

    fn needed_until(&self, key_window: Duration) -> Time {
        match &self.report {
            Some(Report::Cancelled(until)) => until.plus(key_window),
            Some(Report::Attempts(Attempts { failed: 1.., retry_at, .. })) => {
                retry_at.unwrap_or(self.at).plus(24 * 60 * MINUTE)
            }
            Some(Report::Moving(true)) => self.at.plus(30 * 24 * 60 * MINUTE),
            // A message expires only at the head of its queue, which can be much later.
            Some(Report::Requested(())) => self.at.plus(24 * 60 * MINUTE),
            Some(Report::Occurred(occurrence)) => occurrence.needed_until,
            Some(Report::SettledLate(late)) => late.needed_until(self.at),
            // A gateway that was away for longer reads the whole catalog.
            Some(Report::CatalogChanged(_)) => self.at.plus(5 * MINUTE),
            _ => self.at.plus(MINUTE),
        }
    }
}

impl Facts {
    /// One fact about a message. `holder` is its journal, if the message names that.
    pub fn of_message(broker: &str, id: MessageId, holder: Option<MessageId>, report: Report, at: Timestamp) -> Self {
        Self {
            subject: id.into(),
            broker: broker.into(),
            holder: holder.map(Into::into),
            facts: vec![Fact { at: at.into(), report: Some(report) }],
            review_at: Time::default(),
        }
    }

    pub fn of_attempts(broker: &str, queue: &QueueName, fingerprint: u64, attempts: Attempts, at: Timestamp) -> Self {
        Self::of_message(broker, attempts_subject(queue, fingerprint), None, Report::Attempts(attempts), at)
    }

    pub fn of_move(broker: &str, queue: &QueueName, number: i64, is_unread: bool, at: Timestamp) -> Self {
        Self::of_message(broker, move_subject(queue, number), None, Report::Moving(is_unread), at)
    }

    pub fn of_request(broker: &str, queue: &QueueName, at: Timestamp) -> Self {
        Self::of_message(broker, requests_subject(broker, queue), None, Report::Requested(()), at)
    }

    pub fn of_late_settlement(broker: &str, late: LateSettlement, at: Timestamp) -> Self {
        let hash = hashed_subject(&[late.queue.as_bytes(), &late.id.get().to_bytes()]) >> 64;
        Self::of_message(broker, (u128::from(first_late_subject()) | hash).into(), None, Report::SettledLate(late), at)
    }

    pub fn of_occurrence(broker: &str, occurrence: Occurrence) -> Self {
        let (subject, at) = (occurrence_subject(broker, Claim::hash(&occurrence.schedule)), occurrence.time.get());
        Self::of_message(broker, subject, None, Report::Occurred(occurrence), at)
    }

    pub fn of_claim(broker: &str, claim: Claim, at: Timestamp) -> Self {
        let subject = claim_subject(broker, hashed_subject(&[&claim.journal.get().to_bytes()]) as u64);
        Self::of_message(broker, subject, None, Report::Claimed(claim), at)
    }

    pub fn of_catalog(broker: &str, changes: Bytes, at: Timestamp) -> Self {
        Self::of_message(
            broker,
            hashed_subject(&[b"catalog", &changes]).into(),
            None,
            Report::CatalogChanged(changes),
            at,
        )
    }

    pub fn reports(&self) -> impl Iterator<Item = &Report> {
        self.facts.iter().filter_map(|fact| fact.report.as_ref())
    }

    pub fn is_cancelled(&self) -> bool {
        self.reports().any(|report| matches!(report, Report::Cancelled(_)))
    }

    /// Makes these facts later than `known`, which they follow even if this gateway's clock is behind.
    pub(in crate::journal) fn follow(&mut self, known: &Self) {
        let earliest = known.facts.last().map(|fact| fact.at.plus(Duration::from_millis(1))).unwrap_or_default();
        let changing = self
            .facts
            .iter_mut()
            .filter(|fact| !matches!(fact.report, Some(Report::Cancelled(_) | Report::Occurred(_))));
        changing.for_each(|fact| fact.at = fact.at.max(earliest));
    }

    /// Takes in the facts of `other`, and returns those that are new.
    pub(in crate::journal) fn merge(&mut self, other: Self) -> Vec<Fact> {
        self.holder = self.holder.or(other.holder);
        let mut news = Vec::new();
        for fact in other.facts {
            match self.facts.iter().position(|known| known.is_about_the_same(&fact)) {
                Some(index) if self.facts[index] < fact => self.facts[index] = fact.clone(),
                None if self.facts.len() < MAX_FACTS => self.facts.push(fact.clone()),
                _ => continue,
            }
            news.push(fact);
        }
        self.facts.sort();
        news.sort();
        news
    }

    /// Even an old fact stays for a minute, in which its holder can hear of it.
    pub(in crate::journal) fn plan_review(&mut self, key_window: Duration, now: Time) {
        // A delayed message does not name its journal, so nothing shows when that has heard.
        let is_of_stranger = self.holder.is_none() && self.reports().any(|it| *it == Report::Forwarded(()));
        let least = now.plus(if is_of_stranger { 24 * 60 * MINUTE } else { MINUTE });
        self.review_at = self.facts.iter().map(|fact| fact.needed_until(key_window)).fold(least, Time::max);
    }

    pub(in crate::journal) fn deadline(&self) -> (Lane, Time) {
        (if self.is_cancelled() { Lane::Copies } else { Lane::Holders }, self.review_at)
    }

    /// `None` if they are to be forgotten.
    pub(in crate::journal) fn after_deadline(&self, is_holder_present: bool, now: Time) -> Option<Self> {
        let since = self.facts.last().filter(|_| self.holder.is_some() && !is_holder_present)?.at;
        Some(Self { review_at: next_review(since, now)?, ..self.clone() })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn facts() -> impl Strategy<Value = Facts> {
        let time = |seconds| Timestamp::from_second(seconds).unwrap();
        let report = prop_oneof![
            (0..3i64).prop_map(move |until| Report::Cancelled(time(until).into())),
            Just(Report::Forwarded(())),
            "[ab]?".prop_map(Report::Dead),
            "[ab]?".prop_map(Report::Redriven),
            (0..3u32).prop_map(|failed| Report::Attempts(Attempts { failed, ..Attempts::default() })),
        ];
        (report, 0..3i64).prop_map(move |(report, at)| Facts::of_message("b", MessageId::MIN, None, report, time(at)))
    }

    fn merged(all: Vec<Facts>) -> Facts {
        let mut known = Facts::default();
        all.into_iter().for_each(|facts| drop(known.merge(facts)));
        known
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn merges_agree_in_any_order_and_a_repeat_is_no_news(
            (all, shuffled) in prop::collection::vec(facts(), 1..9).prop_flat_map(|all| (Just(all.clone()), Just(all).prop_shuffle()))
        ) {
            let mut known = merged(all.clone());
            prop_assert_eq!(&known, &merged(shuffled));
            prop_assert!(all.into_iter().all(|facts| known.merge(facts).is_empty()));
        }
    }
}
