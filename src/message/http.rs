//! A message's properties as HTTP headers, for a message that is the whole body of a request or an answer.

use std::fmt::Write;

use axum::http::{HeaderMap, HeaderValue};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

use super::{Properties, headers_to_json};

pub const BYTES: &str = "application/octet-stream";
const ESCAPED: &AsciiSet = &CONTROLS.add(b' ').add(b'%');

pub fn escaped(text: &str) -> String {
    utf8_percent_encode(text, ESCAPED).to_string()
}

/// The message's publisher chooses every value here, so each is made safe for a header.
pub fn http_headers(properties: &Properties) -> HeaderMap {
    let mut headers = HeaderMap::new();
    let mut set = |name: &'static str, value: &str| {
        if let Ok(value) = HeaderValue::from_bytes(value.as_bytes()) {
            headers.insert(name, value);
        }
    };
    set("content-type", BYTES);
    for (name, text) in [("content-type", &properties.content_type), ("content-encoding", &properties.content_encoding)]
    {
        text.iter().filter(|text| !text.is_empty()).for_each(|text| set(name, text));
    }
    for (name, text) in [
        ("consign-correlation-id", &properties.correlation_id),
        ("consign-message-id", &properties.message_id),
        ("consign-type", &properties.kind),
        ("consign-app-id", &properties.app_id),
    ] {
        text.iter().for_each(|text| set(name, &escaped(text)));
    }
    set("consign-headers", &ascii_json(&headers_to_json(&properties.headers).into()));
    headers
}

/// Many clients read a header as Latin-1.
fn ascii_json(value: &serde_json::Value) -> String {
    let mut text = String::new();
    for unit in value.to_string().encode_utf16() {
        match u8::try_from(unit) {
            Ok(byte @ ..0x7f) => text.push(byte.into()),
            _ => _ = write!(text, "\\u{unit:04x}"),
        }
    }
    text
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::message::{ShortText, any_headers};

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_replys_properties_read_back_from_the_http_headers(headers in any_headers(), text in "(?s).{1,40}") {
            let short = ShortText::new(&text).ok();
            let properties = Properties { headers, kind: short.clone(), content_type: short, ..Properties::default() };
            let written = http_headers(&properties);
            let json: serde_json::Map<_, _> = serde_json::from_str(written["consign-headers"].to_str().unwrap()).unwrap();
            prop_assert_eq!(json, headers_to_json(&properties.headers));
            let kind = percent_encoding::percent_decode_str(written["consign-type"].to_str().unwrap());
            prop_assert_eq!(kind.decode_utf8().unwrap(), text);
        }
    }
}
