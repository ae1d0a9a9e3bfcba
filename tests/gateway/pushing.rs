//! The gateway posts a queue's messages to an endpoint.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::Duration,
};

use base64::{Engine, prelude::BASE64_STANDARD};
use lapin::BasicProperties;
use ring::hmac;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpListener,
    sync::Semaphore,
};

use crate::support::*;

const KEY: &str = "c2VjcmV0LW9mLXRoZS1lbmRwb2ludCEh";

fn endpoint(name: &str, url: &str, more: &str) -> String {
    format!("[[endpoints]]\nname = '{name}'\nurl = '{url}'\nsecrets = ['whsec_{KEY}']\n{more}\n")
}

/// The queue `q` pushes to the endpoint `e`.
async fn setup(url: &str, of_endpoint: &str, of_queue: &str) -> Setup {
    let queue = format!("[[queues]]\nname = 'q'\npush.endpoint = 'e'\nbackoff.initial = '10ms'\n{of_queue}");
    Setup::isolated().await.toml(&endpoint("e", url, of_endpoint)).toml(&queue)
}

async fn status(gateway: &Http) -> Value {
    gateway.get("/v1/queues/q").await.expect(200)["push_status"].clone()
}

async fn is_in_state(gateway: &Http, state: &str) -> Value {
    eventually(&format!("the push is {state}"), async || status(gateway).await["state"] == state).await;
    status(gateway).await
}

fn is_signed_with(posted: &Posted, key: &str) -> bool {
    let signed =
        [format!("{}.{}.", posted.header("webhook-id"), posted.header("webhook-timestamp")).as_bytes(), &posted.body]
            .concat();
    let tag = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &BASE64_STANDARD.decode(key).unwrap()), &signed);
    posted.header("webhook-signature").split(' ').any(|it| it == format!("v1,{}", BASE64_STANDARD.encode(tag)))
}

/// It answers one request for each permit, with its body.
async fn held_sink() -> (Sink, Arc<Semaphore>) {
    let permits = Arc::new(Semaphore::new(0));
    let own = permits.clone();
    let answer = move |posted: Posted| {
        let permits = own.clone();
        async move {
            permits.acquire().await.unwrap().forget();
            response(200, &[], posted.body)
        }
    };
    (Sink::answering(0, answer).await, permits)
}

#[tokio::test]
async fn a_request_has_the_message_and_its_headers_override_nothing() {
    let sink = Sink::start(204).await;
    let url = format!("{}/hooks?k=1", sink.url);
    let gateway = setup(&url, "headers.Authorization = 'Bearer own'", "push.path = '/a/b'").await.start().await;
    let forged = json!({"Host": "x", "Authorization": "x", "webhook-id": "x", "webhook-signature": "x",
        "Content-Length": "1", "Transfer-Encoding": "chunked", "ce-a\r\nb": "x", "ce-note": "a\r\nHost: x", "n": 1});
    let (trace, body) = ("00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01", noise(1, 3000));
    let headers = [
        ("Content-Type", "image/png"),
        ("Content-Encoding", "gzip"),
        ("Consign-Headers", &forged.to_string()),
        ("Consign-Group", "g"),
        ("Idempotency-Key", "k"),
        ("ce-type", "paid"),
        ("traceparent", trace),
    ];
    let id = gateway.post("/v1/queues/q/messages?correlation_id=a%0Ab", &headers, body.clone()).await.expect(201)["id"]
        .clone();
    let posted = sink.gets(1).await.remove(0);
    assert_eq!((&*posted.path, &*posted.body), ("/hooks/a/b?k=1", &*body));
    for (name, value) in headers.into_iter().filter(|(name, _)| *name != "Consign-Headers").chain([
        ("host", &sink.url["http://".len()..]),
        ("authorization", "Bearer own"),
        ("content-length", "3000"),
        ("transfer-encoding", ""),
        ("ce-note", ""),
        ("webhook-id", text(&id)),
        ("consign-attempt", "1"),
        ("consign-queue", "q"),
        ("consign-correlation-id", "a%0Ab"),
    ]) {
        assert_eq!(posted.header(name), value, "{name}");
    }
    assert_eq!(serde_json::from_str::<Value>(posted.header("consign-headers")).unwrap()["n"], 1);
    assert!(is_signed_with(&posted, KEY));
    gateway.reaches("q", [0, 0, 0]).await;
    assert_eq!(is_in_state(&gateway, "running").await["last_answer"]["status"], 204);
    assert_eq!(gateway.metric("pushes_total{endpoint=\"e\",outcome=\"ack\"}").await, Some(1.0));
}

