//! Alerts and their recoveries, at a webhook and in the log. Those for parked and overdue messages are tested with them.

use crate::support::*;

#[tokio::test]
async fn a_link_that_stays_down_and_a_journal_and_key_index_that_fill_alert_and_recover() {
    let sink = Sink::start(200).await;
    let limits = |setup: Setup| {
        let setup = setup.set("journal.max_size", "100KiB").set("limits.keys", "1").set("publish.key_window", "1ms");
        setup.set("alerts.webhook", &sink.url).set("alerts.link_after", "100ms")
    };
    let (proxy, gateway, queue) = offline_gateway(limits).await;
    let headers = [("Prefer", "respond-async"), ("Idempotency-Key", "k")];
    gateway.post(&format!("/v1/queues/{queue}/messages"), &headers, noise(0, 90_000)).await.expect(202);
    let alerts = [("link-down", "default"), ("journal-full", "journal.max_size"), ("keys-full", "limits.keys")];
    for (alert, subject) in alerts {
        assert!(text(&sink.hears(alert, "firing").await["subject"]).contains(subject));
    }
    proxy.open();
    for (alert, _) in alerts {
        sink.hears(alert, "resolved").await;
        assert_eq!(sink.alerts(alert, "firing").len(), 1);
    }
}

#[tokio::test]
async fn dead_letters_above_the_threshold_alert_and_a_name_stays_text() {
    let (sink, queue) = (Sink::start(200).await, "<!channel>");
    let toml = format!("alerts = {{ dead_letters = 1, webhook = '{}' }}\n[[queues]]\nname = '{queue}'", sink.url);
    let ((gateway, _), path) = (isolated(&toml).await, "%3C!channel%3E");
    gateway.fill(queue, 2).await;
    gateway.settle(path, "reject", &gateway.pull(path, json!({"max": 2})).await).await.expect(200);
    let alert = sink.hears("dead-letters", "firing").await;
    assert!(text(&alert["subject"]).contains(queue) && !text(&alert["text"]).contains('<'), "{alert}");
    gateway.on(path, "dead/discard", json!({"all": true, "max": 1})).await.expect(200);
    sink.hears("dead-letters", "resolved").await;
}

#[tokio::test]
async fn a_failing_webhook_hears_little_holds_up_nothing_and_is_not_named_in_the_log() {
    let (sink, name) = (Sink::start(500).await, unique("hook"));
    let setup = Setup::new().toml(&routed(&name)).set("publish.max_attempts", "1");
    let gateway = setup.set("alerts.webhook", &format!("{}/hunter2", sink.url)).start().await;
    for count in 1..=3 {
        gateway.publish_async(&format!("/v1/exchanges/{name}/messages"), "x").await;
        gateway.logged(&format!("{count} parked now")).await;
    }
    gateway.logged("the alert webhook failed").await;
    assert_eq!(sink.bodies().iter().collect::<std::collections::HashSet<_>>().len(), 1);
    assert!(!gateway.log().contains("hunter2"));
}
