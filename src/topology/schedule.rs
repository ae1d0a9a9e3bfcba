//! A message that is published again and again, as the config file or the API describes it.

use std::sync::Arc;

use jiff::Timestamp;
use serde::Deserialize;
use serde_json::Value;

use super::{Pause, Timetable};
use crate::{
    error::{Code, Error, Result},
    json::{BatchMessage, json_object},
    message::{Draft, Headers, MessageOptions, is_reserved},
    setting::default_broker,
};

/// With the time, it has to fit in an idempotency key.
const MAX_NAME_BYTES: usize = 200;
/// Every gateway keeps every schedule in memory.
const MAX_BODY_BYTES: usize = 64 << 10;

#[derive(Clone, Debug, Deserialize, PartialEq)]
#[serde(try_from = "WrittenSchedule")]
pub struct Schedule {
    pub name: Arc<str>,
    pub broker: String,
    pub timetable: Timetable,
    pub message: Draft,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct WrittenSchedule {
    name: String,
    #[serde(default = "default_broker")]
    broker: String,
    cron: String,
    #[serde(default)]
    timezone: String,
    message: Value,
}

/// What the catalog has for a schedule.
#[derive(Clone, Debug, PartialEq)]
pub struct ScheduleEntry {
    pub name: Arc<str>,
    /// `None` if the entry only pauses or resumes a schedule of the config file.
    pub schedule: Option<Arc<Schedule>>,
    /// The token that last set it, with whose grants it runs.
    pub token: String,
    pub created_at: Timestamp,
    /// When it was created, given other times, or resumed. Only later occurrences are sent.
    pub since: Timestamp,
    pub pause: Option<Pause>,
}

/// A schedule as it is in force.
#[derive(Clone)]
pub struct KnownSchedule {
    pub schedule: Arc<Schedule>,
    pub entry: Option<Arc<ScheduleEntry>>,
    /// The config file has it, and wins over the entry's own.
    pub is_configured: bool,
}

impl KnownSchedule {
    /// `None` for one of the config file, which needs no grants.
    pub fn token(&self) -> Option<&str> {
        self.entry.as_ref().filter(|_| !self.is_configured).map(|entry| &*entry.token)
    }

    pub fn pause(&self) -> Option<&Pause> {
        self.entry.as_ref()?.pause.as_ref()
    }

    pub fn is_same(&self, other: &Self) -> bool {
        let entry = |it: &Self| it.entry.as_ref().map(Arc::as_ptr);
        Arc::ptr_eq(&self.schedule, &other.schedule) && entry(self) == entry(other)
    }
}

impl TryFrom<WrittenSchedule> for Schedule {
    type Error = String;

    fn try_from(WrittenSchedule { name, broker, cron, timezone, message }: WrittenSchedule) -> Result<Self, String> {
        let json = message.to_string();
        let read = || {
            let message = json_object::<BatchMessage>("message", json.as_bytes())?.into_draft(&Headers::new());
            Self::new(&name, &cron, &timezone, message.map_err(|error| error.at("message"))?)
        };
        read().map(|schedule| Self { broker, ..schedule }).map_err(|error| error.detail)
    }
}

impl Schedule {
    pub fn new(name: &str, cron: &str, timezone: &str, mut message: Draft) -> Result<Self> {
        Self::check_name(name)?;
        let timetable = Timetable::new(cron, timezone)?;
        message.destination().map_err(|error| error.at("message"))?;
        if message.idempotency_key.is_some() {
            return Err(Error::invalid(
                "message: idempotency_key: leave it out; each occurrence gets its own, NAME@TIME",
            ));
        }
        if message.options.deliver_at.is_some() {
            return Err(Error::invalid("message: deliver_at: it would be the same for each occurrence; use delay"));
        }
        if message.body.len() > MAX_BODY_BYTES {
            return Err(Code::TooLarge
                .with(format!("message: body: {} bytes; a schedule's limit is 64 KiB", message.body.len())));
        }
        // Protobuf sends an option that is not set as empty text.
        let MessageOptions { message_id, correlation_id, reply_to, kind, app_id, group, .. } = &mut message.options;
        for option in [message_id, correlation_id, reply_to, kind, app_id, group] {
            option.take_if(|text| text.is_empty());
        }
        Ok(Self { name: name.into(), broker: default_broker(), timetable, message })
    }

    pub fn check_name(name: &str) -> Result<()> {
        let cause = match name {
            _ if !(1..=MAX_NAME_BYTES).contains(&name.len()) => "a schedule's name has 1 to 200 bytes",
            _ if name.contains(char::is_control) || name.trim() != name => {
                "it has a control character, or a space at one end"
            }
            _ if is_reserved(name) => "it starts as the gateway's own names do",
            "." | ".." => "it cannot be part of a URL",
            _ => return Ok(()),
        };
        Err(Error::invalid(format!("name: {cause}")))
    }

    /// The message of one occurrence.
    pub fn message_at(&self, time: Timestamp) -> Draft {
        Draft { idempotency_key: Some(format!("{}@{time:.0}", self.name)), ..self.message.clone() }
    }
}
