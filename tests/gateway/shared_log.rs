//! Catching up with the shared log, and what holds when a journal is old or the broker loses something.

use std::process::Command;

use lapin::options::QueuePurgeOptions;

use crate::support::*;

const QUEUE: &str = "[[queues]]\nname = 'q'\nbackoff.initial = 0\n";

async fn quick() -> Setup {
    Setup::isolated().await.toml(QUEUE).set("consume.persist_after", "100ms").set("publish.cancel_margin", "200ms")
}

async fn schedule(gateway: &Http, delay: &str, body: &'static str) -> String {
    let answer = gateway.post(&format!("/v1/queues/q/messages?delay={delay}"), &[], body).await;
    text(&answer.expect(201)["id"]).into()
}

async fn cancel(gateway: &Http, id: &str) {
    gateway.send("DELETE", &format!("/v1/messages/{id}"), json!({})).await.expect(200);
}

async fn log_queues(setup: &Setup) -> Vec<String> {
    Node::shared().queues(&setup.url(), "consign.log.0").await
}

fn copy(from: &std::path::Path, to: &std::path::Path) {
    assert!(Command::new("cp").arg("-r").args([from, to]).status().unwrap().success());
}

#[tokio::test]
async fn a_new_gateway_fetches_what_a_lone_one_has_never_sent() {
    let setup = quick().await;
    let mut first = setup.clone().in_new_folder().start().await;
    let messages = vec![json!({"queue": "q", "body": "", "delay": "7d"}); 1000];
    for _ in 0..5 {
        first.json("/v1/publish?timeout=60s", json!({"messages": messages})).await.expect(201);
    }
    let second = setup.start().await;
    eventually("it has caught up", async || second.metric("log_caught_up{broker=\"default\"}").await == Some(1.0))
        .await;
    first.kill();
    assert_eq!(second.get("/v1/queues/q").await.expect(200)["scheduled"], 5000);
}

#[tokio::test]
async fn a_purged_or_deleted_queue_of_the_log_costs_only_a_snapshot() {
    let setup = quick().await;
    let amqp = Amqp::to(&setup.url()).await;
    let mut reader = setup.start().await;
    reader.listed("state=scheduled").await;
    let queue = log_queues(&setup).await.remove(0);
    let writer = setup.clone().in_new_folder().start().await;
    let mut ids = vec![schedule(&writer, "1h", "").await];
    for fault in ["purge", "delete", "delete the exchange"] {
        reader.stop().await;
        ids.push(schedule(&writer, "1h", "").await);
        match fault {
            "purge" => _ = amqp.channel.queue_purge((*queue).into(), QueuePurgeOptions::default()).await.unwrap(),
            "delete" => amqp.delete(&queue).await,
            _ => amqp.channel.exchange_delete("consign.log".into(), Default::default()).await.unwrap(),
        }
        reader = setup.start().await;
        eventually(&format!("it has all after the {fault}"), async || {
            reader.get("/v1/queues/q").await.json["scheduled"] == ids.len()
        })
        .await;
    }
    amqp.delete(&queue).await;
    ids.push(schedule(&writer, "1h", "").await);
    eventually("it reads again", async || reader.get("/v1/queues/q").await.json["scheduled"] == ids.len()).await;
    assert_eq!(reader.listed("state=scheduled").await, ids);
}

#[tokio::test]
async fn a_cancellation_holds_when_every_journal_is_lost() {
    let setup = quick().await;
    let mut first = setup.clone().in_new_folder().start().await;
    cancel(&first, &schedule(&first, "3s", "withdrawn").await).await;
    schedule(&first, "4s", "kept").await;
    first.kill();
    let second = setup.start().await;
    assert_eq!(second.pull_one("q", "1m").await["body"], "kept");
    assert_eq!(second.depths("q").await, [0, 1, 0]);
}

