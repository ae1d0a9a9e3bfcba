//! `consign find`.

use std::{
    io::{self, Write},
    time::Duration,
};

use clap::{Args, value_parser};

use super::{answer::Answer, connection::Connection, dead, parse_duration, remote::SEARCH_TIMEOUT};
use crate::{
    api::model::find::{FindQuery, FindingsView, FoundLetterView},
    cli::{
        Exit, Failure, note,
        terminal::{brief, counted, escape, plain, print_json, print_rows, print_table, short_time},
    },
    gateway::{HistoryEntry, MatchedBy, MessageHistory, Place, QueueHistory},
    message::duration::HumanDuration,
};

/// With more matches than this, the search is too wide to show each one's history, or to redrive them one by one.
const MAX_IN_DETAIL: usize = 5;

/// Find a message, and show where it is and what has happened to it.
#[derive(Args)]
#[command(after_help = "Examples:
  consign find 01a…
  consign find order-4711 declined")]
pub struct FindArgs {
    /// A gateway id, a message id, a correlation id or a key, or words from those. For a dead letter, also from its body or reason.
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
    if !found.messages.is_empty() {
        Ok(())
    } else if found.complete {
        Err(Exit::NotFound.with(
            "nothing matched in the places that can be searched. It may be ready in a queue, be acked, be with an AMQP \
             consumer, or never have been accepted. A queue's `track` makes the gateway keep a record of each message",
        ))
    } else {
        Err(Exit::Failed.with("nothing matched, but the search was not complete"))
    }
}

fn show(found: &FindingsView) -> io::Result<()> {
    let (by_id, by_text) = found.messages.split_at(found.messages.partition_point(|it| it.matched_by == MatchedBy::Id));
    if by_id.len() <= MAX_IN_DETAIL {
        by_id.iter().try_for_each(show_history)?;
    } else {
        show_briefly(&format!("{} have that id", counted(by_id.len() as u64, "message")), by_id)?;
    }
    if !by_text.is_empty() {
        let others =
            if by_id.is_empty() { "No message was found with that id. These" } else { "Other messages, which" };
        show_briefly(&format!("{others} only contain the text"), by_text)?;
    }
    let best = found.messages.first().map(|message| message.matched_by);
    let letters: Vec<_> = found.dead_letters.iter().filter(|letter| Some(letter.matched_by) == best).collect();
    if (1..=MAX_IN_DETAIL).contains(&letters.len()) {
        let caution = if by_id.is_empty() { ", once you have checked that it is the one" } else { "" };
        writeln!(io::stdout(), "To redrive a dead letter{caution}")?;
        print_table(dead::HEAD, letters.iter().map(|found| dead::row(&found.letter, "")))?;
        writeln!(io::stdout(), "{}\n", Vec::from_iter(letters.into_iter().filter_map(redrive_command)).join("\n"))?;
    }
    if found.truncated {
        note!("more matched than these; add a word, or raise --max");
    }
    writeln!(io::stdout(), "Places")?;
    let row = |place: &Place| [&place.place, &place.subject, &place.outcome, &place.detail].map(plain);
    print_table(["PLACE", "OF", "OUTCOME", "NOTE"], found.places.iter().map(row))
}

/// The ids that its publisher gave it.
fn own_ids(message: &MessageHistory) -> String {
    let ids = [&message.message_id, &message.correlation_id, &message.idempotency_key];
    Vec::from_iter(ids.into_iter().filter(|id| id.is_some() && **id != message.id).map(|id| brief(id, 60))).join(", ")
}

fn place_of(message: &MessageHistory, queue: &QueueHistory) -> String {
    match &queue.queue {
        Some(name) => format!("queue {}", escape(name)),
        None if message.queues.len() > 1 => {
            format!("any other queue that exchange {} may route to", plain(&message.exchange))
        }
        None => format!("the queues of exchange {}", plain(&message.exchange)),
    }
}

fn show_briefly(title: &str, messages: &[MessageHistory]) -> io::Result<()> {
    let row = |message: &MessageHistory| {
        let stages =
            message.queues.iter().map(|queue| format!("{}: {}", place_of(message, queue), escape(&queue.stage)));
        [brief(&message.id, 60), own_ids(message), plain(&message.broker), Vec::from_iter(stages).join("; ")]
    };
    writeln!(io::stdout(), "{title}")?;
    print_table(["ID", "ITS OWN IDS", "BROKER", "STAGE"], messages.iter().map(row))?;
    writeln!(io::stdout())
}

fn show_history(message: &MessageHistory) -> io::Result<()> {
    let entries = |history: &[HistoryEntry]| {
        let row = |it: &HistoryEntry| {
            let attempt = it.attempt.map(|attempt| format!(", attempt {attempt}")).unwrap_or_default();
            let reason = it.reason.as_deref().map(|reason| format!(": {}", escape(reason))).unwrap_or_default();
            [format!("  {}", short_time(it.at)), format!("{}{attempt}{reason}", escape(&it.event))]
        };
        print_rows(&Vec::from_iter(history.iter().map(row)))
    };
    let (id, broker) = (plain(&message.id), plain(&message.broker));
    writeln!(io::stdout(), "{}", format!("Message {id} on broker {broker}  {}", own_ids(message)).trim_end())?;
    entries(&message.history)?;
    for queue in &message.queues {
        let behind = queue.group.as_deref().map(|group| format!(", for an earlier message of group {}", escape(group)));
        writeln!(
            io::stdout(),
            "For {}: {}{}",
            place_of(message, queue),
            escape(&queue.stage),
            behind.unwrap_or_default()
        )?;
        entries(&queue.history)?;
        if !queue.possibilities.is_empty() {
            let all = Vec::from_iter(queue.possibilities.iter().map(|name| possibility(name))).join("; or ");
            let tracking = match queue.tracked {
                true => "It is tracked, and the gateway has heard of no ack.".into(),
                false => tracking_advice(&message.broker, queue.queue.as_deref()),
            };
            writeln!(io::stdout(), "  It may be {all}.\n  {tracking}")?;
        }
    }
    writeln!(io::stdout())
}

fn tracking_advice(broker: &str, queue: Option<&str>) -> String {
    let words = |queue| ["consign", "queue", "update", "--broker", broker, "--track", "10m", "--", queue];
    match queue.and_then(|queue| shlex::try_join(words(queue)).ok()) {
        Some(command) => format!("To record the acks of later messages: {}", escape(&command)),
        None => "To record the acks of later messages, set `track` on its queues.".into(),
    }
}

fn possibility(name: &str) -> String {
    match name {
        "amqp-consumer" => "taken by an AMQP consumer".into(),
        "removed" => "purged, discarded or expired".into(),
        name => escape(name),
    }
}

fn redrive_command(FoundLetterView { broker, queue, letter, .. }: &FoundLetterView) -> Option<String> {
    let words = ["consign", "dead", "redrive", "--broker", broker, "--position", &letter.position, "--", queue];
    Some(escape(&shlex::try_join(words).ok()?))
}
