//! The policy keys `retention` and `delay`.

use lapin::{BasicProperties, types::AMQPValue};

use crate::support::*;

/// Of a message that was published in 2024.
const OLD_ID: &str = "01900000-0000-7000-8000-000000000000";

#[tokio::test]
async fn a_queues_delay_applies_to_a_message_that_has_none() {
    let (gateway, _amqp) = isolated("[[queues]]\nname = 'q'\ndelay = '1h'").await;
    let publish =
        async |query: &str| gateway.post(&format!("/v1/queues/q/messages{query}"), &[], query.to_owned()).await;
    let before = jiff::Timestamp::now();
    let minutes = |answer: Value| time(&answer["deliver_at"]).duration_since(before).as_mins();
    assert!((59..65).contains(&minutes(publish("").await.expect(201))));
    assert!((9..15).contains(&minutes(publish("?delay=10m").await.expect(201))));
    publish("?group=a").await.problem(400, "invalid-request", "the queue has a delay");
    publish("?delay=0s").await.expect(201);
    assert_eq!(gateway.pull_one("q", "1m").await["body"], "?delay=0s");
    assert_eq!(gateway.listed("state=scheduled").await.len(), 2);
}

#[tokio::test]
async fn a_message_past_its_queues_retention_is_deleted() {
    let gateway = Setup::isolated().await.start().await;
    gateway.put("/v1/queues/q", json!({"retention": "200ms"})).await.expect(201);
    gateway.publish("q", "expires").await;
    gateway.post("/v1/queues/q/messages?ttl=1h", &[], "stays").await.expect(201);
    gateway.reaches("q", [1, 0, 0]).await;
    assert_eq!(gateway.pull_one("q", "1m").await["body"], "stays");
}

#[tokio::test]
async fn every_api_shows_the_same_retention_and_delay() {
    let gateway = Setup::isolated().await.start().await;
    let attributes = json!({"DelaySeconds": "5", "MessageRetentionPeriod": "120"});
    let made = gateway.sqs("CreateQueue", json!({"QueueName": "q", "Attributes": attributes})).await.expect(200);
    let policy = &gateway.get("/v1/queues/q").await.expect(200)["policy"];
    assert_eq!((&policy["delay"], &policy["retention"]), (&json!("5s"), &json!("2m")));

    gateway.patch("/v1/queues/q", json!({"delay": "7s", "retention": "3m"})).await.expect(200);
    let asked = json!({"QueueUrl": made["QueueUrl"], "AttributeNames": ["DelaySeconds", "MessageRetentionPeriod"]});
    let shown = gateway.sqs("GetQueueAttributes", asked).await.expect(200);
    assert_eq!(shown["Attributes"], json!({"DelaySeconds": "7", "MessageRetentionPeriod": "180"}));
    let request = pb::GetQueueRequest { queue: "q".into(), ..Default::default() };
    let policy = gateway.admin().await.get_queue(request).await.unwrap().into_inner().queue.unwrap().policy.unwrap();
    assert_eq!((policy.delay, policy.retention), (seconds(7.0), seconds(180.0)));
}

#[tokio::test]
async fn a_delay_past_its_limit_and_a_default_for_all_queues_are_refused() {
    let gateway = Setup::isolated().await.set("limits.delay", "1d").start().await;
    gateway.put("/v1/queues/q", json!({"ordered": true, "delay": "16m"})).await.problem(400, "invalid-request", "15m");
    gateway.put("/v1/queues/q", json!({"delay": "2d"})).await.problem(400, "invalid-request", "limits.delay");
    for key in ["delay", "retention"] {
        assert!(Setup::new().set(&format!("queue_defaults.{key}"), "1m").refusal().await.contains(key));
    }
}

#[tokio::test]
async fn a_retention_spares_the_dead_letters_that_expired_sooner() {
    let gateway = Setup::isolated().await.start().await;
    gateway.put("/v1/queues/q", json!({})).await.expect(201);
    for (ttl, dead) in [("200ms", 1), ("3s", 2)] {
        gateway.post(&format!("/v1/queues/q/messages?ttl={ttl}"), &[], ttl).await.expect(201);
        gateway.reaches("q", [0, 0, dead]).await;
    }
    gateway.patch("/v1/queues/q", json!({"retention": "3s"})).await.expect(200);
    gateway.logged("past their retention").await;
    assert_eq!(bodies(&gateway.dead("q", "").await), ["200ms"]);
}

