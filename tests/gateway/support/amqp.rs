//! A plain AMQP client, to see what really is in the broker.

use futures_util::{StreamExt, stream};
use lapin::{
    BasicProperties, Channel, Connection, ConnectionProperties, ExchangeKind,
    message::Delivery,
    options::*,
    types::{AMQPValue, FieldTable},
};

use super::{Node, PATIENCE, eventually};

pub struct Amqp {
    pub channel: Channel,
    connection: Connection,
}

pub fn table(fields: &[(&str, AMQPValue)]) -> FieldTable {
    let mut table = FieldTable::default();
    for (name, value) in fields {
        table.insert((*name).into(), value.clone());
    }
    table
}

pub fn body(delivery: &Delivery) -> String {
    String::from_utf8(delivery.data.clone()).unwrap()
}

pub fn gateway_id(delivery: &Delivery) -> String {
    delivery.properties.headers().as_ref().unwrap().inner()["consign-id"].as_long_string().unwrap().to_string()
}

impl Amqp {
    pub async fn shared() -> Self {
        Self::to(&Node::shared().url()).await
    }

    pub async fn to(url: &str) -> Self {
        let connection = Connection::connect(url, ConnectionProperties::default()).await.unwrap();
        let channel = connection.create_channel().await.unwrap();
        channel.confirm_select(ConfirmSelectOptions::default()).await.unwrap();
        Self { channel, connection }
    }

    pub async fn declare(&self, queue: &str, kind: &str, arguments: &[(&str, AMQPValue)]) {
        let mut arguments = table(arguments);
        arguments.insert("x-queue-type".into(), AMQPValue::LongString(kind.into()));
        let options = QueueDeclareOptions { durable: true, ..Default::default() };
        self.channel.queue_declare(queue.into(), options, arguments).await.unwrap();
    }

    pub async fn delete(&self, queue: &str) {
        self.channel.queue_delete(queue.into(), QueueDeleteOptions::default()).await.unwrap();
    }

    pub async fn declare_exchange(&self, exchange: &str, internal: bool) {
        let options = ExchangeDeclareOptions { durable: true, internal, ..Default::default() };
        self.channel.exchange_declare(exchange.into(), ExchangeKind::Direct, options, table(&[])).await.unwrap();
    }

    pub async fn bind(&self, exchange: &str, queue: &str, key: &str) {
        self.channel
            .queue_bind(queue.into(), exchange.into(), key.into(), Default::default(), table(&[]))
            .await
            .unwrap();
    }

    pub async fn publish(&self, queue: &str, body: &[u8], properties: BasicProperties) {
        let confirm = self.channel.basic_publish("".into(), queue.into(), Default::default(), body, properties);
        assert!(confirm.await.unwrap().await.unwrap().is_ack());
    }

    /// Ready messages, and consumers.
    pub async fn inspect(&self, queue: &str) -> (usize, usize) {
        let options = QueueDeclareOptions { passive: true, ..Default::default() };
        let queue = self.channel.queue_declare(queue.into(), options, table(&[])).await.unwrap();
        (queue.message_count() as usize, queue.consumer_count() as usize)
    }

    pub async fn has_queue(&self, queue: &str) -> bool {
        let options = QueueDeclareOptions { passive: true, ..Default::default() };
        let channel = self.connection.create_channel().await.unwrap();
        let exists = channel.queue_declare(queue.into(), options, table(&[])).await.is_ok();
        let _ = channel.close(200, "done".into()).await;
        exists
    }

    pub async fn count(&self, queue: &str) -> usize {
        self.inspect(queue).await.0
    }

    pub async fn counts(&self, queue: &str, count: usize) {
        eventually(&format!("{queue} has {count} ready"), async || self.count(queue).await == count).await;
    }

    /// Waits until no lease has a waiting copy.
    pub async fn has_no_copies(&self) {
        let waits = || (0..10).map(|level| async move { self.count(&format!("consign.wait.{level}")).await });
        eventually("nothing waits", async || stream::iter(waits()).then(|count| count).all(async |it| it == 0).await)
            .await;
    }

    /// Waits until a long poll has reached the broker.
    pub async fn watched(&self, queue: &str) {
        self.has_consumers(queue, 1).await;
    }

    /// On 4.2 this includes cancelled consumers that still have leases.
    pub async fn has_consumers(&self, queue: &str, count: usize) {
        eventually(&format!("{queue} has {count} consumers"), async || self.inspect(queue).await.1 >= count).await;
    }

    pub async fn has_no_consumers(&self, queue: &str) {
        eventually(&format!("{queue} has no consumer"), async || self.inspect(queue).await.1 == 0).await;
    }

    /// Consumes until `enough` says so. Whatever it takes stays out of the queue.
    pub async fn take_until(&self, queue: &str, mut enough: impl FnMut(&Delivery) -> bool) -> Vec<Delivery> {
        let channel = self.connection.create_channel().await.unwrap();
        channel.basic_qos(1000, BasicQosOptions::default()).await.unwrap();
        let mut consumer =
            channel.basic_consume(queue.into(), "".into(), Default::default(), table(&[])).await.unwrap();
        let mut taken: Vec<Delivery> = Vec::new();
        while taken.last().is_none_or(|last| !enough(last)) {
            let next = tokio::time::timeout(PATIENCE, consumer.next()).await;
            let delivery = next.unwrap_or_else(|_| panic!("only {} messages came", taken.len())).unwrap().unwrap();
            delivery.ack(BasicAckOptions::default()).await.unwrap();
            taken.push(delivery);
        }
        channel.basic_cancel(consumer.tag(), BasicCancelOptions::default()).await.unwrap();
        channel.close(200, "done".into()).await.unwrap();
        taken
    }

    pub async fn take(&self, queue: &str, mut count: usize) -> Vec<Delivery> {
        self.take_until(queue, |_| {
            count -= 1;
            count == 0
        })
        .await
    }

    /// Everything that is ready now.
    pub async fn take_all(&self, queue: &str) -> Vec<Delivery> {
        match self.count(queue).await {
            0 => Vec::new(),
            count => self.take(queue, count).await,
        }
    }
}
