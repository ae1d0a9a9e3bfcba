//! Looking at dead letters does no harm, and moving them loses none.

use futures_util::future::join_all;
use lapin::{BasicProperties, types::AMQPValue};

use crate::support::*;

/// Makes dead letters with the bodies "0", "1" and so on, one after another.
async fn bury(gateway: &Gateway, queue: &str, count: usize) {
    for n in 0..count {
        let headers = json!({"tenant": if n % 2 == 0 { "a" } else { "b" }, "n": n}).to_string();
        let path = format!("/v1/queues/{queue}/messages?message_id=m{n}&correlation_id=c{}", n % 3);
        gateway.post(&path, &[("Consign-Headers", &headers)], n.to_string()).await.expect(201);
        gateway.settle(queue, "reject", &[gateway.pull_one(queue, "5m").await]).await.expect(200);
    }
}

#[tokio::test]
async fn a_hundred_peeks_change_nothing() {
    for (kind, rounds) in [("quorum", 25), ("classic", 2)] {
        let (gateway, queue) = with_queue(&format!("type = '{kind}'")).await;
        bury(&gateway, &queue, 100).await;
        let first = gateway.dead(&queue, "").await;
        assert!(bodies(&first).into_iter().eq((0..100).map(|n| n.to_string())));
        for _ in 0..rounds {
            for page in join_all(["", "max=3", "", "max=40"].map(|query| gateway.dead(&queue, query))).await {
                assert!([3, 40, 100].contains(&page.len()) && first.starts_with(&page));
            }
        }
        let left = Amqp::shared().await.take_all(&format!("{queue}.dlq")).await;
        assert_eq!(left.iter().map(body).collect::<Vec<_>>(), bodies(&first));
    }
}

#[tokio::test]
async fn a_dead_letter_with_a_priority_is_listed_once_and_keeps_its_priority() {
    let (gateway, queue) = with_queue("").await;
    bury(&gateway, &queue, 10).await;
    gateway.post(&format!("/v1/queues/{queue}/messages?priority=9"), &[], "urgent").await.expect(201);
    gateway.settle(&queue, "reject", &[gateway.pull_one(&queue, "5m").await]).await.expect(200);
    for _ in 0..3 {
        let letters = gateway.dead(&queue, "").await;
        assert_eq!((bodies(&letters).concat().as_str(), &letters[10]["priority"]), ("0123456789urgent", &json!(9)));
    }
}

#[tokio::test]
async fn pages_and_filters_find_what_they_name() {
    let (gateway, queue) = with_queue("").await;
    assert!(gateway.dead(&queue, "").await.is_empty());
    bury(&gateway, &queue, 7).await;
    let all = gateway.dead(&queue, "").await;
    let (id, at) = (text(&all[2]["id"]).to_uppercase(), text(&all[5]["death"]["at"]));
    for (query, expected) in [
        ("message_id=m4", &["4"][..]),
        ("correlation_id=c0", &["0", "3", "6"]),
        ("header=tenant&header_value=b&correlation_id=c1", &["1"]),
        ("header=n&header_value=5", &["5"]),
        ("cause=expired", &[]),
        (&format!("id={id}"), &["2"]),
        (&format!("since={at}"), &["5", "6"]),
        (&format!("until={at}&max=2&body_encoding=base64"), &["MA==", "MQ=="]),
    ] {
        assert_eq!(bodies(&gateway.dead(&queue, query).await), expected, "{query}");
    }

    // A cursor stays good when what came before it is removed.
    let (mut cursor, mut pages) = (Some(String::new()), Vec::new());
    while let Some(from) = cursor {
        let page = gateway.get(&format!("/v1/queues/{queue}/dead?max=3&cursor={from}")).await.expect(200);
        gateway.on(&queue, "dead/discard", json!({"ids": [page["messages"][0]["id"]]})).await.expect(200);
        pages.push(bodies(page["messages"].as_array().unwrap()).concat());
        cursor = page["next"].as_str().map(String::from);
    }
    assert_eq!(pages, ["012", "345", "6"]);
    gateway.get(&format!("/v1/queues/{queue}/dead?cursor=3")).await.problem(400, "invalid-request", "cursor");
    gateway.get("/v1/queues/no-such-queue/dead").await.problem(404, "queue-not-found", "no-such-queue");
}

