//! Decodes the route and properties of a message that lapin refuses, in a form that can be reversed.
//!
//! A short string that is not UTF-8 is percent-encoded, and cut to 255 bytes. The header [`ORIGINAL_BYTES`] maps each such
//! text to the bytes that it replaces. A table or array that is nested too deeply becomes a byte array of its encoding.

use std::collections::BTreeMap;

use amq_protocol::types::parsing::parse_value;
use bytes::Buf;
use lapin::{
    BasicProperties,
    types::{AMQPValue, MAX_FIELD_NESTING, ShortString},
};
use percent_encoding::{AsciiSet, CONTROLS, percent_encode};

use crate::message::ShortText;

/// Consumers see this header, and copies keep it.
const ORIGINAL_BYTES: &str = "x-original-bytes";
const ESCAPED: &AsciiSet = &CONTROLS.add(b'%');

type Table = BTreeMap<ShortString, AMQPValue>;

/// The texts that stand for other bytes in one message.
#[derive(Default)]
pub struct Escapes(Table);

impl Escapes {
    /// A short string that lapin can write. lapin reads a NUL in a short string, but does not write one.
    pub fn writable(&mut self, text: &str) -> ShortString {
        if text.contains('\0') { self.escape(text.as_bytes()) } else { text.into() }
    }

    /// A header value in which lapin can write every name.
    pub fn writable_value(&mut self, value: &AMQPValue) -> AMQPValue {
        match value {
            AMQPValue::FieldArray(items) => {
                let items: Vec<_> = items.into_iter().map(|item| self.writable_value(item)).collect();
                AMQPValue::FieldArray(items.into())
            }
            AMQPValue::FieldTable(table) => AMQPValue::FieldTable(self.writable_table(table.into_iter()).into()),
            other => other.clone(),
        }
    }

    pub fn writable_table<'a>(&mut self, fields: impl Iterator<Item = (&'a ShortString, &'a AMQPValue)>) -> Table {
        fields.map(|(name, value)| (self.writable(name.as_str()), self.writable_value(value))).collect()
    }

    /// Adds the original bytes to `headers`, if any text was escaped.
    pub fn record_in(mut self, headers: &mut Table) {
        if self.0.is_empty() {
            return;
        }
        if let Some(AMQPValue::FieldTable(earlier)) = headers.get(ORIGINAL_BYTES) {
            self.0.extend(earlier.inner().clone());
        }
        headers.insert(ORIGINAL_BYTES.into(), AMQPValue::FieldTable(self.0.into()));
    }

    fn escape(&mut self, bytes: &[u8]) -> ShortString {
        let mut text = percent_encode(bytes, ESCAPED).to_string();
        text.truncate(ShortText::MAX_BYTES);
        self.0.insert(text.as_str().into(), AMQPValue::ByteArray(bytes.into()));
        text.into()
    }

    fn short_string(&mut self, input: &mut &[u8]) -> Option<ShortString> {
        let bytes = short_bytes(input)?;
        Some(str::from_utf8(bytes).map_or_else(|_| self.escape(bytes), ShortString::from))
    }

    fn table(&mut self, mut input: &[u8], depth: usize) -> Option<Table> {
        let mut table = Table::new();
        while !input.is_empty() {
            table.insert(self.short_string(&mut input)?, self.value(&mut input, depth + 1)?);
        }
        Some(table)
    }

    fn value(&mut self, input: &mut &[u8], depth: usize) -> Option<AMQPValue> {
        let whole = *input;
        let kind = input.try_get_u8().ok()?;
        if !matches!(kind, b'A' | b'F') {
            let (rest, value) = parse_value(whole).ok()?;
            *input = rest;
            return Some(value);
        }
        let mut content = long_bytes(input)?;
        if depth >= MAX_FIELD_NESTING {
            return Some(AMQPValue::ByteArray(whole[..whole.len() - input.len()].into()));
        }
        if kind == b'F' {
            return Some(AMQPValue::FieldTable(self.table(content, depth)?.into()));
        }
        let mut items = Vec::new();
        while !content.is_empty() {
            items.push(self.value(&mut content, depth + 1)?);
        }
        Some(AMQPValue::FieldArray(items.into()))
    }

    /// Each property is present if its bit in the flags is set, from the highest bit down.
    fn properties(&mut self, mut input: &[u8]) -> Option<BasicProperties> {
        let (input, mut all) = (&mut input, BasicProperties::default());
        let flags = input.try_get_u16().ok()?;
        for bit in (2..16).rev().filter(|bit| flags & (1 << bit) != 0) {
            all = match bit {
                15 => all.with_content_type(self.short_string(input)?),
                14 => all.with_content_encoding(self.short_string(input)?),
                13 => all.with_headers(self.table(long_bytes(input)?, 0)?.into()),
                12 => all.with_delivery_mode(input.try_get_u8().ok()?),
                11 => all.with_priority(input.try_get_u8().ok()?),
                10 => all.with_correlation_id(self.short_string(input)?),
                9 => all.with_reply_to(self.short_string(input)?),
                8 => all.with_expiration(self.short_string(input)?),
                7 => all.with_message_id(self.short_string(input)?),
                6 => all.with_timestamp(input.try_get_u64().ok()?),
                5 => all.with_type(self.short_string(input)?),
                4 => all.with_user_id(self.short_string(input)?),
                3 => all.with_app_id(self.short_string(input)?),
                _ => all.with_cluster_id(self.short_string(input)?),
            };
        }
        Some(all)
    }
}

