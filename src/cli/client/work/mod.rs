//! `consign work`. A message is leased only when a command can start on it at once.

mod child;
mod job;
mod lease;
mod reply;
pub mod watchdog;

use std::{ffi::OsString, sync::Arc, time::Duration};

use clap::{Args, value_parser};
use tokio::{
    task::{JoinSet, spawn_blocking},
    time::{Instant, sleep},
};
use tokio_util::sync::CancellationToken;

use super::{
    Interrupts,
    connection::Connection,
    error::Backoff,
    parse_duration,
    remote::{Remote, parse_name},
};
use crate::{
    api::model::consume::{LeaseView, Messages, PullBody},
    cli::{Exit, Failure, note},
    message::duration::{HumanDuration, show},
};

/// Short, because a stopping worker waits for its pull. Dropping the pull could abandon a lease and spend an attempt.
const WAIT: Duration = Duration::from_secs(1);
const STOP_GRACE: Duration = Duration::from_secs(5);
/// Small, because commands start one at a time and a lease is not extended until its command starts.
const LARGEST_PULL: u64 = 16;
const SHORTEST_LEASE: Duration = Duration::from_secs(1);

/// Run a command for each message of a queue, with the body on its standard input.
///
/// Exit status 0 acks the message, and any other nacks it. The lease is extended while the command runs, and the command
/// is stopped if the lease is lost. CONSIGN_ID, CONSIGN_ATTEMPT, CONSIGN_HEADERS and others describe the message.
///
/// If the message has a reply_to, the command's standard output is sent there as the reply, before the ack.
///
/// On an ordered queue, the commands for one group run one at a time, in order.
///
/// SIGTERM or Ctrl-C lets the running commands finish. A second one stops them, and releases their messages.
#[derive(Args)]
#[command(after_help = "Examples:
  consign work orders -- ./handle-order
  consign work scans --concurrency 4 --timeout 10m -- sh -c 'pdftotext - \"out/$(date +%s%N).txt\"'
  consign work orders --until-empty --reject-on 65 -- python3 handle.py")]
pub struct WorkArgs {
    #[command(flatten)]
    options: Options,
    #[command(flatten)]
    connection: Connection,
}

#[derive(Args)]
struct Options {
    /// The queue to consume.
    #[arg(value_parser = parse_name)]
    queue: String,
    /// The program and its arguments. No shell reads them.
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
    /// Run up to this many commands at once.
    #[arg(long, short = 'j', default_value_t = 1, value_name = "N", value_parser = value_parser!(u16).range(1..=1000))]
    concurrency: u16,
    /// The length of each lease and extension: how long a message waits if this process dies.
    #[arg(long, default_value = "30s", value_name = "DURATION", value_parser = parse_duration)]
    visibility: Duration,
    /// Stop a command that runs longer than this, and nack its message.
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    timeout: Option<Duration>,
    /// How long a command that is being stopped has between SIGTERM and SIGKILL.
    #[arg(long, default_value = "5s", value_name = "DURATION", value_parser = parse_duration)]
    kill_after: Duration,
    /// Make the message a dead letter at once if the command exits with one of these.
    #[arg(long, value_name = "STATUS", value_delimiter = ',', value_parser = value_parser!(u8).range(1..))]
    reject_on: Vec<u8>,
    /// Exit after this many messages.
    #[arg(long, short = 'n', value_name = "N", value_parser = value_parser!(u64).range(1..))]
    max: Option<u64>,
    /// Exit when no message is ready and no command is running.
    #[arg(long)]
    until_empty: bool,
    /// Exit if the gateway or the broker is away for this long [default: wait for ever].
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    retry_for: Option<Duration>,
    /// Send no replies, and leave the command's standard output alone.
    #[arg(long)]
    no_reply: bool,
    /// The media type of the replies, such as application/json.
    #[arg(long, value_name = "TYPE", conflicts_with = "no_reply")]
    reply_type: Option<String>,
    /// Say nothing about the messages that are acked.
    #[arg(long)]
    quiet: bool,
}

