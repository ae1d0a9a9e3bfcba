//! Which policies and limits do harm, and the commands that end it.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use serde_json::Value;

use super::matching::{EffectivePolicy, Matcher, Policy, PolicyKind};
use crate::{
    broker::wire::waits,
    config,
    message::{QueueName, is_reserved},
    topology::{Queue, QueueType},
};

/// The channels that a gateway uses besides one for each queue and exchange.
pub const BASE_CHANNELS: usize = 20;
/// The queue for pings, two for the shared log, and the locks for the catalog, the cancellations, renewing and one scan.
pub const BASE_QUEUES: usize = 7;
/// The delivery limit of managed queues, and the length limit by which an operator policy exempts a queue.
const UNLIMITED: i64 = i32::MAX as i64;
const EXEMPTION: &str = "consign-exempt";
/// The gateway's own queues, and every dead-letter queue.
const OWN_QUEUES: &str = r"^consign\.|\.dlq$";

pub type Limits = BTreeMap<String, i64>;

pub enum LimitsOwner {
    Vhost(String),
    User(String),
}

pub struct Needs {
    pub queues: usize,
    pub channels: usize,
}

/// A queue that a promise depends on.
pub struct Subject {
    name: QueueName,
    kind: QueueType,
    role: Role,
    pub is_declared: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Role {
    Wait,
    /// It holds due messages, cancellations or dead letters until the gateway or an operator takes them.
    Store,
    /// A queue that users pull from. A length limit or a TTL on it is its owner's choice.
    Work,
    /// The same, but each change of its owner counts as a delivery of every message in its window.
    Ordered,
}

pub fn subjects(queues: &[Arc<Queue>]) -> Vec<Subject> {
    let own = |name, role| Subject { name, kind: QueueType::Quorum, role, is_declared: true };
    let stores = [QueueName::due(), QueueName::held(), QueueName::cancellations()]
        .into_iter()
        .chain(QueueName::due().dead_letters());
    let mut subjects: Vec<_> = stores.map(|name| own(name, Role::Store)).collect();
    subjects.extend((0..waits::LEVELS).map(|level| own(QueueName::wait(level), Role::Wait)));
    for queue in queues {
        let Queue { name, kind, declare, .. } = &**queue;
        if *declare {
            subjects.push(Subject {
                name: name.clone(),
                kind: *kind,
                role: if queue.ordered { Role::Ordered } else { Role::Work },
                is_declared: true,
            });
        }
        let dead_letters = |name| Subject { name, kind: *kind, role: Role::Store, is_declared: *declare };
        subjects.extend(name.dead_letters().into_iter().chain(queue.dead_letter_queue().cloned()).map(dead_letters));
    }
    subjects
}

/// What a policy's `key` does to a queue in `role`, if that breaks a promise.
fn harm(key: &str, value: &Value, role: Role, kind: QueueType) -> Option<&'static str> {
    let sets_no_limit = value.as_i64().is_some_and(|limit| match key {
        "delivery-limit" | "consumer-timeout" => !(0..UNLIMITED).contains(&limit),
        "max-length" => limit == UNLIMITED,
        _ => false,
    });
    if sets_no_limit {
        return None;
    }
    Some(match (key, role) {
        ("expires", _) => "deletes a queue that goes unused, with its messages",
        ("overflow", _) if value != "reject-publish" => "makes a full queue drop confirmed messages",
        ("consumer-timeout", Role::Work | Role::Ordered) => "takes messages back before their leases end",
        ("delivery-limit", Role::Store | Role::Ordered) if kind == QueueType::Quorum => {
            "drops a message that is redelivered too often"
        }
        ("message-ttl", Role::Store) => "deletes messages that have not been taken yet",
        ("max-length" | "max-length-bytes", Role::Store | Role::Wait) => {
            "stops delays, retries or dead letters when a queue is full"
        }
        _ => return None,
    })
}

pub fn is_delivery_limit(value: &Value) -> bool {
    harm("delivery-limit", value, Role::Store, QueueType::Quorum).is_some()
}

