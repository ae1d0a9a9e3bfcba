//! What has been asked or seen lately.

use std::{collections::HashMap, hash::Hash, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::time::Instant;

const KEEP_ANSWERS: Duration = Duration::from_secs(5);

type Slot<V> = Arc<tokio::sync::Mutex<Option<(Instant, V)>>>;

/// Lets many callers share one request to the broker.
pub struct Answers<K, V>(Mutex<HashMap<K, Slot<V>>>);

/// A set whose members leave it unless they are seen again.
pub struct Sightings<K> {
    lifetime: Duration,
    seen_at: Mutex<HashMap<K, Instant>>,
}

impl<K, V> Default for Answers<K, V> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<K: Clone + Eq + Hash, V: Clone> Answers<K, V> {
    /// The answer to a request that began at `since` or later. It runs `ask` only if there is none.
    pub async fn get(&self, key: &K, since: Instant, ask: impl Future<Output = V>) -> V {
        let slot = self.0.lock().entry(key.clone()).or_default().clone();
        let mut slot = slot.lock().await;
        if let Some((_, answer)) = slot.as_ref().filter(|(began, _)| *began >= since) {
            return answer.clone();
        }
        let began = Instant::now();
        slot.insert((began, ask.await)).1.clone()
    }

    pub fn prune(&self) {
        let is_recent = |slot: &Option<(Instant, V)>| slot.as_ref().is_some_and(|(at, _)| at.elapsed() < KEEP_ANSWERS);
        self.0.lock().retain(|_, slot| Arc::strong_count(slot) > 1 || slot.try_lock().is_ok_and(|it| is_recent(&it)));
    }
}

impl<K: Clone + Eq + Hash> Sightings<K> {
    pub fn new(lifetime: Duration) -> Self {
        Self { lifetime, seen_at: Mutex::default() }
    }

    pub fn note(&self, key: K) {
        self.seen_at.lock().insert(key, Instant::now());
    }

    pub fn forget(&self, key: &K) {
        self.seen_at.lock().remove(key);
    }

    pub fn has(&self, key: &K) -> bool {
        self.seen_at.lock().get(key).is_some_and(|at| at.elapsed() < self.lifetime)
    }

    pub fn all(&self) -> Vec<K> {
        self.prune();
        self.seen_at.lock().keys().cloned().collect()
    }

    pub fn prune(&self) {
        self.seen_at.lock().retain(|_, at| at.elapsed() < self.lifetime);
    }
}
