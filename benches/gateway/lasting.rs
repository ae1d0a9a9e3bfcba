//! What scheduled messages and persisted leases cost.

use std::time::Instant;

use futures_util::{StreamExt, stream};
use rand::{Rng, SeedableRng, rngs::StdRng};

use crate::{
    mebibytes, peak_memory,
    support::{Amqp, Node, Value, eventually, json},
};

const SCHEDULED: usize = 1_000_000;
const CANCELLED: usize = 5_000;
const LEASES: usize = 10_000;

/// Messages of 256 bytes, due at random times between one and thirty days ahead.
pub async fn scheduled(node: &Node) {
    let setup = crate::setup(&node.vhost().await, "q");
    let (mut gateway, began) = (setup.start().await, Instant::now());
    let schedule = async |batch: usize| {
        let mut random = StdRng::seed_from_u64(batch as u64);
        let message = |_| {
            let delay = format!("{}s", random.random_range(86_400..30 * 86_400));
            json!({"queue": "q", "body": "x".repeat(256), "delay": delay, "correlation_id": format!("{}", batch / (CANCELLED / 1000))})
        };
        let messages: Vec<Value> = (0..1000).map(message).collect();
        gateway.json("/v1/publish?timeout=60s", json!({"messages": messages})).await.expect(201);
    };
    stream::iter(0..SCHEDULED / 1000).for_each_concurrent(2, schedule).await;
    let rate = SCHEDULED as f64 / began.elapsed().as_secs_f64();
    println!("{SCHEDULED} scheduled at {rate:.0} a second, with a peak of {}", peak_memory(&gateway));

    gateway.stop().await;
    let began = Instant::now();
    let gateway = setup.start().await;
    assert_eq!(gateway.get("/v1/queues/q").await.expect(200)["scheduled"], SCHEDULED);
    println!("a start takes {:.1?}, and {}", began.elapsed(), mebibytes(gateway.memory()));

    for (name, correlation_id, count) in
        [("a search of all of them", "none", 0), ("that, and cancelling", "7", CANCELLED)]
    {
        let began = Instant::now();
        let answer = gateway.json("/v1/messages/cancel", json!({"correlation_id": correlation_id})).await.expect(200);
        assert_eq!(answer["count"], count);
        println!("{name} {count}: {:.1?}, with a peak of {}", began.elapsed(), peak_memory(&gateway));
    }
}

/// A clean stop with young leases on messages of 1 KiB, and what follows it.
pub async fn leases(node: &Node) {
    let url = node.vhost().await;
    let setup = crate::setup(&url, "q").set("consume.persist_after", "1h");
    let (mut gateway, mut leases) = (setup.start().await, Vec::new());
    for _ in 0..LEASES / 1000 {
        let messages = vec![json!({"queue": "q", "body": "x".repeat(1024)}); 1000];
        gateway.json("/v1/publish?timeout=60s", json!({"messages": messages})).await.expect(201);
    }
    while leases.len() < LEASES {
        leases.extend(gateway.pull("q", json!({"max": 1000, "visibility": "1h"})).await);
    }
    let began = Instant::now();
    gateway.stop().await;
    println!("a stop with {LEASES} open leases takes {:.1?}", began.elapsed());

    let (gateway, began) = (setup.start().await, Instant::now());
    for batch in leases.chunks(1000) {
        gateway.settle("q", "ack", batch).await.expect(200);
    }
    println!("after a start, acking them takes {:.1?}", began.elapsed());
    eventually("the copies are dropped", async || gateway.metric("lease_copies").await == Some(0.0)).await;
    println!("their copies are gone after {:.1?}, with a peak of {}", began.elapsed(), peak_memory(&gateway));
    assert_eq!(Amqp::to(&url).await.count("q").await, 0);
}
