//! `status`, `queues`, `messages` and `dead`.

use std::io::Write;

use super::run::*;
use crate::support::*;

const HOSTILE: &str = "\u{1b}[2J\u{9b}0m\r\u{202e}";

#[track_caller]
fn assert_inert(shown: &str) {
    assert!(shown.contains("[2J") && !shown.contains(['\u{1b}', '\u{9b}', '\r', '\u{202e}']), "{shown:?}");
}

fn words(line: &str) -> Vec<&str> {
    line.split_whitespace().collect()
}

#[tokio::test]
async fn status_and_queues_serve_people_and_programs() {
    let (gateway, queue) = with_queue("").await;
    gateway.fill(&queue, 2).await;
    gateway.reaches(&queue, [2, 0, 0]).await;
    let status = cli(&gateway, "status").ok().await;
    assert!(status.lines().any(|line| words(line).starts_with(&["default", "up", "0"])), "{status}");
    assert_eq!(json_lines(&cli(&gateway, "status --json").ok().await)[0]["draining"], false);
    let queues = cli(&gateway, "queues").ok().await;
    assert_eq!(words(queues.lines().nth(1).unwrap())[..4], [&queue, "2", "0", "0"]);
    assert_eq!(json_lines(&cli(&gateway, &format!("queues {queue} --json")).ok().await)[0]["ready"], 2);
    cli(&gateway, "queues never-declared").exits(4, "queue-not-found").await;
    for command in ["status", "queues --json", "completions bash"] {
        assert_eq!(cli(&gateway, command).unheard().exits(141, "").await.said, "");
    }
}

#[tokio::test]
async fn parked_messages_are_listed_shown_retried_and_cancelled() {
    let name = unique("parked");
    let setup = Setup::new().toml(&routed(&name)).set("publish.max_attempts", "1").set("limits.batch", "2");
    let (gateway, mut ids) = (setup.start().await, Vec::new());
    for _ in 0..5 {
        ids.push(gateway.publish_async(&format!("/v1/exchanges/{name}/messages?routing_key=%1B%5B2J"), HOSTILE).await);
        gateway.becomes(ids.last().unwrap(), "parked").await;
    }
    let listed = json_lines(&cli(&gateway, "messages list --since 1h --json").ok().await);
    assert_eq!(listed.iter().map(|message| text(&message["id"])).collect::<Vec<_>>(), ids);
    let table = cli(&gateway, "messages list --max 3").exits(0, "raise --max").await.out;
    assert_eq!(table.lines().count(), 4);
    assert_inert(&table);
    assert_inert(&cli(&gateway, &format!("messages show {}", ids[0])).ok().await);

    cli(&gateway, &format!("messages cancel {}", ids[0])).input("y\n").exits(2, "--yes").await;
    assert_eq!(gateway.message(&ids[0]).await["state"], "parked");
    let unknown = "01a00000-0000-7000-8000-000000000000";
    let ran = cli(&gateway, &format!("messages cancel -y {unknown} {}", ids[0])).exits(4, "1 of 2 failed").await;
    assert_eq!(ran.out, format!("{} cancelled\n", ids[0]));

    Amqp::shared().await.bind(&name, &name, "\u{1b}[2J").await;
    cli(&gateway, "messages retry").exits(2, "say which").await;
    cli(&gateway, &format!("messages retry {}", ids[1])).ok().await;
    assert_eq!(cli(&gateway, "messages retry --all").ok().await, "3 messages will be sent again\n");
    gateway.reaches(&name, [4, 0, 0]).await;
}

#[tokio::test]
async fn dead_letters_are_listed_as_text_and_go_only_when_asked() {
    let (gateway, queue) = with_queue("").await;
    let mut ids = Vec::new();
    for _ in 0..3 {
        ids.push(gateway.publish(&queue, HOSTILE).await);
        let receipt = gateway.pull_one(&queue, "1m").await["receipt"].take();
        gateway.on(&queue, "reject", json!({"receipts": [receipt], "reason": HOSTILE})).await.expect(200);
    }
    gateway.reaches(&queue, [0, 0, 3]).await;
    let dead = |verb: &str, rest: &str| cli(&gateway, format!("dead {verb} {queue} {rest}").trim());
    assert_inert(&dead("list", "").ok().await);
    let listed = dead("list", &format!("{} --json", ids[1])).ok().await;
    assert_inert(&listed);
    assert_eq!(bodies(&json_lines(&listed)), [HOSTILE]);

    dead("discard", "--all").exits(2, "--yes").await;
    dead("discard", "--yes").exits(2, "say which").await;
    dead("discard", "--yes --all --cause expired").exits(2, "--all cannot").await;
    assert_eq!(dead("discard", "--yes --key").arg("").ok().await, "0 dead letters discarded\n");
    assert_eq!(dead("discard", "--yes --cause expired").ok().await, "0 dead letters discarded\n");
    assert_eq!(dead("redrive", &ids[0]).ok().await, "1 dead letter redriven\n");
    dead("redrive", &ids[0]).exits(4, "matched no dead letter").await;
    assert_eq!(dead("discard", "--all --yes").ok().await, "2 dead letters discarded\n");
    gateway.reaches(&queue, [1, 0, 0]).await;
}

