//! A replica that is lost with messages, and the ways to end its absence.

use super::*;

/// Returns the replicas, of which the first was killed with pending messages of some groups. The broker is back.
async fn one_is_lost_with_groups() -> (Proxy, [Gateway; 3], Amqp) {
    let (proxy, setup, amqp) = behind_proxy(QUEUE).await;
    let mut all = replicas(setup.set("alerts.link_after", "1s")).await;
    proxy.cut();
    for round in 0..2 {
        send_groups(&all[1], round).await.expect(202);
    }
    let pending = all[0].listed("state=pending&local=true").await.len();
    eventually("the count is known", async || status(&all[0]).await["brokers"][0]["pending"] == pending).await;
    all[0].kill();
    proxy.open();
    amqp.counts("q", 24 - pending).await;
    sees(&all[1], "a", "unreachable").await;
    (proxy, all, amqp)
}

#[tokio::test]
async fn a_replica_that_is_lost_with_messages_makes_answers_incomplete_until_it_is_forgotten() {
    let (_proxy, [a, mut b, c], _) = one_is_lost_with_groups().await;
    // Neither a restart nor a new replica of that name makes up for it.
    b.stop().await;
    let (b, _a) = (b.setup.start().await, a.setup.clone().in_new_folder().start().await);
    for replica in [&b, &c] {
        sees(replica, "a", "up").await;
        assert!(replica.alert("replica-away").await.starts_with("replica \"a\""));
        assert_eq!(status(replica).await["away"][0]["blocks_groups"], true);
        assert!(replica.metric("away_messages{peer=\"a\"}").await >= Some(1.0));
        replica.get("/v1/messages?state=pending").await.problem(503, "peer-unavailable", "consign replicas forget");
        assert_eq!(replica.get("/v1/find?q=x").await.expect(200)["complete"], false);
        send_groups(replica, 2).await.problem(503, "peer-unavailable", "earlier messages");
    }

    b.send("DELETE", "/v1/replicas/c", json!({})).await.problem(404, "replica-not-found", "\"c\"");
    consign(&["replicas", "forget", "a", "--url", &format!("http://{}", b.address)]).await.ok();
    assert_eq!(status(&c).await["away"], json!([]));
    assert!(matches!(send_groups(&c, 3).await.status, 201 | 202));
    assert_eq!(c.get("/v1/find?q=x").await.expect(200)["complete"], true);
}

#[tokio::test]
async fn importing_a_lost_replica_s_export_into_a_running_one_sends_its_messages_in_order() {
    let (_proxy, [a, b, c], amqp) = one_is_lost_with_groups().await;
    a.setup.run(&["journal", "export", "saved"]).await.ok();
    let (saved, url) = (a.setup.file("saved"), format!("http://{}", b.address));
    for said in ["imported", "there already"] {
        let ran = consign(&["journal", "import", saved.to_str().unwrap(), "--url", &url]).await;
        assert!(ran.code == 0 && ran.said.contains(said), "{ran:?}");
    }
    eventually("it is no longer away", async || status(&c).await["away"] == json!([])).await;
    assert!(matches!(send_groups(&c, 2).await.status, 201 | 202));
    assert_groups_arrive_in_order(&amqp, 3).await;
}

#[tokio::test]
async fn forgetting_a_replica_frees_the_keys_of_its_unsent_messages() {
    let [mut a, b, _c] = replicas(quick("publish.max_attempts = 1").await).await;
    let key = homed_at("abc", "");
    let headers = [("Idempotency-Key", &*key), ("Prefer", "respond-async")];
    let lost = a.post("/v1/queues/q/messages", &headers, "x").await.expect(202);
    eventually("the log has brought the key", async || status(&b).await["journal"]["keys"] == 1).await;
    a.kill();
    sees(&b, "a", "unreachable").await;
    b.put("/v1/queues/q", json!({})).await.expect(201);
    b.send("DELETE", "/v1/replicas/a", json!({})).await.expect(200);
    eventually("the key is free", async || status(&b).await["journal"]["keys"] == 0).await;
    assert_ne!(keyed(&b, &key).await.expect(201)["id"], lost["id"]);
}

#[tokio::test]
async fn only_a_current_export_ends_an_absence_and_only_that_one() {
    let [mut a, b, _c] = replicas(quick("publish.max_attempts = 1").await).await;
    let export = async |replica: &Http| replica.get("/v1/journal/export").await.expect(200)["lines"].take();
    let (old, mut parked) = (export(&a).await, Vec::new());
    for _ in 0..2 {
        parked.push(a.publish_async("/v1/queues/missing/messages", "x").await);
        a.becomes(&parked[parked.len() - 1], "parked").await;
        a.kill();
        sees(&b, "a", "unreachable").await;
        b.json("/v1/journal/import", json!({"lines": old})).await.expect(200);
        assert_eq!(status(&b).await["away"][0]["node"], "a");
        let current = a.setup.run(&["journal", "export"]).await.ok();
        assert_eq!(b.json("/v1/journal/import", json!({"lines": current})).await.expect(200)["added"], 1);
        assert_eq!(status(&b).await["away"], json!([]));

        // It returns after all, and learns that its message has moved.
        a = a.setup.start().await;
        eventually("it has none", async || a.listed("state=parked&local=true").await.is_empty()).await;
        sees(&b, "a", "up").await;
    }
    assert_eq!(b.listed("state=parked&local=true").await, parked);
}
