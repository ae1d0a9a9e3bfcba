//! Idempotency keys. They are random, so their index lives in memory and is rebuilt at start.

use std::collections::BTreeMap;

use ring::digest::{Context, SHA256};

use crate::message::{Destination, Message, MessageId};

pub type Digest = [u8; 16];

/// Maps a key's digest to its message. It is a B-tree because a hash table can take three times the memory of its
/// entries while it grows.
pub type Index = BTreeMap<u128, MessageId>;

/// Identifies a token's idempotency key. This and [`fingerprint`] are part of the disk format.
pub fn digest(owner: &str, key: &str) -> Digest {
    hash(&[owner.as_bytes(), key.as_bytes()])
}

pub fn fingerprint(broker: &str, message: &Message) -> Digest {
    let (queue, exchange) = match &message.destination {
        Destination::Queue(queue) => (queue.as_bytes(), &[][..]),
        Destination::Exchange(exchange) => (&[][..], exchange.as_bytes()),
    };
    let body = if message.key_scope.is_some() { &[][..] } else { &message.body };
    hash(&[broker.as_bytes(), queue, exchange, message.routing_key.as_bytes(), body])
}

pub fn hash(parts: &[&[u8]]) -> Digest {
    let mut context = Context::new(&SHA256);
    for part in parts {
        context.update(&(part.len() as u64).to_be_bytes());
        context.update(part);
    }
    *context.finish().as_ref().first_chunk().expect("SHA-256 has 32 bytes")
}
