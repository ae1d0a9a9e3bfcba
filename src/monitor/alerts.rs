//! Checks the journal, the brokers and the peers for alert conditions.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::{Duration, Instant},
};

use bytesize::ByteSize;
use jiff::Timestamp;
use tokio::time::sleep;

use super::{Alert, Monitor};
use crate::{
    broker::{Broker, Findings},
    catalog::CatalogFindings,
    cluster::PeerStatus,
    components::Backend,
    config::Config,
    error::{Code, Error},
    journal::{State, Usage},
    message::{duration::show, until},
    quota::Tenant,
    telemetry::alerts::{Alerts, Condition, Subject},
    topology::{KnownTopology, LeaseRules},
};

const SHOW_LOSS_FOR: Duration = Duration::from_secs(3600);
const CHECK_EVERY: Duration = Duration::from_millis(500);
const PROBLEMS_SHOWN: usize = 5;

type Firing = BTreeMap<Subject, Condition>;

pub struct AlertChecker {
    monitor: Arc<Monitor>,
    alerts: Alerts,
    link_after: Duration,
    lease_rules: LeaseRules,
    dead_letters: usize,
    oldest_age: Duration,
    blocked_after: Duration,
    brokers_down_since: HashMap<String, Instant>,
    peers_down_since: HashMap<String, Instant>,
    away_since: HashMap<String, Instant>,
    incidents_seen: HashMap<(String, State), u64>,
    /// By broker.
    topology_problems: HashMap<String, TopologyProblems>,
}

/// What is wrong with a broker's known topology. There can be thousands of queues, so it is kept until that changes.
struct TopologyProblems {
    known: Arc<KnownTopology>,
    has_queue_timeouts: Option<bool>,
    unusable_visibilities: Vec<String>,
    untrackable_bindings: Vec<String>,
}

impl TopologyProblems {
    fn find(broker: &Broker, rules: LeaseRules) -> Self {
        let known = broker.known();
        let has_queue_timeouts = broker.honours_queue_consumer_timeout();
        // What an ordered queue allows depends on the broker's release, which a config file is read without.
        let problems = known.queues().values().filter(|queue| queue.ordered).filter_map(|queue| {
            let visibility = queue.policy(known.defaults()).visibility;
            let checked = queue.check_visibility(rules, visibility, broker.consumer_timeout(queue));
            Some(format!("{}: {}", queue.name, checked.err()?.0))
        });
        Self {
            unusable_visibilities: problems.collect(),
            untrackable_bindings: known.untrackable_bindings(),
            known,
            has_queue_timeouts,
        }
    }

    fn is_current(&self, broker: &Broker) -> bool {
        Arc::ptr_eq(&self.known, &broker.known()) && self.has_queue_timeouts == broker.honours_queue_consumer_timeout()
    }
}

impl AlertChecker {
    pub fn new(monitor: Arc<Monitor>, config: &Config, alerts: Alerts) -> Self {
        Self {
            monitor,
            alerts,
            link_after: config.alerts.link_after,
            lease_rules: config.lease_rules(),
            dead_letters: config.alerts.dead_letters,
            oldest_age: config.alerts.oldest_age,
            blocked_after: config.alerts.blocked_after,
            brokers_down_since: HashMap::new(),
            peers_down_since: HashMap::new(),
            away_since: HashMap::new(),
            incidents_seen: HashMap::new(),
            topology_problems: HashMap::new(),
        }
    }

    /// Runs until the journal is closed.
    pub async fn run(mut self) {
        while let Ok(usage) = self.monitor.components.journal.usage().await {
            let mut firing = Firing::new();
            let now = Instant::now();
            self.messages(&usage, &mut firing);
            self.capacity(&usage, &mut firing);
            self.tell_of_full_journal(&usage);
            self.brokers(now, &mut firing);
            self.peers(now, &mut firing);
            self.away_replicas(now, &mut firing);
            self.alerts.update(&firing, now);
            let alerts = firing.into_iter().map(|((alert, subject), it)| Alert {
                alert: alert.into(),
                subject,
                detail: it.detail,
            });
            *self.monitor.alerts.lock() = alerts.collect();
            sleep(CHECK_EVERY).await;
        }
    }

