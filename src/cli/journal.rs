//! `consign journal …`.

use std::{
    fs::File,
    io::{self, BufReader, BufWriter, IsTerminal, Read, Write},
    os::{fd::AsFd, unix::fs::OpenOptionsExt},
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use bytesize::ByteSize;
use clap::{Args, Subcommand};
use indicatif::{ProgressBar, ProgressStyle};

use super::{
    ConfigFile, Exit, Failure,
    client::{self, Connection},
    note,
};
use crate::{
    api::model::journal::ImportCounts,
    config::Config,
    journal::tools::{self, Inspection},
    telemetry,
};

const URL_HELP: &str = "Export or import through the running replica at this address, for all its brokers. An admin token is read from CONSIGN_TOKEN";
const REPORT_EVERY: Duration = Duration::from_secs(5);

/// Without --url, it opens the journal's folder, so the gateway must be stopped. It does not read CONSIGN_URL.
#[derive(Args)]
#[command(mut_arg("url", |url| url.env(None).default_value(None).conflicts_with_all(["dir", "config"]).help(URL_HELP)))]
pub struct JournalArgs {
    #[command(subcommand)]
    tool: JournalCommand,
    /// The journal's folder [default: journal.dir from the settings].
    #[arg(long, global = true, value_name = "FOLDER")]
    dir: Option<PathBuf>,
    #[command(flatten)]
    config: ConfigFile,
    #[command(flatten)]
    connection: Connection,
}

#[derive(Subcommand)]
enum JournalCommand {
    /// Count the messages by broker, destination and state.
    Inspect {
        /// Print JSON instead of a table.
        #[arg(long)]
        json: bool,
    },
    /// Read everything, and exit with 1 if anything is damaged.
    Verify,
    /// Write every readable message as JSON Lines, and exit with 1 if some are not readable.
    Export {
        /// A file that does not exist yet [default: standard output].
        file: Option<PathBuf>,
    },
    /// Add an export's messages to a journal, which is made if it is missing. Those that it has are skipped.
    Import {
        /// The export [default: standard input].
        file: Option<PathBuf>,
    },
}

/// Shows a progress bar on a terminal, and otherwise prints a line periodically.
fn with_progress<T>(work: impl FnOnce(tools::OnProgress) -> T) -> T {
    let style = ProgressStyle::with_template("{human_pos} messages {wide_bar} {elapsed}");
    let bar = ProgressBar::no_length().with_style(style.expect("the template is fixed"));
    let (mut reported, on_terminal) = (Instant::now(), io::stderr().is_terminal());
    let result = work(&mut |done, total| {
        total.inspect(|total| bar.set_length(*total));
        bar.set_position(done);
        if !on_terminal && reported.elapsed() >= REPORT_EVERY {
            note!("{done}{} messages so far", total.map(|total| format!(" of {total}")).unwrap_or_default());
            reported = Instant::now();
        }
    });
    bar.finish_and_clear();
    result
}

pub fn run(JournalArgs { tool, dir, config, connection }: JournalArgs) -> Result<(), Failure> {
    if connection.url.is_some() {
        return through_gateway(tool, connection);
    }
    let mut config = config.load()?;
    telemetry::init(&config.log);
    config.journal.dir = dir.unwrap_or(config.journal.dir);
    let (settings, dir) = (&config.journal, &config.journal.dir);
    let unreadable = |error: io::Error| Failure::Run(format!("the journal in {}: {error}", dir.display()));
    // sled prints to standard output when a file is cut short.
    let mut out = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    rustix::stdio::dup2_stdout(io::stderr()).map_err(io::Error::from)?;
    let inspection = match tool {
        JournalCommand::Import { file } => return import(&config, file),
        JournalCommand::Inspect { json } => {
            let inspection = with_progress(|on_progress| tools::inspect(settings, on_progress)).map_err(unreadable)?;
            print(out, &inspection, json)?;
            inspection
        }
        JournalCommand::Verify => {
            let inspection = with_progress(|on_progress| tools::verify(settings, on_progress)).map_err(unreadable)?;
            writeln!(out, "{} messages are intact", inspection.messages)?;
            inspection
        }
        JournalCommand::Export { file } => {
            let failed = |error| Failure::Run(format!("cannot export {}: {error}", dir.display()));
            let inspection =
                export_to(file, out, |out, on_progress| tools::export(settings, out, on_progress).map_err(failed))?;
            note!("{} messages exported", inspection.messages);
            inspection
        }
    };
    inspection.faults.iter().for_each(|fault| note!("{fault}"));
    match inspection.fault_count {
        0 => Ok(()),
        count => Err(Failure::Run(format!(
            "the journal is damaged, with {count} faults; `consign journal export` saves the {} readable messages, and \
             `consign journal import` makes a new journal of them",
            inspection.messages
        ))),
    }
}

/// `-` is the standard stream.
fn named(file: Option<PathBuf>) -> Option<PathBuf> {
    file.filter(|path| path != Path::new("-"))
}

fn through_gateway(tool: JournalCommand, connection: Connection) -> Result<(), Failure> {
    match tool {
        JournalCommand::Export { file } => {
            let out = File::from(io::stdout().as_fd().try_clone_to_owned()?);
            let messages = export_to(file, out, |out, on_progress| {
                client::block_on(client::journal::export(connection, out, on_progress))
            })?;
            note!("{messages} messages exported");
            Ok(())
        }
        JournalCommand::Import { file } => {
            let (input, mut counts) = (open_export(file)?, ImportCounts::default());
            let result = with_progress(|on_progress| {
                client::block_on(client::journal::import(connection, input, &mut counts, on_progress))
            });
            note_imported(&counts);
            result
        }
        _ => {
            Err(Exit::Usage.with("--url: only export and import go through a gateway; `consign status` has its counts"))
        }
    }
}

fn export_to<T>(
    file: Option<PathBuf>,
    stdout: File,
    export: impl FnOnce(BufWriter<&File>, tools::OnProgress) -> Result<T, Failure>,
) -> Result<T, Failure> {
    let Some(path) = named(file) else {
        return with_progress(|on_progress| export(BufWriter::new(&stdout), on_progress));
    };
    let file = File::options().write(true).create_new(true).mode(0o600).open(&path);
    let file = file.map_err(|error| Failure::Run(format!("{}: {error}", path.display())))?;
    let exported = with_progress(|on_progress| export(BufWriter::new(&file), on_progress));
    if exported.is_err() && file.metadata()?.len() == 0 {
        std::fs::remove_file(path)?;
    }
    file.sync_all()?;
    exported
}

fn open_export(file: Option<PathBuf>) -> Result<BufReader<Box<dyn Read>>, Failure> {
    Ok(BufReader::new(match named(file) {
        None => Box::new(io::stdin()),
        Some(path) => {
            Box::new(File::open(&path).map_err(|error| Failure::Run(format!("{}: {error}", path.display())))?)
        }
    }))
}

fn import(config: &Config, file: Option<PathBuf>) -> Result<(), Failure> {
    let input = open_export(file)?;
    note!("importing into the folder {}; --url would import into a running gateway", config.journal.dir.display());
    let (imported, result) = with_progress(|on_progress| tools::import(config, input, on_progress));
    note_imported(&ImportCounts { added: imported.added, present: imported.present, keys_taken: imported.keys_taken });
    result.map_err(|error| Failure::Run(format!("cannot import into {}: {error}", config.journal.dir.display())))
}

fn note_imported(ImportCounts { added, present, keys_taken }: &ImportCounts) {
    note!("{added} messages imported; {present} were there already");
    if *keys_taken > 0 {
        note!("{keys_taken} of them have idempotency keys that this journal already had for other messages");
    }
}

fn print(mut out: File, inspection: &Inspection, json: bool) -> io::Result<()> {
    if json {
        return writeln!(out, "{:#}", serde_json::to_value(inspection)?);
    }
    writeln!(out, "{} messages, {} idempotency keys", inspection.messages, inspection.keys)?;
    if !inspection.groups.is_empty() {
        writeln!(out, "\nSTATE      MESSAGES      BODIES  OLDEST                BROKER, DESTINATION")?;
    }
    for tools::Group { broker, destination, state, messages, bytes, oldest } in &inspection.groups {
        let (bytes, broker) = (ByteSize(*bytes).to_string(), broker.escape_debug());
        writeln!(out, "{state:9} {messages:9} {bytes:>11}  {oldest:.0}  {broker}, {destination}")?;
    }
    Ok(())
}
