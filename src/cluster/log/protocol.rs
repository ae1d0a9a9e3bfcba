//! One gateway's part in the log, as a state machine.
//!
//! Its driver must keep to this:
//!
//! - It merges a message's events before it calls [`Log::receive`]. It stores [`Log::positions`] with them or after them,
//!   and acks the message after that.
//! - It has one batch in flight, and sends that again until it can call [`Log::batch_confirmed`].
//! - It keeps this gateway's own events on disk, to be sent after a restart, until it has stored a position that covers
//!   their confirmed batch. It may give up on some, as while [`Log::is_alone`], if it then calls [`Log::skip_batch`] before
//!   the next batch that another gateway can get.

use std::{collections::BTreeMap, time::Instant};

use super::{
    Cursor, Header, Position, Source, Timing,
    message::{Heartbeat, JoinRequest},
    positions::{Gap, Positions},
    snapshot::Fetch,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Barrier(u64);

pub struct Log {
    own: Source,
    timing: Timing,
    positions: Positions,
    /// The other gateways that are not away.
    peers: BTreeMap<Source, Peer>,
    last_batch: u64,
    confirmed_batch: u64,
    /// Whether the next batch leaves out a number, and the last number that was left out.
    is_skipping: bool,
    skipped: u64,
    /// `None` if one is due at once.
    heartbeat_at: Option<Instant>,
    /// When a heartbeat last counted towards the time that sources have been quiet.
    aged_at: Option<Instant>,
    /// When a batch of its own last came back, or it began to read. `None` while it is not reading.
    read_at: Option<Instant>,
    join: Option<Join>,
    fetch: Option<Fetch>,
    fetches: u64,
    markers: Markers,
    is_alone: bool,
}

struct Peer {
    heard_at: Instant,
    heartbeat: Option<Heartbeat>,
}

#[derive(Default)]
struct Join {
    /// The number of the batch that asks for heartbeats, once that has been made.
    batch: Option<u64>,
    returned_at: Option<Instant>,
    /// How many other gateways were reading their queues, if that is known.
    others: Option<usize>,
}

#[derive(Default)]
struct Markers {
    /// The highest number that a barrier waits for.
    wanted: u64,
    sent: u64,
    sent_at: Option<Instant>,
    returned: u64,
}

impl Peer {
    fn position(&self, source: Source) -> Option<&Position> {
        let positions = &self.heartbeat.as_ref()?.positions;
        positions.get(positions.binary_search_by_key(&source, |position| position.source).ok()?)
    }
}

impl Log {
    pub fn new(own: Source, stored: Vec<Position>, timing: Timing) -> Self {
        Self {
            own,
            timing,
            positions: Positions::restore(stored),
            peers: BTreeMap::new(),
            last_batch: 0,
            confirmed_batch: 0,
            is_skipping: false,
            skipped: 0,
            heartbeat_at: None,
            aged_at: None,
            read_at: None,
            join: Some(Join::default()),
            fetch: None,
            fetches: 0,
            markers: Markers::default(),
            is_alone: false,
        }
    }

    pub fn positions(&self) -> Vec<Position> {
        self.positions.all().collect()
    }

    /// Its queue is bound and has a new consumer. `others` were counted after that.
    pub fn begin_reading(&mut self, others: usize, now: Instant) {
        self.read_at = Some(now);
        self.markers.sent_at = None;
        self.join_again(Some(others));
    }

    pub fn stop_reading(&mut self) {
        self.read_at = None;
    }

    fn join_again(&mut self, others: Option<usize>) {
        self.join = Some(Join { others, ..Join::default() });
        self.heartbeat_at = None;
    }

    pub fn own(&self) -> Source {
        self.own
    }

    /// The journal has events that no batch will carry. The others find a gap, and fetch a snapshot.
    pub fn skip_batch(&mut self) {
        self.is_skipping = true;
        self.send_heartbeat();
    }

    /// Makes a heartbeat due at once.
    pub fn send_heartbeat(&mut self) {
        self.heartbeat_at = None;
    }

    pub fn is_heartbeat_due(&self, now: Instant) -> bool {
        self.heartbeat_at.is_none_or(|at| now >= at + self.timing.heartbeat)
    }

    pub fn confirmed_batch(&self) -> u64 {
        self.confirmed_batch
    }

    /// The number of its last batch that has come back through its own queue.
    pub fn returned_batch(&self) -> u64 {
        self.positions.merged(self.own)
    }

    /// No other journal has a queue, so events need not be sent. A gateway that comes later fetches a snapshot.
    pub fn is_alone(&self) -> bool {
        self.is_alone
    }

    /// Whether it has every event that it knows to have been confirmed, and is hearing of new ones.
    pub fn is_caught_up(&self, now: Instant) -> bool {
        // An unknown source is one from before this gateway joined, which a returning journal has brought along.
        self.join.is_none()
            && self.is_reading(now)
            && self.positions.gaps().all(|gap| gap.is_unknown_source || !self.may_close(&gap, now))
    }

    /// The same, and it also has what returning journals have brought along.
    pub fn has_everything(&self, now: Instant) -> bool {
        self.is_caught_up(now) && self.positions.gaps().all(|gap| !self.may_close(&gap, now))
    }

    pub fn is_reading(&self, now: Instant) -> bool {
        self.read_at.is_some_and(|at| now < at + self.timing.silence)
    }

    fn may_close(&self, gap: &Gap, now: Instant) -> bool {
        gap.since.is_some_and(|since| now < since + self.timing.silence) || self.able_to_close(gap).next().is_some()
    }

    fn able_to_close(&self, gap: &Gap) -> impl Iterator<Item = Source> {
        let is_able = |(source, peer): &(&Source, &Peer)| {
            **source == gap.source || peer.position(gap.source).is_some_and(|it| it.merged > gap.merged)
        };
        self.peers.iter().filter(is_able).map(|(source, _)| *source)
    }

    pub fn begin_barrier(&mut self) -> Barrier {
        self.markers.wanted = self.markers.sent + 1;
        Barrier(self.markers.wanted)
    }

    pub fn has_passed(&self, barrier: Barrier, now: Instant) -> bool {
        self.has_returned(barrier) && self.is_caught_up(now)
    }

    /// Whether all that its queue had before the barrier has been merged, whatever may be missing from that.
    pub fn has_returned(&self, barrier: Barrier) -> bool {
        self.markers.returned >= barrier.0
    }

    /// The header of the next batch. `None` if one is in flight, or if there is nothing to say.
    pub fn next_batch(&mut self, has_events: bool, now: Instant) -> Option<Header> {
        let is_heartbeat = self.is_heartbeat_due(now);
        if self.confirmed_batch < self.last_batch || self.read_at.is_none() || !(has_events || is_heartbeat) {
            return None;
        }
        if std::mem::take(&mut self.is_skipping) {
            self.last_batch += 1;
            self.skipped = self.last_batch;
        }
        self.last_batch += 1;
        let heartbeat = is_heartbeat.then(|| self.heartbeat(now));
        Some(Header::Batch { from: self.own, number: self.last_batch, heartbeat })
    }

    fn heartbeat(&mut self, now: Instant) -> Heartbeat {
        let Timing { heartbeat, remember, .. } = self.timing;
        if self.aged_at.is_none_or(|at| now >= at + heartbeat) {
            self.aged_at = Some(now);
            self.positions.age(heartbeat, remember);
        }
        self.heartbeat_at = Some(now);
        let is_wanted = |own: &Position| {
            let mut theirs = self.peers.values().filter_map(|peer| peer.position(own.source));
            theirs.any(|it| it.merged < it.latest && it.merged < own.merged)
        };
        let is_advertised =
            |it: &Position| it.quiet_for < self.timing.advertise || it.merged < it.latest || is_wanted(it);
        Heartbeat {
            positions: self.positions.all().filter(is_advertised).collect(),
            is_caught_up: self.is_caught_up(now),
            join: self
                .join
                .as_mut()
                .map(|join| JoinRequest { batch: *join.batch.get_or_insert(self.last_batch), others: join.others }),
        }
    }

    pub fn batch_confirmed(&mut self) {
        self.confirmed_batch = self.last_batch;
    }

    /// The header for a page that answers `request`. Call it before that page is read.
    pub fn page_for(&self, request: &Header) -> Option<impl Fn(Option<Cursor>) -> Header + use<>> {
        let Header::PageRequest { from: to, to: from, snapshot, cursor } = request.clone() else { return None };
        let positions = if cursor.is_empty() { self.positions() } else { Vec::new() };
        (from == self.own).then_some(move |next| Header::Page {
            from,
            to,
            snapshot,
            cursor: cursor.clone(),
            next,
            positions: positions.clone(),
        })
    }

    pub fn receive(&mut self, header: &Header, now: Instant) {
        match header {
            Header::Batch { from, number, .. } if *from == self.own => self.own_batch_returned(*number, now),
            Header::Batch { from, number, heartbeat } => {
                self.positions.add_batch(*from, *number, now);
                heartbeat.iter().flat_map(|it| &it.positions).filter(|it| it.source != self.own).for_each(|position| {
                    self.positions.hear_of(position, now);
                });
                self.hear_from(*from, heartbeat.as_ref(), now);
            }
            Header::Marker { from, number, confirmed } if *from == self.own => {
                self.markers.returned = self.markers.returned.max(*number);
                if self.positions.merged(self.own) < *confirmed && self.join.is_none() {
                    self.join_again(None);
                }
            }
            Header::Marker { .. } => {}
            Header::PageRequest { from, .. } => self.hear_from(*from, None, now),
            Header::Page { from, to, snapshot, cursor, next, positions } => {
                let fetch = self.fetch.as_mut().filter(|fetch| fetch.sender == *from && *to == self.own);
                if let Some(covered) =
                    fetch.and_then(|it| it.add_page(*snapshot, cursor, next.clone(), positions.clone()))
                {
                    covered.iter().filter(|it| it.source != self.own).for_each(|it| self.positions.add_all(it, now));
                    self.fetch = None;
                }
            }
        }
    }

    fn own_batch_returned(&mut self, number: u64, now: Instant) {
        let next = self.returned_batch() + 1;
        if number > next + u64::from(next == self.skipped) || !self.is_reading(now) {
            self.join_again(None);
        }
        self.read_at = self.read_at.map(|_| now);
        self.add_own(number, now);
        if let Some(join) = self.join.as_mut().filter(|join| join.batch.is_some_and(|first| number >= first)) {
            join.returned_at.get_or_insert(now);
        }
    }

    fn add_own(&mut self, number: u64, now: Instant) {
        let position = Position { source: self.own, merged: number, latest: number, quiet_for: Default::default() };
        self.positions.add_all(&position, now);
    }

    fn hear_from(&mut self, source: Source, heartbeat: Option<&Heartbeat>, now: Instant) {
        // An earlier run of this journal has ended.
        if source.journal == self.own.journal {
            return;
        }
        self.is_alone = false;
        let peer = self.peers.entry(source).or_insert(Peer { heard_at: now, heartbeat: None });
        peer.heard_at = now;
        if let Some(heartbeat) = heartbeat {
            let earlier = peer.heartbeat.replace(heartbeat.clone());
            if heartbeat.join.is_some() && heartbeat.join != earlier.and_then(|it| it.join) {
                self.heartbeat_at = None;
            }
        }
    }

    /// Call it after any other call, and several times in a [`Timing::reordering`]. It returns the messages to send, apart
    /// from batches. Those that get lost are sent again.
    pub fn tick(&mut self, now: Instant) -> Vec<Header> {
        if !self.is_reading(now) {
            return Vec::new();
        }
        self.peers.retain(|_, peer| now < peer.heard_at + self.timing.silence);
        if self.has_all_answers(now) && self.positions.gaps().all(|gap| !self.may_close(&gap, now)) {
            self.join = None;
        }
        self.go_alone_if_possible();
        self.marker(now).into_iter().chain(self.page_request(now)).collect()
    }

    /// It waits for every gateway, because a batch that was routed before this queue was bound may still be on its way to
    /// the others. Its sender's answer shows that.
    fn has_all_answers(&self, now: Instant) -> bool {
        let Some(Join { batch: Some(batch), returned_at: Some(returned_at), others }) = self.join else { return false };
        let has_answered = |peer: &&Peer| peer.position(self.own).is_some_and(|it| it.latest >= batch);
        let answers: Vec<_> = self.peers.values().filter(has_answered).filter_map(|it| it.heartbeat.as_ref()).collect();
        // A gateway that came after this one's count must not stand in for one that was counted. Its own count has both.
        let expected = others.map(|own| answers.iter().filter_map(|it| it.join?.others).fold(own, usize::max));
        let Timing { heartbeat, silence, .. } = self.timing;
        let patience = if answers.iter().any(|answer| answer.is_caught_up) { heartbeat } else { silence };
        expected.is_some_and(|expected| answers.len() >= expected) || now >= returned_at + patience
    }

    fn go_alone_if_possible(&mut self) {
        let is_idle = self.confirmed_batch == self.last_batch && self.positions.merged(self.own) == self.last_batch;
        if !self.is_alone
            && is_idle
            && self.join.is_none()
            && self.peers.is_empty()
            && !self.positions.has_other_journal(self.own.journal, self.timing.queue_expiry)
        {
            self.is_alone = true;
        }
    }

    fn marker(&mut self, now: Instant) -> Option<Header> {
        let Markers { wanted, sent, sent_at, returned } = &mut self.markers;
        let is_in_flight = returned < sent && sent_at.is_some_and(|at| now < at + self.timing.heartbeat);
        if returned >= wanted || is_in_flight {
            return None;
        }
        *sent += 1;
        *sent_at = Some(now);
        Some(Header::Marker { from: self.own, number: *sent, confirmed: self.confirmed_batch })
    }

    fn page_request(&mut self, now: Instant) -> Option<Header> {
        let has_gap = self.positions.gaps().next().is_some();
        self.fetch.take_if(|fetch| !has_gap || !self.peers.contains_key(&fetch.sender));
        if self.fetch.is_none() {
            let sender = self.best_sender(now)?;
            self.fetches += 1;
            self.fetch = Some(Fetch::new(sender, self.fetches));
        }
        self.fetch.as_mut()?.request(self.own, self.timing.silence, now)
    }

    /// The gateway whose snapshot closes the most gaps. The rest of a backlog may close them, so that is read first.
    fn best_sender(&self, now: Instant) -> Option<Source> {
        if self.join.as_ref().is_some_and(|join| join.returned_at.is_none()) {
            return None;
        }
        // A source has one batch in flight, so only its latest can still be on its way.
        let is_lasting = |gap: &Gap| {
            gap.latest > gap.merged + 1 || gap.since.is_none_or(|since| now >= since + self.timing.reordering)
        };
        let mut closed: BTreeMap<Source, usize> = BTreeMap::new();
        for gap in self.positions.gaps().filter(is_lasting) {
            self.able_to_close(&gap).for_each(|source| *closed.entry(source).or_default() += 1);
        }
        closed.into_iter().max_by_key(|(source, gaps)| (*gaps, self.peers[source].heard_at)).map(|(source, _)| source)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::message::MessageId;

    const TIMING: Timing = Timing::DEFAULT;

    fn source(journal: u8) -> Source {
        Source { journal: MessageId::from_bytes(&[journal; 16]).unwrap(), run: 1 }
    }

    fn sent(log: &mut Log, now: Instant) -> Header {
        let batch = log.next_batch(true, now).unwrap();
        log.batch_confirmed();
        batch
    }

    /// Sends a batch that every gateway reads.
    fn broadcast(logs: &mut [Log], sender: usize, now: Instant) {
        let batch = sent(&mut logs[sender], now);
        for log in logs {
            log.receive(&batch, now);
            log.tick(now);
        }
    }

    fn joined(now: Instant) -> [Log; 2] {
        let mut logs = [1, 2].map(|journal| Log::new(source(journal), Vec::new(), TIMING));
        logs.iter_mut().for_each(|log| log.begin_reading(1, now));
        [0, 1, 0].into_iter().for_each(|sender| broadcast(&mut logs, sender, now));
        assert!(logs.iter().all(|log| log.is_caught_up(now)));
        logs
    }

    fn passes_barrier(log: &mut Log, now: Instant) -> bool {
        let barrier = log.begin_barrier();
        log.tick(now).iter().for_each(|marker| log.receive(marker, now));
        log.has_passed(barrier, now)
    }

    #[test]
    fn one_marker_serves_the_barriers_before_it_and_no_later_one() {
        let now = Instant::now();
        let [mut log, _] = joined(now);
        let before = [log.begin_barrier(), log.begin_barrier()];
        let [marker] = &log.tick(now)[..] else { panic!("one marker") };
        let after = log.begin_barrier();
        assert!(!log.has_passed(before[0], now));
        log.receive(marker, now);
        assert_eq!([before[0], before[1], after].map(|barrier| log.has_passed(barrier, now)), [true, true, false]);
    }

    #[test]
    fn a_lost_batch_of_another_gateway_holds_barriers_until_its_snapshot_has_come() {
        let now = Instant::now();
        let mut logs = joined(now);
        sent(&mut logs[1], now);
        let next = sent(&mut logs[1], now);
        logs.iter_mut().for_each(|log| log.receive(&next, now));
        let [request] = &logs[0].tick(now)[..] else { panic!("one request") };
        assert!(!passes_barrier(&mut logs[0], now));

        let page = logs[1].page_for(request).unwrap()(None);
        logs[0].receive(&page, now);
        assert!(passes_barrier(&mut logs[0], now));
    }

    #[test]
    fn a_lost_batch_of_its_own_shows_that_others_may_be_lost() {
        let now = Instant::now();
        let [mut by_marker, mut by_batch] = joined(now);
        sent(&mut by_marker, now);
        assert!(!passes_barrier(&mut by_marker, now));

        sent(&mut by_batch, now);
        let next = sent(&mut by_batch, now);
        by_batch.receive(&next, now);
        assert!(!by_batch.is_caught_up(now));
    }

    #[test]
    fn a_gateway_whose_batches_do_not_come_back_is_not_caught_up() {
        let now = Instant::now();
        let [log, _] = joined(now);
        assert!(log.is_caught_up(now + TIMING.silence - Duration::from_millis(1)));
        assert!(!log.is_caught_up(now + TIMING.silence));
    }

    #[test]
    fn a_quiet_source_is_named_again_for_a_gateway_that_lacks_it() {
        let now = Instant::now();
        let old = |merged| vec![Position { source: source(9), merged, latest: 5, quiet_for: TIMING.advertise }];
        let mut logs = [Log::new(source(1), old(3), TIMING), Log::new(source(2), old(5), TIMING)];
        logs.iter_mut().for_each(|log| log.begin_reading(1, now));
        [0, 1].into_iter().for_each(|sender| broadcast(&mut logs, sender, now));
        assert_eq!(logs[0].fetch.as_ref().map(|fetch| fetch.sender), Some(source(2)));
    }

    #[test]
    fn a_heartbeat_from_before_the_request_is_no_answer() {
        let now = Instant::now();
        let mut logs = joined(now);
        logs[0].begin_reading(1, now);
        broadcast(&mut logs, 0, now);
        assert!(!logs[0].is_caught_up(now));
        broadcast(&mut logs, 1, now);
        assert!(logs[0].is_caught_up(now));
    }
}
