//! Three gateways that share a config and a broker: any takes any request.

use std::collections::BTreeSet;

use futures_util::{StreamExt, future::join_all, stream};
use rustix::process::Signal;

use crate::support::*;

fn with(queue: &str, more: &str) -> Setup {
    Setup::new().toml(&format!("{more}\n[[queues]]\nname = '{queue}'"))
}

async fn keyed(replica: &Http, queue: &str, key: &str) -> Answer {
    replica.post(&format!("/v1/queues/{queue}/messages?timeout=60s"), &[("Idempotency-Key", key)], "x").await
}

/// How many it has accepted itself.
async fn keys_at(replica: &Http) -> usize {
    replica.listed("local=true").await.len()
}

/// For a key whose owner has just been killed.
async fn keyed_in_the_end(replica: &Http, queue: &str, key: &str) -> Value {
    let mut taken = Value::Null;
    eventually("a fallback takes it", async || {
        let answer = keyed(replica, queue, key).await;
        taken = if answer.status == 201 { answer.json } else { answer.problem(503, "peer-unavailable", "") };
        taken["id"].is_string()
    })
    .await;
    taken
}

async fn parked(replica: &Http) -> String {
    let id = replica.publish_async(&format!("/v1/queues/{}/messages", unique("missing")), "lost").await;
    replica.becomes(&id, "parked").await;
    id
}

#[tokio::test]
async fn every_way_of_settling_reaches_the_holder() {
    let queue = unique("settled");
    let [a, b, c] = replicas(with(&queue, "")).await;
    a.fill(&queue, 4).await;
    let mut leases = Vec::new();
    for replica in [&a, &b, &c, &a] {
        leases.push(replica.pull_one(&queue, "10m").await);
    }
    assert_eq!(b.depths(&queue).await, [0, 4, 0]);

    let extended = c.settle(&queue, "extend", &leases).await.expect(200);
    assert!(extended["results"].as_array().unwrap().iter().all(|it| it["lease_expires_at"].is_string()), "{extended}");
    let long = json!({"receipts": [leases[0]["receipt"]], "visibility": "13h"});
    b.on(&queue, "extend", long).await.problem(400, "lease-too-long", "limits.lease");
    b.on(&queue, "reject", json!({"receipts": [leases[0]["receipt"]], "reason": "bad"})).await.expect(200);
    assert_eq!(c.dead(&queue, "").await[0]["death"]["reason"], "bad");

    let mixed = c.settle(&queue, "ack", &leases[..3]).await.problem(410, "lease-expired", "receipts[0]");
    assert_eq!([1, 2].map(|n| mixed["results"][n].clone()), [1, 2].map(|n| json!({"receipt": leases[n]["receipt"]})));
    a.settle(&queue, "ack", &leases[1..3]).await.expect(200);

    b.settle(&queue, "release", &leases[3..]).await.expect(200);
    let again = b.pull_one(&queue, "10m").await;
    let nack = pb::NackRequest {
        queue: queue.clone(),
        receipts: vec![text(&again["receipt"]).into()],
        delay: seconds(0.0),
        ..Default::default()
    };
    c.consumer().await.nack(nack).await.unwrap();
    let last = c.pull_one(&queue, "10m").await;
    assert_eq!((&again["attempt"], &last["attempt"], &last["body"]), (&json!(1), &json!(2), &json!("3")));
    assert!(a.pull(&queue, json!({"ack": [last["receipt"]]})).await.is_empty());
    a.reaches(&queue, [0, 0, 1]).await;
}

