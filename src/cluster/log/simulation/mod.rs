//! Several gateways with real journals over a fake broker, with seeded faults and clocks that disagree.
//!
//! Callers use keys, schedule and cancel, and settle each other's leases. It checks that no barrier passes before the
//! journal keeps every promise that was confirmed ahead of it, and that each gateway ends up keeping every promise whose first
//! journal still has it. It also checks that no pending group is overtaken. A failure names its seed.

mod broker;
mod gateway;
mod groups;
mod work;

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use jiff::Timestamp;
use rand::{Rng, SeedableRng, rngs::StdRng, seq::IndexedRandom};

use self::{
    broker::{Broker, Message},
    gateway::{Disk, Process},
    work::Promise,
};
use super::{Header, Timing};
use crate::{
    config::Config,
    message::{MessageId, group::Bucket},
};

const BROKER: &str = "default";
const BUCKETS: Bucket = 3;
const STEP: Duration = Duration::from_millis(200);
const STEPS: usize = 1500;
/// The gateways have joined by this step.
const FIRST_FAULT: usize = 50;
/// The long times are cut, so that a run outlasts them.
const TIMING: Timing = Timing {
    queue_expiry: Duration::from_secs(20),
    advertise: Duration::from_secs(40),
    remember: Duration::from_secs(180),
    ..Timing::DEFAULT
};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    /// A kill and a start, before the queue expires.
    Restart,
    /// The same, for up to longer than the others remember it.
    Absence,
    LostDisk,
    OldBackup,
    /// The connection is lost with its node, so that a batch may reach only some queues.
    Partition,
    /// The process stands still, and a policy meanwhile drops the oldest messages of its queue.
    Pause,
    /// The same policy acts on the queue of a gateway that is killed.
    TrimWhileDown,
    /// A message vanishes from a queue that is being read.
    Drop,
    /// The journal gives up on listing its events.
    Gap,
}

/// Mistakes of a driver, which the simulation must catch.
#[derive(Clone, Copy, Debug, PartialEq)]
enum PlantedFault {
    OneSourceForAllRuns,
    CountsNoOthers,
    DropsEventsWhileOffline,
    MergesOnlyTheFirstPage,
    SendsNoMarker,
    SendsNoKeys,
    SendsNoCancellations,
    SendsOnlyOpenLeases,
    ReportsGroupsByName,
}

#[derive(Clone, Copy)]
struct Scenario {
    gateways: usize,
    faults: &'static [Fault],
    /// One gateway that is caught up is always spared. Only then is there a promise for barriers.
    spares_one: bool,
    planted: Option<PlantedFault>,
}

struct World {
    random: StdRng,
    broker: Broker,
    config: Config,
    now: Timestamp,
    promised: Vec<Promise>,
    /// In the order of their confirms.
    confirmed: Vec<Promise>,
    /// The journal that has each bucket's earliest pending message, by its queue, with the key of its report.
    pending: BTreeMap<Bucket, (MessageId, String)>,
    checks_barriers: bool,
    planted: Option<PlantedFault>,
    barriers: usize,
    snapshots: usize,
    groups_taken: usize,
}

struct Host {
    index: usize,
    disk: Disk,
    backup: Disk,
    process: Option<Process>,
    /// The fault that it is under, and for how many more steps.
    fault: Option<(Fault, usize)>,
}

impl World {
    fn send(&mut self, message: Message) {
        self.broker.enqueue(message.header.recipient().expect("it is no batch"), message);
    }

    fn trim(&mut self, disk: &Disk) {
        if let Some(queue) = self.broker.queues.get_mut(&disk.queue) {
            let count = self.random.random_range(0..=queue.ready.len());
            queue.ready.drain(..count);
        }
    }

    fn steps_up_to(&mut self, least: Duration, most: Duration) -> usize {
        self.random.random_range(least.div_duration_f64(STEP) as usize..most.div_duration_f64(STEP) as usize)
    }
}

impl Host {
    fn new(index: usize, world: &mut World) -> Self {
        let disk = Disk::new(index, world);
        Self { index, backup: disk.clone(), disk, process: None, fault: None }
    }

