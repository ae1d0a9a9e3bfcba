//! Retained copies of messages that the broker has, and what becomes of them.

use crate::support::*;

#[tokio::test]
async fn purging_a_tracked_queue_makes_its_messages_overdue_and_all_are_recovered() {
    let (queue, sink) = (unique("purged"), Sink::start(200).await);
    let setup =
        Setup::new().toml(&format!("[[queues]]\nname = '{queue}'\ntrack = '2s'")).set("alerts.webhook", &sink.url);
    let mut gateway = setup.start().await;
    gateway.fill(&queue, 600).await;
    let large = gateway.publish(&queue, noise(1, 100_000)).await;
    assert_eq!(gateway.on(&queue, "purge", json!({})).await.expect(200)["count"], 601);
    gateway.stop().await;

    // The terms are those of the time of publishing, and outlast the setting.
    let gateway = Setup::new().journal_in(&setup.journal()).set("alerts.webhook", &sink.url).start().await;
    // Deadlines that fall in the grace after a start are put off, so these do not become overdue in order.
    eventually("all are overdue", async || gateway.listed("state=overdue&max=1000").await.len() == 601).await;
    sink.hears("overdue", "firing").await;
    let overdue = gateway.listed("state=overdue&max=1000").await;
    assert_eq!(gateway.json("/v1/messages/retry", json!({"state": "overdue"})).await.expect(200)["count"], 601);
    gateway.reaches(&queue, [601, 0, 0]).await;
    let pulled = gateway.pull(&queue, json!({"max": 1000})).await;
    assert_eq!(pulled.iter().map(|message| text(&message["id"])).collect::<Vec<_>>(), overdue);
    assert_eq!(bodies(&pulled[..600]), (0..600).map(|n| n.to_string()).collect::<Vec<_>>());
    assert_eq!(
        text(&pulled[600]["body"]),
        base64::Engine::encode(&base64::prelude::BASE64_STANDARD, noise(1, 100_000))
    );
    gateway.settle(&queue, "ack", &pulled).await.expect(200);
    let consumed = gateway.message(&large).await;
    assert_eq!((text(&consumed["state"]), &consumed["resends"]), ("consumed", &json!(1)));
    sink.hears("overdue", "resolved").await;
    assert_eq!(gateway.leftovers().await, 0);
}

#[tokio::test]
async fn a_tracked_message_stays_confirmed_through_retries_and_ends_consumed_or_dead() {
    let (gateway, queue) = with_queue("track = '1h'\nmax_deliveries = 2\nbackoff.initial = 0").await;
    let id = gateway.publish(&queue, "x").await;
    let status = gateway.message(&id).await;
    assert_eq!(time(&status["overdue_at"]).duration_since(time(&status["confirmed_at"])).as_hours(), 1);
    for (verb, state) in [("release", "confirmed"), ("nack", "confirmed"), ("nack", "dead")] {
        gateway.settle(&queue, verb, &[gateway.pull_one(&queue, "1m").await]).await.expect(200);
        assert_eq!(gateway.message(&id).await["state"], state, "after a {verb}");
    }
    gateway.on(&queue, "dead/redrive", json!({"all": true})).await.expect(200);
    gateway.settle(&queue, "ack", &[gateway.pull_one(&queue, "1m").await]).await.expect(200);
    assert_eq!(gateway.message(&id).await["state"], "consumed");

    let delayed = gateway.post(&format!("/v1/queues/{queue}/messages?delay=5h"), &[], "x").await.expect(201);
    let status = gateway.message(text(&delayed["id"])).await;
    assert_eq!(time(&status["overdue_at"]).duration_since(time(&delayed["deliver_at"])).as_hours(), 1);
}

#[tokio::test]
async fn a_queue_that_asks_for_it_gets_a_limited_number_of_resends() {
    let (gateway, queue) = with_queue("track = '200ms'\nmax_resends = 2").await;
    let id = gateway.publish(&queue, "x").await;
    assert_eq!(gateway.becomes(&id, "overdue").await["resends"], 2);
    // A consumer that goes round the gateway counts for nothing.
    assert_eq!(
        Amqp::shared().await.take_all(&queue).await.iter().map(gateway_id).collect::<Vec<_>>(),
        [id.as_str(); 3]
    );
    assert_eq!(
        gateway.send("DELETE", &format!("/v1/messages/{id}"), json!({})).await.expect(200)["state"],
        "cancelled"
    );
    assert_eq!(gateway.leftovers().await, 0);
}

