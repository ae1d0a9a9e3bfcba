//! What the gateways of format 2 (commit 7083193) left in their journals and in the broker is honoured.
//!
//! Three of them made the fixtures, and stopped. The clock of `future` was a hundred years ahead, so what it scheduled and
//! leased is still to come. The third journal is lost. Each message's body and key are its name in `ids`.

use std::{collections::BTreeSet, process::Command};

use base64::{Engine, prelude::BASE64_STANDARD};
use lapin::{
    ExchangeKind,
    options::{ExchangeDeclareOptions, QueueDeclareOptions},
    types::AMQPValue::LongString,
};

use crate::support::*;

const JOURNALS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/journals-v2.tar.gz");
const QUEUES: &str = "queues = [{ name = 'later' }, { name = 'jobs', backoff.initial = 0 }, { name = 'tracked' }]";

/// Every wait ends at once. Returns the queues of the tracking reports.
async fn fill_broker(amqp: &Amqp, fixture: &Value) -> BTreeSet<String> {
    let durable = ExchangeDeclareOptions { durable: true, ..Default::default() };
    let arguments = table(&[("alternate-exchange", LongString("consign.cancelled".into()))]);
    amqp.channel.exchange_declare("consign.cancelled".into(), ExchangeKind::Direct, durable, arguments).await.unwrap();
    for binding in fixture["bindings"].as_array().unwrap() {
        let [queue, exchange, key] = ["destination", "source", "routing_key"].map(|name| text(&binding[name]).into());
        let arguments = table(&[("until", LongString(text(&binding["arguments"]["until"]).into()))]);
        amqp.channel.queue_bind(queue, exchange, key, Default::default(), arguments).await.unwrap();
    }
    let mut tracking = BTreeSet::new();
    for message in fixture["messages"].as_array().unwrap() {
        let queue = Some(text(&message["queue"])).filter(|name| name.starts_with("consign.track."));
        if let Some(queue) = queue.filter(|queue| tracking.insert((*queue).to_owned())) {
            amqp.declare(queue, "quorum", &[]).await;
        }
        let properties = BASE64_STANDARD.decode(text(&message["properties"])).unwrap();
        let (_, properties) = lapin::protocol::basic::parse_properties(&properties[..]).unwrap();
        amqp.publish(queue.unwrap_or("consign.due"), text(&message["body"]).as_bytes(), properties).await;
    }
    tracking
}

#[tokio::test]
async fn the_journals_waiting_copies_tracking_reports_and_cancellations_of_format_2_are_honoured() {
    let fixture: Value = serde_json::from_str(include_str!("../fixtures/broker-v2.json")).unwrap();
    let id = |name: &str| text(&fixture["ids"][name]);
    let setup = Setup::isolated().await.toml(QUEUES);
    // This declares the gateway's own queues.
    setup.start().await.stop().await;
    let amqp = Amqp::to(&setup.url()).await;
    let tracking = fill_broker(&amqp, &fixture).await;
    assert!(Command::new("tar").args(["-xzf", JOURNALS, "-C"]).arg(setup.file("")).status().unwrap().success());
    let [past, future] = ["past", "future"].map(|name| setup.clone().journal_in(&setup.file(name)));
    for setup in [&past, &future] {
        setup.run(&["journal", "verify"]).await.ok();
    }

    let past = past.start().await;
    let mut future = future.start().await;
    for (name, state) in [("tracked, acked", "consumed"), ("tracked, rejected", "dead")] {
        assert_eq!(past.becomes(id(name), state).await["resends"], 0);
    }
    for queue in tracking {
        eventually("the reports' queue is deleted", async || {
            let passive = QueueDeclareOptions { passive: true, ..Default::default() };
            Amqp::to(&setup.url()).await.channel.queue_declare((*queue).into(), passive, table(&[])).await.is_err()
        })
        .await;
    }
    let again = future.post("/v1/queues/later/messages?delay=1h", &[("Idempotency-Key", "far")], "far").await;
    assert_eq!(again.expect(201)["id"], id("far"));
    eventually("the other gateway knows it", async || past.listed("state=scheduled").await == [id("far")]).await;

    // The lease and the scheduled message that are still to come outlast their journal.
    future.stop().await;
    past.on("jobs", "ack", json!({"receipts": [fixture["receipt"]]})).await.expect(200);
    let cancelled = past.send("DELETE", &format!("/v1/messages/{}", id("far")), json!({})).await.expect(200);
    assert_eq!(cancelled["state"], "cancelled");

    let expired = past.pull_one("jobs", "1m").await;
    assert_eq!(json!([expired["id"], expired["attempt"]]), json!([id("expired"), 2]));
    past.settle("jobs", "ack", &[expired]).await.expect(200);
    amqp.has_no_copies().await;
    assert_eq!(amqp.take_all("later").await.iter().map(body).collect::<Vec<_>>(), ["due"]);
    for queue in ["jobs", "tracked", "consign.due"] {
        assert_eq!(past.depths(queue).await, [0; 3], "{queue}");
    }
}
