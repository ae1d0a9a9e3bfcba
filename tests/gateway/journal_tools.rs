//! `consign journal`, and the journals and exports of earlier releases.

use std::{collections::BTreeSet, fs, process::Command};

use crate::support::*;

const FIXTURE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/journal-v1");
const STATES: [&str; 8] = ["cancelled", "confirmed", "consumed", "dead", "expired", "overdue", "parked", "pending"];

fn lines(export: &str) -> Vec<Value> {
    export.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn states(export: &str) -> Vec<String> {
    let named = lines(export).into_iter().filter_map(|line| line["progress"]["state"].as_str().map(String::from));
    named.collect::<BTreeSet<_>>().into_iter().collect()
}

#[tokio::test]
async fn an_export_round_trips_every_state_and_the_new_journal_carries_on() {
    let toml = format!(
        "publish = {{ max_attempts = 1, key_window = '1d' }}\nbrokers.away.urls = '{}'\n\
         queues = [{{ name = 'plain' }}, {{ name = 'tracked', track = '1d' }}, {{ name = 'lost', track = '1ms' }}]",
        Proxy::dead_url().await
    );
    let url = Node::shared().vhost().await;
    let mut gateway = Setup::on(&url).toml(&toml).start().await;
    let send = async |gateway: &Gateway, path: &str, key: &str| {
        let headers =
            [("Prefer", "respond-async"), ("Idempotency-Key", key), ("Consign-Headers", r#"{"n": [1, 1.0, null]}"#)];
        gateway
            .post(&format!("/v1/queues/{path}"), &headers, noise(7, if key == "parked" { 17_000 } else { 9 }))
            .await
            .json
    };
    let mut ids = Vec::new();
    for (path, state, verb) in [
        ("plain/messages?message_id=m&correlation_id=c&type=t&priority=0&reply_to=r", "confirmed", ""),
        ("missing/messages", "parked", ""),
        ("tracked/messages", "consumed", "ack"),
        ("tracked/messages", "dead", "reject"),
        ("lost/messages", "overdue", ""),
        ("plain/messages?broker=away&ttl=1ms", "expired", ""),
        ("plain/messages?broker=away", "cancelled", ""),
        ("plain/messages?broker=away", "pending", ""),
    ] {
        let id = text(&send(&gateway, path, state).await["id"]).to_owned();
        if !verb.is_empty() {
            gateway.settle("tracked", verb, &[gateway.pull_one("tracked", "1m").await]).await.expect(200);
        } else if state == "cancelled" {
            gateway.send("DELETE", &format!("/v1/messages/{id}"), json!({})).await.expect(200);
        }
        ids.push((gateway.becomes(&id, state).await, id));
    }
    let spare = gateway.publish("tracked", "spare").await;
    gateway.setup.run(&["journal", "inspect"]).await.fails("stop that gateway first");
    gateway.stop().await;

    let (old, new) = (&gateway.setup, Setup::on(&url).toml(&toml));
    assert!(old.run(&["journal", "verify"]).await.ok().contains("9 messages are intact"));
    assert!(old.run(&["journal", "inspect"]).await.ok().contains("9 messages, 8 idempotency keys"));
    let survey: Value = serde_json::from_str(&old.run(&["journal", "inspect", "--json"]).await.ok()).unwrap();
    assert!(survey["groups"].as_array().unwrap().iter().any(|it| it["state"] == "parked" && it["bytes"] == 17_000));
    let export = old.run(&["journal", "export"]).await.ok();
    assert_eq!(states(&export), STATES);

    fs::write(new.file("saved"), format!("\u{feff}{}", export.replace('\n', "\r\n\r\n"))).unwrap();
    for expected in ["9 messages imported", "9 were there already"] {
        let ran = new.run(&["journal", "import", "saved"]).await;
        assert!(ran.code == 0 && ran.said.contains(expected), "{ran:?}");
    }
    new.run(&["journal", "verify"]).await.ok();
    assert_eq!(lines(&new.run(&["journal", "export"]).await.ok())[1..], lines(&export)[1..]);

    let (gateway, other) = (new.start().await, Setup::on(&url).start().await);
    for (status, id) in &ids {
        assert_eq!(&gateway.message(id).await, status);
    }
    assert_eq!(send(&gateway, "missing/messages", "parked").await["id"], ids[1].1);
    other.settle("tracked", "ack", &[other.pull_one("tracked", "1m").await]).await.expect(200);
    gateway.becomes(&spare, "consumed").await;
}

#[tokio::test]
async fn the_version_1_journal_opens_whole() {
    let url = Node::shared().vhost().await;
    let setup =
        Setup::on(&url).set("brokers.away.urls", &url).toml("queues = [{ name = 'plain' }, { name = 'missing' }]");
    let unpacked = Command::new("tar").args(["-xzf", &format!("{FIXTURE}.tar.gz"), "-C"]).arg(setup.file("")).status();
    assert!(unpacked.unwrap().success());
    let expected = fs::read_to_string(format!("{FIXTURE}.jsonl")).unwrap();
    assert_eq!(states(&expected), STATES);
    setup.run(&["journal", "verify"]).await.ok();
    assert_eq!(lines(&setup.run(&["journal", "export"]).await.ok())[1..], lines(&expected)[1..]);
    Setup::on(&url).run(&["journal", "import", &format!("{FIXTURE}.jsonl")]).await.ok();

    let format = || fs::read_to_string(setup.journal().join("format")).unwrap();
    assert!(format().contains('1'));
    let gateway = setup.start().await;
    assert!(format().contains('3'));
    let line = |state: &str| lines(&expected).into_iter().find(|line| line["progress"]["state"] == state).unwrap();
    gateway.json("/v1/messages/retry", json!({"state": "parked"})).await.expect(200);
    for (queue, state) in [("plain", "pending"), ("missing", "parked")] {
        let pulled = gateway.pull(queue, json!({"wait": "60s", "body_encoding": "base64"})).await.remove(0);
        assert_eq!([&pulled["id"], &pulled["body"]], [&line(state)["id"], &line(state)["content"]["body"]]);
    }
    let again = gateway.post("/v1/queues/tracked/messages", &[("Idempotency-Key", "dead")], noise(7, 9)).await;
    assert_eq!(again.expect(201), json!({"id": line("dead")["id"], "state": "dead", "duplicate": true}));
}

#[tokio::test]
async fn a_bad_export_or_folder_is_named() {
    let (setup, export) =
        (Setup::on(&Proxy::dead_url().await), fs::read_to_string(format!("{FIXTURE}.jsonl")).unwrap());
    setup.run(&["journal", "export", "out"]).await.fails("there is no journal there");
    let without = |index: usize| {
        let kept = export.lines().enumerate().filter(|(at, _)| *at != index);
        kept.map(|(_, line)| format!("{line}\n")).collect::<String>()
    };
    for (index, (input, names)) in [
        (String::new(), "not the output of"),
        (export.replacen("\"version\":1", "\"version\":2", 1), "version 2"),
        (without(export.lines().count() - 1), "cut short"),
        (without(3), "should have 9 messages"),
        (export.replacen("state\":\"pending", "state\":\"lost", 1), "line 2"),
        (export.replacen("state\":\"pending", "state\":\"consumed", 1), "has content"),
        (export.replacen("\"n\":", &format!("\"{}\":", "n".repeat(256)), 1), "255 bytes"),
    ]
    .into_iter()
    .enumerate()
    {
        fs::write(setup.file("input"), input).unwrap();
        setup.run(&["journal", "import", "input"]).await.fails(names);
        assert_eq!(setup.journal().exists(), index > 1);
    }
    consign(&["journal", "verify", "--dir", setup.journal().to_str().unwrap()]).await.ok();
    setup.run(&["journal", "export", "input"]).await.fails("exists");
    assert!(!setup.file("out").exists());
}
