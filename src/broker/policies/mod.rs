//! Finds the broker's policies and limits that weaken the gateway's promises. AMQP cannot see them, so this needs
//! `brokers.NAME.management_url`.

mod rules;

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::time::sleep;

use self::rules::{Limits, LimitsOwner, Policy, PolicyKind};
use super::{ManagementApi, Nodes};
use crate::{
    config::{self, Queue, Topology},
    message::QueueName,
};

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
    /// `None` without a `management_url`.
    pub fn new(settings: &config::Broker, nodes: &Nodes, topology: &Topology) -> Option<Self> {
        let api = ManagementApi::new(settings, nodes)?;
        Some(Self { api, exchanges: topology.exchanges.len(), problems: Mutex::default() })
    }

    pub fn problems(&self) -> Vec<String> {
        self.problems.lock().clone()
    }

    /// One text for each problem. `queues` are the users' queues that the gateway knows.
    pub async fn check(&self, queues: &[Arc<Queue>]) -> Result<Vec<String>, String> {
        let (vhost, subjects) = (self.api.vhost(), rules::subjects(queues));
        let mut problems = Vec::new();
        for (kind, policies) in self.policies().await? {
            problems.extend(rules::review_policies(kind, &policies, &subjects, vhost));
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

    async fn policies(&self) -> Result<[(PolicyKind, Vec<Policy>); 2], String> {
        Ok([
            (PolicyKind::User, self.api.client.get_patiently(&["policies", self.api.vhost()], "").await?),
            (PolicyKind::Operator, self.api.client.get_patiently(&["operator-policies", self.api.vhost()], "").await?),
        ])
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

    /// True only if the broker says now that no policy gives the quorum queue `name` a delivery limit.
    pub async fn rules_out_delivery_limit(&self, name: &QueueName) -> bool {
        let Ok(all) = self.policies().await else { return false };
        all.iter().all(|(_, policies)| !rules::sets_delivery_limit(policies, name))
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
