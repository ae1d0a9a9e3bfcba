//! A redrive or a discard with a snapshot touches only the letters that the listing counted.

use lapin::{BasicProperties, types::AMQPValue};

use crate::support::*;

async fn list(gateway: &Http, queue: &str, query: &str) -> Value {
    gateway.get(&format!("/v1/queues/{queue}/dead?max=1&{query}")).await.expect(200)
}

async fn discard(gateway: &Http, queue: &str, page: &Value) -> Answer {
    gateway.on(queue, "dead/discard", json!({"snapshot": page["snapshot"]})).await
}

async fn reject(gateway: &Http, queue: &str, body: &'static str, reason: &str) {
    gateway.publish(queue, body).await;
    let receipts = [gateway.pull_one(queue, "5m").await["receipt"].take()];
    gateway.on(queue, "reject", json!({"receipts": receipts, "reason": reason})).await.expect(200);
}

/// Makes a letter in each way: by the gateway, by the broker, by an AMQP client, and by a gateway whose clock is behind.
async fn bury_four(gateway: &Http, amqp: &Amqp, queue: &str, body: &'static str) {
    let dead_letters = format!("{queue}.dlq");
    let before = amqp.count(&dead_letters).await;
    reject(gateway, queue, body, "boom").await;
    amqp.publish(queue, body.as_bytes(), BasicProperties::default().with_expiration("1".into())).await;
    amqp.publish(&dead_letters, body.as_bytes(), BasicProperties::default()).await;
    let long_ago = table(&[("consign-death-at", AMQPValue::LongLongInt(1000))]);
    amqp.publish(&dead_letters, body.as_bytes(), BasicProperties::default().with_headers(long_ago)).await;
    amqp.counts(&dead_letters, before + 4).await;
}

/// A scan copies the letters of the first type, and requeues those of the second.
const TYPES: [&str; 2] = ["type = 'quorum'", "type = 'classic'"];

#[tokio::test]
async fn a_snapshot_outlasts_new_letters_other_scans_and_its_gateway() {
    let amqp = Amqp::shared().await;
    for settings in TYPES {
        let (mut gateway, queue) = with_queue(settings).await;
        bury_four(&gateway, &amqp, &queue, "listed").await;
        let page = list(&gateway, &queue, "").await;
        bury_four(&gateway, &amqp, &queue, "unseen").await;
        assert_eq!((&page["total"], &list(&gateway, &queue, "").await["total"]), (&json!(4), &json!(8)));
        gateway.stop().await;

        let other = gateway.setup.clone().in_new_folder().start().await;
        let one = json!({"snapshot": page["snapshot"], "cause": "rejected"});
        assert_eq!(other.on(&queue, "dead/redrive", one).await.expect(200)["count"], 1);
        // It has died again, which the listing did not count.
        other.settle(&queue, "reject", &[other.pull_one(&queue, "5m").await]).await.expect(200);
        assert_eq!(discard(&other, &queue, &page).await.expect(200)["count"], 3);
        assert_eq!(discard(&other, &queue, &page).await.expect(200)["count"], 0);
        assert_eq!(list(&other, &queue, "text=unseen").await["total"], 4);
        assert_eq!(list(&other, &queue, "").await["total"], 5);
    }
}

#[tokio::test]
async fn a_snapshot_of_letters_that_are_gone_takes_not_even_identical_ones() {
    let amqp = Amqp::shared().await;
    for settings in TYPES {
        let (gateway, queue) = with_queue(settings).await;
        bury_four(&gateway, &amqp, &queue, "same").await;
        let page = list(&gateway, &queue, "").await;
        gateway.on(&queue, "dead/discard", json!({"all": true})).await.expect(200);
        bury_four(&gateway, &amqp, &queue, "same").await;
        assert_eq!(discard(&gateway, &queue, &page).await.expect(200)["count"], 0);
        amqp.counts(&format!("{queue}.dlq"), 4).await;
    }
}

