//! Times as callers write them.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::error::quoted;

/// An RFC 3339 time. One without an offset is ambiguous, and is refused.
#[derive(Clone, Copy, Debug, Serialize, Deserialize, PartialEq)]
#[serde(try_from = "String")]
pub struct Rfc3339Time(pub Timestamp);

impl TryFrom<String> for Rfc3339Time {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.trim().parse().map(Self).map_err(|_| {
            let text = quoted(&text);
            format!("{text} is not a time with an offset, like \"2030-01-31T09:00:00Z\"; in a URL, write + as %2B")
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spellings_agree_and_ambiguous_ones_are_refused() {
        let parse = |text: &str| Rfc3339Time::try_from(text.to_owned()).map(|time| time.0.as_second());
        for text in
            ["1970-01-02T00:00:00Z", " 1970-01-02 00:00:00z", "1970-01-02t02:00+02:00", "1970-01-02T00:00:00.000-0000"]
        {
            assert_eq!(parse(text), Ok(86_400), "{text}");
        }
        for text in ["1970-01-02T00:00:00", "1970-01-02", "01/02/1970", "1970-01-02T02:00:00 02:00"] {
            assert!(parse(text).unwrap_err().contains("offset"), "{text}");
        }
    }
}
