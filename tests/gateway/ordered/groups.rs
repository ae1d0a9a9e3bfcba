//! Listing and unblocking groups, and what a group that keeps failing does to the others.

use std::time::Duration;

use super::*;

async fn block(gateway: &Http, message: &Value) {
    gateway
        .on("q", "nack", json!({"receipts": [message["receipt"]], "delay": "1h", "reason": "declined"}))
        .await
        .expect(200);
}

#[tokio::test]
async fn groups_are_listed_by_state_and_name_and_unblocked_through_any_replica() {
    let [a, b, c] = replicas(Setup::isolated().await.toml(ORDERED)).await;
    for body in ["x/a0", "x/a1", "x/b0", "x/b1", "y0"] {
        send(&a, "q", &[body]).await;
    }
    let first = [a.pull_one("q", "5m").await, a.pull_one("q", "5m").await];
    block(&b, &first[0]).await;
    let names = async |query: &str| {
        let page = c.get(&format!("/v1/queues/q/groups?{query}")).await.expect(200);
        (
            page["groups"].as_array().unwrap().iter().map(|it| text(&it["group"])).collect::<Vec<_>>().join(" "),
            page["next"].clone(),
        )
    };
    assert_eq!(names("state=Blocked").await, ("x/a".into(), Value::Null));
    assert_eq!(names("prefix=x&max=1").await, ("x/a".into(), json!("x/a")));
    assert_eq!(names("contains=+/B").await, ("x/b".into(), Value::Null));
    assert_eq!(names("cursor=x/a").await, ("x/b y".into(), Value::Null));
    c.get("/v1/queues/q/groups?state=stuck").await.problem(400, "invalid-request", "state");

    for replica in [&a, &b, &c] {
        let head = replica.get("/v1/queues/q/groups/x%2Fa").await.expect(200);
        assert_eq!(json!([head["state"], head["messages"], head["message"]["body"]]), json!(["blocked", 2, "x/a0"]));
    }
    let request = pb::GetGroupRequest { queue: "q".into(), group: "y".into(), ..Default::default() };
    assert_eq!(c.admin().await.get_group(request).await.unwrap().into_inner().message.unwrap().body, "y0");
    c.get("/v1/queues/q/groups/z").await.problem(404, "message-not-found", "z");

    b.on("q", "groups/x%2Fb/retry", json!({})).await.problem(409, "message-in-flight", "leased");
    b.on("q", "groups/z/retry", json!({})).await.problem(404, "message-not-found", "z");
    b.on("q", "groups/x%2Fa/reject", json!({"id": first[1]["id"]})).await.problem(409, "message-decided", "another");
    b.on("q", "groups/x%2Fa/reject", json!({"reason": "closed account"})).await.expect(200);
    b.on("q", "groups/x%2Fa/reject", json!({})).await.problem(409, "message-decided", "give its id");
    assert_eq!(c.dead("q", "").await[0]["death"]["reason"], "closed account");

    block(&c, &first[1]).await;
    let retry = pb::RetryGroupRequest { queue: "q".into(), group: "x/b".into(), ..Default::default() };
    c.admin().await.retry_group(retry).await.unwrap();
    let url = format!("http://{}", b.address);
    assert_eq!(consign(&["groups", "show", "q", "x/a", "--url", &url]).await.ok().trim(), "x/a1");
    let listed = consign(&["groups", "list", "q", "--state", "waiting", "--url", &url]).await.ok();
    assert_eq!(
        listed.lines().skip(1).filter_map(|line| line.split(' ').next()).collect::<Vec<_>>(),
        ["x/a", "x/b", "y"]
    );
    drains_in_order(&a, "q", &["x/a1", "x/b0", "x/b1", "y0"]).await;
}

