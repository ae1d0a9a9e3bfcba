//! Redrives in the background, which SQS calls move tasks.

use futures_util::future::join_all;

use crate::support::*;

/// Starts a move that takes longer than any test, and waits until it holds its queue.
async fn start_slow_move(gateway: &Http, queue: &str) {
    gateway.fill(&format!("{queue}.dlq"), 200).await;
    let source = format!("arn:aws:sqs:us-east-1:000000000000:{queue}.dlq");
    let task = json!({"SourceArn": source, "MaxNumberOfMessagesPerSecond": 1});
    gateway.sqs("StartMessageMoveTask", task).await.expect(200);
    eventually("the move has begun", async || gateway.depths(queue).await[0] > 0).await;
}

#[tokio::test]
async fn slow_moves_and_requests_that_wait_for_them_leave_other_queues_usable() {
    let moved: Vec<String> = (0..8).map(|_| unique("moved")).collect();
    let others: Vec<String> = (0..12).map(|_| unique("other")).collect();
    let queues = moved.iter().chain(&others).map(|name| format!("[[queues]]\nname = '{name}'\ntype = 'classic'\n"));
    let setup = Setup::isolated().await.toml(&queues.collect::<String>());
    let here = setup.start().await;
    let there = setup.in_new_folder().start().await;
    join_all(moved.iter().zip([&here, &there].repeat(4)).map(|(queue, gateway)| start_slow_move(gateway, queue))).await;
    join_all(others.iter().map(async |queue| here.publish(&format!("{queue}.dlq"), "dead").await)).await;

    let waiting = join_all(moved.iter().map(async |queue| here.get(&format!("/v1/queues/{queue}/dead")).await));
    let listing = async {
        for queue in &others {
            assert_eq!(bodies(&here.dead(queue, "").await), ["dead"]);
        }
    };
    tokio::select! {
        biased;
        answers = waiting => panic!("the requests for the busy queues ended first: {answers:?}"),
        () = listing => {}
    }
    let fifth = json!({"SourceArn": format!("arn:aws:sqs:us-east-1:000000000000:{}.dlq", others[0])});
    let refusal = here.sqs("StartMessageMoveTask", fifth).await.expect(503);
    assert!(text(&refusal["message"]).contains("this token runs 4 moves"));
}

fn redrives(queue: &str) -> String {
    format!("/v1/queues/{queue}/dead/redrives")
}

/// Makes a dead letter for each reason. Its body is its position among them.
async fn kill(gateway: &Http, queue: &str, reasons: &[&str]) {
    for (n, reason) in reasons.iter().enumerate() {
        gateway.publish(queue, n.to_string()).await;
        let receipt = &gateway.pull_one(queue, "1m").await["receipt"];
        gateway.on(queue, "reject", json!({"receipts": [receipt], "reason": reason})).await.expect(200);
    }
}

/// The queue's newest redrive, once it has this state.
async fn ended(gateway: &Http, queue: &str, state: &str) -> Value {
    let newest = async || gateway.get(&redrives(queue)).await.expect(200)["redrives"][0].clone();
    eventually(&format!("the redrive is {state}"), async || newest().await["state"] == state).await;
    newest().await
}

#[tokio::test]
async fn a_redrive_takes_what_its_filter_and_max_select() {
    let (gateway, _amqp) = isolated("[[queues]]\nname = 'q'\n[[queues]]\nname = 'other'").await;
    kill(&gateway, "q", &["card", "stock", "card", "card"]).await;
    let started = gateway.json(&redrives("q"), json!({"reason": "card", "max": 2})).await.expect(201);
    assert_eq!((&started["state"], &started["total"], &started["queue"]), (&json!("running"), &json!(2), &json!("q")));
    let done = ended(&gateway, "q", "completed").await;
    assert_eq!((&done["id"], &done["count"]), (&started["id"], &json!(2)));
    gateway.reaches("q", [2, 0, 2]).await;
    assert_eq!(bodies(&gateway.dead("q", "").await), ["1", "3"]);
    let again = gateway.send("DELETE", &format!("{}/{}", redrives("q"), text(&done["id"])), json!({})).await;
    assert_eq!(again.expect(200), done);

    let request =
        pb::StartRedriveRequest { queue: "q".into(), all: true, destination: "other".into(), ..Default::default() };
    let started = gateway.admin().await.start_redrive(request).await.unwrap().into_inner().redrive.unwrap();
    assert_eq!((started.total, &*started.destination), (2, "other"));
    assert_eq!(ended(&gateway, "q", "completed").await["id"], started.id);
    gateway.reaches("other", [2, 0, 0]).await;
    let request = pb::ListRedrivesRequest { queue: "q".into(), ..Default::default() };
    let listed = gateway.admin().await.list_redrives(request).await.unwrap().into_inner();
    assert_eq!((listed.redrives.iter().map(|it| it.count).collect::<Vec<_>>(), listed.complete), (vec![2, 2], true));

    for (body, status, code, naming) in [
        (json!({}), 400, "invalid-request", "all"),
        (json!({"all": true, "rate": 0}), 400, "invalid-request", "rate"),
        (json!({"all": true, "destination": ""}), 400, "invalid-request", "destination"),
        (json!({"all": true, "destination": "q.dlq"}), 400, "invalid-request", "where these dead letters are"),
        (json!({"all": true, "destination": "absent"}), 404, "queue-not-found", "absent"),
    ] {
        gateway.json(&redrives("q"), body).await.problem(status, code, naming);
    }
    gateway.json(&redrives("absent"), json!({"all": true})).await.problem(404, "queue-not-found", "absent");
    gateway.get(&redrives("absent")).await.problem(404, "queue-not-found", "absent");
}

