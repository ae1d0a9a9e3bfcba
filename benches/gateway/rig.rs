//! A broker, a gateway with a token, and the meters on both.

use std::{
    fs,
    time::{Duration, Instant},
};

use futures_util::future::BoxFuture;
use rustix::process::Pid;
use tokio::task::JoinSet;

use crate::support::{Amqp, Gateway, Node, Setup, free_ports};

pub const QUEUE: &str = "bench";
pub const BEARER: &str = "Bearer benchmark-secret";
const TOKEN: &str = "[[tokens]]\nname = 'bench'\nsecrets = ['benchmark-secret']\n\
                     grants = [{ queue = '*', allow = ['publish', 'consume'] }]";

pub struct Broker {
    pub node: Node,
    /// The address of the management API.
    pub management: String,
}

pub struct Rig<'a> {
    pub broker: &'a Broker,
    pub gateway: Gateway,
    pub amqp: Amqp,
}

/// A connected client. It gives the latency of each of its requests, if it times them.
pub type Worker = BoxFuture<'static, Vec<Duration>>;

pub struct Round {
    /// Messages a second.
    pub rate: f64,
    /// The median and the 99th percentile, in milliseconds.
    pub latency: Option<[f64; 2]>,
    /// Microseconds of processor time for each message, in the gateway, the broker and the clients.
    pub processor: [f64; 3],
}

impl Broker {
    pub fn start() -> Self {
        let port = free_ports();
        let config = format!("management.tcp.ip = 127.0.0.1\nmanagement.tcp.port = {port}");
        Self { node: Node::with_plugins(&config, "rabbitmq_management"), management: format!("127.0.0.1:{port}") }
    }
}

pub fn guarded(url: &str) -> Setup {
    crate::setup(url, QUEUE).toml(TOKEN)
}

/// The user and system time of a process.
pub fn processor_time(pid: impl std::fmt::Display) -> Duration {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap();
    let fields = stat.rsplit_once(") ").unwrap().1.split(' ');
    Duration::from_millis(10 * fields.skip(11).take(2).map(|ticks| ticks.parse::<u64>().unwrap()).sum::<u64>())
}

impl<'a> Rig<'a> {
    pub async fn new(broker: &'a Broker) -> Self {
        Self::of(broker, guarded(&broker.node.url()).start().await).await
    }

    pub async fn of(broker: &'a Broker, gateway: Gateway) -> Self {
        Self { broker, gateway, amqp: Amqp::to(&broker.node.url()).await }
    }

    /// Times workers that move `messages` between them.
    pub async fn time(&self, messages: usize, workers: Vec<Worker>) -> Round {
        self.time_server(self.gateway.pid(), messages, workers).await
    }

    /// The same, with another process in the gateway's place.
    pub async fn time_server(&self, server: Pid, messages: usize, workers: Vec<Worker>) -> Round {
        let pids = [server, self.broker.node.pid(), rustix::process::getpid()];
        let (before, began) = (pids.map(processor_time), Instant::now());
        let mut latencies = workers.into_iter().collect::<JoinSet<_>>().join_all().await.concat();
        let (elapsed, after) = (began.elapsed(), pids.map(processor_time));
        latencies.sort();
        let percentile = |percent: usize| latencies[latencies.len() * percent / 100].as_secs_f64() * 1e3;
        Round {
            rate: messages as f64 / elapsed.as_secs_f64(),
            latency: (!latencies.is_empty()).then(|| [50, 99].map(percentile)),
            processor: [0, 1, 2].map(|index| (after[index] - before[index]).as_secs_f64() * 1e6 / messages as f64),
        }
    }

    /// Checks that the queue holds just what was confirmed, and empties it.
    pub async fn take_out(&self, queue: &str, messages: usize) {
        assert_eq!(self.amqp.count(queue).await, messages, "the queue does not hold what was confirmed");
        self.amqp.channel.queue_purge(queue.into(), Default::default()).await.unwrap();
    }
}
