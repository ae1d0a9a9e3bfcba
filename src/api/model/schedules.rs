//! Schedules.

use std::borrow::Cow;

use jiff::Timestamp;
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use crate::{
    error::Result,
    gateway::ScheduleState,
    journal::Occurrence,
    json::BatchMessage,
    message::{Headers, MessageId, time::Rfc3339Time},
    topology::Schedule,
};

#[skip_serializing_none]
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ScheduleSettings {
    /// Minute, hour, day of the month, month and day of the week, as in `30 2 * * mon-fri`. With six fields, the first is
    /// the second.
    #[schemars(example = &"30 2 * * *")]
    pub cron: String,
    /// An IANA zone, such as `Europe/Paris`; `UTC` by default.
    pub timezone: Option<String>,
    pub message: BatchMessage,
}

/// A schedule as it was set.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct ScheduleDefinition {
    /// Its name.
    pub name: String,
    /// When it occurs.
    pub cron: String,
    /// The zone in which `cron` is read.
    pub timezone: String,
    #[schemars(with = "ScheduleMessage")]
    pub message: BatchMessage,
}

#[skip_serializing_none]
#[derive(Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Schedule")]
pub struct ScheduleView {
    /// Its name.
    pub name: String,
    /// When it occurs.
    pub cron: String,
    /// The zone in which `cron` is read.
    pub timezone: String,
    #[schemars(with = "ScheduleMessage")]
    pub message: BatchMessage,
    /// Whether the config file has it. It can then only be paused and resumed.
    pub configured: bool,
    /// The token that last set it, with whose grants it runs.
    pub token: Option<String>,
    /// `active`, `paused`, or `stopped` while it cannot publish.
    pub state: String,
    /// Why it cannot publish.
    pub problem: Option<String>,
    /// Whether it is paused.
    pub paused: bool,
    /// The token that paused it.
    pub paused_by: Option<String>,
    /// When it was paused.
    #[schemars(with = "Option<Rfc3339Time>")]
    pub paused_at: Option<Timestamp>,
    /// Its next five times. There are none while it is paused.
    #[schemars(with = "Vec<Rfc3339Time>")]
    pub next: Vec<Timestamp>,
    pub last: Option<OccurrenceView>,
}

/// The latest occurrence that was published.
#[skip_serializing_none]
#[derive(Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Occurrence")]
pub struct OccurrenceView {
    /// When it was due.
    #[schemars(with = "Rfc3339Time")]
    pub time: Timestamp,
    /// Its message's id.
    pub id: Option<MessageId>,
    /// The outcome of its publish, such as `confirmed`, `pending` or `parked`.
    pub state: String,
    /// Why the broker does not have it.
    pub error: Option<String>,
}

#[skip_serializing_none]
#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ScheduleListQuery {
    /// The broker's name in the config; `default` if it is left out.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub broker: String,
    /// Only those whose names start with this.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub prefix: String,
    /// Only those whose names contain this, in any letter case.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub contains: String,
    /// The most in one page, by default `limits.batch`. A page of large messages has fewer.
    #[schemars(range(min = 1))]
    #[serde(default, deserialize_with = "crate::message::whole_number::optional")]
    pub max: Option<u32>,
    /// The `next` of the page before.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub cursor: String,
}

#[skip_serializing_none]
#[derive(Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "ScheduleList")]
pub struct ScheduleList<S> {
    /// Those that the token may inspect, by name.
    pub schedules: Vec<S>,
    /// The `cursor` of the following page. The last has none.
    pub next: Option<String>,
    /// How many match, on all pages.
    pub total: usize,
}

/// A message's schema in an answer, where no field is null.
struct ScheduleMessage;

impl JsonSchema for ScheduleMessage {
    fn schema_name() -> Cow<'static, str> {
        "ScheduleMessage".into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        let mut schema = BatchMessage::json_schema(generator);
        schema
            .insert("description".into(), "What each occurrence publishes. It has a `body`, and never `json`.".into());
        schema.remove("additionalProperties");
        schema
    }
}

impl ScheduleSettings {
    pub fn into_schedule(self, name: &str) -> Result<Schedule> {
        let message = self.message.into_draft(&Headers::new()).map_err(|error| error.at("message"))?;
        Schedule::new(name, &self.cron, &self.timezone.unwrap_or_default(), message)
    }
}

impl From<&Schedule> for ScheduleDefinition {
    fn from(Schedule { name, timetable, message, .. }: &Schedule) -> Self {
        Self {
            name: String::from(&**name),
            cron: timetable.cron().into(),
            timezone: timetable.zone().into(),
            message: message.into(),
        }
    }
}

impl From<&ScheduleState> for ScheduleView {
    fn from(state @ ScheduleState { known, .. }: &ScheduleState) -> Self {
        let ScheduleDefinition { name, cron, timezone, message } = known.schedule.as_ref().into();
        Self {
            name,
            cron,
            timezone,
            message,
            configured: known.is_configured,
            token: known.token().map(String::from),
            state: state.name().into(),
            problem: state.problem.clone(),
            paused: known.pause().is_some(),
            paused_by: known.pause().map(|pause| pause.by.clone()),
            paused_at: known.pause().map(|pause| pause.at),
            next: state.next.clone(),
            last: state.last.clone().map(|Occurrence { time, id, state, error, .. }| OccurrenceView {
                time: time.get(),
                id: id.map(|id| id.get()),
                state,
                error: Some(error).filter(|error| !error.is_empty()),
            }),
        }
    }
}
