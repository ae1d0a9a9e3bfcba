//! A management API that is silent or slow.

use std::time::Duration;

use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::{TcpListener, TcpStream},
    sync::watch,
};

use crate::support::*;

/// Lists the one queue `foreign`, and takes longer over that than a ping may take.
async fn serve(stream: TcpStream, mut is_silent: watch::Receiver<bool>, requests: watch::Sender<Vec<String>>) {
    let mut stream = BufReader::new(stream);
    let mut head = String::new();
    while stream.read_line(&mut head).await.is_ok_and(|length| length > 2) {}
    let path = head.split(' ').nth(1).unwrap_or_default().to_owned();
    requests.send_modify(|paths| paths.push(path.clone()));
    let _ = is_silent.wait_for(|is_silent| !is_silent).await;
    let mut body = "[]";
    if path.starts_with("/api/queues/") {
        tokio::time::sleep(Duration::from_secs(2)).await;
        body = r#"[{"name": "foreign", "type": "classic"}]"#;
    }
    let answer = format!("HTTP/1.1 200 OK\r\ncontent-length: {}\r\n\r\n{body}", body.len());
    let _ = stream.write_all(answer.as_bytes()).await;
}

#[tokio::test]
async fn requests_go_without_a_silent_management_api_and_still_wait_for_a_slow_list() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let (silence, is_silent) = watch::channel(true);
    let (requests, received) = watch::channel(Vec::new());
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            tokio::spawn(serve(stream, is_silent.clone(), requests.clone()));
        }
    });
    let gateway = Setup::isolated().await.toml(super::QUEUE).set("brokers.default.management_url", &url).start().await;
    let asked_for_queues = || received.borrow().iter().filter(|path| path.starts_with("/api/queues/")).count();

    gateway.get("/v1/queues/q").await.expect(200);
    let asked_at_first = asked_for_queues();
    gateway.get("/v1/queues/q").await.expect(200);
    gateway.put("/v1/queues/r", json!({})).await.expect(201);
    let list = gateway.get("/v1/queues").await.expect(200);
    assert!(text(&list["note"]).contains("did not answer"), "{list}");
    assert_eq!(asked_for_queues(), asked_at_first, "a request waited for the silent node");

    silence.send_replace(false);
    eventually("the list is whole", async || gateway.queue_names("").await.contains(&"foreign".into())).await;
}
