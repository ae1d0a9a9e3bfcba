//! Dead letters.

use std::borrow::Cow;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::{content::MessageView, filter::filtered};
use crate::{dead_letters::DeadLetter, json::BodyEncoding, message::time::Rfc3339Time};

filtered!(
    pub struct DeadListQuery {
        /// The broker's name in the config; `default` if it is left out.
        #[serde(skip_serializing_if = "String::is_empty")]
        pub broker: String,
        /// The most in one page: 100 by default, and up to `limits.batch`.
        #[schemars(range(min = 1))]
        #[serde(default, deserialize_with = "crate::message::whole_number::optional")]
        pub max: Option<u32>,
        /// The `next` of the page before.
        #[serde(skip_serializing_if = "String::is_empty")]
        pub cursor: String,
        /// The `previous` of the page after.
        #[serde(skip_serializing_if = "String::is_empty")]
        pub before: String,
        /// Which deaths come first; `oldest` if it is left out.
        #[schemars(extend("enum" = ["oldest", "newest"]))]
        pub order: Option<String>,
        /// `base64` asks for every body in base64. Otherwise a body that is UTF-8 comes as text.
        pub body_encoding: Option<BodyEncoding>,
        /// Only the one with this `id`.
        pub id: Option<String>,
        /// Only those with this `death.cause`.
        pub cause: Option<String>,
        /// Only those with this `death.reason`, or with this entry of a page's `reasons`.
        pub reason: Option<String>,
        /// Only those in which each of these words occurs, in the body, the reason, an id or a header. Letter case is ignored.
        pub text: Option<String>,
    }
);

/// Declares a body with its own fields and those that select dead letters.
macro_rules! selecting_dead_letters {
    ($(#[$outer:meta])* pub struct $name:ident { $($own:tt)* }) => {
        $crate::api::model::filter::filtered!(
            $(#[$outer])*
            pub struct $name {
                $($own)*
                /// True for every dead letter. It cannot go with `ids` or a filter.
                pub all: Option<bool>,
                /// The most to act on.
                #[schemars(range(min = 1))]
                #[serde(default, deserialize_with = "crate::message::whole_number::optional")]
                pub max: Option<u32>,
                /// Only those with one of these ids.
                #[schemars(length(min = 1))]
                pub ids: Option<Vec<String>>,
                /// Only the letters with these `position`s. Unlike an id, a position is not shared by the repeats of a message.
                #[schemars(length(min = 1))]
                pub positions: Option<Vec<String>>,
                /// Only those with this `death.cause`.
                pub cause: Option<String>,
                /// Only those with this `death.reason`, or with this entry of a page's `reasons`.
                pub reason: Option<String>,
                /// Only those in which each of these words occurs, in the body, the reason, an id or a header. Letter case is ignored.
                pub text: Option<String>,
            }
        );

        impl $name {
            pub fn selection(&self) -> $crate::error::Result<($crate::dead_letters::DeadFilter, $crate::gateway::BulkLimit)> {
                let Self { all, max, ids, positions, cause, reason, text, .. } = self.clone();
                let filter = $crate::dead_letters::DeadFilter::new(self.filter(ids), cause, reason, text, positions)?;
                Ok((filter, $crate::gateway::BulkLimit { all: all.unwrap_or_default(), max }))
            }
        }
    };
}
pub(super) use selecting_dead_letters;

selecting_dead_letters!(
    /// Give `ids`, filters, a `snapshot` or `all`. A dead letter must pass all that are given.
    #[schemars(rename = "DeadLetterSelection")]
    pub struct RemoveBody {
        /// Only those that the listing with this `snapshot` counted in its `total`.
        pub snapshot: Option<String>,
    }
);

#[skip_serializing_none]
#[derive(Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "DeadLetterPage")]
pub struct DeadPage<L, R> {
    /// By time of death.
    pub messages: Vec<L>,
    /// The `cursor` of the following page. The last has none.
    pub next: Option<String>,
    /// The `before` of the preceding page. The first has none.
    pub previous: Option<String>,
    /// How many are on earlier pages.
    pub offset: usize,
    /// How many pass the filters, on all pages. With `truncated` there may be more.
    pub total: usize,
    /// The 50 commonest reasons among those, commonest first.
    pub reasons: Vec<R>,
    /// Limits a redrive or a discard to the letters that `total` counts.
    pub snapshot: String,
    /// True if it stopped, after 1,000,000 messages or 5 minutes, before the end of the queue.
    pub truncated: Option<bool>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct ReasonCount<'a> {
    /// A reason, with `*` for each word that has a digit. The filter `reason` takes it.
    pub reason: Cow<'a, str>,
    /// How many dead letters have it.
    pub count: usize,
}

/// A message that has been given up on.
#[derive(Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "DeadLetter")]
pub struct LetterView<'a> {
    #[serde(flatten)]
    pub message: MessageView<'a>,
    pub death: DeathView<'a>,
    /// Names this one letter in a redrive or a discard.
    pub position: String,
}

/// Why and when a message became a dead letter.
#[skip_serializing_none]
#[derive(Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Death")]
pub struct DeathView<'a> {
    /// The consumer's words if it gave any, and otherwise the cause.
    pub reason: Cow<'a, str>,
    /// `rejected`, `max-deliveries`, `lease-expired`, `expired`, `undeliverable`, or the broker's own word.
    pub cause: Cow<'a, str>,
    /// How many attempts it had.
    pub attempts: u32,
    /// When it died. It is left out if the letter has no record of that.
    #[schemars(with = "Option<Rfc3339Time>")]
    pub at: Option<Timestamp>,
    /// The queue that it died in, and that a redrive sends it to.
    pub queue: Cow<'a, str>,
}

#[skip_serializing_none]
#[derive(Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Removal")]
pub struct RemovalView {
    /// How many dead letters were redriven or discarded.
    pub count: usize,
    /// In an error: how many were not taken by their queue, and are still dead letters.
    pub failed: Option<usize>,
    /// In an error: true if more than `count` may have been redriven, and another redrive may repeat some.
    pub may_repeat: Option<bool>,
    /// True if it stopped, after 1,000,000 messages or 5 minutes, before the end of the queue.
    pub truncated: Option<bool>,
}

impl<'a> LetterView<'a> {
    pub fn new(DeadLetter { message, death, position, .. }: &'a DeadLetter, encoding: Option<BodyEncoding>) -> Self {
        let queue = death.queue.as_deref().unwrap_or_default().into();
        let death = DeathView {
            reason: (&death.reason).into(),
            cause: (&death.cause).into(),
            attempts: death.attempts,
            at: death.time(),
            queue,
        };
        Self { message: MessageView::new(message, encoding), death, position: position.to_string() }
    }
}
