//! Whether memory stays flat while a backlog builds up with the broker down, and while it is replayed.

use std::time::{Duration, Instant};

use futures_util::{StreamExt, stream};

use crate::{
    peak_memory, setup,
    support::{Amqp, Node, Proxy, noise, pb},
};

pub async fn run(node: &Node) {
    println!(
        "\n| Backlog of 1 KiB messages | Accepted/s | Peak memory | Replayed/s | Peak memory |\n| --- | --- | --- | --- | --- |"
    );
    for count in [50_000, 500_000] {
        let queue = format!("backlog-{count}");
        let offline = setup(&Proxy::dead_url().await, &queue);
        let (mut gateway, began, name) = (offline.launch().await, Instant::now(), queue.clone());
        let requests = stream::iter(0..count).map(move |sequence| pb::PublishStreamRequest {
            message: Some(pb::Message {
                queue: name.clone(),
                body: noise(sequence, 1024).into(),
                ..Default::default()
            }),
            respond_async: true,
            ..Default::default()
        });
        let verdicts = gateway.publisher().await.publish_stream(requests).await.unwrap().into_inner();
        assert_eq!(
            verdicts.filter(|verdict| std::future::ready(verdict.as_ref().unwrap().state == "pending")).count().await
                as u64,
            count
        );
        let (accepted, accepting) = (count as f64 / began.elapsed().as_secs_f64(), peak_memory(&gateway));
        gateway.kill();

        let (amqp, began) = (Amqp::to(&node.url()).await, Instant::now());
        let gateway = offline.set("brokers.default.urls", &node.url()).start().await;
        while (amqp.count(&queue).await as u64) < count {
            assert!(began.elapsed() < Duration::from_secs(600), "the replay does not finish");
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        let replayed = count as f64 / began.elapsed().as_secs_f64();
        println!("| {count} | {accepted:.0} | {accepting} | {replayed:.0} | {} |", peak_memory(&gateway));
        amqp.delete(&queue).await;
    }
}
