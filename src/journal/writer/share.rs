//! Makes the events that this journal sends: of its changes, of its keys, and for a snapshot.

use std::io;

use super::Writer;
use crate::{
    journal::{
        Attempts, Change, Event, Facts, Known, Page, Report, Scope, State, Status, Time, UnsentEvents,
        disk::{Disk, Tree},
        keys::Digest,
        outcome::OutcomeSlot,
        sharing::{SharingRead, unsent::Item},
        store::read_headers,
    },
    message::MessageId,
};

/// A record that moves on while a snapshot is read moves to a later tree, so it is not missed. Only its holder moves one
/// back, and sends an event for that. The facts come last.
const SNAPSHOT_TREES: [Tree; 10] = [
    Tree::Untried,
    Tree::Retrying,
    Tree::Parked,
    Tree::Scheduled,
    Tree::Tracked,
    Tree::Overdue,
    Tree::Cancelled,
    Tree::Leases,
    Tree::Finished,
    Tree::Facts,
];
/// The most reads for one page, and the most events in one batch, so that publishes are served in between.
const SLICES_IN_PAGE: usize = 16;
const EVENTS_IN_BATCH: usize = 1024;

impl<D: Disk> Writer<D> {
    pub(super) fn read_sharing(&mut self, read: SharingRead, now: Time) -> io::Result<()> {
        match read {
            SharingRead::Log(broker, done) => {
                let state = self.store.disk.get(Tree::Logs, broker.as_bytes())?;
                done((state.map(|state| state.to_vec()), self.store.unsent.added(&broker)));
            }
            SharingRead::Unsent { broker, first, max_bytes, done } => {
                done(self.unsent(&broker, first, max_bytes, now)?)
            }
            SharingRead::Snapshot { broker, cursor, max_bytes, done } => {
                done(self.snapshot(&broker, &cursor, max_bytes, now)?)
            }
            SharingRead::Keys(keys, done) => {
                done(
                    keys.into_iter()
                        .filter_map(|key| self.find_key(key, now).transpose())
                        .collect::<io::Result<_>>()?,
                );
            }
            SharingRead::Known(id, done) => {
                let status = self.store.status(id)?;
                let is_cancelled = match &status {
                    Some(status) => status.is_cancelled_in_time(),
                    None => self.store.facts(id)?.is_some_and(|facts| facts.is_cancelled()),
                };
                done(Known { status, is_cancelled });
            }
            SharingRead::Range(first, most, done) => done(self.range_of_facts(first, most)?),
            SharingRead::RenewKeys(first, done) => {
                let Page { items, next } = self.statuses(Scope::Held, first, &Status::has_key)?;
                items.iter().for_each(|status| self.share(status));
                done(next);
            }
            SharingRead::DueLanes { broker, until, done } => done(self.due_lanes(&broker, until)),
            SharingRead::Deadlines(deadlines, done) => done(self.pass_deadlines(&deadlines, now)?),
        }
        Ok(())
    }

    pub(super) fn share(&mut self, status: &Status) {
        if status.is_shared(self.limits.has_replicas) {
            self.unshared.remove(&status.id);
            self.store.share(&status.metadata.broker, Item::Record(status.id));
        }
    }

    /// Shares a change that was made here, unless the others make it by themselves or have no use for it.
    pub(super) fn share_change(&mut self, old: &Status, new: &Status, change: &Change) {
        let is_news = match change {
            Change::Lease(_) => old.progress.lease != new.progress.lease,
            Change::TimerFired | Change::DeadlinePassed(_) if new.is_remote() || new.state() == State::Leased => false,
            _ => old.advance() != new.advance() || old.state() != new.state() || self.unshared.contains(&new.id),
        };
        if is_news {
            self.share(new);
        }
    }

    /// `None` while the message can still be refused, because its key would then be free again.
    fn event_of(&mut self, status: Status, now: Time) -> io::Result<Option<Event>> {
        let is_undecided = status.is_held() && self.slots.get(&status.id).is_some_and(OutcomeSlot::is_with_dispatcher);
        if is_undecided || !status.is_shared(self.limits.has_replicas) {
            return Ok(None);
        }
        let headers =
            if status.tree() == Tree::Scheduled { read_headers(&mut self.store.disk, &status)? } else { None };
        Ok(Some(Event::Record(Box::new((status.into_remote(self.origins[0], self.limits.lifetimes, now), headers)))))
    }