#[tokio::test]
async fn a_redrive_that_its_queue_refuses_fails_and_loses_nothing() {
    let (gateway, _amqp) =
        isolated("[[queues]]\nname = 'q'\n[[queues]]\nname = 'full'\ntype = 'classic'\nmax_length = 1").await;
    gateway.fill("q.dlq", 5).await;
    gateway.json(&redrives("q"), json!({"all": true, "destination": "full"})).await.expect(201);
    let failed = ended(&gateway, "q", "failed").await;
    assert_eq!(failed["count"], 1);
    assert!(text(&failed["error"]).contains("did not take 4"));
    gateway.reaches("q", [0, 0, 4]).await;
}

#[tokio::test]
async fn every_replica_and_api_sees_and_cancels_a_redrive() {
    let [mut a, b, c] = replicas(Setup::isolated().await.toml("[[queues]]\nname = 'q'")).await;
    a.fill("q.dlq", 200).await;
    let slow = json!({"all": true, "rate": 1});
    let started = a.json(&redrives("q"), slow.clone()).await.expect(201);
    let path = format!("{}/{}", redrives("q"), text(&started["id"]));
    let source = json!({"SourceArn": "arn:aws:sqs:us-east-1:000000000000:q.dlq"});
    b.json(&redrives("q"), slow.clone()).await.problem(409, "topology-conflict", "being moved already");
    b.sqs("StartMessageMoveTask", source.clone()).await.expect(400);
    let task = &c.sqs("ListMessageMoveTasks", source).await.expect(200)["Results"][0];
    assert_eq!((&task["Status"], &task["ApproximateNumberOfMessagesToMove"]), (&json!("RUNNING"), &json!(200)));

    b.send("DELETE", &path, json!({})).await.expect(200);
    let count = ended(&c, "q", "cancelled").await["count"].as_u64().unwrap();
    a.reaches("q", [count, 0, 200 - count]).await;
    assert_eq!(c.get(&redrives("q")).await.expect(200)["complete"], true);
    let unknown = format!("{}/{}", redrives("q"), a.publish("q", "x").await);
    b.send("DELETE", &unknown, json!({})).await.problem(404, "redrive-not-found", "has no redrive");

    a.kill();
    assert_eq!(b.get(&redrives("q")).await.expect(200), json!({"redrives": [], "complete": false}));
    b.send("DELETE", &path, json!({})).await.problem(503, "peer-unavailable", "");
}

#[tokio::test]
async fn a_queue_that_shares_a_dead_letter_queue_neither_sees_nor_cancels_the_others_redrive() {
    let queues = ["one", "two"].map(|name| format!("[[queues]]\nname = '{name}'\ndead_letter_queue = 'failed'\n"));
    let (gateway, _amqp) = isolated(&queues.concat()).await;
    kill(&gateway, "two", &["card"]).await;
    kill(&gateway, "one", &["card"; 60]).await;
    let started = gateway.json(&redrives("one"), json!({"all": true, "rate": 1})).await.expect(201);
    assert_eq!(started["total"], 60);
    assert_eq!(gateway.get(&redrives("two")).await.expect(200)["redrives"], json!([]));
    let path = |queue| format!("{}/{}", redrives(queue), text(&started["id"]));
    gateway.send("DELETE", &path("two"), json!({})).await.expect(404);
    gateway.json(&redrives("two"), json!({"all": true})).await.problem(409, "topology-conflict", "failed");
    assert_eq!(gateway.send("DELETE", &path("one"), json!({})).await.expect(200)["state"], "cancelling");
    ended(&gateway, "one", "cancelled").await;
    assert_eq!(bodies(&gateway.dead("two", "").await), ["0"]);
}