#[tokio::test]
async fn each_failure_spends_attempts_and_gives_its_reason() {
    let sink = Sink::answering(0, async |posted| match &*posted.body {
        b"error" => {
            response(500, &[], format!("no\r\nluck, {} {}", posted.header("authorization"), "x".repeat(9 << 20)))
        }
        b"moved" => response(307, &[("location", "/elsewhere")], ""),
        b"rejected" => response(200, &[("consign-settle", "Reject")], "no such invoice"),
        _ => std::future::pending().await,
    })
    .await;
    let of_endpoint = "timeout = '1s'\nheaders.Authorization = 'Bearer a-long-password'";
    let gateway = setup(&sink.url, of_endpoint, "max_deliveries = 2").await.start().await;
    let amqp = Amqp::to(&gateway.setup.url()).await;
    for body in ["error", "moved", "rejected", "silent"] {
        amqp.publish("q", body.as_bytes(), BasicProperties::default()).await;
    }
    gateway.reaches("q", [0, 0, 4]).await;
    let letters = gateway.dead("q", "").await;
    for (body, attempts, reason) in [
        ("error", 2, "HTTP 500: no luck, Bearer … xxx"),
        ("moved", 2, "HTTP 307"),
        ("rejected", 1, "HTTP 200: no such invoice"),
        ("silent", 2, "no answer within 1s"),
    ] {
        let letter = letters.iter().find(|letter| letter["body"] == body).unwrap();
        assert!(letter.to_string().contains(reason) && letter.to_string().len() < 3000, "{letter}");
        let requests: Vec<_> = sink.posted().into_iter().filter(|it| it.body == body).collect();
        assert_eq!(requests.iter().map(|it| it.header("consign-attempt")).collect::<Vec<_>>(), ["1", "2"][..attempts]);
        assert!(requests.iter().all(|it| it.path == "/" && letter["id"] == it.header("webhook-id")), "{letter}");
    }
}

#[tokio::test]
async fn an_endpoint_that_is_down_costs_no_attempt_and_gets_one_message_first() {
    for kind in ["type = 'classic'", "type = 'quorum'", "ordered = true"] {
        let port = free_ports();
        let setup =
            setup(&format!("http://127.0.0.1:{port}/private-path"), "", &format!("max_deliveries = 1\n{kind}")).await;
        let gateway = setup.set("alerts.link_after", "1s").start().await;
        gateway.fill("q", 30).await;
        let alert = gateway.alert("push-failing").await;
        assert!(alert.contains("Connection refused") && is_in_state(&gateway, "failing").await["concurrency"] == 1);

        let sink = Sink::answering(port, async |_| {
            tokio::time::sleep(Duration::from_millis(50)).await;
            response(200, &[], "")
        })
        .await;
        let posted = sink.gets(30).await;
        gateway.reaches("q", [0, 0, 0]).await;
        assert!(posted[1].at - posted[0].at >= Duration::from_millis(50));
        assert!(posted.iter().all(|it| it.header("consign-attempt") == "1"));
        assert_eq!(sink.bodies().into_iter().collect::<BTreeSet<_>>().len(), 30);
        assert!(!gateway.log().contains("private-path") && !gateway.log().contains(KEY));
    }
}

#[tokio::test]
async fn retry_after_is_honoured_by_all_replicas() {
    let has_asked = Arc::new(AtomicBool::new(false));
    let sink = Sink::answering(0, move |_| {
        let status = if has_asked.swap(true, SeqCst) { 200 } else { 429 };
        async move { response(status, &[("retry-after", "3")], "") }
    })
    .await;
    let [a, b, _c] = replicas(setup(&sink.url, "", "max_deliveries = 1").await).await;
    Amqp::to(&a.setup.url()).await.publish("q", b"first", BasicProperties::default()).await;
    assert_eq!(is_in_state(&b, "failing").await["problem"], "HTTP 429");
    let posted = sink.gets(2).await;
    assert!(posted[1].at - posted[0].at >= Duration::from_secs(3));
    assert_eq!(posted[0].header("webhook-id"), posted[1].header("webhook-id"));
    a.reaches("q", [0, 0, 0]).await;
}

