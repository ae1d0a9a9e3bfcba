//! A lock that every gateway on a broker sees: a quorum queue with a single active consumer.
//!
//! A contender consumes, and publishes a *token*. It holds the lock if the token comes back, because only the active
//! consumer receives any. The lock follows the queue's majority, so it passes on when the holder's node dies or is cut off.
//!
//! The broker does not tell a holder that it has lost the lock. So the holder *checks* with another token, and keeps the
//! last one unacked. If the broker ever takes the lock away, it requeues that token. Whoever holds the lock next gets it,
//! and leaves one in its place. So a token that is delivered again shows a loss even if the lock has come back since.
//!
//! # During an alarm
//!
//! No token can be published, and yet pulls and deletions must work, because they are what ends an alarm. A contender
//! then holds the lock if it has found no consumer before it began to consume. It makes those two steps one by a *claim*,
//! which is an exclusive queue. A claim is held for no longer than that, because an exclusive queue outlives its node.

use std::{sync::Arc, time::Duration};

use futures_util::{FutureExt, StreamExt};
use lapin::{
    Consumer,
    message::Delivery,
    options::{BasicAckOptions, QueueDeclareOptions},
    types::FieldTable,
};
use tokio::time::{Instant, sleep};

use super::{
    lookup::{Depth, count_once, inspect},
    topology,
};
use crate::{
    broker::{
        Broker, Manager,
        link::{
            connection::Channel,
            ping::{Pinged, Pinger},
        },
        wire::{
            error::{AmqpError, RESOURCE_LOCKED, call},
            fields,
        },
    },
    error::{Code, Error, Result},
    message::{QueueName, Value},
};

/// A lock that was just released can still show its consumer. So it is counted this often, with this pause.
const COUNTS: usize = 3;
const RECOUNT_PAUSE: Duration = Duration::from_millis(10);
/// How many tokens are sent before the lock counts as another's. A holder that is leaving may have taken the first.
const TOKENS: usize = 2;
/// How long a confirmed token may take to arrive. A contender that gives up too early only tries again.
const CONTENDER_PATIENCE: Duration = Duration::from_millis(200);
const HOLDER_PATIENCE: Duration = Duration::from_secs(2);
const CHECK_EVERY: Duration = Duration::from_secs(5);
const CLAIM_EXPIRY_MILLIS: i64 = 10_000;
/// A claim that lasts longer is taken to be on a node that has died.
const CLAIM_WAIT: Duration = Duration::from_secs(3);
const CLAIM_PAUSE: Duration = Duration::from_millis(100);

/// Dropping it releases the lock.
pub struct Lock {
    name: QueueName,
    channel: Channel,
    tokens: Consumer,
    pinger: Arc<Pinger>,
    /// The tag of the token that is unacked.
    kept: Option<u64>,
    /// Whether a token of its own has come, and with it all that earlier holders had left.
    is_established: bool,
}

#[derive(PartialEq)]
enum Verdict {
    Held,
    NotHeld,
    /// The broker has an alarm, and nothing shows that the lock is lost.
    Unknown,
}

impl Broker {
    /// Takes the lock `name`, on a channel that `open` opens. `None` while it is held, also by this gateway.
    ///
    /// That channel should share its connection with those that the lock guards, so that they are lost together.
    pub(in crate::broker) async fn try_lock_on(
        &self,
        name: QueueName,
        open: impl Future<Output = Result<Channel, AmqpError>>,
    ) -> Result<Option<Lock>> {
        match count(&self.manager, &name).await? {
            Depth { consumers: 1.., .. } => return Ok(None),
            // The last holder's token shows that the queue works.
            Depth { ready: 1.., .. } => {}
            _ => self.manager.declare_lock(&name).await?,
        }
        let contend = async {
            let channel = open.await?;
            if self.pinger.is_blocked() {
                return self.take_without_token(name, channel).await;
            }
            let mut lock = self.consume_tokens(name, channel).await?;
            Ok((lock.send_tokens(CONTENDER_PATIENCE).await? == Verdict::Held).then_some(lock))
        };
        match contend.await {
            // It has just expired, or another gateway has the claim.
            Err(error) if error.is_not_found() || error.code == Some(RESOURCE_LOCKED) => Ok(None),
            taken => taken.map_err(|error| error.explain(&self.name)),
        }
    }

