//! Start-up, reloading and ordered shutdown.

mod listener;
mod settings;
mod shutdown;
mod socket;
mod tasks;

use std::{
    env, io,
    net::SocketAddr,
    path::{Path, PathBuf},
    sync::Arc,
    thread,
};

use futures_util::future::OptionFuture;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::{
    runtime::{self, Runtime},
    signal::unix::{SignalKind, signal},
    sync::watch,
    task::block_in_place,
};

pub use settings::Credentials;

use self::{
    listener::{Listener, OVERFLOW, Tls},
    tasks::Tasks,
};
use crate::{
    api::Admission,
    cluster::Cluster,
    components::Components,
    config::Config,
    gateway::Gateway,
    journal::Journal,
    monitor::Monitor,
    setting::ConfigError,
    telemetry::{self, alerts::Alerts, metrics::METRICS, traces},
};

/// File descriptors that connections must leave for the journal and the broker links.
const RESERVED_FILES: u64 = 512;

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error(transparent)]
    Config(#[from] ConfigError),
    #[error("cannot open the journal in {}: {}", .0.display(), .1)]
    Journal(PathBuf, io::Error),
    #[error("cannot listen on {0}: {1}")]
    Listen(SocketAddr, io::Error),
    #[error("{0}")]
    Protocol(String),
    #[error("cannot start: {0}")]
    System(#[from] io::Error),
}

/// Serves until SIGTERM or SIGINT.
pub fn serve(file: Option<&Path>) -> Result<(), StartError> {
    let config = Config::load(file)?;
    telemetry::init(&config.log);
    let credentials = Credentials::load(&config)?;
    traces::init(&config.traces)?;
    let runtime = runtime()?;
    let result = runtime.block_on(run(file, &config, credentials));
    // A connection that the broker has blocked never finishes closing.
    runtime.shutdown_background();
    traces::shut_down();
    result
}

/// One core is left for the journal's thread and lapin's.
fn runtime() -> io::Result<Runtime> {
    let mut builder = runtime::Builder::new_multi_thread();
    if env::var_os("TOKIO_WORKER_THREADS").is_none() {
        builder.worker_threads(thread::available_parallelism().map_or(1, |cores| (cores.get() - 1).max(1)));
    }
    builder.enable_all().build()
}

/// Returns `wanted`, or fewer if the limit on open files is too low.
fn affordable_connections(wanted: usize) -> usize {
    let Rlimit { maximum, .. } = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
    let files = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    let connections = (wanted as u64).min(files.saturating_sub(RESERVED_FILES + OVERFLOW as u64).max(16)) as usize;
    if connections < wanted {
        tracing::warn!(files, connections, "the limit on open files allows fewer connections than limits.connections");
    }
    connections
}

async fn run(file: Option<&Path>, config: &Config, credentials: Credentials) -> Result<(), StartError> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let mut hang_up = signal(SignalKind::hangup())?;
    let connections = affordable_connections(config.limits.connections);
    let alerts = Alerts::start(&config.alerts).map_err(|error| ConfigError(format!("alerts.webhook: {error:?}")))?;
    let (journal, recovered) =
        Journal::open(config).map_err(|error| StartError::Journal(config.journal.dir.clone(), error))?;
    let listener = Listener::bind(config.listen).map_err(|error| StartError::Listen(config.listen, error))?;
    let Credentials { access, endpoints, tls, peers, nodes } = credentials;
    let components = Arc::new(Components::new(config, access, nodes, peers, connections, journal, &recovered));
    let monitor = Arc::new(Monitor::new(components.clone()));
    components.endpoints.send_replace(endpoints);
    let gateway = Arc::new(Gateway::new(components.clone(), monitor.clone(), config));
    let tasks = Tasks::start(&gateway, &components, &monitor, config, alerts, &recovered);
    let (admission, tls) = (Admission::new(gateway.clone(), config).await, watch::Sender::new(tls));
    if !config.tokens.is_empty() && config.tls.is_none() && !config.listen.ip().to_canonical().is_loopback() {
        tracing::warn!("tokens cross the network in the clear; set [tls], unless a proxy in front has it");
    }
    tracing::info!(address = %listener.address()?, tls = config.tls.is_some(), version = env!("CARGO_PKG_VERSION"), "listening");

    // The listener goes on accepting during the shutdown, so that callers can settle and are told why they cannot publish.
    let mut result = Ok(());
    let lifecycle = async {
        loop {
            tokio::select! {
                _ = terminate.recv() => break,
                _ = interrupt.recv() => break,
                Some(conflict) = OptionFuture::from(components.cluster.as_deref().map(Cluster::until_protocol_conflict)) => {
                    tracing::error!(conflict, "this gateway cannot run beside another replica");
                    result = Err(StartError::Protocol(conflict));
                    break;
                }
                _ = hang_up.recv() => block_in_place(|| reload(file, config, &components, &tls)),
            }
        }
        tracing::info!("shutting down");
        shutdown::shut_down(&gateway, &components, tasks, config.shutdown_grace).await;
    };
    tokio::select! { () = lifecycle => {}, () = listener.accept(&gateway, admission, tls.subscribe()) => {} }
    listener.close().await;
    tracing::info!("stopped");
    result
}

fn reload(file: Option<&Path>, running: &Config, components: &Components, tls: &watch::Sender<Tls>) {
    let had_tokens = components.access.borrow().has_tokens();
    let reread = settings::reread(file, had_tokens, running.tls.is_some());
    METRICS.count_reload(reread.is_ok());
    match reread {
        Err(error) => tracing::error!(%error, "the settings were not reloaded; the old ones stay"),
        Ok((config, credentials)) => {
            components.endpoints.send_replace(credentials.endpoints);
            components.reload(&config, credentials.access, &credentials.nodes, credentials.peers);
            tls.send_replace(credentials.tls);
            let waiting = running.needing_restart(&config).join(", ");
            if !waiting.is_empty() {
                tracing::warn!(settings = waiting, "these changes take effect only after a restart");
            }
            tracing::info!(tokens = config.tokens.len(), "tokens, certificates and queue policy are reloaded");
        }
    }
}
