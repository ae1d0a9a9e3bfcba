//! A full queue parks nothing, and does no harm to the other queues of its exchange.

use std::collections::BTreeSet;

use lapin::{BasicProperties, types::AMQPValue};

use crate::support::*;

const QUICK: &str = "publish = { max_attempts = 2, backoff = { initial = '50ms', max = '500ms' } }\n";

/// The exchange `billing`, bound to the queues `billing` and `small`. `settings` continue the table of `small`.
fn two_queues(settings: &str) -> String {
    format!("{}{}", routed("billing"), bound("small", settings))
}

fn bound(queue: &str, settings: &str) -> String {
    format!(
        "[[queues]]\nname = '{queue}'\n{settings}\n\
         [[bindings]]\nexchange = 'billing'\nqueue = '{queue}'\nrouting_key = 'routed'\n"
    )
}

fn numbers(count: usize) -> Vec<String> {
    (0..count).map(|n| n.to_string()).collect()
}

async fn publish_events(gateway: &Gateway, count: usize, query: &str) -> Vec<String> {
    let path = format!("/v1/exchanges/billing/messages?routing_key=routed&{query}");
    let mut ids = Vec::new();
    for body in numbers(count) {
        ids.push(gateway.publish_async(&path, body).await);
    }
    ids
}

/// Pulls and acks one at a time, and checks that each shows the route of its publish.
async fn work_off(gateway: &Gateway, queue: &str, count: usize) -> Vec<String> {
    let mut bodies = Vec::new();
    for _ in 0..count {
        let message = gateway.pull_one(queue, "5m").await;
        assert_eq!(
            json!([message["exchange"], message["routing_key"], message["headers"]]),
            json!(["billing", "routed", {}])
        );
        bodies.push(text(&message["body"]).into());
        gateway.settle(queue, "ack", &[message]).await.expect(200);
    }
    bodies
}

async fn contents(amqp: &Amqp, queue: &str) -> Vec<String> {
    amqp.take_all(queue).await.iter().map(body).collect()
}

async fn has_tried(gateway: &Gateway, id: &str, attempts: u64) {
    eventually("it has been tried", async || gateway.message(id).await["attempts"].as_u64() >= Some(attempts)).await;
}

async fn has_sent_all(gateway: &Gateway) {
    eventually("nothing is pending", async || gateway.listed("state=pending").await.is_empty()).await;
    assert!(gateway.listed("state=parked").await.is_empty());
}

async fn declare_bounded(amqp: &Amqp, queue: &str, length: i32, overflow: &str) {
    let arguments = [
        ("x-max-length", AMQPValue::LongInt(length)),
        ("x-overflow", AMQPValue::LongString(overflow.into())),
        ("x-dead-letter-exchange", AMQPValue::LongString("".into())),
        ("x-dead-letter-routing-key", AMQPValue::LongString(format!("{queue}-refused").as_str().into())),
    ];
    amqp.declare(&format!("{queue}-refused"), "classic", &[]).await;
    amqp.declare(queue, "classic", &arguments).await;
}

