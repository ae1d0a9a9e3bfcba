//! A time as the journal stores it.

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::message::later;

/// A time to the millisecond.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, prost::Message, Serialize, Deserialize)]
#[serde(from = "Timestamp", into = "Timestamp")]
pub struct Time {
    #[prost(int64, tag = "1")]
    millis: i64,
}

impl From<Timestamp> for Time {
    fn from(time: Timestamp) -> Self {
        Self { millis: time.as_millisecond() }
    }
}

impl From<Time> for Timestamp {
    fn from(time: Time) -> Self {
        Self::from_millisecond(time.millis).unwrap_or(Self::MAX)
    }
}

impl Time {
    #[cfg(test)]
    pub const EPOCH: Self = Self { millis: 0 };

    pub fn get(self) -> Timestamp {
        self.into()
    }

    #[must_use]
    pub fn plus(self, duration: Duration) -> Self {
        later(self.get(), duration).into()
    }

    /// Bytes that sort as the times do.
    pub(super) fn to_bytes(self) -> [u8; 8] {
        self.millis.max(0).to_be_bytes()
    }

    pub(super) fn from_bytes(bytes: [u8; 8]) -> Self {
        Self { millis: i64::from_be_bytes(bytes) }
    }
}