/// Reads an exchange, a routing key and properties. Properties that are not AMQP at all are kept whole, under the name
/// `properties` in [`ORIGINAL_BYTES`].
pub(super) fn decode(mut input: &[u8]) -> (ShortString, ShortString, BasicProperties) {
    let mut escapes = Escapes::default();
    let [exchange, routing_key] = [(); 2].map(|()| escapes.short_string(&mut input).unwrap_or_default());
    let mut properties = escapes.properties(input).unwrap_or_else(|| {
        escapes.0.insert("properties".into(), AMQPValue::ByteArray(input.into()));
        BasicProperties::default()
    });
    if !escapes.0.is_empty() {
        let mut headers = properties.headers().as_ref().map(|table| table.inner().clone()).unwrap_or_default();
        escapes.record_in(&mut headers);
        properties = properties.with_headers(headers.into());
    }
    (exchange, routing_key, properties)
}

/// Takes bytes that follow an 8-bit length.
pub(super) fn short_bytes<'a>(input: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = input.try_get_u8().ok()?;
    input.split_off(..usize::from(length))
}

/// Takes bytes that follow a 32-bit length.
pub(super) fn long_bytes<'a>(input: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = input.try_get_u32().ok()?;
    input.split_off(..length as usize)
}

#[cfg(test)]
mod tests {
    use amq_protocol::protocol::basic::{gen_properties, parse_properties};
    use proptest::{collection::vec, prelude::*};

    use super::*;
    use crate::{broker::wire::fields, message::any_headers};

    fn encode(properties: &BasicProperties) -> Option<Vec<u8>> {
        gen_properties(properties)(Vec::new().into()).ok().map(|context| context.write)
    }

    #[test]
    fn nesting_of_any_depth_can_be_read_and_written_again() {
        for depth in [MAX_FIELD_NESTING - 1, MAX_FIELD_NESTING, 20_000] {
            let mut value: Vec<u8> = (0..depth)
                .rev()
                .flat_map(|inner| [&b"A"[..], &(5 * inner as u32 + 1).to_be_bytes()].concat())
                .collect();
            value.push(b'V');
            let input = [&[0, 0, 0x20, 0][..], &(value.len() as u32 + 2).to_be_bytes(), b"\x01n", &value].concat();
            let (_, _, properties) = decode(&input);
            let written = encode(&properties).unwrap();
            assert!(parse_properties(&written[..]).is_ok());
            assert!(written.ends_with(&value[5 * (MAX_FIELD_NESTING - 1)..]), "at depth {depth}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn it_agrees_with_lapin_on_what_lapin_can_read(headers in any_headers(), texts in vec("[a-zé]{0,9}", 10)) {
            let text = |index: usize| ShortString::from(texts[index].as_str());
            let properties = BasicProperties::default()
                .with_content_type(text(0)).with_content_encoding(text(1)).with_correlation_id(text(2))
                .with_reply_to(text(3)).with_expiration(text(4)).with_message_id(text(5)).with_type(text(6))
                .with_user_id(text(7)).with_app_id(text(8)).with_cluster_id(text(9))
                .with_delivery_mode(2).with_priority(9).with_timestamp(7).with_headers(fields::table(&headers));
            if let Some(written) = encode(&properties) {
                let input = [&b"\x01e\x01k"[..], &written].concat();
                prop_assert_eq!(decode(&input), ("e".into(), "k".into(), parse_properties(&written[..]).unwrap().1));
            }
        }

        #[test]
        fn the_bytes_of_an_escaped_text_are_in_a_header(bytes in vec(any::<u8>(), 0..255)) {
            let input = [&[0, 0, 0x04, 0, bytes.len() as u8 + 1, 0xff][..], &bytes].concat();
            let (_, _, properties) = decode(&input);
            let originals = properties.headers().as_ref().unwrap().inner()[ORIGINAL_BYTES].as_field_table().unwrap();
            let original = &originals.inner()[properties.correlation_id().as_ref().unwrap()];
            prop_assert_eq!(original.as_byte_array().unwrap().as_slice(), &input[5..]);
            prop_assert!(encode(&properties).is_some());
        }

        #[test]
        fn what_is_not_amqp_is_kept_whole(bytes in vec(any::<u8>(), 0..30)) {
            // A table that claims more bytes than there are.
            let input = [&[0, 0, 0x20, 0, 0xff][..], &bytes].concat();
            let (_, _, properties) = decode(&input);
            let originals = properties.headers().as_ref().unwrap().inner()[ORIGINAL_BYTES].as_field_table().unwrap();
            prop_assert_eq!(originals.inner()["properties"].as_byte_array().unwrap().as_slice(), &input[2..]);
        }
    }
}
