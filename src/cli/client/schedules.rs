//! `consign schedules …`.

use std::{
    ffi::OsString,
    io::{self, Read, Write},
    path::PathBuf,
};

use clap::{ArgGroup, Args, Subcommand};
use reqwest::Method;
use serde_json::{Value, json};

use super::{
    answer::Answer,
    connection::Connection,
    listing::{ListPrinter, ListQuery, Page},
    publish::{Message, open},
    remote::parse_name,
};
use crate::{
    api::model::schedules::{ScheduleList, ScheduleListQuery, ScheduleSettings, ScheduleView},
    cli::{
        Failure,
        terminal::{escape, print_json, print_rows, short_time},
    },
    json::{BatchMessage, body_view},
};

/// More than a schedule's limit, so that the gateway names that.
const MAX_BODY_READ: u64 = 1 << 20;

/// Set, list, pause or delete the messages that recur.
#[derive(Args)]
#[command(after_help = "Examples:
  consign schedules set nightly --cron '30 2 * * *' --timezone Europe/Paris --queue reports 'run'
  consign schedules list
  consign schedules pause nightly")]
pub struct SchedulesArgs {
    #[command(subcommand)]
    action: Action,
    /// Print JSON, a schedule a line.
    #[arg(long, global = true)]
    json: bool,
    #[command(flatten)]
    connection: Connection,
}

#[derive(Subcommand)]
enum Action {
    /// List the schedules, each with its next time and its last outcome.
    #[command(after_help = "Example:\n  consign schedules list --prefix shop-")]
    List {
        /// Only those whose names start with this.
        #[arg(long, value_name = "TEXT")]
        prefix: Option<String>,
        /// The most to list.
        #[arg(long, default_value = "1000", value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
        max: u32,
    },
    /// Show one, with its next five times.
    #[command(after_help = "Example:\n  consign schedules show nightly")]
    Show(Name),
    /// Create or replace one. It runs with the grants of this token.
    #[command(after_help = "Example:\n  consign schedules set nightly --cron '30 2 * * *' --queue reports 'run'")]
    Set(Box<Set>),
    /// Publish nothing for it until it is resumed.
    #[command(after_help = "Example:\n  consign schedules pause nightly")]
    Pause(Name),
    /// End a pause. What would have occurred during it is not published.
    #[command(after_help = "Example:\n  consign schedules resume nightly")]
    Resume(Name),
    /// Delete one. The messages that it has published stay.
    #[command(after_help = "Example:\n  consign schedules delete nightly")]
    Delete(Name),
}

#[derive(Args)]
struct Name {
    /// The schedule.
    #[arg(value_parser = parse_name)]
    name: String,
}

#[derive(Args)]
#[command(group = ArgGroup::new("destination").required(true).args(["queue", "exchange"]))]
#[command(mut_arg("deliver_at", |option| option.hide(true)))]
#[command(mut_arg("group", |option| option.help("The group, within which an ordered queue keeps the order")))]
struct Set {
    #[command(flatten)]
    schedule: Name,
    /// The body [default: standard input].
    #[arg(conflicts_with = "file")]
    body: Option<OsString>,
    /// Read the body from this file.
    #[arg(long, short)]
    file: Option<PathBuf>,
    /// Minute, hour, day of the month, month and day of the week. With six fields, the first is the second.
    #[arg(long, value_name = "EXPRESSION")]
    cron: String,
    /// An IANA zone, such as Europe/Paris [default: UTC].
    #[arg(long, value_name = "ZONE")]
    timezone: Option<String>,
    #[command(flatten)]
    message: Message,
}

impl ListQuery for ScheduleListQuery {
    type Item = ScheduleView;
    type Page = ScheduleList<Answer<ScheduleView>>;

    fn ask_for(&mut self, cursor: String, max: Option<u32>) {
        (self.cursor, self.max) = (cursor, max);
    }

    fn read(page: Self::Page) -> Page<ScheduleView> {
        Page { items: page.schedules, next: page.next, total: Some(page.total), is_truncated: false }
    }
}

pub async fn run(SchedulesArgs { action, json, connection }: SchedulesArgs) -> Result<(), Failure> {
    let remote = connection.open()?;
    let call = match action {
        Action::List { prefix, max } => {
            let head = ["SCHEDULE", "CRON", "TIMEZONE", "TO", "STATE", "NEXT", "LAST", "PROBLEM"];
            let query = ScheduleListQuery { prefix: prefix.unwrap_or_default(), ..ScheduleListQuery::default() };
            return ListPrinter { head, row: &row, max, json }.print(&remote, &["schedules"], vec![query]).await;
        }
        Action::Delete(Name { name }) => {
            let answer: Value = remote.call(Method::DELETE, &["schedules", &name]).send().await?;
            return Ok(if json { print_json(&answer) } else { writeln!(io::stdout(), "{} deleted", escape(&name)) }?);
        }
        Action::Show(Name { name }) => remote.get(&["schedules", &name]),
        Action::Pause(Name { name }) => remote.post(&["schedules", &name, "pause"], &json!({})),
        Action::Resume(Name { name }) => remote.post(&["schedules", &name, "resume"], &json!({})),
        Action::Set(set) => {
            let Set { schedule, body, file, cron, timezone, message } = *set;
            let mut bytes = Vec::new();
            open(body, file)?.0.take(MAX_BODY_READ).read_to_end(&mut bytes)?;
            let (body, encoding) = body_view(&bytes, None);
            let message = BatchMessage { body: Some(body.into()), body_encoding: Some(encoding), ..message.into() };
            remote.call(Method::PUT, &["schedules", &schedule.name]).json(&ScheduleSettings { cron, timezone, message })
        }
    };
    let schedule: Answer<ScheduleView> = call.send().await?;
    Ok(if json { print_json(&schedule) } else { print_one(&schedule) }?)
}

fn row(schedule: &ScheduleView) -> [String; 8] {
    let destination = match &schedule.message {
        BatchMessage { queue: Some(queue), .. } => format!("queue {queue}"),
        BatchMessage { exchange, .. } => format!("exchange {}", exchange.as_deref().unwrap_or_default()),
    };
    let last = schedule.last.as_ref();
    let problem = schedule.problem.as_deref().or(last.and_then(|last| last.error.as_deref()));
    [
        escape(&schedule.name),
        escape(&schedule.cron),
        escape(&schedule.timezone),
        escape(&destination),
        escape(&schedule.state),
        short_time(schedule.next.first().copied()),
        last.map(|last| format!("{} {}", short_time(last.time), escape(&last.state))).unwrap_or_default(),
        escape(problem.unwrap_or_default()),
    ]
}

fn print_one(schedule: &ScheduleView) -> io::Result<()> {
    let [name, cron, timezone, destination, state, _, last, problem] = row(schedule);
    let known = [("name", name), ("cron", cron), ("timezone", timezone), ("to", destination), ("state", state)];
    let next =
        schedule.next.iter().enumerate().map(|(at, time)| (if at == 0 { "next" } else { "" }, short_time(*time)));
    let rows = known.into_iter().chain([("problem", problem), ("last", last)]).chain(next);
    print_rows(
        &rows.filter(|(_, value)| !value.is_empty()).map(|(label, value)| [label.into(), value]).collect::<Vec<_>>(),
    )
}
