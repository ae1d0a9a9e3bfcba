//! `consign find`.

use std::{
    io::{self, Write},
    time::Duration,
};

use clap::{Args, value_parser};
use serde_json::{Value, json};

use super::{
    connection::Connection,
    dead, messages, parse_duration,
    remote::{SEARCH_TIMEOUT, items},
};
use crate::{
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
    let query = json!({ "q": words.join(" "), "queue": queue, "max": max, "timeout": timeout.map(HumanDuration) });
    let found = connection.open()?.get(&["find"]).query(&query).within(SEARCH_TIMEOUT).read().await?;
    if json { print_json(&found) } else { show(&found) }?;
    if ["dead_letters", "leases", "journal"].iter().any(|kind| !items(&found[kind]).is_empty()) {
        Ok(())
    } else if found["complete"] == true {
        Err(Exit::NotFound.with("nothing matched in the places that can be searched"))
    } else {
        Err(Exit::Failed.with("nothing matched, but the search was not complete"))
    }
}

fn section<const N: usize>(
    title: &str,
    head: [&str; N],
    list: &Value,
    row: impl Fn(&Value) -> [String; N],
) -> io::Result<()> {
    if items(list).is_empty() {
        return Ok(());
    }
    writeln!(io::stdout(), "{title}")?;
    print_table(head, items(list).iter().map(row))?;
    writeln!(io::stdout())
}

fn show(found: &Value) -> io::Result<()> {
    section("Dead letters", dead::HEAD, &found["dead_letters"], |letter| dead::row(letter, ""))?;
    if let letters = items(&found["dead_letters"])
        && (1..=MAX_COMMANDS_SHOWN).contains(&letters.len())
    {
        let commands: Vec<String> = letters.iter().filter_map(redrive_command).collect();
        writeln!(io::stdout(), "To redrive\n{}\n", commands.join("\n"))?;
    }
    section("Leased to a consumer", ["ID", "BROKER", "QUEUE", "UNTIL", "REPLICA"], &found["leases"], |lease| {
        let field = |name| brief(&lease[name], 60);
        [field("id"), field("broker"), field("queue"), short_time(&lease["expires_at"]), field("replica")]
    })?;
    let title = "In the journal (confirmed means only that the broker took it)";
    section(title, messages::HEAD, &found["journal"], messages::row)?;
    if found["truncated"] == true {
        note!("more matched than these; add a word, or raise --max");
    }
    section("Places", ["PLACE", "OF", "OUTCOME", "NOTE"], &found["places"], |place| {
        ["place", "subject", "outcome", "detail"].map(|name| plain(&place[name]))
    })
}

fn redrive_command(letter: &Value) -> Option<String> {
    let [broker, position, queue] = ["broker", "position", "queue"].map(|name| letter[name].as_str());
    let words = ["consign", "dead", "redrive", "--broker", broker?, "--position", position?, "--", queue?];
    Some(escape(&shlex::try_join(words).ok()?))
}
