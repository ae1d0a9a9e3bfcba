//! The commands that talk to a running gateway, over its public HTTP interface.
//!
//! Requests and answers are the types of [`api::model`](crate::api::model).

mod answer;
mod connection;
mod counted;
mod dead;
mod drain;
mod error;
mod find;
mod groups;
pub mod journal;
mod listen;
mod listing;
mod messages;
mod policy;
mod publish;
mod pull;
mod queue;
mod queues;
mod redrives;
mod remote;
mod replicas;
mod request;
mod schedules;
mod status;
mod topology;
mod work;

use std::{io, time::Duration};

use clap::Subcommand;
use tokio::signal::unix::{Signal, SignalKind, signal};

pub use self::{connection::Connection, work::watchdog};
use super::Failure;
use crate::message::duration;

#[derive(Subcommand)]
pub enum Command {
    Publish(publish::PublishArgs),
    Request(request::RequestArgs),
    Pull(pull::PullArgs),
    Settle(pull::SettleArgs),
    Work(work::WorkArgs),
    Listen(listen::ListenArgs),
    Status(status::StatusArgs),
    Queues(queues::QueuesArgs),
    Queue(queue::QueueArgs),
    Groups(groups::GroupsArgs),
    Schedules(schedules::SchedulesArgs),
    Topology(topology::TopologyArgs),
    Find(find::FindArgs),
    Messages(messages::MessagesArgs),
    Dead(dead::DeadArgs),
    Drain(drain::DrainArgs),
    Replicas(replicas::ReplicasArgs),
}

pub fn run(command: Command) -> Result<(), Failure> {
    block_on(async {
        match command {
            Command::Publish(arguments) => publish::run(arguments).await,
            Command::Request(arguments) => request::run(arguments).await,
            Command::Pull(arguments) => pull::run(arguments).await,
            Command::Settle(arguments) => pull::settle(arguments).await,
            Command::Work(arguments) => work::run(arguments).await,
            Command::Listen(arguments) => listen::run(arguments).await,
            Command::Status(arguments) => status::run(arguments).await,
            Command::Queues(arguments) => queues::run(arguments).await,
            Command::Queue(arguments) => queue::run(arguments).await,
            Command::Groups(arguments) => groups::run(arguments).await,
            Command::Schedules(arguments) => schedules::run(arguments).await,
            Command::Topology(arguments) => topology::run(arguments).await,
            Command::Find(arguments) => find::run(arguments).await,
            Command::Messages(arguments) => messages::run(arguments).await,
            Command::Dead(arguments) => dead::run(arguments).await,
            Command::Drain(arguments) => drain::run(arguments).await,
            Command::Replicas(arguments) => replicas::run(arguments).await,
        }
    })
}

pub fn block_on<T>(command: impl Future<Output = Result<T, Failure>>) -> Result<T, Failure> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(command);
    runtime.shutdown_background();
    result
}

fn parse_duration(text: &str) -> Result<Duration, String> {
    let parsed = duration::parse(text).map_err(|error| error.detail)?;
    if parsed > duration::YEAR { Err("it is longer than a year".into()) } else { Ok(parsed) }
}

/// SIGTERM and Ctrl-C. Once this exists, they no longer end the process.
struct Interrupts([Signal; 2]);

impl Interrupts {
    fn catch() -> io::Result<Self> {
        Ok(Self([signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?]))
    }

    async fn next(&mut self) {
        let [terminate, interrupt] = &mut self.0;
        tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
    }
}
