//! The status, the metrics and draining.

use super::RequestContext;
use crate::{error::Result, gate, monitor::Status};

impl RequestContext {
    /// Stops accepting publishes and pulls, or resumes if `draining` is false.
    pub async fn drain(&self, draining: bool) -> Result<Status> {
        let components = self.authorize_admin("drain a replica")?;
        let audit = self.audit(if draining { "drain" } else { "resume" }, "*", "this replica");
        self.cluster().inspect(|cluster| cluster.mark_unstable());
        components.gate.set(if draining { gate::State::Draining } else { gate::State::Open });
        audit.finish(if draining { Ok(()) } else { components.gate.check() })?;
        self.status("").await
    }

    pub async fn status(&self, broker: &str) -> Result<Status> {
        self.authorize_monitor()?.status(self.named_broker(broker)?.as_deref()).await
    }

    /// In the OpenMetrics text format.
    pub async fn metrics(&self) -> Result<String> {
        self.authorize_monitor()?.metrics().await
    }
}
