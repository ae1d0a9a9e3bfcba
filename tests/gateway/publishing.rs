//! Each message gets its own outcome, and arrives as it was sent.

mod full_queues;

use std::collections::HashSet;

use base64::{Engine, prelude::BASE64_STANDARD};
use futures_util::{StreamExt, stream};
use lapin::types::AMQPValue;

use crate::support::*;

#[tokio::test]
async fn any_bytes_go_in_by_either_protocol_and_come_out_unchanged() {
    let (gateway, queue) = with_queue("").await;
    let (amqp, mut publisher) = (Amqp::shared().await, gateway.publisher().await);
    let mut consumer = gateway.consumer().await.max_decoding_message_size(5 << 20);
    let bodies = [vec![], (0..=255).collect(), "é\r\n\0\"\\😀".into(), noise(1, 16_385), noise(2, 4 << 20)];

    for body in bodies {
        let message = pb::Message { queue: queue.clone(), body: body.clone().into(), ..Default::default() };
        let encoded = json!({"queue": queue, "body": BASE64_STANDARD.encode(&body), "body_encoding": "base64"});
        for _ in 0..3 {
            gateway.publish(&queue, body.clone()).await;
            gateway.json("/v1/publish", json!({"messages": [encoded]})).await.expect(201);
            publisher
                .publish(pb::PublishRequest { message: Some(message.clone()), ..Default::default() })
                .await
                .unwrap();
        }
        for _ in 0..3 {
            let pulled = gateway.pull_one(&queue, "5m").await;
            let bytes = match text(&pulled["body_encoding"]) {
                "utf8" => text(&pulled["body"]).into(),
                _ => BASE64_STANDARD.decode(text(&pulled["body"])).unwrap(),
            };
            assert!(bytes == body);
            assert_eq!(pulled["body_encoding"] == "utf8", str::from_utf8(&body).is_ok());
        }
        for _ in 0..3 {
            let pulled = consumer.pull(pb::PullRequest {
                queue: queue.clone(),
                visibility: seconds(300.0),
                ..Default::default()
            });
            assert!(pulled.await.unwrap().into_inner().messages[0].body == body);
        }
        for _ in 0..3 {
            let got = amqp.channel.basic_get(queue.as_str().into(), Default::default()).await.unwrap().unwrap();
            assert!(got.data == body);
        }
    }
}

#[tokio::test]
async fn properties_and_typed_headers_reach_both_kinds_of_consumer() {
    let name = unique("typed");
    let gateway = Setup::new().toml(&routed(&name)).start().await;
    let own = json!({"Tenant": "é", "n": -7, "f": 1.5, "yes": true, "none": null, "list": [1, "a"], "t": {"k": []}});
    let path = format!(
        "/v1/exchanges/{name}/messages?routing_key=routed&correlation_id=c%2F1&reply_to=back&type=order&priority=3&ttl=1h"
    );
    let trace = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01";
    let own_text = own.to_string();
    let headers = [
        ("Content-Type", "application/x-thing"),
        ("Content-Encoding", "gzip"),
        ("Consign-Headers", own_text.as_str()),
        ("traceparent", trace),
        ("Ce-Id", "42"),
    ];
    let id = gateway.post(&path, &headers, "x").await.expect(201)["id"].clone();
    let second = gateway.post(&format!("{path}&message_id=mine"), &headers, "x").await.expect(201);

    let mut pulled = gateway.pull_one(&name, "5m").await;
    for varying in ["receipt", "lease_expires_at", "lease_extendable_until", "published_at"] {
        assert!(pulled.as_object_mut().unwrap().remove(varying).is_some(), "{varying}");
    }
    let mut expected = json!({
        "id": id, "message_id": id, "attempt": 1, "redelivered": false, "body": "x", "body_encoding": "utf8",
        "content_type": "application/x-thing", "content_encoding": "gzip", "correlation_id": "c/1", "reply_to": "back",
        "type": "order", "priority": 3, "exchange": name, "routing_key": "routed", "headers": own,
    });
    expected["headers"]["traceparent"] = json!(trace);
    expected["headers"]["ce-id"] = json!("42");
    assert_eq!(pulled, expected);

    let delivery = Amqp::shared().await.take(&name, 1).await.remove(0);
    let (properties, headers) = (&delivery.properties, delivery.properties.headers().as_ref().unwrap().inner());
    assert_eq!(gateway_id(&delivery), second["id"]);
    assert_eq!((properties.message_id(), properties.delivery_mode()), (&Some("mine".into()), &Some(2)));
    assert!(
        (3_000_000..=3_600_000).contains(&properties.expiration().as_ref().unwrap().as_str().parse::<u32>().unwrap())
    );
    let typed =
        [AMQPValue::LongString("é".into()), AMQPValue::LongLongInt(-7), AMQPValue::Double(1.5), AMQPValue::Void];
    assert_eq!(["Tenant", "n", "f", "none"].map(|name| headers[name].clone()), typed);
}

