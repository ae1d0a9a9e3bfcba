//! A queue that stores something for all gateways, such as the catalog, and its lock.
//!
//! AMQP cannot read a message without taking it, and a requeue counts towards any delivery limit that a policy sets. So
//! the holder of the lock takes every message, publishes what replaces them, and only then acks them.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt};
use tokio::time::{Instant, sleep, timeout};

use crate::{
    broker::{Broker, Consumer, ConsumerChannel, ConsumerId, Delivery, LinkState, Lock, Outcome, Outgoing, if_present},
    error::{Code, Error, Result},
    message::QueueName,
};

const LOCK_WAIT: Duration = Duration::from_secs(20);
/// How long the last holder of the lock may take to let go of its messages.
const HANDOVER_WAIT: Duration = Duration::from_secs(2);
const DELIVERY_WAIT: Duration = Duration::from_secs(5);
const CONFIRM_WAIT: Duration = Duration::from_secs(10);
const MAX_MESSAGES: usize = 1000;

pub struct QueueStore {
    broker: Arc<Broker>,
    queue: QueueName,
    lock: QueueName,
    /// What it stores, for errors.
    subject: &'static str,
    /// It stays open between uses, because acks that are sent just before a close can be lost.
    channel: Option<ConsumerChannel>,
    last_consumer: ConsumerId,
    /// The consumers that hold nothing and do not leave. The broker goes on counting those of a node that has died.
    stale_consumers: usize,
    /// The largest message that the broker is known to take.
    accepted_bytes: usize,
}

/// The queue's messages. Dropping this closes their channel, which puts them back.
pub struct Taken {
    channel: ConsumerChannel,
    /// It stays live, because a broker node that dies can strand the deliveries of a cancelled consumer.
    consumer: Consumer,
    pub messages: Vec<Delivery>,
    /// False if the queue has more than are taken at once.
    pub is_all: bool,
}

impl QueueStore {
    pub fn catalog(broker: Arc<Broker>) -> Self {
        Self::new(broker, QueueName::catalog(), QueueName::catalog_lock(), "the catalog")
    }

    pub fn cancellations(broker: Arc<Broker>) -> Self {
        Self::new(broker, QueueName::cancellations(), QueueName::cancellations_lock(), "the list of cancellations")
    }

    fn new(broker: Arc<Broker>, queue: QueueName, lock: QueueName, subject: &'static str) -> Self {
        Self { broker, queue, lock, subject, channel: None, last_consumer: 0, stale_consumers: 0, accepted_bytes: 0 }
    }

    fn too_large(&self) -> Error {
        let remedy = "delete what is not needed, or raise that";
        Code::TooLarge.with(format!("{} must fit in the broker's max_message_size; {remedy}", self.subject))
    }

    /// `None` if the broker is at its limit of queues, because the lock is a queue too. Deleting one must still work.
    /// Copies merge safely without the lock, but of two changes to one entry at once, only one is kept.
    pub async fn lock(&self) -> Result<Option<Lock>> {
        let give_up_at = Instant::now() + LOCK_WAIT;
        while Instant::now() < give_up_at {
            match self.broker.try_lock_store(&self.lock).await {
                Ok(None) => sleep(Duration::from_millis(rand::random_range(5..50))).await,
                Err(error) if error.code == Code::BrokerRefused => return Ok(None),
                taken => return taken,
            }
        }
        Err(Code::Overloaded.with(format!("other gateways are changing {}; try again shortly", self.subject)))
    }

