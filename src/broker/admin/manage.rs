//! Declaring, inspecting and deleting on request, on a connection that carries no messages.

use std::{sync::Arc, time::Duration};

use lapin::options::{ExchangeDeleteOptions, QueuePurgeOptions};
use parking_lot::Mutex;
use tokio::{sync::Semaphore, time::timeout};

use super::{
    lookup::{Depth, find_exchange, find_queue, inspect},
    topology::{self, Declaration},
};
use crate::{
    broker::{
        link::{Link, LinkState, connection::Channel},
        wire::{
            error::{AmqpError, PRECONDITION_FAILED, call},
            fields,
            unquotable::Quoting,
        },
    },
    error::{Code, Error, Result},
    keyed_semaphore::KeyedSemaphore,
    message::{Destination, ExchangeName, QueueName},
    topology::{Binding, Exchange, Queue, QueueType},
};

const CHANNELS: usize = 16;
/// RabbitMQ 3.10's answer to an unknown exchange type.
const COMMAND_INVALID: u16 = 503;
/// Longer than the pause between two attempts to connect.
const WAIT_FOR_LINK: Duration = Duration::from_secs(3);

pub struct Manager {
    link: Link,
    broker: Arc<str>,
    turns: Semaphore,
    idle: Mutex<Vec<Arc<Channel>>>,
    /// Requests that could close their connection take turns on this channel, which has a connection to itself.
    isolated: tokio::sync::Mutex<Option<Arc<Channel>>>,
    /// Held along with a lock's claim, which keeps out only other connections.
    pub(super) claims: KeyedSemaphore<QueueName>,
}

/// `None` if it does not exist.
pub fn if_present<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(Error { code: Code::QueueNotFound | Code::ExchangeNotFound, .. }) => Ok(None),
        other => other.map(Some),
    }
}

impl Manager {
    pub(in crate::broker) fn new(link: Link, broker: Arc<str>) -> Self {
        Self {
            link,
            broker,
            turns: Semaphore::new(CHANNELS),
            idle: Mutex::default(),
            isolated: Default::default(),
            claims: KeyedSemaphore::default(),
        }
    }

    pub(in crate::broker) fn link(&self) -> &Link {
        &self.link
    }

    pub(in crate::broker) fn explain(&self, error: &AmqpError) -> Error {
        error.explain(&self.broker)
    }

    /// Waits a little for the link to come up.
    pub(super) async fn wait_for_link(&self) -> Result<(), AmqpError> {
        let _ = timeout(WAIT_FOR_LINK, self.link.watch().wait_for(|state| *state == LinkState::Up)).await;
        self.link.connection().await.map(drop)
    }

    /// Drops the idle channels of retired connections, so that those can close.
    pub(in crate::broker) fn drop_retired_channels(&self) {
        self.idle.lock().retain(|channel| channel.is_usable());
        if let Ok(mut isolated) = self.isolated.try_lock() {
            isolated.take_if(|channel| !channel.is_usable() || self.link.budget().available() == 0);
        }
    }

    pub async fn depth(&self, queue: &QueueName) -> Result<Depth> {
        self.request(Quoting::Queue(queue).is_unquotable(), |channel| async move { inspect(&channel, queue).await })
            .await
    }

    /// Unlike [`Self::depth`], it does not count as a use of a queue that has `x-expires`.
    pub async fn find_queue(&self, queue: &QueueName) -> Result<()> {
        self.request(Quoting::Queue(queue).is_unquotable(), |channel| async move { find_queue(&channel, queue).await })
            .await
    }

    pub async fn find_exchange(&self, exchange: &ExchangeName) -> Result<()> {
        self.request(Quoting::Exchange(exchange).is_unquotable(), |channel| async move {
            find_exchange(&channel, exchange).await
        })
        .await
    }

    pub async fn find(&self, destination: &Destination) -> Result<()> {
        match destination {
            Destination::Queue(queue) => self.depth(queue).await.map(drop),
            Destination::Exchange(exchange) => self.find_exchange(exchange).await,
        }
    }

