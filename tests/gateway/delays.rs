//! Delays and backoff wait in the broker. How late they are is a matter for the benchmark.

use std::collections::HashSet;

use jiff::{SignedDuration, Timestamp};

use crate::support::*;

#[tokio::test]
async fn a_delayed_message_is_never_early_and_arrives_as_it_was_sent() {
    let (gateway, amqp) = isolated(&routed("q")).await;
    let soon = Timestamp::now() + SignedDuration::from_millis(1900);
    let options =
        [json!({"delay": "1ms"}), json!({"delay": "260ms"}), json!({"delay": "1.2s"}), json!({"deliver_at": soon})];
    let messages = options.map(|mut message| {
        let rest = json!({"exchange": "q", "routing_key": "routed", "body": "x", "headers": {"k": 1}, "ttl": "1h"});
        message.as_object_mut().unwrap().extend(rest.as_object().unwrap().clone());
        message
    });
    let results = gateway.json("/v1/publish", json!({"messages": messages})).await.expect(201)["results"].clone();
    assert!(time(&results[3]["deliver_at"]) >= soon);
    for _ in 0..4 {
        let pulled = gateway.pull_one("q", "5m").await;
        let result = results.as_array().unwrap().iter().find(|result| result["id"] == pulled["id"]).unwrap();
        assert!(Timestamp::now() >= time(&result["deliver_at"]), "{result} came early");
        let seen = json!([
            pulled["exchange"],
            pulled["routing_key"],
            pulled["headers"],
            pulled["attempt"],
            pulled["redelivered"]
        ]);
        assert_eq!(seen, json!(["q", "routed", {"k": 1}, 1, false]));
    }

    let past = gateway.post("/v1/queues/q/messages?deliver_at=2020-01-01T00:00:00%2B01:00", &[], "x").await.expect(201);
    assert_eq!((past.get("deliver_at"), amqp.count("q").await), (None, 1));
    let message = Some(pb::Message { queue: "q".into(), delay: seconds(366.0 * 86_400.0), ..Default::default() });
    let far = gateway.publisher().await.publish(pb::PublishRequest { message, ..Default::default() }).await.unwrap();
    assert!(far.get_ref().deliver_at.is_some());
    amqp.counts("consign.wait.18", 1).await;
}

#[tokio::test]
async fn a_ttl_counts_from_the_due_time() {
    let (gateway, amqp) = isolated("[[queues]]\nname = 'q'").await;
    let due = time(&gateway.post("/v1/queues/q/messages?delay=1s&ttl=1h", &[], "x").await.expect(201)["deliver_at"]);
    let properties = amqp.take("q", 1).await.remove(0).properties;
    let headers = properties.headers().as_ref().unwrap().inner();
    assert_eq!(headers["consign-expires-at"].as_long_long_int(), Some(due.as_millisecond() + 3_600_000));
    assert!(properties.expiration().is_some() && !headers.keys().any(|name| name.as_str().contains("death")));
}

#[tokio::test]
async fn the_destination_of_a_delayed_message_is_checked_on_acceptance() {
    let (gateway, amqp) = isolated("[[queues]]\nname = 'q'").await;
    gateway.post("/v1/exchanges/nope/messages?delay=1h", &[], "x").await.problem(404, "exchange-not-found", "nope");
    let messages = ["nope", "q"].map(|queue| json!({"queue": queue, "body": "", "delay": "1h"}));
    let answer =
        gateway.json("/v1/publish", json!({"messages": messages})).await.problem(404, "queue-not-found", "messages[0]");
    assert_eq!([&answer["results"][0]["state"], &answer["results"][1]["state"]], ["refused", "confirmed"]);
    amqp.counts("consign.wait.13", 1).await;
}

