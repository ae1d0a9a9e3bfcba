use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Properties, Value};
use crate::error::quoted;

/// Selects messages in the journal or among dead letters. A message must match every field that is set.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Filter {
    pub ids: Option<Ids>,
    pub message_id: Option<String>,
    pub correlation_id: Option<String>,
    pub idempotency_key: Option<String>,
    pub header: Option<String>,
    /// The value of `header`, as text.
    pub header_value: Option<String>,
    pub since: Option<Timestamp>,
    pub until: Option<Timestamp>,
}

/// The gateway's ids of some messages: sorted, and in lower case.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(from = "Vec<String>")]
pub struct Ids(Vec<String>);

impl From<Vec<String>> for Ids {
    fn from(given: Vec<String>) -> Self {
        let mut ids: Vec<_> = given.iter().map(|id| id.trim().to_lowercase()).collect();
        ids.sort_unstable();
        Self(ids)
    }
}

impl Ids {
    pub fn as_slice(&self) -> &[String] {
        &self.0
    }

    fn contains(&self, id: &str) -> bool {
        self.0.binary_search_by(|own| own.as_str().cmp(id)).is_ok()
    }
}

/// True if `wanted` is not set, or equals `found`.
pub fn passes(wanted: &Option<String>, found: Option<&str>) -> bool {
    wanted.is_none() || wanted.as_deref() == found
}

impl Filter {
    /// Describes the filter for the audit log. It omits the header's value, which may be sensitive.
    pub fn describe<const N: usize>(&self, more: [(&str, &Option<String>); N]) -> String {
        let own = [
            ("message_id", &self.message_id),
            ("correlation_id", &self.correlation_id),
            ("idempotency_key", &self.idempotency_key),
            ("header", &self.header),
        ];
        let texts = more.into_iter().chain(own).filter_map(|(name, text)| Some((name, text.as_ref()?)));
        let texts = texts
            .chain(self.ids.iter().flat_map(Ids::as_slice).map(|id| ("id", id)))
            .map(|(name, it)| format!("{name} {}", quoted(it)));
        let times = [("since", self.since), ("until", self.until)]
            .into_iter()
            .filter_map(|(name, at)| Some(format!("{name} {}", at?)));
        let parts: Vec<String> = texts.chain(times).collect();
        if parts.is_empty() { "all".into() } else { parts.join(", ") }
    }

    pub fn admits(&self, id: Option<&str>, properties: &Properties, at: Option<Timestamp>) -> bool {
        let has_header = |(name, wanted): (&String, &String)| match properties.headers.get(name) {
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
            && self.header.as_ref().zip(self.header_value.as_ref()).is_none_or(has_header)
            && self.since.is_none_or(|since| at.is_some_and(|at| since <= at))
            && self.until.is_none_or(|until| at.is_some_and(|at| at < until))
    }
}

/// Which names a list of queues or groups has.
#[derive(Clone, Serialize, Deserialize)]
pub struct NameFilter {
    prefix: String,
    /// In lower case.
    part: String,
}

impl NameFilter {
    pub fn new(prefix: String, contains: &str) -> Self {
        Self { prefix, part: contains.trim().to_lowercase() }
    }

    pub fn admits(&self, name: &str) -> bool {
        name.starts_with(&self.prefix) && (self.part.is_empty() || name.to_lowercase().contains(&self.part))
    }
}
