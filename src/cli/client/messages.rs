//! `consign messages …`.

use std::io::{self, Write};

use clap::{Args, Subcommand, builder::PossibleValuesParser, value_parser};
use futures_util::TryFutureExt;
use reqwest::Method;
use serde::{Serialize, de::DeserializeOwned};

use super::{
    answer::Answer,
    connection::Connection,
    counted::{Tally, confirm_counted},
    error::RequestError,
    listing::{FilterOptions, ListPrinter, ListQuery, Page, all_or_filtered},
    remote::{Remote, SEARCH_TIMEOUT, parse_name},
};
use crate::{
    api::model::messages::{Cancelled, MessageListQuery, MessagePage, Retried, SelectionBody, StatusView},
    cli::{
        Exit, Failure, note,
        terminal::{brief, confirm, counted, escape, escape_lines, plain, print_json, print_rows, short_time},
    },
    message::MessageId,
};

/// The states that need an operator come first.
pub const STATES: [&str; 3] = ["parked", "overdue", "pending"];
const SCHEDULED: &str = "scheduled";
const OTHER_STATES: [&str; 7] = [SCHEDULED, "confirmed", "consumed", "dead", "cancelled", "expired", ANY];
const ANY: &str = "any";
const SCHEDULED_HEAD: [&str; 7] = ["ID", "STATE", "BROKER", "DESTINATION", "DUE", "ACCEPTED", "CORRELATION ID"];
pub const HEAD: [&str; 7] = ["ID", "STATE", "BROKER", "DESTINATION", "ATTEMPTS", "ACCEPTED", "LAST ERROR"];

/// List, show, retry or cancel the messages that the gateway keeps.
#[derive(Args)]
#[command(after_help = "Examples:
  consign messages list --state parked --since 2h
  consign messages show 01a…
  consign messages retry --exchange events
  consign messages cancel 01a… --yes")]
pub struct MessagesArgs {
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
    /// List the parked, overdue and pending messages, each kind oldest first. With an id or a key as a filter, or with
    /// `--state any`, list those of every state.
    #[command(after_help = "Example:\n  consign messages list --state parked --correlation-id order-17")]
    List {
        /// List at most this many.
        #[arg(long, default_value_t = 100, value_name = "N", value_parser = value_parser!(u32).range(1..))]
        max: u32,
        /// Ask only the replica that answers. Otherwise the list fails if a replica that does not answer may have such messages.
        #[arg(long)]
        local: bool,
        #[command(flatten)]
        search: Search,
    },
    /// Show a message's state, times, headers and body.
    #[command(after_help = "Example:\n  consign messages show 01a… --json | jq -r .state")]
    Show {
        /// The id that its publish gave.
        #[arg(value_parser = parse_name)]
        id: String,
    },
    /// Send messages again now, with a new allowance of attempts.
    #[command(after_help = "Examples:\n  consign messages retry 01a…\n  consign messages retry --all")]
    Retry {
        /// Only those with these ids.
        #[arg(value_name = "ID", value_parser = parse_name)]
        ids: Vec<String>,
        /// Every parked and overdue message.
        #[arg(long)]
        all: bool,
        #[command(flatten)]
        bound: Bound,
        #[command(flatten)]
        search: Search,
    },
    /// Withdraw scheduled messages, or give up on others so that they are not sent again.
    ///
    /// A filter with no --state takes the delayed messages that are not due. It counts the matches before it asks, and
    /// spares those that come meanwhile.
    #[command(after_help = "Examples:
  consign messages cancel 01a…
  consign messages cancel --correlation-id order-17
  consign messages cancel --state parked --exchange events --yes")]
    Cancel {
        /// The ids that their publishes gave.
        #[arg(value_name = "ID", value_parser = parse_name)]
        ids: Vec<String>,
        /// Every delayed message that is not due.
        #[arg(long)]
        all: bool,
        #[command(flatten)]
        bound: Bound,
        #[command(flatten)]
        search: Search,
        /// Do not ask first.
        #[arg(long, short)]
        yes: bool,
    },
}

#[derive(Args, Default, PartialEq)]
struct Bound {
    /// Stop after this many.
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    max: Option<u32>,
    /// Change nothing. Print how many match, and a snapshot of them.
    #[arg(long, conflicts_with = "snapshot")]
    dry_run: bool,
    /// Only those that the same command counted with --dry-run.
    #[arg(long)]
    snapshot: Option<String>,
}

