//! The OpenAPI document, and the faults that `tests/python/test_openapi.py` found by sending requests made from it.

use std::{collections::BTreeSet, fs};

use crate::support::*;

const COPY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/openapi.json");

fn copy() -> Value {
    serde_json::from_str(&fs::read_to_string(COPY).unwrap()).unwrap()
}

#[tokio::test]
async fn the_copy_in_the_docs_is_current() {
    let gateway = Setup::new().launch().await;
    let url = format!("http://{}/openapi.json", gateway.address);
    let curl = tokio::process::Command::new("curl").args(["--silent", "--fail", "--noproxy", "*", &url]).output();
    let served = curl.await.unwrap();
    assert!(served.status.success());
    assert_generated("docs/openapi.json", &served.stdout);
}

#[test]
fn every_operation_has_its_own_id_and_is_described() {
    let (document, mut ids) = (copy(), BTreeSet::new());
    let said = |value: &Value| value.as_str().is_some_and(|text| !text.is_empty());
    for operation in document["paths"].as_object().unwrap().values().flat_map(|it| it.as_object().unwrap().values()) {
        let id = text(&operation["operationId"]);
        assert!(ids.insert(id), "two operations are named {id}");
        assert!(said(&operation["summary"]) && said(&operation["description"]), "{id} does not say what it does");
        let statuses = operation["responses"].as_object().unwrap();
        assert!(statuses.keys().any(|status| status.starts_with('2')), "{id} does not say what it gives");
        for parameter in operation["parameters"].as_array().unwrap() {
            assert!(said(&parameter["$ref"]) || said(&parameter["description"]), "{id} does not describe {parameter}");
        }
    }
}

#[tokio::test]
async fn a_name_too_long_for_the_broker_to_quote_is_found_missing_and_can_be_declared() {
    let gateway = Setup::isolated().await.start().await;
    for (kind, stem) in [("queue", "long"), ("exchange", "long"), ("exchange", "no%20queue%20'")] {
        let path = format!("/v1/{kind}s/{:x<250}", unique(stem));
        gateway.get(&path).await.problem(404, &format!("{kind}-not-found"), "xxx");
        gateway.send("PUT", &path, json!({})).await.expect(201);
        gateway.send("DELETE", &path, json!({})).await.expect(200);
    }
}

#[tokio::test]
async fn a_long_name_that_is_not_ascii_is_found_missing_and_costs_no_link() {
    let gateway = Setup::isolated().await.start().await;
    let stem = unique("long");
    let (name, spelt) = (stem.clone() + &"é".repeat(110), stem + &"%C3%A9".repeat(110));
    let (queue, exchange) = (format!("/v1/queues/{spelt}"), format!("/v1/exchanges/{spelt}"));
    gateway.get(&queue).await.problem(404, "queue-not-found", "éé");
    gateway.on(&spelt, "pull", json!({})).await.problem(404, "queue-not-found", "éé");
    gateway.post(&format!("{queue}/purge"), &[], "").await.problem(404, "queue-not-found", "éé");
    gateway.get(&exchange).await.problem(404, "exchange-not-found", "éé");
    gateway.post(&format!("{exchange}/messages"), &[], "lost").await.problem(404, "exchange-not-found", "éé");

    gateway.send("PUT", &queue, json!({})).await.expect(201);
    gateway.send("PUT", &queue, json!({"max_length": 5})).await.problem(409, "topology-conflict", "éé");
    let binding = json!({"queue": name, "exchange": name});
    gateway.send("PUT", "/v1/bindings", binding.clone()).await.problem(404, "exchange-not-found", "éé");
    gateway.send("PUT", &exchange, json!({"type": "fanout"})).await.expect(201);
    gateway.send("PUT", "/v1/bindings", binding).await.expect(200);
    gateway.post(&format!("{exchange}/messages"), &[], "kept").await.expect(201);
    assert_eq!(bodies(&gateway.pull(&spelt, json!({})).await), ["kept"]);
    assert!(!gateway.log().contains("the link is down"), "{}", gateway.log());
}
