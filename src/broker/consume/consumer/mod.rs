//! A channel that consumes from one queue, and its consumers.
//!
//! A delivery stays unacked after its consumer is cancelled, and goes back to the queue when the channel closes. Any
//! error from a method means that the channel is gone, and every delivery with it.

mod acks;
mod stream;
mod unsettled;

use std::{mem, sync::Arc, time::Duration};

use futures_util::{StreamExt, future::try_join_all};
use lapin::options::{BasicAckOptions, BasicGetOptions, BasicNackOptions, BasicQosOptions, BasicRejectOptions};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::task::AbortOnDropHandle;

pub use stream::Consumer;
pub use unsettled::Unsettled;

use self::acks::AckFrames;
use super::streams;
use crate::{
    broker::{
        Delivery, Lock, Manager, Tag,
        admin::lookup::inspect,
        link::{connection::Channel, nodes::Node},
        wire::error::{AmqpError, CALL_TIMEOUT, INTERNAL_ERROR, call},
    },
    error::{Code, Error, Result},
    message::QueueName,
};

/// How long acks are given to reach their queue before the channel closes.
const ACK_FLUSH_PAUSE: Duration = Duration::from_millis(250);
const DELETION_CHECKS: usize = 20;
const DELETION_CHECK_EVERY: Duration = Duration::from_millis(100);

/// Names a consumer on its channel. Consuming again under the id of a cancelled one resumes that consumer.
pub type ConsumerId = u64;

/// What the gateway knows about a queue that it consumes.
#[derive(Clone, Copy, Debug)]
pub struct QueueTraits {
    /// It has the gateway's own arguments, so it has no delivery limit of its own.
    pub is_managed: bool,
    /// It is ordered, and the gateway holds the lock of its owner.
    pub is_ordered: bool,
    /// It is a managed quorum queue with no single active consumer, so a keepalive consumer is possible and needed.
    pub needs_keepalive: bool,
    /// It is managed, and has no single active consumer, which would rule out a `basic.get`.
    pub allows_get: bool,
    /// How long the broker lets a delivery stay unacked before it closes the channel.
    pub consumer_timeout: Duration,
    /// Its `x-expires`, if that is known.
    pub expiry: Option<Duration>,
}

impl QueueTraits {
    /// Whether a lost node can strand the deliveries of cancelled consumers. A queue that is classic, or has a single
    /// active consumer, takes them all back. Any queue that is not managed may be neither.
    pub fn may_strand(self) -> bool {
        self.needs_keepalive || !self.is_managed
    }
}

/// Its clones are the same channel. Make one consume, cancel or count at a time, and one settle at a time.
#[derive(Clone)]
pub struct ConsumerChannel(Arc<Shared>);

struct Shared {
    channel: Arc<Channel>,
    manager: Arc<Manager>,
    queue: QueueName,
    traits: QueueTraits,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    prefetch: u16,
    acks: AckFrames,
    last_ack: Option<Instant>,
    /// The task that has the lock of the queue's owner.
    owner: Option<AbortOnDropHandle<()>>,
}

async fn close_when_lost(mut lock: Lock, channel: Arc<Channel>, queue: QueueName) {
    lock.until_lost().await;
    if channel.is_open() {
        tracing::warn!(queue = &*queue, "the lock of the queue's owner was lost; giving its messages back");
        let _ = channel.close().await;
    }
}

impl ConsumerChannel {
    pub(in crate::broker) fn new(
        channel: Channel,
        manager: Arc<Manager>,
        queue: QueueName,
        traits: QueueTraits,
    ) -> Self {
        Self(Arc::new(Shared { channel: channel.into(), manager, queue, traits, state: Mutex::default() }))
    }

    pub(super) fn channel(&self) -> &Channel {
        &self.0.channel
    }

    pub(super) fn queue(&self) -> &QueueName {
        &self.0.queue
    }

