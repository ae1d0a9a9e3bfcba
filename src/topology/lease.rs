//! How long a lease can last.

use std::time::Duration;

#[derive(Clone, Copy)]
pub struct LeaseRules {
    /// `limits.lease`.
    pub longest: Duration,
    /// `consume.persist_leases`.
    pub persists: bool,
}

impl LeaseRules {
    /// A copy would lose its place in an ordered queue. And a persisted lease has no consumer, so a queue with an
    /// `expiry` could be deleted under it.
    pub fn allows_persisting(self, is_ordered: bool, expiry: Option<Duration>) -> bool {
        self.persists && !is_ordered && expiry.is_none_or(|expiry| expiry > self.longest)
    }
}

/// A lease that is not persisted ends early enough for its copy to be confirmed before the broker's own timeout closes the
/// channel. On an ordered queue, its message may have spent half of that timeout in the window before.
pub fn longest_hold(consumer_timeout: Duration, is_ordered: bool) -> Duration {
    match is_ordered {
        true => consumer_timeout / 5 * 2,
        false => consumer_timeout - (consumer_timeout / 10).min(Duration::from_secs(60)),
    }
}
