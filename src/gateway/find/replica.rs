//! The part of a search that each replica does itself: its journal and its leases.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, HashSet},
};

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;
use tokio::time::{Instant, timeout_at};

use super::{MatchedBy, Place, Query, window::FoundInWindow};
use crate::{
    config::Right,
    error::Result,
    gateway::{RequestContext, context::PartialAccess},
    journal::{FoundMessage, Scope, State, Status, Time},
    message::{FailedAttempt, MessageId, passes, time::Rfc3339Time},
};

const PLACES: [&str; 3] = ["journal", "scheduled", "leases"];

/// Part of the format between replicas.
#[derive(Serialize, Deserialize)]
pub struct ReplicaFindings {
    pub journal: Vec<FoundRecord>,
    pub leases: Vec<FoundLease>,
    pub in_windows: Vec<FoundInWindow>,
    pub places: Vec<Place>,
}

#[derive(Serialize, Deserialize)]
pub struct FoundRecord {
    pub matched_by: MatchedBy,
    pub status: Status,
}

/// A message that a consumer has pulled, and has not settled yet.
#[skip_serializing_none]
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct FoundLease {
    /// The broker's name in the config.
    pub broker: String,
    /// The queue that it was pulled from.
    pub queue: String,
    /// The replica that holds the lease, if there are several and that one is running.
    pub replica: Option<String>,
    pub matched_by: MatchedBy,
    /// Which attempt this is, counting from 1.
    pub attempt: Option<u32>,
    /// When it was pulled.
    #[schemars(with = "Option<Rfc3339Time>")]
    pub leased_at: Option<Timestamp>,
    /// When the lease ends, unless it is extended.
    #[schemars(with = "Rfc3339Time")]
    pub expires_at: Timestamp,
    /// The gateway's id.
    pub id: Option<String>,
    /// The AMQP message id.
    pub message_id: Option<String>,
    /// The AMQP correlation id.
    pub correlation_id: Option<String>,
    /// The key that it was published with.
    pub idempotency_key: Option<String>,
    /// Only replicas send these. Callers find them in the message's history.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(skip)]
    pub failures: Vec<FailedAttempt>,
}

impl Query {
    fn matches(&self, status @ Status { metadata, progress, .. }: &Status) -> Option<MatchedBy> {
        // A message to an exchange may be in any queue.
        let is_in_queue = self.queue.as_deref().zip(metadata.queue.as_deref()).is_none_or(|(one, other)| one == other);
        let matched_by = match &progress.lease {
            Some(lease) if lease.ended_by.is_some() => None,
            Some(lease) => self.matches_ids(lease.message_id.as_deref(), metadata.ids()),
            None => self.matches_ids(Some(&status.message_id().to_string()), metadata.ids()),
        };
        matched_by.filter(|_| is_in_queue && passes(&self.broker, Some(&metadata.broker)))
    }

    /// Without its headers, any number of them fits in an answer.
    fn record(&self, FoundMessage { status, .. }: FoundMessage) -> Option<FoundRecord> {
        Some(FoundRecord { matched_by: self.matches(&status)?, status })
    }
}

/// Of more records than fit, the lowest goes first: a text match before one by id, and an old one before a new one.
type Rank = (Reverse<MatchedBy>, MessageId);

