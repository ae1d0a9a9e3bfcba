//! Lists and unblocks the groups of an ordered queue, on whichever replica owns it.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use tokio::time::timeout;

use super::Backend;
use crate::{
    cluster::{MessageFrame, PROMPT, Peer, Relay, call},
    consume::{Group, GroupPage, GroupQuery, Pull, Unblock},
    error::{Code, Error, Result},
    gate::Gate,
    journal::Attempts,
    message::QueueName,
};

/// It outlasts a change of owner.
const REVEAL_TIMEOUT: Duration = Duration::from_secs(4);

call! { ListGroups { broker: String, queue: QueueName, query: GroupQuery } -> GroupPage, Control, |_| PROMPT }
call! {
    GetGroup { broker: String, queue: QueueName, group: String } -> (Group, MessageFrame), Pull, |_| Duration::from_secs(10)
}
call! { UnblockGroup { broker: String, queue: QueueName, unblock: Unblock } -> (), Change, |_| Duration::from_secs(30) }

fn no_owner() -> Error {
    Code::PeerUnavailable.with("the queue is changing its owner, or is being looked through; try again shortly")
}

pub fn is_retrying(attempts: &Attempts) -> bool {
    attempts.retry_at.is_some_and(|at| at.get() > Timestamp::now())
}

impl Backend {
    /// Has the queue's window filled, by up to `most` messages, and returns its owner. `None` for this replica.
    pub async fn fill_window(
        &self,
        relay: &Relay,
        gate: &Gate,
        queue: &QueueName,
        most: usize,
    ) -> Result<Option<Arc<Peer>>> {
        self.log.read_latest().await;
        if !self.broker.known().is_ordered(queue) {
            self.broker.manager().find_queue(queue).await?;
            return Err(Error::invalid(format!("{queue} is not ordered, so it has no groups")));
        }
        self.lease(|| relay.clone(), gate, queue, Pull::look(most)).await?;
        let owner = self.window(relay, queue).await.ok_or_else(no_owner)?.owner;
        Ok(relay.others().await.into_iter().find(|peer| owner.is_some() && peer.node() == owner))
    }

    /// Whether an ordered queue may have retrying or delayed messages that look ready, because no window has them.
    pub async fn has_hidden_waits(&self, relay: &Relay, queue: &QueueName) -> bool {
        if !self.broker.known().is_ordered(queue) {
            return false;
        }
        let attempts = self.log.journal().attempts(queue).await.unwrap_or_default();
        let retrying = attempts.iter().filter(|(_, it)| is_retrying(it)).count();
        self.may_have_delayed(queue).await.unwrap_or(false)
            || (retrying > 0 && self.window(relay, queue).await.is_none_or(|window| window.holding.retrying < retrying))
    }

    async fn may_have_delayed(&self, queue: &QueueName) -> Result<bool> {
        Ok(self.broker.policy(queue).delay.is_some() && self.broker.manager().depth(queue).await?.ready > 0)
    }

    /// Has a window hold an ordered queue's delayed messages, and those whose attempts `is_wanted` picks, for a moment.
    /// Outside of a window they look ready. Returns whether there may be any.
    pub async fn reveal_waiting(
        &self,
        relay: &Relay,
        gate: &Gate,
        queue: &QueueName,
        most: usize,
        is_wanted: impl Fn(&Attempts) -> bool,
    ) -> Result<bool> {
        let known = self.broker.known();
        if !known.is_ordered(queue) {
            return Ok(false);
        }
        let (attempts, epoch) = (self.log.journal().attempts(queue).await?, known.epoch(queue).number());
        let has_failed = attempts.iter().any(|(_, it)| it.failed > 0 && it.epoch == epoch && is_wanted(it));
        let has_delayed = self.may_have_delayed(queue).await?;
        if !has_failed && !has_delayed {
            return Ok(false);
        }
        // Even a window that has them may be about to close. A look keeps it, or waits for the next one, which begins
        // by reading every message that was delivered before.
        let look = self.lease(|| relay.clone(), gate, queue, Pull::look(if has_delayed { most } else { 1 }));
        timeout(REVEAL_TIMEOUT, look).await.unwrap_or_else(|_| Err(no_owner())).map(|_| true)
    }

    pub async fn groups_here(&self, queue: &QueueName, query: GroupQuery) -> Result<GroupPage> {
        let page = self.consumers.groups(queue, query).await.ok_or_else(no_owner)?;
        let is_all_read = self.broker.manager().depth(queue).await?.ready <= self.consumers.holding(queue).await.copies;
        Ok(GroupPage { is_complete: page.is_complete && is_all_read, ..page })
    }

    pub async fn group_here(&self, queue: &QueueName, group: String) -> Result<(Group, MessageFrame)> {
        let (group, message) = self.consumers.head(queue, group).await.ok_or_else(no_owner)??;
        Ok((group, MessageFrame(message)))
    }

    pub async fn unblock_here(&self, queue: &QueueName, unblock: Unblock) -> Result<()> {
        self.consumers.unblock(queue, unblock).await.unwrap_or_else(|| Err(no_owner()))
    }
}
