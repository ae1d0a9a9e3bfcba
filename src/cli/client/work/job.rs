//! One message, from its lease to its settling.

use std::{future::pending, os::unix::process::ExitStatusExt, process::ExitStatus};

use futures_util::future::OptionFuture;
use tokio::time::sleep;

use super::{Worker, child::Child, lease::Lease, log, reply::Output, with_grace};
use crate::{
    api::model::{consume::LeaseView, request::ReplyBody},
    cli::{Failure, client::remote::body_of, terminal::plain},
    error::Code,
    gateway::ReplyState,
    message::duration::show,
};

enum End {
    Done,
    Answered(Box<ReplyBody>),
    Failed(String),
    Rejected(String),
    /// The worker is stopping.
    Abandoned,
    /// The failure is not caused by the message, so the next message would fail too.
    CannotStart(String),
    LeaseLost(String),
}

impl Worker {
    /// It fails only if the worker must stop.
    pub(super) async fn handle(&self, leased: LeaseView<'static>) -> Result<(), Failure> {
        let mut lease = Lease::new(&self.remote, &self.options.queue, &leased, self.options.visibility);
        let end = if self.stopping.is_cancelled() { End::Abandoned } else { self.execute(&leased, &mut lease).await };
        let id = leased.message.id.as_ref().or(leased.message.properties.message_id.as_ref());
        let subject = format!("message {}, attempt {}", plain(&id), leased.attempt);
        let end = match end {
            End::Answered(reply) => match self.reply(&subject, &lease, &reply).await {
                Some(end) => end,
                None => return Ok(()),
            },
            end => end,
        };
        let (verb, reason) = match &end {
            End::Done | End::Answered(_) => ("ack", None),
            End::Failed(reason) => ("nack", Some(reason.as_str())),
            End::Rejected(reason) => ("reject", Some(reason.as_str())),
            End::Abandoned => ("release", None),
            End::CannotStart(_) => {
                self.stopping.cancel();
                ("release", None)
            }
            End::LeaseLost(cause) => {
                log(format!("{subject}: the command was stopped, because the lease is lost: {cause}")).await;
                return Ok(());
            }
        };
        match with_grace(&self.aborting, lease.settle(verb, reason)).await {
            Some(Ok(())) if self.options.quiet && verb == "ack" => {}
            Some(Ok(())) => {
                log(format!("{subject}: {verb}{}", reason.map(|it| format!(": {it}")).unwrap_or_default())).await;
            }
            Some(Err(fault)) => log(format!("{subject}: the {verb} failed, so expect it again: {fault}")).await,
            None => log(format!("{subject}: the {verb} got no answer, so expect it again")).await,
        }
        match end {
            End::CannotStart(cause) => Err(Failure::Run(format!("cannot run {:?}: {cause}", self.options.command[0]))),
            _ => Ok(()),
        }
    }

    /// Returns how to settle the message, unless the reply has done that or it is too late.
    async fn reply(&self, subject: &str, lease: &Lease<'_>, reply: &ReplyBody) -> Option<End> {
        match with_grace(&self.aborting, lease.reply(reply)).await {
            Some(Ok(reply)) if reply.state == ReplyState::Dropped => {
                log(format!("{subject}: ack; the reply was dropped, because its queue does not exist")).await;
            }
            Some(Ok(_)) if self.options.quiet => {}
            Some(Ok(_)) => log(format!("{subject}: reply and ack")).await,
            // The work is done, and any publisher can set a reply_to that this token may not use.
            Some(Err(fault)) if fault.code() == Some(Code::Forbidden) => {
                log(format!("{subject}: no reply was sent: {fault}")).await;
                return Some(End::Done);
            }
            Some(Err(fault)) if matches!(fault.code(), Some(Code::TooLarge | Code::InvalidRequest)) => {
                return Some(End::Rejected(format!("the command succeeded, but its reply was refused: {fault}")));
            }
            Some(Err(fault)) => log(format!("{subject}: the reply failed, so expect it again: {fault}")).await,
            None => log(format!("{subject}: the reply got no answer, so expect it again")).await,
        }
        None
    }

    async fn execute(&self, leased: &LeaseView<'_>, lease: &mut Lease<'_>) -> End {
        let options = &self.options;
        let (program, arguments) = options.command.split_first().expect("a command is required");
        let replies = !options.no_reply && leased.message.properties.reply_to.as_ref().is_some_and(|it| !it.is_empty());
        let start = |body: Vec<u8>| {
            let output = replies.then(Output::new).transpose()?;
            let file = output.as_ref().map(|output| &output.0);
            Ok((Child::start(program, arguments, &self.variables, leased, &body, file, &self.watchdog)?, output))
        };
        let (mut child, output) = match body_of(&leased.message).and_then(start) {
            Ok(started) => started,
            Err(failure) => return End::CannotStart(failure.to_string()),
        };
        let too_slow = async {
            let Some(limit) = options.timeout else { return pending().await };
            sleep(limit).await;
            format!("the command took over {}", show(limit))
        };
        let run = async {
            let end = tokio::select! {
                biased;
                status = child.wait() => return status.map_or_else(|error| End::Failed(error.to_string()), |it| self.classify_exit(it)),
                reason = too_slow => End::Failed(reason),
                Some(error) = OptionFuture::from(output.as_ref().map(Output::overflow)) => End::Failed(error.to_string()),
                () = self.aborting.cancelled() => End::Abandoned,
            };
            child.stop(options.kill_after).await;
            end
        };
        let end = tokio::select! { biased; end = run => end, cause = lease.keep() => End::LeaseLost(cause) };
        match (end, output) {
            (End::Done, Some(output)) => match output.into_reply(&leased.receipt, options.reply_type.clone()) {
                Ok(reply) => End::Answered(reply.into()),
                Err(error) => End::Failed(error.to_string()),
            },
            (end @ End::LeaseLost(_), _) => {
                child.stop(options.kill_after).await;
                end
            }
            (end, _) => end,
        }
    }

    fn classify_exit(&self, status: ExitStatus) -> End {
        let Some(code) = status.code() else {
            return End::Failed(format!("the command was ended by signal {}", status.signal().unwrap_or_default()));
        };
        let reason = format!("the command exited with {code}");
        match code {
            0 => End::Done,
            _ if self.options.reject_on.iter().any(|it| i32::from(*it) == code) => End::Rejected(reason),
            _ => End::Failed(reason),
        }
    }
}
