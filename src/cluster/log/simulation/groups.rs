//! The pending groups, which replicas tell each other of directly. No replica may take a message of a group while another
//! has an earlier one that the broker does not have.

use std::collections::BTreeSet;

use jiff::Timestamp;

use crate::{cluster::holdings::Reports, message::group::Bucket};

#[derive(Clone)]
pub struct Groups {
    /// The key of its own report.
    pub key: String,
    /// What its journal has pending.
    pub unsent: BTreeSet<Bucket>,
    reports: Reports,
}

impl Groups {
    pub fn new(key: String) -> Self {
        Self { key, unsent: BTreeSet::new(), reports: Reports::default() }
    }

    /// Brings its own report up to date.
    pub fn review(&mut self, now: Timestamp) {
        let own = self.reports.0.entry(self.key.clone()).or_default();
        (own.node, own.buckets) = ("a replica".into(), self.unsent.clone());
        own.raise_version(now);
    }

    pub fn exchange(&mut self, other: &mut Self) {
        other.reports.merge(self.reports.clone(), &other.key);
        self.reports.merge(other.reports.clone(), &self.key);
    }

    pub fn may_take(&self, bucket: Bucket) -> bool {
        self.reports.holders(bucket).all(|(key, _)| *key == self.key)
    }

    /// An operator gives up on a journal that is lost.
    pub fn forget(&mut self, key: &str) {
        self.reports.0.get_mut(key).into_iter().for_each(|report| report.forget());
    }
}