    fn inject(&mut self, fault: Fault, world: &mut World) {
        let Some(process) = self.process.as_mut().filter(|_| self.fault.is_none()) else { return };
        let steps = match fault {
            Fault::Restart => world.steps_up_to(STEP, TIMING.queue_expiry / 2),
            Fault::Pause => world.steps_up_to(TIMING.silence * 5 / 4, TIMING.advertise * 2),
            Fault::Drop | Fault::Gap => 0,
            _ if world.random.random_ratio(1, 4) => world.steps_up_to(STEP, TIMING.remember * 5 / 4),
            _ => world.steps_up_to(STEP, TIMING.queue_expiry),
        };
        self.fault = Some((fault, steps));
        match fault {
            Fault::Pause => {
                process.is_proven = false;
                process.finish_routing(world);
            }
            Fault::Partition => process.disconnect(&self.disk, world, true),
            Fault::Drop => {
                let queue = &mut world.broker.queues.get_mut(&self.disk.queue).into_iter().map(|it| &mut it.ready);
                queue.for_each(|ready| drop(ready.pop_back()));
            }
            Fault::Gap => process.add_gap(),
            _ => {
                process.disconnect(&self.disk, world, false);
                self.disk.journal = process.journal.survivor();
                self.process = None;
            }
        }
        match fault {
            Fault::LostDisk => *self = Self { fault: self.fault, ..Self::new(self.index, world) },
            Fault::OldBackup => {
                // What it had pending is lost, or is sent a second time.
                world.pending.retain(|_, (queue, _)| *queue != self.disk.queue);
                self.disk = self.backup.clone();
            }
            _ => {}
        }
    }

    fn step(&mut self, has_work: bool, world: &mut World) -> Result<(), String> {
        if let Some((fault, _)) = self.fault.take_if(|(_, steps)| *steps == 0)
            && matches!(fault, Fault::Pause | Fault::TrimWhileDown)
        {
            world.trim(&self.disk);
        }
        self.fault.iter_mut().for_each(|(_, steps)| *steps -= 1);
        if self.process.is_none() && self.fault.is_none() {
            self.process = Some(Process::start(&self.disk, world));
        }
        let Some(process) = &mut self.process else { return Ok(()) };
        process.pass(STEP);
        if has_work && !matches!(self.fault, Some((Fault::Pause, _))) {
            let promise = process.work().do_any(&world.promised, &mut world.random);
            process.promise(promise, &mut self.disk, world);
        }
        if self.fault.is_some() {
            return Ok(());
        }
        if !process.is_connected {
            process.connect(&self.disk, world);
        }
        if world.random.random_ratio(1, 300) {
            self.backup = Disk { journal: process.journal.survivor(), ..self.disk.clone() };
        }
        process.step(&mut self.disk, world)
    }

    /// The time by its clock, if other replicas can call it.
    fn answering_at(&self) -> Option<Timestamp> {
        self.process.as_ref().filter(|_| !matches!(self.fault, Some((Fault::Pause, _)))).map(|process| process.wall)
    }

    fn is_proven(&self) -> bool {
        self.fault.is_none() && self.process.as_ref().is_some_and(|it| it.is_proven && it.log.is_caught_up(it.now))
    }
}

/// A replica reviews its report, and exchanges reports with all that answer.
fn announce(hosts: &mut [Host], index: usize) {
    let Some(now) = hosts[index].answering_at() else { return };
    let mut own = hosts[index].disk.groups.clone();
    own.review(now);
    // A second round passes on what the first has brought.
    for _ in 0..2 {
        let answering = hosts.iter_mut().filter(|host| host.index != index && host.answering_at().is_some());
        answering.for_each(|host| own.exchange(&mut host.disk.groups));
    }
    hosts[index].disk.groups = own;
}

/// A replica takes a message of a group as pending, or sends those that it has, or an operator forgets a lost one.
fn change_groups(hosts: &mut [Host], index: usize, world: &mut World) -> Result<(), String> {
    let bucket = world.random.random_range(0..BUCKETS);
    let is_lost =
        world.pending.get(&bucket).is_some_and(|(queue, _)| hosts.iter().all(|host| host.disk.queue != *queue));
    let Disk { queue, groups, .. } = &mut hosts[index].disk;
    match world.random.random_range(0..8) {
        0 if is_lost => {
            let (lost, key) = world.pending[&bucket].clone();
            groups.forget(&key);
            world.pending.retain(|_, (holder, _)| *holder != lost);
        }
        0..4 => {
            groups.unsent.remove(&bucket);
            world.pending.retain(|other, (holder, _)| (*other, *holder) != (bucket, *queue));
        }
        _ if groups.may_take(bucket) => {
            let (holder, _) = world.pending.entry(bucket).or_insert((*queue, groups.key.clone()));
            if holder != queue && world.checks_barriers {
                return Err(format!("a pending message of bucket {bucket} was overtaken"));
            }
            groups.unsent.insert(bucket);
            world.groups_taken += 1;
        }
        _ => {}
    }
    announce(hosts, index);
    Ok(())
}