#[tokio::test]
async fn a_silent_holder_is_a_503_and_one_that_has_restarted_a_410() {
    let queue = unique("holder");
    let [mut a, b, _c] = replicas(with(&queue, "").set("consume.persist_leases", "false")).await;
    a.fill(&queue, 2).await;
    let leases = [a.pull_one(&queue, "10m").await, a.pull_one(&queue, "10m").await];
    let forged = format!("{}.{}", &text(&leases[0]["receipt"])[..32], a.address);
    b.on(&queue, "ack", json!({"receipts": [forged]})).await.problem(410, "lease-expired", "");

    a.signal(Signal::STOP);
    let silent = b.settle(&queue, "extend", &leases[..1]).await.problem(503, "peer-unavailable", "replica \"a\"");
    assert_eq!(silent["retryable"], true);
    a.kill();
    b.settle(&queue, "ack", &leases).await.problem(503, "peer-unavailable", "replica \"a\"");
    let _a = a.setup.start().await;
    b.settle(&queue, "ack", &leases).await.problem(410, "lease-expired", "");
}

#[tokio::test]
async fn a_key_gives_one_message_whichever_replicas_take_it() {
    let queue = unique("keyed");
    let all = replicas(with(&queue, "")).await;
    let keys = ["abc", "bca", "bac", "cab", "cba", "cab"].map(|order| homed_at(order, ""));
    let mut ids = Vec::new();
    for key in &keys {
        let answers = join_all(all.iter().map(async |replica| keyed(replica, &queue, key).await.expect(201))).await;
        assert!(answers.iter().all(|answer| answer["id"] == answers[0]["id"]), "{answers:?}");
        assert_eq!(answers.iter().filter(|answer| answer["duplicate"] == true).count(), 2);
        ids.push(text(&answers[0]["id"]).to_owned());
    }
    assert_eq!(join_all(all.iter().map(|replica| keys_at(replica))).await, [1, 2, 3]);
    let path = format!("/v1/queues/{queue}/messages");
    all[0].post(&path, &[("Idempotency-Key", &keys[1])], "y").await.problem(422, "idempotency-conflict", "");

    let item = |key: &String| json!({"queue": queue, "body": "x", "idempotency_key": key});
    let messages: Vec<Value> = keys.iter().map(item).chain([json!({"queue": queue, "body": "x"})]).collect();
    let batch = all[1].json("/v1/publish", json!({"messages": messages})).await.expect(201);
    assert_eq!(batch["results"].as_array().unwrap()[..6].iter().map(|it| text(&it["id"])).collect::<Vec<_>>(), ids);

    let message =
        |key| pb::Message { queue: queue.clone(), body: "x".into(), idempotency_key: key, ..Default::default() };
    let request =
        |(sequence, key)| pb::PublishStreamRequest { sequence, message: Some(message(key)), ..Default::default() };
    let requests: Vec<_> = (0..).zip(keys).map(request).collect();
    let outcomes = all[2].publisher().await.publish_stream(stream::iter(requests)).await.unwrap().into_inner();
    let outcomes: BTreeSet<_> = outcomes.map(|it| it.map(|it| (it.sequence, it.id)).unwrap()).collect().await;
    assert_eq!(outcomes, (0..).zip(ids).collect());
    assert_eq!(Amqp::shared().await.count(&queue).await, 7);
}

#[tokio::test]
async fn a_forwarded_message_arrives_whole() {
    let queue = unique("whole");
    let [a, _b, _c] = replicas(with(&queue, "")).await;
    let deep = (0..14).fold(json!([1.5, null, true, "é"]), |inner, _| json!({"in": inner}));
    let (headers, content) = (json!({"Deep": deep}).to_string(), noise(1, 4 << 20));
    let path = format!(
        "/v1/queues/{queue}/messages?message_id=m&correlation_id=c&reply_to=r&type=t&priority=3&ttl=1h&timeout=60s"
    );
    let mut seen = Vec::new();
    for order in ["abc", "bca"] {
        let key = homed_at(order, "");
        let given = [("Idempotency-Key", &*key), ("Consign-Headers", &headers), ("Content-Type", "a/b")];
        a.post(&path, &given, content.clone()).await.expect(201);
        let mut message = a.pull_one(&queue, "10m").await;
        assert_eq!(message["idempotency_key"], key);
        let differs = |name: &str| {
            ["id", "receipt", "idempotency_key", "published_at"].contains(&name) || name.starts_with("lease")
        };
        message.as_object_mut().unwrap().retain(|name, _| !differs(name));
        seen.push(message);
    }
    assert!(seen[0] == seen[1]);
    assert_eq!(seen[1]["headers"]["Deep"], deep);
}

