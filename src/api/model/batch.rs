//! The body of a publish of many messages.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use crate::{api::bounds::Capped, json::BatchMessage, message::duration::HumanDuration};

#[skip_serializing_none]
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "PublishRequest")]
pub struct Batch {
    /// Up to `limits.batch` of them.
    #[schemars(with = "Vec<BatchMessage>", length(min = 1))]
    pub messages: Capped<BatchMessage>,
    /// The same as the query parameter. If both are given, they must agree.
    pub timeout: Option<HumanDuration>,
}

impl Batch {
    pub fn of(messages: Vec<BatchMessage>) -> Self {
        Self { messages: Capped::of(messages), timeout: None }
    }
}
