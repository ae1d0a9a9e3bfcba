//! `request`, and the replies of `work`.

use super::run::*;
use crate::support::*;

#[tokio::test]
async fn work_replies_with_its_commands_output_and_request_prints_that() {
    let (gateway, queue) = with_queue("").await;
    let mut worker = cli(&gateway, &format!("work {queue} --max 2 --reply-type text/plain -- tr a-z A-Z")).start();
    let request = format!("request --queue {queue} --timeout 60s");
    assert_eq!(cli(&gateway, &request).input("ping\0").ok().await, "PING\0");
    let printed = json_lines(&cli(&gateway, &format!("{request} --json --correlation-id é hi")).ok().await).remove(0);
    assert_eq!(
        json!([printed["body"], printed["content_type"], printed["correlation_id"]]),
        json!(["HI", "text/plain", "é"])
    );
    assert_eq!(worker.exits(0, "reply and ack").await.out, "");
    gateway.reaches(&queue, [0, 0, 0]).await;
    cli(&gateway, &format!("request --queue {queue} --timeout 300ms x")).exits(7, "may have handled it").await;
    cli(&gateway, "request --queue nope x").exits(4, "nope").await;
}

#[tokio::test]
async fn work_sends_no_reply_for_a_failure_or_with_no_reply() {
    let ((gateway, queue), answers) = (with_queue("max_deliveries = 1").await, unique("answers"));
    gateway.put(&format!("/v1/queues/{answers}"), json!({})).await.expect(201);
    for (options, script, shown) in [("", "echo x; exit 1", ""), (" --no-reply", "echo x", "x\n")] {
        gateway.post(&format!("/v1/queues/{queue}/messages?reply_to={answers}"), &[], "x").await.expect(201);
        assert_eq!(cli(&gateway, &format!("work {queue} --max 1{options}")).script(script).ok().await, shown);
    }
    gateway.post(&format!("/v1/queues/{queue}/messages?reply_to=gone"), &[], "x").await.expect(201);
    cli(&gateway, &format!("work {queue} --max 1 -- cat")).exits(0, "the reply was dropped").await;
    gateway.reaches(&queue, [0, 0, 1]).await;
    assert_eq!(gateway.depths(&answers).await, [0, 0, 0]);
}
