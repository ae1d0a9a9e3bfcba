//! The command line.

mod check;
mod journal;
mod token;

use std::{io, path::PathBuf, process::ExitCode};

use clap::{Args, Parser};

use crate::{
    config::{Config, ConfigError},
    server::{self, StartError},
};

/// A reliable-messaging gateway: publish to and consume from RabbitMQ over HTTP or gRPC.
#[derive(Parser)]
#[command(name = "consign", version)]
enum Command {
    /// Run the gateway until SIGTERM or Ctrl-C. SIGHUP reloads tokens, certificates and queue policy.
    ///
    /// With no file it listens on 127.0.0.1:8470, uses a local broker, and keeps its journal in ./consign-data.
    /// Any setting can come from the environment, as in CONSIGN__JOURNAL__DIR=/var/lib/consign.
    Serve(ConfigFile),
    /// Check the settings, and compare each broker with them. It changes nothing.
    Check(check::CheckArgs),
    /// Make tokens.
    #[command(subcommand)]
    Token(token::TokenCommand),
    /// Inspect, verify, export or import the journal of a gateway that is stopped.
    Journal(journal::JournalArgs),
}

#[derive(Args)]
struct ConfigFile {
    /// A TOML file of settings.
    #[arg(long, short, global = true, value_name = "FILE")]
    config: Option<PathBuf>,
}

#[derive(Debug, thiserror::Error)]
enum Failure {
    #[error(transparent)]
    Config(#[from] ConfigError),
    #[error("{0}")]
    Run(String),
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl ConfigFile {
    fn load(&self) -> Result<Config, ConfigError> {
        Config::load(self.config.as_deref())
    }
}

impl From<StartError> for Failure {
    fn from(error: StartError) -> Self {
        match error {
            StartError::Config(error) => Self::Config(error),
            other => Self::Run(other.to_string()),
        }
    }
}

/// Runs the `consign` command with the process's arguments.
pub fn run() -> ExitCode {
    crate::tls::init();
    match obey(Command::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("consign: {error}");
            ExitCode::from(if matches!(error, Failure::Config(_)) { 2 } else { 1 })
        }
    }
}

fn obey(command: Command) -> Result<(), Failure> {
    match command {
        Command::Serve(file) => Ok(server::serve(file.config.as_deref())?),
        Command::Check(arguments) => check::run(arguments),
        Command::Token(command) => token::run(command),
        Command::Journal(arguments) => journal::run(arguments),
    }
}
