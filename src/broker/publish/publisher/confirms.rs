//! Sends in flight, and the matching of returns to them.
//!
//! lapin attaches a return to whichever confirm completes next, so an ack by itself proves nothing. A send's return
//! does arrive on a confirm that completed no later than its own. So every completed confirm is collected first,
//! returns are matched by the token in their headers, and only then is an ack believed. For the same reason no
//! confirm is dropped while another on its channel is still wanted.

use std::{
    collections::HashSet,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    task::{Context, Poll, Wake, Waker},
};

use futures_util::{FutureExt, StreamExt, future::BoxFuture, stream::FuturesUnordered};
use lapin::{Confirmation, options::BasicPublishOptions};

use crate::broker::{
    link::connection::Channel,
    wire::{
        error::AmqpError,
        outgoing::{Outgoing, header},
    },
};

#[derive(Debug)]
pub enum Reply {
    Routed,
    Returned,
    Nacked,
    Failed(AmqpError),
}

type Completed = (u64, lapin::Result<Confirmation>);

#[derive(Default)]
pub struct Confirms {
    pending: FuturesUnordered<BoxFuture<'static, Completed>>,
    returned: HashSet<u64>,
}

impl Confirms {
    /// Sends on one channel reach the broker in the order of these calls.
    pub fn send(&mut self, channel: Arc<Channel>, message: Box<Outgoing>, token: u64) {
        let may_crash = cfg!(debug_assertions) && !message.is_for_log();
        let mut confirm = async move {
            let (exchange, key) = (message.destination.exchange().into(), message.key().into());
            let (properties, body) = message.stamp(token);
            let options = BasicPublishOptions { mandatory: true, immediate: false };
            (token, async { channel.basic_publish(exchange, key, options, &body, properties).await?.await }.await)
        }
        .boxed();
        // The first poll is what queues the frames.
        if let Some(completed) = (&mut confirm).now_or_never() {
            confirm = std::future::ready(completed).boxed();
        }
        if may_crash {
            crate::crash::point("sent");
        }
        self.pending.push(confirm);
    }

    /// Waits for at least one send to end. Safe to cancel.
    pub async fn next(&mut self) -> Vec<(u64, Reply)> {
        let Some(first) = self.pending.next().await else { return std::future::pending().await };
        let mut completed = vec![first];
        self.collect(&mut completed);

        let mut replies = Vec::with_capacity(completed.len());
        for (token, result) in completed {
            let reply = match &result {
                Ok(confirmation) if confirmation.is_ack() => Reply::Routed,
                Ok(_) => Reply::Nacked,
                Err(error) => Reply::Failed(error.clone().into()),
            };
            self.returned.extend(result.ok().and_then(returned_token));
            replies.push((token, reply));
        }
        for (token, reply) in &mut replies {
            if self.returned.remove(token) {
                *reply = Reply::Returned;
            }
        }
        replies
    }

    /// Takes every confirm that has completed. `FuturesUnordered` may yield with some still ready, but then it wakes
    /// its caller first; only a `Pending` with no wake-up means that there are none.
    fn collect(&mut self, completed: &mut Vec<Completed>) {
        let woken = Arc::new(Flag::default());
        let waker = Waker::from(woken.clone());
        loop {
            match self.pending.poll_next_unpin(&mut Context::from_waker(&waker)) {
                Poll::Ready(Some(next)) => completed.push(next),
                Poll::Pending if woken.0.swap(false, Ordering::AcqRel) => {}
                Poll::Pending | Poll::Ready(None) => return,
            }
        }
    }
}

fn returned_token(confirmation: Confirmation) -> Option<u64> {
    let returned = confirmation.take_message()?;
    let token = returned.properties.headers().as_ref()?.inner().get(header::SEND)?.as_long_long_int()?;
    Some(token.cast_unsigned())
}

/// A waker that only records that it was woken.
#[derive(Default)]
struct Flag(AtomicBool);

impl Wake for Flag {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Ordering::Release);
    }
}
