//! Looking up, listing, retrying and cancelling the messages in the journal.

use tonic::Code;

use crate::support::*;

const QUICK_TO_PARK: &str = "publish = { max_attempts = 2, backoff.initial = '10ms' }";

#[tokio::test]
async fn a_message_for_a_missing_binding_is_parked_alerts_and_is_delivered_when_retried() {
    let (name, sink) = (unique("parked"), Sink::start(200).await);
    let mut gateway =
        Setup::new().toml(QUICK_TO_PARK).toml(&routed(&name)).set("alerts.webhook", &sink.url).start().await;
    let id = gateway.publish_async(&format!("/v1/exchanges/{name}/messages?routing_key=late"), "payment").await;
    assert!(text(&sink.hears("parked", "firing").await["detail"]).contains(&id));
    gateway
        .post(&format!("/v1/exchanges/{name}/messages?routing_key=routed"), &[("Idempotency-Key", "k")], "other")
        .await
        .expect(201);
    gateway.kill();

    let gateway = gateway.setup.start().await;
    let parked = gateway.message(&id.to_uppercase()).await;
    assert_eq!(
        [&parked["state"], &parked["attempts"], &parked["body"]],
        [&json!("parked"), &json!(2), &json!("payment")]
    );
    assert!(text(&parked["last_error"]).starts_with("unroutable"));
    assert_eq!(gateway.listed("state=Parked").await, [id.as_str()]);
    eventually("the restart alerts too", async || sink.alerts("parked", "firing").len() == 2).await;

    let amqp = Amqp::shared().await;
    amqp.bind(&name, &name, "late").await;
    assert_eq!(gateway.json(&format!("/v1/messages/{id}/retry"), json!({})).await.expect(200)["state"], "pending");
    let confirmed = gateway.becomes(&id, "confirmed").await;
    assert_eq!(
        (&confirmed["attempts"], &confirmed["last_error"], confirmed.get("body")),
        (&json!(3), &parked["last_error"], None)
    );
    assert_eq!(gateway_id(&amqp.take(&name, 2).await[1]), id);
    sink.hears("parked", "resolved").await;
    gateway.json(&format!("/v1/messages/{id}/retry"), json!({})).await.problem(409, "message-decided", "confirmed");
}

/// How many records the gateway has scanned for retries since it started.
fn retries_scanned(gateway: &Gateway) -> u64 {
    let lines: Vec<Value> = gateway.log().lines().filter_map(|line| serde_json::from_str(line).ok()).collect();
    lines.iter().filter(|line| line["tree"] == "retrying").map(|line| line["records"].as_u64().unwrap()).sum()
}

#[tokio::test]
async fn a_retry_does_not_read_the_messages_that_are_not_due() {
    let queue = unique("missing");
    let mut gateway = Setup::new().toml("publish.backoff = { initial = '1h', max = '1h' }").start().await;
    let batch = json!({"messages": vec![json!({"queue": queue, "body": "x"}); 1000]}).to_string();
    let accepted = gateway.post("/v1/publish", &[("Prefer", "respond-async")], batch).await.expect(202);
    let id = text(&accepted["results"][999]["id"]);
    eventually("all have failed once", async || gateway.message(id).await["attempts"] == 1).await;
    gateway.stop().await;

    let mut gateway = gateway.setup.start().await;
    eventually("the start has read the backlog", async || retries_scanned(&gateway) > 900).await;
    for attempts in 2..8 {
        gateway.json(&format!("/v1/messages/{id}/retry"), json!({})).await.expect(200);
        eventually("it has failed again", async || gateway.message(id).await["attempts"] == attempts).await;
    }
    gateway.stop().await;
    assert!(retries_scanned(&gateway) <= 1000, "{} records were read", retries_scanned(&gateway));
}