    fn messages(&mut self, usage: &Usage, firing: &mut Firing) {
        for (broker, lost) in usage
            .lost_scheduled()
            .filter(|(_, it)| it.at.is_some_and(|at| at.plus(SHOW_LOSS_FOR).get() > Timestamp::now()))
        {
            let detail = format!(
                "{} scheduled messages since the start never came from the broker, and the gateway that has their bodies is \
                 not running; the latest was {}; see GET /v1/messages?state=expired",
                lost.count, lost.latest
            );
            firing.insert(("scheduled-lost", format!("broker {broker:?}")), Condition { detail, events: lost.count });
        }
        for (broker, counts) in &usage.totals.brokers {
            for (state, count) in [(State::Parked, counts.parked), (State::Overdue, counts.overdue)] {
                let key = (broker.clone(), state);
                let incident = usage.incidents.get(&key);
                let events = incident.map_or(0, |incident| incident.count);
                // A message that was resent at once is in neither count, so new events also raise the alert.
                if self.incidents_seen.insert(key, events).unwrap_or(0) < events || count > 0 {
                    let latest = incident
                        .map(|incident| format!(", {events} since the start; the latest was {}", incident.latest))
                        .unwrap_or_default();
                    let blocked = usage.behind_parked.get(broker).filter(|_| state == State::Parked);
                    let blocked = blocked.map(|count| {
                        format!(
                            "; {count} later messages of their groups stay pending until those are retried or cancelled"
                        )
                    });
                    let latest = latest + &blocked.unwrap_or_default();
                    let detail = format!("{count} {state} now{latest}; see GET /v1/messages?state={state}");
                    firing.insert((state.name(), format!("broker {broker:?}")), Condition { detail, events });
                }
            }
        }
    }

    fn capacity(&self, Usage { totals, limits, free, min_free, .. }: &Usage, firing: &mut Firing) {
        let mut fire =
            |alert, subject: &str, detail| firing.insert((alert, subject.into()), Condition { detail, events: 0 });
        let whole = (
            String::new(),
            Tenant::WHOLE,
            [totals.bytes(), totals.retained_bytes, totals.scheduled_bytes, totals.keys()],
        );
        let shares = totals.owners.iter().filter_map(|(name, it)| {
            let tenant = self.monitor.components.access.borrow().tenant(name).filter(|tenant| tenant.share < 1.0)?;
            Some((
                format!(", the share of token {name:?}"),
                tenant,
                [it.message_bytes, it.retained_bytes, it.scheduled_bytes, it.keys],
            ))
        });
        let limits = [
            ("journal-full", "journal.max_size", limits.max_size.0, "bytes"),
            ("journal-full", "journal.spare_size", limits.spare_size.0, "bytes"),
            ("journal-full", "journal.scheduled_size", limits.scheduled_size.0, "bytes"),
            ("keys-full", "limits.keys", self.monitor.components.limits.keys, "keys"),
        ];
        for (whose, tenant, amounts) in shares.chain([whole]) {
            for ((alert, setting, limit, unit), used) in limits.into_iter().zip(amounts) {
                let limit = tenant.part_of(limit);
                if used >= limit - limit / 5 {
                    fire(alert, &format!("{setting}{whose}"), format!("{used} of {limit} {unit} are in use"));
                }
            }
        }
        if *free < min_free.saturating_mul(2) {
            let detail = format!(
                "{} of the disk is free, and publishes are refused at {}",
                ByteSize(*free),
                ByteSize(*min_free)
            );
            fire("journal-full", "journal.min_free", detail);
        }
    }