#[tokio::test]
async fn a_group_that_keeps_failing_takes_turns_with_the_others() {
    let (gateway, _) = isolated(&format!("{ORDERED}\nmax_deliveries = 1000")).await;
    send(&gateway, "q", &["bad0", "a0", "b0", "c0"]).await;
    let mut leased = Vec::new();
    for _ in 0..6 {
        let message = gateway.pull_one("q", "5m").await;
        let verb = if message["body"] == "bad0" { "nack" } else { "ack" };
        let delay = (verb == "nack").then_some(("delay".to_owned(), json!("0s")));
        gateway
            .on("q", verb, delay.into_iter().chain([("receipts".into(), json!([message["receipt"]]))]).collect())
            .await
            .expect(200);
        leased.push(message);
    }
    let healthy: Vec<_> = bodies(&leased).into_iter().filter(|body| *body != "bad0").collect();
    assert_eq!(healthy, ["a0", "b0", "c0"], "{:?}", bodies(&leased));
}

#[tokio::test]
async fn a_stuck_group_is_moved_to_the_back_and_keeps_its_order_and_attempts_through_a_kill() {
    let (mut gateway, amqp) = isolated(ORDERED).await;
    send(&gateway, "q", &["stuck0", "stuck1"]).await;
    block(&gateway, &gateway.pull_one("q", "5m").await).await;
    for _ in 0..24 {
        gateway.post("/v1/queues/q/messages?group=other", &[], noise(1, 1 << 20)).await.expect(201);
        gateway.settle("q", "ack", &[gateway.pull_one("q", "5m").await]).await.expect(200);
    }
    send(&gateway, "q", &["stuck2"]).await;
    assert_eq!(heads(&gateway, "q").await, [Value::Null; 0]);
    gateway.reaches("q", [2, 0, 0]).await;
    gateway.kill();

    amqp.counts("q", 3).await;
    let gateway = gateway.setup.start().await;
    gateway.on("q", "groups/stuck/retry", json!({})).await.expect(200);
    let run = gateway.pull("q", json!({"max": 10, "max_per_group": 10})).await;
    assert_eq!((bodies(&run), &run[0]["attempt"]), (vec!["stuck0", "stuck1", "stuck2"], &json!(2)));
    drop(gateway);

    let is_moved =
        |it: &lapin::message::Delivery| it.properties.headers().as_ref().unwrap().inner().contains_key("consign-moved");
    let in_broker = amqp.take("q", 3).await;
    assert_eq!(in_broker.iter().filter(|it| is_moved(it)).count(), 2);
}

#[tokio::test]
async fn a_message_that_is_acked_while_its_moved_copy_is_in_the_queue_does_not_come_again_after_a_restart() {
    let (mut gateway, _) = isolated(ORDERED).await;
    send(&gateway, "q", &["a0"]).await;
    for _ in 0..24 {
        gateway.post("/v1/queues/q/messages?group=other", &[], noise(1, 1 << 20)).await.expect(201);
    }
    let backlog = interleaved(1, 100);
    send(&gateway, "q", &backlog).await;
    let stuck = gateway.pull_one("q", "5m").await;
    for _ in 0..24 {
        gateway.settle("q", "ack", &[gateway.pull_one("q", "5m").await]).await.expect(200);
    }
    gateway.settle("q", "ack", &[stuck]).await.expect(200);
    gateway.reaches("q", [100, 0, 0]).await;
    gateway.stop().await;
    let amqp = Amqp::to(&gateway.setup.url()).await;
    amqp.counts("q", 101).await;
    let gateway = gateway.setup.start().await;
    drains_in_order(&gateway, "q", &backlog).await;
    assert_eq!(gateway.pull("q", json!({"wait": "1s"})).await, [Value::Null; 0]);
}

#[tokio::test]
async fn a_moved_message_that_a_shovel_brings_from_elsewhere_is_delivered() {
    let (gateway, amqp) = isolated(ORDERED).await;
    let id = lapin::types::AMQPValue::LongString("01a2d05d-90c9-7fa5-9363-02199fb0359c".into());
    let headers = table(&[("consign-id", id), ("consign-moved", 7_i64.into())]);
    amqp.publish("q", b"moved", lapin::BasicProperties::default().with_headers(headers)).await;
    assert_eq!(bodies(&gateway.pull("q", json!({"wait": "10s"})).await), ["moved"]);
}

