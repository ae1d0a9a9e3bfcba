//! One queue's consuming channel. It takes only what is asked for: count, consume with that prefetch, cancel.
//!
//! Deliveries stay unacked after their consumer is cancelled, and go back to the queue when the channel closes.

use std::{sync::Arc, time::Duration};

use futures_util::{StreamExt, future::try_join_all};
use lapin::{
    Consumer,
    options::{
        BasicAckOptions, BasicCancelOptions, BasicConsumeOptions, BasicNackOptions, BasicQosOptions,
        QueueDeclareOptions,
    },
    types::FieldTable,
};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::{
    Delivery,
    connect::{ACCESS_REFUSED, CALL_TIMEOUT, Fault, INTERNAL_ERROR, NOT_FOUND, call},
    link::{Link, Pipe},
};
use crate::{
    error::{Code, Error, Result},
    message::QueueName,
};

/// After this long without a delivery, check whether another consumer took the messages that were counted.
const SILENCE: Duration = Duration::from_millis(100);
/// How long counted messages may fail to come, as they do when another is the queue's single active consumer.
const FILL_LIMIT: Duration = Duration::from_secs(2);
const ACK_SETTLING: Duration = Duration::from_millis(250);
const DELETION_CHECKS: usize = 20;
const RESOURCE_LOCKED: u16 = 405;

/// How long a delivery may stay unacked.
pub(super) struct Terms {
    /// The queue's own limit, if the gateway declared the queue. A requeue then costs its messages nothing.
    pub own_timeout: Option<Duration>,
    pub broker_timeout: Duration,
}

/// Any error from a method means that the channel is gone, and every delivery with it.
pub struct Inlet {
    link: Link,
    pipe: Pipe,
    broker: Arc<str>,
    queue: QueueName,
    terms: Terms,
    prefetch: u16,
    consumer: Option<Consumer>,
    last_ack: Option<Instant>,
}

fn unavailable(broker: &str, fault: Fault) -> Error {
    Code::BrokerUnavailable.with(format!("broker {broker:?} is unavailable ({fault}); try again shortly"))
}

async fn count(pipe: &Pipe, queue: &QueueName) -> Result<usize, Fault> {
    let options = QueueDeclareOptions { passive: true, ..Default::default() };
    Ok(call(pipe.channel.queue_declare((**queue).into(), options, FieldTable::default())).await?.message_count()
        as usize)
}

impl Inlet {
    /// One queue can close a whole connection, for instance by being deleted during a consume. So a queue that
    /// exists gets a connection of its own, as far as they go round.
    pub(super) async fn open(link: Link, broker: Arc<str>, queue: QueueName, terms: Terms) -> Result<Self> {
        let pipe = link.open().await.map_err(|fault| unavailable(&broker, fault))?;
        let inlet = Self { link, pipe, broker, queue, terms, prefetch: 0, consumer: None, last_ack: None };
        inlet.count().await?;
        let pipe = inlet.link.set_apart(inlet.pipe, &format!("consume {}", &*inlet.queue)).await;
        Ok(Self { pipe: pipe.map_err(|fault| unavailable(&inlet.broker, fault))?, ..inlet })
    }

    pub fn is_open(&self) -> bool {
        self.pipe.is_open()
    }

    /// How long the broker lets a delivery stay unacked before it closes the channel.
    pub fn hold_limit(&self) -> Duration {
        self.terms
            .own_timeout
            .filter(|_| self.pipe.honours_queue_consumer_timeout())
            .unwrap_or(self.terms.broker_timeout)
    }

    /// How many messages are ready.
    pub async fn count(&self) -> Result<usize> {
        count(&self.pipe, &self.queue).await.map_err(|fault| self.explain(fault))
    }

    /// Takes up to `count` messages that were just counted. Asking for more than are ready would leave unused
    /// prefetch at the cancel, which can requeue a racing message unseen.
    pub async fn take(&mut self, count: u16) -> Result<Vec<Delivery>> {
        let mut taken = self.unwatch().await?;
        let goal = taken.len() + usize::from(count);
        self.consume(count).await?;
        let mut progress = Instant::now();
        while taken.len() < goal && self.consumer.is_some() {
            match timeout(SILENCE, self.next()).await {
                Ok(delivery) => {
                    taken.extend(delivery?);
                    progress = Instant::now();
                }
                Err(_) if progress.elapsed() >= FILL_LIMIT || self.count().await? == 0 => break,
                Err(_) => {}
            }
        }
        taken.extend(self.unwatch().await?);
        Ok(taken)
    }

