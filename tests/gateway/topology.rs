//! Queues, exchanges and bindings through the API.

use lapin::types::AMQPValue;
use tonic::Code;

use crate::support::*;

#[tokio::test]
async fn a_queue_is_declared_inspected_purged_and_deleted() {
    let configured = unique("queue");
    let toml = format!("[[queues]]\nname = '{configured}'\nmax_deliveries = 7");
    let gateway = Setup::isolated().await.toml(&toml).without_repairs().start().await;
    let queue = unique("made");
    let path = format!("/v1/queues/{queue}");
    gateway.get(&path).await.problem(404, "queue-not-found", &queue);
    for status in [201, 200] {
        gateway.send("PUT", &path, json!({"max_length": 100, "message_ttl": "1d"})).await.expect(status);
    }
    gateway.send("PUT", &path, json!({"max_length": 5, "message_ttl": "1d"})).await.problem(
        409,
        "topology-conflict",
        "`max_length`",
    );

    gateway.fill(&queue, 5).await;
    let pulled = gateway.pull(&queue, json!({"max": 2})).await;
    gateway.settle(&queue, "reject", &pulled[..1]).await.expect(200);
    assert_eq!(gateway.depths(&queue).await, [3, 1, 1]);
    let list = gateway.get("/v1/queues").await.expect(200);
    let rows: Vec<Value> = list["queues"]
        .as_array()
        .unwrap()
        .iter()
        .map(|it| json!([it["name"], it["configured"], it["policy"]["max_deliveries"]]))
        .collect();
    assert_eq!(rows, [json!([queue, false, 5]), json!([configured, true, 7])]);
    assert!(text(&list["note"]).contains("cannot list"));

    assert_eq!(
        gateway.post(&format!("{path}/purge"), &[], "").await.expect(200),
        json!({"count": 3, "remaining": 1, "complete": true})
    );
    assert_eq!(gateway.depths(&queue).await, [0, 1, 1]);
    gateway.publish(&queue, "last").await;
    assert_eq!(gateway.send("DELETE", &path, json!({})).await.expect(200), json!({"count": 1}));
    gateway.send("DELETE", &path, json!({})).await.problem(404, "queue-not-found", &queue);
    gateway.settle(&queue, "ack", &pulled[1..]).await.expect(410);
    assert_eq!(bodies(&gateway.dead(&queue, "").await), ["0"]);

    gateway.send("DELETE", &format!("/v1/queues/{configured}"), json!({})).await.expect(200);
    gateway.get(&format!("/v1/queues/{configured}.dlq")).await.expect(404);
    let list = gateway.get("/v1/queues").await.expect(200);
    assert!(list["queues"].as_array().unwrap().iter().any(|it| it["name"] == configured && it["exists"] == false));
}

#[tokio::test]
async fn a_queue_from_the_api_is_known_as_the_gateway_s_own_after_a_restart() {
    let (mut gateway, queue) = (Setup::isolated().await.start().await, unique("own"));
    gateway.send("PUT", &format!("/v1/queues/{queue}"), json!({})).await.expect(201);
    gateway.fill(&queue, 2).await;
    gateway.stop().await;
    // Only on its own queues does a release keep the message's place.
    let gateway = gateway.setup.start().await;
    gateway.settle(&queue, "release", &gateway.pull(&queue, json!({})).await).await.expect(200);
    gateway.reaches(&queue, [2, 0, 0]).await;
    assert_eq!(bodies(&gateway.pull(&queue, json!({"max": 2})).await), ["0", "1"]);
}

#[tokio::test]
async fn an_exchange_routes_while_it_is_bound() {
    let ((gateway, _), queue) = (isolated("[[queues]]\nname = 'q'").await, "q");
    let exchange = unique("made");
    let (path, binding) =
        (format!("/v1/exchanges/{exchange}"), json!({"exchange": exchange, "queue": queue, "routing_key": "a.*"}));
    let publish = async || gateway.post(&format!("{path}/messages?routing_key=a.b"), &[], "x").await.status;
    gateway.send("PUT", "/v1/bindings", binding.clone()).await.problem(404, "exchange-not-found", &exchange);
    gateway.send("PUT", &path, json!({})).await.expect(201);
    gateway.send("PUT", &path, json!({"type": "Fanout"})).await.problem(409, "topology-conflict", "`type`");
    assert_eq!((gateway.get(&path).await.expect(200)["type"].as_str(), publish().await), (Some("topic"), 422));
    assert_eq!(gateway.get("/v1/exchanges/amq.direct").await.expect(200), json!({"name": "amq.direct"}));

    let bound = gateway.send("PUT", "/v1/bindings", binding).await.expect(200);
    assert_eq!((publish().await, &gateway.get("/v1/bindings").await.expect(200)["bindings"]), (201, &json!([bound])));
    gateway
        .send("DELETE", &format!("/v1/bindings?exchange={exchange}&queue={queue}&routing_key=a.*"), json!({}))
        .await
        .expect(200);
    assert_eq!((publish().await, &gateway.get("/v1/bindings").await.expect(200)["bindings"]), (422, &json!([])));

    assert_eq!(gateway.get("/v1/exchanges").await.expect(200)["exchanges"][0]["name"], exchange);
    gateway.send("DELETE", &path, json!({})).await.expect(200);
    assert_eq!((publish().await, gateway.get(&path).await.status), (404, 404));
}

