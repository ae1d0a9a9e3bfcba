//! Takes in other gateways' events, and this gateway's own reports.

use std::io;

use super::Writer;
use crate::{
    error::{Code, Result},
    journal::{
        Change, Event, Fact, Facts, MAX_BACKOFFS, Merged, State, Status, Time,
        content::Content,
        disk::Disk,
        sharing::{SharingCommand, unsent::Item},
    },
    message::MessageId,
};

impl<D: Disk> Writer<D> {
    pub(super) fn apply_sharing(&mut self, command: SharingCommand, now: Time) -> io::Result<()> {
        match command {
            SharingCommand::Merge { events, passes_on, done } => done(self.merge(events, passes_on, now)?),
            SharingCommand::Report(reports, done) => {
                reports.into_iter().try_for_each(|facts| self.report(facts, now))?;
                done.into_iter().for_each(|done| self.answer(|| done(())));
            }
            SharingCommand::AddGap(broker) => self.store.share(&broker, Item::Gap),
            SharingCommand::SaveLog { broker, state, sent, done } => {
                self.store.save_log(&broker, &state, sent, now)?;
                self.answer(|| done(()));
            }
        }
        Ok(())
    }

    fn merge(&mut self, events: Vec<Event>, passes_on: bool, now: Time) -> io::Result<Result<Merged>> {
        // Publishes are refused well before this.
        if self.space.free < self.space.min_free / 2 {
            return Ok(Err(Code::JournalFull.with("the journal's disk is nearly full (journal.min_free)")));
        }
        let mut merged = Merged::default();
        for event in events {
            match event {
                Event::Facts(facts) => {
                    let news = self.merge_facts(facts, passes_on, now)?;
                    merged.facts.extend(news.into_iter().filter(|fact| fact.change().is_none()));
                }
                Event::Record(record) => {
                    let Some(status) = self.merge_record(record.0, record.1, now)? else { continue };
                    if passes_on {
                        self.share(&status);
                    }
                    merged.leases.extend(Some(status).filter(|it| it.state() == State::Leased && !it.is_remote()));
                }
            }
        }
        Ok(Ok(merged))
    }

    /// Returns the record if it has changed.
    fn merge_record(&mut self, other: Status, headers: Option<Content>, now: Time) -> io::Result<Option<Status>> {
        let lifetimes = self.limits.lifetimes;
        let old = self.store.status(other.id)?;
        let new = match &old {
            Some(old) if old.metadata.broker != other.metadata.broker => None,
            None if other.state() == State::Retrying && self.has_too_many_backoffs(&other.metadata.broker) => None,
            Some(old) => old.merged(&other, &self.origins, lifetimes, now),
            None => Some(other.into_stored(now)),
        };
        // A message never changes its key.
        let keeps_key =
            |new: &Status| old.as_ref().and_then(Status::key).zip(new.key()).is_none_or(|(old, new)| old == new);
        let Some(mut new) = new.filter(keeps_key) else { return Ok(None) };
        // What it is too late for is not stored only to be deleted.
        if old.is_none() && new.timer().is_some_and(|at| at <= now) {
            let Ok(Some(left)) = new.after(&Change::TimerFired, lifetimes, now) else { return Ok(None) };
            new = left;
        }
        if new.has_key() && !old.as_ref().is_some_and(Status::has_key) {
            self.settle_key_conflict(&mut new)?;
        }
        match old {
            None => self.store.add(new.clone(), headers.filter(|_| new.state() == State::Scheduled))?,
            Some(old) => {
                self.transition(&old, Some(new.clone()), None)?;
                if new.is_remote() && headers.is_some() {
                    self.store.replace(&new, None)?;
                    self.store.add(new.clone(), headers.filter(|_| new.state() == State::Scheduled))?;
                }
            }
        }
        self.apply_stored_facts(&new, now)?;
        Ok(Some(new))
    }

