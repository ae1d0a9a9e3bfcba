//! Bad input gets a problem document that names the cause, before anything is journalled.

use http_body_util::BodyExt;
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use crate::support::*;

/// With no broker, anything that was accepted would stay in the journal.
async fn offline() -> Gateway {
    Setup::on(&Proxy::dead_url().await).launch().await
}

#[tokio::test]
async fn a_bad_query_or_header_is_named() {
    let (gateway, long) = (offline().await, "k".repeat(256));
    for (path, names) in [
        (format!("/v1/exchanges/e/messages?routing_key={long}"), "routing_key: 256 bytes"),
        (format!("/v1/queues/{long}/messages"), "queue: 256 bytes"),
        (format!("/v1/queues/q/messages?correlation_id={long}"), "correlation_id"),
        ("/v1/queues/q/messages?routing_key=k".into(), "routing_key"),
        ("/v1/queues/q/messages?colour=red".into(), "colour"),
        ("/v1/queues/q/messages?ttl=1s&ttl=2s".into(), "ttl"),
        ("/v1/queues/q/messages?timeout=30".into(), "timeout: \"30\" has no unit"),
        ("/v1/queues/q/messages?timeout=61s".into(), "limits.timeout"),
        ("/v1/queues/q/messages?ttl=0".into(), "ttl"),
        ("/v1/queues/q/messages?priority=256".into(), "priority"),
        ("/v1/queues/q/messages?priority=high".into(), "priority"),
        ("/v1/queues/q/messages?message_id=%FF".into(), "UTF-8"),
        ("/v1/queues/q/messages?reply_to=amq.rabbitmq.reply-to".into(), "reply_to"),
        ("/v1/queues/q/messages?broker=eu".into(), "\"eu\""),
        ("/v1/queues/a%0Ab/messages".into(), "control character"),
        ("/v1/queues/%FF/messages".into(), "UTF-8"),
        ("/v1/queues/q/messages?correlation_id=a%00b".into(), "correlation_id: AMQP does not allow a NUL"),
        ("/v1/exchanges/e/messages?routing_key=%00".into(), "routing_key: AMQP does not allow a NUL"),
        ("/v1/queues/q/messages?delay=367d".into(), "limits.delay"),
        ("/v1/queues/q/messages?deliver_at=9999-01-01T00:00:00Z".into(), "limits.delay"),
        ("/v1/queues/q/messages?deliver_at=2030-01-01T00:00:00".into(), "offset"),
        ("/v1/queues/q/messages?delay=1s&deliver_at=2020-01-01T00:00:00Z".into(), "not both"),
        ("/v1/queues/q/pull?max=1".into(), "max"),
    ] {
        gateway.post(&path, &[], "").await.problem(400, "invalid-request", names);
    }
    let deep = format!("{{\"h\": {}1{}}}", "[".repeat(16), "]".repeat(16));
    for (name, value, status, names) in [
        ("Consign-Headers", r#"{"CC": ["other"]}"#.into(), 400, "\"CC\""),
        ("Consign-Headers", r#"{"BCC": 1}"#.into(), 400, "\"BCC\""),
        ("Consign-Headers", r#"{"Consign-Id": "forged"}"#.into(), 400, "gateway's own"),
        ("Consign-Headers", r#"{"x-death": 1}"#.into(), 400, "x-death"),
        ("Consign-Headers", r#"{"n": 18446744073709551615}"#.into(), 400, "64-bit"),
        ("Consign-Headers", "tenant=a".into(), 400, "Consign-Headers"),
        ("Consign-Headers", json!({"t": {&long: 1}}).to_string(), 400, "255 bytes"),
        ("Consign-Headers", json!({"big": "x".repeat(200_000)}).to_string(), 413, "limits.headers"),
        ("Consign-Headers", json!({"t": [{"a\0": 1}]}).to_string(), 400, "NUL"),
        ("Consign-Headers", deep, 413, "limits.header_depth"),
        ("Content-Type", long.clone(), 400, "content_type"),
        ("Idempotency-Key", "".into(), 400, "Idempotency-Key: it is empty"),
        ("Idempotency-Key", long.clone(), 400, "255 bytes"),
    ] {
        let code = if status == 413 { "too-large" } else { "invalid-request" };
        gateway.post("/v1/queues/q/messages", &[(name, &value)], "").await.problem(status, code, names);
    }
    gateway.post("/v1/queues/consign.due/messages", &[], "").await.problem(403, "forbidden", "gateway's own");
    gateway.post("/v1/queues/consign.due/pull", &[], "").await.problem(403, "forbidden", "gateway's own");
    gateway.get("/v1/nothing").await.problem(404, "route-not-found", "/v1/nothing");
    let wrong_method = gateway.get("/v1/publish").await;
    assert_eq!(wrong_method.headers["allow"], "POST");
    wrong_method.problem(405, "method-not-allowed", "GET");
    assert_eq!(gateway.leftovers().await, 0);
}

#[tokio::test]
async fn bad_json_is_named_and_one_bad_item_stops_its_whole_batch() {
    let gateway = offline().await;
    for (item, names) in [
        (json!({"queue": "q", "body": "", "bodey": 1}), "bodey"),
        (json!({"queue": "q", "body": 7}), "messages[1].body"),
        (json!({"queue": "q"}), "messages[1]: give body or json"),
        (json!({"queue": "q", "body": "", "json": 1}), "not both"),
        (json!({"queue": "q", "exchange": "e", "body": ""}), "not both"),
        (json!({"body": ""}), "give a queue or an exchange"),
        (json!({"queue": "q", "body": "*", "body_encoding": "base64"}), "base64"),
        (json!({"queue": "q", "body": "", "body_encoding": "hex"}), "body_encoding"),
        (json!({"queue": "q", "body": "", "ttl": 5}), "no unit"),
        (json!({"queue": "q", "body": "", "headers": {"CC": []}}), "messages[1]: header \"CC\""),
        (json!({"queue": "q", "body": "", "priority": "x".repeat(100_000)}), "messages[1].priority"),
    ] {
        let answer = gateway.json("/v1/publish", json!({"messages": [{"queue": "q", "body": "fine"}, item]})).await;
        let answer = answer.problem(400, "invalid-request", names);
        assert!(answer.get("results").is_none() && text(&answer["detail"]).len() < 1000);
    }
    let nested = format!(r#"{{"messages": [{{"headers": {{"h": {}"#, "[".repeat(100_000));
    for (route, body, names) in [
        ("publish", r#"{"messages": ["#, "line 1"),
        ("publish", "", "messages"),
        ("publish", r#"{"messages": []}"#, "at least 1"),
        ("publish", &nested, "messages[0].headers"),
        ("queues/q/pull", "[]", "JSON object"),
        ("queues/q/pull", "{} {}", "trailing"),
        ("queues/q/pull", r#"{"wait": 5}"#, "wait: \"5\" has no unit"),
        ("queues/q/pull", r#"{"wait": "2m"}"#, "limits.wait"),
        ("queues/q/pull", r#"{"max": 0}"#, "max"),
        ("queues/q/pull", r#"{"max": 1001}"#, "limits.batch"),
        ("queues/q/pull", r#"{"visibility": 0}"#, "visibility"),
        ("queues/q/nack", r#"{"receipts": ["r"], "delay": "400d"}"#, "limits.delay"),
        ("queues/q/dead/discard", "", "all: true"),
        ("queues/q/dead/discard", r#"{"ids": []}"#, "ids"),
        ("queues/q/dead/discard", r#"{"all": true, "cause": "expired"}"#, "all:"),
        ("queues/q/dead/redrive", r#"{"header": "tenant"}"#, "header_value"),
        ("queues/q/purge", r#"{"if_unused": true}"#, "if_unused"),
        ("queues/q/ack", r#"{"receipt": "r"}"#, "receipt"),
        ("queues/q/ack", r#"{"receipts": ["r"]}"#, "not a receipt"),
    ] {
        gateway.post(&format!("/v1/{route}"), &[], body.to_owned()).await.problem(400, "invalid-request", names);
    }
    assert_eq!(gateway.leftovers().await, 0);
}

#[tokio::test]
async fn what_is_too_large_names_its_limit() {
    let gateway = offline().await;
    gateway.post("/v1/queues/q/messages", &[], vec![0; (4 << 20) + 1]).await.problem(413, "too-large", "limits.body");
    gateway.post("/v1/publish", &[], vec![b' '; (16 << 20) + 1]).await.problem(413, "too-large", "limits.request");
    let large = json!({"messages": [{"queue": "q", "body": "x".repeat((4 << 20) + 1)}]});
    gateway.json("/v1/publish", large).await.problem(413, "too-large", "limits.body");
    let (nulls, batch) = (
        json!({"h": vec![(); 20_000]}).to_string(),
        json!({"messages": vec![json!({"queue": "q", "body": ""}); 1000]}),
    );
    gateway.post("/v1/publish", &[("Consign-Headers", &nulls)], batch.to_string()).await.problem(
        413,
        "too-large",
        "in memory",
    );
    let many = json!({"messages": vec![json!({"queue": "q", "body": ""}); 1001]});
    gateway.json("/v1/publish", many).await.problem(413, "too-large", "limits.batch");
    assert_eq!(gateway.leftovers().await, 0);
}

#[tokio::test]
async fn a_truncated_or_endless_upload_is_answered_and_not_journalled() {
    let gateway = offline().await;
    let oversized = format!("Transfer-Encoding: chunked\r\n\r\n500000\r\n{}", "x".repeat(0x50_0000));
    for (rest, hang_up, expected) in [
        ("Content-Length: 100\r\n\r\nonly this", true, "cut short"),
        ("Transfer-Encoding: chunked\r\n\r\n5\r\nhello\r\n", true, "cut short"),
        ("Content-Length: 1000000000000\r\n\r\n", false, "limits.body"),
        (&oversized, false, "limits.body"),
    ] {
        let mut socket = TcpStream::connect(&gateway.address).await.unwrap();
        let request =
            format!("POST /v1/queues/q/messages HTTP/1.1\r\nHost: localhost\r\nPrefer: respond-async\r\n{rest}");
        socket.write_all(request.as_bytes()).await.unwrap();
        if hang_up {
            socket.shutdown().await.unwrap();
        }
        let mut answer = Vec::new();
        while !answer.ends_with(b"}\n") {
            assert_ne!(socket.read_buf(&mut answer).await.unwrap(), 0, "no answer to {rest:.40}");
        }
        let answer = String::from_utf8(answer).unwrap();
        assert!(answer.contains("application/problem+json") && answer.contains(expected), "{answer}");
    }
    assert_eq!(gateway.leftovers().await, 0);
}

#[tokio::test]
async fn a_request_as_people_type_it_means_the_same() {
    let queue = unique("é/ +q");
    let gateway = Setup::new().toml(&format!("[[queues]]\nname = '{queue}'\ntype = 'Quorum'")).start().await;
    let batch = json!({"messages": [{"queue": queue, "body": "aGVs\r\nbG8", "body_encoding": "Base64", "ttl": "5 M", "type": null}]});
    let typed = format!("\u{feff}\r\n{batch:#}\r\n\r\n").replace('\n', "\r\n");
    let headers = [("content-type", "text/plain"), ("PREFER", "wait=5, Respond-Async")];
    assert_eq!(gateway.post("/v1/publish", &headers, typed).await.headers["preference-applied"], "respond-async");
    let escaped = percent_encoding::utf8_percent_encode(&queue, percent_encoding::NON_ALPHANUMERIC).to_string();
    assert_eq!(gateway.pull_one(&escaped, "1MIN").await["body"], "hello");
}

#[tokio::test]
async fn a_whole_number_may_have_a_point_and_an_error_has_plain_words_and_the_limits_value() {
    let (gateway, _amqp) = isolated("").await;
    let queue = gateway.put("/v1/queues/q", json!({"max_deliveries": 8.0, "max_length": 9.0})).await.expect(201);
    assert_eq!(json!([queue["policy"]["max_deliveries"], queue["max_length"]]), json!([8, 9]));
    gateway.on("q", "pull", json!({"max": 2.0})).await.expect(200);
    gateway.get("/v1/queues?max=2.0").await.expect(200);
    for (body, words) in [
        (json!({"max_deliveries": 8.5}), "max_deliveries: expected a whole number, not 8.5"),
        (json!({"max_deliveries": true}), "expected a whole number"),
        (json!({"backoff": {"multiplier": "x"}}), "expected a number"),
        (json!({"backoff": 2}), "expected an object"),
        (json!({"tags": []}), "expected an object"),
        (json!({"visibility": "13h"}), "12h (limits.lease)"),
    ] {
        gateway.patch("/v1/queues/q", body).await.problem(400, "invalid-request", words);
    }
}

#[tokio::test]
async fn head_is_get_without_its_body_and_another_method_is_told_which_there_are() {
    let gateway = offline().await;
    for is_http2 in [false, true] {
        let client = Client::builder(TokioExecutor::new()).http2_only(is_http2).build_http();
        let call = async |method: &str, path: &str| {
            let request = hyper::Request::builder().method(method).uri(format!("http://{}{path}", gateway.address));
            let (head, body) = client.request(request.body(String::new()).unwrap()).await.unwrap().into_parts();
            (head, body.collect().await.unwrap().to_bytes())
        };
        for path in ["/healthz", "/console", "/v1/nothing"] {
            let ((got, body), (head, no_body)) = (call("GET", path).await, call("HEAD", path).await);
            assert_eq!(got.headers["content-length"], body.len().to_string(), "{path}");
            assert_eq!(head.headers["content-length"], got.headers["content-length"], "{path}");
            assert_eq!((head.status, no_body.len()), (got.status, 0), "{path}");
        }
        for (path, methods) in [("/console", "GET,HEAD"), ("/v1/queues/q", "DELETE,GET,HEAD,PATCH,PUT")] {
            let (head, _) = call("POST", path).await;
            let mut allowed: Vec<_> = head.headers["allow"].to_str().unwrap().split(',').collect();
            allowed.sort();
            assert_eq!((head.status.as_u16(), &*allowed.join(",")), (405, methods));
        }
    }
}
