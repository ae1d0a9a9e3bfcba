//! Small JSON can decode to a huge value. These helpers bound a batch's memory before it is validated.

use std::{fmt, marker::PhantomData};

use serde::{
    Deserialize, Deserializer, Serialize, Serializer,
    de::{IgnoredAny, SeqAccess, Visitor},
};

use crate::config::MAX_BATCH;

/// A list of which no more than [`MAX_BATCH`] are kept.
pub struct Capped<T> {
    pub items: Vec<T>,
    pub count: usize,
}

impl<T> Capped<T> {
    pub fn of(items: Vec<T>) -> Self {
        Self { count: items.len(), items }
    }
}

impl<T> Default for Capped<T> {
    fn default() -> Self {
        Self::of(Vec::new())
    }
}

impl<T: Serialize> Serialize for Capped<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.items.serialize(serializer)
    }
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Capped<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_seq(Items(PhantomData))
    }
}

struct Items<T>(PhantomData<T>);

impl<'de, T: Deserialize<'de>> Visitor<'de> for Items<T> {
    type Value = Capped<T>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a list")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Capped<T>, A::Error> {
        let mut items = Vec::new();
        while items.len() < MAX_BATCH {
            let Some(item) = list.next_element()? else { return Ok(Capped::of(items)) };
            items.push(item);
        }
        let mut count = items.len();
        while list.next_element::<IgnoredAny>()?.is_some() {
            count += 1;
        }
        Ok(Capped { items, count })
    }
}

/// How many lists and objects deep valid JSON goes.
pub fn depth(json: &str) -> usize {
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
