//! `topology export` and `topology apply`.

use super::run::*;
use crate::support::*;

/// Each entry comes before what it needs. Naming `z-failed` first would declare it as a quorum queue.
const FILE: &str = r#"
listen = "127.0.0.1:1"
bindings = [{ exchange = "events", queue = "orders", routing_key = "order.*", arguments = { n = 1 } }]
exchanges = [{ name = "events", alternate = "rest" }, { name = "rest", type = "FANOUT" }]

[[queues]]
name = "orders"
message_ttl = "3600s"
visibility = "90s"
backoff = { initial = "2s", multiplier = 3 }
dead_letter_queue = "z-failed"
tags = { "cost.centre" = 'é "7"' }

[[queues]]
name = "z-failed"
type = "classic"
"#;

fn apply(gateway: &Http, options: &str, file: &str) -> Cli {
    cli(gateway, format!("topology apply - {options}").trim()).input(file)
}

async fn export(gateway: &Http) -> String {
    cli(gateway, "topology export").ok().await
}

async fn assert_is_valid_config(text: &str) {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    consign(&["check", "--offline", "--config", file.path().to_str().unwrap()]).await.ok();
}

#[tokio::test]
async fn a_file_is_applied_and_its_export_reads_back_with_no_difference() {
    let gateway = Setup::isolated().await.start().await;
    let empty = export(&gateway).await;
    let planned = apply(&gateway, "--dry-run", FILE).exits(0, "5 changes to make").await.out;
    assert!(planned.contains("+ queue \"orders\"\n    backoff.initial = \"2s\"\n"), "{planned}");
    assert_eq!(export(&gateway).await, empty);
    let from_windows = format!("\u{feff}{}", FILE.replace('\n', "\r\n"));
    assert_eq!(apply(&gateway, "", &from_windows).exits(0, "5 changes made").await.out, planned);

    gateway.on("orders", "pause", json!({})).await.expect(200);
    let exported = export(&gateway).await;
    assert_is_valid_config(&exported).await;
    for file in [FILE, &exported] {
        assert_eq!(apply(&gateway, "--prune", file).exits(0, "nothing to change").await.out, "");
    }
    let changed = FILE.replace("90s", "2m").replace(", multiplier = 3", "");
    assert_eq!(
        apply(&gateway, "", &changed).ok().await,
        "~ queue \"orders\"\n    backoff.multiplier: 3.0 -> (not set)\n    visibility: \"1m 30s\" -> \"2m\"\n"
    );
    apply(&gateway, "", "queues = [{ name = 'orders', message_ttl = '1h' }]").exits(0, "1 change made").await;
    let queue = gateway.get("/v1/queues/orders").await.expect(200);
    assert_eq!((&queue["policy"]["visibility"], &queue["tags"]), (&json!("30s"), &json!({})));
    assert_eq!(queue["paused"], true);
}

#[tokio::test]
async fn a_mistake_or_a_conflict_anywhere_in_the_file_changes_nothing() {
    let gateway = Setup::isolated().await.start().await;
    apply(&gateway, "", FILE).ok().await;
    let (before, with_new) = (export(&gateway).await, format!("{FILE}[[queues]]\nname = 'a-new'\n"));
    for (rest, saying) in [
        ("visibility = 30", "queues[2].visibility"),
        ("max_deliveries = 0", "max_deliveries"),
        ("backoff.multiplier = inf", "finite"),
        ("colour = 'red'", "colour"),
        ("[[queues]]\nname = 'a-new'", "twice"),
        ("[[queue]]\nname = 'b'", "[[queues]]"),
        ("name =", "line 19"),
    ] {
        apply(&gateway, "", &format!("{with_new}{rest}")).exits(2, saying).await;
    }
    apply(&gateway, "--prune --yes", "\n").exits(2, "it is empty").await;
    apply(&gateway, "--prune --yes", "queues = [{ name = 'q', broker = 'eu' }]").exits(2, "--broker").await;
    cli(&gateway, "topology apply absent.toml").exits(2, "cannot read absent.toml").await;
    for (old, new, shown) in [
        ("classic", "quorum", "! queue \"z-failed\"\n    type: \"classic\" -> \"quorum\"\n"),
        ("3600s", "2h", "! queue \"orders\"\n    message_ttl: \"1h\" -> \"2h\"\n"),
        ("FANOUT", "direct", "! exchange \"rest\"\n    type: \"fanout\" -> \"direct\"\n"),
    ] {
        let ran = apply(&gateway, "--prune --yes", &with_new.replace(old, new)).exits(1, "1 conflict").await;
        assert_eq!(ran.out, shown);
    }
    assert_eq!(export(&gateway).await, before);
}

