//! The command line.

mod check;
mod client;
mod failure;
mod journal;
mod terminal;
mod token;

use std::{
    io::{self, Write},
    path::PathBuf,
    process::ExitCode,
};

use clap::{Args, CommandFactory, Parser};

use self::{
    failure::{Exit, Failure},
    terminal::note,
};
use crate::{config::Config, server, setting::ConfigError};

const AFTER_HELP: &str = "\
Examples:
  consign serve --config consign.toml
  consign publish --queue orders 'hello'
  consign work orders -- ./handle-order

The commands that talk to a gateway find it by --url or CONSIGN_URL, and send the token in CONSIGN_TOKEN.

Exit status:
  0  done                                  4  no such queue, exchange or message
  1  failed or refused                     5  the token or a certificate was refused
  2  wrong command line or settings        6  the gateway is unreachable or busy
  3  pull found no message                 7  a change got no answer, and may have happened";

/// A reliable-messaging gateway: publish to and consume from RabbitMQ over HTTP or gRPC.
#[derive(Parser)]
#[command(name = "consign", version, after_help = AFTER_HELP)]
enum Command {
    /// Run the gateway until SIGTERM or Ctrl-C. SIGHUP reloads tokens, certificates and queue policy.
    ///
    /// With no file it listens on 127.0.0.1:8470, uses a local broker, and keeps its journal in ./consign-data.
    /// Any setting can come from the environment, as in CONSIGN__JOURNAL__DIR=/var/lib/consign.
    Serve(ConfigFile),
    #[command(flatten)]
    Client(Box<client::Command>),
    /// Check the settings, and compare each broker with them. It changes nothing.
    Check(check::CheckArgs),
    /// Make tokens.
    #[command(subcommand)]
    Token(token::TokenCommand),
    /// Inspect, verify, export or import a journal.
    Journal(Box<journal::JournalArgs>),
    /// Print a script that completes these commands in a shell.
    #[command(after_help = "Example:\n  source <(consign completions bash)")]
    Completions { shell: clap_complete::Shell },
}

#[derive(Args)]
struct ConfigFile {
    /// A TOML file of settings.
    #[arg(long, short, global = true, value_name = "FILE")]
    config: Option<PathBuf>,
}

impl ConfigFile {
    fn load(&self) -> Result<Config, ConfigError> {
        Config::load(self.config.as_deref())
    }
}

/// Runs the `consign` command with the process's arguments.
pub fn run() -> ExitCode {
    if std::env::args_os().nth(1).is_some_and(|command| command == client::watchdog::COMMAND) {
        client::watchdog::watch();
        return ExitCode::SUCCESS;
    }
    crate::tls::init();
    match run_command(Command::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            if error.exit() != Exit::ClosedPipe {
                note!("consign: {error}");
            }
            ExitCode::from(error.exit() as u8)
        }
    }
}

fn run_command(command: Command) -> Result<(), Failure> {
    if matches!(command, Command::Serve(_) | Command::Journal(_))
        && let Err(error) = crate::journal::disable_host_sync()
    {
        note!("consign: cannot execute itself again, so opening the journal will sync every file system: {error}");
    }
    match command {
        Command::Serve(file) => Ok(server::serve(file.config.as_deref())?),
        Command::Check(arguments) => check::run(arguments),
        Command::Token(command) => token::run(command),
        Command::Journal(arguments) => journal::run(*arguments),
        Command::Client(command) => client::run(*command),
        Command::Completions { shell } => {
            // The generator panics if it cannot write.
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Command::command(), "consign", &mut script);
            Ok(io::stdout().write_all(&script)?)
        }
    }
}
