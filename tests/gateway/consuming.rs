//! Pull, ack and extend: the broker keeps a message until it is acked, and one consumer has it at a time.

use std::collections::HashSet;

use futures_util::future::join_all;
use lapin::{BasicProperties, types::AMQPValue};
use tokio::{io::AsyncWriteExt, net::TcpStream};

use crate::support::*;

#[tokio::test]
async fn a_pull_straight_after_a_confirm_returns_the_message() {
    for kind in ["quorum", "classic"] {
        let (gateway, queue) = with_queue(&format!("type = '{kind}'")).await;
        for _ in 0..50 {
            assert!(gateway.pull(&queue, json!({})).await.is_empty());
            let id = gateway.publish(&queue, "x").await;
            let pulled = gateway.post(&format!("/v1/queues/{queue}/pull"), &[], "").await.expect(200);
            assert_eq!(pulled["messages"][0]["id"], id);
        }
    }
}

#[tokio::test]
async fn a_pull_takes_only_what_it_asks_for_in_order() {
    let (gateway, queue) = with_queue("").await;
    gateway.fill(&queue, 700).await;
    let first = gateway.pull(&queue, json!({"max": 3})).await;
    assert_eq!(bodies(&first), ["0", "1", "2"]);
    assert_eq!(Amqp::shared().await.inspect(&queue).await.0, 697);
    let rest = gateway.pull(&queue, json!({"max": 1000, "wait": "60s", "body_encoding": "utf8"})).await;
    assert!(bodies(&rest).into_iter().eq((3..700).map(|n| n.to_string())));
}

#[tokio::test]
async fn an_acked_message_is_gone_and_the_ack_can_be_repeated() {
    let (mut gateway, queue) = with_unpersisted_leases("").await;
    gateway.fill(&queue, 2).await;
    let pulled = gateway.pull(&queue, json!({"max": 2, "body_encoding": "base64"})).await;
    assert_eq!(bodies(&pulled), ["MA==", "MQ=="]);
    for _ in 0..2 {
        assert_eq!(
            gateway.settle(&queue, "ack", &pulled[..1]).await.expect(200),
            json!({"results": [{"receipt": pulled[0]["receipt"]}]})
        );
    }
    gateway.stop().await;
    assert_eq!(Amqp::shared().await.take(&queue, 1).await.iter().map(body).collect::<Vec<_>>(), ["1"]);
}

#[tokio::test]
async fn an_expired_lease_spends_an_attempt_and_its_receipt_settles_nothing() {
    let name = unique("expiry");
    let mut gateway = Setup::new().without_persisted_leases().toml(&routed(&name)).start().await;
    let id =
        gateway.post(&format!("/v1/exchanges/{name}/messages?routing_key=routed"), &[], "x").await.expect(201)["id"]
            .clone();
    let first = gateway.pull_one(&name, "50ms").await;
    gateway.pull_one(&name, "50ms").await;
    let third = gateway.pull_one(&name, "5m").await;
    assert_eq!(json!([third["id"], third["attempt"], third["redelivered"]]), json!([id, 3, true]));
    assert_eq!(json!([third["exchange"], third["routing_key"], third["headers"]]), json!([name, "routed", {}]));
    for verb in ["ack", "extend"] {
        let answer = gateway.settle(&name, verb, std::slice::from_ref(&first)).await.problem(
            410,
            "lease-expired",
            "receipts[0]",
        );
        assert_eq!(answer["results"][0]["error"]["code"], "lease-expired");
    }

    // The count is in the broker, and a restart adds nothing to it.
    gateway.stop().await;
    let gateway = gateway.setup.start().await;
    gateway.settle(&name, "ack", &[third]).await.problem(410, "lease-expired", "");
    let again = gateway.pull(&name, json!({"max": 5, "wait": "60s"})).await;
    assert_eq!(again.iter().map(|it| &it["attempt"]).collect::<Vec<_>>(), [3]);
}

