//! Looking up, listing and cancelling delayed messages.

use crate::support::*;

const QUEUE: &str = "[[queues]]\nname = 'q'\n";

async fn schedule(gateway: &Http, query: &str, body: &'static str) -> String {
    let answer = gateway.post(&format!("/v1/queues/q/messages?{query}"), &[], body).await.expect(201);
    assert_eq!(answer["state"], "confirmed");
    text(&answer["id"]).into()
}

async fn cancel(gateway: &Http, id: &str) -> Answer {
    gateway.attempt("DELETE", &format!("/v1/messages/{id}"), &[], "".into()).await.unwrap()
}

async fn scheduled(gateway: &Http) -> Value {
    gateway.get("/v1/queues/q").await.expect(200)["scheduled"].take()
}

async fn cancellations(gateway: &Http) -> Value {
    gateway.get("/v1/status").await.expect(200)["brokers"][0]["cancellations"].take()
}

#[tokio::test]
async fn a_cancelled_message_is_never_delivered_although_its_replica_is_gone_and_then_is_forgotten() {
    let setup =
        Setup::isolated().await.toml(QUEUE).set("publish.cancel_margin", "200ms").set("publish.key_window", "1s");
    let [mut a, b, c] = replicas(setup).await;

    let withdrawn = schedule(&a, "delay=6s", "withdrawn").await;
    let kept = schedule(&b, "delay=7s", "kept").await;
    let found = c.message(&withdrawn).await;
    assert_eq!([&found["state"], &found["body"]], ["scheduled", "withdrawn"]);
    assert_eq!(c.listed("state=scheduled&queue=q").await, [&*withdrawn, &*kept]);
    assert_eq!(scheduled(&c).await, 2);
    for _ in 0..2 {
        assert_eq!(cancel(&c, &withdrawn).await.expect(200)["state"], "cancelled");
    }
    assert_eq!([scheduled(&b).await, cancellations(&b).await], [1, 1]);
    a.kill();

    assert_eq!(b.pull_one("q", "1m").await["body"], "kept");
    b.becomes(&kept, "confirmed").await;
    cancel(&b, &kept).await.problem(409, "message-in-flight", "too late");
    eventually("the cancellation is forgotten", async || cancellations(&b).await == 0).await;
    assert_eq!((b.depths("q").await[0], scheduled(&b).await), (0, json!(0)));
    assert_eq!(b.depths("consign.due").await[2], 0);
}

#[tokio::test]
async fn scheduled_messages_are_cancelled_by_filter_and_by_their_publisher_within_limits() {
    let token = |name, grant| {
        format!(
            "[[tokens]]\nname = '{name}'\nsecrets = ['the-long-secret-of-the-token-{name}']\nshare = 1.0\n{grant}\n"
        )
    };
    let publishes = "grants = [{ queue = 'q', allow = ['publish'] }]";
    let toml =
        [QUEUE.into(), token("admin", "admin = true"), token("shop", publishes), token("other", publishes)].concat();
    let setup =
        Setup::isolated().await.toml(&toml).set("limits.cancellations", "3").set("journal.scheduled_size", "16KiB");
    let setup = setup.set("publish.cancel_margin", "1h").set("brokers.default.check_interval", "300ms");
    let mut gateway = setup.launch().await;
    let [admin, shop, other] =
        ["admin", "shop", "other"].map(|name| gateway.holding(&format!("the-long-secret-of-the-token-{name}")));
    eventually("it is ready", async || admin.get("/readyz?broker=default").await.status == 200).await;
    let mut ids = Vec::new();
    for query in ["delay=7d&correlation_id=a", "delay=8d&correlation_id=a", "delay=5m&correlation_id=a", "delay=9d"] {
        ids.push(schedule(&shop, query, "x").await);
    }
    let with_header = json!({"messages": [{"queue": "q", "body": "x", "delay": "7d", "headers": {"user": 17}}]});
    shop.json("/v1/publish", with_header).await.expect(201);
    let too_large = shop.post("/v1/queues/q/messages?delay=1d", &[], noise(1, 16_000)).await;
    too_large.problem(503, "journal-full", "journal.scheduled_size");

    cancel(&other, &ids[0]).await.problem(403, "forbidden", "");
    let by_filter = async |client: &Http, filter| client.json("/v1/messages/cancel", filter).await;
    assert_eq!(by_filter(&other, json!({"all": true})).await.expect(200), json!({"count": 0, "too_late": 0}));
    by_filter(&shop, json!({})).await.problem(400, "invalid-request", "say which");
    assert_eq!(by_filter(&shop, json!({"correlation_id": "a"})).await.expect(200), json!({"count": 2, "too_late": 1}));
    assert_eq!(by_filter(&admin, json!({"header": "user", "header_value": "17"})).await.expect(200)["count"], 1);
    cancel(&shop, &ids[2]).await.problem(409, "message-in-flight", "too late");
    cancel(&shop, &ids[3]).await.problem(503, "overloaded", "limits.cancellations");

    // The records outlast a restart, and restore what an operator has deleted.
    gateway.stop().await;
    let amqp = Amqp::to(&setup.url()).await;
    amqp.delete("consign.cancellations").await;
    setup.run(&["journal", "verify"]).await.ok();
    assert!(setup.run(&["journal", "inspect"]).await.ok().contains("scheduled"));
    let gateway = setup.launch().await;
    let admin = gateway.holding("the-long-secret-of-the-token-admin");
    assert_eq!(admin.listed("state=scheduled").await, ids[2..]);
    eventually("the list is back", async || admin.get("/readyz?broker=default").await.status == 200).await;
    eventually("it has the cancellations", async || amqp.count("consign.cancellations").await > 0).await;
    assert_eq!(scheduled(&admin).await, 2);
}

