//! Filters, paging and the limits on counts, for dead letters and for the journal's messages.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::RequestContext;
use crate::{
    error::{Code, Error, Result, quoted},
    message::Filter,
};

const DEFAULT_PAGE: usize = 100;

/// A filter as either protocol received it.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Selection {
    pub ids: Option<Vec<String>>,
    pub message_id: Option<String>,
    pub correlation_id: Option<String>,
    pub idempotency_key: Option<String>,
    pub header: Option<String>,
    pub header_value: Option<String>,
    pub since: Option<Timestamp>,
    pub until: Option<Timestamp>,
}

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
    pub selection: Selection,
}

impl Search {
    pub(super) fn is_filtered(&self) -> bool {
        self.queue.is_some() || self.exchange.is_some() || self.selection != Selection::default()
    }

    /// For the audit log.
    pub(super) fn describe(&self) -> String {
        self.selection.describe([("state", &self.state), ("queue", &self.queue), ("exchange", &self.exchange)])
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

impl Selection {
    /// Describes the filter for the audit log. It omits the header's value, which may be sensitive.
    pub(super) fn describe<const N: usize>(&self, more: [(&str, &Option<String>); N]) -> String {
        let own = [
            ("message_id", &self.message_id),
            ("correlation_id", &self.correlation_id),
            ("idempotency_key", &self.idempotency_key),
            ("header", &self.header),
        ];
        let texts = more.into_iter().chain(own).filter_map(|(name, text)| Some((name, text.as_ref()?)));
        let texts = texts
            .chain(self.ids.iter().flatten().map(|id| ("id", id)))
            .map(|(name, it)| format!("{name} {}", quoted(it)));
        let times = [("since", self.since), ("until", self.until)]
            .into_iter()
            .filter_map(|(name, at)| Some(format!("{name} {}", at?)));
        let parts: Vec<String> = texts.chain(times).collect();
        if parts.is_empty() { "all".into() } else { parts.join(", ") }
    }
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

    pub(super) fn filter(&self, selection: Selection) -> Result<Filter> {
        let Selection { ids, message_id, correlation_id, idempotency_key, header, header_value, since, until } =
            selection;
        if header.is_some() != header_value.is_some() {
            return Err(Error::invalid("give header and header_value together"));
        }
        if let Some(ids) = &ids {
            self.check_count("ids", ids.len())?;
        }
        let ids = ids.map(|ids| ids.iter().map(|id| id.trim().to_lowercase()).collect());
        Ok(Filter { ids, message_id, correlation_id, idempotency_key, header: header.zip(header_value), since, until })
    }
}
