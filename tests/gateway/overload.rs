//! Clients that take too much, or too long, cost only themselves.

use std::time::Duration;

use futures_util::{StreamExt, future::join_all, stream};
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use prost::{Message, encoding::bytes::encode};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpSocket, TcpStream},
    time::timeout,
};
use tonic::Code;

use crate::support::*;

/// Sends `bytes` as far as they are taken, and then only listens.
async fn stall(address: &str, bytes: &[u8]) -> TcpStream {
    let mut socket = TcpStream::connect(address).await.unwrap();
    let _ = timeout(PATIENCE, socket.write_all(bytes)).await.expect("the gateway neither reads nor hangs up");
    socket
}

/// What the gateway says before it hangs up.
async fn last_words(mut socket: TcpStream) -> String {
    let mut bytes = Vec::new();
    let _ = timeout(PATIENCE, socket.read_to_end(&mut bytes)).await.expect("the gateway keeps the connection");
    String::from_utf8_lossy(&bytes).into()
}

fn head(path: &str, length: usize) -> Vec<u8> {
    format!("POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n\r\n").into()
}

async fn status(gateway: &Gateway, field: &str) -> u64 {
    gateway.get("/v1/status").await.json[field].as_u64().unwrap_or(u64::MAX)
}

#[tokio::test(flavor = "multi_thread")]
async fn in_512_mib_hostile_clients_are_refused_or_timed_out_while_a_healthy_one_is_served() {
    let Rlimit { maximum, .. } = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).unwrap();
    let queue = unique("siege");
    let setup = Setup::new().toml(&format!("[[queues]]\nname = '{queue}'")).set("log.level", "info");
    let gateway = setup.set("limits.silence", "5s").set("limits.transfer", "8s").start().await;
    let path = format!("/v1/queues/{queue}/messages");

    // Together these would be 600 MB.
    let uploads = async {
        let bytes = [head(&path, 4 << 20), vec![b'x'; 300_000]].concat();
        let sockets: Vec<_> =
            stream::iter(0..2000).map(|_| stall(&gateway.address, &bytes)).buffer_unordered(50).collect().await;
        let said = join_all(sockets.into_iter().map(last_words)).await;
        assert!(!said.iter().any(|it| it.starts_with("HTTP/1.1 2")));
        for kind in ["request-timeout", "limits.request_memory"] {
            assert!(said.iter().any(|it| it.contains(kind)), "no upload got {kind}");
        }
    };
    let large = async {
        let announced = last_words(stall(&gateway.address, &head(&path, 1 << 30)).await).await;
        assert!(announced.contains("limits.body"), "{announced}");
        let chunked =
            format!("POST {path} HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\n40000000\r\n");
        let (mut socket, mebibyte, mut sent) = (stall(&gateway.address, chunked.as_bytes()).await, vec![0; 1 << 20], 0);
        while socket.write_all(&mebibyte).await.is_ok() {
            sent += 1;
            assert!(sent < 1024, "it took a whole GiB");
        }
    };
    let nested = async {
        let deep = "[".repeat(6000) + &"]".repeat(6000);
        for field in [format!(r#""json": {deep}"#), format!(r#""body": "", "headers": {{"a": {deep}}}"#)] {
            let answer =
                gateway.post("/v1/publish", &[], format!(r#"{{"messages": [{{"queue": "{queue}", {field}}}]}}"#)).await;
            assert!(matches!(answer.status, 400 | 413), "{answer:?}");
        }
    };
    let deaf = async {
        // Each of these is refused, and its outcome never read.
        let requests = stream::repeat(pb::PublishStreamRequest::default()).take(5_000_000);
        let mut outcomes = gateway.publisher().await.publish_stream(requests).await.unwrap().into_inner();
        eventually("nothing is in progress but the status and the healthy client", async || {
            status(&gateway, "streams").await <= 1
        })
        .await;
        while outcomes.next().await.expect("the stream was not cut").is_ok() {}
    };
    let healthy = async {
        loop {
            gateway.publish(&queue, "healthy").await;
            gateway.settle(&queue, "ack", &[gateway.pull_one(&queue, "1m").await]).await.expect(200);
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    };
    tokio::select! { _ = async { tokio::join!(uploads, large, nested, deaf) } => {}, () = healthy => {} }
    gateway.publish(&queue, noise(0, 4 << 20)).await;
    let peak = gateway.peak_memory();
    println!("peak memory: {} MiB", peak >> 20);
    assert!(peak < 512 << 20);
}

#[tokio::test]
async fn requests_that_would_grow_vast_when_decoded_are_refused_first() {
    let gateway = Setup::on(&Proxy::dead_url().await).launch().await;
    let many = |item: &str| vec![item; 1_000_000].join(",");
    for (path, body, names) in [
        ("publish", format!(r#"{{"messages": [{}]}}"#, many("{}")), "1000000 items"),
        (
            "publish",
            format!(r#"{{"messages": [{{"queue": "q", "body": "", "headers": {{"a": [{}]}}}}]}}"#, many("0")),
            "limits.headers",
        ),
        ("queues/q/ack", format!(r#"{{"receipts": [{}]}}"#, many("\"\"")), "publishes nothing"),
    ] {
        gateway.post(&format!("/v1/{path}"), &[], body).await.problem(413, "too-large", names);
    }
    let wrap = |tag, inner: Vec<u8>| {
        let mut bytes = Vec::new();
        encode(tag, &inner, &mut bytes);
        bytes
    };
    let empty_items = wrap(1, Vec::new()).repeat(4_000_000);
    for request in [empty_items.clone(), wrap(1, wrap(7, wrap(2, wrap(8, empty_items))))] {
        assert_eq!(gateway.rpc("/consign.v1.PublishService/PublishBatch", &request).await, Code::InvalidArgument);
    }
    assert!(gateway.peak_memory() < 150 << 20);
}

#[tokio::test]
async fn slow_headers_slow_bodies_idle_connections_and_unread_answers_are_timed_out() {
    let queue = unique("slow");
    let setup = Setup::new()
        .toml(&format!("limits = {{ silence = '1s', transfer = '3s', idle = '2s' }}\n[[queues]]\nname = '{queue}'"));
    let gateway = setup.start().await;
    let (address, path) = (gateway.address.as_str(), format!("/v1/queues/{queue}/messages"));
    let healthz = "GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n";
    let silent = ["", "GET /healthz HT", healthz, "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"]
        .map(async |sent| last_words(stall(address, sent.as_bytes()).await).await);
    let dripping = async |start: Vec<u8>| {
        let (mut socket, mut answer) = (stall(address, &start).await, vec![0; 4096]);
        for _ in 0..300 {
            match timeout(Duration::from_millis(200), socket.read(&mut answer)).await {
                Ok(count) => return String::from_utf8_lossy(&answer[..count.unwrap_or(0)]).into_owned(),
                Err(_) => drop(socket.write_all(b"x").await),
            }
        }
        panic!("it drips for ever");
    };
    let half_a_message = async {
        let header = [("content-type", "application/grpc")];
        let body = stream::iter([framed(&[0; 9])[..7].to_vec()]).chain(stream::pending());
        gateway.http2("/consign.v1.PublishService/Publish", &header, body).await.headers()["grpc-message"].clone()
    };
    let (_, headers, body, grpc) = tokio::join!(
        join_all(silent),
        dripping(b"GET / HTTP/1.1\r\nA: ".into()),
        dripping(head(&path, 999)),
        half_a_message
    );
    assert!(headers.is_empty() && body.starts_with("HTTP/1.1 408"), "{headers} {body}");
    assert!(grpc.to_str().unwrap().contains("limits.silence"));

    // A long poll is none of these.
    assert!(gateway.pull(&queue, json!({"wait": "4s"})).await.is_empty());

    for seed in 0..3 {
        gateway.publish(&queue, noise(seed, 4 << 20)).await;
    }
    let socket = TcpSocket::new_v4().unwrap();
    socket.set_recv_buffer_size(4096).unwrap();
    let mut socket = socket.connect(address.parse().unwrap()).await.unwrap();
    socket.write_all(&[head(&format!("/v1/queues/{queue}/pull"), 9), br#"{"max":3}"#.into()].concat()).await.unwrap();
    gateway.logged("an answer was not read").await;
    eventually("its memory is back", async || status(&gateway, "request_bytes").await == 0).await;
}

#[tokio::test]
async fn past_the_limits_on_connections_and_streams_callers_are_told_to_come_back() {
    let queue = unique("shed");
    let setup = Setup::new().toml(&format!("[[queues]]\nname = '{queue}'"));
    let gateway = setup.clone().set("limits.connections", "3").start().await;
    let held =
        [stall(&gateway.address, b"G").await, stall(&gateway.address, b"G").await, stall(&gateway.address, b"G").await];
    let newcomer = || Http::new(&gateway.address);
    newcomer().get("/v1/status").await.problem(503, "overloaded", "limits.connections");
    newcomer().get("/healthz").await.expect(200);
    drop(held);
    eventually("there is room", async || newcomer().get("/v1/status").await.status == 200).await;

    let gateway = setup.in_new_folder().set("limits.streams", "1").start().await;
    let subscribe = pb::SubscribeRequest { queue: queue.clone(), ..Default::default() };
    let stream = gateway.consumer().await.subscribe(subscribe.clone()).await.unwrap();
    gateway.get("/v1/queues").await.problem(503, "overloaded", "limits.streams");
    gateway.on(&queue, "ack", json!({"receipts": ["0".repeat(32)]})).await.expect(410);
    gateway.get("/v1/status").await.expect(200);
    assert_eq!(gateway.rpc("/grpc.health.v1.Health/Check", &[]).await, Code::Ok);
    assert_eq!(
        gateway.rpc("/consign.v1.ConsumeService/Subscribe", &subscribe.encode_to_vec()).await,
        Code::Unavailable
    );
    gateway.get("/readyz").await.expect(200);
    drop(stream);
    eventually("there is room", async || gateway.get("/v1/queues").await.status == 200).await;
}

#[tokio::test]
async fn what_an_unfinished_call_holds_is_counted_and_a_stranger_holds_nothing_for_long() {
    let toml = "limits.silence = '3s'\ntokens = [{ name = 'a', secrets = 'a', admin = true }]";
    let gateway = Setup::on(&Proxy::dead_url().await).toml(toml).launch().await;
    let (admin, padding) = (gateway.holding("a"), "x".repeat(100_000));
    let unfinished = async |http: &Http, path: &str, padding: &str, messages: usize| {
        let message = framed(&pb::GetQueueRequest { queue: "q".repeat(100_000), ..Default::default() }.encode_to_vec());
        let body = stream::iter(vec![message; messages]).chain(stream::pending());
        let answer = http.http2(path, &[("content-type", "application/grpc"), ("padding", padding)], body).await;
        answer.headers()["grpc-message"].to_str().unwrap().to_owned()
    };
    let counted = eventually("its message and its headers count", async || {
        admin.get("/v1/status").await.expect(200)["request_bytes"].as_u64() > Some(190_000)
    });
    let path = "/consign.v1.AdminService/GetQueue";
    assert!(tokio::join!(unfinished(&admin, path, &padding, 1), counted).0.contains("request-timeout"));
    assert!(unfinished(&admin, path, "", 2).await.contains("one%20message"));
    assert!(unfinished(&gateway, "/grpc.health.v1.Health/Check", "", 1).await.contains("too-large"));

    assert_eq!(gateway.post("/v1/publish", &[("padding", &padding)], "").await.headers["connection"], "close");
    assert!(last_words(stall(&gateway.address, &head("/v1/publish", 0)).await).await.starts_with("HTTP/1.1 401"));
}

#[tokio::test]
async fn one_tenant_cannot_starve_another() {
    let token = |name, more| {
        format!(
            "{{ name = '{name}', secrets = '{name}', grants = [{{ queue = '*', broker = '*', allow = ['publish', 'consume'] }}]{more} }}"
        )
    };
    let tokens = [token("greedy", ""), token("modest", ""), token("hasty", ", rate = 0.01")].join(", ");
    let tokens = &format!("limits = {{ keys = 4, leases = 4 }}\njournal.max_size = '100KiB'\ntokens = [{tokens}]");
    let queue = unique("tenants");
    let setup = Setup::new().toml(tokens).toml(&format!("[[queues]]\nname = '{queue}'"));
    let gateway = setup.set("brokers.away.urls", &Proxy::dead_url().await).start().await;
    let [greedy, modest, hasty] = ["greedy", "modest", "hasty"].map(|token| gateway.holding(token));
    let path = format!("/v1/queues/{queue}/messages");
    let keyed = async |http: &Http, key| http.post(&path, &[("Idempotency-Key", key)], "x").await;

    let first = keyed(&hasty, "a").await.expect(201);
    let refused = keyed(&hasty, "b").await;
    assert!(refused.headers["retry-after"].to_str().unwrap().parse::<u32>().unwrap() > 10);
    refused.problem(429, "rate-limited", "hasty");
    hasty.on(&queue, "pull", json!({})).await.expect(429);
    assert_eq!(keyed(&hasty, "a").await.expect(201)["id"], first["id"]);

    for key in ["a", "b"] {
        keyed(&greedy, key).await.expect(201);
    }
    keyed(&greedy, "c").await.problem(503, "overloaded", "share, 0.5, of limits.keys");
    keyed(&modest, "c").await.expect(201);
    gateway.logged(r#"limits.keys, the share of token \"greedy"#).await;

    assert_eq!(greedy.pull(&queue, json!({"max": 10})).await.len(), 2);
    greedy.on(&queue, "pull", json!({})).await.problem(429, "too-many-leases", "share");
    assert_eq!(modest.pull(&queue, json!({"max": 10})).await.len(), 2);

    let backlog = async |http: &Http| {
        http.post(&format!("{path}?broker=away"), &[("Prefer", "respond-async")], noise(0, 30_000)).await
    };
    backlog(&greedy).await.expect(202);
    backlog(&greedy).await.problem(503, "journal-full", "share, 0.5, of journal.max_size");
    backlog(&modest).await.expect(202);
}

#[tokio::test]
async fn at_the_limit_on_streams_only_settling_and_monitoring_go_on() {
    let queue = unique("reserve");
    let gateway = Setup::new().toml(&format!("[[queues]]\nname = '{queue}'")).set("limits.streams", "1").start().await;
    let subscribe = pb::SubscribeRequest { queue: queue.clone(), ..Default::default() };
    let _stream = gateway.consumer().await.subscribe(subscribe).await.unwrap();
    for method in ["Ack", "Extend", "Nack", "Release", "Reject"] {
        gateway.on(&queue, &method.to_lowercase(), json!({"receipts": ["0".repeat(32)]})).await.expect(410);
        // The request is empty, so this code shows that it was admitted.
        assert_eq!(gateway.rpc(&format!("/consign.v1.ConsumeService/{method}"), &[]).await, Code::InvalidArgument);
    }
    assert_eq!(gateway.rpc("/consign.v1.AdminService/GetStatus", &[]).await, Code::Ok);
    gateway.on(&queue, "pull", json!({})).await.problem(503, "overloaded", "limits.streams");
    for method in ["ConsumeService/Pull", "PublishService/Publish", "AdminService/ListQueues"] {
        assert_eq!(gateway.rpc(&format!("/consign.v1.{method}"), &[]).await, Code::Unavailable, "{method}");
    }
}

#[tokio::test]
async fn a_burst_of_quick_requests_on_one_connection_does_not_hold_its_streams_all_at_once() {
    let setup = Setup::on(&Proxy::dead_url().await).set("limits.streams", "16").variable("TOKIO_WORKER_THREADS", "1");
    let gateway = setup.launch().await;
    let client = Client::builder(TokioExecutor::new()).http2_only(true).build_http::<String>();
    let get =
        async || client.get(format!("http://{}/console/", gateway.address).parse().unwrap()).await.unwrap().status();
    assert_eq!(get().await, 307);
    assert_eq!(futures_util::future::join_all((0..100).map(|_| get())).await, [307; 100]);
}
