//! A message's body and attributes, to and from their SQS forms.
//!
//! An attribute is a header of the nearest type. What that cannot say, such as a label in its data type, goes into one
//! more header, [`EXTRAS`], so that an SQS consumer gets back exactly what was sent.

use std::{
    borrow::Cow,
    collections::{BTreeMap, BTreeSet},
    ops::Bound,
};

use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use md5::{Digest, Md5};
use serde::{Deserialize, Serialize};
use serde_with::{base64::Base64, serde_as, skip_serializing_none};

use super::{Fault, Kind, Result};
use crate::{
    error::quoted,
    message::{Headers, Value},
};

/// A table with the `types` of attributes, and with system attributes under their own names.
pub const EXTRAS: &str = "x-sqs";
const TYPES: &str = "types";
/// On a body that is not text in XML's range. Its value is `base64`.
const BODY_ENCODING: &str = "Consign.BodyEncoding";
const MAX_ATTRIBUTES: usize = 10;

pub type Attributes = BTreeMap<String, Attribute>;

#[serde_as]
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Attribute {
    data_type: String,
    pub string_value: Option<String>,
    #[serde_as(as = "Option<Base64>")]
    binary_value: Option<Bytes>,
}

/// The attributes that a receive asks for. The caller chooses how many there are, and how many headers a message has. So a
/// header is looked up, and not compared with each.
#[derive(Default)]
pub struct Wanted {
    names: BTreeSet<String>,
    /// None of them starts with another.
    prefixes: BTreeSet<String>,
}

impl Wanted {
    /// Each pattern is a name, `PREFIX.*`, `All` or `*`.
    pub fn new(patterns: Vec<String>) -> Self {
        let prefixes: BTreeSet<&str> = patterns
            .iter()
            .filter_map(
                |pattern| if pattern == "All" || pattern == "*" { Some("") } else { pattern.strip_suffix(".*") },
            )
            .collect();
        let mut wanted = Self::default();
        for prefix in prefixes {
            if !wanted.has_prefix_of(prefix) {
                wanted.prefixes.insert(prefix.into());
            }
        }
        Self { names: patterns.into_iter().collect(), ..wanted }
    }

    fn contains(&self, name: &str) -> bool {
        self.names.contains(name) || self.has_prefix_of(name)
    }

    /// Whatever sorts between a prefix of `name` and `name` starts with that prefix. So only the nearest can match.
    fn has_prefix_of(&self, name: &str) -> bool {
        let nearest = self.prefixes.range::<str, _>((Bound::Unbounded, Bound::Included(name))).next_back();
        nearest.is_some_and(|prefix| name.starts_with(prefix))
    }
}

pub fn md5(bytes: &[u8]) -> String {
    format!("{:032x}", u128::from_be_bytes(Md5::digest(bytes).into()))
}

/// `None` if there are none.
pub fn md5_of_attributes(attributes: &Attributes) -> Option<String> {
    let mut bytes = Vec::new();
    let with_length = |part: &[u8]| [&(part.len() as u32).to_be_bytes(), part].concat();
    for (name, attribute) in attributes {
        bytes.extend([name, &attribute.data_type].into_iter().flat_map(|text| with_length(text.as_bytes())));
        bytes.push(if attribute.is_binary() { 2 } else { 1 });
        bytes.extend(with_length(attribute.value()));
    }
    (!attributes.is_empty()).then(|| md5(&bytes))
}

/// What the attributes add to the size of a message.
pub fn size_of_attributes(attributes: &Attributes) -> usize {
    attributes.iter().map(|(name, it)| name.len() + it.data_type.len() + it.value().len()).sum()
}

fn is_xml_text(text: &str) -> bool {
    let has_controls = text.bytes().any(|byte| byte < b' ' && !b"\t\n\r".contains(&byte));
    !has_controls && (text.is_ascii() || !text.contains(['\u{fffe}', '\u{ffff}']))
}

fn check_xml_text(kind: Kind, what: &str, text: &str) -> Result<()> {
    let cause =
        || format!("{what} has a character that SQS does not allow. Those are U+FFFE, U+FFFF and most controls.");
    if is_xml_text(text) { Ok(()) } else { Err(kind.with(cause())) }
}

fn invalid(cause: String) -> Fault {
    Kind::InvalidParameterValue.with(cause)
}

impl Attribute {
    fn text(data_type: &str, value: String) -> Self {
        Self { data_type: data_type.into(), string_value: Some(value), binary_value: None }
    }

