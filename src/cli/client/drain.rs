//! `consign drain`.

use std::{
    io::{self, Write},
    time::Duration,
};

use clap::Args;
use reqwest::Method;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use super::{answer::Answer, connection::Connection, messages, parse_duration, remote::Remote};
use crate::{
    api::model::{
        BrokerStatus, Status,
        messages::{MessageListQuery, MessagePage, StatusView},
    },
    cli::{
        Exit, Failure, note,
        terminal::{plain, print_json, print_table},
    },
};

const POLL_EVERY: Duration = Duration::from_millis(250);
const POLL_WITHIN: Duration = Duration::from_secs(10);
const REPORT_EVERY: Duration = Duration::from_secs(5);
/// With this many probes, a random load balancer over two replicas goes undetected about once in 2,000 runs.
const PROBES: usize = 12;
const LISTED_IN_EACH_STATE: usize = 10;

/// Make one replica stop taking work, and wait until it holds nothing that would be stranded.
///
/// The replica hands its messages to the others. It exits with 0 only when no lease and no message is left. Otherwise it lists
/// those, and the replica goes on draining. --url must be the replica's own address, not a load balancer's.
#[derive(Args)]
#[command(after_help = "Examples:
  consign drain --url http://10.0.0.3:8470 --timeout 10m
  consign drain --url http://10.0.0.3:8470 --cancel")]
pub struct DrainArgs {
    /// Give up after this long.
    #[arg(long, default_value = "5m", value_name = "DURATION", value_parser = parse_duration)]
    timeout: Duration,
    /// Make it take work again.
    #[arg(long, conflicts_with = "timeout")]
    cancel: bool,
    /// Print JSON.
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    connection: Connection,
}

