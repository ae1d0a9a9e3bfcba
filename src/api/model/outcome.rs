//! Errors, counts, and the outcomes of the items of a request.

use std::borrow::Cow;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::error::Error;

/// Why one item failed.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct ItemError<'a> {
    /// A stable name for the kind of error, such as `queue-not-found`.
    pub code: Cow<'static, str>,
    /// What happened and what to do about it, for people.
    pub detail: Cow<'a, str>,
    /// Whether sending the same again is both useful and free of duplicates.
    pub retryable: bool,
}

/// An RFC 9457 problem document.
#[derive(Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "{More}Problem", bound = "More: JsonSchema")]
pub struct Problem<'a, More> {
    /// The name of the HTTP status.
    pub title: Cow<'static, str>,
    /// The HTTP status.
    pub status: u16,
    #[serde(flatten)]
    pub error: ItemError<'a>,
    // Optional, because a request can fail before these fields are known.
    #[serde(flatten)]
    #[schemars(with = "Option<More>")]
    pub more: More,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "")]
pub struct NoExtraFields {}

#[derive(Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "{T}s")]
pub struct Results<T> {
    /// Each item's outcome, in request order.
    pub results: Vec<T>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Count {
    /// How many messages.
    pub count: usize,
}

impl<'a> From<&'a Error> for ItemError<'a> {
    fn from(error: &'a Error) -> Self {
        Self { code: error.code.name().into(), detail: (&error.detail).into(), retryable: error.retryable }
    }
}
