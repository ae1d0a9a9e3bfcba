//! Publishing through the gateway beside publishing directly, in one run against one private broker.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Instant,
};

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http_body_util::{BodyExt, Full};
use hyper::{Request, client::conn::http1};
use hyper_util::rt::TokioIo;
use lapin::{BasicProperties, Channel, options::BasicPublishOptions};
use tokio::{net::TcpStream, task::JoinSet};

use crate::{
    peak_memory, start,
    support::{Amqp, Gateway, Node, noise},
};

const QUEUE: &str = "bench";
const CLIENTS: usize = 256;
const MESSAGES: usize = 60_000;
const ROUNDS: usize = 5;

#[derive(Clone, Copy)]
enum Contender {
    Limit,
    Direct,
    Http,
}

/// Hands out the messages of one round, each with its own incompressible 1 KiB body.
struct Work {
    bodies: Vec<Bytes>,
    next: AtomicUsize,
}

impl Work {
    fn take(&self) -> Option<Bytes> {
        self.bodies.get(self.next.fetch_add(1, Ordering::Relaxed)).cloned()
    }
}

async fn publish(channel: &Channel, body: Bytes) {
    let options = BasicPublishOptions { mandatory: true, immediate: false };
    let properties = BasicProperties::default().with_delivery_mode(2);
    let confirm = channel.basic_publish("".into(), QUEUE.into(), options, &body, properties).await.unwrap();
    assert!(confirm.await.unwrap().is_ack());
}

impl Contender {
    fn name(self) -> &'static str {
        match self {
            Self::Limit => "The limit: lapin, one channel, 256 in flight",
            Self::Direct => "256 AMQP connections, each awaiting its confirm",
            Self::Http => "256 HTTP clients through Consign, one message a request",
        }
    }

    /// Messages a second. Connecting is not timed.
    async fn run(self, node: &Node, gateway: &Gateway, work: Arc<Work>) -> f64 {
        let mut clients = Vec::new();
        for _ in 0..if matches!(self, Self::Limit) { 1 } else { CLIENTS } {
            clients.push(self.connect(node, gateway, work.clone()).await);
        }
        let began = Instant::now();
        clients.into_iter().collect::<JoinSet<()>>().join_all().await;
        MESSAGES as f64 / began.elapsed().as_secs_f64()
    }

    async fn connect(
        self,
        node: &Node,
        gateway: &Gateway,
        work: Arc<Work>,
    ) -> futures_util::future::BoxFuture<'static, ()> {
        let bodies = stream::iter(std::iter::from_fn(move || work.take()));
        if let Self::Limit | Self::Direct = self {
            let (amqp, in_flight) = (Amqp::to(&node.url()).await, if let Self::Limit = self { CLIENTS } else { 1 });
            return Box::pin(async move {
                bodies.for_each_concurrent(in_flight, |body| publish(&amqp.channel, body)).await
            });
        }
        let socket = TcpStream::connect(&gateway.address).await.unwrap();
        socket.set_nodelay(true).unwrap();
        let (mut client, connection) = http1::handshake(TokioIo::new(socket)).await.unwrap();
        let requests = async move {
            let mut bodies = bodies;
            while let Some(body) = bodies.next().await {
                let request =
                    Request::post("/v1/queues/bench/messages").header("host", "localhost").body(Full::new(body));
                client.ready().await.unwrap();
                let response = client.send_request(request.unwrap()).await.unwrap();
                assert_eq!(response.status(), 201);
                response.into_body().collect().await.unwrap();
            }
        };
        Box::pin(async move { tokio::join!(requests, connection).1.unwrap() })
    }
}

pub async fn run(node: &Node) {
    let gateway = start(&node.url(), QUEUE).await;
    let amqp = Amqp::to(&node.url()).await;
    let bodies: Vec<Bytes> = (0..MESSAGES as u64).map(|seed| noise(seed, 1024).into()).collect();

    let mut results = [Contender::Limit, Contender::Direct, Contender::Http].map(|contender| (contender, Vec::new()));
    for round in 1..=ROUNDS {
        for (contender, rates) in &mut results {
            let work = Arc::new(Work { bodies: bodies.clone(), next: AtomicUsize::new(0) });
            let rate = contender.run(node, &gateway, work).await;
            assert_eq!(amqp.count(QUEUE).await, MESSAGES, "the queue does not hold what was confirmed");
            amqp.channel.queue_purge(QUEUE.into(), Default::default()).await.unwrap();
            eprintln!("round {round}: {rate:6.0}/s  {}", contender.name());
            rates.push(rate);
        }
    }

    results.iter_mut().for_each(|(_, rates)| rates.sort_by(f64::total_cmp));
    let limit = results[0].1[ROUNDS / 2];
    println!("\n{MESSAGES} messages of 1 KiB to one quorum queue, median of {ROUNDS} rounds");
    println!("\n| Path | Messages/s | Range | Of the limit |\n| --- | --- | --- | --- |");
    for (contender, rates) in &results {
        let (median, least, most) = (rates[ROUNDS / 2], rates[0], rates[ROUNDS - 1]);
        println!("| {} | {median:.0} | {least:.0}–{most:.0} | {:.2} |", contender.name(), median / limit);
    }
    println!("\nPeak memory: {}", peak_memory(&gateway));
}