#[tokio::test]
async fn a_message_that_always_gets_503_while_others_succeed_dies() {
    for kind in ["type = 'classic'", "ordered = true"] {
        let sink = Sink::answering(0, async |it| response(if it.body == "bad" { 503 } else { 200 }, &[], "")).await;
        let gateway = setup(&sink.url, "", &format!("max_deliveries = 3\n{kind}")).await.start().await;
        gateway.publish("q", "bad").await;
        eventually("it is a dead letter", async || {
            gateway.publish("q", "good").await;
            gateway.depths("q").await[2] > 0
        })
        .await;
        gateway.reaches("q", [0, 0, 1]).await;
        assert_eq!(bodies(&gateway.dead("q", "").await), ["bad"]);
    }
}

#[tokio::test]
async fn a_slow_endpoint_delays_no_other_and_gets_at_most_max_in_flight() {
    let ((slow, permits), quick) = (held_sink().await, Sink::start(200).await);
    let other = format!("[[queues]]\nname = 'r'\npush.endpoint = 'quick'\n{}", endpoint("quick", &quick.url, ""));
    let gateway =
        setup(&slow.url, "", "max_in_flight = 5").await.toml(&other).set("consume.persist_after", "1ms").start().await;
    gateway.fill("q", 60).await;
    gateway.reaches("q", [59, 1, 0]).await;
    permits.add_permits(20);
    gateway.reaches("q", [35, 5, 0]).await;
    gateway.fill("r", 100).await;
    quick.gets(100).await;
    assert_eq!((slow.posted().len(), gateway.metric("persisted_leases").await), (25, Some(0.0)));
}

#[tokio::test]
async fn groups_keep_their_order_through_failures_and_the_loss_of_the_replica_that_pushes() {
    let sink = Sink::answering(0, async |it| {
        let fails = it.body.ends_with(b"3") && it.header("consign-attempt") == "1";
        response(if fails { 500 } else { 200 }, &[], "")
    })
    .await;
    let mut gateways = replicas(setup(&sink.url, "", "ordered = true\nmax_rate = 40").await).await;
    let messages: Vec<_> =
        (0..90).map(|n| json!({"queue": "q", "group": format!("g{}", n % 3), "body": n.to_string()})).collect();
    gateways[0].json("/v1/publish", json!({"messages": messages})).await.expect(201);
    sink.gets(20).await;
    let owner = ["a", "b", "c"].into_iter().position({
        let status = status(&gateways[0]).await;
        move |node| status["replica"] == node
    });
    gateways[owner.unwrap()].kill();
    eventually("all have come", async || sink.bodies().into_iter().collect::<BTreeSet<_>>().len() == 90).await;
    let mut groups = BTreeMap::<String, Vec<u32>>::new();
    for posted in sink.posted() {
        groups
            .entry(posted.header("consign-group").into())
            .or_default()
            .push(str::from_utf8(&posted.body).unwrap().parse().unwrap());
    }
    for mut numbers in groups.into_values() {
        // A message whose ack went with the replica comes again.
        let mut seen = BTreeSet::new();
        numbers.retain(|number| seen.insert(*number));
        assert!(numbers.is_sorted(), "{numbers:?}");
    }
    gateways[(owner.unwrap() + 1) % 3].reaches("q", [0, 0, 0]).await;
}

#[tokio::test]
async fn a_clean_stop_lets_a_request_finish_and_sends_its_reply() {
    let (sink, permits) = held_sink().await;
    let mut gateway = setup(&sink.url, "", "[[queues]]\nname = 'answers'").await.start().await;
    gateway.post("/v1/queues/q/messages?reply_to=answers", &[], "one").await.expect(201);
    sink.gets(1).await;
    gateway.terminate();
    gateway.logged("shutting down").await;
    permits.add_permits(1);
    assert!(gateway.exited().await.success());
    let amqp = Amqp::to(&gateway.setup.url()).await;
    assert_eq!((amqp.count("q").await, body(&amqp.take("answers", 1).await[0])), (0, "one".into()));
}

