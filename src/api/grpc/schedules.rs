//! Schedules, to and from their protobuf messages.

use crate::{
    error::{Error, Result},
    gateway::ScheduleState,
    journal::Occurrence,
    message::Draft,
    proto::{timestamp, v1},
    topology::Schedule,
};

pub fn schedule(
    v1::PutScheduleRequest { name, cron, timezone, message, .. }: v1::PutScheduleRequest,
) -> Result<Schedule> {
    let message = message.ok_or_else(|| Error::invalid("it is required")).and_then(Draft::try_from);
    Schedule::new(&name, &cron, &timezone, message.map_err(|error| error.at("message"))?)
}

pub fn schedule_request(Schedule { name, timetable, message, .. }: &Schedule, broker: &str) -> v1::PutScheduleRequest {
    v1::PutScheduleRequest {
        name: String::from(&**name),
        broker: broker.into(),
        cron: timetable.cron().into(),
        timezone: timetable.zone().into(),
        message: Some(message.clone().into()),
    }
}

pub fn schedule_message(state @ ScheduleState { known, .. }: &ScheduleState) -> v1::Schedule {
    let v1::PutScheduleRequest { name, cron, timezone, message, .. } = schedule_request(&known.schedule, "");
    v1::Schedule {
        name,
        cron,
        timezone,
        message,
        configured: known.is_configured,
        token: known.token().unwrap_or_default().into(),
        state: state.name().into(),
        problem: state.problem.clone().unwrap_or_default(),
        paused_by: known.pause().map(|pause| pause.by.clone()).unwrap_or_default(),
        paused_at: known.pause().map(|pause| timestamp(pause.at)),
        next: state.next.iter().copied().map(timestamp).collect(),
        last: state.last.clone().map(|Occurrence { time, id, state, error, .. }| v1::Occurrence {
            time: Some(timestamp(time.get())),
            id: id.map(|id| id.get().to_string()).unwrap_or_default(),
            state,
            error,
        }),
    }
}
