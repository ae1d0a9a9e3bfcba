//! Publishes one occurrence of each schedule that is due.
//!
//! A gateway sends a claim to the shared log, and then reads the log to its end. Of two that claim a schedule, at least one
//! sees the other's claim, and yields. It withdraws its claim only after it has reported the occurrences.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures_util::future::join_all;
use jiff::Timestamp;
use tokio::time::{Instant, timeout};

use super::{Scheduler, occurrence};
use crate::{
    components::occurrences::CLAIM_LASTS,
    crash,
    error::{Code, Error, Result},
    gateway::RequestContext,
    journal::{Claim, Facts, Occurrence},
    message::{Message, later},
    publish::PublishOutcome,
    telemetry::metrics::METRICS,
    topology::KnownSchedule,
};

const CLAIM_WITHIN: Duration = Duration::from_secs(3);
/// An occurrence that is not confirmed by then stays pending in the journal.
const CONFIRM_WITHIN: Duration = Duration::from_millis(500);
const RETRY_AFTER: Duration = Duration::from_secs(1);

/// An occurrence that this gateway may publish.
struct Due {
    known: KnownSchedule,
    time: Timestamp,
    message: Message,
}

impl Scheduler {
    pub(super) async fn publish(&mut self, names: Vec<Arc<str>>) {
        let (backend, began) = (self.backend.clone(), Instant::now());
        let has_others = !backend.log.is_alone();
        let claimed = if has_others { self.claim(&names).await } else { Ok(()) };
        let mut facts = Vec::new();
        match claimed {
            Ok(()) => {
                let due: Vec<Due> = names.iter().filter_map(|name| self.admit(name)).collect();
                // After a stall, the others may have stopped waiting for this gateway.
                if began.elapsed() < CLAIM_LASTS / 2 || !has_others {
                    crash::point("claimed");
                    facts = self.send(due).await;
                    crash::point("occurred");
                } else {
                    names.iter().for_each(|name| self.plan_retry(name));
                }
            }
            Err(error) => {
                let is_lasting = backend.log.problem().is_some();
                names.iter().for_each(|name| self.fail(name, Some(&error).filter(|_| is_lasting)));
            }
        }
        facts.extend(has_others.then(|| self.claim_fact(&[])));
        backend.log.report(facts).await;
    }

    fn claim_fact(&self, names: &[Arc<str>]) -> Facts {
        let journal = self.backend.log.journal().origin().into();
        let claim = Claim { journal, schedules: names.iter().map(|name| Claim::hash(name)).collect() };
        Facts::of_claim(self.backend.broker.name(), claim, Timestamp::now())
    }

    async fn claim(&self, names: &[Arc<str>]) -> Result<()> {
        let log = &self.backend.log;
        let claim = async {
            tokio::try_join!(log.journal().report(vec![self.claim_fact(names)]), log.flush())?;
            log.barrier().await
        };
        timeout(CLAIM_WITHIN, claim)
            .await
            .unwrap_or_else(|_| Err(Code::BrokerUnavailable.with("the shared log is slow")))
    }

    /// Looks at a schedule again, by all that the log has brought. One that is not admitted gets its next turn.
    fn admit(&mut self, name: &Arc<str>) -> Option<Due> {
        let (backend, known) = (self.backend.clone(), self.schedules.get(name)?.known.clone());
        let is_current = backend.broker.known().schedules().get(name).is_some_and(|it| it.is_same(&known));
        let is_free = is_current && !backend.occurrences.is_claimed(name, |it| it != backend.log.journal().origin());
        let Some(time) = self.next_of(name).filter(|time| is_free && *time <= Timestamp::now()) else {
            self.plan_retry(name);
            return None;
        };
        let context = RequestContext::of_schedule(&self.gateway, &known);
        let message = context.accept_occurrence(backend.broker.name(), &known.schedule, time);
        Some(Due { message: message.inspect_err(|error| self.fail(name, Some(error))).ok()?, known, time })
    }

    /// The occurrence is tried again.
    fn fail(&mut self, name: &Arc<str>, problem: Option<&Error>) {
        let Some(error) = problem else { return self.plan_retry(name) };
        self.backend.occurrences.set_problem(name, Some(error.detail.clone()));
        self.plan(name, later(Timestamp::now(), RETRY_AFTER));
    }

    /// Returns what the other gateways must hear.
    async fn send(&mut self, due: Vec<Due>) -> Vec<Facts> {
        let mut by_token: BTreeMap<Option<String>, Vec<Due>> = BTreeMap::new();
        due.into_iter().for_each(|it| by_token.entry(it.known.token().map(String::from)).or_default().push(it));
        let sent = join_all(by_token.into_values().map(|due| self.send_for_token(due))).await;
        let (backend, mut facts) = (self.backend.clone(), Vec::new());
        for (Due { known, time, .. }, outcome) in sent.into_iter().flatten() {
            let name = &known.schedule.name;
            if !is_published(&outcome) {
                self.fail(name, outcome.error.as_ref().filter(|error| error.code != Code::ShuttingDown));
                continue;
            }
            let (id, state) = (outcome.accepted.map(|it| it.id.into()), outcome.state().into());
            let error = outcome.error.map(|error| error.detail).unwrap_or_default();
            if outcome.accepted.is_none() {
                tracing::warn!(schedule = &**name, %time, error, "an occurrence's key is in use");
            }
            let occurrence = Occurrence { id, state, error, ..occurrence(&known, time) };
            backend.occurrences.add(occurrence.clone());
            backend.occurrences.set_problem(name, None);
            METRICS.occurrences(backend.broker.name()).inc();
            facts.push(Facts::of_occurrence(backend.broker.name(), occurrence));
            self.plan(name, Timestamp::MIN);
        }
        facts
    }

    async fn send_for_token(&self, due: Vec<Due>) -> Vec<(Due, PublishOutcome)> {
        let context = RequestContext::of_schedule(&self.gateway, &due[0].known);
        let publish = |messages, wait| {
            context.publish_occurrences(&self.backend, messages, wait, Instant::now() + CONFIRM_WITHIN)
        };
        let mut outcomes = publish(due.iter().map(|it| it.message.clone()).collect(), true).await;
        // A publish that nobody waits for is not refused by the broker. It is retried, or parked. The refusal still says why.
        let refused = due.iter().zip(&mut outcomes).filter(|(_, outcome)| !is_published(outcome));
        let (messages, places): (Vec<_>, Vec<_>) = refused.map(|(it, outcome)| (it.message.clone(), outcome)).unzip();
        if !messages.is_empty() {
            for (place, outcome) in places.into_iter().zip(publish(messages, false).await) {
                *place = PublishOutcome { error: outcome.error.or(place.error.take()), ..outcome };
            }
        }
        due.into_iter().zip(outcomes).collect()
    }
}

/// A conflict means that the occurrence was published before the schedule got another message, or that its token has
/// published something else in its place.
fn is_published(outcome: &PublishOutcome) -> bool {
    outcome.accepted.is_some() || outcome.error.as_ref().is_some_and(|error| error.code == Code::IdempotencyConflict)
}