#[tokio::test]
async fn a_binding_is_deleted_whatever_width_its_maker_gave_its_numbers() {
    let (gateway, amqp) = isolated("[[queues]]\nname = 'q'").await;
    let (queue, exchange) = (String::from("q"), unique("headers"));
    gateway.send("PUT", &format!("/v1/exchanges/{exchange}"), json!({"type": "headers"})).await.expect(201);
    let (path, headers) = (format!("/v1/exchanges/{exchange}/messages"), [("Consign-Headers", r#"{"version": 2}"#)]);
    for version in [AMQPValue::LongInt(2), AMQPValue::ShortShortInt(2), AMQPValue::LongLongInt(2)] {
        let (names, arguments) = ([&queue, &exchange].map(|name| name.as_str()), table(&[("version", version)]));
        amqp.channel
            .queue_bind(names[0].into(), names[1].into(), "".into(), Default::default(), arguments)
            .await
            .unwrap();
        gateway.post(&path, &headers, "x").await.expect(201);
        let binding = json!({"exchange": exchange, "queue": queue, "arguments": {"version": 2}});
        gateway.send("DELETE", "/v1/bindings", binding).await.expect(200);
        gateway.post(&path, &headers, "x").await.expect(422);
    }
}

#[tokio::test]
async fn what_cannot_be_declared_is_named_and_breaks_no_link() {
    let gateway = Setup::isolated().await.start().await;
    for (path, body, status, names) in [
        ("queues/bad", json!({"type": "stream"}), 400, "type"),
        ("queues/bad", json!({"visibility": "soon"}), 400, "visibility"),
        ("queues/bad", json!({"arguments": {"x-expires": "soon"}}), 400, "x-expires"),
        ("queues/bad", json!({"arguments": {"a\0": 1}}), 400, "NUL"),
        ("queues/amq.bad", json!({}), 403, "amq."),
        ("queues/consign.due", json!({}), 403, "gateway's own"),
        ("exchanges/bad", json!({"type": "round-robin"}), 400, "type"),
        ("exchanges/bad", json!({"type": "x-no-such-plugin"}), 400, "x-no-such-plugin"),
        ("bindings", json!({"exchange": "amq.direct", "queue": "consign.due"}), 400, "gateway's own"),
        ("bindings?queue=q", json!({}), 400, "exchange"),
    ] {
        let code = if status == 403 { "forbidden" } else { "invalid-request" };
        gateway.send("PUT", &format!("/v1/{path}"), body).await.problem(status, code, names);
    }
    gateway.post("/v1/queues/consign.wait.0/purge", &[], "").await.expect(403);
    assert!(!gateway.log().contains("the link is down"));
}

#[tokio::test]
async fn the_same_operations_work_over_grpc() {
    let (gateway, name) = (Setup::isolated().await.start().await, unique("grpc"));
    let (mut admin, broker) = (gateway.admin().await, String::new);
    let declare = pb::DeclareQueueRequest { queue: name.clone(), r#type: "classic".into(), ..Default::default() };
    assert!(admin.declare_queue(declare.clone()).await.unwrap().into_inner().created);
    failure(
        admin.declare_queue(pb::DeclareQueueRequest { max_length: Some(1), ..declare }).await,
        Code::FailedPrecondition,
        "topology-conflict",
    );
    let exchange =
        pb::Exchange { name: name.clone(), broadcast: Some(false), r#type: "fanout".into(), ..Default::default() };
    admin
        .declare_exchange(pb::DeclareExchangeRequest { exchange: Some(exchange.clone()), broker: broker() })
        .await
        .unwrap();
    let binding = pb::Binding { exchange: name.clone(), queue: name.clone(), ..Default::default() };
    admin
        .declare_binding(pb::DeclareBindingRequest { binding: Some(binding.clone()), broker: broker() })
        .await
        .unwrap();
    gateway.post(&format!("/v1/exchanges/{name}/messages"), &[], "x").await.expect(201);

    let queue = admin
        .get_queue(pb::GetQueueRequest { queue: name.clone(), broker: broker() })
        .await
        .unwrap()
        .into_inner()
        .queue
        .unwrap();
    assert_eq!((queue.ready, queue.policy.as_ref().unwrap().visibility), (1, seconds(30.0)));
    let listed = admin.list_queues(pb::ListQueuesRequest::default()).await.unwrap().into_inner().queues;
    // A list leaves out the bindings, and the message has aged.
    assert_eq!(listed, [pb::Queue { bindings: Vec::new(), oldest_age_seconds: listed[0].oldest_age_seconds, ..queue }]);
    assert_eq!(
        admin.list_exchanges(pb::ListExchangesRequest::default()).await.unwrap().into_inner().exchanges,
        [exchange]
    );
    assert_eq!(
        admin.list_bindings(pb::ListBindingsRequest::default()).await.unwrap().into_inner().bindings[0],
        binding
    );

    assert_eq!(
        admin
            .purge_queue(pb::PurgeQueueRequest { queue: name.clone(), broker: broker(), all: false })
            .await
            .unwrap()
            .into_inner()
            .count,
        1
    );
    admin.delete_binding(pb::DeleteBindingRequest { binding: Some(binding), broker: broker() }).await.unwrap();
    gateway.post(&format!("/v1/exchanges/{name}/messages"), &[], "x").await.expect(422);
    admin.delete_exchange(pb::DeleteExchangeRequest { exchange: name.clone(), broker: broker() }).await.unwrap();
    failure(
        admin.get_exchange(pb::GetExchangeRequest { exchange: name.clone(), broker: broker() }).await,
        Code::NotFound,
        "exchange-not-found",
    );
    admin.delete_queue(pb::DeleteQueueRequest { queue: name.clone(), broker: broker() }).await.unwrap();
    gateway.on(&name, "pull", json!({})).await.expect(404);
}