    /// It counts as full a little early, because it stops taking messages before its last byte.
    fn tell_of_full_journal(&self, Usage { totals, limits, free, min_free, .. }: &Usage) {
        let is_full = free < min_free || totals.bytes() >= limits.max_size.0 - limits.max_size.0 / 20;
        self.monitor
            .components
            .backends
            .values()
            .for_each(|backend| backend.consumers.persisted().set_journal_full(is_full));
    }

    fn peers(&mut self, now: Instant, firing: &mut Firing) {
        let before = std::mem::take(&mut self.peers_down_since);
        for PeerStatus { node, address, problem, .. } in self.monitor.peers() {
            let Some(cause) = problem else { continue };
            let since = before.get(&address).copied().unwrap_or(now);
            if now - since >= self.link_after {
                let detail = format!("at {address}, for over {}: {cause}", show(self.link_after));
                let subject = format!("replica {:?}", node.as_ref().unwrap_or(&address));
                firing.insert(("peer-down", subject), Condition { detail, events: 0 });
            }
            self.peers_down_since.insert(address, since);
        }
    }

    fn brokers(&mut self, now: Instant, firing: &mut Firing) {
        for (name, backend) in &self.monitor.components.backends {
            let subject = format!("broker {name:?}");
            match backend.broker.trouble() {
                None => drop(self.brokers_down_since.remove(name)),
                Some((blocked, cause)) => {
                    if now - *self.brokers_down_since.entry(name.clone()).or_insert(now) >= self.link_after {
                        let detail = format!("for over {}: {cause}", show(self.link_after));
                        let alert = if blocked { "link-blocked" } else { "link-down" };
                        firing.insert((alert, subject.clone()), Condition { detail, events: 0 });
                    }
                }
            }
            let Findings { conflicts, drift, policies, nodes, full, oversized } = backend.broker.findings();
            let CatalogFindings { unreadable, failure, conflicts: in_catalog } = backend.catalog.findings();
            let oversized = Some(oversized).filter(|count| *count > 0).map(|count| {
                format!("{count} due messages are larger than the broker now accepts, and stay in the journal until its max_message_size is raised")
            });
            if !self.topology_problems.get(name).is_some_and(|problems| problems.is_current(&backend.broker)) {
                self.topology_problems.insert(name.clone(), TopologyProblems::find(&backend.broker, self.lease_rules));
            }
            let topology = &self.topology_problems[name];
            for (alert, problems) in [
                (
                    "topology-conflict",
                    conflicts
                        .into_iter()
                        .chain(in_catalog.into_values())
                        .chain(topology.unusable_visibilities.clone())
                        .collect(),
                ),
                ("catalog-problem", failure.into_iter().chain(unreadable).collect()),
                ("topology-drift", drift),
                ("harmful-policy", policies),
                ("node-cut-off", nodes),
                ("untracked-binding", topology.untrackable_bindings.clone()),
                ("queue-full", full),
                ("log-problem", self.log_problems(backend)),
                ("oversized-messages", Vec::from_iter(oversized)),
            ] {
                firing.extend(summary(&problems).map(|condition| ((alert, subject.clone()), condition)));
            }
            if let Some((schedule, problem)) = backend.occurrences.first_problem() {
                let count = backend.occurrences.problem_count();
                let more = if count > 1 { format!("; and {} more", count - 1) } else { String::new() };
                let condition =
                    Condition { detail: format!("schedule {schedule:?}: {problem}{more}"), events: count as u64 };
                firing.insert(("schedule-stopped", subject.clone()), condition);
            }
            self.queues(backend, &subject, firing);
        }
    }

    fn log_problems(&self, backend: &Backend) -> Vec<String> {
        let is_lasting =
            |(age, error): &(Duration, Error)| *age >= self.link_after || error.code != Code::BrokerUnavailable;
        let log = backend.log.problem().filter(is_lasting).filter(|_| backend.broker.trouble().is_none());
        let effect = "delayed messages wait for another gateway, and nothing can be cancelled here";
        log.map(|(_, error)| format!("{effect}, because of {}", error.detail))
            .into_iter()
            .chain(backend.cancellations.problem())
            .collect()
    }

