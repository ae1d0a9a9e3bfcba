//! The part of a bulk retry or cancel that each replica does in its own journal.

use std::collections::VecDeque;

use futures_util::future::join_all;
use jiff::Timestamp;

use super::{BulkAction, BulkOutcome, BulkPart, Step};
use crate::{
    config::Right,
    error::{Code, Error, Result},
    gateway::{
        RequestContext, Search,
        context::PartialAccess,
        dry_runs::{Counted, MAX_COUNTED},
        messages::unfinished_state,
        replicas::Needed,
    },
    journal::{Change, FoundMessage, Pages, Scope, State, Status},
    message::MessageId,
};

const CONCURRENT_CANCELS: usize = 16;

/// Reads the messages that a request is about, a page at a time.
struct Matches<'a> {
    context: &'a RequestContext,
    access: PartialAccess<'a>,
    action: BulkAction,
    search: Search,
    due_after: Option<Timestamp>,
    counted: Option<Counted>,
    /// One for each state that is left to read.
    pages: VecDeque<Pages>,
}

impl Matches<'_> {
    async fn next(&mut self) -> Result<Option<Vec<Status>>> {
        while let Some(pages) = self.pages.front_mut() {
            match pages.next().await? {
                Some(page) => {
                    return Ok(Some(
                        page.into_iter().filter(|found| self.admits(found)).map(|found| found.status).collect(),
                    ));
                }
                None => drop(self.pages.pop_front()),
            }
        }
        Ok(None)
    }

    fn admits(&self, found: &FoundMessage) -> bool {
        let Status { id, metadata, .. } = &found.status;
        let is_allowed = match self.action {
            BulkAction::Retry => {
                self.context.may_access(Right::Manage, metadata) && self.access.backend(&metadata.broker).is_ok()
            }
            BulkAction::Cancel => self.context.may_cancel(metadata),
        };
        is_allowed
            && found.status.state() != State::Retrying
            && (self.context.answers_for(&found.status)
                || (self.counted.is_some() && found.status.state() == State::Scheduled))
            && self.due_after.is_none_or(|now| metadata.deliver_at.is_some_and(|due| due.get() > now))
            && self.counted.as_ref().is_none_or(|counted| counted.messages.binary_search(id).is_ok())
            && self.search.matches(found)
    }

    /// The ids of up to `max`, sorted.
    async fn ids(mut self, max: usize) -> Result<Vec<MessageId>> {
        let mut ids = Vec::new();
        while ids.len() < max
            && let Some(page) = self.next().await?
        {
            ids.extend(page.iter().map(|status| status.id).take(max - ids.len()));
            if ids.len() > MAX_COUNTED {
                return Err(Error::invalid(format!("dry_run: more than {MAX_COUNTED} match; give a max or a filter")));
            }
        }
        ids.sort_unstable();
        ids.dedup();
        Ok(ids)
    }

    async fn change(mut self, max: usize, done: &mut BulkOutcome) -> Result<()> {
        // Retries only write to the journal, where those of one page share a flush.
        let at_once = if self.action == BulkAction::Cancel { CONCURRENT_CANCELS } else { usize::MAX };
        while done.count < max
            && let Some(mut page) = self.next().await?
        {
            while done.count < max && !page.is_empty() {
                if self.context.is_stopping() {
                    return Err(Error::shutting_down());
                }
                let some = page.drain(..page.len().min(at_once).min(max - done.count));
                let mut failure = None;
                for result in join_all(some.map(|status| self.change_one(status))).await {
                    match result {
                        Ok(_) => done.count += 1,
                        Err(Error {
                            code: Code::MessageInFlight | Code::MessageDecided | Code::MessageNotFound,
                            ..
                        }) => {
                            done.too_late += 1;
                        }
                        Err(error) => {
                            done.is_in_doubt |= error.code == Code::OutcomeUnknown;
                            failure = Some(error);
                        }
                    }
                }
                failure.map_or(Ok(()), Err)?;
            }
        }
        Ok(())
    }

    async fn change_one(&self, status: Status) -> Result<Status> {
        match self.action {
            BulkAction::Retry => self.access.journal().change(status.id, Change::Retried).await,
            BulkAction::Cancel => self.context.cancel(self.access, status).await,
        }
    }
}

