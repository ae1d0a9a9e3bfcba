//! Which of a channel's deliveries are settled, so that a run of acks can go as one frame.
//!
//! A multiple ack covers every earlier delivery. So it is used only up to the first tag that is not *known* to be
//! settled: a delivery that was never seen here can only make the frames more.

use std::collections::BTreeMap;

/// Runs of settled tags, as first and last. Tags count from 1. There is at most one more run than unsettled deliveries.
pub struct AckFrames(BTreeMap<u64, u64>);

impl Default for AckFrames {
    fn default() -> Self {
        Self([(0, 0)].into())
    }
}

impl AckFrames {
    pub fn note_settled(&mut self, tag: u64) {
        let last = self.0.remove(&(tag + 1)).unwrap_or(tag);
        match self.0.range_mut(..=tag).next_back() {
            Some((_, end)) if *end + 1 >= tag => *end = last,
            _ => drop(self.0.insert(tag, last)),
        }
    }

    /// Notes the tags, and gives the frames that ack them: each a tag, and whether it is multiple.
    pub fn ack<I: Iterator<Item = u64> + Clone>(&mut self, tags: I) -> impl Iterator<Item = (u64, bool)> + use<I> {
        tags.clone().for_each(|tag| self.note_settled(tag));
        let unbroken = self.0[&0];
        let run = tags.clone().filter(|tag| *tag <= unbroken).max();
        run.map(|tag| (tag, true)).into_iter().chain(tags.filter(move |tag| *tag > unbroken).map(|tag| (tag, false)))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;

    use super::*;

    #[test]
    fn acks_in_order_take_one_frame() {
        let mut settled = AckFrames::default();
        settled.note_settled(2);
        assert_eq!(settled.ack([3, 1, 4, 6].into_iter()).collect::<Vec<_>>(), [(4, true), (6, false)]);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn the_broker_acks_just_what_was_asked(
            order in Just((1..=24).collect::<Vec<u64>>()).prop_shuffle(),
            size in 1..9usize,
            rejects in any::<[bool; 24]>(),
        ) {
            let (mut settled, mut unacked) = (AckFrames::default(), BTreeSet::from_iter(order.clone()));
            for (tags, reject) in order.chunks(size).zip(rejects) {
                let expected = &unacked - &tags.iter().copied().collect();
                if reject {
                    tags.iter().for_each(|tag| settled.note_settled(*tag));
                    unacked = expected;
                    continue;
                }
                for (tag, multiple) in settled.ack(tags.iter().copied()) {
                    prop_assert!(unacked.remove(&tag), "the broker closes the channel over an unknown tag");
                    unacked.retain(|other| !multiple || *other > tag);
                }
                prop_assert_eq!(&unacked, &expected);
                prop_assert!(settled.0.len() <= unacked.len() + 1);
            }
        }
    }
}
