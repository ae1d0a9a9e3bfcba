//! The catalog when gateways are away, and when the broker is down, loses things, or holds something unreadable.

use lapin::{BasicProperties, options::BasicGetOptions};

use crate::support::*;

const Q: &str = "/v1/queues/q";
const CATALOG: &str = "consign.catalog";

async fn checking_often() -> (Setup, Amqp) {
    let url = Node::shared().vhost().await;
    (Setup::on(&url).set("brokers.default.check_interval", "200ms"), Amqp::to(&url).await)
}

async fn declare_route(gateway: &Gateway) {
    gateway.put(Q, json!({"max_length": 9, "max_deliveries": 2})).await.expect(201);
    gateway.put("/v1/exchanges/x", json!({})).await.expect(201);
    gateway.put("/v1/bindings", json!({"exchange": "x", "queue": "q", "routing_key": "#"})).await.expect(200);
}

async fn route_works(gateway: &Gateway) {
    eventually("the route works", async || gateway.post("/v1/exchanges/x/messages", &[], "x").await.status == 201)
        .await;
}

/// Takes the catalog's messages out of the broker. No gateway may be running.
async fn take_catalog(amqp: &Amqp) -> Vec<Vec<u8>> {
    amqp.has_no_consumers(CATALOG).await;
    let mut bodies = Vec::new();
    while let Some(got) = amqp.channel.basic_get(CATALOG.into(), BasicGetOptions { no_ack: true }).await.unwrap() {
        bodies.push(got.delivery.data);
    }
    bodies
}

#[tokio::test]
async fn what_the_broker_loses_is_declared_again_and_so_is_the_catalog() {
    let (setup, amqp) = checking_often().await;
    let mut gateway = setup.start().await;
    declare_route(&gateway).await;
    amqp.channel.queue_unbind("q".into(), "x".into(), "#".into(), table(&[])).await.unwrap();
    route_works(&gateway).await;

    gateway.kill();
    amqp.channel.exchange_delete("x".into(), Default::default()).await.unwrap();
    for queue in ["q", "q.dlq", CATALOG] {
        amqp.delete(queue).await;
    }
    let gateway = setup.start().await;
    gateway.post("/v1/exchanges/x/messages", &[], "x").await.expect(201);
    assert!(gateway.alert("topology-drift").await.contains("the catalog had been deleted"));
    gateway.put(Q, json!({"max_length": 9})).await.expect(200);
    drop(gateway);
    let fresh = setup.in_new_folder().start().await;
    assert_eq!(fresh.get(Q).await.expect(200)["policy"]["max_deliveries"], 2);
}

#[tokio::test]
async fn a_publish_that_finds_its_queue_missing_has_it_declared_without_waiting_for_a_check() {
    let url = Node::shared().vhost().await;
    let gateway = Setup::on(&url).without_repairs().start().await;
    declare_route(&gateway).await;
    Amqp::to(&url).await.delete("q").await;
    route_works(&gateway).await;
}

