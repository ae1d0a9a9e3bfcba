//! The latest broadcasts, which listeners can still read.

use std::{
    collections::VecDeque,
    sync::{Arc, OnceLock, Weak},
};

use bytes::Bytes;

use crate::broker::Received;

const MAX_BYTES: usize = 32 << 20;

pub struct Broadcast {
    pub message: Received,
    /// Its form as a server-sent event, which is made once for all listeners.
    pub event: OnceLock<Bytes>,
}

#[derive(Default)]
pub struct Recent {
    /// The oldest first, each with its weight.
    messages: VecDeque<(Arc<Broadcast>, usize)>,
    bytes: usize,
}

impl Recent {
    /// The newest message is kept, however large it is.
    pub fn add(&mut self, message: Received, weight: usize) -> Weak<Broadcast> {
        while self.bytes + weight > MAX_BYTES
            && let Some((_, freed)) = self.messages.pop_front()
        {
            self.bytes -= freed;
        }
        let broadcast = Arc::new(Broadcast { message, event: OnceLock::new() });
        let reference = Arc::downgrade(&broadcast);
        self.messages.push_back((broadcast, weight));
        self.bytes += weight;
        reference
    }
}
