//! A replica that stops or drains gives the others what only it has.

use rustix::process::Signal;

use super::*;

#[tokio::test]
async fn a_stop_hands_over_pending_messages_with_their_keys_and_their_order_while_the_broker_is_down() {
    let (proxy, setup, amqp) = behind_proxy(QUEUE).await;
    let [mut a, mut b, c] = replicas(setup).await;
    proxy.cut();
    let key = homed_at("abc", "");
    let publish_keyed = async |replica: &Http| {
        let headers = [("Idempotency-Key", &*key), ("Prefer", "respond-async")];
        replica.post("/v1/queues/q/messages?delay=1h", &headers, "x").await.expect(202)["id"].take()
    };
    let first = publish_keyed(&a).await;
    for (round, replica) in [&mut a, &mut b].into_iter().enumerate() {
        send_groups(replica, round).await.expect(202);
        replica.stop().await;
    }
    send_groups(&c, 2).await.expect(202);
    assert_eq!(publish_keyed(&c).await, first);
    assert_eq!((c.listed("state=pending").await.len(), &status(&c).await["away"]), (37, &json!([])));

    // What it has handed over is not sent by it too.
    let _a = a.setup.launch().await;
    proxy.open();
    assert_groups_arrive_in_order(&amqp, 3).await;
    c.becomes(text(&first), "scheduled").await;
    assert_eq!(amqp.count("consign.wait.13").await, 1);
}

#[tokio::test]
async fn a_drain_hands_over_parked_and_tracked_messages() {
    let toml = format!("publish.max_attempts = 1\n{QUEUE}track = '1h'");
    let [mut a, b, _c] = replicas(quick(&toml).await).await;
    let (tracked, parked) = (a.publish("q", "tracked").await, a.publish_async("/v1/queues/later/messages", "x").await);
    a.becomes(&parked, "parked").await;
    a.json("/v1/drain", json!({})).await.expect(200);
    eventually("it is drained", async || status(&a).await["drained"] == true).await;
    a.kill();
    sees(&b, "a", "unreachable").await;

    b.put("/v1/queues/later", json!({})).await.expect(201);
    b.json(&format!("/v1/messages/{parked}/retry"), json!({})).await.expect(200);
    assert_eq!(b.pull_one("later", "1m").await["id"], parked);
    assert_eq!(b.message(&tracked).await["body"], "tracked");
    b.settle("q", "ack", &[b.pull_one("q", "1m").await]).await.expect(200);
    b.becomes(&tracked, "consumed").await;
}

