//! A count as people and their JSON libraries write it: `8`, `8.0` or `"8"`.

use std::fmt;

use serde::{
    Deserialize, Deserializer, Serialize,
    de::{Error, Visitor},
};

use crate::error::quoted;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, schemars::JsonSchema)]
#[serde(transparent)]
#[schemars(inline)]
pub struct WholeNumber(pub u32);

/// For a field's `deserialize_with`.
pub fn optional<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<u32>, D::Error> {
    Ok(Option::<WholeNumber>::deserialize(deserializer)?.map(|number| number.0))
}

struct Reader;

fn refusal<E: Error>(given: impl fmt::Display) -> E {
    E::custom(format_args!("expected a whole number, not {given}"))
}

/// The field has its own range, which is not known here.
fn in_range<E: Error>(number: i128) -> Result<WholeNumber, E> {
    let size = if number < 0 { "negative" } else { "too large" };
    number.try_into().map(WholeNumber).map_err(|_| refusal(format_args!("{number}, which is {size}")))
}

impl Visitor<'_> for Reader {
    type Value = WholeNumber;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a whole number")
    }

    fn visit_u64<E: Error>(self, number: u64) -> Result<WholeNumber, E> {
        in_range(number.into())
    }

    fn visit_i64<E: Error>(self, number: i64) -> Result<WholeNumber, E> {
        in_range(number.into())
    }

    fn visit_f64<E: Error>(self, number: f64) -> Result<WholeNumber, E> {
        let whole = Some(number as i128).filter(|whole| *whole as f64 == number);
        in_range(whole.ok_or_else(|| refusal(format_args!("{number:?}")))?)
    }

    /// Only one 0 may follow the point, because `1.000` may mean a thousand.
    fn visit_str<E: Error>(self, text: &str) -> Result<WholeNumber, E> {
        let digits = text.trim().strip_suffix(".0").unwrap_or(text.trim());
        in_range(digits.parse().map_err(|_| refusal(quoted(text)))?)
    }
}

impl<'de> Deserialize<'de> for WholeNumber {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Reader)
    }
}

impl std::str::FromStr for WholeNumber {
    type Err = serde::de::value::Error;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        Reader.visit_str(text)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn only_a_whole_number_in_range_is_read_in_each_spelling(number: u32, fraction in 1..10u8) {
            let read = |json: String| serde_json::from_str::<WholeNumber>(&json).map_err(|error| error.to_string());
            for json in [format!("{number}"), format!("{number}.0"), format!("\" {number}.0 \""), format!("\"{number}\"")] {
                prop_assert_eq!(read(json), Ok(WholeNumber(number)));
            }
            let (negative, large) = (-1 - i64::from(number), u64::from(number) + (1 << 32));
            for json in [format!("{number}.{fraction}"), format!("{negative}"), format!("{large}.0"), format!("\"{number}.000\"")] {
                prop_assert!(read(json).unwrap_err().contains("expected a whole number"));
            }
        }
    }
}
