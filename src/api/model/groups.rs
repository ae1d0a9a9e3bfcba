//! The groups of an ordered queue.

use std::borrow::Cow;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::content::MessageView;
use crate::{consume::Group, json::BodyEncoding, message::time::Rfc3339Time};

#[skip_serializing_none]
#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct GroupListQuery {
    /// The broker's name in the config; `default` if it is left out.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub broker: String,
    /// Only those in this state. `failing` gives all whose first message has failed, whichever state they are in now.
    #[schemars(extend("enum" = ["blocked", "in-flight", "waiting", "failing"]))]
    pub state: Option<String>,
    /// Only those whose names start with this.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub prefix: String,
    /// Only those whose names contain this, in any letter case.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub contains: String,
    /// The most in one page: 100 by default, and up to `limits.batch`.
    #[schemars(range(min = 1))]
    #[serde(default, deserialize_with = "crate::message::whole_number::optional")]
    pub max: Option<u32>,
    /// The `next` of the page before.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub cursor: String,
}

#[skip_serializing_none]
#[derive(Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "GroupList")]
pub struct GroupList<G> {
    /// By name.
    pub groups: Vec<G>,
    /// The `cursor` of the following page. The last has none.
    pub next: Option<String>,
    /// How many match, on all pages.
    pub total: usize,
    /// False if the queue has more messages than its window. The groups that are only behind that are missing.
    pub complete: bool,
}

#[skip_serializing_none]
#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[schemars(rename = "GroupRetry")]
pub struct RetryBody {
    /// Act only if the group's first message still has this `id`.
    pub id: Option<String>,
}

#[skip_serializing_none]
#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[schemars(rename = "GroupReject")]
pub struct RejectBody {
    /// Act only if the group's first message still has this `id`. It is required if that message has never failed.
    pub id: Option<String>,
    /// Why, for the dead letter.
    pub reason: Option<String>,
}

/// A group of an ordered queue, and its first message.
#[skip_serializing_none]
#[derive(Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "BusyGroup")]
pub struct GroupView<'a> {
    /// Its name. A message with no group has none.
    pub group: Option<Cow<'a, str>>,
    /// `blocked` while its first message waits for its next attempt, `in-flight` while that is leased, or `waiting`.
    pub state: Cow<'static, str>,
    /// The gateway's id of its first message.
    pub id: Option<Cow<'a, str>>,
    /// The attempt that this message is on, or waits for.
    pub attempt: u32,
    /// Why its last attempt failed.
    pub reason: Option<Cow<'a, str>>,
    /// If it is blocked, when the message can be leased again.
    #[schemars(with = "Option<Rfc3339Time>")]
    pub retry_at: Option<Timestamp>,
    /// When its first attempt failed. The group has not moved since.
    #[schemars(with = "Option<Rfc3339Time>")]
    pub failing_since: Option<Timestamp>,
    /// How many of the group's messages the window has.
    pub messages: usize,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct GroupHeadQuery {
    /// The broker's name in the config; `default` if it is left out.
    pub broker: String,
    /// `base64` asks for the body in base64 even if it is UTF-8.
    pub body_encoding: Option<BodyEncoding>,
}

/// A group, with the whole of its first message.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct GroupHead<'a> {
    #[serde(flatten)]
    pub group: GroupView<'a>,
    /// Its first message.
    pub message: MessageView<'a>,
}

impl<'a> From<&'a Group> for GroupView<'a> {
    fn from(group: &'a Group) -> Self {
        Self {
            group: group.group.as_deref().map(Cow::from),
            state: group.state.name().into(),
            id: group.id.as_deref().map(Cow::from),
            attempt: group.attempt,
            reason: Some(Cow::from(&group.reason)).filter(|reason| !reason.is_empty()),
            retry_at: group.retry_at,
            failing_since: group.failing_since,
            messages: group.messages,
        }
    }
}
