//! Nothing accepted is lost through a kill, and nothing refused appears.

use crate::support::*;

/// Waiting, hurried and asynchronous publishes, and some that are refused because no binding has their key.
fn mixed_load(gateway: &Gateway, name: &str) -> Load {
    let path = format!("/v1/exchanges/{name}/messages?routing_key=");
    Load::start(gateway, 48, 200_000, move |number| match number % 4 {
        0 => format!("{path}routed&timeout=1s"),
        1 => format!("{path}routed&timeout=5ms"),
        2 => format!("async {path}routed"),
        _ => format!("{path}later&timeout=1s"),
    })
}

const KEEP_TRYING: &str = "{ max_attempts = 1000, backoff = { initial = '200ms', multiplier = 1 } }";

#[tokio::test(flavor = "multi_thread")]
async fn killing_the_gateway_under_load_loses_nothing_and_revives_no_refusal() {
    for _ in 0..3 {
        let (name, amqp) = (unique("killed"), Amqp::shared().await);
        let mut gateway = Setup::new().set("publish", KEEP_TRYING).toml(&routed(&name)).start().await;
        let load = mixed_load(&gateway, &name);
        load.advance(1500).await;
        gateway.kill();
        let answers = load.finish().await;

        // A refused message that was still in the journal would now be routed.
        amqp.bind(&name, &name, "later").await;
        let gateway = gateway.setup.start().await;
        gateway.publish_async(&format!("/v1/queues/{name}/messages"), "last").await;
        assert_kept_or_refused(&amqp, &name, answers).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn killing_the_broker_under_load_loses_nothing() {
    let mut node = Node::start("");
    let gateway = Setup::on(&node.url()).set("publish", KEEP_TRYING).toml(&routed("q")).start().await;
    let load = mixed_load(&gateway, "q");
    load.advance(1500).await;
    node.kill();
    load.advance(200).await;
    node.restart();
    gateway.connected().await;
    load.advance(500).await;
    let answers = load.stop().await;
    assert!(answers.iter().all(|(_, answer)| matches!(answer.as_ref().unwrap().status, 201 | 202 | 422 | 504)));

    let amqp = Amqp::to(&node.url()).await;
    amqp.bind("q", "q", "later").await;
    assert_kept_or_refused(&amqp, "q", answers).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_clean_restart_under_load_repeats_nothing() {
    let (name, amqp) = (unique("restarted"), Amqp::shared().await);
    let mut gateway = Setup::new().set("publish", KEEP_TRYING).toml(&routed(&name)).start().await;
    let load = mixed_load(&gateway, &name);
    load.advance(1500).await;
    gateway.stop().await;
    let answers = load.finish().await;
    assert!(answers.iter().flat_map(|(_, answer)| answer).any(|answer| answer.json["code"] == "shutting-down"));

    amqp.bind(&name, &name, "later").await;
    let gateway = gateway.setup.start().await;
    // Replay is in order, so any repeat comes before this one.
    let last = gateway
        .publish_async(&format!("/v1/exchanges/{name}/messages?routing_key=routed"), usize::MAX.to_string())
        .await;
    let last = Answer { status: 202, headers: Default::default(), json: json!({"id": last}) };
    let answers = answers.into_iter().chain([(usize::MAX, Some(last))]).collect();
    assert_eq!(assert_kept_or_refused(&amqp, &name, answers).await, 0);
}

#[tokio::test]
async fn a_backlog_larger_than_memory_holds_is_replayed_whole_and_in_order() {
    let queues = [unique("a"), unique("b")];
    let setup = Setup::on(&Proxy::dead_url().await)
        .toml(&queues.each_ref().map(|it| format!("[[queues]]\nname = '{it}'\n")).concat());
    let mut gateway = setup.launch().await;
    // Enough bytes to make the journal reopen, and enough messages for several pages.
    let size = |n: usize| if n.is_multiple_of(100) { 1_500_000 } else { 300 };
    for n in 0..2600 {
        gateway.publish_async(&format!("/v1/queues/{}/messages", queues[n % 3 % 2]), noise(n as u64, size(n))).await;
    }
    gateway.kill();

    let _gateway = setup.set("brokers.default.urls", &Node::shared().url()).start().await;
    for (index, queue) in queues.iter().enumerate() {
        let expected: Vec<Vec<u8>> =
            (0..2600).filter(|n| n % 3 % 2 == index).map(|n| noise(n as u64, size(n))).collect();
        assert!(Amqp::shared().await.take(queue, expected.len()).await.iter().map(|it| &it.data).eq(&expected));
    }
}
