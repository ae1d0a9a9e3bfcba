//! The order holds when the owner of a queue or its broker goes away.

use super::*;

#[tokio::test]
async fn another_replica_takes_over_in_order_when_the_owner_stops_dies_or_drains() {
    let mut gateways = replicas(Setup::isolated().await.toml(ORDERED)).await;
    let mut left = interleaved(10, 30);
    send(&gateways[0], "q", &left).await;
    for (owner, name) in ["a", "b", "c"].into_iter().enumerate() {
        let mut leased = Vec::new();
        eventually("it takes over", async || {
            let pulled = gateways[owner].on("q", "pull", json!({"max": 100, "visibility": "5m"})).await;
            leased = pulled.json["messages"].as_array().cloned().unwrap_or_default();
            !leased.is_empty()
        })
        .await;
        let first: Vec<_> = by_group(&left).into_values().map(|group| group[0]).collect();
        assert_eq!(by_group(&bodies(&leased)), by_group(&first));
        assert_eq!(window(&gateways[(owner + 1) % 3], "q").await["owner"], name);
        match name {
            "a" => gateways[owner].kill(),
            "b" => {
                gateways[2].settle("q", "ack", &leased[..5]).await.expect(200);
                left.retain(|body| !bodies(&leased[..5]).contains(&&**body));
                gateways[owner].stop().await;
            }
            _ => {
                gateways[owner].json("/v1/drain", json!({})).await.expect(200);
                gateways[0].settle("q", "release", &leased).await.expect(200);
                continue;
            }
        }
        gateways[owner] = gateways[owner].setup.start().await;
        sees(&gateways[(owner + 2) % 3], name, "up").await;
    }
    drains_in_order(&gateways[0], "q", &left).await;
}

/// The broker puts the messages of a closed channel behind those that an earlier one returned.
#[tokio::test]
async fn the_order_holds_when_an_owner_dies_with_only_part_of_what_the_last_one_had() {
    tokio::join!(recovers_with_a_window_of("64MiB"), recovers_with_a_window_of("16KiB"));
}

async fn recovers_with_a_window_of(size: &str) {
    let url = Node::shared().vhost().await;
    let (setup, amqp) = (Setup::on(&url).toml(ORDERED), Amqp::to(&url).await);
    let (mut gateway, sent) = (setup.start().await, interleaved(2, 100));
    send(&gateway, "q", &sent).await;
    assert_eq!(heads(&gateway, "q").await.len(), 2);
    gateway.kill();
    amqp.counts("q", sent.len()).await;

    let dying = &Amqp::to(&url).await.channel;
    dying.basic_qos(50, Default::default()).await.unwrap();
    let _consumer = dying.basic_consume("q".into(), "".into(), Default::default(), table(&[])).await.unwrap();
    amqp.counts("q", sent.len() - 50).await;
    dying.close(200, "done".into()).await.unwrap();
    amqp.counts("q", sent.len()).await;
    drains_in_order(&*setup.set("limits.window_size", size).start().await, "q", &sent).await;
}

#[tokio::test]
async fn another_replica_takes_over_when_the_owner_loses_the_broker_and_still_answers() {
    let (proxy, queue) = (Proxy::start().await, unique("cut-off"));
    let [a, b, c] = replica_setups(Setup::new().toml(&format!("[[queues]]\nname = '{queue}'\nordered = true")));
    let a = a.set("brokers.default.urls", &proxy.url());
    let (a, b, _c) = tokio::join!(a.start(), b.start(), c.start());
    send(&a, &queue, &["a0", "a1"]).await;
    assert_eq!([heads(&a, &queue).await.len(), heads(&b, &queue).await.len()], [1, 0]);
    proxy.cut();
    drains_in_order(&b, &queue, &["a0", "a1"]).await;
}

#[tokio::test]
async fn a_gateway_outside_the_cluster_gets_nothing_while_another_owns_the_queue() {
    let setup = Setup::isolated().await.toml(ORDERED).set("alerts.link_after", "1s");
    let [mut owner, stranger] = [setup.clone().in_new_folder().start().await, setup.start().await];
    send(&stranger, "q", &["a0", "a1"]).await;
    assert_eq!(bodies(&heads(&owner, "q").await), ["a0"]);
    stranger.on("q", "pull", json!({})).await.problem(503, "peer-unavailable", "another gateway owns it");
    assert!(stranger.alert("owner-unavailable").await.contains(r#"queue "q""#));
    owner.stop().await;
    drains_in_order(&stranger, "q", &["a0", "a1"]).await;
}

#[tokio::test]
async fn the_order_and_the_attempts_outlast_the_consumer_timeout_and_a_restart_of_the_broker() {
    let mut node = Node::start("consumer_timeout = 4000");
    node.eval("application:set_env(rabbit, channel_tick_interval, 200).").await;
    let toml = format!("{ORDERED}\nvisibility = '1s'\narguments = {{ x-consumer-timeout = 4000 }}");
    let gateway = Setup::on(&node.url()).toml(&toml).set("brokers.default.consumer_timeout", "4s").start().await;
    let sent = interleaved(1, 30);
    send(&gateway, "q", &sent).await;
    gateway.on("q", "pull", json!({"visibility": "2s"})).await.problem(400, "lease-too-long", "consumer_timeout");
    let first = gateway.pull_one("q", "1500ms").await;
    gateway.on("q", "nack", json!({"receipts": [first["receipt"]], "delay": "6s"})).await.expect(200);
    let again = gateway.pull_one("q", "1500ms").await;
    assert_eq!((&again["id"], &again["attempt"]), (&first["id"], &json!(2)));
    assert!(time(&again["lease_expires_at"]).duration_since(time(&first["lease_expires_at"])).as_secs() >= 6);
    assert!(!node.log().contains("timed out"), "the broker closed the channel, which would end other groups' leases");

    node.kill();
    node.restart();
    let mut acked = Vec::new();
    eventually("every message is acked", async || {
        let pulled = gateway.on("q", "pull", json!({"max": 5, "max_per_group": 5})).await;
        let run = pulled.json["messages"].as_array().cloned().unwrap_or_default();
        if !run.is_empty() && gateway.settle("q", "ack", &run).await.status == 200 {
            acked.extend(bodies(&run).into_iter().map(String::from));
        }
        acked.len() >= sent.len()
    })
    .await;
    assert_eq!(acked, sent);
}
