//! A purge and a deletion reach every place that has the queue's messages, or say that they have not.

use futures_util::future::join_all;
use rustix::process::Signal;

use crate::support::*;

async fn purge(gateway: &Http, all: bool) -> Value {
    gateway.on("q", "purge", json!({"all": all})).await.expect(200)
}

/// Leaves one message retrying and one scheduled, both due in 3 s, and one leased for 4 s, with its lease persisted.
async fn put_outside(gateway: &Gateway) {
    gateway.fill("q", 2).await;
    let leases = [gateway.pull_one("q", "1m").await, gateway.pull_one("q", "1m").await];
    eventually("the leases are persisted", async || gateway.metric("persisted_leases").await == Some(2.0)).await;
    gateway.on("q", "extend", json!({"receipts": [leases[0]["receipt"]], "visibility": "4s"})).await.expect(200);
    gateway.on("q", "nack", json!({"receipts": [leases[1]["receipt"]], "delay": "3s"})).await.expect(200);
    gateway.post("/v1/queues/q/messages?delay=3s", &[], "scheduled").await.expect(201);
}

/// Checks that a message which is due after all of those is the only one that comes.
async fn only_a_later_message_comes(gateway: &Gateway) {
    gateway.post("/v1/queues/q/messages?delay=6s", &[], "later").await.expect(201);
    assert_eq!(gateway.pull_one("q", "1m").await["body"], "later");
    assert_eq!(gateway.pull("q", json!({})).await, [Value::Null; 0]);
    // It is also scheduled until the replica that has forwarded it says so.
    eventually("it is the only one that is counted", async || {
        let state = gateway.get("/v1/queues/q").await.expect(200);
        ["ready", "leased", "retrying", "scheduled"].map(|count| &state[count]) == [0, 1, 0, 0]
    })
    .await;
    assert_eq!(gateway.dead("consign.due", "").await, [Value::Null; 0]);
}

#[tokio::test]
async fn a_new_queue_gets_nothing_of_a_deleted_one_although_its_holder_was_away() {
    let [mut a, b, c] = replicas(Setup::isolated().await).await;
    a.put("/v1/queues/q", json!({})).await.expect(201);
    put_outside(&a).await;
    a.kill();
    b.send("DELETE", "/v1/queues/q", json!({})).await.expect(200);
    c.put("/v1/queues/q", json!({})).await.expect(201);
    only_a_later_message_comes(&a.setup.start().await).await;
}

#[tokio::test]
async fn a_full_purge_holds_through_a_restart() {
    let (mut gateway, _) = isolated("[[queues]]\nname = 'q'").await;
    put_outside(&gateway).await;
    assert_eq!(purge(&gateway, true).await, json!({"count": 3, "remaining": 0, "complete": true}));
    gateway.kill();
    only_a_later_message_comes(&gateway.setup.start().await).await;
}

#[tokio::test]
async fn no_message_outlasts_a_full_purge_that_races_with_pulls_and_nacks() {
    let all = replicas(Setup::isolated().await.toml("[[queues]]\nname = 'q'\nmax_deliveries = 1000")).await;
    for _ in 0..5 {
        all[0].fill("q", 200).await;
        let is_purged = std::cell::Cell::new(false);
        let work = async |gateway: &Gateway| {
            while !is_purged.get() {
                let leases = gateway.pull("q", json!({"max": 7})).await;
                let receipts: Vec<_> = leases.iter().map(|it| &it["receipt"]).collect();
                gateway.on("q", "nack", json!({"receipts": receipts, "delay": "200ms"})).await;
            }
        };
        let purge_midway = async {
            eventually("some retry", async || all[1].get("/v1/queues/q").await.expect(200)["retrying"] != 0).await;
            assert_eq!(purge(&all[2], true).await["complete"], true);
            is_purged.set(true);
        };
        tokio::join!(join_all(all.iter().map(work)), purge_midway);
        all[0].post("/v1/queues/q/messages?delay=1s", &[], "later").await.expect(201);
        let next = all[1].pull_one("q", "1m").await;
        assert_eq!(next["body"], "later");
        all[1].settle("q", "ack", &[next]).await.expect(200);
    }
}

#[tokio::test]
async fn a_purge_and_a_count_say_so_when_a_running_gateway_is_out_of_reach() {
    let setup = Setup::isolated().await;
    let [a, b, _c] =
        replicas(Setup::on(&format!("{}?heartbeat=60", setup.url())).toml("[[queues]]\nname = 'q'\nordered = true"))
            .await;
    a.fill("q", 5).await;
    b.pull_one("q", "1m").await;
    b.signal(Signal::STOP);
    sees(&a, "b", "silent").await;
    assert_eq!(a.get("/v1/queues/q").await.expect(200)["incomplete"], true);
    let answer = purge(&a, true).await;
    assert!(answer["complete"] == false && text(&answer["detail"]).contains("replica \"b\""), "{answer}");
    a.sqs("PurgeQueue", json!({"QueueUrl": "q"})).await.expect(503);
    b.signal(Signal::CONT);
    sees(&a, "b", "up").await;
    assert_eq!(purge(&a, true).await["complete"], true);
    assert_eq!(a.depths("q").await, [0, 0, 0]);
}

