//! The shared log's exchange and queues.

use std::time::Duration;

use bytes::Bytes;
use futures_util::StreamExt;

use super::{Broker, Consumer, ConsumerChannel, Delivery, Outcome, Outgoing, Tag, admin::topology};
use crate::{
    error::{Code, Result},
    message::{Destination, ExchangeName, Headers, MessageId, QueueName, ShortText},
    topology::{Binding, Exchange},
};

/// A journal's queue, while its gateway reads it. Dropping it gives back what is unacked.
pub struct LogQueue {
    channel: ConsumerChannel,
    consumer: Consumer,
    /// This gateway's place among the readers, which others count.
    reader: Consumer,
    _reader_channel: ConsumerChannel,
    /// How many other gateways were reading their queues once this one was bound.
    pub others: usize,
}

impl Broker {
    /// Declares and binds a journal's queue, which the broker deletes once it has gone unread for `expiry`.
    pub async fn open_log_queue(&self, id: MessageId, expiry: Duration, prefetch: u16) -> Result<LogQueue> {
        let (queue, readers) = (QueueName::log(id), QueueName::log_readers());
        // The link is not up before the topology is declared.
        let channel = self.internal_channel(&queue).await?;
        self.manager
            .declare_exchange(&Exchange::new(ExchangeName::log(), Some("fanout"), None, Headers::new()))
            .await?;
        self.manager.declare(&topology::log_readers_declaration()).await?;
        self.manager.declare(&topology::log_declaration(queue.clone(), expiry)).await?;
        let queue = Destination::Queue(queue);
        self.manager.bind(&Binding::new(ExchangeName::log(), queue, ShortText::default(), Headers::new())).await?;
        let consumer = channel.consume(1, prefetch).await?;
        let counted = self.internal_channel(&readers).await?;
        let reader = counted.consume(1, 1).await?;
        let others = self.manager.depth(&readers).await?.consumers.saturating_sub(1);
        Ok(LogQueue { channel, consumer, reader, _reader_channel: counted, others })
    }

    /// For a journal's queue that does not work. The readers' queue goes too if that is what nobody can consume.
    pub async fn delete_log_queue(&self, id: MessageId) -> Result<()> {
        let readers = QueueName::log_readers();
        self.manager.delete_uncounted(&QueueName::log(id)).await?;
        match self.manager.depth(&readers).await {
            Ok(depth) if depth.consumers > 0 => Ok(()),
            _ => self.manager.delete_uncounted(&readers).await,
        }
    }

    /// Makes one send to a journal's queue, or without a `recipient` to the queues of all.
    pub async fn send_to_log(&self, recipient: Option<MessageId>, body: Bytes) -> Outcome {
        let message = Outgoing::plain(QueueName::log(recipient.unwrap_or(MessageId::MIN)), body);
        self.send_alone_if_suspect(match recipient {
            Some(_) => message,
            None => message.through(ExchangeName::log(), ShortText::default()),
        })
        .await
    }
}

impl Outgoing {
    pub(super) fn is_for_log(&self) -> bool {
        let name = if let Destination::Queue(queue) = &self.destination { queue } else { self.destination.exchange() };
        name.starts_with(&*ExchangeName::log())
    }
}

impl LogQueue {
    /// Safe to cancel.
    pub async fn next(&mut self) -> Result<Delivery> {
        let next = tokio::select! { next = self.consumer.next() => next, None = self.reader.next() => None };
        next.unwrap_or_else(|| Err(Code::QueueNotFound.with("one of its queues was deleted")))
    }

    pub async fn ack(&mut self, tags: &[Tag]) -> Result<()> {
        self.channel.send_acks(tags).await
    }

    /// How long the broker lets a message stay unacked.
    pub fn consumer_timeout(&self) -> Duration {
        self.channel.traits().consumer_timeout
    }

    pub fn is_retired(&self) -> bool {
        self.channel.is_retired()
    }
}