impl RequestContext {
    pub(in crate::gateway) async fn find_here(&self, query: &Query) -> Result<ReplicaFindings> {
        let (access, deadline) = (self.require_any(&[Right::Inspect, Right::Publish])?, Instant::now() + query.timeout);
        let replica = access.node();
        let subject = replica.as_ref().map(|node| format!("replica {node:?}")).unwrap_or_default();
        let caught_up = if self.is_forwarded() { Ok(()) } else { access.catch_up(query.broker.as_deref()).await };
        // A lease moves from the engine to the journal, and a message through these scopes, so none slips past.
        let (mut leases, receipts) = self.unpersisted_leases(access, query).await;
        let in_windows = self.find_in_windows(access, query).await;
        let mut journal =
            Vec::from_iter(self.retries_in_windows(access).await.into_iter().filter_map(|it| query.record(it)));
        journal.sort_by_key(|found| found.matched_by);
        journal.truncate(query.max + 1);
        let (mut records, mut is_whole) = (BTreeMap::new(), Vec::new());
        for scope in [Scope::In(State::Leased), Scope::Held, Scope::In(State::Scheduled), Scope::Finished] {
            is_whole.push(self.search_journal(access, scope, query, deadline, &mut records).await?);
        }
        for found in records.into_values().rev() {
            let Status { metadata, progress, .. } = &found.status;
            match &progress.lease {
                Some(lease) if receipts.contains(&lease.receipt) => {}
                // A running holder reports it, if that is a replica.
                Some(_)
                    if progress
                        .holder
                        .zip(access.backend(&metadata.broker).ok())
                        .is_some_and(|(it, backend)| backend.log.is_running(it.get())) => {}
                Some(lease) => leases.push(FoundLease {
                    broker: metadata.broker.clone(),
                    queue: metadata.queue.clone().unwrap_or_default(),
                    replica: replica.clone().filter(|_| progress.holder.is_none()),
                    matched_by: found.matched_by,
                    attempt: lease.attempt,
                    leased_at: lease.began_at.map(Time::get),
                    failures: lease.failures.clone(),
                    expires_at: lease.ends_at.get(),
                    id: lease.message_id.clone(),
                    message_id: metadata.message_id.clone(),
                    correlation_id: metadata.correlation_id.clone(),
                    idempotency_key: metadata.idempotency_key.clone(),
                }),
                None => journal.push(found),
            }
        }
        let kept = "it has a record of a confirmed message, for journal.retention, only if that had a key, was tracked, \
                    was delayed or was ever pending";
        let outcomes = [(is_whole[1] && is_whole[3], kept), (is_whole[2], ""), (is_whole[0], "")];
        let places = PLACES.into_iter().zip(outcomes).map(|(place, (is_whole, detail))| match &caught_up {
            Err(error) => Place::new(place, &subject, "partly-searched", &error.detail),
            Ok(()) if is_whole => Place::searched(place, &subject, detail),
            Ok(()) => Place::out_of_time(place, &subject, query),
        });
        Ok(ReplicaFindings { journal, leases, in_windows, places: places.collect() })
    }

    /// Adds the best matches to `found`, up to one more than the query's `max`. Returns whether it got to the end.
    async fn search_journal(
        &self,
        access: PartialAccess<'_>,
        scope: Scope,
        query: &Query,
        deadline: Instant,
        found: &mut BTreeMap<Rank, FoundRecord>,
    ) -> Result<bool> {
        let wanted = query.clone();
        let mut pages = access
            .journal()
            .pages(scope)
            .matching(move |status| wanted.matches(status).is_some())
            .for_tenant(self.tenant());
        let mut matches = BTreeMap::new();
        while Instant::now() < deadline
            && let Ok(page) = timeout_at(deadline, pages.next()).await
            && let Some(page) = page?
        {
            let is_visible = |FoundMessage { status, .. }: &FoundMessage| {
                let is_backoff = status.progress.backoff_of.is_some() && !self.is_forwarded();
                (is_backoff || self.answers_for(status)) && self.may_access(Right::Inspect, &status.metadata)
            };
            let records = page.into_iter().filter(is_visible).filter_map(|found| query.record(found));
            matches.extend(records.map(|it| ((Reverse(it.matched_by), it.status.id), it)));
            while matches.len() > query.max + 1 {
                matches.pop_first();
            }
        }
        found.extend(matches);
        Ok(pages.position().is_none())
    }

    /// Returns their receipts too, because the journal has a lease a moment before the engine lets go of it.
    async fn unpersisted_leases(&self, access: PartialAccess<'_>, query: &Query) -> (Vec<FoundLease>, HashSet<String>) {
        let (mut found, mut receipts) = (Vec::new(), HashSet::new());
        for (backend, queue) in self.searched_queues(access, query) {
            let leases = backend.consumers.unpersisted_leases(&queue).await.into_iter();
            let leases = leases.map(|lease| (lease.delivery.received(), lease));
            let leases = leases.filter_map(|(message, lease)| {
                Some((query.matches_ids(message.id.as_deref(), message.properties.ids())?, message, lease))
            });
            for (matched_by, message, lease) in leases {
                receipts.insert(lease.receipt.to_string());
                found.push(FoundLease {
                    broker: backend.broker.name().to_string(),
                    queue: String::from(&*queue),
                    replica: access.node(),
                    matched_by,
                    attempt: Some(lease.attempt),
                    leased_at: Some(lease.began_at),
                    failures: lease.failures,
                    expires_at: lease.ends_at,
                    id: message.id,
                    message_id: message.properties.message_id.as_deref().map(String::from),
                    correlation_id: message.properties.correlation_id.as_deref().map(String::from),
                    idempotency_key: message.properties.idempotency_key,
                });
            }
        }
        found.sort_by_key(|lease| lease.matched_by);
        found.truncate(query.max + 1);
        (found, receipts)
    }
}