    /// The channel is closed if the lock is lost.
    pub(super) fn keep_owner_lock(&self, lock: Lock) {
        let task = tokio::spawn(close_when_lost(lock, self.0.channel.clone(), self.0.queue.clone()));
        self.0.state.lock().owner = Some(AbortOnDropHandle::new(task));
    }

    pub(super) fn has_owner_lock(&self) -> bool {
        self.0.state.lock().owner.is_some()
    }

    /// Lets another gateway become the owner of a queue that is not ordered. The channel keeps its deliveries.
    pub fn release_owner_lock(&self) {
        self.0.state.lock().owner.take_if(|_| !self.0.traits.is_ordered);
    }

    pub fn traits(&self) -> QueueTraits {
        self.0.traits
    }

    pub(in crate::broker) fn node(&self) -> &Node {
        &self.0.channel.connection.node
    }

    pub fn is_open(&self) -> bool {
        self.0.channel.is_open()
    }

    /// Whether its connection is retired. It should then be closed once it has no deliveries.
    pub fn is_retired(&self) -> bool {
        self.is_open() && !self.0.channel.is_usable()
    }

    /// How many messages are ready.
    pub async fn count(&self) -> Result<usize> {
        let depth = self.explained(inspect(&self.0.channel, &self.0.queue).await)?;
        // An ordered queue is counted while its consumer is live. With none, the broker has not reached the queue, and a
        // recovery must not take that for its end.
        Ok(depth.ready.max(usize::from(self.0.traits.is_ordered && depth.consumers == 0)))
    }

    /// Each delivery that is settled before the consumer is cancelled makes the broker send another.
    pub async fn consume(&self, id: ConsumerId, prefetch: u16) -> Result<Consumer> {
        let Shared { channel, queue, state, .. } = &*self.0;
        let consume = async {
            if mem::replace(&mut state.lock().prefetch, prefetch) != prefetch {
                channel.basic_qos(prefetch, BasicQosOptions::default()).await?;
            }
            // RabbitMQ 3.10 takes back the deliveries of a closed channel in the order of its consumers' names.
            channel.consume(queue, &format!("consign-{id:020}"), streams::consume_arguments()).await
        };
        match call(consume).await {
            Ok(deliveries) => Ok(Consumer::new(deliveries, channel.amqp.clone(), self.0.manager.clone())),
            Err(error) => Err(self.diagnose(error).await),
        }
    }

    /// Takes one message, if one is ready. It is far slower than a consumer.
    pub async fn get(&self) -> Result<Option<Delivery>> {
        let got = call(self.0.channel.basic_get((*self.0.queue).into(), BasicGetOptions::default())).await;
        Ok(self.explained(got)?.map(|message| message.delivery.into()))
    }

    pub async fn ack(&self, tags: &[Tag]) -> Result<()> {
        let sent = self.send_acks(tags).await;
        if !tags.is_empty() {
            crate::crash::point("acked");
        }
        sent
    }

    /// The same with no crash point, for what is no user's message.
    pub(in crate::broker) async fn send_acks(&self, tags: &[Tag]) -> Result<()> {
        if tags.is_empty() {
            return Ok(());
        }
        let frames = self.0.state.lock().acks.ack(tags.iter().map(|tag| tag.0));
        let acks = frames.map(|(tag, multiple)| self.0.channel.basic_ack(tag, BasicAckOptions { multiple }));
        let sent = call(try_join_all(acks)).await;
        self.0.state.lock().last_ack = Some(Instant::now());
        self.explained(sent).map(drop)
    }

    pub async fn requeue(&self, tags: &[Tag]) -> Result<()> {
        // From RabbitMQ 4.3 a reject counts towards a delivery limit, and a nack does not.
        let options = BasicNackOptions { requeue: true, multiple: false };
        self.send_each(tags, |tag| self.0.channel.basic_nack(tag, options)).await
    }

