//! `consign dead …`.

use std::{
    collections::BTreeSet,
    io::{self, Write},
};

use clap::{Args, Subcommand, value_parser};
use futures_util::TryFutureExt;
use serde_json::json;

use super::{
    answer::Answer,
    connection::Connection,
    counted::{Tally, confirm_counted},
    error::RequestError,
    listing::{FilterOptions, ListPrinter, ListQuery, Page, all_or_filtered},
    redrives::{self, Background},
    remote::{Remote, SEARCH_TIMEOUT, parse_name},
};
use crate::{
    api::model::dead::{DeadListQuery, DeadPage, LetterView, ReasonCount, RemovalView, RemoveBody},
    cli::{
        Exit, Failure, note,
        terminal::{brief, confirm, counted, escape, plain, print_json, print_table, short_time},
    },
    json::BodyEncoding,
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
    #[command(after_help = "Examples:
  consign dead redrive orders --all --max 10
  consign dead redrive orders --all --background --rate 50")]
    Redrive {
        #[command(flatten)]
        removal: Removal,
        #[command(flatten)]
        background: Background,
    },
    /// List the redrives that run, or ran, in the background, or cancel one.
    #[command(after_help = "Example:\n  consign dead redrives orders --cancel 01a…")]
    Redrives {
        /// The queue whose dead letters they redrive.
        #[arg(value_parser = parse_name)]
        queue: String,
        /// Cancel the one with this id. What it has redriven stays so.
        #[arg(long, value_name = "ID", value_parser = parse_name)]
        cancel: Option<String>,
    },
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

#[derive(Args, Clone)]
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
    filter: FilterOptions,
}

type Letters = DeadPage<Answer<LetterView<'static>>, Answer<ReasonCount<'static>>>;

impl Search {
    fn is_empty(&self) -> bool {
        self.cause.is_none() && self.reason.is_none() && self.text.is_none() && self.filter.is_empty()
    }

    fn query(self) -> DeadListQuery {
        let Self { cause, reason, text, filter } = self;
        DeadListQuery { cause, reason, text, ..DeadListQuery::with_filter(filter.into()) }
    }

    /// The shortest page, which still counts all the letters.
    async fn count(self, remote: &Remote, queue: &str) -> Result<Letters, RequestError> {
        let query = DeadListQuery { max: Some(1), ..self.query() };
        remote.get(&["queues", queue, "dead"]).query(&query).within(SEARCH_TIMEOUT).send().await
    }
}

impl ListQuery for DeadListQuery {
    type Item = LetterView<'static>;
    type Page = Letters;

    fn ask_for(&mut self, cursor: String, max: Option<u32>) {
        self.cursor = cursor;
        self.max = max;
    }

    fn read(page: Letters) -> Page<Self::Item> {
        Page {
            items: page.messages,
            next: page.next,
            total: Some(page.total),
            is_truncated: page.truncated == Some(true),
        }
    }
}

pub async fn run(DeadArgs { action, json, connection }: DeadArgs) -> Result<(), Failure> {
    let remote = connection.open()?;
    match action {
        Action::List { queue, id, max, order, search } => {
            // Programs rely on the order that --json has always had.
            let query = DeadListQuery { id, order: order.or((!json).then(|| "newest".into())), ..search.query() };
            let row = &|letter: &LetterView| row(letter, &queue);
            ListPrinter { head: HEAD, row, max, json }.print(&remote, &["queues", &queue, "dead"], vec![query]).await
        }
        Action::Reasons { queue, search } => {
            print_reasons(&search.count(&remote, &queue).await.map_err(RequestError::into_read_failure)?, json)
        }
        Action::Count { queue, search } => {
            print_count(&search.count(&remote, &queue).await.map_err(RequestError::into_read_failure)?, json)
        }
        Action::Redrive { removal, background } if background.background => {
            let selection = RemoveBody { max: removal.max, ..removal.selection()? };
            background.start(&remote, &removal.queue, selection, json).await
        }
        Action::Redrive { removal, .. } => removal.run(&remote, ("redrive", "redriven"), true, json).await,
        Action::Redrives { queue, cancel: None } => redrives::list(&remote, &queue, json).await,
        Action::Redrives { queue, cancel: Some(id) } => redrives::cancel(&remote, &queue, &id, json).await,
        Action::Discard { yes, removal } => removal.run(&remote, ("discard", "discarded"), yes, json).await,
    }
}

fn print_count(page: &Letters, json: bool) -> Result<(), Failure> {
    let is_truncated = page.truncated == Some(true);
    if json {
        return Ok(print_json(&json!({ "count": page.total, "truncated": is_truncated, "snapshot": page.snapshot }))?);
    }
    let at_least = if is_truncated { "at least " } else { "" };
    Ok(writeln!(io::stdout(), "{at_least}{}", counted(page.total as u64, "dead letter"))?)
}

