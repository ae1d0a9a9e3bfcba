//! Cancelling messages: those that the journal has yet to send, and scheduled ones, which wait in the broker.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::{RequestContext, context::PartialAccess, messages::JOURNAL_CALL};
use crate::{
    cluster::call,
    components::Backend,
    config::Right,
    delay::may_be_cancelled,
    error::{Code, Result},
    journal::{Change, FoundMessage, Metadata, Progress, State, Status, Time},
    message::MessageId,
};

/// How long a cancel waits for the outcome of a delayed message that is on its way to the broker.
const AWAIT_SEND: Duration = Duration::from_secs(5);
const TRY_EVERY: Duration = Duration::from_millis(20);

call! { CancelMessage { broker: String, id: String } -> Status, Change, |_| JOURNAL_CALL }

impl RequestContext {
    pub async fn cancel_message(&self, broker: &str, id: &str) -> Result<Status> {
        let access = self.authorize_any(&[Right::Manage, Right::Publish])?;
        let find = || self.find(access, Right::Manage, broker, id, |it| self.may_cancel(it));
        let here = async |FoundMessage { status, .. }| {
            let audit = self.audit("cancel", &status.metadata.broker, format_args!("message {}", status.id));
            audit.finish(self.cancel(access, status).await)
        };
        let is_scheduled = |status: &Status| status.state() == State::Scheduled;
        self.on_message(access, find, is_scheduled, here, CancelMessage { broker: broker.into(), id: id.into() }).await
    }

    /// Besides those who manage its destination, the token that published a delayed message may cancel it.
    pub(super) fn may_cancel(&self, metadata: &Metadata) -> bool {
        self.may_access(Right::Manage, metadata) || (metadata.deliver_at.is_some() && self.is_publisher_of(metadata))
    }

    /// Checks that the broker may be given one more cancellation.
    async fn check_can_cancel(&self, access: PartialAccess<'_>, broker: &str, owner: &str) -> Result<()> {
        let totals = access.journal().usage().await?.totals;
        let limit = self.limits().cancellations;
        let share = access.tenant_of(owner).map_or(limit, |tenant| tenant.part_of(limit));
        let whose = match totals.owners.get(owner) {
            _ if totals.brokers.get(broker).is_some_and(|counts| counts.cancellations >= limit) => {
                "the gateway's limit"
            }
            Some(usage) if usage.cancellations >= share => "their publisher's share",
            _ => return Ok(()),
        };
        Err(Code::Overloaded.with(format!(
            "the cancelled messages that still wait in the broker are at {whose} of {limit} (limits.cancellations); each \
             leaves at its due time, or within 19 hours"
        )))
    }

    pub(super) async fn cancel(&self, access: PartialAccess<'_>, status: Status) -> Result<Status> {
        let Status { id, metadata, .. } = &status;
        let _stays = access.hold_handovers().await;
        let Ok(backend) = access.backend(&metadata.broker) else {
            return access.journal().change(*id, Change::Cancelled).await;
        };
        // A repeat is sure of the message's fate only once the cancellation has reached the broker.
        if status.progress.cancellation_until.is_some() {
            backend.log.flush().await.map_err(|error| may_be_cancelled(&error.detail))?;
        }
        if status.is_remote() && status.state() != State::Scheduled {
            return access.journal().change(*id, Change::Cancelled).await;
        }
        let is_waiting = matches!(status.state(), State::Pending | State::Parked | State::Scheduled);
        let due = metadata.deliver_at.map(Time::get).filter(|due| is_waiting && backend.cancellations.is_in_time(*due));
        // A pending message may have reached the broker too, by a send whose confirm was lost.
        let is_unsent =
            status.state() != State::Scheduled && backend.cancellations.was_never_sent(metadata.accepted_at.get());
        let untried = Progress { epoch: status.progress.epoch, ..Progress::default() };
        if due.is_none() && !is_unsent && metadata.deliver_at.is_some() && status.progress == untried {
            return Err(
                Code::MessageInFlight.with("it is too late to cancel: the message is due, and the broker may have it")
            );
        }
        let Some(due) = due.filter(|_| !is_unsent) else { return backend.outbox.cancel(*id).await };
        self.check_can_cancel(access, &metadata.broker, &metadata.owner).await?;
        tracing::debug!(%id, "storing a cancellation");
        let stop = async {
            if status.state() == State::Scheduled { Ok(()) } else { stop_sending(access, backend, *id).await }
        };
        backend.cancellations.add(&status, due, stop).await?;
        let cancelled = access.journal().look_up(*id).await.ok().and_then(|known| known.status);
        cancelled
            .filter(|it| it.state() == State::Cancelled)
            .ok_or_else(|| may_be_cancelled("its record has changed meanwhile"))
    }
}

/// Makes sure that the dispatcher does not send a message any more.
async fn stop_sending(access: PartialAccess<'_>, backend: &Backend, id: MessageId) -> Result<()> {
    let give_up = Instant::now() + AWAIT_SEND;
    while let Err(error) = backend.outbox.cancel(id).await {
        match access.journal().find(id).await? {
            Some(found) if found.status.state() == State::Scheduled => break,
            Some(_) if Instant::now() < give_up => sleep(TRY_EVERY).await,
            _ => return Err(error),
        }
    }
    Ok(())
}
