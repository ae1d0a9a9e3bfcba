//! Publishes the occurrences of one broker's schedules.
//!
//! Every gateway runs every schedule, and they agree through the shared log on who [publishes](round) each occurrence. They
//! wake one after another, so the first normally does it alone, and the next covers for it if it is gone.

mod due;
mod round;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use jiff::Timestamp;
use tokio::time::{Instant, sleep};

use self::due::next_occurrence;
use crate::{
    components::{Backend, Components},
    gateway::{Gateway, RequestContext},
    journal::{Facts, Occurrence, State},
    message::{later, until},
    topology::{KnownSchedule, KnownTopology, Schedule},
};

/// Each gateway waits this much longer than the one before it, up to the last of [`TURNS`].
const STAGGER: Duration = Duration::from_millis(500);
const TURNS: usize = 4;
/// The wall clock can jump during a sleep.
const LONGEST_SLEEP: Duration = Duration::from_secs(1);
const LINK_CHECK_EVERY: Duration = Duration::from_millis(100);
const MAX_ROUND: usize = 2000;
const MAX_ROUND_BYTES: usize = 8 << 20;
const FOLLOW_UP_EVERY: Duration = Duration::from_secs(2);
/// An occurrence is remembered for this long after the next one is due.
const LONGEST_OUTAGE: Duration = Duration::from_secs(30 * 24 * 3600);
/// An occurrence can be heard of before its schedule is.
const KEEP_UNKNOWN_FOR: Duration = Duration::from_secs(600);

pub struct Scheduler {
    gateway: Arc<Gateway>,
    components: Arc<Components>,
    backend: Arc<Backend>,
    schedules: BTreeMap<Arc<str>, Tracked>,
    /// When to look at each schedule that is running.
    agenda: BTreeSet<(Timestamp, Arc<str>)>,
}

struct Tracked {
    known: KnownSchedule,
    /// Since when this gateway has been able to publish it. `None` while it is paused or stopped.
    running_since: Option<Timestamp>,
    wake_at: Option<Timestamp>,
}

impl Scheduler {
    pub fn new(gateway: Arc<Gateway>, components: Arc<Components>, backend: Arc<Backend>) -> Self {
        Self { gateway, components, backend, schedules: BTreeMap::new(), agenda: BTreeSet::new() }
    }

    /// Runs until the gateway stops. A round that has begun is finished.
    pub async fn run(mut self) {
        let (backend, stopping) = (self.backend.clone(), self.components.stopping.clone());
        let (mut changes, mut access) = (backend.broker.known_changes(), self.components.access.subscribe());
        if stopping.run_until_cancelled(self.start()).await != Some(true) {
            return;
        }
        access.mark_changed();
        let mut follow_up_at = Instant::now();
        loop {
            let stagger = self.stagger();
            let wake_at = self.agenda.first().map(|(time, _)| later(*time, stagger));
            let pause = wake_at.map_or(LONGEST_SLEEP, |at| until(at, Timestamp::now()).min(LONGEST_SLEEP));
            tokio::select! {
                biased;
                () = stopping.cancelled() => return,
                _ = access.changed() => self.follow_changes(true),
                _ = changes.changed() => self.follow_changes(false),
                () = sleep(pause) => {}
            }
            if stopping.run_until_cancelled(self.until_able()).await.is_none() {
                return;
            }
            let due = self.take_due(stagger);
            if !due.is_empty() {
                self.publish(due).await;
            }
            if Instant::now() >= follow_up_at && !self.schedules.is_empty() {
                let began = Instant::now();
                self.follow_up().await;
                follow_up_at = Instant::now() + FOLLOW_UP_EVERY.max(100 * began.elapsed());
            }
        }
    }

    /// Waits until it knows what the other gateways know. False if the journal has closed.
    async fn start(&self) -> bool {
        let Backend { broker, log, occurrences, .. } = &*self.backend;
        let facts = log.journal().schedule_facts(broker.name()).await;
        let is_open = facts.map(|facts| facts.into_iter().for_each(|fact| occurrences.hear(fact))).is_ok();
        tokio::join!(self.components.has_catalogs.wait(), broker.until_catalog_read(), log.until_started());
        log.until_known().await;
        is_open
    }

