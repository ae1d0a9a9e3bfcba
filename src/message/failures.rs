//! The failed attempts that a message carries with it, for whoever looks for it.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

/// The first is always kept, because it says since when the message has been failing.
const MOST_KEPT: usize = 8;
const MAX_REASON_BYTES: usize = 200;

/// It is its own stored form, in the journal and in a header.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, prost::Message, Serialize, Deserialize)]
pub struct FailedAttempt {
    /// Counting from 1.
    #[prost(uint32, tag = "1")]
    pub attempt: u32,
    /// In milliseconds since 1970.
    #[prost(int64, tag = "2")]
    at: i64,
    #[prost(string, tag = "3")]
    pub reason: String,
}

impl FailedAttempt {
    pub fn new(attempt: u32, at: Timestamp, reason: &str) -> Self {
        Self { attempt, at: at.as_millisecond(), reason: reason[..reason.floor_char_boundary(MAX_REASON_BYTES)].into() }
    }

    pub fn time(&self) -> Timestamp {
        Timestamp::from_millisecond(self.at).unwrap_or_default()
    }

    /// Returns `earlier` with this one at its end.
    pub fn after(self, mut earlier: Vec<Self>) -> Vec<Self> {
        if earlier.len() >= MOST_KEPT {
            earlier.remove(1);
        }
        earlier.push(self);
        earlier
    }

    /// Any AMQP publisher can write the header, so this applies the limits again.
    pub fn read_all(header: &str) -> Vec<Self> {
        let all: Vec<Self> = serde_json::from_str(header).unwrap_or_default();
        all.iter().fold(Vec::new(), |earlier, it| Self::new(it.attempt, it.time(), &it.reason).after(earlier))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn the_first_and_the_latest_are_kept_within_the_limits(reasons in prop::collection::vec("\\PC{0,150}", 1..20)) {
            let failed = |(reason, attempt): (&String, u32)| FailedAttempt { attempt, at: 7, reason: reason.clone() };
            let all: Vec<_> = reasons.iter().zip(1..).map(failed).collect();
            let kept = FailedAttempt::read_all(&serde_json::to_string(&all).unwrap());
            let expected = (1..=all.len()).filter(|attempt| *attempt == 1 || attempt + MOST_KEPT > all.len() + 1);
            prop_assert!(kept.iter().map(|it| it.attempt as usize).eq(expected));
            prop_assert!(kept.iter().all(|it| it.reason.len() <= MAX_REASON_BYTES));
            prop_assert_eq!(FailedAttempt::read_all(&serde_json::to_string(&kept).unwrap()), kept);
        }
    }
}
