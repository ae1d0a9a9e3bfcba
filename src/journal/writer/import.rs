//! Takes in messages that another journal had, from its export or by a handover.

use std::io;

use super::Writer;
use crate::{
    error::{Code, Result},
    journal::{
        Exported, Import, ImportKind, Imported, MessageSummary, Notice, State, Status, Time,
        disk::{Disk, Tree},
        totals::TokenUsage,
    },
};

impl<D: Disk> Writer<D> {
    /// If the messages do not all fit within the limits, none is added.
    pub fn import(&mut self, Import { kind, origins, messages }: Import, now: Time) -> io::Result<Result<Imported>> {
        if let Err(error) = self.check_room_for(kind, &messages) {
            return Ok(Err(error));
        }
        origins.into_iter().for_each(|origin| self.store.add_origin(origin));
        self.origins = self.store.totals().origins();
        let mut imported = Imported::default();
        for mut message in messages {
            message.status.progress.handovers += u32::from(kind == ImportKind::Handover);
            self.import_one(message, kind, &mut imported, now)?;
        }
        Ok(Ok(imported))
    }

    fn check_room_for(&mut self, kind: ImportKind, messages: &[Exported]) -> Result<()> {
        let (mut wanted, mut grouped) = (TokenUsage::default(), 0);
        for Exported { status, .. } in messages.iter().filter(|message| message.status.is_held()) {
            *match status.tree() {
                _ if status.metadata.track_ms.is_some() => &mut wanted.retained_bytes,
                Tree::Scheduled => &mut wanted.scheduled_bytes,
                _ => &mut wanted.message_bytes,
            } += u64::from(status.metadata.weight);
            grouped += u64::from(status.holds_up_its_group());
        }
        // The broker has tracked messages already, so they must not take the room that new ones need.
        let retained = self.store.totals().retained_bytes + wanted.retained_bytes;
        let are_sent = messages.iter().all(|message| !matches!(message.status.state(), State::Pending | State::Parked));
        match kind {
            ImportKind::Offline => Ok(()),
            ImportKind::Handover if are_sent && retained > self.limits.spare_size.as_u64() / 2 => {
                Err(Code::JournalFull.with("tracked messages would take over half of journal.spare_size"))
            }
            _ => self.check_room(wanted, grouped),
        }
    }

    fn import_one(
        &mut self,
        Exported { mut status, content }: Exported,
        kind: ImportKind,
        imported: &mut Imported,
        now: Time,
    ) -> io::Result<()> {
        let known = self.store.status(status.id)?;
        // An export may be older than the message's delivery or cancellation, unless the others know it to be scheduled.
        let may_be_old = known.is_none() && kind != ImportKind::Handover;
        if let Some(known) = known {
            // The others may know that it has moved on since.
            status = status.merged(&known, &self.origins, self.limits.lifetimes, now).unwrap_or(status);
            if !known.is_remote() || status.is_remote() {
                imported.present += 1;
                return Ok(());
            }
            self.store.replace(&known, None)?;
        }
        if status.key().and_then(|key| self.store.id_by_key(key)).is_some() {
            status.metadata.fingerprint = None;
            imported.keys_taken += 1;
        }
        status.progress.is_in_doubt |=
            may_be_old && status.state() == State::Scheduled && status.progress.expected_by.is_some();
        // If the exported journal returns after all, it learns from this that the message has moved.
        status.progress.handovers +=
            u32::from(kind == ImportKind::Online && status.is_held() && status.state() != State::Leased);
        self.store.add(status.clone(), content.filter(|_| status.is_held()))?;
        self.appended += u64::from(status.metadata.weight);
        imported.added += 1;
        self.store.load_owed(&status)?;
        self.share(&status);
        self.announce(&status)?;
        self.apply_stored_facts(&status, now)?;
        imported.leases.extend(Some(status).filter(|status| status.state() == State::Leased));
        Ok(())
    }

    fn announce(&self, status: &Status) -> io::Result<()> {
        match (self.listeners.get(status.metadata.broker.as_str()), status.tree()) {
            (Some(listener), Tree::Untried) => listener(Notice::Added(status.id)),
            (Some(listener), Tree::Retrying) => listener(Notice::Due(MessageSummary::of(status)?)),
            _ => {}
        }
        Ok(())
    }
}
