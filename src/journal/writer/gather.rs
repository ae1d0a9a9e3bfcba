//! Whether a flush should wait for more writes.
//!
//! A flush costs about the same whatever its size. While the broker has more messages to confirm than the flush would
//! release, waiting leaves nobody idle, and the larger batch is cheaper at every later step too.

use std::time::Duration;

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

impl<D: Disk> Writer<D> {
    pub fn can_gather(&self, now: Timestamp) -> bool {
        // A group's next message cannot be sent before the flush.
        if self.appended >= ENOUGH_BYTES || !self.store.groups.unblocked.is_empty() {
            return false;
        }
        let released = self.new_slots.max(self.answers.len());
        let mut recent = self.slots.range(MessageId::first_at(now - STUCK_AFTER)..);
        recent.nth(self.new_slots + released.max(LIGHT_LOAD)).is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        config::Config,
        journal::{Append, AppendItem, Change, Command, simulated::Memory, store::Store},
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
        writer.commit().unwrap();
        writer.respond(NOW).unwrap();
        writer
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
    fn stuck_messages_do_not_slow_other_publishes() {
        let writer = with_unconfirmed(100, &sample("q", vec![]));
        assert_eq!([NOW, NOW + 2 * STUCK_AFTER].map(|now| writer.can_gather(now)), [true, false]);
    }

    #[test]
    fn the_next_message_of_a_group_does_not_wait() {
        let mut message = sample("q", vec![]);
        message.properties.group = Some(ShortText::new("group").unwrap());
        let mut writer = with_unconfirmed(100, &message);
        let first = *writer.slots.keys().next().unwrap();
        writer.apply(Command::Change(first, Change::Confirmed, None), NOW).unwrap();
        assert!(!writer.can_gather(NOW));
    }
}