/// What a replica still holds.
struct Remaining([(&'static str, u64); 6]);

impl Remaining {
    fn of(status: &Status) -> Self {
        let sum = |count: fn(&BrokerStatus) -> u64| status.brokers.iter().map(count).sum();
        Self([
            ("leased", status.leases),
            ("lease copies", status.lease_copies),
            ("pending", sum(|it| it.pending)),
            ("tracked", sum(|it| it.tracked)),
            ("parked", sum(|it| it.parked)),
            ("overdue", sum(|it| it.overdue)),
        ])
    }

    fn kinds(&self) -> impl Iterator<Item = (&'static str, u64)> {
        self.0.into_iter().filter(|(_, count)| *count > 0)
    }

    /// Whether only an operator can finish the drain. Parked and overdue messages leave only for another replica.
    fn is_stuck(&self, status: &Status) -> bool {
        let has_receiver = status.peers.iter().any(|peer| peer.state == "up");
        !has_receiver
            && self.kinds().next().is_some()
            && self.kinds().all(|(kind, _)| matches!(kind, "parked" | "overdue"))
    }

    fn describe(&self) -> String {
        let parts: Vec<String> = self.kinds().map(|(kind, count)| format!("{count} {kind}")).collect();
        if parts.is_empty() { "publishes in flight, or events for the shared log".into() } else { parts.join(", ") }
    }
}

pub async fn run(DrainArgs { timeout, cancel, json, mut connection }: DrainArgs) -> Result<(), Failure> {
    // A replica is drained for all of its brokers.
    connection.broker = None;
    let remote = connection.open()?.reconnecting();
    check_one_replica(&remote).await?;
    if cancel {
        let status: Answer<Status> = remote.call(Method::DELETE, &["drain"]).send().await?;
        let name = name(&status);
        return Ok(if json { print_json(&status) } else { writeln!(io::stdout(), "{name} takes work again") }?);
    }
    let status = watch(&remote, remote.call(Method::POST, &["drain"]).send().await?, timeout).await?;
    let left = Remaining::of(&status);
    let drained = status.drained;
    let messages = first_messages(&remote, &left).await;
    if json {
        let left: Value = left.0.into_iter().collect();
        print_json(&json!({ "node": status.node, "drained": drained, "left": left, "messages": messages }))?;
    } else if drained {
        let name = name(&status);
        writeln!(io::stdout(), "{name} is drained, and can be stopped")?;
        if let scheduled @ 1.. = status.brokers.iter().map(|it| it.scheduled).sum::<u64>()
            && status.node.is_none()
        {
            note!(
                "it has {scheduled} scheduled messages; they are delivered without it, but a new gateway can list or cancel them only if it runs beside this one first"
            );
        }
    } else {
        print_table(messages::HEAD, messages.iter().map(|message| messages::row(message)))?;
    }
    if drained { Ok(()) } else { Err(Failure::Run(advice(&status, &left))) }
}

fn name(status: &Status) -> String {
    status.node.as_ref().map_or("the gateway".into(), |node| format!("replica {}", plain(node)))
}

/// Refuses a load balancer's address, because an arbitrary replica would be drained.
async fn check_one_replica(remote: &Remote) -> Result<(), Failure> {
    let first: Status = remote.get(&["status"]).read().await?;
    for _ in 1..PROBES {
        let next: Status = remote.get(&["status"]).read().await?;
        if (&next.node, &next.started_at) != (&first.node, &first.started_at) {
            let both = match next.node == first.node {
                true => "two processes".into(),
                false => format!("both {} and {}", name(&first), name(&next)),
            };
            return Err(Exit::Usage.with(format!(
                "{both} answer at --url, so it is a load balancer's. Nothing was changed; give one replica's own address"
            )));
        }
    }
    Ok(())
}

/// Returns the last status, once it is drained or stuck or the time is up.
async fn watch(remote: &Remote, first: Status, timeout: Duration) -> Result<Status, Failure> {
    let deadline = Instant::now() + timeout;
    let mut report_at = Instant::now();
    let mut status = first.clone();
    loop {
        check_same_drain(&first, &status).map_err(Failure::Run)?;
        let left = Remaining::of(&status);
        if status.drained || left.is_stuck(&status) || Instant::now() >= deadline {
            return Ok(status);
        }
        if Instant::now() >= report_at {
            note!("{} is draining; left: {}", name(&status), left.describe());
            report_at = Instant::now() + REPORT_EVERY;
        }
        sleep(POLL_EVERY).await;
        status = remote.get(&["status"]).within(POLL_WITHIN).send_with_retries(deadline).await.map_err(|fault| {
            let (name, left) = (name(&first), left.describe());
            Failure::Run(format!("{name} is not known to be drained: {fault}. Last left: {left}"))
        })?;
    }
}

fn check_same_drain(first: &Status, now: &Status) -> Result<(), String> {
    let subject = name(first);
    if now.node != first.node {
        Err(format!(
            "{subject} began to drain, but now {} answers, so --url is a load balancer's. Give {subject}'s own \
             address, and go on or --cancel there",
            name(now)
        ))
    } else if now.started_at != first.started_at {
        Err(format!("{subject} has restarted and takes work again, or --url is a load balancer's; it is not drained"))
    } else if !now.draining {
        Err(format!("{subject} takes work again, because the drain was cancelled"))
    } else {
        Ok(())
    }
}

async fn first_messages(remote: &Remote, left: &Remaining) -> Vec<Answer<StatusView<'static>>> {
    let mut messages = Vec::new();
    for (state, _) in left.kinds().filter(|(kind, _)| messages::STATES.contains(kind)) {
        let query = MessageListQuery { state: Some(state.into()), local: true, ..Default::default() };
        match remote.get(&["messages"]).query(&query).send::<MessagePage<_>>().await {
            Ok(page) => messages.extend(page.messages.into_iter().take(LISTED_IN_EACH_STATE)),
            Err(fault) => note!("cannot list the {state} messages: {fault}"),
        }
    }
    messages
}

fn advice(status: &Status, left: &Remaining) -> String {
    let mut lines = vec![format!("{} is not drained; left: {}", name(status), left.describe())];
    lines.extend(left.kinds().map(|(kind, _)| {
        let remedy = match kind {
            "leased" => {
                "they end when consumers settle them, which they can do through another gateway once it has stopped"
            }
            "lease copies" => "their leases have ended, and each is dropped within 3 minutes",
            "pending" => "they leave when the broker takes them, or by `consign messages cancel`; see `consign status`",
            "tracked" => "the broker has them, and their retained copies leave when they are consumed",
            _ => {
                "`consign messages list --local` lists them, for `consign messages retry` or `consign messages cancel`"
            }
        };
        format!("  {kind}: {remedy}")
    }));
    lines.push(
        "Then drain again. Or stop it, and move its journal into another with `consign journal export` and `consign \
         journal import`.\nIt takes no work until it restarts, or until `consign drain --cancel`."
            .into(),
    );
    lines.join("\n")
}
