//! Sends replies to direct reply-to addresses.
//!
//! RabbitMQ 3.10 closes the connection that publishes to an address which is made up, or whose node is not running. Any
//! publisher can put such an address in a request. So before 4.2 these replies share a connection with nothing else.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use lapin::options::BasicPublishOptions;
use tokio::{sync::Mutex, time::sleep};

use crate::{
    broker::{
        Broker, Outcome, Outgoing,
        link::connection::{Channel, Connection},
        wire::error::{AmqpError, INTERNAL_ERROR, call},
    },
    error::{Code, Error, Result},
};

const PURPOSE: &str = "direct replies";
const KEEP_CONNECTION: Duration = Duration::from_secs(10);

/// The channel that they share for now.
#[derive(Default)]
pub struct DirectReplies(Mutex<Weak<Channel>>);

async fn send_on(channel: &Channel, reply: Outgoing) -> Result<(), AmqpError> {
    let (address, (properties, body)) = (reply.key().into(), reply.stamp(0));
    let options = BasicPublishOptions::default();
    call(async { channel.basic_publish("".into(), address, options, &body, properties).await?.await }).await.map(drop)
}

async fn with_confirms(channel: Channel) -> Result<Channel, AmqpError> {
    call(channel.confirm_select(Default::default())).await.map(|()| channel)
}

impl Broker {
    /// Returns false if it is known to have reached nobody. The broker never says that one has arrived.
    pub async fn send_direct_reply(&self, reply: Outgoing) -> Result<bool> {
        let explain = |error: AmqpError| error.explain(&self.name);
        let link = self.publishing.connection().await.map_err(explain)?;
        if link.version < Some([4, 2, 0]) {
            reply.check_frame(link.amqp.configuration().frame_max() as usize)?;
            if let Some(channel) = self.channel_for_direct_replies(&link).await
                && send_on(&channel, reply.clone()).await.is_ok()
            {
                return Ok(true);
            }
            // Another reply may have closed that connection. Alone, this one shows whether it is at fault.
            if let Some(channel) = self.publishing.open_isolated(PURPOSE).await.map_err(explain)? {
                return match send_on(&with_confirms(channel).await.map_err(explain)?, reply).await {
                    Err(error) if error.code == Some(INTERNAL_ERROR) => Ok(false),
                    sent => sent.map(|()| true).map_err(explain),
                };
            }
        }
        match self.send_once(reply, false).await {
            // Some versions of RabbitMQ return every such reply, and others none.
            Outcome::Refused(Error { code: Code::QueueNotFound, .. }) => Ok(true),
            outcome => outcome.into_result().map(|()| true),
        }
    }

    async fn channel_for_direct_replies(&self, link: &Connection) -> Option<Arc<Channel>> {
        let mut shared = self.direct_replies.0.lock().await;
        if let Some(channel) = shared.upgrade().filter(|it| it.status().connected() && it.connection.is_usable()) {
            return Some(channel);
        }
        let connection = self.publishing.budget().connect_if_available(&link.node, PURPOSE, 1).await?;
        let channel = Arc::new(with_confirms(connection.first_channel().await.ok()?).await.ok()?);
        *shared = Arc::downgrade(&channel);
        let kept = channel.clone();
        tokio::spawn(async move {
            sleep(KEEP_CONNECTION).await;
            drop(kept);
        });
        Some(channel)
    }
}
