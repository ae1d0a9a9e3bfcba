//! A gateway that drives a [`Log`], with a disk that outlasts it.

use std::time::{Duration, Instant};

use jiff::{SignedDuration, Timestamp};
use rand::Rng;

use super::{
    BROKER, PlantedFault, TIMING, World,
    broker::{Message, Routed},
    groups::Groups,
    work::{Promise, Work},
};
use crate::{
    cluster::log::{Barrier, Header, Log, Position, Source},
    journal::{
        ClusterTags, Event, UnsentEvents,
        simulated::{Memory, Simulated},
    },
    message::MessageId,
};

const MAX_BYTES: usize = 4096;

#[derive(Clone)]
pub struct Disk {
    pub queue: MessageId,
    /// The journal, as it was when its process last ended.
    pub journal: Memory,
    pub positions: Vec<Position>,
    pub groups: Groups,
    /// The promises that were made here.
    pub own: Vec<Promise>,
}

pub struct Process {
    pub log: Log,
    pub journal: Simulated,
    /// Its clock runs at this many percent of the true speed.
    speed: u32,
    pub now: Instant,
    /// Its time of day, which is also off by up to half a minute.
    pub wall: Timestamp,
    pub is_connected: bool,
    /// The number of the journal's next unsent event.
    next_event: u64,
    /// The batches that the stored positions do not cover, each with the `next_event` after it.
    unsaved: Vec<(u64, u64)>,
    /// The promises whose events are in no batch yet.
    unsent: Vec<Promise>,
    has_news: bool,
    batch: Option<Batch>,
    /// With the number of promises that had been confirmed when it began.
    barrier: Option<(Barrier, usize)>,
    /// How many of those it has been found to keep.
    checked: usize,
    /// Whether a barrier has passed since the last fault.
    pub is_proven: bool,
}

struct Batch {
    message: Message,
    /// How far the broker has got with it.
    routed: Option<Routed>,
    next_event: u64,
    promises: Vec<Promise>,
}

impl Disk {
    pub fn new(host: usize, world: &mut World) -> Self {
        let queue = MessageId::from(world.random.random::<u128>());
        let key =
            if world.planted == Some(PlantedFault::ReportsGroupsByName) { host.to_string() } else { queue.to_string() };
        let journal = Simulated::open(Memory::default(), &world.config).survivor();
        Self { queue, journal, positions: Vec::new(), groups: Groups::new(key), own: Vec::new() }
    }
}

fn encode(mut events: Vec<Event>, planted: Option<PlantedFault>) -> Vec<u8> {
    events.retain(|event| match (planted, event) {
        (Some(PlantedFault::SendsNoCancellations), Event::Facts(_)) => false,
        (Some(PlantedFault::SendsOnlyOpenLeases), Event::Record(record)) => {
            record.0.progress.lease.as_ref().is_none_or(|lease| !lease.is_finished())
        }
        _ => true,
    });
    Event::encode_all(events, &ClusterTags(if planted == Some(PlantedFault::SendsNoKeys) { vec![] } else { vec![1] }))
}

impl Process {
    pub fn start(disk: &Disk, world: &mut World) -> Self {
        let run = if world.planted == Some(PlantedFault::OneSourceForAllRuns) { 0 } else { world.random.random() };
        Self {
            log: Log::new(Source { journal: disk.queue, run }, disk.positions.clone(), TIMING),
            journal: Simulated::open(disk.journal.clone(), &world.config),
            speed: world.random.random_range(90..=110),
            now: Instant::now(),
            wall: world.now + SignedDuration::from_secs(world.random.random_range(-30..=30)),
            is_connected: false,
            next_event: 0,
            unsaved: Vec::new(),
            unsent: Vec::new(),
            has_news: true,
            batch: None,
            barrier: None,
            checked: 0,
            is_proven: false,
        }
    }

