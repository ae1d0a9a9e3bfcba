//! A semaphore for each key, which exists only while it is held or awaited.

use std::{
    collections::HashMap,
    hash::Hash,
    sync::{Arc, Weak},
};

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

pub struct KeyedSemaphore<K>(Mutex<HashMap<K, Weak<Semaphore>>>);

impl<K> Default for KeyedSemaphore<K> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<K: Eq + Hash> KeyedSemaphore<K> {
    /// Waits for one of the key's `permits`.
    pub async fn acquire(&self, key: K, permits: usize) -> OwnedSemaphorePermit {
        self.semaphore(key, permits).acquire_owned().await.expect("it is never closed")
    }

    /// `None` if all of them are taken.
    pub fn try_acquire(&self, key: K, permits: usize) -> Option<OwnedSemaphorePermit> {
        self.semaphore(key, permits).try_acquire_owned().ok()
    }

    fn semaphore(&self, key: K, permits: usize) -> Arc<Semaphore> {
        let mut all = self.0.lock();
        if let Some(semaphore) = all.get(&key).and_then(Weak::upgrade) {
            return semaphore;
        }
        all.retain(|_, semaphore| semaphore.strong_count() > 0);
        let semaphore = Arc::new(Semaphore::new(permits));
        all.insert(key, Arc::downgrade(&semaphore));
        semaphore
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn a_key_excludes_only_itself_and_is_forgotten_when_it_is_free() {
        let semaphores = KeyedSemaphore::default();
        let held: Vec<_> = (0..100).map(|key| semaphores.acquire(key, 1).now_or_never().unwrap()).collect();
        assert!(semaphores.acquire(7, 1).now_or_never().is_none());
        drop(held);
        let _again = semaphores.acquire(7, 1).now_or_never().unwrap();
        assert_eq!(semaphores.0.lock().len(), 1);
    }
}
