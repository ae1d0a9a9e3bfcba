//! A listener gets what is published while it is connected, or is told that it has missed some. It leaves nothing behind.

use futures_util::future::join_all;

use crate::support::*;

const NEWS: &str = "[[exchanges]]\nname = 'news'\nbroadcast = true\n";
const EVENTS: &str = "/v1/exchanges/news/events";

/// Returns whether it was routed.
async fn announce(gateway: &Http, key: &str, body: impl Into<bytes::Bytes>) -> Value {
    let path = format!("/v1/exchanges/news/messages?timeout=60s&routing_key={key}");
    gateway.post(&path, &[], body).await.expect(201)["routed"].take()
}

#[tokio::test]
async fn each_listener_gets_what_matches_and_a_publish_needs_none() {
    let (gateway, _amqp) = isolated(NEWS).await;
    assert_eq!(announce(&gateway, "a", "unheard").await, false);
    let (mut all, mut some) =
        (gateway.listen(EVENTS, &[]).await, gateway.listen(&format!("{EVENTS}?routing_key=b.*"), &[]).await);
    let request = pb::ListenRequest { exchange: "news".into(), ..Default::default() };
    let mut stream = gateway.consumer().await.listen(request).await.unwrap().into_inner();
    assert_eq!(stream.message().await.unwrap().unwrap().event, None);
    let (tricky, large) = ("x\n\nevent: end\r\ndata: {}", "y".repeat(100_000));
    for (key, body) in [("a", tricky), ("b.1", &large)] {
        assert_eq!(announce(&gateway, key, body.to_owned()).await, true);
        let (name, message) = all.next().await.unwrap();
        assert!(json!([name, message["body"], message["routing_key"]]) == json!(["", body, key]));
        let Some(pb::listen_response::Event::Message(heard)) = stream.message().await.unwrap().unwrap().event else {
            panic!("that is no message");
        };
        assert!(heard.body == body.as_bytes());
    }
    assert!(some.next_in_brief().await == large);
    drop((all, some, stream));
    eventually("nobody listens", async || announce(&gateway, "b.1", "x").await == false).await;
    eventually("no queue is left", async || queues_in_broker(&gateway, "consign.listen.").await.is_empty()).await;
    assert_eq!(gateway.get("/v1/status").await.expect(200)["alerts"], json!([]));
    assert_eq!(gateway.leftovers().await, 0);
}

#[tokio::test]
async fn a_thousand_listeners_share_a_queue_for_each_binding() {
    let (mut gateway, _amqp) = isolated(NEWS).await;
    let mut listeners = Vec::new();
    for n in 0..1000 {
        listeners.push(gateway.listen(&format!("{EVENTS}?routing_key={}", ["%23", "a"][n % 2]), &[]).await);
    }
    assert_eq!(queues_in_broker(&gateway, "consign.listen.").await.len(), 2);
    assert_eq!(gateway.metric("listeners").await, Some(1000.0));
    announce(&gateway, "a", "hello").await;
    assert!(join_all(listeners.iter_mut().map(Events::next_in_brief)).await.iter().all(|body| body == "hello"));
    gateway.kill();
    eventually("no queue is left", async || queues_in_broker(&gateway, "consign.listen.").await.is_empty()).await;
}

#[tokio::test]
async fn listeners_that_do_not_read_hold_up_nobody_take_bounded_memory_and_are_told() {
    let gateway = Setup::isolated().await.toml(NEWS).set("limits.transfer", "10m").start().await;
    let (mut idle, mut idle_streams) = (Vec::new(), Vec::new());
    for _ in 0..50 {
        idle.push(gateway.listen(EVENTS, &[]).await);
        let request = pb::ListenRequest { exchange: "news".into(), ..Default::default() };
        idle_streams.push(gateway.consumer().await.listen(request).await.unwrap().into_inner());
    }
    let (mut prompt, body) = (gateway.listen(EVENTS, &[]).await, "x".repeat(500_000));
    let before = gateway.peak_memory();
    for _ in 0..400 {
        announce(&gateway, "a", body.clone()).await;
        assert!(prompt.next_in_brief().await == body);
    }
    // The listeners were sent 20 GB.
    assert!(gateway.peak_memory() - before < 350 << 20, "{} MiB more", (gateway.peak_memory() - before) >> 20);
    // One that has stopped inside of an event is cut off, and is told when it reconnects.
    while let Some((name, data)) = idle[0].next().await {
        if !name.is_empty() {
            assert_eq!(json!([name, data["cause"]]), json!(["missed", "slow"]));
            break;
        }
    }
    assert_eq!(gateway.listen(EVENTS, &[("Last-Event-ID", "0")]).await.next_in_brief().await, "missed: reconnected");
    let mut stream = idle_streams.remove(0);
    drop(idle_streams);
    while !matches!(stream.message().await.unwrap().unwrap().event, Some(pb::listen_response::Event::Missed(_))) {}
}