fn run(scenario: Scenario, seed: u64) -> Result<World, String> {
    let mut world = World {
        random: StdRng::seed_from_u64(seed),
        broker: Broker::default(),
        config: toml::from_str("[cluster]\nnode = 'a'\npeers = []").unwrap(),
        now: Timestamp::now(),
        promised: Vec::new(),
        confirmed: Vec::new(),
        pending: BTreeMap::new(),
        groups_taken: 0,
        checks_barriers: scenario.spares_one,
        planted: scenario.planted,
        barriers: 0,
        snapshots: 0,
    };
    let mut hosts: Vec<_> = (0..scenario.gateways).map(|index| Host::new(index, &mut world)).collect();
    let healing = (TIMING.remember * 3 / 2).div_duration_f64(STEP) as usize;
    let mut spared = 0;
    for step in 0..STEPS + healing {
        let is_busy = step < STEPS;
        if step == FIRST_FAULT {
            world.snapshots = 0;
        }
        let chosen = world.random.random_range(0..hosts.len());
        if hosts[chosen].is_proven() && world.random.random_ratio(1, 20) {
            spared = chosen;
        }
        let may_fail = is_busy && step >= FIRST_FAULT && !(scenario.spares_one && chosen == spared);
        let fault = scenario.faults.choose(&mut world.random).filter(|_| may_fail && world.random.random_ratio(1, 30));
        let has_event = is_busy && fault.is_none() && world.random.random_ratio(1, 5);
        fault.inspect(|fault| hosts[chosen].inject(**fault, &mut world));
        for index in 0..hosts.len() {
            let was_answering = hosts[index].answering_at().is_some();
            let mut stepped = hosts[index].step(has_event && index == chosen, &mut world);
            if !was_answering {
                announce(&mut hosts, index);
            } else if is_busy && index == chosen && world.random.random_ratio(1, 10) {
                stepped = stepped.and(change_groups(&mut hosts, index, &mut world));
            }
            stepped.map_err(|error| format!("seed {seed}, step {step}, gateway {index}: {error}"))?;
        }
        world.broker.pass(STEP, TIMING.queue_expiry);
        world.now += STEP;
    }
    let mut all: BTreeSet<Promise> = hosts.iter().flat_map(|host| &host.disk.own).copied().collect();
    all.extend(world.confirmed.iter().filter(|_| scenario.spares_one));
    for Host { index, process, .. } in &mut hosts {
        let process = process.as_mut().filter(|process| process.is_proven && process.has_sent_all());
        let process = process.ok_or_else(|| format!("seed {seed}: gateway {index} never caught up"))?;
        if let Some(promise) = all.iter().find(|promise| !process.work().is_kept(**promise)) {
            return Err(format!("seed {seed}: gateway {index} never came to keep {promise:?}"));
        }
    }
    Ok(world)
}

/// `SIMULATION_SEEDS` sets how many there are.
fn seeds() -> std::ops::Range<u64> {
    0..std::env::var("SIMULATION_SEEDS").map_or(20, |count| count.parse().unwrap())
}

const ONE_SPARED: Scenario = Scenario {
    gateways: 4,
    faults: &[
        Fault::Restart,
        Fault::Absence,
        Fault::LostDisk,
        Fault::OldBackup,
        Fault::Partition,
        Fault::Pause,
        Fault::TrimWhileDown,
        Fault::Gap,
    ],
    spares_one: true,
    planted: None,
};

#[test]
fn no_barrier_passes_an_event_while_one_gateway_has_it() {
    for seed in seeds() {
        let world = run(Scenario { gateways: 2 + seed as usize % 4, ..ONE_SPARED }, seed).unwrap();
        assert!(world.barriers > 100 && world.snapshots > 0 && world.groups_taken > 0, "seed {seed} tried too little");
    }
}

#[test]
fn the_gateways_agree_in_the_end_although_all_fail_at_once() {
    let faults = [ONE_SPARED.faults, &[Fault::Drop]].concat().leak();
    for seed in seeds() {
        run(Scenario { gateways: 2 + seed as usize % 3, faults, spares_one: false, planted: None }, seed).unwrap();
    }
}

#[test]
fn a_restart_costs_no_snapshot() {
    for seed in seeds() {
        assert_eq!(
            run(Scenario { faults: &[Fault::Restart], ..ONE_SPARED }, seed).unwrap().snapshots,
            0,
            "seed {seed}"
        );
    }
}

#[test]
fn a_lone_gateway_sends_no_events() {
    let world = run(Scenario { gateways: 1, faults: &[], ..ONE_SPARED }, 0).unwrap();
    assert!(world.confirmed.len() <= 1 && world.barriers > 100);
}

#[test]
fn it_catches_each_planted_fault() {
    use PlantedFault::*;
    for fault in [
        OneSourceForAllRuns,
        CountsNoOthers,
        DropsEventsWhileOffline,
        MergesOnlyTheFirstPage,
        SendsNoMarker,
        SendsNoKeys,
        SendsNoCancellations,
        SendsOnlyOpenLeases,
        ReportsGroupsByName,
    ] {
        assert!(seeds().any(|seed| run(Scenario { planted: Some(fault), ..ONE_SPARED }, seed).is_err()), "{fault:?}");
    }
}
