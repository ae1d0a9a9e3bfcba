//! The locks between gateways: a holder learns of a loss, and they work under policies and during an alarm.

use futures_util::future::join_all;
use lapin::{BasicProperties, types::AMQPValue};

use crate::support::*;

const ORDERED: &str = "[[queues]]\nname = 'q'\nordered = true";

async fn locks(node: &Node, url: &str) -> Vec<String> {
    let is_per_queue =
        |name: &String| name.starts_with("consign.lock.owner.") || name.starts_with("consign.lock.scan.");
    node.queues(url, "consign.lock.").await.into_iter().filter(is_per_queue).collect()
}

async fn send_two(gateway: &Gateway, queue: &str) {
    let messages = ["first", "second"].map(|body| json!({"queue": queue, "group": "g", "body": body}));
    gateway.json("/v1/publish?timeout=60s", json!({"messages": messages})).await.expect(201);
}

/// An owner with a lease, and the name of its lock.
async fn owner() -> (Gateway, Value, String) {
    let gateway = Setup::isolated().await.toml(ORDERED).start().await;
    send_two(&gateway, "q").await;
    let lease = gateway.pull_one("q", "10m").await;
    let lock = locks(Node::shared(), &gateway.setup.url()).await.remove(0);
    (gateway, lease, lock)
}

/// Makes the lock's queue do what it does when it loses sight of its consumers' node, and then sees it again. A rival is
/// put ahead of the holder in between.
async fn interrupt(url: &str, lock: &str, rival: Option<&Amqp>) -> Option<lapin::Consumer> {
    let server = format!("{{'{}_{lock}', node()}}", vhost_of(url));
    let command = async |command: &str| {
        Node::shared().eval(&format!("{{ok, _, _}} = ra:process_command({server}, {command}).")).await
    };
    command("{down, self(), noconnection}").await;
    let mut consumer = None;
    if let Some(rival) = rival {
        let consume = rival.channel.basic_consume(lock.into(), "".into(), Default::default(), table(&[]));
        consumer = Some(consume.await.unwrap());
        rival.watched(lock).await;
    }
    command("{nodeup, node()}").await;
    consumer
}

#[tokio::test]
async fn an_owner_whose_lock_has_gone_to_another_gives_up_its_window() {
    let (gateway, lease, lock) = owner().await;
    let rival = Amqp::to(&gateway.setup.url()).await;
    let _holding = interrupt(&gateway.setup.url(), &lock, Some(&rival)).await;
    rival.counts("q", 2).await;
    gateway.settle("q", "ack", &[lease]).await.expect(410);
    gateway.on("q", "pull", json!({})).await.problem(503, "peer-unavailable", "another gateway owns it");
}

#[tokio::test]
async fn an_owner_notices_that_its_lock_was_away_even_if_it_came_back() {
    let (gateway, lease, lock) = owner().await;
    interrupt(&gateway.setup.url(), &lock, None).await;
    assert_eq!(gateway.pull_one("q", "10m").await["id"], lease["id"]);
}

#[tokio::test]
async fn an_owner_whose_lock_is_deleted_takes_it_again() {
    let (gateway, lease, lock) = owner().await;
    Amqp::to(&gateway.setup.url()).await.delete(&lock).await;
    assert_eq!(gateway.pull_one("q", "10m").await["id"], lease["id"]);
}

#[tokio::test]
async fn a_deleted_or_missing_queue_leaves_no_lock() {
    let gateway = Setup::isolated().await.start().await;
    gateway.put("/v1/queues/q", json!({"ordered": true})).await.expect(201);
    gateway.pull("q", json!({})).await;
    gateway.dead("q", "").await;
    assert_eq!(locks(Node::shared(), &gateway.setup.url()).await.len(), 2);
    gateway.send("DELETE", "/v1/queues/q", json!({})).await.expect(200);
    gateway.get("/v1/queues/missing/dead").await.expect(404);
    assert_eq!(locks(Node::shared(), &gateway.setup.url()).await, [""; 0]);
}