#[tokio::test]
async fn while_the_broker_is_away_only_a_message_that_cannot_have_reached_it_is_cancelled() {
    let (proxy, url) = (Proxy::start().await, Node::shared().vhost().await);
    let setup = Setup::on(&proxy.url().replace("%2f", vhost_of(&url))).toml(QUEUE);
    let (gateway, amqp) = (setup.start().await, Amqp::to(&url).await);
    let confirmed = schedule(&gateway, "delay=1h", "x").await;
    proxy.deafen();
    let unconfirmed = gateway.publish_async("/v1/queues/q/messages?timeout=1ms&delay=1h", "x").await;
    amqp.counts("consign.wait.13", 2).await;
    proxy.cut();
    gateway.disconnected().await;
    for id in [&confirmed, &unconfirmed] {
        cancel(&gateway, id).await.problem(503, "broker-unavailable", "");
    }
    eventually("a new message can be cancelled", async || {
        cancel(&gateway, &gateway.publish_async("/v1/queues/q/messages?delay=1h", "x").await).await.status == 200
    })
    .await;
    proxy.open();
    gateway.connected().await;
    cancel(&gateway, &unconfirmed).await.expect(200);
    assert_eq!(cancellations(&gateway).await, 1);
}

/// The same vhost, as a user that may not write to the shared log.
async fn restricted(url: &str) -> String {
    let user = unique("user");
    let script = format!(
        r#"rabbit_auth_backend_internal:add_user(<<"{user}">>, <<"pw">>, <<"test">>),
           rabbit_auth_backend_internal:set_permissions(<<"{user}">>, <<"{}">>, <<".*">>, <<"^amq">>, <<".*">>, <<"test">>)."#,
        vhost_of(url)
    );
    Node::shared().eval(&script).await;
    url.replace("guest:guest", &format!("{user}:pw"))
}

#[tokio::test]
async fn a_gateway_that_may_not_use_the_shared_log_leaves_delayed_messages_to_one_that_may() {
    let url = Node::shared().vhost().await;
    let restricted = Setup::on(&restricted(&url).await).toml(QUEUE);
    let mut permitted = Setup::on(&url).toml(QUEUE).set("publish.cancel_margin", "200ms").start().await;
    let withdrawn = schedule(&permitted, "delay=5s", "withdrawn").await;
    cancel(&permitted, &withdrawn).await.expect(200);
    schedule(&permitted, "delay=6s", "kept").await;
    permitted.stop().await;

    let gateway = restricted.start().await;
    // Retries cannot be cancelled, so they go on. This one is due after both.
    gateway.publish("q", "retried").await;
    let receipt = gateway.pull_one("q", "1m").await["receipt"].take();
    gateway.on("q", "nack", json!({"receipts": [receipt], "delay": "7s"})).await.expect(200);
    assert_eq!(gateway.pull_one("q", "5m").await["body"], "retried");
    assert!(gateway.alert("log-problem").await.contains("access to queue"));
    cancel(&gateway, &schedule(&gateway, "delay=1h", "x").await).await.problem(403, "forbidden", "access to queue");

    let _permitted = permitted.setup.start().await;
    assert_eq!(gateway.pull_one("q", "5m").await["body"], "kept");
    schedule(&gateway, "delay=3s", "last").await;
    assert_eq!(gateway.pull_one("q", "5m").await["body"], "last");
}

#[tokio::test]
async fn a_key_lasts_while_its_message_is_scheduled() {
    let gateway = Setup::isolated().await.toml(QUEUE).set("publish.key_window", "100ms").start().await;
    let publish = async |query: &str, key| {
        gateway.post(&format!("/v1/queues/q/messages?{query}"), &[("Idempotency-Key", key)], "x").await.expect(201)
    };
    let first = publish("delay=2h", "scheduled").await;
    let later = publish("", "plain").await;
    eventually("a later key is forgotten", async || publish("", "plain").await["id"] != later["id"]).await;
    assert_eq!(publish("delay=2h", "scheduled").await["id"], first["id"]);
    assert_eq!(scheduled(&gateway).await, 1);
}
