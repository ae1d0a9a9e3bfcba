//! `consign status`.

use std::io::{self, Write};

use bytesize::ByteSize;
use clap::Args;

use super::{answer::Answer, connection::Connection};
use crate::{
    api::model::{BrokerStatus, Status},
    cli::{
        Failure,
        terminal::{escape, plain, print_json, print_rows, print_table, short_time},
    },
};

/// Show the gateway's brokers, journal, replicas and alerts.
#[derive(Args)]
#[command(after_help = "Examples:\n  consign status\n  consign status --json | jq .journal.bytes")]
pub struct StatusArgs {
    /// Print JSON.
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    connection: Connection,
}

pub async fn run(StatusArgs { json, connection }: StatusArgs) -> Result<(), Failure> {
    let status: Answer<Status> = connection.open()?.get(&["status"]).read().await?;
    Ok(if json { print_json(&status) } else { print(&status) }?)
}

fn print(status @ Status { journal, .. }: &Status) -> io::Result<()> {
    let state = match (status.drained, status.draining) {
        (true, _) => "drained",
        (_, true) => "draining",
        _ if status.brokers.iter().any(|broker| broker.problem.is_none() && !broker.caught_up) => {
            "up, and behind the shared log"
        }
        _ => "up",
    };
    let version = plain(&status.version);
    let share = |used, limit| format!("{} of {}", ByteSize(used), ByteSize(limit));
    let summary = [
        ("Gateway", format!("{state}, version {version}, started {}", short_time(status.started_at))),
        ("Clients", format!("connections {}, leases {}", status.connections, status.leases)),
        (
            "Journal",
            format!("{}, with {} free on disk", share(journal.bytes, journal.max_bytes), ByteSize(journal.free_bytes)),
        ),
        ("Retained copies", share(journal.spare_bytes, journal.max_spare_bytes)),
        ("Keys", format!("{} of {}", journal.keys, journal.max_keys)),
        ("Backlog", journal.oldest_pending_at.map_or("none".into(), |oldest| format!("since {}", short_time(oldest)))),
    ];
    print_rows(&summary.map(|(name, value)| [name.into(), value]))?;

    let head = ["BROKER", "LINKS", "PENDING", "PARKED", "TRACKED", "OVERDUE", "PROBLEM"];
    section(head, status.brokers.iter().map(broker_row).collect())?;
    let own = status.node.as_ref().map(|node| [escape(node), "(this one)".into(), state.into(), version, "-".into()]);
    let peers = status
        .peers
        .iter()
        .map(|it| [plain(&it.node), plain(&it.address), plain(&it.state), plain(&it.version), plain(&it.problem)]);
    section(["REPLICA", "ADDRESS", "STATE", "VERSION", "PROBLEM"], own.into_iter().chain(peers).collect())?;
    let away = status.away.iter().map(|it| {
        let [pending, parked, tracked, unshared] =
            [it.pending, it.parked, it.tracked, it.unshared].map(|count| count.to_string());
        [plain(&it.node), short_time(it.reported_at), pending, parked, tracked, unshared]
    });
    section(["AWAY", "REPORTED", "PENDING", "PARKED", "TRACKED", "UNSHARED"], away.collect())?;
    let alerts = status.alerts.iter().map(|it| [&it.alert, &it.subject, &it.detail].map(plain));
    section(["ALERT", "SUBJECT", "DETAIL"], alerts.collect())
}

fn section<const N: usize>(head: [&str; N], rows: Vec<[String; N]>) -> io::Result<()> {
    if !rows.is_empty() {
        writeln!(io::stdout())?;
    }
    print_table(head, rows)
}

fn broker_row(broker @ BrokerStatus { links, .. }: &BrokerStatus) -> [String; 7] {
    let links = match links.values().next() {
        None => "-".into(),
        Some(first) if links.values().all(|state| state == first) => escape(first),
        Some(_) => links.iter().map(|(role, state)| escape(&format!("{role} {state}"))).collect::<Vec<_>>().join(", "),
    };
    let [pending, parked, tracked, overdue] =
        [broker.pending, broker.parked, broker.tracked, broker.overdue].map(|count| count.to_string());
    [plain(&broker.name), links, pending, parked, tracked, overdue, plain(&broker.problem)]
}
