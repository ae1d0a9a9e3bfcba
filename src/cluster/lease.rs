//! A lease or a message, as the owner of an ordered queue sends it to the replica that took the request.

use bytes::Bytes;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{
    broker::Received,
    message::{MessageId, Properties, QueueName},
};

#[derive(Serialize, Deserialize)]
pub struct LeaseFrame {
    receipt: String,
    expires_at: Timestamp,
    extendable_until: Timestamp,
    #[serde(with = "ReceivedFrame")]
    message: Received,
}

#[derive(Serialize, Deserialize)]
pub struct MessageFrame(#[serde(with = "ReceivedFrame")] pub Received);

#[derive(Serialize, Deserialize)]
#[serde(remote = "Received")]
struct ReceivedFrame {
    id: Option<String>,
    later_id: Option<MessageId>,
    attempt: u32,
    stay: i64,
    first_leased_at: Option<Timestamp>,
    died_in: Option<(QueueName, u32)>,
    redelivered: bool,
    is_copy: bool,
    exchange: String,
    routing_key: String,
    published_at: Option<Timestamp>,
    user_id: Option<String>,
    properties: Properties,
    body: Bytes,
}

impl LeaseFrame {
    pub fn new(receipt: String, expires_at: Timestamp, extendable_until: Timestamp, message: Received) -> Self {
        Self { receipt, expires_at, extendable_until, message }
    }

    pub fn into_parts(self) -> (String, Timestamp, Timestamp, Received) {
        (self.receipt, self.expires_at, self.extendable_until, self.message)
    }
}
