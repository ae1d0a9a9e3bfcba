//! A caller gets the reply to its own request, or is told what became of that.

use futures_util::{StreamExt, future::join_all};
use lapin::{
    BasicProperties,
    options::{BasicConsumeOptions, QueueDeclareOptions},
};
use tokio::task::JoinHandle;

use crate::support::*;

const QUEUE: &str = "[[queues]]\nname = 'rpc'\n";
const DIRECT: &str = "amq.rabbitmq.reply-to";
const DROPPED: &str = "dropped_replies_total{broker=\"default\"}";

/// The request goes on in the background.
fn call(gateway: &Http, query: &str, body: impl Into<String>) -> JoinHandle<Answer> {
    let (gateway, path, body) = (gateway.clone(), format!("/v1/queues/rpc/request?{query}"), body.into());
    tokio::spawn(async move { gateway.post(&path, &[], body).await })
}

async fn reply(gateway: &Http, request: &Value, body: &str) -> Answer {
    gateway.on("rpc", "reply", json!({"receipt": request["receipt"], "body": body})).await
}

/// Answers the next request with its body in capitals. Returns the reply's state.
async fn serve_one(gateway: &Http) -> Value {
    let request = gateway.pull_one("rpc", "5m").await;
    reply(gateway, &request, &text(&request["body"]).to_uppercase()).await.expect(200)["state"].take()
}

fn replying_to(address: &str) -> BasicProperties {
    BasicProperties::default().with_reply_to(address.into()).with_correlation_id("c-1".into())
}

async fn shows(gateway: &Http, series: &str, value: f64) {
    eventually(&format!("{series} is {value}"), async || gateway.metric(series).await == Some(value)).await;
}

#[tokio::test]
async fn a_reply_comes_back_with_its_body_and_properties_and_acks_its_request() {
    let (gateway, _amqp) = isolated(QUEUE).await;
    let calling = call(&gateway, "timeout=60s&correlation_id=mine+1&app_id=shop", "ping");
    let request = gateway.pull_one("rpc", "5m").await;
    assert_eq!(json!([request["body"], request["app_id"]]), json!(["ping", "shop"]));
    let answer =
        json!({"receipt": request["receipt"], "json": [1], "type": "é", "headers": {"n": 7, "t": "é\r\nx: y"}});
    assert_eq!(gateway.on("rpc", "reply", answer.clone()).await.expect(200)["state"], "confirmed");
    let Answer { status, headers, json } = calling.await.unwrap();
    assert_eq!((status, json), (200, json!([1])));
    assert_eq!([&headers["consign-correlation-id"], &headers["consign-type"]], ["mine%201", "%C3%A9"]);
    assert_eq!(serde_json::from_slice::<Value>(headers["consign-headers"].as_bytes()).unwrap(), answer["headers"]);
    gateway.reaches("rpc", [0, 0, 0]).await;
    assert_eq!(gateway.on("rpc", "reply", answer).await.expect(200)["state"], "repeated");
    shows(&gateway, DROPPED, 1.0).await;
    assert_eq!(gateway.leftovers().await, 0);
}

#[tokio::test]
async fn grpc_calls_and_replies_with_any_bytes() {
    let (gateway, _amqp) = isolated(&routed("rpc")).await;
    let message = pb::Message {
        exchange: "rpc".into(),
        routing_key: "routed".into(),
        body: vec![0xff, 0].into(),
        ..Default::default()
    };
    let request = pb::RequestRequest { message: Some(message), timeout: seconds(60.0), ..Default::default() };
    let (mut caller, body) = (gateway.publisher().await, bytes::Bytes::from(noise(1, 3 << 20)));
    let serve = async {
        let receipt = text(&gateway.pull_one("rpc", "5m").await["receipt"]).into();
        let reply = pb::ReplyRequest { queue: "rpc".into(), receipt, body: body.clone(), ..Default::default() };
        assert_eq!(gateway.consumer().await.reply(reply).await.unwrap().into_inner().state, "confirmed");
    };
    let answer = tokio::join!(caller.request(request.clone()), serve).0.unwrap().into_inner();
    assert!(answer.reply.unwrap().body == body);
    let hurried = pb::RequestRequest { timeout: seconds(0.5), ..request };
    failure(caller.request(hurried).await, tonic::Code::DeadlineExceeded, "reply-timeout");
}