#[tokio::test]
async fn an_extended_lease_outlives_its_first_deadline() {
    let (gateway, queue) = with_queue("").await;
    gateway.fill(&queue, 2).await;
    let pulled = gateway.pull(&queue, json!({"max": 2, "visibility": "3s"})).await;
    let extend = |visibility| {
        gateway.on(&queue, "extend", json!({"receipts": [pulled[0]["receipt"]], "visibility": visibility}))
    };
    let extended = extend("10m").await.expect(200);
    assert!(text(&extended["results"][0]["lease_expires_at"]) > text(&pulled[0]["lease_expires_at"]));
    extend("13h").await.problem(400, "lease-too-long", "visibility");

    assert_eq!(gateway.pull_one(&queue, "5m").await["body"], "1");
    assert!(gateway.pull(&queue, json!({})).await.is_empty());
    extend("1ms").await.expect(200);
    assert_eq!(gateway.pull_one(&queue, "5m").await["body"], "0");
}

#[tokio::test]
async fn an_unpersisted_lease_may_not_outlast_the_broker_s_own_timeout() {
    let (gateway, queue) = with_unpersisted_leases("").await;
    let (amqp, foreign) = (Amqp::shared().await, unique("foreign"));
    amqp.declare(&foreign, "quorum", &[]).await;
    let long = json!({"visibility": "12h"});
    gateway.on(&foreign, "pull", long.clone()).await.problem(
        400,
        "lease-too-long",
        "consumer_timeout takes a message back after 30m",
    );
    if Node::shared().ctl(&["version"]).await.starts_with("3.10") {
        gateway.on(&queue, "pull", long).await.problem(400, "lease-too-long", "consumer_timeout");
    } else {
        gateway.on(&queue, "pull", long).await.expect(200);
        gateway.on(&queue, "pull", json!({"visibility": "13h"})).await.problem(400, "lease-too-long", "limits.lease");
    }
}

#[tokio::test]
async fn acks_ride_on_a_pull_and_a_failed_one_leases_nothing() {
    let (gateway, queue) = with_queue("").await;
    gateway.fill(&queue, 3).await;
    let first = gateway.pull_one(&queue, "5m").await;
    let second = gateway.pull(&queue, json!({"ack": [first["receipt"]]})).await;
    let only_acked = gateway.on(&queue, "pull", json!({"ack": [first["receipt"]], "visibility": "20h"})).await;
    assert_eq!(only_acked.problem(400, "lease-too-long", "")["results"], json!([{"receipt": first["receipt"]}]));
    gateway.settle(&queue, "extend", &[first]).await.expect(410);

    let answer = gateway.on(&queue, "pull", json!({"ack": [second[0]["receipt"], "0".repeat(32), "junk"]})).await;
    let results = &answer.problem(410, "lease-expired", "ack[1]")["results"];
    assert_eq!(
        [0, 1, 2].map(|n| results[n]["error"]["code"].as_str()),
        [None, Some("lease-expired"), Some("invalid-request")]
    );
    assert_eq!(Amqp::shared().await.count(&queue).await, 1);
}

#[tokio::test]
async fn a_receipt_works_only_on_its_own_queue() {
    let other = unique("other");
    let (gateway, queue) = with_queue(&format!("[[queues]]\nname = '{other}'")).await;
    gateway.publish(&queue, "x").await;
    gateway.publish(&other, "x").await;
    let (pulled, _) = (gateway.pull(&queue, json!({})).await, gateway.pull_one(&other, "5m").await);
    gateway.settle(&other, "ack", &pulled).await.expect(410);
    gateway.settle(&queue, "ack", &pulled).await.expect(200);
}

/// Without one, the death of a cluster's node strands the leases that were taken through it. The drill shows that.
#[tokio::test]
async fn a_consumer_stays_while_any_lease_is_open_and_takes_nothing() {
    let (gateway, queue) = with_unpersisted_leases("").await;
    tokio::join!(stays_anchored(&gateway, format!("{queue}.dlq")), stays_anchored(&gateway, queue));
}

