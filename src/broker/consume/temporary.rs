//! A queue that lasts while this gateway consumes from it.
//!
//! It is auto-delete, and not exclusive. An exclusive queue outlives a node that is lost, and no other connection could
//! then take its bindings away.

use std::{mem, sync::Arc, time::Duration};

use futures_util::{FutureExt, StreamExt, TryStreamExt};
use lapin::options::QueueDeclareOptions;
use tokio::{runtime::Handle, time::sleep};

use crate::{
    broker::{
        Broker, Consumer, ConsumerChannel, Delivery,
        wire::{error::call, fields},
    },
    error::{Code, Result},
    message::{Headers, QueueName, Value},
    topology::Binding,
};

/// Auto-delete needs a consumer to leave. This covers a crash before the first came, and a restart of the broker.
const EXPIRY: Duration = Duration::from_secs(60);
const PREFETCH: u16 = 64;
const UNBIND_EVERY: Duration = Duration::from_millis(250);

pub struct TemporaryQueue {
    name: QueueName,
    channel: ConsumerChannel,
    consumer: Consumer,
}

/// The binding of a temporary queue. Dropping it removes both, as soon as the broker can be reached. A queue on a lost node
/// would otherwise stay bound, and make the broker nack every publish that is routed to it.
pub struct TemporaryBinding {
    broker: Arc<Broker>,
    binding: Binding,
}

/// No policy may make it refuse a message, or send one to somebody's dead-letter exchange.
fn arguments(dead_letters: &QueueName) -> Headers {
    let text = |text: &str| Value::Text(text.into());
    Headers::from([
        ("x-queue-type".into(), text("classic")),
        ("x-overflow".into(), text("drop-head")),
        ("x-dead-letter-exchange".into(), text("")),
        ("x-dead-letter-routing-key".into(), text(dead_letters)),
        ("x-expires".into(), Value::Int(EXPIRY.as_millis() as i64)),
    ])
}

impl TemporaryQueue {
    /// What the broker drops from it goes to `dead_letters`, which need not exist.
    pub async fn open(broker: &Broker, name: QueueName, dead_letters: QueueName) -> Result<Self> {
        let channel = broker.internal_channel(&name).await?;
        // RabbitMQ 4.3 refuses a queue that is neither durable nor exclusive.
        let options = QueueDeclareOptions { durable: true, auto_delete: true, ..Default::default() };
        let queue = (*name).into();
        let declare = broker.manager.on_channel(false, |channel| async move {
            call(channel.queue_declare(queue, options, fields::table(&arguments(&dead_letters)))).await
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

    pub async fn ack(&mut self, deliveries: &[Delivery]) -> Result<()> {
        self.channel.send_acks(&deliveries.iter().map(Delivery::tag).collect::<Vec<_>>()).await
    }

    /// How many messages wait in the broker.
    pub async fn backlog(&mut self) -> Result<usize> {
        self.channel.count().await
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

impl TemporaryBinding {
    pub async fn new(broker: Arc<Broker>, binding: Binding) -> Result<Self> {
        let made = Self { broker, binding };
        made.renew().await.map(|()| made)
    }

    /// Binds again, because AMQP cannot tell whether an operator has removed the binding.
    pub async fn renew(&self) -> Result<()> {
        self.broker.manager.bind(&self.binding).await
    }
}

impl Drop for TemporaryBinding {
    fn drop(&mut self) {
        let (broker, binding) = (self.broker.clone(), self.binding.clone());
        let closed = broker.closed.clone();
        let remove = async move {
            while broker.manager.unbind_unchecked(&binding).await.is_err_and(|it| it.code == Code::BrokerUnavailable) {
                sleep(UNBIND_EVERY).await;
            }
            if let Some(queue) = binding.queue() {
                let _ = broker.delete_temporary(queue).await;
            }
        };
        if let Ok(runtime) = Handle::try_current() {
            runtime.spawn(closed.run_until_cancelled_owned(remove));
        }
    }
}

impl Broker {
    /// Deletes a temporary queue that the broker may still take to be in use.
    pub async fn delete_temporary(&self, name: &QueueName) -> Result<()> {
        self.manager.delete_uncounted(name).await
    }
}
