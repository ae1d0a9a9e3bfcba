//! The unacked deliveries of an ordered queue, by group. Only the first messages of a group can be leased, and only
//! while none of that group is leased, being settled or in a backoff.
//!
//! # Deliveries that come again
//!
//! When a channel closes, a quorum queue puts its deliveries *behind* any that had come back earlier and were not taken
//! again. So after two closes in quick succession they arrive rotated, as in 5 6 7 1 2 3 4. Those that belong in front
//! have then been delivered more often. So a new window first *recovers*: it collects every message that was delivered
//! before, leasing none, and sorts them by their delivery counts.
//!
//! # Deliveries that do not fit
//!
//! Sizes are unknown until messages arrive, and none can go back by itself. So a window that is too large *drops* its last
//! messages, and keeps only their tags. They come again after the channel has closed.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, HashMap, VecDeque},
    mem,
    sync::Arc,
    time::Instant,
};

use crate::{
    broker::{Delivery, Tag},
    consume::Receipt,
    quota::Permit,
};

/// For how many messages the failed attempts are kept from one channel to the next.
const MAX_REMEMBERED: usize = 65_536;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum GroupKey {
    Named(Arc<str>),
    /// A message with no group is bound by no order.
    None(Tag),
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Waiting,
    Leased(Receipt),
    /// It leaves the window when its ack or reject has been sent.
    Ending,
}

/// What has happened to a message in a window. A retry in place makes no copy that could carry it.
#[derive(Clone, Default)]
pub struct History {
    pub failed_attempts: u32,
    pub was_leased: bool,
    /// The end of its backoff.
    pub not_before: Option<Instant>,
    /// Why its last attempt failed.
    pub reason: String,
}

pub struct Entry {
    pub delivery: Arc<Delivery>,
    pub arrived_at: Instant,
    expires_at: Option<Instant>,
    pub history: History,
    /// Its place in the true order of the queue.
    pub rank: u64,
    key: GroupKey,
    state: State,
    _permit: Permit,
}

#[derive(Default)]
struct Group {
    tags: VecDeque<Tag>,
    /// How many are leased or ending.
    busy: usize,
}

#[derive(Default)]
pub struct Window {
    entries: BTreeMap<Tag, Entry>,
    /// No group is empty.
    groups: HashMap<GroupKey, Group>,
    /// The first message of each group that can be leased now.
    free: BTreeSet<Tag>,
    /// The first message of each group that is waiting only for its backoff to end.
    backoffs: BTreeSet<(Instant, Tag)>,
    /// When to dead-letter each waiting message that has a TTL. The broker does not expire what it has delivered.
    expiries: BTreeSet<(Instant, Tag)>,
    /// While this is false, no entry is in a group yet.
    is_recovered: bool,
    /// Until then, the entries in their true order.
    recovering: BTreeSet<(Reverse<u32>, Tag)>,
    /// With when each arrived. In the true order, they all follow the entries.
    dropped: Vec<(Tag, Instant)>,
    /// How many deliveries the last channel had when it closed.
    returned: usize,
    last_rank: u64,
    bytes: usize,
    busy: usize,
    /// By the fingerprints of the messages of earlier channels.
    remembered: HashMap<u64, History>,
}

impl Entry {
    pub fn group(&self) -> Option<&str> {
        if let GroupKey::Named(name) = &self.key { Some(name) } else { None }
    }

    pub fn is_waiting(&self) -> bool {
        self.state == State::Waiting
    }

    /// After a failed copy it has a pause to wait for.
    fn expiry(&self) -> Option<(Instant, Tag)> {
        let at = self.expires_at.filter(|_| self.is_waiting())?;
        Some((self.history.not_before.map_or(at, |end| end.max(at)), self.delivery.tag()))
    }
}

