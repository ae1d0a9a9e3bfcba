//! `consign find`.

use std::{
    io::{self, Write},
    time::Duration,
};

use clap::{Args, value_parser};

use super::{answer::Answer, connection::Connection, dead, messages, parse_duration, remote::SEARCH_TIMEOUT};
use crate::{
    api::model::find::{FindQuery, FindingsView, FoundLetterView},
    cli::{
        Exit, Failure, note,
        terminal::{brief, escape, plain, print_json, print_table, short_time},
    },
    message::duration::HumanDuration,
};

/// With more dead letters than this, the search is too wide to redrive them one by one.
const MAX_COMMANDS_SHOWN: usize = 5;

/// Find a message in the journal, among the open leases, or among the dead letters.
#[derive(Args)]
#[command(after_help = "Examples:
  consign find 01a…
  consign find order-4711 declined")]
pub struct FindArgs {
    /// A gateway id, a message id, a correlation id or a key. For a dead letter, also words from its body or its reason.
    #[arg(required = true, value_name = "TEXT")]
    words: Vec<String>,
    /// Look only for messages of this queue.
    #[arg(long, short)]
    queue: Option<String>,
    /// Show at most this many of each kind [default: 100].
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    max: Option<u32>,
    /// Stop searching after this long [default: 30s].
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    timeout: Option<Duration>,
    /// Print the gateway's answer as JSON.
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    connection: Connection,
}

pub async fn run(FindArgs { words, queue, max, timeout, json, connection }: FindArgs) -> Result<(), Failure> {
    let query =
        FindQuery { q: words.join(" "), queue, max, timeout: timeout.map(HumanDuration), ..FindQuery::default() };
    let found: Answer<FindingsView> =
        connection.open()?.get(&["find"]).query(&query).within(SEARCH_TIMEOUT).read().await?;
    if json { print_json(&found) } else { show(&found) }?;
    if !found.dead_letters.is_empty() || !found.leases.is_empty() || !found.journal.is_empty() {
        Ok(())
    } else if found.complete {
        Err(Exit::NotFound.with("nothing matched in the places that can be searched"))
    } else {
        Err(Exit::Failed.with("nothing matched, but the search was not complete"))
    }
}

fn section<T, const N: usize>(
    title: &str,
    head: [&str; N],
    items: &[T],
    row: impl Fn(&T) -> [String; N],
) -> io::Result<()> {
    if items.is_empty() {
        return Ok(());
    }
    writeln!(io::stdout(), "{title}")?;
    print_table(head, items.iter().map(row))?;
    writeln!(io::stdout())
}

fn show(found: &FindingsView) -> io::Result<()> {
    section("Dead letters", dead::HEAD, &found.dead_letters, |found| dead::row(&found.letter, ""))?;
    if (1..=MAX_COMMANDS_SHOWN).contains(&found.dead_letters.len()) {
        let commands: Vec<String> = found.dead_letters.iter().filter_map(redrive_command).collect();
        writeln!(io::stdout(), "To redrive\n{}\n", commands.join("\n"))?;
    }
    section("Leased to a consumer", ["ID", "BROKER", "QUEUE", "UNTIL", "REPLICA"], &found.leases, |lease| {
        [
            brief(&lease.id, 60),
            brief(&lease.broker, 60),
            brief(&lease.queue, 60),
            short_time(lease.expires_at),
            brief(&lease.replica, 60),
        ]
    })?;
    let title = "In the journal (confirmed means only that the broker took it)";
    section(title, messages::HEAD, &found.journal, messages::row)?;
    if found.truncated {
        note!("more matched than these; add a word, or raise --max");
    }
    section("Places", ["PLACE", "OF", "OUTCOME", "NOTE"], &found.places, |place| {
        [&place.place, &place.subject, &place.outcome, &place.detail].map(plain)
    })
}

fn redrive_command(FoundLetterView { broker, queue, letter, .. }: &FoundLetterView) -> Option<String> {
    let words = ["consign", "dead", "redrive", "--broker", broker, "--position", &letter.position, "--", queue];
    Some(escape(&shlex::try_join(words).ok()?))
}