#[tokio::test]
async fn json_in_a_batch_is_sent_verbatim() {
    let (gateway, queue) = with_queue("").await;
    let exact = r#"{"z": 1.10,  "a": 123456789012345678901234567890}"#;
    let batch =
        format!(r#"{{"messages": [{{"queue": "{queue}", "json": {exact}}}, {{"queue": "{queue}", "json": null}}]}}"#);
    gateway.post("/v1/publish", &[], batch).await.expect(201);
    let pulled = gateway.pull(&queue, json!({"max": 5})).await;
    assert_eq!(pulled.iter().map(|it| text(&it["body"])).collect::<Vec<_>>(), [exact, "null"]);
    assert_eq!(pulled[0]["content_type"], "application/json");
}

#[tokio::test(flavor = "multi_thread")]
async fn twenty_thousand_concurrent_publishes_each_get_their_own_outcome() {
    let name = unique("verdicts");
    let gateway = Setup::new().toml(&routed(&name)).start().await;
    let key = |number: usize| if number % 5 == 3 { "lost" } else { "routed" };

    // Half come one to a request, and half down a stream. All share one message id, which so cannot tell them apart.
    let path = format!("/v1/exchanges/{name}/messages?timeout=60s&message_id=same&routing_key=");
    let load = Load::start(&gateway, 200, 10_000, move |number| format!("{path}{}", key(number)));
    let exchange = name.clone();
    let requests = stream::iter(10_000..20_000).map(move |number| pb::PublishStreamRequest {
        sequence: number as u64,
        timeout: seconds(60.0),
        message: Some(pb::Message {
            exchange: exchange.clone(),
            routing_key: key(number).into(),
            message_id: "same".into(),
            body: number.to_string().into(),
            ..Default::default()
        }),
        ..Default::default()
    });
    let streamed = gateway.publisher().await.publish_stream(requests).await.unwrap().into_inner();
    let streamed =
        streamed.map(Result::unwrap).map(|it| (it.sequence as usize, it.error.map_or(it.state, |error| error.code)));
    let mut outcomes: Vec<(usize, String)> = streamed.collect().await;
    for (number, answer) in load.finish().await {
        let json = answer.unwrap().json;
        outcomes.push((number, text(json.get("code").unwrap_or(&json["state"])).into()));
    }

    assert_eq!(outcomes.len(), 20_000);
    let wrong = outcomes
        .iter()
        .filter(|(number, outcome)| outcome != if key(*number) == "lost" { "unroutable" } else { "confirmed" });
    assert_eq!(wrong.collect::<Vec<_>>(), Vec::<&(usize, String)>::new());
    let mut arrived: Vec<usize> =
        Amqp::shared().await.take_all(&name).await.iter().map(|it| body(it).parse().unwrap()).collect();
    arrived.sort_unstable();
    assert!(arrived.into_iter().eq((0..20_000).filter(|number| key(*number) == "routed")));
    assert_eq!(gateway.leftovers().await, 0);
}

#[tokio::test]
async fn a_batch_gives_each_outcome_in_order_and_the_first_failure_as_its_status() {
    let name = unique("batch");
    let gateway = Setup::new().toml(&routed(&name)).start().await;
    let messages = json!([
        {"queue": name, "body": "a"},
        {"exchange": name, "routing_key": "lost", "body": "b"},
        {"queue": unique("missing"), "body": "c"},
        {"exchange": unique("missing"), "body": "d"},
    ]);
    let answer =
        gateway.json("/v1/publish", json!({"messages": messages})).await.problem(422, "unroutable", "messages[1]");
    let results = answer["results"].as_array().unwrap();
    let outcomes: Vec<Value> =
        results.iter().map(|it| json!([it["state"], it["error"]["code"], it["id"].is_string()])).collect();
    let expected = json!([
        ["confirmed", null, true],
        ["refused", "unroutable", false],
        ["refused", "queue-not-found", false],
        ["refused", "exchange-not-found", false],
    ]);
    assert_eq!(json!(outcomes), expected);
    assert_eq!(gateway.leftovers().await, 0);
}

#[tokio::test]
async fn batches_keep_their_order_whether_or_not_anyone_waits() {
    let (gateway, queue) = with_queue("").await;
    // Growing bodies make some go alone, and there are more of them than stay in memory.
    for (round, prefer) in
        ["", "respond-async", "respond-async", "respond-async", "respond-async"].into_iter().enumerate()
    {
        let body = |n: usize| {
            format!("{:<width$}", round * 1000 + n, width = if n % 100 == 50 { 5000 + round * 1000 + n } else { 1 })
        };
        let messages: Vec<Value> = (0..1000).map(|n| json!({"queue": queue, "body": body(n)})).collect();
        let batch = json!({"messages": messages}).to_string();
        let answer = gateway.post("/v1/publish?timeout=60s", &[("Prefer", prefer)], batch).await;
        answer.expect(if prefer.is_empty() { 201 } else { 202 });
    }
    let arrived = Amqp::shared().await.take(&queue, 5000).await;
    assert!(arrived.iter().map(|it| body(it).trim().parse::<usize>().unwrap()).eq(0..5000));
}

#[tokio::test]
async fn a_full_queue_refuses_and_drops_nothing() {
    let (gateway, queue) = with_queue("type = 'classic'\nmax_length = 1").await;
    let messages = json!({"messages": [{"queue": queue, "body": "kept"}, {"queue": queue, "body": "extra"}]});
    let partly = gateway.json("/v1/publish", messages.clone()).await.problem(503, "broker-refused", "messages[1]");
    assert_eq!((&partly["retryable"], &partly["results"][1]["error"]["retryable"]), (&json!(false), &json!(true)));
    assert_eq!(gateway.json("/v1/publish", messages).await.problem(503, "broker-refused", &queue)["retryable"], true);

    assert_eq!(gateway.leftovers().await, 0);
    assert_eq!(Amqp::shared().await.take_all(&queue).await.iter().map(body).collect::<Vec<_>>(), ["kept"]);
}

#[tokio::test]
async fn a_nack_from_an_exchange_is_never_a_refusal() {
    let (name, full) = (unique("fan"), unique("full"));
    let gateway = Setup::new()
        .set("publish", "{ max_attempts = 1000, backoff = { initial = '200ms', multiplier = 1 } }")
        .toml(&routed(&name))
        .toml(&format!("[[queues]]\nname = '{full}'\ntype = 'classic'\nmax_length = 1"))
        .toml(&format!("[[bindings]]\nexchange = '{name}'\nqueue = '{full}'\nrouting_key = 'routed'"))
        .start()
        .await;
    gateway.publish(&full, "in the way").await;

    let answer = gateway.post(&format!("/v1/exchanges/{name}/messages?routing_key=routed&timeout=1s"), &[], "x").await;
    let answer = answer.problem(504, "confirm-timeout", "keeps it");
    assert_eq!((&answer["state"], &answer["retryable"]), (&json!("pending"), &json!(false)));

    let amqp = Amqp::shared().await;
    assert_eq!(gateway_id(&amqp.take(&full, 2).await[1]), answer["id"]);
    let repeats: HashSet<String> = amqp.take_all(&name).await.iter().map(gateway_id).collect();
    assert_eq!(repeats, HashSet::from([text(&answer["id"]).into()]));
}

#[tokio::test]
async fn a_message_that_nobody_waits_for_is_retried_until_it_can_be_routed() {
    let name = unique("late");
    let setup = Setup::new().set("publish", "{ max_attempts = 1000, backoff = { initial = '50ms', multiplier = 1 } }");
    let gateway = setup.start().await;
    let id = gateway.publish_async(&format!("/v1/exchanges/{name}/messages?routing_key=k"), "x").await;
    gateway.logged("exchange-not-found").await;
    let amqp = Amqp::shared().await;
    amqp.declare_exchange(&name, false).await;
    gateway.logged("unroutable").await;
    amqp.declare(&name, "quorum", &[]).await;
    amqp.bind(&name, &name, "k").await;
    assert_eq!(gateway_id(&amqp.take(&name, 1).await[0]), id);
    assert_eq!(gateway.leftovers().await, 0);
}

#[tokio::test]
async fn a_message_out_of_attempts_is_parked_and_kept_across_a_restart() {
    let queue = unique("parked");
    let mut gateway = Setup::new().set("publish", "{ max_attempts = 3, backoff.initial = '20ms' }").start().await;
    let path = format!("/v1/queues/{queue}/messages");
    let id = gateway.publish_async(&path, "parked").await;
    let line: Value = serde_json::from_str(&gateway.logged("message parked").await).unwrap();
    assert_eq!((text(&line["id"]), &line["attempts"]), (id.as_str(), &json!(3)));
    gateway.stop().await;

    let amqp = Amqp::shared().await;
    amqp.declare(&queue, "quorum", &[]).await;
    let gateway = gateway.setup.start().await;
    gateway.publish_async(&path, "behind it").await;
    assert_eq!(body(&amqp.take(&queue, 1).await[0]), "behind it");
    assert_eq!(gateway.leftovers().await, 1);
}

#[tokio::test]
async fn an_alternate_exchange_takes_what_no_binding_matches() {
    let (name, other) = (unique("main"), unique("other"));
    let setup = Setup::new().toml(&routed(&other).replace("direct", "fanout"));
    let gateway = setup.toml(&format!("[[exchanges]]\nname = '{name}'\nalternate = '{other}'")).start().await;
    gateway.post(&format!("/v1/exchanges/{name}/messages?routing_key=odd"), &[], "x").await.expect(201);
    assert_eq!(gateway.pull_one(&other, "1m").await["routing_key"], "odd");
}

#[tokio::test]
async fn the_longest_ttl_is_accepted_and_an_expired_message_becomes_a_dead_letter() {
    let (gateway, queue) = with_queue("").await;
    for ttl in ["1ms", "366d"] {
        gateway.post(&format!("/v1/queues/{queue}/messages?ttl={ttl}"), &[], ttl).await.expect(201);
    }
    assert_eq!(body(&Amqp::shared().await.take(&format!("{queue}.dlq"), 1).await[0]), "1ms");
    assert_eq!(gateway.pull_one(&queue, "1m").await["body"], "366d");
}
