//! Whether a flush should wait for more writes.
//!
//! A flush costs about the same whatever its size. While the broker has more messages to confirm than the flush would
//! release, waiting leaves nobody idle, and the larger batch is cheaper at every later step too.

use std::{collections::BTreeMap, time::Duration};

use bytesize::KIB;
use jiff::Timestamp;

use super::Writer;
use crate::{journal::disk::Disk, message::MessageId};

/// With no more unconfirmed messages than this, the load is light and latency comes first.
const LIGHT_LOAD: usize = 8;
/// A message that has waited this long is stuck, and is no sign that the broker is busy.
const STUCK_AFTER: Duration = Duration::from_millis(100);
/// A flush that is much larger would not fit in a pack.
const ENOUGH_BYTES: u64 = 384 * KIB;

/// The recent messages that go to the broker straight after their flush, and whose callers wait for it.
#[derive(Default)]
pub struct Unconfirmed {
    /// When each was appended. An id's own time is no use, because ids do not follow a clock that goes back.
    appended_at: BTreeMap<MessageId, Timestamp>,
    /// How many of them the next flush releases.
    unflushed: usize,
}

impl Unconfirmed {
    pub fn add(&mut self, id: MessageId, now: Timestamp) {
        self.forget_stuck(now);
        self.appended_at.insert(id, now);
        self.unflushed += 1;
    }

    pub fn remove(&mut self, id: MessageId) {
        self.appended_at.remove(&id);
    }

    pub fn note_flush(&mut self) {
        self.unflushed = 0;
    }

    fn forget_stuck(&mut self, now: Timestamp) {
        while let Some(oldest) = self.appended_at.first_entry()
            && now.duration_since(*oldest.get()).unsigned_abs() > STUCK_AFTER
        {
            oldest.remove();
        }
    }
}

impl<D: Disk> Writer<D> {
    pub fn can_gather(&mut self, now: Timestamp) -> bool {
        // A replay makes one read at a time, and a group sends one message at a time. So each wait would add up.
        let is_urgent = !self.reads.is_empty() || !self.store.groups.unblocked.is_empty();
        if is_urgent || self.answers.is_empty() || self.appended >= ENOUGH_BYTES {
            return false;
        }
        self.unconfirmed.forget_stuck(now);
        let Unconfirmed { appended_at, unflushed } = &self.unconfirmed;
        let released = self.answers.len().max(*unflushed);
        appended_at.len() > unflushed + released.max(LIGHT_LOAD)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        config::Config,
        journal::{Append, AppendItem, Change, Command, Read, simulated::Memory, store::Store},
        message::{Message, ShortText, tests::sample},
        quota::Tenant,
    };

    const NOW: Timestamp = Timestamp::constant(1_800_000_000, 0);

    fn append(writer: &mut Writer<Memory>, count: usize, message: &Message) {
        let items = (0..count).map(|_| AppendItem::new("default", message.clone().into())).collect();
        let append = Append { items, wait: true, tenant: Tenant::WHOLE };
        writer.apply(Command::Append(append, Box::new(drop)), NOW).unwrap();
    }

    fn with_unconfirmed(count: usize, message: &Message) -> Writer<Memory> {
        let store = Store::open(Memory::default(), |_| Ok(())).unwrap();
        let mut writer = Writer::new(store, (&Config::default()).into());
        append(&mut writer, count, message);
        flush(&mut writer);
        writer
    }

    fn flush(writer: &mut Writer<Memory>) {
        writer.commit().unwrap();
        writer.respond(NOW).unwrap();
    }

    fn confirm_first(writer: &mut Writer<Memory>) {
        let first = *writer.slots.keys().min().unwrap();
        writer.apply(Command::Change(first, Change::Confirmed, None), NOW).unwrap();
    }

    fn grouped() -> Message {
        let mut message = sample("q", vec![]);
        message.properties.group = Some(ShortText::new("group").unwrap());
        message
    }

    #[test]
    fn a_flush_waits_only_while_the_broker_has_more_than_it_would_release() {
        for (unconfirmed, new, body_bytes, waits) in [
            (0, 100, 0, false),
            (LIGHT_LOAD, 1, 0, false),
            (LIGHT_LOAD + 1, 1, 0, true),
            (100, 99, 0, true),
            (100, 100, 0, false),
            (100, 1, ENOUGH_BYTES as usize, false),
        ] {
            let mut writer = with_unconfirmed(unconfirmed, &sample("q", vec![]));
            append(&mut writer, new, &sample("q", vec![0; body_bytes]));
            assert_eq!(writer.can_gather(NOW), waits, "{new} new after {unconfirmed}");
        }
    }

    #[test]
    fn messages_stop_counting_once_they_are_confirmed_or_stuck_whichever_way_the_clock_goes() {
        let busy = || {
            let mut writer = with_unconfirmed(LIGHT_LOAD + 1, &sample("q", vec![]));
            append(&mut writer, 1, &sample("q", vec![]));
            writer
        };
        let times = [NOW + STUCK_AFTER, NOW + 2 * STUCK_AFTER, NOW - 2 * STUCK_AFTER];
        assert_eq!(times.map(|now| busy().can_gather(now)), [true, false, false]);
        let mut writer = busy();
        confirm_first(&mut writer);
        assert!(!writer.can_gather(NOW));
    }

    #[test]
    fn messages_that_wait_behind_their_group_are_not_with_the_broker() {
        let mut writer = with_unconfirmed(100, &grouped());
        append(&mut writer, 1, &grouped());
        assert!(!writer.can_gather(NOW));
    }

    #[test]
    fn neither_a_read_nor_the_next_message_of_a_group_waits() {
        let urgent: [fn(&mut Writer<Memory>); 2] =
            [confirm_first, |writer| writer.apply(Command::Read(Read::Load(Vec::new(), Box::new(drop))), NOW).unwrap()];
        for ask in urgent {
            let mut writer = with_unconfirmed(2, &grouped());
            append(&mut writer, 100, &sample("q", vec![]));
            flush(&mut writer);
            assert!(!writer.can_gather(NOW), "it waits with nothing to flush");
            append(&mut writer, 1, &sample("q", vec![]));
            assert!(writer.can_gather(NOW));
            ask(&mut writer);
            assert!(!writer.can_gather(NOW));
        }
    }
}
