//! With the limits that the deploy guide gives for 512 MiB, publishes keep the gateway under 300 MiB.

use std::time::Duration;

use bytes::Bytes;
use futures_util::{StreamExt, future::join_all, stream};
use tokio::time::timeout;

use crate::{support::*, volume::Volume};

/// How long an impatient caller waits before it hangs up.
const CALLER_TIMEOUT: Duration = Duration::from_millis(250);

/// A debug build has over twice as much code in memory, and that grows with every feature.
const RELEASE_CODE_MIB: u64 = 30;

fn limited(setup: Setup) -> Setup {
    let limits = ["limits.request_memory", "limits.in_flight_size", "limits.leased_size"];
    let setup = setup.set("log.level", "info").set("journal.stall_after", "10m");
    limits.into_iter().fold(setup, |setup, limit| setup.set(limit, "64MiB"))
}

#[track_caller]
fn assert_small(gateway: &Gateway) {
    let peak = gateway.peak_memory() >> 20;
    println!("peak memory: {peak} MiB");
    let debug_code = (gateway.mapped_files() >> 20).saturating_sub(RELEASE_CODE_MIB);
    assert!(peak - debug_code < 300, "it peaked at {peak} MiB, with {debug_code} MiB that only a debug build has");
}

/// A batch of about 4 MiB.
fn batch(message: Value) -> Bytes {
    let mut message = message;
    message["body"] = "x".repeat(64 << 10).into();
    json!({"messages": vec![message; 64]}).to_string().into()
}

/// Sends `count` requests with a key each, eight at a time. A caller that has had no answer after `CALLER_TIMEOUT` hangs
/// up, or with `stay` goes on waiting in the background.
async fn flood(gateway: &Gateway, path: &str, body: Bytes, count: usize, stay: bool) {
    let callers = stream::iter(0..count).map(async |n| {
        let (http, path, body) = (Http::clone(gateway), path.to_owned(), body.clone());
        let mut caller = tokio::spawn(async move {
            http.attempt("POST", &path, &[("Idempotency-Key", &n.to_string())], body).await;
        });
        if timeout(CALLER_TIMEOUT, &mut caller).await.is_err() && !stay {
            caller.abort();
        }
    });
    callers.buffer_unordered(8).count().await;
}

/// The disk stalls during the flood, and the journal catches up afterwards.
async fn flood_a_stalled_disk(path: &str, body: Bytes, count: usize, stay: bool) {
    let volume = Volume::new(1024);
    let setup = limited(Setup::on(&Node::shared().vhost().await)).toml("[[queues]]\nname = 'q'");
    let gateway = setup.journal_in(&volume.path()).start().await;
    let frozen = volume.freeze();
    flood(&gateway, path, body, count, stay).await;
    drop(frozen);
    eventually("nothing is pending", async || gateway.listed("state=pending").await.is_empty()).await;
    assert_small(&gateway);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "mounting needs root"]
async fn keyed_batches_do_not_pile_up_behind_a_stalled_disk() {
    flood_a_stalled_disk("/v1/publish", batch(json!({"queue": "q"})), 150, true).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "mounting needs root"]
async fn keyed_publishes_whose_callers_hang_up_do_not_pile_up() {
    flood_a_stalled_disk("/v1/queues/q/messages", noise(0, 4 << 20).into(), 150, false).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn delayed_batches_do_not_pile_up_while_their_destination_is_checked() {
    let proxy = Proxy::start().await;
    let gateway = limited(Setup::on(&proxy.url())).start().await;
    proxy.deafen();
    let body = batch(json!({"queue": unique("unchecked"), "delay": "1h"}));
    flood(&gateway, "/v1/publish", body, 150, true).await;
    assert_small(&gateway);
}

#[tokio::test(flavor = "multi_thread")]
async fn repeats_of_a_pending_key_do_not_pile_up_on_any_replica() {
    let setups = replica_setups(limited(Setup::on(&Proxy::dead_url().await)));
    let replicas = join_all(setups.iter().map(Setup::launch)).await;
    for replica in &replicas {
        eventually("it is ready", async || replica.get("/readyz").await.status == 200).await;
    }
    // The first key belongs to the replica that is called, and the second to another.
    for order in ["abc", "bac"] {
        let body = batch(json!({"queue": "q", "idempotency_key": homed_at(order, "")}));
        flood(&replicas[0], "/v1/publish?timeout=60s", body, 100, true).await;
    }
    replicas.iter().for_each(assert_small);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_small_message_does_not_keep_its_whole_grpc_request_in_memory() {
    let gateway = limited(Setup::on(&Proxy::dead_url().await)).launch().await;
    let message = |key: String, body: Bytes| pb::Message {
        queue: "q".into(),
        idempotency_key: key,
        headers: [("h".into(), pb::HeaderValue { kind: Some(pb::header_value::Kind::BytesValue("v".into())) })].into(),
        body,
        ..Default::default()
    };
    let (large, publisher) = (Bytes::from(noise(0, 4 << 20)), gateway.publisher().await);
    for n in 0..100 {
        // After the first request the large message is a duplicate, and only the small one stays.
        let messages = vec![message("large".into(), large.clone()), message(n.to_string(), "small".into())];
        let request = pb::PublishBatchRequest { messages, timeout: seconds(60.0), ..Default::default() };
        let mut publisher = publisher.clone();
        tokio::spawn(async move { publisher.publish_batch(request).await.map(drop).is_ok() });
        eventually("it is journalled", async || gateway.listed("state=pending&max=200").await.len() == n + 2).await;
    }
    assert_small(&gateway);
}

#[tokio::test(flavor = "multi_thread")]
async fn callers_that_wait_on_known_keys_are_bounded_and_never_told_of_a_refusal() {
    // That allows 22,048 unanswered messages.
    let (proxy, gateway, queue) = offline_gateway(|setup| {
        setup.set("limits.in_flight_size", "1MiB").set("limits.request", "1MiB").set("limits.body", "1KiB")
    })
    .await;
    let body = json!({"messages": vec![json!({"queue": queue, "body": ""}); 1000]}).to_string();
    let key = ("Idempotency-Key", "k");
    gateway.post("/v1/publish", &[key, ("Prefer", "respond-async")], body.clone()).await.expect(202);

    let repeats = (0..23).map(async |_| gateway.post("/v1/publish?timeout=60s", &[key], body.clone()).await);
    let mut answers: stream::FuturesUnordered<_> = repeats.collect();
    let turned_away = answers.next().await.unwrap().problem(502, "outcome-unknown", "limits.in_flight_size");
    assert_eq!(json!([turned_away["retryable"], turned_away["results"][0]["state"]]), json!([true, "unknown"]));
    proxy.open();
    while let Some(answer) = answers.next().await {
        answer.expect(201);
    }
    gateway.post("/v1/publish", &[key], body.clone()).await.expect(201);
}
