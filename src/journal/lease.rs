//! A persisted lease, as the journal keeps it. The record's body is the leased message, ready to be sent again.
//!
//! [`Lease`] is its own stored and exported form, so its tags and names are part of both formats.
//!
//! Any gateway can change a lease, so two versions of one have to [merge](Lease::merged).

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::{StoredId, Time};
use crate::message::{FailedAttempt, until};

#[skip_serializing_none]
#[derive(Clone, PartialEq, prost::Message, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Lease {
    #[prost(string, tag = "1")]
    pub receipt: String,
    /// The id of the tenant that the receipt is valid for.
    #[prost(uint64, tag = "2")]
    pub tenant: u64,
    #[prost(message, required, tag = "3")]
    pub ends_at: Time,
    #[prost(message, required, tag = "4")]
    pub extendable_until: Time,
    /// The id that its consumer was shown.
    #[prost(string, optional, tag = "5")]
    pub message_id: Option<String>,
    /// Whether its end must be reported to the journal that published the message.
    #[prost(bool, tag = "6")]
    pub is_tracked: bool,
    /// The name of the settlement that ended it, or empty text if it ended without one.
    #[prost(string, optional, tag = "7")]
    pub ended_by: Option<String>,
    /// Its waiting copy has come by since it ended.
    #[prost(bool, tag = "8")]
    pub is_copy_dropped: bool,
    #[prost(uint32, tag = "9")]
    #[serde(default)]
    pub extensions: u32,
    /// Set while the retry or the dead letter that `ended_by` calls for has yet to be sent.
    #[prost(message, optional, tag = "10")]
    pub unsent: Option<UnsentSettlement>,
    /// What a gateway that does not have a tracked message needs to report its end.
    #[prost(message, optional, tag = "11")]
    pub tracked_origin: Option<StoredId>,
    #[prost(bool, tag = "12")]
    #[serde(default)]
    pub is_tracked_by_queue: bool,
    /// When it began, and which attempt it is. Format 2 did not record these.
    #[prost(message, optional, tag = "13")]
    pub began_at: Option<Time>,
    #[prost(uint32, optional, tag = "14")]
    pub attempt: Option<u32>,
    #[prost(message, repeated, tag = "15")]
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub failures: Vec<FailedAttempt>,
    /// That of its message, so that a gateway which does not have the message can reply.
    #[prost(string, optional, tag = "16")]
    pub reply_to: Option<String>,
}

/// A nack, a reject or a release that was taken by a gateway which does not have the message.
#[skip_serializing_none]
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, prost::Message, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct UnsentSettlement {
    #[prost(message, required, tag = "1")]
    pub at: Time,
    #[prost(uint64, optional, tag = "2")]
    pub delay_ms: Option<u64>,
    #[prost(string, tag = "3")]
    pub reason: String,
}

impl UnsentSettlement {
    /// What is left of the delay that was asked for.
    pub fn delay(&self, now: Timestamp) -> Option<Duration> {
        self.delay_ms.map(|delay| until(self.at.plus(Duration::from_millis(delay)).get(), now))
    }
}

impl Lease {
    /// Whether its message needs nothing more.
    pub fn is_finished(&self) -> bool {
        self.ended_by.is_some() && self.unsent.is_none()
    }

    /// The version that has got further. The order of merges makes no difference.
    #[must_use]
    pub fn merged(&self, other: &Self) -> Self {
        let ahead = if other.order() > self.order() { other } else { self };
        // A gateway that knows a lease only by its waiting copy has no receipt for it.
        let whole = if self.receipt.is_empty() { other } else { self };
        Self {
            ends_at: ahead.ends_at,
            extensions: ahead.extensions,
            ended_by: ahead.ended_by.clone(),
            unsent: ahead.unsent.clone(),
            is_copy_dropped: self.is_copy_dropped || other.is_copy_dropped,
            ..whole.clone()
        }
    }

    /// An ack loses to any other end that has been carried out, because the message has then been sent again.
    fn order(&self) -> impl Ord {
        let is_acked = self.ended_by.as_deref() == Some("ack");
        (self.is_finished(), !is_acked, &self.ended_by, &self.unsent, self.extensions, self.ends_at)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn lease() -> impl Strategy<Value = Lease> {
        let end = prop::option::of((prop::sample::select(vec!["", "ack", "nack", "reject"]), any::<bool>()));
        (end, 0..3u32, 0..3u64, any::<bool>()).prop_map(|(end, extensions, seconds, is_copy_dropped)| {
            let at = Time::EPOCH.plus(Duration::from_secs(seconds));
            let unsent = end
                .filter(|(by, is_unsent)| *is_unsent && ["nack", "reject"].contains(by))
                .map(|_| UnsentSettlement { at, ..Default::default() });
            let ended_by = end.map(|(by, _)| by.into());
            Lease {
                receipt: "r".into(),
                ends_at: at,
                ended_by,
                unsent,
                extensions,
                is_copy_dropped,
                ..Lease::default()
            }
        })
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn merges_agree_in_any_order_and_reopen_nothing(a in lease(), b in lease(), c in lease()) {
            let merged = a.merged(&b).merged(&c);
            prop_assert_eq!(&merged, &c.merged(&a).merged(&b.merged(&a)));
            prop_assert_eq!(merged.is_finished(), [&a, &b, &c].iter().any(|it| it.is_finished()));
            prop_assert_eq!(merged.ended_by.is_some(), [&a, &b, &c].iter().any(|it| it.ended_by.is_some()));
        }
    }
}