#[tokio::test]
async fn a_scheduled_message_that_the_broker_has_lost_is_sent_again_and_a_cancelled_one_is_not() {
    let setup = quick().await;
    let [a, b, _c] = replicas(setup.clone()).await;
    let (lost, withdrawn) = (schedule(&a, "6s", "lost").await, schedule(&a, "6s", "withdrawn").await);
    cancel(&b, &withdrawn).await;
    let (amqp, mut deleted) = (Amqp::to(&setup.url()).await, 0);
    for level in (0..=8).rev() {
        deleted += amqp.channel.queue_delete(format!("consign.wait.{level}").into(), Default::default()).await.unwrap();
    }
    assert_eq!(deleted, 2);
    assert_eq!(b.pull_one("q", "1m").await["id"], lost);
    assert_eq!(b.becomes(&lost, "confirmed").await["resends"], 1);
    assert_eq!(b.depths("q").await, [0, 1, 0]);
}

#[tokio::test]
async fn a_journal_from_an_old_backup_repeats_nothing_that_the_others_know_to_be_finished() {
    let (proxy, url) = (Proxy::start().await, Node::shared().vhost().await);
    let setup = Setup::on(&url).toml(QUEUE).set("consume.persist_after", "100ms");
    let [a, b, c] = replica_setups(setup.set("publish.cancel_margin", "200ms"));
    let a = a.set("brokers.default.urls", &proxy.url().replace("%2f", vhost_of(&url)));
    let (mut a, b, _c) = tokio::join!(a.start(), b.start(), c.start());
    a.publish("q", "job").await;
    let lease = [a.pull_one("q", "10m").await];
    eventually("it is persisted", async || a.metric("persisted_leases").await == Some(1.0)).await;
    Amqp::to(&url).await.has_no_consumers("q").await;
    let (withdrawn, due) = (schedule(&a, "1h", "withdrawn").await, schedule(&a, "3s", "due").await);
    proxy.cut();
    let headers = [("Idempotency-Key", &*homed_at("abc", "")), ("Prefer", "respond-async")];
    let pending = text(&a.post("/v1/queues/q/messages", &headers, "pending").await.expect(202)["id"]).to_owned();
    a.kill();
    copy(&a.setup.journal(), &a.setup.file("backup"));

    proxy.open();
    let mut a = a.setup.start().await;
    a.settle("q", "ack", &lease).await.expect(200);
    cancel(&a, &withdrawn).await;
    for id in [&due, &pending] {
        a.becomes(id, "confirmed").await;
    }
    a.stop().await;

    let a = a.setup.clone().journal_in(&a.setup.file("backup")).start().await;
    eventually("it has nothing left", async || {
        let status = a.get("/v1/status").await.expect(200);
        [&status["leases"], &status["brokers"][0]["pending"], &status["brokers"][0]["scheduled"]] == [0; 3]
    })
    .await;
    assert_eq!(a.message(&withdrawn).await["state"], "cancelled");
    a.publish("q", "last").await;
    let pulled = b.pull("q", json!({"max": 9})).await;
    let mut arrived = bodies(&pulled);
    arrived.sort_unstable();
    assert_eq!(arrived, ["due", "last", "pending"]);
}

#[tokio::test]
async fn a_gateway_that_is_no_replica_serves_a_new_ordered_queue_in_order() {
    let setup = Setup::isolated().await.without_repairs();
    let (first, second) = (setup.clone().in_new_folder().start().await, setup.start().await);
    first.put("/v1/queues/q", json!({"ordered": true})).await.expect(201);
    for body in ["0", "1"] {
        first.post("/v1/queues/q/messages?group=g", &[], body).await.expect(201);
    }
    assert_eq!(bodies(&second.pull("q", json!({"max": 9})).await), ["0"]);
}

