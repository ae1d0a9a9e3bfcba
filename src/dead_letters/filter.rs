//! Which dead letters a request is about.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::{DeadLetter, Position};
use crate::{
    error::{Error, Result},
    message::{Filter, Value, passes},
};

const MAX_TEXT_BYTES: usize = 1024;
const MAX_WORDS: usize = 16;
/// A number of three digits after one of these tells one fault from another, and not one message from another.
const BEFORE_A_STATUS: [&str; 6] = ["status", "http", "code", "error", "returned", "answered"];

/// A letter must pass all that is set.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct DeadFilter {
    pub filter: Filter,
    cause: Option<String>,
    /// A whole reason, or its [`pattern`].
    reason: Option<String>,
    words: Option<Words>,
    pub positions: Option<BTreeSet<Position>>,
}

/// Words that must all occur somewhere in a letter, in any order and any letter case.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "Vec<String>")]
pub struct Words(Vec<String>);

impl TryFrom<Vec<String>> for Words {
    type Error = Error;

    fn try_from(words: Vec<String>) -> Result<Self> {
        match words.len() {
            0 => Err(Error::invalid("it is empty")),
            1..=MAX_WORDS => Ok(Self(words)),
            _ => Err(too_many_words()),
        }
    }
}

fn too_many_words() -> Error {
    Error::invalid(format!("give at most {MAX_WORDS} words, in {MAX_TEXT_BYTES} bytes"))
}

impl Words {
    pub fn new(text: &str) -> Result<Self> {
        if text.len() > MAX_TEXT_BYTES {
            return Err(too_many_words());
        }
        text.split_whitespace().map(str::to_lowercase).collect::<Vec<_>>().try_into()
    }

    /// It looks in the ids that a publisher gave to the message `id`.
    pub fn occur_in_ids<'a>(&self, id: &str, ids: impl Iterator<Item = &'a str>) -> bool {
        let ids: Vec<String> = ids.filter(|other| *other != id).map(str::to_lowercase).collect();
        self.0.iter().all(|word| ids.iter().any(|id| id.contains(word)))
    }

    /// It looks in the body, the reason, the ids and the headers' values.
    pub fn occur_in(&self, DeadLetter { message, death, .. }: &DeadLetter) -> bool {
        let headers = message
            .properties
            .headers
            .iter()
            .filter(|(name, _)| !name.contains("-death") && !name.starts_with("trace"));
        let headers = headers.filter_map(|(_, value)| match value {
            Value::Text(text) => Some(text.to_lowercase()),
            Value::Int(int) => Some(int.to_string()),
            _ => None,
        });
        let body = String::from_utf8_lossy(&message.body);
        // Generated ids have digits that would match an order number by chance. The gateway's counts only as a whole.
        let ids = message.properties.ids().filter(|id| message.id.as_deref() != Some(id));
        let texts = [&*body, &death.reason].into_iter().chain(ids);
        let texts: Vec<String> = texts.map(str::to_lowercase).chain(headers).collect();
        self.0.iter().all(|word| message.id.as_ref() == Some(word) || texts.iter().any(|text| text.contains(word)))
    }
}

/// A reason with `*` for each word that has a digit, so that the letters of one fault have the same pattern.
pub fn pattern(reason: &str) -> String {
    let (mut pattern, mut before) = (String::new(), "");
    let is_in_word = |character: char| character.is_alphanumeric() || matches!(character, '-' | '_');
    for piece in reason.split_inclusive(|character| !is_in_word(character)) {
        let word = piece.trim_end_matches(|character| !is_in_word(character));
        let is_status = word.len() == 3 && BEFORE_A_STATUS.iter().any(|it| it.eq_ignore_ascii_case(before));
        pattern += if word.contains(|it: char| it.is_ascii_digit()) && !is_status { "*" } else { word };
        pattern += &piece[word.len()..];
        before = if word.is_empty() { before } else { word };
    }
    pattern
}

impl DeadFilter {
    /// Reads the parts as a caller gave them.
    pub fn new(
        filter: Filter,
        cause: Option<String>,
        reason: Option<String>,
        text: Option<String>,
        positions: Option<Vec<String>>,
    ) -> Result<Self> {
        let positions = positions.map(|all| all.iter().map(|it| it.parse()).collect::<Result<_>>());
        Ok(Self {
            filter,
            cause: cause.map(|cause| cause.trim().to_lowercase()),
            reason,
            words: text.as_deref().map(Words::new).transpose().map_err(|error| error.at("text"))?,
            positions: positions.transpose().map_err(|error| error.at("positions"))?,
        })
    }

    pub fn admits_all(&self) -> bool {
        *self == Self::default()
    }

    /// For the audit log. A text may be part of a body, so this only says that there was one.
    pub fn describe(&self) -> String {
        let text = self.words.as_ref().map(|_| "…".into());
        let positions =
            self.positions.as_ref().map(|all| all.iter().map(Position::to_string).collect::<Vec<_>>().join(" "));
        self.filter.describe([
            ("cause", &self.cause),
            ("reason", &self.reason),
            ("text", &text),
            ("positions", &positions),
        ])
    }

    pub(super) fn admits(&self, letter @ DeadLetter { message, death, position, .. }: &DeadLetter) -> bool {
        let is_reason = |wanted: &String| *wanted == death.reason || *wanted == pattern(&death.reason);
        passes(&self.cause, Some(&death.cause))
            && self.positions.as_ref().is_none_or(|positions| positions.contains(position))
            && self.filter.admits(message.id.as_deref(), &message.properties, death.time())
            && self.reason.as_ref().is_none_or(is_reason)
            && self.words.as_ref().is_none_or(|words| words.occur_in(letter))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_pattern_hides_what_differs_between_messages_and_keeps_a_status() {
        assert_eq!(pattern("order A-4711: card declined (try 2)"), "order *: card declined (try *)");
        assert_eq!(pattern("HTTP 503 for order 503"), "HTTP 503 for order *");
        assert_eq!(pattern("status: 404"), "status: 404");
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn only_words_with_digits_change(text in "[^0-9]{0,30}", one in "[a-f0-9-]{3,8}[0-9]", other in "[0-9]{4,9}") {
            prop_assert_eq!(&pattern(&text), &text);
            prop_assert_eq!(pattern(&format!("{text} {one}.")), pattern(&format!("{text} {other}.")));
        }
    }
}
