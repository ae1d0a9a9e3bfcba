//! Applies commands to the store. Answers are queued, and sent only after their changes are flushed.
//!
//! Nothing here reads a clock or waits, so model tests drive it step by step.

mod append;
mod deadlines;
mod gather;
mod import;
mod merge;
mod read;
mod share;

use std::{collections::HashMap, io, sync::Arc};

use jiff::Timestamp;

use self::gather::Unconfirmed;
use super::{
    Callback, Command, Incidents, JournalLimits, Listener, MessageSummary, Notice, Read, State, Status, Time,
    disk::{Disk, Tree},
    lifecycle::Change,
    outcome::{JournalOutcome, OutcomeSlot},
    store::Store,
};
use crate::{
    crash,
    error::{Code, Result},
    message::MessageId,
};

/// The bytes free on the volume, and the minimum that must stay free.
#[derive(Clone, Copy, Default)]
pub struct Space {
    pub free: u64,
    pub min_free: u64,
}

pub struct Writer<D> {
    pub store: Store<D>,
    pub space: Space,
    /// The bytes appended since the last commit.
    pub appended: u64,
    /// Whether the last append was refused for want of room.
    pub full: bool,
    pub closed: bool,
    limits: JournalLimits,
    /// As in the totals.
    origins: Vec<MessageId>,
    slots: foldhash::HashMap<MessageId, OutcomeSlot>,
    /// The messages with a key that are not shared yet, because they can still be refused.
    unshared: foldhash::HashSet<MessageId>,
    unconfirmed: Unconfirmed,
    listeners: HashMap<Arc<str>, Listener>,
    incidents: HashMap<(String, State), Incidents>,
    /// Where the current pass over the due timers resumes, and whether it has skipped one.
    timer_pass: Option<((Time, MessageId), bool)>,
    answers: Vec<Callback<()>>,
    reads: Vec<Read>,
}

impl<D: Disk> Writer<D> {
    pub fn new(store: Store<D>, limits: JournalLimits) -> Self {
        Self {
            origins: store.totals().origins(),
            store,
            space: Space { free: u64::MAX, min_free: 0 },
            appended: 0,
            full: false,
            closed: false,
            limits,
            slots: Default::default(),
            unshared: Default::default(),
            unconfirmed: Unconfirmed::default(),
            listeners: HashMap::new(),
            incidents: HashMap::new(),
            timer_pass: None,
            answers: Vec::new(),
            reads: Vec::new(),
        }
    }

    pub fn apply(&mut self, command: Command, now: Timestamp) -> io::Result<()> {
        match command {
            Command::Append(append, done) => {
                let entries = self.append(append, now)?;
                self.answer(|| done(entries));
            }
            Command::Change(id, change, done) => {
                let result = self.change(id, &change, now.into())?;
                if let Some(done) = done {
                    self.answer(|| done(result.map(|status| *status)));
                }
            }
            Command::Sharing(command) => self.apply_sharing(command, now.into())?,
            Command::Import(import, done) => {
                let imported = self.import(import, now.into())?;
                self.answer(|| done(imported));
            }
            Command::Read(read) => self.reads.push(read),
            Command::Listen(broker, listener) => drop(self.listeners.insert(broker, listener)),
            Command::HoldGroups(buckets) => self.store.groups.hold(buckets),
            Command::ReleaseWaiters(done) => self.release_waiters(done)?,
            Command::Close(done) => {
                self.closed = true;
                self.release_waiters(done)?;
            }
        }
        Ok(())
    }

    fn release_waiters(&mut self, done: Callback<()>) -> io::Result<()> {
        let slots = std::mem::take(&mut self.slots);
        self.answer(|| {
            slots.into_values().for_each(|slot| _ = slot.resolve(JournalOutcome::Reached(State::Pending, None)));
            done(());
        });
        self.review_slots()
    }

    /// Flushes if an append, an answer or a read depends on it.
    pub fn commit(&mut self) -> io::Result<()> {
        self.unconfirmed.note_flush();
        if std::mem::take(&mut self.appended) > 0 {
            crash::point("appended");
            self.store.flush()?;
            crash::point("flushed");
        }
        if !self.answers.is_empty() || self.reads.iter().any(Read::needs_flush) {
            self.store.flush()?;
        }
        Ok(())
    }

