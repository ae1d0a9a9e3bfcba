//! Header values to and from AMQP field types.

use std::collections::BTreeMap;

use bytes::Bytes;
use jiff::Timestamp;
use lapin::types::{AMQPValue, FieldTable, ShortString};

use crate::message::{Headers, Value};

pub fn table(headers: &Headers) -> FieldTable {
    map(headers).into()
}

/// Names must have been checked to fit a short string.
pub fn map(headers: &Headers) -> BTreeMap<ShortString, AMQPValue> {
    headers.iter().map(|(name, value)| (name.as_str().into(), field(value))).collect()
}

/// An upper bound on its size on the wire.
pub fn table_size(table: &BTreeMap<ShortString, AMQPValue>) -> usize {
    4 + table.iter().map(|(name, field)| 1 + name.len() + size(field)).sum::<usize>()
}

/// lapin reads a NUL in a short string but will not write one, so a copy has a space in its place.
pub fn sendable(text: &str) -> ShortString {
    text.replace('\0', " ").into()
}

pub fn sendable_field(field: &AMQPValue) -> AMQPValue {
    match field {
        AMQPValue::FieldArray(items) => {
            AMQPValue::FieldArray(items.into_iter().map(sendable_field).collect::<Vec<_>>().into())
        }
        AMQPValue::FieldTable(table) => {
            let fields = table.into_iter().map(|(name, field)| (sendable(name.as_str()), sendable_field(field)));
            AMQPValue::FieldTable(fields.collect::<BTreeMap<_, _>>().into())
        }
        other => other.clone(),
    }
}

fn size(field: &AMQPValue) -> usize {
    1 + match field {
        AMQPValue::Void => 0,
        AMQPValue::Boolean(_) => 1,
        AMQPValue::ShortString(string) => 4 + string.len(),
        AMQPValue::LongString(string) => 4 + string.len(),
        AMQPValue::ByteArray(bytes) => 4 + bytes.len(),
        AMQPValue::FieldArray(items) => 4 + items.into_iter().map(size).sum::<usize>(),
        AMQPValue::FieldTable(table) => table_size(table.inner()),
        _ => 8,
    }
}

pub fn text(text: &str) -> AMQPValue {
    AMQPValue::LongString(text.into())
}

fn field(value: &Value) -> AMQPValue {
    match value {
        Value::Null => AMQPValue::Void,
        Value::Bool(flag) => AMQPValue::Boolean(*flag),
        Value::Int(int) => AMQPValue::LongLongInt(*int),
        Value::Float(float) => AMQPValue::Double(*float),
        Value::Text(string) => text(string),
        Value::Bytes(bytes) => AMQPValue::ByteArray(bytes.as_ref().into()),
        Value::Time(time) => AMQPValue::Timestamp(time.as_second().unsigned_abs()),
        Value::List(items) => AMQPValue::FieldArray(items.iter().map(field).collect::<Vec<_>>().into()),
        Value::Table(headers) => AMQPValue::FieldTable(table(headers)),
    }
}

fn headers(table: &FieldTable) -> Headers {
    table.into_iter().map(|(name, field)| (name.to_string(), value(field))).collect()
}

pub fn time(seconds: u64) -> Option<Timestamp> {
    Timestamp::from_second(seconds.try_into().ok()?).ok()
}

pub fn value(field: &AMQPValue) -> Value {
    match field {
        AMQPValue::Void => Value::Null,
        AMQPValue::Boolean(flag) => Value::Bool(*flag),
        AMQPValue::ShortShortInt(int) => Value::Int((*int).into()),
        AMQPValue::ShortShortUInt(int) => Value::Int((*int).into()),
        AMQPValue::ShortInt(int) => Value::Int((*int).into()),
        AMQPValue::ShortUInt(int) => Value::Int((*int).into()),
        AMQPValue::LongInt(int) => Value::Int((*int).into()),
        AMQPValue::LongUInt(int) => Value::Int((*int).into()),
        AMQPValue::LongLongInt(int) => Value::Int(*int),
        AMQPValue::Float(float) => Value::Float((*float).into()),
        AMQPValue::Double(float) => Value::Float(*float),
        AMQPValue::DecimalValue(decimal) => Value::Text(decimal_text(decimal.value, decimal.scale.into())),
        AMQPValue::ShortString(string) => Value::Text(string.to_string()),
        AMQPValue::LongString(string) => match str::from_utf8(string.as_bytes()) {
            Ok(text) => Value::Text(text.into()),
            Err(_) => Value::Bytes(Bytes::copy_from_slice(string.as_bytes())),
        },
        AMQPValue::ByteArray(bytes) => Value::Bytes(Bytes::copy_from_slice(bytes.as_slice())),
        // Some clients write milliseconds, which lie past any date.
        AMQPValue::Timestamp(seconds) => time(*seconds).map_or(Value::Int(seconds.cast_signed()), Value::Time),
        AMQPValue::FieldArray(items) => Value::List(items.into_iter().map(value).collect()),
        AMQPValue::FieldTable(table) => Value::Table(headers(table)),
    }
}

/// Text, because a float would change an amount of money. Clients write the digits as a signed number.
fn decimal_text(digits: u32, scale: usize) -> String {
    let signed = digits.cast_signed();
    let mut text = format!("{:0width$}", signed.unsigned_abs(), width = scale + 1);
    if scale > 0 {
        text.insert(text.len() - scale, '.');
    }
    if signed < 0 { format!("-{text}") } else { text }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::message::any_headers;

    #[test]
    fn decimals_keep_their_digits() {
        let texts =
            [(1250, 2), (5, 3), (7, 0), ((-1999i32).cast_unsigned(), 2)].map(|(n, scale)| decimal_text(n, scale));
        assert_eq!(texts, ["12.50", "0.005", "7", "-19.99"]);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn what_passes_the_check_can_be_encoded_and_survives(original in any_headers()) {
            let encoded = amq_protocol::types::generation::gen_field_table(&table(&original))(Vec::new().into());
            let checked = crate::message::check_table(&original).ok();
            prop_assert_eq!(encoded.ok().map(|it| it.write.len()), checked.map(|()| table_size(&map(&original))));
            prop_assert_eq!(headers(&table(&original)), original);
        }
    }
}
