//! Which dead letters a request is about.

use std::collections::HashSet;

use super::{DeadLetter, Position, Snapshot};
use crate::{
    error::{Error, Result},
    message::{Filter, QueueName, Value, passes},
};

const MAX_TEXT_BYTES: usize = 1024;
const MAX_WORDS: usize = 16;
/// A number of three digits after one of these tells one fault from another, and not one message from another.
const BEFORE_A_STATUS: [&str; 6] = ["status", "http", "code", "error", "returned", "answered"];

#[derive(Default)]
pub struct DeadFilter {
    pub filter: Filter,
    pub cause: Option<String>,
    /// A whole reason, or its [`pattern`].
    pub reason: Option<String>,
    pub words: Option<Words>,
    pub positions: Option<HashSet<Position>>,
    /// Only the letters in this dead-letter queue are removed.
    pub kept_in: Option<QueueName>,
    /// Only the letters that this listing counted are removed.
    pub listed: Option<Box<Listed>>,
}

/// An earlier listing.
pub struct Listed {
    pub filter: DeadFilter,
    pub snapshot: Snapshot,
}

impl Listed {
    pub(super) fn may_include(&self, letter: &DeadLetter) -> bool {
        !letter.is_unseen && self.filter.admits(letter)
    }
}

/// Words that must all occur somewhere in a letter, in any order and any letter case.
#[derive(Clone)]
pub struct Words(Vec<String>);

impl Words {
    pub fn new(text: &str) -> Result<Self> {
        let words: Vec<String> = text.split_whitespace().take(MAX_WORDS + 1).map(str::to_lowercase).collect();
        match words.len() {
            0 => Err(Error::invalid("it is empty")),
            count if count > MAX_WORDS || text.len() > MAX_TEXT_BYTES => {
                Err(Error::invalid(format!("give at most {MAX_WORDS} words, in {MAX_TEXT_BYTES} bytes")))
            }
            _ => Ok(Self(words)),
        }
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
    pub(super) fn admits_all(&self) -> bool {
        let Self { filter, cause, reason, words, positions, listed, kept_in: _ } = self;
        *filter == Filter::default()
            && cause.is_none()
            && reason.is_none()
            && words.is_none()
            && positions.is_none()
            && listed.is_none()
    }

    pub(super) fn admits(&self, letter @ DeadLetter { message, death, position, .. }: &DeadLetter) -> bool {
        let is_reason = |wanted: &String| *wanted == death.reason || *wanted == pattern(&death.reason);
        passes(&self.cause, Some(&death.cause))
            && self.positions.as_ref().is_none_or(|positions| positions.contains(position))
            && self.filter.admits(message.id.as_deref(), &message.properties, death.time())
            && self.reason.as_ref().is_none_or(is_reason)
            && self.words.as_ref().is_none_or(|words| words.occur_in(letter))
            && self.listed.as_ref().is_none_or(|listed| listed.may_include(letter))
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
