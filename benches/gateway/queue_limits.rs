//! How close consumers on three replicas get to a queue's `max_rate`.

use std::time::{Duration, Instant};

use futures_util::future::join_all;

use crate::support::{Gateway, Node, Setup, json, replicas};

const RUN: Duration = Duration::from_secs(20);
const CONSUMERS_EACH: usize = 4;

pub async fn run(node: &Node) {
    let gateways = replicas(Setup::on(&node.vhost().await).set("log.level", "info")).await;
    for rate in [5, 1000] {
        let queue = format!("q{rate}");
        gateways[0].put(&format!("/v1/queues/{queue}"), json!({"max_rate": rate})).await.expect(201);
        for _ in 0..RUN.as_secs() + 10 {
            gateways[0].fill(&queue, rate).await;
        }
        gateways[0].pull_one(&queue, "10m").await;
        let end = Instant::now() + RUN;
        let consume = async |gateway: &Gateway| {
            let (mut count, mut receipts) = (0, Vec::new());
            loop {
                let leases = gateway.pull(&queue, json!({"max": 10, "wait": "5s", "ack": receipts})).await;
                if Instant::now() > end {
                    return count;
                }
                count += leases.len();
                receipts = leases.iter().map(|lease| lease["receipt"].clone()).collect();
            }
        };
        let counts = join_all([&gateways; CONSUMERS_EACH].into_iter().flatten().map(consume)).await;
        let reached = counts.iter().sum::<usize>() as f64 / RUN.as_secs_f64();
        println!(
            "max_rate = {rate}: {reached:.2} a second, or {:.1}%; by consumer {counts:?}",
            100.0 * reached / rate as f64
        );
    }
}
