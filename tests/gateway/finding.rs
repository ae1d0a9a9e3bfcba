//! An operator can find any message, and is told what is not known.

use crate::support::*;

const QUEUE: &str = "[[queues]]\nname = 'jobs'";

async fn find(gateway: &Http, text: &str) -> Value {
    gateway.get(&format!("/v1/find?q={text}")).await.expect(200)
}

/// How many it found among the dead letters, the leases and the journal's records.
fn counts(found: &Value) -> [usize; 3] {
    ["dead_letters", "leases", "journal"].map(|kind| found[kind].as_array().unwrap().len())
}

fn places(found: &Value, outcome: &str) -> Vec<String> {
    let places = found["places"].as_array().unwrap().iter().filter(|place| place["outcome"] == outcome);
    places.map(|place| text(&place["place"]).into()).collect()
}

#[tokio::test]
async fn each_of_a_messages_ids_finds_it_as_it_is_leased_and_dies() {
    let (gateway, _amqp) = isolated(QUEUE).await;
    let path = "/v1/queues/jobs/messages?message_id=M-1&correlation_id=C-1";
    let id = gateway.post(path, &[("Idempotency-Key", "K-1")], "body").await.expect(201)["id"].clone();
    let names = [&text(&id).to_uppercase(), "M-1", "+C-1%0D%0A", "K-1"];
    let finds_all = async |expected: [usize; 3]| {
        for name in names {
            let found = find(&gateway, name).await;
            assert_eq!((counts(&found), &found["complete"]), (expected, &json!(true)), "{name}: {found}");
            assert_eq!(places(&found, "unsearchable"), ["queues"]);
        }
    };
    finds_all([0, 0, 1]).await;
    let leased = gateway.pull_one("jobs", "5m").await;
    finds_all([0, 1, 1]).await;
    eventually("its lease is persisted", async || gateway.metric("persisted_leases").await == Some(1.0)).await;
    finds_all([0, 1, 1]).await;
    assert_eq!(find(&gateway, "K-1").await["leases"][0]["id"], id);
    gateway.settle("jobs", "reject", &[leased]).await.expect(200);
    finds_all([1, 0, 1]).await;
    assert_eq!(counts(&find(&gateway, "M-2").await), [0, 0, 0]);

    let request = pb::FindMessagesRequest { q: "C-1".into(), ..Default::default() };
    let found = gateway.admin().await.find_messages(request).await.unwrap().into_inner();
    assert_eq!((&*found.dead_letters[0].matched_by, &*found.journal[0].state), ("id", "confirmed"));
    gateway.get("/v1/find?q=+").await.problem(400, "invalid-request", "q");
    gateway.get("/v1/messages/M-1").await.problem(400, "invalid-request", "/v1/find");
}

#[tokio::test]
async fn a_search_covers_every_replica_and_names_one_that_is_away() {
    let [a, mut b, _c] = replicas(Setup::isolated().await.toml(QUEUE)).await;
    sees(&a, "b", "up").await;
    b.post("/v1/queues/jobs/messages?correlation_id=order-17&delay=1h", &[], "later").await.expect(201);
    b.post("/v1/queues/jobs/messages?correlation_id=order-17", &[], "now").await.expect(201);
    b.pull_one("jobs", "5m").await;
    let found = find(&a, "order-17").await;
    assert_eq!(json!([found["journal"][0]["state"], found["leases"][0]["replica"]]), json!(["scheduled", "b"]));
    b.kill();
    let found = find(&a, "order-17").await;
    assert_eq!(json!([places(&found, "not-searched"), found["complete"]]), json!([["journal", "leases"], false]));
    assert_eq!(found["journal"][0]["state"], "scheduled");
}

