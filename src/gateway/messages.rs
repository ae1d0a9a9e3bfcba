//! Where a message is, and sending it again or cancelling it.

use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::Instant;

use super::{Client, Extent, Paging, Selection};
use crate::{
    access::{Keys, Target},
    config::Right,
    error::{Code, Error, Result, quoted},
    journal::{Change, Facts, Found, Page, State, Status},
    message::{Filter, MessageId, passes},
};

/// After this long a list gives what it has found, and a cursor.
const SEARCH_FOR: Duration = Duration::from_secs(5);

/// Which of the journal's messages, as either protocol received it.
#[derive(Default)]
pub struct Search {
    /// Empty for every broker.
    pub broker: String,
    pub state: Option<String>,
    pub queue: Option<String>,
    pub exchange: Option<String>,
    pub selection: Selection,
}

struct Sieve {
    broker: Option<String>,
    queue: Option<String>,
    exchange: Option<String>,
    filter: Filter,
}

impl Search {
    pub fn is_filtered(&self) -> bool {
        self.queue.is_some() || self.exchange.is_some() || self.selection != Selection::default()
    }
}

impl Sieve {
    fn admits(&self, Found { status: Status { id, facts, .. }, message }: &Found) -> bool {
        passes(&self.broker, Some(&facts.broker))
            && passes(&self.queue, facts.queue.as_deref())
            && passes(&self.exchange, facts.exchange.as_deref())
            && message
                .as_ref()
                .is_some_and(|it| self.filter.admits(Some(&id.to_string()), &it.properties, it.accepted_at))
    }
}

fn listable(state: &str) -> Result<State> {
    let named = [State::Pending, State::Parked, State::Overdue]
        .into_iter()
        .find(|it| it.name().eq_ignore_ascii_case(state.trim()));
    named.ok_or_else(|| Error::invalid(format!("state: expected pending, parked or overdue, not {}", quoted(state))))
}

impl Client {
    pub async fn message(&self, broker: &str, id: &str) -> Result<Found> {
        self.enter_somewhere(&[Right::Inspect, Right::Publish])?;
        self.find(Right::Inspect, broker, id).await
    }

    /// A token may also look at what it published, while it may still publish there.
    fn may_touch(&self, right: Right, facts: &Facts) -> bool {
        let target = match &facts.queue {
            Some(queue) => Target::Queue(queue),
            None => Target::Exchange(facts.exchange.as_deref().unwrap_or_default(), Keys::One(&facts.routing_key)),
        };
        let (token, own) = (self.token(), right == Right::Inspect && facts.owner == *self.token().name);
        token.may(right, &facts.broker, target) || (own && token.may(Right::Publish, &facts.broker, target))
    }

    async fn find(&self, right: Right, broker: &str, id: &str) -> Result<Found> {
        let (broker, id) = (self.named_broker(broker)?, id.parse().map_err(|error: Error| error.at("id"))?);
        let found = self.journal.find(id).await?.filter(|found| passes(&broker, Some(&found.status.facts.broker)));
        if found.as_ref().is_some_and(|found| !self.may_touch(right, &found.status.facts)) {
            return Err(self.token().forbidden(format_args!("{} the destination of message {id}", right.name())));
        }
        found.ok_or_else(|| {
            Code::MessageNotFound.with(format!(
                "there is no record of message {id}; one is kept, for journal.retention, only if the message had a key, \
                 was tracked or was ever pending"
            ))
        })
    }

    /// In the order of acceptance.
    pub async fn messages(&self, search: Search, paging: Paging<'_>) -> Result<Page<Found>> {
        self.enter_somewhere(&[Right::Inspect, Right::Publish])?;
        let state = listable(search.state.as_deref().unwrap_or_default())?;
        let (sieve, max, give_up) = (self.sieve(search)?, self.page_size(&paging)?, Instant::now() + SEARCH_FOR);
        let mut next = Some(match paging.cursor {
            "" => MessageId::MIN,
            cursor => cursor.parse().map_err(|_| Error::invalid("cursor: it is not the `next` of an earlier page"))?,
        });
        let (mut items, mut bytes) = (Vec::new(), 0);
        while let Some(first) = next.filter(|_| Instant::now() < give_up) {
            let page = self.journal.list(state, first).await?;
            next = page.next;
            for found in
                page.items.into_iter().filter(|it| self.may_touch(Right::Inspect, &it.status.facts) && sieve.admits(it))
            {
                bytes += 2048 + found.status.facts.weight.saturating_sub(found.status.facts.body_bytes) as usize;
                if items.len() == max || (bytes > paging.max_bytes && !items.is_empty()) {
                    return Ok(Page { items, next: Some(found.status.id) });
                }
                items.push(found);
            }
        }
        Ok(Page { items, next })
    }

    pub async fn retry_message(&self, broker: &str, id: &str) -> Result<Status> {
        self.enter_somewhere(&[Right::Manage])?;
        let Status { id, facts, .. } = self.find(Right::Manage, broker, id).await?.status;
        self.backend(&facts.broker)?;
        let audit = self.audit("retry", &facts.broker, format_args!("message {id}"));
        audit.ends(self.journal.change(id, Change::Retried).await)
    }

    /// With no state, it is for those that are parked or overdue. Returns how many.
    pub async fn retry_messages(&self, search: Search, extent: Extent) -> Result<usize> {
        self.enter_somewhere(&[Right::Manage])?;
        let state = search.state.as_deref().map(listable).transpose()?;
        let which = search.selection.describe([
            ("state", &search.state),
            ("queue", &search.queue),
            ("exchange", &search.exchange),
        ]);
        let (max, sieve, mut count) = (extent.limit(search.is_filtered())?, self.sieve(search)?, 0);
        let mut audit = self.audit("retry", sieve.broker.as_deref().unwrap_or("*"), format_args!("messages: {which}"));
        for state in state.map_or(vec![State::Parked, State::Overdue], |state| vec![state]) {
            let mut next = Some(MessageId::MIN);
            while let Some(first) = next.filter(|_| count < max) {
                let page = self.journal.list(state, first).await?;
                let sendable = |found: &&Found| {
                    let facts = &found.status.facts;
                    self.may_touch(Right::Manage, facts)
                        && self.backends.contains_key(&facts.broker)
                        && sieve.admits(found)
                };
                let chosen = page.items.iter().filter(sendable).take(max - count);
                let retries: Vec<_> =
                    chosen.map(|found| self.journal.change(found.status.id, Change::Retried)).collect();
                count += join_all(retries).await.iter().flatten().count();
                audit.reaches(count);
                next = page.next;
            }
        }
        audit.counts(Ok(count))
    }

    pub async fn cancel_message(&self, broker: &str, id: &str) -> Result<Status> {
        self.enter_somewhere(&[Right::Manage])?;
        let Status { id, facts, .. } = self.find(Right::Manage, broker, id).await?.status;
        let audit = self.audit("cancel", &facts.broker, format_args!("message {id}"));
        audit.ends(match self.backends.get(&facts.broker) {
            Some(backend) => backend.outbox.cancel(id).await,
            None => self.journal.change(id, Change::Cancelled).await,
        })
    }

    fn sieve(&self, Search { broker, queue, exchange, selection, .. }: Search) -> Result<Sieve> {
        Ok(Sieve { broker: self.named_broker(&broker)?, queue, exchange, filter: self.filter(selection)? })
    }
}