    /// Leaves them to the queue's own dead-letter exchange.
    pub async fn reject(&self, tags: &[Tag]) -> Result<()> {
        self.send_each(tags, |tag| self.0.channel.basic_reject(tag, BasicRejectOptions { requeue: false })).await?;
        if !tags.is_empty() {
            self.0.state.lock().last_ack = Some(Instant::now());
        }
        Ok(())
    }

    async fn send_each<F: Future<Output = lapin::Result<()>>>(
        &self,
        tags: &[Tag],
        send: impl Fn(u64) -> F,
    ) -> Result<()> {
        let sent = call(try_join_all(tags.iter().map(|tag| send(tag.0)).collect::<Vec<_>>())).await;
        let mut state = self.0.state.lock();
        tags.iter().for_each(|tag| state.acks.note_settled(tag.0));
        self.explained(sent).map(drop)
    }

    /// Waits until recent acks have reached the queue. A quorum queue can lose those that were sent just before their
    /// channel closed. A consume and cancel waits for them, but takes a message if one is ready, so a queue that is not
    /// managed gets only a pause.
    pub async fn flush_acks(&self) -> Result<()> {
        if self.pause_after_acks().await? && self.0.traits.is_managed {
            let mut consumer = self.consume(ConsumerId::MAX, 1).await?;
            consumer.cancel();
            while consumer.next().await.transpose()?.is_some() {}
        }
        Ok(())
    }

    /// The part of [`Self::flush_acks`] that takes no message. Returns whether there were recent acks.
    pub async fn pause_after_acks(&self) -> Result<bool> {
        let last_ack = self.0.state.lock().last_ack.take();
        let Some(last_ack) = last_ack.filter(|at| at.elapsed() < CALL_TIMEOUT) else { return Ok(false) };
        self.count().await?;
        sleep_until(last_ack + ACK_FLUSH_PAUSE).await;
        Ok(true)
    }

    /// Hands every unacked delivery back to the queue. Cancel the consumers first.
    pub async fn close(self) {
        let closing = async {
            self.flush_acks().await?;
            self.explained(self.0.channel.close().await)
        };
        if let Err(error) = closing.await {
            tracing::debug!(%error, "a consuming channel did not close cleanly");
        }
    }

    /// Hands every unacked delivery of an ordered queue back at once. Its consumer must stay live until then: a delivery
    /// that raced with a cancel would be requeued by itself, ahead of the earlier ones.
    pub async fn close_in_order(self, has_consumer: bool) {
        if !has_consumer {
            return self.close_without_flush().await;
        }
        // Beside a live consumer, the one that a flush starts is not the active one, and takes no message.
        self.close_after(self.flush_acks().await).await;
    }

    /// Unlike [`Self::close`], it takes no ready message to flush the acks. That would requeue the message by itself,
    /// which changes the order and counts towards a delivery limit.
    pub async fn close_without_flush(self) {
        self.close_after(self.pause_after_acks().await.map(drop)).await;
    }

    async fn close_after(&self, flushed: Result<()>) {
        if let Err(error) = flushed.and(self.explained(self.0.channel.close().await)) {
            tracing::debug!(%error, "a consuming channel did not close cleanly");
        }
    }

    /// Begins to close the channel, and does not wait.
    pub fn abort(&self) {
        self.0.channel.abort();
    }

    /// Explains a consume that failed. A quorum queue that is being deleted fails it with an internal error, and is
    /// reported as missing only a moment later.
    async fn diagnose(&self, error: AmqpError) -> Error {
        let Shared { manager, queue, .. } = &*self.0;
        for _ in 0..if error.code == Some(INTERNAL_ERROR) { DELETION_CHECKS } else { 0 } {
            sleep(DELETION_CHECK_EVERY).await;
            if let Err(missing @ Error { code: Code::QueueNotFound, .. }) = manager.depth(queue).await {
                return missing;
            }
        }
        streams::refusal(&error, queue).unwrap_or_else(|| manager.explain(&error))
    }

    fn explained<T>(&self, result: Result<T, AmqpError>) -> Result<T> {
        result.map_err(|error| self.0.manager.explain(&error))
    }
}
