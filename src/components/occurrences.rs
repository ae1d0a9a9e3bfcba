//! What this gateway has heard of one broker's schedules: the latest occurrence of each, and the other gateways' claims.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use crate::{
    journal::{Claim, Fact, Occurrence, Report, Time},
    message::{MessageId, until},
};

/// A claim that is not withdrawn by then is taken for that of a gateway which has died.
pub const CLAIM_LASTS: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Occurrences {
    latest: Mutex<HashMap<String, Occurrence>>,
    /// By journal.
    claims: Mutex<HashMap<MessageId, HeardClaim>>,
    /// Why each schedule that is not sending cannot.
    problems: Mutex<BTreeMap<Arc<str>, String>>,
}

struct HeardClaim {
    made_at: Time,
    /// By this gateway's clock, which the other's need not match.
    heard_at: Instant,
    schedules: HashSet<u64>,
}

impl Occurrences {
    pub fn hear(&self, Fact { at, report }: Fact) {
        match report {
            Some(Report::Occurred(occurrence)) => self.add(occurrence),
            Some(Report::Claimed(Claim { journal, schedules })) => {
                let mut claims = self.claims.lock();
                claims.retain(|_, claim| !claim.schedules.is_empty() || claim.heard_at.elapsed() < CLAIM_LASTS);
                // A gateway that starts hears of claims that ran out long ago.
                let is_recent = until(jiff::Timestamp::now(), at.get()) < 3 * CLAIM_LASTS;
                let schedules = schedules.into_iter().filter(|_| is_recent).collect();
                if claims.get(&journal.get()).is_none_or(|known| known.made_at < at) {
                    claims.insert(journal.get(), HeardClaim { made_at: at, heard_at: Instant::now(), schedules });
                }
            }
            _ => {}
        }
    }

    pub fn add(&self, occurrence: Occurrence) {
        let mut latest = self.latest.lock();
        if latest.get(&occurrence.schedule).is_none_or(|known| *known < occurrence) {
            latest.insert(occurrence.schedule.clone(), occurrence);
        }
    }

    pub fn latest(&self, schedule: &str) -> Option<Occurrence> {
        self.latest.lock().get(schedule).cloned()
    }

    pub fn select(&self, is_chosen: impl Fn(&Occurrence) -> bool) -> Vec<Occurrence> {
        self.latest.lock().values().filter(|occurrence| is_chosen(occurrence)).cloned().collect()
    }

    pub fn retain(&self, is_kept: impl Fn(&Occurrence) -> bool) {
        self.latest.lock().retain(|_, occurrence| is_kept(occurrence));
    }

    /// Whether one of the chosen journals' gateways may be publishing the schedule's occurrence.
    pub fn is_claimed(&self, schedule: &str, by: impl Fn(MessageId) -> bool) -> bool {
        let (mut claims, hash) = (self.claims.lock(), Claim::hash(schedule));
        claims.retain(|_, claim| claim.heard_at.elapsed() < CLAIM_LASTS);
        claims.iter().any(|(journal, claim)| by(*journal) && claim.schedules.contains(&hash))
    }

    /// After an outage of the broker, in which a gateway could not say what became of its claim.
    pub fn prolong_claims(&self) {
        self.claims.lock().values_mut().for_each(|claim| claim.heard_at = Instant::now());
    }

    pub fn set_problem(&self, schedule: &Arc<str>, problem: Option<String>) {
        match problem {
            Some(problem) => self.problems.lock().insert(schedule.clone(), problem),
            None => self.problems.lock().remove(schedule),
        };
    }

    pub fn problem(&self, schedule: &str) -> Option<String> {
        self.problems.lock().get(schedule).cloned()
    }

    pub fn problem_count(&self) -> usize {
        self.problems.lock().len()
    }

    /// The first by name.
    pub fn first_problem(&self) -> Option<(Arc<str>, String)> {
        self.problems.lock().first_key_value().map(|(schedule, problem)| (schedule.clone(), problem.clone()))
    }
}
