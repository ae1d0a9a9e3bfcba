//! Several gateways over a fake broker, with seeded faults.
//!
//! It checks that no barrier passes before an event that was confirmed ahead of it, and that each gateway ends with every
//! event whose first journal still has it. A failure names its seed.

mod broker;
mod gateway;

use std::{collections::BTreeSet, time::Duration};

use rand::{Rng, SeedableRng, rngs::StdRng, seq::IndexedRandom};

use self::{
    broker::{Broker, Message},
    gateway::{Disk, Process},
};
use super::{Header, Source, Timing};

type Event = u32;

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
    Import,
}

/// Mistakes of a driver, which the simulation must catch.
#[derive(Clone, Copy, Debug, PartialEq)]
enum PlantedFault {
    OneSourceForAllRuns,
    CountsNoOthers,
    DropsEventsWhileOffline,
    MergesOnlyTheFirstPage,
    SendsNoMarker,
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
    /// In the order of their confirms.
    confirmed: Vec<Event>,
    checks_barriers: bool,
    planted: Option<PlantedFault>,
    barriers: usize,
    snapshots: usize,
}

struct Host {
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
        if let Some(queue) = self.broker.queues.get_mut(&disk.journal) {
            let count = self.random.random_range(0..=queue.ready.len());
            queue.ready.drain(..count);
        }
    }

    fn steps_up_to(&mut self, least: Duration, most: Duration) -> usize {
        self.random.random_range(least.div_duration_f64(STEP) as usize..most.div_duration_f64(STEP) as usize)
    }
}

impl Host {
    fn new(world: &mut World) -> Self {
        let disk = Disk::new(&mut world.random);
        Self { backup: disk.clone(), disk, process: None, fault: None }
    }

    fn inject(&mut self, fault: Fault, new_event: Event, world: &mut World) {
        let Some(process) = self.process.as_mut().filter(|_| self.fault.is_none()) else { return };
        let steps = match fault {
            Fault::Restart => world.steps_up_to(STEP, TIMING.queue_expiry / 2),
            Fault::Pause => world.steps_up_to(TIMING.silence * 5 / 4, TIMING.advertise * 2),
            Fault::Drop | Fault::Import => 0,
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
                let queue = &mut world.broker.queues.get_mut(&self.disk.journal).into_iter().map(|it| &mut it.ready);
                queue.for_each(|ready| drop(ready.pop_back()));
            }
            Fault::Import => {
                self.disk.events.insert(new_event);
                self.disk.own.insert(new_event);
                process
                    .log
                    .add_unsent_events(Source { journal: self.disk.journal, run: world.random.random() }, process.now);
                self.disk.positions = process.log.positions();
            }
            _ => {
                process.disconnect(&self.disk, world, false);
                self.process = None;
            }
        }
        match fault {
            Fault::LostDisk => *self = Self { fault: self.fault, ..Self::new(world) },
            Fault::OldBackup => self.disk = self.backup.clone(),
            _ => {}
        }
    }

    fn step(&mut self, new_event: Option<Event>, world: &mut World) -> Result<(), String> {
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
        if let Some(event) = new_event.filter(|_| !matches!(self.fault, Some((Fault::Pause, _)))) {
            process.record(&mut self.disk, event, world.planted);
        }
        if self.fault.is_some() {
            return Ok(());
        }
        if !process.is_connected {
            process.connect(&self.disk, world);
        }
        if world.random.random_ratio(1, 300) {
            self.backup = self.disk.clone();
        }
        process.step(&mut self.disk, world)
    }

    fn is_proven(&self) -> bool {
        self.fault.is_none() && self.process.as_ref().is_some_and(|it| it.is_proven && it.log.is_caught_up(it.now))
    }
}

fn run(scenario: Scenario, seed: u64) -> Result<World, String> {
    let mut world = World {
        random: StdRng::seed_from_u64(seed),
        broker: Broker::default(),
        confirmed: Vec::new(),
        checks_barriers: scenario.spares_one,
        planted: scenario.planted,
        barriers: 0,
        snapshots: 0,
    };
    let mut hosts: Vec<_> = (0..scenario.gateways).map(|_| Host::new(&mut world)).collect();
    let healing = (TIMING.remember * 3 / 2).div_duration_f64(STEP) as usize;
    let mut spared = 0;
    for step in 0..STEPS + healing {
        let (is_busy, new_event) = (step < STEPS, step as Event);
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
        fault.inspect(|fault| hosts[chosen].inject(**fault, new_event, &mut world));
        for (index, host) in hosts.iter_mut().enumerate() {
            let stepped = host.step((has_event && index == chosen).then_some(new_event), &mut world);
            stepped.map_err(|error| format!("seed {seed}, step {step}, gateway {index}: {error}"))?;
        }
        world.broker.pass(STEP, TIMING.queue_expiry);
    }
    let mut all: BTreeSet<Event> = hosts.iter().flat_map(|host| &host.disk.own).copied().collect();
    all.extend(world.confirmed.iter().filter(|_| scenario.spares_one));
    for (index, host) in hosts.iter().enumerate() {
        if let Some(event) = all.difference(&host.disk.events).next() {
            return Err(format!("seed {seed}: gateway {index} never got event {event}"));
        }
        if !host.process.as_ref().is_some_and(|it| it.is_proven && host.disk.unsent.is_empty()) {
            return Err(format!("seed {seed}: gateway {index} never caught up"));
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
        Fault::Import,
    ],
    spares_one: true,
    planted: None,
};

#[test]
fn no_barrier_passes_an_event_while_one_gateway_has_it() {
    for seed in seeds() {
        let world = run(Scenario { gateways: 2 + seed as usize % 4, ..ONE_SPARED }, seed).unwrap();
        assert!(world.barriers > 100 && world.snapshots > 0, "seed {seed} tried too little");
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
    for fault in [OneSourceForAllRuns, CountsNoOthers, DropsEventsWhileOffline, MergesOnlyTheFirstPage, SendsNoMarker] {
        assert!(seeds().any(|seed| run(Scenario { planted: Some(fault), ..ONE_SPARED }, seed).is_err()), "{fault:?}");
    }
}
