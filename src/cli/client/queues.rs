//! `consign queues`.

use std::time::Duration;

use clap::Args;

use super::{
    answer::Answer,
    connection::Connection,
    listing::LARGEST_PAGE,
    remote::{Remote, parse_name},
};
use crate::{
    api::model::queue::{QueueList, QueueListQuery, QueueView},
    cli::{
        Exit, Failure, note,
        terminal::{escape, plain, print_json, print_table, short_time},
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
    /// Only those whose names contain this, in any letter case.
    #[arg(long, value_name = "TEXT", conflicts_with = "names")]
    contains: Option<String>,
    /// Print JSON, a queue a line.
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    connection: Connection,
}

pub async fn run(QueuesArgs { names, prefix, contains, json, connection }: QueuesArgs) -> Result<(), Failure> {
    let remote = connection.open()?;
    let mut queues = Vec::new();
    if names.is_empty() {
        queues = list(&remote, prefix.as_deref(), contains.as_deref()).await?;
    }
    for name in &names {
        queues.push(remote.get(&["queues", name]).read().await?);
    }
    if json {
        return Ok(queues.iter().try_for_each(print_json)?);
    }
    if queues.is_empty() {
        let such = if prefix.or(contains).is_some() { "such " } else { "" };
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
        "RETRYING",
        "BLOCKED GROUPS",
    ];
    print_table(head, queues.iter().map(|queue| row(queue)))?;
    queues.iter().for_each(|queue| note_push(queue));
    if queues.iter().any(|queue| queue.dead_shared == Some(true)) {
        note!("* includes the letters of other queues that have the same dead-letter queue");
    }
    if queues.iter().any(|queue| queue.incomplete == Some(true)) {
        note!("a running gateway has not said what it holds, so some counts may be too low");
    }
    Ok(())
}

/// The queues of every page.
pub async fn list(
    remote: &Remote,
    prefix: Option<&str>,
    contains: Option<&str>,
) -> Result<Vec<Answer<QueueView<'static>>>, Failure> {
    let mut queues = Vec::new();
    let mut query = QueueListQuery {
        prefix: prefix.unwrap_or_default().into(),
        contains: contains.unwrap_or_default().into(),
        max: Some(LARGEST_PAGE as u32),
        ..Default::default()
    };
    loop {
        let page: QueueList<_> = match remote.get(&["queues"]).query(&query).read().await {
            // The gateway's limit on a page may be lower.
            Err(failure) if query.max.is_some() && failure.exit() == Exit::Usage => {
                query.max = query.max.map(|max| max / 10).filter(|max| *max > 0);
                continue;
            }
            page => page?,
        };
        queues.extend(page.queues);
        let Some(next) = page.next else { return Ok(queues) };
        query.cursor = next;
    }
}

/// A list has no push status, so this shows only for a queue that was named.
fn note_push(queue: &QueueView) {
    let Some((push, status)) = queue.policy.push.as_ref().zip(queue.push_status.as_ref()) else { return };
    let problem = status.problem.as_ref().map(|problem| format!(" ({problem})")).unwrap_or_default();
    let last = status.last_answer.as_ref().map(|it| format!("; last answer at {}: {}", short_time(it.at), it.detail));
    let (state, last) = (status.state.name(), last.unwrap_or_default());
    note!("{}", escape(&format!("{} pushes to {}: {state}{problem}{last}", queue.name, push.endpoint)));
}

fn row(queue: &QueueView) -> [String; 12] {
    let count = |count: usize| if queue.uncounted == Some(true) { "?".into() } else { count.to_string() };
    let age = queue.oldest_age_seconds.map(Duration::from_secs);
    [
        plain(&queue.name),
        if queue.exists { count(queue.ready) } else { "missing".into() },
        queue.leased.to_string(),
        format!("{}{}", queue.dead, if queue.dead_shared == Some(true) { "*" } else { "" }),
        count(queue.consumers),
        plain(&queue.policy.visibility),
        queue.policy.max_deliveries.to_string(),
        age.map_or("?".into(), |age| duration::show(age).replace(' ', "")),
        if queue.paused { "yes" } else { "no" }.into(),
        queue.scheduled.to_string(),
        queue.retrying.to_string(),
        if queue.ordered { queue.window.as_ref().map_or(0, |it| it.groups_blocked).to_string() } else { "-".into() },
    ]
}