#[tokio::test]
async fn a_fallback_takes_a_key_and_keeps_it_when_its_owner_is_back() {
    let queue = unique("fallback");
    let [mut a, b, c] = replicas(with(&queue, "")).await;
    let (before, during) = (homed_at("abc", ""), homed_at("abc", ""));
    let first = keyed(&c, &queue, &before).await.expect(201);
    a.kill();
    for replica in [&b, &c] {
        sees(replica, "a", "unreachable").await;
    }
    let second = keyed_in_the_end(&c, &queue, &during).await;
    assert_eq!((keys_at(&b).await, &keyed(&b, &queue, &during).await.expect(201)["id"]), (1, &second["id"]));

    let a = a.setup.start().await;
    for replica in [&c, &b, &a] {
        assert_eq!(keyed(replica, &queue, &before).await.expect(201)["id"], first["id"]);
        assert_eq!(keyed(replica, &queue, &during).await.expect(201)["id"], second["id"]);
    }
    assert_eq!(Amqp::shared().await.count(&queue).await, 2);
}

#[tokio::test]
async fn an_owner_that_goes_silent_gives_outcome_unknown_and_in_the_end_a_fallback() {
    let queue = unique("silent");
    let [a, b, _c] = replicas(with(&queue, "alerts.link_after = '1ms'")).await;
    let [warm, sent, later] = [(); 3].map(|()| homed_at("abc", ""));
    keyed(&b, &queue, &warm).await.expect(201);
    a.signal(Signal::STOP);
    assert_eq!(keyed(&b, &queue, &sent).await.problem(502, "outcome-unknown", "replica \"a\"")["retryable"], true);
    assert_eq!(keys_at(&b).await, 0);
    keyed_in_the_end(&b, &queue, &later).await;
    b.logged("peer-down").await;
    assert!(text(&b.get("/metrics").await.json).contains("consign_peer_up{peer=\"a\"} 0"));

    a.signal(Signal::CONT);
    sees(&b, "a", "up").await;
    keyed(&b, &queue, &sent).await.expect(201);
    assert_eq!(keyed(&a, &queue, &later).await.expect(201)["duplicate"], true);
    assert_eq!((keys_at(&a).await, keys_at(&b).await), (2, 1));
}

#[tokio::test]
async fn look_ups_lists_retries_and_cancels_cover_all_and_are_never_a_404_while_one_is_silent() {
    let [a, b, mut c] = replicas(Setup::new().toml("publish.max_attempts = 1")).await;
    let mut ids = Vec::new();
    for replica in [&a, &b, &c, &c, &b, &a] {
        ids.push(parked(replica).await);
    }
    assert_eq!(a.message(&ids[2]).await["body"], "lost");
    let (mut paged, mut cursor) = (Vec::new(), Some(String::new()));
    while let Some(at) = cursor {
        let page = b.get(&format!("/v1/messages?state=parked&max=4&cursor={at}")).await.expect(200);
        paged
            .push(page["messages"].as_array().unwrap().iter().map(|it| text(&it["id"]).to_owned()).collect::<Vec<_>>());
        cursor = page["next"].as_str().map(String::from);
    }
    assert_eq!(paged, [&ids[..4], &ids[4..]]);

    assert_eq!(b.json("/v1/messages/retry", json!({"all": true, "max": 5})).await.expect(200)["count"], 5);
    eventually("all are parked again", async || a.listed("state=parked").await == ids).await;
    assert_eq!(a.json(&format!("/v1/messages/{}/retry", ids[1]), json!({})).await.expect(200)["state"], "pending");
    assert_eq!(
        a.send("DELETE", &format!("/v1/messages/{}", ids[3]), json!({})).await.expect(200)["state"],
        "cancelled"
    );
    assert_eq!(c.listed("state=parked&local=true").await, [&*ids[2]]);
    let absent = "/v1/messages/0193aaaa-0000-7000-8000-000000000000";
    a.get(absent).await.problem(404, "message-not-found", "");

    c.kill();
    a.message(&ids[4]).await;
    for method in ["GET", "DELETE"] {
        a.send(method, absent, json!({})).await.problem(503, "peer-unavailable", "replica \"c\"");
    }
    a.get("/v1/messages?state=parked").await.problem(503, "peer-unavailable", "local=true");
    a.json("/v1/messages/retry", json!({"ids": [ids[0], ids[4]]})).await.problem(
        503,
        "peer-unavailable",
        "2 were retried",
    );
}

