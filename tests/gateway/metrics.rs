//! The metrics and the status.

use crate::support::*;

#[tokio::test]
async fn the_metrics_and_the_status_say_what_happened() {
    let name = unique("metrics");
    let setup = Setup::new().toml("publish.max_attempts = 1\nqueue_defaults.max_deliveries = 2").toml(&routed(&name));
    let gateway = setup.set("brokers.away.urls", &Proxy::dead_url().await).start().await;
    gateway.fill(&name, 4).await;
    gateway.post(&format!("/v1/exchanges/{name}/messages"), &[], "x").await.expect(422);
    gateway.becomes(&gateway.publish_async(&format!("/v1/exchanges/{name}/messages"), "x").await, "parked").await;
    let waiting = gateway.publish_async("/v1/queues/q/messages?broker=away", "x").await;
    gateway.on("no-such-queue", "pull", json!({})).await.expect(404);
    for verb in ["ack", "reject"] {
        gateway.settle(&name, verb, &[gateway.pull_one(&name, "1m").await]).await.expect(200);
    }
    gateway.pull_one(&name, "1h").await;
    gateway.pull_one(&name, "1ms").await;

    let queue = format!("{{broker=\"default\",queue=\"{name}\"}}");
    let by_queue = [
        ("leases_granted_total", 4),
        ("acks_total", 1),
        ("lease_expiries_total", 1),
        ("retries_total", 1),
        ("dead_letters_total", 1),
        ("queue_ready_messages", 1),
        ("queue_dead_messages", 1),
    ];
    let others = [
        (r#"publishes_total{broker="default",outcome="confirmed"}"#, 4),
        (r#"publishes_total{broker="default",outcome="unroutable"}"#, 1),
        (r#"publishes_total{broker="away",outcome="pending"}"#, 1),
        (r#"confirm_seconds_count{broker="default"}"#, 4),
        (r#"errors_total{code="queue-not-found"}"#, 1),
        (r#"backlog_messages{broker="away"}"#, 1),
        (r#"parked_messages{broker="default"}"#, 1),
        (r#"link_up{broker="default",role="publish"}"#, 1),
        (r#"link_up{broker="away",role="publish"}"#, 0),
        ("leases", 1),
    ];
    for (series, value) in
        by_queue.map(|(it, n)| (format!("{it}{queue}"), n)).into_iter().chain(others.map(|(it, n)| (it.into(), n)))
    {
        eventually(&format!("{series} is {value}"), async || gateway.metric(&series).await == Some(value.into())).await;
    }
    for series in ["journal_flush_seconds_count", "backlog_age_seconds", "journal_bytes"] {
        assert!(gateway.metric(series).await > Some(0.0), "{series}");
    }
    assert!(!text(&gateway.get("/metrics").await.json).contains("no-such-queue"));

    let status = gateway.get("/v1/status").await.expect(200);
    assert_eq!(status["journal"]["oldest_pending_at"], gateway.message(&waiting).await["accepted_at"]);
    let [away, default] = [&status["brokers"][0], &status["brokers"][1]];
    assert_eq!(
        [&away["links"]["consume"], &default["links"]["consume"], &default["problem"]],
        [&json!("down"), &json!("up"), &Value::Null]
    );
    eventually("the status has the alert", async || {
        gateway.get("/v1/status").await.json["alerts"].as_array().unwrap().iter().any(|it| it["alert"] == "parked")
    })
    .await;
    let over_grpc =
        gateway.admin().await.get_status(pb::GetStatusRequest { broker: "away".into() }).await.unwrap().into_inner();
    assert_eq!((over_grpc.brokers.len(), over_grpc.brokers[0].pending, over_grpc.leases), (1, 1, 1));
}

#[tokio::test]
async fn a_deleted_queue_leaves_the_metrics_and_a_new_one_of_its_name_is_counted_from_zero() {
    let gateway = Setup::isolated().await.start().await;
    let series = |name| format!("{name}{{broker=\"default\",queue=\"gone\"}}");
    for _ in 0..2 {
        gateway.put("/v1/queues/gone", json!({})).await.expect(201);
        gateway.publish("gone", "x").await;
        let lease = [gateway.pull_one("gone", "1m").await];
        gateway.settle("gone", "ack", &lease).await.expect(200);
        eventually("it is counted and polled", async || {
            gateway.metric(&series("acks_total")).await == Some(1.0)
                && gateway.metric(&series("queue_ready_messages")).await.is_some()
        })
        .await;
        gateway.send("DELETE", "/v1/queues/gone", json!({})).await.expect(200);
        eventually("its series are gone", async || !text(&gateway.get("/metrics").await.json).contains("gone")).await;
        // Its engine still remembers the receipt, so the series did not just go with that.
        gateway.settle("gone", "ack", &lease).await.expect(200);
    }
}

#[tokio::test]
async fn public_metrics_need_no_token_and_open_nothing_else() {
    let toml = "public_metrics = true\ntokens = [{ name = 'a', secrets = 'a' }]";
    let gateway = Setup::on(&Proxy::dead_url().await).toml(toml).launch().await;
    assert_eq!(gateway.metric("leases").await, Some(0.0));
    gateway.get("/v1/status").await.expect(401);
}

#[tokio::test]
async fn the_table_in_the_docs_is_current() {
    let [gateway, _b, _c] = replicas(Setup::isolated().await.toml("[[queues]]\nname = 'q'\nordered = true")).await;
    gateway.publish("q", "x").await;
    gateway.pull_one("q", "1m").await;
    let series = r#"window_messages{broker="default",queue="q"}"#;
    eventually("the queue has been polled", async || gateway.metric(series).await.is_some()).await;

    let scrape = gateway.get("/metrics").await.expect(200);
    let mut rows = Vec::new();
    for family in text(&scrape).split("# HELP consign_").skip(1) {
        let mut lines = family.lines();
        let (name, help) = lines.next().unwrap().split_once(' ').unwrap();
        let kind = lines.next().unwrap().rsplit(' ').next().unwrap();
        let sample = lines.find(|line| !line.starts_with('#')).unwrap_or_else(|| panic!("{name} shows no labels"));
        let labels = sample.split(['{', ',']).skip(1).filter_map(|pair| pair.split_once('='));
        let labels: Vec<_> = labels.map(|(label, _)| format!("`{label}`")).collect();
        let suffix = if kind == "counter" { "_total" } else { "" };
        let histogram = if kind == "histogram" { " A histogram." } else { "" };
        rows.push(format!("| `{name}{suffix}` | {} | {help}{histogram} |\n", labels.join(", ")));
    }
    rows.sort_by_key(|row| row.replace('`', ""));
    let head = "# Metrics

This table is [generated](development.md#generated-docs) from a scrape. Each name begins with `consign_`.
[Monitoring](monitoring.md#metrics) says how to read them.

| Metric | Labels | Meaning |
| --- | --- | --- |
";
    assert_generated("docs/metrics.md", (head.to_owned() + &rows.concat()).as_bytes());
}
