//! One node of three is lost, and service goes on without it.

use tokio::sync::Mutex;

use crate::support::*;

/// Three nodes are enough work for a small machine.
pub static ONE_AT_A_TIME: Mutex<()> = Mutex::const_new(());

const QUEUES: &str = "[[queues]]\nname = 'plain'\n[[queues]]\nname = 'ordered'\nordered = true";

/// A gateway that starts on the last node. It owns the ordered queue, and has leased that queue's first message.
async fn owner_on_last(nodes: &[Node; 3]) -> Gateway {
    let urls: Vec<String> = nodes.iter().rev().map(Node::url).collect();
    let gateway = Setup::on(&urls.join(",")).toml(QUEUES).start().await;
    gateway.put("/v1/queues/made", json!({})).await.expect(201);
    let messages: Vec<Value> =
        (0..20).map(|n| json!({"queue": "ordered", "group": "g", "body": n.to_string()})).collect();
    gateway.json("/v1/publish?timeout=60s", json!({"messages": messages})).await.expect(201);
    assert_eq!(bodies(&gateway.pull("ordered", json!({"max": 20, "wait": "60s", "visibility": "10m"})).await), ["0"]);
    gateway
}

pub async fn pull_when_served(gateway: &Gateway, queue: &str) -> Vec<Value> {
    let options = json!({"max": 20, "max_per_group": 20, "wait": "1s", "visibility": "10m"});
    let mut leased = Vec::new();
    eventually(&format!("{queue} delivers"), async || {
        let pulled = gateway.on(queue, "pull", options.clone()).await;
        leased = pulled.json["messages"].as_array().cloned().unwrap_or_default();
        !leased.is_empty()
    })
    .await;
    leased
}

async fn serves_everything(gateway: &Gateway) {
    let id = gateway.publish("plain", "after").await;
    assert_eq!(pull_when_served(gateway, "plain").await[0]["id"], id);
    let mut acked = Vec::new();
    while acked.len() < 20 {
        let run = pull_when_served(gateway, "ordered").await;
        gateway.settle("ordered", "ack", &run).await.expect(200);
        acked.extend(bodies(&run).into_iter().map(|body| body.parse::<usize>().unwrap()));
    }
    assert_eq!(acked, Vec::from_iter(0..20));
    let change = async || gateway.patch("/v1/queues/made", json!({"max_deliveries": 2})).await.status == 200;
    eventually("the catalog changes", change).await;
    gateway.connected().await;
}

#[tokio::test]
async fn every_lock_passes_on_when_its_holder_s_node_dies_for_good() {
    let _turn = ONE_AT_A_TIME.lock().await;
    let mut nodes = Node::cluster();
    let gateway = owner_on_last(&nodes).await;
    gateway.fill("made", 100).await;
    while gateway.depths("made").await[0] > 0 {
        gateway
            .settle("made", "reject", &gateway.pull("made", json!({"max": 100, "wait": "1s"})).await)
            .await
            .expect(200);
    }
    let slow_move =
        json!({"SourceArn": "arn:aws:sqs:us-east-1:000000000000:made.dlq", "MaxNumberOfMessagesPerSecond": 1});
    let headers = [("X-Amz-Target", "AmazonSQS.StartMessageMoveTask"), ("Content-Type", "application/x-amz-json-1.0")];
    gateway.post("/", &headers, slow_move.to_string()).await.expect(200);
    Amqp::to(&nodes[0].url()).await.watched("made.dlq").await;

    nodes[2].kill();
    serves_everything(&gateway).await;
    eventually("dead letters are listed", async || {
        gateway.get("/v1/queues/made/dead").await.json["messages"].as_array().is_some_and(|it| !it.is_empty())
    })
    .await;
}

#[tokio::test]
async fn a_gateway_leaves_a_node_in_the_minority_and_one_that_cannot_says_so() {
    let _turn = ONE_AT_A_TIME.lock().await;
    let nodes = Node::cluster();
    let gateway = owner_on_last(&nodes).await;
    let stuck = Setup::on(&nodes[2].url()).start().await;

    nodes[2].cut_off().await;
    serves_everything(&gateway).await;
    // The alert fires before the move too, with another text.
    let moved = format!(":{} confirmed nothing", nodes[2].port);
    eventually("the alert tells of the move", async || gateway.alert("node-cut-off").await.contains(&moved)).await;
    assert!(stuck.alert("node-cut-off").await.contains("may be cut off"));
    stuck.get("/readyz?broker=default").await.problem(503, "broker-unavailable", "confirms nothing");

    // A gateway that starts there moves too.
    let late = gateway.setup.clone().in_new_folder().start().await;
    late.publish("plain", "late").await;

    nodes[2].rejoin().await;
    stuck.connected().await;
}

#[tokio::test]
async fn all_links_follow_the_one_that_had_to_take_another_node() {
    let (first, second, url) = (Proxy::start().await, Proxy::start().await, Node::shared().vhost().await);
    let urls = [&first, &second].map(|proxy| proxy.url().replace("%2f", vhost_of(&url))).join(",");
    let gateway = Setup::on(&urls).toml(QUEUES).start().await;
    assert_eq!(second.connections(), 0);

    first.refuse_new();
    let close = format!(
        r#"[rabbit_networking:close_connection(proplists:get_value(pid, C), "test")
            || C <- rabbit_networking:connection_info_all([pid, vhost, client_properties]),
               proplists:get_value(vhost, C) == <<"{}">>,
               lists:member({{<<"connection_name">>, longstr, <<"consign publish">>}},
                            proplists:get_value(client_properties, C))]."#,
        vhost_of(&url)
    );
    Node::shared().eval(&close).await;
    eventually("no connection is left on the first node", async || first.connections() == 0).await;
    let id = gateway.publish("plain", "x").await;
    assert_eq!(gateway.pull_one("plain", "1m").await["id"], id);
}

#[tokio::test]
async fn a_ping_that_no_node_confirms_ends_no_lease() {
    let node = Node::start("");
    let urls = format!("{0},{0}", node.url());
    let gateway = Setup::on(&urls).without_persisted_leases().toml(QUEUES).start().await;
    gateway.publish("plain", "x").await;
    let lease = gateway.pull_one("plain", "10m").await;
    eventually("the gateway has pinged", async || !node.queues(&node.url(), "consign.ping").await.is_empty()).await;

    node.eval("sys:suspend('%2F_consign.ping').").await;
    gateway.alert("node-cut-off").await;
    gateway.publish("plain", "y").await;
    node.eval("sys:resume('%2F_consign.ping').").await;
    gateway.connected().await;
    gateway.settle("plain", "ack", &[lease]).await.expect(200);
}
