//! Queues that exist already, beside ordinary AMQP clients.

use futures_util::future::join_all;
use lapin::{BasicProperties, types::AMQPValue};
use tokio::{io::AsyncWriteExt, net::TcpStream};

use crate::support::*;

async fn limited_queue(amqp: &Amqp) -> String {
    let queue = unique("limited");
    amqp.declare(&queue, "quorum", &[("x-delivery-limit", AMQPValue::LongInt(1))]).await;
    queue
}

#[tokio::test]
async fn repeated_releases_and_restarts_never_reach_a_delivery_limit() {
    let mut gateway = Setup::new().start().await;
    let queue = limited_queue(&Amqp::shared().await).await;
    let id = gateway.publish(&queue, "x").await;
    for round in 0..30 {
        let pulled = gateway.pull_one(&queue, "5m").await;
        assert_eq!(json!([pulled["id"], pulled["attempt"]]), json!([id, 1]));
        if round < 25 {
            gateway.settle(&queue, "release", &[pulled]).await.expect(200);
        } else {
            gateway.stop().await;
            gateway = gateway.setup.start().await;
        }
    }
    assert_eq!(gateway.pull_one(&queue, "5m").await["id"], id);
}

#[tokio::test]
async fn a_slow_poller_loses_nothing_to_a_delivery_limit() {
    let gateway = Setup::new().set("limits", "{ body = '200KiB', request = '256KiB' }").start().await;
    let (amqp, mut received) = (Amqp::shared().await, 0);
    let queue = limited_queue(&amqp).await;
    // Small messages before large ones make the gateway fetch more than one answer can hold.
    for size in [1, 1, 200_000, 200_000, 200_000, 200_000] {
        gateway.publish(&queue, vec![b'x'; size]).await;
    }
    while received < 6 {
        let pulled = gateway.pull(&queue, json!({"max": 100})).await;
        gateway.settle(&queue, "ack", &pulled).await.expect(200);
        received += pulled.len();
        amqp.counts(&queue, 6 - received).await;
    }
}

#[tokio::test]
async fn a_foreign_message_keeps_its_types_through_a_wait_and_a_dead_letter() {
    let (gateway, amqp) = isolated("[queue_defaults]\nbackoff.initial = '10ms'").await;
    for kind in ["classic", "quorum"] {
        amqp.declare(kind, kind, &[]).await;
        let typed = [
            ("byte", AMQPValue::ShortShortInt(-1)),
            ("float", AMQPValue::Float(0.5)),
            ("raw", AMQPValue::ByteArray(vec![0].into())),
        ];
        let sent = BasicProperties::default()
            .with_app_id("app".into())
            .with_timestamp(7)
            .with_priority(2)
            .with_headers(table(&typed));
        amqp.publish(kind, b"\xff", sent.clone()).await;
        gateway.settle(kind, "nack", &[gateway.pull_one(kind, "5m").await]).await.expect(200);
        gateway.settle(kind, "reject", &[gateway.pull_one(kind, "5m").await]).await.expect(200);
        assert_eq!(gateway.on(kind, "dead/redrive", json!({"all": true})).await.expect(200)["count"], 1);

        let back = amqp.take(kind, 1).await.remove(0);
        let headers = back.properties.headers().clone().unwrap();
        assert!(typed.iter().all(|(name, value)| headers.inner()[*name] == *value), "{headers:?}");
        assert_eq!((&back.data[..], back.properties), (&b"\xff"[..], sent.with_delivery_mode(2).with_headers(headers)));
    }
}

/// lapin cannot write such a message, so this relays its bytes and swaps a marker for `bytes`.
async fn publish_with_correlation_id(queue: &str, bytes: [u8; 4]) {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("amqp://guest:guest@{}/%2f", listener.local_addr().unwrap());
    let relay = tokio::spawn(async move {
        let (mut from_client, mut to_client) = listener.accept().await.unwrap().0.into_split();
        let (mut from_broker, mut to_broker) =
            TcpStream::connect(("127.0.0.1", Node::shared().port)).await.unwrap().into_split();
        let requests = async {
            let mut buffer = Vec::with_capacity(65_536);
            while tokio::io::AsyncReadExt::read_buf(&mut from_client, &mut buffer).await? > 0 {
                if let Some(at) = buffer.windows(4).position(|window| window == b"MARK") {
                    buffer[at..at + 4].copy_from_slice(&bytes);
                }
                to_broker.write_all(&buffer).await?;
                buffer.clear();
            }
            Ok(0)
        };
        let _ = tokio::try_join!(requests, tokio::io::copy(&mut from_broker, &mut to_client));
    });
    Amqp::to(&url).await.publish(queue, b"odd", BasicProperties::default().with_correlation_id("MARK".into())).await;
    relay.abort();
}

