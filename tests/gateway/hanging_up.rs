//! A change runs to its end although its caller hangs up.

use crate::support::*;

/// On a vhost of its own.
async fn behind_proxy() -> (Proxy, Setup) {
    let proxy = Proxy::start().await;
    let url = Node::shared().vhost().await;
    let setup = Setup::on(&proxy.url().replace("%2f", vhost_of(&url)));
    (proxy, setup)
}

async fn status(gateway: &Http, name: &str) -> u64 {
    gateway.get("/v1/status").await.expect(200)[name].as_u64().unwrap()
}

/// Drops `request`, which must have a connection of its own, while it waits for the broker.
async fn abandon<T>(gateway: &Http, proxy: &Proxy, request: impl Future<Output = T>) {
    proxy.deafen();
    tokio::select! {
        _ = request => panic!("it did not wait for the broker"),
        () = eventually("it is in progress", async || status(gateway, "streams").await == 2) => {}
    }
    eventually("the caller has gone", async || status(gateway, "connections").await == 1).await;
    assert_eq!(status(gateway, "streams").await, 2, "it still counts towards limits.streams");
    proxy.open();
}

#[tokio::test]
async fn a_deletion_is_finished_on_every_protocol() {
    let (proxy, setup) = behind_proxy().await;
    let gateway = setup.start().await;
    for protocol in ["http", "grpc", "sqs"] {
        gateway.put("/v1/queues/q", json!({})).await.expect(201);
        let delete = async {
            let caller = Http::new(&gateway.address);
            match protocol {
                "http" => drop(caller.send("DELETE", "/v1/queues/q", json!({})).await),
                "sqs" => drop(caller.sqs("DeleteQueue", json!({"QueueUrl": "q"})).await),
                _ => drop(
                    gateway
                        .admin()
                        .await
                        .delete_queue(pb::DeleteQueueRequest { queue: "q".into(), ..Default::default() })
                        .await,
                ),
            }
        };
        abandon(&gateway, &proxy, delete).await;
        eventually("its last step is done", async || gateway.get("/v1/queues/q.dlq").await.status == 404).await;
        eventually("it has ended", async || status(&gateway, "streams").await == 1).await;
        assert_eq!(gateway.get("/v1/catalog").await.expect(200)["queues"], json!([]));
    }
}

#[tokio::test]
async fn a_cancel_is_recorded_although_the_replica_that_forwarded_it_has_died() {
    let (proxy, setup) = behind_proxy().await;
    let direct = Node::shared().url().replace("%2f", vhost_of(&setup.url()));
    let [a, b, _] = replica_setups(setup.toml("[[queues]]\nname = 'q'"));
    let a = a.set("brokers.default.urls", &direct);
    let (mut a, b) = tokio::join!(a.start(), b.start());
    for replica in [&a, &b] {
        replica.listed("state=scheduled").await;
    }
    b.post("/v1/queues/q/messages?delay=7d", &[], "opens the channel").await.expect(201);
    proxy.deafen();
    // A scheduled message would be cancelled without `b`.
    let id = &b.publish_async("/v1/queues/q/messages?delay=7d&timeout=1ms", "x").await;
    let path = format!("/v1/messages/{id}");
    let has_begun = async || b.log().contains("storing a cancellation");
    tokio::select! {
        _ = a.send("DELETE", &path, json!({})) => panic!("it did not wait for the broker"),
        () = eventually("it is in progress", has_begun) => {}
    }
    a.kill();
    sees(&b, "a", "unreachable").await;
    proxy.open();
    b.becomes(id, "cancelled").await;
}

#[tokio::test]
async fn a_change_that_has_long_waited_for_the_catalog_is_dropped_with_its_caller() {
    let setup = Setup::isolated().await.without_repairs();
    let (gateway, rival) = (setup.start().await, Amqp::to(&setup.url()).await);
    gateway.put("/v1/queues/q", json!({})).await.expect(201);
    let lock = "consign.lock.catalog";
    let _holding = rival.channel.basic_consume(lock.into(), "".into(), Default::default(), table(&[])).await.unwrap();
    rival.watched(lock).await;

    let caller = Http::new(&gateway.address);
    tokio::select! {
        _ = caller.send("DELETE", "/v1/queues/q", json!({})) => panic!("it did not wait for the lock"),
        () = eventually("it is in progress", async || status(&gateway, "streams").await == 2) => {}
    }
    gateway.logged("the caller left before the catalog was free").await;
    rival.channel.close(200, "".into()).await.unwrap();
    assert_eq!(gateway.queue_names("").await, ["q"]);
}
