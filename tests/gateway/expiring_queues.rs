//! A queue with `x-expires` is in use while one of its messages is leased.

use futures_util::future::join_all;
use lapin::{options::QueueDeclareOptions, types::AMQPValue};

use crate::support::*;

/// Gives the queue three messages, and leases one.
async fn lease_one(gateway: &Gateway, queue: &str) -> (String, Value) {
    gateway.fill(queue, 3).await;
    (queue.to_owned(), gateway.pull_one(&queue.replace('ö', "%C3%B6"), "1m").await)
}

/// The queues expire after 6 s without use.
async fn outlast_their_expiry(gateway: &Gateway, amqp: &Amqp, leases: Vec<(String, Value)>) {
    // When this one has expired, the others would have too.
    gateway.put("/v1/queues/clock", json!({"arguments": {"x-expires": 14_000}})).await.expect(201);
    gateway.pull("clock", json!({"wait": "200ms"})).await;
    let is_listed = async |queue: &str| gateway.queue_names("").await.iter().any(|name| name == queue);
    eventually("an unused queue has expired", async || !is_listed("clock").await).await;
    let finish = async |(queue, lease): (String, Value)| {
        assert_eq!(amqp.count(&queue).await, 2, "{queue}");
        gateway.settle(&queue.replace('ö', "%C3%B6"), "ack", &[lease]).await.expect(200);
    };
    join_all(leases.into_iter().map(finish)).await;
}

#[tokio::test]
async fn a_queue_does_not_expire_under_a_lease_and_does_afterwards() {
    let setup = Setup::isolated().await.set("consume.persist_after", "100ms");
    let (gateway, amqp) = (setup.start().await, Amqp::to(&setup.url()).await);
    let expires = ("x-expires", AMQPValue::LongInt(6000));
    let text = |text: &str| AMQPValue::LongString(text.into());
    let their_arguments =
        [expires.clone(), ("x-dead-letter-exchange", text("")), ("x-dead-letter-routing-key", text("it's dead"))];
    let lease_one = async |queue: &str| lease_one(&gateway, queue).await;
    let mut leases = Vec::new();
    for kind in ["quorum", "classic"] {
        gateway
            .put(&format!("/v1/queues/{kind}"), json!({"type": kind, "arguments": {"x-expires": 6000}}))
            .await
            .expect(201);
        leases.push(lease_one(kind).await);
        let theirs = format!("their-{kind}");
        amqp.declare(&theirs, kind, &their_arguments).await;
        leases.push(lease_one(&theirs).await);
    }
    let transient = amqp.channel.queue_declare("transient".into(), QueueDeclareOptions::default(), table(&[expires]));
    transient.await.unwrap();
    leases.push(lease_one("transient").await);

    outlast_their_expiry(&gateway, &amqp, leases).await;
    eventually("they expire when unused", async || gateway.queue_names("").await.is_empty()).await;
}

#[tokio::test]
async fn nor_does_one_whose_expiry_the_broker_does_not_tell() {
    let url = Node::shared().vhost().await;
    let (user, amqp) = (unique("reader"), Amqp::to(&url).await);
    Node::shared().ctl(&["add_user", &user, "pw"]).await;
    Node::shared().ctl(&["set_permissions", "-p", vhost_of(&url), &user, "^(?!forbidden$)", ".*", ".*"]).await;
    let setup = Setup::on(&url.replace("guest:guest", &format!("{user}:pw")));
    let gateway = setup.set("consume.persist_after", "100ms").start().await;
    let mut leases = Vec::new();
    for queue in ["forbidden", "köq"] {
        amqp.declare(queue, "quorum", &[("x-expires", AMQPValue::LongInt(6000))]).await;
        leases.push(lease_one(&gateway, queue).await);
    }
    outlast_their_expiry(&gateway, &amqp, leases).await;
}

#[tokio::test]
async fn nor_does_one_that_a_policy_makes_expire_if_the_management_api_shows_that() {
    let (node, management_url) = Node::with_management();
    node.ctl(&["set_policy", "brief", "^(ours|theirs)$", r#"{"expires": 6000}"#]).await;
    let setup = Setup::on(&node.url()).set("brokers.default.management_url", &management_url);
    let gateway = setup.set("consume.persist_after", "100ms").start().await;
    let amqp = Amqp::to(&node.url()).await;
    gateway.put("/v1/queues/ours", json!({})).await.expect(201);
    let ours = lease_one(&gateway, "ours").await;
    amqp.declare("theirs", "quorum", &[]).await;
    outlast_their_expiry(&gateway, &amqp, vec![ours, lease_one(&gateway, "theirs").await]).await;
}

#[tokio::test]
async fn a_queue_that_outlasts_any_lease_still_has_its_leases_persisted() {
    let (mut gateway, queue) = with_queue("arguments = { x-expires = 86400000 }").await;
    gateway.publish(&queue, "x").await;
    let lease = gateway.pull_one(&queue, "5m").await;
    gateway.stop().await;
    gateway.setup.start().await.settle(&queue, "ack", &[lease]).await.expect(200);
}
