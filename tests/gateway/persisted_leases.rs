//! Leases that outlast the gateway's process and its connection to the broker.

use std::os::unix::process::ExitStatusExt;

use futures_util::future::join_all;
use lapin::{
    BasicProperties,
    types::AMQPValue::{LongString, ShortInt},
};

use crate::support::*;

const QUEUE: &str = "[[queues]]\nname = 'q'\nbackoff.initial = 0\n";

async fn quick(toml: &str) -> Setup {
    Setup::isolated().await.toml(toml).set("consume.persist_after", "100ms")
}

async fn status(gateway: &Http) -> Value {
    gateway.get("/v1/status").await.expect(200)
}

async fn persisted(gateway: &Gateway, count: u64) {
    let is_all = async || gateway.metric("persisted_leases").await == Some(count as f64);
    eventually(&format!("{count} leases are persisted"), is_all).await;
}

async fn copies_are_dropped(gateway: &Http) {
    eventually("the waiting copies are dropped", async || status(gateway).await["lease_copies"] == 0).await;
}

#[tokio::test]
async fn a_rolling_restart_repeats_no_job_and_fails_no_ack() {
    let setup = Setup::isolated().await.toml(QUEUE).set("consume.persist_after", "1h");
    let mut all = replicas(setup).await;
    all[0].fill("q", 6).await;
    let mut leases = Vec::new();
    for replica in &all {
        leases.push(replica.pull("q", json!({"max": 2, "visibility": "10m", "wait": "60s"})).await);
    }
    for (index, node) in ["a", "b", "c"].into_iter().enumerate() {
        all[index].stop().await;
        let other = &all[(index + 1) % 3];
        other.settle("q", "extend", &leases[index]).await.expect(200);
        assert_eq!(other.pull("q", json!({})).await, [Value::Null; 0]);
        all[index] = all[index].setup.start().await;
        for other in [1, 2].map(|step| &all[(index + step) % 3]) {
            sees(other, node, "up").await;
        }
    }
    assert_eq!(all[0].depths("q").await, [0, 6, 0]);
    let leases = leases.concat();
    all[1].settle("q", "extend", &leases).await.expect(200);
    for replica in &all[..2] {
        replica.settle("q", "ack", &leases).await.expect(200);
    }
    all[2].settle("q", "nack", &leases).await.problem(410, "lease-expired", "");

    copies_are_dropped(&all[0]).await;
    assert_eq!(all[0].depths("q").await, [0; 3]);
}

#[tokio::test]
async fn after_a_kill_every_settlement_works_and_a_foreign_message_keeps_its_form() {
    let setup = quick(&format!("{QUEUE}track = '1h'")).await;
    let (mut gateway, amqp) = (setup.start().await, Amqp::to(&setup.url()).await);
    let acked = gateway.publish("q", "ack").await;
    let rejected = gateway.publish("q", "reject").await;
    gateway.publish("q", "nack").await;
    gateway.publish("q", noise(1, 100_000)).await;
    let headers = table(&[("narrow", ShortInt(7)), ("text", LongString("é".into()))]);
    amqp.publish("q", b"release", BasicProperties::default().with_headers(headers).with_app_id("shop".into())).await;
    let leases = gateway.pull("q", json!({"max": 5, "visibility": "10m"})).await;
    persisted(&gateway, 5).await;
    amqp.has_no_consumers("q").await;
    gateway.kill();

    let gateway = setup.start().await;
    assert_eq!(gateway.depths("q").await, [0, 5, 0]);
    let too_long = json!({"receipts": [leases[0]["receipt"]], "visibility": "12h"});
    gateway.on("q", "extend", too_long).await.problem(400, "lease-too-long", "limits.lease");
    gateway.settle("other", "ack", &leases[..1]).await.problem(410, "lease-expired", "");
    gateway.settle("q", "release", &leases[4..]).await.expect(200);
    let foreign = &amqp.take("q", 1).await[0].properties;
    assert_eq!(foreign.headers().as_ref().unwrap().inner()["narrow"], ShortInt(7));
    assert_eq!(foreign.app_id().as_ref().unwrap().as_str(), "shop");

    for (index, verb) in ["ack", "reject", "nack"].into_iter().enumerate() {
        for _ in 0..2 {
            gateway.settle("q", verb, &leases[index..=index]).await.expect(200);
        }
    }
    gateway.on("q", "extend", json!({"receipts": [leases[3]["receipt"]], "visibility": "1ms"})).await.expect(200);
    gateway.reaches("q", [2, 0, 1]).await;
    let again = gateway.pull("q", json!({"max": 5})).await;
    for (again, first) in again.iter().zip(&leases[2..]) {
        assert_eq!((&again["id"], &again["body"], &again["attempt"]), (&first["id"], &first["body"], &json!(2)));
    }
    gateway.settle("q", "ack", &again).await.expect(200);
    assert_eq!(
        [&gateway.message(&acked).await["state"], &gateway.message(&rejected).await["state"]],
        ["consumed", "dead"]
    );
    copies_are_dropped(&gateway).await;
    assert_eq!(gateway.depths("q").await, [0, 0, 1]);
}

