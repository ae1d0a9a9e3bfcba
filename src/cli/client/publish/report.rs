//! Reports each message's outcome as soon as it is known.

use std::io::{self, Write};

use serde::Serialize;
use serde_json::{Value, json};

use super::send::{Entry, Outcome};
use crate::{
    api::model::outcome::ItemError,
    cli::{
        Exit, Failure, note,
        terminal::{counted, plain, print_json},
    },
};

#[derive(Default)]
pub struct Report {
    by_line: bool,
    json: bool,
    key: String,
    key_is_random: bool,
    pub accepted: u64,
    pending: u64,
    parked: u64,
    duplicates: u64,
    not_accepted: u64,
    unknown: u64,
    last_line: u64,
    first_failure: Option<Failure>,
}

/// One line of `--json`.
#[derive(Serialize)]
struct Line {
    #[serde(skip_serializing_if = "Option::is_none")]
    line: Option<u64>,
    #[serde(flatten)]
    outcome: Value,
}

impl Outcome {
    fn failure_line(&self) -> Option<String> {
        match self {
            Self::Accepted(_) => None,
            Self::Unsent => Some("not sent".into()),
            Self::Refused(fault) => Some(format!("not accepted: {fault}")),
            Self::Unknown(fault) => Some(format!("may or may not have been accepted: {fault}")),
        }
    }

    fn to_json(&self) -> Value {
        let (state, fault) = match self {
            Self::Accepted(result) => return result.json.clone(),
            Self::Unsent => return json!({ "state": "unsent" }),
            Self::Refused(fault) => ("refused", fault),
            Self::Unknown(fault) => ("unknown", fault),
        };
        let (code, detail) = match fault.problem() {
            None => ("no-answer".into(), fault.to_string().into()),
            Some(problem) => (problem.code.clone(), problem.detail.clone()),
        };
        json!({ "state": state, "error": ItemError { code, detail, retryable: fault.is_retryable() } })
    }
}

impl Report {
    pub fn new(by_line: bool, json: bool, key: String, key_is_random: bool) -> Self {
        Self { by_line, json, key, key_is_random, ..Self::default() }
    }

    /// Everything is counted, and every failure named, even if standard output is closed.
    pub fn add(&mut self, entries: &[Entry]) -> io::Result<()> {
        entries.iter().for_each(|entry| self.count(entry));
        let complaints: Vec<_> = entries.iter().map(|it| (it.item.number, it.outcome.failure_line())).collect();
        for run in complaints.chunk_by(|one, next| one.1 == next.1).filter(|_| self.by_line) {
            match run {
                [(only, Some(failure_line))] => note!("line {only}: {failure_line}"),
                [(first, Some(failure_line)), .., (last, _)] => note!("lines {first}-{last}: {failure_line}"),
                _ => {}
            }
        }
        entries.iter().try_for_each(|entry| self.print(entry))
    }

    fn count(&mut self, Entry { item, outcome, .. }: &Entry) {
        self.last_line = item.number;
        match outcome {
            Outcome::Accepted(result) => {
                self.accepted += 1;
                self.pending += u64::from(result.state == "pending");
                self.parked += u64::from(result.state == "parked");
                self.duplicates += u64::from(result.duplicate == Some(true));
            }
            Outcome::Unknown(_) => self.unknown += 1,
            Outcome::Unsent | Outcome::Refused(_) => self.not_accepted += 1,
        }
        if let (None, Some(fault), Some(failure_line)) = (&self.first_failure, outcome.fault(), outcome.failure_line())
        {
            self.first_failure = Some(fault.exit().with(failure_line));
        }
    }

    fn print(&self, Entry { item, outcome, .. }: &Entry) -> io::Result<()> {
        match outcome {
            _ if self.json => {
                print_json(&Line { line: self.by_line.then_some(item.number), outcome: outcome.to_json() })
            }
            Outcome::Accepted(result) if !self.by_line => {
                let repeat = if result.duplicate == Some(true) { " duplicate" } else { "" };
                writeln!(io::stdout(), "{} {}{repeat}", plain(&result.id), plain(&result.state))
            }
            _ => Ok(()),
        }
    }

    /// Prints the summary. `unread` means that input may remain. `stop` is a cause of stopping other than a message.
    pub fn finish(self, unread: bool, stop: Option<Failure>) -> Result<(), Failure> {
        if self.by_line && unread {
            note!("any lines from {} on: not sent", self.last_line + 1);
        }
        if self.pending > 0 {
            note!(
                "{} pending: on the gateway's disk, and sent when the broker is ready",
                counted(self.pending, "message")
            );
        }
        if self.parked > 0 {
            note!("{} parked: on the gateway's disk until `consign messages retry`", counted(self.parked, "message"));
        }
        let summary = self.summary();
        let Some(failure) = self.first_failure.or(stop) else {
            if self.by_line && !self.json {
                writeln!(io::stdout(), "{summary}")?;
            }
            return Ok(());
        };
        let exit = match failure.exit() {
            _ if self.unknown > 0 => Exit::Unknown,
            // A closed pipe is not harmless here, because messages were left unpublished.
            Exit::ClosedPipe => Exit::Failed,
            // Running the same command again would publish the accepted messages twice.
            Exit::Unavailable if self.accepted > 0 && self.key_is_random => Exit::Failed,
            exit => exit,
        };
        let mut text =
            if self.by_line || self.accepted > 0 { format!("{failure}\n{summary}") } else { failure.to_string() };
        if self.unknown > 0 || self.accepted > 0 {
            text += &format!("\nTo finish without repeats, send the same input again soon with --key {:?}", self.key);
        }
        Err(exit.with(text))
    }

    fn summary(&self) -> String {
        let others = [
            (self.duplicates, "of them on an earlier try"),
            (self.not_accepted, "not accepted"),
            (self.unknown, "unknown"),
        ];
        let others =
            others.into_iter().filter(|(count, _)| *count > 0).map(|(count, what)| format!(", {count} {what}"));
        format!("{} accepted{}", counted(self.accepted, "message"), others.collect::<String>())
    }
}