fn states_to_read(action: BulkAction, state: Option<State>) -> Result<Vec<State>> {
    match (action, state) {
        (BulkAction::Retry, Some(State::Scheduled)) => {
            Err(Error::invalid("state: a scheduled message cannot be sent early; cancel it and publish it again"))
        }
        (_, Some(state)) => Ok(vec![state]),
        (BulkAction::Retry, None) => Ok(vec![State::Parked, State::Overdue]),
        // A delayed message is pending until the broker has it, and may pass from one state to the next meanwhile.
        (BulkAction::Cancel, None) => Ok(vec![State::Pending, State::Parked, State::Scheduled]),
    }
}

pub(super) fn forgotten() -> Error {
    Code::SnapshotOutdated.with(
        "the gateway no longer knows which messages the dry run counted, because that was an hour or many counts ago, or \
         a replica has started or stopped since. Nothing was changed; count them again",
    )
}

impl RequestContext {
    /// Validates it, and returns what it needs of the other replicas.
    pub(super) fn check_part(&self, BulkPart { action, search, .. }: &BulkPart) -> Result<Needed> {
        let state = search.state.as_deref().map(unfinished_state).transpose()?;
        states_to_read(*action, state)?;
        self.check_search(search)?;
        Ok(Needed::of(state.or(Some(if *action == BulkAction::Cancel { State::Pending } else { State::Overdue }))))
    }

    /// An `Err` means that nothing was changed.
    pub(in crate::gateway) async fn run_bulk_part(&self, part: BulkPart) -> Result<BulkOutcome> {
        let BulkPart { action, search, max, step } = part;
        let access = self.require_any(action.rights())?;
        let state = search.state.as_deref().map(unfinished_state).transpose()?;
        let mut states = states_to_read(action, state)?;
        let max = max.map_or(usize::MAX, |max| max as usize);
        let subject = format!("messages: {}", search.describe());
        self.check_search(&search)?;
        let broker = self.named_broker(&search.broker)?;
        let counted = match step {
            Step::Check(id) | Step::Change(Some(id)) => Some(access.snapshots().get(id).ok_or_else(forgotten)?),
            Step::Count(_) | Step::Change(None) => None,
        };
        // The replica that took the request has every scheduled message. With a snapshot, each changes what it has counted.
        states.retain(|state| *state != State::Scheduled || !self.is_forwarded() || counted.is_some());
        if states.contains(&State::Scheduled) && !self.is_forwarded() {
            access.catch_up(broker.as_deref()).await?;
        }
        let due_after = (action == BulkAction::Cancel && state.is_none()).then(Timestamp::now);
        let pages = states.into_iter().map(|state| access.journal().pages(Scope::In(state)).for_tenant(self.tenant()));
        let matches = Matches { context: self, access, action, search, due_after, counted, pages: pages.collect() };
        let mut done = BulkOutcome::default();
        match step {
            Step::Check(_) => done.has_scheduled = matches.counted.is_some_and(|counted| counted.has_scheduled),
            Step::Count(id) => {
                let _turn = access.snapshots().turn(self.tenant()).await;
                let ids = matches.ids(max).await?;
                done.count = ids.len();
                access.snapshots().insert(
                    id,
                    self.tenant(),
                    Counted { messages: ids.into(), has_scheduled: !self.is_forwarded() },
                );
            }
            Step::Change(_) => {
                let verb = if action == BulkAction::Retry { "retry" } else { "cancel" };
                let mut audit = self.audit(verb, broker.as_deref().unwrap_or("*"), subject);
                let changed = matches.change(max, &mut done).await;
                audit.count = Some(done.count);
                done.error = audit.finish(changed).err();
            }
        }
        if self.is_forwarded() && action == BulkAction::Cancel {
            join_all(access.backends().map(|backend| backend.log.try_flush())).await;
        }
        Ok(done)
    }
}
