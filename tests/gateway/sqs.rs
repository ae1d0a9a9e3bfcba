//! What SQS clients get from several replicas, and after a lease's end. `tests/python` has the rest, with AWS's SDKs.

use crate::support::*;

async fn create(gateway: &Http, name: &str, attributes: Value) {
    gateway.sqs("CreateQueue", json!({"QueueName": name, "Attributes": attributes})).await.expect(200);
}

async fn receive(gateway: &Http, queue: &str, visibility: u32, wait: u32) -> Value {
    let request =
        json!({"QueueUrl": queue, "VisibilityTimeout": visibility, "WaitTimeSeconds": wait, "AttributeNames": ["All"]});
    gateway.sqs("ReceiveMessage", request).await.expect(200)["Messages"].get(0).cloned().unwrap_or_default()
}

async fn delete(gateway: &Http, queue: &str, message: &Value) -> Answer {
    gateway.sqs("DeleteMessage", json!({"QueueUrl": queue, "ReceiptHandle": message["ReceiptHandle"]})).await
}

async fn hide(gateway: &Http, message: &Value, seconds: u32) -> Answer {
    let request = json!({"QueueUrl": "q", "ReceiptHandle": message["ReceiptHandle"], "VisibilityTimeout": seconds});
    gateway.sqs("ChangeMessageVisibility", request).await
}

async fn try_to_send(gateway: &Http, call: &str, attempt: u32, body: &str) -> Answer {
    let attempt = format!("attempt={attempt}; max=3");
    let headers =
        [("x-amz-target", "AmazonSQS.SendMessage"), ("amz-sdk-invocation-id", call), ("amz-sdk-request", &attempt)];
    gateway.post("/", &headers, json!({"QueueUrl": "q", "MessageBody": body}).to_string()).await
}

#[tokio::test]
async fn an_sdks_retry_joins_its_first_message_through_any_replica() {
    let [a, b, _c] = replicas(Setup::isolated().await.toml("[[queues]]\nname = 'q'")).await;
    let id = async |gateway, call, attempt, body| {
        try_to_send(gateway, call, attempt, body).await.expect(200)["MessageId"].take()
    };
    let first = id(&a, "call", 1, "x").await;
    assert_eq!([id(&a, "call", 2, "x").await, id(&b, "call", 3, "x").await], [first.clone(), first.clone()]);
    for other in [id(&b, "call", 2, "y").await, id(&b, "another", 2, "x").await, id(&a, "call", 1, "x").await] {
        assert_ne!(other, first);
    }
    assert_eq!(a.depths("q").await, [4, 0, 0]);
}

#[tokio::test]
async fn a_send_waits_for_the_confirm_and_its_retry_joins_it_after_a_restart() {
    let proxy = Proxy::start().await;
    proxy.cut();
    let url = format!("{}/{}", proxy.url().rsplit_once('/').unwrap().0, vhost_of(&Node::shared().vhost().await));
    let mut gateway = Setup::on(&url).toml("[[queues]]\nname = 'q'").set("limits.timeout", "1s").launch().await;
    let http = Http::clone(&gateway);
    let stop = async {
        eventually("it is pending", async || !gateway.listed("state=pending").await.is_empty()).await;
        gateway.stop().await;
    };
    tokio::join!(try_to_send(&http, "call", 1, "x"), stop).0.expect(500);

    let gateway = gateway.setup.launch().await;
    let pending = gateway.listed("state=pending").await;
    proxy.open();
    assert_eq!([&try_to_send(&gateway, "call", 2, "x").await.expect(200)["MessageId"]], [&pending[0]]);
    gateway.connected().await;
    assert_eq!(gateway.depths("q").await, [1, 0, 0]);
}

#[tokio::test]
async fn a_late_delete_holds_through_a_restart_while_its_message_is_far_back() {
    let (mut gateway, _) = isolated("[[queues]]\nname = 'q'").await;
    gateway.publish("q", "slow").await;
    let slow = receive(&gateway, "q", 60, 10).await;
    gateway.fill("q", 100).await;
    hide(&gateway, &slow, 1).await.expect(200);
    gateway.reaches("q", [101, 0, 0]).await;
    delete(&gateway, "q", &slow).await.expect(200);
    hide(&gateway, &slow, 5).await.expect(400);
    gateway.stop().await;

    let gateway = gateway.setup.start().await;
    let rest = gateway.pull("q", json!({"max": 200, "visibility": "5m"})).await;
    assert!(rest.len() == 100 && !bodies(&rest).contains(&"slow"), "{:?}", bodies(&rest));
    gateway.reaches("q", [0, 100, 0]).await;
}