    /// Without the broker, gateways cannot agree, and the catalog may be out of date.
    async fn until_able(&self) {
        let Backend { broker, occurrences, .. } = &*self.backend;
        self.components.gate.opened().await;
        while broker.trouble().is_some() {
            sleep(LINK_CHECK_EVERY).await;
            occurrences.prolong_claims();
        }
    }

    fn stagger(&self) -> Duration {
        let own = self.backend.log.journal().origins().into_iter().min();
        let earlier = self.backend.log.running_journals().iter().filter(|ids| ids.iter().min() < own.as_ref()).count();
        STAGGER * earlier.min(TURNS - 1) as u32
    }

    /// With `has_new_grants`, it also looks at the schedules that have not changed.
    fn follow_changes(&mut self, has_new_grants: bool) {
        let (backend, now) = (self.backend.clone(), Timestamp::now());
        let all = backend.broker.known();
        for (name, tracked) in self.schedules.extract_if(.., |name, _| !all.schedules().contains_key(name)) {
            tracked.wake_at.map(|at| self.agenda.remove(&(at, name.clone())));
            backend.occurrences.set_problem(&name, None);
        }
        for (name, known) in all.schedules() {
            let tracked = self.schedules.get(name);
            let running_since = tracked.and_then(|tracked| tracked.running_since);
            // A stopped one may depend on its queue's policy.
            let is_settled = running_since.is_some() || known.pause().is_some();
            if !has_new_grants && is_settled && tracked.is_some_and(|tracked| tracked.known.is_same(known)) {
                continue;
            }
            let context = RequestContext::of_schedule(&self.gateway, known);
            let refusal = context.accept_occurrence(backend.broker.name(), &known.schedule, now).err();
            let may_run = refusal.is_none() && known.pause().is_none();
            backend
                .occurrences
                .set_problem(name, refusal.filter(|_| known.pause().is_none()).map(|error| error.detail));
            let wake_at = tracked.and_then(|tracked| tracked.wake_at);
            // If this gateway died in a round, the others have only been waiting for it, and nothing was missed.
            let was_waited_for = || backend.occurrences.is_claimed(name, |it| it == backend.log.journal().origin());
            let running_since = may_run
                .then(|| running_since.unwrap_or_else(|| if was_waited_for() { Timestamp::UNIX_EPOCH } else { now }));
            self.schedules.insert(name.clone(), Tracked { known: known.clone(), running_since, wake_at });
            self.mark_beginning(known, now);
            self.plan(name, Timestamp::MIN);
        }
        self.mark_removals(&all);
        let is_recent = |it: &Occurrence| until(now, it.time.get()) < KEEP_UNKNOWN_FOR;
        backend.occurrences.retain(|it| is_recent(it) || all.schedules().contains_key(&*it.schedule));
    }

    /// The config file does not say since when it has had a schedule. Without that, a restart could not tell a missed
    /// occurrence from one that came before the schedule did.
    fn mark_beginning(&self, known: &KnownSchedule, now: Timestamp) {
        if known.is_configured {
            let mark = occurrence(known, now);
            if self.backend.occurrences.latest(&mark.schedule).is_none_or(|latest| latest.timetable != mark.timetable) {
                self.report_later(mark);
            }
        }
    }

    /// A schedule that the config file gets back has not missed what fell in between.
    fn mark_removals(&self, known: &KnownTopology) {
        let is_removed = |it: &Occurrence| !it.timetable.is_empty() && !known.schedules().contains_key(&*it.schedule);
        for last in self.backend.occurrences.select(is_removed) {
            self.report_later(Occurrence { revision: last.revision + 1, timetable: String::new(), ..last });
        }
    }

