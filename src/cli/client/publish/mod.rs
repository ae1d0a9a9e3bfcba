//! `consign publish`.

pub mod input;
mod report;
mod restore;
mod send;

use std::{
    collections::BTreeMap,
    ffi::OsString,
    fs::File,
    io::{self, Cursor, IsTerminal, Read},
    path::{Path, PathBuf},
    time::Duration,
};

use clap::{ArgGroup, Args};
use indicatif::{ProgressBar, ProgressStyle};

use self::{
    report::Report,
    send::{Entry, Sender},
};
use super::{
    Interrupts,
    connection::Connection,
    listing::{Header, parse_header},
    parse_duration,
};
use crate::{
    cli::{Exit, Failure, note, terminal::counted},
    json::BatchMessage,
    message::{duration::HumanDuration, time::Rfc3339Time},
};

/// Publish a message, or one for each line of the input.
///
/// Each message gets an idempotency key, and is sent again if no answer comes or the gateway is busy. It exits with 0
/// only if every message was accepted: confirmed by the broker, or pending on the gateway's disk.
#[derive(Args)]
#[command(group = ArgGroup::new("destination").required(true).args(["queue", "exchange"]))]
#[command(after_help = "Examples:
  consign publish --queue orders 'hello'
  consign publish --exchange events --routing-key order.created --file order.json --content-type application/json
  consign publish --queue orders --lines --key import-7 < orders.jsonl
  consign publish --queue orders --restore --file dump.jsonl")]
pub struct PublishArgs {
    /// The body [default: standard input].
    #[arg(conflicts_with = "file")]
    body: Option<OsString>,
    /// Read the body from this file.
    #[arg(long, short)]
    file: Option<PathBuf>,
    /// Publish each line as a message, without its LF or CRLF. Blank lines are skipped.
    #[arg(long, short, conflicts_with = "message_id")]
    lines: bool,
    /// Publish the messages that `consign pull --json` has written, with their bodies, headers and properties.
    #[arg(long, conflicts_with_all = [
        "lines", "group", "headers", "content_type", "content_encoding", "message_id", "correlation_id", "reply_to", "kind", "app_id", "priority",
    ])]
    restore: bool,
    /// The idempotency key; with --lines or --restore, each message's is KEY#LINE [default: a random one].
    #[arg(long, short)]
    key: Option<String>,
    /// Do not wait for the broker: a message is accepted once it is on the gateway's disk.
    #[arg(long = "async")]
    respond_async: bool,
    /// How long to wait for the broker before a message is left pending [default: 10s].
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    timeout: Option<Duration>,
    /// How long to keep trying while nothing is accepted.
    #[arg(long, default_value = "30s", value_name = "DURATION", value_parser = parse_duration)]
    retry_for: Duration,
    /// Print JSON, a message a line.
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    message: Message,
    #[command(flatten)]
    connection: Connection,
}

#[derive(Args)]
#[command(next_help_heading = "Message")]
pub struct Message {
    /// Publish to this queue.
    #[arg(long, short)]
    queue: Option<String>,
    /// Publish to this exchange.
    #[arg(long, short)]
    exchange: Option<String>,
    /// The routing key, for an exchange.
    #[arg(long, short, value_name = "KEY", conflicts_with = "queue")]
    routing_key: Option<String>,
    /// The group, within which an ordered queue keeps the order. With --lines, the first failure ends the run.
    #[arg(long, short, value_name = "TEXT", conflicts_with_all = ["priority", "delay", "deliver_at"])]
    group: Option<String>,
    /// A header with a text value. Repeat it for more.
    #[arg(long = "header", short = 'H', value_name = "NAME=VALUE", value_parser = parse_header)]
    headers: Vec<Header>,
    /// Such as application/json.
    #[arg(long, value_name = "TYPE")]
    content_type: Option<String>,
    /// Such as gzip, if the body is compressed.
    #[arg(long, value_name = "ENCODING")]
    content_encoding: Option<String>,
    /// The AMQP message id [default: the gateway's id].
    #[arg(long, value_name = "TEXT")]
    message_id: Option<String>,
    /// The AMQP correlation id.
    #[arg(long, value_name = "TEXT")]
    correlation_id: Option<String>,
    /// The queue for a reply.
    #[arg(long, value_name = "QUEUE")]
    reply_to: Option<String>,
    /// The AMQP type.
    #[arg(long = "type", value_name = "TEXT")]
    kind: Option<String>,
    /// The AMQP app id.
    #[arg(long, value_name = "TEXT")]
    app_id: Option<String>,
    /// From 0 to 255.
    #[arg(long, value_name = "N")]
    priority: Option<u8>,
    /// Deliver it after this long.
    #[arg(long, value_name = "DURATION", conflicts_with = "deliver_at", value_parser = parse_duration)]
    delay: Option<Duration>,
    /// Deliver it at this RFC 3339 time.
    #[arg(long, value_name = "TIME")]
    deliver_at: Option<jiff::Timestamp>,
    /// Let it expire after this long.
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    ttl: Option<Duration>,
}