#[tokio::test]
async fn callers_with_one_correlation_id_each_get_their_own_reply_through_one_queue() {
    let (gateway, _amqp) = isolated(QUEUE).await;
    let first = call(&gateway, "timeout=60s", "first");
    let held = gateway.pull_one("rpc", "5m").await;
    let query = format!("timeout=60s&correlation_id={}", text(&held["correlation_id"]));
    let calls: Vec<_> = (0..50).map(|n| call(&gateway, &query, format!("n{n}"))).collect();
    gateway.reaches("rpc", [50, 1, 0]).await;
    assert_eq!(queues_in_broker(&gateway, "consign.reply.").await, [text(&held["reply_to"])]);
    for _ in 0..50 {
        serve_one(&gateway).await;
    }
    for (n, answer) in join_all(calls).await.into_iter().enumerate() {
        assert_eq!(answer.unwrap().expect(200), format!("N{n}"));
    }
    reply(&gateway, &held, "own").await.expect(200);
    assert_eq!(first.await.unwrap().expect(200), "own");
}

#[tokio::test]
async fn an_amqp_server_answers_and_its_second_reply_is_dropped() {
    let (gateway, amqp) = isolated(QUEUE).await;
    let calling = call(&gateway, "timeout=60s", "ping");
    let request = amqp.take("rpc", 1).await.remove(0).properties;
    assert!(request.expiration().is_some());
    let properties = BasicProperties::default().with_correlation_id(request.correlation_id().clone().unwrap());
    for body in ["one", "two"] {
        amqp.publish(request.reply_to().as_ref().unwrap().as_str(), body.as_bytes(), properties.clone()).await;
    }
    assert_eq!(calling.await.unwrap().expect(200), "one");
    shows(&gateway, DROPPED, 1.0).await;
}

#[tokio::test]
async fn an_amqp_caller_gets_its_reply_at_any_kind_of_address() {
    let (gateway, amqp) = isolated(QUEUE).await;
    let exclusive = QueueDeclareOptions { exclusive: true, ..Default::default() };
    let server_named = amqp.channel.queue_declare("".into(), exclusive, table(&[])).await.unwrap();
    amqp.declare("answers", "classic", &[]).await;
    for (address, state) in [(DIRECT, "sent"), (server_named.name().as_str(), "confirmed"), ("answers", "confirmed")] {
        let options = BasicConsumeOptions { no_ack: true, ..Default::default() };
        let mut replies = amqp.channel.basic_consume(address.into(), "".into(), options, table(&[])).await.unwrap();
        amqp.publish("rpc", b"ping", replying_to(address)).await;
        assert_eq!(serve_one(&gateway).await, state, "{address}");
        let answer = tokio::time::timeout(PATIENCE, replies.next()).await.unwrap().unwrap().unwrap();
        assert_eq!((&*body(&answer), answer.properties.correlation_id()), ("PING", &Some("c-1".into())));
    }
}

#[tokio::test]
async fn a_reply_to_an_address_that_is_gone_or_made_up_acks_and_breaks_nothing() {
    let (gateway, amqp) = isolated(QUEUE).await;
    // The last is well formed, and names a node that is not running. Only some brokers show that these reach nobody.
    for rest in [".", ".x", ".!!.y", ".g1h2AA==.AAAA", ".g1h2AAdyZXBseUAxAAAAAQAAAAAAAAAB.AAAA"] {
        amqp.publish("rpc", b"x", replying_to(&format!("{DIRECT}{rest}"))).await;
        assert!(matches!(text(&serve_one(&gateway).await), "sent" | "dropped"), "{rest}");
    }
    for address in ["amq.gen-gone", "consign.reply.gone", "gone"] {
        amqp.publish("rpc", b"x", replying_to(address)).await;
        assert_eq!(serve_one(&gateway).await, "dropped", "{address}");
    }
    gateway.reaches("rpc", [0, 0, 0]).await;
    assert!(!gateway.log().contains("link is down"), "{}", gateway.log());

    for address in ["consign.catalog", "consign.due"] {
        amqp.publish("rpc", b"x", replying_to(address)).await;
        reply(&gateway, &gateway.pull_one("rpc", "5m").await, "x").await.problem(403, "forbidden", "reply_to");
    }
    gateway.publish("rpc", "x").await;
    reply(&gateway, &gateway.pull_one("rpc", "5m").await, "x").await.problem(400, "invalid-request", "no reply_to");
    assert_eq!(gateway.depths("rpc").await, [0, 3, 0]);
}