    fn report_later(&self, occurrence: Occurrence) {
        let Backend { broker, log, occurrences, .. } = &*self.backend;
        occurrences.add(occurrence.clone());
        log.journal().report_later(Facts::of_occurrence(broker.name(), occurrence));
    }

    /// It may lie in the past. `None` if the schedule is not running.
    fn next_of(&self, name: &str) -> Option<Timestamp> {
        let Tracked { known, running_since, .. } = self.schedules.get(name)?;
        // A journal that has heard of no occurrence cannot tell what was published before it joined.
        let latest = self.backend.occurrences.latest(name).map(|it| it.time.get()).or(self.backend.log.joined_at());
        let done_until = latest.max(known.entry.as_ref().map(|entry| entry.since))?;
        next_occurrence(
            &known.schedule.timetable,
            done_until,
            (*running_since)?,
            self.backend.log.has_other_gateways(),
            Timestamp::now(),
        )
    }

    fn plan(&mut self, name: &Arc<str>, not_before: Timestamp) {
        let wake_at = self.next_of(name).map(|next| next.max(not_before));
        let Some(tracked) = self.schedules.get_mut(name) else { return };
        std::mem::replace(&mut tracked.wake_at, wake_at).map(|at| self.agenda.remove(&(at, name.clone())));
        self.agenda.extend(wake_at.map(|at| (at, name.clone())));
    }

    /// For a schedule that another gateway has claimed. Two that have yielded to each other must not meet again.
    fn plan_retry(&mut self, name: &Arc<str>) {
        self.plan(name, later(Timestamp::now(), Duration::from_millis(rand::random_range(50..250))));
    }

    /// The schedules whose turn has come here, and that nobody else is publishing.
    fn take_due(&mut self, stagger: Duration) -> Vec<Arc<str>> {
        let (now, own) = (Timestamp::now(), self.backend.log.journal().origin());
        let (mut due, mut bytes) = (Vec::new(), 0);
        while due.len() < MAX_ROUND
            && bytes < MAX_ROUND_BYTES
            && let Some(first) = self.agenda.first().filter(|(time, _)| later(*time, stagger) <= now).cloned()
        {
            self.agenda.remove(&first);
            let (_, name) = first;
            match self.next_of(&name) {
                Some(next) if later(next, stagger) > now => {
                    // Another gateway has published what this one could not.
                    self.backend.occurrences.set_problem(&name, None);
                    self.plan(&name, next);
                }
                Some(_) if self.backend.occurrences.is_claimed(&name, |it| it != own) => self.plan_retry(&name),
                Some(_) => {
                    bytes += self.schedules[&name].known.schedule.message.weight();
                    due.push(name);
                }
                None => {}
            }
        }
        due
    }

    /// Tells the other gateways what has become of the occurrences that this one had yet to send.
    async fn follow_up(&self) {
        let Backend { log, occurrences, .. } = &*self.backend;
        let is_unsent = |it: &Occurrence| [State::Pending, State::Parked].iter().any(|state| state.name() == it.state);
        for earlier in occurrences.select(is_unsent) {
            let Some(id) = earlier.id else { continue };
            let Some(status) = log.journal().look_up(id.get()).await.ok().and_then(|known| known.status) else {
                continue;
            };
            if !status.is_remote() && status.state().name() != earlier.state {
                let error = status.progress.last_error.clone().filter(|_| status.state() == State::Parked);
                let (revision, state) = (earlier.revision + 1, status.state().name().into());
                self.report_later(Occurrence { revision, state, error: error.unwrap_or_default(), ..earlier });
            }
        }
    }
}

/// One with no message yet.
fn occurrence(known: &KnownSchedule, time: Timestamp) -> Occurrence {
    let Schedule { name, timetable, .. } = &*known.schedule;
    Occurrence {
        time: time.into(),
        schedule: String::from(&**name),
        timetable: if known.is_configured {
            format!("{} {}", timetable.zone(), timetable.cron())
        } else {
            String::new()
        },
        needed_until: later(timetable.after(time).next().unwrap_or(time), LONGEST_OUTAGE).into(),
        ..Occurrence::default()
    }
}
