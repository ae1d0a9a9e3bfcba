//! The unacked deliveries of an ordered queue, by group. Only the first messages of a group can be leased, and only
//! while the very first is not leased, being settled or in a backoff. Groups take turns in the order of those first messages,
//! and one whose message has come back goes behind those that are waiting.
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
    collections::{BTreeMap, BTreeSet, HashMap, HashSet, VecDeque},
    mem,
    sync::Arc,
    time::Instant,
};

use crate::{
    broker::{Delivery, Tag},
    consume::Receipt,
    message::FailedAttempt,
    quota::Permit,
};

/// For how many messages the failed attempts are kept from one channel to the next.
const MAX_REMEMBERED: usize = 65_536;

/// The turns from here on are of messages that have come back, until the window has looked for groups that are waiting.
const RETURNED: u64 = 1 << 62;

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
    pub failures: Vec<FailedAttempt>,
}

pub struct Entry {
    pub delivery: Arc<Delivery>,
    pub arrived_at: Instant,
    expires_at: Option<Instant>,
    pub history: History,
    /// Its place in the true order of the queue.
    pub rank: u64,
    /// Its group's place among the free ones, while it is the first.
    turn: u64,
    /// The window's acked bytes when it was first leased here, or last copied to the back of the queue.
    stuck_since: Option<u64>,
    /// Such a copy is in the queue, where the broker counts it.
    has_copy: bool,
    retained_until: Option<Instant>,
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
    free: BTreeSet<(u64, Tag)>,
    /// The first message of each group that is waiting only for its backoff to end.
    backoffs: BTreeSet<(Instant, Tag)>,
    /// When to dead-letter each waiting message that has a TTL. The broker does not expire what it has delivered.
    expiries: BTreeSet<(Instant, Tag)>,
    /// While this is false, no entry is in a group yet.
    is_recovered: bool,
    /// Until then, the entries in their true order.
    recovering: BTreeSet<((i64, i64), Tag)>,
    /// In the true order, they all follow the entries.
    dropped: Vec<Tag>,
    /// Of each message that came back both as its original and as a moved copy, the one that is not needed.
    duplicates: Vec<Tag>,
    /// How many messages have left while their moved copies were in the queue, and still are.
    needless_copies: usize,
    /// How many deliveries the last channel had when it closed.
    returned: usize,
    last_rank: u64,
    bytes: usize,
    acked_bytes: u64,
    busy: usize,
    /// By the fingerprints of the messages of earlier channels.
    remembered: HashMap<u64, History>,
}

/// An original that its moved copy has replaced.
pub struct Replaced {
    pub original: Tag,
    pub copy: Arc<Delivery>,
    pub receipt: Option<Receipt>,
}

impl Entry {
    /// Whether it waits for its next attempt.
    pub fn is_retrying(&self, now: Instant) -> bool {
        self.is_waiting() && self.history.failed_attempts > 0 && self.history.not_before > Some(now)
    }

    /// Whether it waits for its queue's `delay`.
    pub fn is_delayed(&self, now: Instant) -> bool {
        self.is_waiting() && self.history.reason.is_empty() && self.history.not_before > Some(now)
    }

    pub fn group(&self) -> Option<&str> {
        if let GroupKey::Named(name) = &self.key { Some(name) } else { None }
    }

    pub fn is_waiting(&self) -> bool {
        self.state == State::Waiting
    }

