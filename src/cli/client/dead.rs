//! `consign dead …`.

use std::io::{self, Write};

use clap::{Args, Subcommand, value_parser};
use serde::Serialize;
use serde_json::{Value, json};
use serde_with::skip_serializing_none;

use super::{
    connection::Connection,
    counted::confirm_counted,
    listing::{Filter, ListPrinter, selection},
    remote::{Call, Remote, SEARCH_TIMEOUT, items, parse_name},
};
use crate::cli::{
    Exit, Failure, note,
    terminal::{brief, confirm, counted, escape, plain, print_json, print_table, short_time},
};

pub const HEAD: [&str; 7] = ["ID", "DIED", "CAUSE", "ATTEMPTS", "REASON", "BODY", "DIED IN"];

/// List, redrive or discard a queue's dead letters.
#[derive(Args)]
#[command(after_help = "Examples:
  consign dead list orders
  consign dead reasons orders
  consign dead redrive orders --reason 'order *: card declined'
  consign dead discard orders 01a…")]
pub struct DeadArgs {
    #[command(subcommand)]
    action: Action,
    /// Print JSON, an object a line.
    #[arg(long, global = true)]
    json: bool,
    #[command(flatten)]
    connection: Connection,
}

#[derive(Subcommand)]
enum Action {
    /// List them by time of death. --json has their whole bodies and headers.
    #[command(after_help = "Example:\n  consign dead list orders --since 1h --json | jq -r .body")]
    List {
        /// The queue that they came from.
        #[arg(value_parser = parse_name)]
        queue: String,
        /// Only the one with this id.
        id: Option<String>,
        /// List at most this many.
        #[arg(long, default_value_t = 100, value_name = "N", value_parser = value_parser!(u32).range(1..))]
        max: u32,
        /// Which deaths come first [default: newest, or with --json oldest].
        #[arg(long, ignore_case = true, value_parser = ["newest", "oldest"])]
        order: Option<String>,
        #[command(flatten)]
        search: Search,
    },
    /// Count them by reason. A * stands for a word that has a digit.
    #[command(after_help = "Example:\n  consign dead reasons orders --since 1h")]
    Reasons {
        /// The queue that they came from.
        #[arg(value_parser = parse_name)]
        queue: String,
        #[command(flatten)]
        search: Search,
    },
    /// Count them. --json also gives a snapshot, which limits a later redrive or discard to those letters.
    #[command(
        after_help = "Example:\n  snapshot=$(consign dead count orders --cause expired --json | jq -r .snapshot)"
    )]
    Count {
        /// The queue that they came from.
        #[arg(value_parser = parse_name)]
        queue: String,
        #[command(flatten)]
        search: Search,
    },
    /// Put each back in the queue that it died in, with no attempts spent.
    #[command(after_help = "Example:\n  consign dead redrive orders --all --max 10")]
    Redrive(Removal),
    /// Delete them for good. It counts them before it asks, and spares those that die meanwhile.
    #[command(after_help = "Example:\n  consign dead discard orders --until 30d --yes")]
    Discard {
        /// Do not ask first.
        #[arg(long, short)]
        yes: bool,
        #[command(flatten)]
        removal: Removal,
    },
}

#[derive(Args)]
struct Removal {
    /// The queue that they came from.
    #[arg(value_parser = parse_name)]
    queue: String,
    /// Only those with these ids. Repeats of a message share its id, and all of them go.
    #[arg(value_name = "ID")]
    ids: Vec<String>,
    /// Only the letter with this position, which `consign find` and `list --json` give.
    #[arg(long = "position", value_name = "POSITION", allow_hyphen_values = true)]
    positions: Vec<String>,
    /// Every dead letter of the queue.
    #[arg(long)]
    all: bool,
    /// Only those that `consign dead count --json` counted when it gave this snapshot.
    #[arg(long, allow_hyphen_values = true)]
    snapshot: Option<String>,
    /// Stop after this many.
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    max: Option<u32>,
    #[command(flatten)]
    search: Search,
}

#[skip_serializing_none]
#[derive(Args, Serialize)]
#[command(next_help_heading = "Filters")]
struct Search {
    /// Only those with this cause: rejected, max-deliveries, lease-expired, expired or undeliverable.
    #[arg(long)]
    cause: Option<String>,
    /// Only those with this whole reason, or with this line of `consign dead reasons`.
    #[arg(long)]
    reason: Option<String>,
    /// Only those that have each of these words in their body, reason, ids or headers.
    #[arg(long, value_name = "WORDS")]
    text: Option<String>,
    #[command(flatten)]
    #[serde(flatten)]
    filter: Filter,
}

pub async fn run(DeadArgs { action, json, connection }: DeadArgs) -> Result<(), Failure> {
    let remote = connection.open()?;
    match action {
        Action::List { queue, id, max, order, search } => {
            let mut query = json!(search);
            // Programs rely on the order that --json has always had.
            (query["id"], query["order"]) = (id.into(), order.or((!json).then(|| "newest".into())).into());
            let row = &|letter: &Value| row(letter, &queue);
            ListPrinter { head: HEAD, row, max, json }.print(&remote, &["queues", &queue, "dead"], &[query]).await
        }
        Action::Reasons { queue, search } => print_reasons(&count(&remote, &queue, &json!(search)).read().await?, json),
        Action::Count { queue, search } => print_count(&count(&remote, &queue, &json!(search)).read().await?, json),
        Action::Redrive(removal) => removal.run(&remote, ("redrive", "redriven"), true, json).await,
        Action::Discard { yes, removal } => removal.run(&remote, ("discard", "discarded"), yes, json).await,
    }
}

