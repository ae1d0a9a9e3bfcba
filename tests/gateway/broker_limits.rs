//! Connection limits, least permissions, logins, and RabbitMQ 4.3.

use std::fs;

use futures_util::future::join_all;

use crate::support::*;

async fn connections(url: &str) -> usize {
    let listed = Node::shared().ctl(&["list_connections", "vhost", "client_properties"]).await;
    listed.lines().filter(|line| line.starts_with(&format!("{}\t", vhost_of(url))) && line.contains("consign ")).count()
}

/// Leaves a lease on each queue.
async fn lease_from_all(gateway: &Gateway, url: &str, queues: &[String]) -> Vec<Value> {
    let amqp = Amqp::to(url).await;
    for queue in queues {
        amqp.declare(queue, "classic", &[]).await;
        amqp.publish(queue, b"x", Default::default()).await;
    }
    drop(amqp);
    join_all(queues.iter().map(|queue| async { gateway.pull_one(&in_path(queue), "5m").await })).await
}

fn in_path(name: &str) -> String {
    percent_encoding::utf8_percent_encode(name, percent_encoding::NON_ALPHANUMERIC).to_string()
}

#[tokio::test]
async fn any_number_of_queues_stay_within_the_connection_budget() {
    let url = Node::shared().vhost().await;
    let gateway = Setup::on(&url).start().await;
    let long_name = |n| format!("{n}{}", "é".repeat(110));
    let queues: Vec<String> = (0..40).flat_map(|n| [n.to_string(), long_name(n)]).collect();
    let leases = lease_from_all(&gateway, &url, &queues).await;
    assert!(connections(&url).await <= 8);

    // Asking for a missing queue of such a name makes RabbitMQ close the connection.
    gateway.on(&in_path(&long_name(99)), "pull", json!({})).await.expect(404);
    for (queue, lease) in queues.iter().zip(leases) {
        gateway.settle(&in_path(queue), "ack", &[lease]).await.expect(200);
    }
}

#[tokio::test]
async fn queues_share_connections_when_the_broker_refuses_more() {
    let url = Node::shared().vhost().await;
    Node::shared().ctl(&["set_vhost_limits", "-p", vhost_of(&url), r#"{"max-connections": 10}"#]).await;
    let gateway = Setup::on(&url).set("brokers.default.max_connections", "64").start().await;
    let queues: Vec<String> = (0..30).map(|n| n.to_string()).collect();
    let leases = lease_from_all(&gateway, &url, &queues).await;
    gateway.logged("the broker refused a connection").await;
    gateway.dead("0", "").await;
    for (queue, lease) in queues.iter().zip(leases) {
        gateway.settle(queue, "ack", &[lease]).await.expect(200);
    }
    eventually("room is left for other clients", async || {
        join_all(queues.iter().map(|queue| gateway.pull(queue, json!({})))).await;
        connections(&url).await == 3
    })
    .await;
}

#[tokio::test]
async fn at_the_broker_s_limit_a_long_lease_does_not_keep_a_link_from_being_replaced() {
    let url = Node::shared().vhost().await;
    Node::shared().ctl(&["set_vhost_limits", "-p", vhost_of(&url), r#"{"max-connections": 3}"#]).await;
    let gateway =
        Setup::on(&format!("{url}?channel_max=32")).without_persisted_leases().toml(&routed("q")).start().await;
    gateway.publish("q", "x").await;
    gateway.pull_one("q", "10m").await;
    // Each look uses channel ids of the connection that has the lease.
    for _ in 0..20 {
        eventually("a look works", async || gateway.get("/v1/queues/q/dead").await.status == 200).await;
    }
    assert_eq!(gateway.pull_one("q", "10m").await["attempt"], 1);
}

#[tokio::test]
async fn the_documented_permissions_are_enough_and_check_names_each_that_is_lacking() {
    let (node, url, user) = (Node::shared(), Node::shared().vhost().await, unique("least"));
    let grant = async |configure: &str, write: &str, read: &str| {
        node.ctl(&["set_permissions", "-p", vhost_of(&url), &user, configure, write, read]).await
    };
    node.ctl(&["add_user", &user, "ab/cd"]).await;
    let setup =
        Setup::on(&url.replace("guest:guest@", "")).toml(&routed("orders")).set("brokers.default.username", &user);
    fs::write(setup.file("password"), "ab/cd\r\n").unwrap();
    let setup = setup.set("brokers.default.password_file", "password").set("queue_defaults.track", "1h");

    grant("^orders", "^orders$", ".*").await;
    let ran = setup
        .run(&["check"])
        .await
        .fails("lacks the configure permission on \"consign.cancellations\", \"consign.catalog\"");
    assert!(
        ran.said.contains("lacks the write permission on \"amq.default\", \"consign.log\", \"consign.log."),
        "{ran:?}"
    );
    grant(".*", ".*", r"^consign\.|^orders$").await;
    setup.run(&["check"]).await.fails("lacks the read permission on \"orders.dlq\"\n");

    let names = r"^(consign\..*|orders(\.dlq)?)$";
    grant(names, r"^(amq\.default|consign\..*|orders)$", names).await;
    assert!(setup.run(&["check"]).await.ok().contains("26 queues and exchanges are missing"));
    let gateway = setup.start().await;
    gateway.post("/v1/exchanges/orders/messages?routing_key=routed&delay=300ms", &[], "x").await.expect(201);
    gateway.settle("orders", "reject", &[gateway.pull_one("orders", "5m").await]).await.expect(200);
    assert_eq!(gateway.on("orders", "dead/redrive", json!({"all": true})).await.expect(200)["count"], 1);
    assert!(!gateway.log().contains("ACCESS_REFUSED") && !gateway.log().contains("ab/cd"));
}

#[tokio::test]
async fn a_password_that_breaks_its_url_is_refused_with_the_remedy() {
    for password in ["ab/cd", "12/cd", "ab?cd", "ab#cd"] {
        let setup = Setup::on(&format!("amqp://user:{password}@127.0.0.1:5672/%2f"));
        let ran = setup.run(&["check", "--offline"]).await.fails("percent-encoded");
        assert!(ran.said.contains("password_file") && !ran.said.contains(password), "{ran:?}");
    }
}

/// RabbitMQ 4.3 is not packaged, so a node only announces that version.
#[tokio::test]
async fn from_4_3_2_a_classic_queue_is_declared_with_no_consumer_timeout() {
    let node = Node::start("");
    node.eval(r#"application:set_env(rabbit, server_properties, [{version, "4.3.2"}])."#).await;
    let toml = "[[queues]]\nname = 'classic'\ntype = 'classic'\n[[queues]]\nname = 'quorum'";
    let _gateway = Setup::on(&node.url()).toml(toml).start().await;
    let listed = node.ctl(&["list_queues", "name", "arguments"]).await;
    let has_timeout = |queue: &str| {
        listed.lines().find(|line| line.starts_with(&format!("{queue}\t"))).unwrap().contains("x-consumer-timeout")
    };
    assert_eq!(["classic", "classic.dlq", "quorum"].map(has_timeout), [false, false, true]);
}