/// The broker would close the connection of the second deletion.
#[tokio::test]
async fn a_lock_is_not_deleted_twice_at_once() {
    let (node, setup) = (Node::shared(), Setup::isolated().await);
    let gateways = [setup.clone().in_new_folder().start().await, setup.start().await];
    let (first, url) = (&gateways[0], gateways[0].setup.url());
    let amqp = Amqp::to(&url).await;
    for second in &gateways {
        first.put("/v1/queues/q", json!({"ordered": true})).await.expect(201);
        first.pull("q", json!({})).await;
        let server = format!("whereis('{}_{}')", vhost_of(&url), locks(node, &url).await.remove(0));
        // The broker ends a suspended queue by force 5 s into its deletion, and this then gives an error.
        let script = format!(
            r#"catch length([M || M <- element(2, process_info({server}, messages)),
                string:find(io_lib:format("~w", [M]), "'$ra_cluster',delete") =/= nomatch])"#
        );
        let deletions = async || node.eval(&script).await;
        node.eval(&format!("sys:suspend({server})")).await;
        let delete_again = async {
            eventually("the first deletion has reached the lock", async || deletions().await != "0").await;
            amqp.declare("q", "classic", &[]).await;
            tokio::select! {
                answer = second.send("DELETE", "/v1/queues/q", json!({})) => drop(answer.expect(200)),
                () = async { while deletions().await != "2" {} } => panic!("a second deletion has reached the lock"),
            }
            node.eval(&format!("catch sys:resume({server})")).await;
        };
        tokio::join!(first.send("DELETE", "/v1/queues/q", json!({})), delete_again).0.expect(200);
        eventually("the lock is gone", async || locks(node, &url).await.is_empty()).await;
    }
}

#[tokio::test]
async fn a_policy_neither_breaks_a_lock_nor_sends_its_tokens_to_others() {
    let url = Node::shared().vhost().await;
    let amqp = Amqp::to(&url).await;
    amqp.declare("theirs", "classic", &[("x-max-length", AMQPValue::LongInt(100))]).await;
    amqp.bind("amq.fanout", "theirs", "").await;
    let policy = r#"{"delivery-limit": 0, "message-ttl": 1000, "dead-letter-exchange": "amq.fanout"}"#;
    Node::shared().ctl(&["set_policy", "-p", vhost_of(&url), "all", r"^consign\.(lock|ping)", policy]).await;
    let gateway = Setup::on(&url).start().await;
    for deliveries in 1..6 {
        assert!(gateway.put("/v1/queues/q", json!({"max_deliveries": deliveries})).await.status < 300);
        gateway.dead("q", "").await;
    }
    amqp.publish("theirs", b"only this", BasicProperties::default()).await;
    assert_eq!(amqp.count("theirs").await, 1);
}

#[tokio::test]
async fn during_an_alarm_each_ordered_queue_still_gets_exactly_one_owner() {
    let node = Node::start("");
    let queues: Vec<String> = (0..6).map(|n| format!("q{n}")).collect();
    let toml: String = queues.iter().map(|name| format!("[[queues]]\nname = '{name}'\nordered = true\n")).collect();
    let setup = Setup::on(&node.url()).toml(&toml);
    let gateways = [setup.clone().in_new_folder().start().await, setup.start().await];
    for queue in &queues {
        send_two(&gateways[0], queue).await;
    }
    node.ctl(&["set_vm_memory_high_watermark", "0.000001"]).await;
    join_all(gateways.iter().map(Gateway::disconnected)).await;

    let contend = async |queue: &String| {
        let pulls = gateways.iter().map(|gateway| gateway.on(queue, "pull", json!({"max": 2, "wait": "5s"})));
        let mut answers = join_all(pulls).await;
        answers.sort_by_key(|answer| answer.status);
        answers.pop().unwrap().problem(503, "peer-unavailable", "another gateway owns it");
        assert_eq!(bodies(answers.pop().unwrap().expect(200)["messages"].as_array().unwrap()), ["first"]);
    };
    join_all(queues.iter().map(contend)).await;
}