#[tokio::test]
async fn a_forwarded_request_keeps_its_callers_identity() {
    let queue = unique("identity");
    let token = |name: &str, rest: &str| format!("[[tokens]]\nname = '{name}'\nsecrets = ['{name}']\n{rest}\n");
    let grants = format!("grants = [{{ queue = '{queue}', allow = ['publish', 'consume', 'manage'] }}]");
    let tokens = token("one", &grants) + &token("two", &grants) + &token("admin", "admin = true");
    let [a, b, _c] = replicas(with(&queue, &format!("publish.max_attempts = 1\n{tokens}"))).await;

    let key = homed_at("abc", "one");
    let first = keyed(&b.holding("one"), &queue, &key).await.expect(201);
    assert_eq!(keyed(&a.holding("one"), &queue, &key).await.expect(201)["id"], first["id"]);
    assert_ne!(keyed(&b.holding("two"), &queue, &key).await.expect(201)["id"], first["id"]);

    let lease = [a.holding("one").pull_one(&queue, "10m").await];
    b.holding("two").settle(&queue, "ack", &lease).await.problem(410, "lease-expired", "");
    b.holding("one").settle(&queue, "ack", &lease).await.expect(200);

    let path = format!("/v1/messages/{}", parked(&a.holding("admin")).await);
    b.holding("one").get(&path).await.problem(403, "forbidden", "\"one\"");
    assert!(b.holding("one").listed("state=parked").await.is_empty());
    b.holding("admin")
        .attempt("DELETE", &path, &[("X-Request-Id", "by-way-of-b")], "".into())
        .await
        .unwrap()
        .expect(200);
    assert!(a.logged("by-way-of-b").await.contains(r#""token":"admin""#));
}

#[tokio::test]
async fn one_without_the_secret_is_told_nothing_and_believed_in_nothing() {
    let queue = unique("stranger");
    let [a, b, c] = replica_setups(with(&queue, ""));
    let (b, c) = (b.set("cluster.secret", "another-long-secret"), c.set("cluster.node", "A"));
    let (a, b, _c) = tokio::join!(a.start(), b.start(), c.start());
    let problems = async || a.get("/v1/status").await.json["peers"].to_string();
    eventually("both are named", async || {
        problems().await.contains("same cluster.secret") && problems().await.contains("same cluster.node")
    })
    .await;
    keyed(&a, &queue, &homed_at("bca", "")).await.expect(201);
    assert_eq!((keys_at(&a).await, keys_at(&b).await), (1, 0));

    // The greeting of one who does not have the secret either.
    let zeros = [0_u8; 32];
    let claim = json!({"node": "b", "boot": 1, "version": "1", "draining": false, "calm": {"secs": 0, "nanos": 0},
        "knows_caller": true, "proof": zeros});
    let (listener, claim) =
        (tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap(), rmp_serde::to_vec_named(&claim).unwrap());
    let lone = with(&queue, "cluster = { node = 'a', secret = 'a-secret-of-the-cluster' }")
        .set("cluster.peers", &listener.local_addr().unwrap().to_string());
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            let claim = bytes::Bytes::from(claim.clone());
            let answer = move |_| {
                std::future::ready(Ok::<_, std::io::Error>(hyper::Response::new(http_body_util::Full::new(
                    claim.clone(),
                ))))
            };
            let server = hyper::server::conn::http2::Builder::new(hyper_util::rt::TokioExecutor::new());
            tokio::spawn(
                server.serve_connection(hyper_util::rt::TokioIo::new(stream), hyper::service::service_fn(answer)),
            );
        }
    });
    let lone = lone.start().await;
    assert!(text(&lone.get("/v1/status").await.json["peers"][0]["problem"]).contains("did not prove"));

    let caller = json!({"token": "", "request_id": "r", "address": {"V4": [[127, 0, 0, 1], 1]}});
    let pass = rmp_serde::to_vec_named(&json!({"proof": zeros, "caller": caller})).unwrap();
    let pass = base64::Engine::encode(&base64::prelude::BASE64_STANDARD, pass);
    for path in ["hello", "call", "publish"] {
        for headers in [&[("consign-peer", &*pass)][..], &[]] {
            a.post(&format!("/peer/v1/{path}"), headers, "").await.problem(401, "unauthenticated", "cluster.secret");
        }
    }
    assert!(!a.log().contains(&a.setup.cluster_secret()));
}

