//! `consign pull` and `consign settle`.

use std::{
    fs::File,
    io::{self, IsTerminal, Write},
    os::fd::AsFd,
    time::Duration,
};

use clap::{Args, builder::PossibleValuesParser, value_parser};
use reqwest::Method;
use serde::de::IgnoredAny;
use tokio::time::Instant;

use super::{
    answer::Answer,
    connection::Connection,
    parse_duration,
    remote::{RESPONSE_TIMEOUT, Remote, body_of, parse_name},
};
use crate::{
    api::model::{
        consume::{ExtendBody, LeaseView, Messages, NackBody, PullBody, ReceiptView, ReceiptsBody, RejectBody},
        content::MessageView,
    },
    cli::{
        Exit, Failure, note,
        terminal::{counted, escape_lines, plain, print_json, short_time},
    },
    message::duration::HumanDuration,
};

const SETTLE_FOR: Duration = Duration::from_secs(10);

/// Print messages from a queue. They stay in it unless you add --ack.
///
/// Each body is printed with a line break after it. Then the messages are released, which spends no attempt. It exits
/// with 3 if there was none.
#[derive(Args)]
#[command(after_help = "Examples:
  consign pull orders --max 10 --json
  consign pull orders --wait 30s --ack
  consign pull scans --raw --ack > scan.pdf")]
pub struct PullArgs {
    /// The queue to pull from.
    #[arg(value_parser = parse_name)]
    queue: String,
    /// Take up to this many. It returns as soon as it has any.
    #[arg(long, short = 'n', default_value_t = 1, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    max: u32,
    /// On an ordered queue, take up to this many of one group [default: 1].
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    max_per_group: Option<u32>,
    /// Wait this long for a message.
    #[arg(long, short, default_value = "0", value_name = "DURATION", value_parser = parse_duration)]
    wait: Duration,
    /// Remove the messages from the queue, once they have been written out.
    #[arg(long)]
    ack: bool,
    /// Leave them leased, for `consign settle`. A lease that runs out spends an attempt.
    #[arg(long, conflicts_with = "ack")]
    keep: bool,
    /// How long the lease lasts [default: the queue's].
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    visibility: Option<Duration>,
    /// Print one body, with no line break after it.
    #[arg(long, conflicts_with_all = ["max", "json"])]
    raw: bool,
    /// Print JSON, a message a line, with its id, headers and receipt.
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    connection: Connection,
}

/// Ack, nack, release, reject or extend the leases that `consign pull --keep` left open.
#[derive(Args)]
#[command(after_help = "Example:
  receipt=$(consign pull orders --keep --json | jq -r .receipt)
  consign settle orders reject \"$receipt\" --reason 'no such customer'")]
pub struct SettleArgs {
    /// The queue that they were pulled from.
    #[arg(value_parser = parse_name)]
    queue: String,
    /// What to do with them.
    #[arg(value_parser = PossibleValuesParser::new(["ack", "nack", "release", "reject", "extend"]))]
    how: String,
    /// As the pull printed them.
    #[arg(value_name = "RECEIPT", required = true)]
    receipts: Vec<String>,
    /// For nack and reject: why, for the dead letter.
    #[arg(long, value_name = "TEXT")]
    reason: Option<String>,
    /// For nack: the pause before it comes again [default: the queue's backoff].
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    delay: Option<Duration>,
    /// For extend: how long from now the lease ends [default: the queue's].
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    visibility: Option<Duration>,
    /// Print JSON, a receipt a line.
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    connection: Connection,
}