#[tokio::test]
async fn a_queue_that_is_made_again_with_other_settings_is_reported_and_costs_no_readiness() {
    let (setup, amqp) = checking_often().await;
    let mut gateway = setup.start().await;
    gateway.put(Q, json!({})).await.expect(201);
    gateway.stop().await;
    amqp.delete("q").await;
    amqp.declare("q", "classic", &[]).await;
    let gateway = setup.without_persisted_leases().start().await;
    assert!(gateway.alert("topology-conflict").await.contains(r#"queue "q" exists with a different"#));
    gateway.connected().await;
    gateway.on("q", "pull", json!({"visibility": "2h"})).await.problem(400, "lease-too-long", "consumer_timeout");
}

#[tokio::test]
async fn what_was_deleted_stays_deleted_when_a_gateway_comes_back_with_an_old_copy() {
    let (setup, amqp) = checking_often().await;
    let [mut away, present] = [setup.clone().in_new_folder().start().await, setup.start().await];
    declare_route(&away).await;
    away.put("/v1/queues/kept", json!({})).await.expect(201);
    away.stop().await;
    present.send("DELETE", Q, json!({})).await.expect(200);
    present.send("DELETE", "/v1/exchanges/x", json!({})).await.expect(200);

    // The second check that finds the queue missing has been through every entry.
    let back = away.setup.start().await;
    for _ in 0..2 {
        amqp.delete("kept").await;
        eventually("it is repaired", async || back.get("/v1/queues/kept").await.status == 200).await;
        // On RabbitMQ 3.10, deleting a quorum queue that is still starting breaks the node's other quorum queues.
        back.publish("kept", "it has started").await;
        back.settle("kept", "ack", &[back.pull_one("kept", "1m").await]).await.expect(200);
    }
    for gateway in [&back, &present] {
        assert_eq!(gateway.queue_names("").await, ["kept"]);
        assert_eq!(gateway.get("/v1/bindings").await.expect(200)["bindings"], json!([]));
        assert_eq!([gateway.get(Q).await.status, gateway.get("/v1/exchanges/x").await.status], [404; 2]);
    }
}

#[tokio::test]
async fn an_old_copy_does_not_stand_in_for_a_catalog_that_a_stuck_consumer_holds() {
    let (setup, amqp) = checking_often().await;
    let [mut away, mut present] = [setup.clone().in_new_folder().start().await, setup.start().await];
    away.put(Q, json!({})).await.expect(201);
    away.stop().await;
    present.patch(Q, json!({"max_deliveries": 2})).await.expect(200);
    present.stop().await;
    amqp.has_no_consumers(CATALOG).await;
    let _stuck = amqp.channel.basic_consume(CATALOG.into(), "".into(), Default::default(), table(&[])).await.unwrap();
    amqp.counts(CATALOG, 0).await;

    let back = away.setup.start().await;
    back.patch(Q, json!({"track": "1h"})).await.problem(503, "overloaded", CATALOG);
    assert!(back.alert("catalog-problem").await.contains("another consumer"));
    amqp.channel.close(200, "".into()).await.unwrap();
    assert_eq!(back.patch(Q, json!({"track": "1h"})).await.expect(200)["policy"]["max_deliveries"], 2);
}

#[tokio::test]
async fn a_queue_with_x_expires_goes_when_unused_however_often_it_is_listed() {
    let (setup, _) = checking_often().await;
    let gateway = setup.start().await;
    for kind in ["classic", "quorum"] {
        let settings = json!({"type": kind, "arguments": {"x-expires": 4000}, "max_deliveries": 2});
        gateway.put(&format!("/v1/queues/{kind}"), settings).await.expect(201);
        gateway.put("/v1/bindings", json!({"exchange": "amq.direct", "queue": kind})).await.expect(200);
    }
    assert_eq!(gateway.get("/v1/queues").await.expect(200)["queues"][0]["uncounted"], true);
    eventually("both have expired", async || gateway.queue_names("").await.is_empty()).await;
    for name in ["classic", "classic.dlq", "quorum", "quorum.dlq"] {
        eventually("it is gone", async || gateway.get(&format!("/v1/queues/{name}")).await.status == 404).await;
    }
    let empty =
        json!({"vhost": vhost_of(&setup.url()), "queues": [], "exchanges": [], "bindings": [], "schedules": []});
    assert_eq!(gateway.get("/v1/catalog").await.expect(200), empty);
}

#[tokio::test]
async fn with_the_broker_down_a_change_is_refused_and_the_last_known_policies_stay_in_force() {
    let (proxy, url) = (Proxy::start().await, Node::shared().vhost().await);
    let mut gateway = Setup::on(&proxy.url().replace("%2f", vhost_of(&url))).start().await;
    gateway.put(Q, json!({"track": "1h"})).await.expect(201);
    gateway.kill();
    proxy.cut();

    let gateway = gateway.setup.launch().await;
    gateway.patch(Q, json!({"track": null})).await.problem(503, "broker-unavailable", "");
    gateway.put("/v1/queues/new", json!({})).await.expect(503);
    gateway.send("DELETE", Q, json!({})).await.expect(503);
    gateway.publish_async("/v1/queues/q/messages", "x").await;
    proxy.open();
    gateway.connected().await;
    assert_eq!(gateway.queue_names("").await, ["q"]);
    eventually("it is tracked", async || gateway.get("/v1/status").await.expect(200)["brokers"][0]["tracked"] == 1)
        .await;
}

#[tokio::test]
async fn the_catalog_outlasts_any_number_of_reads_under_a_delivery_limit() {
    let url = Node::shared().vhost().await;
    Node::shared().ctl(&["set_policy", "-p", vhost_of(&url), "all", ".*", r#"{"delivery-limit": 1}"#]).await;
    Setup::on(&url).start().await.put(Q, json!({"max_deliveries": 2})).await.expect(201);
    for _ in 0..4 {
        let mut gateway = Setup::on(&url).start().await;
        gateway.patch(Q, json!({"max_deliveries": 0})).await.expect(400);
        assert_eq!(gateway.get(Q).await.expect(200)["policy"]["max_deliveries"], 2);
        gateway.stop().await;
    }
}

#[tokio::test]
async fn a_damaged_or_newer_entry_is_skipped_with_an_alert_and_never_overwritten() {
    let (setup, amqp) = checking_often().await;
    let mut gateway = setup.start().await;
    gateway.put(Q, json!({"max_deliveries": 2})).await.expect(201);
    gateway.stop().await;
    let newer = r#"{"key":"queue/q","version":9000000000000000,"queue":{"name":"q","policy":{"later":true}}}"#;
    let lines = format!("{{\"catalog\":1,\"horizon\":0}}\n{newer}\n{{\"key\":\"que\n");
    amqp.publish(CATALOG, &zstd::encode_all(lines.as_bytes(), 0).unwrap(), BasicProperties::default()).await;
    amqp.publish(CATALOG, b"not a catalog", BasicProperties::default()).await;

    let mut gateway = setup.start().await;
    assert_eq!(gateway.alert("catalog-problem").await.matches("damaged or from a later release").count(), 3);
    assert_eq!(gateway.get(Q).await.expect(200)["policy"]["max_deliveries"], 2);
    gateway.patch(Q, json!({"max_deliveries": 3})).await.problem(409, "topology-conflict", "later release");
    gateway.send("DELETE", Q, json!({})).await.problem(409, "topology-conflict", "later release");
    gateway.put("/v1/queues/other", json!({})).await.expect(201);
    gateway.stop().await;

    let stored = take_catalog(&amqp).await;
    assert!(stored.contains(&b"not a catalog".to_vec()));
    let text =
        String::from_utf8(stored.iter().flat_map(|body| zstd::decode_all(&body[..])).flatten().collect()).unwrap();
    assert!(text.contains(newer) && text.contains("{\"key\":\"que\n"), "{text}");
    // Emptying the queue is the remedy: the gateway's own copy has only what it can read.
    let gateway = setup.start().await;
    assert_eq!(gateway.patch(Q, json!({"track": "1h"})).await.expect(200)["policy"]["max_deliveries"], 2);
}

#[tokio::test]
async fn changes_outlast_a_broker_kill_and_deleting_works_during_an_alarm_and_at_a_queue_limit() {
    let mut node = Node::start("");
    let mut gateway = Setup::on(&node.url()).start().await;
    for name in ["a", "b", "q"] {
        gateway.put(&format!("/v1/queues/{name}"), json!({"max_deliveries": 2})).await.expect(201);
    }
    node.kill();
    gateway.kill();
    node.restart();
    let gateway = Setup::on(&node.url()).set("brokers.default.check_interval", "1s").start().await;
    eventually("the catalog is read", async || gateway.get("/v1/queues").await.json["total"] == 3).await;

    node.ctl(&["set_vhost_limits", r#"{"max-queues": 3}"#]).await;
    gateway.put("/v1/queues/more", json!({})).await.problem(400, "invalid-request", "limit");
    gateway.send("DELETE", "/v1/queues/a", json!({})).await.expect(200);
    node.ctl(&["clear_vhost_limits"]).await;

    node.ctl(&["set_vm_memory_high_watermark", "0.000001"]).await;
    gateway.patch(Q, json!({"max_deliveries": 3})).await.problem(503, "broker-unavailable", "alarm");
    gateway.put(Q, json!({"max_deliveries": 2})).await.expect(200);
    gateway.send("DELETE", "/v1/queues/b", json!({})).await.expect(200);
    node.ctl(&["set_vm_memory_high_watermark", "0.6"]).await;
    gateway.connected().await;
    gateway.patch(Q, json!({"tags": {"after": ""}})).await.expect(200);
    let fresh = Setup::on(&node.url()).start().await;
    assert_eq!(fresh.queue_names("").await, ["q"]);
    assert_eq!(fresh.get(Q).await.expect(200)["policy"]["max_deliveries"], 2);
}

#[tokio::test]
async fn there_is_no_catalog_in_the_broker_until_something_is_recorded() {
    let url = Node::shared().vhost().await;
    let gateway = Setup::on(&url).toml(&routed("q")).start().await;
    gateway.on("q", "purge", json!({})).await.expect(200);
    let queues = queues_in_broker(&gateway, "").await.join("\n");
    assert!(queues.contains("consign.due") && !queues.contains(CATALOG), "{queues}");
}

#[tokio::test]
async fn the_catalog_never_outgrows_the_broker_s_message_size_and_can_shrink_to_a_lowered_one() {
    let node = Node::start("max_message_size = 50000");
    let gateway = Setup::on(&node.url()).start().await;
    let create = async |n: u64| {
        let letter = |byte: u8| char::from(b'a' + byte % 26);
        let tag =
            |tag: u64| (tag.to_string(), json!(noise(100 * n + tag, 256).into_iter().map(letter).collect::<String>()));
        let tags: serde_json::Map<String, Value> = (0..50).map(tag).collect();
        gateway.put(&format!("/v1/queues/q{n}"), json!({"type": "classic", "tags": tags})).await
    };
    let mut count = 0;
    let refusal = loop {
        match create(count).await {
            answer if answer.status == 201 => count += 1,
            answer => break answer,
        }
    };
    refusal.problem(413, "too-large", "max_message_size");
    assert!(count >= 4, "only {count} queues fit");
    gateway.get(&format!("/v1/queues/q{count}")).await.expect(404);
    gateway.patch("/v1/queues/q0", json!({"max_deliveries": 2, "tags": {"0": null}})).await.expect(200);

    let lower = "application:set_env(rabbit, max_message_size, 20000), persistent_term:put(max_message_size, 20000).";
    node.eval(lower).await;
    drop(gateway);
    let gateway = Setup::on(&node.url()).start().await;
    assert!(gateway.alert("catalog-problem").await.contains("max_message_size"));
    for n in 1..count {
        gateway.send("DELETE", &format!("/v1/queues/q{n}"), json!({})).await.expect(200);
    }
    gateway.patch("/v1/queues/q0", json!({"max_deliveries": 3})).await.expect(200);
    assert_eq!(Setup::on(&node.url()).start().await.queue_names("").await, ["q0"]);
}
