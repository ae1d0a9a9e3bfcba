//! Exporting and importing the journal of a running gateway.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct ExportQuery {
    /// The `next` of the page before.
    pub cursor: String,
}

#[skip_serializing_none]
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct JournalPage {
    /// Whole lines. Those of all pages together are the file that `consign journal export` writes.
    pub lines: String,
    /// The `cursor` of the following page. The last has none.
    pub next: Option<String>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct JournalLines {
    /// Up to 10,000 whole lines of an export.
    pub lines: String,
}

#[derive(Default, Serialize, Deserialize, JsonSchema)]
pub struct ImportCounts {
    /// The messages that were added.
    pub added: u64,
    /// The messages that this journal had already, or that another replica has taken over.
    pub present: u64,
    /// Those that were added without their idempotency keys, because other messages have those.
    pub keys_taken: u64,
}