#[tokio::test]
async fn lists_page_and_filter_and_a_retry_takes_all_that_match() {
    let name = unique("lists");
    let gateway = Setup::new().toml(QUICK_TO_PARK).toml(&routed(&name)).start().await;
    let message = |n: usize| {
        json!({"exchange": name, "routing_key": "late", "body": n.to_string(), "message_id": format!("m{n}"),
               "correlation_id": format!("c{}", n % 100), "idempotency_key": format!("k{n}"), "headers": {"odd": n % 2 == 1}})
    };
    let batch = json!({"messages": (0..600).map(message).collect::<Vec<_>>()}).to_string();
    let accepted = gateway.post("/v1/publish", &[("Prefer", "respond-async")], batch).await.expect(202);
    let ids: Vec<&str> = accepted["results"].as_array().unwrap().iter().map(|it| text(&it["id"])).collect();
    eventually("all are parked", async || gateway.listed("state=pending").await.is_empty()).await;

    let (mut paged, mut cursor) = (Vec::new(), Some(String::new()));
    while let Some(from) = cursor {
        let page = gateway.get(&format!("/v1/messages?state=parked&max=256&cursor={from}")).await.expect(200);
        paged.extend(page["messages"].as_array().unwrap().iter().map(|it| text(&it["id"]).to_owned()));
        cursor = page["next"].as_str().map(String::from);
    }
    assert_eq!(paged, ids);
    let accepted_at = gateway.message(ids[0]).await["accepted_at"].clone();
    for (filter, expected) in [
        ("message_id=m599".into(), vec![ids[599]]),
        ("idempotency_key=k7".into(), vec![ids[7]]),
        ("correlation_id=c3&header=odd&header_value=true&max=2".into(), vec![ids[3], ids[103]]),
        ("correlation_id=c3&header=odd&header_value=false".into(), vec![]),
        (format!("exchange={name}&since={}&max=1", text(&accepted_at)), vec![ids[0]]),
        (format!("until={}", text(&accepted_at)), vec![]),
        (format!("queue={name}"), vec![]),
    ] {
        assert_eq!(gateway.listed(&format!("state=parked&{filter}")).await, expected, "{filter}");
    }
    for (query, names) in
        [("state=leased", "state"), ("state=parked&cursor=7", "cursor"), ("state=parked&broker=eu", "eu")]
    {
        gateway.get(&format!("/v1/messages?{query}")).await.problem(400, "invalid-request", names);
    }

    let amqp = Amqp::shared().await;
    amqp.bind(&name, &name, "late").await;
    let retry = async |body| gateway.json("/v1/messages/retry", body).await;
    for body in [json!({}), json!({"state": "parked", "all": false})] {
        retry(body).await.problem(400, "invalid-request", "all: true");
    }
    assert_eq!(retry(json!({"header": "odd", "header_value": "true"})).await.expect(200)["count"], 300);
    assert_eq!(retry(json!({"ids": [ids[0], ids[1]]})).await.expect(200)["count"], 1);
    assert_eq!(retry(json!({"state": "parked", "max": 9})).await.expect(200)["count"], 9);
    assert_eq!(retry(json!({"all": true})).await.expect(200)["count"], 290);
    amqp.counts(&name, 600).await;
}

#[tokio::test]
async fn a_cancelled_message_is_never_sent_and_one_in_flight_cannot_be_cancelled() {
    let (proxy, mut gateway, queue) = offline_gateway(|setup| setup).await;
    let path = format!("/v1/queues/{queue}/messages?timeout=60s");
    let cancel =
        async |gateway: &Gateway, id: &str| gateway.send("DELETE", &format!("/v1/messages/{id}"), json!({})).await;
    let first_pending = async |gateway: &Gateway| {
        eventually("one is pending", async || !gateway.listed("state=pending").await.is_empty()).await;
        gateway.listed("state=pending").await.remove(0)
    };
    let (waited, id) = tokio::join!(gateway.post(&path, &[("Idempotency-Key", "k")], "awaited"), async {
        let id = first_pending(&gateway).await;
        assert_eq!(cancel(&gateway, &id).await.expect(200)["state"], "cancelled");
        id
    });
    assert_eq!(waited.problem(422, "message-cancelled", "operator")["id"], id);
    let other = gateway.publish_async(&path, "backlog").await;
    cancel(&gateway, &other).await.expect(200);
    gateway.kill();

    proxy.open();
    let gateway = gateway.setup.start().await;
    assert_eq!(cancel(&gateway, &other).await.expect(200)["state"], "cancelled");
    gateway.post(&path, &[("Idempotency-Key", "k")], "awaited").await.problem(422, "message-cancelled", "operator");
    gateway.publish(&queue, "first").await;
    proxy.deafen();
    let id = gateway.publish_async(&path, "in flight").await;
    let amqp = Amqp::shared().await;
    amqp.counts(&queue, 2).await;
    cancel(&gateway, &id).await.problem(409, "message-in-flight", "on its way");
    proxy.open();
    gateway.becomes(&id, "confirmed").await;
    cancel(&gateway, &id).await.problem(409, "message-in-flight", "confirmed");
    assert_eq!(amqp.take_all(&queue).await.iter().map(body).collect::<Vec<_>>(), ["first", "in flight"]);
}

#[tokio::test]
async fn a_ttl_that_ends_in_the_journal_expires_the_message_with_the_broker_down() {
    let (proxy, gateway, queue) = offline_gateway(|setup| setup).await;
    let path = format!("/v1/queues/{queue}/messages");
    let short = gateway.publish_async(&format!("{path}?ttl=300ms"), "short").await;
    let long = gateway.publish_async(&format!("{path}?ttl=1h"), "long").await;
    let expired = gateway.becomes(&short, "expired").await;
    assert!(time(&expired["finished_at"]) >= time(&expired["expires_at"]));
    proxy.open();
    gateway.connected().await;
    gateway.becomes(&long, "confirmed").await;
    assert_eq!(gateway.depths(&queue).await, [1, 0, 0]);
}

