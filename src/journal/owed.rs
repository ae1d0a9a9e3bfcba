//! The order of the grouped messages that some queues of their exchange still lack.
//!
//! Such a message no longer holds up its group, so that the other queues can get what follows it. It holds up only the
//! queues that it is owed to, each of which has a line of its own.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use parking_lot::Mutex;

use super::keys::Digest;
use crate::message::{MessageId, QueueName};

type Lines = BTreeMap<QueueName, BTreeSet<MessageId>>;

/// By group. No group and no line is empty. Only the journal's thread changes it.
#[derive(Clone, Default)]
pub struct OwedMessages(Arc<Mutex<BTreeMap<Digest, Lines>>>);

/// What a change has led to.
#[derive(Default)]
pub struct Advance {
    /// The messages that have become the first of a line.
    pub firsts: Vec<MessageId>,
    pub has_emptied_a_line: bool,
}

impl OwedMessages {
    pub fn is_empty(&self) -> bool {
        self.0.lock().is_empty()
    }

    pub fn has_group(&self, group: &Digest) -> bool {
        self.0.lock().contains_key(group)
    }

    /// Puts a message in the lines of `queues`, and takes it out of all others.
    pub fn set(&self, group: Digest, id: MessageId, queues: &[QueueName]) -> Advance {
        let mut advance = Advance::default();
        let mut groups = self.0.lock();
        let mut lines = groups.remove(&group).unwrap_or_default();
        lines.retain(|queue, line| {
            let was_first = line.first() == Some(&id);
            if !queues.contains(queue) && line.remove(&id) && was_first {
                advance.firsts.extend(line.first());
            }
            advance.has_emptied_a_line |= line.is_empty();
            !line.is_empty()
        });
        for queue in queues {
            lines.entry(queue.clone()).or_default().insert(id);
        }
        if !lines.is_empty() {
            groups.insert(group, lines);
        }
        advance
    }

    /// The first message of each line.
    pub fn firsts(&self) -> BTreeSet<MessageId> {
        self.0.lock().values().flat_map(|lines| lines.values()).filter_map(|line| line.first().copied()).collect()
    }

    /// The queues that lack an earlier message of the group.
    pub fn behind(&self, group: &Digest, id: MessageId) -> Vec<QueueName> {
        let groups = self.0.lock();
        let lines = groups.get(group).into_iter().flatten();
        lines
            .filter(|(_, line)| line.first().is_some_and(|first| *first < id))
            .map(|(queue, _)| queue.clone())
            .collect()
    }

    /// How many messages follow it in the longest line that it is the first of. `None` if it is the first of none.
    pub fn followers(&self, group: &Digest, id: MessageId) -> Option<usize> {
        let groups = self.0.lock();
        groups.get(group)?.values().filter(|line| line.first() == Some(&id)).map(|line| line.len() - 1).max()
    }
}
