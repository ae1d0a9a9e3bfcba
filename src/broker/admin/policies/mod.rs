//! Finds the broker's policies and limits that weaken the gateway's promises. AMQP cannot see them, so this needs
//! `brokers.NAME.management_url`.

mod matching;
mod rules;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use serde_json::{Map, Value};
use tokio::time::sleep;

use self::{
    matching::{EffectivePolicy, Matcher, Policy, PolicyKind},
    rules::{Limits, LimitsOwner},
};
use crate::{
    broker::ManagementApi,
    message::QueueName,
    topology::{Queue, QueueType, Topology},
};

/// Each kind of policy, and its path in the API.
const KINDS: [(PolicyKind, &str); 2] = [(PolicyKind::User, "policies"), (PolicyKind::Operator, "operator-policies")];

pub struct PolicyCheck {
    api: ManagementApi,
    exchanges: usize,
    /// What the last check that succeeded found.
    problems: Mutex<Vec<String>>,
}

#[derive(serde::Deserialize)]
struct LimitsEntry {
    value: Limits,
}

/// A queue's arguments and its policy.
#[derive(serde::Deserialize)]
pub struct QueueSettings {
    #[serde(rename = "type")]
    pub kind: String,
    arguments: Map<String, Value>,
    effective_policy_definition: Option<Value>,
    /// The policies that may apply, if the broker does not give the effective one.
    #[serde(skip)]
    candidates: Vec<BTreeMap<String, Value>>,
}

impl QueueSettings {
    /// What its arguments and its policy give, or may give, for the policy key `key`.
    pub fn values(&self, key: &str) -> impl Iterator<Item = &Value> {
        let effective = self.effective_policy_definition.as_ref().and_then(|definition| definition.get(key));
        let possible = self.candidates.iter().filter_map(move |definition| definition.get(key));
        self.arguments.get(&format!("x-{key}")).into_iter().chain(effective).chain(possible)
    }
}

impl PolicyCheck {
    pub fn new(api: ManagementApi, topology: &Topology) -> Self {
        Self { api, exchanges: topology.exchanges.len(), problems: Mutex::default() }
    }

    pub fn problems(&self) -> Vec<String> {
        self.problems.lock().clone()
    }

    /// One text for each problem. `queues` are the users' queues that the gateway knows.
    pub async fn check(&self, queues: &[Arc<Queue>]) -> Result<Vec<String>, String> {
        let (vhost, subjects) = (self.api.vhost(), rules::subjects(queues));
        let mut problems = Vec::new();
        let mut existing = BTreeMap::new();
        for (kind, path) in KINDS {
            let policies: Vec<Policy> = self.api.client.get_patiently(&[path, vhost], "").await?;
            if !policies.is_empty() && existing.is_empty() {
                existing = self.effective_policies().await;
            }
            problems.extend(rules::review_policies(kind, &policies, &existing, &subjects, vhost));
        }
        // The lock of an ordered queue takes a queue and a channel.
        let ordered = queues.iter().filter(|queue| queue.ordered).count();
        let needs = rules::Needs {
            queues: subjects.iter().filter(|subject| subject.is_declared).count() + ordered + rules::BASE_QUEUES,
            channels: queues.len() + ordered + self.exchanges + rules::BASE_CHANNELS,
        };
        for (owner, limits) in self.limits().await? {
            problems.extend(rules::review_limits(&owner, &limits, &needs));
        }
        Ok(problems)
    }

    /// By queue. It is empty if the list is too long or too slow to get, and every policy that may apply then counts.
    async fn effective_policies(&self) -> BTreeMap<String, EffectivePolicy> {
        let path = ["queues", self.api.vhost()];
        let queues: Vec<EffectivePolicy> =
            self.api.client.get_patiently(&path, EffectivePolicy::QUERY).await.unwrap_or_default();
        queues.into_iter().map(|queue| (queue.name.clone(), queue)).collect()
    }

    async fn limits(&self) -> Result<Vec<(LimitsOwner, Limits)>, String> {
        let (vhost, user) = (self.api.vhost(), self.api.broker_user());
        let of_vhost: Vec<LimitsEntry> = self.api.client.get_patiently(&["vhost-limits", vhost], "").await?;
        // A login that is not the gateway's own may lack the right to ask, or the user may come from LDAP.
        let of_user: Vec<LimitsEntry> =
            self.api.client.get_patiently(&["user-limits", &user], "").await.unwrap_or_default();
        let of_vhost = of_vhost.into_iter().map(|entry| (LimitsOwner::Vhost(vhost.into()), entry.value));
        Ok(of_vhost.chain(of_user.into_iter().map(|entry| (LimitsOwner::User(user.clone()), entry.value))).collect())
    }

    /// True only if the broker says now that no policy gives the quorum queue `name` a delivery limit. A new policy
    /// takes a moment to reach its queues, so neither the effective policy nor any that may apply can have one.
    pub async fn rules_out_delivery_limit(&self, name: &QueueName) -> bool {
        let Ok(settings) = self.queue_settings(name).await else { return false };
        let Ok(candidates) = self.candidates(name, QueueType::Quorum).await else { return false };
        let possible = candidates.iter().filter_map(|definition| definition.get("delivery-limit"));
        !settings.values("delivery-limit").chain(possible).any(rules::is_delivery_limit)
    }

    /// As they are now. The broker's statistics would be seconds old.
    pub async fn queue_settings(&self, name: &QueueName) -> Result<QueueSettings, String> {
        let query = "?disable_stats=true&columns=type,arguments,effective_policy_definition";
        let mut settings: QueueSettings = self.api.client.get(&["queues", self.api.vhost(), name], query).await?;
        if settings.effective_policy_definition.is_none() {
            let kind = QueueType::parse(&settings.kind).unwrap_or_default();
            settings.candidates = self.candidates(name, kind).await?;
        }
        Ok(settings)
    }

    /// The definitions of the policies and operator policies that may apply to a queue.
    async fn candidates(&self, name: &QueueName, kind: QueueType) -> Result<Vec<BTreeMap<String, Value>>, String> {
        let mut definitions = Vec::new();
        for (_, path) in KINDS {
            let policies: Vec<Policy> = self.api.client.get(&[path, self.api.vhost()], "").await?;
            let candidates = Matcher::new(&policies).candidates(name, kind);
            definitions.extend(candidates.iter().map(|policy| policy.definition.clone()));
        }
        Ok(definitions)
    }

    /// While the API cannot be reached, the last findings stand.
    pub async fn check_repeatedly(&self, interval: Duration, queues: impl Fn() -> Vec<Arc<Queue>>) {
        let mut was_reachable = true;
        loop {
            let checked = self.check(&queues()).await;
            match &checked {
                Ok(problems) => self.problems.lock().clone_from(problems),
                Err(cause) if was_reachable => tracing::warn!(cause, "the broker's policies cannot be checked"),
                Err(_) => {}
            }
            was_reachable = checked.is_ok();
            sleep(interval).await;
        }
    }
}