#[tokio::test]
async fn a_request_is_forwarded_at_most_once_and_a_replica_that_is_not_known_is_not_ready() {
    let queue = unique("once");
    let [_, b, c] = replica_setups(with(&queue, ""));
    let (b, c) = tokio::join!(b.start(), c.start());
    // `a` knows only of `b`, by a name in DNS.
    let a = Setup::new().toml(&format!(
        "cluster = {{ node = 'a', secret = '{}', dns = '{}' }}",
        b.setup.cluster_secret(),
        b.address.replace("127.0.0.1", "localhost")
    ));
    let a = a.launch().await;
    a.get("/readyz").await.problem(503, "peer-unavailable", "replica \"b\" does not know of this replica");
    keyed(&a, &queue, &homed_at("cba", "")).await.expect(201);
    assert_eq!([keys_at(&a).await, keys_at(&b).await, keys_at(&c).await], [0, 1, 0]);
}

#[tokio::test]
async fn a_fallback_that_is_silent_is_not_taken_to_lack_the_key() {
    let queue = unique("asked");
    let proxy = Proxy::start().await;
    let [a, b, c] = replica_setups(with(&queue, ""));
    // What `b` accepts does not reach the shared log.
    let b = b.set("brokers.default.urls", &proxy.url());
    let (mut a, b, c) = tokio::join!(a.start(), b.start(), c.start());
    let (known, key) = (homed_at("abc", ""), homed_at("abc", ""));
    keyed(&a, &queue, &known).await.expect(201);
    a.stop().await;
    proxy.cut();
    let (path, headers) =
        (format!("/v1/queues/{queue}/messages"), [("Idempotency-Key", &*key), ("Prefer", "respond-async")]);
    let first = c.post(&path, &headers, "x").await.expect(202);
    let a = a.setup.start().await;

    b.signal(Signal::STOP);
    let (again, known) = tokio::join!(keyed(&a, &queue, &key), keyed(&a, &queue, &known));
    again.problem(503, "peer-unavailable", "replica \"b\"");
    assert_eq!(known.expect(201)["duplicate"], true);
    b.signal(Signal::CONT);
    sees(&a, "b", "up").await;
    assert_eq!(a.post(&path, &headers, "x").await.expect(202)["id"], first["id"]);
}

