//! Passes the deadlines in a broker's lanes.

use std::io;

use jiff::Timestamp;

use super::Writer;
use crate::{
    journal::{Change, Deadlines, Lane, StoredId, Time, deadline::Circumstances, disk::Disk},
    message::MessageId,
};

impl<D: Disk> Writer<D> {
    pub(super) fn due_lanes(&self, broker: &str, until: Time) -> Vec<Lane> {
        let is_due =
            |lane: &Lane| [false, true].iter().any(|of_facts| self.may_be_due(&lane.name(broker, *of_facts), until));
        Lane::ALL.into_iter().filter(is_due).collect()
    }

    fn may_be_due(&self, lane: &str, until: Time) -> bool {
        self.store.next_deadlines.get(lane).is_none_or(|next| *next <= until)
    }

    pub(super) fn pass_deadlines(&mut self, deadlines: &Deadlines, now: Time) -> io::Result<usize> {
        let Deadlines { broker, lane, until, hearing_since, .. } = deadlines;
        let records = self.due(lane.name(broker, false), now.min(*until))?;
        for id in &records {
            let holder = self.store.status(*id)?.and_then(|status| status.progress.holder);
            let circumstances = Circumstances {
                hearing_since: *hearing_since,
                is_holder_present: self.is_present(holder, deadlines),
                returned_at: self.store.totals().returned_at.unwrap_or_default(),
            };
            self.change(*id, &Change::DeadlinePassed(circumstances), now)?.ok();
        }
        let subjects = self.due(lane.name(broker, true), now.min(*until))?;
        for subject in &subjects {
            let Some(old) = self.store.facts(*subject)? else { continue };
            let new = old.after_deadline(self.is_present(old.holder, deadlines), now);
            self.store.replace_facts(*subject, Some(&old), new.as_ref())?;
        }
        Ok(records.len() + subjects.len())
    }

    fn is_present(&self, holder: Option<StoredId>, deadlines: &Deadlines) -> bool {
        holder.is_none_or(|holder| self.origins.contains(&holder.get()) || deadlines.present.contains(&holder.get()))
    }

    /// The ids of the first timers in a lane that are due.
    fn due(&mut self, lane: String, until: Time) -> io::Result<Vec<MessageId>> {
        if !self.may_be_due(&lane, until) {
            return Ok(Vec::new());
        }
        let timers = self.store.timers(&lane, (Time::default(), MessageId::MIN))?;
        self.store.next_deadlines.insert(lane, timers.first().map_or(Timestamp::MAX.into(), |(at, _)| *at));
        Ok(timers.into_iter().take_while(|(at, _)| *at <= until).map(|(_, id)| id).collect())
    }
}
