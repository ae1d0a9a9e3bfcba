//! Whether this replica should receive traffic.

use std::time::Duration;

use jiff::Timestamp;
use tokio::time::timeout;

use super::Monitor;
use crate::{
    broker::LinkState,
    cluster::PeerStatus,
    error::{Code, Result},
    message::{later, until},
};

/// For this long after a start, readiness waits for the brokers. A new replica has no catalog until it has reached them.
const WAIT_FOR_BROKERS: Duration = Duration::from_secs(2);

impl Monitor {
    /// Returns when the gateway is draining or its journal has stalled.
    pub async fn until_not_serving(&self) {
        let mut stalled = self.components.journal.stalled();
        tokio::select! { () = self.components.gate.closed() => {}, Ok(_) = stalled.wait_for(|stalled| *stalled) => {} }
    }

    /// Returns when the gateway is not draining and its journal responds.
    pub async fn until_serving(&self) {
        let mut stalled = self.components.journal.stalled();
        loop {
            let _ = stalled.wait_for(|stalled| !stalled).await;
            self.components.gate.opened().await;
            if !*stalled.borrow() {
                return;
            }
        }
    }

    /// Ready means started, known to the other replicas, not draining, and with a journal that answers. With a broker
    /// named, it also means that its links and topology are up.
    pub async fn check_ready(&self, broker: Option<&str>, explain: bool) -> Result<()> {
        if let Some(cluster) = &self.components.cluster {
            cluster.check_known_to_peers().await?;
        }
        for mut link in self.components.backends.values().map(|backend| backend.broker.publishing()) {
            let left = until(later(self.started_at, WAIT_FOR_BROKERS), Timestamp::now()).min(WAIT_FOR_BROKERS);
            let _ = timeout(left, link.wait_for(|state| *state != LinkState::Starting)).await;
        }
        self.components.gate.check()?;
        if *self.components.journal.stalled().borrow() {
            return Err(Code::Overloaded.with("the journal has stalled; look at its disk (journal.stall_after)"));
        }
        let checked = broker.map_or(Ok(()), |name| self.components.backend(name)?.broker.check());
        checked.map_err(|error| match explain {
            true => error,
            false if error.code == Code::BrokerUnavailable => {
                error.code.with("the broker is not ready; /v1/status says why")
            }
            false => error.code.with("broker: there is none of that name"),
        })
    }

    pub(super) fn peers(&self) -> Vec<PeerStatus> {
        self.components.cluster.iter().flat_map(|cluster| cluster.known()).map(|peer| peer.status()).collect()
    }
}