#[tokio::test]
async fn an_ordered_queues_delay_does_not_use_up_a_ttl() {
    let gateway = Setup::isolated().await.start().await;
    gateway.put("/v1/queues/q", json!({"ordered": true, "delay": "6s", "retention": "5s"})).await.expect(201);
    gateway.publish("q", "x").await;
    assert_eq!(bodies(&gateway.pull("q", json!({"wait": "20s"})).await), ["x"]);
}

#[tokio::test]
async fn a_new_delay_does_not_refuse_the_repeat_of_a_message_with_a_group() {
    let [a, b, c] = replicas(Setup::isolated().await).await;
    a.put("/v1/queues/q", json!({})).await.expect(201);
    let publish =
        async |at: &Http, key| at.post("/v1/queues/q/messages?group=a", &[("Idempotency-Key", key)], "x").await;
    let first = publish(&a, "one").await.expect(201);
    a.patch("/v1/queues/q", json!({"delay": "1h"})).await.expect(200);
    for replica in [&a, &b, &c] {
        assert_eq!(publish(replica, "one").await.expect(201)["id"], first["id"]);
        publish(replica, "two").await.problem(400, "invalid-request", "the queue has a delay");
    }
    assert_eq!(a.depths("q").await, [1, 0, 0]);
}

#[tokio::test]
async fn a_change_of_retention_applies_to_the_messages_that_wait() {
    let gateway = Setup::isolated().await.start().await;
    for (queue, before, after) in [("raised", "5s", "1h"), ("lowered", "1h", "6s")] {
        gateway.put(&format!("/v1/queues/{queue}"), json!({"retention": before})).await.expect(201);
        gateway.publish(queue, "x").await;
        gateway.patch(&format!("/v1/queues/{queue}"), json!({"retention": after})).await.expect(200);
    }
    gateway.reaches("lowered", [0, 0, 0]).await;
    assert_eq!(gateway.metric(r#"retention_deletes_total{broker="default",queue="lowered"}"#).await, Some(1.0));
    assert_eq!(bodies(&gateway.pull("raised", json!({"wait": "10s"})).await), ["x"]);
}

#[tokio::test]
async fn retention_counts_neither_the_time_in_the_journal_nor_that_in_an_earlier_queue() {
    let (proxy, gateway, queue) = offline_gateway(|setup| setup).await;
    let pending = gateway.publish_async(&format!("/v1/queues/{queue}/messages"), "pending").await;
    let (other, _) =
        isolated("[[queues]]\nname = 'q'\ndead_letter_queue = 'dead'\n[[queues]]\nname = 'dead'\nretention = '5s'")
            .await;
    other.publish("q", "rejected").await;
    // This one shows when the others are older than the retention.
    other.publish("dead", "clock").await;
    other.reaches("dead", [0, 0, 0]).await;

    other.settle("q", "reject", &[other.pull_one("q", "1m").await]).await.expect(200);
    let letter = other.pull_one("dead", "1m").await;
    other.on("dead", "nack", json!({"receipts": [letter["receipt"]], "delay": "0s"})).await.expect(200);
    assert_eq!(bodies(&other.pull("dead", json!({"wait": "3s"})).await), ["rejected"]);

    gateway.reload(&format!("[[queues]]\nname = '{queue}'\nretention = '5s'"));
    gateway.logged("reloaded").await;
    proxy.open();
    gateway.becomes(&pending, "confirmed").await;
    gateway.connected().await;
    assert_eq!(bodies(&gateway.pull(&queue, json!({"wait": "3s"})).await), ["pending"]);
}

#[tokio::test]
async fn a_retry_that_format_2_left_in_the_broker_is_retained_from_its_due_time() {
    let (gateway, amqp) = isolated("[[queues]]\nname = 'q'\nretention = '1h'").await;
    let now = jiff::Timestamp::now();
    for (body, hours_since_due) in [("due long ago", 2), ("just due", 0)] {
        let headers = table(&[
            ("consign-id", AMQPValue::LongString(OLD_ID.into())),
            ("consign-attempts", AMQPValue::LongLongInt(1)),
            ("consign-due-at", AMQPValue::LongLongInt(now.as_millisecond() - hours_since_due * 3_600_000)),
        ]);
        amqp.publish("q", body.as_bytes(), BasicProperties::default().with_headers(headers)).await;
    }
    assert_eq!(gateway.pull_one("q", "1m").await["body"], "just due");
    assert_eq!(gateway.depths("q").await, [0, 1, 0]);
}