    /// With its dead-letter queue, which is used as it is if it exists.
    pub async fn declare_queue(&self, queue: &Queue) -> Result<()> {
        self.declare(&topology::queue_declaration(queue)).await?;
        match topology::dead_letter_declaration(queue) {
            Some(declaration) => self.matches(&declaration).await.map(drop),
            None => Ok(()),
        }
    }

    pub async fn declare_exchange(&self, exchange: &Exchange) -> Result<()> {
        self.declare(&Declaration::Exchange(exchange)).await
    }

    pub async fn bind(&self, binding: &Binding) -> Result<()> {
        self.find_ends(binding).await?;
        self.declare(&Declaration::Binding(binding)).await
    }

    async fn find_ends(&self, binding: &Binding) -> Result<()> {
        match &binding.destination {
            Destination::Queue(queue) => self.find_queue(queue).await?,
            Destination::Exchange(exchange) => self.find_exchange(exchange).await?,
        }
        self.find_exchange(&binding.exchange).await
    }

    pub async fn unbind(&self, binding: &Binding) -> Result<()> {
        // The broker would report success for names that are misspelt.
        self.find_ends(binding).await?;
        self.unbind_unchecked(binding).await
    }

    pub(in crate::broker) async fn unbind_unchecked(&self, binding: &Binding) -> Result<()> {
        let Binding { destination, exchange, routing_key, arguments, .. } = binding;
        let unbind = |channel: Arc<Channel>| async move {
            for arguments in fields::typed_variants(arguments) {
                let (to, from, key) = (destination.name().into(), (**exchange).into(), (**routing_key).into());
                match destination {
                    Destination::Queue(_) => call(channel.queue_unbind(to, from, key, arguments)).await?,
                    Destination::Exchange(_) => {
                        call(channel.exchange_unbind(to, from, key, Default::default(), arguments)).await?;
                    }
                }
            }
            Ok(())
        };
        self.request(false, unbind).await
    }

    /// Returns how many ready messages it removed.
    pub async fn purge(&self, queue: &QueueName) -> Result<usize> {
        self.depth(queue).await?;
        let (name, options) = ((**queue).into(), QueuePurgeOptions::default());
        let purged = self.request(false, |channel| async move { call(channel.queue_purge(name, options)).await });
        purged.await.map(|count| count as usize)
    }

    /// Returns how many messages were ready in it.
    pub async fn delete_queue(&self, queue: &QueueName) -> Result<usize> {
        let ready = self.depth(queue).await?.ready;
        self.delete_uncounted(queue).await.map(|()| ready)
    }

    pub(in crate::broker) async fn delete_uncounted(&self, queue: &QueueName) -> Result<()> {
        self.request(false, |channel| async move { channel.delete_queue(queue).await }).await.map(drop)
    }

    pub async fn delete_unused_dead_letters(&self, queue: &QueueName) -> Result<()> {
        let unused = if_present(self.depth(queue).await)?.is_some_and(|depth| depth.ready == 0 && depth.consumers == 0);
        if unused && self.ensure_dead_letters(queue).await? {
            self.delete_queue(queue).await?;
        }
        Ok(())
    }

    pub async fn delete_exchange(&self, exchange: &ExchangeName) -> Result<()> {
        self.find_exchange(exchange).await?;
        let (name, options) = ((**exchange).into(), ExchangeDeleteOptions::default());
        self.request(false, |channel| async move { call(channel.exchange_delete(name, options)).await }).await
    }

    pub(in crate::broker) async fn declare_waits(&self) -> Result<()> {
        for declaration in topology::waiting_declarations() {
            self.declare(&declaration).await?;
        }
        Ok(())
    }

    /// Whether a dead-letter queue is as the gateway declares them. One that is missing is declared.
    pub(in crate::broker) async fn ensure_dead_letters(&self, queue: &QueueName) -> Result<bool> {
        let declaration = |kind| topology::plain_declaration(queue.clone(), kind);
        Ok(self.matches(&declaration(QueueType::Quorum)).await?
            || self.matches(&declaration(QueueType::Classic)).await?)
    }

    /// A wrong guess leaves an error in the broker's log.
    pub(in crate::broker) async fn is_classic_dead_letters(&self, queue: &QueueName) -> bool {
        self.matches(&topology::plain_declaration(queue.clone(), QueueType::Classic)).await.unwrap_or(false)
    }

