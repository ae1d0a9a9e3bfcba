//! One caller's mistake costs only that caller, and a bad link costs only time.

use std::collections::HashSet;

use crate::support::*;

/// Stops the load, and checks that each of its messages was confirmed and is in `queue` exactly once.
async fn assert_undisturbed(load: Load, queue: &str) {
    let mut sent = Vec::new();
    for (number, answer) in load.stop().await {
        answer.unwrap().expect(201);
        sent.push(number.to_string());
    }
    let mut arrived: Vec<String> = Amqp::shared().await.take_all(queue).await.iter().map(body).collect();
    sent.sort();
    arrived.sort();
    assert!(arrived == sent, "{} were sent and {} arrived", sent.len(), arrived.len());
}

/// Steady traffic to a queue of [`routed`], both directly and through its exchange.
fn healthy_load(gateway: &Gateway, name: &str) -> Load {
    let paths = [
        format!("/v1/queues/{name}/messages?timeout=60s"),
        format!("/v1/exchanges/{name}/messages?routing_key=routed&timeout=60s"),
    ];
    Load::start(gateway, 8, 200_000, move |number| paths[number % 2].clone())
}

async fn missing_exchanges_disturb_nobody(url: &str, count: usize) {
    let (name, missing) = (unique("healthy"), unique("missing"));
    let gateway = Setup::on(url).toml(&routed(&name)).start().await;
    let healthy = healthy_load(&gateway, &name);
    // A quarter go to one exchange, and the rest each to its own.
    let path = move |n: usize| {
        format!("/v1/exchanges/{missing}-{}/messages?timeout=60s", if n.is_multiple_of(4) { 0 } else { n })
    };
    for (_, answer) in Load::start(&gateway, 64, count, path).finish().await {
        answer.unwrap().problem(404, "exchange-not-found", "missing");
    }
    healthy.advance(50).await;
    assert_undisturbed(healthy, &name).await;
    assert!(!gateway.log().contains("the link is down"));
    assert_eq!(gateway.leftovers().await, 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn thousands_of_publishes_to_missing_exchanges_disturb_nobody() {
    // More than the 2,047 channel ids of one connection.
    missing_exchanges_disturb_nobody(&Node::shared().url(), 3200).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn channel_ids_can_run_out_again_and_again() {
    missing_exchanges_disturb_nobody(&format!("{}?channel_max=8", Node::shared().url()), 200).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn an_exchange_deleted_under_load_disturbs_nobody_else() {
    let (name, doomed) = (unique("healthy"), unique("doomed"));
    let gateway = Setup::new().toml(&routed(&name)).toml(&routed(&doomed)).without_repairs().start().await;
    let (amqp, healthy) = (Amqp::shared().await, healthy_load(&gateway, &name));
    let path = format!("/v1/exchanges/{doomed}/messages?routing_key=routed&timeout=300ms");
    let load = Load::start(&gateway, 64, 200_000, move |_| path.clone());
    for _ in 0..4 {
        load.advance(300).await;
        amqp.channel.exchange_delete(doomed.as_str().into(), Default::default()).await.unwrap();
        load.advance(300).await;
        amqp.declare_exchange(&doomed, false).await;
        amqp.bind(&doomed, &doomed, "routed").await;
    }
    let answers = load.stop().await;
    assert_undisturbed(healthy, &name).await;
    assert!(!gateway.log().contains("the link is down"));
    assert_kept_or_refused(&amqp, &doomed, answers).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_body_that_the_broker_refuses_disturbs_nobody() {
    let name = unique("healthy");
    let gateway = Setup::new().set("limits.body", "8MiB").toml(&routed(&name)).start().await;
    let healthy = healthy_load(&gateway, &name);
    for _ in 0..3 {
        healthy.advance(50).await;
        let answer = gateway.post(&format!("/v1/queues/{name}/messages?timeout=20s"), &[], vec![0; 6 << 20]).await;
        answer.problem(413, "too-large", "max_message_size");
    }
    assert_undisturbed(healthy, &name).await;
}

#[tokio::test]
async fn headers_that_would_overflow_a_frame_are_refused_unsent() {
    let queue = unique("frame");
    let setup = Setup::on(&format!("{}?frame_max=8192", Node::shared().url()));
    let gateway = setup.toml(&format!("[[queues]]\nname = '{queue}'")).start().await;
    let headers = json!({"big": "x".repeat(9000)}).to_string();
    for _ in 0..2 {
        let answer = gateway.post(&format!("/v1/queues/{queue}/messages"), &[("Consign-Headers", &headers)], "x").await;
        answer.problem(413, "too-large", "frame_max");
        gateway.publish(&queue, "fine").await;
    }
    assert!(!gateway.log().contains("the link is down"));
}

#[tokio::test]
async fn refused_access_is_a_refusal() {
    let (gateway, exchange) = (Setup::new().start().await, unique("internal"));
    Amqp::shared().await.declare_exchange(&exchange, true).await;
    let messages: Vec<Value> =
        (0..50).map(|n| json!({"exchange": exchange, "routing_key": (n % 3).to_string(), "body": ""})).collect();
    let answer =
        gateway.json("/v1/publish", json!({"messages": messages})).await.problem(403, "forbidden", "internal exchange");
    assert!(answer["results"].as_array().unwrap().iter().all(|it| it["error"]["code"] == "forbidden"));
    assert_eq!(gateway.leftovers().await, 0);
}

#[tokio::test]
async fn more_exchanges_than_channels_are_all_served() {
    let (gateway, queue) = with_queue("type = 'classic'").await;
    let amqp = Amqp::shared().await;
    let mut messages = Vec::new();
    for n in 0..300 {
        let exchange = format!("{queue}-{n}");
        amqp.declare_exchange(&exchange, false).await;
        amqp.bind(&exchange, &queue, "").await;
        messages.extend(vec![json!({"exchange": exchange, "body": ""}); 3]);
    }
    gateway.json("/v1/publish?timeout=60s", json!({"messages": messages})).await.expect(201);
    assert_eq!(amqp.count(&queue).await, 900);
}

#[tokio::test]
async fn with_the_broker_down_publishes_are_kept_and_then_sent_in_order() {
    let (proxy, queue) = (Proxy::start().await, unique("outage"));
    proxy.cut();
    // One attempt is enough: an outage spends none.
    let setup = Setup::on(&proxy.url()).set("publish.max_attempts", "1").toml(&format!("[[queues]]\nname = '{queue}'"));
    let gateway = setup.launch().await;
    gateway.get("/readyz").await.expect(200);
    gateway.get("/readyz?broker=default").await.problem(503, "broker-unavailable", "default");

    let path = format!("/v1/queues/{queue}/messages");
    let timed_out =
        gateway.post(&format!("{path}?timeout=50ms"), &[], "x").await.problem(504, "confirm-timeout", "keeps");
    let mut ids = vec![text(&timed_out["id"]).to_owned()];
    gateway.publish_async(&format!("{path}?ttl=1ms"), "expires").await;
    for _ in 0..20 {
        ids.push(gateway.publish_async(&path, "x").await);
    }
    proxy.open();
    gateway.connected().await;
    let amqp = Amqp::shared().await;
    assert_eq!(amqp.take(&queue, 21).await.iter().map(gateway_id).collect::<Vec<_>>(), ids);
    assert_eq!(gateway.leftovers().await, 0);
    assert_eq!(amqp.count(&format!("{queue}.dlq")).await, 0);
}

#[tokio::test]
async fn a_caller_who_waits_through_an_outage_gets_the_real_outcome() {
    let (proxy, name) = (Proxy::start().await, unique("patient"));
    let gateway = Setup::on(&proxy.url()).toml(&routed(&name)).start().await;
    proxy.cut();
    eventually("every link is down", async || gateway.log().matches("the link is down").count() == 3).await;
    let messages =
        json!([{"queue": name, "body": ""}, {"exchange": name, "body": ""}, {"queue": name, "body": "", "ttl": "1ms"}]);
    let reopen = async {
        gateway.post(&format!("/v1/queues/{name}/messages?timeout=1s"), &[], "").await.expect(504);
        proxy.open();
    };
    let (answer, ()) = tokio::join!(gateway.json("/v1/publish?timeout=60s", json!({"messages": messages})), reopen);
    let results = &answer.expect(422)["results"];
    let outcomes = [&results[0]["state"], &results[1]["error"]["code"], &results[2]["error"]["code"]];
    assert_eq!(outcomes, ["confirmed", "unroutable", "message-expired"]);
}

#[tokio::test]
async fn a_message_whose_confirm_was_lost_is_never_refused() {
    let (proxy, amqp, name) = (Proxy::start().await, Amqp::shared().await, unique("lost"));
    amqp.declare(&name, "quorum", &[]).await;
    amqp.declare_exchange(&name, false).await;
    amqp.bind(&name, &name, "").await;
    let gateway = Setup::on(&proxy.url()).set("publish.max_attempts", "1").start().await;
    let path = format!("/v1/exchanges/{name}/messages?timeout=60s");
    gateway.post(&path, &[], "first").await.expect(201);

    proxy.deafen();
    let sabotage = async {
        amqp.counts(&name, 2).await;
        amqp.channel.exchange_delete(name.as_str().into(), Default::default()).await.unwrap();
        proxy.cut();
        gateway.disconnected().await;
        proxy.open();
    };
    let (answer, ()) = tokio::join!(gateway.post(&path, &[], "second"), sabotage);
    assert_eq!(answer.problem(504, "confirm-timeout", "keeps")["state"], "pending");
    assert!(gateway.logged("message parked").await.contains("exchange-not-found"));
}

#[tokio::test]
async fn no_more_than_the_window_is_unconfirmed() {
    let (proxy, queue) = (Proxy::start().await, unique("window"));
    let gateway =
        Setup::on(&proxy.url()).set("publish.window", "5").toml(&format!("[[queues]]\nname = '{queue}'")).start().await;
    gateway.publish(&queue, "first").await;
    proxy.deafen();
    let messages = vec![json!({"queue": queue, "body": ""}); 20];
    gateway.json("/v1/publish?timeout=1s", json!({"messages": messages})).await.expect(504);
    let amqp = Amqp::shared().await;
    amqp.counts(&queue, 6).await;
    proxy.open();
    amqp.counts(&queue, 21).await;
}

#[tokio::test]
async fn publishes_past_the_memory_bound_are_shed() {
    let setup = Setup::on(&Proxy::dead_url().await)
        .set("limits", "{ body = '1KiB', request = '4KiB', in_flight_size = '4KiB' }");
    let gateway = setup.launch().await;
    let load = Load::start(&gateway, 20, 20, |_| "/v1/queues/q/messages?timeout=3s".into());
    let codes: HashSet<String> =
        load.finish().await.into_iter().map(|(_, it)| text(&it.unwrap().json["code"]).into()).collect();
    assert_eq!(codes, HashSet::from(["overloaded".into(), "confirm-timeout".into()]));
    let accepted = async || gateway.post("/v1/queues/q/messages?timeout=0", &[], "").await.status == 504;
    eventually("the memory is free again", accepted).await;
}

#[tokio::test]
async fn the_link_moves_on_from_a_dead_node_and_from_a_silent_one() {
    let (first, second, queue) = (Proxy::start().await, Proxy::start().await, unique("failover"));
    let urls = format!("{},{}?heartbeat=1,{}", Proxy::dead_url().await, first.url(), second.url());
    let gateway = Setup::on(&urls).toml(&format!("[[queues]]\nname = '{queue}'")).start().await;
    gateway.publish(&queue, "through the first").await;
    first.deafen();
    let id = gateway.publish(&queue, "through the second").await;
    assert_eq!(gateway_id(Amqp::shared().await.take_all(&queue).await.last().unwrap()), id);
}

#[tokio::test]
async fn a_queue_that_stops_confirming_holds_up_no_other() {
    let (stuck, other, node) = (unique("stuck"), unique("other"), Node::shared());
    let setup =
        Setup::new().set("publish.resend_after", "2s").toml(&format!("[[queues]]\nname = '{stuck}'\ntype = 'classic'"));
    let gateway = setup.toml(&format!("[[queues]]\nname = '{other}'")).start().await;
    gateway.publish(&stuck, "first").await;
    let process = format!(
        "amqqueue:get_pid(element(2, rabbit_amqqueue:lookup(rabbit_misc:r(<<\"/\">>, queue, <<\"{stuck}\">>))))"
    );
    node.eval(&format!("sys:suspend({process}).")).await;

    let mut ids = HashSet::new();
    for _ in 0..3 {
        let batch = json!({"messages": vec![json!({"queue": stuck, "body": ""}); 1000]}).to_string();
        let answer = gateway.post("/v1/publish", &[("Prefer", "respond-async")], batch).await.expect(202);
        ids.extend(answer["results"].as_array().unwrap().iter().map(|it| text(&it["id"]).to_owned()));
    }
    let amqp = Amqp::shared().await;
    gateway.publish_async(&format!("/v1/queues/{other}/messages"), "behind the backlog").await;
    amqp.take(&other, 1).await;
    gateway.publish(&other, "waited for").await;

    node.eval(&format!("sys:resume({process}).")).await;
    amqp.take_until(&stuck, |delivery| ids.remove(&gateway_id(delivery)) && ids.is_empty()).await;
}

#[tokio::test]
async fn a_memory_alarm_gives_pending_while_pull_and_ack_go_on() {
    let node = Node::start("");
    let gateway = Setup::on(&node.url()).set("publish.resend_after", "2s").toml("[[queues]]\nname = 'q'").start().await;
    let amqp = Amqp::to(&node.url()).await;
    for _ in 0..3 {
        amqp.publish("q", b"early", Default::default()).await;
    }
    node.ctl(&["set_vm_memory_high_watermark", "0.000001"]).await;

    // The broker tells a connection only once it publishes, and may take that one message.
    let mut accepted = vec![gateway.publish_async("/v1/queues/q/messages", "x").await];
    gateway.logged("alarm").await;
    for _ in 0..3 {
        let answer =
            gateway.post("/v1/queues/q/messages?timeout=1s", &[], "x").await.problem(504, "confirm-timeout", "keeps");
        accepted.push(text(&answer["id"]).into());
        let pulled = gateway.pull_one("q", "1m").await;
        gateway.settle("q", "ack", &[pulled]).await.expect(200);
    }
    gateway.get("/readyz").await.expect(200);
    gateway.get("/readyz?broker=default").await.problem(503, "broker-unavailable", "alarm");

    node.ctl(&["set_vm_memory_high_watermark", "0.6"]).await;
    amqp.counts("q", 4).await;
    assert_eq!(gateway.leftovers().await, 0);
    assert_eq!(amqp.take_all("q").await.iter().map(gateway_id).collect::<Vec<_>>(), accepted);
}

#[tokio::test]
async fn the_first_publish_to_an_exchange_that_has_gone_is_refused() {
    let name = unique("gone");
    let gateway = Setup::new().without_repairs().toml(&routed(&name)).start().await;
    let path = format!("/v1/exchanges/{name}/messages?routing_key=routed");
    gateway.post(&path, &[], "x").await.expect(201);
    Amqp::shared().await.channel.exchange_delete(name.as_str().into(), Default::default()).await.unwrap();
    gateway.post(&path, &[], "x").await.problem(404, "exchange-not-found", &name);
}

#[tokio::test(flavor = "multi_thread")]
async fn once_a_routing_key_has_been_forbidden_such_keys_disturb_nobody() {
    let name = unique("topic");
    let gateway = Setup::new().toml(&routed(&name).replace("direct", "topic")).start().await;
    Node::shared().ctl(&["set_topic_permissions", "guest", &name, "^routed$", ".*"]).await;
    let forbidden = async |n: usize| {
        let path = format!("/v1/exchanges/{name}/messages?routing_key=no{n}&timeout=20s");
        gateway.post(&path, &[], "x").await.problem(403, "forbidden", "topic");
    };
    forbidden(0).await;
    let healthy = healthy_load(&gateway, &name);
    for n in 1..5 {
        healthy.advance(100).await;
        forbidden(n).await;
    }
    assert_undisturbed(healthy, &name).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_forbidden_routing_key_that_the_broker_cannot_quote_disturbs_nobody() {
    let name = unique("quoted");
    let gateway = Setup::new().toml(&routed(&name).replace("direct", "topic")).set("publish.max_attempts", "1");
    let gateway = gateway.start().await;
    Node::shared().ctl(&["set_topic_permissions", "guest", &name, "^routed$", ".*"]).await;
    let forbidden = async |gateway: &Gateway, n: usize| {
        let path = format!("/v1/exchanges/{name}/messages?routing_key={n}{}", "%C3%A9".repeat(120));
        gateway.becomes(&gateway.publish_async(&path, "x").await, "parked").await;
    };
    forbidden(&gateway, 0).await;
    let healthy = healthy_load(&gateway, &name);
    for n in 1..3 {
        healthy.advance(100).await;
        forbidden(&gateway, n).await;
    }
    assert_undisturbed(healthy, &name).await;
    assert!(!gateway.log().contains("the link is down"));

    // Where the exchange has refused nothing yet, the first such key costs the connection, but cannot loop.
    let gateway = gateway.setup.clone().in_new_folder().start().await;
    let healthy = healthy_load(&gateway, &name);
    healthy.advance(100).await;
    forbidden(&gateway, 3).await;
    healthy.stop().await.into_iter().for_each(|(_, answer)| drop(answer.unwrap().expect(201)));
    assert!(gateway.log().matches("the link is down").count() <= 1);
}

#[tokio::test]
async fn a_body_that_the_broker_refuses_takes_none_of_its_batch_with_it() {
    let queue = unique("batch");
    let gateway = Setup::new().set("limits.body", "8MiB").toml(&format!("[[queues]]\nname = '{queue}'")).start().await;
    let mut messages = vec![json!({"queue": queue, "body": ""}); 101];
    messages[50]["body"] = json!("x".repeat(6 << 20));
    gateway.json("/v1/publish?timeout=20s", json!({"messages": messages})).await.problem(
        413,
        "too-large",
        "messages[50]",
    );
    assert_eq!(Amqp::shared().await.count(&queue).await, 100);
}
