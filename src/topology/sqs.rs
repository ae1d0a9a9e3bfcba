//! What the SQS API keeps for each queue.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// The SQS attributes of a queue that are not part of its policy, by their SQS names. The catalog stores this.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SqsAttributes(pub BTreeMap<String, String>);

impl SqsAttributes {
    pub const DELAY: &str = "DelaySeconds";
    pub const RETENTION: &str = "MessageRetentionPeriod";
    /// SQS gives each new queue this attribute. A queue with none would be exported as one that SQS did not make.
    pub const MAX_SIZE: &str = "MaximumMessageSize";
    pub const DEFAULT_MAX_SIZE: u32 = 1 << 20;

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    /// For a queue whose only attributes may be those that have become policy keys.
    pub fn ensure_max_size(&mut self) {
        self.0.entry(Self::MAX_SIZE.into()).or_insert(Self::DEFAULT_MAX_SIZE.to_string());
    }

    pub fn is_true(&self, name: &str) -> bool {
        self.get(name) == Some("true")
    }

    pub fn number(&self, name: &str) -> Option<u32> {
        self.get(name)?.parse().ok()
    }
}