#[tokio::test]
async fn an_answer_is_the_reply_to_a_request_within_the_limit_of_a_body() {
    let sink =
        Sink::answering(0, async |it| response(200, &[("content-type", "text/plain")], it.body.repeat(300))).await;
    let gateway = setup(&sink.url, "", "").await.set("limits.body", "1KiB").start().await;
    let answer = gateway.post("/v1/queues/q/request", &[], "ab").await;
    assert_eq!(
        (answer.headers["content-type"].to_str().unwrap(), &answer.json),
        ("text/plain", &json!("ab".repeat(300)))
    );
    gateway.post("/v1/queues/q/messages?reply_to=q", &[], "too long").await.expect(201);
    gateway.reaches("q", [0, 0, 1]).await;
    assert!(gateway.dead("q", "").await[0].to_string().contains("limits.body") && sink.posted().len() == 2);
}

#[tokio::test]
async fn a_success_whose_reply_is_cut_off_is_not_posted_again() {
    answer_half("timeout = '2m'", true).await;
}

#[tokio::test]
async fn a_success_whose_reply_stalls_is_not_posted_again() {
    answer_half("timeout = '10s'", false).await;
}

async fn answer_half(of_endpoint: &str, closes: bool) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let gateway = setup(&format!("http://{}", listener.local_addr().unwrap()), of_endpoint, "").await.start().await;
    gateway.post("/v1/queues/q/messages?reply_to=q", &[], "pay").await.expect(201);
    let (mut stream, _) = listener.accept().await.unwrap();
    let mut request = Vec::new();
    while !request.ends_with(b"pay") {
        assert_ne!(stream.read_buf(&mut request).await.unwrap(), 0);
    }
    stream.write_all(b"HTTP/1.1 200 OK\r\ncontent-length: 9\r\n\r\nhalf").await.unwrap();
    if closes {
        stream.shutdown().await.unwrap();
    }
    gateway.reaches("q", [0, 0, 1]).await;
    let death = gateway.dead("q", "").await.remove(0)["death"].clone();
    assert!(text(&death["reason"]).starts_with("HTTP 200, but") && death["attempts"] == 1, "{death}");
}

#[tokio::test]
async fn text_beyond_ascii_arrives_and_an_echo_of_the_urls_secrets_is_redacted() {
    let sink =
        Sink::answering(0, async |it| response(401, &[], format!("{} abc/def+ghi p@ss", it.header("authorization"))))
            .await;
    let url = format!("{}/?code=abc%2Fdef%2Bghi", sink.url.replace("://", "://bob:p%40ss@"));
    let gateway = setup(&url, "", "max_deliveries = 1").await.start().await;
    let message =
        json!({"queue": "q", "body": "", "group": "Müller", "idempotency_key": "café", "content_type": "a/b; c=é"});
    gateway.json("/v1/publish", json!({"messages": [message]})).await.expect(201);
    gateway.reaches("q", [0, 0, 1]).await;
    assert_eq!(status(&gateway).await["last_answer"]["detail"], "HTTP 401: Basic … … …");
    let headers = sink.posted().remove(0).headers;
    let sent = ["consign-group", "idempotency-key", "content-type"]
        .map(|name| str::from_utf8(headers[name].as_bytes()).unwrap());
    assert_eq!(sent, ["Müller", "café", "a/b; c=é"]);
}

