use super::run::*;
use crate::support::*;

#[tokio::test]
async fn a_pull_removes_only_what_it_was_told_to_and_could_write() {
    let (gateway, queue) = with_queue("").await;
    cli(&gateway, &format!("pull {queue}")).exits(3, "no message").await;
    let bytes = noise(1, 200_000);
    gateway.publish(&queue, bytes.clone()).await;
    cli(&gateway, &format!("pull {queue} --wait 60s")).exits(0, "still in the queue").await;
    assert_eq!(cli(&gateway, &format!("pull {queue} --wait 60s --ack")).unheard().exits(141, "").await.said, "");
    assert_eq!(json_lines(&cli(&gateway, &format!("pull {queue} --wait 60s --json")).ok().await)[0]["attempt"], 1);

    let mut pull = cli(&gateway, &format!("pull {queue} --wait 60s --raw --ack")).start();
    pull.exits(0, "acked").await;
    assert!(std::fs::read(pull.path("out")).unwrap() == bytes);
    gateway.reaches(&queue, [0, 0, 0]).await;
}

#[tokio::test]
async fn a_lease_that_is_kept_can_be_settled_later() {
    let (gateway, queue) = with_queue("").await;
    gateway.publish(&queue, "x").await;
    let pulled = json_lines(&cli(&gateway, &format!("pull {queue} --wait 60s --keep --json")).ok().await);
    let settle = |how| cli(&gateway, &format!("settle {queue} {how} {}", text(&pulled[0]["receipt"])));
    assert!(settle("extend --visibility 5m").ok().await.contains("leased until"));
    settle("reject --reason why").ok().await;
    settle("ack").exits(1, "lease-expired").await;
    assert_eq!(gateway.dead(&queue, "").await[0]["death"]["reason"], "why");
}

#[tokio::test]
async fn a_dump_is_restored_with_its_binary_bodies_headers_and_properties() {
    let (gateway, queue) = with_queue("").await;
    let headers = json!({"count": 3, "raw": {"base64": "/wA="}, "nested": {"list": [1.5, null]}});
    let messages = json!([
        {"queue": queue, "body": "//4A", "body_encoding": "base64", "headers": headers, "type": "scan", "priority": 2},
        {"queue": queue, "json": {"é": "a\nb"}, "correlation_id": "c", "reply_to": "r", "group": "g"},
    ]);
    gateway.json("/v1/publish", json!({"messages": messages})).await.expect(201);
    gateway.reaches(&queue, [2, 0, 0]).await;
    let dump = async || {
        let mut lines = String::new();
        while lines.lines().count() < 2 {
            lines += &cli(&gateway, &format!("pull {queue} --max 2 --wait 60s --json --ack")).ok().await;
        }
        lines
    };
    let kept = |dump: &str| {
        let new = ["id", "idempotency_key", "published_at", "receipt", "lease_expires_at", "lease_extendable_until"];
        let mut messages = json_lines(dump);
        messages.iter_mut().for_each(|it| it.as_object_mut().unwrap().retain(|name, _| !new.contains(&&**name)));
        messages.sort_by_key(|it| it["body"].to_string());
        messages
    };
    let (saved, file) = (dump().await, tempfile::NamedTempFile::new().unwrap());
    let restore = format!("publish --queue {queue} --restore --key k --file {}", file.path().display());
    std::fs::write(&file, format!("\u{feff}{}\r\nplain text\n{saved}", saved.replace('\n', "\r\n"))).unwrap();
    cli(&gateway, &restore).exits(2, "line 4: not accepted").await;
    assert_eq!(kept(&dump().await), kept(&saved));
    gateway.reaches(&queue, [0, 0, 0]).await;
}
