//! Rendezvous hashing. Replicas of every release must agree on it.

use ring::digest::{SHA256, digest};

use crate::message::{
    Message,
    group::{self, Bucket},
};

/// What decides which replica takes a message.
#[derive(Clone, Copy)]
pub enum Placement<'a> {
    Group(Bucket),
    /// An idempotency key, and the token that it belongs to.
    Key {
        owner: &'a str,
        key: &'a str,
    },
}

impl<'a> Placement<'a> {
    /// `None` for a message that any replica may take.
    pub fn of(message @ Message { properties, .. }: &'a Message) -> Option<Self> {
        let group = properties.group.as_deref().map(|group| Self::Group(group::bucket(group)));
        group.or_else(|| Some(Self::Key { owner: message.key_owner(), key: properties.idempotency_key.as_deref()? }))
    }

    pub fn score(self, node: &str) -> u64 {
        match self {
            Self::Group(bucket) => score(node, "", &format!("group {bucket}")),
            Self::Key { owner, key } => score(node, owner, key),
        }
    }
}

/// The node with the highest score owns the key, and the next are its fallbacks. `owner` is the key's token.
fn score(node: &str, owner: &str, key: &str) -> u64 {
    // None of the three can contain a NUL, so the joined text is unambiguous.
    let hash = digest(&SHA256, [node, owner, key].join("\0").as_bytes());
    u64::from_be_bytes(*hash.as_ref().first_chunk().expect("SHA-256 has 32 bytes"))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn the_score_never_changes() {
        assert_eq!(score("a", "billing", "order-17"), 0xa346bbfba5b732b5);
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 20, ..crate::seeded() })]

        #[test]
        fn keys_spread_evenly(nodes in prop::collection::btree_set("[a-z0-9-]{1,9}", 3), stem in ".{0,9}") {
            let key_owner = |n| nodes.iter().max_by_key(|node| score(node, "", &format!("{stem}{n}")));
            for node in &nodes {
                prop_assert!((400..600).contains(&(0..1500).filter(|n| key_owner(*n) == Some(node)).count()));
            }
        }
    }
}
