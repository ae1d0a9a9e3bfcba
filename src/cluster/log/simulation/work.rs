//! What callers do on a gateway, with its real journal, and what they are then promised of every other.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use rand::{Rng, rngs::StdRng, seq::IndexedRandom};
use tokio::sync::oneshot;

use super::BROKER;
use crate::{
    journal::{Append, AppendItem, Change, Facts, Lease, Report, State, Status, simulated::Simulated},
    message::{Message, MessageId, later, tests::sample},
    quota::Tenant,
};

const HOUR: Duration = Duration::from_secs(3600);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Promise {
    /// This key makes no second message.
    Key(u32),
    Scheduled(MessageId),
    Cancelled(MessageId),
    /// The lease has been extended at least this often, or has ended.
    Lease(MessageId, u32),
    Acked(MessageId),
}

pub struct Work<'a> {
    pub journal: &'a mut Simulated,
    /// By the gateway's own clock.
    pub now: Timestamp,
}

impl Work<'_> {
    /// Any gateway cancels what any other has scheduled, and settles its leases. `earlier` are all promises so far.
    pub fn do_any(&mut self, earlier: &[Promise], random: &mut StdRng) -> Promise {
        let follow_up = match earlier.choose(random) {
            Some(Promise::Scheduled(id)) => self.cancel(*id),
            Some(Promise::Lease(id, _)) => self.settle(*id, random.random()),
            _ => None,
        };
        follow_up.unwrap_or_else(|| match random.random_range(0..3) {
            0 => self.publish_with_key(random.random()),
            1 => {
                Promise::Scheduled(self.publish(Message { deliver_at: Some(later(self.now, HOUR)), ..self.message() }))
            }
            _ => self.persist_lease(random.random()),
        })
    }

    pub fn publish_with_key(&mut self, key: u32) -> Promise {
        let mut message = self.message();
        message.properties.idempotency_key = Some(key.to_string());
        self.publish(message);
        Promise::Key(key)
    }

    pub fn is_kept(&mut self, promise: Promise) -> bool {
        let journal = self.journal.journal.clone();
        match promise {
            Promise::Key(key) => {
                let keys = [(self.message().owner.to_string(), key.to_string())];
                !self.journal.serve(journal.find_keys(&keys), self.now).unwrap().is_empty()
            }
            Promise::Scheduled(id) => {
                self.status(id).is_some_and(|it| matches!(it.state(), State::Scheduled | State::Cancelled))
            }
            Promise::Cancelled(id) => self.journal.serve(journal.look_up(id), self.now).unwrap().is_cancelled,
            Promise::Lease(id, extensions) => {
                self.lease(id).is_some_and(|it| it.is_finished() || it.extensions >= extensions)
            }
            Promise::Acked(id) => self.status(id).is_some_and(|status| status.is_finished()),
        }
    }

    fn message(&self) -> Message {
        Message { accepted_at: self.now, ..sample("jobs", vec![]) }
    }

    fn append(&mut self, item: AppendItem) -> MessageId {
        let (done, entries) = oneshot::channel();
        self.journal
            .journal
            .append(Append { items: vec![item], wait: false, tenant: Tenant::WHOLE }, |it| _ = done.send(it));
        self.journal.serve(entries, self.now).unwrap().remove(0).unwrap().id
    }

    fn change(&mut self, id: MessageId, change: Change) {
        let changed = self.journal.journal.change(id, change);
        self.journal.serve(changed, self.now).unwrap();
    }

    fn status(&mut self, id: MessageId) -> Option<Status> {
        let journal = self.journal.journal.clone();
        self.journal.serve(journal.look_up(id), self.now).unwrap().status
    }

    fn lease(&mut self, id: MessageId) -> Option<Lease> {
        self.status(id)?.progress.lease.map(|lease| *lease)
    }

    fn publish(&mut self, message: Message) -> MessageId {
        let id = self.append(AppendItem::new(BROKER, Arc::new(message)));
        self.change(id, Change::Confirmed);
        id
    }

    fn cancel(&mut self, id: MessageId) -> Option<Promise> {
        let status = self.status(id)?;
        let report = Report::Cancelled(status.metadata.deliver_at?);
        let facts = Facts::of_message(BROKER, id, status.progress.holder.map(Into::into), report, self.now);
        let reported = self.journal.journal.report(vec![facts]);
        self.journal.serve(reported, self.now).unwrap();
        (status.state() == State::Scheduled).then_some(Promise::Cancelled(id))
    }

    fn persist_lease(&mut self, receipt: u128) -> Promise {
        let lease =
            Lease { receipt: format!("{receipt:032x}"), ends_at: later(self.now, HOUR).into(), ..Lease::default() };
        Promise::Lease(self.append(AppendItem::leased(BROKER, self.message(), lease, 0)), 0)
    }

    fn settle(&mut self, id: MessageId, is_ack: bool) -> Option<Promise> {
        let lease = self.lease(id).filter(|lease| !lease.is_finished())?;
        let extensions = lease.extensions + u32::from(!is_ack);
        self.change(id, Change::Lease(Lease { ended_by: is_ack.then(|| "ack".into()), extensions, ..lease }.into()));
        Some(if is_ack { Promise::Acked(id) } else { Promise::Lease(id, extensions) })
    }
}