    /// After a failed copy it has a pause to wait for.
    fn expiry(&self) -> Option<(Instant, Tag)> {
        let at = self.expires_at.map(|at| self.history.not_before.map_or(at, |end| end.max(at)));
        Some((at.into_iter().chain(self.retained_until).min().filter(|_| self.is_waiting())?, self.delivery.tag()))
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

    /// The first message of each group, with how many the group has.
    pub fn heads(&self) -> impl Iterator<Item = (&Entry, usize)> {
        self.groups.values().map(|group| (&self.entries[&group.tags[0]], group.tags.len()))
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

    pub fn take_dropped(&mut self) -> Vec<Tag> {
        mem::take(&mut self.dropped)
    }

    pub fn take_duplicates(&mut self) -> Vec<Tag> {
        mem::take(&mut self.duplicates)
    }

    pub fn returned(&self) -> usize {
        self.returned
    }

    pub fn first_expired(&self, now: Instant) -> Option<Arc<Delivery>> {
        let (_, tag) = self.expiries.first().filter(|(at, _)| self.is_recovered && *at <= now)?;
        Some(self.entries[tag].delivery.clone())
    }

    /// Whether its `ttl` has run out.
    pub fn has_expired(&self, tag: Tag, now: Instant) -> bool {
        self.entries.get(&tag).and_then(|entry| entry.expires_at).is_some_and(|at| at <= now)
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
            return self.dropped.push(delivery.tag());
        }
        let remembered = (self.remembers_any() && delivery.is_redelivered()).then(|| delivery.fingerprint());
        let history = remembered.and_then(|fingerprint| self.remembered.remove(&fingerprint));
        let history = history.unwrap_or_else(|| History {
            failed_attempts: delivery.failed_attempts(),
            failures: delivery.failures(),
            ..History::default()
        });
        let (tag, state) = (delivery.tag(), State::Waiting);
        let key = group.map_or(GroupKey::None(tag), |name| GroupKey::Named(name.into()));
        self.bytes += delivery.weight();
        let (place, stuck_since) = (delivery.place_in_order(), history.was_leased.then_some(self.acked_bytes));
        let entry = Entry {
            delivery: delivery.into(),
            arrived_at: now,
            expires_at,
            history,
            rank: 0,
            turn: 0,
            stuck_since,
            has_copy: false,
            retained_until: None,
            key,
            state,
            _permit: permit,
        };
        self.expiries.extend(entry.expiry());
        self.entries.insert(tag, entry);
        if self.is_recovered {
            return self.join_group(tag);
        }
        self.recovering.insert((place, tag));
        while let Some(&(_, last)) = self.recovering.last()
            && self.bytes - self.entries[&last].delivery.weight() > most_bytes
            && self.entries[&last].is_waiting()
            && let Some(entry) = self.take(last)
        {
            self.dropped.push(last);
            self.remember(entry);
        }
    }

    /// Call it once every message that was delivered before has come.
    pub fn finish_recovery(&mut self) {
        self.is_recovered = true;
        let (in_order, mut moved) =
            (Vec::from_iter(mem::take(&mut self.recovering).into_iter().map(|(_, tag)| tag)), HashSet::new());
        let keeping_place = self.originals_that_keep_their_place(&in_order);
        for tag in in_order {
            let Entry { delivery, state, .. } = &self.entries[&tag];
            let is_duplicate = match delivery.moved() {
                Some(_) => keeping_place.contains(&delivery.fingerprint()) || !moved.insert(delivery.fingerprint()),
                None => !moved.is_empty() && moved.contains(&delivery.fingerprint()),
            };
            if is_duplicate && *state == State::Waiting {
                self.take(tag);
                self.duplicates.push(tag);
            } else {
                self.join_group(tag);
            }
        }
    }

    /// The fingerprints of those that follow an original with no copy. A copy of one of them would overtake that.
    fn originals_that_keep_their_place(&self, in_order: &[Tag]) -> HashSet<u64> {
        let (copies, originals): (Vec<_>, Vec<_>) =
            in_order.iter().map(|tag| &self.entries[tag]).partition(|entry| entry.delivery.moved().is_some());
        let copied: HashSet<u64> = copies.iter().map(|copy| copy.delivery.fingerprint()).collect();
        let (mut stopped, mut keeping_place) = (HashSet::new(), HashSet::new());
        for original in originals.into_iter().filter(|_| !copied.is_empty()) {
            let fingerprint = original.delivery.fingerprint();
            if !copied.contains(&fingerprint) {
                stopped.insert(&original.key);
            } else if stopped.contains(&original.key) {
                keeping_place.insert(fingerprint);
            }
        }
        keeping_place
    }

    fn join_group(&mut self, tag: Tag) {
        self.last_rank += 1;
        let rank = self.last_rank;
        self.update(tag, |entry, group| {
            (entry.rank, entry.turn) = (rank, rank);
            group.tags.push_back(tag);
            group.busy += usize::from(!entry.is_waiting());
        });
    }

    /// Changes an entry and its group, and keeps `free`, `backoffs` and `expiries` right.
    fn update(&mut self, tag: Tag, change: impl FnOnce(&mut Entry, &mut Group)) {
        let Some(key) = self.entries.get(&tag).map(|entry| entry.key.clone()) else { return };
        let group = self.groups.entry(key.clone()).or_default();
        if let Some(head) = group.tags.front() {
            match self.entries[head].history.not_before {
                Some(end) => self.backoffs.remove(&(end, *head)),
                None => self.free.remove(&(self.entries[head].turn, *head)),
            };
        }
        let entry = self.entries.get_mut(&tag).expect("it was just found");
        entry.expiry().map(|expiry| self.expiries.remove(&expiry));
        change(entry, group);
        self.expiries.extend(entry.expiry());
        match group.tags.front() {
            Some(head) if self.entries[head].is_waiting() => match self.entries[head].history.not_before {
                Some(end) => _ = self.backoffs.insert((end, *head)),
                None => _ = self.free.insert((self.entries[head].turn, *head)),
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
        self.free.iter().flat_map(move |(_, head)| {
            let head = &self.entries[head];
            let rest = (per_group > 1).then(|| self.groups[&head.key].tags.iter().take(per_group).skip(1));
            let rest = rest.into_iter().flatten().map(|tag| &self.entries[tag]);
            [head].into_iter().chain(rest.take_while(|entry| entry.is_waiting() && entry.history.not_before.is_none()))
        })
    }

    pub fn lease(&mut self, tag: Tag, receipt: Receipt) {
        self.set_state(tag, State::Leased(receipt), |history| history.was_leased = true);
        self.entries.get_mut(&tag).map(|entry| *entry.stuck_since.get_or_insert(self.acked_bytes));
    }

    /// Sends the message's group behind the others.
    pub fn lose_turn(&mut self, tag: Tag) {
        self.last_rank += 1;
        let turn = RETURNED + self.last_rank;
        self.update(tag, |entry, _| entry.turn = turn);
    }

    /// Puts the groups that have come back behind those that the window has by now.
    pub fn line_up_returned(&mut self) {
        while let Some(&(_, tag)) = self.free.range((RETURNED, Tag(0))..).next() {
            self.last_rank += 1;
            let turn = self.last_rank;
            self.update(tag, |entry, _| entry.turn = turn);
        }
    }

    /// As [`Self::leasable`], without the groups that have yet to [line up](Self::line_up_returned).
    pub fn in_line(&self, per_group: usize) -> impl Iterator<Item = &Entry> {
        let first_returned = self.free.range((RETURNED, Tag(0))..).next().map(|(_, tag)| *tag);
        self.leasable(per_group).take_while(move |entry| Some(entry.delivery.tag()) != first_returned)
    }

    pub fn set_retention(&mut self, tag: Tag, until: Option<Instant>) {
        if self.entries.get(&tag).is_some_and(|entry| entry.retained_until != until) {
            self.update(tag, |entry, _| entry.retained_until = until);
        }
    }

    pub fn head_of(&self, group: &str) -> Option<&Entry> {
        self.groups.get(&GroupKey::Named(group.into())).map(|group| &self.entries[&group.tags[0]])
    }

    /// How many messages the group has.
    pub fn size_of(&self, group: &str) -> usize {
        self.groups.get(&GroupKey::Named(group.into())).map_or(0, |group| group.tags.len())
    }

    pub fn acked_bytes(&self) -> u64 {
        self.acked_bytes
    }

    /// The first messages behind which `least` bytes have been acked, and `factor` times their group's size.
    pub fn stuck_heads(&self, least: u64, factor: u64) -> Vec<Tag> {
        let is_stuck = |group: &&Group| {
            let pinned = self.entries[&group.tags[0]].stuck_since.map_or(0, |since| self.acked_bytes - since);
            let size = || group.tags.iter().map(|tag| self.entries[tag].delivery.weight() as u64).sum::<u64>();
            pinned >= least && pinned >= factor * size()
        };
        self.groups.values().filter(is_stuck).map(|group| group.tags[0]).collect()
    }

    /// `None` if it has left, or its last copy has yet to come back.
    pub fn begin_move(&mut self, tag: Tag) -> Option<Arc<Delivery>> {
        let entry = self.entries.get_mut(&tag).filter(|entry| entry.state != State::Ending)?;
        entry.stuck_since = entry.stuck_since.and(Some(self.acked_bytes));
        (!entry.has_copy).then(|| entry.delivery.clone())
    }

    pub fn expect_copy(&mut self, tag: Tag, is_expected: bool) {
        self.entries.get_mut(&tag).into_iter().for_each(|entry| entry.has_copy = is_expected);
    }

    /// For a queue that was purged.
    pub fn expect_no_copies(&mut self) {
        self.entries.values_mut().for_each(|entry| entry.has_copy = false);
        self.needless_copies = 0;
    }

    /// Call it when the copy of a message that has left comes back.
    pub fn note_needless_copy(&mut self) {
        self.needless_copies = self.needless_copies.saturating_sub(1);
    }

    /// How many of the broker's ready messages are copies of those that are or were here.
    pub fn copies(&self) -> usize {
        self.entries.values().filter(|entry| entry.has_copy).count() + self.needless_copies
    }

    pub fn next_in_group(&self, tag: Tag) -> Option<Tag> {
        let tags = &self.groups.get(&self.entries.get(&tag)?.key)?.tags;
        tags.iter().skip_while(|other| **other != tag).nth(1).copied()
    }

    pub fn original_of(&self, copy: &Delivery, group: Option<&str>) -> Option<Tag> {
        let id = copy.id();
        match group {
            Some(name) => {
                let tags = &self.groups.get(&GroupKey::Named(name.into()))?.tags;
                tags.iter().copied().find(|tag| self.entries[tag].delivery.id() == id)
            }
            None => {
                self.entries.iter().find(|(_, it)| it.group().is_none() && it.delivery.id() == id).map(|(tag, _)| *tag)
            }
        }
    }

    /// Puts a moved copy in its original's place, unless the ranks in its group would then be out of order.
    pub fn replace(&mut self, copy: Delivery, group: Option<String>, now: Instant) -> Option<Replaced> {
        let original = self.original_of(&copy, group.as_deref())?;
        self.expect_copy(original, false);
        let (entry, tag) = (&self.entries[&original], copy.tag());
        let earlier = self.groups[&entry.key].tags.iter().take_while(|other| **other != original).last();
        let follows = |earlier: &Tag| self.entries[earlier].delivery.moved().is_some_and(|it| Some(it) < copy.moved());
        let keeps_rank = entry.delivery.moved().is_none_or(|moved| Some(moved) == copy.moved());
        if entry.state == State::Ending || self.has_dropped() || !keeps_rank || !earlier.is_none_or(follows) {
            return None;
        }
        let (state, key, copy) = (entry.state, entry.key.clone(), Arc::new(copy));
        // While it is ending, no index has its tag.
        self.begin_ending(original);
        let entry = self.take(original)?;
        self.bytes += copy.weight();
        self.entries.insert(tag, Entry { delivery: copy.clone(), arrived_at: now, ..entry });
        self.groups.get_mut(&key)?.tags.iter_mut().filter(|it| **it == original).for_each(|it| *it = tag);
        self.set_state(tag, state, |_| {});
        Some(Replaced {
            original,
            copy,
            receipt: if let State::Leased(receipt) = state { Some(receipt) } else { None },
        })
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
        if let Some(entry) = self.take(tag) {
            self.busy -= 1;
            self.needless_copies += usize::from(entry.has_copy);
            self.acked_bytes += entry.delivery.weight() as u64;
        }
    }

    /// Call it for an entry that is in no group.
    fn take(&mut self, tag: Tag) -> Option<Entry> {
        let entry = self.entries.remove(&tag)?;
        self.bytes -= entry.delivery.weight();
        entry.expiry().map(|expiry| self.expiries.remove(&expiry));
        if !self.is_recovered {
            self.recovering.remove(&(entry.delivery.place_in_order(), tag));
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
