//! One search for a message, in every place that the gateway can look into.

mod dead;
mod history;
mod replica;
mod window;

use std::{cmp::Reverse, collections::BTreeSet, sync::Arc, time::Duration};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use dead::FoundLetter;
pub use history::{HistoryEntry, MessageHistory, QueueHistory};
pub use replica::{FoundLease, FoundRecord};

use self::{history::Searched, replica::ReplicaFindings, window::FoundInWindow};
use super::{Paging, RequestContext, context::PartialAccess, queues::inspectable_queue, replicas::Needed};
use crate::{
    access::Target,
    cluster::{PROMPT, Peer, call},
    components::Backend,
    config::Right,
    dead_letters::Words,
    error::{Error, Result},
    journal::State,
    message::{QueueName, duration::show, passes},
};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_TIMEOUT: Duration = Duration::from_secs(300);

/// A search as either protocol received it.
pub struct FindRequest {
    pub text: String,
    /// Empty for every broker.
    pub broker: String,
    pub queue: Option<String>,
    pub max: Option<u32>,
    pub max_bytes: usize,
    pub timeout: Option<Duration>,
}

/// A checked search. Replicas send this to each other.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Query {
    text: String,
    words: Words,
    broker: Option<String>,
    queue: Option<QueueName>,
    max: usize,
    pub timeout: Duration,
}

#[derive(Default)]
pub struct Findings {
    /// What follows from all that was found.
    pub messages: Vec<MessageHistory>,
    pub journal: Vec<FoundRecord>,
    pub leases: Vec<FoundLease>,
    pub dead_letters: Vec<FoundLetter>,
    pub places: Vec<Place>,
    /// More matched than are returned.
    pub truncated: bool,
    in_windows: Vec<FoundInWindow>,
    /// The brokers and queues whose dead letters were all looked through. With no queue, that holds for every one.
    searched_letters: BTreeSet<(String, Option<String>)>,
}

/// `id` if `q` is one of the message's ids. `text` if the words of `q` only occur in it, so it may be another message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum MatchedBy {
    Id,
    Text,
}

impl MatchedBy {
    pub fn name(self) -> &'static str {
        match self {
            Self::Id => "id",
            Self::Text => "text",
        }
    }
}

/// A place in which a message can be, and whether the search looked there.
#[derive(Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "SearchedPlace")]
pub struct Place {
    /// `journal`, `scheduled`, `leases`, `dead-letters` or `queues`.
    pub place: String,
    /// The replica, broker or queue that this is about, for people. It is empty if there is only one.
    pub subject: String,
    /// `searched`, `partly-searched`, `not-searched`, or `unsearchable` for a place that no search can look into.
    pub outcome: String,
    /// What was left out and why, for people.
    pub detail: String,
}

call! { SearchReplica { query: Query } -> ReplicaFindings, Control, |call| call.query.timeout + PROMPT }

impl Place {
    fn new(place: &str, subject: &str, outcome: &str, detail: impl Into<String>) -> Self {
        Self { place: place.into(), subject: subject.into(), outcome: outcome.into(), detail: detail.into() }
    }

    fn searched(place: &str, subject: &str, detail: impl Into<String>) -> Self {
        Self::new(place, subject, "searched", detail)
    }

    fn out_of_time(place: &str, subject: &str, query: &Query) -> Self {
        let detail = format!("the search ended after {}; give a longer timeout, or a queue", show(query.timeout));
        Self::new(place, subject, "partly-searched", detail)
    }

    fn failed(place: &str, subject: &str, error: &Error) -> Self {
        Self::new(place, subject, "not-searched", &error.detail)
    }
}

impl Query {
    /// Whether a message has the text as the gateway's id, or as one of its publisher's ids.
    fn names<'a>(&self, id: Option<&str>, mut others: impl Iterator<Item = &'a str>) -> bool {
        id.is_some_and(|id| id.eq_ignore_ascii_case(&self.text)) || others.any(|other| other.trim() == self.text)
    }

    /// How a message matches of which only the ids are known.
    fn matches_ids<'a>(&self, id: Option<&str>, others: impl Iterator<Item = &'a str> + Clone) -> Option<MatchedBy> {
        match self.names(id, others.clone()) {
            true => Some(MatchedBy::Id),
            false => self.words.occur_in_ids(id.unwrap_or_default(), others).then_some(MatchedBy::Text),
        }
    }
}

impl Findings {
    /// Whether it looked through all that can be looked through.
    pub fn is_complete(&self) -> bool {
        self.places.iter().all(|place| matches!(&*place.outcome, "searched" | "unsearchable"))
    }

    /// Keeps those that the text names, and then the newest. A holder's own record comes before a remote one.
    fn keep_the_best(&mut self, max: usize) {
        self.journal.sort_by_key(|it| (it.matched_by, Reverse(it.status.id), it.status.is_remote()));
        self.journal.dedup_by_key(|it| it.status.id);
        self.leases.sort_by_key(|lease| lease.matched_by);
        self.in_windows.sort_by_key(|found| found.matched_by);
        self.truncated |= self.journal.len().max(self.leases.len()).max(self.in_windows.len()) > max;
        self.in_windows.truncate(max);
        self.journal.truncate(max);
        self.leases.truncate(max);
    }