#[tokio::test]
async fn a_group_passes_a_full_queue_and_reaches_every_queue_once_and_in_order_across_a_restart() {
    for settings in ["max_length = 3", "max_length = 3\ntype = 'classic'", "max_length = 3\nordered = true"] {
        let roomy = bound("roomy", "max_length = 1000000");
        let (mut gateway, amqp) = isolated(&format!("{QUICK}{}{roomy}", two_queues(settings))).await;
        amqp.declare("unknown", "quorum", &[]).await;
        amqp.bind("billing", "unknown", "routed").await;
        let ids = publish_events(&gateway, 8, "group=g").await;
        amqp.counts("billing", 8).await;
        has_tried(&gateway, &ids[7], 1).await;
        let waiting = gateway.listed("state=pending").await;
        has_tried(&gateway, &waiting[0], 4).await;
        assert!(text(&gateway.message(&ids[7]).await["last_error"]).contains(r#"queue "small""#));
        assert!(gateway.alert("queue-full").await.contains(r#"queue "small""#));

        gateway.stop().await;
        let gateway = gateway.setup.start().await;
        assert_eq!(work_off(&gateway, "small", 8).await, numbers(8), "{settings}");
        has_sent_all(&gateway).await;
        for queue in ["billing", "roomy", "unknown"] {
            assert_eq!(contents(&amqp, queue).await, numbers(8), "{queue} beside {settings}");
        }
        assert_eq!(gateway.depths("small").await, [0; 3]);
    }
}

#[tokio::test]
async fn a_group_keeps_its_order_in_a_full_queue_that_is_being_worked_off() {
    let (gateway, amqp) = isolated(&format!("{QUICK}{}", two_queues("max_length = 3\ntype = 'classic'"))).await;
    publish_events(&gateway, 5, "group=first").await;
    amqp.counts("billing", 5).await;
    let (_, mut seen) = tokio::join!(publish_events(&gateway, 60, "group=first"), work_off(&gateway, "small", 65));
    assert_eq!(seen.split_off(5), numbers(60));
    has_sent_all(&gateway).await;
    assert_eq!(contents(&amqp, "billing").await, [numbers(5), numbers(60)].concat());
}

#[tokio::test]
async fn a_copy_that_is_ahead_of_its_turn_in_a_queue_is_dropped_only_there() {
    let (gateway, amqp) = isolated("[[queues]]\nname = 'plain'\n[[queues]]\nname = 'ordered'\nordered = true").await;
    for queue in ["plain", "ordered"] {
        for (body, not_for) in [("early", queue), ("wanted", "another")] {
            let names = AMQPValue::FieldArray(vec![AMQPValue::LongString(not_for.into())].into());
            let properties = BasicProperties::default().with_headers(table(&[("consign-not-for", names)]));
            amqp.publish(queue, body.as_bytes(), properties).await;
        }
        assert_eq!(gateway.pull_one(queue, "5m").await["body"], "wanted");
        gateway.reaches(queue, [0, 1, 0]).await;
    }
}

#[tokio::test]
async fn with_the_management_api_a_full_queue_of_any_client_or_policy_holds_up_no_other() {
    let (node, management_url) = Node::with_management();
    let setup = Setup::on(&node.url()).toml(QUICK).toml(&two_queues("type = 'classic'"));
    node.ctl(&["set_policy", "short", "^small$", r#"{"max-length": 3}"#]).await;
    let gateway = setup.set("brokers.default.management_url", &management_url).start().await;
    let amqp = Amqp::to(&node.url()).await;
    declare_bounded(&amqp, "theirs", 2, "reject-publish").await;
    amqp.declare("audit", "quorum", &[]).await;
    for queue in ["theirs", "audit"] {
        amqp.bind("billing", queue, "routed").await;
    }
    // A consumer that is stuck on its first message.
    amqp.channel.basic_qos(1, Default::default()).await.unwrap();
    let stuck = amqp.channel.basic_consume("theirs".into(), "".into(), Default::default(), table(&[])).await.unwrap();

    publish_events(&gateway, 8, "group=g").await;
    amqp.counts("billing", 8).await;
    assert_eq!(work_off(&gateway, "small", 8).await, numbers(8));
    assert_eq!(amqp.take("theirs", 7).await.iter().map(body).collect::<Vec<_>>(), numbers(8)[1..]);
    has_sent_all(&gateway).await;
    for queue in ["billing", "audit"] {
        assert_eq!(contents(&amqp, queue).await, numbers(8), "{queue}");
    }
    drop(stuck);
}

#[tokio::test]
async fn delayed_messages_go_again_only_to_the_queues_that_refused_them() {
    let second = bound("second", "max_length = 2\ntype = 'classic'");
    let (mut gateway, amqp) =
        isolated(&format!("{QUICK}{}{second}", two_queues("max_length = 1\ntype = 'classic'"))).await;
    for queue in ["small", "second", "second"] {
        gateway.publish(queue, "in the way").await;
    }
    publish_events(&gateway, 6, "delay=1s").await;
    amqp.counts("billing", 6).await;
    gateway.alert("queue-full").await;
    gateway.stop().await;

    let gateway = gateway.setup.start().await;
    for queue in ["second", "small"] {
        gateway.post(&format!("/v1/queues/{queue}/purge"), &[], "").await.expect(200);
        assert_eq!(BTreeSet::from_iter(work_off(&gateway, queue, 6).await), BTreeSet::from_iter(numbers(6)));
    }
    assert_eq!(amqp.count("billing").await, 6);
    assert_eq!(gateway.depths("consign.due").await[2], 0);
}

#[tokio::test]
async fn a_full_queue_that_the_gateway_does_not_know_gets_every_message_and_one_message_tries_for_all() {
    for query in ["", "delay=500ms"] {
        let settings = "publish = { max_attempts = 2, backoff = { initial = '1s', max = '1s' } }\n";
        let (gateway, amqp) = isolated(&format!("{settings}{}", two_queues("max_length = 1000"))).await;
        declare_bounded(&amqp, "unknown", 30, "reject-publish").await;
        amqp.bind("billing", "unknown", "routed").await;
        for _ in 0..30 {
            amqp.publish("unknown", b"in the way", Default::default()).await;
        }
        publish_events(&gateway, 20, query).await;
        // Each try shows in `billing`. A round of all the messages would come as twenty at once.
        let mut tries = 0;
        eventually("it has tried again", async || {
            tries = amqp.count("billing").await;
            tries >= 23
        })
        .await;
        assert!(tries < 40, "{tries}");
        assert!(gateway.alert("queue-full").await.contains("cannot name"));

        let arrived: BTreeSet<String> = amqp.take("unknown", 50).await[30..].iter().map(body).collect();
        assert_eq!(arrived, BTreeSet::from_iter(numbers(20)));
        has_sent_all(&gateway).await;
        assert_eq!(gateway.depths("consign.due").await[2], 0);
    }
}

#[tokio::test]
async fn a_tracked_message_that_one_queue_has_consumed_still_reaches_the_full_one() {
    let toml = format!("{QUICK}{}{}", routed("billing"), bound("small", "max_length = 1\ntype = 'classic'"));
    let (gateway, _) = isolated(&toml.replacen("name = 'billing'\n", "name = 'billing'\ntrack = '1h'\n", 1)).await;
    let ids = publish_events(&gateway, 2, "group=g").await;
    assert_eq!(work_off(&gateway, "billing", 2).await, numbers(2));
    gateway.becomes(&ids[0], "consumed").await;
    has_tried(&gateway, &ids[1], 5).await;
    assert_eq!(work_off(&gateway, "small", 2).await, numbers(2));
    gateway.becomes(&ids[1], "consumed").await;
}

#[tokio::test]
async fn what_a_deleted_queue_was_owed_is_dropped() {
    let setup =
        Setup::isolated().await.without_repairs().toml(QUICK).toml(&two_queues("max_length = 1\ntype = 'classic'"));
    let gateway = setup.start().await;
    let amqp = Amqp::to(&setup.url()).await;
    let ids = publish_events(&gateway, 4, "group=g").await;
    has_tried(&gateway, &ids[3], 1).await;
    amqp.delete("small").await;
    has_sent_all(&gateway).await;
    assert_eq!(contents(&amqp, "billing").await, numbers(4));
}

#[tokio::test]
async fn waiting_for_a_full_queue_makes_no_dead_letters_and_evicts_nothing() {
    let refusing = "max_length = 1\ntype = 'classic'\narguments = { x-overflow = 'reject-publish-dlx' }";
    let evicting = bound("latest", "max_length = 2\ntype = 'classic'\narguments = { x-overflow = 'drop-head' }");
    let (gateway, amqp) = isolated(&format!("{QUICK}{}{evicting}", two_queues(refusing))).await;
    declare_bounded(&amqp, "theirs", 1, "reject-publish-dlx").await;
    gateway.publish("theirs", "in the way").await;

    let event = publish_events(&gateway, 2, "group=g").await.remove(1);
    let direct = gateway.publish_async("/v1/queues/theirs/messages", "direct").await;
    has_tried(&gateway, &direct, 3).await;
    for queue in ["small", "theirs"] {
        gateway.post(&format!("/v1/queues/{queue}/messages?delay=300ms"), &[], "delayed").await.expect(201);
    }
    for id in [&event, &direct] {
        has_tried(&gateway, id, 12).await;
    }
    // Only the first send of each found out that its queue is full.
    assert_eq!(contents(&amqp, "small.dlq").await, ["1"]);
    assert_eq!(contents(&amqp, "theirs-refused").await, ["direct"]);
    assert_eq!(contents(&amqp, "latest").await, numbers(2));

    for (queue, expected) in [("small", ["0", "1", "delayed"]), ("theirs", ["delayed", "direct", "in the way"])] {
        let arrived: BTreeSet<String> = amqp.take(queue, 3).await.iter().map(body).collect();
        assert_eq!(Vec::from_iter(arrived), expected);
    }
    has_sent_all(&gateway).await;
}

#[tokio::test]
async fn a_backlog_that_a_policy_has_made_full_is_not_hidden_by_a_known_full_queue() {
    let setup = Setup::isolated().await.toml(QUICK).toml(&two_queues("max_length = 1\ntype = 'classic'"));
    let url = setup.url();
    Node::shared().ctl(&["set_policy", "-p", vhost_of(&url), "cap", "^billing$", r#"{"max-length": 999}"#]).await;
    let (gateway, amqp) = (setup.start().await, Amqp::to(&setup.url()).await);
    gateway.fill("billing", 1000).await;
    eventually("it is full", async || gateway.post("/v1/queues/billing/messages", &[], "").await.status != 201).await;
    gateway.publish("small", "in the way").await;

    let id = publish_events(&gateway, 1, "").await.remove(0);
    has_tried(&gateway, &id, 1).await;
    for queue in ["billing", "small"] {
        gateway.post(&format!("/v1/queues/{queue}/purge"), &[], "").await.expect(200);
    }
    has_sent_all(&gateway).await;
    assert_eq!([contents(&amqp, "billing").await, contents(&amqp, "small").await], [["0"], ["0"]]);
}

#[tokio::test]
async fn a_queue_that_is_only_nearly_full_hides_no_unknown_one() {
    for settings in ["max_length = 20", "max_length = 20\ntype = 'classic'"] {
        let (gateway, amqp) = isolated(&format!("{QUICK}{}", two_queues(settings))).await;
        declare_bounded(&amqp, "theirs", 1, "reject-publish").await;
        amqp.bind("billing", "theirs", "routed").await;
        gateway.publish("theirs", "in the way").await;
        gateway.fill("small", 16).await;

        let id = publish_events(&gateway, 1, "").await.remove(0);
        has_tried(&gateway, &id, 1).await;
        let mut in_small = contents(&amqp, "small").await;
        gateway.post("/v1/queues/theirs/purge", &[], "").await.expect(200);
        has_sent_all(&gateway).await;
        assert_eq!(contents(&amqp, "theirs").await, ["0"], "{settings}");
        in_small.extend(contents(&amqp, "small").await);
        assert_eq!(BTreeSet::from_iter(in_small), BTreeSet::from_iter(numbers(16)));
    }
}

#[tokio::test]
async fn a_queue_that_refuses_below_its_limit_explains_a_nack() {
    let (gateway, amqp) = isolated(&format!("{QUICK}{}", two_queues("max_length = 100"))).await;
    // The queue refuses only on the channels that it knew when it was full.
    for _ in 0..3 {
        gateway.post("/v1/exchanges/billing/messages?routing_key=routed", &[], "earlier").await.expect(201);
    }
    amqp.take("billing", 3).await;
    let is_refused = async || gateway.post("/v1/queues/small/messages", &[], "filler").await.status != 201;
    eventually("it is full", is_refused).await;
    while amqp.count("small").await > 95 {
        gateway.settle("small", "ack", &[gateway.pull_one("small", "5m").await]).await.expect(200);
    }

    let id = publish_events(&gateway, 1, "").await.remove(0);
    has_tried(&gateway, &id, 4).await;
    gateway.post("/v1/queues/small/purge", &[], "").await.expect(200);
    has_sent_all(&gateway).await;
    assert_eq!([contents(&amqp, "billing").await, contents(&amqp, "small").await], [["0"], ["0"]]);
}

#[tokio::test]
async fn a_group_passes_a_queue_that_refuses_below_its_limit_and_one_that_has_been_unbound() {
    let (gateway, amqp) = isolated(&format!("{QUICK}{}", routed("billing"))).await;
    let binding = json!({"exchange": "billing", "queue": "small", "routing_key": "routed"});
    gateway.put("/v1/queues/small", json!({"max_length": 20})).await.expect(201);
    assert!(gateway.put("/v1/bindings", binding.clone()).await.status < 300);
    publish_events(&gateway, 30, "group=g").await;
    amqp.counts("billing", 30).await;
    let surplus = amqp.count("small").await - 19;
    work_off(&gateway, "small", surplus).await;

    publish_events(&gateway, 4, "group=g").await;
    amqp.counts("billing", 34).await;
    assert!(gateway.send("DELETE", "/v1/bindings", binding).await.status < 300);
    publish_events(&gateway, 3, "group=g").await;
    amqp.counts("billing", 37).await;

    let owed = [&numbers(30)[surplus..], &numbers(4)].concat();
    assert_eq!(work_off(&gateway, "small", owed.len()).await, owed);
    has_sent_all(&gateway).await;
    assert_eq!(contents(&amqp, "billing").await, [numbers(30), numbers(4), numbers(3)].concat());
    assert_eq!(gateway.depths("small").await, [0; 3]);
}

#[tokio::test]
async fn a_management_api_that_is_down_rules_out_no_unknown_queue() {
    let dead_url = Proxy::dead_url().await.replace("amqp://guest:guest@", "http://").replace("/%2f", "");
    let setup = Setup::isolated().await.toml(QUICK).toml(&two_queues("max_length = 1\ntype = 'classic'"));
    let gateway = setup.set("brokers.default.management_url", &dead_url).start().await;
    let amqp = Amqp::to(&gateway.setup.url()).await;
    declare_bounded(&amqp, "theirs", 1, "reject-publish").await;
    amqp.bind("billing", "theirs", "routed").await;
    for queue in ["small", "theirs"] {
        gateway.publish(queue, "in the way").await;
    }

    let id = publish_events(&gateway, 1, "").await.remove(0);
    has_tried(&gateway, &id, 1).await;
    for queue in ["theirs", "small"] {
        gateway.post(&format!("/v1/queues/{queue}/purge"), &[], "").await.expect(200);
    }
    has_sent_all(&gateway).await;
    assert_eq!(contents(&amqp, "theirs").await, ["0"]);
}