#[tokio::test]
async fn a_token_finds_only_what_it_may_inspect_and_is_told_its_rights() {
    let tokens = "[[tokens]]\nname = 'admin'\nsecrets = ['admin']\nadmin = true\n\
                  [[tokens]]\nname = 'team'\nsecrets = ['team']\ngrants = [{ queue = 'ours', allow = ['inspect'] }]";
    let sharing = |name: &str| format!("[[queues]]\nname = '{name}'\ndead_letter_queue = 'failed'\n");
    let (gateway, _amqp) = isolated(&[&sharing("ours"), &sharing("theirs"), tokens].concat()).await;
    let (admin, team) = (gateway.holding("admin"), gateway.holding("team"));
    for queue in ["ours", "theirs"] {
        for options in ["delay=1h", "", ""] {
            admin.post(&format!("/v1/queues/{queue}/messages?message_id=m&{options}"), &[], queue).await.expect(201);
        }
        admin.settle(queue, "reject", &[admin.pull_one(queue, "5m").await]).await.expect(200);
        admin.pull_one(queue, "5m").await;
    }
    assert_eq!(counts(&find(&admin, "m").await), [2, 2, 2]);
    let found = find(&team, "m").await;
    assert!(counts(&found) == [1, 1, 1] && !found.to_string().contains("theirs"), "{found}");
    let access = team.get("/v1/access?queue=ours").await.expect(200);
    assert_eq!(
        access,
        json!({"name": "team", "admin": false, "monitor": false, "brokers": ["default"], "rights": ["inspect"]})
    );
    assert_eq!(team.get("/v1/access?queue=theirs").await.expect(200)["rights"], json!([]));
}

#[tokio::test]
async fn a_list_with_no_state_has_every_state_and_a_redriven_message_is_not_dead() {
    let (gateway, queue) = with_queue("track = '1h'").await;
    let path = format!("/v1/queues/{queue}/messages");
    let id = text(&gateway.post(&path, &[("Idempotency-Key", "k")], "x").await.expect(201)["id"]).to_owned();
    gateway.post(&format!("{path}?delay=1h"), &[], "y").await.expect(201);
    gateway.settle(&queue, "reject", &[gateway.pull_one(&queue, "5m").await]).await.expect(200);
    assert_eq!(gateway.listed("").await.len(), 2);
    for query in ["idempotency_key=k", "state=dead"] {
        assert_eq!(gateway.listed(query).await, [&*id]);
    }
    gateway.on(&queue, "dead/redrive", json!({"all": true})).await.expect(200);
    assert_eq!(gateway.message(&id).await["state"], "confirmed");
    gateway.settle(&queue, "ack", &[gateway.pull_one(&queue, "5m").await]).await.expect(200);
    assert_eq!(gateway.message(&id).await["state"], "consumed");
}

#[tokio::test]
async fn during_an_outage_counts_are_unknown_and_a_retry_says_why_it_waits() {
    let (proxy, gateway, queue) = offline_gateway(|setup| setup).await;
    let series = format!("queue_ready_messages{{broker=\"default\",queue=\"{queue}\"}}");
    proxy.open();
    eventually("the queue is counted", async || gateway.metric(&series).await == Some(0.0)).await;
    proxy.cut();
    eventually("its count is unknown", async || gateway.metric(&series).await.is_none()).await;
    let id = gateway.publish_async(&format!("/v1/queues/{queue}/messages"), "x").await;
    eventually("a retry names the outage", async || {
        let retried = gateway.json(&format!("/v1/messages/{id}/retry"), json!({})).await.expect(200);
        retried["broker_problem"] == "the broker is unavailable"
    })
    .await;
    let found = find(&gateway, &id).await;
    assert_eq!((counts(&found), places(&found, "not-searched")), ([0, 0, 1], vec!["dead-letters".to_owned()]));
    proxy.open();
    assert_eq!(gateway.becomes(&id, "confirmed").await["broker_problem"], Value::Null);
}

#[tokio::test]
async fn a_configured_queue_that_is_missing_raises_an_alert() {
    let (gateway, _amqp) = isolated("[[queues]]\nname = 'external'\ndeclare = false").await;
    assert!(gateway.alert("queue-missing").await.contains("external"));
}

#[tokio::test]
async fn an_error_names_the_field_and_not_the_column_and_a_browser_is_led_to_the_console() {
    let (gateway, queue) = with_queue("").await;
    let answer =
        gateway.json("/v1/publish", json!({"messages": [{"queue": queue, "body": "", "delay": "soon"}]})).await;
    assert!(!text(&answer.problem(400, "invalid-request", "delay")["detail"]).contains("column"));
    let root = async |accept| gateway.attempt("GET", "/", &[("Accept", accept)], Default::default()).await.unwrap();
    root("*/*").await.problem(404, "route-not-found", "/");
    root("text/html,*/*").await.expect(307);
}

/// Each message's `matched_by` and stages, with the events of each of its queues.
async fn stages(gateway: &Http, id: &str) -> Vec<String> {
    let words = |list: &Value, field: &str| {
        list.as_array().unwrap().iter().map(|it| text(&it[field])).collect::<Vec<_>>().join(" ")
    };
    let line = |message: &Value| {
        let queues = message["queues"].as_array().unwrap().iter().map(|it| {
            format!(
                "{} {} [{}]",
                it["queue"].as_str().unwrap_or("*"),
                text(&it["stage"]),
                words(&it["history"], "event")
            )
        });
        format!("{}: {}", text(&message["matched_by"]), queues.collect::<Vec<_>>().join(", "))
    };
    find(gateway, id).await["messages"].as_array().unwrap().iter().map(line).collect()
}

