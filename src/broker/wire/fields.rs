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

/// Every way in which an AMQP client may have typed `arguments`, since clients choose different widths for a number.
/// The broker tells bindings apart by these types. If there are too many ways, it gives those in which every number
/// has the same least width.
pub fn typed_variants(arguments: &Headers) -> Vec<FieldTable> {
    const MAX_VARIANTS: usize = 512;
    const WIDTHS: usize = 7;
    let choices: Vec<_> = arguments.iter().map(|(name, value)| (name.as_str(), widths(value))).collect();
    let mut all = vec![FieldTable::default()];
    for (name, widths) in &choices {
        let with = |table: &FieldTable, value: &AMQPValue| {
            let mut table = table.clone();
            table.insert((*name).into(), value.clone());
            table
        };
        all = all.iter().flat_map(|table| widths.iter().flatten().map(|value| with(table, value))).collect();
        if all.len() > MAX_VARIANTS {
            let at_least = |least: usize| {
                let narrowest = |widths: &[Option<AMQPValue>]| {
                    widths.iter().skip(least.min(widths.len() - 1)).flatten().next().cloned()
                };
                let fields = choices.iter().filter_map(|(name, widths)| Some(((*name).into(), narrowest(widths)?)));
                fields.collect::<BTreeMap<_, _>>().into()
            };
            return (0..WIDTHS).map(at_least).collect();
        }
    }
    all
}

/// The value in each type of its kind, from the narrowest. `None` where it does not fit. The last always fits.
fn widths(value: &Value) -> Vec<Option<AMQPValue>> {
    let narrower = match *value {
        Value::Int(int) => vec![
            int.try_into().ok().map(AMQPValue::ShortShortUInt),
            int.try_into().ok().map(AMQPValue::ShortShortInt),
            int.try_into().ok().map(AMQPValue::ShortUInt),
            int.try_into().ok().map(AMQPValue::ShortInt),
            int.try_into().ok().map(AMQPValue::LongUInt),
            int.try_into().ok().map(AMQPValue::LongInt),
        ],
        Value::Float(float) => vec![Some(AMQPValue::Float(float as f32))],
        _ => Vec::new(),
    };
    [narrower, vec![Some(field(value))]].concat()
}

pub fn headers(table: &BTreeMap<ShortString, AMQPValue>) -> Headers {
    table.iter().map(|(name, field)| (name.to_string(), value(field))).collect()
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
        AMQPValue::FieldTable(table) => Value::Table(headers(table.inner())),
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
        fn variants_have_the_same_numbers_and_include_the_usual_widths(ints in prop::collection::vec(any::<i16>(), 0..8)) {
            let named = || ints.iter().enumerate().map(|(index, int)| (index.to_string(), *int));
            let arguments: Headers = named().map(|(name, int)| (name, Value::Int(int.into()))).collect();
            let variants = typed_variants(&arguments);
            let as_32_bits: BTreeMap<_, _> = named().map(|(name, int)| (name.into(), AMQPValue::LongInt(int.into()))).collect();
            prop_assert!(variants.contains(&table(&arguments)) && variants.contains(&as_32_bits.into()));
            prop_assert!(variants.len() <= 512 && variants.iter().all(|variant| headers(variant.inner()) == arguments));
        }

        #[test]
        fn what_passes_the_check_can_be_encoded_and_survives(original in any_headers()) {
            let encoded = amq_protocol::types::generation::gen_field_table(&table(&original))(Vec::new().into());
            let checked = crate::message::check_table(&original).ok();
            prop_assert_eq!(encoded.ok().map(|it| it.write.len()), checked.map(|()| table_size(&map(&original))));
            prop_assert_eq!(headers(&map(&original)), original);
        }
    }
}
