//! One AMQP connection and its channels.
//!
//! In lapin a channel id that the broker closed stays broken, so no id is ever used twice. A connection that has run
//! out of ids is *retired*: it opens no more channels, and it closes when its last channel is dropped. So is one to a
//! node that the gateway has left.

use std::{
    mem,
    ops::Deref,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering},
    },
    time::Duration,
};

use futures_util::FutureExt;
use lapin::{
    options::{BasicConsumeOptions, ConfirmSelectOptions, QueueDeleteOptions},
    types::FieldTable,
};
use parking_lot::Mutex;
use tokio::{runtime::Handle, sync::OwnedSemaphorePermit, time::timeout};

use super::nodes::Node;
use crate::broker::wire::{
    error::{AmqpError, call},
    transport::Version,
};

pub struct Connection {
    pub amqp: Arc<lapin::Connection>,
    pub node: Node,
    pub version: Option<Version>,
    ids_used: AtomicU32,
    retired: AtomicBool,
    /// It was retired because opening a channel failed.
    unresponsive: AtomicBool,
    /// Its place in the connection budget. A link's current connection needs none.
    permit: Mutex<Option<OwnedSemaphorePermit>>,
}

/// A channel, which keeps its connection open.
pub struct Channel {
    pub amqp: lapin::Channel,
    /// The token of the latest send on it.
    pub last_send: AtomicU64,
    pub connection: Arc<Connection>,
}

impl Connection {
    /// `purpose` names the connection in RabbitMQ's console.
    pub async fn connect(node: &Node, purpose: &str) -> Result<Arc<Self>, AmqpError> {
        let (connection, version) = node.connect(purpose).await?;
        Ok(Arc::new(Self {
            amqp: Arc::new(connection),
            node: node.clone(),
            version,
            ids_used: AtomicU32::new(0),
            retired: AtomicBool::new(false),
            unresponsive: AtomicBool::new(false),
            permit: Mutex::default(),
        }))
    }

    /// Keeps `permit` until the connection has closed.
    pub fn hold(&self, permit: OwnedSemaphorePermit) {
        *self.permit.lock() = Some(permit);
    }

    pub fn is_connected(&self) -> bool {
        self.amqp.status().connected()
    }

    /// Whether new channels may open on it.
    pub fn is_usable(&self) -> bool {
        self.is_connected() && !self.retired.load(Ordering::Relaxed) && !self.node.is_left()
    }

    /// Whether the broker has stopped reading it, because of an alarm.
    pub fn is_blocked(&self) -> bool {
        self.amqp.status().blocked()
    }

    pub fn is_unresponsive(&self) -> bool {
        self.unresponsive.load(Ordering::Relaxed)
    }

    pub fn retire(&self) {
        self.retired.store(true, Ordering::Relaxed);
    }

    pub async fn close(&self) {
        // A blocked connection never answers.
        let _ = timeout(Duration::from_secs(1), self.amqp.close(200, "done".into())).await;
    }

    /// Earlier versions accept the queue argument `x-consumer-timeout` and ignore it.
    pub fn honours_queue_consumer_timeout(&self) -> bool {
        self.version >= Some([3, 12, 0])
    }

    pub fn channel_max(&self) -> usize {
        self.amqp.configuration().channel_max().into()
    }

    /// `None` if the connection is retired or lost.
    pub async fn open_channel(self: &Arc<Self>) -> Option<Result<Channel, AmqpError>> {
        if self.ids_used.fetch_add(1, Ordering::Relaxed) as usize >= self.channel_max() {
            self.retire();
        }
        if !self.is_usable() {
            return None;
        }
        let opened = call(self.amqp.create_channel()).await;
        if opened.is_err() && !self.is_blocked() {
            self.unresponsive.store(true, Ordering::Relaxed);
            self.retire();
        }
        Some(opened.map(|amqp| Channel { amqp, connection: self.clone(), last_send: AtomicU64::new(0) }))
    }

    /// The first channel of a new connection.
    pub async fn first_channel(self: &Arc<Self>) -> Result<Channel, AmqpError> {
        self.open_channel().await.unwrap_or_else(|| Err(AmqpError::new("the connection was lost")))
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        let (connection, permit) = (self.amqp.clone(), self.permit.get_mut().take());
        if let Ok(runtime) = Handle::try_current() {
            runtime.spawn(async move {
                let _ = call(connection.close(200, "done".into())).await;
                drop(permit);
            });
        }
    }
}

struct AbortOnDrop<'a>(&'a Channel);

impl Drop for AbortOnDrop<'_> {
    fn drop(&mut self) {
        self.0.abort();
    }
}

impl Deref for Channel {
    type Target = lapin::Channel;

    fn deref(&self) -> &lapin::Channel {
        &self.amqp
    }
}

impl Channel {
    pub fn is_open(&self) -> bool {
        self.amqp.status().connected() && self.connection.is_connected()
    }

    /// False once its connection is retired. Its holder should then drop it as soon as that loses nothing, so that the
    /// connection can close.
    pub fn is_usable(&self) -> bool {
        self.is_open() && self.connection.is_usable()
    }

    pub fn is_blocked(&self) -> bool {
        self.connection.is_blocked()
    }

    pub async fn close(&self) -> Result<(), AmqpError> {
        call(self.amqp.close(200, "done".into())).await
    }

    /// Turns on publisher confirms.
    pub async fn confirming(self) -> Result<Self, AmqpError> {
        call(self.confirm_select(ConfirmSelectOptions::default())).await.map(|()| self)
    }

    pub async fn delete_queue(&self, queue: &str) -> Result<(), AmqpError> {
        call(self.queue_delete(queue.into(), QueueDeleteOptions::default())).await.map(drop)
    }

    /// Begins to close it, and does not wait.
    pub fn abort(&self) {
        // The first poll is what queues the frame.
        let _ = self.amqp.close(200, "done".into()).now_or_never();
    }

    /// Closes the channel if the consume is given up. lapin would register the consumer when the answer came, with nobody
    /// to drop it, and that would keep the channel and all its deliveries for as long as the connection lived.
    pub async fn consume(&self, queue: &str, name: &str, arguments: FieldTable) -> lapin::Result<lapin::Consumer> {
        let guard = AbortOnDrop(self);
        let answer = self.basic_consume(queue.into(), name.into(), BasicConsumeOptions::default(), arguments).await;
        mem::forget(guard);
        answer
    }

    pub fn frame_max(&self) -> usize {
        self.connection.amqp.configuration().frame_max() as usize
    }
}
