//! Refusing to consume from streams.
//!
//! A stream keeps its messages after an ack and has no requeue, so each retry or release would append a duplicate.
//! AMQP does not reveal a queue's type. But a stream refuses a consumer that has a priority, and other queues refuse
//! one that has a stream offset.

use std::collections::HashSet;

use lapin::{
    options::{BasicConsumeOptions, BasicQosOptions},
    types::{AMQPValue, FieldTable},
};
use parking_lot::Mutex;

use crate::{
    broker::{
        Manager,
        wire::{
            error::{AmqpError, PRECONDITION_FAILED, call},
            fields,
            unquotable::Quoting,
        },
    },
    error::{Error, Result},
    message::QueueName,
};

const MAX_REMEMBERED: usize = 10_000;

/// Priority 0 is the default, so it changes nothing on other queues.
pub fn consume_arguments() -> FieldTable {
    let mut arguments = FieldTable::default();
    arguments.insert("x-priority".into(), AMQPValue::LongInt(0));
    arguments
}

/// The caller's error, if `error` is a stream's answer to [`consume_arguments`].
pub fn refusal(error: &AmqpError, queue: &QueueName) -> Option<Error> {
    (error.code == Some(PRECONDITION_FAILED) && error.text.contains("invalid arg 'x-priority'")).then(|| {
        Error::invalid(format!(
            "{queue} is a stream, which cannot be pulled from: an ack removes nothing, and each retry would append a \
             duplicate. Bind a quorum queue to the stream's exchange, and pull from that"
        ))
    })
}

/// A stream counts as empty, so a pull that does not wait would never consume, and never be refused. This finds out by
/// a consume that every type of queue refuses. That leaves an error in the broker's log, so it is done once a queue.
#[derive(Default)]
pub struct StreamCheck {
    not_streams: Mutex<HashSet<QueueName>>,
}

impl StreamCheck {
    pub async fn refuse_stream(&self, manager: &Manager, queue: &QueueName) -> Result<()> {
        if Quoting::Queue(queue).is_unquotable() || self.not_streams.lock().contains(queue) {
            return Ok(());
        }
        let mut arguments = consume_arguments();
        arguments.insert("x-stream-offset".into(), fields::text("next"));
        let consumed = manager.on_channel(false, |channel| async move {
            call(channel.basic_qos(1, BasicQosOptions::default())).await?;
            let options = BasicConsumeOptions::default();
            call(channel.basic_consume((**queue).into(), "probe".into(), options, arguments)).await?;
            channel.close().await
        });
        if let Some(error) = consumed.await.err().and_then(|error| refusal(&error, queue)) {
            return Err(error);
        }
        let mut not_streams = self.not_streams.lock();
        if not_streams.len() >= MAX_REMEMBERED {
            not_streams.clear();
        }
        not_streams.insert(queue.clone());
        Ok(())
    }
}