    async fn take_without_token(&self, name: QueueName, channel: Channel) -> Result<Option<Lock>, AmqpError> {
        claim(&channel, &name).await?;
        if inspect(&channel, &name).await?.consumers > 0 {
            return channel.delete_queue(&name.claim()).await.map(|()| None);
        }
        // The channel deletes only after the queue has registered the consumer.
        let lock = self.consume_tokens(name, channel).await?;
        lock.channel.delete_queue(&lock.name.claim()).await.map(|()| Some(lock))
    }

    async fn consume_tokens(&self, name: QueueName, channel: Channel) -> Result<Lock, AmqpError> {
        let tokens = call(channel.consume(&name, "lock", FieldTable::default())).await?;
        Ok(Lock { name, channel, tokens, pinger: self.pinger.clone(), kept: None, is_established: false })
    }

    /// Deletes the locks of a queue that is gone. They would expire, but count towards a limit of queues until then.
    pub async fn delete_locks(&self, queue: &QueueName) {
        for name in [queue.owner_lock(), queue.scan_lock()] {
            if let Err(error) = self.manager.delete_lock(&name).await {
                tracing::debug!(%error, "a lock could not be deleted");
            }
        }
    }
}

/// Saves a contender from waiting for a token. A queue with a single active consumer counts none on a node that is lost.
/// A lock that is missing counts as empty.
async fn count(manager: &Manager, name: &QueueName) -> Result<Depth> {
    let count = async || crate::broker::if_present(manager.depth(name).await).map(Option::unwrap_or_default);
    for _ in 1..COUNTS {
        match count().await? {
            Depth { consumers: 1.., .. } => sleep(RECOUNT_PAUSE).await,
            free => return Ok(free),
        }
    }
    count().await
}

/// It fails with `RESOURCE_LOCKED` while another connection has the claim.
async fn claim(channel: &Channel, lock: &QueueName) -> Result<(), AmqpError> {
    let options = QueueDeclareOptions { exclusive: true, ..Default::default() };
    let kind = ("x-queue-type".into(), Value::Text("classic".into()));
    let arguments = fields::table(&[kind, ("x-expires".into(), Value::Int(CLAIM_EXPIRY_MILLIS))].into());
    call(channel.queue_declare((*lock.claim()).into(), options, arguments)).await.map(drop)
}

impl Manager {
    /// Returns when the queue can be consumed. The broker answers a second declaration before the first has started the
    /// queue, and a consume at that time closes its connection. So declarations take turns by the claim.
    ///
    /// A refusal at the vhost's limit of queues has the code `broker-refused`.
    async fn declare_lock(&self, name: &QueueName) -> Result<()> {
        let _turn = self.claims.acquire(name.clone(), 1).await;
        let give_up_at = Instant::now() + CLAIM_WAIT;
        let is_claimed = loop {
            match self.claim(name).await {
                Err(error) if error.code == Some(RESOURCE_LOCKED) && Instant::now() < give_up_at => {
                    sleep(CLAIM_PAUSE).await
                }
                claimed => break claimed.is_ok(),
            }
        };
        let declared = self.run(&topology::lock_declaration(name.clone())).await;
        if is_claimed {
            self.release_claim(name).await;
        }
        declared.map_err(|error| self.explain(&error))
    }

    /// Leaves a lock that is claimed, because deleting a quorum queue during its declaration or another deletion closes a
    /// connection. At the vhost's limit of queues, nobody can have a claim.
    async fn delete_lock(&self, name: &QueueName) -> Result<(), AmqpError> {
        let Some(_turn) = self.claims.try_acquire(name.clone(), 1) else { return Ok(()) };
        let is_claimed = match self.claim(name).await {
            Err(error) if error.code == Some(RESOURCE_LOCKED) => return Err(error),
            claimed => claimed.is_ok(),
        };
        let deleted = self.on_channel(false, |channel| async move { channel.delete_queue(name).await }).await;
        if is_claimed {
            self.release_claim(name).await;
        }
        deleted
    }

