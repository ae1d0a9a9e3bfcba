//! Start-up and ordered shutdown.

mod listener;

use std::{collections::BTreeMap, io, net::SocketAddr, path::PathBuf, sync::Arc};

use tokio::signal::unix::{SignalKind, signal};

use self::listener::Listener;
use crate::{
    api,
    broker::Nodes,
    config::{Config, ConfigError},
    gateway::{Gateway, Monitor},
    journal::Journal,
    telemetry::{self, alerts::Alerts},
};

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error(transparent)]
    Config(#[from] ConfigError),
    #[error("cannot open the journal in {}: {}", .0.display(), .1)]
    Journal(PathBuf, io::Error),
    #[error("cannot listen on {0}: {1}")]
    Listen(SocketAddr, io::Error),
    #[error("cannot start: {0}")]
    System(#[from] io::Error),
}

/// Serves until SIGTERM or SIGINT.
pub fn serve(config: &Config) -> Result<(), StartError> {
    let nodes = config.brokers.iter().map(|(name, broker)| Ok((name.clone(), Nodes::parse(name, &broker.urls)?)));
    let nodes = nodes.collect::<Result<_, ConfigError>>()?;
    telemetry::init(&config.log);
    let runtime = tokio::runtime::Runtime::new()?;
    let result = runtime.block_on(run(config, nodes));
    // A connection that the broker has blocked never finishes closing.
    runtime.shutdown_background();
    result
}

async fn run(config: &Config, nodes: BTreeMap<String, Nodes>) -> Result<(), StartError> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let alerts = Alerts::start(&config.alerts).map_err(|error| ConfigError(format!("alerts.webhook: {error:?}")))?;
    let (journal, recovered) =
        Journal::open(config).map_err(|error| StartError::Journal(config.journal.dir.clone(), error))?;
    let mut listener = Listener::bind(config.listen).map_err(|error| StartError::Listen(config.listen, error))?;
    let gateway = Arc::new(Gateway::start(config, nodes, journal, &recovered));
    Monitor::spawn(&gateway, config, alerts);
    let router = api::router(gateway.clone()).await;
    tracing::info!(address = %listener.address()?, version = env!("CARGO_PKG_VERSION"), "listening");

    // The listener goes on accepting during the shutdown, so that callers can settle and are told why they cannot publish.
    let life = async {
        tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
        tracing::info!("shutting down");
        gateway.shut_down(config.shutdown_grace).await;
    };
    tokio::select! { () = life => {}, () = listener.accept(router) => {} }
    listener.close().await;
    tracing::info!("stopped");
    Ok(())
}
