//! Reads the queue of one binding, for as long as that has listeners.

use std::{
    collections::{HashSet, VecDeque},
    convert::Infallible,
    sync::Arc,
    time::Duration,
};

use jiff::Timestamp;
use tokio::{
    sync::{broadcast, watch},
    time::{Instant, MissedTickBehavior, interval, sleep},
};

use super::{Broadcasts, CHECK_EVERY, Gap, Heard, Interest, losses::Losses, not_broadcast};
use crate::{
    broker::{Delivery, TemporaryBinding, TemporaryQueue},
    error::{Code, Error, Result},
    message::{Destination, MessageId, QueueName},
    quota::Permit,
    topology::Binding,
};

/// How many messages a listener may be behind.
const LISTENER_BACKLOG: usize = 1024;
/// How much may wait in the broker before the gateway gives it up.
const BROKER_BACKLOG_BYTES: usize = 64 << 20;
const REMEMBERED: usize = 1024;
const REOPEN_EVERY: Duration = Duration::from_millis(100);
const REOPEN_AFTER_REFUSAL: Duration = Duration::from_secs(1);

pub struct Feed {
    interest: Interest,
    pub events: broadcast::Sender<Result<Heard>>,
    /// Whether its queue is bound, or why not. It is `None` before the first try.
    bound: watch::Sender<Option<Result<()>>>,
    _place: Permit,
}

/// The hashes of the latest publishes. A gateway sends a message again if it has missed the confirm.
#[derive(Default)]
struct Seen {
    all: HashSet<u64>,
    order: VecDeque<u64>,
}

struct Source {
    name: QueueName,
    queue: TemporaryQueue,
    binding: TemporaryBinding,
    losses: Losses,
}

impl Seen {
    fn is_new(&mut self, delivery: &Delivery) -> bool {
        let Some(hash) = delivery.publish_hash(self.all.hasher()) else { return true };
        if !self.all.insert(hash) {
            return false;
        }
        if self.order.len() == REMEMBERED
            && let Some(oldest) = self.order.pop_front()
        {
            self.all.remove(&oldest);
        }
        self.order.push_back(hash);
        true
    }
}

impl Feed {
    pub fn new(interest: Interest, place: Permit) -> Self {
        Self {
            interest,
            events: broadcast::Sender::new(LISTENER_BACKLOG),
            bound: watch::Sender::new(None),
            _place: place,
        }
    }

    pub async fn until_bound(&self) -> Result<()> {
        let bound = self.bound.subscribe().wait_for(Option::is_some).await.ok().and_then(|bound| bound.clone());
        bound.unwrap_or_else(|| Err(Error::shutting_down()))
    }

    pub async fn run(self: Arc<Self>, shared: Arc<Broadcasts>) {
        let error = tokio::select! {
            error = self.keep_reading(&shared) => error,
            error = self.until_refused(&shared) => error,
            () = self.until_unused(&shared) => return,
        };
        self.leave_if(&shared, |_| true);
        self.bound.send_replace(Some(Err(error.clone())));
        let _ = self.events.send(Err(error));
    }

    fn leave_if(&self, shared: &Broadcasts, may_leave: impl FnOnce(&Self) -> bool) -> bool {
        let mut feeds = shared.feeds.lock();
        let leaves = may_leave(self);
        if leaves && feeds.remove(&self.interest.key()).is_some() && feeds.is_empty() {
            *shared.recent.lock() = Default::default();
            *shared.losses.lock() = None;
        }
        leaves
    }

    async fn until_unused(&self, shared: &Broadcasts) {
        while !self.leave_if(shared, |feed| feed.events.receiver_count() == 0) {
            self.events.closed().await;
        }
    }

    /// Returns when the exchange has been deleted through a gateway, or is no longer a broadcast one.
    async fn until_refused(&self, shared: &Broadcasts) -> Error {
        let exchange = &self.interest.exchange;
        let mut changes = shared.broker.known_changes();
        while shared.broker.known().is_broadcast(exchange) {
            let _ = changes.changed().await;
        }
        match shared.broker.known().exchanges().contains_key(exchange) {
            true => not_broadcast(exchange),
            false => Code::ExchangeNotFound.with(format!("{exchange} has been deleted")),
        }
    }