#[tokio::test]
async fn a_reply_to_an_ordinary_queue_takes_the_right_to_publish_there() {
    let tokens = "[[tokens]]\nname = 'admin'\nsecrets = ['admin']\nadmin = true\n\
                  [[tokens]]\nname = 'server'\nsecrets = ['server']\ngrants = [{ queue = 'rpc', allow = ['consume'] }]";
    let (gateway, amqp) = isolated(&format!("{QUEUE}[[queues]]\nname = 'payouts'\n{tokens}")).await;
    let (admin, server) = (gateway.holding("admin"), gateway.holding("server"));
    let calling = call(&admin, "timeout=60s", "ping");
    serve_one(&server).await;
    assert_eq!(calling.await.unwrap().expect(200), "PING");
    amqp.publish("rpc", b"x", replying_to("payouts")).await;
    reply(&server, &server.pull_one("rpc", "5m").await, "x").await.problem(403, "forbidden", "payouts");
    assert_eq!([admin.depths("rpc").await, admin.depths("payouts").await], [[0, 1, 0], [0, 0, 0]]);
}

#[tokio::test]
async fn a_request_that_cannot_be_delivered_fails_at_once() {
    let (gateway, _amqp) = isolated(&format!("{}[[exchanges]]\nname = 'news'\nbroadcast = true", routed("rpc"))).await;
    for (path, status, code, names) in [
        ("queues/nope/request?", 404, "queue-not-found", "nope"),
        ("exchanges/rpc/request?routing_key=nope&", 422, "unroutable", "rpc"),
        ("exchanges/news/request?", 422, "unroutable", "news"),
        ("queues/rpc/request?delay=1s&", 400, "invalid-request", "delay"),
        ("queues/rpc/request?reply_to=x&", 400, "invalid-request", "reply_to"),
        (&format!("queues/rpc/request?correlation_id={}&", "x".repeat(223)), 400, "invalid-request", "222"),
    ] {
        gateway.post(&format!("/v1/{path}timeout=60s"), &[], "x").await.problem(status, code, names);
    }
    let keyed = async || gateway.post("/v1/queues/rpc/request?timeout=300ms", &[("Idempotency-Key", "k")], "x").await;
    keyed().await.problem(504, "reply-timeout", "may have handled it");
    keyed().await.problem(409, "request-repeated", "not sent again");
}

#[tokio::test]
async fn a_request_that_expires_leaves_no_dead_letter_wherever_it_waits() {
    for settings in ["", "ordered = true", "type = 'classic'", "dead_letter_queue = 'failed'", "track = '1s'"] {
        let (gateway, amqp) = isolated(&format!("{QUEUE}backoff.initial = '1h'\nbackoff.max = '1h'\n{settings}")).await;
        let calls = ["nacked", "leased", "ready"].map(|body| call(&gateway, "timeout=2s", body));
        gateway.settle("rpc", "nack", &[gateway.pull_one("rpc", "5m").await]).await.expect(200);
        gateway.pull_one("rpc", "3s").await;
        for answer in join_all(calls).await {
            answer.unwrap().problem(504, "reply-timeout", "no reply came");
        }
        // The broker counts a request's time from its arrival there.
        eventually("the broker has expired the last one", async || amqp.count("rpc").await == 0).await;
        gateway.publish("rpc", "real").await;
        let real = gateway.pull_one("rpc", "5m").await;
        assert_eq!(real["body"], "real", "{settings}");
        gateway.settle("rpc", "reject", &[real]).await.expect(200);
        let in_broker = async || {
            amqp.count("rpc.dlq").await + if settings.contains("failed") { amqp.count("failed").await } else { 0 }
        };
        gateway.reaches("rpc", [0, 0, 1]).await;
        eventually("the broker has only the real letter", async || in_broker().await == 1).await;
        assert_eq!(bodies(&gateway.dead("rpc", "").await), ["real"], "{settings}");
        assert_eq!(gateway.get("/v1/queues/rpc").await.expect(200)["retrying"], 0, "{settings}");
        assert_eq!(gateway.leftovers().await, 0, "{settings}");
    }
}