    pub fn work(&mut self) -> Work<'_> {
        Work { journal: &mut self.journal, now: self.wall }
    }

    pub fn pass(&mut self, time: Duration) {
        self.now += time * self.speed / 100;
        self.wall += time * self.speed / 100;
    }

    pub fn connect(&mut self, disk: &Disk, world: &mut World) {
        let others = world.broker.consume(disk.queue);
        let others = if world.planted == Some(PlantedFault::CountsNoOthers) { 0 } else { others };
        self.log.begin_reading(others, self.now);
        self.is_connected = true;
    }

    /// The batch in flight reaches all the other queues, or with `is_node_lost` no more of them.
    pub fn disconnect(&mut self, disk: &Disk, world: &mut World, is_node_lost: bool) {
        world.broker.close(disk.queue);
        if !is_node_lost {
            self.finish_routing(world);
        }
        self.batch.iter_mut().for_each(|batch| batch.routed = None);
        self.log.stop_reading();
        self.is_connected = false;
        self.is_proven = false;
    }

    /// The broker does not wait for a gateway that stands still.
    pub fn finish_routing(&mut self, world: &mut World) {
        if let Some(Batch { routed: Some(Routed { message, queues }), .. }) = &mut self.batch {
            queues.drain(..).for_each(|queue| world.broker.enqueue(queue, message.clone()));
        }
    }

    pub fn promise(&mut self, promise: Promise, disk: &mut Disk, world: &mut World) {
        disk.own.push(promise);
        world.promised.push(promise);
        self.unsent.push(promise);
        self.has_news = true;
        if !self.is_connected && world.planted == Some(PlantedFault::DropsEventsWhileOffline) {
            self.next_event = self.read_unsent().next;
        }
    }

    /// The journal lists no events for now, as when the list is full.
    pub fn add_gap(&mut self) {
        self.journal.journal.add_gap(BROKER.into());
        self.has_news = true;
    }

    pub fn has_sent_all(&self) -> bool {
        self.unsaved.is_empty() && (self.unsent.is_empty() || self.log.is_alone())
    }

    pub fn step(&mut self, disk: &mut Disk, world: &mut World) -> Result<(), String> {
        self.send_batch(world);
        for _ in 0..world.random.random_range(0..40) {
            let Some(queue) = world.broker.queues.get_mut(&disk.queue) else { break };
            let Some(message) = queue.ready.pop_front() else { break };
            queue.unacked.push(message.clone());
            self.receive(message, world);
            self.tick(world)?;
        }
        if world.random.random_ratio(1, 3) {
            let covered = self.unsaved.extract_if(.., |(batch, _)| *batch <= self.log.returned_batch());
            let (journal, sent) = (self.journal.journal.clone(), covered.last().map_or(0, |(_, next)| next));
            self.journal.serve(journal.save_log(BROKER.into(), Vec::new(), sent), self.wall).unwrap();
            self.journal.run_maintenance(self.wall);
            disk.positions = self.log.positions();
            world.broker.queues.get_mut(&disk.queue).into_iter().for_each(|queue| queue.unacked.clear());
        }
        if self.barrier.is_none() && world.random.random_ratio(1, 4) {
            self.barrier = Some((self.log.begin_barrier(), world.confirmed.len()));
        }
        self.tick(world)
    }

    fn read_unsent(&mut self) -> UnsentEvents {
        let journal = self.journal.journal.clone();
        self.journal.serve(journal.unsent_events(BROKER.into(), self.next_event, MAX_BYTES), self.wall).unwrap()
    }

    fn make_batch(&mut self, world: &World) -> Option<Batch> {
        if self.log.is_alone() {
            self.add_gap();
        }
        let unsent = if self.has_news && !self.log.is_alone() { self.read_unsent() } else { UnsentEvents::default() };
        self.has_news = unsent.has_more || self.log.is_alone();
        if unsent.has_gap {
            self.log.skip_batch();
            // They reach the others only if this gateway lives to give a snapshot.
            self.unsent.clear();
        }
        let header = self.log.next_batch(!unsent.events.is_empty(), self.now)?;
        let promises = if self.has_news { Vec::new() } else { std::mem::take(&mut self.unsent) };
        let message = Message { header, events: encode(unsent.events, world.planted) };
        Some(Batch { message, routed: None, next_event: unsent.next, promises })
    }

    fn send_batch(&mut self, world: &mut World) {
        if self.batch.is_none() {
            self.batch = self.make_batch(world);
        }
        let Some(Batch { message, routed, next_event, promises }) = &mut self.batch else { return };
        let is_new = routed.is_none();
        let Routed { queues, .. } = routed.get_or_insert_with(|| world.broker.route(message.clone()));
        for queue in queues.extract_if(.., |_| !is_new || world.random.random_ratio(2, 3)) {
            world.broker.enqueue(queue, message.clone());
        }
        if let (true, Header::Batch { number, .. }) = (queues.is_empty(), &message.header) {
            world.confirmed.append(promises);
            if *next_event > self.next_event {
                self.next_event = *next_event;
                self.unsaved.push((*number, *next_event));
            }
            self.log.batch_confirmed();
            self.batch = None;
        }
    }

    fn receive(&mut self, Message { header, events }: Message, world: &mut World) {
        let journal = self.journal.journal.clone();
        let is_later_page = matches!(&header, Header::Page { cursor, .. } if !cursor.is_empty());
        if !(events.is_empty() || is_later_page && world.planted == Some(PlantedFault::MergesOnlyTheFirstPage)) {
            let events = Event::decode_all(&events, Some(BROKER), &ClusterTags(vec![1])).unwrap();
            self.journal.serve(journal.merge(events, false), self.wall).unwrap();
        }
        self.log.receive(&header, self.now);
        if let (Header::PageRequest { cursor, .. }, Some(page)) = (&header, self.log.page_for(&header)) {
            world.snapshots += usize::from(cursor.is_empty());
            let snapshot = journal.snapshot(BROKER.into(), cursor.clone(), MAX_BYTES);
            let (events, next) = self.journal.serve(snapshot, self.wall).unwrap();
            world.send(Message { header: page(next), events: encode(events, world.planted) });
        }
    }

    fn tick(&mut self, world: &mut World) -> Result<(), String> {
        self.log.tick(self.now).into_iter().for_each(|header| world.send(Message { header, events: Vec::new() }));
        let has_passed = |(barrier, _): &mut (Barrier, usize)| match world.planted {
            Some(PlantedFault::SendsNoMarker) => self.log.is_caught_up(self.now),
            _ => self.log.has_passed(*barrier, self.now),
        };
        let Some((_, confirmed)) = self.barrier.take_if(has_passed) else { return Ok(()) };
        self.is_proven = true;
        world.barriers += 1;
        let unchecked = &world.confirmed[std::mem::replace(&mut self.checked, confirmed)..confirmed];
        match unchecked.iter().filter(|_| world.checks_barriers).find(|promise| !self.work().is_kept(**promise)) {
            Some(promise) => Err(format!("a barrier passed without {promise:?}")),
            None => Ok(()),
        }
    }
}