    /// It fails only if the first try does. After that it tries for as long as it has listeners.
    async fn keep_reading(&self, shared: &Broadcasts) -> Error {
        let mut source = match self.open(shared).await {
            Ok(source) => source,
            Err(error) => return error,
        };
        let mut seen = Seen::default();
        loop {
            self.bound.send_replace(Some(Ok(())));
            let Err(error) = self.read(shared, source, &mut seen).await;
            tracing::warn!(exchange = &*self.interest.exchange, %error, "listeners are missing messages");
            self.bound.send_replace(Some(Err(Code::BrokerUnavailable.with(error.detail))));
            self.tell(Heard::Missed(Gap::Disconnected));
            source = loop {
                match self.open(shared).await {
                    Ok(source) => break source,
                    Err(error) if error.code == Code::BrokerUnavailable => sleep(REOPEN_EVERY).await,
                    Err(_) => sleep(REOPEN_AFTER_REFUSAL).await,
                }
            };
            self.tell(Heard::Missed(Gap::Reconnected));
        }
    }

    /// Each try has a new queue, because the broker may still be sending half of the old one's messages to its lost consumer.
    async fn open(&self, shared: &Broadcasts) -> Result<Source> {
        let Interest { exchange, routing_key, arguments } = self.interest.clone();
        shared.broker.find(&Destination::Exchange(exchange.clone())).await?;
        let name = QueueName::listeners(MessageId::new(Timestamp::now()));
        let losses = shared.losses().await?;
        let queue = TemporaryQueue::open(&shared.broker, name.clone(), losses.queue.clone()).await?;
        let binding = Binding::new(exchange, Destination::Queue(name.clone()), routing_key, arguments);
        Ok(Source { name, queue, losses, binding: TemporaryBinding::new(shared.broker.clone(), binding).await? })
    }

    async fn read(&self, shared: &Broadcasts, mut source: Source, seen: &mut Seen) -> Result<Infallible> {
        let mut checks = interval(CHECK_EVERY);
        checks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let opened_at = Instant::now();
        let mut bound_at = opened_at;
        let mut largest = 0;
        loop {
            tokio::select! {
                deliveries = source.queue.next() => {
                    let deliveries = deliveries?;
                    largest = deliveries.iter().map(Delivery::weight).fold(largest, usize::max);
                    self.pass_on(shared, &deliveries, seen);
                    source.queue.ack(&deliveries).await?;
                }
                lost = source.losses.next() => self.tell(lost.map(|()| Heard::Missed(Gap::Slow))?),
                _ = checks.tick() => {
                    self.pass_on(shared, &source.queue.follow_link(&shared.broker).await?, seen);
                    if largest > 0 && source.queue.backlog().await? * std::mem::take(&mut largest) > BROKER_BACKLOG_BYTES {
                        shared.broker.manager().purge(&source.name).await?;
                        self.tell(Heard::Missed(Gap::Slow));
                    }
                    if shared.broker.found_deleted(&self.interest.exchange, opened_at) {
                        return Err(Code::ExchangeNotFound.with("the exchange was deleted from the broker"));
                    }
                    if bound_at.elapsed() >= shared.check_interval {
                        source.binding.renew().await?;
                        bound_at = Instant::now();
                    }
                }
            }
        }
    }

    fn pass_on(&self, shared: &Broadcasts, deliveries: &[Delivery], seen: &mut Seen) {
        for delivery in deliveries.iter().filter(|delivery| seen.is_new(delivery)) {
            let message = shared.recent.lock().add(delivery.received(), delivery.weight());
            self.tell(Heard::Message(message));
        }
    }

    fn tell(&self, heard: Heard) {
        let _ = self.events.send(Ok(heard));
    }
}
