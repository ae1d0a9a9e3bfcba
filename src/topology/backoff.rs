use std::time::Duration;

use serde::{Deserialize, Deserializer, Serialize};

use crate::{
    message::duration::{self, HumanDuration},
    setting::{ConfigError, require},
};

/// Growing pauses between attempts.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Backoff {
    pub initial: Duration,
    pub multiplier: f64,
    pub max: Duration,
}

/// A backoff as it is written, where any key may be left out.
#[serde_with::skip_serializing_none]
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(inline)]
pub struct Partial {
    /// The first pause.
    pub initial: Option<HumanDuration>,
    /// Each pause is this many times the last.
    pub multiplier: Option<f64>,
    /// The longest pause.
    pub max: Option<HumanDuration>,
}

impl Partial {
    pub(super) fn or(self, other: Self) -> Self {
        Self {
            initial: self.initial.or(other.initial),
            multiplier: self.multiplier.or(other.multiplier),
            max: self.max.or(other.max),
        }
    }

    pub fn over(self, base: Backoff) -> Backoff {
        Backoff {
            initial: self.initial.map_or(base.initial, Duration::from),
            multiplier: self.multiplier.unwrap_or(base.multiplier),
            max: self.max.map_or(base.max, Duration::from),
        }
    }
}

pub fn for_publishing<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Backoff, D::Error> {
    Ok(Partial::deserialize(deserializer)?.over(Backoff::PUBLISHING))
}

impl Backoff {
    pub const PUBLISHING: Self =
        Self { initial: Duration::from_secs(1), multiplier: 2.0, max: Duration::from_secs(60) };
    pub const CONSUMING: Self = Self { max: Duration::from_secs(300), ..Self::PUBLISHING };

    /// The pause after the `failures`-th failed attempt, counting from 1.
    pub fn after(&self, failures: u32) -> Duration {
        let growth = self.multiplier.powf(failures.saturating_sub(1).into()).min(f64::MAX);
        Duration::try_from_secs_f64(self.initial.as_secs_f64() * growth).map_or(self.max, |pause| pause.min(self.max))
    }

    pub fn check(&self, key: &str) -> Result<(), ConfigError> {
        require(self.multiplier >= 1.0, format_args!("{key}.multiplier must be at least 1"))?;
        require(self.max <= duration::YEAR, format_args!("{key}.max must be at most 1 year"))?;
        let max = duration::show(self.max);
        require(self.initial <= self.max, format_args!("{key}.initial must not be above {key}.max, which is {max}"))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn the_default_doubles_up_to_its_cap() {
        let seconds = (1..=8).map(|failures| Backoff::PUBLISHING.after(failures).as_secs());
        assert_eq!(seconds.collect::<Vec<_>>(), [1, 2, 4, 8, 16, 32, 60, 60]);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn pauses_never_shrink_or_pass_the_cap(
            initial in 0..60u64,
            multiplier in 1.0..100.0f64,
            failures in prop_oneof![1..50u32, 1..u32::MAX],
        ) {
            let backoff = Backoff { initial: Duration::from_secs(initial), multiplier, ..Backoff::PUBLISHING };
            prop_assert!(backoff.initial <= backoff.after(failures));
            prop_assert!(backoff.after(failures) <= backoff.after(failures + 1));
            prop_assert!(backoff.after(failures + 1) <= backoff.max);
        }
    }
}