#[tokio::test]
async fn a_request_that_expires_behind_an_unknown_binding_leaves_no_dead_letter() {
    let (gateway, amqp) = isolated(QUEUE).await;
    amqp.bind("amq.direct", "rpc", "").await;
    gateway.post("/v1/exchanges/amq.direct/request?timeout=1s", &[], "x").await.problem(504, "reply-timeout", "");
    gateway.post("/v1/queues/rpc/messages?ttl=100ms", &[], "real").await.expect(201);
    let is_alone = async || {
        amqp.count("rpc").await == 0
            && gateway.metric("queue_dead_messages{broker=\"default\",queue=\"rpc\"}").await == Some(1.0)
    };
    eventually("only the real letter is counted", is_alone).await;
    amqp.counts("rpc.dlq", 1).await;
}

#[tokio::test]
async fn a_request_that_a_server_passes_on_is_tracked() {
    let (gateway, _amqp) = isolated(&format!("{QUEUE}track = '1h'")).await;
    let id = gateway.post("/v1/queues/rpc/messages?reply_to=consign.reply.x", &[], "x").await.expect(201)["id"].take();
    gateway.settle("rpc", "ack", &[gateway.pull_one("rpc", "5m").await]).await.expect(200);
    gateway.becomes(text(&id), "consumed").await;
}