#[tokio::test]
async fn a_purge_right_after_a_pause_takes_an_ordered_queues_window() {
    let (gateway, _) = isolated("[[queues]]\nname = 'q'\nordered = true").await;
    let messages = vec![json!({"queue": "q", "body": "x", "group": "g"}); 200];
    gateway.json("/v1/publish?timeout=60s", json!({"messages": messages})).await.expect(201);
    let first = gateway.pull("q", json!({"max": 100})).await;
    gateway.settle("q", "ack", &first).await.expect(200);
    gateway.on("q", "pause", json!({})).await.expect(200);
    assert_eq!(purge(&gateway, false).await["count"], 199);
    gateway.on("q", "resume", json!({})).await.expect(200);
    assert_eq!(gateway.pull("q", json!({})).await, [Value::Null; 0]);
}

#[tokio::test]
async fn a_purge_leaves_the_delayed_messages_of_an_ordered_queue_that_has_no_owner() {
    let (gateway, _) = isolated("[[queues]]\nname = 'q'\nordered = true\ndelay = '10m'").await;
    gateway.fill("q", 3).await;
    assert_eq!(purge(&gateway, false).await, json!({"count": 0, "remaining": 3, "complete": true}));
}

#[tokio::test]
async fn every_replica_has_gauges_of_all_leased_retrying_and_scheduled_messages() {
    let [a, b, _c] = replicas(Setup::isolated().await.toml("[[queues]]\nname = 'q'")).await;
    a.fill("q", 3).await;
    a.post("/v1/queues/q/messages?delay=1h", &[("Idempotency-Key", "k")], "x").await.expect(201);
    let leases = [a.pull_one("q", "5m").await, a.pull_one("q", "5m").await, a.pull_one("q", "5m").await];
    a.on("q", "nack", json!({"receipts": [leases[0]["receipt"]], "delay": "1h", "reason": "declined"}))
        .await
        .expect(200);
    for (gauge, value) in [("leased", 2.0), ("retrying", 1.0), ("scheduled", 1.0)] {
        let series = format!(r#"queue_{gauge}_messages{{broker="default",queue="q"}}"#);
        eventually(&series, async || b.metric(&series).await == Some(value)).await;
    }
    let retrying = b.message(text(&leases[0]["id"])).await;
    assert_eq!(
        [&retrying["state"], &retrying["attempts"], &retrying["last_error"]],
        [&json!("retrying"), &json!(1), &json!("declined")]
    );
    assert_eq!(b.listed("state=retrying").await, [text(&leases[0]["id"])]);
    assert_eq!(b.json("/v1/messages/cancel", json!({"state": "scheduled", "all": true})).await.expect(200)["count"], 1);
}

#[tokio::test]
async fn a_nack_that_waits_for_its_absent_holder_is_counted_and_purged() {
    let [mut a, b, _c] = replicas(Setup::isolated().await.toml("[[queues]]\nname = 'q'")).await;
    a.publish("q", "x").await;
    let lease = a.pull_one("q", "5m").await;
    a.stop().await;
    b.settle("q", "nack", &[lease]).await.expect(200);
    assert_eq!(purge(&b, false).await, json!({"count": 0, "remaining": 1, "complete": true}));
    assert_eq!(purge(&b, true).await, json!({"count": 1, "remaining": 0, "complete": true}));
    eventually("it is counted no more", async || b.get("/v1/queues/q").await.expect(200)["retrying"] == 0).await;
}

#[tokio::test]
async fn an_alarm_refuses_a_full_purge_and_a_deletion_during_it_still_takes_what_waits() {
    let node = Node::start("");
    let gateway = Setup::on(&node.url()).start().await;
    gateway.put("/v1/queues/q", json!({})).await.expect(201);
    gateway.publish("q", "ready").await;
    let waiting = gateway.post("/v1/queues/q/messages?delay=1h", &[], "x").await.expect(201);
    node.ctl(&["set_vm_memory_high_watermark", "0.000001"]).await;
    gateway.patch("/v1/queues/q", json!({"max_deliveries": 3})).await.problem(503, "broker-unavailable", "alarm");
    gateway.on("q", "purge", json!({"all": true})).await.problem(503, "broker-unavailable", "alarm");
    assert_eq!(gateway.send("DELETE", "/v1/queues/q", json!({})).await.expect(200)["count"], 1);
    node.ctl(&["set_vm_memory_high_watermark", "0.6"]).await;
    gateway.connected().await;
    gateway.send("DELETE", "/v1/queues/missing", json!({})).await.expect(404);
    gateway.put("/v1/queues/q", json!({})).await.expect(201);
    gateway.becomes(text(&waiting["id"]), "cancelled").await;
    only_a_later_message_comes(&gateway).await;
}

#[tokio::test]
async fn a_replica_that_stalls_through_a_deletion_puts_nothing_into_the_new_queue() {
    let setup = Setup::isolated().await;
    let [a, b, mut c] = replicas(Setup::on(&format!("{}?heartbeat=60", setup.url())).without_persisted_leases()).await;
    c.stop().await;
    a.put("/v1/queues/q", json!({})).await.expect(201);
    a.fill("q", 12).await;
    let receipts: Vec<_> = a.pull("q", json!({"max": 8})).await.iter().map(|it| it["receipt"].clone()).collect();
    a.on("q", "nack", json!({"receipts": receipts, "delay": "3s"})).await.expect(200);
    assert_eq!(b.pull("q", json!({"max": 4, "visibility": "2s"})).await.len(), 4);
    b.signal(Signal::STOP);
    a.send("DELETE", "/v1/queues/q", json!({})).await.expect(200);
    a.put("/v1/queues/q", json!({})).await.expect(201);
    sees(&a, "b", "silent").await;
    b.signal(Signal::CONT);
    only_a_later_message_comes(&a).await;
}
