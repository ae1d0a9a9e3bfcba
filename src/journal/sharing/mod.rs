//! The journal's side of the [shared log](crate::cluster::log): the events that it gives, and those that it takes.
//!
//! A journal shares two things. One is a copy of each record that others need, without the body: a message that has a key
//! or a delay, and a persisted lease. The other is [`Facts`], by which any gateway reports on what it does not hold.

mod event;
pub(super) mod facts;
mod merge;
pub(super) mod unsent;

use std::{collections::HashSet, sync::Arc};

use tokio::sync::Notify;

pub use event::{ClusterTags, Event};
pub use facts::{Attempts, Claim, Fact, Facts, LateSettlement, Occurrence, Report};

use super::{Callback, Command, Journal, Lane, Read, Status, Time, keys};
use crate::{
    error::Result,
    message::{MessageId, QueueName},
};

/// What the rest of the gateway has to act on after a merge.
#[derive(Default)]
pub struct Merged {
    /// The new facts that are about no record.
    pub facts: Vec<Fact>,
    /// The journal's own leases that have changed.
    pub leases: Vec<Status>,
}

/// Part of what the shared log has yet to carry.
#[derive(Default)]
pub struct UnsentEvents {
    pub events: Vec<Event>,
    /// Some changes have no events, so the other gateways must fetch a snapshot.
    pub has_gap: bool,
    /// Where the next part begins.
    pub next: u64,
    pub has_more: bool,
}

/// What the journal knows of a message.
pub struct Known {
    pub status: Option<Status>,
    /// It was cancelled before it was due.
    pub is_cancelled: bool,
}

/// Which deadlines to pass.
pub struct Deadlines {
    pub broker: Arc<str>,
    pub lane: Lane,
    pub until: Time,
    pub hearing_since: Time,
    /// The other journals whose gateways are running, and have caught up.
    pub present: Arc<HashSet<MessageId>>,
}

pub enum SharingCommand {
    Merge { events: Vec<Event>, passes_on: bool, done: Callback<Result<Merged>> },
    Report(Vec<Facts>, Option<Callback<()>>),
    AddGap(Arc<str>),
    SaveLog { broker: Arc<str>, state: Vec<u8>, sent: u64, done: Callback<()> },
}

pub enum SharingRead {
    Log(Arc<str>, Callback<(Option<Vec<u8>>, Arc<Notify>)>),
    Unsent {
        broker: Arc<str>,
        first: u64,
        max_bytes: usize,
        done: Callback<UnsentEvents>,
    },
    Snapshot {
        broker: Arc<str>,
        cursor: Vec<u8>,
        max_bytes: usize,
        done: Callback<(Vec<Event>, Option<Vec<u8>>)>,
    },
    Keys(Vec<keys::Digest>, Callback<Vec<Event>>),
    Known(MessageId, Callback<Known>),
    /// The facts whose subjects share their first 64 bits with this one.
    Range(MessageId, usize, Callback<Vec<Facts>>),
    RenewKeys(MessageId, Callback<Option<MessageId>>),
    DueLanes {
        broker: Arc<str>,
        until: Time,
        done: Callback<Vec<Lane>>,
    },
    Deadlines(Deadlines, Callback<usize>),
}

impl SharingRead {
    /// An event must not leave before its change is on disk. Its key could otherwise outlive its message.
    pub(super) fn needs_flush(&self) -> bool {
        !matches!(self, Self::Known(..) | Self::DueLanes { .. })
    }
}

impl Journal {
    /// Later reads see the events, though they may not be flushed yet. With `passes_on`, this gateway sends them too.
    /// The merge is requested at once.
    pub fn merge(&self, events: Vec<Event>, passes_on: bool) -> impl Future<Output = Result<Merged>> + use<> {
        let merged = self.ask(move |done| Command::Sharing(SharingCommand::Merge { events, passes_on, done }));
        async { merged.await? }
    }

    /// Applies what this gateway has seen or done, and shares it. That is requested at once, and the future ends when it
    /// is flushed.
    pub fn report(&self, facts: Vec<Facts>) -> impl Future<Output = Result<()>> + use<> {
        self.ask(|done| Command::Sharing(SharingCommand::Report(facts, Some(done))))
    }

    /// The same, with the next flush.
    pub fn report_later(&self, facts: Facts) {
        self.request(Command::Sharing(SharingCommand::Report(vec![facts], None)));
    }

    /// Lists no more changes for a broker's log until [`Self::unsent_events`] has reported the gap.
    pub fn add_gap(&self, broker: Arc<str>) {
        self.request(Command::Sharing(SharingCommand::AddGap(broker)));
    }

    /// Stores this gateway's place in a broker's log, and forgets the unsent events before `sent`.
    pub async fn save_log(&self, broker: Arc<str>, state: Vec<u8>, sent: u64) -> Result<()> {
        self.ask(|done| Command::Sharing(SharingCommand::SaveLog { broker, state, sent, done })).await
    }

