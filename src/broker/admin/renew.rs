//! Keeps a policy with `expires` from deleting the wait queues.
//!
//! They have no consumers, and to a quorum queue neither a publish nor a declaration counts as a use. A `basic.get`
//! does. The message that it takes is requeued, and keeps its place and its expiry. If a delivery limit ends that, the
//! message goes to `consign.due` early and from there into another wait.

use std::time::Duration;

use futures_util::TryStreamExt;
use lapin::{
    options::{BasicCancelOptions, BasicGetOptions, BasicNackOptions, BasicQosOptions},
    types::FieldTable,
};
use tokio::time::{Instant, sleep};

use super::lookup::count_once;
use crate::{
    broker::{
        Broker, Manager,
        link::connection::Channel,
        wire::{
            error::{AmqpError, call},
            waits,
        },
    },
    message::QueueName,
};

const REQUEUE: BasicNackOptions = BasicNackOptions { requeue: true, multiple: false };

/// Gateways take turns. Two at once would take two messages from one queue, which could go back in the wrong order.
pub async fn renew_repeatedly(broker: &Broker, interval: Duration) {
    let manager = broker.manager();
    let mut missed_last_turn = false;
    loop {
        // Gateways that started together would otherwise meet every time.
        sleep(interval.mul_f64(rand::random_range(0.75..1.0))).await;
        let lock = broker.try_lock_on(QueueName::renewal_lock(), manager.link().open()).await.ok().flatten();
        // The broker may refuse the lock's queue, or not have noticed yet that the holder's node is lost.
        if lock.is_some() || missed_last_turn {
            renew(manager).await;
        }
        missed_last_turn = lock.is_none();
    }
}

async fn renew(manager: &Manager) {
    for queue in (0..waits::LEVELS).map(QueueName::wait) {
        if let Err(error) = get_and_requeue(manager, &queue).await {
            tracing::debug!(%error, queue = &*queue, "a wait queue could not be renewed");
        }
    }
}

async fn get_and_requeue(manager: &Manager, queue: &QueueName) -> Result<(), AmqpError> {
    // A get closes its connection when the queue's leader has just died.
    let request = manager.on_channel(manager.link().budget().is_ample(), |channel| async move {
        let began = Instant::now();
        let depth = count_once(&channel, queue).await?;
        match call(channel.basic_get((**queue).into(), BasicGetOptions::default())).await? {
            Some(message) => call(channel.basic_nack(message.delivery_tag, REQUEUE)).await,
            // After that long the count may be wrong, or a message may have come and expired since.
            None if depth.ready > 0 || began.elapsed() >= waits::length(0) => {
                call(resume_dead_lettering(&channel, queue)).await
            }
            None => Ok(()),
        }
    });
    request.await
}

/// A get that comes just before the queue's own timer expires the last message, but does not dead-letter it. It would
/// stay until the next publish to that queue. Starting a consumer sends it on.
async fn resume_dead_lettering(channel: &Channel, queue: &QueueName) -> lapin::Result<()> {
    channel.basic_qos(1, BasicQosOptions::default()).await?;
    let mut consumer = channel.consume(queue, "", FieldTable::default()).await?;
    channel.basic_cancel(consumer.tag(), BasicCancelOptions::default()).await?;
    while let Some(delivery) = consumer.try_next().await? {
        channel.basic_nack(delivery.delivery_tag, REQUEUE).await?;
    }
    Ok(())
}
