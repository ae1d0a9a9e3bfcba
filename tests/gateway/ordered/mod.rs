//! Ordered queues: a message is not leased until every earlier one of its group has been acked or dead-lettered.
//!
//! Each body is the message's group and its number in that group, such as "a0".

mod consuming;
mod faults;
mod groups;
mod publishing;
mod settings;

use std::collections::BTreeMap;

use futures_util::future::join_all;
use parking_lot::Mutex;

use crate::support::*;

const ORDERED: &str = "[[queues]]\nname = 'q'\nordered = true";

fn group_of(body: &str) -> &str {
    body.trim_end_matches(|c: char| c.is_ascii_digit())
}

/// `each` bodies for each of `groups` groups, which take turns.
fn interleaved(groups: usize, each: usize) -> Vec<String> {
    (0..each).flat_map(|number| (0..groups).map(move |group| format!("g{group}-{number}"))).collect()
}

fn batch(queue: &str, bodies: &[impl AsRef<str>]) -> Value {
    let message = |body: &str| json!({"queue": queue, "body": body, "group": group_of(body)});
    json!({"messages": bodies.iter().map(|body| message(body.as_ref())).collect::<Vec<_>>()})
}

async fn send(gateway: &Http, queue: &str, bodies: &[impl AsRef<str>]) {
    gateway.json("/v1/publish?timeout=60s", batch(queue, bodies)).await.expect(201);
}

/// Leases whatever can be leased now.
async fn heads(gateway: &Http, queue: &str) -> Vec<Value> {
    gateway.pull(queue, json!({"max": 100, "visibility": "5m"})).await
}

async fn window(gateway: &Http, queue: &str) -> Value {
    gateway.get(&format!("/v1/queues/{queue}")).await.expect(200)["window"].take()
}

fn by_group(bodies: &[impl AsRef<str>]) -> BTreeMap<&str, Vec<&str>> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    bodies.iter().for_each(|body| groups.entry(group_of(body.as_ref())).or_default().push(body.as_ref()));
    groups
}

/// Runs a worker on each of `gateways` until `count` messages are acked, and returns those in the order of their leases.
/// `verb` chooses how each lease ends. With "abandon", it expires.
async fn work(gateways: &[&Http], queue: &str, count: usize, verb: impl Fn(&Value) -> &'static str) -> Vec<String> {
    let acked = Mutex::new(Vec::new());
    let worker = async |gateway: &&Http| {
        eventually("every message is acked", async || {
            let pulled = gateway.on(queue, "pull", json!({"max": 10, "wait": "200ms", "visibility": "5m"})).await;
            assert!(matches!(pulled.status, 200 | 503), "{pulled:?}");
            for message in pulled.json["messages"].as_array().into_iter().flatten() {
                let verb = verb(message);
                acked.lock().extend((verb == "ack").then(|| text(&message["body"]).to_owned()));
                let shorten = json!({"receipts": [message["receipt"]], "visibility": "20ms"});
                match verb {
                    "abandon" => gateway.on(queue, "extend", shorten).await.expect(200),
                    verb => gateway.settle(queue, verb, std::slice::from_ref(message)).await.expect(200),
                };
            }
            acked.lock().len() >= count
        })
        .await;
    };
    join_all(gateways.iter().map(worker)).await;
    acked.into_inner()
}

/// Acks everything, and checks that each group comes in the order of `expected`.
async fn drains_in_order(gateway: &Http, queue: &str, expected: &[impl AsRef<str>]) {
    assert_eq!(by_group(&work(&[gateway], queue, expected.len(), |_| "ack").await), by_group(expected));
}
