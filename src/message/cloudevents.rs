//! The attributes of a binary-mode CloudEvent, between HTTP request headers and message headers.

use percent_encoding::percent_decode_str;
use serde::Deserialize;

use super::http::escaped;
use crate::error::{Error, Result};

/// How the HTTP binding starts the name of an attribute's header.
const HTTP_PREFIX: &str = "ce-";

/// How the name of an attribute's header starts in the broker.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq)]
pub enum AttributePrefix {
    /// The request's headers are kept as they are.
    #[default]
    #[serde(rename = "ce-")]
    Http,
    /// The AMQP binding's preferred form.
    #[serde(rename = "cloudEvents_")]
    AmqpUnderscore,
    /// The AMQP binding's only form up to its version 1.0.2.
    #[serde(rename = "cloudEvents:")]
    AmqpColon,
}

/// The attribute that an HTTP header carries, if any. The header's name must be in lower case.
pub fn attribute_of(header: &str) -> Option<&str> {
    header.strip_prefix(HTTP_PREFIX)
}

impl AttributePrefix {
    /// The HTTP header for a message header, if that is an attribute.
    pub fn http_header(self, name: &str, value: &str) -> Option<(String, String)> {
        let value = if self == Self::Http { value.into() } else { escaped(value).replace('"', "%22") };
        Some((format!("{HTTP_PREFIX}{}", name.strip_prefix(self.text())?), value))
    }

    fn text(self) -> &'static str {
        match self {
            Self::Http => HTTP_PREFIX,
            Self::AmqpUnderscore => "cloudEvents_",
            Self::AmqpColon => "cloudEvents:",
        }
    }

    /// The name and value of the message header, for an attribute's value as it was in an HTTP header.
    pub fn message_header(self, attribute: &str, value: &str) -> Result<(String, String)> {
        let value = if self == Self::Http { value.into() } else { decode(value)? };
        Ok((format!("{}{attribute}", self.text()), value))
    }
}

/// Undoes the HTTP binding's encoding, which a reader of the AMQP binding would take for part of the value.
fn decode(value: &str) -> Result<String> {
    let unquoted = unquote(value);
    let decoded = percent_decode_str(unquoted.as_deref().unwrap_or(value)).decode_utf8();
    decoded.map(String::from).map_err(|_| Error::invalid("the value is not UTF-8 once its % escapes are decoded"))
}

/// The content of an HTTP quoted string. `None` unless the whole value is one.
fn unquote(value: &str) -> Option<String> {
    let (mut chars, mut content) = (value.strip_prefix('"')?.chars(), String::new());
    loop {
        match chars.next()? {
            '"' => return chars.next().is_none().then_some(content),
            '\\' => content.push(chars.next()?),
            other => content.push(other),
        }
    }
}

#[cfg(test)]
mod tests {
    use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_value_that_a_sender_did_not_encode_is_kept() {
        for value in ["100%", "a+b c", r#"say "hi""#, r#""a" or "b""#, r#""open"#, r#""open\"#, "注文"] {
            assert_eq!(decode(value).unwrap(), value);
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn an_encoded_value_is_decoded_exactly_once(value in r#"([a%"\\ é📦]|%41){0,12}"#) {
            let percent_encoded = utf8_percent_encode(&value, NON_ALPHANUMERIC).to_string();
            let quoted = format!("\"{}\"", value.replace('%', "%25").replace('\\', "\\\\").replace('"', "\\\""));
            prop_assert_eq!(&decode(&percent_encoded).unwrap(), &value);
            prop_assert_eq!(decode(&quoted).unwrap(), value);
        }
    }
}