#[tokio::test]
async fn an_ack_and_a_reject_at_another_gateway_count_although_the_origin_is_down_past_the_deadline() {
    let (mut origin, queue) = with_queue("track = '6s'\nmax_resends = 1").await;
    let other = Setup::new().start().await;
    let ids = [
        origin.publish(&queue, "acked").await,
        origin.publish(&queue, "rejected").await,
        origin.publish(&queue, "left").await,
    ];
    let deadline = time(&origin.message(&ids[2]).await["overdue_at"]);
    origin.kill();
    for verb in ["ack", "reject"] {
        other.settle(&queue, verb, &[other.pull_one(&queue, "1m").await]).await.expect(200);
    }
    eventually("the deadline has passed", async || jiff::Timestamp::now() > deadline).await;

    let origin = origin.setup.start().await;
    eventually("the third is resent", async || origin.message(&ids[2]).await["resends"] == 1).await;
    for (id, state) in ids.iter().zip(["consumed", "dead"]) {
        let status = origin.message(id).await;
        assert_eq!((text(&status["state"]), &status["resends"]), (state, &json!(0)));
    }
}

#[tokio::test]
async fn an_ack_that_comes_before_the_confirm_counts() {
    let (proxy, queue) = (Proxy::start().await, unique("early"));
    let mut origin = Setup::on(&proxy.url()).toml(&format!("[[queues]]\nname = '{queue}'\ntrack = '1h'")).start().await;
    let other = Setup::new().start().await;
    origin.publish(&queue, "opens the channel").await;
    other.settle(&queue, "ack", &[other.pull_one(&queue, "1m").await]).await.expect(200);
    proxy.deafen();
    let id = origin.publish_async(&format!("/v1/queues/{queue}/messages"), "x").await;
    other.settle(&queue, "ack", &[other.pull_one(&queue, "1m").await]).await.expect(200);
    assert_eq!(origin.message(&id).await["state"], "pending");
    origin.kill();
    proxy.open();

    let origin = origin.setup.start().await;
    origin.becomes(&id, "consumed").await;
    assert_eq!(origin.leftovers().await, 0);
}

#[tokio::test]
async fn retained_copies_have_a_budget_of_their_own() {
    let (tracked, plain) = (unique("tracked"), unique("plain"));
    let toml =
        format!("queue_defaults.track = '1h'\nqueues = [{{ name = '{tracked}' }}, {{ name = '{plain}', track = 0 }}]");
    let gateway = Setup::new().toml(&toml).set("journal.spare_size", "15KiB").start().await;
    gateway.publish(&tracked, noise(1, 10_000)).await;
    let path = format!("/v1/queues/{tracked}/messages");
    gateway.post(&path, &[], noise(2, 10_000)).await.problem(503, "journal-full", "journal.spare_size");
    gateway.publish(&plain, noise(2, 10_000)).await;
    gateway.settle(&tracked, "ack", &[gateway.pull_one(&tracked, "1m").await]).await.expect(200);
    gateway.publish(&tracked, noise(2, 10_000)).await;
}

#[tokio::test]
async fn a_key_lasts_while_there_is_a_retained_copy_and_cancelling_the_copy_is_no_refusal() {
    let queue = unique("spare");
    let setup = Setup::new().toml(&format!("[[queues]]\nname = '{queue}'\ntrack = '300ms'"));
    for (window, cancel) in [("1ms", false), ("1h", true)] {
        let gateway = setup.clone().in_new_folder().set("publish.key_window", window).start().await;
        let send =
            async || gateway.post(&format!("/v1/queues/{queue}/messages"), &[("Idempotency-Key", "k")], "x").await;
        let id = text(&send().await.expect(201)["id"]).to_owned();
        gateway.becomes(&id, "overdue").await;
        if cancel {
            gateway.send("DELETE", &format!("/v1/messages/{id}"), json!({})).await.expect(200);
        }
        assert_eq!(send().await.expect(201)["id"], id);
    }
}

#[tokio::test]
async fn a_message_that_dies_in_a_wait_is_dead() {
    let (gateway, amqp) = isolated("queues = [{ name = 'q', track = '1h' }]").await;
    let pulled = pull_fresh(&gateway, &amqp, "q", "?ttl=3s").await;
    gateway.on("q", "nack", json!({"receipts": [pulled["receipt"]], "delay": "1m"})).await.expect(200);
    gateway.becomes(text(&pulled["id"]), "dead").await;
}