async fn stays_anchored(gateway: &Gateway, queue: String) {
    let amqp = Amqp::shared().await;
    gateway.fill(&queue, 20).await;
    let mut leases = gateway.pull(&queue, json!({"max": 5, "visibility": "10m"})).await;
    leases.extend(gateway.pull(&queue, json!({"max": 5, "visibility": "10m"})).await);
    // A declaration's count would include the cancelled ones.
    let live = async || {
        let listed = Node::shared().ctl(&["list_consumers", "-s", "queue_name"]).await;
        listed.lines().filter(|line| *line == queue).count()
    };
    assert_eq!((amqp.count(&queue).await, live().await), (10, 1));
    for indexes in [&[9][..], &[0, 6, 4, 8], &[7, 5, 2, 3]] {
        for index in indexes.iter().copied() {
            gateway.settle(&queue, "ack", &leases[index..=index]).await.expect(200);
        }
        eventually("it has a consumer", async || live().await == 1).await;
    }
    gateway.settle(&queue, "ack", &leases[1..2]).await.expect(200);
    assert_eq!((amqp.count(&queue).await, live().await), (10, 0));
    let rest = gateway.pull(&queue, json!({"max": 10})).await;
    assert!(bodies(&rest).into_iter().eq((10..20).map(|n| n.to_string())));
    assert!(rest.iter().all(|message| message["redelivered"] == false));
}

#[tokio::test]
async fn steady_pulls_fetch_ahead_only_on_own_queues_and_give_the_rest_back() {
    let ((gateway, own), amqp, foreign) = (with_queue("").await, Amqp::shared().await, unique("foreign"));
    amqp.declare(&foreign, "quorum", &[]).await;
    for queue in [own, foreign] {
        gateway.fill(&queue, 3000).await;
        let worker = async |_| {
            for _ in 0..10 {
                let pulled = gateway.pull(&queue, json!({})).await;
                gateway.settle(&queue, "ack", &pulled).await.expect(200);
            }
        };
        join_all((0..64).map(worker)).await;
        if queue.starts_with("foreign") {
            assert_eq!(amqp.count(&queue).await, 2360);
        }
        amqp.counts(&queue, 2360).await;
        let rest = gateway.pull(&queue, json!({"max": 1000})).await;
        let numbers: std::collections::BTreeSet<usize> = bodies(&rest).iter().map(|it| it.parse().unwrap()).collect();
        assert!(numbers.into_iter().eq(640..1640));
        assert!(rest.iter().all(|message| message["attempt"] == 1));
    }
}

#[tokio::test]
async fn a_pull_straight_after_a_release_returns_the_message_unless_another_client_took_it() {
    let ((gateway, queue), amqp) = (with_queue("").await, Amqp::shared().await);
    for _ in 0..30 {
        let id = gateway.publish(&queue, "x").await;
        gateway.settle(&queue, "release", &gateway.pull(&queue, json!({})).await).await.expect(200);
        let again = gateway.pull(&queue, json!({})).await;
        assert_eq!(again.iter().map(|it| text(&it["id"])).collect::<Vec<_>>(), [id]);
        gateway.settle(&queue, "ack", &again).await.expect(200);
    }
    gateway.publish(&queue, "x").await;
    gateway.settle(&queue, "release", &gateway.pull(&queue, json!({})).await).await.expect(200);
    amqp.take(&queue, 1).await;
    assert!(gateway.pull(&queue, json!({})).await.is_empty());
}

#[tokio::test]
async fn a_long_poll_wakes_for_a_message_and_is_otherwise_empty() {
    let (gateway, queue) = with_queue("").await;
    assert!(gateway.pull(&queue, json!({"wait": "50ms"})).await.is_empty());
    let amqp = Amqp::shared().await;
    eventually("the first poll's consumer is gone", async || amqp.inspect(&queue).await.1 == 0).await;
    let publish = async {
        amqp.watched(&queue).await;
        gateway.publish(&queue, "x").await
    };
    let (pulled, id) = tokio::join!(gateway.pull(&queue, json!({"wait": "60s", "max": 10})), publish);
    assert_eq!(pulled[0]["id"], id);
}