    /// What was last saved, and what is notified of new events.
    pub async fn open_log(&self, broker: Arc<str>) -> Result<(Option<Vec<u8>>, Arc<Notify>)> {
        self.read_shared(|done| SharingRead::Log(broker, done)).await
    }

    pub async fn unsent_events(&self, broker: Arc<str>, first: u64, max_bytes: usize) -> Result<UnsentEvents> {
        self.read_shared(|done| SharingRead::Unsent { broker, first, max_bytes, done }).await
    }

    /// One page of all that it shares, and the cursor of the next. The first page has an empty cursor.
    pub async fn snapshot(
        &self,
        broker: Arc<str>,
        cursor: Vec<u8>,
        max_bytes: usize,
    ) -> Result<(Vec<Event>, Option<Vec<u8>>)> {
        self.read_shared(|done| SharingRead::Snapshot { broker, cursor, max_bytes, done }).await
    }

    /// The records that have these idempotency keys. Each key is given with whom it belongs to.
    pub async fn find_keys(&self, keys: &[(String, String)]) -> Result<Vec<Event>> {
        let digests = keys.iter().map(|(owner, key)| keys::digest(owner, key)).collect();
        self.read_shared(|done| SharingRead::Keys(digests, done)).await
    }

    pub async fn look_up(&self, id: MessageId) -> Result<Known> {
        self.read_shared(|done| SharingRead::Known(id, done)).await
    }

    /// The failed attempts of an ordered queue's messages, by their fingerprints.
    pub async fn attempts(&self, queue: &QueueName) -> Result<Vec<(u64, Attempts)>> {
        /// More than a window has.
        const MOST: usize = 65_536;
        let found = self.read_shared(|done| SharingRead::Range(facts::attempts_subject(queue, 0), MOST, done)).await?;
        let attempts = found.iter().filter_map(|facts| match facts.reports().next()? {
            Report::Attempts(attempts) => Some((u128::from(facts.subject.get()) as u64, attempts.clone())),
            _ => None,
        });
        Ok(attempts.collect())
    }

    /// The numbers of up to `most` moves in an ordered queue whose copies have yet to be read.
    pub async fn unread_moves(&self, queue: &QueueName, most: usize) -> Result<Vec<i64>> {
        let found = self.read_shared(|done| SharingRead::Range(facts::move_subject(queue, 0), most, done)).await?;
        let unread = found.iter().filter(|facts| facts.reports().any(|report| *report == Report::Moving(true)));
        Ok(unread.map(|facts| u128::from(facts.subject.get()) as i64).collect())
    }

    /// The latest occurrences of a broker's schedules, and the claims on them.
    pub async fn schedule_facts(&self, broker: &str) -> Result<Vec<Fact>> {
        let mut found = Vec::new();
        for first in [facts::occurrence_subject(broker, 0), facts::claim_subject(broker, 0)] {
            let all = self.read_shared(|done| SharingRead::Range(first, usize::MAX, done)).await?;
            found.extend(all.into_iter().flat_map(|facts| facts.facts));
        }
        Ok(found)
    }

    /// Whether any gateway has sent a request to the queue in the last day.
    pub async fn has_had_requests(&self, broker: &str, queue: &QueueName) -> Result<bool> {
        let subject = facts::requests_subject(broker, queue);
        Ok(!self.read_shared(|done| SharingRead::Range(subject, 1, done)).await?.is_empty())
    }

    /// Up to about `most`, of all brokers.
    pub async fn late_settlements(&self, most: usize) -> Result<Vec<Facts>> {
        self.read_shared(|done| SharingRead::Range(facts::first_late_subject(), most, done)).await
    }

    /// Shares the keys of its unfinished messages again, because remote records of those last for one key window.
    pub async fn renew_keys(&self) -> Result<()> {
        let mut next = Some(MessageId::MIN);
        while let Some(first) = next {
            next = self.read_shared(|done| SharingRead::RenewKeys(first, done)).await?;
        }
        Ok(())
    }

    /// The lanes that may have a deadline up to `until`.
    pub async fn due_lanes(&self, broker: Arc<str>, until: Time) -> Result<Vec<Lane>> {
        self.read_shared(|done| SharingRead::DueLanes { broker, until, done }).await
    }

    /// Passes a batch of deadlines, and returns how many.
    pub async fn pass_deadlines(&self, deadlines: Deadlines) -> Result<usize> {
        self.read_shared(|done| SharingRead::Deadlines(deadlines, done)).await
    }

    async fn read_shared<T: Send + 'static>(&self, read: impl FnOnce(Callback<T>) -> SharingRead) -> Result<T> {
        self.ask(|done| Command::Read(Read::Sharing(read(done)))).await
    }
}
