//! Gives events straight to the replicas, when that cannot wait for the broker.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use tokio::time::sleep;

use super::{SharedLog, handle::SHORT_PATIENCE};
use crate::{
    cluster::{PROMPT, Peer, Relay, call},
    error::{Error, Result},
    journal::{Event, Facts},
};

const MAX_BYTES: usize = 512 << 10;
const ASK_EVERY: Duration = Duration::from_millis(100);

call! {
    /// With `passes_on`, the sender will not send them through the log, so the receiver does.
    ShareEvents { broker: String, events: Bytes, passes_on: bool } -> (), Control, |_| PROMPT
}

call! {
    /// `None` from a replica that has no such broker.
    HasEverything { broker: String } -> Option<bool>, Control, |_| PROMPT
}

impl SharedLog {
    fn relay(&self) -> Relay {
        Relay::of_replica(self.cluster.as_ref())
    }

    /// Reports facts, and returns when they are in force on every replica that answers. Other gateways get them from the log.
    pub async fn put_in_force(self: &Arc<Self>, facts: Vec<Facts>) {
        let (reported, events) = (self.journal.report(facts.clone()), facts.into_iter().map(Event::Facts).collect());
        let _ = tokio::join!(reported, self.try_flush(), self.send_directly(events, false));
    }

    /// Flushes at once. If the broker does not take the events, the replicas get these, because they may still reach it.
    pub fn flush_or_send(&self, events: Vec<Event>) -> impl Future<Output = ()> + use<'_> {
        let flushed = self.flush_within(SHORT_PATIENCE);
        async move {
            if flushed.await.is_err() && self.cluster.is_some() {
                self.send_directly(events, true).await;
            }
        }
    }

    /// Gives facts to the replica that holds their message, which may be unable to read the log.
    pub async fn tell_holder(&self, facts: Facts) {
        let is_holder = |peer: &Arc<Peer>| peer.is_answering() && peer.journal().map(Into::into) == facts.holder;
        if let Some(holder) = self.cluster.iter().flat_map(|cluster| cluster.known()).find(is_holder) {
            let _ = self.relay().call(&holder, &self.call_with(vec![Event::Facts(facts)], false)).await;
        }
    }

    fn call_with(&self, events: Vec<Event>, passes_on: bool) -> ShareEvents {
        let events = Event::encode_all(events, &self.tags()).into();
        ShareEvents { broker: String::from(&**self.broker.name()), events, passes_on }
    }

    /// Returns whether any replica has taken them.
    async fn send_directly(&self, events: Vec<Event>, passes_on: bool) -> bool {
        !self.relay().ask_answering(&self.call_with(events, passes_on)).await.partial().is_empty()
    }

    /// At a stop, returns when no replica needs this journal's snapshot any more, because one has all that is in it.
    pub async fn until_copied(&self) {
        let call = HasEverything { broker: String::from(&**self.broker.name()) };
        while self.cluster.iter().flat_map(|cluster| cluster.known()).any(|peer| peer.is_answering()) {
            let answers = self.relay().ask_answering(&call).await.partial();
            let is_unwanted = !answers.is_empty() && answers.iter().all(Option::is_none);
            if is_unwanted
                || answers.contains(&Some(true))
                || (self.trouble().is_some() && self.send_snapshot_directly().await)
            {
                return;
            }
            sleep(ASK_EVERY).await;
        }
    }

    /// Returns whether every event that the log has yet to carry has reached a replica.
    pub(super) async fn send_unsent_directly(&self) -> bool {
        let (broker, mut first) = (self.broker.name(), self.state.lock().next_event);
        while let Ok(unsent) = self.journal.unsent_events(broker.clone(), first, MAX_BYTES).await {
            if unsent.has_gap {
                return self.send_snapshot_directly().await;
            }
            if !unsent.events.is_empty() && !self.send_directly(unsent.events, true).await {
                return false;
            }
            if !unsent.has_more {
                return true;
            }
            first = unsent.next;
        }
        false
    }

    async fn send_snapshot_directly(&self) -> bool {
        let mut next = self.cluster.as_ref().map(|_| Vec::new());
        while let Some(cursor) = next {
            let Ok((events, rest)) = self.journal.snapshot(self.broker.name().clone(), cursor, MAX_BYTES).await else {
                break;
            };
            if !events.is_empty() && !self.send_directly(events, true).await {
                break;
            }
            if rest.is_none() {
                return true;
            }
            next = rest;
        }
        false
    }

    /// Answers [`ShareEvents`]. The events are on disk by then if this gateway is to pass them on.
    pub async fn take_events(&self, events: &[u8], passes_on: bool) -> Result<()> {
        let events = Event::decode_all(events, Some(self.broker.name()), &self.tags());
        self.merge(events.map_err(|error| Error::invalid(error.to_string()))?, passes_on).await?;
        match &self.cluster {
            Some(cluster) if passes_on => {
                cluster.mark_unstable();
                self.journal.report(Vec::new()).await
            }
            _ => Ok(()),
        }
    }
}