#[tokio::test]
async fn only_a_prune_deletes_and_it_spares_queues_that_are_used_configured_or_foreign() {
    let (gateway, amqp) = isolated("queues = [{ name = 'configured' }]").await;
    amqp.declare("foreign", "classic", &[]).await;
    let more = "[[queues]]\nname = 'configured'\n[[queues]]\nname = 'foreign'\ndeclare = false\nvisibility = '1m'\ntags.a = 'b'";
    apply(&gateway, "", &format!("{FILE}{more}")).ok().await;
    apply(&gateway, "", &export(&gateway).await).exits(0, "nothing to change").await;
    for queue in ["configured", "foreign"] {
        gateway.fill(queue, 1).await;
    }

    let left = apply(&gateway, "", "queues = []").exits(0, "nothing to change").await.out;
    assert_eq!(left.lines().filter(|line| line.contains("is left")).count(), 7, "{left}");
    let user = "queues = [{ name = 'user', dead_letter_queue = 'z-failed' }]";
    apply(&gateway, "--prune", user).exits(2, "delete queue \"orders\", with all messages; add --yes").await;
    let pruned = apply(&gateway, "--prune --yes", user).ok().await;
    assert!(pruned.contains("\"z-failed\" is left") && pruned.contains("- exchange \"rest\""), "{pruned}");

    let cycle = "queues = [{ name = 'a', dead_letter_queue = 'b' }, { name = 'b', dead_letter_queue = 'a' }]";
    apply(&gateway, "", cycle).ok().await;
    apply(&gateway, "--prune --yes", "queues = []").ok().await;
    let catalog = gateway.get("/v1/catalog").await.expect(200);
    assert_eq!((catalog["queues"].as_array().unwrap().len(), &catalog["exchanges"]), (1, &json!([])));
    for queue in ["configured", "foreign"] {
        gateway.reaches(queue, [1, 0, 0]).await;
    }
}

#[tokio::test]
async fn each_broker_has_its_own_entries_and_a_refusal_says_how_far_it_got() {
    let toml = format!("brokers.eu.urls = ['{}']", Node::shared().vhost().await);
    let gateway = Setup::isolated().await.toml(&toml).start().await;
    let file = "queues = [{ name = 'here' }, { name = 'there', broker = 'eu' }]
        bindings = [{ exchange = 'absent', queue = 'here' }]";
    apply(&gateway, "--broker eu", file).exits(0, "skipping the entries of broker \"default\"").await;
    let exported = cli(&gateway, "topology export --broker eu").ok().await;
    assert!(exported.ends_with("[[queues]]\nname = \"there\"\nbroker = \"eu\"\ntype = \"quorum\"\n"), "{exported}");
    assert_is_valid_config(&exported).await;
    apply(&gateway, "--broker eu", &exported).exits(0, "nothing to change").await;
    apply(&gateway, "", file).exits(4, "1 of 2 changes were made").await;

    let binding = json!({"exchange": "amq.headers", "queue": "here", "arguments": {"present": null}});
    gateway.put("/v1/bindings", binding).await.expect(200);
    assert!(cli(&gateway, "topology export").exits(1, "is left out").await.out.contains("name = \"here\""));
}

#[tokio::test]
async fn ordered_queues_are_declared_exported_and_applied() {
    let gateway = Setup::isolated().await.toml("[[queues]]\nname = 'configured'\nordered = true").start().await;
    cli(&gateway, "queue declare made --ordered --group-header tenant").ok().await;
    cli(&gateway, "queue update configured --group-header account").ok().await;
    let made = gateway.get("/v1/queues/made").await.expect(200);
    assert_eq!((&made["ordered"], &made["policy"]["group_header"]), (&json!(true), &json!("tenant")));
    let exported = export(&gateway).await;
    apply(&gateway, "--prune", &exported).exits(0, "nothing to change").await;
    assert!(apply(&gateway, "", "queues = [{ name = 'made' }]").exits(1, "").await.out.contains("ordered"));
}

#[tokio::test]
async fn a_prune_removes_keys_that_have_moved_into_the_config_file() {
    let setup = Setup::isolated().await;
    let mut gateway = setup.clone().toml("[[queues]]\nname = 'q'").start().await;
    cli(&gateway, "queue update q --max-deliveries 3 --tag team=shop").ok().await;
    gateway.stop().await;
    let gateway = setup.toml("[[queues]]\nname = 'q'\nmax_deliveries = 4\ntags.team = 'bank'").start().await;
    apply(&gateway, "--prune --yes", "queues = [{ name = 'other' }]").exits(0, "2 changes made").await;
    assert_eq!(gateway.get("/v1/queues/q").await.expect(200)["policy"]["max_deliveries"], 4);
}

