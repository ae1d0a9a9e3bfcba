//! The lengths of the wait queues. A queue expires messages only at its head, so each has a single TTL.

use std::time::Duration;

/// The longest wait is a little over 18 hours.
pub const LEVELS: u32 = 19;
const SHORTEST: Duration = Duration::from_millis(250);

pub const LONGEST_WAIT: Duration = SHORTEST.saturating_mul(1 << (LEVELS - 1));

pub fn length(level: u32) -> Duration {
    SHORTEST * (1 << level)
}

/// The longest wait that fits in `time`, or the shortest if none does.
pub fn level(time: Duration) -> u32 {
    (0..LEVELS).rfind(|level| length(*level) <= time).unwrap_or(0)
}

/// The length of the wait that [`level`] chooses.
pub fn wait_within(time: Duration) -> Duration {
    length(level(time))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn waits_add_up_to_the_time_in_few_hops_and_overshoot_by_less_than_the_shortest(
            millis in prop_oneof![1..5000u64, 1..366 * 86_400_000u64],
        ) {
            let (time, mut waited, mut hops) = (Duration::from_millis(millis), Duration::ZERO, 0);
            while waited < time {
                waited += length(level(time - waited));
                hops += 1;
            }
            prop_assert!(waited - time < SHORTEST);
            prop_assert!(hops <= u64::from(LEVELS) + time.as_secs() / length(LEVELS - 1).as_secs());
        }
    }
}