#[tokio::test]
async fn a_message_to_an_exchange_is_tracked_in_each_of_its_queues_and_resent_only_where_it_is_missing() {
    let [exchange, plain, first, second, third] = ["fan", "plain", "first", "second", "third"].map(unique);
    let mut toml = format!("[[exchanges]]\nname = '{exchange}'\ntype = 'fanout'\n");
    for (queue, track) in [(&plain, "0s"), (&first, "1h"), (&second, "300ms"), (&third, "300ms")] {
        toml += &format!("[[queues]]\nname = '{queue}'\ntrack = '{track}'\n");
        toml += &format!("[[bindings]]\nexchange = '{exchange}'\nqueue = '{queue}'\n");
    }
    let setup = Setup::new().toml(&toml);
    // The other gateway's acks come as reports.
    let (gateway, other) = (setup.start().await, setup.clone().in_new_folder().start().await);
    let published =
        gateway.post(&format!("/v1/exchanges/{exchange}/messages?routing_key=k"), &[], "x").await.expect(201);
    let id = text(&published["id"]);
    let settle = async |queue: &str, verb| {
        let message = other.pull_one(queue, "1m").await;
        assert_eq!([&message["id"], &message["exchange"], &message["routing_key"]], [id, &exchange, "k"]);
        other.settle(queue, verb, &[message]).await.expect(200);
    };
    settle(&plain, "ack").await;
    assert_eq!(gateway.message(id).await["awaited_queues"], json!([first, second, third]));
    for queue in [&second, &third] {
        gateway.on(queue, "purge", json!({})).await.expect(200);
    }
    settle(&first, "ack").await;
    assert_eq!(gateway.becomes(id, "overdue").await["awaited_queues"], json!([second, third]));

    gateway.json(&format!("/v1/messages/{id}/retry"), json!({})).await.expect(200);
    settle(&second, "ack").await;
    settle(&third, "reject").await;
    gateway.becomes(id, "dead").await;
    assert_eq!([gateway.depths(&plain).await, gateway.depths(&first).await], [[0; 3]; 2]);
    gateway.on(&third, "dead/redrive", json!({"all": true})).await.expect(200);
    settle(&third, "ack").await;
    gateway.becomes(id, "consumed").await;
}

#[tokio::test]
async fn tracking_follows_a_built_in_exchange_and_is_refused_through_one_of_unknown_type() {
    let setup = Setup::isolated().await;
    let (gateway, amqp) = (setup.start().await, Amqp::to(&setup.url()).await);
    let durable = lapin::options::ExchangeDeclareOptions { durable: true, ..Default::default() };
    amqp.channel.exchange_declare("theirs".into(), lapin::ExchangeKind::Topic, durable, table(&[])).await.unwrap();
    let binding = |exchange: &str, queue: &str| json!({"exchange": exchange, "queue": queue, "routing_key": "order.*"});
    let awaited = async |exchange: &str| {
        let sent = gateway.post(&format!("/v1/exchanges/{exchange}/messages?routing_key=order.paid"), &[], "x").await;
        gateway.message(text(&sent.expect(201)["id"])).await["awaited_queues"].take()
    };
    gateway.put("/v1/queues/tracked", json!({"track": "1h"})).await.expect(201);
    gateway.put("/v1/bindings", binding("amq.topic", "tracked")).await.expect(200);
    assert_eq!(awaited("amq.topic").await, json!(["tracked"]));

    gateway.put("/v1/bindings", binding("theirs", "tracked")).await.problem(409, "topology-conflict", "its type");
    // With a plain key too, because the exchange might be a fanout.
    let by_plain_key = json!({"exchange": "theirs", "queue": "tracked", "routing_key": "paid"});
    gateway.put("/v1/bindings", by_plain_key).await.problem(409, "topology-conflict", "its type");
    gateway.put("/v1/queues/plain", json!({})).await.expect(201);
    gateway.put("/v1/bindings", binding("theirs", "plain")).await.expect(200);
    gateway.patch("/v1/queues/plain", json!({"track": "1h"})).await.problem(409, "topology-conflict", "its type");

    // A config file can turn tracking on for a binding that the catalog has.
    let configured = setup.in_new_folder().set("queue_defaults.track", "1h").start().await;
    assert!(
        configured.alert("untracked-binding").await.contains(r#""plain" cannot be tracked through exchange "theirs""#)
    );

    gateway.put("/v1/exchanges/theirs", json!({"type": "topic"})).await.expect(200);
    gateway.patch("/v1/queues/plain", json!({"track": "1h"})).await.expect(200);
    assert_eq!(awaited("theirs").await, json!(["plain"]));
}
