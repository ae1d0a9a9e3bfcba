//! Consign beside the ways to use RabbitMQ directly. The contenders alternate, and the queue is counted after each.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use clap::ValueEnum;
use futures_util::FutureExt;
use tokio::sync::Semaphore;

use self::Contender::*;
use crate::{
    backlog,
    client::bodies,
    consuming,
    floor::Floor,
    mebibytes, peak_memory, publishing,
    rig::{Broker, QUEUE, Rig, Round, guarded},
    sqs,
    support::{Amqp, Proxy, eventually, pb},
};

const ROUNDS: usize = 3;
/// Names another release's binary, to compare with in the same run.
pub const OTHER_RELEASE: &str = "CONSIGN_BENCH_OTHER";

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
pub enum Contender {
    Limit,
    HttpFloor,
    Http,
    Keyed,
    OtherHttp,
    OtherKeyed,
    SqsSends,
    Direct,
    Management,
    Replay,
    WideLimit,
    Stream,
    Batches,
    OneDirect,
    OneFloor,
    OneHttp,
    Consume,
    PullBatches,
    Subscribe,
    Gets,
    Pulls,
    Tens,
    SqsTens,
}

/// One figure of a round.
type Figure = fn(&Round) -> f64;
const RATE: Figure = |round| round.rate;
const GATEWAY_TIME: Figure = |round| round.processor[0];
const MEDIAN: Figure = |round| round.latency.unwrap()[0];
const TAIL: Figure = |round| round.latency.unwrap()[1];

type Side = (Contender, Figure);

/// A name, and what is divided by what.
const RATIOS: [(&str, [Side; 2]); 18] = [
    ("256 HTTP clients, against the floor", [(Http, RATE), (HttpFloor, RATE)]),
    ("the same, the gateway's time against the floor's", [(Http, GATEWAY_TIME), (HttpFloor, GATEWAY_TIME)]),
    ("the same, its time against the other release's", [(Http, GATEWAY_TIME), (OtherHttp, GATEWAY_TIME)]),
    ("the same, against the baseline", [(Http, RATE), (Limit, RATE)]),
    ("the same, against 256 AMQP connections", [(Http, RATE), (Direct, RATE)]),
    ("the same, against the management API", [(Http, RATE), (Management, RATE)]),
    ("the same, 99th percentile against median", [(Http, TAIL), (Http, MEDIAN)]),
    ("the same with keys, against without", [(Keyed, RATE), (Http, RATE)]),
    ("`PublishStream`, against the baseline", [(Stream, RATE), (WideLimit, RATE)]),
    ("HTTP batches, against the baseline", [(Batches, RATE), (WideLimit, RATE)]),
    ("replay, against the baseline", [(Replay, RATE), (Limit, RATE)]),
    ("one client, against the floor", [(OneHttp, RATE), (OneFloor, RATE)]),
    ("one client's median latency, against direct", [(OneHttp, MEDIAN), (OneDirect, MEDIAN)]),
    ("pulls of 100, against direct consume", [(PullBatches, RATE), (Consume, RATE)]),
    ("`Subscribe`, against direct consume", [(Subscribe, RATE), (Consume, RATE)]),
    ("64 clients pulling one, against `basic.get`", [(Pulls, RATE), (Gets, RATE)]),
    ("signed `SendMessage`, against HTTP publishes", [(SqsSends, RATE), (Http, RATE)]),
    ("SQS receives and deletes, against pulls and acks", [(SqsTens, RATE), (Tens, RATE)]),
];

/// With no names, all.
pub fn named(names: &[String]) -> Vec<Contender> {
    let known = || Contender::value_variants().iter().map(|it| it.to_possible_value().unwrap().get_name().to_owned());
    let one = |name: &String| {
        let unknown = || panic!("{name} is none of {:?} or {:?}", crate::PARTS, known().collect::<Vec<_>>());
        Contender::from_str(name, true).unwrap_or_else(|_| unknown())
    };
    if names.is_empty() { Contender::value_variants().into() } else { names.iter().map(one).collect() }
}

