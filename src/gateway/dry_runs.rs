//! The messages that each dry run has counted in this replica's journal.
//!
//! Each replica counts the messages that only it has, and the one that took the request also counts all scheduled messages.
//! A restart forgets them.

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{sync::OwnedSemaphorePermit, time::Instant};

use crate::{keyed_semaphore::KeyedSemaphore, message::MessageId, quota::Tenant};

pub const MAX_COUNTED: usize = 1_000_000;
const LIFETIME: Duration = Duration::from_secs(3600);
/// In ids, of 16 bytes each.
const CAPACITY: usize = 4 * MAX_COUNTED;
/// What a snapshot counts for besides its ids, so that the number of snapshots has a limit too.
const OVERHEAD: usize = 1000;

#[derive(Default)]
pub struct Snapshots {
    /// Oldest first.
    kept: Mutex<VecDeque<Snapshot>>,
    counting: KeyedSemaphore<u64>,
}

struct Snapshot {
    id: MessageId,
    tenant: u64,
    made_at: Instant,
    counted: Counted,
}

#[derive(Clone)]
pub struct Counted {
    /// Sorted.
    pub messages: Arc<[MessageId]>,
    /// This replica took the request.
    pub has_scheduled: bool,
}

impl Snapshots {
    /// A tenant makes one at a time, which bounds the ids that are being collected.
    pub async fn turn(&self, tenant: Tenant) -> OwnedSemaphorePermit {
        self.counting.acquire(tenant.id, 1).await
    }

    /// Makes room at the cost of the tenant that has the most.
    pub fn insert(&self, id: MessageId, tenant: Tenant, counted: Counted) {
        let mut kept = self.kept.lock();
        kept.retain(|snapshot| snapshot.made_at.elapsed() < LIFETIME);
        kept.push_back(Snapshot { id, tenant: tenant.id, made_at: Instant::now(), counted });
        while let Some(oldest) = Self::to_evict(&kept) {
            kept.remove(oldest);
        }
    }

    fn to_evict(kept: &VecDeque<Snapshot>) -> Option<usize> {
        let mut used = HashMap::<u64, usize>::new();
        for snapshot in kept {
            *used.entry(snapshot.tenant).or_default() += OVERHEAD + snapshot.counted.messages.len();
        }
        if used.values().sum::<usize>() <= CAPACITY {
            return None;
        }
        let (largest, _) = used.into_iter().max_by_key(|(_, size)| *size)?;
        kept.iter().position(|snapshot| snapshot.tenant == largest)
    }

    pub fn get(&self, id: MessageId) -> Option<Counted> {
        let kept = self.kept.lock();
        let snapshot = kept.iter().find(|snapshot| snapshot.id == id && snapshot.made_at.elapsed() < LIFETIME)?;
        Some(snapshot.counted.clone())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tenant_that_fills_the_memory_loses_its_own_oldest_snapshots() {
        let snapshots = Snapshots::default();
        let id = |n: u128| MessageId::from_bytes(&n.to_be_bytes()).unwrap();
        let counted = |count| Counted { messages: vec![MessageId::MIN; count].into(), has_scheduled: true };
        snapshots.insert(id(0), Tenant { id: 7, share: 0.5 }, counted(0));
        (1..=5).for_each(|n| snapshots.insert(id(n), Tenant::WHOLE, counted(MAX_COUNTED)));
        assert_eq!((0..=5).filter(|n| snapshots.get(id(*n)).is_some()).collect::<Vec<_>>(), [0, 3, 4, 5]);
    }
}
