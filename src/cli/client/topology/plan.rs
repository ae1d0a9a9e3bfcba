//! The difference between the catalog and a file, as changes in an order that the gateway accepts.

use std::collections::BTreeSet;

use serde_json::Value;

use super::entries::{Entries, Item, Key};
use crate::{
    message::QueueName,
    topology::{Exchange, PolicyOverrides, Queue},
};

#[derive(Debug)]
pub enum Change {
    Add(Item),
    Update { from: Item, to: Item },
    Delete(Item),
}

#[derive(Debug, Default)]
pub struct Plan {
    pub changes: Vec<Change>,
    /// Updates that only deleting the item could bring about.
    pub conflicts: Vec<Change>,
    /// What the catalog keeps although the file lacks it, and why.
    pub left: Vec<(Item, &'static str)>,
}

impl Change {
    pub fn item(&self) -> &Item {
        let (Self::Add(item) | Self::Update { to: item, .. } | Self::Delete(item)) = self;
        item
    }

    pub fn sign(&self) -> char {
        match self {
            Self::Add(_) => '+',
            Self::Update { .. } => '~',
            Self::Delete(_) => '-',
        }
    }

    /// Each key that changes, with its old and new values.
    pub fn differences(&self) -> Vec<(String, Option<Value>, Option<Value>)> {
        let (old, new) = match self {
            Self::Add(Item::Binding(_)) | Self::Delete(_) => return Vec::new(),
            Self::Add(item) => (Default::default(), item.values()),
            Self::Update { from, to } => (from.values(), to.values()),
        };
        let keys: BTreeSet<_> = old.keys().chain(new.keys()).filter(|key| old.get(*key) != new.get(*key)).collect();
        keys.into_iter().map(|key| (key.clone(), old.get(key).cloned(), new.get(key).cloned())).collect()
    }
}

impl Plan {
    /// `configured` are the queues of the gateway's config file, which are never deleted.
    pub fn new(current: &Entries, wanted: &Entries, prunes: bool, configured: &BTreeSet<QueueName>) -> Self {
        let mut plan = Self::default();
        for item in in_working_order(wanted.0.values()) {
            match current.0.get(&item.key()) {
                None if item.is_blank() => {}
                None => plan.changes.push(Change::Add(item.clone())),
                Some(old) if old.values() == item.values() => {}
                Some(old) => {
                    let list = if can_become(old, item) { &mut plan.changes } else { &mut plan.conflicts };
                    list.push(Change::Update { from: old.clone(), to: item.clone() });
                }
            }
        }
        let extra = current.0.iter().filter(|(key, _)| !wanted.0.contains_key(key)).map(|(_, item)| item);
        if prunes {
            plan.prune(extra.collect(), wanted, configured);
        } else {
            plan.left = extra.map(|item| (item.clone(), "the file lacks it, and --prune is not given")).collect();
        }
        plan
    }

    fn prune(&mut self, mut extra: Vec<&Item>, wanted: &Entries, configured: &BTreeSet<QueueName>) {
        let mut used: BTreeSet<Key> = wanted.0.values().flat_map(Item::uses).collect();
        let reason_to_keep = |item: &Item, used: &BTreeSet<Key>| match item {
            Item::Queue(queue) if !queue.declare => None,
            Item::Queue(queue) if configured.contains(&queue.name) => Some("the gateway's config file lists it"),
            _ => used.contains(&item.key()).then_some("an entry that stays uses it"),
        };
        while let Some((at, reason)) =
            extra.iter().enumerate().find_map(|(at, item)| Some((at, reason_to_keep(item, &used)?)))
        {
            let item = extra.remove(at);
            used.extend(item.uses());
            self.left.push((item.clone(), reason));
        }

        let (mut deletions, mut deleted) = (Vec::new(), BTreeSet::new());
        for item in in_working_order(extra).into_iter().rev() {
            let update = |to: Queue| Change::Update { from: item.clone(), to: Item::Queue(to.into()) };
            if let Item::Queue(queue) = item {
                if !queue.declare {
                    self.changes.push(update(Queue::unmanaged(queue.name.clone())));
                    continue;
                }
                // The gateway deletes no queue that another names, so a cycle of dead-letter queues is cut first.
                if queue.dead_letter_queue().is_some_and(|target| deleted.contains(target)) {
                    let overrides = PolicyOverrides { dead_letter_queue: None, ..queue.overrides.clone() };
                    self.changes.push(update(Queue { overrides, ..Queue::clone(queue) }));
                }
                deleted.insert(&queue.name);
            }
            deletions.push(Change::Delete(item.clone()));
        }
        self.changes.extend(deletions);
    }