impl Contender {
    /// Its description, and how many messages make a round of a few seconds.
    fn plan(self) -> (&'static str, usize) {
        match self {
            Limit => ("The baseline: one AMQP channel, 256 in flight", 60_000),
            HttpFloor => ("The floor, with 256 HTTP clients", 60_000),
            Http => ("**256 HTTP clients, one message a request**", 60_000),
            Keyed => ("**The same with a key each**", 60_000),
            OtherHttp => ("256 HTTP clients of the other release", 60_000),
            OtherKeyed => ("The same with a key each", 60_000),
            SqsSends => ("**256 SQS clients, signed `SendMessage`**", 60_000),
            Direct => ("256 AMQP connections, each awaiting its confirm", 30_000),
            Management => ("256 clients of RabbitMQ's management API", 3_000),
            Replay => ("**Replaying a backlog**", 60_000),
            WideLimit => ("The baseline with 1,000 in flight", 60_000),
            Stream => ("**`PublishStream`, 1,000 in flight**", 60_000),
            Batches => ("**10 HTTP clients, batches of 100**", 60_000),
            OneDirect => ("One AMQP connection, awaiting each confirm", 3_000),
            OneFloor => ("The floor, with one HTTP client", 3_000),
            OneHttp => ("**One HTTP client**", 3_000),
            Consume => ("AMQP consume and ack, prefetch 1,000", 60_000),
            PullBatches => ("**10 HTTP clients, pulls of 100**", 60_000),
            Subscribe => ("**`Subscribe`, 1,000 outstanding**", 60_000),
            Gets => ("64 AMQP connections, `basic.get` and ack", 10_000),
            Pulls => ("**64 HTTP clients, pulls of one**", 10_000),
            Tens => ("**64 HTTP clients, pulls and acks in tens**", 40_000),
            SqsTens => ("**64 SQS clients, receives and deletes in tens**", 40_000),
        }
    }

    async fn round(self, rig: &Rig<'_>, floor: &Floor) -> Round {
        let (_, count) = self.plan();
        let bodies = bodies(count, 1024);
        let workers = match self {
            Limit => publishing::pipelined(rig, 256, bodies).await,
            HttpFloor => publishing::plain(&floor.address, 256, bodies).await,
            OneFloor => publishing::plain(&floor.address, 1, bodies).await,
            Http | OtherHttp => publishing::http(rig, 256, bodies).await,
            Keyed | OtherKeyed => publishing::keyed(rig, 256, bodies).await,
            SqsSends => sqs::sends(rig, 256, bodies).await,
            Direct => publishing::direct(rig, 256, bodies).await,
            Management => publishing::management(rig, 256, bodies).await,
            WideLimit => publishing::pipelined(rig, 1000, bodies).await,
            Stream => {
                publishing::streamed(rig, (Arc::new(Semaphore::new(1000)), true), QUEUE, bodies.into_iter()).await
            }
            Batches => publishing::batches(rig, 10, bodies).await,
            OneDirect => publishing::direct(rig, 1, bodies).await,
            OneHttp => publishing::http(rig, 1, bodies).await,
            Replay => return replay(rig.broker, bodies).await,
            Consume | PullBatches | Subscribe | Gets | Pulls | Tens | SqsTens => {
                let bodies = if matches!(self, Tens | SqsTens) { sqs::as_text(bodies) } else { bodies };
                rig.time(count, publishing::pipelined(rig, 1000, bodies).await).await;
                return self.consume(rig, count).await;
            }
        };
        let server = if matches!(self, HttpFloor | OneFloor) { floor.pid() } else { rig.gateway.pid() };
        let round = rig.time_server(server, count, workers).await;
        rig.take_out(QUEUE, count).await;
        round
    }

    async fn consume(self, rig: &Rig<'_>, count: usize) -> Round {
        // A connection that closes straight after its acks can lose them.
        let (workers, _connections) = match self {
            Consume => (consuming::direct(rig, 1000, count).await, Vec::new()),
            PullBatches => (consuming::pulls(rig, QUEUE, 10, 100, count).await, Vec::new()),
            Subscribe => (consuming::subscription(rig, QUEUE, (1000, count), drop).await, Vec::new()),
            Gets => consuming::gets(rig, 64, count).await,
            Tens | SqsTens => (sqs::in_tens(rig, 64, count, self == SqsTens).await, Vec::new()),
            _ => (consuming::pulls(rig, QUEUE, 64, 1, count).await, Vec::new()),
        };
        let round = rig.time(count, workers).await;
        // This count includes messages that are unacked.
        let holds = r#"{ok, Q} = rabbit_amqqueue:lookup(rabbit_misc:r(<<"/">>, queue, <<"bench">>)),
            {ok, {_, N}, _} = ra:leader_query(amqqueue:get_pid(Q), fun rabbit_fifo:query_messages_total/1), N."#;
        eventually("every message is acked", async || rig.broker.node.eval(holds).await == "0").await;
        round
    }
}

