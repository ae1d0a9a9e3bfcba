//! `consign topology …`: the catalog as a config file.

mod definitions;
mod entries;
mod import;
mod plan;

use std::{
    collections::BTreeSet,
    fs,
    io::{self, Write},
    path::{Path, PathBuf},
    time::Duration,
};

use clap::{Args, Subcommand};
use reqwest::Method;
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use tokio::time::Instant;

use self::{
    definitions::Definitions,
    entries::{Entries, File, Item},
    plan::{Change, Plan},
};
use super::{connection::Connection, error::RequestError, queue::patch, queues, remote::Remote};
use crate::{
    api::model::catalog::CatalogView,
    bom,
    cli::{
        Exit, Failure, note,
        terminal::{confirm, counted, escape},
    },
    message::QueueName,
};

/// How long each change is tried while the gateway is busy.
const RETRY_FOR: Duration = Duration::from_secs(10);

/// Export the catalog of queues, exchanges, bindings and schedules as TOML, or make it match a file.
#[derive(Args)]
#[command(after_help = "Examples:
  consign topology export > topology.toml
  consign topology apply topology.toml --dry-run")]
pub struct TopologyArgs {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    connection: Connection,
}

#[derive(Subcommand)]
enum Action {
    /// Print the entries that the token may inspect, in the format of the config file, with any SQS attributes.
    #[command(after_help = "Example:\n  consign topology export > topology.toml")]
    Export,
    /// Make the catalog match a file. It deletes nothing without --prune.
    ///
    /// From RabbitMQ's definitions.json it takes one vhost's queues, exchanges and bindings, and lists what it leaves out.
    /// A queue that exists is adopted as it is.
    #[command(after_help = "Examples:
  consign topology apply topology.toml --prune --dry-run
  consign topology apply definitions.json --dry-run")]
    Apply(Apply),
}

#[derive(Args)]
struct Apply {
    /// A TOML file with [[queues]], [[exchanges]], [[bindings]] and [[schedules]], RabbitMQ's definitions.json, or - for standard input.
    file: PathBuf,
    /// The vhost to take from a whole broker's definitions [default: the gateway's].
    #[arg(long, value_name = "NAME")]
    vhost: Option<String>,
    /// Print the difference, and change nothing.
    #[arg(long)]
    dry_run: bool,
    /// Delete what the catalog has and the file does not. A queue's messages go with it.
    #[arg(long)]
    prune: bool,
    /// Do not ask before deleting queues.
    #[arg(long, short)]
    yes: bool,
}

pub async fn run(TopologyArgs { action, connection }: TopologyArgs) -> Result<(), Failure> {
    let remote = connection.open()?;
    match action {
        Action::Export => export(&remote).await,
        Action::Apply(apply) => apply.run(&remote).await,
    }
}

/// Returns the gateway's vhost too.
async fn catalog(remote: &Remote) -> Result<(String, Entries), Failure> {
    let answer: Value = remote.get(&["catalog"]).read().await?;
    let catalog = serde_json::from_value(answer).map_err(|error| error.to_string());
    let read = |catalog: CatalogView<_, _, _>| {
        Ok((catalog.vhost.clone(), Entries::from_catalog(catalog).map_err(|it| it.detail)?))
    };
    catalog.and_then(read).map_err(|error| {
        Failure::Run(format!("cannot read the gateway's catalog, which may need a later release of consign: {error}"))
    })
}

async fn export(remote: &Remote) -> Result<(), Failure> {
    let (_, entries) = catalog(remote).await?;
    let (text, left_out) = entries.to_toml(remote.broker());
    io::stdout().write_all(text.as_bytes())?;
    left_out
        .iter()
        .for_each(|item| note!("{item} is left out: TOML cannot express a null in its arguments or headers"));
    if left_out.is_empty() { Ok(()) } else { Err(Failure::Run("the export is incomplete".into())) }
}

enum Source {
    Toml(File),
    Definitions(Box<Definitions>),
}

fn read_file(file: &Path, broker: &str) -> Result<Source, Failure> {
    let (name, text) = match file == Path::new("-") {
        true => ("standard input".into(), io::read_to_string(io::stdin())),
        false => (file.display().to_string(), fs::read_to_string(file)),
    };
    let text = text.map_err(|error| {
        let advice = if error.kind() == io::ErrorKind::InvalidData { "; save it as UTF-8" } else { "" };
        Exit::Usage.with(format!("cannot read {name}: {error}{advice}"))
    })?;
    let unreadable = |why| Exit::Usage.with(format!("{name}: {why}"));
    // No TOML file begins with a brace.
    if bom::strip(&text).trim_start().starts_with('{') {
        return Ok(Source::Definitions(Definitions::parse(bom::strip(&text)).map_err(unreadable)?.into()));
    }
    let file = Entries::parse(&text, broker).map_err(unreadable)?;
    file.other_brokers
        .iter()
        .for_each(|other| note!("skipping the entries of broker {other:?}; apply them with --broker"));
    Ok(Source::Toml(file))
}

/// Those of `names` that the gateway's config file lists.
async fn configured(remote: &Remote, names: &[&QueueName]) -> Result<BTreeSet<QueueName>, Failure> {
    let (Some(first), Some(last)) = (names.iter().min(), names.iter().max()) else { return Ok(BTreeSet::new()) };
    let prefix: String = first.chars().zip(last.chars()).map_while(|(a, b)| (a == b).then_some(a)).collect();
    let queues = queues::list(remote, Some(&prefix), None).await?;
    let configured = queues.iter().filter(|queue| queue.configured);
    Ok(configured.filter_map(|queue| QueueName::new(&queue.name).ok()).collect())
}