#[tokio::test]
async fn a_redrive_goes_to_its_queue_only_and_takes_only_what_it_is_told() {
    let (name, sibling) = (unique("redriven"), unique("sibling"));
    let binding = format!(
        "[[queues]]\nname = '{sibling}'\n[[bindings]]\nexchange = '{name}'\nqueue = '{sibling}'\nrouting_key = 'routed'"
    );
    let gateway = Setup::new().toml(&routed(&name)).toml(&binding).start().await;
    bury(&gateway, &name, 6).await;
    gateway.post(&format!("/v1/exchanges/{name}/messages?routing_key=routed"), &[], "both").await.expect(201);
    gateway.settle(&name, "reject", &gateway.pull(&name, json!({})).await).await.expect(200);

    let count = async |verb: &str, body: Value| {
        gateway.on(&name, &format!("dead/{verb}"), body).await.expect(200)["count"].clone()
    };
    assert_eq!(count("redrive", json!({"header": "tenant", "header_value": "b", "max": 2})).await, 2);
    assert_eq!(count("discard", json!({"correlation_id": "c2"})).await, 2);
    assert_eq!(count("discard", json!({"message_id": "nobody"})).await, 0);
    assert_eq!(count("redrive", json!({"all": true})).await, 3);
    assert_eq!(bodies(&gateway.pull(&name, json!({"max": 10})).await), ["1", "3", "0", "4", "both"]);
    assert_eq!((gateway.depths(&name).await, gateway.depths(&sibling).await), ([0, 5, 0], [1, 0, 0]));
}

#[tokio::test]
async fn a_redrive_into_a_full_queue_leaves_the_rest_dead() {
    let (gateway, queue) = with_queue("type = 'classic'\nmax_length = 2").await;
    bury(&gateway, &queue, 5).await;
    let answer = gateway.on(&queue, "dead/redrive", json!({"all": true})).await.problem(
        503,
        "broker-refused",
        "still dead letters",
    );
    assert_eq!(json!([answer["count"], answer["failed"], answer["may_repeat"]]), json!([2, 3, null]));
    assert_eq!(bodies(&gateway.dead(&queue, "").await), ["2", "3", "4"]);
}

#[tokio::test]
async fn a_message_that_expires_in_its_queue_is_a_dead_letter_with_its_route() {
    let name = unique("expiring");
    let gateway = Setup::new().toml(&routed(&name)).start().await;
    gateway.post(&format!("/v1/exchanges/{name}/messages?routing_key=routed&ttl=1ms"), &[], "ours").await.expect(201);
    Amqp::shared().await.publish(&name, b"foreign", BasicProperties::default().with_expiration("1".into())).await;
    gateway.reaches(&name, [0, 0, 2]).await;

    let mut dead = gateway.dead(&name, "cause=expired").await;
    dead.sort_by_key(|letter| letter["body"] == "foreign");
    let seen: Vec<Value> =
        dead.iter().map(|it| json!([it["exchange"], it["routing_key"], it["death"]["attempts"]])).collect();
    assert_eq!(seen, [json!([name, "routed", 0]), json!(["", name, 0])]);
    for letter in dead {
        assert_eq!(gateway.on(&name, "dead/redrive", json!({"ids": [letter["id"]]})).await.expect(200)["count"], 1);
        let pulled = gateway.pull_one(&name, "5m").await;
        assert_eq!(
            json!([pulled["id"], pulled["routing_key"], pulled["headers"]]),
            json!([letter["id"], letter["routing_key"], {}])
        );
    }
}