    /// Whether a queue that exists is as the API declares one by default. AMQP cannot read arguments, only compare them.
    pub(in crate::broker) async fn has_default_arguments(&self, queue: &QueueName) -> Result<bool> {
        let Ok(dead_letters) = queue.dead_letters() else { return Ok(false) };
        // Most other queues fail this gentler test, which leaves no failed declaration in the broker's log.
        Ok(if_present(self.depth(&dead_letters).await)?.is_some()
            && self.is_declared_as(&Queue::named(queue.clone())).await?)
    }

    /// Whether a queue that exists has these settings.
    pub(in crate::broker) async fn is_declared_as(&self, queue: &Queue) -> Result<bool> {
        self.matches(&topology::queue_declaration(queue)).await
    }

    /// Whether a queue that exists may be one that the broker deletes when its last consumer leaves. The broker compares
    /// those two properties of a declaration before its arguments.
    pub(in crate::broker) async fn is_temporary(&self, queue: &QueueName) -> bool {
        let refusal = self.run(&Declaration::Queue(queue.clone(), Default::default())).await.err();
        let differs = |error: AmqpError| {
            ["'durable'", "'auto_delete'"].iter().any(|it| error.text.contains(&format!("arg {it}")))
        };
        refusal.is_some_and(differs)
    }

    async fn matches(&self, declaration: &Declaration<'_>) -> Result<bool> {
        match self.declare(declaration).await {
            Err(Error { code: Code::TopologyConflict | Code::Forbidden, .. }) => Ok(false),
            other => other.map(|()| true),
        }
    }

    pub(in crate::broker) async fn declare(&self, declaration: &Declaration<'_>) -> Result<()> {
        match self.run(declaration).await {
            Err(error) if matches!(error.code, Some(PRECONDITION_FAILED | COMMAND_INVALID)) => {
                Err(match declaration.difference(&error) {
                    Some(difference) => {
                        Code::TopologyConflict.with(format!("{difference}; send the same settings, or delete it first"))
                    }
                    None => Error::invalid(format!("the broker cannot declare this: {error}")),
                })
            }
            result => result.map_err(|error| error.explain(&self.broker)),
        }
    }

    pub(in crate::broker) async fn run(&self, declaration: &Declaration<'_>) -> Result<(), AmqpError> {
        self.on_channel(declaration.needs_isolation(), |channel| async move { declaration.run(&channel).await }).await
    }

    pub(super) async fn look_up(&self, declaration: &Declaration<'_>) -> Result<(), AmqpError> {
        self.on_channel(declaration.needs_isolation(), |channel| async move { declaration.find(&channel).await }).await
    }

    async fn request<T, F>(&self, isolate: bool, request: impl FnOnce(Arc<Channel>) -> F) -> Result<T>
    where
        F: Future<Output = Result<T, AmqpError>>,
    {
        self.on_channel(isolate, request).await.map_err(|error| error.explain(&self.broker))
    }

    /// Makes a request on an idle channel, which is used again if the request succeeds.
    pub(in crate::broker) async fn on_channel<T, F>(
        &self,
        isolate: bool,
        request: impl FnOnce(Arc<Channel>) -> F,
    ) -> Result<T, AmqpError>
    where
        F: Future<Output = Result<T, AmqpError>>,
    {
        if isolate {
            let mut isolated = self.isolated.lock().await;
            let channel = match isolated.take().filter(|channel| channel.is_usable()) {
                Some(channel) => Some(channel),
                None => self.link.open_isolated("look-up").await?.map(Arc::new),
            };
            if let Some(channel) = channel {
                return request(channel.clone()).await.inspect(|_| *isolated = Some(channel));
            }
        }
        let _turn = self.turns.acquire().await.expect("the semaphore is never closed");
        let idle = std::iter::from_fn(|| self.idle.lock().pop()).find(|channel| channel.is_usable());
        let channel = match idle {
            Some(channel) => channel,
            None => Arc::new(self.link.open().await?),
        };
        request(channel.clone()).await.inspect(|_| self.idle.lock().push(channel))
    }
}
