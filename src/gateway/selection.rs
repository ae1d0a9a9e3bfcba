//! Filters, paging and the limits on counts, for dead letters and for the journal's messages.

use std::borrow::Cow;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::RequestContext;
use crate::{
    error::{Code, Error, Result},
    journal::FoundMessage,
    message::{Filter, Properties, ShortText, passes},
};

const DEFAULT_PAGE: usize = 100;

/// A query for the journal's messages, as either protocol received it.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Search {
    /// Search only this replica.
    pub local: bool,
    /// Empty for every broker.
    pub broker: String,
    pub state: Option<String>,
    pub queue: Option<String>,
    pub exchange: Option<String>,
    /// Only the delayed messages that are not due, whether or not the broker has them yet.
    pub delayed: bool,
    pub filter: Filter,
}

impl Search {
    pub(super) fn is_filtered(&self) -> bool {
        self.queue.is_some() || self.exchange.is_some() || self.filter != Filter::default()
    }

    /// It leaves `state` to the read of the journal.
    pub(super) fn matches(&self, FoundMessage { status, message }: &FoundMessage) -> bool {
        let (id, metadata) = (status.message_id(), &status.metadata);
        // A finished message has only its ids left.
        let ids = || Properties {
            message_id: metadata.message_id.as_deref().and_then(|id| ShortText::new(id).ok()),
            correlation_id: metadata.correlation_id.as_deref().and_then(|id| ShortText::new(id).ok()),
            idempotency_key: metadata.idempotency_key.clone(),
            ..Properties::default()
        };
        let properties = message.as_ref().map_or_else(|| Cow::Owned(ids()), |it| Cow::Borrowed(&it.properties));
        (self.broker.is_empty() || self.broker == metadata.broker)
            && (!self.delayed || metadata.deliver_at.is_some_and(|due| due.get() > Timestamp::now()))
            && passes(&self.queue, metadata.queue.as_deref())
            && passes(&self.exchange, metadata.exchange.as_deref())
            && self.filter.admits(Some(&id.to_string()), &properties, Some(metadata.accepted_at.get()))
    }

    /// For the audit log.
    pub(super) fn describe(&self) -> String {
        self.filter.describe([("state", &self.state), ("queue", &self.queue), ("exchange", &self.exchange)])
    }

    /// The limit of a bulk retry or cancel. If the caller omits `all`, a state with no filter means every message in that state.
    pub fn extent(&self, all: Option<bool>, max: Option<u32>) -> BulkLimit {
        BulkLimit { all: all.unwrap_or(self.state.is_some() && !self.is_filtered()), max }
    }
}

pub struct Paging<'a> {
    pub max: Option<u32>,
    /// The largest response that the caller's protocol accepts.
    pub max_bytes: usize,
    pub cursor: &'a str,
}

/// How many of the matching messages a bulk operation acts on.
#[derive(Clone, Copy)]
pub struct BulkLimit {
    pub all: bool,
    pub max: Option<u32>,
}

impl BulkLimit {
    /// Returns the most messages to act on. With no filter `all` is required, so that an empty request does no harm.
    pub(super) fn limit(&self, filtered: bool) -> Result<usize> {
        match (self.all, filtered, self.max) {
            (false, false, _) => Err(Error::invalid("say which messages: give ids, a filter, or all: true")),
            (true, true, _) => Err(Error::invalid("all: it cannot go with ids or a filter")),
            (_, _, Some(0)) => Err(Error::invalid("max: give at least 1")),
            (_, _, max) => Ok(max.map_or(usize::MAX, |max| max as usize)),
        }
    }

    /// The error of an operation that stopped after `done` messages. It is final if a repeat could exceed `max`.
    pub(super) fn stopped(&self, done: usize, error: Error) -> Error {
        Error { retryable: error.retryable && (done == 0 || self.max.is_none()), ..error }
    }
}

impl RequestContext {
    /// Validates an optional broker filter. An empty name means every broker.
    pub(super) fn named_broker(&self, name: &str) -> Result<Option<String>> {
        (!name.is_empty()).then(|| self.broker_name(name).map(String::from)).transpose()
    }

    /// A `max` above `limits.batch` is reported as `invalid-request`, because the request itself is not too large.
    pub(super) fn check_max(&self, max: usize) -> Result<()> {
        self.check_count("max", max).map_err(|error| Error::invalid(error.detail))
    }

    pub fn check_count(&self, field: &str, count: usize) -> Result<()> {
        match count {
            0 => Err(Error::invalid(format!("{field}: give at least 1"))),
            _ if count > self.limits().batch => Err(Code::TooLarge
                .with(format!("{field}: {count} items; the limit is {} (limits.batch)", self.limits().batch))),
            _ => Ok(()),
        }
    }

    pub(super) fn page_size(&self, paging: &Paging) -> Result<usize> {
        let max = paging.max.map_or(DEFAULT_PAGE.min(self.limits().batch), |max| max as usize);
        self.check_max(max).map(|()| max)
    }

    pub(super) fn check_filter(&self, filter: &Filter) -> Result<()> {
        if filter.header.is_some() != filter.header_value.is_some() {
            return Err(Error::invalid("give header and header_value together"));
        }
        filter.ids.as_ref().map_or(Ok(()), |ids| self.check_count("ids", ids.as_slice().len()))
    }

    pub(super) fn check_search(&self, search: &Search) -> Result<()> {
        self.named_broker(&search.broker)?;
        self.check_filter(&search.filter)
    }
}
