//! `Subscribe`: a stream of leases with a window.

use tonic::{Code, Streaming};

use crate::support::*;

async fn subscribe(
    gateway: &Gateway,
    queue: &str,
    max_outstanding: u32,
    visibility: f64,
) -> Streaming<pb::SubscribeResponse> {
    let request = pb::SubscribeRequest {
        queue: queue.into(),
        max_outstanding,
        visibility: seconds(visibility),
        ..Default::default()
    };
    gateway.consumer().await.subscribe(request).await.unwrap().into_inner()
}

async fn receive(stream: &mut Streaming<pb::SubscribeResponse>, count: usize) -> Vec<Value> {
    let mut leases = Vec::new();
    while leases.len() < count {
        let batch = tokio::time::timeout(PATIENCE, stream.message()).await.unwrap().unwrap().unwrap().messages;
        leases.extend(batch.iter().map(
            |it| json!({"receipt": it.receipt, "attempt": it.attempt, "body": str::from_utf8(&it.body).unwrap()}),
        ));
    }
    leases
}

#[tokio::test]
async fn the_window_opens_as_leases_end_and_leases_outlive_the_stream() {
    let (gateway, queue) = with_queue("").await;
    gateway.fill(&queue, 10).await;
    let mut stream = subscribe(&gateway, &queue, 3, 300.0).await;
    let first = receive(&mut stream, 3).await;
    assert_eq!((bodies(&first), gateway.depths(&queue).await), (vec!["0", "1", "2"], [7, 3, 0]));

    gateway.settle(&queue, "ack", &first[..1]).await.expect(200);
    gateway.settle(&queue, "reject", &first[1..2]).await.expect(200);
    let second = receive(&mut stream, 2).await;
    assert_eq!((bodies(&second), gateway.depths(&queue).await), (vec!["3", "4"], [5, 3, 1]));

    drop(stream);
    gateway.settle(&queue, "extend", &second).await.expect(200);
    assert_eq!(gateway.depths(&queue).await, [5, 3, 1]);
}

#[tokio::test]
async fn an_expired_lease_frees_its_place() {
    let (gateway, queue) = with_queue("").await;
    let mut stream = subscribe(&gateway, &queue, 1, 0.05).await;
    gateway.publish(&queue, "x").await;
    let attempts: Vec<Value> = receive(&mut stream, 3).await.iter().map(|it| it["attempt"].clone()).collect();
    assert_eq!(attempts, [1, 2, 3]);
}

#[tokio::test]
async fn thousands_flow_through_one_stream_once_and_in_order() {
    let (gateway, queue) = with_queue("").await;
    let mut stream = subscribe(&gateway, &queue, 200, 300.0).await;
    let consume = async {
        let mut seen = Vec::new();
        while seen.len() < 3000 {
            let batch = receive(&mut stream, 1).await;
            gateway.settle(&queue, "ack", &batch).await.expect(200);
            seen.extend(batch);
        }
        seen
    };
    let ((), seen) = tokio::join!(gateway.fill(&queue, 3000), consume);
    assert!(bodies(&seen).into_iter().eq((0..3000).map(|n| n.to_string())));
}

#[tokio::test]
async fn a_stream_fails_at_once_on_a_mistake_resumes_on_a_recreated_queue_and_ends_at_shutdown() {
    let (gateway, amqp, queue) =
        (Setup::new().without_persisted_leases().start().await, Amqp::shared().await, unique("recreated"));
    let request = pb::SubscribeRequest { queue: queue.clone(), ..Default::default() };
    failure(gateway.consumer().await.subscribe(request).await, Code::NotFound, "queue-not-found");

    amqp.declare(&queue, "quorum", &[]).await;
    let mut stream = subscribe(&gateway, &queue, 1, 300.0).await;
    amqp.watched(&queue).await;
    amqp.delete(&queue).await;
    amqp.declare(&queue, "classic", &[]).await;
    gateway.publish(&queue, "again").await;
    assert_eq!(bodies(&receive(&mut stream, 1).await), ["again"]);

    gateway.terminate();
    failure(stream.message().await, Code::Unavailable, "shutting-down");
    amqp.counts(&queue, 1).await;
}
