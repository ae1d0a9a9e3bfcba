//! Setting, pausing and looking at schedules, and publishing their occurrences.

use std::{ops::Bound, sync::Arc};

use futures_util::future::join;
use jiff::Timestamp;
use tokio::time::Instant;

use super::{
    Gateway, Listing, Paging, RequestContext,
    publish::{metric_label, refuse_delayed_group},
    topology::begin,
};
use crate::{
    access::{CONFIG_FILE, Target},
    catalog::schedule_not_found,
    components::Backend,
    config::Right,
    error::Result,
    journal::Occurrence,
    message::{Message, NameFilter},
    publish::PublishOutcome,
    topology::{KnownSchedule, Schedule},
};

const TIMES_SHOWN: usize = 5;
/// A page ends with the schedule whose message takes it past this.
const MAX_PAGE_BYTES: usize = 1 << 20;

pub struct ScheduleState {
    pub known: KnownSchedule,
    /// Why it sends nothing, although it is not paused.
    pub problem: Option<String>,
    /// Empty while it is paused.
    pub next: Vec<Timestamp>,
    pub last: Option<Occurrence>,
}

impl ScheduleState {
    pub fn name(&self) -> &'static str {
        match (self.known.pause(), &self.problem) {
            (Some(_), _) => "paused",
            (None, Some(_)) => "stopped",
            (None, None) => "active",
        }
    }
}

impl RequestContext {
    /// Returns its state, and whether it is new.
    pub async fn put_schedule(&self, broker: &str, schedule: Schedule) -> Result<(ScheduleState, bool)> {
        let (name, now) = (schedule.name.clone(), Timestamp::now());
        let backend = self.authorize(Right::Manage, broker, Target::Schedule(&name))?;
        self.accept_occurrence(broker, &schedule, now)?;
        schedule.timetable.check_occurs(now)?;
        let subject =
            format!("{} at {:?} in {}", Target::Schedule(&name), schedule.timetable.cron(), schedule.timetable.zone());
        let audit = self.audit("declare", backend.broker.name(), subject);
        let put = async {
            let mut transaction = begin(backend).await?;
            let is_new = transaction.put_schedule(schedule, &self.author()).await?;
            self.commit(backend, transaction).await.map(|()| is_new)
        };
        let is_new = audit.finish(put.await)?;
        Ok((self.find_schedule(backend, &name)?, is_new))
    }

    pub async fn set_schedule_paused(&self, broker: &str, name: &str, is_paused: bool) -> Result<ScheduleState> {
        let backend = self.authorize_schedule(Right::Manage, broker, name)?;
        let audit =
            self.audit(if is_paused { "pause" } else { "resume" }, backend.broker.name(), Target::Schedule(name));
        let change = async {
            let mut transaction = begin(backend).await?;
            if !is_paused {
                self.accept_occurrence(broker, &transaction.schedule(name)?.schedule, Timestamp::now())?;
            }
            transaction.set_schedule_paused(name, is_paused, &self.author()).await?;
            self.commit(backend, transaction).await
        };
        audit.finish(change.await)?;
        self.find_schedule(backend, name)
    }

    pub async fn delete_schedule(&self, broker: &str, name: &str) -> Result<()> {
        let backend = self.authorize_schedule(Right::Manage, broker, name)?;
        let audit = self.audit("delete", backend.broker.name(), Target::Schedule(name));
        let delete = async {
            let mut transaction = begin(backend).await?;
            transaction.delete_schedule(name)?;
            self.commit(backend, transaction).await
        };
        audit.finish(delete.await)
    }

    pub async fn schedule(&self, broker: &str, name: &str) -> Result<ScheduleState> {
        let backend = self.authorize_schedule(Right::Inspect, broker, name)?;
        backend.log.read_latest().await;
        self.find_schedule(backend, name)
    }

