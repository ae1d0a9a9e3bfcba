//! What SIGTERM finishes, refuses and releases.

use crate::support::*;

#[tokio::test]
async fn sigterm_finishes_what_is_in_flight_and_admits_nothing_new() {
    let (proxy, amqp, queue) = (Proxy::start().await, Amqp::shared().await, unique("term"));
    let mut gateway = Setup::on(&proxy.url()).toml(&format!("[[queues]]\nname = '{queue}'")).start().await;
    gateway.publish(&queue, "first").await;
    proxy.deafen();
    let signal = async {
        amqp.counts(&queue, 2).await;
        gateway.terminate();
        eventually("it is draining", async || gateway.get("/readyz").await.status == 503).await;
        gateway.post(&format!("/v1/queues/{queue}/messages"), &[], "late").await.problem(503, "shutting-down", "");
        gateway.on(&queue, "pull", json!({})).await.problem(503, "shutting-down", "");
        proxy.open();
    };
    tokio::join!(gateway.publish(&queue, "in flight"), signal);
    assert_eq!(gateway.exited().await.code(), Some(0));
    assert_eq!(gateway.setup.leftovers().await, 0);
    assert_eq!(amqp.count(&queue).await, 2);
}

#[tokio::test]
async fn after_the_grace_period_what_is_unconfirmed_is_pending() {
    let (proxy, amqp, queue) = (Proxy::start().await, Amqp::shared().await, unique("grace"));
    let setup = Setup::on(&proxy.url()).set("shutdown_grace", "100ms");
    let mut gateway = setup.toml(&format!("[[queues]]\nname = '{queue}'")).start().await;
    gateway.publish(&queue, "first").await;
    proxy.deafen();
    let signal = async {
        amqp.counts(&queue, 2).await;
        gateway.terminate();
    };
    let path = format!("/v1/queues/{queue}/messages?timeout=60s");
    let (answer, ()) = tokio::join!(gateway.post(&path, &[], "unconfirmed"), signal);
    assert_eq!(answer.problem(504, "confirm-timeout", "")["state"], "pending");
    assert_eq!(gateway.exited().await.code(), Some(0));
    assert_eq!(gateway.setup.leftovers().await, 1);
}

/// A channel keeps its acks back while the queue is slow, and drops them when it closes.
#[tokio::test]
async fn sigterm_keeps_the_acks_that_a_slow_queue_has_not_taken_yet() {
    stop_with_acks_for_a_slow_queue("").await;
}

/// Cancelling a keepalive consumer happens to wait for the queue too. This queue has none, so only the flush of acks
/// before the close can keep them.
#[tokio::test]
async fn sigterm_keeps_the_acks_that_a_slow_queue_with_no_keepalive_has_not_taken_yet() {
    stop_with_acks_for_a_slow_queue("arguments = { x-single-active-consumer = true }").await;
}

async fn stop_with_acks_for_a_slow_queue(settings: &str) {
    let (mut gateway, queue) = with_unpersisted_leases(settings).await;
    let (amqp, resume) = (Amqp::shared().await, unique("resume"));
    gateway.fill(&queue, 200).await;
    let pulled = gateway.pull(&queue, json!({"max": 200, "visibility": "5m"})).await;
    // The queue's process is suspended until a second after the queue `resume` appears.
    let script = format!(
        r#"Find = fun(Name) -> rabbit_amqqueue:lookup(rabbit_misc:r(<<"/">>, queue, Name)) end,
        {{Process, _}} = amqqueue:get_pid(element(2, Find(<<"{queue}">>))),
        Wait = fun W(0) -> ok; W(N) -> case Find(<<"{resume}">>) of {{ok, _}} -> ok; _ -> timer:sleep(20), W(N - 1) end end,
        sys:suspend(Process),
        spawn(fun() -> Wait(5000), timer:sleep(1000), sys:resume(Process) end)."#
    );
    Node::shared().eval(&script).await;
    for message in pulled[..190].chunks(1) {
        gateway.settle(&queue, "ack", message).await.expect(200);
    }
    amqp.declare(&resume, "classic", &[]).await;
    gateway.stop().await;
    eventually("the leases are back", async || amqp.count(&queue).await >= 10).await;
    assert_eq!(amqp.count(&queue).await, 10);
}

#[tokio::test]
async fn sigterm_hands_leases_back_and_keeps_every_ack() {
    let idle = unique("idle");
    let (mut gateway, queue) = with_unpersisted_leases(&format!("[[queues]]\nname = '{idle}'")).await;
    let amqp = Amqp::shared().await;
    gateway.fill(&queue, 1000).await;
    let pulled = gateway.pull(&queue, json!({"max": 1000, "visibility": "5m"})).await;
    let signal = async {
        amqp.watched(&idle).await;
        gateway.settle(&queue, "ack", &pulled[..990]).await.expect(200);
        gateway.terminate();
    };
    let (poll, ()) = tokio::join!(gateway.on(&idle, "pull", json!({"wait": "60s"})), signal);
    poll.problem(503, "shutting-down", "");
    assert_eq!(gateway.exited().await.code(), Some(0));

    let gateway = gateway.setup.start().await;
    eventually("the leases are back", async || amqp.count(&queue).await >= 10).await;
    let back = gateway.pull(&queue, json!({"max": 1000})).await;
    assert_eq!((back.len(), back.iter().all(|it| it["attempt"] == 1)), (10, true));
    assert_eq!(amqp.count(&format!("{queue}.dlq")).await, 0);
}