    fn has_too_many_backoffs(&self, broker: &str) -> bool {
        self.store.totals().brokers.get(broker).is_some_and(|counts| counts.retrying >= MAX_BACKOFFS)
    }

    /// Two replicas that could not reach each other have each accepted the key, or it has been used again since it ended.
    fn settle_key_conflict(&mut self, new: &mut Status) -> io::Result<()> {
        let id = new.key().and_then(|key| self.store.id_by_key(key));
        let Some(rival) = id.map(|id| self.store.status(id)).transpose()?.flatten() else { return Ok(()) };
        if rival.keeps_key_against(new) {
            new.metadata.fingerprint = None;
            return Ok(());
        }
        let mut without_key = rival.clone();
        without_key.metadata.fingerprint = None;
        self.store.replace(&rival, Some(&without_key))
    }

    /// Facts can arrive before the record that they are about.
    pub(super) fn apply_stored_facts(&mut self, status: &Status, now: Time) -> io::Result<()> {
        if status.metadata.deliver_at.is_none() && status.metadata.track_ms.is_none() {
            return Ok(());
        }
        let Some(facts) = self.store.facts(status.id)? else { return Ok(()) };
        self.apply_facts(status.id, &facts.facts, now).map(drop)
    }

    /// Returns the record as it was before, if there is one.
    fn apply_facts(&mut self, id: MessageId, facts: &[Fact], now: Time) -> io::Result<Option<Status>> {
        let mut changes = facts.iter().filter_map(|fact| Some((fact.change()?, fact.at.min(now)))).peekable();
        let first = if changes.peek().is_some() { self.store.status(id)? } else { None };
        let Some(mut status) = first.clone() else { return Ok(None) };
        for (change, at) in changes {
            let Ok(Some(new)) = status.after(&change, self.limits.lifetimes, at) else { continue };
            if new != status {
                self.transition(&status, Some(new.clone()), Some(&change))?;
                // The others have the facts too, but may have let their record of the key lapse.
                if !new.is_remote() && new.has_key() {
                    self.share_change(&status, &new, &change);
                }
                status = new;
            }
        }
        Ok(first)
    }

    /// Returns the facts that are new.
    fn merge_facts(&mut self, other: Facts, passes_on: bool, now: Time) -> io::Result<Vec<Fact>> {
        let subject = other.subject.get();
        let old = self.store.facts(subject)?;
        let mut facts = old.clone().unwrap_or_else(|| Facts { facts: Vec::new(), ..other.clone() });
        let news = facts.merge(other);
        if news.is_empty() {
            return Ok(news);
        }
        if let Some(status) = self.apply_facts(subject, &news, now)? {
            facts.holder = status.progress.holder.or(Some(self.origins[0].into()));
        }
        facts.plan_review(self.limits.lifetimes.key_window, now);
        self.store.replace_facts(subject, old.as_ref(), Some(&facts))?;
        if passes_on {
            self.store.share(&facts.broker, Item::Facts(subject));
        }
        Ok(news)
    }

    /// A report on a message of this journal's own is a change like any other, and needs no facts.
    fn report(&mut self, mut facts: Facts, now: Time) -> io::Result<()> {
        let subject = facts.subject.get();
        let changes: Vec<_> = facts.facts.iter().filter_map(Fact::change).collect();
        // Records merge whole, so an ack in only one of several queues could be lost in a handover.
        let has_replicas = self.limits.has_replicas;
        let needs_no_facts = |it: Status| !(it.is_remote() || has_replicas && it.metadata.tracked_queues.len() > 1);
        if !changes.is_empty() && self.store.status(subject)?.is_some_and(needs_no_facts) {
            let at = facts.facts[0].at.min(now);
            return changes.iter().try_for_each(|change| self.change(subject, change, at).map(drop));
        }
        self.store.facts(subject)?.inspect(|known| facts.follow(known));
        self.merge_facts(facts, true, now).map(drop)
    }
}
