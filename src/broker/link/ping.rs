//! Empty messages whose confirm shows that a quorum queue's majority is within reach.
//!
//! They do not go through the publisher, because they are needed before the publishing link is up: it waits for the
//! catalog, which is read under a [lock](crate::broker::admin::lock).

use std::{sync::Arc, time::Duration};

use lapin::{BasicProperties, options::BasicPublishOptions};
use tokio::{sync::Mutex, time::sleep};

use super::{
    Link,
    connection::{Channel, Connection},
};
use crate::{
    broker::wire::error::{AmqpError, NACKED, call},
    message::QueueName,
};

/// lapin tells of an alarm only through the connection's status.
const CHECK_FOR_ALARM_EVERY: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Pinged {
    Confirmed,
    /// The queue is missing. Among pings that are in flight at once, lapin may say this of the wrong one.
    Returned,
    /// The broker has an alarm.
    Blocked,
}

/// Sends pings on the publishing link's connection, which is the only one that an alarm may block.
pub struct Pinger {
    link: Link,
    channel: Mutex<Option<Arc<Channel>>>,
}

impl Pinger {
    pub fn new(link: Link) -> Self {
        Self { link, channel: Mutex::default() }
    }

    pub fn is_blocked(&self) -> bool {
        self.link.latest_connection().is_some_and(|connection| connection.is_blocked())
    }

    /// Lets a retired connection close.
    pub fn drop_retired_channel(&self) {
        if let Ok(mut kept) = self.channel.try_lock() {
            kept.take_if(|channel| !channel.is_usable());
        }
    }

    /// `id` becomes the message's `message_id`.
    pub async fn ping(&self, queue: &QueueName, id: &str) -> Result<Pinged, AmqpError> {
        loop {
            let connection = self.link.early_connection().await?;
            let send = async {
                match self.channel_on(&connection).await? {
                    Some(channel) => {
                        let pinged = ping_on(&channel, queue, id).await;
                        // The broker would nack again on this channel. It closes when the other pings on it have ended.
                        if pinged.as_ref().is_err_and(|error| error.code == Some(NACKED)) {
                            self.channel.lock().await.take_if(|kept| Arc::ptr_eq(kept, &channel));
                        }
                        pinged.map(Some)
                    }
                    None => Ok(None),
                }
            };
            if let Some(pinged) = unless_blocked(&connection, send).await.unwrap_or(Ok(Some(Pinged::Blocked)))? {
                return Ok(pinged);
            }
        }
    }

    /// `None` if the connection has just been retired.
    async fn channel_on(&self, connection: &Arc<Connection>) -> Result<Option<Arc<Channel>>, AmqpError> {
        let mut kept = self.channel.lock().await;
        kept.take_if(|channel| !channel.is_usable());
        if kept.is_none()
            && let Some(opened) = connection.open_channel().await
        {
            *kept = Some(opened?.confirming().await?.into());
        }
        Ok(kept.clone())
    }
}

/// It gets no answer during an alarm.
pub async fn ping_on(channel: &Channel, queue: &QueueName, id: &str) -> Result<Pinged, AmqpError> {
    let options = BasicPublishOptions { mandatory: true, immediate: false };
    let properties = BasicProperties::default().with_message_id(id.into());
    let send = async {
        let confirm = channel.basic_publish("".into(), (**queue).into(), options, &[], properties).await?;
        // lapin keeps a confirm that is dropped unread, for as long as its channel lives.
        Ok(tokio::spawn(confirm).await.ok())
    };
    let confirmation = call(send).await?.ok_or_else(|| AmqpError::new("the gateway is shutting down"))??;
    if confirmation.is_nack() {
        // The broker says this when it reaches no member of the queue.
        return Err(AmqpError::with_code(NACKED, format!("{queue} refused a ping")));
    }
    Ok(if confirmation.take_message().is_some() { Pinged::Returned } else { Pinged::Confirmed })
}

/// `None` if an alarm blocks the connection before `request` ends.
pub async fn unless_blocked<T>(connection: &Connection, request: impl Future<Output = T>) -> Option<T> {
    let blocked = async {
        while !connection.is_blocked() {
            sleep(CHECK_FOR_ALARM_EVERY).await;
        }
    };
    tokio::select! {
        biased;
        () = blocked => None,
        answer = request => Some(answer),
    }
}
