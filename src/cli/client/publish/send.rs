//! Sending a batch until each message in it has an outcome. Each has a key, so sending it again is always safe.

use std::time::Duration;

use base64::{Engine, prelude::BASE64_STANDARD};
use bytesize::ByteSize;
use indicatif::ProgressBar;
use tokio::time::{Instant, sleep};

use super::{
    input::{Item, MAX_BODY_BYTES},
    restore,
};
use crate::{
    api::model::{
        batch::Batch,
        publish::{BatchQuery, PublishResult},
    },
    cli::{
        client::{
            answer::Answer,
            error::{Backoff, RequestError},
            remote::{RESPONSE_TIMEOUT, Remote},
        },
        note,
    },
    error::Code,
    json::{BatchMessage, BodyEncoding},
    message::duration::{HumanDuration, show},
};

/// The gateway's default limit on the wait for a confirm.
const LONGEST_DEFAULT_WAIT: Duration = Duration::from_secs(10);

pub struct Sender {
    pub remote: Remote,
    /// The fields that the messages share.
    pub template: BatchMessage,
    pub key: String,
    pub by_line: bool,
    /// Each line is a whole message, and not only a body.
    pub restores: bool,
    pub timeout: Option<Duration>,
    pub respond_async: bool,
    pub retry_for: Duration,
    pub bar: ProgressBar,
}

pub struct Entry {
    pub item: Item,
    pub outcome: Outcome,
    restored: Option<BatchMessage>,
}

pub enum Outcome {
    Unsent,
    /// With the gateway's result.
    Accepted(Box<Answer<PublishResult<'static>>>),
    Refused(RequestError),
    /// A request with this message got no response, and no later request revealed its outcome.
    Unknown(RequestError),
}

impl Outcome {
    pub fn fault(&self) -> Option<&RequestError> {
        if let Self::Refused(fault) | Self::Unknown(fault) = self { Some(fault) } else { None }
    }

    fn needs_sending(&self) -> bool {
        matches!(self, Self::Unsent) || self.fault().is_some_and(RequestError::is_retryable)
    }

    /// Whether other messages would fail in the same way.
    pub fn is_fatal(&self) -> bool {
        self.fault().is_some_and(|fault| !matches!(fault.code(), Some(Code::TooLarge | Code::IdempotencyConflict)))
    }

    /// The outcome after a failed attempt. A transient or request-wide failure may precede the key lookup, so it leaves
    /// an earlier unknown outcome unknown.
    fn after(&self, fault: RequestError, is_per_message: bool) -> Self {
        let still_in_doubt = matches!(self, Self::Unknown(_)) && (!is_per_message || fault.is_retryable());
        if fault.is_in_doubt() || still_in_doubt { Self::Unknown(fault) } else { Self::Refused(fault) }
    }

    fn with_result(&self, result: &Answer<PublishResult<'static>>, retry_after: Duration) -> Self {
        // The gateway keeps these, even though no confirm has come.
        let is_kept = result.state == "pending" || result.state == "parked";
        let fault = match (result.id, &result.error) {
            (Some(_), error) if error.is_none() || is_kept => return Self::Accepted(result.clone().into()),
            // Its key belongs to a message that is cancelled or expired, and trying again changes nothing.
            (Some(id), _) => Code::IdempotencyConflict
                .with(format!("its key belongs to message {id}, which is {}", result.state))
                .into(),
            (None, Some(error)) => RequestError::refused(error.clone(), retry_after),
            (None, None) => RequestError::NotAGateway("a result has neither an id nor an error".into()),
        };
        self.after(fault, true)
    }
}

impl Sender {
    pub fn entry(&self, item: Item) -> Entry {
        let restored = match &item.body {
            Some(line) => self.restores.then(|| restore::message(line, &self.template)).transpose(),
            None => Err(Code::TooLarge.with(format!("it is larger than {}", ByteSize(MAX_BODY_BYTES as u64)))),
        };
        match restored {
            Ok(restored) => Entry { item, outcome: Outcome::Unsent, restored },
            Err(error) => Entry { item, outcome: Outcome::Refused(error.into()), restored: None },
        }
    }

    /// No message of a group may overtake one that has failed.
    pub fn holds_up_later(&self, entry: &Entry) -> bool {
        (self.restores || self.template.group.is_some()) && entry.outcome.fault().is_some()
    }