#[tokio::test]
async fn a_late_delete_takes_neither_another_queues_copy_nor_a_redriven_message() {
    let bound = |queue| {
        format!("[[queues]]\nname = '{queue}'\nmax_deliveries = 2\n[[bindings]]\nexchange = 'all'\nqueue = '{queue}'\n")
    };
    let (gateway, _) =
        isolated(&format!("[[exchanges]]\nname = 'all'\ntype = 'fanout'\n{}{}", bound("q"), bound("other"))).await;
    gateway.post("/v1/exchanges/all/messages", &[], "x").await.expect(201);
    let first = receive(&gateway, "q", 0, 10).await;
    receive(&gateway, "other", 0, 10).await;
    delete(&gateway, "other", &first).await.expect(400);
    assert_eq!(receive(&gateway, "other", 60, 10).await["MessageId"], first["MessageId"]);

    receive(&gateway, "q", 0, 10).await;
    gateway.reaches("q", [0, 0, 1]).await;
    delete(&gateway, "q", &first).await.expect(200);
    gateway.on("q", "dead/redrive", json!({"all": true})).await.expect(200);
    for count in ["1", "2"] {
        assert_eq!(receive(&gateway, "q", 0, 10).await["Attributes"]["ApproximateReceiveCount"], count);
    }
}

#[tokio::test]
async fn an_older_handle_does_not_shorten_a_late_extension() {
    let (gateway, _) = isolated("[[queues]]\nname = 'q'").await;
    gateway.publish("q", "x").await;
    let [older, newer] = [receive(&gateway, "q", 0, 10).await, receive(&gateway, "q", 0, 10).await];
    for (message, seconds) in [(&newer, 1), (&newer, 600), (&older, 1)] {
        hide(&gateway, message, seconds).await.expect(200);
    }
    assert_eq!(receive(&gateway, "q", 60, 4).await, Value::Null);
}

#[tokio::test]
async fn a_move_task_takes_what_was_sent_straight_to_the_dead_letter_queue_or_says_why_not() {
    let (gateway, _) = isolated("").await;
    let arn = |name: &str| format!("arn:aws:sqs:us-east-1:000000000000:{name}");
    let redrive =
        json!({"RedrivePolicy": json!({"deadLetterTargetArn": arn("dead"), "maxReceiveCount": 1}).to_string()});
    let moved = async |destination: Option<&str>| {
        let task = json!({"SourceArn": arn("dead"), "DestinationArn": destination.map(arn)});
        gateway.sqs("StartMessageMoveTask", task.clone()).await.expect(200);
        let last = async || gateway.sqs("ListMessageMoveTasks", task.clone()).await.expect(200)["Results"][0].take();
        eventually("the task ends", async || last().await["Status"] != "RUNNING").await;
        let last = last().await;
        format!("{} {}", text(&last["Status"]), last["ApproximateNumberOfMessagesMoved"])
    };
    create(&gateway, "dead", json!({})).await;
    create(&gateway, "a", redrive.clone()).await;
    gateway.publish("dead", "x").await;
    assert_eq!(moved(None).await, "COMPLETED 1");
    create(&gateway, "b", redrive).await;
    gateway.publish("dead", "y").await;
    assert_eq!([moved(None).await, moved(Some("b")).await], ["FAILED 0", "COMPLETED 1"]);
    assert_eq!([gateway.depths("a").await[0], gateway.depths("b").await[0]], [1, 1]);
}

#[tokio::test]
async fn an_ordered_queue_that_is_made_again_natively_forgets_its_deduplication_ids() {
    let gateway = Setup::isolated().await.start().await;
    let message =
        json!({"QueueUrl": "q.fifo", "MessageBody": "x", "MessageGroupId": "g", "MessageDeduplicationId": "k"});
    for _ in 0..2 {
        gateway.put("/v1/queues/q.fifo", json!({"ordered": true})).await.expect(201);
        gateway.sqs("SendMessage", message.clone()).await.expect(200);
        assert_eq!(gateway.send("DELETE", "/v1/queues/q.fifo", json!({})).await.expect(200)["count"], 1);
    }
}
