//! A replica that stops admitting, and goes on with what it has.

use futures_util::StreamExt;

use crate::support::*;

async fn drained(gateway: &Http) -> bool {
    gateway.get("/v1/status").await.expect(200)["drained"] == true
}

#[tokio::test]
async fn it_admits_nothing_and_is_drained_once_its_leases_are_settled() {
    let (gateway, queue) = with_queue("").await;
    gateway.publish(&queue, "x").await;
    let lease = [gateway.pull_one(&queue, "10m").await];
    let request = pb::SubscribeRequest { queue: queue.clone(), ..Default::default() };
    let mut subscription = gateway.consumer().await.subscribe(request).await.unwrap().into_inner();
    let drain = async {
        Amqp::shared().await.has_consumers(&queue, 2).await;
        gateway.json("/v1/drain", json!({})).await.expect(200)
    };
    let (poll, status) = tokio::join!(gateway.on(&queue, "pull", json!({"wait": "60s"})), drain);
    assert_eq!(poll.headers["connection"], "close");
    poll.problem(503, "shutting-down", "draining");
    failure(subscription.next().await.unwrap(), tonic::Code::Unavailable, "shutting-down");
    assert_eq!((&status["draining"], &status["drained"]), (&json!(true), &json!(false)));
    gateway.get("/readyz").await.expect(503);
    gateway.on(&queue, "messages", json!({})).await.problem(503, "shutting-down", "");

    gateway.settle(&queue, "extend", &lease).await.expect(200);
    gateway.settle(&queue, "release", &lease).await.expect(200);
    eventually("it is drained", async || drained(&gateway).await).await;

    let resumed = gateway.admin().await.resume(pb::ResumeRequest {}).await.unwrap().into_inner().status.unwrap();
    assert!(!resumed.draining && !resumed.drained);
    gateway.get("/readyz").await.expect(200);
    assert_eq!(gateway.pull_one(&queue, "10m").await["attempt"], 1);
}

#[tokio::test]
async fn it_is_not_drained_until_its_backlog_is_sent() {
    let (proxy, gateway, queue) = offline_gateway(|setup| setup).await;
    gateway.publish_async(&format!("/v1/queues/{queue}/messages"), "x").await;
    assert_eq!(gateway.json("/v1/drain", json!({})).await.expect(200)["drained"], false);
    proxy.open();
    eventually("it is drained", async || drained(&gateway).await).await;
    assert_eq!(Amqp::shared().await.count(&queue).await, 1);
}

#[tokio::test]
async fn it_answers_for_the_keys_that_it_has_and_leaves_new_ones_to_the_next() {
    let queue = unique("drained");
    let [a, b, c] = replicas(Setup::new().toml(&format!("[[queues]]\nname = '{queue}'"))).await;
    let (path, old, new) = (format!("/v1/queues/{queue}/messages"), homed_at("abc", ""), homed_at("abc", ""));
    let publish = async |replica: &Http, key| replica.post(&path, &[("Idempotency-Key", key)], "x").await.expect(201);
    let first = publish(&c, &old).await;
    a.json("/v1/drain", json!({})).await.expect(200);
    assert_eq!(publish(&c, &old).await["id"], first["id"]);
    let second = publish(&c, &new).await;
    assert_eq!(publish(&b, &new).await["id"], second["id"]);
    sees(&b, "a", "draining").await;
    assert_eq!(a.listed("local=true").await, [text(&first["id"])]);
}
