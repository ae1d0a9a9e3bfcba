//! A persisted lease, as the journal keeps it. The record's body is the leased message, ready to be sent again.
//!
//! [`Lease`] is its own stored and exported form, so its tags and names are part of both formats.

use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::Time;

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
    /// The name of the settlement that ended it, or empty text if it ended without one. The body is then deleted.
    #[prost(string, optional, tag = "7")]
    pub ended_by: Option<String>,
    /// Its waiting copy has come by since it ended.
    #[prost(bool, tag = "8")]
    pub is_copy_dropped: bool,
}