#[tokio::test]
async fn only_a_second_send_of_the_same_publish_is_left_out() {
    let (gateway, amqp) = isolated(NEWS).await;
    let mut events = gateway.listen(EVENTS, &[]).await;
    for (send, key, body) in [(1, "a", "one"), (2, "a", "one"), (2, "b", "one"), (2, "b", "two")] {
        let headers =
            [("consign-id", lapin::types::AMQPValue::LongString("same".into())), ("consign-queued-at", send.into())];
        let properties = lapin::BasicProperties::default().with_headers(table(&headers));
        let sent =
            amqp.channel.basic_publish("news".into(), key.into(), Default::default(), body.as_bytes(), properties);
        sent.await.unwrap().await.unwrap();
    }
    for expected in [["a", "one"], ["b", "one"], ["b", "two"]] {
        let (_, message) = events.next().await.unwrap();
        assert_eq!([&message["routing_key"], &message["body"]], expected);
    }
}

#[tokio::test]
async fn a_listener_is_told_of_what_a_policy_makes_the_broker_drop() {
    let (gateway, amqp) = isolated(NEWS).await;
    let url = gateway.setup.url();
    Node::shared()
        .ctl(&["set_policy", "-p", vhost_of(&url), "short", "^consign.(listen|missed)", r#"{"max-length":5}"#])
        .await;
    let mut events = gateway.listen(EVENTS, &[]).await;
    gateway.signal(rustix::process::Signal::STOP);
    for _ in 0..200 {
        let sent = amqp.channel.basic_publish("news".into(), "".into(), Default::default(), b"x", Default::default());
        sent.await.unwrap().await.unwrap();
    }
    gateway.signal(rustix::process::Signal::CONT);
    while events.next_in_brief().await != "missed: slow" {}
    drop(events);
    eventually("no queue is left", async || queues_in_broker(&gateway, "consign.missed.").await.is_empty()).await;
}

#[tokio::test]
async fn a_listener_is_told_of_a_lost_broker_connection_and_goes_on() {
    let (proxy, exchange) = (Proxy::start().await, unique("news"));
    let gateway = Setup::on(&proxy.url()).toml(&NEWS.replace("news", &exchange)).start().await;
    let path = format!("/v1/exchanges/{exchange}/events");
    let mut events = gateway.listen(&path, &[]).await;
    proxy.cut();
    assert_eq!(events.next_in_brief().await, "missed: disconnected");
    gateway.get(&path).await.problem(503, "broker-unavailable", "");
    proxy.open();
    assert_eq!(events.next_in_brief().await, "missed: reconnected");
    gateway.post(&format!("/v1/exchanges/{exchange}/messages?timeout=60s"), &[], "again").await.expect(201);
    assert_eq!(events.next_in_brief().await, "again");
}

#[tokio::test]
async fn a_listener_is_told_when_an_operator_deletes_its_queue_or_its_exchange() {
    let (gateway, amqp) = isolated(NEWS).await;
    let mut events = gateway.listen(EVENTS, &[]).await;
    for is_queue in [true, false] {
        match is_queue {
            true => amqp.delete(&queues_in_broker(&gateway, "consign.listen.").await[0]).await,
            false => amqp.channel.exchange_delete("news".into(), Default::default()).await.unwrap(),
        }
        assert_eq!(events.next_in_brief().await, "missed: disconnected");
        assert_eq!(events.next_in_brief().await, "missed: reconnected");
        assert_eq!(announce(&gateway, "a", "again").await, true);
        assert_eq!(events.next_in_brief().await, "again");
    }
}

#[tokio::test]
async fn publishes_and_listeners_go_on_when_the_node_of_their_queue_never_returns() {
    let mut nodes = Node::cluster();
    let urls = |order: [usize; 3]| order.map(|node| nodes[node].url()).join(",");
    let toml = format!("{NEWS}[[queues]]\nname = 'rpc'");
    let publisher = Setup::on(&nodes[1].url()).toml(&toml).start().await;
    let gateway = Setup::on(&urls([0, 1, 2])).toml(&toml).start().await;
    let mut events = gateway.listen(EVENTS, &[]).await;
    let round_trip = async || {
        let serve = async {
            for request in publisher.pull("rpc", json!({"wait": "5s"})).await {
                publisher.on("rpc", "reply", json!({"receipt": request["receipt"], "body": "pong"})).await;
            }
        };
        tokio::join!(gateway.post("/v1/queues/rpc/request?timeout=5s", &[], "ping"), serve).0.json == "pong"
    };
    eventually("a request is answered", round_trip).await;
    nodes[0].kill();
    assert_eq!(events.next_in_brief().await, "missed: disconnected");
    assert_eq!(events.next_in_brief().await, "missed: reconnected");
    // Until the lost queue is unbound, the broker nacks the first send, and the answer does not say whether it was routed.
    eventually("a first send is routed", async || announce(&publisher, "a", "again").await == true).await;
    assert_eq!(events.next_in_brief().await, "again");
    eventually("a request is answered again", round_trip).await;
}

#[tokio::test]
async fn a_listener_takes_bind_for_its_key_and_ends_with_its_token_its_exchange_or_the_gateway() {
    let token = |name: &str, rest: &str| format!("[[tokens]]\nname = '{name}'\nsecrets = ['{name}']\n{rest}\n");
    let team = token("team", "grants = [{ exchange = 'news', routing_key = 'team.*', allow = ['bind'] }]");
    let admin_only = token("admin", "admin = true");
    let (mut gateway, _amqp) = isolated(&format!("{admin_only}{team}")).await;
    let (admin, team) = (gateway.holding("admin"), gateway.holding("team"));
    admin.put("/v1/exchanges/news", json!({"broadcast": true})).await.expect(201);
    team.get(EVENTS).await.problem(403, "forbidden", "news");
    let mut revoked = team.listen(&format!("{EVENTS}?routing_key=team.a"), &[]).await;
    gateway.reload(&admin_only);
    assert_eq!(revoked.next_in_brief().await, "end: unauthenticated");
    assert!(revoked.next().await.is_none());

    let mut events = admin.listen(EVENTS, &[]).await;
    assert_eq!(admin.put("/v1/exchanges/news", json!({})).await.expect(200)["broadcast"], true);
    admin.put("/v1/exchanges/news", json!({"broadcast": false})).await.expect(200);
    assert_eq!(events.next_in_brief().await, "end: topology-conflict");
    admin.get(EVENTS).await.problem(409, "topology-conflict", "broadcast = true");
    admin.get("/v1/exchanges/nope/events").await.problem(404, "exchange-not-found", "nope");

    admin.put("/v1/exchanges/news", json!({"broadcast": true})).await.expect(200);
    let mut events = admin.listen(&format!("{EVENTS}?heartbeat=1s"), &[]).await;
    assert_eq!([events.line().await.unwrap(), events.line().await.unwrap()], ["\n", ":\n"]);
    gateway.terminate();
    assert_eq!(events.next_in_brief().await, "end: shutting-down");
    assert!(gateway.exited().await.success());
}

#[tokio::test]
async fn a_queue_that_is_bound_to_a_broadcast_exchange_loses_no_message_unseen() {
    let bound = "[[queues]]\nname = 'audit'\n[[bindings]]\nexchange = 'news'\nqueue = 'audit'\nrouting_key = 'a'\n";
    let setup = Setup::isolated().await.without_repairs().toml(&format!("{NEWS}{bound}"));
    let (gateway, amqp) = (setup.start().await, Amqp::to(&setup.url()).await);
    assert_eq!([announce(&gateway, "a", "x").await, announce(&gateway, "b", "x").await], [true, false]);
    amqp.channel.queue_unbind("audit".into(), "news".into(), "a".into(), table(&[])).await.unwrap();
    let answer = gateway.post("/v1/exchanges/news/messages?routing_key=a", &[], "x").await;
    answer.problem(422, "unroutable", "news");
}

#[tokio::test]
async fn a_delayed_or_pending_broadcast_is_heard_and_is_no_dead_letter_if_nobody_listens() {
    let (gateway, _amqp) = isolated(NEWS).await;
    let mut events = gateway.listen(&format!("{EVENTS}?routing_key=heard"), &[]).await;
    let path = "/v1/exchanges/news/messages?routing_key";
    gateway.becomes(&gateway.publish_async(&format!("{path}=unheard"), "x").await, "confirmed").await;
    for key in ["unheard", "heard"] {
        gateway.post(&format!("{path}={key}&delay=1s"), &[], key).await.expect(201);
    }
    assert_eq!(events.next_in_brief().await, "heard");
    eventually("nothing is scheduled", async || gateway.listed("state=scheduled").await.is_empty()).await;
    assert!(gateway.dead("consign.due", "").await.is_empty());
}
