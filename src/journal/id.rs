//! An id as the journal stores it inside a record.

use serde::{Deserialize, Serialize};

use crate::message::MessageId;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, prost::Message, Serialize, Deserialize)]
#[serde(from = "MessageId", into = "MessageId")]
pub struct StoredId {
    #[prost(fixed64, tag = "1")]
    high: u64,
    #[prost(fixed64, tag = "2")]
    low: u64,
}

impl From<MessageId> for StoredId {
    fn from(id: MessageId) -> Self {
        let number = u128::from(id);
        Self { high: (number >> 64) as u64, low: number as u64 }
    }
}

impl From<StoredId> for MessageId {
    fn from(StoredId { high, low }: StoredId) -> Self {
        (u128::from(high) << 64 | u128::from(low)).into()
    }
}

impl StoredId {
    pub fn get(self) -> MessageId {
        self.into()
    }
}
