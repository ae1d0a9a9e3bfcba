//! `max_rate` and `max_in_flight` hold across all replicas.

use std::time::Duration;

use futures_util::future::join_all;
use jiff::Timestamp;
use rustix::process::Signal;

use crate::support::*;

const VISIBILITY: Duration = Duration::from_secs(600);

async fn three(limits: Value) -> [Gateway; 3] {
    let gateways = replicas(Setup::isolated().await.set("consume.persist_after", "200ms")).await;
    for (gateway, others) in gateways.iter().zip([["b", "c"], ["a", "c"], ["a", "b"]]) {
        join_all(others.map(|node| sees(gateway, node, "up"))).await;
    }
    gateways[0].put("/v1/queues/q", limits).await.expect(201);
    gateways
}

async fn take(gateway: &Http, max: usize, wait: &str) -> Vec<Value> {
    gateway.pull("q", json!({"max": max, "wait": wait, "visibility": "600s"})).await
}

/// By the owner's clock, which no delay on the way to a client blurs.
fn leased_at(lease: &Value) -> Timestamp {
    time(&lease["lease_expires_at"]) - VISIBILITY
}

async fn take_all(gateway: &Http, count: usize) -> Vec<Value> {
    let mut leases = Vec::new();
    while leases.len() < count {
        let more = take(gateway, count - leases.len(), "60s").await;
        assert!(!more.is_empty(), "only {} of {count} came", leases.len());
        leases.extend(more);
    }
    leases
}

fn most_in_a_second(leases: &[Value]) -> usize {
    let times: Vec<_> = leases.iter().map(leased_at).collect();
    let within =
        |start: &Timestamp| times.iter().filter(|at| (*start..=*start + Duration::from_secs(1)).contains(at)).count();
    times.iter().map(within).max().unwrap()
}

#[tokio::test]
async fn the_rate_holds_for_batches_on_three_replicas_and_through_a_change_of_owner() {
    for is_ordered in [false, true] {
        let [mut a, b, c] = three(json!({"max_rate": 10, "ordered": is_ordered})).await;
        b.fill("q", 60).await;
        let mut leases = take_all(&a, 1).await;
        leases.extend(join_all([&a, &b, &c].map(|gateway| take_all(gateway, 6))).await.concat());
        a.kill();
        leases.extend(join_all([&b, &c].map(|gateway| take_all(gateway, 6))).await.concat());
        assert!(most_in_a_second(&leases) <= 11, "{leases:?}");
    }
}

#[tokio::test]
async fn persisted_leases_count_for_the_next_owner_until_they_end() {
    let [mut a, b, c] = three(json!({"max_in_flight": 3})).await;
    b.fill("q", 9).await;
    let first = take(&a, 9, "0s").await;
    assert_eq!(first.len(), 3);
    eventually("they are persisted", async || a.metric("persisted_leases").await == Some(3.0)).await;
    assert_eq!(take(&b, 9, "300ms").await.len(), 0);
    a.kill();
    sees(&b, "a", "unreachable").await;
    assert_eq!(take(&c, 9, "5s").await.len(), 0);
    let (next, acked) = tokio::join!(take(&c, 9, "60s"), b.settle("q", "ack", &first[..1]));
    acked.expect(200);
    assert_eq!((next.len(), take(&b, 9, "300ms").await.len()), (1, 0));
}

#[tokio::test]
async fn the_leases_of_a_holder_that_never_returns_stop_counting_when_they_run_out() {
    let [mut a, b, _c] =
        replicas(Setup::isolated().await.set("consume.persist_after", "200ms").set("consume.holder_timeout", "1h"))
            .await;
    a.put("/v1/queues/q", json!({"max_in_flight": 1})).await.expect(201);
    a.fill("q", 2).await;
    let first = a.pull_one("q", "5s").await;
    eventually("it is persisted", async || a.metric("persisted_leases").await == Some(1.0)).await;
    a.kill();
    assert!(leased_at(&take_all(&b, 1).await[0]) > time(&first["lease_expires_at"]));
}

#[tokio::test]
async fn a_replica_that_has_fallen_silent_may_have_leases() {
    let [a, b, _c] = replicas(Setup::isolated().await.without_persisted_leases()).await;
    a.put("/v1/queues/q", json!({})).await.expect(201);
    a.fill("q", 2).await;
    let leases = take_all(&a, 2).await;
    sees(&b, "a", "up").await;
    a.signal(Signal::STOP);
    b.fill("q", 2).await;
    b.patch("/v1/queues/q", json!({"max_in_flight": 2})).await.expect(200);
    assert_eq!(take(&b, 2, "1s").await.len(), 0);
    a.signal(Signal::CONT);
    a.settle("q", "ack", &leases).await;
    take_all(&b, 2).await;
}

