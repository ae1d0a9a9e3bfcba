//! A message of the log as the broker carries it: MessagePack in a zstd frame.

use std::io::Read;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::Header;
use crate::{cluster::wire::PROTOCOL, message::MessageId};

/// Far more than any gateway sends, so that a message from another client of the broker cannot use up the memory.
const MAX_BYTES: u64 = 16 << 20;
const MAX_DEPTH: usize = 16;

#[derive(Serialize, Deserialize)]
pub struct Envelope {
    protocol: u32,
    pub header: Header,
    /// With a heartbeat, the ids that its sender's journal stands for.
    pub origins: Vec<MessageId>,
    /// Its sender is stopping, and sends nothing more.
    pub is_last: bool,
    pub events: Bytes,
}

impl Envelope {
    pub fn new(header: Header, events: Vec<u8>) -> Self {
        Self { protocol: PROTOCOL, header, origins: Vec::new(), is_last: false, events: events.into() }
    }

    pub fn encode(&self) -> Bytes {
        let packed = rmp_serde::to_vec(self).expect("a Vec grows as needed");
        zstd::bulk::compress(&packed, 1).expect("a Vec grows as needed").into()
    }

    /// `None` if it is damaged, or is from a release with another protocol.
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let mut packed = Vec::new();
        zstd::Decoder::with_buffer(bytes).ok()?.take(MAX_BYTES).read_to_end(&mut packed).ok()?;
        let mut decoder = rmp_serde::Deserializer::from_read_ref(&packed);
        decoder.set_max_depth(MAX_DEPTH);
        Self::deserialize(&mut decoder).ok().filter(|envelope| envelope.protocol == PROTOCOL)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::cluster::log::Source;

    fn marker(events: Vec<u8>) -> Envelope {
        Envelope::new(
            Header::Marker { from: Source { journal: MessageId::MAX, run: 1 }, number: 2, confirmed: 3 },
            events,
        )
    }

    #[test]
    fn one_of_another_protocol_or_of_too_great_a_size_is_not_read() {
        assert!(Envelope::decode(&Envelope { protocol: PROTOCOL + 1, ..marker(vec![]) }.encode()).is_none());
        assert!(Envelope::decode(&marker(vec![0; MAX_BYTES as usize]).encode()).is_none());
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn it_reads_back_and_a_cut_one_does_not(events in any::<Vec<u8>>(), cut in any::<prop::sample::Index>()) {
            let sent = marker(events);
            let bytes = sent.encode();
            prop_assert_eq!(Envelope::decode(&bytes).map(|it| (it.header, it.events)), Some((sent.header, sent.events)));
            prop_assert!(Envelope::decode(&bytes[..cut.index(bytes.len())]).is_none());
        }
    }
}
