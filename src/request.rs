//! Takes the replies to this gateway's requests from its one reply queue, and gives each to its caller.
//!
//! A request's correlation id begins with a random number, and only that picks the caller. So no caller can get another's
//! reply. The queue is declared for the first request, and goes when there has been none for a while.

use std::{collections::HashMap, sync::Arc, time::Duration};

use jiff::Timestamp;
use parking_lot::Mutex;
use prometheus_client::metrics::counter::Counter;
use tokio::{
    sync::{oneshot, watch},
    time::{Instant, interval, sleep, timeout},
};
use tokio_util::sync::CancellationToken;

use crate::{
    broker::{Broker, Delivery, Received, TemporaryQueue},
    error::{Code, Error, Result},
    message::{MessageId, QueueName, ShortText},
    quota::{Permit, Quota, Tenant},
    telemetry::{metrics::METRICS, spawn_vital},
};

const KEEP_IDLE_QUEUE: Duration = Duration::from_secs(60);
const CHECK_EVERY: Duration = Duration::from_millis(500);
/// Short, because a reply that comes before the queue is back is lost.
const REOPEN_EVERY: Duration = Duration::from_millis(50);
const REOPEN_AFTER_REFUSAL: Duration = Duration::from_secs(1);
/// A call about a queue whose node is lost can take a minute.
const REOPEN_TIMEOUT: Duration = Duration::from_secs(3);
/// About what a waiting request keeps in memory, once its body has gone.
const WAITING_BYTES: u64 = 2048;
const NUMBER_DIGITS: usize = 32;
const MAX_OWN_ID_BYTES: usize = ShortText::MAX_BYTES - NUMBER_DIGITS - 1;

/// The replies from one broker.
pub struct Replies {
    broker: Arc<Broker>,
    /// `limits.request_memory`.
    memory: Quota,
    calls: Mutex<Calls>,
    /// The reply queue, or why there is none. It is `None` before the first try.
    queue: watch::Sender<Option<Result<QueueName>>>,
    dropped: Counter,
    closed: CancellationToken,
}

#[derive(Default)]
struct Calls {
    waiting: HashMap<u128, (Tenant, oneshot::Sender<Result<Reply>>)>,
    /// When the last one ended. It is `None` while no task reads the queue.
    active_at: Option<Instant>,
}

pub struct Reply {
    /// Its correlation id is the one that the caller chose.
    pub message: Received,
    _permit: Permit,
}

/// One caller's wait. Dropping it leaves nothing in the gateway.
pub struct Call {
    replies: Arc<Replies>,
    number: u128,
    own_id: Option<ShortText>,
    correlation_id: ShortText,
    reply: oneshot::Receiver<Result<Reply>>,
    _permit: Permit,
}

fn correlation_id(number: u128, own_id: Option<&str>) -> Result<ShortText> {
    let text = own_id.map_or_else(|| format!("{number:032x}"), |own| format!("{number:032x}:{own}"));
    ShortText::new(&text)
        .map_err(|_| Error::invalid(format!("correlation_id: in a request it has at most {MAX_OWN_ID_BYTES} bytes")))
}

fn number_in(correlation_id: &str) -> Option<u128> {
    u128::from_str_radix(correlation_id.get(..NUMBER_DIGITS)?, 16).ok()
}

impl Replies {
    pub fn new(broker: Arc<Broker>, memory: Quota) -> Arc<Self> {
        Arc::new(Self {
            dropped: METRICS.dropped_replies(broker.name()),
            broker,
            memory,
            calls: Mutex::default(),
            queue: watch::Sender::new(None),
            closed: CancellationToken::new(),
        })
    }

    /// `own_id` is the correlation id that the caller has chosen.
    pub fn begin(self: &Arc<Self>, tenant: Tenant, own_id: Option<ShortText>) -> Result<Call> {
        let number = rand::random();
        let correlation_id = correlation_id(number, own_id.as_deref())?;
        let permit = self.memory.take(tenant, WAITING_BYTES)?;
        let (sender, reply) = oneshot::channel();
        let mut calls = self.calls.lock();
        calls.waiting.insert(number, (tenant, sender));
        if calls.active_at.replace(Instant::now()).is_none() {
            let replies = self.clone();
            spawn_vital(async move { _ = replies.closed.run_until_cancelled(replies.read_until_idle()).await });
        }
        Ok(Call { replies: self.clone(), number, own_id, correlation_id, reply, _permit: permit })
    }

    pub fn waiting(&self) -> usize {
        self.calls.lock().waiting.len()
    }

    pub fn count_dropped(&self) {
        self.dropped.inc();
    }

    /// Waits up to `grace` for the replies that are due, and then gives up on the rest.
    pub async fn close(&self, grace: Duration) {
        let give_up_at = Instant::now() + grace;
        while self.waiting() > 0 && Instant::now() < give_up_at {
            sleep(REOPEN_EVERY).await;
        }
        self.closed.cancel();
        self.calls.lock().waiting.clear();
    }

