//! Typed header values, and their JSON form.

use std::collections::BTreeMap;

use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value as Json, json};
use serde_with::{base64::Base64, serde_as};

use crate::error::{Error, Result, quoted};

pub type Headers = BTreeMap<String, Value>;

/// Its serde form names each type, as a journal export needs. Callers see the plainer [`headers_to_json`].
#[serde_as]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Value {
    Null,
    Bool(bool),
    Int(i64),
    Float(f64),
    Text(String),
    Bytes(#[serde_as(as = "Base64")] Bytes),
    Time(Timestamp),
    List(Vec<Value>),
    Table(Headers),
}

impl Value {
    /// Its size in an AMQP field table, type tag included.
    fn size(&self) -> usize {
        1 + match self {
            Self::Null => 0,
            Self::Bool(_) => 1,
            Self::Int(_) | Self::Float(_) | Self::Time(_) => 8,
            Self::Text(text) => 4 + text.len(),
            Self::Bytes(bytes) => 4 + bytes.len(),
            Self::List(items) => 4 + items.iter().map(Self::size).sum::<usize>(),
            Self::Table(table) => table_size(table),
        }
    }

    fn from_json(json: Json) -> Result<Self> {
        Ok(match json {
            Json::Null => Self::Null,
            Json::Bool(flag) => Self::Bool(flag),
            Json::Number(number) => match (number.as_i64(), number.as_f64()) {
                (Some(int), _) => Self::Int(int),
                (None, Some(float)) if number.is_f64() => Self::Float(float),
                _ => {
                    return Err(Error::invalid(format!(
                        "{number} does not fit a signed 64-bit integer; send a string"
                    )));
                }
            },
            Json::String(text) => Self::Text(text),
            Json::Array(items) => Self::List(items.into_iter().map(Self::from_json).collect::<Result<_>>()?),
            Json::Object(fields) => match as_bytes(&fields) {
                Some(bytes) => Self::Bytes(bytes),
                None => Self::Table(headers_from_json(fields)?),
            },
        })
    }

    pub fn to_json(&self) -> Json {
        match self {
            Self::Null => Json::Null,
            Self::Bool(flag) => json!(flag),
            Self::Int(int) => json!(int),
            Self::Float(float) => json!(float),
            Self::Text(text) => json!(text),
            Self::Bytes(bytes) => json!({ "base64": BASE64_STANDARD.encode(bytes) }),
            Self::Time(time) => json!(time),
            Self::List(items) => items.iter().map(Self::to_json).collect(),
            Self::Table(table) => Json::Object(headers_to_json(table)),
        }
    }
}

/// Reads exactly what [`Value::to_json`] writes for bytes, so the object looks the same when it is pulled.
fn as_bytes(fields: &Map<String, Json>) -> Option<Bytes> {
    let text = fields.get("base64").filter(|_| fields.len() == 1)?.as_str()?;
    BASE64_STANDARD.decode(text).ok().map(Bytes::from)
}

/// The size of `table` as an AMQP field table.
pub fn table_size(table: &Headers) -> usize {
    4 + table.iter().map(|(name, value)| 1 + name.len() + value.size()).sum::<usize>()
}

/// Roughly what `table` takes in memory, where even a null has a size.
pub fn footprint(table: &Headers) -> usize {
    fn values(value: &Value) -> usize {
        1 + match value {
            Value::List(items) => items.iter().map(values).sum(),
            Value::Table(table) => table.values().map(values).sum(),
            _ => 0,
        }
    }
    table_size(table) + 128 * table.values().map(values).sum::<usize>()
}

pub fn headers_from_json(fields: Map<String, Json>) -> Result<Headers> {
    let convert = |(name, json): (String, Json)| match Value::from_json(json) {
        Ok(value) => Ok((name, value)),
        Err(error) => Err(error.at(quoted(&name))),
    };
    fields.into_iter().map(convert).collect()
}

pub fn headers_to_json(headers: &Headers) -> Map<String, Json> {
    headers.iter().map(|(name, value)| (name.clone(), value.to_json())).collect()
}

#[cfg(test)]
pub mod tests {
    use proptest::{collection, prelude::*};

    use super::*;

    fn json_leaf() -> BoxedStrategy<Value> {
        prop_oneof![
            Just(Value::Null),
            any::<bool>().prop_map(Value::Bool),
            any::<i64>().prop_map(Value::Int),
            prop::num::f64::NORMAL.prop_map(Value::Float),
            ".{0,12}".prop_map(Value::Text),
            any::<Vec<u8>>().prop_map(|bytes| Value::Bytes(bytes.into())),
        ]
        .boxed()
    }

    fn tables_of(leaf: BoxedStrategy<Value>) -> impl Strategy<Value = Headers> {
        let value = leaf.prop_recursive(3, 16, 4, |inner| {
            prop_oneof![
                collection::vec(inner.clone(), 0..4).prop_map(Value::List),
                collection::btree_map(".{0,6}", inner, 0..4).prop_map(Value::Table),
            ]
        });
        collection::btree_map("h.{0,6}", value, 0..5)
    }

    pub fn any_headers() -> impl Strategy<Value = Headers> {
        let leaf = prop_oneof![
            4 => json_leaf(),
            1 => any::<u32>().prop_map(|second| Value::Time(Timestamp::from_second(second.into()).unwrap())),
        ];
        tables_of(leaf.boxed())
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn json_types_survive_as_text(headers in tables_of(json_leaf())) {
            let text = serde_json::to_string(&headers_to_json(&headers)).unwrap();
            prop_assert_eq!(headers_from_json(serde_json::from_str(&text).unwrap()), Ok(headers));
        }
    }
}
