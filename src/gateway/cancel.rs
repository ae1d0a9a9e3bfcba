//! Cancelling messages: those that the journal has yet to send, and scheduled ones, which wait in the broker.

use std::time::Duration;

use futures_util::{StreamExt, stream};
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep};

use super::{
    Backend, BulkLimit, RequestContext, Search, context::PartialAccess, messages::unfinished_state, relay::Call,
};
use crate::{
    config::Right,
    delay::may_be_cancelled,
    error::{Code, Error, Result},
    journal::{Change, Metadata, Progress, State, Status, Time},
    message::MessageId,
    peer::StatusFrame,
};

const CONCURRENT_CANCELS: usize = 16;
/// How long a cancel waits for the outcome of a delayed message that is on its way to the broker.
const AWAIT_SEND: Duration = Duration::from_secs(5);
const TRY_EVERY: Duration = Duration::from_millis(20);

/// The result of cancelling many messages. Replicas send this to each other.
#[derive(Clone, Copy, Default, Serialize, Deserialize, schemars::JsonSchema)]
#[schemars(rename = "CancelledCount")]
pub struct Cancelled {
    /// How many were cancelled.
    pub count: usize,
    /// How many more matched, but are due too soon or are on their way to the broker.
    pub too_late: usize,
}

impl RequestContext {
    pub async fn cancel_message(&self, broker: &str, id: &str) -> Result<Status> {
        let access = self.authorize_any(&[Right::Manage, Right::Publish])?;
        let here = async {
            let status = self.find(access, Right::Manage, broker, id, |it| self.may_cancel(it)).await?.status;
            let audit = self.audit("cancel", &status.metadata.broker, format_args!("message {}", status.id));
            audit.finish(self.cancel(access, status).await)
        };
        self.or_from_peers::<StatusFrame, _>(here.await, Call::Cancel { broker: broker.into(), id: id.into() }).await
    }

    /// Cancels the matching messages, by default among those that are scheduled.
    pub async fn cancel_messages(&self, search: Search, extent: BulkLimit) -> Result<Cancelled> {
        let access = self.authorize_any(&[Right::Manage, Right::Publish])?;
        let mut done = Cancelled::default();
        let mut failure = self.cancel_all_here(access, search.clone(), &extent, &mut done).await.err();
        if let Some(error) = failure.take_if(|error| error.code == Code::InvalidRequest) {
            return Err(error);
        }
        for peer in self.others().await {
            let max = extent.max.map(|max| max.saturating_sub(done.count as u32));
            if max == Some(0) {
                break;
            }
            let call = Call::CancelAll { search: search.clone(), extent: BulkLimit { max, ..extent } };
            match self.call_idempotent::<Cancelled>(&peer, &call).await {
                Ok(more) => {
                    done = Cancelled { count: done.count + more.count, too_late: done.too_late + more.too_late }
                }
                Err(error) => failure = Some(error),
            }
        }
        let stopped = |error| {
            extent.stopped(done.count, error).at(format_args!("at least {} were cancelled, but not all", done.count))
        };
        failure.map_or(Ok(done), |error| Err(stopped(error)))
    }

