//! Messages that cannot be forwarded yet. It reads no clock.
//!
//! They stay unacked, and only their delivery tags are kept here. That costs the broker no writes, as another round
//! through the wait queues would. To *release* one is to requeue it, so that it is delivered again.
//!
//! For a full queue, one message is released after a pause. While no refusal follows, each step releases twice as many.
//! This goes by refusals and not by confirms, because another gateway may receive what this one releases.

use std::{
    collections::{BTreeMap, HashMap},
    mem,
    time::Duration,
};

use tokio::time::Instant;

use crate::{broker::Tag, message::Destination};

/// The longest pause between two tries at a destination that is full.
pub const MAX_PAUSE: Duration = Duration::from_secs(16);
const STEP: Duration = Duration::from_millis(250);
/// Unacked messages take memory in the broker. Past this many, messages for full queues go through the wait queues.
const MAX_HELD: usize = 65_536;

#[derive(Default)]
pub struct Held {
    full: HashMap<Destination, FullQueue>,
    /// When each message must be released at the latest, and the full queue that it is held for, if any.
    deadlines: BTreeMap<(Instant, Tag), Option<Destination>>,
}

struct FullQueue {
    /// With their deadlines.
    tags: BTreeMap<Tag, Instant>,
    release_at: Instant,
    /// What follows the next refusal.
    pause: Duration,
    /// How many the last step released, or 0 if a refusal has followed it.
    released: usize,
}

impl Held {
    pub fn has_room(&self) -> bool {
        self.deadlines.len() < MAX_HELD
    }

    pub fn is_full(&self, destination: &Destination) -> bool {
        self.full.contains_key(destination)
    }

    pub fn refused(&mut self, destination: &Destination, now: Instant) {
        let new = || FullQueue { tags: BTreeMap::new(), release_at: now, pause: STEP, released: 1 };
        let queue = self.full.entry(destination.clone()).or_insert_with(new);
        if mem::take(&mut queue.released) > 0 {
            queue.release_at = now + queue.pause;
            queue.pause = (2 * queue.pause).min(MAX_PAUSE);
        }
    }

    pub fn accepted(&mut self, destination: &Destination) {
        if let Some(queue) = self.full.get_mut(destination) {
            queue.pause = STEP;
        }
    }

    /// The destination must be known to be full.
    pub fn hold_for_room(&mut self, destination: &Destination, tag: Tag, deadline: Instant) {
        if let Some(queue) = self.full.get_mut(destination) {
            queue.tags.insert(tag, deadline);
        }
        self.deadlines.insert((deadline, tag), Some(destination.clone()));
    }

    pub fn hold_until(&mut self, tag: Tag, deadline: Instant) {
        self.deadlines.insert((deadline, tag), None);
    }

    /// Those whose deadline or whose turn has come.
    pub fn release(&mut self, now: Instant) -> Vec<Tag> {
        let mut tags = Vec::new();
        while let Some(entry) = self.deadlines.first_entry().filter(|entry| entry.key().0 <= now) {
            let ((_, tag), destination) = entry.remove_entry();
            if let Some(queue) = destination.and_then(|destination| self.full.get_mut(&destination)) {
                queue.tags.remove(&tag);
            }
            tags.push(tag);
        }
        self.full.retain(|_, queue| queue.release_at > now || !queue.tags.is_empty());
        for queue in self.full.values_mut().filter(|queue| queue.release_at <= now) {
            (queue.released, queue.release_at) = ((2 * queue.released).clamp(1, MAX_HELD), now + STEP);
            for (tag, deadline) in std::iter::from_fn(|| queue.tags.pop_first()).take(queue.released) {
                self.deadlines.remove(&(deadline, tag));
                tags.push(tag);
            }
        }
        tags
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;

    use super::*;
    use crate::message::QueueName;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_full_queue_is_tried_rarely_and_gets_every_message_soon_after_it_has_room(
            count in 1..2000u64,
            full_for in 0..300u64,
        ) {
            let (queue, began) = (Destination::Queue(QueueName::due()), Instant::now());
            let (room_at, deadline) = (began + Duration::from_secs(full_for), began + Duration::from_secs(3600));
            let (mut held, mut now, mut refusals, mut delivered) = (Held::default(), began, 0, BTreeSet::new());
            held.refused(&queue, now);
            (0..count).for_each(|tag| held.hold_for_room(&queue, Tag(tag), deadline));
            while held.is_full(&queue) {
                now += STEP;
                for tag in held.release(now) {
                    if now < room_at {
                        refusals += 1;
                        held.refused(&queue, now);
                        held.hold_for_room(&queue, tag, deadline);
                    } else {
                        prop_assert!(delivered.insert(tag));
                    }
                }
            }
            prop_assert_eq!((delivered.len() as u64, held.deadlines.len()), (count, 0));
            prop_assert!(refusals <= 7 + full_for / MAX_PAUSE.as_secs());
            prop_assert!(now <= room_at + MAX_PAUSE + 13 * STEP);
        }
    }
}
