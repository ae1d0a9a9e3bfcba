//! Reading JSON that a caller sent, with errors that name their cause.

mod message;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

pub use message::{BatchMessage, BodyEncoding, body_view, even_null};

use crate::{
    error::{Error, Result},
    message::{Headers, headers_from_json},
};

pub fn json_object<T: DeserializeOwned>(what: &str, text: &[u8]) -> Result<T> {
    // serde would also fill a struct from an array, by position.
    if !text.trim_ascii_start().starts_with(b"{") {
        return Err(Error::invalid(format!("{what}: expected a JSON object, which starts with {{")));
    }
    let mut json = serde_json::Deserializer::from_slice(text);
    let value = serde_path_to_error::deserialize(&mut json).map_err(|error| {
        let (mut explained, cause) = (explain(what, &error), error.inner());
        // The field's name says where a wrong value is, and the place in the text only helps with broken syntax.
        let place = format!(" at line {} column {}", cause.line(), cause.column());
        if cause.is_data() && explained.detail.ends_with(&place) {
            explained.detail.truncate(explained.detail.len() - place.len());
        }
        explained
    })?;
    json.end().map_err(|error| Error::invalid(format!("{what}: {error}")))?;
    Ok(value)
}

pub fn explain<E: std::fmt::Display>(what: &str, error: &serde_path_to_error::Error<E>) -> Error {
    let mut detail = match error.path().iter().next() {
        Some(serde_path_to_error::Segment::Unknown) | None => format!("{what}: {}", error.inner()),
        Some(_) => format!("{what}: {}: {}", error.path(), error.inner()),
    };
    if let Some((start, expected)) =
        detail.rsplit_once(", expected ").filter(|(start, _)| start.contains("invalid type: "))
    {
        detail = format!("{start}, expected {}", in_plain_words(expected));
    }
    // serde quotes the offending value, which may be megabytes long.
    if detail.len() > 600 {
        detail.replace_range(detail.floor_char_boundary(300)..detail.floor_char_boundary(detail.len() - 200), "…");
    }
    Error::invalid(detail)
}

/// serde names what it expects by Rust's types.
fn in_plain_words(expected: &str) -> &str {
    match expected.split(" at line ").next().unwrap_or_default() {
        "f64" => "a number",
        "a sequence" => "an array",
        "a boolean" => "true or false",
        name if name == "a map" || name.starts_with("struct ") => "an object",
        name => name,
    }
}

/// The `arguments` of a queue, an exchange or a binding.
pub fn arguments(json: Option<Map<String, Value>>) -> Result<Headers> {
    headers_from_json(json.unwrap_or_default()).map_err(|error| error.at("arguments"))
}
