//! What one grant allows.

use std::fmt;

use crate::{
    config::{Grant, Right},
    error::quoted,
    message::is_reserved,
};

#[derive(Clone, Copy, Debug)]
pub enum Target<'a> {
    Queue(&'a str),
    Exchange(&'a str, Keys<'a>),
    /// The exchange's existence and settings, which no grant with a `routing_key` covers.
    WholeExchange(&'a str),
    Endpoint(&'a str),
    Schedule(&'a str),
}

/// The routing keys that an operation on an exchange reaches.
#[derive(Clone, Copy, Debug)]
pub enum Keys<'a> {
    None,
    One(&'a str),
    All,
}

impl fmt::Display for Target<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Queue(name) => write!(f, "queue {}", quoted(name)),
            Self::Exchange(name, Keys::None) => write!(f, "exchange {}", quoted(name)),
            Self::Exchange(name, Keys::One(key)) => write!(f, "exchange {} with the key {}", quoted(name), quoted(key)),
            Self::Exchange(name, Keys::All) => write!(f, "exchange {} with every key", quoted(name)),
            Self::WholeExchange(name) => write!(f, "exchange {} itself (a grant with no routing_key)", quoted(name)),
            Self::Endpoint(name) => write!(f, "endpoint {}", quoted(name)),
            Self::Schedule(name) => write!(f, "schedule {}", quoted(name)),
        }
    }
}

pub fn includes(grant: &Grant, right: Right) -> bool {
    let part_of_manage = matches!(right, Right::Inspect | Right::Bind);
    grant.allow.contains(&right) || (part_of_manage && grant.allow.contains(&Right::Manage))
}

/// The gateway's own queues hold every tenant's messages, so no pattern matches them.
pub fn allows(grant: &Grant, right: Right, broker: &str, target: Target) -> bool {
    let covers =
        |pattern: &Option<String>, name| !is_reserved(name) && pattern.as_ref().is_some_and(|it| matches(it, name));
    let on_target = match target {
        // A wildcard must not cover dead letters by accident: reading and removing them needs `inspect` and `manage`.
        Target::Queue(name) if name.ends_with(".dlq") && matches!(right, Right::Publish | Right::Consume) => {
            covers(&grant.queue, name) && grant.queue.as_ref().is_some_and(|pattern| pattern.ends_with(".dlq"))
        }
        Target::Queue(name) => covers(&grant.queue, name),
        Target::Exchange(name, keys) => {
            covers(&grant.exchange, name)
                && grant.routing_key.as_ref().is_none_or(|pattern| match keys {
                    Keys::None => true,
                    Keys::One(key) => matches(pattern, key),
                    Keys::All => pattern == "*",
                })
        }
        Target::WholeExchange(name) => covers(&grant.exchange, name) && grant.routing_key.is_none(),
        Target::Endpoint(name) => covers(&grant.endpoint, name),
        // A team's prefix for its queues names its schedules too.
        Target::Schedule(name) => covers(&grant.schedule, name) || covers(&grant.queue, name),
    };
    on_target && includes(grant, right) && (grant.endpoint.is_some() || matches(&grant.broker, broker))
}

/// `*` matches any run of characters, and nothing else is special.
pub fn matches(pattern: &str, text: &str) -> bool {
    let Some((start, rest)) = pattern.split_once('*') else { return pattern == text };
    let (middle, end) = rest.rsplit_once('*').unwrap_or(("", rest));
    let inner = text.strip_prefix(start).and_then(|text| text.strip_suffix(end));
    inner.and_then(|inner| middle.split('*').try_fold(inner, |left, part| Some(left.split_once(part)?.1))).is_some()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn by_definition(pattern: &[char], text: &[char]) -> bool {
        match pattern.split_first() {
            None => text.is_empty(),
            Some(('*', rest)) => (0..=text.len()).any(|skip| by_definition(rest, &text[skip..])),
            Some((first, rest)) => text.first() == Some(first) && by_definition(rest, &text[1..]),
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 3000, ..crate::seeded() })]

        #[test]
        fn a_pattern_matches_what_its_definition_says(pattern in "[aé.*]{0,6}", text in "[aé.*]{0,6}") {
            let chars = |text: &str| text.chars().collect::<Vec<_>>();
            prop_assert_eq!(matches(&pattern, &text), by_definition(&chars(&pattern), &chars(&text)));
        }
    }
}
