//! One listener's place in its feed.

use std::sync::Weak;

use prometheus_client::metrics::counter::Counter;
use tokio::sync::broadcast::{
    Receiver,
    error::{RecvError, TryRecvError},
};

use super::Broadcast;
use crate::error::{Error, Result};

#[derive(Clone)]
pub enum Heard {
    /// It is gone if the listener takes too long to read it.
    Message(Weak<Broadcast>),
    Missed(Gap),
    /// Nothing has come for a while.
    Heartbeat,
}

/// Why a listener may have missed messages.
#[derive(Clone, Copy, PartialEq)]
pub enum Gap {
    Slow,
    Disconnected,
    Reconnected,
}

impl Gap {
    pub fn name(self) -> &'static str {
        match self {
            Self::Slow => "slow",
            Self::Disconnected => "disconnected",
            Self::Reconnected => "reconnected",
        }
    }

    pub fn detail(self) -> &'static str {
        match self {
            Self::Slow => "messages came faster than they were read, and some were skipped",
            Self::Disconnected => "the gateway has lost its queue in the broker; messages are missed until it is back",
            Self::Reconnected => "messages come again; any that were published meanwhile were missed",
        }
    }
}

pub struct Listener {
    /// An error is the last of them.
    events: Receiver<Result<Heard>>,
    /// What follows the gap that it has just been told of.
    after_gap: Option<Result<Heard>>,
    gaps: Counter,
}

impl Listener {
    pub(super) fn new(events: Receiver<Result<Heard>>, gaps: Counter) -> Self {
        Self { events, after_gap: None, gaps }
    }

    /// Safe to cancel.
    pub async fn next(&mut self) -> Result<Heard> {
        let event = match self.after_gap.take() {
            Some(event) => event,
            None => match self.events.recv().await {
                Ok(event) => event,
                Err(RecvError::Lagged(_)) => Ok(Heard::Missed(Gap::Slow)),
                Err(RecvError::Closed) => Err(Error::shutting_down()),
            },
        };
        let heard = if is_lost(&event) { self.skip_lost() } else { event? };
        self.gaps.inc_by(matches!(heard, Heard::Missed(_)).into());
        Ok(heard)
    }

    /// One notice covers all the lost messages in a row. It comes after the last of them was published.
    fn skip_lost(&mut self) -> Heard {
        self.after_gap = loop {
            match self.events.try_recv() {
                Ok(event) if !is_lost(&event) => break Some(event),
                Ok(_) | Err(TryRecvError::Lagged(_)) => {}
                Err(TryRecvError::Empty | TryRecvError::Closed) => break None,
            }
        };
        Heard::Missed(Gap::Slow)
    }
}

fn is_lost(event: &Result<Heard>) -> bool {
    match event {
        Ok(Heard::Message(message)) => message.strong_count() == 0,
        Ok(Heard::Missed(gap)) => *gap == Gap::Slow,
        _ => false,
    }
}
