//! Dead letters, and what a search found, in their protobuf forms.

use tonic::Status;

use super::{consume::received, status};
use crate::{
    dead_letters::{DeadLetter, Move, Page, Position, Removal},
    proto::{self, v1},
};

pub fn letter_message(DeadLetter { message, death, position, .. }: DeadLetter) -> v1::DeadLetter {
    let death = v1::Death {
        at: death.time().map(proto::timestamp),
        reason: death.reason,
        cause: death.cause,
        attempts: death.attempts,
        queue: death.queue.as_deref().unwrap_or_default().into(),
    };
    v1::DeadLetter { message: Some(received(message)), death: Some(death), position: position.to_string() }
}

pub fn page_message((page, snapshot): (Page, String)) -> v1::ListDeadLettersResponse {
    let text = |position: Option<Position>| position.map(|it| it.to_string()).unwrap_or_default();
    let reasons = page.reasons.into_iter().map(|(reason, count)| v1::ReasonCount { reason, count: count as u64 });
    v1::ListDeadLettersResponse {
        messages: page.letters.into_iter().map(letter_message).collect(),
        next: text(page.next),
        previous: text(page.previous),
        truncated: page.truncated,
        total: page.total as u64,
        offset: page.offset as u64,
        reasons: reasons.collect(),
        snapshot,
    }
}

/// The count, and whether it was truncated.
pub fn removed(Removal { count, failed, may_repeat, truncated, error, .. }: &Removal) -> Result<(u64, bool), Status> {
    let Some(error) = error else { return Ok((*count as u64, *truncated)) };
    let more = [("count", count.to_string()), ("failed", failed.to_string()), ("may_repeat", may_repeat.to_string())];
    Err(status::with_metadata(error, more.map(|(name, value)| (name.into(), value))))
}

pub fn redrive_message(task: Move) -> v1::Redrive {
    v1::Redrive {
        id: task.id.to_string(),
        queue: String::from(&*task.queue),
        destination: task.destination.as_deref().unwrap_or_default().into(),
        rate: task.rate.unwrap_or_default(),
        state: task.state.name().into(),
        total: task.total as u64,
        count: task.moved as u64,
        truncated: task.is_truncated,
        error: task.failure.unwrap_or_default(),
        started_at: Some(proto::timestamp(task.id.time())),
    }
}
