//! A queue that lasts while this gateway consumes from it.
//!
//! It is auto-delete, and not exclusive. An exclusive queue outlives a node that is lost, and no other connection could
//! then take its bindings away.

use std::{mem, time::Duration};

use futures_util::{FutureExt, StreamExt, TryStreamExt};
use lapin::options::QueueDeclareOptions;

use crate::{
    broker::{
        Broker, Consumer, ConsumerChannel, Delivery,
        wire::{error::call, fields},
    },
    error::{Code, Result},
    message::{Headers, QueueName, Value},
};

/// Auto-delete needs a consumer to leave. This covers a crash before the first came, and a restart of the broker.
const EXPIRY: Duration = Duration::from_secs(60);
const PREFETCH: u16 = 64;

pub struct TemporaryQueue {
    name: QueueName,
    channel: ConsumerChannel,
    consumer: Consumer,
}

/// No policy may make it refuse a message, or send one to somebody's dead-letter exchange.
fn arguments() -> Headers {
    let text = |text: &str| Value::Text(text.into());
    Headers::from([
        ("x-queue-type".into(), text("classic")),
        ("x-overflow".into(), text("drop-head")),
        ("x-dead-letter-exchange".into(), text("")),
        ("x-dead-letter-routing-key".into(), text(&QueueName::probe())),
        ("x-expires".into(), Value::Int(EXPIRY.as_millis() as i64)),
    ])
}

impl TemporaryQueue {
    pub async fn open(broker: &Broker, name: QueueName) -> Result<Self> {
        let channel = broker.internal_channel(&name).await?;
        // RabbitMQ 4.3 refuses a queue that is neither durable nor exclusive.
        let options = QueueDeclareOptions { durable: true, auto_delete: true, ..Default::default() };
        let queue = (*name).into();
        let declare = broker.manager.on_channel(false, |channel| async move {
            call(channel.queue_declare(queue, options, fields::table(&arguments()))).await
        });
        declare.await.map_err(|error| broker.manager.explain(&error))?;
        let consumer = channel.consume(1, PREFETCH).await?;
        Ok(Self { name, channel, consumer })
    }

    /// Waits for at least one delivery. Safe to cancel.
    pub async fn next(&mut self) -> Result<Vec<Delivery>> {
        let deleted = || Code::QueueNotFound.with("the gateway's own queue was deleted");
        let mut deliveries = vec![self.consumer.next().await.ok_or_else(deleted)??];
        // An error here shows again in the ack.
        while let Some(Some(Ok(delivery))) = self.consumer.next().now_or_never() {
            deliveries.push(delivery);
        }
        Ok(deliveries)
    }

    pub async fn ack(&self, deliveries: &[Delivery]) -> Result<()> {
        self.channel.send_acks(&deliveries.iter().map(Delivery::tag).collect::<Vec<_>>()).await
    }

    /// Moves to the link's current connection if its own is retired. Returns what the old one had still been sent.
    pub async fn follow_link(&mut self, broker: &Broker) -> Result<Vec<Delivery>> {
        if !self.channel.is_retired() {
            return Ok(Vec::new());
        }
        let channel = broker.internal_channel(&self.name).await?;
        let consumer = channel.consume(1, PREFETCH).await?;
        let mut former = mem::replace(self, Self { name: self.name.clone(), channel, consumer });
        former.consumer.cancel();
        let rest: Vec<Delivery> = (&mut former.consumer).try_collect().await?;
        former.ack(&rest).await.map(|()| rest)
    }
}

impl Broker {
    /// Deletes a temporary queue that the broker may still take to be in use.
    pub async fn delete_temporary(&self, name: &QueueName) -> Result<()> {
        self.manager.delete_uncounted(name).await
    }
}
