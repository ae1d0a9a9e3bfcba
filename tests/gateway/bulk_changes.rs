//! A bulk retry or cancel stays within its `max` and its `snapshot`, on all replicas together.

use rustix::process::Signal;

use crate::support::*;

const QUEUE: &str = "[[queues]]\nname = 'q'\n";

async fn schedule(gateway: &Http, count: usize) {
    let messages = vec![json!({"queue": "q", "body": "", "delay": "7d"}); count];
    gateway.json("/v1/publish", json!({"messages": messages})).await.expect(201);
}

async fn cancel(gateway: &Http, body: Value) -> Answer {
    gateway.json("/v1/messages/cancel", body).await
}

async fn scheduled_at(replica: &Http) -> usize {
    replica.listed("state=scheduled&local=true&max=1000").await.len()
}

#[tokio::test]
async fn a_replica_that_fails_partway_counts_towards_max() {
    let setup = Setup::isolated().await.toml(QUEUE).set("limits.cancellations", "2");
    let [a, b, c] = replicas(setup).await;
    schedule(&b, 22).await;
    schedule(&c, 20).await;
    // The first 16 pass the check of the limit together, and the next are refused.
    let answer = cancel(&a, json!({"all": true, "max": 18})).await.problem(503, "overloaded", "limits.cancellations");
    let cancelled = 42 - scheduled_at(&b).await - scheduled_at(&c).await;
    assert!(cancelled <= 18, "{cancelled} were cancelled");
    assert_eq!(json!([answer["count"], answer["retryable"]]), json!([cancelled, false]));
}

#[tokio::test]
async fn a_replica_whose_answer_is_lost_uses_up_max_and_one_that_is_gone_does_not() {
    let [a, mut b, c] = replicas(Setup::isolated().await.toml(QUEUE)).await;
    schedule(&c, 5).await;
    for verb in ["retry", "cancel"] {
        sees(&a, "b", "up").await;
        b.signal(Signal::STOP);
        let answer = a.json(&format!("/v1/messages/{verb}"), json!({"all": true, "max": 2})).await;
        assert_eq!(answer.problem(503, "peer-unavailable", "replica \"b\"")["retryable"], false);
        assert_eq!(scheduled_at(&c).await, 5);
        eventually("b is missed", async || a.get("/v1/status").await.json["peers"][0]["state"] != "up").await;
        b.signal(Signal::CONT);
    }
    b.kill();
    sees(&a, "b", "unreachable").await;
    let answer = cancel(&a, json!({"all": true, "max": 2})).await.expect(200);
    assert_eq!((&answer["count"], scheduled_at(&c).await), (&json!(2), 3));
}

#[tokio::test]
async fn a_cancel_takes_only_what_its_dry_run_counted_or_else_nothing() {
    let [a, b, mut c] = replicas(Setup::isolated().await.toml(QUEUE)).await;
    for replica in [&a, &b, &c] {
        schedule(replica, 2).await;
    }
    let counted = cancel(&a, json!({"all": true, "dry_run": true, "max": 3})).await.expect(200);
    assert_eq!(counted["count"], 3);
    schedule(&a, 1).await;
    let request = pb::CancelMessagesRequest {
        all: true,
        snapshot: Some(text(&counted["snapshot"]).into()),
        ..Default::default()
    };
    assert_eq!(c.admin().await.cancel_messages(request).await.unwrap().into_inner().count, 3);
    let left = b.listed("state=scheduled").await;
    assert_eq!([scheduled_at(&a).await, scheduled_at(&b).await, scheduled_at(&c).await], [1, 1, 2]);

    let counted = cancel(&c, json!({"all": true, "dry_run": true})).await.expect(200);
    let again = json!({"all": true, "snapshot": counted["snapshot"]});
    c.stop().await;
    assert_eq!(cancel(&a, json!({"all": true, "dry_run": true})).await.expect(200)["count"], 4);
    cancel(&a, again.clone()).await.problem(409, "snapshot-outdated", "Nothing was changed");
    let c = c.setup.start().await;
    sees(&a, "c", "up").await;
    cancel(&a, again).await.problem(409, "snapshot-outdated", "Nothing was changed");
    cancel(&a, json!({"all": true, "snapshot": ""})).await.problem(400, "invalid-request", "snapshot");
    let both = json!({"all": true, "dry_run": true, "snapshot": counted["snapshot"]});
    cancel(&a, both).await.problem(400, "invalid-request", "not both");
    assert_eq!(c.listed("state=scheduled").await, left);
}

#[tokio::test]
async fn a_retry_spares_an_earlier_message_that_was_not_counted() {
    let name = unique("parked");
    let gateway = Setup::new().toml(&routed(&name)).set("publish.max_attempts", "1").start().await;
    let mut ids = Vec::new();
    for key in ["first", "second"] {
        ids.push(gateway.publish_async(&format!("/v1/exchanges/{name}/messages?routing_key={key}"), "").await);
        gateway.becomes(ids.last().unwrap(), "parked").await;
    }
    let mut admin = gateway.admin().await;
    let filter = Some(pb::MessageFilter { ids: ids[1..].into(), ..Default::default() });
    let counted = admin.retry_messages(pb::RetryMessagesRequest { filter, dry_run: true, ..Default::default() }).await;
    let counted = counted.unwrap().into_inner();
    assert_eq!((counted.count, &gateway.message(&ids[1]).await["attempts"]), (1, &json!(1)));
    Amqp::shared().await.bind(&name, &name, "second").await;
    let retried = gateway.json("/v1/messages/retry", json!({"state": "parked", "snapshot": counted.snapshot})).await;
    assert_eq!(retried.expect(200), json!({"count": 1}));
    gateway.becomes(&ids[1], "confirmed").await;
    assert_eq!(gateway.message(&ids[0]).await["attempts"], 1);
}