impl Bound {
    async fn send<T: DeserializeOwned>(
        &self,
        remote: &Remote,
        verb: &str,
        selection: SelectionBody,
    ) -> Result<T, RequestError> {
        let body =
            SelectionBody { max: self.max, dry_run: Some(self.dry_run), snapshot: self.snapshot.clone(), ..selection };
        remote.post(&["messages", verb], &body).within(SEARCH_TIMEOUT).send().await
    }

    fn print(
        &self,
        answer: &impl Serialize,
        count: usize,
        snapshot: Option<MessageId>,
        done: &str,
        json: bool,
    ) -> io::Result<()> {
        let count = counted(count as u64, "message");
        match (json, self.dry_run) {
            (true, _) => print_json(answer),
            (false, true) => {
                writeln!(io::stdout(), "{count} counted; for only those, add --snapshot {}", plain(&snapshot))
            }
            (false, false) => writeln!(io::stdout(), "{count} {done}"),
        }
    }
}

#[derive(Args, Clone)]
#[command(next_help_heading = "Filters")]
struct Search {
    /// Only those in this state.
    #[arg(long, ignore_case = true, value_parser = PossibleValuesParser::new(STATES.into_iter().chain(OTHER_STATES)))]
    state: Option<String>,
    /// Only those published to this queue.
    #[arg(long, short)]
    queue: Option<String>,
    /// Only those published to this exchange.
    #[arg(long, short)]
    exchange: Option<String>,
    #[command(flatten)]
    filter: FilterOptions,
}

impl Search {
    fn is_empty(&self) -> bool {
        self.state.is_none() && self.queue.is_none() && self.exchange.is_none() && self.filter.is_empty()
    }

    fn selection(self, ids: Vec<String>, all: bool) -> Result<SelectionBody, Failure> {
        let all = all_or_filtered(all, !ids.is_empty() || !self.is_empty())?;
        let Self { state, queue, exchange, filter } = self;
        let ids = Some(ids).filter(|ids| !ids.is_empty());
        Ok(SelectionBody { state, queue, exchange, ids, all, ..SelectionBody::with_filter(filter.into()) })
    }
}

impl ListQuery for MessageListQuery {
    type Item = StatusView<'static>;
    type Page = MessagePage<Answer<Self::Item>>;

    fn ask_for(&mut self, cursor: String, max: Option<u32>) {
        self.cursor = cursor;
        self.max = max;
    }

    fn read(page: Self::Page) -> Page<Self::Item> {
        Page { items: page.messages, next: page.next.map(|id| id.to_string()), total: None, is_truncated: false }
    }
}

pub async fn run(MessagesArgs { action, json, connection }: MessagesArgs) -> Result<(), Failure> {
    let remote = connection.open()?;
    match action {
        Action::List { max, local, search } => {
            let query = |state: &str| MessageListQuery {
                state: (!state.eq_ignore_ascii_case(ANY)).then(|| state.into()),
                queue: search.queue.clone(),
                exchange: search.exchange.clone(),
                local,
                ..MessageListQuery::with_filter(search.filter.clone().into())
            };
            let state = search.state.as_deref().or(search.filter.has_an_id().then_some(ANY));
            let queries = state.map_or_else(|| STATES.map(query).into(), |it| vec![query(it)]);
            let printer = match search.state.as_deref().is_some_and(|state| state.eq_ignore_ascii_case(SCHEDULED)) {
                true => ListPrinter { head: SCHEDULED_HEAD, row: &scheduled_row, max, json },
                false => ListPrinter { head: HEAD, row: &row, max, json },
            };
            printer.print(&remote, &["messages"], queries).await
        }
        Action::Show { id } => {
            let message: Answer<StatusView> = remote.get(&["messages", &id]).read().await.inspect_err(|failure| {
                if matches!(failure.exit(), Exit::NotFound | Exit::Usage) {
                    note!("`consign find` looks in more places, and takes a publisher's own ids too");
                }
            })?;
            Ok(if json { print_json(&message) } else { show(&message) }?)
        }
        // Retry each id separately, so that a wrong id is reported and not skipped.
        Action::Retry { ids, all: false, bound, search } if are_ids_alone(&ids, &bound, &search) => {
            change_each(&remote, &ids, Method::POST, &["retry"], json).await
        }
        Action::Retry { ids, all, bound, search } => {
            let answer: Answer<Retried> = bound.send(&remote, "retry", search.selection(ids, all)?).await?;
            Ok(bound.print(&answer, answer.count, answer.snapshot, "will be sent again", json)?)
        }
        Action::Cancel { ids, all: false, bound, search, yes } if are_ids_alone(&ids, &bound, &search) => {
            confirm(yes, &format!("cancel {} for good", counted(ids.len() as u64, "message")))?;
            change_each(&remote, &ids, Method::DELETE, &[], json).await
        }
        Action::Cancel { ids, all, mut bound, search, yes } => {
            let noun = format!("matching {} message", search.state.as_deref().unwrap_or("delayed"));
            let selection = search.selection(ids, all)?;
            let action = |messages: &str| format!("cancel {messages} for good");
            if bound.snapshot.is_some() {
                confirm(yes, &action(&format!("the snapshot's {noun}s")))?;
            } else if !yes && !bound.dry_run {
                let dry_run = Bound { max: bound.max, dry_run: true, snapshot: None };
                let tally = dry_run.send(&remote, "cancel", selection.clone()).map_ok(
                    |Cancelled { count, snapshot, .. }| Tally {
                        count,
                        snapshot: snapshot.map(|id| id.to_string()),
                        is_truncated: false,
                    },
                );
                bound.snapshot = confirm_counted(tally, &noun, action).await?;
            }
            let answer: Answer<Cancelled> = bound.send(&remote, "cancel", selection).await?;
            bound.print(&answer, answer.count, answer.snapshot, "cancelled", json)?;
            match answer.too_late as u64 {
                0 => Ok(()),
                too_late => Err(Failure::Run(format!("it is too late for {} more", counted(too_late, "message")))),
            }
        }
    }
}

