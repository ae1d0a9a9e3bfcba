//! The background tasks, each with what becomes of it at shutdown. If one of them panics, the process ends.
//!
//! Not listed are the tasks that serve one object and end with it: a link's supervisor, a broker's publisher and
//! dispatcher, a queue's driver, a replica's probe, and a scan or a move of dead letters.

use std::sync::Arc;

use futures_util::{FutureExt, future::join_all};
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

use crate::{
    catalog::Repairer,
    components::{Backend, Components},
    config::Config,
    delay::{self, AskHolder, Checker},
    journal::Totals,
    monitor::{AlertChecker, Monitor, depths::DepthPoller},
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
        components: &Components,
        monitor: &Arc<Monitor>,
        config: &Config,
        alerts: Alerts,
        recovered: &Totals,
    ) -> Self {
        use AtShutdown::{Awaited, Dropped, KeptRunning};

        let stopping = &components.stopping;
        let mut tasks = Self { stopping: stopping.clone(), awaited: Vec::new() };
        tasks.spawn(Dropped, AlertChecker::new(monitor.clone(), config, alerts).run());
        if let Some((cluster, pending_groups)) = components.cluster.clone().zip(components.pending_groups.clone()) {
            tasks.spawn(KeptRunning, cluster.keep_discovering());
            tasks.spawn(Dropped, async move { pending_groups.keep_up().await });
        }
        for (name, backend) in &components.backends {
            let Backend { broker, catalog, consumers, dead_letters, cancellations, tracker, .. } = &**backend;
            let interval = config.brokers[name].check_interval;
            tasks.spawn(KeptRunning, broker.clone().keep_up(interval));
            tasks.spawn(KeptRunning, catalog.clone().keep_saved());
            tasks.spawn(KeptRunning, consumers.persisted().clone().run(components.budget.clone()));
            tasks.spawn(Dropped, Repairer::new(catalog.clone(), dead_letters.clone()).run(interval));
            tasks.spawn(Dropped, cancellations.clone().keep_up(components.journal.clone(), interval));
            tasks.spawn(Awaited, tracker.clone().listen(recovered.retained_bytes > 0, stopping.clone()));
            tasks.spawn(Awaited, move_due_messages(components, backend.clone(), config));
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

fn move_due_messages(
    components: &Components,
    backend: Arc<Backend>,
    config: &Config,
) -> impl Future<Output = ()> + use<> {
    let ask_holder: AskHolder = {
        let relay = components.relay();
        let backend = backend.clone();
        Arc::new(move |copy| backend.clone().ask_holder(relay.clone(), copy).boxed())
    };
    let Backend { broker, cancellations, tracker, outbox, .. } = &*backend;
    let checker = Checker::new(broker.clone(), cancellations.clone(), ask_holder, config);
    delay::move_due_messages(
        broker.clone(),
        tracker.clone(),
        checker,
        config.publish,
        outbox.clone(),
        components.stopping.clone(),
    )
}