struct Worker {
    remote: Remote,
    options: Options,
    /// The environment variables that every command gets.
    variables: Vec<(&'static str, OsString)>,
    /// Once cancelled, no more commands start.
    stopping: CancellationToken,
    /// Once cancelled, the running commands are stopped.
    aborting: CancellationToken,
    watchdog: watchdog::Watchdog,
}

pub async fn run(WorkArgs { options, connection }: WorkArgs) -> Result<(), Failure> {
    if options.visibility < SHORTEST_LEASE {
        return Err(Exit::Usage.with(format!("--visibility must be at least {}", show(SHORTEST_LEASE))));
    }
    let mut variables = connection.variables();
    variables.push(("CONSIGN_QUEUE", options.queue.clone().into()));
    let (remote, mut interrupts) = (connection.open()?, Interrupts::catch()?);
    let worker = Arc::new(Worker {
        remote,
        options,
        variables,
        stopping: Default::default(),
        aborting: Default::default(),
        watchdog: watchdog::Watchdog::start()?,
    });
    let (stopping, aborting) = (worker.stopping.clone(), worker.aborting.clone());
    tokio::spawn(async move {
        interrupts.next().await;
        stopping.cancel();
        tokio::spawn(log("stopping once the running commands end; a second signal stops them too".into()));
        interrupts.next().await;
        aborting.cancel();
    });
    let mut jobs = JoinSet::new();
    let fed = worker.feed(&mut jobs).await;
    jobs.join_all().await.into_iter().fold(fed, Result::and)?;
    if worker.aborting.is_cancelled() { Err(Failure::Run("interrupted".into())) } else { Ok(()) }
}

/// Writes off the runtime's thread, because standard error can block and leases must be extended meanwhile.
async fn log(text: String) {
    let _ = spawn_blocking(move || note!("{text}")).await;
}

/// Gives `call` a little longer once `stop` is cancelled.
async fn with_grace<T>(stop: &CancellationToken, call: impl Future<Output = T>) -> Option<T> {
    let too_late = async {
        stop.cancelled().await;
        sleep(STOP_GRACE).await;
    };
    tokio::select! { answer = call => Some(answer), () = too_late => None }
}

impl Worker {
    async fn feed(self: &Arc<Self>, jobs: &mut JoinSet<Result<(), Failure>>) -> Result<(), Failure> {
        let (mut left, mut largest_pull) = (self.options.max.unwrap_or(u64::MAX), LARGEST_PULL);
        while left > 0 {
            let full = jobs.len() >= self.options.concurrency.into();
            if let Some(ended) = if full { jobs.join_next().await } else { jobs.try_join_next() } {
                ended.map_err(|error| Failure::Run(error.to_string()))??;
                continue;
            }
            let free = usize::from(self.options.concurrency) - jobs.len();
            let messages = match self.pull(left.min(free as u64).min(largest_pull)).await {
                // The gateway's limit on a pull may be lower.
                Err(failure) if failure.exit() == Exit::Usage && largest_pull > 1 => {
                    largest_pull /= 2;
                    continue;
                }
                messages => messages?,
            };
            if messages.is_empty() && (self.stopping.is_cancelled() || (self.options.until_empty && jobs.is_empty())) {
                break;
            }
            left = left.saturating_sub(messages.len() as u64);
            for message in messages {
                let worker = self.clone();
                jobs.spawn(async move { worker.handle(message).await });
            }
        }
        Ok(())
    }

    /// Pulls, and retries while the gateway or the broker is unavailable.
    async fn pull(&self, max: u64) -> Result<Vec<LeaseView<'static>>, Failure> {
        let body = PullBody {
            max: Some(max as u32),
            wait: Some(HumanDuration(WAIT)),
            visibility: Some(HumanDuration(self.options.visibility)),
            ..PullBody::default()
        };
        let call = self.remote.post(&["queues", &self.options.queue, "pull"], &body);
        let (mut backoff, mut failure_line) = (Backoff::new(), None);
        let deadline = self.options.retry_for.map(|limit| Instant::now() + limit);
        while !self.stopping.is_cancelled() {
            let Some(answer) = with_grace(&self.stopping, call.send()).await else { break };
            match answer {
                Ok(Messages { messages }) => {
                    if failure_line.is_some() {
                        tokio::spawn(log("pulling again".into()));
                    }
                    return Ok(messages);
                }
                Err(fault) if fault.is_retryable() && deadline.is_none_or(|it| Instant::now() < it) => {
                    if failure_line.replace(fault.to_string()) != failure_line {
                        log(format!("{fault}; trying again")).await;
                    }
                    self.stopping.run_until_cancelled(sleep(backoff.after(&fault))).await;
                }
                Err(fault) => return Err(fault.into_read_failure()),
            }
        }
        Ok(Vec::new())
    }
}
