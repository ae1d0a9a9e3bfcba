//! Whether a binding routes a message, by the rules of AMQP's four exchange types.

use super::Binding;
use crate::message::{Headers, Value};

/// `kind` is `None` for an exchange whose type is not known. A plugin's type never matches.
pub fn matches(kind: Option<&str>, binding: &Binding, routing_key: &str, headers: Option<&Headers>) -> bool {
    match kind {
        Some("fanout") => true,
        Some("topic") => topic_matches(&binding.routing_key, routing_key),
        Some("headers") => headers.is_some_and(|headers| headers_match(&binding.arguments, headers)),
        // Equal keys match on a topic or fanout exchange too.
        Some("direct") | None => *binding.routing_key == *routing_key && binding.arguments.is_empty(),
        Some(_) => false,
    }
}

/// The type of an exchange that every vhost has.
pub fn built_in_kind(exchange: &str) -> Option<&'static str> {
    match exchange {
        "amq.direct" => Some("direct"),
        "amq.fanout" => Some("fanout"),
        "amq.topic" => Some("topic"),
        "amq.headers" | "amq.match" => Some("headers"),
        _ => None,
    }
}

/// Whether [`matches`] can tell what a binding routes. Without the exchange's type it compares keys, and so misses what a
/// pattern or a fanout exchange would route.
pub fn can_match(kind: Option<&str>) -> bool {
    kind.is_some_and(|kind| !kind.starts_with("x-"))
}

fn words(key: &str) -> Vec<&str> {
    if key.is_empty() { Vec::new() } else { key.split('.').collect() }
}

/// `*` stands for one word, and `#` for any number of them.
fn topic_matches(pattern: &str, key: &str) -> bool {
    let key = words(key);
    // Whether the pattern so far matches the first N words of the key, for each N.
    let mut matched: Vec<bool> = (0..=key.len()).map(|count| count == 0).collect();
    for part in words(pattern) {
        let next = |count: usize| match part {
            "#" => matched[..=count].contains(&true),
            _ => count > 0 && matched[count - 1] && (part == "*" || part == key[count - 1]),
        };
        matched = (0..=key.len()).map(next).collect();
    }
    matched[key.len()]
}

fn headers_match(arguments: &Headers, headers: &Headers) -> bool {
    let mode = if let Some(Value::Text(mode)) = arguments.get("x-match") { mode } else { "all" };
    let compared = |name: &str| name != "x-match" && (mode.ends_with("-with-x") || !name.starts_with("x-"));
    let mut results = arguments.iter().filter(|(name, _)| compared(name)).map(|(name, wanted)| {
        // An argument with no value asks only that the header is present.
        headers.get(name).is_some_and(|value| value == wanted || *wanted == Value::Null)
    });
    if mode.starts_with("any") { results.any(|equal| equal) } else { results.all(|equal| equal) }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn by_definition(pattern: &[&str], key: &[&str]) -> bool {
        match (pattern, key) {
            ([], key) => key.is_empty(),
            (["#", rest @ ..], key) => (0..=key.len()).any(|skipped| by_definition(rest, &key[skipped..])),
            ([part, rest @ ..], [word, more @ ..]) => (*part == "*" || part == word) && by_definition(rest, more),
            (_, []) => false,
        }
    }

    #[test]
    fn a_headers_binding_needs_all_or_any_of_its_arguments() {
        let table = |json| crate::message::headers_from_json(serde_json::from_str(json).unwrap()).unwrap();
        for (arguments, expected) in [
            (r#"{"a": 1, "b": "x"}"#, true),
            (r#"{"a": 1, "b": "y"}"#, false),
            (r#"{"a": 1, "b": "y", "x-match": "any"}"#, true),
            (r#"{"a": null, "x-other": 1}"#, true),
            (r#"{"a": 1, "x-other": 1, "x-match": "all-with-x"}"#, false),
        ] {
            assert_eq!(headers_match(&table(arguments), &table(r#"{"a": 1, "b": "x"}"#)), expected, "{arguments}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_topic_pattern_matches_as_amqp_defines_it(pattern in r"([ab*#](\.[ab*#]){0,4})?", key in r"([ab](\.[ab]?){0,4})?") {
            prop_assert_eq!(topic_matches(&pattern, &key), by_definition(&words(&pattern), &words(&key)));
        }
    }
}
