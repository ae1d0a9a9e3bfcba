//! `consign listen`.

use std::{
    io::{self, Write},
    time::Duration,
};

use clap::{Args, value_parser};
use reqwest::Response;
use serde::de::DeserializeOwned;
use tokio::time::{sleep, timeout};

use super::{
    answer::Answer,
    connection::Connection,
    error::{Backoff, RequestError},
    pull::print_body,
    queue::Arguments,
    remote::{Call, RESPONSE_TIMEOUT, parse_name},
};
use crate::{
    api::model::{
        content::MessageView,
        listen::{ListenQuery, Missed},
        outcome::ItemError,
    },
    cli::{Failure, note, terminal::print_json},
    message::duration::YEAR,
};

const MAX_LINE_BYTES: usize = 1 << 30;

/// Print what is published to a broadcast exchange, from now on.
///
/// Each body is printed with a line break after it. It reconnects by itself, and says on standard error when it may have
/// missed messages.
#[derive(Args)]
#[command(after_help = "Examples:
  consign listen cache
  consign listen events --routing-key 'order.*' --json")]
pub struct ListenArgs {
    /// An exchange with broadcast = true.
    #[arg(value_parser = parse_name)]
    exchange: String,
    /// The key or pattern that messages must match [default: # on a topic exchange].
    #[arg(long, short, value_name = "KEY")]
    routing_key: Option<String>,
    #[command(flatten)]
    arguments: Arguments,
    /// Exit after this many messages.
    #[arg(long, short = 'n', value_name = "N", value_parser = value_parser!(u64).range(1..))]
    max: Option<u64>,
    /// Print JSON, a message a line, with its id and headers.
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    connection: Connection,
}

enum Event {
    Message(Box<Answer<MessageView<'static>>>),
    Missed(Missed<'static>),
}

/// Reads the events as a gateway writes them: each field on one line, and `data` last.
struct Events<'a> {
    call: &'a Call<'a>,
    response: Response,
    unread: Vec<u8>,
}

impl Events<'_> {
    async fn line(&mut self) -> Result<Vec<u8>, RequestError> {
        let mut searched = 0;
        loop {
            if let Some(end) = self.unread[searched..].iter().position(|byte| *byte == b'\n') {
                return Ok(self.unread.drain(..=searched + end).collect());
            }
            searched = self.unread.len();
            // The gateway sends a heartbeat far more often.
            match timeout(RESPONSE_TIMEOUT, self.response.chunk()).await {
                Ok(Ok(Some(chunk))) if searched < MAX_LINE_BYTES => self.unread.extend_from_slice(&chunk),
                _ => {
                    return Err(RequestError::Unanswered(format!("the connection to {} was lost", self.call.origin())));
                }
            }
        }
    }

    fn parse<T: DeserializeOwned>(&self, data: &[u8]) -> Result<T, RequestError> {
        serde_json::from_slice(data).map_err(|_| RequestError::NotAGateway(self.call.foreign(self.response.status())))
    }

    async fn next(&mut self) -> Result<Event, RequestError> {
        let mut name = Vec::new();
        loop {
            let line = self.line().await?;
            if let Some(rest) = line.strip_prefix(b"event:") {
                name = rest.trim_ascii().into();
            } else if let Some(data) = line.strip_prefix(b"data:") {
                match &std::mem::take(&mut name)[..] {
                    b"" => return self.parse(data).map(Event::Message),
                    b"missed" => return self.parse(data).map(Event::Missed),
                    b"end" => return Err(RequestError::refused(self.parse::<ItemError>(data)?, Duration::ZERO)),
                    _ => {}
                }
            }
        }
    }
}

pub async fn run(arguments: ListenArgs) -> Result<(), Failure> {
    let ListenArgs { exchange, routing_key, arguments, max, json, connection } = arguments;
    let remote = connection.open()?.reconnecting();
    let arguments = arguments.to_map().map(|map| serde_json::Value::from(map).to_string());
    let query = ListenQuery { routing_key, arguments, ..ListenQuery::default() };
    let call = remote.get(&["exchanges", &exchange, "events"]).query(&query).within(YEAR * 10);
    let mut events = Events {
        call: &call,
        response: open(&call).await.map_err(RequestError::into_read_failure)?,
        unread: Vec::new(),
    };
    note!("listening to {exchange:?}");
    let mut left = max.unwrap_or(u64::MAX);
    while left > 0 {
        match events.next().await {
            Ok(Event::Message(message)) => {
                if json {
                    print_json(&message)?
                } else {
                    print_body(&message, false)?
                }
                io::stdout().flush()?;
                left -= 1;
            }
            Ok(Event::Missed(missed)) => note!("missed: {}", missed.detail),
            Err(fault) if fault.is_retryable() => {
                note!("{fault}; trying again");
                events = Events { call: &call, response: reopen(&call, fault).await?, unread: Vec::new() };
                note!("missed: listening again; any messages that were published meanwhile were missed");
            }
            Err(fault) => return Err(fault.into()),
        }
    }
    Ok(())
}

async fn open(call: &Call<'_>) -> Result<Response, RequestError> {
    let silent = |_| RequestError::Unanswered(format!("no answer from {}", call.origin()));
    let response = timeout(RESPONSE_TIMEOUT, call.open()).await.map_err(silent)??;
    match response.headers().get("content-type").is_some_and(|it| it.as_bytes().starts_with(b"text/event-stream")) {
        true => Ok(response),
        false => Err(RequestError::NotAGateway(call.foreign(response.status()))),
    }
}

async fn reopen(call: &Call<'_>, mut fault: RequestError) -> Result<Response, RequestError> {
    let mut backoff = Backoff::new();
    while fault.is_retryable() {
        sleep(backoff.after(&fault)).await;
        match open(call).await {
            Ok(response) => return Ok(response),
            Err(next) => fault = next,
        }
    }
    Err(fault)
}
