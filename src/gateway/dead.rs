//! Dead letters.

use std::sync::Arc;

use super::{BulkLimit, Paging, RequestContext, queues::inspectable_queue};
use crate::{
    access::Target,
    components::Backend,
    config::Right,
    dead_letters::{DeadFilter, Disposal, Listed, Pace, Page, PageRequest, Position, Removal, RemovalRequest},
    error::{Error, Result, quoted},
    message::QueueName,
};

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
        filter: DeadFilter,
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
        self.check_dead_filter(&filter)?;
        let (page, snapshot) =
            dead_letters.list(queue.clone(), filter.clone(), request, dead_letters.scanner(self.tenant())).await?;
        let listed = Listed { broker: broker.name().to_string(), queue: String::from(&*queue), filter, snapshot };
        Ok((page, listed.encode()))
    }

    pub async fn remove_dead_letters(
        &self,
        broker: &str,
        queue: &str,
        filter: DeadFilter,
        snapshot: Option<&str>,
        extent: BulkLimit,
        redrive: bool,
    ) -> Result<Removal> {
        let queue = inspectable_queue(queue)?;
        let backend = self.authorize(Right::Manage, broker, Target::Queue(&queue))?;
        let listed = snapshot.map(|text| self.listed(backend, &queue, text)).transpose()?;
        let is_filtered = !filter.admits_all();
        // A snapshot alone says which letters.
        let max = BulkLimit { all: extent.all || (listed.is_some() && !is_filtered), ..extent }.limit(is_filtered)?;
        let bound = if listed.is_some() { " that a listing counted" } else { "" };
        let subject = format!("the dead letters of {queue}{bound}: {}", filter.describe());
        self.check_dead_filter(&filter)?;
        let mut audit = self.audit(if redrive { "redrive" } else { "discard" }, backend.broker.name(), subject);
        let disposal = if redrive { self.redrive_where_allowed(backend) } else { Disposal::Discard };
        let pace = Pace::new(backend.dead_letters.scanner(self.tenant()), None);
        let request = RemovalRequest { subject: queue, kept_in: None, filter, listed, max, disposal, pace };
        let mut removal = match backend.dead_letters.remove(request).await {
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

    fn listed(&self, backend: &Backend, queue: &QueueName, snapshot: &str) -> Result<Arc<Listed>> {
        let listed = Listed::decode(snapshot)?;
        if listed.queue != **queue || listed.broker != **backend.broker.name() {
            let [queue, broker] = [&listed.queue, &listed.broker].map(|name| quoted(name));
            return Err(Error::invalid(format!("snapshot: it is from a listing of queue {queue} on broker {broker}")));
        }
        self.check_dead_filter(&listed.filter).map_err(|error| error.at("snapshot"))?;
        Ok(listed.into())
    }

    pub(super) fn check_dead_filter(&self, DeadFilter { filter, positions, .. }: &DeadFilter) -> Result<()> {
        positions.as_ref().map_or(Ok(()), |all| self.check_count("positions", all.len()))?;
        self.check_filter(filter)
    }
}

fn position(field: &str, text: &str) -> Result<Position> {
    text.parse().map_err(|error: Error| error.at(field))
}