#[tokio::test]
async fn a_match_by_text_and_an_earlier_message_with_the_same_id_are_kept_apart() {
    let (gateway, _amqp) = isolated(QUEUE).await;
    gateway.post("/v1/queues/jobs/messages?correlation_id=inv-4711", &[], "x").await.expect(201);
    gateway.settle("jobs", "reject", &[gateway.pull_one("jobs", "5m").await]).await.expect(200);
    gateway.post("/v1/queues/jobs/messages", &[("Idempotency-Key", "inv-471")], "x").await.expect(201);
    assert_eq!(stages(&gateway, "inv-471").await, ["id: jobs unknown []", "text: jobs dead [dead]"]);
    assert_eq!(stages(&gateway, "471").await, ["text: jobs unknown []", "text: jobs dead [dead]"]);
    let possible = &find(&gateway, "inv-471").await["messages"][0]["queues"][0]["possibilities"];
    assert_eq!(*possible, json!(["ready", "acked", "amqp-consumer", "removed"]));
    let printed = consign(&["find", "inv-471", "--url", &format!("http://{}", gateway.address)]).await.ok();
    assert!(printed.contains("only contain the text") && !printed.contains("redrive"), "{printed}");

    let path = "/v1/queues/jobs/messages?message_id=appt-88&delay=1h";
    let first = gateway.post(path, &[], "x").await.expect(201);
    gateway.send("DELETE", &format!("/v1/messages/{}", text(&first["id"])), Value::Null).await.expect(200);
    gateway.post(path, &[], "x").await.expect(201);
    assert_eq!(stages(&gateway, "appt-88").await, ["id: jobs scheduled []", "id: jobs cancelled []"]);
}

#[tokio::test]
async fn a_message_may_be_dead_only_if_its_own_queues_letters_cannot_be_searched() {
    let (gateway, amqp) = isolated(QUEUE).await;
    let arguments = json!({"x-dead-letter-exchange": "amq.fanout"});
    gateway.put("/v1/queues/theirs", json!({"dead_letter": "broker", "arguments": arguments})).await.expect(201);
    amqp.declare("unlisted", "quorum", &[]).await;
    for (queue, may_be_dead) in [("theirs", true), ("unlisted", true), ("jobs", false)] {
        gateway.post(&format!("/v1/queues/{queue}/messages"), &[("Idempotency-Key", queue)], "x").await.expect(201);
        let possible = find(&gateway, queue).await["messages"][0]["queues"][0]["possibilities"].to_string();
        assert_eq!((possible.contains("dead"), possible.contains("leased")), (may_be_dead, false), "{queue}");
    }
}

#[tokio::test]
async fn a_history_has_each_failed_attempt_with_its_reason_through_any_replica() {
    let queues = "[[queues]]\nname = 'plain'\n[[queues]]\nname = 'ordered'\nordered = true";
    let [a, b, _c] = replicas(Setup::isolated().await.toml(queues)).await;
    sees(&a, "b", "up").await;
    for queue in ["plain", "ordered"] {
        let is = async |expected: &str| {
            let expected = [format!("id: {queue} {expected}")];
            eventually(&expected[0], async || stages(&a, queue).await == expected).await;
        };
        let nack = async |delay: &str, reason: &str| {
            let receipts = [b.pull_one(queue, "5m").await["receipt"].take()];
            b.on(queue, "nack", json!({"receipts": receipts, "delay": delay, "reason": reason})).await.expect(200);
        };
        let path = format!("/v1/queues/{queue}/messages?correlation_id={queue}&group=g");
        b.post(&path, &[], "x").await.expect(201);
        nack("0s", "timed out").await;
        nack("5s", "declined").await;
        is("retrying [failed failed next-attempt]").await;
        let leased = b.pull_one(queue, "5m").await;
        is("leased [failed failed leased lease-ends]").await;
        b.on(queue, "reject", json!({"receipts": [leased["receipt"]], "reason": "closed"})).await.expect(200);
        is("dead [failed failed dead]").await;
        let request = pb::FindMessagesRequest { q: queue.into(), ..Default::default() };
        let found = a.admin().await.find_messages(request).await.unwrap().into_inner();
        let history: Vec<_> = found.messages[0].queues[0].history.iter().map(|it| (it.attempt, &*it.reason)).collect();
        assert_eq!(history, [(1, "timed out"), (2, "declined"), (3, "closed")]);
    }
}