#[tokio::test]
async fn what_no_replica_takes_is_logged_and_alerted_with_its_count() {
    let (proxy, setup, _) = behind_proxy(QUEUE).await;
    let [a, b, c] = replica_setups(setup);
    let [b, c] = [b, c].map(|setup| setup.set("journal.max_size", "64KiB"));
    let (mut a, b, _c) = tokio::join!(a.start(), b.start(), c.start());
    proxy.cut();
    for _ in 0..2 {
        a.publish_async("/v1/queues/q/messages", noise(1, 100_000)).await;
    }
    a.stop().await;
    assert!(a.logged("were not handed over").await.contains(r#""pending":2"#));
    assert!(b.alert("replica-away").await.contains("2 pending"));

    let _a = a.setup.launch().await;
    eventually("it is back", async || status(&b).await["away"] == json!([])).await;
}

#[tokio::test]
async fn the_rest_of_a_group_waits_for_the_part_that_was_handed_over() {
    for is_drain in [false, true] {
        let (proxy, setup, amqp) = behind_proxy(QUEUE).await;
        let own_proxy = Proxy::start().await;
        let [a, b, _] = replica_setups(setup);
        let b = b.clone().set("brokers.default.urls", &own_proxy.url().replace("%2f", vhost_of(&b.url())));
        let mut a = a.start().await;
        proxy.cut();
        own_proxy.cut();
        let mut ids = Vec::new();
        for seed in 0..12 {
            ids.push(a.publish_async("/v1/queues/q/messages?group=g", noise(seed, 500_000)).await);
        }
        let b = b.set("journal.max_size", "3MiB").launch().await;
        sees(&a, "b", "up").await;
        if is_drain {
            a.json("/v1/drain", json!({})).await.expect(200);
            a.logged("does not take a handover").await;
            a.send("DELETE", "/v1/drain", json!({})).await.expect(200);
        } else {
            a.stop().await;
            a = a.setup.launch().await;
        }
        assert!((1..12).contains(&b.listed("state=pending&local=true").await.len()));
        proxy.open();
        a.connected().await;
        // It follows whatever else `a` replays.
        a.publish_async("/v1/queues/q/messages?delay=1s", "marker").await;
        assert_eq!(body(&amqp.take("q", 1).await[0]), "marker");
        own_proxy.open();
        assert_eq!(amqp.take("q", 12).await.iter().map(gateway_id).collect::<Vec<_>>(), ids);
    }
}

#[tokio::test]
async fn a_stop_waits_until_a_new_replica_has_caught_up_or_says_that_it_has_not() {
    for has_time in [true, false] {
        let [a, b, _] = replica_setups(quick(QUEUE).await.set("shutdown_grace", if has_time { "80s" } else { "1ms" }));
        let mut a = a.start().await;
        let batch = |first: usize| {
            let message = |n: usize| json!({"queue": "q", "body": "", "idempotency_key": (first + n).to_string()});
            json!({"messages": (0..1000).map(message).collect::<Vec<_>>()})
        };
        for first in (0..20_000).step_by(1000) {
            a.json("/v1/publish?timeout=60s", batch(first)).await.expect(201);
        }
        let b = b.launch().await;
        sees(&a, "b", "up").await;
        a.stop().await;
        if has_time {
            assert_eq!(status(&b).await["journal"]["keys"], 20_000);
        } else {
            assert!(b.alert("replica-away").await.contains("20000 records"));
            b.get("/v1/messages?state=scheduled").await.expect(503);
        }
    }
}

#[tokio::test]
async fn a_group_that_comes_back_in_part_is_not_awaited_on_both_sides() {
    let (proxy, setup, amqp) = behind_proxy(QUEUE).await;
    let [a, b, _] = replica_setups(setup);
    let mut first = a.start().await;
    proxy.cut();
    let mut ids = Vec::new();
    for seed in 0..12 {
        ids.push(first.publish_async("/v1/queues/q/messages?group=g", noise(seed, 500_000)).await);
    }
    let mut b = b.launch().await;
    sees(&first, "b", "up").await;
    first.stop().await;
    let a = a.set("journal.max_size", "3MiB").launch().await;
    sees(&b, "a", "up").await;
    b.stop().await;
    let _b = b.setup.launch().await;
    assert!((1..12).contains(&a.listed("state=pending&local=true").await.len()));
    proxy.open();
    assert_eq!(amqp.take("q", 12).await.iter().map(gateway_id).collect::<Vec<_>>(), ids);
}

#[tokio::test]
async fn an_ack_in_one_queue_of_an_exchange_counts_although_it_comes_during_the_handover() {
    let queue =
        |name| format!("[[queues]]\nname = '{name}'\ntrack = '1h'\n[[bindings]]\nexchange = 'x'\nqueue = '{name}'\n");
    let toml = format!("[[exchanges]]\nname = 'x'\ntype = 'fanout'\n{}{}", queue("q"), queue("other"));
    let [a, b, _] = replica_setups(quick(&toml).await);
    let (a, b) = tokio::join!(a.start(), b.start());
    let id = a.post("/v1/exchanges/x/messages", &[], "x").await.expect(201)["id"].take();
    let lease = lease_all(&a, 1).await;
    // The handover waits for `b` once it has read the message.
    b.signal(Signal::STOP);
    a.json("/v1/drain", json!({})).await.expect(200);
    a.logged("handing messages over").await;
    a.settle("q", "ack", &lease).await.expect(200);
    b.signal(Signal::CONT);
    a.logged("handed messages over").await;
    b.settle("other", "ack", &[b.pull_one("other", "1m").await]).await.expect(200);
    b.becomes(text(&id), "consumed").await;
}

#[tokio::test]
async fn a_stop_does_not_wait_for_a_broker_that_the_others_have_dropped() {
    let [a, b, _] = replica_setups(quick(QUEUE).await);
    let a = a.set("brokers.old.urls", &Node::shared().vhost().await);
    let (mut a, b) = tokio::join!(a.start(), b.start());
    keyed(&a, &homed_at("abc", "")).await.expect(201);
    a.stop().await;
    sees(&b, "a", "unreachable").await;
    assert_eq!(status(&b).await["away"], json!([]));
}
