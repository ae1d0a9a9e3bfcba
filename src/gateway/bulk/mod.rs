//! Retrying or cancelling all the messages that match, on one replica after another.

mod replica;

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{BulkLimit, RequestContext, Search, context::PartialAccess, replicas::Needed};
use crate::{
    cluster::{CallError, Peer, call},
    config::Right,
    error::{Code, Error, Result, quoted},
    message::MessageId,
};

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum BulkAction {
    /// By default it takes the messages that are parked or overdue.
    Retry,
    /// By default it takes the delayed messages that are not due.
    Cancel,
}

/// A request as either protocol received it.
pub struct BulkRequest {
    pub action: BulkAction,
    pub search: Search,
    pub extent: BulkLimit,
    /// Count the messages, and change none.
    pub dry_run: bool,
    /// Change only those that this dry run counted.
    pub snapshot: Option<String>,
}

/// What one replica is to do.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct BulkPart {
    action: BulkAction,
    search: Search,
    max: Option<u32>,
    step: Step,
}

/// Each id is that of a snapshot.
#[derive(Clone, Copy, Serialize, Deserialize)]
enum Step {
    Count(MessageId),
    /// Only find out whether the replica still has the snapshot.
    Check(MessageId),
    Change(Option<MessageId>),
}

/// What was done, and what stopped it early. Replicas send this to each other.
#[derive(Default, Serialize, Deserialize)]
pub struct BulkOutcome {
    pub count: usize,
    /// How many more matched, but had moved on or were about to.
    pub too_late: usize,
    /// Of a dry run.
    pub snapshot: Option<MessageId>,
    pub error: Option<Error>,
    /// More than `count` may have been changed.
    is_in_doubt: bool,
    /// Of a check: this replica's part of the snapshot has the scheduled messages.
    has_scheduled: bool,
}

impl BulkAction {
    fn rights(self) -> &'static [Right] {
        match self {
            Self::Retry => &[Right::Manage],
            Self::Cancel => &[Right::Manage, Right::Publish],
        }
    }
}

impl BulkOutcome {
    fn failed(error: Error) -> Self {
        Self { error: Some(error), ..Self::default() }
    }

    fn add(&mut self, more: Self) {
        self.count += more.count;
        self.too_late += more.too_late;
        self.is_in_doubt |= more.is_in_doubt;
        self.error = more.error.or(self.error.take());
    }
}

call! { RunBulkPart { part: BulkPart } -> BulkOutcome, Change, |_| Duration::from_secs(600) }

impl RequestContext {
    /// An `Err` means that nothing was changed.
    pub async fn change_messages(&self, request: BulkRequest) -> Result<BulkOutcome> {
        let BulkRequest { action, search, extent, dry_run, snapshot } = request;
        let access = self.authorize_any(action.rights())?;
        let parse = |text: &str| {
            let unknown = |_| Error::invalid(format!("snapshot: {} does not come from a dry run", quoted(text)));
            text.parse::<MessageId>().map_err(unknown)
        };
        let step = match (dry_run, snapshot.as_deref().map(parse).transpose()?) {
            (true, Some(_)) => return Err(Error::invalid("give dry_run or snapshot, and not both")),
            (true, None) => Step::Count(MessageId::new(Timestamp::now())),
            (false, snapshot) => Step::Change(snapshot),
        };
        extent.limit(search.is_filtered())?;
        let part = BulkPart { action, search, max: extent.max, step };
        if let Step::Change(Some(snapshot)) = step {
            self.check_everywhere(BulkPart { step: Step::Check(snapshot), ..part.clone() }).await?;
        }
        let mut total = self.run_everywhere(access, part).await?;
        if let Step::Count(snapshot) = step {
            return total.error.take().map_or(Ok(BulkOutcome { snapshot: Some(snapshot), ..total }), Err);
        }
        let done = if action == BulkAction::Retry { "retried" } else { "cancelled" };
        let may_be_done = total.count + usize::from(total.is_in_doubt);
        let progress = format!("at least {} were {done}, but not all", total.count);
        // That code promises that nothing was changed.
        if let Some(error) = total.error.as_mut().filter(|it| it.code == Code::SnapshotOutdated && may_be_done > 0) {
            *error = Code::PeerUnavailable.with("a replica has lost the snapshot meanwhile; count the rest again");
        }
        total.error = total.error.map(|error| extent.stopped(may_be_done, error).at(progress));
        Ok(total)
    }

    /// The one that counted the scheduled messages must answer. Any other that does not is found out at its turn.
    async fn check_everywhere(&self, part: BulkPart) -> Result<()> {
        let here = self.run_bulk_part(part.clone()).await?;
        let (others, failures) = self.relay().ask_answering(&RunBulkPart { part }).await.split();
        if let Some(error) = failures.into_iter().map(|(_, error)| error).find(|it| it.code != Code::PeerUnavailable) {
            return Err(error);
        }
        others.iter().chain([&here]).any(|it| it.has_scheduled).then_some(()).ok_or_else(replica::forgotten)
    }

    /// This replica comes last, and takes all scheduled messages. So it finds one that was pending at another's turn.
    async fn run_everywhere(&self, access: PartialAccess<'_>, part: BulkPart) -> Result<BulkOutcome> {
        let needed = self.check_part(&part)?;
        let (mut total, mut failures) = (BulkOutcome::default(), Vec::new());
        for peer in self.relay().others().await.into_iter().map(Some).chain([None]) {
            let max = part.max.map(|max| max.saturating_sub(total.count as u32));
            // What a replica did without saying so may have used up the rest of `max`.
            let max = max.map(|max| if total.is_in_doubt { 0 } else { max });
            // Every replica must have a snapshot, if only an empty one.
            if max == Some(0) && !matches!(part.step, Step::Count(_)) {
                break;
            }
            let part = BulkPart { max, ..part.clone() };
            let mut outcome = match &peer {
                Some(_) if needed == Needed::Scheduled && matches!(part.step, Step::Change(None)) => continue,
                Some(peer) => self.run_on(peer, part).await,
                None => self.run_bulk_part(part).await.unwrap_or_else(BulkOutcome::failed),
            };
            if !outcome.is_in_doubt {
                failures.extend(
                    peer.and_then(|peer| Some((peer, outcome.error.take_if(|it| it.code == Code::PeerUnavailable)?))),
                );
            }
            total.add(outcome);
        }
        let is_full = part.max.is_some_and(|max| total.count >= max as usize);
        total.error = total.error.or(access.check_complete(failures, needed).err().filter(|_| !is_full));
        Ok(total)
    }

    async fn run_on(&self, peer: &Peer, part: BulkPart) -> BulkOutcome {
        let mut outcome = match self.relay().call(peer, &RunBulkPart { part }).await {
            Ok(answer) => answer.unwrap_or_else(BulkOutcome::failed),
            Err(error) => BulkOutcome {
                is_in_doubt: matches!(error, CallError::OutcomeUnknown(_)),
                ..BulkOutcome::failed(peer.unavailable(&error))
            },
        };
        if let Some(error) = outcome.error.as_mut().filter(|error| error.code == Code::ShuttingDown) {
            *error = peer.unavailable(&CallError::Unreachable("it is shutting down".into()));
        }
        outcome
    }
}
