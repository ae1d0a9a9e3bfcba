//! Leasing by group, and what each way to end a lease does to the group.

use lapin::{BasicProperties, types::AMQPValue};
use rand::{Rng, SeedableRng, rngs::StdRng};

use super::*;

#[tokio::test]
async fn workers_on_every_replica_keep_each_group_in_order_through_nacks_releases_and_expiries() {
    let toml = format!("{ORDERED}\nmax_deliveries = 1000\nbackoff = {{ initial = '10ms', max = '20ms' }}");
    let [a, b, c] = replicas(Setup::isolated().await.toml(&toml)).await;
    let (sent, random) = (interleaved(40, 10), Mutex::new(StdRng::seed_from_u64(1)));
    let verb =
        |_: &Value| ["nack", "release", "abandon"].get(random.lock().random_range(0..15)).unwrap_or(&"ack") as &str;
    let workers = [&*a, &*b, &*c, &*c];
    let ((), acked) = tokio::join!(send(&a, "q", &sent), work(&workers, "q", sent.len(), verb));
    assert_eq!(by_group(&acked), by_group(&sent));
    b.reaches("q", [0, 0, 0]).await;
}

#[tokio::test]
async fn a_lease_holds_up_only_its_own_group_until_it_ends_in_any_way() {
    let (gateway, queue) = with_queue("ordered = true").await;
    send(&gateway, &queue, &["a0", "a1", "a2", "b0", "b1"]).await;
    gateway.fill(&queue, 2).await;
    let first = heads(&gateway, &queue).await;
    assert_eq!(bodies(&first), ["a0", "b0", "0", "1"]);
    assert_eq!([&first[0]["group"], &first[2]["group"]], [&json!("a"), &Value::Null]);
    assert_eq!(gateway.depths(&queue).await, [3, 4, 0]);

    gateway.settle(&queue, "extend", &first[..1]).await.expect(200);
    gateway.settle(&queue, "ack", &first[1..]).await.expect(200);
    assert_eq!(bodies(&heads(&gateway, &queue).await), ["b1"]);

    let mut lease = first[0].clone();
    for (verb, next) in [("release", "a0"), ("ack", "a1"), ("reject", "a2")] {
        let end = async { gateway.settle(&queue, verb, &[lease.clone()]).await.expect(200) };
        lease = tokio::join!(gateway.pull_one(&queue, "5m"), end).0;
        assert_eq!((text(&lease["body"]), &lease["attempt"]), (next, &json!(1)), "after {verb}");
    }
    gateway.on(&queue, "extend", json!({"receipts": [lease["receipt"]], "visibility": "10ms"})).await.expect(200);
    let again = gateway.pull_one(&queue, "5m").await;
    assert_eq!((text(&again["body"]), &again["attempt"]), ("a2", &json!(2)));
}

