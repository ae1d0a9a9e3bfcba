//! Each way to consume, as workers that are connected and ready to start. All of them ack every message.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering},
};

use base64::{Engine, prelude::BASE64_STANDARD};
use futures_util::{FutureExt, StreamExt};
use serde::Deserialize;

use crate::{
    client::{Connection, authorized, post},
    rig::{QUEUE, Rig, Worker},
    support::{Amqp, json, pb},
};

#[derive(Deserialize)]
struct Pulled<'a> {
    #[serde(borrow)]
    messages: Vec<Leased<'a>>,
}

#[derive(Deserialize)]
struct Leased<'a> {
    receipt: String,
    body: &'a str,
}

/// What is left to consume. A worker claims messages before it asks for them, so none waits on an empty queue.
#[derive(Clone)]
pub struct Left(Arc<AtomicUsize>);

impl Left {
    pub fn new(count: usize) -> Self {
        Self(Arc::new(count.into()))
    }

    pub fn claim(&self, most: usize) -> usize {
        self.0.update(Ordering::Relaxed, Ordering::Relaxed, |left| left.saturating_sub(most)).min(most)
    }
}

pub async fn direct(rig: &Rig<'_>, prefetch: u16, count: usize) -> Vec<Worker> {
    let amqp = Amqp::to(&rig.broker.node.url()).await;
    amqp.channel.basic_qos(prefetch, Default::default()).await.unwrap();
    let worker = async move {
        let consume = amqp.channel.basic_consume(QUEUE.into(), "".into(), Default::default(), Default::default());
        let mut consumer = consume.await.unwrap();
        let acks = (&mut consumer).take(count);
        acks.for_each_concurrent(None, async |it| assert!(it.unwrap().ack(Default::default()).await.unwrap())).await;
        amqp.channel.basic_cancel(consumer.tag(), Default::default()).await.unwrap();
        Vec::new()
    };
    vec![worker.boxed()]
}

pub async fn gets(rig: &Rig<'_>, clients: usize, count: usize) -> (Vec<Worker>, Vec<Arc<Amqp>>) {
    let (left, mut workers, mut connections) = (Left::new(count), Vec::new(), Vec::new());
    for left in vec![left; clients] {
        let amqp = Arc::new(Amqp::to(&rig.broker.node.url()).await);
        connections.push(amqp.clone());
        workers.push(Box::pin(async move {
            while left.claim(1) > 0 {
                let got = amqp.channel.basic_get(QUEUE.into(), Default::default()).await.unwrap();
                got.unwrap().ack(Default::default()).await.unwrap();
            }
            Vec::new()
        }) as Worker);
    }
    (workers, connections)
}

/// Acks `receipts`, and returns those of up to `max` further messages.
pub async fn pull(connection: &mut Connection, queue: &str, max: usize, receipts: Vec<String>) -> Vec<String> {
    let request = json!({"max": max, "wait": "10s", "visibility": "10m", "ack": receipts}).to_string();
    let answer = connection.send(post(&format!("/v1/queues/{queue}/pull")), request.into(), 200).await;
    let Pulled { messages } = serde_json::from_slice(&answer).unwrap();
    assert!(!messages.is_empty(), "the queue is short of messages");
    // A body that is text comes as it is.
    let is_whole = |body: &str| body.len() == 1024 || BASE64_STANDARD.decode(body).unwrap().len() == 1024;
    assert!(messages.iter().all(|message| is_whole(message.body)));
    messages.into_iter().map(|message| message.receipt).collect()
}

pub async fn ack(connection: &mut Connection, queue: &str, receipts: &[String]) {
    let request = json!({"receipts": receipts}).to_string();
    connection.send(post(&format!("/v1/queues/{queue}/ack")), request.into(), 200).await;
}

/// Each pull carries the acks of the one before.
pub async fn pulls(rig: &Rig<'_>, queue: &'static str, clients: usize, max: usize, count: usize) -> Vec<Worker> {
    let (left, mut workers) = (Left::new(count), Vec::new());
    for left in vec![left; clients] {
        let (mut connection, mut receipts) = (Connection::to(&rig.gateway.address).await, Vec::new());
        workers.push(Box::pin(async move {
            let mut claimed = left.claim(max);
            while claimed > 0 {
                receipts = pull(&mut connection, queue, claimed, receipts).await;
                claimed -= receipts.len();
                claimed += left.claim(max - claimed);
            }
            if !receipts.is_empty() {
                ack(&mut connection, queue, &receipts).await;
            }
            Vec::new()
        }) as Worker);
    }
    workers
}

/// `acked` hears how many messages each ack settled.
pub async fn subscription(
    rig: &Rig<'_>,
    queue: &'static str,
    (max_outstanding, mut count): (u32, usize),
    acked: impl Fn(usize) + Send + Sync + 'static,
) -> Vec<Worker> {
    let mut client = rig.gateway.consumer().await;
    let worker = async move {
        let request = pb::SubscribeRequest { queue: queue.into(), max_outstanding, ..Default::default() };
        let mut batches = client.subscribe(authorized(request)).await.unwrap().into_inner();
        let (mut acks, acked) = (tokio::task::JoinSet::new(), Arc::new(acked));
        while count > 0 {
            let messages = batches.message().await.unwrap().unwrap().messages;
            let receipts: Vec<_> = messages.into_iter().map(|message| message.receipt).collect();
            if receipts.is_empty() {
                continue;
            }
            count -= receipts.len();
            let (mut client, acked) = (client.clone(), acked.clone());
            acks.spawn(async move {
                let request = pb::AckRequest { queue: queue.into(), receipts, ..Default::default() };
                acked(client.ack(authorized(request)).await.unwrap().into_inner().results.len());
            });
            std::iter::from_fn(|| acks.try_join_next()).for_each(Result::unwrap);
        }
        acks.join_all().await;
        Vec::new()
    };
    vec![worker.boxed()]
}