#[tokio::test]
async fn a_full_or_deleted_destination_holds_up_no_other_and_loses_nothing() {
    let (gateway, amqp) =
        isolated("[[queues]]\nname = 'full'\ntype = 'classic'\nmax_length = 1\n[[queues]]\nname = 'fine'").await;
    amqp.declare("deleted", "quorum", &[]).await;
    gateway.publish("full", "in the way").await;
    // More of each than the mover holds at once.
    for (queue, delay) in [("full", "5s"), ("deleted", "5s")] {
        let messages = vec![json!({"queue": queue, "body": "", "delay": delay}); 300];
        gateway.json("/v1/publish", json!({"messages": messages})).await.expect(201);
    }
    amqp.delete("deleted").await;
    gateway.publish("fine", "x").await;
    eventually("the deleted queue's are dead", async || gateway.depths("consign.due").await[2] == 300).await;
    gateway.settle("fine", "nack", &[gateway.pull_one("fine", "5m").await]).await.expect(200);
    assert_eq!(gateway.pull_one("fine", "5m").await["attempt"], 2);

    assert_eq!(gateway.queue_names("contains=due").await, ["consign.due"]);
    let letter = &gateway.dead("consign.due", "max=1").await[0];
    assert_eq!(json!([letter["death"]["cause"], letter["routing_key"]]), json!(["undeliverable", "deleted"]));
    assert!(text(&letter["death"]["reason"]).contains("queue-not-found"));
    amqp.declare("deleted", "quorum", &[]).await;
    assert_eq!(gateway.on("consign.due", "dead/redrive", json!({"all": true})).await.expect(200)["count"], 300);
    amqp.counts("deleted", 300).await;
    assert_eq!(gateway.queue_names("contains=due").await, [""; 0]);
    assert_eq!(amqp.take("full", 301).await.iter().map(gateway_id).collect::<HashSet<_>>().len(), 301);
}

#[tokio::test]
async fn waiting_messages_survive_the_death_of_gateway_and_broker() {
    let mut node = Node::start("");
    let mut gateway = Setup::on(&node.url()).toml("[[queues]]\nname = 'q'").start().await;
    gateway.fill("q", 50).await;
    let pulled = gateway.pull("q", json!({"max": 50})).await;
    let receipts: Vec<&Value> = pulled.iter().map(|it| &it["receipt"]).collect();
    gateway.on("q", "nack", json!({"receipts": receipts, "delay": "3s"})).await.expect(200);
    let delayed: Vec<Value> = (50..250)
        .map(|n| json!({"queue": "q", "body": n.to_string(), "delay": format!("{}ms", n * 20 - 999)}))
        .collect();
    gateway.json("/v1/publish", json!({"messages": delayed})).await.expect(201);
    node.kill();
    let offline = gateway.publish_async("/v1/queues/q/messages?delay=1h", "accepted with the broker down").await;
    gateway.kill();

    node.restart();
    let (_gateway, amqp) = (gateway.setup.start().await, Amqp::to(&node.url()).await);
    let mut missing: HashSet<String> = (0..250).map(|n| n.to_string()).collect();
    amqp.take_until("q", |delivery| missing.remove(&body(delivery)) && missing.is_empty()).await;
    assert_eq!(gateway_id(&amqp.take("consign.wait.13", 1).await[0]), offline);
}

#[tokio::test]
async fn wait_queues_that_were_deleted_come_back() {
    let (gateway, amqp) = isolated("[[queues]]\nname = 'q'\nbackoff.initial = '250ms'").await;
    gateway.publish("q", "x").await;
    for name in ["consign.wait.0", "consign.due"] {
        amqp.delete(name).await;
        eventually("waits can end", async || gateway.get("/v1/queues/consign.due").await.status == 200).await;
        gateway.settle("q", "nack", &[gateway.pull_one("q", "5m").await]).await.expect(200);
        amqp.counts("q", 1).await;
    }
}

#[tokio::test]
async fn a_retry_goes_to_a_queue_that_is_nearly_full_and_has_refused_nothing() {
    let toml = "[[queues]]\nname = 'q'\nmax_length = 10\n[[exchanges]]\nname = 'x'";
    let (gateway, _) = isolated(&format!("publish = {{ max_attempts = 1000, backoff.max = '1s' }}\n{toml}")).await;
    gateway.fill("q", 9).await;
    let id = gateway.publish_async("/v1/exchanges/x/messages", "unroutable at first").await;
    eventually("it has failed", async || gateway.message(&id).await.to_string().contains("unroutable:")).await;
    gateway.send("PUT", "/v1/bindings", json!({"exchange": "x", "queue": "q"})).await.expect(200);
    gateway.reaches("q", [10, 0, 0]).await;
}

