//! `queue`, and what `queues` and `dead` show of the catalog.

use super::run::*;
use crate::support::*;

fn cells(table: &str) -> Vec<Vec<&str>> {
    table.lines().skip(1).map(|line| line.split_whitespace().collect()).collect()
}

#[tokio::test]
async fn a_queue_is_declared_changed_bound_paused_and_deleted() {
    let gateway = Setup::isolated().await.start().await;
    let queue = |words: &str| cli(&gateway, &format!("queue {words}"));
    let get = async || gateway.get("/v1/queues/q").await.expect(200);
    let settings = "--type classic --max-length 9 --message-ttl 1h --argument x-max-priority=3";
    let policy = "--max-deliveries 2 --backoff-initial 2s --backoff-max 9s --tag a.b=1=2 --tag c=3";
    assert_eq!(queue(&format!("declare q {settings} {policy}")).ok().await, "q declared\n");
    queue(&format!("declare q {settings}")).ok().await;
    let made = get().await;
    assert_eq!((&made["arguments"]["x-max-priority"], &made["policy"]["max_deliveries"]), (&json!(3), &json!(2)));
    assert_eq!(made["tags"], json!({"a.b": "1=2", "c": "3"}));
    queue("declare q").exits(1, "topology-conflict").await;

    let update = "update q --json --set visibility=2m --reset max-deliveries --reset backoff.max --reset tags.a.b";
    let updated = json_lines(&queue(update).ok().await).remove(0);
    assert_eq!(updated["policy"]["backoff"], json!({"initial": "2s", "multiplier": 2.0, "max": "5m"}));
    assert_eq!((&updated["policy"]["visibility"], &updated["policy"]["max_deliveries"]), (&json!("2m"), &json!(5)));
    assert_eq!(updated["tags"], json!({"c": "3"}));
    for (words, saying) in [
        ("update q", "say what to change"),
        ("update q --reset colour", "colour"),
        ("update q --backoff-max 1m --reset backoff", "twice"),
        ("update q --backoff-multiplier nan", "write a number"),
        ("update q --max-deliveries 0", "max_deliveries"),
        ("purge q", "--yes"),
        ("delete q", "--yes"),
    ] {
        queue(words).exits(2, saying).await;
    }

    queue("bind q amq.topic --routing-key a.*").ok().await;
    assert_eq!(get().await["bindings"][0]["routing_key"], "a.*");
    queue("unbind q amq.topic --routing-key a.*").ok().await;
    assert_eq!(get().await["bindings"], json!([]));
    for (verb, shown) in [("pause", "yes"), ("resume", "no")] {
        queue(&format!("{verb} q")).ok().await;
        assert_eq!(cells(&cli(&gateway, "queues").ok().await)[0][8], shown);
    }
    gateway.fill("q", 2).await;
    assert_eq!(queue("purge q --yes").ok().await, "q purged; 2 ready messages removed\n");
    assert_eq!(queue("delete q --yes").ok().await, "q deleted; 0 ready messages removed\n");
    queue("pause q").exits(4, "queue-not-found").await;
}

#[tokio::test]
async fn a_list_follows_pages_and_shows_no_number_that_it_does_not_know() {
    let gateway = Setup::isolated().await.set("limits.batch", "2").start().await;
    for words in ["a-1", "a-2", "a-3 --type classic --argument x-expires=600000", "b"] {
        cli(&gateway, &format!("queue declare {words}")).ok().await;
    }
    let table = cli(&gateway, "queues --prefix a-").ok().await;
    let shown: Vec<_> = cells(&table).iter().map(|row| [row[0], row[1], row[4], row[7]]).collect();
    assert_eq!(shown, [["a-1", "0", "0", "0s"], ["a-2", "0", "0", "0s"], ["a-3", "?", "?", "?"]]);
    cli(&gateway, "queues --prefix c").exits(0, "no such queue").await;
}

#[tokio::test]
async fn a_dead_letter_from_another_queue_names_it() {
    let gateway = Setup::isolated().await.start().await;
    for queue in ["a", "b"] {
        cli(&gateway, &format!("queue declare {queue} --dead-letter-queue failed")).ok().await;
    }
    gateway.publish("a", "body").await;
    gateway.settle("a", "reject", &[gateway.pull_one("a", "1m").await]).await.expect(200);
    gateway.reaches("a", [0, 0, 1]).await;
    assert_eq!(cells(&cli(&gateway, "queues b").exits(0, "other queues").await.out)[0][3], "1*");
    assert!(!cli(&gateway, "dead list a").ok().await.contains("DIED IN"));
    let table = cli(&gateway, "dead list failed").ok().await;
    assert!(table.contains("DIED IN") && cells(&table)[0].ends_with(&["body", "a"]), "{table}");
}

#[tokio::test]
async fn a_redrive_is_started_in_the_background_listed_and_cancelled() {
    let (gateway, _amqp) = isolated("[[queues]]\nname = 'q'\n[[queues]]\nname = 'other'").await;
    gateway.fill("q.dlq", 200).await;
    let dead = |words: &str| cli(&gateway, &format!("dead {words}"));
    dead("redrive q --all --rate 1").exits(2, "--background").await;
    dead("redrive q --background").exits(2, "--all").await;
    let started =
        json_lines(&dead("redrive q --all --max 150 --background --rate 1 --to other --json").ok().await).remove(0);
    assert_eq!(
        (&started["total"], &started["rate"], &started["destination"]),
        (&json!(150), &json!(1), &json!("other"))
    );
    let table = dead("redrives q").ok().await;
    assert!(cells(&table)[0].starts_with(&[text(&started["id"])]) && table.contains("running"), "{table}");
    assert!(dead(&format!("redrives q --cancel {}", text(&started["id"]))).ok().await.contains("cancelling"));
    let unknown = gateway.publish("q", "x").await;
    dead(&format!("redrives q --cancel {unknown}")).exits(4, "redrive-not-found").await;
}

#[tokio::test]
async fn retention_and_delay_are_options_like_any_other() {
    let gateway = Setup::isolated().await.start().await;
    let policy = async |words: &str| {
        let policy = json_lines(&cli(&gateway, &format!("queue {words} --json")).ok().await).remove(0)["policy"].take();
        json!([policy["retention"], policy["delay"]])
    };
    assert_eq!(policy("declare q --retention 2h --delay 30s").await, json!(["2h", "30s"]));
    assert_eq!(policy("update q --reset delay --set retention=3h").await, json!(["3h", null]));
}