    async fn claim(&self, lock: &QueueName) -> Result<(), AmqpError> {
        self.on_channel(false, |channel| async move { claim(&channel, lock).await }).await
    }

    async fn release_claim(&self, lock: &QueueName) {
        let _ = self.on_channel(false, |channel| async move { channel.delete_queue(&lock.claim()).await }).await;
    }
}

impl Lock {
    /// Fails unless the lock has been held ever since it was taken. Call it before relying on what was done under it.
    pub async fn check(&mut self) -> Result<()> {
        match self.send_tokens(HOLDER_PATIENCE).await {
            Ok(Verdict::Held | Verdict::Unknown) => Ok(()),
            Ok(Verdict::NotHeld) => Err(lost("the broker has taken it away")),
            Err(error) => Err(lost(&error.text)),
        }
    }

    /// Runs `work`, and then releases the lock. It fails if the lock was lost meanwhile.
    pub async fn hold_for<T>(mut self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let result = match work.await {
            Ok(done) => self.check().await.map(|()| done),
            failed => failed,
        };
        self.release().await;
        result
    }

    /// Returns when the lock is known to be lost. A token that is not confirmed does not show that.
    pub(in crate::broker) async fn until_lost(&mut self) {
        loop {
            let verdict = tokio::select! {
                verdict = self.receive(None) => verdict,
                () = sleep(CHECK_EVERY) => self.send_tokens(HOLDER_PATIENCE).await,
            };
            if !self.channel.is_open() || verdict.is_ok_and(|verdict| verdict == Verdict::NotHeld) {
                return;
            }
        }
    }

    /// Unlike a drop, it waits until the broker has closed the lock's channel.
    pub async fn release(self) {
        let _ = self.channel.close().await;
    }

    async fn send_tokens(&mut self, patience: Duration) -> Result<Verdict, AmqpError> {
        let id = format!("{:032x}", rand::random::<u128>());
        let (pinger, name, channel) = (self.pinger.clone(), self.name.clone(), self.channel.amqp.clone());
        let give_up = async {
            for _ in 0..TOKENS {
                if pinger.ping(&name, &id).await? == Pinged::Blocked {
                    return Ok(Verdict::Unknown);
                }
                // A round trip on the lock's own channel, whose connection may be busy with large deliveries.
                count_once(&channel, &name).await?;
                sleep(patience).await;
            }
            Ok(Verdict::NotHeld)
        };
        tokio::select! {
            biased;
            verdict = self.receive(Some(&id)) => verdict,
            verdict = give_up => verdict,
        }
    }

    /// Takes tokens until the one named `wanted` has come, or a loss shows. Safe to cancel.
    async fn receive(&mut self, wanted: Option<&str>) -> Result<Verdict, AmqpError> {
        // The broker ends the stream when the queue is deleted.
        while let Some(token) = self.tokens.next().await {
            let Delivery { delivery_tag, redelivered, properties, .. } = token?;
            if redelivered && self.is_established {
                break;
            }
            if let Some(earlier) = self.kept.replace(delivery_tag) {
                // The first poll is what queues the frame.
                let _ = self.channel.basic_ack(earlier, BasicAckOptions::default()).now_or_never();
            }
            // A queue delivers what was requeued before anything new.
            if !redelivered && wanted.is_some() && properties.message_id().as_ref().map(|id| id.as_str()) == wanted {
                self.is_established = true;
                return Ok(Verdict::Held);
            }
        }
        Ok(Verdict::NotHeld)
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        self.channel.abort();
    }
}

fn lost(cause: &str) -> Error {
    Code::BrokerUnavailable.with(format!("the gateway has lost a lock in the broker ({cause}); try again shortly"))
}
