//! The commands that read the journal.

use std::io;

use super::Writer;
use crate::{
    journal::{
        Change, FoundMessage, MessageSummary, Page, PendingIndex, Read, Scope, State, Status, Time, Usage,
        disk::{Disk, Tree},
        store::read_content,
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
                let load = |id| Ok((id, self.find(id)?.filter(|found| !self.store.groups.blocks(&found.status))));
                done(ids.into_iter().map(load).collect::<io::Result<_>>()?);
            }
            Read::Find(id, done) => done(self.find(id)?),
            Read::HasKeys(keys, done) => {
                done(keys.into_iter().map(|key| self.store.id_by_key(key).is_some()).collect())
            }
            Read::List { scope, first, is_wanted, done } => done(self.list(scope, first, &is_wanted)?),
            Read::Deadlines { broker, since, until, done } => {
                let mut timers = self.store.timers(&broker, (Time::default(), MessageId::MIN))?;
                timers.retain(|(at, _)| *at <= until.min(now));
                for (_, id) in &timers {
                    self.change(*id, &Change::DeadlinePassed(since), now)?.ok();
                }
                done(timers.len());
            }
            Read::Usage(done) => done(Usage {
                totals: self.store.totals().clone(),
                limits: self.limits,
                free: self.space.free,
                min_free: self.space.min_free,
                incidents: self.incidents.clone(),
                behind_parked: self.store.groups.behind_parked(),
            }),
            Read::Scheduled { broker, queue, done } => done(self.store.scheduled.of(&broker, queue.as_deref())),
            Read::UnsentBuckets(done) => done(self.store.groups.buckets()),
        }
        Ok(())
    }

    fn find(&mut self, id: MessageId) -> io::Result<Option<FoundMessage>> {
        self.store.status(id)?.map(|status| self.with_message(status, true)).transpose()
    }

    fn with_message(&mut self, status: Status, whole: bool) -> io::Result<FoundMessage> {
        let mut content = status.is_held().then(|| read_content(&mut self.store.disk, &status, whole)).transpose()?;
        content.iter_mut().filter(|_| !whole).for_each(|content| content.body = Default::default());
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
        use Tree::*;
        let trees: &[Tree] = match scope {
            Scope::In(State::Pending) => &[Untried, Retrying],
            Scope::In(State::Parked) => &[Parked],
            Scope::In(State::Overdue) => &[Overdue],
            Scope::In(State::Scheduled) => &[Scheduled],
            Scope::In(State::Confirmed) => &[Tracked, Finished],
            Scope::In(State::Leased) => &[Leases],
            Scope::In(_) | Scope::Finished => &[Cancelled, Finished],
            Scope::Held => &[Untried, Retrying, Parked, Tracked, Overdue],
            Scope::Messages => &[Untried, Retrying, Parked, Tracked, Overdue, Scheduled, Cancelled, Finished],
            Scope::Cancellations => &[Cancelled],
        };
        let (mut statuses, mut next) = (Vec::new(), None);
        for tree in trees {
            let (more, rest) = self.store.list(*tree, first..=MessageId::MAX)?;
            statuses.extend(more.into_iter().filter(is_wanted));
            next = next.into_iter().chain(rest).min();
        }
        statuses.sort_by_key(|status| status.id);
        let (mut items, mut bytes) = (Vec::new(), 0);
        for status in statuses {
            if bytes > PAGE_BYTES || next.is_some_and(|next| next <= status.id) {
                next = next.into_iter().chain([status.id]).min();
                break;
            }
            bytes += status.metadata.weight.saturating_sub(status.metadata.body_bytes) as usize;
            items.push(self.with_message(status, false)?);
        }
        Ok(Page { items, next })
    }
}
