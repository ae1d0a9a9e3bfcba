//! Each way to publish, as workers that are connected and ready to start.

use std::{sync::Arc, time::Instant};

use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use futures_util::{FutureExt, StreamExt, stream};
use hyper::{Request, http::request::Builder};
use lapin::{BasicProperties, Channel, options::BasicPublishOptions};
use tokio::sync::{Semaphore, mpsc};

use crate::{
    client::{Connection, Work, authorized, post},
    rig::{QUEUE, Rig, Worker},
    support::{Amqp, json, pb},
};

pub async fn confirmed(channel: &Channel, body: Bytes) {
    let options = BasicPublishOptions { mandatory: true, immediate: false };
    let properties = BasicProperties::default().with_delivery_mode(2);
    let confirm = channel.basic_publish("".into(), QUEUE.into(), options, &body, properties).await.unwrap();
    assert!(confirm.await.unwrap().is_ack());
}

pub async fn pipelined(rig: &Rig<'_>, in_flight: usize, bodies: Vec<Bytes>) -> Vec<Worker> {
    let amqp = Amqp::to(&rig.broker.node.url()).await;
    let worker = async move {
        stream::iter(bodies).for_each_concurrent(in_flight, |body| confirmed(&amqp.channel, body)).await;
        Vec::new()
    };
    vec![worker.boxed()]
}

pub async fn direct(rig: &Rig<'_>, clients: usize, bodies: Vec<Bytes>) -> Vec<Worker> {
    let (work, mut workers) = (Work::new(bodies), Vec::new());
    for work in vec![work; clients] {
        let (amqp, mut latencies) = (Amqp::to(&rig.broker.node.url()).await, Vec::new());
        workers.push(Box::pin(async move {
            for (_, body) in work {
                let began = Instant::now();
                confirmed(&amqp.channel, body).await;
                latencies.push(began.elapsed());
            }
            latencies
        }) as Worker);
    }
    workers
}

/// `head` begins the request with that number.
pub async fn requests(
    (address, status): (&str, u16),
    clients: usize,
    bodies: Vec<Bytes>,
    head: impl Fn(usize) -> Builder + Copy + Send + 'static,
) -> Vec<Worker> {
    let (work, mut workers) = (Work::new(bodies), Vec::new());
    for work in vec![work; clients] {
        let (mut connection, mut latencies) = (Connection::to(address).await, Vec::new());
        workers.push(Box::pin(async move {
            for (number, body) in work {
                let began = Instant::now();
                connection.send(head(number), body, status).await;
                latencies.push(began.elapsed());
            }
            latencies
        }) as Worker);
    }
    workers
}

pub async fn plain(address: &str, clients: usize, bodies: Vec<Bytes>) -> Vec<Worker> {
    requests((address, 201), clients, bodies, |_| post("/v1/queues/bench/messages")).await
}

pub async fn http(rig: &Rig<'_>, clients: usize, bodies: Vec<Bytes>) -> Vec<Worker> {
    plain(&rig.gateway.address, clients, bodies).await
}

pub async fn keyed(rig: &Rig<'_>, clients: usize, bodies: Vec<Bytes>) -> Vec<Worker> {
    let head = |_| post("/v1/queues/bench/messages").header("idempotency-key", format!("{:x}", rand::random::<u128>()));
    requests((&rig.gateway.address, 201), clients, bodies, head).await
}

pub async fn batches(rig: &Rig<'_>, clients: usize, bodies: Vec<Bytes>) -> Vec<Worker> {
    let message = |body| json!({"queue": QUEUE, "body": BASE64_STANDARD.encode(body), "body_encoding": "base64"});
    let batch = |bodies: &[Bytes]| {
        let messages = bodies.iter().cloned().map(message).collect::<Vec<_>>();
        json!({"messages": messages}).to_string().into()
    };
    requests((&rig.gateway.address, 201), clients, bodies.chunks(100).map(batch).collect(), |_| post("/v1/publish"))
        .await
}

pub async fn management(rig: &Rig<'_>, clients: usize, bodies: Vec<Bytes>) -> Vec<Worker> {
    let request = |body| {
        let (properties, payload) = (json!({"delivery_mode": 2}), BASE64_STANDARD.encode(body));
        json!({"routing_key": QUEUE, "properties": properties, "payload": payload, "payload_encoding": "base64"})
    };
    let head = |_| {
        let guest = format!("Basic {}", BASE64_STANDARD.encode("guest:guest"));
        Request::post("/api/exchanges/%2f/amq.default/publish")
            .header("host", "localhost")
            .header("authorization", guest)
    };
    let bodies = bodies.into_iter().map(|body| request(body).to_string().into()).collect();
    requests((&rig.broker.management, 200), clients, bodies, head).await
}

/// `places` limits how many are in flight. Each outcome gives one back, if `refill`.
pub async fn streamed(
    rig: &Rig<'_>,
    (places, refill): (Arc<Semaphore>, bool),
    queue: &'static str,
    bodies: impl ExactSizeIterator<Item = Bytes> + Send + 'static,
) -> Vec<Worker> {
    let (mut client, count, taken) = (rig.gateway.publisher().await, bodies.len(), places.clone());
    let request = move |body| {
        let message = Some(pb::Message { queue: queue.into(), body, ..Default::default() });
        taken.clone().acquire_owned().map(|place| {
            place.unwrap().forget();
            pb::PublishStreamRequest { message, ..Default::default() }
        })
    };
    let (sender, mut receiver) = mpsc::channel(1000);
    let feeder = async move {
        for body in bodies {
            sender.send(request(body).await).await.unwrap();
        }
        Vec::new()
    };
    let requests = stream::poll_fn(move |context| receiver.poll_recv(context));
    let worker = async move {
        let mut outcomes = client.publish_stream(authorized(requests)).await.unwrap().into_inner();
        for _ in 0..count {
            let outcome = outcomes.message().await.unwrap().unwrap();
            assert_eq!(outcome.state, "confirmed", "{outcome:?}");
            places.add_permits(refill.into());
        }
        Vec::new()
    };
    vec![feeder.boxed(), worker.boxed()]
}
