//! `topology apply` with RabbitMQ's own definitions.

use lapin::types::AMQPValue;

use super::run::*;
use crate::support::*;

const EXPORTS: [&str; 4] = [
    include_str!("../../fixtures/definitions-4.2.json"),
    include_str!("../../fixtures/definitions-4.2-vhost.json"),
    include_str!("../../fixtures/definitions-3.10.json"),
    include_str!("../../fixtures/definitions-3.10-vhost.json"),
];

fn apply(gateway: &Http, options: &str, file: &str) -> Cli {
    cli(gateway, format!("topology apply - {options}").trim()).input(file)
}

#[tokio::test]
async fn every_kind_of_export_gives_the_same_routes_and_shows_no_password_hash() {
    let mut catalogs = Vec::new();
    for file in EXPORTS {
        let (gateway, _amqp) = isolated("").await;
        let planned = apply(&gateway, "--vhost / --dry-run", file).exits(0, "changes to make").await;
        assert!(gateway.queue_names("").await.is_empty());
        let applied = apply(&gateway, "--vhost /", &format!("\u{feff}\r\n{file}\r\n")).exits(0, "changes made").await;
        assert_eq!(applied.out, planned.out);
        let (printed, json) = (applied.out + &applied.said, serde_json::from_str::<Value>(file).unwrap());
        let users = json["users"].as_array().into_iter().flatten();
        assert!(users.clone().all(|user| !printed.contains(text(&user["password_hash"]))), "{printed}");
        let of_broker = ["users (2)", "1 other vhost: \"reports\""].into_iter().filter(|_| users.clone().count() > 0);
        for left_out in
            ["policies (1): \"limits\"", "queue \"session\"", "queue \"audit\""].into_iter().chain(of_broker)
        {
            assert!(printed.contains(&format!("left out: {left_out}")), "{left_out}: {printed}");
        }
        let headers = [("Consign-Headers", r#"{"region": "eu"}"#)];
        gateway.post("/v1/exchanges/events/messages?routing_key=invoice.new", &headers, "x").await.expect(201);
        assert_eq!(gateway.pull_one("invoices", "5m").await["body"], "x");
        apply(&gateway, "--vhost /", file).exits(0, "nothing to change").await;
        catalogs.push(cli(&gateway, "topology export").ok().await);
    }
    assert!(catalogs.iter().all(|it| *it == catalogs[0]), "{catalogs:#?}");
}

#[tokio::test]
async fn a_queue_that_exists_is_adopted_with_its_messages_and_its_own_dead_letter_exchange() {
    let (gateway, amqp) = isolated("").await;
    amqp.declare("orders", "quorum", &[("x-dead-letter-exchange", AMQPValue::LongString("failures".into()))]).await;
    amqp.declare("invoices", "classic", &[("x-max-priority", 9.into())]).await;
    amqp.publish("orders", b"old", Default::default()).await;
    apply(&gateway, "", EXPORTS[1]).ok().await;
    assert!(gateway.queue_names("").await.contains(&"orders".to_owned()));
    gateway.settle("orders", "reject", &[gateway.pull_one("orders", "5m").await]).await.expect(200);
    assert_eq!(gateway.pull_one("failed", "5m").await["body"], "old");
    // Its owner can still declare it.
    amqp.declare("invoices", "classic", &[("x-max-priority", 9.into())]).await;
    assert_eq!(gateway.get("/v1/status").await.expect(200)["brokers"][0]["problem"], Value::Null);
}

#[tokio::test]
async fn what_the_gateway_would_refuse_or_change_is_listed_and_the_rest_is_imported() {
    let (gateway, _amqp) = isolated("").await;
    gateway.put("/v1/exchanges/news", json!({"broadcast": true})).await.expect(201);
    let own_letters = json!({"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "ship.dlq"});
    let file = json!({
        "queues": [
            {"name": "amq.gen-abc"},
            {"name": "ship", "arguments": own_letters},
            {"name": "ship.dlq", "arguments": {"x-message-ttl": 1000}},
            {"name": "slow", "arguments": {"x-message-ttl": 60 * 86_400_000_u64}},
        ],
        "bindings": [{"source": "amq.topic", "destination": "news", "destination_type": "exchange"}],
    });
    let printed = apply(&gateway, "", &file.to_string()).exits(0, "2 changes made").await.out;
    for left_out in
        ["queue \"amq.gen-abc\"", "binding of exchange \"news\"", "the arguments of queue \"ship.dlq\": x-message-ttl"]
    {
        assert!(printed.contains(&format!("left out: {left_out}")), "{printed}");
    }
    apply(&gateway, "", "exchanges = [{ name = 'news' }]").exits(0, "1 change made").await;
    assert_eq!(gateway.get("/v1/exchanges/news").await.expect(200)["broadcast"], false);
}

#[tokio::test]
async fn definitions_that_do_not_fit_are_refused_with_their_cause() {
    let (gateway, _amqp) = isolated("").await;
    for (options, file, cause) in [
        ("", EXPORTS[0], "choose one of \"/\", \"reports\" with --vhost"),
        ("--vhost / --prune", EXPORTS[0], "--prune"),
        ("", &EXPORTS[0][..500], "not valid JSON"),
        ("", "{}", "none of the queues"),
        ("", r#"{"queues": [{"name": 7}]}"#, "queues[0].name"),
    ] {
        apply(&gateway, options, file).exits(2, cause).await;
    }
}
