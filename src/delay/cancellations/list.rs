//! The cancellations as the queue `consign.cancellations` stores them, so that they hold even if every journal is lost.
//!
//! A message is the byte 1, and then an entry for each cancellation: the cancelled message's id, and two times as
//! big-endian milliseconds since 1970.

use bytes::{Buf, BufMut, Bytes};
use jiff::Timestamp;

use crate::{
    journal::{Facts, Report, Status},
    message::MessageId,
};

const VERSION: u8 = 1;
const ENTRY_BYTES: usize = 32;
pub const MAX_ENTRIES: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Cancellation {
    pub id: MessageId,
    /// By then the message leaves the wait queue that it is in.
    pub until: Timestamp,
    pub at: Timestamp,
}

impl Cancellation {
    pub fn of(Status { id, progress, .. }: &Status) -> Option<Self> {
        Some(Self { id: *id, until: progress.cancellation_until?.get(), at: progress.finished_at?.get() })
    }

    pub fn facts(self, broker: &str) -> Facts {
        Facts::of_message(broker, self.id, None, Report::Cancelled(self.until.into()), self.at)
    }
}

pub fn encode(entries: &[Cancellation]) -> Bytes {
    let mut bytes = vec![VERSION];
    for Cancellation { id, until, at } in entries {
        bytes.put_u128((*id).into());
        bytes.put_i64(until.as_millisecond());
        bytes.put_i64(at.as_millisecond());
    }
    bytes.into()
}

/// `None` if it is damaged, or from a later release.
pub fn decode(bytes: &[u8]) -> Option<Vec<Cancellation>> {
    let entries = bytes.strip_prefix(&[VERSION]).filter(|entries| entries.len().is_multiple_of(ENTRY_BYTES))?;
    let entry = |mut entry: &[u8]| {
        let id = entry.get_u128().into();
        let mut time = || Timestamp::from_millisecond(entry.get_i64()).ok();
        Some(Cancellation { id, until: time()?, at: time()? })
    };
    entries.chunks(ENTRY_BYTES).map(entry).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn entries_read_back_and_a_cut_message_does_not(entries in prop::collection::vec((any::<u128>(), 0..1i64 << 44, 0..1i64 << 44), 1..9), cut in 1..ENTRY_BYTES) {
            let time = |millis| Timestamp::from_millisecond(millis).unwrap();
            let entries: Vec<_> = entries.into_iter().map(|(id, until, at)| Cancellation { id: id.into(), until: time(until), at: time(at) }).collect();
            let bytes = encode(&entries);
            prop_assert_eq!(decode(&bytes), Some(entries));
            prop_assert_eq!(decode(&bytes[..bytes.len() - cut]), None);
        }

        #[test]
        fn no_bytes_make_it_panic(bytes in prop::collection::vec(any::<u8>(), 0..99)) {
            decode(&[&[VERSION], &bytes[..]].concat());
        }
    }
}
