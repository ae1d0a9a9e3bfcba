//! What a search has found, in its protobuf form.

use super::{dead::letter_message, messages::message_status};
use crate::{
    gateway::{Findings, HistoryEntry, MessageHistory, RequestContext},
    journal::FoundMessage,
    proto::{self, v1},
};

fn entries(history: Vec<HistoryEntry>) -> Vec<v1::HistoryEntry> {
    let entry = |it: HistoryEntry| v1::HistoryEntry {
        event: it.event,
        at: it.at.map(proto::timestamp),
        attempt: it.attempt.unwrap_or_default(),
        reason: it.reason.unwrap_or_default(),
    };
    history.into_iter().map(entry).collect()
}

fn history_message(message: MessageHistory) -> v1::MessageHistory {
    let queues = message.queues.into_iter().map(|it| v1::QueueHistory {
        queue: it.queue.unwrap_or_default(),
        stage: it.stage,
        group: it.group.unwrap_or_default(),
        possibilities: it.possibilities,
        tracked: it.tracked,
        history: entries(it.history),
    });
    v1::MessageHistory {
        id: message.id.unwrap_or_default(),
        broker: message.broker,
        matched_by: message.matched_by.name().into(),
        message_id: message.message_id.unwrap_or_default(),
        correlation_id: message.correlation_id.unwrap_or_default(),
        idempotency_key: message.idempotency_key.unwrap_or_default(),
        exchange: message.exchange.unwrap_or_default(),
        history: entries(message.history),
        queues: queues.collect(),
    }
}

pub fn findings_message(context: &RequestContext, findings: Findings) -> v1::FindMessagesResponse {
    let complete = findings.is_complete();
    let dead_letters = findings.dead_letters.into_iter().map(|found| v1::FoundDeadLetter {
        broker: found.broker.to_string(),
        queue: String::from(&*found.queue),
        matched_by: found.matched_by.name().into(),
        letter: Some(letter_message(found.letter)),
    });
    let leases = findings.leases.into_iter().map(|lease| v1::FoundLease {
        broker: lease.broker,
        queue: lease.queue,
        replica: lease.replica.unwrap_or_default(),
        matched_by: lease.matched_by.name().into(),
        attempt: lease.attempt.unwrap_or_default(),
        leased_at: lease.leased_at.map(proto::timestamp),
        expires_at: Some(proto::timestamp(lease.expires_at)),
        id: lease.id.unwrap_or_default(),
        message_id: lease.message_id.unwrap_or_default(),
        correlation_id: lease.correlation_id.unwrap_or_default(),
        idempotency_key: lease.idempotency_key.unwrap_or_default(),
    });
    let places = findings.places.into_iter().map(|it| v1::SearchedPlace {
        place: it.place,
        subject: it.subject,
        outcome: it.outcome,
        detail: it.detail,
    });
    let journal = findings.journal.into_iter().map(|found| v1::MessageStatus {
        matched_by: found.matched_by.name().into(),
        ..message_status(context, FoundMessage { status: found.status, message: None })
    });
    v1::FindMessagesResponse {
        messages: findings.messages.into_iter().map(history_message).collect(),
        dead_letters: dead_letters.collect(),
        leases: leases.collect(),
        journal: journal.collect(),
        places: places.collect(),
        complete,
        truncated: findings.truncated,
    }
}