#[tokio::test]
async fn messages_are_found_listed_retried_and_cancelled_over_grpc() {
    let name = unique("messages");
    let gateway = Setup::new().toml(QUICK_TO_PARK).toml(&routed(&name)).start().await;
    let mut ids = Vec::new();
    for n in 0..3 {
        ids.push(
            gateway
                .publish_async(&format!("/v1/exchanges/{name}/messages?routing_key=late&message_id=m{n}"), "x")
                .await,
        );
        gateway.becomes(&ids[n], "parked").await;
    }
    let (mut publisher, mut admin) = (gateway.publisher().await, gateway.admin().await);
    let get = |id: &str| pb::GetMessageRequest { id: id.into(), ..Default::default() };
    let status = publisher.get_message(get(&ids[0])).await.unwrap().into_inner().message.unwrap();
    assert_eq!(
        (status.state.as_str(), status.attempts, &status.body[..], &status.exchange),
        ("parked", 2, &b"x"[..], &name)
    );
    failure(publisher.get_message(get(&"0".repeat(32))).await, Code::NotFound, "message-not-found");
    let list = pb::ListMessagesRequest { state: "parked".into(), max: 2, ..Default::default() };
    let page = admin.list_messages(list).await.unwrap().into_inner();
    assert_eq!((&page.messages[1].id, &page.next), (&ids[1], &ids[2]));

    Amqp::shared().await.bind(&name, &name, "late").await;
    admin.cancel_message(pb::CancelMessageRequest { id: ids[0].clone(), ..Default::default() }).await.unwrap();
    admin.retry_message(pb::RetryMessageRequest { id: ids[1].clone(), ..Default::default() }).await.unwrap();
    let filter = Some(pb::MessageFilter { message_id: Some("m2".into()), ..Default::default() });
    let retried = admin.retry_messages(pb::RetryMessagesRequest { filter, ..Default::default() }).await.unwrap();
    assert_eq!(retried.into_inner().count, 1);
    for (id, state) in ids.iter().zip(["cancelled", "confirmed", "confirmed"]) {
        gateway.becomes(id, state).await;
    }
}

#[tokio::test]
async fn a_bulk_retry_selects_alike_over_http_and_grpc() {
    let (_proxy, gateway, queue) = offline_gateway(|setup| setup).await;
    let path = format!("/v1/queues/{queue}/messages");
    let ids = [gateway.publish_async(&path, "").await, gateway.publish_async(&path, "").await];
    let pending = pb::RetryMessagesRequest { state: "pending".into(), ..Default::default() };
    let with_ids = |ids: &[String]| pb::RetryMessagesRequest {
        filter: Some(pb::MessageFilter { ids: ids.into(), ..Default::default() }),
        ..pending.clone()
    };
    for (body, request, count) in [
        (json!({"state": "pending"}), pending.clone(), Some(2)),
        (json!({"state": "pending", "max": 1}), pb::RetryMessagesRequest { max: 1, ..pending.clone() }, Some(1)),
        (json!({"state": "pending", "all": true}), pb::RetryMessagesRequest { all: true, ..pending.clone() }, Some(2)),
        (json!({"state": "pending", "ids": ids[..1]}), with_ids(&ids[..1]), Some(1)),
        (json!({"state": "pending", "ids": []}), with_ids(&[]), None),
        (json!({}), pb::RetryMessagesRequest::default(), None),
    ] {
        let over_http = gateway.json("/v1/messages/retry", body.clone()).await;
        let over_grpc = gateway.admin().await.retry_messages(request).await;
        match count {
            Some(count) => {
                assert_eq!(over_http.expect(200)["count"], count, "{body}");
                assert_eq!(over_grpc.unwrap().into_inner().count, count, "{body}");
            }
            None => {
                over_http.problem(400, "invalid-request", "ids");
                failure(over_grpc, Code::InvalidArgument, "invalid-request");
            }
        }
    }
}

#[tokio::test]
async fn lists_and_bulk_changes_take_turns_to_read_the_journal() {
    for (method, path, body) in [
        ("GET", "/v1/messages?correlation_id=absent", ""),
        ("POST", "/v1/messages/cancel", r#"{"correlation_id": "absent"}"#),
    ] {
        let (_proxy, gateway, queue) = offline_gateway(|setup| setup).await;
        let messages = vec![json!({"queue": queue, "body": ""}); 1000];
        let batch = json!({"messages": messages}).to_string();
        gateway.post("/v1/publish", &[("Prefer", "respond-async")], batch).await.expect(202);
        eventually("one has had to wait", async || {
            let searches = (0..8).map(|_| gateway.attempt(method, path, &[], body.into()));
            for answer in futures_util::future::join_all(searches).await {
                answer.unwrap().expect(200);
            }
            gateway.log().contains("a search of the journal waits for its turn")
        })
        .await;
    }
}