#[tokio::test]
async fn setting_a_push_takes_its_grants_and_a_reply_takes_those_of_the_same_token() {
    let sink = Sink::answering(0, async |it| response(200, &[], it.body)).await;
    let token = |name: &str, on_queue: &str, more: &str| {
        format!(
            "[[tokens]]\nname = '{name}'\nsecrets = '{name}'\ngrants = [{{ queue = 'q*', allow = {on_queue} }}, {more}]\n"
        )
    };
    let may_push = "{ endpoint = 'e*', allow = ['push'] }";
    let tokens = [
        token("no-push", "['manage', 'consume']", ""),
        token("no-consume", "['manage']", may_push),
        token("full", "['manage', 'consume', 'publish']", may_push),
    ];
    let toml = format!(
        "queues = [{{ name = 'q-answers' }}, {{ name = 'private' }}]\n{}{}",
        tokens.concat(),
        endpoint("e", &sink.url, "")
    );
    let gateway = Setup::isolated().await.toml(&toml).start().await;
    let (full, push) = (gateway.holding("full"), json!({"push": {"endpoint": "e"}}));
    gateway.holding("no-push").put("/v1/queues/q", push.clone()).await.problem(403, "forbidden", "push to endpoint");
    gateway.holding("no-consume").put("/v1/queues/q", push.clone()).await.problem(403, "forbidden", "consume from");
    for (push, cause) in [
        (json!({"endpoint": "else"}), "no [[endpoints]] entry"),
        (json!({"endpoint": "http://127.0.0.1:1"}), "an endpoint's name"),
        (json!({"endpoint": "e", "url": "http://127.0.0.1:1"}), "unknown field"),
        (json!({"endpoint": "e", "path": "a/../../b"}), "stay below"),
        (json!({"endpoint": "e", "path": "%2e%2e/b"}), "only letters"),
        (json!({"path": "a"}), "needs push.endpoint"),
    ] {
        full.put("/v1/queues/q", json!({"push": push})).await.problem(400, "invalid-request", cause);
    }
    assert_eq!(
        full.put("/v1/queues/q", push).await.expect(201)["policy"]["push"],
        json!({"endpoint": "e", "path": ""})
    );
    let weak = gateway.holding("no-push");
    weak.patch("/v1/queues/q", json!({"push": {"path": "admin"}})).await.problem(403, "forbidden", "push to endpoint");
    weak.patch("/v1/queues/q", json!({"max_deliveries": 9})).await.expect(200);

    for reply_to in ["q-answers", "private"] {
        full.post(&format!("/v1/queues/q/messages?reply_to={reply_to}"), &[], reply_to).await.expect(201);
    }
    full.reaches("q", [0, 0, 1]).await;
    assert!(full.dead("q", "").await[0].to_string().contains("no grant to publish"));
    assert_eq!(full.pull_one("q-answers", "30s").await["body"], "q-answers");
    assert_eq!(Amqp::to(&gateway.setup.url()).await.count("private").await, 0);
}

#[tokio::test]
async fn pausing_tracking_a_reload_and_a_deletion_all_apply() {
    let (old, new) = (Sink::start(200).await, Sink::start(200).await);
    let gateway = Setup::isolated().await.toml(&endpoint("e", &old.url, "")).start().await;
    let settings = json!({"push": {"endpoint": "e"}, "track": "1m"});
    gateway.put("/v1/queues/q", settings.clone()).await.expect(201);
    gateway.becomes(&gateway.publish("q", "first").await, "consumed").await;

    gateway.on("q", "pause", json!({})).await.expect(200);
    gateway.publish("q", "second").await;
    gateway.reload("");
    assert!(text(&is_in_state(&gateway, "stopped").await["problem"]).contains("no endpoint named"));
    let second_key = "B".repeat(32);
    gateway.reload(&endpoint("e", &new.url, "").replace("secrets = [", &format!("secrets = ['whsec_{second_key}', ")));
    is_in_state(&gateway, "paused").await;
    assert_eq!((gateway.depths("q").await, old.posted().len(), new.posted().len()), ([1, 0, 0], 1, 0));
    gateway.on("q", "resume", json!({})).await.expect(200);
    let posted = new.gets(1).await.remove(0);
    assert!(is_signed_with(&posted, KEY) && is_signed_with(&posted, &second_key));

    gateway.send("DELETE", "/v1/queues/q", json!({})).await.expect(200);
    gateway.put("/v1/queues/q", settings).await.expect(201);
    gateway.becomes(&gateway.publish("q", "third").await, "consumed").await;
    assert_eq!(gateway.patch("/v1/queues/q", json!({"push": null})).await.expect(200)["push_status"], Value::Null);
    gateway.publish("q", "fourth").await;
    assert_eq!(
        (&gateway.pull_one("q", "30s").await["body"], new.bodies()),
        (&json!("fourth"), vec!["second".into(), "third".into()])
    );
}
