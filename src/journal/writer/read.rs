//! The commands that read the journal.

use std::io;

use super::Writer;
use crate::{
    journal::{
        Exported, FoundMessage, Invoked, MessageSummary, OutcomeSlot, Page, PendingIndex, Predicate, Read, Scope,
        State, Status, Time, Usage, backoff,
        disk::{Disk, Tree},
        record::status_bytes,
        store::{read_content, read_headers},
    },
    message::MessageId,
};

impl<D: Disk> Writer<D> {
    pub(super) fn read(&mut self, read: Read, now: Time) -> io::Result<()> {
        match read {
            Read::Scan { broker, index, ids, done } => {
                let tree = match index {
                    PendingIndex::Untried => Tree::Untried,
                    PendingIndex::Retrying => Tree::Retrying,
                };
                let (statuses, next) = self.store.list(tree, ids)?;
                tracing::debug!(%broker, tree = tree.name(), records = statuses.len(), "scanned the journal");
                let is_wanted =
                    |status: &&Status| status.metadata.broker == *broker && !self.store.groups.blocks(status);
                let summaries = statuses.iter().filter(is_wanted).map(MessageSummary::of);
                done(Page { items: summaries.collect::<io::Result<_>>()?, next });
            }
            Read::Load(ids, done) => {
                let load = |id| {
                    let found = self.find(id)?.filter(|found| !self.store.groups.blocks(&found.status));
                    found.iter().for_each(|found| self.store.cache(found.status.clone()));
                    Ok((id, found))
                };
                done(ids.into_iter().map(load).collect::<io::Result<_>>()?);
            }
            Read::Find(id, done) => done(self.find(id)?),
            Read::Sharing(read) => self.read_sharing(read, now)?,
            Read::Export { selection, first, max_bytes, done } => done(self.export(&selection, first, max_bytes)?),
            Read::List { scope, first, is_wanted, done } => done(self.list(scope, first, &is_wanted)?),
            Read::Usage(done) => done(Usage {
                totals: self.store.totals().clone(),
                limits: self.limits,
                free: self.space.free,
                min_free: self.space.min_free,
                incidents: self.incidents.clone(),
                behind_parked: self.store.groups.behind_parked(),
                unanswered: self.slots.values().filter(|slot| slot.is_open()).count() as u64,
            }),
            Read::Scheduled { broker, queue, done } => done(self.store.scheduled.of(&broker, queue.as_deref())),
            Read::Backoffs(id, done) => {
                let (mut statuses, _) = self.store.list(Tree::Scheduled, backoff::ids_of(id))?;
                statuses.retain(|status| status.state() == State::Retrying && status.message_id() == id);
                done(statuses);
            }
            Read::Invocations(digests, done) => {
                let is_kept = |found: &Invoked| self.slots.get(&found.id).is_none_or(OutcomeSlot::close);
                done(digests.into_iter().map(|digest| self.store.invocations.get(digest).filter(is_kept)).collect());
            }
            Read::UnsentBuckets(done) => done(self.store.groups.buckets()),
        }
        Ok(())
    }

    fn find(&mut self, id: MessageId) -> io::Result<Option<FoundMessage>> {
        self.store.status(id)?.map(|status| self.with_message(status, true)).transpose()
    }

    fn with_message(&mut self, status: Status, whole: bool) -> io::Result<FoundMessage> {
        let content = match whole && status.is_held() {
            true => Some(read_content(&mut self.store.disk, &status, true)?),
            false => read_headers(&mut self.store.disk, &status)?,
        };
        let mut message = content.map(|content| content.into_message(&status.metadata)).transpose()?;
        message.iter_mut().for_each(|message| message.is_retained_copy = status.progress.resends > 0);
        Ok(FoundMessage { message, status })
    }

    fn list(
        &mut self,
        scope: Scope,
        first: MessageId,
        is_wanted: &dyn Fn(&Status) -> bool,
    ) -> io::Result<Page<FoundMessage>> {
        /// Headers can be large, and a page is in memory all at once.
        const PAGE_BYTES: usize = 8 << 20;
        let size = |status: &Status| status.metadata.weight.saturating_sub(status.metadata.body_bytes) as usize;
        let Page { items, next } = self.statuses(scope, first, is_wanted)?.cut(PAGE_BYTES, size);
        Ok(Page {
            items: items.into_iter().map(|status| self.with_message(status, false)).collect::<io::Result<_>>()?,
            next,
        })
    }

    fn export(
        &mut self,
        (scope, is_wanted): &(Scope, Predicate),
        first: MessageId,
        max_bytes: usize,
    ) -> io::Result<Page<Exported>> {
        let size = |status: &Status| {
            status_bytes(status) as usize + if status.is_held() { status.metadata.weight as usize } else { 0 }
        };
        let Page { items, next } =
            self.statuses(*scope, first, &|it| !it.is_remote() && is_wanted(it))?.cut(max_bytes, size);
        let export = |status: Status| {
            let content = status.is_held().then(|| read_content(&mut self.store.disk, &status, true)).transpose()?;
            Ok(Exported { status, content })
        };
        Ok(Page { items: items.into_iter().map(export).collect::<io::Result<_>>()?, next })
    }

    /// The first statuses of a scope, in the order of their ids.
    pub(super) fn statuses(
        &mut self,
        scope: Scope,
        first: MessageId,
        is_wanted: &dyn Fn(&Status) -> bool,
    ) -> io::Result<Page<Status>> {
        use Tree::*;
        let trees: &[Tree] = match scope {
            Scope::In(State::Pending) => &[Untried, Retrying],
            Scope::In(State::Parked) => &[Parked],
            Scope::In(State::Overdue) => &[Overdue],
            Scope::In(State::Scheduled | State::Retrying) => &[Scheduled],
            Scope::In(State::Confirmed) => &[Tracked, Finished],
            Scope::In(State::Leased) => &[Leases],
            Scope::In(_) | Scope::Finished => &[Cancelled, Finished],
            Scope::Held => &[Untried, Retrying, Parked, Tracked, Overdue],
            Scope::Messages => &[Untried, Retrying, Parked, Tracked, Overdue, Scheduled, Cancelled, Finished],
            Scope::Cancellations => &[Cancelled],
            Scope::All => &Tree::STATUS_TREES,
        };
        let (mut statuses, mut next) = (Vec::new(), None);
        for tree in trees {
            let (more, rest) = self.store.list(*tree, first..=MessageId::MAX)?;
            statuses.extend(more.into_iter().filter(is_wanted));
            next = next.into_iter().chain(rest).min();
        }
        statuses.retain(|status| next.is_none_or(|next| status.id < next));
        statuses.sort_by_key(|status| status.id);
        Ok(Page { items: statuses, next })
    }
}

impl Page<Status> {
    /// Keeps the first, and as many more as fit.
    fn cut(mut self, max_bytes: usize, size: impl Fn(&Status) -> usize) -> Self {
        let mut bytes = 0;
        let is_too_much = |status: &Status| {
            bytes += size(status);
            bytes > max_bytes
        };
        let end = self.items.iter().position(is_too_much).map_or(self.items.len(), |end| end.max(1));
        self.next = self.items.get(end).map(|status| status.id).or(self.next);
        self.items.truncate(end);
        self
    }
}
