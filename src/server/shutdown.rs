//! The order in which a gateway stops.

use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::tasks::Tasks;
use crate::{components::Components, gate, gateway::Gateway, journal::Totals};

/// How long releasing the open leases may take, after the grace period.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(5);

/// How long the settlements of persisted leases that are in progress may take, after the grace period.
const SETTLE_TIMEOUT: Duration = Duration::from_secs(1);

/// Callers can still settle until their leases are released. The journal stays open to the end, for the other replicas'
/// questions and for the last events.
pub async fn shut_down(gateway: &Gateway, components: &Components, tasks: Tasks, grace: Duration) {
    components.gate.set(gate::State::Stopping);
    components.stopping.cancel();
    let backends = || components.backends.values();
    let persisted = timeout(grace, persist_or_await_leases(components));
    let copied = timeout(grace, join_all(backends().map(|it| it.log.until_copied())));
    let (copied, .., finished) = tokio::join!(
        copied,
        send_or_hand_over(gateway, components, grace),
        persisted,
        join_all(backends().map(|it| it.replies.close(grace))),
        timeout(grace, gateway.finish_changes())
    );
    if finished.is_err() {
        tracing::warn!("the grace period is over; changes and requests to endpoints that are in progress are cut off");
    }
    let _ = timeout(SETTLE_TIMEOUT, join_all(backends().map(|it| it.consumers.persisted().close()))).await;
    let release_leases = async {
        let consumers = join_all(backends().map(|it| it.consumers.close()));
        tokio::join!(consumers, join_all(backends().map(|it| it.dead_letters.close())), tasks.finished());
    };
    let _ = timeout(RELEASE_TIMEOUT, release_leases).await;
    let has_shared_all = !join_all(backends().map(|it| it.log.close())).await.contains(&false);
    if let Some(holdings) = &components.holdings {
        let totals = components.journal.usage().await.map(|usage| usage.totals).unwrap_or_default();
        let unshared = if has_shared_all && copied.is_ok() { 0 } else { totals.records() };
        holdings.leave(unshared).await;
        log_what_stays(&totals, unshared > 0 || !components.has_serving_peer());
    }
    components.journal.close().await;
    join_all(backends().map(|it| it.broker.close())).await;
}

/// A lease that cannot be persisted, as on an ordered queue, would end under its worker. A replica waits for those, because
/// the others serve meanwhile.
async fn persist_or_await_leases(components: &Components) {
    let consumers = || components.backends.values().map(|it| &it.consumers);
    let persisted = || consumers().map(|it| it.persisted().total_leased() as u64).sum();
    join_all(consumers().map(|it| it.persist_all())).await;
    while components.budget.leases() > persisted() && components.has_serving_peer() {
        sleep(Duration::from_millis(20)).await;
    }
}

async fn send_or_hand_over(gateway: &Gateway, components: &Components, grace: Duration) {
    let (outboxes, ends_at) = (|| components.backends.values().map(|it| &it.outbox), Instant::now() + grace);
    let in_flight = async {
        join_all(outboxes().map(|it| it.drain())).await;
        // Messages that were still being journalled during the first drain have been sent since.
        while components.quotas.in_flight.used() > 0 {
            sleep(Duration::from_millis(5)).await;
        }
        join_all(outboxes().map(|it| it.drain())).await;
    };
    // A broker that confirms nothing must leave time for the handover.
    let sending = if components.cluster.is_some() { grace / 2 } else { grace };
    if tokio::join!(timeout(sending, in_flight), timeout(sending, gateway.finish_changes())).0.is_err() {
        tracing::warn!("the grace period is over; unconfirmed messages stay pending");
    }
    join_all(outboxes().map(|it| it.stop())).await;
    components.journal.release_waiters().await;
    let _ = timeout_at(ends_at, components.hand_over()).await;
}

fn log_what_stays(totals: &Totals, has_unshared: bool) {
    for (broker, counts) in totals.brokers.iter().filter(|(_, counts)| counts.held() > 0) {
        let (pending, parked, tracked) = (counts.pending, counts.parked, counts.tracked + counts.overdue);
        tracing::error!(
            broker,
            pending,
            parked,
            tracked,
            "these messages were not handed over, and stay in this journal"
        );
    }
    if let records @ 1.. = totals.records()
        && has_unshared
    {
        tracing::warn!(
            records,
            "no running replica is known to have this journal's keys, scheduled messages and leases; keep it"
        );
    }
}