    async fn read_until_idle(&self) {
        // The name of a lost queue, to which the requests that are waiting will be answered.
        let mut lost: Option<QueueName> = None;
        while !self.retire_if_idle() {
            let name = lost.clone().unwrap_or_else(|| QueueName::replies(MessageId::new(Timestamp::now())));
            let was_down = self.is_broker_down();
            let opened = match lost {
                Some(_) => self.reopen(&name).await,
                None => TemporaryQueue::open(&self.broker, name.clone(), QueueName::probe()).await,
            };
            match opened {
                Ok(queue) => {
                    self.queue.send_replace(Some(Ok(name.clone())));
                    let Err(error) = self.read(queue).await else { return };
                    tracing::warn!(broker = &**self.broker.name(), %error, "the reply queue was lost");
                    self.queue.send_replace(None);
                    lost = Some(name);
                }
                Err(error) => {
                    let is_refusal = error.code != Code::BrokerUnavailable;
                    self.queue.send_replace(lost.is_none().then_some(Err(error)));
                    sleep(if is_refusal && lost.is_none() { REOPEN_AFTER_REFUSAL } else { REOPEN_EVERY }).await;
                    // If the broker is there and cannot give that name again, its queue is on a lost node.
                    lost = lost.filter(|_| was_down || self.is_broker_down());
                }
            }
        }
    }

    fn is_broker_down(&self) -> bool {
        matches!(self.broker.trouble(), Some((false, _)))
    }

    /// It is deleted first. The broker may not have noticed the loss, and would go on giving replies to the lost consumer.
    async fn reopen(&self, name: &QueueName) -> Result<TemporaryQueue> {
        let reopen = async {
            self.broker.delete_temporary(name).await?;
            TemporaryQueue::open(&self.broker, name.clone(), QueueName::probe()).await
        };
        timeout(REOPEN_TIMEOUT, reopen).await.map_err(|_| Code::BrokerUnavailable.with("the broker did not answer"))?
    }

    /// Ends without an error when the queue is no longer needed.
    async fn read(&self, mut queue: TemporaryQueue) -> Result<()> {
        let mut checks = interval(CHECK_EVERY);
        loop {
            tokio::select! {
                deliveries = queue.next() => {
                    let deliveries = deliveries?;
                    deliveries.iter().for_each(|delivery| self.deliver(delivery));
                    queue.ack(&deliveries).await?;
                }
                _ = checks.tick() => {
                    if self.retire_if_idle() {
                        return Ok(());
                    }
                    queue.follow_link(&self.broker).await?.iter().for_each(|delivery| self.deliver(delivery));
                }
            }
        }
    }

    /// If this is true, the task must end. The next request starts another.
    fn retire_if_idle(&self) -> bool {
        let mut calls = self.calls.lock();
        let is_idle = calls.waiting.is_empty() && calls.active_at.is_some_and(|at| at.elapsed() >= KEEP_IDLE_QUEUE);
        if is_idle {
            calls.active_at = None;
            self.queue.send_replace(None);
        }
        is_idle
    }

    fn deliver(&self, delivery: &Delivery) {
        let message = delivery.received();
        let number = message.properties.correlation_id.as_deref().and_then(number_in);
        let Some((tenant, caller)) = number.and_then(|number| self.calls.lock().waiting.remove(&number)) else {
            return self.count_dropped();
        };
        let reply = match self.memory.take(tenant, delivery.weight() as u64) {
            Ok(permit) => Ok(Reply { message, _permit: permit }),
            Err(full) => Err(Code::ReplyDropped.with(format!("the reply came, and was dropped: {}", full.detail))),
        };
        let has_room = reply.is_ok();
        if caller.send(reply).is_err() || !has_room {
            self.count_dropped();
        }
    }
}

impl Call {
    pub fn correlation_id(&self) -> ShortText {
        self.correlation_id.clone()
    }

    /// The `reply_to` of the request. It waits while the broker is unavailable.
    pub async fn address(&self) -> Result<ShortText> {
        let is_settled = |queue: &Option<Result<QueueName>>| {
            matches!(
                queue,
                Some(Ok(_) | Err(Error { code: Code::Forbidden | Code::InvalidRequest | Code::BrokerRefused, .. }))
            )
        };
        let mut queue = self.replies.queue.subscribe();
        let settled = self.replies.closed.run_until_cancelled(queue.wait_for(is_settled)).await;
        let queue = settled.and_then(|queue| queue.ok()?.clone()).ok_or_else(Error::shutting_down)?;
        ShortText::new(&queue.map_err(|error| error.at("the gateway's reply queue"))?)
    }

    /// Safe to cancel.
    pub async fn reply(&mut self) -> Result<Reply> {
        let stopped = |_| {
            Code::ReplyTimeout.with("the gateway stopped before a reply came; a server may have handled the request")
        };
        let mut reply = (&mut self.reply).await.map_err(stopped)??;
        reply.message.properties.correlation_id = self.own_id.clone();
        Ok(reply)
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        let mut calls = self.replies.calls.lock();
        calls.waiting.remove(&self.number);
        calls.active_at = calls.active_at.map(|_| Instant::now());
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn only_the_gateways_number_picks_a_caller(number: u128, other: u128, own in ".{0,240}", any_text in ".{0,40}") {
            for own in [own, format!("{other:032x}")] {
                let found = correlation_id(number, Some(&own)).ok().map(|id| number_in(&id));
                prop_assert_eq!(found, (own.len() <= MAX_OWN_ID_BYTES).then_some(Some(number)));
            }
            prop_assert_ne!(number_in(&any_text), Some(number));
        }
    }
}
