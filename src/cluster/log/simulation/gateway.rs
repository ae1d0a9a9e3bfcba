//! A gateway that drives a [`Log`], with a disk that outlasts it.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use rand::{Rng, rngs::StdRng};

use super::{
    Event, PlantedFault, TIMING, World,
    broker::{Message, Routed},
};
use crate::{
    cluster::log::{Barrier, Header, Log, Position, Source},
    message::MessageId,
};

const PAGE: usize = 40;

#[derive(Clone)]
pub struct Disk {
    pub journal: MessageId,
    pub events: BTreeSet<Event>,
    /// Those that began here.
    pub own: BTreeSet<Event>,
    pub unsent: Vec<Event>,
    pub positions: Vec<Position>,
}

pub struct Process {
    pub log: Log,
    /// Its clock runs at this many percent of the true speed.
    speed: u32,
    pub now: Instant,
    pub is_connected: bool,
    own: Source,
    /// Those of [`Disk::unsent`] that are in no batch yet.
    queued: Vec<Event>,
    /// The others that are confirmed, each with the number of its batch.
    confirmed: Vec<(u64, Event)>,
    /// Its batch in flight, and how far the broker has got with that.
    batch: Option<(Message, Option<Routed>)>,
    /// With the number of events that had been confirmed when it began.
    barrier: Option<(Barrier, usize)>,
    /// Whether a barrier has passed since the last fault.
    pub is_proven: bool,
}

impl Disk {
    pub fn new(random: &mut StdRng) -> Self {
        let journal = MessageId::from_bytes(&random.random::<[u8; 16]>()).unwrap();
        Self { journal, events: BTreeSet::new(), own: BTreeSet::new(), unsent: Vec::new(), positions: Vec::new() }
    }

    fn page(&self, cursor: &[u8]) -> (Vec<Event>, Option<Vec<u8>>) {
        let mut rest = self.events.range(cursor.try_into().map_or(0, Event::from_be_bytes)..).copied();
        (rest.by_ref().take(PAGE).collect(), rest.next().map(|next| next.to_be_bytes().into()))
    }
}

impl Process {
    pub fn start(disk: &Disk, world: &mut World) -> Self {
        let run = if world.planted == Some(PlantedFault::OneSourceForAllRuns) { 0 } else { world.random.random() };
        let (own, now) = (Source { journal: disk.journal, run }, Instant::now());
        Self {
            log: Log::new(own, disk.positions.clone(), TIMING),
            speed: world.random.random_range(90..=110),
            now,
            is_connected: false,
            own,
            queued: disk.unsent.clone(),
            confirmed: Vec::new(),
            batch: None,
            barrier: None,
            is_proven: false,
        }
    }

    pub fn pass(&mut self, time: Duration) {
        self.now += time * self.speed / 100;
    }

    pub fn connect(&mut self, disk: &Disk, world: &mut World) {
        let others = world.broker.consume(disk.journal);
        let others = if world.planted == Some(PlantedFault::CountsNoOthers) { 0 } else { others };
        self.log.begin_reading(others, self.now);
        self.is_connected = true;
    }

    /// The batch in flight reaches all the other queues, or with `is_node_lost` no more of them.
    pub fn disconnect(&mut self, disk: &Disk, world: &mut World, is_node_lost: bool) {
        world.broker.close(disk.journal);
        if !is_node_lost {
            self.finish_routing(world);
        }
        self.batch.iter_mut().for_each(|(_, routed)| *routed = None);
        self.log.stop_reading();
        self.is_connected = false;
        self.is_proven = false;
    }

    /// The broker does not wait for a gateway that stands still.
    pub fn finish_routing(&mut self, world: &mut World) {
        if let Some((_, Some(Routed { message, queues }))) = &mut self.batch {
            queues.drain(..).for_each(|queue| world.broker.enqueue(queue, message.clone()));
        }
    }

