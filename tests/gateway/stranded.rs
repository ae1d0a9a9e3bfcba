//! RabbitMQ keeps the messages that a lost node's cancelled consumers had. None of them may wait for that node.

use std::collections::BTreeSet;

use rustix::process::{Signal, kill_process};

use crate::{
    cluster::{ONE_AT_A_TIME, pull_when_served},
    support::*,
};

const QUEUES: &str = "[[queues]]\nname = 'plain'\n[[queues]]\nname = 'short'\nmax_length = 20";

async fn gateway_on_last(nodes: &[Node; 3]) -> Gateway {
    let urls: Vec<String> = nodes.iter().rev().map(Node::url).collect();
    Setup::on(&urls.join(",")).without_persisted_leases().toml(QUEUES).start().await
}

/// Leases the 20 messages of `queue`. Each must come once, and at its first attempt.
async fn lease_all(gateway: &Gateway, queue: &str) -> Vec<Value> {
    let mut leased = Vec::new();
    while leased.len() < 20 {
        leased.extend(pull_when_served(gateway, queue).await);
    }
    assert_eq!((leased.len(), BTreeSet::from_iter(bodies(&leased)).len()), (20, 20));
    assert!(leased.iter().all(|message| message["attempt"] == 1));
    leased
}

async fn fill_up(gateway: &Gateway) {
    let is_refused = async || gateway.post("/v1/queues/short/messages", &[], "filler").await.status != 201;
    eventually("the queue is full", is_refused).await;
}

async fn finish(gateway: &Gateway, queue: &str) {
    gateway.settle(queue, "ack", &lease_all(gateway, queue).await).await.expect(200);
    assert_eq!(gateway.depths(queue).await, [0, 0, 0]);
}

#[tokio::test]
async fn leased_messages_come_again_once_whether_their_node_stops_or_dies() {
    let _turn = ONE_AT_A_TIME.lock().await;
    let mut nodes = Node::cluster();
    let gateway = gateway_on_last(&nodes).await;
    gateway.fill("plain", 20).await;
    lease_all(&gateway, "plain").await;

    kill_process(nodes[2].pid(), Signal::TERM).unwrap();
    lease_all(&gateway, "plain").await;
    nodes[2].restart();
    assert_eq!(gateway.depths("plain").await, [0, 20, 0]);

    nodes[1].kill();
    finish(&gateway, "plain").await;
}

#[tokio::test]
async fn a_release_that_reaches_only_a_node_in_the_minority_still_takes_effect() {
    let _turn = ONE_AT_A_TIME.lock().await;
    let nodes = Node::cluster();
    let gateway = gateway_on_last(&nodes).await;
    gateway.fill("plain", 20).await;
    let leased = lease_all(&gateway, "plain").await;

    nodes[2].cut_off().await;
    gateway.settle("plain", "release", &leased[..10]).await;
    finish(&gateway, "plain").await;
}

#[tokio::test]
async fn the_dead_letters_that_a_scan_had_taken_are_listed_after_its_gateway_and_node_have_died() {
    let _turn = ONE_AT_A_TIME.lock().await;
    let mut nodes = Node::cluster();
    let mut gateway = gateway_on_last(&nodes).await;
    gateway.fill("short", 20).await;
    gateway.settle("short", "reject", &lease_all(&gateway, "short").await).await.expect(200);
    let last = gateway.dead("short", "max=20").await.pop().unwrap();
    let amqp = Amqp::to(&nodes[0].url()).await;
    fill_up(&gateway).await;

    // The full queue holds the redrive up, while it has all but the first few letters.
    tokio::select! {
        _ = gateway.on("short", "dead/redrive", json!({"ids": [last["id"]]})) => panic!("the redrive was not held up"),
        () = amqp.counts("short.dlq", 5) => nodes[2].kill(),
    }
    gateway.kill();
    let gateway = gateway.setup.start().await;
    eventually("every dead letter is listed", async || {
        let listed = gateway.get("/v1/queues/short/dead?max=100").await.json;
        listed["messages"].as_array().is_some_and(|letters| BTreeSet::from_iter(bodies(letters)).len() == 20)
    })
    .await;
}

#[tokio::test]
async fn messages_that_waited_for_a_full_queue_reach_it_after_their_node_has_died() {
    let _turn = ONE_AT_A_TIME.lock().await;
    let mut nodes = Node::cluster();
    let gateway = gateway_on_last(&nodes).await;
    fill_up(&gateway).await;
    let messages: Vec<Value> =
        (0..40).map(|n| json!({"queue": "short", "body": n.to_string(), "delay": "1s"})).collect();
    gateway.json("/v1/publish?timeout=60s", json!({"messages": messages})).await.expect(201);

    // Each try at the full queue cancels a consumer for a moment. So the gateway is stopped between two tries.
    let held =
        "Ask = fun(Query) -> {ok, {_, Answer}, _} = ra:leader_query({'%2F_consign.held', node()}, Query), Answer end,
        Live = map_size(Ask(fun rabbit_fifo:query_consumers/1)),
        {Ask(fun rabbit_fifo:query_messages_checked_out/1), Ask(fun rabbit_fifo:query_consumer_count/1)} =:= {40, Live}.";
    let is_held = async |node: &Node| node.eval(held).await == "true";
    eventually("the messages are held, by live consumers", async || {
        if !is_held(&nodes[2]).await {
            return false;
        }
        gateway.signal(Signal::STOP);
        let is_ready = is_held(&nodes[2]).await;
        if is_ready {
            nodes[2].kill();
        }
        gateway.signal(Signal::CONT);
        is_ready
    })
    .await;
    let mut arrived = BTreeSet::new();
    while arrived.len() < 40 {
        let leased = pull_when_served(&gateway, "short").await;
        arrived.extend(bodies(&leased).into_iter().filter_map(|body| body.parse::<usize>().ok()));
        gateway.settle("short", "ack", &leased).await;
    }
}
