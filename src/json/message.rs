//! A message in JSON, as a batch or a schedule has it.

use std::borrow::Cow;

use base64::{
    Engine, alphabet,
    engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig},
};
use bytes::Bytes;
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{
    Map, Value as Json,
    value::{RawValue, to_raw_value},
};
use serde_with::skip_serializing_none;

use super::json_object;
use crate::{
    error::{Code, Error, Result, quoted},
    message::{
        Draft, ExchangeName, Headers, MessageOptions, QueueName, headers_from_json, headers_to_json,
        with_message_options,
    },
};

const MAX_HEADERS_JSON: usize = 1 << 20;
const MAX_JSON_DEPTH: usize = 128;

const BASE64: GeneralPurpose = GeneralPurpose::new(
    &alphabet::STANDARD,
    GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent),
);

/// How the bytes of a `body` are written in JSON.
#[derive(Clone, Copy, Deserialize, PartialEq, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase", try_from = "String")]
#[schemars(!try_from)]
pub enum BodyEncoding {
    Utf8,
    Base64,
}

impl TryFrom<String> for BodyEncoding {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        match name.trim().to_lowercase().as_str() {
            "utf8" | "utf-8" => Ok(Self::Utf8),
            "base64" => Ok(Self::Base64),
            _ => Err(format!("expected \"utf8\" or \"base64\", not {}", quoted(&name))),
        }
    }
}

pub fn body_view(body: &[u8], encoding: Option<BodyEncoding>) -> (Cow<'_, str>, BodyEncoding) {
    match str::from_utf8(body) {
        Ok(text) if encoding != Some(BodyEncoding::Base64) => (text.into(), BodyEncoding::Utf8),
        _ => (BASE64.encode(body).into(), BodyEncoding::Base64),
    }
}

with_message_options! {
    /// Give `queue` or `exchange`, and `body` or `json`.
    #[skip_serializing_none]
    #[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
    #[serde(deny_unknown_fields, expecting = "a message object")]
    pub struct BatchMessage {
        /// The queue to publish to.
        #[schemars(with = "Option<QueueName>")]
        pub queue: Option<String>,
        /// The exchange to publish to.
        #[schemars(with = "Option<ExchangeName>")]
        pub exchange: Option<String>,
        /// For an exchange only; empty by default.
        #[schemars(length(max = 255))]
        pub routing_key: Option<String>,
        /// The message's bytes, as `body_encoding` says.
        pub body: Option<String>,
        /// How `body` is written; `utf8` by default.
        pub body_encoding: Option<BodyEncoding>,
        /// Instead of `body`: any JSON value, even `null`, sent exactly as written.
        #[serde(default, deserialize_with = "even_null")]
        #[schemars(with = "Option<Json>")]
        pub json: Option<Box<RawValue>>,
        /// The body's media type. With `json` it is `application/json` by default.
        #[schemars(length(max = 255))]
        pub content_type: Option<String>,
        /// The body's encoding, such as `gzip`.
        #[schemars(length(max = 255))]
        pub content_encoding: Option<String>,
        /// Its own headers, which override the request's. Any JSON value keeps its type.
        // Parsed only once its size is known to be sane.
        #[schemars(with = "Option<Map<String, Json>>")]
        pub headers: Option<Box<RawValue>>,
        /// The same key again publishes nothing, and gives the first `id`. It has at most 255 bytes.
        pub idempotency_key: Option<String>,
    }
}

pub fn even_null<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Box<RawValue>>, D::Error> {
    Deserialize::deserialize(deserializer).map(Some)
}