#[tokio::test]
async fn one_dead_letter_is_found_among_forty_thousand() {
    let (process, queue) = with_queue("").await;
    // A scan may take five minutes.
    let gateway = process.waiting(std::time::Duration::from_secs(330));
    fill_dead(&gateway, &queue, 40).await;
    let found = gateway.get(&format!("/v1/find?q=%2339876%23&queue={queue}&timeout=5m")).await.expect(200);
    assert_eq!(
        (bodies(found["dead_letters"].as_array().unwrap()), &found["complete"]),
        (vec!["#39876#"], &json!(true))
    );
    gateway.reaches(&queue, [0, 0, 40_000]).await;
    let positions = [&found["dead_letters"][0]["position"]];
    assert_eq!(gateway.on(&queue, "dead/redrive", json!({"positions": positions})).await.expect(200)["count"], 1);
    assert_eq!(gateway.pull_one(&queue, "5m").await["message_id"], "39876");

    // The letter whose id it is comes before the many that only contain it.
    let found = gateway.get(&format!("/v1/find?q=7&queue={queue}&max=1&timeout=5m")).await.expect(200);
    assert_eq!(json!([found["dead_letters"][0]["body"], found["truncated"]]), json!(["#7#", true]));
    let hurried = gateway.get(&format!("/v1/find?q=none&queue={queue}&timeout=1ms")).await.expect(200);
    assert_eq!(hurried["complete"], false);
    gateway.reaches(&queue, [0, 1, 39_999]).await;
}

#[tokio::test]
async fn an_unmanaged_dead_letter_queue_is_read_only_if_it_is_named_and_then_drops_nothing() {
    let (gateway, amqp, queue) = (Setup::new().start().await, Amqp::shared().await, unique("theirs"));
    amqp.declare(&queue, "classic", &[]).await;
    amqp.declare(&format!("{queue}.dlq"), "quorum", &[("x-delivery-limit", AMQPValue::LongInt(0))]).await;
    bury(&gateway, &queue, 3).await;
    gateway.get(&format!("/v1/queues/{queue}/dead")).await.problem(409, "topology-conflict", "dead_letter_queue");
    gateway
        .patch(&format!("/v1/queues/{queue}"), json!({"dead_letter_queue": format!("{queue}.dlq")}))
        .await
        .expect(200);
    for _ in 0..3 {
        assert_eq!(bodies(&gateway.dead(&queue, "").await), ["0", "1", "2"]);
    }
}