    fn base_type(&self) -> &str {
        self.data_type.split('.').next().unwrap_or_default()
    }

    fn is_binary(&self) -> bool {
        self.base_type() == "Binary"
    }

    fn value(&self) -> &[u8] {
        if self.is_binary() { self.binary_value.as_deref() } else { self.string_value.as_deref().map(str::as_bytes) }
            .unwrap_or_default()
    }

    /// `None` for a null, which SQS cannot say.
    fn of(value: &Value) -> Option<Self> {
        Some(match value {
            Value::Null => return None,
            Value::Text(text) => Self::text("String", text.clone()),
            Value::Int(int) => Self::text("Number", int.to_string()),
            Value::Float(float) => Self::text("Number", float.to_string()),
            Value::Bytes(bytes) => {
                Self { data_type: "Binary".into(), string_value: None, binary_value: Some(bytes.clone()) }
            }
            Value::Bool(flag) => Self::text("String.boolean", flag.to_string()),
            Value::Time(time) => Self::text("String.timestamp", time.to_string()),
            Value::List(_) | Value::Table(_) => Self::text("String.json", value.to_json().to_string()),
        })
    }

    /// A number that would not read back as it was written stays text.
    fn to_header(&self, name: &str) -> Result<Value> {
        let (shown, text) = (quoted(name).replace('"', "'"), self.string_value.as_deref().unwrap_or_default());
        let is_name = name.chars().all(|it| it.is_alphanumeric() || "_-.".contains(it));
        if !is_name || name.is_empty() {
            return Err(invalid(format!(
                "The message attribute name {shown} is invalid. Attribute name can contain letters, digits, underscore (_), \
                 hyphen (-), and period (.) characters."
            )));
        }
        if name == EXTRAS {
            return Err(invalid(format!("The message attribute name {shown} is the gateway's own.")));
        }
        if !["String", "Number", "Binary"].contains(&self.base_type()) || self.data_type.len() > 256 {
            return Err(invalid(format!(
                "The message attribute {shown} has an invalid message attribute type, the set of supported type prefixes \
                 is Binary, Number, and String."
            )));
        }
        if self.value().is_empty() {
            return Err(invalid(format!(
                "The message attribute {shown} must have a value of type {}.",
                self.base_type()
            )));
        }
        check_xml_text(Kind::InvalidParameterValue, &format!("The message attribute {shown}"), text)?;
        Ok(match (self.base_type(), text.parse::<i64>(), text.parse::<f64>().ok().filter(|it| !it.is_nan())) {
            ("Binary", ..) => Value::Bytes(self.binary_value.clone().unwrap_or_default()),
            ("Number", Ok(int), _) if int.to_string() == text => Value::Int(int),
            ("Number", _, Some(float)) if float.is_finite() && float.to_string() == text => Value::Float(float),
            ("Number", _, None) => return Err(invalid(format!("The message attribute {shown} is not a number."))),
            _ => Value::Text(text.into()),
        })
    }
}

fn is_body_encoding(name: &str, attribute: &Attribute) -> bool {
    name == BODY_ENCODING && attribute.value() == b"base64"
}

/// `system` are the system attributes that have no other place.
pub fn to_message(body: String, attributes: &Attributes, mut system: Headers) -> Result<(Bytes, Headers)> {
    let count = attributes.iter().filter(|(name, attribute)| !is_body_encoding(name, attribute)).count();
    if count > MAX_ATTRIBUTES {
        return Err(invalid(format!("A message has at most {MAX_ATTRIBUTES} attributes, and this has {count}.")));
    }
    check_xml_text(Kind::InvalidMessageContents, "The message body", &body)?;
    let (mut body, mut headers, mut types) = (Bytes::from(body), Headers::new(), Headers::new());
    for (name, attribute) in attributes {
        if is_body_encoding(name, attribute) {
            let decoded = BASE64_STANDARD.decode(&body);
            body = decoded.map_err(|_| invalid(format!("The body is not base64, as {BODY_ENCODING} says.")))?.into();
            continue;
        }
        let value = attribute.to_header(name)?;
        if Attribute::of(&value).is_none_or(|plain| plain.data_type != attribute.data_type) {
            types.insert(name.clone(), Value::Text(attribute.data_type.clone()));
        }
        headers.insert(name.clone(), value);
    }
    system.extend((!types.is_empty()).then(|| (TYPES.into(), Value::Table(types))));
    headers.extend((!system.is_empty()).then(|| (EXTRAS.into(), Value::Table(system))));
    Ok((body, headers))
}