impl BatchMessage {
    /// `shared` are the request's headers; the message's own take their place.
    pub fn into_draft(mut self, shared: &Headers) -> Result<Draft> {
        let options = self.take_options();
        let default_type = if self.json.is_some() { "application/json" } else { "" };
        let body: Bytes = match (self.body, self.json, self.body_encoding) {
            (Some(text), None, None | Some(BodyEncoding::Utf8)) => text.into(),
            (Some(mut text), None, Some(BodyEncoding::Base64)) => {
                // Many encoders break lines. Looking for that takes far less time than a `retain` that keeps everything.
                if text.bytes().fold(u8::MAX, u8::min) <= b' ' {
                    text.retain(|it| !it.is_ascii_whitespace());
                }
                BASE64.decode(text).map_err(|error| Error::invalid(format!("body: it is not base64: {error}")))?.into()
            }
            (None, Some(json), None) if depth(json.get()) > MAX_JSON_DEPTH => {
                return Err(Code::TooLarge
                    .with(format!("json: it is nested over {MAX_JSON_DEPTH} levels deep; send it as body")));
            }
            (None, Some(json), None) => String::from(Box::<str>::from(json)).into(),
            (None, Some(_), Some(_)) => return Err(Error::invalid("body_encoding: it applies to body, not to json")),
            (Some(_), Some(_), _) => return Err(Error::invalid("give body or json, not both")),
            (None, None, _) => return Err(Error::invalid("give body or json; an empty message has \"body\": \"\"")),
        };
        let mut headers = shared.clone();
        if let Some(own) = self.headers.as_deref().map(RawValue::get) {
            if own.len() > MAX_HEADERS_JSON {
                return Err(Code::TooLarge.with(format!(
                    "headers: they take {} bytes, far above limits.headers, which is at most 112 KiB",
                    own.len()
                )));
            }
            headers.extend(headers_from_json(json_object("headers", own.as_bytes())?).map_err(|it| it.at("headers"))?);
        }
        Ok(Draft {
            queue: self.queue.unwrap_or_default(),
            exchange: self.exchange.unwrap_or_default(),
            routing_key: self.routing_key.unwrap_or_default(),
            content_type: self.content_type.unwrap_or_else(|| default_type.into()),
            content_encoding: self.content_encoding.unwrap_or_default(),
            idempotency_key: self.idempotency_key,
            deduplication: None,
            invocation: None,
            options,
            headers,
            body,
        })
    }
}

impl From<&Draft> for BatchMessage {
    fn from(draft: &Draft) -> Self {
        let given = |text: &String| Some(text.clone()).filter(|text| !text.is_empty());
        let (body, encoding) = body_view(&draft.body, None);
        let MessageOptions {
            message_id,
            correlation_id,
            reply_to,
            kind,
            app_id,
            priority,
            group,
            ttl,
            delay,
            deliver_at,
        } = draft.options.clone();
        Self {
            queue: given(&draft.queue),
            exchange: given(&draft.exchange),
            routing_key: given(&draft.routing_key),
            body: Some(body.into()),
            body_encoding: Some(encoding).filter(|it| *it != BodyEncoding::Utf8),
            json: None,
            content_type: given(&draft.content_type),
            content_encoding: given(&draft.content_encoding),
            headers: to_raw_value(&headers_to_json(&draft.headers)).ok().filter(|_| !draft.headers.is_empty()),
            idempotency_key: draft.idempotency_key.clone(),
            message_id,
            correlation_id,
            reply_to,
            kind,
            app_id,
            priority,
            group,
            ttl,
            delay,
            deliver_at,
        }
    }
}

/// How many lists and objects deep valid JSON goes.
fn depth(json: &str) -> usize {
    let (mut depth, mut deepest, mut in_string, mut escaped) = (0_usize, 0, false, false);
    for byte in json.bytes() {
        match byte {
            _ if escaped => escaped = false,
            b'\\' => escaped = true,
            b'"' => in_string = !in_string,
            b'[' | b'{' if !in_string => (depth, deepest) = (depth + 1, deepest.max(depth + 1)),
            b']' | b'}' if !in_string => depth = depth.saturating_sub(1),
            _ => {}
        }
    }
    deepest
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn depth_counts_brackets_outside_strings(wrappers in prop::collection::vec((any::<bool>(), r#"[\[\]{}"\\a]{0,4}"#), 0..9)) {
            let wrap = |inner, (list, text): &(bool, String)| if *list { json!([text, inner]) } else { json!({text: inner}) };
            prop_assert_eq!(depth(&wrappers.iter().fold(json!(0), wrap).to_string()), wrappers.len());
        }
    }
}
