//! SQS clients that sign each request, and the native clients that they are compared with.

use std::{sync::LazyLock, time::Instant};

use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use hyper::{Request, http::request::Builder};
use ring::{digest, hmac};
use serde::Deserialize;

use crate::{
    client::{Connection, Work},
    consuming::{self, Left},
    rig::{QUEUE, Rig, Worker},
    support::json,
};

const URL: &str = "http://localhost/000000000000/bench";

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Received<'a> {
    #[serde(borrow)]
    messages: Vec<Message<'a>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Message<'a> {
    receipt_handle: &'a str,
    body: &'a str,
}

/// Text of the same length, since SQS carries nothing else.
pub fn as_text(bodies: Vec<Bytes>) -> Vec<Bytes> {
    bodies.iter().map(|body| Bytes::from(BASE64_STANDARD.encode(body)).slice(..body.len())).collect()
}

fn hex(bytes: impl AsRef<[u8]>) -> String {
    bytes.as_ref().chunks(16).map(|half| format!("{:032x}", u128::from_be_bytes(half.try_into().unwrap()))).collect()
}

/// Like an SDK, it derives the signing key once. A run that passes midnight in UTC fails.
fn signed(action: &str, body: &[u8]) -> Builder {
    const SIGNED: &str = "host;x-amz-date;x-amz-target";
    static SCOPE: LazyLock<String> =
        LazyLock::new(|| format!("{}/us-east-1/sqs/aws4_request", jiff::Timestamp::now().strftime("%Y%m%d")));
    static KEY: LazyLock<hmac::Key> = LazyLock::new(|| {
        let key = |bytes: &[u8]| hmac::Key::new(hmac::HMAC_SHA256, bytes);
        SCOPE
            .split('/')
            .fold(key(b"AWS4benchmark-secret"), |last, part| key(hmac::sign(&last, part.as_bytes()).as_ref()))
    });
    let sha256 = |bytes: &[u8]| hex(digest::digest(&digest::SHA256, bytes));
    let (date, target) = (jiff::Timestamp::now().strftime("%Y%m%dT%H%M%SZ").to_string(), format!("AmazonSQS.{action}"));
    let request =
        format!("POST\n/\n\nhost:localhost\nx-amz-date:{date}\nx-amz-target:{target}\n\n{SIGNED}\n{}", sha256(body));
    let text = format!("AWS4-HMAC-SHA256\n{date}\n{}\n{}", *SCOPE, sha256(request.as_bytes()));
    let signature = hex(hmac::sign(&KEY, text.as_bytes()));
    let authorization =
        format!("AWS4-HMAC-SHA256 Credential=bench/{}, SignedHeaders={SIGNED}, Signature={signature}", *SCOPE);
    Request::post("/")
        .header("host", "localhost")
        .header("content-type", "application/x-amz-json-1.0")
        .header("x-amz-date", date)
        .header("x-amz-target", target)
        .header("authorization", authorization)
}

/// The requests are signed before the clock starts.
pub async fn sends(rig: &Rig<'_>, clients: usize, bodies: Vec<Bytes>) -> Vec<Worker> {
    let request = |body: Bytes| json!({"QueueUrl": URL, "MessageBody": str::from_utf8(&body).unwrap()}).to_string();
    let requests: Vec<Bytes> = as_text(bodies).into_iter().map(|body| request(body).into()).collect();
    let heads: Vec<_> = requests.iter().map(|body| Some(signed("SendMessage", body))).collect();
    let (heads, mut workers) = (std::sync::Arc::new(std::sync::Mutex::new(heads)), Vec::new());
    for work in vec![Work::new(requests); clients] {
        let (mut connection, heads, mut latencies) =
            (Connection::to(&rig.gateway.address).await, heads.clone(), Vec::new());
        workers.push(Box::pin(async move {
            for (number, body) in work {
                let (began, head) = (Instant::now(), heads.lock().unwrap()[number].take().unwrap());
                connection.send(head, body, 200).await;
                latencies.push(began.elapsed());
            }
            latencies
        }) as Worker);
    }
    workers
}

async fn call(connection: &mut Connection, action: &str, request: serde_json::Value) -> Bytes {
    let body = Bytes::from(request.to_string());
    connection.send(signed(action, &body), body, 200).await
}

async fn receive_and_delete(connection: &mut Connection, max: usize) -> usize {
    let request = json!({"QueueUrl": URL, "MaxNumberOfMessages": max, "WaitTimeSeconds": 10, "VisibilityTimeout": 600});
    let answer = call(connection, "ReceiveMessage", request).await;
    let Received { messages } = serde_json::from_slice(&answer).unwrap();
    assert!(messages.iter().all(|message| message.body.len() == 1024));
    let entry = |(id, it): (usize, &Message)| json!({"Id": id.to_string(), "ReceiptHandle": it.receipt_handle});
    let entries: Vec<_> = messages.iter().enumerate().map(entry).collect();
    call(connection, "DeleteMessageBatch", json!({"QueueUrl": URL, "Entries": entries})).await;
    messages.len()
}

async fn pull_and_ack(connection: &mut Connection, max: usize) -> usize {
    let receipts = consuming::pull(connection, QUEUE, max, Vec::new()).await;
    consuming::ack(connection, QUEUE, &receipts).await;
    receipts.len()
}

/// One request takes ten messages, and another settles them.
pub async fn in_tens(rig: &Rig<'_>, clients: usize, count: usize, is_sqs: bool) -> Vec<Worker> {
    let mut workers = Vec::new();
    for left in vec![Left::new(count); clients] {
        let mut connection = Connection::to(&rig.gateway.address).await;
        workers.push(Box::pin(async move {
            let mut claimed = left.claim(10);
            while claimed > 0 {
                claimed -= match is_sqs {
                    true => receive_and_delete(&mut connection, claimed).await,
                    false => pull_and_ack(&mut connection, claimed).await,
                };
                claimed += left.claim(10 - claimed);
            }
            Vec::new()
        }) as Worker);
    }
    workers
}