    pub async fn schedules(
        &self,
        broker: &str,
        filter: NameFilter,
        paging: Paging<'_>,
    ) -> Result<Listing<ScheduleState>> {
        let backend = self.authorize_any(&[Right::Inspect])?.backend(broker)?;
        let max = paging.max.map_or(self.limits().batch, |max| max as usize);
        self.check_max(max)?;
        backend.log.read_latest().await;
        let known = backend.broker.known();
        let is_listed = |name: &str| filter.admits(name) && self.may(Right::Inspect, backend, Target::Schedule(name));
        let after = known.schedules().range::<str, _>((Bound::Excluded(paging.cursor), Bound::Unbounded));
        let mut rest = after.filter(|(name, _)| is_listed(name)).peekable();
        let (mut items, mut bytes) = (Vec::new(), 0);
        while let Some((_, it)) = rest.next_if(|_| items.len() < max && bytes < MAX_PAGE_BYTES.min(paging.max_bytes)) {
            bytes += it.schedule.message.weight();
            items.push(self.schedule_state(backend, it));
        }
        let next = rest.peek().and(items.last()).map(|last| String::from(&*last.known.schedule.name));
        let total = known.schedules().keys().filter(|name| is_listed(name)).count();
        Ok(Listing { total, next, ..Listing::whole(items, "") })
    }

    fn authorize_schedule(&self, right: Right, broker: &str, name: &str) -> Result<&Backend> {
        Schedule::check_name(name)?;
        self.authorize(right, broker, Target::Schedule(name))
    }

    fn find_schedule(&self, backend: &Backend, name: &str) -> Result<ScheduleState> {
        let known = backend.broker.known();
        Ok(self.schedule_state(backend, known.schedules().get(name).ok_or_else(|| schedule_not_found(name))?))
    }

    fn schedule_state(&self, backend: &Backend, known: &KnownSchedule) -> ScheduleState {
        let (schedule, last) = (&known.schedule, backend.occurrences.latest(&known.schedule.name));
        let start = Timestamp::now().max(last.as_ref().map(|last| last.time.get()).unwrap_or_default());
        // A deleted schedule may have had the same name.
        let created_at = known.entry.as_ref().filter(|_| !known.is_configured).map(|entry| entry.created_at);
        let refusal = self.schedule_refusal(backend.broker.name(), known).map(|error| error.detail);
        ScheduleState {
            problem: refusal.or_else(|| backend.occurrences.problem(&schedule.name)),
            next: schedule.timetable.after(start).take(if known.pause().is_some() { 0 } else { TIMES_SHOWN }).collect(),
            last: last.filter(|last| !last.state.is_empty() && Some(last.time.get()) > created_at),
            known: known.clone(),
        }
    }

    /// The schedule's own token, as the config has it now.
    pub fn of_schedule(gateway: &Arc<Gateway>, known: &KnownSchedule) -> Self {
        Self::on_behalf_of(gateway, known.token().unwrap_or(CONFIG_FILE))
    }

    /// Checks the grants for one occurrence, and makes its message.
    pub fn accept_occurrence(&self, broker: &str, schedule: &Schedule, time: Timestamp) -> Result<Message> {
        self.require(Right::Manage, broker, Target::Schedule(&schedule.name))?;
        let accepted = self.accept(schedule.message_at(time), broker, Timestamp::now());
        let checked = accepted.and_then(|(message, _)| refuse_delayed_group(&message).map_or(Ok(message), Err));
        checked.map_err(|error| error.at("message"))
    }

    /// Publishes what [`Self::accept_occurrence`] has returned, whatever the token's rate. The outcomes are in the same order.
    pub async fn publish_occurrences(
        &self,
        backend: &Arc<Backend>,
        messages: Vec<Message>,
        wait: bool,
        deadline: Instant,
    ) -> Vec<PublishOutcome> {
        // A group's messages keep their order by going through one replica.
        let is_grouped: Vec<bool> = messages.iter().map(|message| message.properties.group.is_some()).collect();
        let (grouped, others) =
            messages.into_iter().map(|it| (it, None)).partition(|(it, _)| it.properties.group.is_some());
        let (grouped, others) =
            join(self.enqueue(backend, grouped, wait, deadline), self.enqueue_here(backend, others, wait, deadline))
                .await;
        let accepted = grouped.iter().chain(&others).filter(|outcome| outcome.accepted.is_some());
        accepted.for_each(|outcome| backend.publishes.count(metric_label(outcome), 1));
        let (mut grouped, mut others) = (grouped.into_iter(), others.into_iter());
        is_grouped
            .into_iter()
            .filter_map(|is_grouped| if is_grouped { grouped.next() } else { others.next() })
            .collect()
    }
}
