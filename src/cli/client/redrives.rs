//! `consign dead redrive --background` and `consign dead redrives`.

use clap::{Args, value_parser};
use reqwest::Method;

use super::{
    answer::Answer,
    remote::{Remote, SEARCH_TIMEOUT, parse_name},
};
use crate::{
    api::model::{
        dead::RemoveBody,
        redrives::{RedriveBody, RedriveList, RedriveView},
    },
    cli::{
        Exit, Failure, note,
        terminal::{escape, plain, print_json, print_table, short_time},
    },
};

#[derive(Args)]
#[command(next_help_heading = "In the background")]
pub struct Background {
    /// Leave the work to the gateway, and return once it has counted the letters. See `consign dead redrives`.
    #[arg(long, conflicts_with = "snapshot")]
    pub background: bool,
    /// Redrive at most this many a second.
    #[arg(long, requires = "background", value_name = "N", value_parser = value_parser!(u32).range(1..))]
    rate: Option<u32>,
    /// Send them to this queue, instead of the one that each died in.
    #[arg(long, requires = "background", value_name = "QUEUE", value_parser = parse_name)]
    to: Option<String>,
}

impl Background {
    pub async fn start(self, remote: &Remote, queue: &str, selection: RemoveBody, json: bool) -> Result<(), Failure> {
        let common = RedriveBody::with_filter(selection.filter(None));
        let RemoveBody { all, max, ids, positions, cause, reason, text, .. } = selection;
        let body = RedriveBody {
            all,
            max,
            rate: self.rate,
            destination: self.to,
            ids,
            positions,
            cause,
            reason,
            text,
            ..common
        };
        let started = remote.post(&["queues", queue, "dead", "redrives"], &body).within(SEARCH_TIMEOUT).send().await?;
        print(&[started], json)
    }
}

pub async fn list(remote: &Remote, queue: &str, json: bool) -> Result<(), Failure> {
    let list: RedriveList<_> = remote.get(&["queues", queue, "dead", "redrives"]).read().await?;
    print(&list.redrives, json)?;
    if !list.complete {
        return Err(Exit::Unavailable.with("a replica did not answer, so its redrives are missing"));
    }
    if list.redrives.is_empty() && !json {
        note!("there are none");
    }
    Ok(())
}

pub async fn cancel(remote: &Remote, queue: &str, id: &str, json: bool) -> Result<(), Failure> {
    print(&[remote.call(Method::DELETE, &["queues", queue, "dead", "redrives", id]).send().await?], json)
}

fn print(redrives: &[Answer<RedriveView>], json: bool) -> Result<(), Failure> {
    let row = |it: &Answer<RedriveView>| {
        [
            plain(&it.id),
            short_time(Some(it.started_at)),
            plain(&it.state),
            format!("{} of {}", it.count, it.total),
            it.rate.map(|rate| format!("{rate}/s")).unwrap_or_default(),
            escape(it.destination.as_deref().unwrap_or_default()),
            escape(it.error.as_deref().unwrap_or_default()),
        ]
    };
    match json {
        true => redrives.iter().try_for_each(print_json)?,
        false => print_table(["ID", "STARTED", "STATE", "REDRIVEN", "RATE", "TO", "ERROR"], redrives.iter().map(row))?,
    }
    for redrive in redrives.iter().filter(|it| it.truncated == Some(true)) {
        note!("{} did not count all the dead letters; start another for the rest", plain(&redrive.id));
    }
    Ok(())
}