#[tokio::test]
async fn an_ordered_dead_letter_queue_keeps_its_order_through_pulls_searches_and_a_redrive() {
    let config = format!("{ORDERED}\ndead_letter_queue = 'dead'\n[[queues]]\nname = 'dead'\nordered = true");
    let [a, b, _c] = replicas(Setup::isolated().await.toml(&config)).await;
    let sent = interleaved(10, 12);
    send(&a, "q", &sent).await;
    for _ in 0..12 {
        a.settle("q", "reject", &heads(&a, "q").await).await.expect(200);
    }
    for _ in 0..2 {
        a.settle("dead", "release", &heads(&a, "dead").await).await.expect(200);
        let found = b.get("/v1/find?q=g3-11").await.expect(200);
        assert_eq!((found["dead_letters"].as_array().unwrap().len(), &found["complete"]), (1, &json!(true)));
    }
    a.settle("dead", "release", &heads(&a, "dead").await).await.expect(200);
    assert_eq!(b.depths("q").await, [0, 0, 120]);
    assert_eq!(b.on("q", "dead/redrive", json!({"all": true})).await.expect(200)["count"], 120);
    drains_in_order(&a, "q", &sent).await;
}

#[tokio::test]
async fn a_gateway_that_has_only_listed_the_groups_leaves_the_queue_to_another() {
    let (one, _) = isolated(ORDERED).await;
    let other = one.setup.clone().in_new_folder().start().await;
    send(&one, "q", &["a0"]).await;
    assert_eq!(one.get("/v1/queues/q/groups").await.expect(200)["total"], 1);
    drains_in_order(&other, "q", &["a0"]).await;
}

#[tokio::test]
async fn a_moved_copy_does_not_overtake_an_earlier_message_that_has_none() {
    let (gateway, amqp) = isolated(ORDERED).await;
    for (body, is_copy) in [("a0", false), ("a1", false), ("a1", true)] {
        let id = format!("01a2d05d-90c9-7fa5-9363-02199fb035{body}");
        let text = |text: &str| lapin::types::AMQPValue::LongString(text.into());
        let mut headers = vec![("consign-id", text(&id)), ("consign-group", text("a"))];
        headers.extend(is_copy.then(|| ("consign-moved", 7_i64.into())));
        amqp.publish("q", body.as_bytes(), lapin::BasicProperties::default().with_headers(table(&headers))).await;
    }
    let other = Amqp::to(&gateway.setup.url()).await;
    let last_owner = &other.channel;
    let _consumer = last_owner.basic_consume("q".into(), "".into(), Default::default(), table(&[])).await.unwrap();
    amqp.counts("q", 0).await;
    last_owner.close(200, "done".into()).await.unwrap();
    amqp.counts("q", 3).await;
    assert_eq!(bodies(&gateway.pull("q", json!({"max": 3, "max_per_group": 3, "wait": "10s"})).await), ["a0", "a1"]);
}

#[tokio::test]
async fn a_group_that_stays_blocked_raises_an_alert_until_it_moves() {
    let gateway = Setup::isolated().await.toml(ORDERED).set("alerts.blocked_after", "1s").start().await;
    let seconds = async || gateway.metric("group_blocked_seconds{broker=\"default\",queue=\"q\"}").await;
    send(&gateway, "q", &["a0", "a1"]).await;
    block(&gateway, &gateway.pull_one("q", "5m").await).await;
    assert!(gateway.alert("group-blocked").await.contains("held up"));
    let window = window(&gateway, "q").await;
    assert_eq!(time(&window["failing_since"]), time(&window["busy_groups"][0]["failing_since"]));

    // A paused queue gives up its window, and the group is as blocked as before.
    gateway.on("q", "pause", json!({})).await.expect(200);
    eventually("it has been blocked for several counts", async || seconds().await > Some(8.0)).await;
    gateway.on("q", "groups/a/reject", json!({})).await.expect(200);
    eventually("the alert ends", async || !gateway.get("/v1/status").await.json.to_string().contains("group-blocked"))
        .await;
    assert_eq!(seconds().await, Some(0.0));
}

