//! Spaces deliveries evenly, by the generic cell rate algorithm.

use std::time::{Duration, Instant};

/// How far ahead of the even pace a delivery may be. Otherwise each late timer and each fetch would cost throughput.
const TOLERANCE: Duration = Duration::from_millis(20);
/// The rate is spread over a little more than a second. That makes up for the tolerance, and leaves 10 ms by which the
/// ways to two consumers may differ.
const PERIOD: Duration = Duration::from_millis(1030);

pub struct Pacer {
    interval: Duration,
    /// When the next delivery is due at the even pace.
    next_at: Instant,
}

impl Pacer {
    /// The first delivery is put off, because the queue's last owner may have just made some.
    pub fn new(rate: f64, now: Instant) -> Self {
        let interval = PERIOD.div_f64(rate);
        Self { interval, next_at: now + TOLERANCE + interval.min(PERIOD) }
    }

    pub fn set_rate(&mut self, rate: f64) {
        let interval = PERIOD.div_f64(rate);
        self.next_at = (self.next_at + interval).checked_sub(self.interval).unwrap_or(self.next_at);
        self.interval = interval;
    }

    /// How many deliveries may be made now.
    pub fn allowance(&self, now: Instant) -> usize {
        let slack = (now + TOLERANCE).checked_duration_since(self.next_at.max(now));
        slack.map_or(0, |slack| (slack.as_nanos() / self.interval.as_nanos()) as usize + 1)
    }

    pub fn spend(&mut self, deliveries: usize, now: Instant) {
        self.next_at = self.next_at.max(now) + self.interval * deliveries as u32;
    }

    /// When the allowance will be above `count`. `None` if it never gets that high.
    pub fn time_to_exceed(&self, count: usize) -> Option<Instant> {
        let early = TOLERANCE.checked_sub(self.interval.checked_mul(count.try_into().ok()?)?)?;
        Some(self.next_at.checked_sub(early).unwrap_or(self.next_at))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn rates() -> impl Strategy<Value = f64> {
        prop_oneof![0.2..9.0, 9.0..3000.0, Just(5.0), Just(1000.0)]
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn no_second_has_too_many_whatever_the_pauses_and_the_changes_of_owner(
            rate in rates(),
            steps in prop::collection::vec((prop_oneof![9 => 0..30u64, 1 => 0..900u64], prop::bool::weighted(0.02)), 0..400),
        ) {
            let mut now = Instant::now();
            let (mut pacer, mut made) = (Pacer::new(rate, now), Vec::new());
            for (millis, has_new_owner) in steps {
                if has_new_owner {
                    pacer = Pacer::new(rate, now);
                }
                now += Duration::from_millis(millis);
                if let count @ 1.. = pacer.allowance(now) {
                    pacer.spend(count, now);
                    made.push((now, count));
                }
                let recent = made.iter().filter(|(at, _)| *at + Duration::from_secs(1) >= now);
                prop_assert!(recent.map(|(_, count)| count).sum::<usize>() as f64 <= (rate + 1.0).ceil());
            }
        }

        #[test]
        fn a_consumer_that_is_up_to_15_ms_late_gets_95_percent(rate in rates(), late in 1..15u64) {
            let mut now = Instant::now();
            let mut pacer = Pacer::new(rate, now);
            let (began, mut made) = (pacer.time_to_exceed(0).unwrap(), 0);
            for _ in 0..200 {
                now = pacer.time_to_exceed(0).unwrap().max(now) + Duration::from_millis(late);
                let count = pacer.allowance(now);
                prop_assert!(count > 0);
                pacer.spend(count, now);
                made += count;
            }
            prop_assert!(made as f64 >= 0.95 * rate * (now - began).as_secs_f64());
        }
    }
}