    /// Call it with the lock. `None` if the queue is missing or empty.
    pub async fn take(&mut self) -> Result<Option<Taken>> {
        let give_up_at = Instant::now() + HANDOVER_WAIT;
        let ready = loop {
            match if_present(self.broker.manager().depth(&self.queue).await)? {
                Some(depth) if depth.consumers > self.stale_consumers && Instant::now() < give_up_at => {}
                Some(depth) if depth.ready > 0 => {
                    self.stale_consumers = depth.consumers;
                    break depth.ready.min(MAX_MESSAGES);
                }
                Some(depth) if depth.consumers > 0 && Instant::now() < give_up_at => {}
                // It is not lost, and this gateway's copy may be too old to stand in for it.
                Some(depth) if depth.consumers > 0 => {
                    return Err(
                        Code::Overloaded.with(format!("another consumer holds {}; try again shortly", &*self.queue))
                    );
                }
                _ => return Ok(None),
            }
            sleep(Duration::from_millis(2)).await;
        };
        let channel = match self.channel.take().filter(|channel| channel.is_open() && !channel.is_retired()) {
            Some(channel) => channel,
            None => self.broker.store_channel(&self.queue).await?,
        };
        self.last_consumer += 1;
        let mut consumer = channel.consume(self.last_consumer, ready as u16).await?;
        let messages = timeout(DELIVERY_WAIT, consumer.by_ref().take(ready).try_collect()).await;
        let stalled =
            || Code::BrokerUnavailable.with(format!("the broker does not deliver {}; try again shortly", self.subject));
        Ok(Some(Taken { messages: messages.map_err(|_| stalled())??, is_all: ready < MAX_MESSAGES, channel, consumer }))
    }

    /// Acks the messages if what replaces them is confirmed, and otherwise requeues them.
    pub async fn settle(
        &mut self,
        Taken { channel, mut consumer, messages, .. }: Taken,
        is_replaced: bool,
    ) -> Result<()> {
        consumer.cancel();
        let late: Vec<Delivery> = consumer.try_collect().await?;
        let [tags, late] = [messages, late].map(|messages| messages.iter().map(Delivery::tag).collect::<Vec<_>>());
        if is_replaced { channel.ack(&tags).await } else { channel.requeue(&tags).await }?;
        channel.requeue(&late).await?;
        self.channel = Some(channel);
        Ok(())
    }

    /// Fails unless the broker takes a message of `bytes`. It first tries twice that, so that few changes need to ask.
    pub async fn check_size(&mut self, bytes: usize) -> Result<()> {
        if bytes <= self.accepted_bytes {
            return Ok(());
        }
        for probed in [2 * bytes, bytes] {
            let accepts = async { Ok(self.broker.accepts_size(probed).await) };
            if self.broker.while_publishing(accepts).await? {
                self.accepted_bytes = probed;
                return Ok(());
            }
        }
        self.broker.check_publishing().await?;
        Err(self.too_large())
    }

    /// Publishes one message, and declares the queue if it is missing. After `outcome-unknown` it may yet arrive.
    pub async fn publish(&mut self, body: Bytes) -> Result<()> {
        let (message, mut link) = (Outgoing::for_store(self.queue.clone(), body), self.broker.publishing());
        let subject = self.subject;
        let send = async {
            match self.broker.send_copy(&message, false).await {
                Outcome::Unknown { suspect: true } => self.broker.send_copy(&message, true).await,
                outcome => outcome,
            }
        };
        let outcome = tokio::select! {
            biased;
            outcome = timeout(CONFIRM_WAIT, send) => outcome.ok(),
            _ = link.wait_for(|state| *state == LinkState::Blocked) => None,
        };
        match outcome {
            Some(Outcome::Confirmed) => Ok(()),
            Some(Outcome::Refused(error)) if error.code == Code::TooLarge => {
                self.accepted_bytes = 0;
                Err(self.too_large())
            }
            Some(Outcome::Refused(error)) => {
                Err(Code::BrokerRefused.with(format!("the broker refuses to store {subject}: {}", error.detail)))
            }
            Some(Outcome::NotSent) => {
                Err(Code::BrokerUnavailable.with(format!("the broker takes no publishes, so {subject} cannot change")))
            }
            _ => {
                Err(Code::OutcomeUnknown
                    .with(format!("the broker did not confirm the change to {subject}; send it again")))
            }
        }
    }
}