fn are_ids_alone(ids: &[String], bound: &Bound, search: &Search) -> bool {
    !ids.is_empty() && *bound == Bound::default() && search.is_empty()
}

/// Changes each message in turn, and continues after one that the gateway refuses.
async fn change_each(
    remote: &Remote,
    ids: &[String],
    method: Method,
    verb: &[&str],
    json: bool,
) -> Result<(), Failure> {
    let (mut first_exit, mut failed) = (None, 0);
    for id in ids {
        match remote.call(method.clone(), &[&["messages", id], verb].concat()).send::<Answer<StatusView>>().await {
            Ok(message) if json => print_json(&message)?,
            Ok(message) => {
                let waits = message.broker_problem.as_deref().map(|it| format!("; it waits, because {}", escape(it)));
                writeln!(
                    io::stdout(),
                    "{} {}{}",
                    plain(&message.id),
                    plain(&message.state),
                    waits.unwrap_or_default()
                )?;
            }
            Err(fault) if fault.problem().is_none() => {
                return Err(fault.exit().with(format!("stopped at {id}: {fault}")));
            }
            Err(fault) => {
                note!("{id}: {fault}");
                (first_exit, failed) = (first_exit.or(Some(fault.exit())), failed + 1);
            }
        }
    }
    first_exit.map_or(Ok(()), |exit| Err(exit.with(format!("{failed} of {} failed", ids.len()))))
}

pub fn row(message: &StatusView) -> [String; 7] {
    let destination = match &message.queue {
        Some(queue) => format!("queue {}", escape(queue)),
        None => format!("exchange {}, key {}", plain(&message.exchange), plain(&message.routing_key)),
    };
    [
        message.id.to_string(),
        plain(&message.state),
        plain(&message.broker),
        destination,
        message.attempts.to_string(),
        short_time(message.accepted_at.get()),
        brief(&message.broker_problem.as_deref().or(message.last_error.as_deref()), 80),
    ]
}

fn scheduled_row(message: &StatusView) -> [String; 7] {
    let [id, state, broker, destination, _, accepted, _] = row(message);
    let due = short_time(message.deliver_at.map(|time| time.get()));
    [id, state, broker, destination, due, accepted, brief(&message.properties.correlation_id, 40)]
}

/// Every field that the gateway sent, and then the body.
fn show(message: &Answer<StatusView>) -> io::Result<()> {
    let mut fields: Vec<_> =
        message.json.as_object().into_iter().flatten().filter(|(name, _)| *name != "body").collect();
    fields.sort_by_key(|(name, value)| {
        (!matches!(name.as_str(), "id" | "state"), name.ends_with("_at").then(|| value.as_str()))
    });
    print_rows(&fields.into_iter().map(|(name, value)| [escape(name), plain(value)]).collect::<Vec<_>>())?;
    message.body.as_ref().map_or(Ok(()), |body| writeln!(io::stdout(), "\n{}", escape_lines(body)))
}
