//! The order in which a gateway stops.

use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::{sleep, timeout};

use super::tasks::Tasks;
use crate::{components::Components, gate, gateway::Gateway};

/// How long releasing the open leases may take, after the grace period.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(5);

/// How long the settlements of persisted leases that are in progress may take, after the grace period.
const SETTLE_TIMEOUT: Duration = Duration::from_secs(1);

/// Callers can still settle until their leases are released.
pub async fn shut_down(gateway: &Gateway, components: &Components, tasks: Tasks, grace: Duration) {
    components.gate.set(gate::State::Stopping);
    components.stopping.cancel();
    let backends = || components.backends.values();
    let in_flight = async {
        join_all(backends().map(|it| it.outbox.drain())).await;
        // Messages that were still being journalled during the first drain have been sent since.
        while components.quotas.in_flight.used() > 0 {
            sleep(Duration::from_millis(5)).await;
        }
        join_all(backends().map(|it| it.outbox.drain())).await;
    };
    let persisted = timeout(grace, join_all(backends().map(|it| it.consumers.persist_all())));
    if tokio::join!(timeout(grace, in_flight), persisted, timeout(grace, gateway.finish_changes())).0.is_err() {
        tracing::warn!("the grace period is over; unconfirmed messages stay in the journal");
    }
    let _ = timeout(SETTLE_TIMEOUT, join_all(backends().map(|it| it.consumers.persisted().close()))).await;
    join_all(backends().map(|it| it.outbox.stop())).await;
    if let Some(pending_groups) = &components.pending_groups {
        pending_groups.withdraw().await;
    }
    components.journal.close().await;
    let release_leases = async {
        let consumers = join_all(backends().map(|it| it.consumers.close()));
        tokio::join!(consumers, join_all(backends().map(|it| it.dead_letters.close())), tasks.finished());
        join_all(backends().map(|it| it.tracker.close())).await;
    };
    let _ = timeout(RELEASE_TIMEOUT, release_leases).await;
    join_all(backends().map(|it| it.broker.close())).await;
}