    fn unsent(&mut self, broker: &str, first: u64, max_bytes: usize, now: Time) -> io::Result<UnsentEvents> {
        let (mut unsent, mut bytes) = (UnsentEvents { next: first, ..UnsentEvents::default() }, 0);
        while let Some((number, item)) = self.store.unsent.read(broker, unsent.next) {
            let event = match item {
                Item::Record(id) => {
                    self.store.status(id)?.map(|status| self.event_of(status, now)).transpose()?.flatten()
                }
                Item::Facts(subject) => self.store.facts(subject)?.map(Event::Facts),
                Item::Gap => None,
            };
            bytes += event.as_ref().map_or(0, Event::bytes);
            if event.is_some()
                && !unsent.events.is_empty()
                && (bytes > max_bytes || unsent.events.len() >= EVENTS_IN_BATCH)
            {
                unsent.has_more = true;
                break;
            }
            unsent.events.extend(event);
            unsent.has_gap |= item == Item::Gap;
            unsent.next = number + 1;
        }
        Ok(unsent)
    }

    /// A cursor is an index in [`SNAPSHOT_TREES`], and an id.
    fn snapshot(
        &mut self,
        broker: &str,
        cursor: &[u8],
        max_bytes: usize,
        now: Time,
    ) -> io::Result<(Vec<Event>, Option<Vec<u8>>)> {
        let (mut index, first) = cursor.split_first().map_or((0, &[][..]), |(index, id)| (*index, id));
        let mut first = MessageId::from_bytes(first).unwrap_or(MessageId::MIN);
        let (mut events, mut bytes) = (Vec::new(), 0);
        let cursor = |index: u8, id: MessageId| Some([&[index][..], &id.to_bytes()].concat());
        for _ in 0..SLICES_IN_PAGE {
            let Some(tree) = SNAPSHOT_TREES.get(usize::from(index)) else { break };
            let Page { items: slice, next } = self.events_in(*tree, broker, first, now)?;
            for (id, event) in slice {
                bytes += event.bytes();
                if bytes > max_bytes && !events.is_empty() {
                    return Ok((events, cursor(index, id)));
                }
                events.push(event);
            }
            (index, first) = next.map_or((index + 1, MessageId::MIN), |next| (index, next));
        }
        Ok((events, cursor(index, first).filter(|_| usize::from(index) < SNAPSHOT_TREES.len())))
    }

    fn events_in(
        &mut self,
        tree: Tree,
        broker: &str,
        first: MessageId,
        now: Time,
    ) -> io::Result<Page<(MessageId, Event)>> {
        if tree == Tree::Facts {
            let (all, next) = self.store.list_facts(first..=MessageId::MAX)?;
            let wanted = all.into_iter().filter(|facts| facts.broker == broker);
            return Ok(Page { items: wanted.map(|facts| (facts.subject.get(), Event::Facts(facts))).collect(), next });
        }
        let (statuses, next) = self.store.list(tree, first..=MessageId::MAX)?;
        let mut events = Vec::new();
        for status in statuses.into_iter().filter(|status| status.metadata.broker == broker) {
            let id = status.id;
            events.extend(self.event_of(status, now)?.map(|event| (id, event)));
        }
        Ok(Page { items: events, next })
    }

    /// The replica that asks will answer `pending` for the message, so it must not be refused from now on.
    fn find_key(&mut self, key: Digest, now: Time) -> io::Result<Option<Event>> {
        let id = self.store.id_by_key(key).filter(|id| self.slots.get(id).is_none_or(OutcomeSlot::close));
        let status = id.map(|id| self.store.status(id)).transpose()?.flatten();
        status.map_or(Ok(None), |status| self.event_of(status, now))
    }

    /// It leaves out attempts that have been cleared.
    fn range_of_facts(&mut self, first: MessageId, most: usize) -> io::Result<Vec<Facts>> {
        let last = MessageId::from(u128::from(first) | u128::from(u64::MAX));
        let (mut found, mut next) = (Vec::new(), Some(first));
        while let Some(first) = next.filter(|_| found.len() < most) {
            let (page, rest) = self.store.list_facts(first..=last)?;
            let is_cleared = |report: &Report| matches!(report, Report::Attempts(Attempts { failed: 0, .. }));
            found.extend(page.into_iter().filter(|facts| !facts.reports().any(is_cleared)));
            next = rest;
        }
        Ok(found)
    }
}
