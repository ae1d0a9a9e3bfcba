//! The `snapshot` of a listing of dead letters, as callers get it. It has all that is needed to find the letters again,
//! so it works on any gateway and after any restart. It grants nothing, and so needs no signature.

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use serde::{Deserialize, Serialize};

use super::{DeadFilter, DeadLetter, Snapshot};
use crate::error::{Error, Result};

/// The decoder would otherwise recurse into any nesting that a caller sends.
const MAX_DEPTH: usize = 8;

/// An earlier listing.
#[derive(Serialize, Deserialize)]
pub struct Listed {
    pub broker: String,
    pub queue: String,
    pub filter: DeadFilter,
    pub snapshot: Snapshot,
}

impl Listed {
    pub(super) fn may_include(&self, letter: &DeadLetter) -> bool {
        !letter.is_unseen && self.filter.admits(letter)
    }

    /// MessagePack, and then a checksum.
    pub fn encode(&self) -> String {
        let mut bytes = rmp_serde::to_vec(self).expect("a Vec grows as needed");
        bytes.extend(crc32fast::hash(&bytes).to_be_bytes());
        BASE64_URL_SAFE_NO_PAD.encode(bytes)
    }

    pub fn decode(text: &str) -> Result<Self> {
        let bytes = BASE64_URL_SAFE_NO_PAD.decode(text.trim()).unwrap_or_default();
        let checked = bytes.split_last_chunk().filter(|(content, sum)| crc32fast::hash(content).to_be_bytes() == **sum);
        let snapshot = checked.and_then(|(content, _)| {
            let mut decoder = rmp_serde::Deserializer::from_read_ref(content);
            decoder.set_max_depth(MAX_DEPTH);
            Self::deserialize(&mut decoder).ok()
        });
        snapshot.ok_or_else(|| Error::invalid("snapshot: it is not the whole `snapshot` of a listing of dead letters"))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_snapshot_is_read_whole_or_refused(reason in "(?s).{0,20}", place: prop::sample::Index) {
            let filter = DeadFilter::new(Default::default(), None, Some(reason), Some("Two words".into()), None).unwrap();
            let snapshot = Listed { broker: "b".into(), queue: "q".into(), filter, snapshot: Snapshot::default() };
            let text = snapshot.encode();
            let pasted = format!(" {text}\r\n");
            prop_assert!(Listed::decode(&pasted).unwrap().filter == snapshot.filter);
            let (start, end) = text.split_at(place.index(text.len()));
            let other = if end.starts_with('A') { 'B' } else { 'A' };
            for damaged in [start.to_owned(), format!("{start}{other}{}", &end[1..])] {
                prop_assert!(Listed::decode(&damaged).is_err());
            }
        }
    }
}
