use std::{fmt, str::FromStr};

use jiff::Timestamp;
use serde_with::{DeserializeFromStr, SerializeDisplay};
use uuid::{Builder, Uuid};

use crate::error::{Error, quoted};

/// A UUIDv7. Ids from one journal ascend, so they are also its keys and its order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, DeserializeFromStr, SerializeDisplay)]
pub struct MessageId(u128);

/// The random bits below the UUID's variant field.
const COUNTER_MASK: u128 = (1 << 62) - 1;

impl MessageId {
    pub const MIN: Self = Self(0);
    pub const MAX: Self = Self(u128::MAX);

    pub fn new(now: Timestamp) -> Self {
        Self::MIN.next(now, rand::random())
    }

    /// An id greater than this one, even if the clock has gone back.
    #[must_use]
    pub fn next(self, now: Timestamp, random: [u8; 10]) -> Self {
        let at = |millis: u64| Builder::from_unix_timestamp_millis(millis, &random).into_uuid().as_u128();
        let now_millis = u64::try_from(now.as_millisecond()).unwrap_or_default();
        let own_millis = (self.0 >> 80) as u64;
        // A random step keeps a neighbour's id from being guessed.
        let step = (at(0) & u128::from(u32::MAX)) + 1;
        if now_millis > own_millis {
            Self(at(now_millis))
        } else if self != Self::MIN && (self.0 & COUNTER_MASK) + step <= COUNTER_MASK {
            Self(self.0 + step)
        } else {
            Self(at(own_millis + 1))
        }
    }

    /// When it was made, to the millisecond.
    pub fn time(self) -> Timestamp {
        Timestamp::from_millisecond((self.0 >> 80) as i64).unwrap_or(Timestamp::MAX)
    }

    pub fn to_bytes(self) -> [u8; 16] {
        self.0.to_be_bytes()
    }

    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        Some(Self(u128::from_be_bytes(bytes.try_into().ok()?)))
    }
}

impl From<u128> for MessageId {
    fn from(number: u128) -> Self {
        Self(number)
    }
}

impl From<MessageId> for u128 {
    fn from(id: MessageId) -> Self {
        id.0
    }
}

impl fmt::Display for MessageId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Uuid::from_u128(self.0).fmt(f)
    }
}

impl FromStr for MessageId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let cause =
            |_| Error::invalid(format!("{} is not a message id; give the `id` that a publish returned", quoted(text)));
        Uuid::try_parse(text.trim()).map(|uuid| Self(uuid.as_u128())).map_err(cause)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn ids_ascend_and_stay_v7_through_clock_steps(
            steps in prop::collection::vec((-3..3i64, prop_oneof![any::<[u8; 10]>(), Just([255; 10])]), 1..200),
        ) {
            let mut last = MessageId::MIN;
            for (millis, random) in steps {
                let id = last.next(Timestamp::from_millisecond(millis).unwrap(), random);
                prop_assert!(id > last);
                let uuid = Uuid::parse_str(&id.to_string()).unwrap();
                prop_assert_eq!((uuid.get_version_num(), uuid.get_variant()), (7, uuid::Variant::RFC4122));
                prop_assert_eq!(format!(" {id}\r\n").to_uppercase().parse(), Ok(id));
                last = id;
            }
        }
    }
}