#[tokio::test]
async fn a_blocked_group_shows_in_the_status_and_metrics_with_its_first_message_and_reason() {
    let (gateway, _) = isolated(ORDERED).await;
    send(&gateway, "q", &["a0", "a1", "b0", "b1", "c0"]).await;
    let first = gateway.pull("q", json!({"max": 2, "visibility": "5m"})).await;
    let nack = json!({"receipts": [first[0]["receipt"]], "delay": "1h", "reason": "card declined"});
    gateway.on("q", "nack", nack).await.expect(200);
    let free = heads(&gateway, "q").await;
    assert_eq!(bodies(&free), ["c0"]);
    gateway.settle("q", "ack", &free).await.expect(200);

    let mut shown = window(&gateway, "q").await;
    for time in ["retry_at", "failing_since"] {
        assert!(shown["busy_groups"][0].as_object_mut().unwrap().remove(time).is_some());
    }
    let busy = json!([
        {"group": "a", "state": "blocked", "id": first[0]["id"], "attempt": 2, "reason": "card declined", "messages": 2},
        {"group": "b", "state": "in-flight", "id": first[1]["id"], "attempt": 1, "messages": 2},
    ]);
    assert_eq!((&shown["busy_groups"], &shown["messages"], &shown["groups"]), (&busy, &json!(4), &json!(2)));
    assert_eq!(gateway.depths("q").await, [2, 1, 0]);
    for (gauge, value) in [
        ("window_messages", 4),
        ("groups_blocked", 1),
        ("groups_in_flight", 1),
        ("queue_ready_messages", 2),
        ("queue_retrying_messages", 1),
    ] {
        let series = format!(r#"{gauge}{{broker="default",queue="q"}}"#);
        eventually(&series, async || gateway.metric(&series).await == Some(value.into())).await;
    }
    let request = pb::GetQueueRequest { queue: "q".into(), ..Default::default() };
    let over_grpc = gateway.admin().await.get_queue(request).await.unwrap().into_inner().queue.unwrap().window.unwrap();
    assert_eq!((over_grpc.groups_blocked, &*over_grpc.busy_groups[0].reason), (1, "card declined"));
}

#[tokio::test]
async fn a_dead_letter_frees_its_group_and_joins_the_back_of_it_when_redriven() {
    let (gateway, queue) = with_queue("ordered = true\nmax_deliveries = 2\nbackoff.initial = 0").await;
    send(&gateway, &queue, &["a0", "a1", "a2"]).await;
    for attempt in [1, 2] {
        let message = gateway.pull_one(&queue, "5m").await;
        assert_eq!((text(&message["body"]), &message["attempt"]), ("a0", &json!(attempt)));
        gateway.settle(&queue, "nack", &[message]).await.expect(200);
    }
    let dead = gateway.dead(&queue, "").await;
    assert_eq!((&dead[0]["group"], &dead[0]["death"]["attempts"]), (&json!("a"), &json!(2)));
    gateway.on(&queue, "dead/redrive", json!({"all": true})).await.expect(200);
    for expected in ["a1", "a2", "a0"] {
        let leased = heads(&gateway, &queue).await;
        assert_eq!(bodies(&leased), [expected]);
        gateway.settle(&queue, "ack", &leased).await.expect(200);
    }
}

#[tokio::test]
async fn when_one_of_a_run_fails_those_after_it_go_back_with_no_attempt_spent() {
    let (gateway, queue) = with_queue("ordered = true\nbackoff.initial = 0").await;
    send(&gateway, &queue, &["a0", "a1", "a2", "a3", "a4"]).await;
    let runs = json!({"max": 10, "max_per_group": 4, "wait": "60s", "visibility": "5m"});
    let attempts = |run: &[Value]| run.iter().map(|it| it["attempt"].as_u64().unwrap()).collect::<Vec<_>>();
    let run = gateway.pull(&queue, runs.clone()).await;
    assert_eq!(bodies(&run), ["a0", "a1", "a2", "a3"]);
    gateway.settle(&queue, "ack", &run[..1]).await.expect(200);
    assert!(heads(&gateway, &queue).await.is_empty());
    gateway.settle(&queue, "nack", &run[1..2]).await.expect(200);
    gateway.settle(&queue, "ack", &run[2..3]).await.expect(410);

    let run = gateway.pull(&queue, runs.clone()).await;
    assert_eq!((bodies(&run), attempts(&run)), (vec!["a1", "a2", "a3", "a4"], vec![2, 1, 1, 1]));
    let receipts: Vec<_> = run.iter().map(|it| &it["receipt"]).collect();
    gateway.on(&queue, "extend", json!({"receipts": receipts, "visibility": "10ms"})).await.expect(200);
    let run = gateway.pull(&queue, runs.clone()).await;
    assert_eq!(attempts(&run), [3, 1, 1, 1]);
    gateway.settle(&queue, "nack", &run).await.expect(200);
    let run = gateway.pull(&queue, runs.clone()).await;
    assert_eq!(attempts(&run), [4, 1, 1, 1]);

    // The second has not had its turn while the first is leased.
    gateway.on(&queue, "extend", json!({"receipts": [run[1]["receipt"]], "visibility": "10ms"})).await.expect(200);
    gateway.reaches(&queue, [3, 1, 0]).await;
    gateway.settle(&queue, "ack", &run[..1]).await.expect(200);
    assert_eq!(attempts(&gateway.pull(&queue, runs).await), [1, 1, 1]);
}

#[tokio::test]
async fn an_amqp_publisher_names_the_group_in_a_header_of_its_own() {
    let (gateway, queue) = with_queue("ordered = true\ngroup_header = 'account'").await;
    let amqp = Amqp::shared().await;
    let (named, numbered) = (AMQPValue::LongString("a".into()), AMQPValue::LongInt(7));
    for (body, account) in [("a0", &named), ("a1", &named), ("n0", &numbered), ("n1", &numbered)] {
        let headers = table(&[("account", account.clone())]);
        amqp.publish(&queue, body.as_bytes(), BasicProperties::default().with_headers(headers)).await;
    }
    send(&gateway, &queue, &["a2"]).await;
    let first = heads(&gateway, &queue).await;
    assert_eq!((bodies(&first), &first[1]["group"]), (vec!["a0", "n0"], &json!("7")));
    gateway.settle(&queue, "release", &first).await.expect(200);
    drains_in_order(&gateway, &queue, &["a0", "a1", "a2", "n0", "n1"]).await;
}

#[tokio::test]
async fn a_subscription_through_another_replica_gets_its_window_and_keeps_the_order() {
    let [a, b, _c] = replicas(Setup::isolated().await.toml(ORDERED)).await;
    let sent = interleaved(5, 20);
    send(&a, "q", &sent).await;
    a.settle("q", "release", &[a.pull_one("q", "5m").await]).await.expect(200);
    let request = pb::SubscribeRequest { queue: "q".into(), max_outstanding: 3, ..Default::default() };
    let (mut stream, mut seen) = (b.consumer().await.subscribe(request).await.unwrap().into_inner(), Vec::new());
    while seen.len() < sent.len() {
        let leases = tokio::time::timeout(PATIENCE, stream.message()).await.unwrap().unwrap().unwrap().messages;
        assert!(b.depths("q").await[1] <= 3);
        assert_eq!(window(&b, "q").await["owner"], "a");
        seen.extend(leases.iter().map(|lease| String::from_utf8(lease.body.to_vec()).unwrap()));
        assert_eq!(leases[0].group, group_of(&seen[seen.len() - leases.len()]));
        let leases: Vec<_> = leases.iter().map(|lease| json!({"receipt": lease.receipt})).collect();
        b.settle("q", "ack", &leases).await.expect(200);
    }
    assert_eq!(by_group(&seen), by_group(&sent));
}

#[tokio::test]
async fn a_group_with_more_than_the_window_holds_up_those_behind_it_only_until_it_moves() {
    let gateway = Setup::isolated().await.toml(ORDERED).set("limits.window", "20").start().await;
    let sent: Vec<String> = (0..30).map(|n| format!("a{n}")).chain(["b0".into()]).collect();
    send(&gateway, "q", &sent[..30]).await;
    send(&gateway, "q", &sent[30..]).await;
    let first = heads(&gateway, "q").await;
    assert_eq!((bodies(&first), heads(&gateway, "q").await.len()), (vec!["a0"], 0));
    let full = window(&gateway, "q").await;
    assert_eq!([&full["messages"], &full["max_messages"]], [20, 20]);
    assert_eq!(gateway.depths("q").await, [30, 1, 0]);
    gateway.settle("q", "release", &first).await.expect(200);

    // Reading it again takes one message more, which shows that all the others have come.
    gateway.on("q", "pause", json!({})).await.expect(200);
    eventually("it has no owner", async || window(&gateway, "q").await.is_null()).await;
    gateway.on("q", "resume", json!({})).await.expect(200);
    let first = heads(&gateway, "q").await;
    assert_eq!(window(&gateway, "q").await["messages"], 21);
    gateway.settle("q", "release", &first).await.expect(200);
    let acked = work(&[&gateway], "q", sent.len(), |_| "ack").await;
    assert_eq!((by_group(&acked), &*acked[30]), (by_group(&sent), "a29"));
}

#[tokio::test]
async fn large_bodies_stay_within_the_size_of_the_window() {
    let gateway = Setup::isolated().await.toml(ORDERED).set("limits.window_size", "4MiB").start().await;
    for seed in 0..12 {
        gateway.post("/v1/queues/q/messages?group=a&timeout=60s", &[], noise(seed, 1 << 20)).await.expect(201);
    }
    assert_eq!([heads(&gateway, "q").await.len(), heads(&gateway, "q").await.len()], [1, 0]);
    let bytes = window(&gateway, "q").await["bytes"].as_u64().unwrap();
    assert!((2 << 20..=4 << 20).contains(&bytes), "{bytes}");
}

#[tokio::test]
async fn large_bodies_that_follow_small_ones_are_read_again_in_order_if_they_overfill_the_window() {
    let gateway = Setup::isolated().await.toml(ORDERED).set("limits.window_size", "256KiB").start().await;
    let sent = interleaved(1, 70);
    for (number, body) in sent.iter().enumerate() {
        let headers = json!({"padding": "x".repeat(if number < 21 { 0 } else { 60_000 })});
        let message = json!({"queue": "q", "group": "g", "body": body, "headers": headers});
        gateway.json("/v1/publish?timeout=60s", json!({"messages": [message]})).await.expect(201);
    }
    let first = heads(&gateway, "q").await;
    assert_eq!(bodies(&first), [&sent[0]]);
    let shown = window(&gateway, "q").await;
    assert!(shown["bytes"].as_u64().unwrap() < 600_000 && shown["overflow"] != 0, "{shown}");
    assert_eq!(gateway.depths("q").await, [69, 1, 0]);
    gateway.settle("q", "release", &first).await.expect(200);
    drains_in_order(&gateway, "q", &sent).await;
}

#[tokio::test]
async fn a_message_that_expires_in_the_window_becomes_a_dead_letter() {
    let (gateway, amqp) = isolated(ORDERED).await;
    send(&gateway, "q", &["a0"]).await;
    let first = heads(&gateway, "q").await;
    let publish = async {
        amqp.watched("q").await;
        gateway.post("/v1/queues/q/messages?group=a&ttl=1s", &[], "a1").await.expect(201);
        send(&gateway, "q", &["a2"]).await;
        gateway.reaches("q", [1, 1, 1]).await;
        gateway.settle("q", "ack", &first).await.expect(200);
    };
    assert_eq!(tokio::join!(gateway.pull_one("q", "5m"), publish).0["body"], "a2");
    assert_eq!(gateway.dead("q", "").await[0]["death"]["cause"], "expired");
}

#[tokio::test]
async fn a_pause_gives_the_window_back_in_order_and_a_purge_through_any_replica_empties_it() {
    let url = Node::shared().vhost().await;
    let ([a, b, _c], amqp) = (replicas(Setup::on(&url).toml(ORDERED)).await, Amqp::to(&url).await);
    send(&a, "q", &["a0", "a1", "a2", "b0", "b1"]).await;
    let first = heads(&a, "q").await;
    b.on("q", "pause", json!({})).await.expect(200);
    b.settle("q", "ack", &first[..1]).await.expect(200);
    b.settle("q", "release", &first[1..]).await.expect(200);
    amqp.counts("q", 4).await;
    assert!(heads(&b, "q").await.is_empty());
    b.on("q", "resume", json!({})).await.expect(200);

    let first = heads(&a, "q").await;
    assert_eq!(by_group(&bodies(&first)), by_group(&["a1", "b0"]));
    assert_eq!(b.on("q", "purge", json!({})).await.expect(200)["count"], 2);
    a.settle("q", "ack", &first).await.expect(200);
    assert!(heads(&a, "q").await.is_empty());
    b.reaches("q", [0, 0, 0]).await;
}

/// Backs up the queues of `greedy`, and returns how many of 10 free groups `modest` can then lease at once.
async fn parallel_groups_beside_backlogs(greedy: &Http, backlogs: usize, modest: &Http) -> usize {
    let messages = |queue: &str, groups: usize, count: usize, size: usize| {
        let message = |n: usize| json!({"queue": queue, "group": (n % groups).to_string(), "body": "x".repeat(size)});
        json!({"messages": (0..count).map(message).collect::<Vec<_>>()})
    };
    for queue in (0..backlogs).map(|n| format!("greedy-{n}")) {
        greedy.put(&format!("/v1/queues/{queue}"), json!({"ordered": true})).await.expect(201);
        greedy.json("/v1/publish?timeout=60s", messages(&queue, 1, 70, 16 << 10)).await.expect(201);
        assert_eq!(heads(greedy, &queue).await.len(), 1);
    }
    modest.put("/v1/queues/modest", json!({"ordered": true})).await.expect(201);
    modest.json("/v1/publish?timeout=60s", messages("modest", 10, 10, 8 << 10)).await.expect(201);
    heads(modest, "modest").await.len()
}

#[tokio::test]
async fn backlogs_leave_room_for_the_window_of_another_queue() {
    let gateway = Setup::isolated().await.set("limits.window_size", "1MiB").start().await;
    assert_eq!(parallel_groups_beside_backlogs(&gateway, 5, &gateway).await, 10);
}

#[tokio::test]
async fn the_windows_of_one_token_stay_within_its_share() {
    let token = |name: &str| {
        let grant = format!("{{ queue = '{name}*', allow = ['manage', 'publish', 'consume'] }}");
        format!("[[tokens]]\nname = '{name}'\nsecrets = ['{}']\ngrants = [{grant}]", name.repeat(6))
    };
    let setup = Setup::isolated().await.set("limits.window_size", "1MiB").toml(&token("greedy")).toml(&token("modest"));
    let gateway = setup.start().await;
    let [greedy, modest] = ["greedy", "modest"].map(|name| gateway.holding(&name.repeat(6)));
    assert_eq!(parallel_groups_beside_backlogs(&greedy, 10, &modest).await, 10);
}