impl From<Message> for BatchMessage {
    fn from(message: Message) -> Self {
        let headers: BTreeMap<_, _> = message.headers.into_iter().map(|Header { name, value }| (name, value)).collect();
        Self {
            queue: message.queue,
            exchange: message.exchange,
            routing_key: message.routing_key,
            group: message.group,
            headers: Some(serde_json::value::to_raw_value(&headers).expect("it has only text")),
            content_type: message.content_type,
            content_encoding: message.content_encoding,
            message_id: message.message_id,
            correlation_id: message.correlation_id,
            reply_to: message.reply_to,
            kind: message.kind,
            app_id: message.app_id,
            priority: message.priority.map(u32::from),
            delay: message.delay.map(HumanDuration),
            deliver_at: message.deliver_at.map(Rfc3339Time),
            ttl: message.ttl.map(HumanDuration),
            ..Self::default()
        }
    }
}

pub async fn run(arguments: PublishArgs) -> Result<(), Failure> {
    let PublishArgs { body, file, lines, restore, key, respond_async, timeout, retry_for, json, message, connection } =
        arguments;
    let lines = lines || restore;
    // An empty key is probably an unset shell variable, and would give every run the same keys.
    if key.as_ref().is_some_and(|key| key.trim().is_empty()) {
        return Err(Exit::Usage.with("--key is empty"));
    }
    if message.group.as_ref().is_some_and(|group| group.is_empty()) {
        return Err(Exit::Usage.with("--group is empty"));
    }
    let may_be_empty = body.as_ref().is_some_and(|body| body.is_empty());
    let (remote, (source, size)) = (connection.open()?, open(body, file)?);
    let template = message.into();
    let key_is_random = key.is_none();
    let key = key.unwrap_or_else(|| format!("{:032x}", rand::random::<u128>()));
    // A terminal can go away in the middle of a run.
    if lines && key_is_random && io::stderr().is_terminal() {
        note!("publishing with --key {key}");
    }
    let (mut report, bar) = (Report::new(lines, json, key.clone(), key_is_random), progress_bar(lines, size));
    let sender = Sender {
        remote,
        template,
        key,
        by_line: lines,
        restores: restore,
        timeout,
        respond_async,
        retry_for,
        bar: bar.clone(),
    };

    let (mut interrupts, mut input) = (Interrupts::catch()?, input::read(source, lines, may_be_empty));
    let (mut stop, mut blocked) = (None, false);
    while stop.is_none() && !blocked {
        let mut entries: Vec<Entry> = Vec::new();
        let batch = async {
            let (mut items, mut unreadable) = (Vec::new(), None);
            input.recv_many(&mut items, input::MAX_BATCH).await;
            entries.extend(
                items
                    .into_iter()
                    .filter_map(|it| it.map_err(|error| unreadable = Some(error)).ok())
                    .map(|it| sender.entry(it)),
            );
            sender.send(&mut entries).await;
            unreadable.map(|error| format!("cannot read the input: {error}"))
        };
        stop = tokio::select! { cause = batch => cause, () = interrupts.next() => Some("interrupted".into()) }
            .map(Failure::Run);
        let Some(last) = entries.last() else { break };
        blocked = entries.iter().any(|entry| entry.outcome.is_fatal() || sender.holds_up_later(entry));
        stop = stop.or(bar.suspend(|| report.add(&entries)).err().map(Failure::from));
        bar.set_position(last.item.end);
        bar.set_message(counted(report.accepted, "message"));
    }
    bar.finish_and_clear();
    report.finish(stop.is_some() || !(input.is_closed() && input.is_empty()), stop)
}

/// Opens the input, and returns its size if that is known.
pub fn open(body: Option<OsString>, file: Option<PathBuf>) -> Result<(Box<dyn Read + Send>, Option<u64>), Failure> {
    let file = match (body, file.filter(|path| path != Path::new("-"))) {
        (Some(body), _) if body != "-" => return Ok((Box::new(Cursor::new(body.into_encoded_bytes())), None)),
        (_, Some(path)) => {
            File::open(&path).map_err(|error| Exit::Usage.with(format!("{}: {error}", path.display())))?
        }
        _ => std::os::fd::AsFd::as_fd(&io::stdin()).try_clone_to_owned()?.into(),
    };
    if file.is_terminal() {
        note!("reading from the terminal; Ctrl-D ends the input");
    }
    let size = file.metadata().ok().filter(|it| it.is_file()).map(|it| it.len());
    Ok((Box::new(file), size))
}

/// It is drawn only on a terminal.
fn progress_bar(by_line: bool, size: Option<u64>) -> ProgressBar {
    let (bar, template) = match size {
        _ if !by_line => return ProgressBar::hidden(),
        Some(size) => (ProgressBar::new(size), "{msg} {wide_bar} {percent}% {elapsed}"),
        None => (ProgressBar::no_length(), "{msg}, {bytes} {elapsed}"),
    };
    bar.with_style(ProgressStyle::with_template(template).expect("the templates are fixed"))
}
