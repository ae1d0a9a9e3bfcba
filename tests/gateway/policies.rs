//! A broker's policies override a queue's arguments. They cost no message, or they are reported.

mod management;

use std::collections::HashSet;

use lapin::BasicProperties;

use crate::support::*;

const QUEUE: &str = "[[queues]]\nname = 'q'";

async fn under_policy(pattern: &str, definition: Value, toml: &str) -> (Gateway, Amqp) {
    let url = Node::shared().vhost().await;
    Node::shared().ctl(&["set_policy", "-p", vhost_of(&url), "all", pattern, &definition.to_string()]).await;
    (Setup::on(&url).set("brokers.default.check_interval", "1s").toml(toml).start().await, Amqp::to(&url).await)
}

#[tokio::test]
async fn dead_letters_outlast_any_number_of_looks_under_a_delivery_limit() {
    let (gateway, amqp) = under_policy(".*", json!({"delivery-limit": 1}), QUEUE).await;
    gateway.fill("q", 5).await;
    gateway.settle("q", "reject", &gateway.pull("q", json!({"max": 5})).await).await.expect(200);
    amqp.publish("q", b"foreign", BasicProperties::default().with_expiration("1".into())).await;
    gateway.reaches("q", [0, 0, 6]).await;

    let first = gateway.dead("q", "").await;
    assert_eq!(first.len(), 6);
    for _ in 0..4 {
        assert_eq!(gateway.on("q", "dead/discard", json!({"message_id": "none"})).await.expect(200)["count"], 0);
        assert_eq!(gateway.on("q", "dead/redrive", json!({"message_id": "none"})).await.expect(200)["count"], 0);
        assert_eq!(gateway.dead("q", "").await, first);
    }
    assert_eq!(gateway.on("q", "dead/redrive", json!({"all": true})).await.expect(200)["count"], 6);
}

