//! Opens the channels that consume, and finds out what kind of queue each is for.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use crate::{
    broker::{
        Broker, ConsumerChannel, Lock, QueueTraits, if_present,
        link::connection::{Channel, Connection},
        wire::error::AmqpError,
    },
    error::{Code, Result},
    message::{Destination, Headers, QueueName},
    topology::{Queue, QueueType},
};

/// How long the last owner's deliveries may take to go back, once its lock is free. An AMQP consumer may stay for good.
const HANDOVER_WAIT: Duration = Duration::from_secs(2);
const HANDOVER_CHECK_EVERY: Duration = Duration::from_millis(20);

impl Broker {
    /// Opens a channel for pulls from `queue`.
    pub async fn pull_channel(&self, queue: &QueueName) -> Result<ConsumerChannel> {
        let ready = self.count_ready(queue).await?;
        let arguments = self.managed_arguments(queue).await?;
        if self.known().is_ordered(queue) {
            return self.ordered_channel(queue, arguments).await;
        }
        if arguments.is_none() && ready == 0 {
            self.streams.refuse_stream(&self.manager, queue).await?;
        }
        let expiry = self.expiry_of(queue, arguments.as_ref()).await?;
        let channel = self.pool.open(queue).await.map_err(|error| error.explain(&self.name))?;
        let traits = QueueTraits { expiry, ..self.traits(&channel, queue, arguments) };
        Ok(ConsumerChannel::new(channel, self.manager.clone(), queue.clone(), traits))
    }

    /// Makes this gateway the owner of the channel's queue, for as long as the channel is open.
    pub async fn become_owner(&self, channel: &ConsumerChannel) -> Result<()> {
        if !channel.has_owner_lock() {
            let (queue, beside) = (channel.queue(), self.pool.open_on(&channel.channel().connection));
            let lock = self.try_lock_on(queue.owner_lock(), beside).await?.ok_or_else(|| {
                let owner = "another gateway owns it, and is not a replica that answers";
                Code::PeerUnavailable.with(format!("{queue}: {owner}; try again shortly"))
            })?;
            channel.keep_owner_lock(lock);
        }
        Ok(())
    }

    /// Makes this gateway the owner of an ordered queue.
    async fn ordered_channel(&self, queue: &QueueName, arguments: Option<Headers>) -> Result<ConsumerChannel> {
        let conflict =
            || format!("{queue} is to be `ordered`, but has other settings in the broker. {}", Queue::TO_ORDER);
        let arguments = arguments.ok_or_else(|| Code::TopologyConflict.with(conflict()))?;
        let channel = self.pool.open(queue).await.map_err(|error| error.explain(&self.name))?;
        let traits = QueueTraits { is_ordered: true, ..self.traits(&channel, queue, Some(arguments)) };
        let channel = ConsumerChannel::new(channel, self.manager.clone(), queue.clone(), traits);
        self.become_owner(&channel).await?;
        // The lock and the queue each notice by themselves that the last owner has gone. A consumer that came in between
        // could get later messages before the earlier ones were back.
        let give_up_at = Instant::now() + HANDOVER_WAIT;
        while self.manager.depth(queue).await?.consumers > 0 && Instant::now() < give_up_at {
            sleep(HANDOVER_CHECK_EVERY).await;
        }
        Ok(channel)
    }

    /// Opens a channel for looking through a dead-letter queue. Also returns whether that may have a delivery limit,
    /// which each requeue would count towards.
    pub async fn dead_letter_channel(&self, queue: &QueueName) -> Result<(ConsumerChannel, bool)> {
        self.count_ready(queue).await?;
        let arguments = self.managed_arguments(queue).await?;
        let may_have_limit =
            if arguments.is_some() || (queue.is_dead_letters() && self.manager.ensure_dead_letters(queue).await?) {
                self.may_limit_dead_letters(queue).await
            } else {
                self.check_unmanaged_dead_letters(queue).await?;
                match self.management() {
                    Some(api) => api.queue(queue).await.map_or(true, |listed| listed.kind != "classic"),
                    None => true,
                }
            };
        let channel = self.consumer_channel(self.consuming.open().await, queue, Some(arguments.unwrap_or_default()))?;
        Ok((channel, may_have_limit))
    }

    /// Looking through a queue can change its messages, so another application's queue is read only if it is named.
    async fn check_unmanaged_dead_letters(&self, queue: &QueueName) -> Result<()> {
        if self.known().naming_as_dead_letter_queue(queue).next().is_none() && !self.known().holds_letters(queue) {
            return Err(Code::TopologyConflict.with(format!(
                "{queue} was not declared by the gateway; to look through it, name it as the queue's dead_letter_queue"
            )));
        }
        if self.manager.is_temporary(queue).await {
            return Err(Code::TopologyConflict.with(format!(
                "{queue} is auto-delete or not durable, so looking through it could make the broker delete it"
            )));
        }
        self.streams.refuse_stream(&self.manager, queue).await
    }

    /// Whether a policy may have given one of the gateway's own dead-letter queues a delivery limit.
    async fn may_limit_dead_letters(&self, name: &QueueName) -> bool {
        let has_classic_source = name.dead_letter_source().is_some_and(|source| self.is_classic(&source));
        match &self.policy_check {
            _ if has_classic_source && self.manager.is_classic_dead_letters(name).await => false,
            Some(check) => !check.rules_out_delivery_limit(name).await,
            None => true,
        }
    }

