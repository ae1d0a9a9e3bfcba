use std::time::Instant;

/// A token bucket that holds a second's worth. A batch larger than that goes into debt instead of never fitting.
pub struct Bucket {
    pub rate: f64,
    level: f64,
    at: Instant,
}

impl Bucket {
    pub fn new(rate: f64, now: Instant) -> Self {
        Self { rate, level: rate.max(1.0), at: now }
    }

    /// The error is the seconds to wait.
    pub fn spend(&mut self, cost: f64, now: Instant) -> Result<(), f64> {
        self.level =
            (self.level + now.saturating_duration_since(self.at).as_secs_f64() * self.rate).min(self.rate.max(1.0));
        self.at = self.at.max(now);
        if self.level < 1.0 {
            return Err((1.0 - self.level) / self.rate);
        }
        self.level -= cost;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn the_rate_holds_and_waiting_as_told_is_enough(rate in 0.1..50.0, steps in prop::collection::vec((1..100u32, 0..500u64), 1..60)) {
            let start = Instant::now();
            let (mut bucket, mut now, mut spent) = (Bucket::new(rate, start), start, 0.0);
            for (cost, millis) in steps {
                now += Duration::from_millis(millis);
                if let Err(wait) = bucket.spend(cost.into(), now) {
                    now += Duration::from_secs_f64(wait + 0.001);
                    prop_assert_eq!(bucket.spend(cost.into(), now), Ok(()));
                }
                prop_assert!(spent <= rate.max(1.0) + rate * (now - start).as_secs_f64());
                spent += f64::from(cost);
            }
        }
    }
}