#[tokio::test]
async fn a_message_waits_without_its_priority_and_arrives_with_it() {
    let (gateway, amqp) = isolated("[[queues]]\nname = 'q'").await;
    // A wait queue would put it at its head, where it holds up those that are due before it.
    gateway.post("/v1/queues/q/messages?delay=1h&priority=9", &[], "x").await.expect(201);
    assert_eq!(*amqp.take("consign.wait.13", 1).await[0].properties.priority(), None);
    gateway.post("/v1/queues/q/messages?delay=800ms&priority=9", &[], "x").await.expect(201);
    let arrived = amqp.take("q", 1).await.remove(0).properties;
    assert_eq!(*arrived.priority(), Some(9));
    assert!(!arrived.headers().as_ref().unwrap().contains_key("consign-priority"));
}

/// Ready and unacked.
async fn messages_in(node: &Node, queue: &str) -> usize {
    let script = format!(
        r#"{{ok, Q}} = rabbit_amqqueue:lookup(rabbit_misc:r(<<"/">>, queue, <<"{queue}">>)),
        {{ok, {{_, Count}}, _}} = ra:local_query(amqqueue:get_pid(Q), fun rabbit_fifo:query_messages_total/1), Count."#
    );
    node.eval(&script).await.parse().unwrap()
}

/// Sends a delayed message to the queue `fine`, and waits for it.
async fn pass_a_delayed_message(gateway: &Gateway, delay: &str) {
    gateway.post(&format!("/v1/queues/fine/messages?delay={delay}"), &[], "small").await.expect(201);
    assert_eq!(gateway.pull_one("fine", "5m").await["body"], "small");
}