#[tokio::test]
async fn a_long_poll_whose_client_has_gone_takes_nothing() {
    let (gateway, queue) = with_queue("").await;
    let (amqp, mut socket) = (Amqp::shared().await, TcpStream::connect(&gateway.address).await.unwrap());
    let request = format!(
        "POST /v1/queues/{queue}/pull HTTP/1.1\r\nHost: localhost\r\nContent-Length: 14\r\n\r\n{{\"wait\":\"60s\"}}"
    );
    socket.write_all(request.as_bytes()).await.unwrap();
    amqp.watched(&queue).await;
    drop(socket);
    eventually("the consumer is cancelled", async || amqp.inspect(&queue).await.1 == 0).await;
    gateway.publish(&queue, "x").await;
    let pulled = gateway.pull(&queue, json!({})).await;
    assert_eq!(json!([pulled[0]["attempt"], pulled[0]["redelivered"]]), json!([1, false]));
}

#[tokio::test]
async fn a_missing_queue_is_a_404_also_when_it_goes_during_a_poll() {
    let (gateway, amqp, queue) = (Setup::new().start().await, Amqp::shared().await, unique("missing"));
    let other = unique("other");
    amqp.declare(&other, "quorum", &[]).await;
    gateway.publish(&other, "x").await;
    let bystander = gateway.pull(&other, json!({"visibility": "10m"})).await;
    for kind in ["quorum", "classic", "quorum", "quorum", "quorum"] {
        gateway.on(&queue, "pull", json!({"wait": "60s"})).await.problem(404, "queue-not-found", &queue);
        amqp.declare(&queue, kind, &[]).await;
        gateway.publish(&queue, kind).await;
        assert_eq!(gateway.pull_one(&queue, "5m").await["body"], kind);
        let delete = async {
            amqp.watched(&queue).await;
            amqp.delete(&queue).await;
        };
        let (answer, ()) = tokio::join!(gateway.on(&queue, "pull", json!({"wait": "60s"})), delete);
        answer.problem(404, "queue-not-found", &queue);
    }
    gateway.settle(&other, "ack", &bystander).await.expect(200);
}

#[tokio::test]
async fn a_lost_link_is_a_503_and_hands_its_leases_back() {
    let (proxy, amqp, queue) = (Proxy::start().await, Amqp::shared().await, unique("cut"));
    let gateway = Setup::on(&proxy.url()).toml(&format!("[[queues]]\nname = '{queue}'")).start().await;
    gateway.publish(&queue, "x").await;
    let pulled = gateway.pull(&queue, json!({"visibility": "5m"})).await;
    let cut = async {
        amqp.has_consumers(&queue, 2).await;
        proxy.cut();
    };
    let (answer, ()) = tokio::join!(gateway.on(&queue, "pull", json!({"wait": "60s"})), cut);
    answer.problem(503, "broker-unavailable", "default");
    gateway.on(&queue, "pull", json!({})).await.problem(503, "broker-unavailable", "default");
    gateway.settle(&queue, "ack", &pulled).await.problem(410, "lease-expired", "");

    proxy.open();
    gateway.connected().await;
    let again = gateway.pull_one(&queue, "5m").await;
    assert_eq!(json!([again["id"], again["attempt"], again["redelivered"]]), json!([pulled[0]["id"], 1, true]));
    gateway.settle(&queue, "ack", &pulled).await.problem(410, "lease-expired", "");
}

#[tokio::test]
async fn large_messages_after_many_small_ones_are_neither_all_held_nor_lost() {
    let (amqp, (gateway, queue)) = (Amqp::shared().await, with_queue("").await);
    gateway.fill(&queue, 300).await;
    assert_eq!(gateway.pull(&queue, json!({"max": 300, "visibility": "10m"})).await.len(), 300);
    for _ in 0..300 {
        amqp.publish(&queue, &vec![b'x'; 1 << 20], Default::default()).await;
    }
    let request = pb::PullRequest {
        queue: queue.clone(),
        max: 1000,
        wait: seconds(60.0),
        visibility: seconds(600.0),
        ..Default::default()
    };
    let pulled = gateway.consumer().await.pull(request).await.unwrap().into_inner().messages.len() as u64;
    gateway.reaches(&queue, [300 - pulled, 300 + pulled, 0]).await;
    assert!(gateway.peak_memory() < 250 << 20, "{} MiB", gateway.peak_memory() >> 20);
    amqp.counts(&queue, 300 - pulled as usize).await;
    amqp.delete(&queue).await;
}

