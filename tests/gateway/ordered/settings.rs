//! Making a queue ordered, and what cannot go with that.

use super::*;

#[tokio::test]
async fn a_queue_that_exists_cannot_become_ordered_and_the_conflict_says_how_to_migrate() {
    let setup = Setup::isolated().await;
    let mut gateway = setup.start().await;
    gateway.put("/v1/queues/q", json!({})).await.expect(201);
    send(&gateway, "q", &["a0", "a1"]).await;
    let ordered = json!({"ordered": true});
    gateway.put("/v1/queues/q", ordered.clone()).await.problem(409, "topology-conflict", "To migrate");
    gateway.patch("/v1/queues/q", ordered.clone()).await.problem(409, "topology-conflict", "To migrate");
    assert_eq!(gateway.put("/v1/queues/new", ordered).await.expect(201)["ordered"], true);
    gateway.put("/v1/queues/new", json!({})).await.problem(409, "topology-conflict", "ordered");
    gateway.stop().await;

    let gateway = setup.toml(ORDERED).launch().await;
    assert!(gateway.alert("topology-conflict").await.contains("To migrate"));
    gateway.on("q", "pull", json!({})).await.problem(409, "topology-conflict", "To migrate");
    send(&gateway, "new", &["a0", "a1"]).await;
    assert_eq!(bodies(&heads(&gateway, "new").await), ["a0"]);
}

#[tokio::test]
async fn what_would_break_the_order_is_refused_by_name() {
    let (gateway, amqp) = isolated(ORDERED).await;
    let long = format!("group={}", "g".repeat(129));
    let queries = [
        ("group=a&delay=1s", "delay"),
        ("group=a&deliver_at=2020-01-01T00:00:00Z", "deliver_at"),
        ("group=a&priority=1", "priority"),
        ("group=a%00", "group"),
        (&long, "128 bytes"),
    ];
    for (query, named) in queries {
        gateway.post(&format!("/v1/queues/q/messages?{query}"), &[], "").await.problem(400, "invalid-request", named);
    }
    let header = [("Consign-Group", "b")];
    gateway.post("/v1/queues/q/messages?group=a", &header, "").await.problem(400, "invalid-request", "disagree");
    gateway.on("q", "pull", json!({"max_per_group": 0})).await.problem(400, "invalid-request", "max_per_group");
    assert_eq!(amqp.count("q").await, 0);

    let settings = [
        (json!({"group_header": "tenant"}), "without ordered"),
        (json!({"ordered": true, "arguments": {"x-delivery-limit": 3}}), "x-delivery-limit"),
        (json!({"ordered": true, "type": "classic", "arguments": {"x-max-priority": 3}}), "x-max-priority"),
    ];
    for (settings, named) in settings {
        gateway.put("/v1/queues/new", settings).await.problem(400, "invalid-request", named);
    }
}

#[tokio::test]
async fn a_classic_queue_keeps_the_order_too() {
    let (mut gateway, queue) = with_queue("ordered = true\ntype = 'classic'").await;
    let sent = interleaved(3, 20);
    send(&gateway, &queue, &sent).await;
    assert_eq!(heads(&gateway, &queue).await.len(), 3);
    gateway.kill();
    drains_in_order(&*gateway.setup.start().await, &queue, &sent).await;
}

#[tokio::test]
async fn a_visibility_that_no_pull_could_use_is_refused_when_it_is_set() {
    let setup = Setup::isolated().await;
    let said = setup.clone().toml(&format!("{ORDERED}\nvisibility = '6h'")).refusal().await;
    assert!(said.contains("visibility must not be above 5h 12m"), "{said}");

    let gateway = setup.start().await;
    let long = json!({"ordered": true, "visibility": "6h"});
    gateway.put("/v1/queues/q", long.clone()).await.problem(400, "invalid-request", "visibility must not be above");
    gateway.get("/v1/queues/q").await.expect(404);
    let long_by_default = setup.clone().in_new_folder().set("queue_defaults.visibility", "6h").start().await;
    let refused = long_by_default.put("/v1/queues/q", json!({"ordered": true})).await;
    refused.problem(400, "invalid-request", "visibility must not be above");
    gateway.put("/v1/queues/q", json!({"ordered": true, "visibility": "12m"})).await.expect(201);
    gateway.patch("/v1/queues/q", long).await.problem(400, "invalid-request", "consumer_timeout");
    gateway.pull("q", json!({})).await;

    // Whether an hour is possible depends on the broker's release. If it is accepted, it works.
    if gateway.patch("/v1/queues/q", json!({"visibility": "1h"})).await.status == 200 {
        gateway.pull("q", json!({})).await;
    }
    let fifo = json!({"QueueName": "q.fifo", "Attributes": {"FifoQueue": "true", "VisibilityTimeout": "43200"}});
    let headers = [("X-Amz-Target", "AmazonSQS.CreateQueue"), ("Content-Type", "application/x-amz-json-1.0")];
    let refusal = gateway.post("/", &headers, fifo.to_string()).await.expect(400);
    assert!(text(&refusal["message"]).contains("must not be above"), "{refusal}");
}
