//! The background tasks, each with what becomes of it at shutdown. If one of them panics, the process ends.
//!
//! Not listed are the tasks that serve one object and end with it: a link's supervisor, a broker's publisher and
//! dispatcher, a queue's driver and its pusher, a replica's probe, and a scan or a move of dead letters.

use std::{sync::Arc, time::Duration};

use futures_util::{FutureExt, future::join_all};
use tokio::{task::JoinHandle, time::sleep};
use tokio_util::sync::CancellationToken;

use crate::{
    catalog::Repairer,
    cluster::key_check,
    components::{Backend, Components},
    config::Config,
    delay::{self, CheckCopy, Checker},
    gateway::Gateway,
    journal::{Journal, Totals},
    monitor::{AlertChecker, Monitor, depths::DepthPoller},
    push::keep_pushing,
    scheduler::Scheduler,
    telemetry::{alerts::Alerts, spawn_vital},
};

enum AtShutdown {
    /// It is dropped as soon as the shutdown begins.
    Dropped,
    /// It sees that the gateway is stopping, and finishes its work. The links to the brokers stay open for that.
    Awaited,
    /// The shutdown needs it, so it goes on until its component is closed or the process ends.
    KeptRunning,
}

pub struct Tasks {
    stopping: CancellationToken,
    awaited: Vec<JoinHandle<()>>,
}

impl Tasks {
    pub fn start(
        gateway: &Arc<Gateway>,
        components: &Arc<Components>,
        monitor: &Arc<Monitor>,
        config: &Config,
        alerts: Alerts,
        recovered: &Totals,
    ) -> Self {
        use AtShutdown::{Awaited, Dropped, KeptRunning};

        let stopping = &components.stopping;
        let mut tasks = Self { stopping: stopping.clone(), awaited: Vec::new() };
        tasks.spawn(Dropped, AlertChecker::new(monitor.clone(), config, alerts).run());
        if let Some((cluster, holdings)) = components.cluster.clone().zip(components.holdings.clone()) {
            let (logs, components) =
                (components.backends.values().map(|it| it.log.clone()).collect(), components.clone());
            tasks.spawn(KeptRunning, cluster.clone().keep_discovering());
            tasks.spawn(KeptRunning, key_check::watch_logs(cluster, logs));
            let starting = components.clone();
            tasks.spawn(KeptRunning, async move { starting.copy_catalogs().await });
            let kept = holdings.clone();
            tasks.spawn(Dropped, async move { _ = tokio::join!(kept.follow_forgotten(), kept.keep_up()) });
            tasks.spawn(Dropped, renew_keys(components.journal.clone(), config.publish.key_window));
            tasks.spawn(Dropped, async move { components.keep_handing_over(&holdings).await });
        }
        tasks.spawn(Dropped, begin_replays(components.clone()));
        for (name, backend) in &components.backends {
            let Backend { broker, catalog, consumers, dead_letters, cancellations, log, waits, upgrade, .. } =
                &**backend;
            let interval = config.brokers[name].check_interval;
            tasks.spawn(KeptRunning, broker.clone().keep_up(interval));
            tasks.spawn(KeptRunning, catalog.clone().keep_saved());
            tasks.spawn(KeptRunning, consumers.persisted().clone().run());
            tasks.spawn(KeptRunning, log.clone().run(recovered.records() > 0));
            tasks.spawn(KeptRunning, consumers.clone().keep_late_settlements());
            tasks.spawn(Dropped, backend.clone().keep_following_epochs());
            tasks.spawn(Dropped, Repairer::new(catalog.clone(), dead_letters.clone()).run(interval));
            tasks.spawn(Dropped, cancellations.clone().keep_up(waits.clone(), interval));
            tasks.spawn(Dropped, delay::pass_deadlines(log.clone(), waits.clone(), upgrade.clone()));
            tasks.spawn(Dropped, keep_pushing(gateway.clone(), components.clone(), backend.clone()));
            tasks.spawn(Awaited, Scheduler::new(gateway.clone(), components.clone(), backend.clone()).run());
            tasks.spawn(Awaited, move_due_messages(components, backend, config));
            tasks.spawn(Awaited, DepthPoller::new(monitor.clone(), backend.clone(), config).run());
        }
        tasks
    }

    fn spawn(&mut self, at_shutdown: AtShutdown, task: impl Future<Output = ()> + Send + 'static) {
        match at_shutdown {
            AtShutdown::Dropped => drop(spawn_vital(self.stopping.clone().run_until_cancelled_owned(task).map(drop))),
            AtShutdown::Awaited => self.awaited.push(spawn_vital(task)),
            AtShutdown::KeptRunning => drop(spawn_vital(task)),
        }
    }

    /// Waits for the tasks that finish their work at shutdown.
    pub async fn finished(self) {
        join_all(self.awaited).await;
    }
}

/// The others may know that a pending message was sent, or has been handed over, if this journal is an old copy.
async fn begin_replays(components: Arc<Components>) {
    let begin = async |backend: &Arc<Backend>| {
        backend.log.until_started().await;
        backend.outbox.begin_replay();
    };
    join_all(components.backends.values().map(begin)).await;
}

async fn renew_keys(journal: Journal, key_window: Duration) {
    while journal.renew_keys().await.is_ok() {
        sleep(key_window / 3).await;
    }
}

fn move_due_messages(components: &Components, backend: &Backend, config: &Config) -> impl Future<Output = ()> + use<> {
    let Backend { broker, cancellations, log, waits, outbox, consumers, .. } = backend;
    let persisted = consumers.persisted().clone();
    let check_copy: CheckCopy = Arc::new(move |copy| persisted.clone().check_copy(copy).boxed());
    let checker = Checker { cancellations: cancellations.clone(), waits: waits.clone(), check_copy };
    delay::move_due_messages(
        broker.clone(),
        log.clone(),
        checker,
        config.publish,
        outbox.clone(),
        components.stopping.clone(),
    )
}