    pub fn record(&mut self, disk: &mut Disk, event: Event, planted: Option<PlantedFault>) {
        disk.events.insert(event);
        disk.own.insert(event);
        if self.log.is_alone() {
            disk.positions = self.log.positions();
        } else if self.is_connected || planted != Some(PlantedFault::DropsEventsWhileOffline) {
            disk.unsent.push(event);
            self.queued.push(event);
        }
    }

    pub fn step(&mut self, disk: &mut Disk, world: &mut World) -> Result<(), String> {
        self.send_batch(world);
        for _ in 0..world.random.random_range(0..40) {
            let Some(queue) = world.broker.queues.get_mut(&disk.journal) else { break };
            let Some(message) = queue.ready.pop_front() else { break };
            queue.unacked.push(message.clone());
            self.receive(message, disk, world);
            self.tick(disk, world)?;
        }
        if world.random.random_ratio(1, 3) {
            disk.positions = self.log.positions();
            let covered = disk.positions.iter().find(|it| it.source == self.own).map_or(0, |it| it.merged);
            for (_, event) in self.confirmed.extract_if(.., |(batch, _)| *batch <= covered) {
                disk.unsent.retain(|unsent| *unsent != event);
            }
            world.broker.queues.get_mut(&disk.journal).into_iter().for_each(|queue| queue.unacked.clear());
        }
        if self.barrier.is_none() && world.random.random_ratio(1, 4) {
            self.barrier = Some((self.log.begin_barrier(), world.confirmed.len()));
        }
        self.tick(disk, world)
    }

    fn send_batch(&mut self, world: &mut World) {
        if let Some(header) = self.log.next_batch(!self.queued.is_empty(), self.now) {
            self.batch = Some((Message { header, events: std::mem::take(&mut self.queued) }, None));
        }
        let Some((message, routed)) = &mut self.batch else { return };
        let is_new = routed.is_none();
        let Routed { queues, .. } = routed.get_or_insert_with(|| world.broker.route(message.clone()));
        for queue in queues.extract_if(.., |_| !is_new || world.random.random_ratio(2, 3)) {
            world.broker.enqueue(queue, message.clone());
        }
        if let (true, Header::Batch { number, .. }) = (queues.is_empty(), &message.header) {
            world.confirmed.extend(&message.events);
            self.confirmed.extend(message.events.iter().map(|event| (*number, *event)));
            self.log.batch_confirmed();
            self.batch = None;
        }
    }

    fn receive(&mut self, Message { header, events }: Message, disk: &mut Disk, world: &mut World) {
        let is_later_page = matches!(&header, Header::Page { cursor, .. } if !cursor.is_empty());
        if !(is_later_page && world.planted == Some(PlantedFault::MergesOnlyTheFirstPage)) {
            disk.events.extend(events);
        }
        self.log.receive(&header, self.now);
        if let (Header::PageRequest { cursor, .. }, Some(page)) = (&header, self.log.page_for(&header)) {
            world.snapshots += usize::from(cursor.is_empty());
            let (events, next) = disk.page(cursor);
            world.send(Message { header: page(next), events });
        }
    }

    fn tick(&mut self, disk: &Disk, world: &mut World) -> Result<(), String> {
        self.log.tick(self.now).into_iter().for_each(|header| world.send(Message { header, events: Vec::new() }));
        let has_passed = |(barrier, _): &mut (Barrier, usize)| match world.planted {
            Some(PlantedFault::SendsNoMarker) => self.log.is_caught_up(self.now),
            _ => self.log.has_passed(*barrier, self.now),
        };
        let Some((_, confirmed)) = self.barrier.take_if(has_passed) else { return Ok(()) };
        self.is_proven = true;
        world.barriers += 1;
        match world.confirmed[..confirmed].iter().find(|event| !disk.events.contains(event)) {
            Some(event) if world.checks_barriers => Err(format!("a barrier passed without event {event}")),
            _ => Ok(()),
        }
    }
}