#[tokio::test]
async fn a_queue_that_is_slow_to_answer_a_count_is_not_taken_for_empty() {
    let (gateway, queue) = with_queue("").await;
    gateway.fill(&queue, 3).await;
    // It is unresponsive for two seconds out of every three, for a minute.
    let stall = format!(
        "spawn(fun() -> Q = list_to_atom(\"%2F_{queue}\"), \
         [begin sys:suspend(Q), timer:sleep(2000), sys:resume(Q), timer:sleep(1000) end || _ <- lists:seq(1, 20)] end)."
    );
    Node::shared().eval(&stall).await;
    eventually("a count has had to wait", async || {
        let began = std::time::Instant::now();
        assert_eq!(gateway.depths(&queue).await, [3, 0, 0]);
        began.elapsed().as_millis() > 500
    })
    .await;
    assert_eq!(gateway.pull(&queue, json!({"max": 3})).await.len(), 3);
}

#[tokio::test]
async fn a_channel_that_is_given_up_during_a_consume_hands_its_leases_back() {
    let (proxy, amqp, queue) = (Proxy::start().await, Amqp::shared().await, unique("late"));
    let setup = Setup::on(&format!("{}?heartbeat=600", proxy.url()));
    let gateway = setup.toml(&format!("[[queues]]\nname = '{queue}'")).start().await;
    gateway.fill(&queue, 3).await;
    let pulled = gateway.pull(&queue, json!({"max": 3, "visibility": "10m"})).await;
    proxy.deafen();
    // Before the last is settled, a consume makes another delivery's consumer the keepalive.
    gateway.settle(&queue, "ack", &pulled[2..]).await.problem(410, "lease-expired", "");
    proxy.open();
    amqp.counts(&queue, 3).await;
    let list = ["list_consumers", "-s", "queue_name"];
    eventually("its consumer is gone", async || !Node::shared().ctl(&list).await.lines().any(|it| it == queue)).await;
}

