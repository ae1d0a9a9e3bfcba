//! The caller's side of a publish. No answer here outruns the journal.

use std::time::Duration;

use tokio::{
    sync::oneshot,
    time::{Instant, timeout_at},
};

use crate::{
    error::{Code, Error, Result},
    message::MessageId,
};

/// How long past its deadline a caller is kept waiting for a flush.
const FLUSH_PATIENCE: Duration = Duration::from_secs(10);

/// Who keeps a message.
#[derive(Clone, Debug, PartialEq)]
pub enum Verdict {
    /// The broker.
    Confirmed(MessageId),
    /// The gateway, as the caller asked.
    Pending(MessageId),
    /// The gateway, although the caller waited for a confirm.
    Unconfirmed(MessageId, Error),
    /// The caller, unless the error is `outcome-unknown`.
    Refused(Error),
}

/// Sending one succeeds only while the caller still listens, which settles the race with its deadline.
pub(super) enum Decision {
    Confirmed,
    /// The gateway will not send it again, for this reason.
    GivenUp(String),
    /// It holds once `removed` fires.
    Refused {
        error: Error,
        removed: oneshot::Receiver<()>,
    },
}

/// Dropping it leaves the messages with the gateway.
pub struct Submission {
    journalled: oneshot::Receiver<Result<Vec<MessageId>>>,
    /// Empty when the caller does not wait.
    decisions: Vec<oneshot::Receiver<Decision>>,
}

impl Verdict {
    pub fn id(&self) -> Option<MessageId> {
        match self {
            Self::Confirmed(id) | Self::Pending(id) | Self::Unconfirmed(id, _) => Some(*id),
            Self::Refused(_) => None,
        }
    }

    pub fn state(&self) -> &'static str {
        match self {
            Self::Confirmed(_) => "confirmed",
            Self::Pending(_) | Self::Unconfirmed(..) => "pending",
            Self::Refused(error) if error.code == Code::OutcomeUnknown => "unknown",
            Self::Refused(_) => "refused",
        }
    }

    pub fn error(&self) -> Option<&Error> {
        match self {
            Self::Confirmed(_) | Self::Pending(_) => None,
            Self::Unconfirmed(_, error) | Self::Refused(error) => Some(error),
        }
    }
}

impl Submission {
    pub(super) fn new(
        journalled: oneshot::Receiver<Result<Vec<MessageId>>>,
        decisions: Vec<oneshot::Receiver<Decision>>,
    ) -> Self {
        Self { journalled, decisions }
    }

    /// One verdict for each message, or an error that holds for all of them.
    pub async fn verdicts(mut self, deadline: Instant) -> Result<Vec<Verdict>> {
        let mut decided = Vec::with_capacity(self.decisions.len());
        let in_time = async {
            for decision in &mut self.decisions {
                decided.push(decision.await.ok());
            }
        };
        let _ = timeout_at(deadline, in_time).await;
        for decision in &mut self.decisions[decided.len()..] {
            decision.close();
            decided.push(decision.try_recv().ok());
        }

        let flushed = async {
            let ids = self.journalled.await.map_err(|_| outcome_unknown())??;
            if decided.is_empty() {
                return Ok(ids.into_iter().map(Verdict::Pending).collect());
            }
            let mut verdicts = Vec::with_capacity(ids.len());
            for (id, decision) in ids.into_iter().zip(decided) {
                verdicts.push(match decision {
                    Some(Decision::Confirmed) => Verdict::Confirmed(id),
                    Some(Decision::Refused { error, removed }) => {
                        removed.await.map_err(|_| outcome_unknown())?;
                        Verdict::Refused(error)
                    }
                    Some(Decision::GivenUp(why)) => Verdict::Unconfirmed(id, Code::ConfirmTimeout.with(why)),
                    None => Verdict::Unconfirmed(id, confirm_timeout()),
                });
            }
            Ok(verdicts)
        };
        timeout_at(deadline + FLUSH_PATIENCE, flushed).await.map_err(|_| outcome_unknown())?
    }
}

fn confirm_timeout() -> Error {
    Code::ConfirmTimeout.with(
        "the broker has not confirmed the message; the gateway keeps it and goes on trying, so do not send it again",
    )
}

fn outcome_unknown() -> Error {
    Code::OutcomeUnknown.with("the journal failed or did not answer in time; what was sent may or may not be delivered")
}