impl Apply {
    async fn run(self, remote: &Remote) -> Result<(), Failure> {
        let source = read_file(&self.file, remote.broker())?;
        let (vhost, current) = catalog(remote).await?;
        let wanted = match source {
            Source::Toml(_) if self.vhost.is_some() => {
                return Err(Exit::Usage.with("--vhost is only for RabbitMQ's definitions"));
            }
            Source::Toml(file) => file.wanted(&current),
            Source::Definitions(_) if self.prune => {
                return Err(
                    Exit::Usage.with("--prune needs a TOML file, because part of RabbitMQ's definitions is left out")
                );
            }
            Source::Definitions(definitions) => {
                let chosen = definitions.choose(self.vhost.as_deref(), &vhost).map_err(|why| Exit::Usage.with(why))?;
                import::wanted(remote, chosen, &current).await?
            }
        };
        let draft = Plan::new(&current, &wanted, self.prune, &BTreeSet::new());
        let plan = Plan::new(&current, &wanted, self.prune, &configured(remote, &draft.deleted_queues()).await?);

        plan.conflicts.iter().try_for_each(|conflict| print('!', conflict))?;
        for (item, reason) in &plan.left {
            writeln!(io::stdout(), "= {} is left: {reason}", escape(&item.to_string()))?;
        }
        if self.dry_run {
            plan.changes.iter().try_for_each(|change| print(change.sign(), change))?;
        }
        if !plan.conflicts.is_empty() {
            return Err(Failure::Run(format!(
                "{}, so nothing was changed; the settings that a queue or exchange is declared with are fixed until \
                 you delete it",
                counted(plan.conflicts.len() as u64, "conflict")
            )));
        }
        match (plan.changes.len() as u64, self.dry_run) {
            (0, _) => note!("nothing to change"),
            (count, true) => note!("{} to make; nothing was changed", counted(count, "change")),
            (count, false) => {
                confirm_deletions(&plan.deleted_queues(), self.yes)?;
                make_all(remote, &plan.changes).await?;
                note!("{} made", counted(count, "change"));
            }
        }
        Ok(())
    }
}

fn confirm_deletions(queues: &[&QueueName], yes: bool) -> Result<(), Failure> {
    let shown: Vec<_> = queues.iter().take(10).map(ToString::to_string).collect();
    let more = if queues.len() > shown.len() { format!(" and {} more", queues.len() - shown.len()) } else { "".into() };
    confirm(yes || queues.is_empty(), &format!("delete {}{more}, with all messages", shown.join(", ")))
}

fn print(sign: char, change: &Change) -> io::Result<()> {
    let mut out = io::stdout().lock();
    writeln!(out, "{sign} {}", escape(&change.item().to_string()))?;
    change.differences().into_iter().try_for_each(|(key, old, new)| {
        let show = |value: Option<Value>| value.map_or("(not set)".into(), |value| value.to_string());
        let line = match change {
            Change::Add(_) => format!("{key} = {}", show(new)),
            _ => format!("{key}: {} -> {}", show(old), show(new)),
        };
        writeln!(out, "    {}", escape(&line))
    })
}

async fn make_all(remote: &Remote, changes: &[Change]) -> Result<(), Failure> {
    for (done, change) in changes.iter().enumerate() {
        make(remote, change).await.map_err(|fault| {
            let progress = format!("{done} of {} were made", counted(changes.len() as u64, "change"));
            let first = if fault.is_retryable() { "" } else { "mend that or take it out, and " };
            fault
                .exit()
                .with(format!("{}: {fault}\n{progress}; {first}apply the file again for the rest", change.item()))
        })?;
        // A reader that has gone, such as `head`, must not leave the file half applied.
        let _ = print(change.sign(), change);
    }
    Ok(())
}

async fn make(remote: &Remote, change: &Change) -> Result<(), RequestError> {
    let item = change.item();
    let (method, body) = match (change, item) {
        (Change::Delete(_), Item::Binding(_)) => (Method::DELETE, item.declaration()),
        (Change::Delete(_), _) => (Method::DELETE, json!({})),
        (_, Item::Exchange(exchange)) => {
            let mut declaration = item.declaration();
            declaration["broadcast"] = exchange.broadcast.into();
            (Method::PUT, declaration)
        }
        (_, Item::Queue(queue)) if !queue.declare => {
            let keys = change.differences().into_iter().filter(|(key, ..)| key != "declare");
            let mut body = patch(keys.map(|(key, _, new)| (key, new.unwrap_or_default())));
            // Their timestamp must go too, or it would keep the entry in the catalog.
            if let Some(sqs) = body.get_mut("sqs").filter(|_| queue.sqs.is_empty()) {
                *sqs = Value::Null;
            }
            (Method::PATCH, body.into())
        }
        _ => (Method::PUT, item.declaration()),
    };
    let call = remote.call(method, &item.path()).json(&body);
    match call.send_with_retries::<IgnoredAny>(Instant::now() + RETRY_FOR).await {
        Err(fault) if matches!(change, Change::Delete(_)) && fault.exit() == Exit::NotFound => Ok(()),
        result => result.map(drop),
    }
}