    /// Sends the queued answers and serves the queued reads. Call it straight after [`Self::commit`].
    pub fn respond(&mut self, now: Timestamp) -> io::Result<()> {
        self.answers.drain(..).for_each(|answer| answer(()));
        // After the answers, so that the dispatcher hears of a message before it hears that the message is unblocked.
        for id in std::mem::take(&mut self.store.groups.unblocked) {
            if let Some(status) = self.store.status(id)?.filter(|status| status.state() == State::Pending)
                && !self.store.groups.is_held(&status.metadata)
                && let Some(listener) = self.listeners.get(status.metadata.broker.as_str())
            {
                listener(Notice::Unblocked(MessageSummary::of(&status)?));
            }
        }
        std::mem::take(&mut self.reads).into_iter().try_for_each(|read| self.read(read, now.into()))
    }

    pub fn has_answers(&self) -> bool {
        !self.answers.is_empty() || !self.store.groups.unblocked.is_empty()
    }

    fn answer(&mut self, answer: impl FnOnce() + Send + 'static) {
        self.answers.push(Box::new(|()| answer()));
    }

    /// Returns the new status, or the last one if the change deleted the message.
    fn change(&mut self, id: MessageId, change: &Change, now: Time) -> io::Result<Result<Box<Status>>> {
        let Some(mut old) = self.store.take_status(id)? else {
            return Ok(Err(Code::MessageNotFound.with(format!("the journal has no message {id}"))));
        };
        let new = match old.after(change, self.limits.lifetimes, now) {
            Ok(new) if new.as_ref() == Some(&*old) && !matches!(change, Change::Waits { .. }) => return Ok(Ok(old)),
            Ok(new) => self.transition(&old, new, Some(change))?,
            Err(error) => return Ok(Err(error)),
        };
        if let Some(new) = new {
            self.share_change(&old, &new, change);
            *old = new;
        }
        Ok(Ok(old))
    }

    /// Replaces a status, and tells whoever waits for that. There is no `change` if another version was merged in.
    /// Returns the status that is stored.
    fn transition(
        &mut self,
        old: &Status,
        mut new: Option<Status>,
        change: Option<&Change>,
    ) -> io::Result<Option<Status>> {
        let (id, is_confirm) = (old.id, change == Some(&Change::Confirmed));
        self.unconfirmed.remove(id);
        let outcome = match (change, &new) {
            (Some(Change::Refused(error)), _) => Some(JournalOutcome::Refused(error.clone())),
            (_, Some(new)) if new.state() != State::Pending => Some(outcome_of(new)),
            _ => None,
        };
        if let Some(outcome) = outcome
            && let Some(slot) = self.slots.remove(&id)
        {
            // A keyed message's confirm is flushed before the caller is told, so that no crash can resend it
            // afterwards. So is a grouped one's, if another replica could send the next of its group before that resend.
            let can_be_overtaken = old.metadata.group.is_some() && self.limits.has_replicas;
            if !is_confirm || old.metadata.idempotency_key.is_some() || can_be_overtaken {
                self.answer(move || _ = slot.resolve(outcome));
            } else if slot.resolve(outcome) && new.as_ref().is_some_and(|new| !new.is_held()) {
                new = None;
            }
        }
        self.store.replace(old, new.as_ref())?;
        match (change, &new) {
            (Some(Change::Waits { owed: Some(owed), .. }), Some(new)) => self.store.set_owed(new, Some(owed))?,
            (Some(Change::Confirmed), Some(new)) if old.tree() != Tree::Untried => self.store.set_owed(new, None)?,
            _ => {}
        }
        if is_confirm {
            self.store.invocations.confirm(old);
            crash::point("removed");
        } else if old.holds_up_its_group() && !self.store.groups.unblocked.is_empty() {
            // This forces a flush. Otherwise a crash could bring the message back after the next of its group was sent.
            self.answer(|| {});
        }
        if let Some(new) = &new {
            // With no backoff, a failure can leave the due time as it was.
            let rescheduled = matches!(change, Some(Change::Failed { .. } | Change::Waits { .. }))
                || new.progress.next_attempt_at != old.progress.next_attempt_at;
            if let Some(listener) = self.listeners.get(new.metadata.broker.as_str())
                && rescheduled
                && new.tree() == Tree::Retrying
            {
                listener(Notice::Due(MessageSummary::of(new)?));
            }
            change.inspect(|change| self.log_transition(old, new, change));
        }
        Ok(new)
    }