#[tokio::test]
async fn while_the_broker_is_away_an_ack_works_and_a_nack_can_be_sent_again() {
    let (proxy, url) = (Proxy::start().await, Node::shared().vhost().await);
    let setup = Setup::on(&proxy.url().replace("%2f", vhost_of(&url))).toml(QUEUE);
    let gateway = setup.set("consume.persist_after", "100ms").start().await;
    gateway.fill("q", 2).await;
    let leases = gateway.pull("q", json!({"max": 2, "visibility": "10m"})).await;
    persisted(&gateway, 2).await;
    Amqp::to(&url).await.has_no_consumers("q").await;
    proxy.cut();
    gateway.disconnected().await;
    gateway.settle("q", "ack", &leases[..1]).await.expect(200);
    gateway.settle("q", "nack", &leases[1..]).await.problem(503, "broker-unavailable", "");
    proxy.open();
    gateway.connected().await;
    assert_eq!(gateway.depths("q").await, [0, 1, 0]);
    gateway.settle("q", "nack", &leases[1..]).await.expect(200);
    copies_are_dropped(&gateway).await;
    assert_eq!(bodies(&gateway.pull("q", json!({"max": 9})).await), ["1"]);
}

#[tokio::test]
async fn when_the_holder_never_returns_the_message_comes_again_after_its_lease() {
    let setup = quick(QUEUE).await.set("consume.holder_timeout", "1s");
    let mut holder = setup.start().await;
    let id = holder.publish("q", "x").await;
    let lease = holder.pull_one("q", "6s").await;
    holder.stop().await;

    let again = setup.in_new_folder().start().await.pull_one("q", "1m").await;
    assert_eq!((text(&again["id"]), &again["attempt"]), (&*id, &json!(2)));
    assert!(jiff::Timestamp::now() > time(&lease["lease_expires_at"]));
}

#[tokio::test]
async fn a_crash_between_the_steps_loses_nothing_even_with_the_disk() {
    let points = ["lease-journalled", "lease-copied", "acked"];
    let toml = points.map(|point| format!("[[queues]]\nname = '{point}'\n")).concat();
    let setup = quick(&toml).await.set("consume.holder_timeout", "1s");
    for point in points {
        let mut gateway = setup.clone().in_new_folder().variable("CONSIGN_CRASH_AT", point).start().await;
        gateway.publish(point, "x").await;
        gateway.pull_one(point, "3s").await;
        assert_eq!(gateway.exited().await.signal(), Some(9), "{point}");
    }
    let gateway = setup.start().await;
    assert_eq!(bodies(&join_all(points.map(|point| gateway.pull_one(point, "10m"))).await), ["x"; 3]);
}

#[tokio::test]
async fn a_purge_leaves_leases_and_a_delete_ends_them_for_good() {
    let gateway = quick("").await.start().await;
    gateway.put("/v1/queues/q", json!({})).await.expect(201);
    gateway.fill("q", 3).await;
    let leases = gateway.pull("q", json!({"max": 2, "visibility": "10m"})).await;
    persisted(&gateway, 2).await;
    assert_eq!(gateway.on("q", "purge", json!({})).await.expect(200)["count"], 1);
    assert_eq!(gateway.depths("q").await, [0, 2, 0]);
    assert_eq!(gateway.json("/v1/drain", json!({})).await.expect(200)["drained"], false);
    gateway.send("DELETE", "/v1/drain", json!({})).await.expect(200);

    gateway.send("DELETE", "/v1/queues/q", json!({})).await.expect(200);
    gateway.put("/v1/queues/q", json!({})).await.expect(201);
    gateway.settle("q", "nack", &leases).await.problem(410, "lease-expired", "");
    copies_are_dropped(&gateway).await;
    assert_eq!([gateway.depths("q").await, gateway.depths("consign.due").await], [[0; 3]; 2]);
}

