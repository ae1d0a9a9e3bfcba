//! A list of queues, exchanges or bindings, and the note that says what it covers.

use crate::error::Result;

const KNOWN_NOTE: &str = "AMQP cannot list what exists. This shows what the config file and the catalog have, and queues \
                          that are being consumed. With management_url it shows the rest too.";
const COMPLETE_NOTE: &str = "This shows what the config file, the catalog and the broker's management API have.";
const FALLBACK_NOTE: &str = "The broker's management API did not answer, and AMQP cannot list what exists. This shows what \
                             the config file and the catalog have, and queues that are being consumed.";

pub struct Listing<T> {
    pub items: Vec<T>,
    /// How many there are on all pages.
    pub total: usize,
    pub next: Option<String>,
    /// What the list covers.
    pub note: &'static str,
}

impl<T> Listing<T> {
    pub(super) fn whole(items: Vec<T>, note: &'static str) -> Self {
        Self { total: items.len(), items, next: None, note }
    }
}

/// The management API's answer, if there is one, and the note for a list that is made with it.
pub(super) async fn listed<T>(request: Option<impl Future<Output = Result<T, String>>>) -> (Option<T>, &'static str) {
    let Some(request) = request else { return (None, KNOWN_NOTE) };
    let answer = request.await.inspect_err(|cause| tracing::debug!(cause, "the management API did not answer"));
    answer.map_or((None, FALLBACK_NOTE), |answer| (Some(answer), COMPLETE_NOTE))
}
