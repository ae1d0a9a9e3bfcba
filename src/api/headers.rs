//! Reading a request's headers.

use axum::http::{HeaderMap, HeaderValue};

/// A request has few headers, and lacks most of those that are looked for. Comparing names is then cheaper
/// than the map's own look-up, which parses and hashes the name.
pub fn values<'a>(headers: &'a HeaderMap, name: &str) -> impl Iterator<Item = &'a HeaderValue> {
    headers.iter().filter(move |(given, _)| given.as_str().eq_ignore_ascii_case(name)).map(|(_, value)| value)
}

pub fn is_grpc(headers: &HeaderMap) -> bool {
    headers.get("content-type").is_some_and(|kind| kind.as_bytes().starts_with(b"application/grpc"))
}