#[tokio::test]
async fn a_lease_outlasts_the_consumer_timeout_unless_the_journal_has_no_room_for_it() {
    let setup = quick("[[queues]]\nname = 'q'\ndeclare = false\ndead_letter = 'broker'").await;
    let amqp = Amqp::to(&setup.url()).await;
    let dead_lettering =
        [("x-dead-letter-exchange", LongString("".into())), ("x-dead-letter-routing-key", LongString("own".into()))];
    amqp.declare("own", "classic", &[]).await;
    amqp.declare("q", "classic", &dead_lettering).await;
    let gateway = setup.set("brokers.default.consumer_timeout", "2s").set("journal.max_size", "64KiB").start().await;
    amqp.publish("q", b"small", BasicProperties::default()).await;
    let small = [gateway.pull_one("q", "12h").await];
    persisted(&gateway, 1).await;
    amqp.publish("q", &noise(1, 100_000), BasicProperties::default()).await;
    let large = [gateway.pull_one("q", "12h").await];

    // The large one stays a delivery, and so must end before the broker's timeout.
    let again = gateway.pull_one("q", "1m").await;
    assert_eq!((&again["body"], &again["attempt"]), (&large[0]["body"], &json!(2)));
    gateway.settle("q", "ack", &[again]).await.expect(200);
    gateway.settle("q", "ack", &large).await.problem(410, "lease-expired", "");

    gateway.settle("q", "reject", &small).await.expect(200);
    assert_eq!(gateway.pull("q", json!({})).await, [Value::Null; 0]);
    let dead = amqp.take("own", 1).await.remove(0);
    assert_eq!(
        dead.properties.headers().as_ref().unwrap().inner()["x-first-death-reason"],
        LongString("rejected".into())
    );
    // Whoever sends it back means it to be tried again.
    amqp.publish("q", &dead.data, dead.properties).await;
    assert_eq!(gateway.pull_one("q", "1m").await["body"], "small");
}

#[tokio::test]
async fn a_lease_that_cannot_be_persisted_promises_no_more_than_the_broker_allows() {
    let node = Node::start("");
    let amqp = Amqp::to(&node.url()).await;
    amqp.declare("theirs", "quorum", &[]).await;
    let gateway = Setup::on(&node.url()).set("consume.persist_after", "1h").start().await;
    let minutes_until = |time: &Value| crate::support::time(time).duration_since(jiff::Timestamp::now()).as_mins();
    gateway.fill("theirs", 3).await;
    assert!(minutes_until(&gateway.pull_one("theirs", "1m").await["lease_extendable_until"]) > 700);

    node.ctl(&["set_vm_memory_high_watermark", "0.000001"]).await;
    gateway.disconnected().await;
    let lease = gateway.pull_one("theirs", "2h").await;
    assert!((25..30).contains(&minutes_until(&lease["lease_extendable_until"])), "{lease}");
    assert_eq!(lease["lease_expires_at"], lease["lease_extendable_until"]);
}

#[tokio::test]
async fn a_lease_is_not_extended_past_the_consumer_timeout_once_persisting_it_has_failed() {
    let (amqp, queue) = (Amqp::shared().await, unique("theirs"));
    amqp.declare(&queue, "quorum", &[]).await;
    for _ in 0..2 {
        amqp.publish(&queue, b"x", Default::default()).await;
    }
    let full = Setup::new().set("journal.min_free", "1000TiB");
    let gateway = full.set("consume.persist_after", "10ms").start().await;
    let lease = gateway.pull_one(&queue, "5m").await;
    let extend =
        async |by: &str| gateway.on(&queue, "extend", json!({"receipts": [lease["receipt"]], "visibility": by})).await;
    eventually("persisting has failed", async || extend("1h").await.status != 200).await;
    extend("1h").await.problem(400, "lease-too-long", "cannot be persisted");
    extend("10m").await.expect(200);
    let next = gateway.pull_one(&queue, "5m").await;
    let minutes_left =
        |lease: &Value| time(&lease["lease_extendable_until"]).duration_since(jiff::Timestamp::now()).as_mins();
    assert!(minutes_left(&next) < 30);

    // No other lease is open to show that persisting fails.
    gateway.settle(&queue, "release", &[lease.clone(), next]).await.expect(200);
    gateway.alert("journal-full").await;
    assert!(minutes_left(&gateway.pull_one(&queue, "5m").await) < 30);
}
