//! Nothing depends on the return of a replica that has stopped, and little on that of one that was killed.

mod away;
mod handover;

use futures_util::future::join_all;

use crate::support::*;

const QUEUE: &str = "[[queues]]\nname = 'q'\nbackoff.initial = 0\n";

async fn quick(toml: &str) -> Setup {
    Setup::isolated().await.toml(toml).set("consume.persist_after", "100ms")
}

/// Replicas that reach the broker through the proxy, and a client that does not.
async fn behind_proxy(toml: &str) -> (Proxy, Setup, Amqp) {
    let (proxy, url) = (Proxy::start().await, Node::shared().vhost().await);
    let setup = Setup::on(&proxy.url().replace("%2f", vhost_of(&url))).toml(toml);
    (proxy, setup, Amqp::to(&url).await)
}

async fn status(gateway: &Http) -> Value {
    gateway.get("/v1/status").await.expect(200)
}

async fn leave(replica: &mut Gateway, is_clean: bool) {
    if is_clean { replica.stop().await } else { replica.kill() }
}

async fn lease_all(gateway: &Gateway, count: usize) -> Vec<Value> {
    let leases = gateway.pull("q", json!({"max": count, "visibility": "10m"})).await;
    eventually("they are persisted", async || gateway.metric("persisted_leases").await == Some(count as f64)).await;
    leases
}

async fn keyed(replica: &Http, key: &str) -> Answer {
    replica.post("/v1/queues/q/messages", &[("Idempotency-Key", key)], "x").await
}

/// Publishes messages of the groups `g0` to `g11`, so that each replica gets some. A body is its group and its round.
async fn send_groups(replica: &Http, round: usize) -> Answer {
    let message = |n| json!({"queue": "q", "body": format!("g{n} {round}"), "group": format!("g{n}")});
    let messages = json!({"messages": (0..12).map(message).collect::<Vec<_>>()});
    replica.post("/v1/publish", &[("Prefer", "respond-async")], messages.to_string()).await
}

async fn assert_groups_arrive_in_order(amqp: &Amqp, rounds: usize) {
    let mut arrived: Vec<String> = amqp.take("q", 12 * rounds).await.iter().map(body).collect();
    let mut expected: Vec<String> = (0..12 * rounds).map(|n| format!("g{} {}", n % 12, n / 12)).collect();
    for bodies in [&mut arrived, &mut expected] {
        bodies.sort_by_key(|body| body.split(' ').next().map(String::from));
    }
    assert_eq!((arrived, amqp.count("q").await), (expected, 0));
}