#[tokio::test]
async fn a_fallback_is_asked_although_the_owner_saw_no_trouble() {
    let queue = unique("unseen");
    let [a, b, c] = replica_setups(with(&queue, "publish.key_window = '12s'"));
    let listen = [(); 2].map(|()| format!("127.0.0.1:{}", free_ports()));
    let [a, b] = [(a, 0), (b, 1)].map(|(it, n)| it.set("listen", &listen[n]).set("cluster.peers", &listen.join(",")));
    let (a, b) = tokio::join!(a.start(), b.start());
    // Once a key has lapsed, so has the unrest of starting.
    keyed(&a, &queue, &homed_at("abc", "")).await.expect(201);
    eventually("the key lapses", async || a.get("/v1/status").await.json["journal"]["keys"] == 0).await;

    // As if its link to `a` were cut.
    let c = c.set("cluster.peers", &b.address).launch().await;
    let key = homed_at("abc", "");
    let first = keyed(&c, &queue, &key).await.expect(201);
    assert_eq!(keyed(&b, &queue, &key).await.expect(201)["id"], first["id"]);
}

#[tokio::test]
async fn dead_letter_scans_from_several_replicas_each_see_everything() {
    let queue = unique("scanned");
    let all = replicas(with(&queue, "")).await;
    all[0].fill(&format!("{queue}.dlq"), 600).await;
    let looks = all.iter().map(async |replica| {
        for _ in 0..3 {
            // On a busy machine a request can wait longer for its turn than the gateway lets it.
            eventually("it has had its turn", async || {
                let answer = replica.get(&format!("/v1/queues/{queue}/dead?max=1000")).await;
                let has_looked = answer.json["code"] != "overloaded";
                assert!(!has_looked || answer.expect(200)["messages"].as_array().unwrap().len() == 600);
                has_looked
            })
            .await;
        }
    });
    join_all(looks).await;
    let redrives = all.iter().map(|replica| replica.on(&queue, "dead/redrive", json!({"all": true, "max": 200})));
    assert!(join_all(redrives).await.into_iter().all(|answer| answer.expect(200)["count"] == 200));
    all[1].reaches(&queue, [600, 0, 0]).await;
}

#[tokio::test]
async fn a_message_that_waits_is_moved_by_another_replica() {
    let setup = Setup::on(&Node::shared().vhost().await).toml("[[queues]]\nname = 'q'");
    let [mut a, b, _c] = replicas(setup).await;
    let published = a.post("/v1/queues/q/messages?delay=1s", &[], "later").await.expect(201);
    a.kill();
    assert_eq!(b.pull_one("q", "1m").await["id"], published["id"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_rolling_restart_fails_no_client_that_retries_with_a_key() {
    let queue = unique("rolling");
    let mut all = replicas(with(&queue, "")).await;
    let doors: Vec<Http> = all.iter().map(|replica| Http::clone(replica)).collect();
    let (path, done, count) =
        (format!("/v1/queues/{queue}/messages"), std::cell::Cell::new(false), std::cell::Cell::new(0));
    let clients = join_all((0..4).map(async |client| {
        let mut ids = BTreeSet::new();
        while !done.get() {
            let (key, mut turn) = (unique("key"), client + ids.len());
            eventually("it is confirmed", async || {
                turn += 1;
                match doors[turn % 3].attempt("POST", &path, &[("Idempotency-Key", &key)], "x".into()).await {
                    Some(answer) if answer.status == 201 => ids.insert(text(&answer.json["id"]).to_owned()),
                    answer => {
                        assert!(answer.as_ref().is_none_or(|it| it.json["retryable"] == true), "{answer:?}");
                        false
                    }
                }
            })
            .await;
            count.set(count.get() + 1);
        }
        ids
    }));
    let restarts = async {
        for replica in &mut all {
            let goal = count.get() + 50;
            eventually("the load advances", async || count.get() >= goal).await;
            replica.stop().await;
            *replica = replica.setup.start().await;
        }
        done.set(true);
    };
    let ids: Vec<String> = tokio::join!(clients, restarts).0.into_iter().flatten().collect();
    let arrived: Vec<String> = Amqp::shared().await.take_all(&queue).await.iter().map(gateway_id).collect();
    assert_eq!((arrived.len(), BTreeSet::from_iter(&arrived)), (ids.len(), BTreeSet::from_iter(&ids)));
}
