//! One consumer's deliveries.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use futures_util::{FutureExt, Stream, StreamExt, future::BoxFuture};
use lapin::options::BasicCancelOptions;
use tokio::time::{Instant, Sleep, sleep};

use crate::{
    broker::{
        Delivery, Manager,
        wire::error::{AmqpError, CALL_TIMEOUT},
    },
    error::Result,
};

/// The stream ends after [`Self::cancel`], or when the broker cancels the consumer because its queue was deleted.
///
/// Read it to its end. Dropping it would cancel it too, but leave unacked whatever it had been sent.
pub struct Consumer {
    deliveries: lapin::Consumer,
    channel: lapin::Channel,
    manager: Arc<Manager>,
    /// Until the broker has answered it.
    cancel: Option<BoxFuture<'static, lapin::Result<()>>>,
    /// The answer to a cancel comes after every delivery, however many. So each delivery restarts this timeout.
    timeout: Option<Pin<Box<Sleep>>>,
}

impl Consumer {
    pub(super) fn new(deliveries: lapin::Consumer, channel: lapin::Channel, manager: Arc<Manager>) -> Self {
        Self { deliveries, channel, manager, cancel: None, timeout: None }
    }

    /// The cancel is sent when the stream is next polled.
    pub fn cancel(&mut self) {
        let (channel, name) = (self.channel.clone(), self.deliveries.tag());
        self.cancel = Some(async move { channel.basic_cancel(name, BasicCancelOptions::default()).await }.boxed());
        self.timeout = Some(Box::pin(sleep(CALL_TIMEOUT)));
    }

    fn poll_delivery(&mut self, context: &mut Context<'_>) -> Poll<Result<Option<Delivery>, AmqpError>> {
        if let Some(Poll::Ready(answer)) = self.cancel.as_mut().map(|cancel| cancel.poll_unpin(context)) {
            self.cancel = None;
            answer?;
        }
        if let Poll::Ready(next) = self.deliveries.poll_next_unpin(context) {
            if let Some(timeout) = &mut self.timeout {
                timeout.as_mut().reset(Instant::now() + CALL_TIMEOUT);
            }
            return Poll::Ready(Ok(next.transpose()?.map(Delivery::from)));
        }
        let Some(timeout) = &mut self.timeout else { return Poll::Pending };
        ready!(timeout.poll_unpin(context));
        Poll::Ready(Err(AmqpError::new("no answer to a cancel")))
    }
}

impl Stream for Consumer {
    type Item = Result<Delivery>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let polled = ready!(self.poll_delivery(context));
        Poll::Ready(polled.map_err(|error| self.manager.explain(&error)).transpose())
    }
}