    async fn cancel_all_here(
        &self,
        access: PartialAccess<'_>,
        search: Search,
        extent: &BulkLimit,
        done: &mut Cancelled,
    ) -> Result<()> {
        let state = search.state.as_deref().map(unfinished_state).transpose()?;
        let (which, max, matcher) = (search.describe(), extent.limit(search.is_filtered())?, self.matcher(search)?);
        let mut audit =
            self.audit("cancel", matcher.broker.as_deref().unwrap_or("*"), format_args!("messages: {which}"));
        let began = jiff::Timestamp::now();
        let cancel_all = async {
            // A delayed message is pending until the broker has it, and may pass from one state to the next meanwhile.
            for listed in state.map_or(vec![State::Pending, State::Parked, State::Scheduled], |state| vec![state]) {
                let mut next = Some(MessageId::MIN);
                while let Some(first) = next.filter(|_| done.count < max) {
                    let page = access.journal().list(listed, first).await?;
                    let is_wanted = |metadata: &Metadata| {
                        let is_ahead = metadata.deliver_at.is_some_and(|due| due.get() > began);
                        (state.is_some() || is_ahead) && self.may_cancel(metadata)
                    };
                    let matching =
                        page.items.into_iter().filter(|it| is_wanted(&it.status.metadata) && matcher.matches(it));
                    let mut matching: Vec<_> = matching.map(|found| found.status).collect();
                    let left_over = matching.get(max - done.count).map(|status| status.id);
                    matching.truncate(max - done.count);
                    let cancels: Vec<_> = matching.into_iter().map(|status| self.cancel(access, status)).collect();
                    let (mut results, mut failure) = (stream::iter(cancels).chunks(CONCURRENT_CANCELS), None);
                    while failure.is_none()
                        && let Some(cancels) = results.next().await
                    {
                        for result in futures_util::future::join_all(cancels).await {
                            match result {
                                Ok(_) => done.count += 1,
                                Err(Error { code: Code::MessageInFlight | Code::MessageNotFound, .. }) => {
                                    done.too_late += 1
                                }
                                Err(error) => failure = Some(error),
                            }
                        }
                        audit.count = Some(done.count);
                    }
                    next = failure.map_or(Ok(left_over.or(page.next)), Err)?;
                }
            }
            Ok(done.count)
        };
        let result = cancel_all.await;
        audit.finish_with_count(result).map(drop)
    }

    /// Besides those who manage its destination, the token that published a delayed message may cancel it.
    fn may_cancel(&self, metadata: &Metadata) -> bool {
        self.may_access(Right::Manage, metadata) || (metadata.deliver_at.is_some() && self.is_publisher_of(metadata))
    }

    async fn cancel(&self, access: PartialAccess<'_>, status: Status) -> Result<Status> {
        let Status { id, metadata, .. } = &status;
        let Ok(backend) = access.backend(&metadata.broker) else {
            return access.journal().change(*id, Change::Cancelled).await;
        };
        let is_waiting = matches!(status.state(), State::Pending | State::Parked | State::Scheduled);
        let due = metadata.deliver_at.map(Time::get).filter(|due| is_waiting && backend.cancellations.is_in_time(*due));
        // A pending message may have reached the broker too, by a send whose confirm was lost.
        let is_unsent =
            status.state() != State::Scheduled && backend.cancellations.was_never_sent(metadata.accepted_at.get());
        if due.is_none() && !is_unsent && metadata.deliver_at.is_some() && status.progress == Progress::default() {
            return Err(
                Code::MessageInFlight.with("it is too late to cancel: the message is due, and the broker may have it")
            );
        }
        let Some(due) = due.filter(|_| !is_unsent) else { return backend.outbox.cancel(*id).await };
        access.check_can_cancel(&metadata.broker, &metadata.owner).await?;
        let until = backend.cancellations.add(*id, due).await?;
        let recorded = async {
            if status.state() != State::Scheduled {
                stop_sending(access, backend, *id).await?;
            }
            access.journal().change(*id, Change::CancelledInBroker(until.into())).await
        };
        // The broker has the cancellation by now, so no error may say that nothing was done.
        recorded.await.map_err(|error| may_be_cancelled(&error.detail))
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

impl super::Gateway {
    /// Checks that every replica would honour a cancellation, and that the broker may be given one more.
    pub(super) async fn check_can_cancel(&self, broker: &str, owner: &str) -> Result<()> {
        if let Some(peer) = self.cluster.as_ref().and_then(|cluster| cluster.replica_without_due_checks()) {
            let cause = "runs a release that would deliver the message all the same; upgrade it first";
            return Err(Code::PeerUnavailable.with(format!("{peer} {cause}")));
        }
        let (totals, limit) = (self.journal.usage().await?.totals, self.limits.cancellations);
        let share = self.access.borrow().tenant(owner).map_or(limit, |tenant| tenant.part_of(limit));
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
}