#[tokio::test]
async fn an_export_of_a_running_gateway_goes_into_another() {
    let (proxy, from, queue) = offline_gateway(|setup| setup).await;
    let to = from.setup.clone().in_new_folder().launch().await;
    let mut ids = Vec::new();
    for seed in 0..5 {
        ids.push(from.publish_async(&format!("/v1/queues/{queue}/messages?group=g"), noise(seed, 1 << 20)).await);
    }
    let [saved, from_url, to_url] = [
        to.setup.file("saved").display().to_string(),
        format!("http://{}", from.address),
        format!("http://{}", to.address),
    ];
    consign(&["journal", "export", &saved, "--url", &from_url]).await.ok();
    from.get("/v1/journal/export?cursor=x").await.problem(400, "invalid-request", "cursor");
    drop(from);
    to.json("/v1/journal/import", json!({"lines": "{}"})).await.problem(400, "invalid-request", "line 1");
    assert!(consign(&["journal", "import", &saved, "--url", &to_url]).await.said.contains("5 messages imported"));
    proxy.open();
    to.connected().await;
    let arrived = Amqp::shared().await.take(&queue, 5).await;
    assert_eq!(arrived.iter().map(gateway_id).collect::<Vec<_>>(), ids);
    assert!(arrived[4].data == noise(4, 1 << 20));
}

#[tokio::test]
async fn another_client_s_messages_in_the_log_do_no_harm() {
    let setup = quick().await;
    let (gateway, amqp) = (setup.start().await, Amqp::to(&setup.url()).await);
    cancel(&gateway, &schedule(&gateway, "2s", "withdrawn").await).await;
    for queue in [&*log_queues(&setup).await.remove(0), "consign.cancellations"] {
        for size in [0, 1, 100_000] {
            amqp.publish(queue, &noise(1, size), Default::default()).await;
        }
    }
    schedule(&gateway, "3s", "kept").await;
    gateway.logged("a message of the shared log is damaged").await;
    assert_eq!(gateway.pull_one("q", "1m").await["body"], "kept");
}

#[tokio::test]
async fn a_gateway_replaces_a_queue_of_the_log_that_is_broken_for_good() {
    let setup = quick().await;
    let mut gateway = setup.start().await;
    schedule(&gateway, "2s", "due").await;
    gateway.stop().await;
    let (vhost, queue) = (vhost_of(&setup.url()).to_owned(), log_queues(&setup).await.remove(0));
    let script = format!(
        r#"{{ok, Queue}} = rabbit_amqqueue:lookup(rabbit_misc:r(<<"{vhost}">>, queue, <<"{queue}">>)),
        ok = ra:stop_server(quorum_queues, amqqueue:get_pid(Queue))."#
    );
    Node::shared().eval(&script).await;
    let gateway = setup.start().await;
    gateway.logged("takes a new one").await;
    assert_eq!(gateway.pull_one("q", "1m").await["body"], "due");
    assert!(!log_queues(&setup).await.contains(&queue));
}

#[tokio::test]
async fn a_journal_that_was_not_running_at_a_due_time_does_not_send_the_message_again() {
    let setup = quick().await;
    let mut first = setup.start().await;
    let id = schedule(&first, "3s", "due").await;
    first.stop().await;
    copy(&setup.journal(), &setup.file("backup"));
    let mut first = setup.start().await;
    first.becomes(&id, "confirmed").await;
    first.stop().await;

    let restored = setup.clone().journal_in(&setup.file("backup")).start().await;
    assert!(text(&restored.becomes(&id, "overdue").await["last_error"]).contains("may have been delivered"));
    assert_eq!(restored.depths("q").await, [1, 0, 0]);
}

#[tokio::test]
async fn the_loss_of_a_scheduled_message_whose_replica_is_gone_is_alerted() {
    let setup = quick().await;
    let [mut a, b, _c] = replicas(setup.clone()).await;
    let id = schedule(&a, "5s", "lost").await;
    let amqp = Amqp::to(&setup.url()).await;
    for level in (0..=4).rev() {
        amqp.delete(&format!("consign.wait.{level}")).await;
    }
    a.stop().await;
    assert!(b.alert("scheduled-lost").await.contains(&id));
    assert_eq!(b.message(&id).await["state"], "expired");
}