    /// Opens a channel for reading a store. It is on the managing link, because the others wait for the catalog.
    pub(in crate::broker) async fn store_channel(&self, queue: &QueueName) -> Result<ConsumerChannel> {
        self.consumer_channel(self.manager.link().open().await, queue, Some(Headers::new()))
    }

    /// Takes a store's lock. `None` while another gateway has it.
    pub(in crate::broker) async fn try_lock_store(&self, lock: &QueueName) -> Result<Option<Lock>> {
        self.try_lock_on(lock.clone(), self.manager.link().open()).await
    }

    /// Opens a channel for consuming `consign.due` or `consign.held`.
    pub async fn due_channel(&self, queue: &QueueName) -> Result<ConsumerChannel> {
        if if_present(self.count_ready(queue).await)?.is_none() {
            self.redeclare_waits(queue).await?;
        }
        self.internal_channel(queue).await
    }

    /// Takes the lock `name`. `None` while another gateway has it.
    pub async fn try_lock(&self, name: QueueName) -> Result<Option<Lock>> {
        self.try_lock_on(name, self.consuming.open()).await
    }

    /// It waits for the consuming link, which is not up before the topology is declared.
    async fn count_ready(&self, queue: &QueueName) -> Result<usize> {
        self.consuming.connection().await.map_err(|error| error.explain(&self.name))?;
        let depth = self.manager.depth(queue).await;
        if depth.as_ref().is_err_and(|error| error.code == Code::QueueNotFound) {
            self.suspect(&Destination::Queue(queue.clone()));
        }
        Ok(depth?.ready)
    }

    fn is_classic(&self, queue: &QueueName) -> bool {
        self.known().queues().get(queue).is_some_and(|queue| queue.kind == QueueType::Classic)
    }

    /// The arguments that an existing queue has besides the gateway's own. `None` if it is not managed.
    async fn managed_arguments(&self, name: &QueueName) -> Result<Option<Headers>> {
        let known = self.known().queues().get(name).cloned();
        Ok(match (self.topology.queues.get(name), known.filter(|queue| queue.declare)) {
            (Some(queue), _) if queue.declare => (!self.declarer.is_in_conflict(name)).then(|| queue.arguments.clone()),
            (_, Some(queue)) => self.manager.is_declared_as(&queue).await?.then(|| queue.arguments.clone()),
            (Some(_), None) => None,
            (None, None) => {
                let is_managed = (name.is_dead_letters() && self.manager.ensure_dead_letters(name).await?)
                    || self.manager.has_default_arguments(name).await?;
                is_managed.then(Headers::new)
            }
        })
    }

    /// A channel on the consuming link itself, for a queue that has the gateway's default arguments.
    pub(in crate::broker) async fn internal_channel(&self, queue: &QueueName) -> Result<ConsumerChannel> {
        self.consumer_channel(self.consuming.open().await, queue, Some(Headers::new()))
    }

    /// `arguments` are those that a managed queue has besides the gateway's. They are `None` for any other queue.
    fn consumer_channel(
        &self,
        opened: Result<Channel, AmqpError>,
        queue: &QueueName,
        arguments: Option<Headers>,
    ) -> Result<ConsumerChannel> {
        let channel = opened.map_err(|error| error.explain(&self.name))?;
        let traits = self.traits(&channel, queue, arguments);
        Ok(ConsumerChannel::new(channel, self.manager.clone(), queue.clone(), traits))
    }

    /// How long the broker lets a delivery of `queue` stay unacked.
    pub fn consumer_timeout(&self, queue: &Queue) -> Duration {
        let arguments = queue.declare.then_some(&queue.arguments);
        match self.manager.link().latest_connection() {
            Some(connection) => self.consumer_timeout_on(&connection, arguments),
            None => arguments.map_or(self.consumer_timeout, Queue::consumer_timeout_in),
        }
    }

    /// `None` until the broker has been reached.
    pub fn honours_queue_consumer_timeout(&self) -> Option<bool> {
        self.manager.link().latest_connection().map(|connection| connection.honours_queue_consumer_timeout())
    }

    fn consumer_timeout_on(&self, connection: &Connection, arguments: Option<&Headers>) -> Duration {
        let honoured = arguments.filter(|_| connection.honours_queue_consumer_timeout());
        honoured.map_or(self.consumer_timeout, Queue::consumer_timeout_in)
    }

    fn traits(&self, channel: &Channel, queue: &QueueName, arguments: Option<Headers>) -> QueueTraits {
        let is_single =
            |arguments: &Headers| arguments.contains_key(Queue::SINGLE_CONSUMER) || self.known().is_ordered(queue);
        let allows_get = arguments.as_ref().is_some_and(|arguments| !is_single(arguments));
        QueueTraits {
            is_managed: arguments.is_some(),
            is_ordered: false,
            needs_keepalive: allows_get && !self.is_classic(queue),
            allows_get,
            expiry: arguments.as_ref().and_then(Queue::expiry_in),
            consumer_timeout: self.consumer_timeout_on(&channel.connection, arguments.as_ref()),
        }
    }
}
