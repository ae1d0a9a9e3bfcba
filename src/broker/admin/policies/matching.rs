//! Which policy applies to a queue.
//!
//! The matching policy with the highest priority does. But RabbitMQ passes over a policy that has any key which the
//! queue's type lacks, and those keys differ between releases. So where the broker does not say which policy it has
//! chosen, every policy that it may have chosen counts.

use std::collections::BTreeMap;

use fancy_regex::Regex;
use serde::Deserialize;
use serde_json::Value;

use crate::topology::QueueType;

/// Classic and quorum queues have these keys in every supported release.
const COMMON_KEYS: [&str; 8] = [
    "consumer-timeout",
    "dead-letter-exchange",
    "dead-letter-routing-key",
    "expires",
    "max-length",
    "max-length-bytes",
    "message-ttl",
    "overflow",
];
const QUORUM_KEYS: [&str; 2] = ["dead-letter-strategy", "delivery-limit"];
/// Quorum queues lack these in every supported release.
const CLASSIC_KEYS: [&str; 3] = ["ha-mode", "max-priority", "queue-mode"];

#[derive(Clone, Copy, PartialEq)]
pub enum PolicyKind {
    User,
    Operator,
}

#[derive(Debug, Deserialize)]
pub struct Policy {
    pub name: String,
    pub pattern: String,
    #[serde(rename = "apply-to")]
    apply_to: String,
    pub definition: BTreeMap<String, Value>,
    pub priority: f64,
}

/// The policies that the broker has chosen for a queue. Ask without statistics, because those are seconds old.
#[derive(Deserialize)]
pub struct EffectivePolicy {
    pub name: String,
    policy: Option<String>,
    operator_policy: Option<String>,
    /// An empty one is a list. RabbitMQ 3.10 has it only among the statistics.
    effective_policy_definition: Option<Value>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Fit {
    No,
    Maybe,
    Yes,
}

/// Policies with their patterns compiled.
pub struct Matcher<'a>(Vec<(&'a Policy, Option<Regex>)>);

impl EffectivePolicy {
    pub const QUERY: &str = "?disable_stats=true&columns=name,policy,operator_policy,effective_policy_definition";

    fn chosen(&self, kind: PolicyKind) -> Option<&str> {
        match kind {
            PolicyKind::User => self.policy.as_deref(),
            PolicyKind::Operator => self.operator_policy.as_deref(),
        }
    }
}

impl Policy {
    fn fits_type(&self, kind: QueueType) -> Fit {
        let covers_type = match self.apply_to.as_str() {
            "classic_queues" => kind == QueueType::Classic,
            "quorum_queues" => kind == QueueType::Quorum,
            other => matches!(other, "queues" | "all"),
        };
        let fit_of_key = |key: &str| match kind {
            _ if COMMON_KEYS.contains(&key) => Fit::Yes,
            QueueType::Quorum if QUORUM_KEYS.contains(&key) => Fit::Yes,
            QueueType::Quorum if CLASSIC_KEYS.contains(&key) => Fit::No,
            QueueType::Classic if CLASSIC_KEYS.contains(&key) => Fit::Yes,
            _ => Fit::Maybe,
        };
        if covers_type { self.definition.keys().map(|key| fit_of_key(key)).min().unwrap_or(Fit::Yes) } else { Fit::No }
    }
}

impl<'a> Matcher<'a> {
    pub fn new(policies: &'a [Policy]) -> Self {
        Self(policies.iter().map(|policy| (policy, Regex::new(&policy.pattern).ok())).collect())
    }

    /// The policies that may apply to a queue. RabbitMQ picks any one of several with the same priority.
    pub fn candidates(&self, name: &str, kind: QueueType) -> Vec<&'a Policy> {
        let fit = |(policy, pattern): &(&'a Policy, Option<Regex>)| {
            let by_name = match pattern.as_ref().and_then(|pattern| pattern.is_match(name).ok()) {
                Some(true) => Fit::Yes,
                Some(false) => Fit::No,
                None => Fit::Maybe,
            };
            (*policy, by_name.min(policy.fits_type(kind)))
        };
        let fitting: Vec<(&Policy, Fit)> = self.0.iter().map(fit).filter(|(_, fit)| *fit != Fit::No).collect();
        let certain = fitting.iter().filter(|(_, fit)| *fit == Fit::Yes);
        let lowest = certain.map(|(policy, _)| policy.priority).fold(f64::NEG_INFINITY, f64::max);
        fitting.into_iter().map(|(policy, _)| policy).filter(|policy| policy.priority >= lowest).collect()
    }

    /// The policy that the broker has chosen for a queue. `None` if it does not say, or names one that was not listed.
    pub fn chosen(&self, queue: &EffectivePolicy, kind: PolicyKind) -> Option<Vec<&'a Policy>> {
        queue.effective_policy_definition.as_ref()?;
        let Some(name) = queue.chosen(kind) else { return Some(Vec::new()) };
        self.0.iter().find(|(policy, _)| policy.name == name).map(|(policy, _)| vec![*policy])
    }
}