#[tokio::test]
async fn a_message_in_a_window_is_found_while_it_is_ready_or_waits_for_its_group() {
    let [mut a, b, _c] = replicas(Setup::isolated().await.toml("[[queues]]\nname = 'q'\nordered = true")).await;
    sees(&b, "a", "up").await;
    for id in ["head", "next"] {
        a.post(&format!("/v1/queues/q/messages?group=g&message_id={id}"), &[], "x").await.expect(201);
    }
    let receipts = [a.pull_one("q", "5m").await["receipt"].take()];
    a.on("q", "nack", json!({"receipts": receipts, "delay": "1h"})).await.expect(200);
    assert!(a.pull("q", json!({})).await.is_empty());
    assert_eq!(stages(&b, "next").await, ["id: q waiting []"]);
    assert_eq!(find(&b, "next").await["messages"][0]["queues"][0]["group"], "g");
    b.on("q", "groups/g/retry", json!({})).await.expect(200);
    assert_eq!(stages(&b, "head").await, ["id: q ready [failed]"]);
    a.stop().await;
    eventually("another window has it", async || stages(&b, "head").await == ["id: q ready [failed]"]).await;
}

#[tokio::test]
async fn a_letter_that_is_pulled_from_a_shared_queue_is_dead_in_its_own() {
    let (gateway, _amqp) = isolated("[[queues]]\nname = 'jobs'\ndead_letter_queue = 'failed'").await;
    gateway.post("/v1/queues/jobs/messages", &[("Idempotency-Key", "k-1")], "x").await.expect(201);
    gateway.settle("jobs", "reject", &[gateway.pull_one("jobs", "5m").await]).await.expect(200);
    gateway.pull_one("failed", "5m").await;
    assert_eq!(stages(&gateway, "k-1").await, ["id: failed leased [leased lease-ends], jobs dead []"]);
}

#[tokio::test]
async fn a_message_to_an_exchange_has_a_stage_in_each_tracked_queue() {
    let tracked = |name: &str| {
        format!("[[queues]]\nname = '{name}'\ntrack = '1h'\n[[bindings]]\nexchange = 'events'\nqueue = '{name}'\n")
    };
    let exchange = "[[exchanges]]\nname = 'events'\ntype = 'fanout'\n";
    let (gateway, _amqp) = isolated(&[exchange, &tracked("billing"), &tracked("mail")].concat()).await;
    gateway.post("/v1/exchanges/events/messages?message_id=m-1", &[], "x").await.expect(201);
    gateway.settle("mail", "ack", &[gateway.pull_one("mail", "5m").await]).await.expect(200);
    assert_eq!(stages(&gateway, "m-1").await, ["id: billing unknown [], mail acked [acked], * unknown []"]);
    let found = find(&gateway, "m-1").await;
    assert_eq!(found["journal"][0]["awaited_queues"], json!(["billing"]));
    assert_eq!(found["messages"][0]["queues"][0]["possibilities"], json!(["ready", "amqp-consumer", "removed"]));
}

#[tokio::test]
async fn a_delayed_message_is_listed_and_counted_before_and_after_the_broker_has_it() {
    let (proxy, gateway, queue) = offline_gateway(|setup| setup.set("limits.batch", "2")).await;
    let path = format!("/v1/queues/{queue}/messages");
    gateway.publish_async(&path, "now").await;
    let mut ids = Vec::new();
    for _ in 0..3 {
        ids.push(gateway.publish_async(&format!("{path}?delay=1h"), "later").await);
    }
    let are_listed = async || {
        let page = gateway.get(&format!("/v1/messages?delayed=true&count=true&queue={queue}")).await.expect(200);
        assert_eq!(json!([page["messages"][0]["id"], page["next"], page["total"]]), json!([ids[0], ids[2], 3]));
    };
    are_listed().await;
    proxy.open();
    gateway.becomes(&ids[2], "scheduled").await;
    are_listed().await;
    let filter = Some(pb::MessageFilter { queue: Some(queue), ..Default::default() });
    let request = pb::ListMessagesRequest { delayed: true, count: true, filter, ..Default::default() };
    assert_eq!(gateway.admin().await.list_messages(request).await.unwrap().into_inner().total, 3);
}
