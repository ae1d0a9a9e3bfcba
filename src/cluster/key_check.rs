//! Makes sure that the journal knows of every earlier use of an idempotency key, before it accepts a message with that key.
//!
//! The shared log brings every key to every replica, but a moment late. That does no harm while each key goes to its owner.
//! While keys change hands, the replica that is about to accept one asks the others for it. It always asks for a key that
//! belongs to a queue, because that can come with any group, and so to any replica.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::future::join_all;
use serde::{Deserialize, Serialize};
use tokio::time::sleep;

use super::{CallError, Cluster, PROMPT, Peer, Placement, Relay, call, holdings::Holdings, log::SharedLog};
use crate::{
    error::{Error, Result},
    journal::Event,
    message::Message,
    publish::Candidate,
};

const CHECK_LOGS_EVERY: Duration = Duration::from_millis(500);

call! {
    /// Each key comes with whom it belongs to. With `as_fallback`, the caller is about to accept another replica's key.
    FindKeys { broker: String, keys: Vec<(String, String)>, as_fallback: bool } -> FoundKeys, Control, |_| PROMPT
}

#[derive(Serialize, Deserialize)]
pub struct FoundKeys {
    /// The records that have the keys.
    events: Bytes,
    /// The replica also knows the keys of those that have left.
    has_caught_up: bool,
}

pub struct KeyCheck<'a> {
    pub cluster: &'a Arc<Cluster>,
    pub holdings: &'a Holdings,
    pub log: &'a SharedLog,
}

fn key_of(message: &Message) -> Option<(String, String)> {
    Some((message.key_owner().into(), message.properties.idempotency_key.clone()?))
}

impl KeyCheck<'_> {
    /// Refuses each message whose key cannot be checked. It can still be found to be a duplicate.
    pub async fn run(&self, messages: &mut [Candidate], as_fallback: bool) {
        let others = self.cluster.others().await;
        let has_scoped_keys = messages.iter().any(|(message, _)| message.key_scope.is_some());
        if !has_scoped_keys && self.cluster.is_settled(&others) {
            return;
        }
        let keys: Vec<_> = messages.iter().filter_map(|(message, _)| key_of(message)).collect();
        if keys.is_empty() {
            return;
        }
        let call = FindKeys { broker: String::from(&**self.log.broker().name()), keys, as_fallback };
        let mut knows_leavers = self.log.has_caught_up();
        for (peer, answer) in others.iter().zip(join_all(others.iter().map(|peer| self.ask(peer, &call))).await) {
            match answer {
                Ok(has_caught_up) => knows_leavers |= has_caught_up,
                Err(error) if peer.was_heard_lately() && !self.holdings.has_stopped(peer) => {
                    refuse(messages, &error, |message| self.may_have_key(peer, message));
                }
                Err(_) => {}
            }
        }
        if !knows_leavers && let Err(error) = self.log.catch_up().await {
            refuse(messages, &error, |_| true);
        }
    }

    /// Merges what the peer has of the keys, and returns whether it has caught up.
    async fn ask(&self, peer: &Peer, call: &FindKeys) -> Result<bool> {
        if !peer.is_answering() {
            return Err(peer.unavailable(&CallError::Unresponsive("it may have the key, and does not answer".into())));
        }
        let found = Relay::of_replica(Some(self.cluster)).call_idempotent(peer, call).await?;
        let events = Event::decode_all(&found.events, None, &self.cluster.tags());
        let mut events = events.map_err(|error| peer.unavailable(&CallError::OutcomeUnknown(error.to_string())))?;
        self.holdings.drop_forgotten(&mut events);
        if !events.is_empty() {
            self.log.journal().merge(events, false).await?;
        }
        Ok(found.has_caught_up)
    }

    /// Whether the peer may have accepted the key so lately that the log has not brought it.
    fn may_have_key(&self, peer: &Peer, message: &Message) -> bool {
        let comes_first =
            |(placement, node): (Placement, String)| placement.score(&node) > placement.score(self.cluster.node());
        message.key_scope.is_some()
            || peer.may_hold_fallback_keys()
            || Placement::of(message).zip(peer.node()).is_some_and(comes_first)
    }

    /// Answers [`FindKeys`].
    pub async fn find(&self, keys: &[(String, String)], as_fallback: bool) -> Result<FoundKeys> {
        // A repeat of that publish can come here before the log or a probe has told of it.
        if as_fallback {
            self.cluster.mark_unstable();
        }
        let has_caught_up = self.log.has_caught_up();
        let events = Event::encode_all(self.log.journal().find_keys(keys).await?, &self.cluster.tags());
        Ok(FoundKeys { events: events.into(), has_caught_up })
    }
}

fn refuse(messages: &mut [Candidate], error: &Error, is_affected: impl Fn(&Message) -> bool) {
    for (message, refusal) in messages.iter_mut().filter(|(message, _)| message.properties.idempotency_key.is_some()) {
        if is_affected(message) {
            refusal.get_or_insert_with(|| error.clone());
        }
    }
}

/// Keeps an unsettled cluster from settling while keys cannot travel through the logs. It never returns.
pub async fn watch_logs(cluster: Arc<Cluster>, logs: Vec<Arc<SharedLog>>) {
    loop {
        if !cluster.is_settled(&cluster.known()) && !logs.iter().all(|log| log.is_in_sync()) {
            cluster.mark_unstable();
        }
        sleep(CHECK_LOGS_EVERY).await;
    }
}