#[tokio::test]
async fn a_blocked_group_alerts_after_a_restart_with_no_pull_until_it_is_purged() {
    let mut gateway = Setup::isolated().await.toml(ORDERED).set("alerts.blocked_after", "1s").start().await;
    send(&gateway, "q", &["a0"]).await;
    block(&gateway, &gateway.pull_one("q", "5m").await).await;
    gateway.stop().await;
    let gateway = gateway.setup.start().await;
    assert!(gateway.alert("group-blocked").await.contains("\"q\""));
    gateway.on("q", "purge", json!({"all": true})).await.expect(200);
    send(&gateway, "q", &["b0"]).await;
    let gauge = async |name: &str| gateway.metric(&format!("{name}{{broker=\"default\",queue=\"q\"}}")).await;
    eventually("only the new message counts", async || {
        [gauge("queue_ready_messages").await, gauge("group_blocked_seconds").await] == [Some(1.0), Some(0.0)]
    })
    .await;
}

#[tokio::test]
async fn a_retrying_message_is_counted_and_found_while_the_window_of_an_idle_queue_comes_and_goes() {
    let [a, b, c] = replicas(Setup::isolated().await.toml(ORDERED)).await;
    a.post("/v1/queues/q/messages?group=a&message_id=m-1", &[], "x").await.expect(201);
    block(&a, &a.pull_one("q", "5m").await).await;
    a.on("q", "pause", json!({})).await.expect(200);
    // A window closes 2 s after the last look, so the rounds end on both sides of that moment.
    for round in 0..12 {
        let gateway = [&a, &b, &c][round % 3];
        let queue = gateway.get("/v1/queues/q").await.expect(200);
        assert_eq!(json!([queue["ready"], queue["retrying"], queue["incomplete"]]), json!([0, 1, null]), "{round}");
        let found = gateway.get("/v1/find?q=m-1").await.expect(200);
        assert_eq!(found["messages"][0]["queues"][0]["stage"], "retrying", "{round}: {found}");
        tokio::time::sleep(Duration::from_millis(1970 + 5 * round as u64)).await;
    }
}

#[tokio::test]
async fn a_failing_group_is_listed_as_such_in_each_of_its_states() {
    let (gateway, _amqp) = isolated(ORDERED).await;
    let failing = async || {
        let page = gateway.get("/v1/queues/q/groups?state=Failing").await.expect(200);
        json!([page["total"], page["groups"][0]["state"]])
    };
    send(&gateway, "q", &["a0"]).await;
    block(&gateway, &gateway.pull_one("q", "5m").await).await;
    send(&gateway, "q", &["b0"]).await;
    assert_eq!(failing().await, json!([1, "blocked"]));
    gateway.on("q", "groups/a/retry", json!({})).await.expect(200);
    assert_eq!(failing().await, json!([1, "waiting"]));
    assert_eq!(gateway.pull("q", json!({"max": 2})).await.len(), 2);
    assert_eq!(failing().await, json!([1, "in-flight"]));
}

#[tokio::test]
async fn a_purge_spares_and_counts_a_blocked_message_whenever_its_window_closes() {
    let [a, b, c] = replicas(Setup::isolated().await.toml(ORDERED)).await;
    send(&a, "q", &["a0"]).await;
    block(&a, &a.pull_one("q", "5m").await).await;
    for round in 0..40 {
        b.on("q", "resume", json!({})).await.expect(200);
        send(&a, "q", &["b0"]).await;
        let leased = a.pull_one("q", "5m").await;
        b.on("q", "pause", json!({})).await.expect(200);
        // The window of a paused queue closes with its last lease, which ends at another point of each round's purge.
        let ack = async {
            tokio::time::sleep(Duration::from_micros(500 * round)).await;
            a.settle("q", "ack", &[leased]).await.expect(200)
        };
        let purged = tokio::join!(c.on("q", "purge", json!({})), ack).0.expect(200);
        assert!(purged["count"] == 0 && purged["remaining"] != 0, "round {round}: {purged}");
    }
}