#[tokio::test]
async fn scheduled_messages_are_listed_and_cancelled_by_filter() {
    let (gateway, queue) = with_queue("").await;
    for correlation_id in ["order-17", "order-18"] {
        let path = format!("/v1/queues/{queue}/messages?delay=7d&correlation_id={correlation_id}");
        gateway.post(&path, &[], "x").await.expect(201);
    }
    assert_eq!(cli(&gateway, "messages cancel --correlation-id order-17 --yes").ok().await, "1 message cancelled\n");
    cli(&gateway, "messages cancel --yes").exits(2, "").await;
    let listed = cli(&gateway, "messages list --state Scheduled").ok().await;
    assert!(listed.contains("DUE") && listed.contains("order-18") && !listed.contains("order-17"), "{listed}");
    assert!(words(&cli(&gateway, &format!("queues {queue}")).ok().await).ends_with(&["1", "0", "-"]));
}

#[tokio::test]
async fn an_order_number_and_a_word_from_the_error_lead_to_the_command_that_redrives_it() {
    let (gateway, queue) = with_queue("").await;
    for (order, reason) in [(4711, "card declined"), (4712, "card declined"), (4711, "timeout")] {
        let key = format!("{queue}-{order}-{}", reason.len());
        let path = format!("/v1/queues/{queue}/messages");
        gateway.post(&path, &[("Idempotency-Key", &key)], format!("order {order}")).await.expect(201);
        let receipts = [gateway.pull_one(&queue, "5m").await["receipt"].clone()];
        gateway.on(&queue, "reject", json!({"receipts": receipts, "reason": reason})).await.expect(200);
    }
    let reasons = cli(&gateway, &format!("dead reasons {queue}")).ok().await;
    assert_eq!(reasons.split_whitespace().collect::<Vec<_>>().join(" "), "COUNT REASON 2 card declined 1 timeout");
    let listed = cli(&gateway, &format!("messages list --key {queue}-4712-13")).ok().await;
    assert!(listed.contains("confirmed"), "{listed}");

    let found = cli(&gateway, &format!("find 4712 Declined --queue {queue}")).ok().await;
    let commands: Vec<_> = found.lines().filter_map(|line| line.strip_prefix("consign ")).collect();
    assert!(commands.len() == 1 && found.contains("unsearchable"), "{found}");
    assert_eq!(cli(&gateway, commands[0]).ok().await, "1 dead letter redriven\n");
    assert_eq!(gateway.pull_one(&queue, "5m").await["body"], "order 4712");
}

#[tokio::test]
async fn a_discard_or_redrive_takes_only_the_letters_that_were_counted() {
    let (gateway, queue) = with_queue("").await;
    let dead_letters = format!("{queue}.dlq");
    gateway.fill(&dead_letters, 3).await;
    let (mut discard, mut keyboard) = cli(&gateway, &format!("dead discard {queue} --all")).on_terminal();
    discard.writes("out", "This will discard 3 dead letters of queue").await;
    gateway.publish(&dead_letters, "unseen").await;
    writeln!(keyboard, "y").unwrap();
    assert!(discard.exits(0, "").await.out.contains("3 dead letters discarded"));

    assert_eq!(cli(&gateway, &format!("dead count {queue}")).ok().await, "1 dead letter\n");
    let counted = json_lines(&cli(&gateway, &format!("dead count {queue} --json")).ok().await);
    gateway.publish(&dead_letters, "later").await;
    let redrive = |snapshot: &str| cli(&gateway, &format!("dead redrive {queue} --snapshot")).arg(snapshot);
    redrive("").exits(2, "snapshot").await;
    assert_eq!(redrive(text(&counted[0]["snapshot"])).ok().await, "1 dead letter redriven\n");
    assert_eq!(bodies(&gateway.dead(&queue, "").await), ["later"]);
}

#[tokio::test]
async fn a_cancel_takes_only_the_messages_that_were_counted() {
    let (gateway, queue) = with_queue("").await;
    let schedule = async || gateway.post(&format!("/v1/queues/{queue}/messages?delay=7d"), &[], "x").await.expect(201);
    schedule().await;
    let (mut cancel, mut keyboard) = cli(&gateway, "messages cancel --all").on_terminal();
    cancel.writes("out", "This will cancel 1 matching delayed message for good").await;
    schedule().await;
    writeln!(keyboard, "y").unwrap();
    assert!(cancel.exits(0, "").await.out.contains("1 message cancelled"));

    let counted = cli(&gateway, "messages cancel --all --dry-run").ok().await;
    let spared = schedule().await;
    let again = format!("messages cancel --all --yes --snapshot {}", words(&counted).last().unwrap());
    assert_eq!(cli(&gateway, &again).ok().await, "1 message cancelled\n");
    assert_eq!(gateway.listed("state=scheduled").await, [text(&spared["id"])]);
}
