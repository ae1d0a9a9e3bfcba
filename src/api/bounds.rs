//! Small JSON can decode to a huge value. This bounds a batch's memory before it is validated.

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