    pub fn deleted_queues(&self) -> Vec<&QueueName> {
        let queues = self.changes.iter().filter_map(|change| match change {
            Change::Delete(Item::Queue(queue)) => Some(&queue.name),
            _ => None,
        });
        queues.collect()
    }
}

/// Whether the gateway can make this change in place.
fn can_become(old: &Item, new: &Item) -> bool {
    if let (Item::Exchange(old), Item::Exchange(new)) = (old, new) {
        return old.difference(&Exchange { broadcast: old.broadcast, ..new.clone() }).is_none();
    }
    let (Item::Queue(old), Item::Queue(new)) = (old, new) else { return matches!(new, Item::Schedule(_)) };
    // The catalog keeps whole milliseconds.
    let ttl = |queue: &Queue| queue.message_ttl.map(|ttl| ttl.0.as_millis());
    let rounded = Queue { message_ttl: old.message_ttl, ..Queue::clone(new) };
    !old.declare || (new.declare && ttl(old) == ttl(new) && old.declaration_difference(&rounded).is_none())
}

/// Exchanges, declared queues, other queues, bindings and schedules. Within each kind, an item follows those that it names.
fn in_working_order<'a>(items: impl IntoIterator<Item = &'a Item>) -> Vec<&'a Item> {
    let (mut waiting, mut ordered) = (Vec::from_iter(items), Vec::new());
    while !waiting.is_empty() {
        let keys: BTreeSet<Key> = waiting.iter().map(|item| item.key()).collect();
        let count = ordered.len();
        ordered.extend(waiting.extract_if(.., |item| !item.uses().iter().any(|key| keys.contains(key))));
        if ordered.len() == count {
            // What is left leads into a cycle. Following it for long enough ends at an item that is on the cycle.
            let next = |at: usize| waiting.iter().position(|item| waiting[at].uses().contains(&item.key()));
            let (mut at, mut seen) = (0, BTreeSet::new());
            while seen.insert(at) {
                at = next(at).unwrap_or(at);
            }
            ordered.push(waiting.remove(at));
        }
    }
    ordered.sort_by_key(|item| match item {
        Item::Exchange(_) => 0,
        Item::Queue(queue) if queue.declare => 1,
        Item::Queue(_) => 2,
        Item::Binding(_) => 3,
        Item::Schedule(_) => 4,
    });
    ordered
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, option, prelude::*};

    use super::*;
    use crate::{
        message::{Destination, ExchangeName, Headers, ShortText},
        topology::Binding,
    };

    fn queue(number: u8) -> QueueName {
        QueueName::new(&format!("q{number}")).unwrap()
    }

    fn any_entries() -> impl Strategy<Value = Entries> {
        let exchange = || (0..3u8).prop_map(|number| ExchangeName::new(&format!("x{number}")).unwrap());
        let settings = (prop::bool::weighted(0.8), option::weighted(0.1, Just(1)), option::of(1..3u32));
        let queues = (0..5u8, option::of(1..5u8), settings).prop_map(|(name, step, (declare, length, attempts))| {
            let dead_letter_queue = step.map(|step| queue((name + step) % 5));
            let overrides = PolicyOverrides {
                dead_letter_queue,
                max_deliveries: attempts.map(crate::message::whole_number::WholeNumber),
                ..Default::default()
            };
            let max_length = length.filter(|_| declare);
            Item::Queue(Queue { declare, max_length, overrides, ..Queue::named(queue(name)) }.into())
        });
        let exchanges = (exchange(), option::weighted(0.2, exchange()))
            .prop_map(|(name, alternate)| Item::Exchange(Exchange::new(name, None, alternate, Headers::new())));
        let bindings = (exchange(), 0..5u8).prop_map(|(from, to)| {
            Item::Binding(Binding::new(from, Destination::Queue(queue(to)), ShortText::default(), Headers::new()))
        });
        vec(prop_oneof![4 => queues, 1 => exchanges, 1 => bindings], 0..9).prop_map(Entries::from_iter)
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_plan_deletes_only_what_is_unused_and_leaves_nothing_to_do(
            mut catalog in any_entries(),
            wanted in any_entries(),
            prunes: bool,
        ) {
            catalog.0.retain(|_, item| !item.is_blank());
            let configured = BTreeSet::from([queue(0)]);
            let plan = Plan::new(&catalog, &wanted, prunes, &configured);
            for change in plan.changes.iter().filter(|_| plan.conflicts.is_empty()) {
                let (item, key) = (change.item(), change.item().key());
                if let Change::Delete(_) = change {
                    prop_assert!(prunes && !wanted.0.contains_key(&key) && key != Key::Queue(queue(0)));
                    prop_assert!(!matches!(item, Item::Queue(queue) if !queue.declare));
                    let mut users = catalog.0.values().filter(|it| it.uses().contains(&key));
                    prop_assert!(users.all(|it| matches!(it, Item::Exchange(_))), "{key:?} is in use");
                    catalog.0.remove(&key);
                    continue;
                }
                if let Item::Binding(_) = item {
                    let is_due = |end: &Key| wanted.0.get(end).is_some_and(|it| !it.is_blank());
                    prop_assert!(item.uses().iter().all(|end| !is_due(end) || catalog.0.contains_key(end)));
                }
                if let (Some(Item::Queue(old)), Item::Queue(new)) = (catalog.0.insert(key, item.clone()), item) {
                    prop_assert!(!old.declare || (new.declare && old.max_length == new.max_length));
                }
                catalog.0.retain(|_, item| !item.is_blank());
            }
            if plan.conflicts.is_empty() {
                let again = Plan::new(&catalog, &wanted, prunes, &configured);
                prop_assert!(again.changes.is_empty() && again.conflicts.is_empty(), "{again:?}");
                prop_assert_eq!(again.left, plan.left);
            }
        }
    }
}