fn extras(headers: &Headers) -> Option<&Headers> {
    if let Value::Table(extras) = headers.get(EXTRAS)? { Some(extras) } else { None }
}

/// A system attribute that was sent with the message.
pub fn system_attribute<'a>(headers: &'a Headers, name: &str) -> Option<&'a str> {
    if let Value::Text(text) = extras(headers)?.get(name)? { Some(text) } else { None }
}

/// The body as text, and the attributes that `wanted` names. One that says how the body is encoded is always among them.
pub fn from_message<'a>(body: &'a [u8], headers: &Headers, wanted: &Wanted) -> (Cow<'a, str>, Attributes) {
    let is_wanted = |name: &str| name != EXTRAS && wanted.contains(name);
    let types = extras(headers).and_then(|extras| extras.get(TYPES));
    let attribute = |(name, value): (&String, &Value)| {
        let mut attribute = Attribute::of(value)?;
        // Any publisher can write this header, so it cannot make text of bytes.
        if let Some(Value::Table(types)) = types
            && let Some(Value::Text(data_type)) = types.get(name)
            && data_type.starts_with("Binary") == attribute.is_binary()
        {
            attribute.data_type.clone_from(data_type);
        }
        Some((name.clone(), attribute))
    };
    let mut attributes: Attributes = headers.iter().filter(|(name, _)| is_wanted(name)).filter_map(attribute).collect();
    match str::from_utf8(body).ok().filter(|text| is_xml_text(text)) {
        Some(text) => (text.into(), attributes),
        None => {
            attributes.insert(BODY_ENCODING.into(), Attribute::text("String", "base64".into()));
            (BASE64_STANDARD.encode(body).into(), attributes)
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn the_digests_of_attributes_are_those_of_sqs() {
        let digest = |pairs: &[(&str, &str)]| {
            md5_of_attributes(
                &pairs.iter().map(|(name, it)| (name.to_string(), Attribute::text("String", it.to_string()))).collect(),
            )
        };
        assert_eq!(digest(&[("MyAttribute", "foobar")]).unwrap(), "adb59cd4678ea5a855436b949cd07ab6");
        let three = [("General", "Kenobi"), ("Hello", "There"), ("Help.Me", "Me")];
        assert_eq!(digest(&three).unwrap(), "4c360f3fdafd970e05fae2f149d997f5");
    }

    fn any_attribute() -> impl Strategy<Value = Attribute> {
        let binary = |(data_type, bytes): (String, Vec<u8>)| Attribute {
            data_type,
            string_value: None,
            binary_value: Some(bytes.into()),
        };
        prop_oneof![
            ("String(\\.[a-z]{1,4})?", "[ -~é]{1,9}").prop_map(|(kind, text)| Attribute::text(&kind, text)),
            ("Number(\\.int)?", "[-+]?[0-9]{1,25}(\\.[0-9]{1,3})?(e1)?")
                .prop_map(|(kind, text)| Attribute::text(&kind, text)),
            ("Binary(\\.gif)?", prop::collection::vec(any::<u8>(), 1..9)).prop_map(binary),
        ]
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn attributes_come_back_exactly(attributes in prop::collection::btree_map("[a-w._-]{1,6}", any_attribute(), 0..10)) {
            let (body, headers) = to_message("x".into(), &attributes, Headers::new()).unwrap();
            prop_assert_eq!(from_message(&body, &headers, &Wanted::new(vec!["All".into()])), ("x".into(), attributes));
        }

        #[test]
        fn a_name_is_wanted_if_any_pattern_matches_it(
            patterns in prop::collection::vec(prop_oneof![30 => "[ab.]{1,3}(\\.\\*)?", 1 => "All|\\*|\\.\\*"], 0..8),
            name in "[ab.]{1,4}",
        ) {
            let matches = |pattern: &String| {
                [&name, "All", "*"].contains(&pattern.as_str())
                    || pattern.strip_suffix(".*").is_some_and(|prefix| name.starts_with(prefix))
            };
            prop_assert_eq!(Wanted::new(patterns.clone()).contains(&name), patterns.iter().any(matches));
        }

        #[test]
        fn any_body_comes_as_text_that_can_be_sent_again(body in any::<Vec<u8>>()) {
            let (text, attributes) = from_message(&body, &Headers::new(), &Wanted::default());
            prop_assert_eq!(to_message(text.into(), &attributes, Headers::new()).unwrap(), (body.clone().into(), Headers::new()));
        }
    }
}
