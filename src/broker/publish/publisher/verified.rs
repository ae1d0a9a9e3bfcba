//! The routes and body sizes that the broker has accepted without closing a channel or stalling.

use std::collections::{HashMap, HashSet};

use super::outcome::{Route, Suspicion};
use crate::message::{Destination, ShortText};

/// No broker is taken to refuse a body of this size.
const SAFE_BODY_BYTES: usize = 4096;
const MAX_EXCHANGES: usize = 256;
const MAX_KEYS: usize = 1024;
const MAX_SUSPECTS: usize = 65_536;

#[derive(Default)]
pub struct VerifiedRoutes {
    body_bytes: usize,
    /// Topic permissions go by routing key. For each exchange that has refused access, the keys that it has accepted.
    keys: HashMap<Destination, HashSet<ShortText>>,
    /// The routes that had sends in flight when a connection stalled or broke, and have confirmed nothing since.
    suspects: HashSet<Route>,
}

impl VerifiedRoutes {
    pub fn covers(&self, route: &Route, body_bytes: usize) -> bool {
        body_bytes <= self.body_bytes.max(SAFE_BODY_BYTES)
            && self.keys.get(&route.destination).is_none_or(|keys| keys.contains(&route.routing_key))
            && (self.suspects.is_empty() || !self.suspects.contains(route))
    }

    pub fn add(&mut self, route: &Route, body_bytes: usize) {
        self.body_bytes = self.body_bytes.max(body_bytes);
        self.suspects.remove(route);
        if let Some(keys) = self.keys.get_mut(&route.destination) {
            if keys.len() >= MAX_KEYS {
                keys.clear();
            }
            keys.insert(route.routing_key.clone());
        }
    }

    /// Makes later sends on `route` isolated until one passes. `is_certain` is false if another route may be the cause.
    pub fn suspect(&mut self, route: &Route, suspicion: &Suspicion, is_certain: bool) {
        match suspicion {
            Suspicion::ForbiddenKey => {
                if self.keys.len() >= MAX_EXCHANGES && !self.keys.contains_key(&route.destination) {
                    self.keys.clear();
                }
                let keys = self.keys.entry(route.destination.clone()).or_default();
                keys.retain(|key| is_certain && *key != route.routing_key);
            }
            Suspicion::BreaksConnection => {
                if self.suspects.len() >= MAX_SUSPECTS {
                    self.suspects.clear();
                }
                self.suspects.insert(route.clone());
            }
        }
    }

    /// Another node may have another limit.
    pub fn forget_sizes(&mut self) {
        self.body_bytes = 0;
    }
}
