use super::{relay::Relay, run::*};
use crate::support::*;

async fn is_draining(gateway: &Http) -> bool {
    gateway.get("/v1/status").await.expect(200)["draining"] == true
}

/// With a lease open, so that a drain has to wait.
async fn busy(setup: Setup) -> (Gateway, String, Value) {
    let queue = unique("busy");
    let gateway = setup.toml(&routed(&queue)).start().await;
    gateway.publish(&queue, "x").await;
    let lease = gateway.pull_one(&queue, "10m").await;
    (gateway, queue, lease)
}

async fn waiting_drain(gateway: &Http) -> Running {
    let drain = cli(gateway, "drain").start();
    drain.writes("said", "left: 1 leased").await;
    drain
}

#[tokio::test]
async fn it_waits_for_leases_and_can_be_cancelled() {
    let (gateway, queue, lease) = busy(Setup::new()).await;
    let mut drain = waiting_drain(&gateway).await;
    cli(&gateway, "drain --cancel").ok().await;
    drain.exits(1, "cancelled").await;
    assert!(!is_draining(&gateway).await);

    let mut drain = waiting_drain(&gateway).await;
    gateway.settle(&queue, "ack", &[lease]).await.expect(200);
    assert!(drain.exits(0, "").await.out.contains("is drained"));
}

#[tokio::test]
async fn it_fails_and_lists_what_would_be_stranded() {
    let (proxy, gateway, queue) = offline_gateway(|setup| setup.set("publish.max_attempts", "1")).await;
    let id = gateway.publish_async(&format!("/v1/queues/{queue}-missing/messages"), "x").await;
    let ran = cli(&gateway, "drain --timeout 0").exits(1, "consign journal export").await;
    assert!(ran.out.contains(&id) && ran.said.contains("1 pending"), "{ran:?}");

    proxy.open();
    let report = json_lines(&cli(&gateway, "drain --json").exits(1, "consign messages cancel").await.out).remove(0);
    assert_eq!(
        json!([report["drained"], report["left"]["parked"], report["messages"][0]["id"]]),
        json!([false, 1, id])
    );
    cli(&gateway, &format!("messages cancel {id} --yes")).ok().await;
    assert_eq!(json_lines(&cli(&gateway, "drain --json").ok().await)[0]["drained"], true);
}

#[tokio::test]
async fn a_load_balancer_is_noticed_before_anything_is_drained() {
    let [a, b, c] = replicas(Setup::new()).await;
    let relay = Relay::to(&[&a, &b]).await;
    cli(&relay.http, "drain").exits(2, "both replica a and replica b").await;
    assert!(!is_draining(&a).await && !is_draining(&b).await);
    assert!(cli(&c, "drain").ok().await.starts_with("replica c is drained, and can be stopped"));
    sees(&a, "c", "draining").await;
    let status = cli(&a, "status").ok().await;
    assert!(status.lines().any(|line| line.starts_with("c ") && line.contains("draining")), "{status}");
}

#[tokio::test]
async fn another_process_that_is_drained_does_not_pass_for_this_one() {
    let ((gateway, ..), other) = (busy(Setup::new()).await, Setup::new().launch().await);
    cli(&other, "drain").ok().await;
    let relay = Relay::to(&[&gateway]).await;
    let mut drain = waiting_drain(&relay.http).await;
    relay.switch(&[&other]);
    drain.exits(1, "has restarted").await;
}