#[tokio::test]
async fn a_change_is_in_force_at_once_and_counts_the_leases_from_before() {
    let [a, b, c] = replicas(Setup::isolated().await.without_persisted_leases()).await;
    a.put("/v1/queues/q", json!({})).await.expect(201);
    a.fill("q", 4).await;
    let (at_a, at_b) = (take_all(&a, 2).await, take_all(&b, 2).await);
    let limit = async |most: Value| c.patch("/v1/queues/q", json!({"max_in_flight": most})).await.expect(200);
    join_all([sees(&c, "a", "up"), sees(&c, "b", "up")]).await;
    assert_eq!(limit(json!(5)).await["policy"]["max_in_flight"], 5);
    a.fill("q", 9).await;
    assert_eq!(take(&c, 9, "60s").await.len(), 1);
    assert_eq!(take(&a, 9, "0s").await.len(), 0);

    c.settle("q", "ack", &at_a).await.expect(200);
    take_all(&b, 2).await;
    limit(json!(3)).await;
    c.settle("q", "ack", &at_b).await.expect(200);
    assert_eq!(take(&b, 9, "1s").await.len(), 0);
    assert_eq!(tokio::join!(take(&b, 9, "60s"), limit(json!(4))).0.len(), 1);
    assert_eq!(tokio::join!(take_all(&a, 5), limit(Value::Null)).0.len(), 5);
}

#[tokio::test]
async fn long_polls_go_on_when_their_queue_gets_a_limit() {
    let gateways = three(json!({})).await;
    let polls = join_all(gateways.iter().map(|gateway| take_all(gateway, 1)));
    let limit_and_fill = async {
        Amqp::to(&gateways[0].setup.url()).await.has_consumers("q", 3).await;
        gateways[0].patch("/v1/queues/q", json!({"max_rate": 1})).await.expect(200);
        gateways[0].fill("q", 3).await;
    };
    assert!(most_in_a_second(&tokio::join!(polls, limit_and_fill).0.concat()) <= 2);
}

#[tokio::test]
async fn a_forwarded_poll_keeps_its_turn_among_those_of_the_owner() {
    let [a, b, _c] = three(json!({"max_rate": 1.5})).await;
    a.fill("q", 30).await;
    take(&a, 1, "60s").await;
    // Each waits for two seconds, and so for longer than one part of a forwarded poll.
    let turns = join_all([&a, &a, &b].map(async |gateway| {
        let mut leases = Vec::new();
        for _ in 0..3 {
            leases.extend(take_all(gateway, 1).await);
        }
        leases.iter().map(leased_at).collect::<Vec<_>>()
    }));
    let turns = turns.await;
    assert!(turns[2][1] < turns[0][2].max(turns[1][2]), "{turns:?}");
}

#[tokio::test]
async fn subscriptions_and_sqs_share_the_limit() {
    let [a, b, c] = three(json!({"max_in_flight": 2})).await;
    a.fill("q", 9).await;
    let request = pb::SubscribeRequest { queue: "q".into(), max_outstanding: 9, ..Default::default() };
    let mut stream = b.consumer().await.subscribe(request).await.unwrap().into_inner();
    let mut receipts = Vec::new();
    while receipts.len() < 2 {
        receipts.extend(stream.message().await.unwrap().unwrap().messages.into_iter().map(|it| it.receipt));
    }
    let received =
        c.sqs("ReceiveMessage", json!({"QueueUrl": "q", "MaxNumberOfMessages": 9, "WaitTimeSeconds": 1})).await;
    assert_eq!((receipts.len(), &received.expect(200)["Messages"][0]), (2, &Value::Null));
    a.reaches("q", [7, 2, 0]).await;
}

#[tokio::test]
async fn a_draining_owner_passes_the_queue_on_with_its_leases_counted() {
    let setup = Setup::isolated().await.without_persisted_leases().toml("[[queues]]\nname = 'q'\nmax_in_flight = 2");
    let [a, b, _c] = replicas(setup).await;
    a.fill("q", 5).await;
    let first = take(&a, 1, "0s").await;
    sees(&b, "a", "up").await;
    a.json("/v1/drain", json!({})).await.expect(200);
    assert_eq!(take(&b, 9, "60s").await.len(), 1);
    b.settle("q", "ack", &first).await.expect(200);
    assert_eq!(take(&b, 9, "60s").await.len(), 1);
}

#[tokio::test]
async fn a_first_pull_that_does_not_wait_gets_its_message_and_a_bad_limit_is_refused() {
    let gateway = Setup::isolated().await.start().await;
    for (key, value) in
        [("max_rate", json!(0)), ("max_rate", json!(-1)), ("max_rate", json!(1e9)), ("max_in_flight", json!(0))]
    {
        gateway.put("/v1/queues/q", json!({key: value})).await.problem(400, "invalid-request", key);
    }
    assert_eq!(gateway.put("/v1/queues/q", json!({"max_rate": 0.001})).await.expect(201)["policy"]["max_rate"], 0.001);
    gateway.fill("q", 3).await;
    assert_eq!([take(&gateway, 3, "0s").await.len(), take(&gateway, 3, "1s").await.len()], [1, 0]);
    gateway.patch("/v1/queues/q", json!({"max_rate": 100})).await.expect(200);
    take_all(&gateway, 2).await;
}