#[tokio::test]
async fn a_request_is_refused_at_once_if_the_broker_allows_no_reply_queue() {
    let (gateway, _amqp) = isolated(QUEUE).await;
    Node::shared().ctl(&["set_vhost_limits", "-p", vhost_of(&gateway.setup.url()), r#"{"max-queues": 1}"#]).await;
    call(&gateway, "timeout=60s", "x").await.unwrap().problem(503, "broker-refused", "reply queue");
}

#[tokio::test]
async fn a_caller_that_hangs_up_leaves_nothing_and_its_late_reply_is_counted() {
    let (mut gateway, amqp) = isolated(QUEUE).await;
    let waiting = "waiting_requests";
    let calling = call(&gateway, "timeout=60s", "ping");
    let request = gateway.pull_one("rpc", "5m").await;
    shows(&gateway, waiting, 1.0).await;
    calling.abort();
    shows(&gateway, waiting, 0.0).await;
    reply(&gateway, &request, "late").await.expect(200);
    shows(&gateway, DROPPED, 1.0).await;
    gateway.kill();
    eventually("the reply queue is gone", async || !amqp.has_queue(text(&request["reply_to"])).await).await;
}

#[tokio::test]
async fn in_an_outage_a_request_is_never_delivered_and_one_that_waits_rides_it_out() {
    let (proxy, gateway, queue) = offline_gateway(|setup| setup).await;
    let amqp = Amqp::shared().await;
    let path = |timeout: &str| format!("/v1/queues/{queue}/request?timeout={timeout}");
    gateway.post(&path("300ms"), &[], "never").await.problem(422, "message-expired", "never delivered");
    proxy.open();
    gateway.connected().await;
    let serve = async {
        let request = amqp.take(&queue, 1).await.remove(0);
        assert_eq!(body(&request), "ping");
        let address = request.properties.reply_to().as_ref().unwrap().as_str();
        proxy.cut();
        eventually("the reply queue is gone", async || !amqp.has_queue(address).await).await;
        proxy.open();
        gateway.connected().await;
        // A request is sent only once the reply queue is being read.
        gateway.post(&path("60s").replace(&queue, "missing"), &[], "x").await.problem(404, "queue-not-found", "");
        let id = request.properties.correlation_id().clone().unwrap();
        amqp.publish(address, b"pong", BasicProperties::default().with_correlation_id(id)).await;
    };
    let patient = path("60s");
    assert_eq!(tokio::join!(gateway.post(&patient, &[], "ping"), serve).0.expect(200), "pong");
}

#[tokio::test]
async fn requests_go_on_after_an_operator_deletes_the_reply_queue() {
    let (gateway, amqp) = isolated(QUEUE).await;
    let calling = call(&gateway, "timeout=60s", "ping");
    let request = gateway.pull_one("rpc", "5m").await;
    amqp.delete(text(&request["reply_to"])).await;
    gateway.logged("the reply queue was lost").await;
    let second = call(&gateway, "timeout=60s", "second");
    serve_one(&gateway).await;
    reply(&gateway, &request, "pong").await.expect(200);
    assert_eq!([calling.await.unwrap().expect(200), second.await.unwrap().expect(200)], ["pong", "SECOND"]);
}

#[tokio::test]
async fn a_reply_goes_through_any_replica_also_when_the_holder_of_its_persisted_lease_is_gone() {
    let queues = format!("{QUEUE}[[queues]]\nname = 'ordered'\nordered = true");
    let [a, mut b, c] = replicas(Setup::isolated().await.toml(&queues)).await;
    sees(&c, "b", "up").await;
    let serve = async {
        let request = b.pull_one("ordered", "5m").await;
        c.on("ordered", "reply", json!({"receipt": request["receipt"], "body": "in order"})).await.expect(200);
    };
    let calling = a.post("/v1/queues/ordered/request?timeout=60s&group=g", &[], "x");
    assert_eq!(tokio::join!(calling, serve).0.expect(200), "in order");

    let calling = call(&a, "timeout=60s", "ping");
    let request = b.pull_one("rpc", "5m").await;
    shows(&b, "persisted_leases", 1.0).await;
    b.stop().await;
    assert_eq!(reply(&c, &request, "pong").await.expect(200)["state"], "confirmed");
    assert_eq!(calling.await.unwrap().expect(200), "pong");
    a.reaches("rpc", [0, 0, 0]).await;
}

#[tokio::test]
async fn a_stop_waits_for_the_replies_that_are_due() {
    let (mut gateway, amqp) = isolated(QUEUE).await;
    let calling = call(&gateway, "timeout=60s", "ping");
    let request = amqp.take("rpc", 1).await.remove(0).properties;
    gateway.terminate();
    gateway.logged("shutting down").await;
    let properties = BasicProperties::default().with_correlation_id(request.correlation_id().clone().unwrap());
    amqp.publish(request.reply_to().as_ref().unwrap().as_str(), b"pong", properties).await;
    assert_eq!(calling.await.unwrap().expect(200), "pong");
    assert!(gateway.exited().await.success());
}

#[tokio::test]
async fn a_reply_that_does_not_fit_in_memory_is_refused_by_name() {
    let limits = "[limits]\nbody = '64KiB'\nrequest = '128KiB'\nrequest_memory = '1MiB'";
    let (gateway, amqp) = isolated(&format!("{QUEUE}{limits}")).await;
    let calling = call(&gateway, "timeout=60s", "ping");
    let request = amqp.take("rpc", 1).await.remove(0).properties;
    let properties = BasicProperties::default().with_correlation_id(request.correlation_id().clone().unwrap());
    amqp.publish(request.reply_to().as_ref().unwrap().as_str(), &vec![b'x'; 2 << 20], properties).await;
    calling.await.unwrap().problem(502, "reply-dropped", "limits.request_memory");

    // Each takes 2 KiB while it waits.
    let mut calls: futures_util::stream::FuturesUnordered<_> =
        (0..600).map(|_| call(&gateway, "timeout=60s", "x")).collect();
    calls.next().await.unwrap().unwrap().problem(503, "overloaded", "limits.request_memory");
    calls.iter().for_each(JoinHandle::abort);
}
