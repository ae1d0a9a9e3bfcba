//! Queues that exist already, beside ordinary AMQP clients.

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
    let mut gateway = Setup::new().without_persisted_leases().start().await;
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
async fn publish_with_bytes(queue: &str, properties: BasicProperties, bytes: [u8; 4]) {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("amqp://guest:guest@{}/%2f", listener.local_addr().unwrap());
    let relay = tokio::spawn(async move {
        let (mut from_client, mut to_client) = listener.accept().await.unwrap().0.into_split();
        let (mut from_broker, mut to_broker) =
            TcpStream::connect(("127.0.0.1", Node::shared().port)).await.unwrap().into_split();
        let requests = async {
            let mut buffer = Vec::with_capacity(65_536);
            while tokio::io::AsyncReadExt::read_buf(&mut from_client, &mut buffer).await? > 0 {
                while let Some(at) = buffer.windows(4).position(|window| window == b"MARK") {
                    buffer[at..at + 4].copy_from_slice(&bytes);
                }
                to_broker.write_all(&buffer).await?;
                buffer.clear();
            }
            Ok(0)
        };
        let _ = tokio::try_join!(requests, tokio::io::copy(&mut from_broker, &mut to_client));
    });
    Amqp::to(&url).await.publish(queue, b"odd", properties).await;
    relay.abort();
}

#[tokio::test]
async fn text_that_is_not_utf8_is_delivered_escaped_with_its_bytes_and_costs_no_other_message() {
    let (gateway, amqp) = (Setup::new().start().await, Amqp::shared().await);
    let queue = limited_queue(&amqp).await;
    let odd = BasicProperties::default()
        .with_correlation_id("MARK".into())
        .with_headers(table(&[("MARK-name", AMQPValue::LongInt(1))]));
    amqp.publish(&queue, b"before", Default::default()).await;
    publish_with_bytes(&queue, odd, *b"a\xff%\xfe").await;
    amqp.publish(&queue, b"after", Default::default()).await;

    let pulled = gateway.pull(&queue, json!({"max": 3})).await;
    assert_eq!(bodies(&pulled), ["before", "odd", "after"]);
    gateway.settle(&queue, "reject", &pulled[1..2]).await.expect(200);
    for seen in [&pulled[1], &gateway.dead(&queue, "").await[0]] {
        assert_eq!(json!([seen["correlation_id"], seen["headers"]["a%FF%25%FE-name"]]), json!(["a%FF%25%FE", 1]));
        assert_eq!(seen["headers"]["x-original-bytes"]["a%FF%25%FE"], json!({"base64": "Yf8l/g=="}));
    }
}

#[tokio::test]
async fn a_header_that_outgrew_its_frame_costs_no_other_message() {
    let (gateway, amqp) = (Setup::new().start().await, Amqp::shared().await);
    let (source, queue) = (unique("source"), unique("target"));
    let string = |text: &str| AMQPValue::LongString(text.into());
    amqp.declare(&queue, "quorum", &[]).await;
    let dead_lettering = [("x-dead-letter-exchange", string("")), ("x-dead-letter-routing-key", string(&queue))];
    amqp.declare(&source, "quorum", &dead_lettering).await;
    gateway.fill(&queue, 3).await;
    let large = BasicProperties::default().with_headers(table(&[("large", string(&"x".repeat(130_900)))]));
    amqp.publish(&source, b"large", large.with_expiration("1".into())).await;
    amqp.counts(&queue, 4).await;
    gateway.fill(&queue, 3).await;

    let pulled = gateway.pull(&queue, json!({"max": 10})).await;
    assert_eq!(bodies(&pulled), ["0", "1", "2", "large", "0", "1", "2"]);
    assert_eq!(text(&pulled[3]["headers"]["large"]).len(), 130_900);
    gateway.settle(&queue, "ack", &pulled).await.expect(200);
}

#[tokio::test]
async fn a_foreign_property_with_a_nul_does_not_stop_a_retry() {
    let (gateway, queue) = with_queue("").await;
    publish_with_bytes(&queue, BasicProperties::default().with_correlation_id("MARK".into()), *b"ab\0c").await;
    assert_eq!(gateway.pull_one(&queue, "1ms").await["correlation_id"], "ab\0c");
    let again = gateway.pull_one(&queue, "5m").await;
    assert_eq!(json!([again["attempt"], again["correlation_id"]]), json!([2, "ab%00c"]));
}

#[tokio::test]
async fn a_stream_takes_publishes_and_refuses_pulls_by_name() {
    let (gateway, amqp, stream) = (Setup::new().start().await, Amqp::shared().await, unique("stream"));
    amqp.declare(&stream, "stream", &[]).await;
    for options in [json!({}), json!({"wait": "60s"})] {
        let refusal = gateway.on(&stream, "pull", options).await.problem(400, "invalid-request", "is a stream");
        assert!(text(&refusal["detail"]).contains(&stream));
        gateway.publish(&stream, "x").await;
    }
}

#[tokio::test]
async fn a_queue_that_is_recreated_between_pulls_resumes_and_loses_nothing_to_its_new_limit() {
    let (amqp, queue) = (Amqp::shared().await, unique("recreated"));
    let gateway = Setup::new().toml(&format!("[[queues]]\nname = '{queue}'")).without_repairs().start().await;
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