#[tokio::test]
async fn letters_in_an_existing_set_ups_own_queue_are_listed_and_redriven_by_the_brokers_record() {
    let (amqp, queue, other, failed) = (Amqp::shared().await, unique("legacy"), unique("other"), unique("failed"));
    let text = |text: &str| AMQPValue::LongString(text.into());
    amqp.declare(&failed, "quorum", &[("x-delivery-limit", AMQPValue::LongInt(1))]).await;
    for name in [&queue, &other] {
        let arguments = [("x-dead-letter-exchange", text("")), ("x-dead-letter-routing-key", text(&failed))];
        amqp.declare(name, "classic", &arguments).await;
        amqp.publish(name, name.as_bytes(), BasicProperties::default().with_expiration("0".into())).await;
    }
    let config = format!(
        "[[queues]]\nname = '{queue}'\ndeclare = false\ndead_letter = 'broker'\ndead_letter_queue = '{failed}'"
    );
    let gateway = Setup::new().toml(&config).start().await;
    bury(&gateway, &queue, 1).await;
    amqp.counts(&failed, 3).await;
    for _ in 0..3 {
        let letters = gateway.dead(&queue, "").await;
        let mut causes: Vec<_> = letters.iter().map(|letter| letter["death"]["cause"].to_string()).collect();
        causes.sort();
        assert_eq!(causes.concat(), r#""expired""rejected""#);
    }
    assert_eq!(gateway.get("/v1/status").await.expect(200)["brokers"][0]["problem"], Value::Null);
    assert_eq!(gateway.on(&queue, "dead/redrive", json!({"all": true})).await.expect(200)["count"], 2);
    amqp.counts(&queue, 2).await;
    assert_eq!(amqp.take_all(&failed).await.iter().map(body).collect::<Vec<_>>(), [other]);
}

#[tokio::test]
async fn an_auto_delete_dead_letter_queue_is_not_looked_through() {
    let (gateway, queue) = with_queue("").await;
    let (amqp, fleeting) = (Amqp::shared().await, unique("fleeting"));
    let options = lapin::options::QueueDeclareOptions { durable: true, auto_delete: true, ..Default::default() };
    amqp.channel.queue_declare(fleeting.as_str().into(), options, table(&[])).await.unwrap();
    gateway.patch(&format!("/v1/queues/{queue}"), json!({"dead_letter_queue": fleeting})).await.expect(200);
    bury(&gateway, &queue, 1).await;
    gateway.get(&format!("/v1/queues/{queue}/dead")).await.problem(409, "topology-conflict", "auto-delete");
    assert_eq!(amqp.count(&fleeting).await, 1);
}

#[tokio::test]
async fn one_faults_letters_are_counted_found_and_redriven_together() {
    let (gateway, queue) = with_queue("").await;
    for (body, reason) in
        [("Müller", "order 1701: Card declined"), ("b", "HTTP 503"), ("c", "order 1702: Card declined")]
    {
        gateway.publish(&queue, body).await;
        let receipts = [gateway.pull_one(&queue, "5m").await["receipt"].clone()];
        gateway.on(&queue, "reject", json!({"receipts": receipts, "reason": reason})).await.expect(200);
    }
    let page = gateway.get(&format!("/v1/queues/{queue}/dead?order=newest&max=2")).await.expect(200);
    assert_eq!(bodies(page["messages"].as_array().unwrap()), ["c", "b"]);
    assert_eq!(
        page["reasons"],
        json!([{"reason": "order *: Card declined", "count": 2}, {"reason": "HTTP 503", "count": 1}])
    );
    let path = format!("/v1/queues/{queue}/dead?order=newest&max=2");
    let last = gateway.get(&format!("{path}&cursor={}", text(&page["next"]))).await.expect(200);
    assert_eq!(last["offset"], 2);
    assert_eq!(gateway.get(&format!("{path}&before={}", text(&last["previous"]))).await.expect(200), page);

    assert_eq!(bodies(&gateway.dead(&queue, "text=+DECLINED+m%C3%9Cller").await), ["Müller"]);
    let id = text(&page["messages"][0]["id"]);
    assert!(gateway.dead(&queue, &format!("text={}", &id[..8])).await.is_empty());
    assert_eq!(bodies(&gateway.dead(&queue, "reason=order+1702:+Card+declined").await), ["c"]);
    gateway.on(&queue, "dead/discard", json!({"text": " "})).await.problem(400, "invalid-request", "text");
    gateway.on(&queue, "dead/redrive", json!({"reason": page["reasons"][0]["reason"]})).await.expect(200);
    assert_eq!(bodies(&gateway.dead(&queue, "").await), ["b"]);
}

#[tokio::test]
async fn repeats_of_one_id_are_paged_and_discarded_one_by_one_and_have_no_made_up_time() {
    let (gateway, queue) = with_queue("").await;
    let (amqp, id) = (Amqp::shared().await, AMQPValue::LongString("01900000-0000-7000-8000-000000000001".into()));
    for body in [b"0", b"1", b"2"] {
        let properties = BasicProperties::default().with_headers(table(&[("consign-id", id.clone())]));
        amqp.publish(&format!("{queue}.dlq"), body, properties).await;
    }
    let first = gateway.get(&format!("/v1/queues/{queue}/dead?max=1")).await.expect(200);
    let rest = gateway.dead(&queue, &format!("cursor={}", text(&first["next"]))).await;
    assert_eq!((bodies(&rest), &rest[0]["death"]["at"]), (vec!["1", "2"], &Value::Null));
    assert!(gateway.dead(&queue, "until=2000-01-01T00:00:00Z").await.is_empty());
    let discarded = gateway.on(&queue, "dead/discard", json!({"positions": [rest[0]["position"]]})).await.expect(200);
    assert_eq!((&discarded["count"], bodies(&gateway.dead(&queue, "").await)), (&json!(1), vec!["0", "2"]));
}

/// Publishes straight to the dead-letter queue. Each body and message id is a number.
async fn fill_dead(gateway: &Http, queue: &str, thousands: usize) {
    for thousand in 0..thousands {
        let message =
            |n: usize| json!({"queue": format!("{queue}.dlq"), "body": format!("#{n}#"), "message_id": n.to_string()});
        let messages: Vec<Value> = (0..1000).map(|n| message(thousand * 1000 + n)).collect();
        gateway.json("/v1/publish?timeout=60s", json!({"messages": messages})).await.expect(201);
    }
}

#[tokio::test]
async fn the_count_holds_on_every_replica_while_one_looks_through_the_letters() {
    let queue = unique("watched");
    let [a, b, _c] = replicas(Setup::new().toml(&format!("[[queues]]\nname = '{queue}'\ntype = 'classic'"))).await;
    fill_dead(&a, &queue, 8).await;
    sees(&b, "a", "up").await;
    let (amqp, is_done) = (Amqp::shared().await, std::cell::Cell::new(false));
    let list = async {
        while !is_done.get() {
            a.dead(&queue, "max=1").await;
        }
    };
    let watch = async {
        eventually("both were asked during a scan", async || {
            let is_hidden = async || amqp.count(&format!("{queue}.dlq")).await < 7000;
            let (before, counts, after) =
                (is_hidden().await, tokio::join!(a.depths(&queue), b.depths(&queue)), is_hidden().await);
            assert_eq!(counts.0[2], 8000);
            before && after && counts.1[2] == 8000
        })
        .await;
        is_done.set(true);
    };
    tokio::join!(list, watch);
}

#[tokio::test]
async fn a_redrive_that_loses_its_broker_gives_a_lower_bound_and_warns_of_repeats() {
    let (proxy, amqp, queue) = (Proxy::start().await, Amqp::shared().await, unique("cut"));
    let gateway = Setup::on(&proxy.url()).toml(&format!("[[queues]]\nname = '{queue}'")).start().await;
    fill_dead(&gateway, &queue, 6).await;
    let cut = async {
        eventually("some have arrived", async || amqp.count(&queue).await > 30).await;
        proxy.cut();
    };
    let (answer, ()) = tokio::join!(gateway.on(&queue, "dead/redrive", json!({"all": true})), cut);
    let answer = answer.problem(503, "broker-unavailable", "At least");
    assert!(
        answer["may_repeat"] == true
            && answer["retryable"] == false
            && !text(&answer["detail"]).contains("invalid channel"),
        "{answer}"
    );
    assert!(answer["count"].as_u64().unwrap() <= amqp.count(&queue).await as u64);
}

#[tokio::test]
async fn identical_foreign_dead_letters_each_have_an_id_and_a_place_in_the_pages() {
    let (gateway, queue) = with_queue("").await;
    let amqp = Amqp::shared().await;
    for _ in 0..5 {
        amqp.publish(&format!("{queue}.dlq"), b"same", BasicProperties::default()).await;
    }
    let (mut cursor, mut ids) = (Some(String::new()), std::collections::HashSet::new());
    while let Some(from) = cursor {
        let page = gateway.get(&format!("/v1/queues/{queue}/dead?max=2&cursor={from}")).await.expect(200);
        ids.extend(page["messages"].as_array().unwrap().iter().map(|letter| letter["id"].to_string()));
        cursor = page["next"].as_str().map(String::from);
    }
    assert_eq!(ids.len(), 5);
}

#[tokio::test]
async fn every_page_counts_all_that_pass_the_filter() {
    let (gateway, queue) = with_queue("").await;
    bury(&gateway, &queue, 5).await;
    let path = format!("/v1/queues/{queue}/dead?header=tenant&header_value=a&max=2");
    let first = gateway.get(&path).await.expect(200);
    let second = gateway.get(&format!("{path}&cursor={}", text(&first["next"]))).await.expect(200);
    assert_eq!([&first["total"], &second["total"]], [3, 3]);
    let request = pb::ListDeadLettersRequest { queue, max: 1, ..Default::default() };
    assert_eq!(gateway.admin().await.list_dead_letters(request).await.unwrap().into_inner().total, 5);
}