    /// Returns early on a [fatal](Outcome::is_fatal) outcome. It is cancel-safe: the outcomes are accurate at every
    /// await.
    pub async fn send(&self, entries: &mut [Entry]) {
        let (mut size, mut trouble) = (entries.len(), None);
        loop {
            let sendable = entries.iter_mut().take_while(|it| it.outcome.needs_sending() || !self.holds_up_later(it));
            let mut part: Vec<&mut Entry> = sendable.filter(|it| it.outcome.needs_sending()).take(size).collect();
            if part.is_empty() {
                return;
            }
            if !self.attempt(&mut part).await {
                size = part.len() / 2;
                continue;
            }
            size = size.max(part.len() * 2);
            if part.iter().any(|it| it.outcome.is_fatal() && !it.outcome.needs_sending()) {
                return;
            }
            if part.iter().any(|it| matches!(it.outcome, Outcome::Accepted(_))) {
                trouble = None;
            }
            let Some(fault) = part.iter().filter_map(|it| it.outcome.fault()).find(|it| it.is_retryable()) else {
                continue;
            };
            let (deadline, backoff) = trouble.get_or_insert_with(|| {
                if !self.retry_for.is_zero() {
                    self.bar.suspend(|| note!("{fault}; trying again for up to {}", show(self.retry_for)));
                }
                (Instant::now() + self.retry_for, Backoff::new())
            });
            if Instant::now() >= *deadline {
                return;
            }
            sleep(backoff.after(fault).min(*deadline - Instant::now())).await;
        }
    }

    /// Returns false if the batch must be split, to fit the gateway's limits or to isolate an invalid message.
    async fn attempt(&self, part: &mut [&mut Entry]) -> bool {
        let body = Batch::of(part.iter().map(|it| self.message(it)).collect());
        let query = BatchQuery { timeout: self.timeout.map(HumanDuration), ..BatchQuery::default() };
        let call = self.remote.post(&["publish"], &body).query(&query);
        let call = call.within(self.timeout.unwrap_or(LONGEST_DEFAULT_WAIT) + RESPONSE_TIMEOUT);
        drop(body);
        let in_flight = || Outcome::Unknown(RequestError::Unanswered("interrupted before the answer came".into()));
        let before: Vec<Outcome> = part.iter_mut().map(|it| std::mem::replace(&mut it.outcome, in_flight())).collect();
        let (results, answer) = call.respond_async(self.respond_async).send_batch().await;
        let retry_after = if let Err(RequestError::Problem(_, pause)) = &answer { *pause } else { Duration::ZERO };
        let fault = (results.len() != part.len()).then(|| match &answer {
            Ok(()) => RequestError::NotAGateway("the answer has no results".into()),
            Err(fault) => without_position(fault),
        });
        let split = part.len() > 1
            && fault.as_ref().is_some_and(|it| matches!(it.code(), Some(Code::TooLarge | Code::InvalidRequest)));
        for (at, (entry, before)) in part.iter_mut().zip(before).enumerate() {
            entry.outcome = match &fault {
                _ if split => before,
                Some(fault) => before.after(fault.clone(), false),
                None => before.with_result(&results[at], retry_after),
            };
        }
        !split
    }

    fn message(&self, Entry { item, restored, .. }: &Entry) -> BatchMessage {
        let with_body = || BatchMessage {
            body: Some(BASE64_STANDARD.encode(item.body.as_deref().unwrap_or_default())),
            body_encoding: Some(BodyEncoding::Base64),
            ..self.template.clone()
        };
        BatchMessage {
            idempotency_key: Some(if self.by_line {
                format!("{}#{}", self.key, item.number)
            } else {
                self.key.clone()
            }),
            ..restored.clone().unwrap_or_else(with_body)
        }
    }
}

/// Removes the `messages[0]` prefix, because the user does not know how the input was batched.
fn without_position(fault: &RequestError) -> RequestError {
    let mut fault = fault.clone();
    if let RequestError::Problem(problem, _) = &mut fault
        && let Some(detail) = problem.detail.strip_prefix("messages[0]: ")
    {
        problem.value.detail = detail.to_owned().into();
    }
    fault
}
