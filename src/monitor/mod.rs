//! What the gateway knows of its own state: its health, its alerts, the depths of its queues, its status and its gauges.

mod alerts;
pub mod depths;
mod gauges;
mod health;
mod status;

use std::{collections::BTreeMap, sync::Arc};

use jiff::Timestamp;
use parking_lot::{Mutex, MutexGuard};

pub use alerts::AlertChecker;
pub use status::{BrokerStatus, Status};

use self::depths::Depths;
use crate::{
    components::{Backend, Components},
    message::QueueName,
};

/// Holds what the [`AlertChecker`] and each broker's [`DepthPoller`](depths::DepthPoller) have last found.
pub struct Monitor {
    components: Arc<Components>,
    started_at: Timestamp,
    /// Those that are firing.
    alerts: Mutex<Vec<Alert>>,
    /// By broker, and then by queue.
    depths: BTreeMap<String, Mutex<BTreeMap<QueueName, Depths>>>,
}

#[derive(Clone, serde::Serialize, serde::Deserialize, schemars::JsonSchema)]
pub struct Alert {
    pub alert: String,
    pub subject: String,
    pub detail: String,
}

impl Monitor {
    pub fn new(components: Arc<Components>) -> Self {
        let depths = components.backends.keys().map(|name| (name.clone(), Mutex::default())).collect();
        Self { components, started_at: Timestamp::now(), alerts: Mutex::default(), depths }
    }

    pub fn watched_queues(&self, backend: &Backend) -> Vec<QueueName> {
        self.depths_of(backend).keys().cloned().collect()
    }

    fn depths_of(&self, backend: &Backend) -> MutexGuard<'_, BTreeMap<QueueName, Depths>> {
        self.depths[&**backend.broker.name()].lock()
    }
}
