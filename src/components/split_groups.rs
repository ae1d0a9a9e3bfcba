//! The groups whose earlier messages this replica has handed to another, while it still has later ones.
//!
//! A handover can end between any two pages. The journal then sends none of those groups' messages until the other replica
//! has withdrawn their buckets. That outlasts a restart.

use std::collections::BTreeSet;

use tokio::sync::Mutex;

use crate::{config::Config, journal::Journal, message::group::Bucket, state_file::StateFile};

pub struct SplitGroups {
    journal: Journal,
    file: StateFile,
    buckets: Mutex<BTreeSet<Bucket>>,
}

impl SplitGroups {
    /// Call it before the journal's messages are sent.
    pub fn open(journal: Journal, config: &Config) -> Self {
        let file = StateFile::new(&config.journal.dir, "split-groups", "", "");
        let buckets: BTreeSet<Bucket> = file.read(|bytes| serde_json::from_slice(bytes).ok()).unwrap_or_default();
        journal.hold_groups(buckets.clone());
        Self { journal, file, buckets: buckets.into() }
    }

    pub async fn buckets(&self) -> BTreeSet<Bucket> {
        self.buckets.lock().await.clone()
    }

    /// Call it before messages of these buckets are handed over. Returns whether that may go ahead.
    pub async fn add(&self, buckets: Vec<Bucket>) -> bool {
        self.change(|split| split.extend(buckets)).await
    }

    /// Keeps the buckets that another replica still has, and of which this journal has unsent messages.
    pub async fn retain(&self, is_elsewhere: impl Fn(Bucket) -> bool) {
        if !self.buckets().await.is_empty()
            && let Ok(unsent) = self.journal.unsent_buckets().await
        {
            self.change(|split| split.retain(|bucket| unsent.contains(bucket) && is_elsewhere(*bucket))).await;
        }
    }

    /// Returns whether the change is on disk.
    async fn change(&self, change: impl FnOnce(&mut BTreeSet<Bucket>)) -> bool {
        let mut buckets = self.buckets.lock().await;
        let mut changed = buckets.clone();
        change(&mut changed);
        if changed != *buckets && self.file.write(serde_json::json!(changed).to_string()).await {
            self.journal.hold_groups(changed.clone());
            buckets.clone_from(&changed);
        }
        changed == *buckets
    }
}
