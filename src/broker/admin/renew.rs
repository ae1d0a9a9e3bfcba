//! Keeps a policy with `expires` from deleting the wait queues.
//!
//! They have no consumers, and to a quorum queue neither a publish nor a declaration counts as a use. A `basic.get`
//! does. The message that it takes is requeued, and keeps its place and its expiry. If a delivery limit ends that, the
//! message goes to `consign.due` early and from there into another wait.

use std::time::Duration;

use lapin::options::{BasicGetOptions, BasicNackOptions};
use tokio::time::sleep;

use crate::{
    broker::{
        Broker, Manager,
        wire::{
            error::{AmqpError, call},
            waits,
        },
    },
    message::QueueName,
};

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
        match call(channel.basic_get((**queue).into(), BasicGetOptions::default())).await? {
            Some(message) => {
                let options = BasicNackOptions { requeue: true, multiple: false };
                call(channel.basic_nack(message.delivery_tag, options)).await
            }
            None => Ok(()),
        }
    });
    request.await
}