#[tokio::test]
async fn messages_for_a_full_queue_are_not_published_again_and_again() {
    let node = Node::start("");
    let toml = "[[queues]]\nname = 'full'\ntype = 'classic'\nmax_length = 1\n[[queues]]\nname = 'fine'";
    let gateway = Setup::on(&node.url()).toml(toml).start().await;
    gateway.publish("full", "in the way").await;
    let messages = vec![json!({"queue": "full", "body": "", "delay": "4s"}); 500];
    gateway.json("/v1/publish", json!({"messages": messages})).await.expect(201);
    let script = "maps:get(messages_received_total, maps:get(#{protocol => amqp091}, rabbit_global_counters:overview(), \
                  maps:get([{protocol, amqp091}], rabbit_global_counters:overview(), none))).";
    let published = async || node.eval(script).await.parse::<usize>().unwrap();
    // How many wait queues a message passes before it is due depends on the machine's speed, so those are not counted.
    pass_a_delayed_message(&gateway, "6s").await;
    let once_due = published().await;
    assert!(once_due >= 500, "the broker received only {once_due} publishes");
    pass_a_delayed_message(&gateway, "4s").await;
    let again = published().await - once_due;
    assert!(again < 500, "the broker received {again} more publishes");

    // One message there would make the broker keep all that pass through it later.
    assert_eq!(messages_in(&node, "consign.due").await, 0);
    assert!(gateway.alert("queue-full").await.contains(r#"queue "full""#));
}

#[tokio::test]
async fn due_messages_above_a_lowered_size_limit_hold_up_no_other_and_move_when_it_is_raised() {
    let node = Node::start("");
    let limit = async |bytes: usize| {
        let script = format!(
            "application:set_env(rabbit, max_message_size, {bytes}), persistent_term:put(max_message_size, {bytes})."
        );
        node.eval(&script).await
    };
    let setup = Setup::on(&node.url()).toml("[[queues]]\nname = 'q'\n[[queues]]\nname = 'fine'");
    let mut gateway = setup.set("publish", "{ max_attempts = 2, backoff.max = '2s' }").start().await;
    let messages = vec![json!({"queue": "q", "body": "x".repeat(8000), "delay": "17s"}); 300];
    let answer = gateway.json("/v1/publish", json!({"messages": messages})).await.expect(201);
    let ids: HashSet<String> = answer["results"].as_array().unwrap().iter().map(|it| text(&it["id"]).into()).collect();
    gateway.stop().await;
    limit(5000).await;

    let mut gateway = gateway.setup.start().await;
    gateway.logged("oversized-messages").await;
    eventually("all are held", async || gateway.get("/v1/status").await.json.to_string().contains("300 due messages"))
        .await;
    pass_a_delayed_message(&gateway, "1s").await;
    assert!(!gateway.log().contains("dead letter"));
    eventually("consign.due is empty", async || messages_in(&node, "consign.due").await == 0).await;

    gateway.stop().await;
    let gateway = gateway.setup.start().await;
    assert!(gateway.listed("state=parked").await.is_empty());
    limit(50_000).await;
    gateway.reaches("q", [300, 0, 0]).await;
    let arrived = Amqp::to(&node.url()).await.take("q", 300).await;
    assert!(arrived.iter().all(|delivery| delivery.data == [b'x'; 8000]));
    assert_eq!(arrived.iter().map(gateway_id).collect::<HashSet<_>>(), ids);
}

#[tokio::test]
async fn a_message_that_is_cancelled_while_it_is_too_large_for_the_broker_is_dropped() {
    let node = Node::start("");
    let setup = Setup::on(&node.url()).toml("[[queues]]\nname = 'q'").set("publish.backoff.max", "1s");
    let mut gateway = setup.start().await;
    let id = gateway.post("/v1/queues/q/messages?delay=1h", &[], "x".repeat(8000)).await.expect(201)["id"].take();
    gateway.stop().await;
    // Its first wait ends early.
    let amqp = Amqp::to(&node.url()).await;
    let waiting = amqp.take("consign.wait.13", 1).await.remove(0);
    amqp.publish("consign.due", &waiting.data, waiting.properties.clone()).await;
    let script = "application:set_env(rabbit, max_message_size, 5000), persistent_term:put(max_message_size, 5000).";
    node.eval(script).await;

    let gateway = setup.start().await;
    gateway.alert("oversized-messages").await;
    assert_eq!(gateway.listed("state=pending").await.len(), 1);
    gateway.send("DELETE", &format!("/v1/messages/{}", text(&id)), json!({})).await.expect(200);
    eventually("the journal has dropped it", async || gateway.listed("state=pending").await.is_empty()).await;
    assert_eq!([amqp.count("consign.wait.13").await, amqp.count("q").await], [0, 0]);
}

#[tokio::test]
async fn a_retry_comes_back_although_a_renewal_of_its_wait_queue_has_expired_it() {
    let setup = Setup::isolated().await.toml("[[queues]]\nname = 'q'").set("brokers.default.check_interval", "1s");
    let gateway = setup.start().await;
    gateway.publish("q", "retried").await;
    let receipt = gateway.pull_one("q", "1m").await["receipt"].take();
    gateway.on("q", "nack", json!({"receipts": [receipt], "delay": "9s"})).await.expect(200);

    // It moves the message's expiry into the past, and leaves the queue's timer. So the next get comes before the timer.
    let script = format!(
        r#"{{ok, Queue}} = rabbit_amqqueue:lookup(rabbit_misc:r(<<"{}">>, queue, <<"consign.wait.5">>)),
        Now = os:system_time(millisecond),
        Expire = fun
            E(Time) when is_integer(Time), Time > Now + 1000, Time < Now + 9000 -> Now;
            E([Head | Tail]) -> [E(Head) | E(Tail)];
            E(Tuple) when is_tuple(Tuple) -> list_to_tuple(E(tuple_to_list(Tuple)));
            E(Map) when is_map(Map) -> maps:map(fun(_, Value) -> E(Value) end, Map);
            E(Other) -> Other
        end,
        sys:replace_state(amqqueue:get_pid(Queue), Expire), ok"#,
        vhost_of(&setup.url())
    );
    Node::shared().eval(&script).await;
    assert_eq!(gateway.pull_one("q", "1m").await["body"], "retried");
}
