//! What the three batch actions share: their checks, and their answer.

use serde::{Deserialize, Serialize};

use super::{Kind, Result};
use crate::api::bounds::Capped;

pub const MAX_ENTRIES: u32 = 10;
const MAX_ID: usize = 80;

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Batch<T> {
    pub queue_url: Option<String>,
    #[serde(default = "Capped::default")]
    entries: Capped<T>,
}

/// An entry of a batch.
pub trait Entry {
    fn take_id(&mut self) -> String;
}

#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
pub struct Answer<T> {
    successful: Vec<Success<T>>,
    failed: Vec<Failure>,
}

#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
struct Success<T> {
    id: String,
    #[serde(flatten)]
    result: T,
}

#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
struct Failure {
    id: String,
    sender_fault: bool,
    code: &'static str,
    message: String,
}

/// Whether it has only the characters of a queue's name or an entry's id, and fits.
pub fn is_plain_name(text: &str) -> bool {
    (1..=MAX_ID).contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
}

impl<T: Entry> Batch<T> {
    /// Returns the entries' ids, and the entries.
    pub fn into_entries(self, action: &str) -> Result<(Vec<String>, Vec<T>)> {
        let Capped { mut items, count } = self.entries;
        if count == 0 {
            return Err(Kind::EmptyBatchRequest
                .with(format!("There should be at least one {action}BatchRequestEntry in the request.")));
        }
        if count > MAX_ENTRIES as usize {
            let cause = format!("Maximum number of entries per request are {MAX_ENTRIES}. You have sent {count}.");
            return Err(Kind::TooManyEntriesInBatchRequest.with(cause));
        }
        let ids: Vec<String> = items.iter_mut().map(Entry::take_id).collect();
        for (index, id) in ids.iter().enumerate() {
            if !is_plain_name(id) {
                return Err(Kind::InvalidBatchEntryId.with(
                    "A batch entry id can only contain alphanumeric characters, hyphens and underscores. It can be at most \
                     80 letters long.",
                ));
            }
            if ids[..index].contains(id) {
                return Err(Kind::BatchEntryIdsNotDistinct.with(format!("Id {id} repeated.")));
            }
        }
        Ok((ids, items))
    }
}

impl<T> Answer<T> {
    /// A queue that does not exist fails the whole request.
    pub fn of(ids: Vec<String>, results: Vec<Result<T>>) -> Result<Self> {
        let mut answer = Self { successful: Vec::new(), failed: Vec::new() };
        // SDKs retry a whole request by themselves, and never one entry.
        let faults = results.iter().filter_map(|result| result.as_ref().err());
        let faults = faults.filter(|fault| fault.kind == Kind::QueueDoesNotExist || !fault.is_senders());
        // Any other error says that nothing was accepted.
        let worst = faults.min_by_key(|fault| fault.kind != Kind::InternalError);
        if let Some(fault) = worst.filter(|_| results.iter().all(Result::is_err)) {
            return Err(fault.clone());
        }
        for (id, result) in ids.into_iter().zip(results) {
            match result {
                Ok(result) => answer.successful.push(Success { id, result }),
                Err(fault) => answer.failed.push(Failure {
                    id,
                    sender_fault: fault.is_senders(),
                    code: fault.code(),
                    message: fault.message,
                }),
            }
        }
        Ok(answer)
    }
}