    /// Asks for the next message that arrives; [`Self::next`] yields it. Then call [`Self::unwatch`] before acking
    /// it, or the broker sends another.
    pub async fn watch(&mut self) -> Result<()> {
        if self.consumer.is_none() { self.consume(1).await } else { Ok(()) }
    }

    /// `None` when the broker cancelled the consumer, as it does when the queue is deleted. Safe to cancel.
    pub async fn next(&mut self) -> Result<Option<Delivery>> {
        let Some(consumer) = &mut self.consumer else { return std::future::pending().await };
        let next = consumer.next().await.transpose().map_err(|error| self.explain(error.into()))?;
        if next.is_none() {
            self.consumer = None;
        }
        Ok(next.map(Delivery::from))
    }

    /// Cancels the consumer, and returns what it had been sent. Dropping it would strand those unacked.
    pub async fn unwatch(&mut self) -> Result<Vec<Delivery>> {
        let Some(mut consumer) = self.consumer.take() else { return Ok(Vec::new()) };
        self.call(self.pipe.channel.basic_cancel(consumer.tag(), BasicCancelOptions::default())).await?;
        self.call(async {
            let mut rest = Vec::new();
            while let Some(delivery) = consumer.next().await {
                rest.push(delivery?.into());
            }
            Ok(rest)
        })
        .await
    }

    pub async fn ack(&mut self, deliveries: &[Delivery]) -> Result<()> {
        if !deliveries.is_empty() {
            let ack = |delivery: &Delivery| self.pipe.channel.basic_ack(delivery.tag, BasicAckOptions::default());
            self.call(try_join_all(deliveries.iter().map(ack))).await?;
            self.last_ack = Some(Instant::now());
        }
        Ok(())
    }

    pub async fn requeue(&self, deliveries: &[Delivery]) -> Result<()> {
        let options = BasicNackOptions { multiple: false, requeue: true };
        let nack = |delivery: &Delivery| self.pipe.channel.basic_nack(delivery.tag, options);
        self.call(try_join_all(deliveries.iter().map(nack))).await.map(drop)
    }

    /// Hands every unacked delivery back to the queue.
    ///
    /// A quorum queue can lose acks that were sent just before their channel closed. A consume and cancel waits for
    /// them, but may take a message and requeue it, so on other people's queues only a pause is used.
    pub async fn close(mut self) {
        let closing = async {
            self.unwatch().await?;
            if let Some(last_ack) = self.last_ack.filter(|at| at.elapsed() < CALL_TIMEOUT) {
                self.count().await?;
                sleep_until(last_ack + ACK_SETTLING).await;
                if self.terms.own_timeout.is_some() {
                    self.watch().await?;
                    self.unwatch().await?;
                }
            }
            self.pipe.close().await.map_err(|fault| self.explain(fault))
        };
        if let Err(error) = closing.await {
            tracing::debug!(%error, "a consuming channel did not close cleanly");
        }
    }

    async fn consume(&mut self, prefetch: u16) -> Result<()> {
        let channel = &self.pipe.channel;
        if prefetch != self.prefetch {
            self.call(channel.basic_qos(prefetch, BasicQosOptions::default())).await?;
            self.prefetch = prefetch;
        }
        let consume = channel.basic_consume(
            (*self.queue).into(),
            "".into(),
            BasicConsumeOptions::default(),
            FieldTable::default(),
        );
        match call(consume).await {
            Ok(consumer) => self.consumer = Some(consumer),
            Err(fault) => return Err(self.diagnose(fault).await),
        }
        Ok(())
    }

    /// A quorum queue that is being deleted can still be counted, and then fails with an internal error.
    async fn diagnose(&self, fault: Fault) -> Error {
        for _ in 0..if fault.code == Some(INTERNAL_ERROR) { DELETION_CHECKS } else { 0 } {
            sleep(SILENCE).await;
            if let Ok(pipe) = self.link.open().await
                && let Err(missing @ Fault { code: Some(NOT_FOUND), .. }) = count(&pipe, &self.queue).await
            {
                return self.explain(missing);
            }
        }
        self.explain(fault)
    }

    async fn call<T>(&self, request: impl Future<Output = lapin::Result<T>>) -> Result<T> {
        call(request).await.map_err(|fault| self.explain(fault))
    }

    fn explain(&self, fault: Fault) -> Error {
        match fault.code {
            // A queue whose node is down is "not found" too, in other words.
            Some(NOT_FOUND) if fault.text.contains("no queue") => {
                Code::QueueNotFound.with(format!("{} does not exist; declare it first", self.queue))
            }
            Some(ACCESS_REFUSED | RESOURCE_LOCKED) => {
                Code::Forbidden.with(format!("the broker refused the gateway: {fault}"))
            }
            _ => unavailable(&self.broker, fault),
        }
    }
}