pub async fn run(arguments: PullArgs) -> Result<(), Failure> {
    let PullArgs { queue, max, max_per_group, wait, ack, keep, visibility, raw, json, connection } = arguments;
    let remote = connection.open()?;
    let body = PullBody {
        max: Some(max),
        max_per_group,
        wait: Some(HumanDuration(wait)),
        visibility: visibility.map(HumanDuration),
        ..PullBody::default()
    };
    let call = remote.post(&["queues", &queue, "pull"], &body).within(wait + RESPONSE_TIMEOUT);
    let messages: &[Answer<LeaseView>] = &call.send::<Messages<_>>().await?.messages;
    if messages.is_empty() {
        return Err(Exit::Empty.with(format!("no message is ready in {queue:?}")));
    }
    let written =
        messages.iter().try_for_each(|it| if json { Ok(print_json(it)?) } else { print_body(&it.message, raw) });
    if let Err(failure) = written.and_then(|()| Ok(flush(ack)?)) {
        end_leases(&remote, &queue, "release", messages).await?;
        return Err(failure);
    }
    let count = counted(messages.len() as u64, "message");
    if keep {
        for message in messages {
            note!("leased until {}, with receipt {}", short_time(message.lease_expires_at), plain(&message.receipt));
        }
    } else if ack {
        end_leases(&remote, &queue, "ack", messages).await?;
        note!("{count} acked, and gone from the queue");
    } else {
        end_leases(&remote, &queue, "release", messages).await?;
        note!("{count} released, and still in the queue; --ack removes what is printed");
    }
    Ok(())
}

pub fn print_body(message: &MessageView, raw: bool) -> Result<(), Failure> {
    print_bytes(&body_of(message)?, raw)
}

/// On a terminal they are escaped. With `raw`, no line break follows them.
pub fn print_bytes(body: &[u8], raw: bool) -> Result<(), Failure> {
    let mut out = io::stdout().lock();
    match str::from_utf8(body) {
        _ if !out.is_terminal() => out.write_all(body)?,
        Ok(text) => out.write_all(escape_lines(text).as_bytes())?,
        Err(_) => write!(out, "{}", body.escape_ascii())?,
    }
    Ok(if raw { Ok(()) } else { writeln!(out) }?)
}

/// Flushes standard output. Before an ack it also syncs, because the file will then hold the only copy.
fn flush(to_disk: bool) -> io::Result<()> {
    io::stdout().flush()?;
    let out = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    if to_disk && out.metadata()?.is_file() { out.sync_data() } else { Ok(()) }
}

async fn end_leases(
    remote: &Remote,
    queue: &str,
    verb: &str,
    messages: &[Answer<LeaseView<'_>>],
) -> Result<(), Failure> {
    let body = ReceiptsBody { receipts: messages.iter().map(|it| it.receipt.clone()).collect() };
    match remote.post(&["queues", queue, verb], &body).send_with_retries(Instant::now() + SETTLE_FOR).await {
        Ok(IgnoredAny) => Ok(()),
        Err(fault) => Err(fault.exit().with(format!("the {verb} failed, so expect the messages again: {fault}"))),
    }
}

pub async fn settle(arguments: SettleArgs) -> Result<(), Failure> {
    let SettleArgs { queue, how, receipts, reason, delay, visibility, json, connection } = arguments;
    let options = [
        ("reason", reason.is_some(), &["nack", "reject"][..]),
        ("delay", delay.is_some(), &["nack"]),
        ("visibility", visibility.is_some(), &["extend"]),
    ];
    if let Some((name, _, verbs)) = options.iter().find(|(_, is_given, verbs)| *is_given && !verbs.contains(&&*how)) {
        return Err(Exit::Usage.with(format!("--{name} is only for {}", verbs.join(" and "))));
    }
    let remote = connection.open()?;
    let call = remote.call(Method::POST, &["queues", &queue, &how]);
    let call = match &*how {
        "nack" => call.json(&NackBody { receipts, delay: delay.map(HumanDuration), reason }),
        "reject" => call.json(&RejectBody { receipts, reason }),
        "extend" => call.json(&ExtendBody { receipts, visibility: visibility.map(HumanDuration) }),
        _ => call.json(&ReceiptsBody { receipts }),
    };
    let (results, result) = call.send_batch::<Answer<ReceiptView>>().await;
    for item in &results {
        let outcome = match (&item.error, item.lease_expires_at) {
            (None, None) => "done".into(),
            (None, Some(ends)) => format!("leased until {}", short_time(ends)),
            (Some(error), _) => plain(&error.code),
        };
        if json { print_json(item) } else { writeln!(io::stdout(), "{} {outcome}", plain(&item.receipt)) }?;
    }
    Ok(result?)
}