impl Window {
    /// It includes the dropped messages.
    pub fn len(&self) -> usize {
        self.entries.len() + self.dropped.len()
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn waiting(&self) -> usize {
        self.len() - self.busy
    }

    pub fn get(&self, tag: Tag) -> Option<&Entry> {
        self.entries.get(&tag)
    }

    /// In the order of their delivery.
    pub fn entries(&self) -> impl Iterator<Item = &Entry> {
        self.entries.values()
    }

    /// The first message of each group, with how many the group has and whether any is leased.
    pub fn heads(&self) -> impl Iterator<Item = (&Entry, usize, bool)> {
        self.groups.values().map(|group| (&self.entries[&group.tags[0]], group.tags.len(), group.busy > 0))
    }

    pub fn is_recovered(&self) -> bool {
        self.is_recovered
    }

    pub fn dropped(&self) -> usize {
        self.dropped.len()
    }

    pub fn has_dropped(&self) -> bool {
        !self.dropped.is_empty()
    }

    /// Forgets the dropped messages that had arrived by `time`.
    pub fn take_dropped(&mut self, time: Instant) -> Vec<Tag> {
        self.dropped.extract_if(.., |(_, arrived_at)| *arrived_at <= time).map(|(tag, _)| tag).collect()
    }

    pub fn returned(&self) -> usize {
        self.returned
    }

    pub fn first_expired(&self, now: Instant) -> Option<Arc<Delivery>> {
        let (_, tag) = self.expiries.first().filter(|(at, _)| self.is_recovered && *at <= now)?;
        Some(self.entries[tag].delivery.clone())
    }

    /// Takes in what a message has been through in another window, unless more is known here.
    pub fn recall(&mut self, fingerprint: u64, history: History) {
        let is_news = self.remembered.get(&fingerprint).is_none_or(|it| it.failed_attempts < history.failed_attempts);
        if is_news && self.remembered.len() < MAX_REMEMBERED {
            self.remembered.insert(fingerprint, history);
        }
    }

    fn remembers_any(&self) -> bool {
        !self.remembered.is_empty()
    }

    pub fn next_backoff_end(&self) -> Option<Instant> {
        self.backoffs.first().map(|(end, _)| *end)
    }

    /// It keeps messages until they have passed `most_bytes`.
    pub fn add(
        &mut self,
        delivery: Delivery,
        group: Option<String>,
        expires_at: Option<Instant>,
        permit: Permit,
        most_bytes: usize,
        now: Instant,
    ) {
        // A queue delivers what came back before anything new.
        if delivery.earlier_deliveries() == 0 {
            self.finish_recovery();
        }
        if self.is_recovered && (self.has_dropped() || self.bytes > most_bytes) {
            return self.dropped.push((delivery.tag(), now));
        }
        let remembered = (self.remembers_any() && delivery.is_redelivered()).then(|| delivery.fingerprint());
        let history = remembered.and_then(|fingerprint| self.remembered.remove(&fingerprint));
        let history = history.unwrap_or(History { failed_attempts: delivery.failed_attempts(), ..History::default() });
        let (tag, state) = (delivery.tag(), State::Waiting);
        let key = group.map_or(GroupKey::None(tag), |name| GroupKey::Named(name.into()));
        self.bytes += delivery.weight();
        let (deliveries, delivery) = (delivery.earlier_deliveries(), delivery.into());
        let entry = Entry { delivery, arrived_at: now, expires_at, history, rank: 0, key, state, _permit: permit };
        self.expiries.extend(entry.expiry());
        self.entries.insert(tag, entry);
        if self.is_recovered {
            return self.join_group(tag);
        }
        self.recovering.insert((Reverse(deliveries), tag));
        while let Some(&(_, last)) = self.recovering.last()
            && self.bytes - self.entries[&last].delivery.weight() > most_bytes
            && self.entries[&last].is_waiting()
            && let Some(entry) = self.take(last)
        {
            self.dropped.push((last, entry.arrived_at));
            self.remember(entry);
        }
    }

    /// Call it once every message that was delivered before has come.
    pub fn finish_recovery(&mut self) {
        self.is_recovered = true;
        mem::take(&mut self.recovering).into_iter().for_each(|(_, tag)| self.join_group(tag));
    }

    fn join_group(&mut self, tag: Tag) {
        self.last_rank += 1;
        let rank = self.last_rank;
        self.update(tag, |entry, group| {
            entry.rank = rank;
            group.tags.push_back(tag);
            group.busy += usize::from(!entry.is_waiting());
        });
    }

    /// Changes an entry and its group, and keeps `free`, `backoffs` and `expiries` right.
    fn update(&mut self, tag: Tag, change: impl FnOnce(&mut Entry, &mut Group)) {
        let Some(key) = self.entries.get(&tag).map(|entry| entry.key.clone()) else { return };
        let group = self.groups.entry(key.clone()).or_default();
        if let Some(head) = group.tags.front().filter(|_| group.busy == 0) {
            match self.entries[head].history.not_before {
                Some(end) => self.backoffs.remove(&(end, *head)),
                None => self.free.remove(head),
            };
        }
        let entry = self.entries.get_mut(&tag).expect("it was just found");
        entry.expiry().map(|expiry| self.expiries.remove(&expiry));
        change(entry, group);
        self.expiries.extend(entry.expiry());
        match group.tags.front() {
            Some(head) if group.busy == 0 => match self.entries[head].history.not_before {
                Some(end) => _ = self.backoffs.insert((end, *head)),
                None => _ = self.free.insert(*head),
            },
            Some(_) => {}
            None => _ = self.groups.remove(&key),
        }
    }

    fn set_state(&mut self, tag: Tag, state: State, change: impl FnOnce(&mut History)) {
        let Some(was_busy) = self.entries.get(&tag).map(|entry| !entry.is_waiting()) else { return };
        let (is_busy, is_in_group) = (state != State::Waiting, self.is_recovered);
        self.busy = self.busy + usize::from(is_busy) - usize::from(was_busy);
        self.update(tag, |entry, group| {
            entry.state = state;
            change(&mut entry.history);
            if is_in_group {
                group.busy = group.busy + usize::from(is_busy) - usize::from(was_busy);
            }
        });
    }

    pub fn end_backoffs(&mut self, now: Instant) {
        while let Some(&(_, tag)) = self.backoffs.first().filter(|(end, _)| *end <= now) {
            self.update(tag, |entry, _| entry.history.not_before = None);
        }
    }

    /// The messages that can be leased now, group by group, with up to `per_group` of each.
    pub fn leasable(&self, per_group: usize) -> impl Iterator<Item = &Entry> {
        self.free.iter().flat_map(move |head| {
            let head = &self.entries[head];
            let rest = (per_group > 1).then(|| self.groups[&head.key].tags.iter().take(per_group).skip(1));
            let rest = rest.into_iter().flatten().map(|tag| &self.entries[tag]);
            [head].into_iter().chain(rest.take_while(|entry| entry.history.not_before.is_none()))
        })
    }

    pub fn lease(&mut self, tag: Tag, receipt: Receipt) {
        self.set_state(tag, State::Leased(receipt), |history| history.was_leased = true);
    }

    /// The leases on the messages that follow this one in its group.
    pub fn leases_after(&self, tag: Tag) -> Vec<(Tag, Receipt)> {
        let Some(group) = self.entries.get(&tag).and_then(|entry| self.groups.get(&entry.key)) else {
            return Vec::new();
        };
        let states = group.tags.iter().map(|tag| (*tag, self.entries[tag].state));
        let busy = states.filter(|(_, state)| *state != State::Waiting).take(group.busy);
        let later = busy.filter(|(other, _)| self.entries[other].rank > self.entries[&tag].rank);
        later
            .filter_map(|(tag, state)| if let State::Leased(receipt) = state { Some((tag, receipt)) } else { None })
            .collect()
    }

    /// Whether an earlier message of its group is leased.
    pub fn is_behind_a_lease(&self, tag: Tag) -> bool {
        let group = self.entries.get(&tag).and_then(|entry| self.groups.get(&entry.key));
        let mut earlier = group.into_iter().flat_map(|group| &group.tags).take_while(|other| **other != tag);
        earlier.any(|other| matches!(self.entries[other].state, State::Leased(_)))
    }

    /// The message waits in its place again.
    pub fn put_back(&mut self, tag: Tag, change: impl FnOnce(&mut History)) {
        self.set_state(tag, State::Waiting, change);
    }

    pub fn begin_ending(&mut self, tag: Tag) {
        self.set_state(tag, State::Ending, |_| {});
    }

    /// Call it for a message that is ending.
    pub fn remove(&mut self, tag: Tag) {
        self.update(tag, |_, group| {
            if let Some(index) = group.tags.iter().position(|other| *other == tag) {
                group.tags.remove(index);
                group.busy -= 1;
            }
        });
        self.busy -= usize::from(self.take(tag).is_some());
    }

    /// Call it for an entry that is in no group.
    fn take(&mut self, tag: Tag) -> Option<Entry> {
        let entry = self.entries.remove(&tag)?;
        self.bytes -= entry.delivery.weight();
        entry.expiry().map(|expiry| self.expiries.remove(&expiry));
        if !self.is_recovered {
            self.recovering.remove(&(Reverse(entry.delivery.earlier_deliveries()), tag));
        }
        Some(entry)
    }

    /// Keeps failed attempts and a backoff for when the message comes again.
    fn remember(&mut self, Entry { delivery, history, .. }: Entry) {
        if history.failed_attempts > delivery.failed_attempts() && self.remembered.len() < MAX_REMEMBERED {
            self.remembered.insert(delivery.fingerprint(), history);
        }
    }

    /// The channel is gone.
    pub fn clear(&mut self) {
        let returned = if self.is_recovered { self.len() } else { self.len().max(self.returned) };
        let old = mem::replace(self, Self { returned, ..Self::default() });
        // After a whole recovery, those that have not come have left the queue.
        if !old.is_recovered || old.has_dropped() {
            self.remembered = old.remembered;
        }
        old.entries.into_values().for_each(|entry| self.remember(entry));
    }
}