fn print_reasons(page: &Letters, json: bool) -> Result<(), Failure> {
    match json {
        true => page.reasons.iter().try_for_each(print_json)?,
        false => print_table(["COUNT", "REASON"], page.reasons.iter().map(|it| [plain(&it.count), plain(&it.reason)]))?,
    }
    let shown: usize = page.reasons.iter().map(|it| it.count).sum();
    match page.total {
        _ if page.truncated == Some(true) => {
            note!("the gateway stopped before the end of the dead letters, so there are more")
        }
        0 if !json => note!("there are none"),
        total if total > shown => note!("{} more have other reasons", total - shown),
        _ => {}
    }
    Ok(())
}

impl Removal {
    fn is_filtered(&self) -> bool {
        !self.ids.is_empty() || !self.positions.is_empty() || !self.search.is_empty()
    }

    /// Which letters, apart from `max` and the snapshot.
    fn selection(&self) -> Result<RemoveBody, Failure> {
        let is_filtered = self.is_filtered();
        let ids: BTreeSet<String> = self.ids.iter().cloned().collect();
        let Search { cause, reason, text, filter } = self.search.clone();
        Ok(RemoveBody {
            all: all_or_filtered(self.all || (self.snapshot.is_some() && !is_filtered), is_filtered)?,
            ids: (!ids.is_empty()).then(|| ids.into_iter().collect()),
            positions: Some(self.positions.clone()).filter(|positions| !positions.is_empty()),
            cause,
            reason,
            text,
            ..RemoveBody::with_filter(filter.into())
        })
    }

    async fn run(self, remote: &Remote, (verb, done): (&str, &str), yes: bool, json: bool) -> Result<(), Failure> {
        let (selection, is_filtered) = (self.selection()?, self.is_filtered());
        let Self { queue, positions, mut snapshot, max, search, .. } = self;
        let named = selection.ids.as_ref().map_or(0, Vec::len).max(positions.len());
        let action = |letters: &str| {
            let matching = if is_filtered { format!(" matching {}", json!(selection)) } else { String::new() };
            let limit = max.map(|max| format!(", up to {max}")).unwrap_or_default();
            format!("{verb} {letters} of queue {queue:?}{matching}{limit}")
        };
        if snapshot.is_some() {
            confirm(yes, &action("the snapshot's dead letters"))?;
        } else if named > 0 {
            confirm(yes, &action("the dead letters"))?;
        } else if !yes {
            let tally = search.count(remote, &queue).map_ok(|page| Tally {
                count: page.total,
                snapshot: Some(page.snapshot),
                is_truncated: page.truncated == Some(true),
            });
            snapshot = confirm_counted(tally, "dead letter", action).await?;
        }
        // The letters of a large snapshot are read twice.
        let within = if snapshot.is_some() { SEARCH_TIMEOUT * 2 } else { SEARCH_TIMEOUT };
        let body = RemoveBody { max, snapshot, ..selection };
        let result = remote.post(&["queues", &queue, "dead", verb], &body).within(within).send().await;
        // An operation that stopped early reports its count in the error.
        let report = |removal: &Answer<RemovalView>| match json {
            true => print_json(removal),
            false => {
                let at_least = if removal.may_repeat == Some(true) { "at least " } else { "" };
                writeln!(io::stdout(), "{at_least}{} {done}", counted(removal.count as u64, "dead letter"))
            }
        };
        if let Some(removal) = result.as_ref().err().and_then(RequestError::details) {
            report(&removal)?;
        }
        let removal = result?;
        report(&removal)?;
        if removal.truncated == Some(true) {
            return Err(
                Exit::Failed.with("the gateway stopped before the end of the dead letters; run it again for the rest")
            );
        }
        match named.min(max.map_or(usize::MAX, |max| max as usize)).saturating_sub(removal.count) {
            0 => Ok(()),
            missing => Err(Exit::NotFound.with(format!("{missing} of the ids matched no dead letter"))),
        }
    }
}

pub fn row(LetterView { message, death, .. }: &LetterView, queue: &str) -> [String; 7] {
    [
        brief(&message.id, 40),
        short_time(death.at),
        brief(&death.cause, 20),
        death.attempts.to_string(),
        brief(&death.reason, 60),
        if message.body_encoding == BodyEncoding::Base64 { "(binary)".into() } else { brief(&message.body, 40) },
        if death.queue == queue { String::new() } else { escape(&death.queue) },
    ]
}