fn count<'a>(remote: &'a Remote, queue: &str, filter: &Value) -> Call<'a> {
    remote.get(&["queues", queue, "dead"]).query(filter).query(&json!({ "max": 1 })).within(SEARCH_TIMEOUT)
}

fn print_count(page: &Value, json: bool) -> Result<(), Failure> {
    let is_truncated = page["truncated"] == true;
    if json {
        return Ok(print_json(
            &json!({ "count": page["total"], "truncated": is_truncated, "snapshot": page["snapshot"] }),
        )?);
    }
    let at_least = if is_truncated { "at least " } else { "" };
    Ok(writeln!(io::stdout(), "{at_least}{}", counted(page["total"].as_u64().unwrap_or(0), "dead letter"))?)
}

fn print_reasons(page: &Value, json: bool) -> Result<(), Failure> {
    let reasons = items(&page["reasons"]);
    match json {
        true => reasons.iter().try_for_each(print_json)?,
        false => {
            print_table(["COUNT", "REASON"], reasons.iter().map(|it| [plain(&it["count"]), plain(&it["reason"])]))?
        }
    }
    let shown: u64 = reasons.iter().filter_map(|it| it["count"].as_u64()).sum();
    match page["total"].as_u64().unwrap_or(0) {
        _ if page["truncated"] == true => {
            note!("the gateway stopped before the end of the dead letters, so there are more")
        }
        0 if !json => note!("there are none"),
        total if total > shown => note!("{} more have other reasons", total - shown),
        _ => {}
    }
    Ok(())
}

impl Removal {
    async fn run(self, remote: &Remote, (verb, done): (&str, &str), yes: bool, json: bool) -> Result<(), Failure> {
        let Self { queue, mut ids, positions, all, mut snapshot, max, search } = self;
        ids.sort();
        ids.dedup();
        let mut filter = json!(search);
        if !positions.is_empty() {
            filter["positions"] = json!(positions);
        }
        let is_unfiltered = filter == json!({}) && ids.is_empty();
        let mut body = selection(&filter, &ids, all || (snapshot.is_some() && is_unfiltered))?;
        let action = |letters: &str| {
            let matching = if is_unfiltered { String::new() } else { format!(" matching {body}") };
            let limit = max.map(|max| format!(", up to {max}")).unwrap_or_default();
            format!("{verb} {letters} of queue {queue:?}{matching}{limit}")
        };
        if snapshot.is_some() {
            confirm(yes, &action("the snapshot's dead letters"))?;
        } else if !ids.is_empty() || !positions.is_empty() {
            confirm(yes, &action("the dead letters"))?;
        } else if !yes {
            snapshot = confirm_counted(count(remote, &queue, &filter).send(), "dead letter", action).await?;
        }
        body["max"] = max.into();
        // The letters of a large snapshot are read twice.
        let within = if snapshot.is_some() { SEARCH_TIMEOUT * 2 } else { SEARCH_TIMEOUT };
        if let Some(snapshot) = snapshot {
            body["snapshot"] = snapshot.into();
        }
        let result = remote.post(&["queues", &queue, "dead", verb], &body).within(within).send().await;
        // An operation that stopped early reports its count in the error.
        let answer = result.as_ref().unwrap_or_else(|fault| fault.problem());
        let count = answer["count"].as_u64();
        match count {
            Some(_) if json => print_json(answer)?,
            Some(count) => {
                let at_least = if answer["may_repeat"] == true { "at least " } else { "" };
                writeln!(io::stdout(), "{at_least}{} {done}", counted(count, "dead letter"))?;
            }
            None => {}
        }
        if result?["truncated"] == true {
            return Err(
                Exit::Failed.with("the gateway stopped before the end of the dead letters; run it again for the rest")
            );
        }
        let wanted = (ids.len().max(positions.len()) as u64).min(max.map_or(u64::MAX, u64::from));
        match wanted.saturating_sub(count.unwrap_or(0)) {
            0 => Ok(()),
            missing => Err(Exit::NotFound.with(format!("{missing} of the ids matched no dead letter"))),
        }
    }
}

pub fn row(letter: &Value, queue: &str) -> [String; 7] {
    let death = &letter["death"];
    let body = if letter["body_encoding"] == "base64" { "(binary)".into() } else { brief(&letter["body"], 40) };
    let (cause, attempts) = (brief(&death["cause"], 20), plain(&death["attempts"]));
    let origin = death["queue"].as_str().filter(|origin| *origin != queue).map(escape).unwrap_or_default();
    [brief(&letter["id"], 40), short_time(&death["at"]), cause, attempts, brief(&death["reason"], 60), body, origin]
}