#[tokio::test]
async fn a_repeated_nack_shares_the_fate_of_the_first() {
    let (proxy, queue) = (Proxy::start().await, unique("twice"));
    let gateway = Setup::on(&proxy.url()).toml(&format!("[[queues]]\nname = '{queue}'")).start().await;
    gateway.publish(&queue, "x").await;
    let pulled = [gateway.pull_one(&queue, "5m").await];
    proxy.deafen();
    let (nack, answered) = (async || gateway.settle(&queue, "nack", &pulled).await, std::cell::Cell::new(false));
    let waiting = async || (nack().await, answered.set(true)).0;
    let cut = async {
        // The scrape is the third.
        eventually("both wait", async || answered.get() || gateway.metric("streams").await == Some(3.0)).await;
        proxy.cut();
    };
    let (first, second, ()) = tokio::join!(waiting(), waiting(), cut);
    for answer in [first, second, nack().await] {
        answer.problem(410, "lease-expired", "");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn competing_consumers_never_share_a_message() {
    let (first, queue) = with_queue("").await;
    let gateways = [first, Setup::new().start().await];
    let (seen, total) = (parking_lot::Mutex::new(HashSet::new()), 3000);
    let workers = join_all((0..12).map(async |worker: usize| {
        let mut ack = Vec::new();
        while seen.lock().len() < total {
            let options = json!({"max": 1 + worker * 3, "wait": "200ms", "visibility": "5m", "ack": ack});
            let pulled = gateways[worker % 2].pull(&queue, options).await;
            assert!(pulled.iter().all(|message| seen.lock().insert(message["body"].to_string())));
            ack = pulled.iter().map(|message| message["receipt"].clone()).collect();
        }
    }));
    tokio::time::timeout(PATIENCE, async { tokio::join!(gateways[0].fill(&queue, total), workers) }).await.unwrap();
}

#[tokio::test]
async fn thousands_of_leases_can_be_held_and_can_expire_together_with_no_repeat() {
    let (mut gateway, queue) = with_unpersisted_leases("").await;
    gateway.fill(&queue, 10_001).await;
    let mut batches = Vec::new();
    for _ in 0..10 {
        batches.push(gateway.pull(&queue, json!({"max": 1000, "visibility": "10m"})).await);
    }
    assert_eq!(gateway.pull(&queue, json!({"max": 5})).await.len(), 1);
    for batch in &batches[..3] {
        let receipts: Vec<&Value> = batch.iter().map(|it| &it["receipt"]).collect();
        gateway.on(&queue, "extend", json!({"receipts": receipts, "visibility": "1ms"})).await.expect(200);
    }
    let amqp = Amqp::shared().await;
    amqp.counts(&queue, 3000).await;
    gateway.stop().await;
    amqp.counts(&queue, 10_001).await;
}

#[tokio::test]
async fn leases_are_bounded_by_count_and_by_size() {
    for (setting, value) in [("limits.leases", "2"), ("limits.leased_size", "15KiB")] {
        let queue = unique("bounded");
        let gateway = Setup::new().set(setting, value).toml(&format!("[[queues]]\nname = '{queue}'")).start().await;
        for _ in 0..3 {
            gateway.publish(&queue, vec![b'x'; 10_000]).await;
        }
        let pulled = gateway.pull(&queue, json!({"max": 3})).await;
        assert_eq!(pulled.len(), 2);
        gateway.on(&queue, "pull", json!({})).await.problem(429, "too-many-leases", setting);
        assert_eq!(gateway.pull(&queue, json!({"ack": [pulled[0]["receipt"]], "wait": "60s"})).await.len(), 1);
    }
}

#[tokio::test]
async fn a_foreign_message_survives_a_retry_with_its_types() {
    let (gateway, amqp) = (Setup::new().start().await, Amqp::shared().await);
    let (queue, copied) = (unique("foreign"), unique("cc"));
    amqp.declare(&queue, "classic", &[]).await;
    amqp.declare(&copied, "classic", &[]).await;
    let kept = [
        ("short", AMQPValue::ShortInt(-3)),
        ("money", AMQPValue::DecimalValue(lapin::types::DecimalValue { scale: 2, value: 1250 })),
        ("raw", AMQPValue::LongString(vec![0xff].into())),
        ("when", AMQPValue::Timestamp(86_400)),
    ];
    let cc = ("CC", AMQPValue::FieldArray(vec![AMQPValue::LongString(copied.as_str().into())].into()));
    let headers = table(&[&kept[..], &[cc, ("consign-attempts", AMQPValue::Boolean(true))]].concat());
    let properties =
        BasicProperties::default().with_app_id("app".into()).with_user_id("guest".into()).with_headers(headers);
    amqp.publish(&queue, b"x", properties).await;

    let pulled = gateway.pull_one(&queue, "1ms").await;
    assert_eq!((pulled.get("id"), &pulled["attempt"]), (None, &json!(1)));
    let expected = json!({"short": -3, "money": "12.50", "raw": {"base64": "/w=="}, "when": "1970-01-02T00:00:00Z", "CC": [copied]});
    assert_eq!(json!([pulled["headers"], pulled["app_id"], pulled["user_id"]]), json!([expected, "app", "guest"]));

    let copy = amqp.take(&queue, 1).await.remove(0);
    let headers = copy.properties.headers().as_ref().unwrap().inner();
    assert!(kept.iter().all(|(name, value)| headers[*name] == *value), "{headers:?}");
    assert_eq!((copy.properties.app_id(), copy.properties.user_id()), (&Some("app".into()), &None));
    assert_eq!(headers["consign-user-id"], AMQPValue::LongString("guest".into()));
    assert_eq!(gateway_id(&copy).len(), 36);
    assert_eq!(amqp.count(&copied).await, 1);
}

#[tokio::test]
async fn a_declared_queue_never_drops_a_message_for_being_requeued() {
    let (gateway, queue) = with_queue("").await;
    gateway.publish(&queue, "x").await;
    let amqp = Amqp::shared().await;
    for _ in 0..25 {
        let got = amqp.channel.basic_get(queue.as_str().into(), Default::default()).await.unwrap().unwrap();
        got.reject(lapin::options::BasicRejectOptions { requeue: true }).await.unwrap();
        amqp.counts(&queue, 1).await;
    }
    assert_eq!(gateway.pull_one(&queue, "5m").await["attempt"], 1);
}
