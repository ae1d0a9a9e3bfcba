//! Slow move tasks keep busy only the dead letters that they move.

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
