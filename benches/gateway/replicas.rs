//! What the shared log costs. `CONSIGN_BENCH_OTHER` names a second binary for `replicas` to compare.

use std::{
    fs,
    time::{Duration, Instant},
};

use futures_util::{StreamExt, future::join_all, stream};
use tokio::time::sleep;

use crate::{
    client::post,
    peak_memory,
    publishing::requests,
    rig::{QUEUE, guarded},
    support::{Amqp, Gateway, Node, Setup, Value, eventually, json, noise, replica_setups, replicas},
};

const KEYED: usize = 60_000;
const CLIENTS: usize = 255;
const ROUNDS: usize = 3;
const JOBS: usize = 200;
const JOB_BYTES: usize = 100_000;
const RECORDS: usize = 1_000_000;
/// After a start, replicas ask each other for every key, in some releases for a whole key window. This outlasts that.
const SETTLING: Duration = Duration::from_secs(35);
const KEY_WINDOW: &str = "30s";

pub async fn run(node: &Node) {
    let programs = [Some(env!("CARGO_BIN_EXE_consign").into()), std::env::var(crate::table::OTHER_RELEASE).ok()];
    for program in programs.iter().flatten() {
        let writes = job_writes(node, crate::setup(&node.vhost().await, "q").program(&[program])).await;
        println!("{program}: for a job of 10 s, the broker writes {writes:.1} times its size");
    }
    for program in [&programs; ROUNDS].into_iter().flatten().flatten() {
        let rate = keyed(guarded(&node.vhost().await).set("publish.key_window", KEY_WINDOW).program(&[program])).await;
        println!("{program}: {rate:.0} publishes with keys a second, through three replicas");
    }
}

async fn keyed(setup: Setup) -> f64 {
    let (amqp, all) = (Amqp::to(&setup.url()).await, replicas(setup).await);
    sleep(SETTLING).await;
    let head = |_| post("/v1/queues/bench/messages").header("idempotency-key", format!("{:x}", rand::random::<u128>()));
    let clients = |replica: &Gateway| {
        let address = replica.address.clone();
        async move { requests((&address, 201), CLIENTS / 3, vec![noise(1, 1024).into(); KEYED / 3], head).await }
    };
    let (workers, began) = (join_all(all.iter().map(clients)).await, Instant::now());
    join_all(workers.into_iter().flatten().map(tokio::spawn)).await;
    let rate = KEYED as f64 / began.elapsed().as_secs_f64();
    assert_eq!(amqp.count(QUEUE).await, KEYED);
    amqp.delete(QUEUE).await;
    rate
}

async fn job_writes(node: &Node, setup: Setup) -> f64 {
    let written = || -> f64 {
        let io = fs::read_to_string(format!("/proc/{}/io", node.pid())).unwrap();
        io.lines().find_map(|line| line.strip_prefix("write_bytes: ")).unwrap().parse().unwrap()
    };
    let (gateway, before) = (setup.start().await, written());
    stream::iter(0..JOBS as u64)
        .for_each_concurrent(50, async |n| _ = gateway.publish("q", noise(n, JOB_BYTES)).await)
        .await;
    let mut leases = Vec::new();
    while leases.len() < JOBS {
        leases.extend(gateway.pull("q", json!({"max": JOBS})).await);
    }
    sleep(Duration::from_secs(10)).await;
    gateway.settle("q", "ack", &leases).await.expect(200);
    eventually("the copies are dropped", async || gateway.metric("lease_copies").await == Some(0.0)).await;
    (written() - before) / (JOBS * JOB_BYTES) as f64
}

/// A new replica joins one that has a million scheduled messages, and the keys of a million others.
pub async fn catch_up(node: &Node) {
    let [first, new, _] = replica_setups(crate::setup(&node.vhost().await, "q").set("publish.key_window", "1h"));
    let (amqp, first) = (Amqp::to(&first.url()).await, first.start().await);
    let publish = async |batch: usize| {
        let message = |_| match batch % 2 {
            0 => json!({"queue": "q", "body": "x", "delay": "7d", "correlation_id": format!("user-{batch}")}),
            _ => json!({"queue": "q", "body": "x", "idempotency_key": format!("{:x}", rand::random::<u128>())}),
        };
        let messages: Vec<Value> = (0..1000).map(message).collect();
        first.json("/v1/publish?timeout=60s", json!({"messages": messages})).await.expect(201);
        amqp.channel.queue_purge("q".into(), Default::default()).await.unwrap();
    };
    stream::iter(0..2 * RECORDS / 1000).for_each_concurrent(2, publish).await;

    let (began, new) = (Instant::now(), new.start().await);
    while new.metric("log_caught_up{broker=\"default\"}").await != Some(1.0) {
        assert!(began.elapsed() < Duration::from_secs(600), "it has not caught up");
        sleep(Duration::from_millis(250)).await;
    }
    println!("a new replica catches up in {:.1?}, with a peak of {}", began.elapsed(), peak_memory(&new));
    println!("the replica that serves it has had a peak of {}", peak_memory(&first));
    assert_eq!(new.get("/v1/queues/q").await.expect(200)["scheduled"], RECORDS);
    assert_eq!(new.get("/v1/status").await.expect(200)["journal"]["keys"], RECORDS);
}
