//! Asking whether a queue or an exchange exists.

use std::time::{Duration, Instant};

use lapin::{
    Channel, ExchangeKind,
    options::{BasicQosOptions, ChannelFlowOptions, ExchangeDeclareOptions, QueueDeclareOptions},
    types::FieldTable,
};

use crate::{
    broker::wire::{
        error::{AmqpError, call},
        unquotable::Quoting,
    },
    message::{ExchangeName, QueueName},
};

/// When a quorum queue does not answer within this time, the broker reports no messages and no consumers.
const BROKER_COUNT_TIMEOUT: Duration = Duration::from_millis(250);
const MAX_RECOUNTS: usize = 12;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Depth {
    pub ready: usize,
    pub consumers: usize,
}

/// Counts again while the broker seems to have given up on the queue.
pub async fn inspect(channel: &Channel, queue: &QueueName) -> Result<Depth, AmqpError> {
    for _ in 0..MAX_RECOUNTS {
        let began = Instant::now();
        let (depth, took) = (count_once(channel, queue).await?, began.elapsed());
        // Half of the timeout allows for a round trip that varies.
        let has_timed_out = depth == Depth::default()
            && took >= BROKER_COUNT_TIMEOUT
            && took >= round_trip(channel).await? + BROKER_COUNT_TIMEOUT / 2;
        if !has_timed_out {
            return Ok(depth);
        }
    }
    count_once(channel, queue).await
}

/// The time of a request that involves no queue, and changes nothing.
async fn round_trip(channel: &Channel) -> Result<Duration, AmqpError> {
    let began = Instant::now();
    call(channel.channel_flow(ChannelFlowOptions { active: true })).await.map(|_| began.elapsed())
}

/// It can be zero for a queue that is slow to answer.
pub async fn count_once(channel: &Channel, queue: &QueueName) -> Result<Depth, AmqpError> {
    let options = QueueDeclareOptions { passive: true, ..Default::default() };
    let found = call(channel.queue_declare((**queue).into(), options, FieldTable::default())).await;
    let found = found.map_err(|error| Quoting::Queue(queue).recover(error))?;
    Ok(Depth { ready: found.message_count() as usize, consumers: found.consumer_count() as usize })
}

/// Checks that a queue exists, without restarting its `x-expires` as a count would. With `nowait` the broker does not
/// ask the queue itself, and sends no answer. So the next request shows whether it has closed the channel.
pub async fn find_queue(channel: &Channel, queue: &QueueName) -> Result<(), AmqpError> {
    let options = QueueDeclareOptions { passive: true, nowait: true, ..Default::default() };
    let find = async {
        channel.queue_declare((**queue).into(), options, FieldTable::default()).await?;
        channel.basic_qos(0, BasicQosOptions::default()).await
    };
    call(find).await.map_err(|error| Quoting::Queue(queue).recover(error))
}

pub async fn find_exchange(channel: &Channel, exchange: &ExchangeName) -> Result<(), AmqpError> {
    let (options, kind) = (ExchangeDeclareOptions { passive: true, ..Default::default() }, ExchangeKind::Direct);
    let found = call(channel.exchange_declare((**exchange).into(), kind, options, FieldTable::default())).await;
    found.map_err(|error| Quoting::Exchange(exchange).recover(error))
}