/// From when a gateway with a full journal listens, until the queue has every message.
async fn replay(broker: &Broker, bodies: Vec<bytes::Bytes>) -> Round {
    let (offline, count) = (guarded(&Proxy::dead_url().await), bodies.len());
    let message =
        move |n: u64| pb::Message { queue: QUEUE.into(), body: bodies[n as usize].clone(), ..Default::default() };
    backlog::fill(&offline.launch().await, count as u64, message).await;
    let amqp = Amqp::to(&broker.node.url()).await;
    let rig = Rig::of(broker, offline.set("brokers.default.urls", &broker.node.url()).launch().await).await;
    let arrival = async move {
        while amqp.count(QUEUE).await < count {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        Vec::new()
    };
    let already = rig.amqp.count(QUEUE).await;
    let round = rig.time(count - already, vec![arrival.boxed()]).await;
    rig.take_out(QUEUE, count).await;
    round
}

/// The least, the median and the most.
pub fn spread(rounds: &[Round], figure: impl Fn(&Round) -> f64) -> [f64; 3] {
    let mut figures: Vec<f64> = rounds.iter().map(figure).collect();
    figures.sort_by(f64::total_cmp);
    [0, figures.len() / 2, figures.len() - 1].map(|index| figures[index])
}

pub async fn run(broker: &Broker, contenders: &[Contender]) {
    let (rig, floor) = (Rig::new(broker).await, Floor::start(&broker.node.url(), &[]));
    let other = match std::env::var(OTHER_RELEASE) {
        Ok(binary) => Some(Rig::of(broker, guarded(&broker.node.url()).program(&[&binary]).start().await).await),
        Err(_) => None,
    };
    let idle = rig.gateway.memory();
    let mut results: BTreeMap<Contender, Vec<Round>> = BTreeMap::new();
    for number in 1..=ROUNDS {
        for contender in contenders {
            let Some(rig) = (if matches!(contender, OtherHttp | OtherKeyed) { other.as_ref() } else { Some(&rig) })
            else {
                continue;
            };
            let round = contender.round(rig, &floor).await;
            let (name, memory) = (contender.plan().0, mebibytes(rig.gateway.memory()));
            eprintln!("round {number}: {:6.0}/s, {:3.0?} µs, {memory}  {name}", round.rate, round.processor);
            results.entry(*contender).or_default().push(round);
        }
    }

    println!("\n| Path | Messages/s | Range | Median, ms | 99th, ms | Gateway, µs | Broker, µs | Clients, µs |");
    println!("|{}", " --- |".repeat(8));
    for (contender, rounds) in &results {
        let [least, rate, most] = spread(rounds, RATE);
        let [median, tail] = [MEDIAN, TAIL]
            .map(|it| rounds[0].latency.map(|_| format!("{:.1}", spread(rounds, it)[1])).unwrap_or_default());
        let [gateway, broker, clients] = [0, 1, 2].map(|index| spread(rounds, |round| round.processor[index])[1]);
        println!(
            "| {} | {rate:.0} | {least:.0}–{most:.0} | {median} | {tail} | {gateway:.0} | {broker:.0} | {clients:.0} |",
            contender.plan().0
        );
    }
    println!("\n| Comparison | Ratio |\n| --- | --- |");
    for (name, sides) in RATIOS {
        if let [Some(one), Some(other)] = sides.map(|(who, figure)| Some(spread(results.get(&who)?, figure)[1])) {
            println!("| {name} | {:.2} |", one / other);
        }
    }
    println!("\nMemory: {} idle, {} at its peak", mebibytes(idle), peak_memory(&rig.gateway));
}
