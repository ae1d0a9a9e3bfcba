//! `consign token new`, `consign check`, and reloading on SIGHUP.

use std::fs;

use futures_util::StreamExt;
use lapin::types::AMQPValue;
use tonic::Code;

use crate::support::*;

#[tokio::test]
async fn a_new_token_works_as_printed_and_secrets_can_come_from_a_file() {
    let queue = unique("tokens");
    let printed = consign(&["token", "new", "bill\"ing", "--queue", &queue]).await.ok();
    let secret = printed.lines().find(|line| line.starts_with("consign_")).unwrap();
    let entry = &printed[printed.find("[[tokens]]").unwrap()..];
    assert!(!entry.contains(secret));
    let setup = Setup::new().toml(&format!("queues = [{{ name = '{queue}' }}]\n{entry}secret_files = 'more'"));
    assert!(setup.refusal().await.contains("cannot read more"));
    fs::write(setup.file("more"), "\u{feff}old-secret\r\n\r\nnew-secret \r\n").unwrap();

    let gateway = setup.start().await;
    for secret in [secret, "old-secret", "new-secret"] {
        gateway
            .post(&format!("/v1/queues/{queue}/messages"), &[("Authorization", &format!("bearer  {secret}"))], "x")
            .await
            .expect(201);
        assert!(!gateway.log().contains(secret));
    }
    gateway.holding(secret).pull_one(&queue, "1m").await;
}

#[tokio::test]
async fn a_reload_changes_tokens_and_policy_and_a_bad_file_changes_nothing() {
    let queue = unique("reload");
    let file = |secret: &str, policy: &str| {
        format!(
            "queues = [{{ name = '{queue}', {policy} }}]\ntokens = [{{ name = 'a', secrets = ['{secret}'], admin = true }}]"
        )
    };
    let gateway = Setup::new().toml(&file("first", "max_deliveries = 9")).start().await;
    let mut subscribe = tonic::Request::new(pb::SubscribeRequest { queue: queue.clone(), ..Default::default() });
    subscribe.metadata_mut().insert("authorization", "Bearer first".parse().unwrap());
    let mut stream = gateway.consumer().await.subscribe(subscribe).await.unwrap().into_inner();
    let id = gateway.holding("first").publish(&queue, "x").await;
    let lease = json!({"receipt": stream.next().await.unwrap().unwrap().messages[0].receipt});

    for (bad, cause) in
        [(file("second", "max_deliveries = 0"), "max_deliveries must be"), (String::new(), "let anyone in")]
    {
        gateway.reload(&bad);
        assert!(gateway.logged(cause).await.contains("the old ones stay"));
        gateway.holding("second").get("/v1/status").await.expect(401);
        gateway.holding("first").get("/v1/status").await.expect(200);
    }

    gateway.reload(&format!("limits.batch = 7\n{}", file("second", "max_deliveries = 1, track = '1ms'")));
    gateway.logged("are reloaded").await;
    assert!(gateway.logged("only after a restart").await.contains("\"limits\""));
    failure(stream.next().await.unwrap(), Code::Unauthenticated, "unauthenticated");
    gateway.holding("first").get("/v1/status").await.expect(401);
    let second = gateway.holding("second");
    second.settle(&queue, "nack", &[lease]).await.expect(200);
    assert_eq!(second.dead(&queue, "").await[0]["id"], id);
    second.becomes(&second.publish(&queue, "tracked").await, "overdue").await;
}

#[tokio::test]
async fn check_names_each_problem_and_changes_nothing() {
    let url = Node::shared().vhost().await;
    let (amqp, setup) = (Amqp::to(&url).await, Setup::on(&url).toml(&routed("orders")));
    assert!(setup.run(&["check"]).await.ok().contains("26 queues and exchanges are missing"));
    assert!(setup.run(&["check"]).await.ok().contains("26 queues and exchanges are missing"));
    assert!(!setup.journal().exists());

    amqp.declare("orders", "classic", &[("x-max-length", AMQPValue::LongInt(1))]).await;
    let setup =
        setup.toml("[[queues]]\nname = 'theirs'\ndeclare = false").set("brokers.eu.urls", &Proxy::dead_url().await);
    let ran = setup.run(&["check"]).await.fails("3 problems");
    for problem in
        ["queue \"orders\" exists with a different", "queue \"theirs\" does not exist", "broker \"eu\": no connection"]
    {
        assert!(ran.said.contains(problem), "{ran:?}");
    }
    setup.run(&["check", "--offline"]).await.ok();
    setup.toml("[[tokens]]\nname = 'a'").run(&["check", "--offline"]).await.fails("it has no secret");
}
