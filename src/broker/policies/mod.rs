//! Finds the broker's policies and limits that weaken the gateway's promises. AMQP cannot see them, so this needs
//! `brokers.NAME.management_url`.

mod matching;
mod rules;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use serde_json::Value;
use tokio::time::sleep;

use self::{
    matching::{EffectivePolicy, Matcher, Policy, PolicyKind},
    rules::{Limits, LimitsOwner},
};
use super::ManagementApi;
use crate::{
    config::{Queue, QueueType, Topology},
    message::QueueName,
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
        let needs = rules::Needs {
            queues: subjects.iter().filter(|subject| subject.is_declared).count(),
            channels: queues.len() + self.exchanges + rules::BASE_CHANNELS,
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
        let vhost = self.api.vhost();
        let is_limit = |value: Option<&Value>| value.is_some_and(rules::is_delivery_limit);
        for (_, path) in KINDS {
            let Ok(policies) = self.api.client.get::<Vec<Policy>>(&[path, vhost], "").await else { return false };
            let candidates = Matcher::new(&policies).candidates(name, QueueType::Quorum);
            if candidates.iter().any(|policy| is_limit(policy.definition.get("delivery-limit"))) {
                return false;
            }
        }
        let effective = self.api.client.get::<EffectivePolicy>(&["queues", vhost, name], EffectivePolicy::QUERY).await;
        effective.is_ok_and(|effective| !is_limit(effective.setting("delivery-limit")))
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
