//! The changes that callers make to schedules. Only the catalog has those, so there is nothing to declare.

use jiff::Timestamp;

use super::{
    Author, Transaction,
    entry::{Item, schedule_key},
};
use crate::{
    error::{Code, Error, Result, quoted},
    topology::{KnownSchedule, Pause, Schedule, ScheduleEntry},
};

pub fn schedule_not_found(name: &str) -> Error {
    Code::ScheduleNotFound.with(format!("there is no schedule {}", quoted(name)))
}

fn set_by_config(name: &str) -> Error {
    Code::TopologyConflict.with(format!("the config file has schedule {}, and it wins; change it there", quoted(name)))
}

impl Transaction<'_> {
    pub fn schedule(&self, name: &str) -> Result<KnownSchedule> {
        self.broker().known().schedules().get(name).cloned().ok_or_else(|| schedule_not_found(name))
    }

    /// Returns whether it is new. One that is paused stays so.
    pub async fn put_schedule(&mut self, schedule: Schedule, author: &Author<'_>) -> Result<bool> {
        let (known, now) = (self.schedule(&schedule.name).ok(), Timestamp::now());
        let keeps_times = known.as_ref().is_some_and(|it| it.schedule.timetable == schedule.timetable);
        if let Some(known) = known.as_ref().filter(|it| it.is_configured) {
            let is_same = keeps_times && known.schedule.message == schedule.message;
            return if is_same { Ok(false) } else { Err(set_by_config(&schedule.name)) };
        }
        let earlier = known.and_then(|it| it.entry);
        let entry = ScheduleEntry {
            name: schedule.name.clone(),
            schedule: Some(schedule.into()),
            token: author.name.into(),
            created_at: earlier.as_ref().map_or(now, |it| it.created_at),
            since: earlier.as_ref().filter(|_| keeps_times).map_or(now, |it| it.since),
            pause: earlier.as_ref().and_then(|it| it.pause.clone()),
        };
        self.put(&Item::Schedule(entry.into()), author).await.map(|()| earlier.is_none())
    }

    pub async fn set_schedule_paused(&mut self, name: &str, is_paused: bool, author: &Author<'_>) -> Result<()> {
        let (known, now) = (self.schedule(name)?, Timestamp::now());
        if known.pause().is_some() == is_paused {
            return Ok(());
        }
        let pause = is_paused.then(|| Pause { by: author.name.into(), at: now });
        let entry = match known.entry {
            Some(entry) => ScheduleEntry { since: now, pause, ..ScheduleEntry::clone(&entry) },
            None => ScheduleEntry {
                name: name.into(),
                schedule: None,
                token: author.name.into(),
                created_at: now,
                since: now,
                pause,
            },
        };
        self.put(&Item::Schedule(entry.into()), author).await
    }

    /// Where the config file has the schedule too, only what the API has set goes.
    pub fn delete_schedule(&mut self, name: &str) -> Result<()> {
        let has_own = |known: &KnownSchedule| known.entry.as_ref().is_some_and(|entry| entry.schedule.is_some());
        if self.schedule(name).is_ok_and(|known| !has_own(&known)) {
            return Err(set_by_config(name));
        }
        self.remove(schedule_key(name))?.then_some(()).ok_or_else(|| schedule_not_found(name))
    }
}
