//! What each replica last said that it holds, and how two sets of those reports merge. It reads no clock.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::message::group::Bucket;

/// An empty report is kept so that it outranks older ones. Past this many, the oldest go.
const MAX_EMPTY: usize = 256;

/// Replicas send this to each other, and store it. Format 2 stored only the first two fields.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Report {
    /// Microseconds since 1970, or more. Only its own replica raises it, unless that is being forgotten.
    version: u64,
    /// The buckets of the groups that have messages which the broker does not have.
    pub buckets: BTreeSet<Bucket>,
    pub node: String,
    pub held: Held,
    /// The replica has stopped cleanly, and the others have all of its events.
    pub has_stopped: bool,
    pub is_forgotten: bool,
    /// How often its journal had been flushed. An export from before that may lack some of its messages.
    pub flushes: u64,
}

/// The messages that only one journal has.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Held {
    pub pending: u64,
    pub parked: u64,
    /// The retained copies of tracked messages, overdue or not.
    pub tracked: u64,
    /// At a stop, the records that no other replica was known to have: of keys, scheduled messages and leases.
    pub unshared: u64,
}

/// By the id of the journal, so that a replica with a new disk does not speak for the old one. Format 2 went by its name.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Reports(pub BTreeMap<String, Report>);

impl Report {
    pub fn is_empty(&self) -> bool {
        self.buckets.is_empty() && self.held == Held::default()
    }

    /// Whether it has messages that the broker does not have.
    pub fn has_unsent(&self) -> bool {
        !self.buckets.is_empty() || self.held.pending + self.held.parked > 0
    }

    pub fn version(&self) -> u64 {
        self.version
    }

    pub fn made_at(&self) -> Timestamp {
        Timestamp::from_microsecond(self.version.cast_signed()).unwrap_or(Timestamp::MAX)
    }

    /// Call it after each change.
    pub fn raise_version(&mut self, now: Timestamp) {
        self.version = self.version.saturating_add(1).max(now.as_microsecond().unsigned_abs());
    }

    /// Empties it, for a replica that will not return.
    pub fn forget(&mut self) {
        *self = Self {
            version: self.version.saturating_add(1),
            node: self.node.clone(),
            has_stopped: true,
            is_forgotten: true,
            ..Self::default()
        };
    }
}

impl Reports {
    /// Keeps the later report of each journal. That of the journal `own` stays as it is, but comes to outrank any other.
    pub fn merge(&mut self, others: Self, own: &str) {
        for (journal, mut report) in others.0 {
            if report.node.is_empty() {
                report.node.clone_from(&journal);
            }
            match self.0.get_mut(&journal) {
                // It is from before a restart, by a clock that was ahead, or this replica was forgotten.
                Some(known) if journal == own && report.version >= known.version && report != *known => {
                    known.version = report.version.saturating_add(1);
                }
                Some(known) if (known.version, known.is_empty()) >= (report.version, report.is_empty()) => {}
                _ if journal == own => {}
                _ => _ = self.0.insert(journal, report),
            }
        }
        let upgraded: Vec<_> =
            self.0.iter().filter(|(key, it)| **key != it.node).map(|(_, it)| it.node.clone()).collect();
        upgraded.iter().for_each(|node| drop(self.0.remove(node)));
        self.trim(own);
    }

    fn trim(&mut self, own: &str) {
        let mut versions: Vec<u64> = self.0.values().filter(|it| it.is_empty()).map(|it| it.version).collect();
        if let Some(last_dropped) = versions.len().checked_sub(MAX_EMPTY + 1) {
            let oldest_kept = *versions.select_nth_unstable(last_dropped).1;
            self.0.retain(|journal, report| journal == own || !report.is_empty() || report.version > oldest_kept);
        }
    }

    /// The journals that may have pending messages in a bucket, each with its report.
    pub fn holders(&self, bucket: Bucket) -> impl Iterator<Item = (&String, &Report)> {
        self.0.iter().filter(move |(_, report)| report.buckets.contains(&bucket))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// A report's content follows from its journal and its version, unless it has been forgotten.
    fn reports() -> impl Strategy<Value = Reports> {
        ("[abc]", 0..4u16, any::<bool>()).prop_map(|(journal, version, is_forgotten)| {
            let (buckets, node) = (BTreeSet::from([version]), "replica".into());
            let mut report = Report { version: version.into(), buckets, node, ..Report::default() };
            is_forgotten.then(|| report.forget());
            Reports([(journal, report)].into())
        })
    }

    fn merged(all: Vec<Reports>) -> Reports {
        let mut known = Reports::default();
        all.into_iter().for_each(|reports| known.merge(reports, "own"));
        known
    }

    #[test]
    fn a_replica_that_was_forgotten_and_returns_outranks_that() {
        let report = Report { version: 7, buckets: [1].into(), node: "a".into(), ..Report::default() };
        let mut own = Reports([("own".into(), report)].into());
        let mut other = own.clone();
        other.0.values_mut().for_each(Report::forget);
        own.merge(other.clone(), "own");
        other.merge(own, "other");
        assert_eq!(other.holders(1).count(), 1);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn merges_agree_in_any_order(
            (all, shuffled) in prop::collection::vec(reports(), 1..9).prop_flat_map(|all| (Just(all.clone()), Just(all).prop_shuffle()))
        ) {
            prop_assert_eq!(merged(all), merged(shuffled));
        }
    }
}