#[tokio::test]
async fn a_large_snapshot_is_found_again_while_letters_keep_dying() {
    let amqp = Amqp::shared().await;
    for settings in TYPES {
        let (gateway, queue) = with_queue(settings).await;
        let dead_letters = format!("{queue}.dlq");
        gateway.fill(&dead_letters, 1200).await;
        let is_done = std::cell::Cell::new(false);
        let keep_dying = async {
            let mut sent = 0;
            eventually("the discard is done", async || {
                amqp.publish(&dead_letters, sent.to_string().as_bytes(), BasicProperties::default()).await;
                sent += 1;
                is_done.get()
            })
            .await;
            sent
        };
        let operate = async {
            let page = list(&gateway, &queue, "").await;
            assert!(text(&page["snapshot"]).len() < 13_000);
            assert_eq!(discard(&gateway, &queue, &page).await.expect(200)["count"], page["total"]);
            is_done.set(true);
            page["total"].as_u64().unwrap() as usize
        };
        let (sent, counted) = tokio::join!(keep_dying, operate);
        let left = amqp.take_all(&dead_letters).await;
        let mut left: Vec<usize> = left.iter().map(|letter| body(letter).parse().unwrap()).collect();
        left.sort_unstable();
        assert_eq!(left, (counted - 1200..sent).collect::<Vec<_>>());
    }
}

#[tokio::test]
async fn a_large_snapshot_that_cannot_be_found_again_touches_nothing() {
    let (gateway, queue) = with_queue("type = 'classic'").await;
    let dead_letters = format!("{queue}.dlq");
    gateway.fill(&dead_letters, 1500).await;
    let page = list(&gateway, &queue, "").await;
    gateway.on(&queue, "dead/discard", json!({"all": true, "max": 200})).await.expect(200);
    gateway.fill(&dead_letters, 200).await;
    discard(&gateway, &queue, &page).await.problem(409, "snapshot-outdated", "Nothing was changed");
    assert_eq!(list(&gateway, &queue, "").await["total"], 1500);
}

#[tokio::test]
async fn a_snapshot_keeps_its_filter_and_its_queue_over_grpc_too() {
    let (gateway, queue) = with_queue("").await;
    for (body, reason) in [("plain", "boom"), ("newline", "boom\n"), ("space", " boom")] {
        reject(&gateway, &queue, body, reason).await;
    }
    assert_eq!(bodies(&gateway.dead(&queue, "reason=boom").await), ["plain"]);
    let mut admin = gateway.admin().await;
    let filter = Some(pb::DeadLetterFilter { reason: Some("boom\n".into()), ..Default::default() });
    let request = pb::ListDeadLettersRequest { queue: queue.clone(), filter, ..Default::default() };
    let snapshot = admin.list_dead_letters(request).await.unwrap().into_inner().snapshot;
    reject(&gateway, &queue, "later", "boom\n").await;

    let elsewhere = gateway.on("other", "dead/discard", json!({"snapshot": snapshot})).await;
    elsewhere.problem(400, "invalid-request", &queue);
    let all = |snapshot: &str| pb::DiscardDeadLettersRequest {
        queue: queue.clone(),
        all: true,
        snapshot: Some(snapshot.into()),
        ..Default::default()
    };
    for damaged in ["", &snapshot[..20], "é"] {
        failure(admin.discard_dead_letters(all(damaged)).await, tonic::Code::InvalidArgument, "invalid-request");
    }
    assert_eq!(admin.discard_dead_letters(all(&snapshot)).await.unwrap().into_inner().count, 1);
    let redrive =
        pb::RedriveDeadLettersRequest { queue: queue.clone(), snapshot: Some(snapshot), ..Default::default() };
    assert_eq!(admin.redrive_dead_letters(redrive).await.unwrap().into_inner().count, 0);
    assert_eq!(bodies(&gateway.dead(&queue, "").await), ["plain", "space", "later"]);
}

#[tokio::test]
async fn a_snapshot_follows_its_letters_into_a_shared_dead_letter_queue() {
    let (gateway, amqp) = isolated("[[queues]]\nname = 'q'").await;
    bury_four(&gateway, &amqp, "q", "listed").await;
    let page = list(&gateway, "q", "").await;
    gateway.patch("/v1/queues/q", json!({"dead_letter_queue": "failed"})).await.expect(200);
    amqp.counts("failed", 4).await;
    reject(&gateway, "q", "unseen", "boom").await;
    assert_eq!(discard(&gateway, "q", &page).await.expect(200)["count"], 4);
    assert_eq!(bodies(&gateway.dead("q", "").await), ["unseen"]);
}
