//! Dead letters.

use std::{collections::BTreeMap, sync::Arc};

use serde::{Deserialize, Serialize};

use super::{BulkLimit, Paging, RequestContext, Selection, dead_snapshot::DeadSnapshot, queues::inspectable_queue};
use crate::{
    access::Target,
    components::Backend,
    config::Right,
    dead_letters::{DeadFilter, Disposal, Listed, Pace, Page, PageRequest, Position, Removal, Words},
    error::{Error, Result, quoted},
    message::QueueName,
};

/// A filter for dead letters, as either protocol received it.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct DeadSelection {
    pub common: Selection,
    pub cause: Option<String>,
    pub reason: Option<String>,
    pub text: Option<String>,
    pub positions: Option<Vec<String>>,
}

/// Which page of dead letters, besides what [`Paging`] says.
pub struct DeadPaging<'a> {
    /// `oldest` or `newest`. Empty means the first.
    pub order: &'a str,
    /// The `previous` of a later page.
    pub before: &'a str,
}

impl RequestContext {
    /// Returns one page, and the snapshot of all pages.
    pub async fn dead_letters(
        &self,
        broker: &str,
        queue: &str,
        which: DeadSelection,
        paging: Paging<'_>,
        DeadPaging { order, before }: DeadPaging<'_>,
    ) -> Result<(Page, String)> {
        let queue = inspectable_queue(queue)?;
        let Backend { broker, dead_letters, .. } = self.authorize(Right::Inspect, broker, Target::Queue(&queue))?;
        let is_newest_first = match order.trim().to_lowercase().as_str() {
            "" | "oldest" => false,
            "newest" => true,
            _ => return Err(Error::invalid(format!("order: expected oldest or newest, not {}", quoted(order)))),
        };
        let cursor = match (paging.cursor, before) {
            ("", "") => None,
            (cursor, "") => Some(position("cursor", cursor)?),
            ("", before) => Some(position("before", before)?),
            _ => return Err(Error::invalid("give cursor or before, and not both")),
        };
        let (max, max_bytes) = (self.page_size(&paging)?, paging.max_bytes);
        let request = PageRequest { is_newest_first, cursor, is_backwards: !before.is_empty(), max, max_bytes };
        let filter = self.dead_filter(which.clone())?;
        let (page, letters) =
            dead_letters.list(queue.clone(), filter, request, dead_letters.scanner(self.tenant())).await?;
        let snapshot = DeadSnapshot { broker: broker.name().to_string(), queue: String::from(&*queue), which, letters };
        Ok((page, snapshot.encode()))
    }

    pub async fn remove_dead_letters(
        &self,
        broker: &str,
        queue: &str,
        which: DeadSelection,
        snapshot: Option<&str>,
        extent: BulkLimit,
        redrive: bool,
    ) -> Result<Removal> {
        let queue = inspectable_queue(queue)?;
        let backend = self.authorize(Right::Manage, broker, Target::Queue(&queue))?;
        let listed = snapshot.map(|text| self.listed(backend, &queue, text)).transpose()?;
        let is_filtered = which != DeadSelection::default();
        // A snapshot alone says which letters.
        let max = BulkLimit { all: extent.all || (listed.is_some() && !is_filtered), ..extent }.limit(is_filtered)?;
        // A text may be part of a body, so the audit log only says that there was one.
        let (text, positions) =
            (which.text.as_ref().map(|_| "…".into()), which.positions.as_ref().map(|all| all.join(" ")));
        let more = [("cause", &which.cause), ("reason", &which.reason), ("text", &text), ("positions", &positions)];
        let bound = if listed.is_some() { " that a listing counted" } else { "" };
        let subject = format!("the dead letters of {queue}{bound}: {}", which.common.describe(more));
        let filter = DeadFilter { listed, ..self.dead_filter(which)? };
        let mut audit = self.audit(if redrive { "redrive" } else { "discard" }, backend.broker.name(), subject);
        let disposal = if redrive { self.redrive_where_allowed(backend) } else { Disposal::Discard };
        let pace = Pace::new(backend.dead_letters.scanner(self.tenant()), None);
        let mut removal = match backend.dead_letters.remove(queue, filter, max, disposal, pace).await {
            Ok(removal) => removal,
            failed => return audit.finish(failed),
        };
        audit.count = Some(removal.count);
        let _ = audit.finish(removal.error.clone().map_or(Ok(()), Err));
        let caveat = match removal.count {
            count if removal.may_repeat => format!(
                ". At least {count} were redriven. Some messages may now be both in their queue and dead letters, so \
                 another redrive can repeat them"
            ),
            count @ 1.. if !redrive => format!(". Up to {count} were discarded; some of those may come back"),
            _ => String::new(),
        };
        let (done, may_repeat) = (removal.count, removal.may_repeat);
        removal.error = removal.error.map(|error| {
            extent.stopped(
                done,
                Error { detail: error.detail + &caveat, retryable: error.retryable && !may_repeat, ..error },
            )
        });
        Ok(removal)
    }

    pub(super) fn redrive_where_allowed(&self, backend: &Backend) -> Disposal {
        let (context, broker) = (self.clone(), backend.broker.name().clone());
        Disposal::Redrive(Arc::new(move |queue: &QueueName| {
            context.token().may(Right::Manage, &broker, Target::Queue(queue))
        }))
    }

    pub(super) fn scanned_here(&self, broker: &str) -> Result<BTreeMap<QueueName, usize>> {
        Ok(self.authorize_replica()?.backend(broker)?.dead_letters.all_scanned())
    }

    fn listed(&self, backend: &Backend, queue: &QueueName, snapshot: &str) -> Result<Box<Listed>> {
        let snapshot = DeadSnapshot::decode(snapshot)?;
        if snapshot.queue != **queue || snapshot.broker != **backend.broker.name() {
            let [queue, broker] = [&snapshot.queue, &snapshot.broker].map(|name| quoted(name));
            return Err(Error::invalid(format!("snapshot: it is from a listing of queue {queue} on broker {broker}")));
        }
        let filter = self.dead_filter(snapshot.which).map_err(|error| error.at("snapshot"))?;
        Ok(Box::new(Listed { filter, snapshot: snapshot.letters }))
    }

    fn dead_filter(
        &self,
        DeadSelection { common, cause, reason, text, positions }: DeadSelection,
    ) -> Result<DeadFilter> {
        positions.as_ref().map_or(Ok(()), |all| self.check_count("positions", all.len()))?;
        Ok(DeadFilter {
            filter: self.filter(common)?,
            cause: cause.map(|cause| cause.trim().to_lowercase()),
            reason,
            words: text.as_deref().map(Words::new).transpose().map_err(|error| error.at("text"))?,
            positions: positions.map(|all| all.iter().map(|it| position("positions", it)).collect()).transpose()?,
            kept_in: None,
            listed: None,
        })
    }
}

fn position(field: &str, text: &str) -> Result<Position> {
    text.parse().map_err(|error: Error| error.at(field))
}