    fn away_replicas(&mut self, now: Instant, firing: &mut Firing) {
        let before = std::mem::take(&mut self.away_since);
        for replica in self.monitor.components.holdings.iter().flat_map(|holdings| holdings.away()) {
            let since = before.get(&replica.node).copied().unwrap_or(now);
            // One that has stopped could have handed its messages over, so something is wrong already.
            if replica.has_stopped || replica.unshared > 0 || now - since >= self.link_after {
                let condition = Condition { detail: replica.error().detail, events: 0 };
                firing.insert(("replica-away", format!("replica {:?}", replica.node)), condition);
            }
            self.away_since.insert(replica.node, since);
        }
    }

    fn queues(&self, backend: &Backend, broker: &str, firing: &mut Firing) {
        for queue in backend.owners.unserved_for(self.link_after) {
            let detail = format!(
                "for over {}, pulls have been refused: its lock is held by a gateway that is not a replica that answers, or \
                 through a broker node that is lost",
                show(self.link_after)
            );
            firing.insert(("owner-unavailable", format!("{queue} of {broker}")), Condition { detail, events: 0 });
        }
        let (known, now) = (backend.broker.known(), Timestamp::now());
        // A lost link has an alert of its own.
        for (queue, push) in backend.pushes.all().into_iter().filter(|_| backend.broker.trouble().is_none()) {
            if let Some((problem, since)) = push.problem.zip(push.problem_since)
                && until(now, since) >= self.link_after
            {
                let detail = format!("for over {}: {problem}", show(self.link_after));
                firing.insert(("push-failing", format!("{queue} of {broker}")), Condition { detail, events: 0 });
            }
        }
        for (queue, depths) in self.monitor.depths_of(backend).iter() {
            let mut fire =
                |alert, detail| firing.insert((alert, format!("{queue} of {broker}")), Condition { detail, events: 0 });
            // One that the gateway declares is normally back at once.
            if let Some((settings, since)) = known.queues().get(queue).zip(depths.missing_since)
                && (!settings.declare || since.elapsed() >= self.link_after)
            {
                fire("queue-missing", "the config or the catalog has it, but the broker does not".into());
            }
            let (dead, threshold) = (depths.dead_letters(queue, &known), self.dead_letters);
            if dead > threshold {
                fire(
                    "dead-letters",
                    format!(
                        "{dead} dead {}; the threshold is {threshold} (alerts.dead_letters)",
                        if dead == 1 { "letter" } else { "letters" }
                    ),
                );
            }
            let holds_dead_letters = queue.is_dead_letters() || known.dead_letter_queues().contains_key(queue);
            if let Some(since) = depths.failing_since().filter(|_| !self.blocked_after.is_zero() && !holds_dead_letters)
                && until(now, since) > self.blocked_after
            {
                let detail = format!(
                    "a group has been held up for over {} (alerts.blocked_after): its first message has been failing since \
                     {since:.0}",
                    show(self.blocked_after)
                );
                fire("group-blocked", detail);
            }
            if let Some(ready @ 1..) = depths.ready.filter(|_| !self.oldest_age.is_zero() && !holds_dead_letters)
                && backend.consumers.ages().oldest(queue, ready, now).duration() > self.oldest_age
            {
                let paused = if known.policy(queue).is_paused { ", and it is paused" } else { "" };
                let detail = format!(
                    "{ready} messages are ready{paused}; the oldest may have waited over {} (alerts.oldest_age)",
                    show(self.oldest_age)
                );
                fire("old-messages", detail);
            }
        }
    }
}

/// `None` if there are no problems.
fn summary(problems: &[String]) -> Option<Condition> {
    let (shown, rest) = problems.split_at(problems.len().min(PROBLEMS_SHOWN));
    let more = if rest.is_empty() { String::new() } else { format!("; and {} more", rest.len()) };
    (!shown.is_empty()).then(|| Condition { detail: shown.join("; ") + &more, events: problems.len() as u64 })
}