#[tokio::test]
async fn an_ordered_dead_letter_queue_loses_no_letter_to_a_delivery_limit() {
    let (node, management) = Node::with_management();
    let config = format!("{QUEUE}\ndead_letter_queue = 'dead'\n[[queues]]\nname = 'dead'\nordered = true");
    let mut gateway =
        Setup::on(&node.url()).toml(&config).set("brokers.default.management_url", &management).start().await;
    gateway.publish("q", "x").await;
    gateway.settle("q", "reject", &[gateway.pull_one("q", "1m").await]).await.expect(200);
    node.ctl(&["set_policy", "limit", "^dead$", r#"{"delivery-limit": 1}"#]).await;
    gateway.get("/v1/queues/q/dead").await.problem(409, "topology-conflict", "delivery limit");
    gateway.stop().await;

    let unaware = Setup::on(&node.url()).toml(&config).start().await;
    eventually("the limit is reached", async || unaware.dead("q", "").await.is_empty()).await;
    Amqp::to(&node.url()).await.counts("dead.dlq", 1).await;
    assert_eq!(unaware.get("/v1/queues/dead").await.expect(200)["dead"], 1);
}

#[tokio::test]
async fn dead_letters_outlast_looks_at_a_queue_that_a_policy_has_made_full() {
    let (gateway, _) = under_policy("dlq$", json!({"delivery-limit": 1, "max-length": 9}), QUEUE).await;
    gateway.fill("q", 10).await;
    for lease in gateway.pull("q", json!({"max": 10, "wait": "5s"})).await {
        gateway.settle("q", "reject", &[lease]).await.expect(200);
    }
    gateway.reaches("q", [0, 0, 10]).await;
    for _ in 0..4 {
        assert_eq!(gateway.dead("q", "").await.len(), 10);
    }
}

#[tokio::test]
async fn delayed_messages_outlast_the_expiry_of_unused_queues() {
    let (gateway, _) = under_policy("^consign", json!({"expires": 8000, "delivery-limit": 3}), QUEUE).await;
    // The second stays behind the first in its wait queue, where no renewal touches it.
    for body in ["first", "second"] {
        gateway.post("/v1/queues/q/messages?delay=18s", &[], body).await.expect(201);
    }
    let arrived = [gateway.pull_one("q", "5m").await, gateway.pull_one("q", "5m").await];
    assert_eq!(HashSet::from_iter(bodies(&arrived)), HashSet::from(["first", "second"]));
    gateway.post("/v1/queues/q/messages?delay=1s", &[], "later").await.expect(201);
    assert_eq!(gateway.pull_one("q", "5m").await["body"], "later");
    assert!(!gateway.log().lines().any(|line| line.contains("was deleted") && line.contains("consign.wait")));
}

#[tokio::test]
async fn messages_that_wait_for_a_full_queue_outlast_a_delivery_limit() {
    let full = "[[queues]]\nname = 'q'\ntype = 'classic'\nmax_length = 1";
    let (mut gateway, amqp) = under_policy(".*", json!({"delivery-limit": 1}), full).await;
    gateway.publish("q", "in the way").await;
    let messages: Vec<Value> = (0..20).map(|n| json!({"queue": "q", "body": n.to_string(), "delay": "1s"})).collect();
    gateway.json("/v1/publish", json!({"messages": messages})).await.expect(201);
    for _ in 0..3 {
        // It comes through `consign.due` behind the others, so by then those have been delivered to this gateway.
        let marker = unique("marker");
        amqp.declare(&marker, "classic", &[]).await;
        gateway.post(&format!("/v1/queues/{marker}/messages?delay=2s"), &[], "").await.expect(201);
        amqp.counts(&marker, 1).await;
        gateway.stop().await;
        gateway = gateway.setup.start().await;
    }
    assert_eq!(amqp.take("q", 21).await.iter().map(body).collect::<HashSet<_>>().len(), 21);
}

/// Runs each `rabbitmqctl` command that `report` ends a line with.
async fn follow_advice(node: &Node, report: &str) {
    for (_, command) in report.lines().filter_map(|line| line.split_once("run: rabbitmqctl ")) {
        node.ctl(&shlex::split(command).unwrap().iter().map(String::as_str).collect::<Vec<_>>()).await;
    }
}

#[tokio::test]
async fn with_a_management_url_harmful_policies_and_limits_are_named_with_their_remedies() {
    let (node, management_url) = Node::with_management();
    let setup = Setup::on(&node.url()).toml(QUEUE).set("brokers.default.check_interval", "200ms");
    assert!(setup.run(&["check"]).await.ok().contains("that needs management_url"));
    let setup = setup.set("brokers.default.management_url", &format!("{management_url}/"));
    node.ctl(&["set_user_tags", "guest", "management"]).await;
    assert!(setup.run(&["check"]).await.ok().contains("no policy or limit does harm"));
    let gateway = setup.start().await;

    node.ctl(&["set_policy", "--priority", "7", "tidy", ".*", r#"{"expires": 3600000, "delivery-limit": 3}"#]).await;
    node.ctl(&["set_operator_policy", "cap", r"^(?!amq\.)", r#"{"message-ttl": 60000}"#]).await;
    node.ctl(&["set_vhost_limits", r#"{"max-connections": 50, "max-queues": 20}"#]).await;
    let report = setup.run(&["check"]).await.fails("3 problems").said;
    for named in ["policy \"tidy\" sets expires", "sets delivery-limit", "operator policy \"cap\"", "max-queues 20"] {
        assert!(report.contains(named), "{report}");
    }
    gateway.disconnected().await;
    gateway.get("/readyz?broker=default").await.problem(503, "broker-unavailable", "tidy");
    gateway.get("/readyz").await.expect(200);
    gateway.logged("harmful-policy").await;

    follow_advice(&node, &report).await;
    setup.run(&["check"]).await.ok();
    gateway.connected().await;

    // With no delivery limit, a look at dead letters publishes nothing, and so works during an alarm.
    gateway.publish("q", "x").await;
    gateway.settle("q", "reject", &[gateway.pull_one("q", "5m").await]).await.expect(200);
    let blind = Setup::on(&node.url()).start().await;
    node.ctl(&["set_vm_memory_high_watermark", "0.000001"]).await;
    gateway.publish_async("/v1/queues/q/messages", "x").await;
    gateway.logged("disk alarm").await;
    assert_eq!(gateway.dead("q", "").await.len(), 1);
    blind.get("/v1/queues/q/dead").await.problem(503, "broker-unavailable", "alarm");
    assert_eq!(blind.on("q", "dead/discard", json!({"all": true})).await.expect(200)["count"], 1);

    let wrong = setup.set("brokers.default.management_url", &management_url.replace("//", "//guest:hunter2@"));
    assert!(!wrong.run(&["check"]).await.fails("401").said.contains("hunter2"));
}

#[tokio::test]
async fn a_policy_that_the_broker_passes_over_hides_no_delivery_limit_and_large_limits_are_reported() {
    let (node, management_url) = Node::with_management();
    let setup = Setup::on(&node.url()).toml(QUEUE).set("brokers.default.management_url", &management_url);
    let gateway = setup.start().await;
    gateway.fill("q", 5).await;
    gateway.settle("q", "reject", &gateway.pull("q", json!({"max": 5})).await).await.expect(200);
    assert_eq!(gateway.dead("q", "").await.len(), 5);

    node.ctl(&["set_policy", "--priority", "5", "lazy", ".*", r#"{"queue-mode": "lazy"}"#]).await;
    node.ctl(&["set_policy", "limit", ".*", r#"{"delivery-limit": 2}"#]).await;
    for _ in 0..6 {
        assert_eq!(gateway.dead("q", "").await.len(), 5);
    }
    setup.run(&["check"]).await.fails("policy \"limit\" sets delivery-limit");

    // `rabbitmqctl` takes no fraction as a priority.
    let script = r#"rabbit_policy:set(<<"/">>, <<"month">>, <<".*">>,
        [{<<"message-ttl">>, 2592000000}, {<<"expires">>, 2592000000}, {<<"max-length-bytes">>, 5000000000}],
        7.5, <<"queues">>, <<"test">>)."#;
    node.eval(script).await;
    let report = setup.run(&["check"]).await.fails("--priority 8 ").said;
    for key in ["message-ttl", "expires", "max-length-bytes"] {
        assert!(report.contains(&format!("\"month\" sets {key}")), "{report}");
    }
    follow_advice(&node, &report).await;
    setup.run(&["check"]).await.ok();
}