    /// Leaves out the backoffs that have ended, and the publish to a queue of a message that is retrying there.
    fn drop_replaced_records(&mut self) {
        let retrying: Vec<_> = self.journal.iter().filter_map(|it| Some(it.status.backoff()?.id)).collect();
        self.journal.retain(|FoundRecord { status, .. }| {
            let is_replaced = status.metadata.queue.is_some() && retrying.contains(&status.id);
            status.state() != State::Confirmed || (status.progress.backoff_of.is_none() && !is_replaced)
        });
    }

    fn add(&mut self, ReplicaFindings { journal, leases, in_windows, places }: ReplicaFindings) {
        self.journal.extend(journal);
        self.leases.extend(leases);
        self.in_windows.extend(in_windows);
        self.places.extend(places);
    }
}

/// Where the replicas that did not answer may have a message. The shared log has brought their scheduled ones.
fn unsearched_places(access: PartialAccess<'_>, failures: Vec<(Arc<Peer>, Error)>) -> Vec<Place> {
    let failed: Vec<_> = failures.iter().map(|(peer, _)| peer.clone()).collect();
    let away = access.away(&failed, Needed::All);
    let mut places: Vec<_> =
        away.iter().map(|it| Place::failed("journal", &format!("replica {:?}", it.node), &it.error())).collect();
    for (peer, error) in failures.iter().filter(|(peer, _)| !access.can_do_without(peer, Needed::All)) {
        let is_listed = away.iter().any(|replica| Some(&replica.node) == peer.node().as_ref());
        let missed = ["journal", "leases"].into_iter().skip(is_listed.into());
        places.extend(missed.map(|place| Place::failed(place, &peer.to_string(), error)));
    }
    places
}

impl RequestContext {
    /// The queues that the query covers, that the caller may inspect, and that this replica consumes from.
    fn searched_queues<'a>(&self, access: PartialAccess<'a>, query: &Query) -> Vec<(&'a Backend, QueueName)> {
        access
            .backends()
            .filter(|backend| passes(&query.broker, Some(backend.broker.name())))
            .flat_map(|backend| backend.consumers.active().into_iter().map(move |queue| (backend, queue)))
            .filter(|(_, queue)| query.queue.as_ref().is_none_or(|wanted| wanted == queue))
            .filter(|(backend, queue)| self.may(Right::Inspect, backend, Target::Queue(queue)))
            .collect()
    }

    pub async fn find_messages(&self, request: FindRequest) -> Result<Findings> {
        let access = self.authorize_any(&[Right::Inspect, Right::Publish])?;
        let FindRequest { text, broker, queue, max, max_bytes, timeout } = request;
        let words = Words::new(&text).map_err(|error| error.at("q"))?;
        let timeout = timeout.unwrap_or(DEFAULT_TIMEOUT);
        if timeout > MAX_TIMEOUT || timeout.is_zero() {
            return Err(Error::invalid(format!("timeout: give more than 0, and at most {}", show(MAX_TIMEOUT))));
        }
        let query = Query {
            text: text.trim().into(),
            words,
            broker: self.named_broker(&broker)?,
            queue: queue.as_deref().map(inspectable_queue).transpose()?,
            max: self.page_size(&Paging { max, max_bytes, cursor: "" })?,
            timeout,
        };
        let unread = self.reveal_all(access, &query.broker, query.queue.as_deref(), |_| true).await;
        let call = SearchReplica { query: query.clone() };
        let relay = self.relay();
        let (here, elsewhere, mut findings) = tokio::join!(
            self.find_here(&query),
            relay.ask_all(&call),
            self.find_dead_letters(access, &query, max_bytes),
        );
        let dead_places = std::mem::take(&mut findings.places);
        findings.add(here?);
        let (answers, failures) = elsewhere.split();
        answers.into_iter().for_each(|found| findings.add(found));
        findings.places.extend(unsearched_places(access, failures));
        findings.places.extend(unread.iter().map(|(queue, error)| Place::failed("leases", queue, error)));
        findings.places.extend(dead_places);
        let detail = "RabbitMQ cannot search the messages that are ready in a queue, or are held by an AMQP consumer";
        findings.places.push(Place::new("queues", "", "unsearchable", detail));
        findings.keep_the_best(query.max);
        let is_whole = findings.is_complete() && !findings.truncated;
        let searched = |broker: &str, queue: Option<&str>| {
            let is_covered = queue.map_or(self.token().admin && query.queue.is_none(), |queue| {
                self.token().may(Right::Inspect, broker, Target::Queue(queue))
                    && query.queue.as_deref().is_none_or(|only| only == queue)
            });
            let has_letters = findings.searched_letters.contains(&(broker.into(), queue.map(String::from)));
            match (is_whole && is_covered, has_letters) {
                (false, _) => Searched::Partly,
                (true, false) => Searched::AllButLetters,
                (true, true) => Searched::All,
            }
        };
        let holders = |broker: &str, queue: &str| {
            let holders = || access.backend(broker)?.dead_letters.holders(&QueueName::new(queue)?);
            holders().unwrap_or_default()
        };
        findings.messages = history::of(&findings, searched, holders);
        findings.leases.iter_mut().for_each(|lease| lease.failures.clear());
        findings.drop_replaced_records();
        Ok(findings)
    }
}
