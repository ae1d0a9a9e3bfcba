//! A lock that every gateway on a broker sees: an exclusive queue. The queue is also auto-delete and has one consumer,
//! so the lock ends with its channel, as a scan's hold on its messages does.
//!
//! Channels of one connection do not exclude each other. Callers in one gateway need a local lock as well.

use lapin::{
    Consumer,
    options::{BasicConsumeOptions, QueueDeclareOptions, QueueDeleteOptions},
    types::FieldTable,
};

use super::{
    connection::Channel,
    error::{AmqpError, RESOURCE_LOCKED, call},
    fields,
    link::Link,
};
use crate::message::{QueueName, Value};

/// Frees the lock if its channel closes before the consumer has started.
const UNUSED_EXPIRY_MILLIS: i64 = 10_000;

pub struct Lock {
    channel: Channel,
    name: QueueName,
    _consumer: Consumer,
}

impl Lock {
    /// `None` while another gateway has it.
    pub(super) async fn take(link: &Link, name: QueueName) -> Result<Option<Self>, AmqpError> {
        let channel = link.open().await?;
        Ok(hold(&channel, &name).await?.map(|consumer| Self { channel, name, _consumer: consumer }))
    }

    /// Dropping it does the same, a moment later.
    pub async fn release(self) {
        let _ = call(self.channel.queue_delete((*self.name).into(), QueueDeleteOptions::default())).await;
    }
}

/// Takes the lock for as long as `channel` is open and the consumer is kept. `None` while another gateway has it.
pub(super) async fn hold(channel: &Channel, name: &QueueName) -> Result<Option<Consumer>, AmqpError> {
    let options = QueueDeclareOptions { exclusive: true, auto_delete: true, ..Default::default() };
    let (kind, expiry) = (Value::Text("classic".into()), Value::Int(UNUSED_EXPIRY_MILLIS));
    let arguments = fields::table(&[("x-queue-type".into(), kind), ("x-expires".into(), expiry)].into());
    match call(channel.queue_declare((**name).into(), options, arguments)).await {
        Err(AmqpError { code: Some(RESOURCE_LOCKED), .. }) => return Ok(None),
        declared => declared?,
    };
    let (options, arguments) = (BasicConsumeOptions::default(), FieldTable::default());
    match call(channel.basic_consume((**name).into(), "lock".into(), options, arguments)).await {
        // This connection had just let go of it, and the broker has deleted it since the declaration. Another
        // gateway may have taken it already.
        Err(error) if error.is_not_found() || error.code == Some(RESOURCE_LOCKED) => Ok(None),
        consumed => consumed.map(Some),
    }
}
