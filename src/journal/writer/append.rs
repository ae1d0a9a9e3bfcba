//! Appends messages: looks up their idempotency keys, checks the limits, and then writes them.

use std::io;

use bytesize::ByteSize;
use jiff::Timestamp;

use super::{Writer, outcome_of};
use crate::{
    error::{Code, Error, Result},
    journal::{
        Append, AppendItem, Entry, State, Status, Time,
        content::Content,
        disk::{Disk, damaged},
        keys::Digest,
        outcome::OutcomeSlot,
        sharing::unsent::Item,
        status::Progress,
        totals::TokenUsage,
    },
    quota::Tenant,
};

impl<D: Disk> Writer<D> {
    pub(super) fn append(&mut self, append: Append, now: Timestamp) -> io::Result<Vec<Result<Entry>>> {
        let (mut wanted, mut grouped, mut owner) = (TokenUsage::default(), 0, "");
        for AppendItem { key, new, .. } in &append.items {
            if let Ok((metadata, _)) = new.as_deref()
                && key.and_then(|(key, _)| self.store.id_by_key(key)).is_none()
            {
                *if metadata.track_ms.is_some() { &mut wanted.retained_bytes } else { &mut wanted.message_bytes } +=
                    u64::from(metadata.weight);
                if metadata.deliver_at.is_some() && metadata.track_ms.is_none() {
                    wanted.scheduled_bytes += u64::from(metadata.weight);
                }
                wanted.keys += u64::from(key.is_some());
                grouped += u64::from(metadata.group.is_some());
                owner = &metadata.owner;
            }
        }
        let no_room =
            self.check_room(wanted, grouped).and_then(|()| self.check_share(owner, append.tenant, wanted)).err();

        let mut entries = Vec::with_capacity(append.items.len());
        for AppendItem { key, new, lease } in append.items {
            if let Some((key, fingerprint)) = key
                && let Some(id) = self.store.id_by_key(key)
            {
                let first = self.store.status(id)?.ok_or_else(|| damaged("an idempotency key has no message"))?;
                entries.push(self.duplicate(&first, fingerprint));
                continue;
            }
            match new.and_then(|new| no_room.clone().map_or(Ok(*new), Err)) {
                Err(error) => entries.push(Err(error)),
                Ok((metadata, message)) => {
                    let id = self.store.next_id(now);
                    self.appended += u64::from(metadata.weight);
                    let state = if lease.is_some() { State::Leased } else { State::Pending };
                    let (lease, epoch) = lease.map_or((None, 0), |leased| (Some(leased.0.into()), leased.1));
                    let progress = Progress { state, lease, epoch, ..Progress::default() };
                    let status = Status { id, metadata, progress };
                    let is_blocked = self.store.groups.has_unsent(&status.metadata);
                    match status.is_shared(self.limits.has_replicas) {
                        true if append.wait => _ = self.unshared.insert(id),
                        true => self.store.share(&status.metadata.broker, Item::Record(id)),
                        false => {}
                    }
                    self.store.add(status, Some(Content::of(&message)))?;
                    let waiter = append.wait.then(|| self.slots.entry(id).or_insert(OutcomeSlot::new(true)).join());
                    if append.wait && !is_blocked {
                        self.unconfirmed.add(id, now);
                    }
                    entries.push(Ok(Entry {
                        id,
                        duplicate: false,
                        is_blocked,
                        deliver_at: message.deliver_at,
                        waiter,
                    }));
                }
            }
        }
        Ok(entries)
    }

    fn duplicate(&mut self, first: &Status, fingerprint: Digest) -> Result<Entry> {
        if first.metadata.fingerprint.as_deref() != Some(&fingerprint) {
            return Err(Code::IdempotencyConflict
                .with("idempotency_key: it was used for a message with another body or destination; use a new key"));
        }
        let slot = match first.state() {
            State::Pending => self.slots.entry(first.id).or_insert_with(|| OutcomeSlot::new(false)).clone(),
            _ => {
                let slot = OutcomeSlot::new(false);
                slot.resolve(outcome_of(first));
                slot
            }
        };
        let deliver_at = first.metadata.deliver_at.map(Time::get);
        Ok(Entry { id: first.id, duplicate: true, is_blocked: false, deliver_at, waiter: Some(slot.join()) })
    }

    fn check_share(&self, owner: &str, tenant: Tenant, wanted: TokenUsage) -> Result<(), Error> {
        let (held, limits) = (self.store.totals().owners.get(owner).copied().unwrap_or_default(), &self.limits);
        for (held, wanted, limit, setting, code) in [
            (held.keys, wanted.keys, limits.max_keys, "limits.keys", Code::Overloaded),
            (held.message_bytes, wanted.message_bytes, limits.max_size.0, "journal.max_size", Code::JournalFull),
            (held.retained_bytes, wanted.retained_bytes, limits.spare_size.0, "journal.spare_size", Code::JournalFull),
            (
                held.scheduled_bytes,
                wanted.scheduled_bytes,
                limits.scheduled_size.0,
                "journal.scheduled_size",
                Code::JournalFull,
            ),
        ] {
            if held > 0 && wanted > 0 && held + wanted > tenant.part_of(limit) {
                let share = tenant.share;
                return Err(code
                    .with(format!("this token is at its share, {share}, of {setting}; send the request again later")));
            }
        }
        Ok(())
    }

    pub(super) fn check_room(&mut self, wanted: TokenUsage, grouped: u64) -> Result<(), Error> {
        let (totals, limits) = (self.store.totals(), &self.limits);
        let passes = |used: u64, wanted: u64, limit: u64| wanted > 0 && used + wanted > limit;
        if passes(totals.keys(), wanted.keys, limits.max_keys) {
            return Err(Code::Overloaded.with(format!(
                "the gateway remembers {} idempotency keys and evicts none early (limits.keys); send the request again later",
                limits.max_keys
            )));
        }
        if passes(totals.unsent_in_groups, grouped, limits.max_unsent_in_groups) {
            return Err(Code::JournalFull.with(format!(
                "{} messages with a group are pending (limits.pending_in_groups); send the request again later",
                limits.max_unsent_in_groups
            )));
        }
        let incoming = wanted.message_bytes + wanted.retained_bytes;
        // A tracked message also leaves a finished record, which counts against `journal.max_size`.
        let history_is_full = passes(totals.history_bytes, wanted.retained_bytes.min(1), limits.max_size.as_u64());
        let cause = if history_is_full || passes(totals.bytes(), wanted.message_bytes, limits.max_size.as_u64()) {
            Some(format!("the journal would pass its limit of {} (journal.max_size)", limits.max_size))
        } else if passes(totals.retained_bytes, wanted.retained_bytes, limits.spare_size.as_u64()) {
            Some(format!("tracked messages would pass their limit of {} (journal.spare_size)", limits.spare_size))
        } else if passes(totals.scheduled_bytes, wanted.scheduled_bytes, limits.scheduled_size.as_u64()) {
            Some(format!(
                "scheduled messages would pass their limit of {} (journal.scheduled_size)",
                limits.scheduled_size
            ))
        } else if incoming == 0 {
            return Ok(());
        } else if self.space.free < self.space.min_free.saturating_add(2 * (self.appended + incoming)) {
            let min_free = ByteSize(self.space.min_free);
            Some(format!("the journal's disk would have less than {min_free} free (journal.min_free)"))
        } else {
            None
        };
        self.full = cause.is_some();
        cause.map_or(Ok(()), |cause| Err(Code::JournalFull.with(format!("{cause}; send the request again later"))))
    }
}