/// One text that names each harmful setting, and ends with the command that exempts the queues. `existing` has the
/// broker's queues by name.
pub fn review_policies(
    kind: PolicyKind,
    policies: &[Policy],
    existing: &BTreeMap<String, EffectivePolicy>,
    subjects: &[Subject],
    vhost: &str,
) -> Option<String> {
    let matcher = Matcher::new(policies);
    let mut harms = BTreeMap::new();
    let mut work_queues = BTreeSet::new();
    let (label, command, definition) = match kind {
        PolicyKind::User => ("policy", "set_policy", r#"{"overflow":"reject-publish"}"#.to_owned()),
        PolicyKind::Operator => ("operator policy", "set_operator_policy", format!(r#"{{"max-length":{UNLIMITED}}}"#)),
    };
    let mut priority = f64::MIN;
    for subject in subjects {
        let chosen = existing.get(&*subject.name).and_then(|queue| matcher.chosen(queue, kind));
        for policy in chosen.unwrap_or_else(|| matcher.candidates(&subject.name, subject.kind)) {
            // The command replaces an earlier exemption, so it has to cover the same queues.
            let mut needs_exemption = policy.name == EXEMPTION;
            for (key, value) in &policy.definition {
                let Some(effect) = harm(key, value, subject.role, subject.kind) else { continue };
                let finding =
                    || format!("{label} {:?} sets {key} to {value} for {}, which {effect}", policy.name, subject.name);
                harms.entry((&policy.name, key)).or_insert_with(finding);
                needs_exemption = true;
            }
            priority = priority.max(policy.priority);
            if needs_exemption && !is_reserved(&subject.name) && !subject.name.is_dead_letters() {
                work_queues.insert(fancy_regex::escape(&subject.name));
            }
        }
    }
    if harms.is_empty() {
        return None;
    }
    let pattern = work_queues.iter().fold(OWN_QUEUES.to_owned(), |pattern, name| format!("{pattern}|^{name}$"));
    let priority = (priority.floor() as i64).saturating_add(1).to_string();
    let words =
        [command, "-p", vhost, "--priority", &priority, "--apply-to", "queues", EXEMPTION, &pattern, &definition];
    let harms: Vec<_> = harms.into_values().collect();
    Some(format!("{}. To exempt the gateway's queues, run: {}", harms.join("; "), rabbitmqctl(&words)))
}

pub fn review_limits(owner: &LimitsOwner, limits: &Limits, needs: &Needs) -> Vec<String> {
    let review = |(key, limit): (&String, &i64)| {
        let (needed, what) = match key.as_str() {
            "max-connections" => (config::Broker::MIN_CONNECTIONS, "connections"),
            "max-queues" => (needs.queues, "queues"),
            "max-channels" => (needs.channels, "channels"),
            _ => return None,
        };
        let raised =
            serde_json::json!(limits.clone().into_iter().chain([(key.clone(), -1)]).collect::<Limits>()).to_string();
        let (whose, command) = match owner {
            LimitsOwner::Vhost(name) => {
                (format!("vhost {name:?}"), rabbitmqctl(&["set_vhost_limits", "-p", name, &raised]))
            }
            LimitsOwner::User(name) => (format!("user {name:?}"), rabbitmqctl(&["set_user_limits", name, &raised])),
        };
        usize::try_from(*limit).is_ok_and(|limit| limit < needed).then(|| {
            format!(
                "{whose} has {key} {limit}, and the gateway needs {needed} {what}. To lift the limit, run: {command}"
            )
        })
    };
    limits.iter().filter_map(review).collect()
}

fn rabbitmqctl(words: &[&str]) -> String {
    let quoter = shlex::Quoter::new().allow_nul(true);
    format!("rabbitmqctl {}", quoter.join(words.iter().copied()).unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use fancy_regex::Regex;
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    fn policy(name: &str, pattern: &str, priority: f64, definition: Value) -> Policy {
        let all = json!({"name": name, "pattern": pattern, "apply-to": "queues", "priority": priority, "definition": definition});
        serde_json::from_value(all).unwrap()
    }

    fn review(policies: &[Policy], queue: &str) -> Option<String> {
        let subjects = subjects(&[Queue::named(QueueName::new(queue).unwrap()).into()]);
        review_policies(PolicyKind::User, policies, &BTreeMap::new(), &subjects, "/")
    }

    #[test]
    fn only_settings_that_break_a_promise_are_reported() {
        for (pattern, definition, is_harmful) in [
            (".*", json!({"delivery-limit": 3}), true),
            (".*", json!({"delivery-limit": -1}), false),
            ("^q$", json!({"delivery-limit": 3, "max-length": 5, "message-ttl": 5}), false),
            ("^q$", json!({"overflow": "drop-head"}), true),
            ("^q$", json!({"consumer-timeout": 60_000}), true),
            ("^consign.wait", json!({"message-ttl": 5}), false),
            ("dlq$", json!({"message-ttl": 5}), true),
            (r"^(?!amq\.)", json!({"expires": 5}), true),
            (r"^(?!consign\.|q)", json!({"expires": 5}), false),
            (".*", json!({"message-ttl": 2_592_000_000u64}), true),
            (".*", json!({"expires": 2_592_000_000u64}), true),
            (".*", json!({"max-length-bytes": 5_000_000_000u64}), true),
            (".*", json!({"max-length": 5_000_000_000u64}), true),
            (".*", json!({"max-length": UNLIMITED, "delivery-limit": UNLIMITED}), false),
            (".*", json!({"ha-mode": "all", "max-length": 5}), false),
            (".*", json!({"overflow": "reject-publish", "queue-leader-locator": "balanced"}), false),
        ] {
            let found = review(&[policy("p", pattern, 0.0, definition.clone())], "q");
            assert_eq!(found.is_some(), is_harmful, "{pattern} {definition}: {found:?}");
        }
    }

    #[test]
    fn a_policy_hides_a_lower_one_only_if_it_is_sure_to_apply() {
        for (pattern, definition, hides) in [
            (".*", json!({"overflow": "reject-publish"}), true),
            (".*", json!({"queue-mode": "lazy"}), false),
            (".*", json!({"overflow": "reject-publish", "max-age": "1D"}), false),
            (".*", json!({"a-key-of-a-later-release": 1}), false),
            ("(", json!({"overflow": "reject-publish"}), false),
        ] {
            let limit = policy("limit", ".*", 1.25, json!({"delivery-limit": 3}));
            let found = review(&[policy("top", pattern, 1.5, definition.clone()), limit], "q");
            assert_eq!(found.is_none(), hides, "{pattern} {definition}: {found:?}");
        }
    }

    #[test]
    fn the_policy_that_the_broker_has_chosen_counts_unless_it_is_not_listed() {
        let policies = [
            policy("top", "^consign.due$", 1.0, json!({"new": 1})),
            policy("ttl", "^consign.due$", 0.0, json!({"message-ttl": 3})),
        ];
        for (chosen, is_harmful) in [("top", false), ("ttl", true), ("deleted", true)] {
            let queue = json!({"name": "consign.due", "policy": chosen, "effective_policy_definition": {}});
            let existing = BTreeMap::from([("consign.due".into(), serde_json::from_value(queue).unwrap())]);
            let found = review_policies(PolicyKind::User, &policies, &existing, &subjects(&[]), "/");
            assert_eq!(found.is_some(), is_harmful, "{chosen}: {found:?}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn the_printed_command_exempts_every_queue(queue in r"[a-c.$'\x22 (|*é\\]{1,8}", priority in -3.0..3.0f64) {
            let catch_all = || policy("all", ".*", priority, json!({"expires": 1000, "delivery-limit": 3}));
            let report = review(&[catch_all()], &queue).unwrap();
            let words = shlex::split(report.rsplit_once("run: ").unwrap().1).unwrap();
            let exemption = policy(&words[8], &words[9], words[5].parse().unwrap(), words[10].parse().unwrap());
            prop_assert!(Regex::new(&exemption.pattern).is_ok_and(|pattern| !pattern.is_match("other").unwrap()));
            prop_assert_eq!(review(&[catch_all(), exemption], &queue), None);
        }
    }
}
