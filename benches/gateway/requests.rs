//! Request and reply, with callers that use AMQP and callers that use the gateway.

use std::time::Instant;

use futures_util::{FutureExt, StreamExt};
use lapin::{BasicProperties, options::BasicConsumeOptions};
use tokio::task::JoinSet;

use crate::{
    client::{Connection, Work, bodies, post},
    rig::{Broker, QUEUE, Rig, Round, Worker},
    support::{Amqp, Value, json},
    table::spread,
};

const ROUNDS: usize = 3;
const DIRECT_REPLY_TO: &str = "amq.rabbitmq.reply-to";
/// How many callers there are, and how many calls make a round.
const LOADS: [(usize, usize); 2] = [(1, 1000), (256, 30_000)];

#[derive(Clone, Copy, PartialEq)]
enum Side {
    Amqp,
    Gateway,
}

/// Each path's name, callers and server. The first is what the others are compared with.
const PATHS: [(&str, Side, Side); 3] = [
    ("AMQP callers, AMQP server", Side::Amqp, Side::Amqp),
    ("HTTP callers, AMQP server", Side::Gateway, Side::Amqp),
    ("HTTP callers, HTTP server", Side::Gateway, Side::Gateway),
];

async fn amqp_server(rig: &Rig<'_>, servers: &mut JoinSet<()>) {
    let amqp = Amqp::to(&rig.broker.node.url()).await;
    amqp.channel.basic_qos(1000, Default::default()).await.unwrap();
    let consume = amqp.channel.basic_consume(QUEUE.into(), "".into(), Default::default(), Default::default());
    let requests = consume.await.unwrap();
    servers.spawn(async move {
        let channel = &amqp.channel;
        let serve = requests.for_each_concurrent(None, async |request| {
            let request = request.unwrap();
            let (to, id) = (request.properties.reply_to().clone(), request.properties.correlation_id().clone());
            let properties = BasicProperties::default().with_correlation_id(id.unwrap());
            let reply = channel.basic_publish("".into(), to.unwrap(), Default::default(), &request.data, properties);
            reply.await.unwrap().await.unwrap();
            request.ack(Default::default()).await.unwrap();
        });
        serve.await;
    });
}

/// Each pulls one request at a time.
async fn http_servers(rig: &Rig<'_>, count: usize, servers: &mut JoinSet<()>) {
    for _ in 0..count {
        let mut connection = Connection::to(&rig.gateway.address).await;
        servers.spawn(async move {
            let (pull, reply) = (format!("/v1/queues/{QUEUE}/pull"), format!("/v1/queues/{QUEUE}/reply"));
            loop {
                let pulled = connection.send(post(&pull), r#"{"wait": "20s"}"#.into(), 200).await;
                for it in serde_json::from_slice::<Value>(&pulled).unwrap()["messages"].as_array().unwrap() {
                    let echo =
                        json!({"receipt": it["receipt"], "body": it["body"], "body_encoding": it["body_encoding"]});
                    connection.send(post(&reply), echo.to_string().into(), 200).await;
                }
            }
        });
    }
}

async fn amqp_caller(rig: &Rig<'_>, work: Work) -> Worker {
    let amqp = Amqp::to(&rig.broker.node.url()).await;
    let options = BasicConsumeOptions { no_ack: true, ..Default::default() };
    let consume = amqp.channel.basic_consume(DIRECT_REPLY_TO.into(), "".into(), options, Default::default());
    let mut replies = consume.await.unwrap();
    let calls = async move {
        let mut latencies = Vec::new();
        for (number, body) in work {
            let properties = BasicProperties::default().with_delivery_mode(2).with_reply_to(DIRECT_REPLY_TO.into());
            let began = Instant::now();
            amqp.publish(QUEUE, &body, properties.with_correlation_id(number.to_string().into())).await;
            assert!(replies.next().await.unwrap().unwrap().data == body);
            latencies.push(began.elapsed());
        }
        latencies
    };
    calls.boxed()
}

async fn http_caller(rig: &Rig<'_>, work: Work) -> Worker {
    let (mut connection, path) = (Connection::to(&rig.gateway.address).await, format!("/v1/queues/{QUEUE}/request"));
    let calls = async move {
        let mut latencies = Vec::new();
        for (_, body) in work {
            let began = Instant::now();
            assert!(connection.send(post(&path), body.clone(), 200).await == body);
            latencies.push(began.elapsed());
        }
        latencies
    };
    calls.boxed()
}

async fn round(broker: &Broker, (caller, server): (Side, Side), (callers, calls): (usize, usize)) -> Round {
    let (rig, mut servers) = (Rig::new(broker).await, JoinSet::new());
    match server {
        Side::Amqp => amqp_server(&rig, &mut servers).await,
        Side::Gateway => http_servers(&rig, callers.max(2), &mut servers).await,
    }
    let mut workers = Vec::new();
    for work in vec![Work::new(bodies(calls, 1024)); callers] {
        workers.push(match caller {
            Side::Amqp => amqp_caller(&rig, work).await,
            Side::Gateway => http_caller(&rig, work).await,
        });
    }
    let round = rig.time(calls, workers).await;
    servers.shutdown().await;
    // That also ends the server's consumer, which would take the next round's requests.
    rig.amqp.delete(QUEUE).await;
    round
}

pub async fn run(broker: &Broker) {
    println!("\n| Callers | Path | Calls/s | Of direct | Median, ms | Against direct | 99th, ms |");
    println!("|{}", " --- |".repeat(7));
    for load in LOADS {
        let mut results = PATHS.map(|_| Vec::new());
        for _ in 0..ROUNDS {
            for ((_, caller, server), rounds) in PATHS.into_iter().zip(&mut results) {
                rounds.push(round(broker, (caller, server), load).await);
            }
        }
        let figures = results.map(|rounds| {
            let latency = |index: usize| spread(&rounds, |round| round.latency.unwrap()[index])[1];
            [spread(&rounds, |round| round.rate)[1], latency(0), latency(1)]
        });
        for ((name, ..), [rate, median, tail]) in PATHS.into_iter().zip(figures) {
            let (share, factor) = (rate / figures[0][0], median / figures[0][1]);
            println!("| {} | {name} | {rate:.0} | {share:.2} | {median:.1} | {factor:.2} | {tail:.1} |", load.0);
        }
    }
}