async fn leases_outlast_their_holder(is_clean: bool) {
    let [mut a, b, c] = replicas(quick(&format!("{QUEUE}track = '1h'")).await).await;
    c.fill("q", 6).await;
    let leases = lease_all(&a, 6).await;
    a.settle("q", "ack", &leases[..1]).await.expect(200);
    leave(&mut a, is_clean).await;
    sees(&b, "a", "unreachable").await;

    b.settle("q", "extend", &leases[1..]).await.expect(200);
    for (lease, verb) in leases.chunks(1).zip(["ack", "ack", "reject", "nack", "release"]) {
        for replica in [&b, &c] {
            replica.settle("q", verb, lease).await.expect(200);
        }
        c.settle("q", "extend", lease).await.problem(410, "lease-expired", "");
    }
    b.on("q", "extend", json!({"receipts": [leases[5]["receipt"]], "visibility": "10m"})).await.expect(200);
    b.reaches("q", [2, 1, 1]).await;
    let pulled = b.pull("q", json!({"max": 9, "visibility": "10m"})).await;
    let mut again: Vec<_> = pulled.iter().map(|it| format!("{} {}", it["body"], it["attempt"])).collect();
    again.sort();
    assert_eq!(again, [r#""3" 2"#, r#""4" 1"#]);
    for (lease, state) in leases.iter().zip(["consumed", "consumed", "dead"]) {
        c.becomes(text(&lease["id"]), state).await;
    }
    b.settle("q", "ack", &[&pulled[..], &leases[5..]].concat()).await.expect(200);
    Amqp::to(&b.setup.url()).await.has_no_copies().await;
    assert_eq!(b.depths("q").await, [0, 0, 1]);
}

#[tokio::test]
async fn any_replica_settles_the_leases_of_one_that_has_stopped_and_no_acked_job_repeats() {
    leases_outlast_their_holder(true).await;
}

#[tokio::test]
async fn any_replica_settles_the_leases_of_one_that_was_killed_and_no_acked_job_repeats() {
    leases_outlast_their_holder(false).await;
}

#[tokio::test]
async fn a_holder_that_returns_late_does_not_send_what_its_copy_has_replaced() {
    let [mut a, b, _c] = replicas(quick(QUEUE).await.set("consume.holder_timeout", "1s")).await;
    a.fill("q", 3).await;
    let first = a.pull("q", json!({"max": 3, "visibility": "2s"})).await;
    a.stop().await;
    b.reaches("q", [3, 0, 0]).await;
    let second = lease_all(&b, 3).await;

    let a = a.setup.start().await;
    eventually("it has no lease", async || status(&a).await["leases"] == 0).await;
    a.settle("q", "ack", &first).await.problem(410, "lease-expired", "");
    assert_eq!(a.depths("q").await, [0, 3, 0]);
    a.settle("q", "ack", &second).await.expect(200);
}

#[tokio::test]
async fn gateways_that_are_not_replicas_drop_each_other_s_copies_and_share_no_keys() {
    let setup = quick(QUEUE).await.set("consume.holder_timeout", "1s");
    let (mut one, other) = (setup.clone().in_new_folder().start().await, setup.start().await);
    other.listed("state=scheduled").await;
    let first = keyed(&one, "k").await.expect(201);
    let lease = lease_all(&one, 1).await;
    one.settle("q", "ack", &lease).await.expect(200);
    one.kill();
    Amqp::to(&setup.url()).await.has_no_copies().await;
    assert_eq!(other.depths("q").await, [0; 3]);
    assert_ne!(keyed(&other, "k").await.expect(201)["id"], first["id"]);
}

#[tokio::test]
async fn scheduled_messages_are_listed_counted_and_cancelled_without_the_replicas_that_took_them() {
    let [mut a, mut b, c] = replicas(quick(QUEUE).await.set("publish.cancel_margin", "200ms")).await;
    let mut ids = Vec::new();
    for (replica, user) in [(&a, 1), (&b, 1), (&a, 2), (&b, 3)] {
        let message = json!({"queue": "q", "body": user.to_string(), "delay": "15s", "headers": {"user": user}});
        let answer = replica.json("/v1/publish", json!({"messages": [message]})).await.expect(201);
        ids.push(text(&answer["results"][0]["id"]).to_owned());
    }
    b.kill();
    a.stop().await;

    assert_eq!(c.listed("state=scheduled").await, ids);
    assert_eq!(c.get("/v1/queues/q").await.expect(200)["scheduled"], 4);
    let by_filter = c.json("/v1/messages/cancel", json!({"header": "user", "header_value": "1"})).await;
    assert_eq!(by_filter.expect(200), json!({"count": 2, "too_late": 0}));
    c.send("DELETE", &format!("/v1/messages/{}", ids[2]), json!({})).await.expect(200);
    c.becomes(&ids[3], "confirmed").await;
    assert_eq!(bodies(&c.pull("q", json!({"max": 9})).await), ["3"]);

    // Neither takes its messages for lost when it returns.
    for (replica, id, state) in [(&a, &ids[2], "cancelled"), (&b, &ids[3], "confirmed")] {
        assert_eq!(replica.setup.start().await.becomes(id, state).await["resends"], 0);
    }
}

#[tokio::test]
async fn a_key_outlasts_its_replica_and_is_refused_while_it_cannot_be_checked() {
    let [mut a, mut b, c] = replicas(quick(QUEUE).await).await;
    let keys = ["abc", "bca", "abc", "bca"].map(|order| homed_at(order, ""));
    let (stopped, killed) = (keyed(&c, &keys[0]).await.expect(201), keyed(&c, &keys[1]).await.expect(201));
    a.stop().await;
    assert_eq!(keyed(&c, &keys[0]).await.expect(201)["id"], stopped["id"]);
    keyed(&c, &keys[2]).await.expect(201);

    eventually("the log has brought the keys", async || status(&c).await["journal"]["keys"] == 3).await;
    b.kill();
    assert_eq!(keyed(&c, &keys[1]).await.expect(201)["id"], killed["id"]);
    assert_eq!(keyed(&c, &keys[3]).await.problem(503, "peer-unavailable", "replica \"b\"")["retryable"], true);
    eventually("the new key is taken", async || keyed(&c, &keys[3]).await.status == 201).await;

    // Its name returns with an empty disk, and owns the key again.
    let a = a.setup.clone().in_new_folder().start().await;
    assert_eq!(keyed(&a, &keys[0]).await.expect(201)["id"], stopped["id"]);
    assert_eq!(c.depths("q").await[0], 4);
}

#[tokio::test]
async fn a_deduplication_id_holds_while_each_replica_is_replaced() {
    let mut all = replicas(quick("").await).await;
    let fifo = json!({"QueueName": "q.fifo", "Attributes": {"FifoQueue": "true"}});
    let url = all[0].sqs("CreateQueue", fifo).await.expect(200)["QueueUrl"].take();
    let send_all = async |replica: &Http| {
        let send = |n: usize| {
            let id = n.to_string();
            let message =
                json!({"QueueUrl": url, "MessageBody": "x", "MessageGroupId": id, "MessageDeduplicationId": id});
            replica.sqs("SendMessage", message)
        };
        join_all((0..30).map(send)).await.into_iter().map(|it| it.expect(200)["MessageId"].take()).collect::<Vec<_>>()
    };
    let first = send_all(&all[0]).await;
    for index in 0..3 {
        all[index].stop().await;
        assert_eq!(send_all(&all[(index + 1) % 3]).await, first);
        all[index] = all[index].setup.clone().in_new_folder().start().await;
        assert_eq!(send_all(&all[index]).await, first);
    }
}

#[tokio::test]
async fn a_poison_message_of_an_ordered_queue_dies_although_each_attempt_has_a_new_owner() {
    let mut all = replicas(quick(&format!("{QUEUE}ordered = true\nmax_deliveries = 3")).await).await;
    all[0].post("/v1/queues/q/messages?group=g", &[], "poison").await.expect(201);
    for (index, attempt) in (0..3).zip(1..) {
        let mut leased = Value::Null;
        eventually("it takes over", async || {
            leased = all[index].on("q", "pull", json!({"visibility": "1m"})).await.json["messages"][0].clone();
            !leased.is_null()
        })
        .await;
        assert_eq!(leased["attempt"], attempt);
        all[index].settle("q", "nack", &[leased]).await.expect(200);
        if attempt < 3 {
            // The answer to this waits for the events before it.
            all[index].put(&format!("/v1/queues/other-{index}"), json!({})).await.expect(201);
            leave(&mut all[index], attempt == 1).await;
        }
    }
    all[2].reaches("q", [0, 0, 1]).await;
}

#[tokio::test]
async fn a_stop_waits_for_the_worker_of_an_ordered_queue() {
    let [mut a, b, _c] = replicas(quick(&format!("{QUEUE}ordered = true")).await).await;
    for body in ["first", "second"] {
        a.post("/v1/queues/q/messages?group=g", &[], body).await.expect(201);
    }
    let lease = [a.pull_one("q", "1m").await];
    a.terminate();
    sees(&b, "a", "draining").await;
    for verb in ["extend", "ack"] {
        b.settle("q", verb, &lease).await.expect(200);
    }
    assert_eq!(a.exited().await.code(), Some(0));
    assert_eq!(b.pull_one("q", "1m").await["body"], "second");
}

#[tokio::test]
async fn a_new_replica_publishes_by_the_catalog_from_its_first_request_although_the_broker_is_down() {
    let (proxy, setup, _) = behind_proxy("").await;
    let [mut a, _b, _c] = replicas(setup).await;
    a.put("/v1/queues/q", json!({"delay": "1h"})).await.expect(201);
    a.stop().await;
    proxy.cut();
    let a = a.setup.clone().in_new_folder().launch().await;
    assert!(a.message(&a.publish_async("/v1/queues/q/messages", "x").await).await["deliver_at"].is_string());
}

#[tokio::test]
async fn a_holder_that_loses_only_the_broker_still_tells_and_is_told() {
    let (proxy, through_proxy, amqp) = behind_proxy(QUEUE).await;
    let setup = through_proxy.set("consume.persist_after", "100ms").set("consume.holder_timeout", "1s");
    let direct = Node::shared().url().replace("%2f", vhost_of(&setup.url()));
    let [a, b, c] = replica_setups(setup);
    let [b, c] = [b, c].map(|setup| setup.set("brokers.default.urls", &direct));
    let (a, b, _c) = tokio::join!(a.start(), b.start(), c.start());
    let reminder = a.post("/v1/queues/q/messages?delay=7d", &[], "x").await.expect(201);
    a.fill("q", 3).await;
    let leases = a.pull("q", json!({"max": 3, "visibility": "8s"})).await;
    eventually("they are persisted", async || a.metric("persisted_leases").await == Some(3.0)).await;
    amqp.has_no_consumers("q").await;
    proxy.cut();
    a.disconnected().await;

    b.settle("q", "ack", &leases[..1]).await.expect(200);
    b.on("q", "extend", json!({"receipts": [leases[1]["receipt"]], "visibility": "10m"})).await.expect(200);
    b.send("DELETE", &format!("/v1/messages/{}", text(&reminder["id"])), json!({})).await.expect(200);
    assert_eq!(b.message(text(&reminder["id"])).await["state"], "cancelled");
    // The third has run out, and its copy waits behind the other two.
    assert_eq!(b.pull_one("q", "10m").await["body"], "2");
    assert_eq!(b.pull("q", json!({"max": 9})).await, [Value::Null; 0]);
}

#[tokio::test]
async fn deleting_a_queue_ends_the_leases_of_a_holder_that_has_just_died() {
    let [mut a, b, _c] = replicas(quick("").await).await;
    a.put("/v1/queues/q", json!({})).await.expect(201);
    a.fill("q", 2).await;
    let leases = lease_all(&a, 2).await;
    a.kill();
    b.send("DELETE", "/v1/queues/q", json!({})).await.expect(200);
    b.put("/v1/queues/q", json!({})).await.expect(201);
    sees(&b, "a", "unreachable").await;
    b.settle("q", "nack", &leases).await.problem(410, "lease-expired", "");
}