#[tokio::test]
async fn a_message_that_cannot_be_decoded_stops_only_its_own_queue() {
    let (gateway, healthy) = with_queue("").await;
    let amqp = Amqp::shared().await;
    gateway.fill(&healthy, 2).await;
    let held = gateway.pull(&healthy, json!({"visibility": "10m"})).await;
    let queue = limited_queue(&amqp).await;
    publish_with_correlation_id(&queue, [0xff; 4]).await;

    for _ in 0..10 {
        gateway.on(&queue, "pull", json!({"wait": "60s"})).await.problem(502, "undecodable-message", &queue);
        amqp.counts(&queue, 1).await;
    }
    assert_eq!(gateway.pull(&healthy, json!({"ack": [held[0]["receipt"]]})).await.len(), 1);

    // The gateway's own count lags a little behind the test's.
    gateway.on(&queue, "pull", json!({})).await.expect(502);
    amqp.channel.queue_purge(queue.as_str().into(), Default::default()).await.unwrap();
    eventually("it resumes", async || gateway.on(&queue, "pull", json!({})).await.status == 200).await;
}

#[tokio::test]
async fn on_a_shared_connection_too_only_the_undecodable_queue_stays_stopped() {
    let (gateway, amqp) = (Setup::new().start().await, Amqp::shared().await);
    let queues: Vec<String> = (0..66).map(|_| unique("many")).collect();
    for queue in &queues {
        amqp.declare(queue, "classic", &[]).await;
    }
    join_all(queues[..64].iter().map(|queue| gateway.pull(queue, json!({})))).await;
    let (innocent, guilty) = (&queues[64], &queues[65]);
    gateway.publish(innocent, "x").await;
    gateway.pull_one(innocent, "5m").await;
    publish_with_correlation_id(guilty, [0xff; 4]).await;

    eventually("the culprit is named", async || gateway.on(guilty, "pull", json!({})).await.status == 502).await;
    gateway.connected().await;
    gateway.publish(innocent, "y").await;
    eventually("the other is served", async || {
        gateway.on(innocent, "pull", json!({})).await.json["messages"][0].is_object()
    })
    .await;
}

#[tokio::test]
async fn a_foreign_property_with_a_nul_does_not_stop_a_retry() {
    let (gateway, queue) = with_queue("").await;
    publish_with_correlation_id(&queue, *b"ab\0c").await;
    assert_eq!(gateway.pull_one(&queue, "1ms").await["correlation_id"], "ab\0c");
    let again = gateway.pull_one(&queue, "5m").await;
    assert_eq!(json!([again["attempt"], again["correlation_id"]]), json!([2, "ab c"]));
}

#[tokio::test]
async fn a_queue_that_is_recreated_between_pulls_resumes_and_loses_nothing_to_its_new_limit() {
    let (gateway, queue) = with_queue("").await;
    let amqp = Amqp::shared().await;
    for (kind, arguments) in [("quorum", &[("x-delivery-limit", AMQPValue::LongInt(1))][..]), ("classic", &[])] {
        gateway.publish(&queue, "before").await;
        gateway.settle(&queue, "ack", &gateway.pull(&queue, json!({"max": 5})).await).await.expect(200);
        amqp.delete(&queue).await;
        amqp.declare(&queue, kind, arguments).await;
        gateway.publish(&queue, "after").await;
        for _ in 0..5 {
            gateway.settle(&queue, "release", &[gateway.pull_one(&queue, "5m").await]).await.expect(200);
        }
    }
}

#[tokio::test]
async fn a_declared_queue_resumes_when_its_undecodable_message_is_gone_even_if_it_never_shrinks() {
    let (gateway, queue) = with_queue("").await;
    publish_with_correlation_id(&queue, [0xff; 4]).await;
    gateway.on(&queue, "pull", json!({})).await.problem(502, "undecodable-message", &queue);
    let amqp = Amqp::shared().await;
    amqp.counts(&queue, 1).await;
    amqp.channel.queue_purge(queue.as_str().into(), Default::default()).await.unwrap();
    gateway.publish(&queue, "good").await;
    eventually("it resumes", async || {
        gateway.on(&queue, "pull", json!({})).await.json["messages"][0]["body"] == "good"
    })
    .await;
}
