//! Which other journals have a running gateway, going by the log's heartbeats. It reads no clock.

use std::{
    collections::{BTreeMap, HashSet},
    time::{Duration, Instant},
};

use super::{Header, Source, Timing, envelope::Envelope};
use crate::message::MessageId;

/// A gateway that has been caught up for this long has merged whatever this one had heard a minute ago.
const CAUGHT_UP_FOR: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Presence(BTreeMap<Source, Gateway>);

struct Gateway {
    origins: Vec<MessageId>,
    heard_at: Instant,
    caught_up_since: Option<Instant>,
}

impl Presence {
    /// Call it for each message from another journal.
    pub fn hear(&mut self, envelope: &Envelope, now: Instant) {
        let Header::Batch { from, heartbeat, .. } = &envelope.header else { return };
        self.0.retain(|_, gateway| now < gateway.heard_at + Timing::DEFAULT.silence);
        let gateway =
            self.0.entry(*from).or_insert(Gateway { origins: Vec::new(), heard_at: now, caught_up_since: None });
        gateway.heard_at = now;
        if let Some(heartbeat) = heartbeat {
            gateway.origins.clone_from(&envelope.origins);
            gateway.caught_up_since = heartbeat.is_caught_up.then(|| gateway.caught_up_since.unwrap_or(now));
        }
        if envelope.is_last {
            self.0.remove(from);
        }
    }

    fn running(&self, now: Instant) -> impl Iterator<Item = &Gateway> {
        self.0.values().filter(move |gateway| now < gateway.heard_at + Timing::DEFAULT.silence)
    }

    pub fn has_any(&self, now: Instant) -> bool {
        self.running(now).next().is_some()
    }

    pub fn is_running(&self, origin: MessageId, now: Instant) -> bool {
        self.running(now).any(|gateway| gateway.origins.contains(&origin))
    }

    pub fn journals(&self, now: Instant) -> Vec<Vec<MessageId>> {
        self.running(now).map(|gateway| gateway.origins.clone()).collect()
    }

    pub fn caught_up(&self, now: Instant) -> HashSet<MessageId> {
        let is_caught_up =
            |gateway: &&Gateway| gateway.caught_up_since.is_some_and(|since| gateway.heard_at >= since + CAUGHT_UP_FOR);
        self.running(now).filter(is_caught_up).flat_map(|gateway| gateway.origins.iter().copied()).collect()
    }
}
