//! One message, from its lease to its settling.

use std::{future::pending, os::unix::process::ExitStatusExt, process::ExitStatus};

use tokio::time::sleep;

use super::{Worker, child::Child, lease::Lease, log, with_grace};
use crate::{
    api::model::consume::LeaseView,
    cli::{Failure, client::remote::body_of, terminal::plain},
    message::duration::show,
};

enum End {
    Done,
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
        let (verb, reason) = match &end {
            End::Done => ("ack", None),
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

    async fn execute(&self, leased: &LeaseView<'_>, lease: &mut Lease<'_>) -> End {
        let options = &self.options;
        let (program, arguments) = options.command.split_first().expect("a command is required");
        let start =
            |body: Vec<u8>| Ok(Child::start(program, arguments, &self.variables, leased, &body, &self.watchdog)?);
        let mut child = match body_of(&leased.message).and_then(start) {
            Ok(child) => child,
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
                () = self.aborting.cancelled() => End::Abandoned,
            };
            child.stop(options.kill_after).await;
            end
        };
        let cause = tokio::select! { biased; end = run => return end, cause = lease.keep() => cause };
        child.stop(options.kill_after).await;
        End::LeaseLost(cause)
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
