//! Replicas with different protocol numbers do not run together.

use std::{convert::Infallible, time::Duration};

use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use http_body_util::Full;
use hyper::{Request, Response, server::conn::http2, service::service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo};
use ring::hmac;
use serde::{Deserialize, Serialize};
use tokio::net::TcpListener;

use crate::support::*;

const SECRET: &str = "a-secret-of-the-cluster";

#[derive(Deserialize)]
struct Hello {
    nonce: u64,
}

#[derive(Serialize)]
enum Signed {
    Greeting([u8; 32], u64, &'static str, u64),
}

/// A replica named `other` that only answers hellos. `fields` go into its replies.
async fn other_replica(fields: Value, secret: &'static str) -> Setup {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap().to_string();
    let answer = move |request: Request<_>| {
        let hello = BASE64_STANDARD.decode(&request.headers()["consign-peer"]).unwrap();
        let Hello { nonce } = rmp_serde::from_slice(&hello).unwrap();
        let signed = rmp_serde::to_vec_named(&Signed::Greeting([0; 32], nonce, "other", 7)).unwrap();
        let proof = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, secret.as_bytes()), &signed);
        let mut reply = json!({"node": "other", "boot": 7, "version": "9", "draining": false, "calm": Duration::ZERO,
            "knows_caller": true, "proof": proof.as_ref()});
        reply.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
        let body = Full::new(Bytes::from(rmp_serde::to_vec_named(&reply).unwrap()));
        async { Ok::<_, Infallible>(Response::new(body)) }
    };
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            let server = http2::Builder::new(TokioExecutor::new());
            tokio::spawn(server.serve_connection(TokioIo::new(stream), service_fn(answer.clone())));
        }
    });
    Setup::new().set("cluster.peers", &address).set("cluster.secret", SECRET).set("cluster.node", "this")
}

#[tokio::test]
async fn a_gateway_that_meets_an_earlier_replica_with_another_number_stops_and_says_what_to_do() {
    for (fields, number) in [(json!({"protocol": 99, "uptime": Duration::from_secs(3600)}), 99), (json!({}), 0)] {
        let mut gateway = other_replica(fields, SECRET).await.spawn();
        assert_eq!(gateway.exited().await.code(), Some(1));
        let log = gateway.log();
        assert!(log.contains(&format!("has protocol number {number}")) && log.contains("stop every gateway"), "{log}");
    }
}

#[tokio::test]
async fn neither_a_later_replica_nor_a_stranger_stops_one_that_serves() {
    for (uptime, secret, problem) in [(0, SECRET, "protocol number 99"), (3600, "another", "cluster.secret")] {
        let fields = json!({"protocol": 99, "uptime": Duration::from_secs(uptime)});
        let mut gateway = other_replica(fields, secret).await.start().await;
        let peer = gateway.get("/v1/status").await.expect(200)["peers"][0].take();
        assert!(peer["state"] == "unreachable" && text(&peer["problem"]).contains(problem), "{peer}");
        gateway.stop().await;
    }
}
