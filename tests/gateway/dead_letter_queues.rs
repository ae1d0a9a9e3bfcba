//! A dead-letter queue of the user's choice, which several queues may share.

use crate::support::*;

const SHARING: &str =
    "[[queues]]\nname = 'a'\ndead_letter_queue = 'failed'\n[[queues]]\nname = 'b'\ndead_letter_queue = 'failed'";

async fn kill(gateway: &Http, queue: &str, body: &'static str) {
    gateway.publish(queue, body).await;
    gateway.settle(queue, "reject", &[gateway.pull_one(queue, "5m").await]).await.expect(200);
}

#[tokio::test]
async fn each_queue_sees_its_own_letters_and_a_redrive_sends_each_back_to_its_own_queue() {
    let (gateway, amqp) = isolated(SHARING).await;
    for (queue, body) in [("a", "a1"), ("b", "b1"), ("a", "a2"), ("b", "b2")] {
        kill(&gateway, queue, body).await;
    }
    gateway.publish("failed", "no dead letter").await;
    assert_eq!((amqp.count("failed").await, amqp.count("a.dlq").await), (5, 0));
    assert_eq!(gateway.get("/v1/queues/a").await.expect(200)["dead_shared"], true);
    assert!(gateway.alert("dead-letters").await.contains("failed"));
    assert_eq!(bodies(&gateway.dead("a", "").await), ["a1", "a2"]);
    let all = gateway.dead("failed", "").await;
    assert_eq!(all.iter().map(|it| text(&it["death"]["queue"])).collect::<Vec<_>>(), ["a", "b", "a", "b"]);

    assert_eq!(gateway.on("b", "dead/discard", json!({"all": true, "max": 1})).await.expect(200)["count"], 1);
    assert_eq!(gateway.on("failed", "dead/redrive", json!({"all": true})).await.expect(200)["count"], 3);
    assert_eq!(bodies(&gateway.pull("a", json!({"max": 9})).await), ["a1", "a2"]);
    assert_eq!(bodies(&gateway.pull("b", json!({"max": 9})).await), ["b2"]);
    assert_eq!(bodies(&gateway.pull("failed", json!({"max": 9})).await), ["no dead letter"]);
}

#[tokio::test]
async fn what_expires_reaches_the_chosen_queue_too() {
    let (gateway, amqp) = isolated("").await;
    gateway.put("/v1/queues/q", json!({"type": "classic"})).await.expect(201);
    kill(&gateway, "q", "earlier").await;
    gateway.patch("/v1/queues/q", json!({"dead_letter_queue": "failed"})).await.expect(200);
    // The letters are sorted by time of death, which the broker gives in whole seconds.
    gateway.post("/v1/queues/q/messages?ttl=1100ms", &[], "expired").await.expect(201);
    amqp.counts("failed", 2).await;
    let letters = gateway.dead("q", "").await;
    assert_eq!((bodies(&letters), &letters[1]["death"]["cause"]), (vec!["earlier", "expired"], &json!("expired")));
    // It is an ordinary queue.
    gateway.put("/v1/queues/failed", json!({"max_deliveries": 100})).await.expect(200);
    gateway.send("DELETE", "/v1/queues/failed", json!({})).await.problem(409, "topology-conflict", "dead_letter_queue");
}

#[tokio::test]
async fn discarding_all_of_one_queue_spares_those_that_share_its_default_dead_letter_queue() {
    let (gateway, _) = isolated("[[queues]]\nname = 'a'\n[[queues]]\nname = 'b'\ndead_letter_queue = 'a.dlq'").await;
    kill(&gateway, "a", "a1").await;
    kill(&gateway, "b", "b1").await;
    assert_eq!(gateway.on("a", "dead/discard", json!({"all": true})).await.expect(200)["count"], 1);
    assert_eq!(bodies(&gateway.dead("b", "").await), ["b1"]);
}

#[tokio::test]
async fn a_letter_goes_back_to_its_own_queue_after_that_has_stopped_sharing() {
    let (gateway, amqp) = isolated("[[queues]]\nname = 'a'").await;
    gateway.put("/v1/queues/b", json!({"dead_letter_queue": "a.dlq"})).await.expect(201);
    kill(&gateway, "b", "b1").await;
    gateway.patch("/v1/queues/b", json!({"dead_letter_queue": null})).await.expect(200);
    for (queue, count) in [("a", 0), ("b", 1)] {
        assert_eq!(gateway.on(queue, "dead/redrive", json!({"all": true})).await.expect(200)["count"], count);
    }
    assert_eq!([amqp.count("a").await, amqp.count("b").await], [0, 1]);
}

#[tokio::test]
async fn letters_stay_counted_and_listed_after_a_change_of_target_and_after_a_deletion() {
    let (gateway, _) = isolated("").await;
    gateway.put("/v1/queues/q", json!({"dead_letter_queue": "old"})).await.expect(201);
    kill(&gateway, "q", "first").await;
    gateway.patch("/v1/queues/q", json!({"dead_letter_queue": "new"})).await.expect(200);
    kill(&gateway, "q", "second").await;
    assert_eq!(gateway.depths("q").await, [0, 0, 2]);
    assert!(gateway.alert("dead-letters").await.contains("1 dead letter"));

    gateway.send("DELETE", "/v1/queues/q", json!({})).await.expect(200);
    let listed = gateway.get("/v1/queues?prefix=q").await.expect(200)["queues"][0].take();
    assert_eq!((&listed["exists"], &listed["dead"]), (&json!(false), &json!(2)));
    assert_eq!(bodies(&gateway.dead("q", "").await), ["first", "second"]);
    assert_eq!(gateway.on("q", "dead/discard", json!({"all": true})).await.expect(200)["count"], 2);
    eventually("it leaves the list", async || gateway.queue_names("prefix=q").await.is_empty()).await;
}

#[tokio::test]
async fn a_redrive_of_a_shared_queue_reaches_only_the_queues_that_the_token_manages() {
    let grants = "[{ queue = 'a', allow = ['manage'] }, { queue = 'failed', allow = ['manage'] }]";
    let tokens = format!(
        "[[tokens]]\nname = 'admin'\nsecrets = ['admin']\nadmin = true\n[[tokens]]\nname = 'a'\nsecrets = ['a']\ngrants = {grants}"
    );
    let (gateway, amqp) = isolated(&format!("{SHARING}\n{tokens}")).await;
    kill(&gateway.holding("admin"), "a", "a1").await;
    kill(&gateway.holding("admin"), "b", "b1").await;
    assert_eq!(gateway.holding("a").on("failed", "dead/redrive", json!({"all": true})).await.expect(200)["count"], 1);
    assert_eq!([amqp.count("a").await, amqp.count("b").await, amqp.count("failed").await], [1, 0, 1]);
}
