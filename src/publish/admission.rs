//! Takes permits for a request's messages and queues them for the journal.
//!
//! No message waits in memory without a permit. The permit is moved along with the message, so a caller that
//! disconnects does not release it early.
//!
//! | Memory | Quota | Until |
//! | --- | --- | --- |
//! | a message | `limits.in_flight_size` | the dispatcher drops it or hands it to the backlog |
//! | a key lookup, and the state of a caller's wait | unanswered messages | the journal has answered and the caller is done |
//!
//! A message that gets no permit is dropped here. Only the digests of its key and content go to the journal.

use std::sync::Arc;

use super::{Outbox, Submission, dispatcher::Event};
use crate::{
    config::MAX_BATCH,
    error::{Code, Error},
    journal::{Append, AppendItem},
    message::Message,
    quota::{Quota, Tenant},
};

/// The minimum of [`Message::weight`].
const MIN_WEIGHT: u64 = 512;

/// The quota of unanswered messages: as many as `admission` can hold, plus two batches of key lookups.
pub fn unanswered_quota(admission: &Quota) -> Quota {
    let limit = (admission.limit() / MIN_WEIGHT) as usize + 2 * MAX_BATCH;
    Quota::count(limit, Code::Overloaded, "messages that await an answer (limits.in_flight_size)")
}

/// An earlier request with the same key may have been accepted, so the outcome is unknown rather than a refusal.
fn key_not_checked(overloaded: &Error) -> Error {
    let detail = format!("the idempotency key was not looked up: {}", overloaded.detail);
    Error { retryable: true, ..Code::OutcomeUnknown.with(detail) }
}

impl Outbox {
    /// Journals messages in the order of the calls. With `wait`, the broker may still refuse each one. A message that
    /// is paired with an error is refused with it, unless its idempotency key makes it a duplicate.
    pub fn submit(&self, messages: Vec<(Message, Option<Error>)>, tenant: Tenant, wait: bool) -> Submission {
        let keyed: Vec<bool> =
            messages.iter().map(|(message, _)| message.properties.idempotency_key.is_some()).collect();
        let answer_permit = match self.unanswered.take(tenant, messages.len() as u64) {
            Ok(permit) => permit,
            Err(overloaded) => {
                let errors = messages.into_iter().zip(&keyed).map(|((_, refusal), keyed)| match keyed {
                    true => key_not_checked(&overloaded),
                    false => refusal.unwrap_or_else(|| overloaded.clone()),
                });
                return Submission::failed(errors.collect(), keyed, self.unanswered.empty_permit(tenant));
            }
        };
        let wanted = messages.iter().filter(|(_, refusal)| refusal.is_none());
        let mut permits = self.admission.take(tenant, wanted.map(|(message, _)| message.weight() as u64).sum());
        if !keyed.contains(&true) && messages.iter().all(|(_, refusal)| refusal.is_some() || permits.is_err()) {
            let errors = messages.into_iter().filter_map(|(_, refusal)| refusal.or(permits.as_ref().err().cloned()));
            return Submission::failed(errors.collect(), keyed, answer_permit);
        }

        let (mut items, mut admitted) = (Vec::with_capacity(messages.len()), Vec::with_capacity(messages.len()));
        for (message, refusal) in messages {
            let (item, held) = match (refusal, &mut permits) {
                (Some(refusal), _) => (AppendItem::lookup(&self.broker, &message, refusal), None),
                (None, Err(overloaded)) => (AppendItem::lookup(&self.broker, &message, overloaded.clone()), None),
                (None, Ok(permits)) => {
                    let (permit, message) = (permits.split_off(message.weight() as u64), Arc::new(message));
                    (AppendItem::new(&self.broker, message.clone()), Some((message, permit)))
                }
            };
            items.push(item);
            admitted.push(held);
        }
        let (events, (submission, responder)) = (self.events.clone(), Submission::new(keyed, wait));
        self.journal.append(Append { items, wait, tenant }, move |entries| {
            for (entry, admitted) in entries.iter().zip(admitted) {
                if let (Ok(entry), Some((message, permit))) = (entry, admitted)
                    && !entry.duplicate
                {
                    let slot = entry.waiter.as_ref().map(|waiter| waiter.slot());
                    let _ = events.send(Event::Journalled {
                        id: entry.id,
                        message,
                        permit,
                        slot,
                        is_blocked: entry.is_blocked,
                    });
                }
            }
            responder.send(entries, answer_permit);
        });
        submission
    }
}