    fn log_transition(&mut self, old: &Status, new: &Status, change: &Change) {
        let Status { id, metadata, progress } = new;
        let (broker, to) = (metadata.broker.as_str(), || metadata.destination().ok().map(tracing::field::display));
        let incident = match new.state() {
            state if state == old.state() => return,
            State::Parked => {
                let (attempts, error) = (progress.attempts, progress.last_error.as_deref());
                tracing::error!(%id, broker, to = to(), attempts, error, "message parked: it waits to be retried or cancelled");
                State::Parked
            }
            next if matches!(change, Change::DeadlinePassed(_)) && old.state() == State::Scheduled => {
                // Its holder reports it, if that is present. Nobody does for one that this gateway learnt of too late.
                if new.is_remote() && (next != State::Expired || old.may_have_been_missed(self.limits.lifetimes)) {
                    return;
                }
                let error = progress.last_error.as_deref();
                tracing::warn!(%id, broker, to = to(), next = next.name(), error, "a scheduled message is overdue");
                if next == State::Expired { next } else { State::Overdue }
            }
            next if matches!(change, Change::DeadlinePassed(_)) => {
                tracing::warn!(%id, broker, to = to(), next = next.name(), "message overdue: no ack came in time");
                State::Overdue
            }
            State::Expired => {
                return tracing::warn!(%id, broker, to = to(), "a message's ttl ran out; it is not sent from now on");
            }
            _ => return,
        };
        let count = self.incidents.get(&(broker.into(), incident)).map_or(0, |incident| incident.count);
        self.incidents
            .insert((broker.into(), incident), Incidents { count: count + 1, latest: *id, at: progress.finished_at });
    }

    /// Fires some of the timers that are due. True if there are more.
    pub fn fire_timers(&mut self, now: Timestamp) -> io::Result<bool> {
        let now = Time::from(now);
        if self.timer_pass.is_none() && self.store.next_timer.take_if(|next| *next <= now).is_none() {
            return Ok(false);
        }
        let (from, mut skipped) = self.timer_pass.take().unwrap_or(((Time::default(), MessageId::MIN), false));
        let mut resume = None;
        for (at, id) in self.store.timers("", from)?.into_iter().filter(|timer| *timer != from) {
            if at > now {
                self.store.next_timer = self.store.next_timer.into_iter().chain([at]).min();
                resume = None;
                break;
            }
            // While its caller waits, an expired message may be in flight or be refused. The dispatcher decides which.
            if self.slots.get(&id).is_some_and(OutcomeSlot::is_with_dispatcher) {
                skipped = true;
            } else {
                self.change(id, &Change::TimerFired, now)?.ok();
            }
            resume = Some((at, id));
        }
        self.timer_pass = resume.map(|resume| (resume, skipped));
        if skipped && resume.is_none() {
            self.store.next_timer = Some(now);
        }
        Ok(resume.is_some())
    }

    /// Deletes a page of finished messages from `first` on, before their retention ends. Those with a live idempotency
    /// key stay. Returns the id at which to resume.
    pub fn evict_history(&mut self, first: MessageId) -> io::Result<Option<MessageId>> {
        let (statuses, next) = self.store.list(Tree::Finished, first..=MessageId::MAX)?;
        for status in statuses.iter().filter(|status| status.metadata.fingerprint.is_none()) {
            self.store.replace(status, None)?;
        }
        Ok(next)
    }

    /// Drops the slots that nobody has any more, and shares the keys of the messages that can no longer be refused.
    pub fn review_slots(&mut self) -> io::Result<()> {
        self.slots.retain(|_, slot| !slot.is_abandoned());
        let is_decided = |id: &MessageId| !self.slots.get(id).is_some_and(OutcomeSlot::is_with_dispatcher);
        for id in self.unshared.extract_if(is_decided).collect::<Vec<_>>() {
            self.store.status(id)?.inspect(|status| self.share(status));
        }
        Ok(())
    }
}

fn outcome_of(status: &Status) -> JournalOutcome {
    match status.state() {
        State::Parked => JournalOutcome::Reached(State::Parked, status.progress.last_error.clone()),
        State::Scheduled => JournalOutcome::Reached(State::Confirmed, None),
        // Only the retained copy was cancelled or expired. The broker has the message and may still deliver it.
        State::Cancelled | State::Expired
            if status.progress.confirmed_at.is_some() && !status.is_cancelled_in_time() =>
        {
            JournalOutcome::Reached(State::Confirmed, None)
        }
        state => JournalOutcome::Reached(state, None),
    }
}