async fn sqs_attributes(gateway: &Http, queue: &str) -> Value {
    let answer = gateway.sqs("GetQueueAttributes", json!({"QueueUrl": queue, "AttributeNames": ["All"]})).await;
    let mut attributes = answer.expect(200)["Attributes"].take();
    for name in ["CreatedTimestamp", "LastModifiedTimestamp"] {
        assert_ne!(attributes[name].take(), "0");
    }
    attributes
}

#[tokio::test]
async fn sqs_attributes_and_tags_reach_another_broker_through_an_export() {
    let source = Setup::isolated().await.start().await;
    let copy = Setup::isolated().await.start().await;
    let attributes = json!({
        "FifoQueue": "true", "ContentBasedDeduplication": "true", "DeduplicationScope": "messageGroup",
        "DelaySeconds": "5", "MessageRetentionPeriod": "3600", "ReceiveMessageWaitTimeSeconds": "20",
        "MaximumMessageSize": "2048", "RedriveAllowPolicy": r#"{"redrivePermission": "allowAll"}"#,
        "RedrivePolicy": r#"{"maxReceiveCount": 3, "deadLetterTargetArn": "arn:aws:sqs:eu-west-1:000000000000:z.fifo"}"#,
    });
    let queues = [
        ("z.fifo", json!({"FifoQueue": "true"})),
        ("jobs.fifo", attributes),
        ("look", json!({"VisibilityTimeout": "0"})),
    ];
    for (name, attributes) in &queues {
        let queue = json!({"QueueName": name, "Attributes": attributes, "tags": {"team": "shop"}});
        source.sqs("CreateQueue", queue).await.expect(200);
    }
    let exported = export(&source).await;
    apply(&copy, "", &exported).exits(0, "3 changes made").await;
    for (name, _) in queues {
        assert_eq!(sqs_attributes(&copy, name).await, sqs_attributes(&source, name).await);
        assert_eq!(copy.sqs("ListQueueTags", json!({"QueueUrl": name})).await.expect(200)["Tags"]["team"], "shop");
    }
    assert_eq!(export(&copy).await, exported);
    apply(&source, "--prune", &exported).exits(0, "nothing to change").await;

    let typed = "queues = [{ name = 'typed', sqs = { MessageRetentionPeriod = 60 } }]";
    apply(&copy, "", typed).exits(0, "1 change made").await;
    assert_eq!(sqs_attributes(&copy, "typed").await["MessageRetentionPeriod"], "60");
    copy.send("DELETE", "/v1/queues/typed", json!({})).await.expect(200);

    let without = exported.lines().filter(|line| !line.starts_with("sqs =")).collect::<Vec<_>>().join("\n");
    apply(&copy, "--prune", &without).exits(0, "nothing to change").await;
    apply(&copy, "", &without.replace("max_deliveries = 3", "max_deliveries = 4")).exits(0, "1 change made").await;
    let changed = sqs_attributes(&copy, "jobs.fifo").await;
    assert!(changed["DelaySeconds"] == "5" && text(&changed["RedrivePolicy"]).contains(":4"), "{changed}");
    apply(&copy, "", &exported.replace("max_deliveries = 3", "max_deliveries = 4")).exits(2, "disagrees").await;
}

#[tokio::test]
async fn sqs_attributes_in_a_file_are_checked_first_and_can_be_cleared() {
    let (gateway, amqp) = isolated("").await;
    amqp.declare("foreign", "classic", &[]).await;
    let file = |sqs: &str| format!("queues = [{{ name = 'a' }}, {{ name = 'foreign', declare = false, sqs = {sqs} }}]");
    for (sqs, saying) in [
        ("{ DelaySeconds = 901 }", "from 0 to 900"),
        ("{ DelaySeconds = 1.5 }", "queues[1].sqs: DelaySeconds"),
        ("{ ContentBasedDeduplication = true }", "Only a FIFO queue"),
        ("'DelaySeconds'", "a table"),
    ] {
        apply(&gateway, "", &file(sqs)).exits(2, saying).await;
    }
    let typed = file("{ DelaySeconds = 5, VisibilityTimeout = ' 45' }");
    apply(&gateway, "", &typed).exits(0, "2 changes made").await;
    apply(&gateway, "", &typed).exits(0, "nothing to change").await;
    cli(&gateway, "queue update foreign --sqs MaximumMessageSize=2048 --reset sqs.DelaySeconds").ok().await;
    let queue = gateway.get("/v1/queues/foreign").await.expect(200);
    assert_eq!(json!([queue["sqs"], queue["policy"]["visibility"]]), json!([{"MaximumMessageSize": "2048"}, "45s"]));
    apply(&gateway, "", &file("{}")).exits(0, "1 change made").await;
    assert_eq!(gateway.get("/v1/queues/foreign").await.expect(200)["cataloged"], false);
}
