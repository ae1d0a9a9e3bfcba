//! The command line.

use std::{path::PathBuf, process::ExitCode};

use clap::Parser;

use crate::{
    config::Config,
    server::{self, StartError},
};

/// A reliable-messaging gateway: publish to and consume from RabbitMQ over HTTP or gRPC.
#[derive(Parser)]
#[command(name = "consign", version)]
enum Command {
    /// Run the gateway until SIGTERM or Ctrl-C.
    ///
    /// With no file it listens on 127.0.0.1:8470, uses a local broker, and keeps its journal in ./consign-data.
    /// Any setting can come from the environment, as in CONSIGN__JOURNAL__DIR=/var/lib/consign.
    Serve {
        /// A TOML file of settings.
        #[arg(long, short, value_name = "FILE")]
        config: Option<PathBuf>,
    },
}

/// Runs the `consign` command with the process's arguments.
pub fn run() -> ExitCode {
    let Command::Serve { config } = Command::parse();
    match Config::load(config.as_deref()).map_err(StartError::from).and_then(|config| server::serve(&config)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("consign: {error}");
            ExitCode::from(if matches!(error, StartError::Config(_)) { 2 } else { 1 })
        }
    }
}
