//! `consign queues`.

use std::time::Duration;

use clap::Args;
use serde_json::{Value, json};

use super::{
    connection::Connection,
    listing::LARGEST_PAGE,
    remote::{Remote, items, parse_name},
};
use crate::{
    cli::{
        Exit, Failure, note,
        terminal::{plain, print_json, print_table},
    },
    message::duration,
};

/// Show how many messages are ready, leased and dead in each queue.
#[derive(Args)]
#[command(after_help = "Examples:\n  consign queues --prefix shop-\n  consign queues orders --json | jq .ready")]
pub struct QueuesArgs {
    /// Any queues on the broker [default: those that the gateway knows of].
    #[arg(value_name = "QUEUE", value_parser = parse_name)]
    names: Vec<String>,
    /// Only those whose names start with this.
    #[arg(long, value_name = "TEXT", conflicts_with = "names")]
    prefix: Option<String>,
    /// Print JSON, a queue a line.
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    connection: Connection,
}

pub async fn run(QueuesArgs { names, prefix, json, connection }: QueuesArgs) -> Result<(), Failure> {
    let (remote, mut queues) = (connection.open()?, Vec::new());
    if names.is_empty() {
        queues = list(&remote, prefix.as_deref()).await?;
    }
    for name in &names {
        queues.push(remote.get(&["queues", name]).read().await?);
    }
    if json {
        return Ok(queues.iter().try_for_each(print_json)?);
    }
    if queues.is_empty() {
        let such = if prefix.is_some() { "such " } else { "" };
        note!("the gateway knows of no {such}queue that you may inspect; name one to look it up on the broker");
    }
    let head = [
        "QUEUE",
        "READY",
        "LEASED",
        "DEAD",
        "CONSUMERS",
        "VISIBILITY",
        "MAX DELIVERIES",
        "OLDEST",
        "PAUSED",
        "SCHEDULED",
    ];
    print_table(head, queues.iter().map(row))?;
    if queues.iter().any(|queue| queue["dead_shared"] == true) {
        note!("* includes the letters of other queues that have the same dead-letter queue");
    }
    Ok(())
}

/// The queues of every page.
pub async fn list(remote: &Remote, prefix: Option<&str>) -> Result<Vec<Value>, Failure> {
    let (mut queues, mut cursor, mut max) = (Vec::new(), Value::Null, LARGEST_PAGE);
    loop {
        match remote
            .get(&["queues"])
            .query(&json!({ "prefix": prefix, "cursor": cursor, "max": (max > 0).then_some(max) }))
            .read()
            .await
        {
            // The gateway's limit on a page may be lower.
            Err(failure) if max > 0 && failure.exit() == Exit::Usage => max /= 10,
            page => {
                let mut page = page?;
                queues.extend_from_slice(items(&page["queues"]));
                cursor = page["next"].take();
                if cursor.is_null() {
                    return Ok(queues);
                }
            }
        }
    }
}

fn row(queue: &Value) -> [String; 10] {
    let (field, policy) = (|name| plain(&queue[name]), |name| plain(&queue["policy"][name]));
    let count = |name| if queue["uncounted"] == true { "?".into() } else { field(name) };
    let ready = if queue["exists"] == false { "missing".into() } else { count("ready") };
    let dead = field("dead") + if queue["dead_shared"] == true { "*" } else { "" };
    let age = queue["oldest_age_seconds"].as_u64().map(Duration::from_secs);
    let oldest = age.map_or("?".into(), |age| duration::show(age).replace(' ', ""));
    let paused = if queue["paused"] == true { "yes" } else { "no" }.into();
    let (visibility, attempts) = (policy("visibility"), policy("max_deliveries"));
    [
        field("name"),
        ready,
        field("leased"),
        dead,
        count("consumers"),
        visibility,
        attempts,
        oldest,
        paused,
        field("scheduled"),
    ]
}
