use std::collections::HashSet;

use jiff::Timestamp;

use super::{Properties, Value};

/// Selects messages in the journal or among dead letters. A message must match every field that is set.
#[derive(Debug, Default, PartialEq)]
pub struct Filter {
    pub ids: Option<HashSet<String>>,
    pub message_id: Option<String>,
    pub correlation_id: Option<String>,
    pub idempotency_key: Option<String>,
    /// A header's name, and its value as text.
    pub header: Option<(String, String)>,
    pub since: Option<Timestamp>,
    pub until: Option<Timestamp>,
}

/// True if `wanted` is not set, or equals `found`.
pub fn passes(wanted: &Option<String>, found: Option<&str>) -> bool {
    wanted.is_none() || wanted.as_deref() == found
}

impl Filter {
    pub fn admits(&self, id: Option<&str>, properties: &Properties, at: Option<Timestamp>) -> bool {
        let has_header = |(name, wanted): &(String, String)| match properties.headers.get(name) {
            Some(Value::Text(text)) => text == wanted,
            Some(Value::Int(int)) => wanted.parse() == Ok(*int),
            Some(Value::Float(float)) => wanted.parse() == Ok(*float),
            Some(Value::Bool(flag)) => wanted.parse() == Ok(*flag),
            _ => false,
        };
        self.ids.as_ref().is_none_or(|ids| id.is_some_and(|id| ids.contains(id)))
            && passes(&self.message_id, properties.message_id.as_deref())
            && passes(&self.correlation_id, properties.correlation_id.as_deref())
            && passes(&self.idempotency_key, properties.idempotency_key.as_deref())
            && self.header.as_ref().is_none_or(has_header)
            && self.since.is_none_or(|since| at.is_some_and(|at| since <= at))
            && self.until.is_none_or(|until| at.is_some_and(|at| at < until))
    }
}
