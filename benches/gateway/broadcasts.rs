//! How soon a broadcast reaches each of many listeners.

use std::time::{Duration, Instant};

use tokio::task::JoinSet;

use crate::{
    peak_memory, setup,
    support::{Node, text},
};

const LISTENERS: usize = 1000;
const BROADCASTS: usize = 200;
const EVERY: Duration = Duration::from_millis(100);

pub async fn run(node: &Node) {
    let gateway = setup(&node.url(), "q").toml("[[exchanges]]\nname = 'news'\nbroadcast = true").start().await;
    let (origin, mut listeners) = (Instant::now(), JoinSet::new());
    for _ in 0..LISTENERS {
        let mut events = gateway.listen("/v1/exchanges/news/events", &[]).await;
        listeners.spawn(async move {
            let mut latencies = Vec::new();
            for _ in 0..BROADCASTS {
                let (_, message) = events.next().await.unwrap();
                let sent_at = Duration::from_micros(text(&message["body"]).trim().parse().unwrap());
                latencies.push(origin.elapsed() - sent_at);
            }
            latencies
        });
    }
    let mut ticks = tokio::time::interval(EVERY);
    for _ in 0..BROADCASTS {
        ticks.tick().await;
        let body = format!("{:1024}", origin.elapsed().as_micros());
        gateway.post("/v1/exchanges/news/messages", &[], body).await.expect(201);
    }
    let mut latencies = listeners.join_all().await.concat();
    latencies.sort();
    let [median, tail] = [50, 99].map(|percent| latencies[latencies.len() * percent / 100].as_secs_f64() * 1e3);
    println!(
        "\nFrom the start of a publish to each of {LISTENERS} listeners: median {median:.1} ms, 99th percentile \
         {tail:.1} ms, peak memory {}",
        peak_memory(&gateway)
    );
}
