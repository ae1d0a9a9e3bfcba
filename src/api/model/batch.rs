//! The body of a publish of many messages.

use base64::{
    Engine, alphabet,
    engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig},
};
use bytes::Bytes;
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Map, Value as Json, value::RawValue};
use serde_with::skip_serializing_none;

use super::content::BodyEncoding;
use crate::{
    api::{
        bounds::{Capped, depth},
        json::json_object,
    },
    error::{Code, Error, Result},
    message::{
        Draft, ExchangeName, Headers, QueueName, duration::HumanDuration, headers_from_json, with_message_options,
    },
};

const MAX_HEADERS_JSON: usize = 1 << 20;
const MAX_JSON_DEPTH: usize = 128;

const BASE64: GeneralPurpose = GeneralPurpose::new(
    &alphabet::STANDARD,
    GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent),
);

#[skip_serializing_none]
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "PublishRequest")]
pub struct Batch {
    /// Up to `limits.batch` of them.
    #[schemars(with = "Vec<BatchMessage>", length(min = 1))]
    pub messages: Capped<BatchMessage>,
    /// The same as the query parameter. If both are given, they must agree.
    pub timeout: Option<HumanDuration>,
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

pub(super) fn even_null<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Box<RawValue>>, D::Error> {
    Deserialize::deserialize(deserializer).map(Some)
}

impl Batch {
    pub fn of(messages: Vec<BatchMessage>) -> Self {
        Self { messages: Capped::of(messages), timeout: None }
    }
}

impl BatchMessage {
    /// `shared` are the request's headers; the message's own take their place.
    pub fn into_draft(mut self, shared: &Headers) -> Result<Draft> {
        let options = self.take_options();
        let default_type = if self.json.is_some() { "application/json" } else { "" };
        let body: Bytes = match (self.body, self.json, self.body_encoding) {
            (Some(text), None, None | Some(BodyEncoding::Utf8)) => text.into(),
            (Some(mut text), None, Some(BodyEncoding::Base64)) => {
                // Many encoders break lines.
                text.retain(|it| !it.is_ascii_whitespace());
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
