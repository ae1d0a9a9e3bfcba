//! The limit on searches of the journal, which share its thread with the publishes.
//!
//! A search takes a turn for each page that it reads. So a publish waits behind only a few pages, and a long search
//! holds up no short one.

use std::sync::Arc;

use futures_util::FutureExt;
use tokio::sync::Semaphore;

use crate::{
    error::Result,
    journal::{FoundMessage, Journal, Page, Scope, Status},
    keyed_semaphore::KeyedSemaphore,
    message::MessageId,
    quota::Tenant,
};

const MAX_PAGES_AT_ONCE: usize = 2;

pub struct JournalSearches {
    journal: Journal,
    pages: Arc<Semaphore>,
    /// One page at a time for each, so that a tenant's many searches do not all come before another's.
    tenants: KeyedSemaphore<u64>,
}

impl JournalSearches {
    pub fn new(journal: Journal) -> Self {
        Self { journal, pages: Arc::new(Semaphore::new(MAX_PAGES_AT_ONCE)), tenants: KeyedSemaphore::default() }
    }

    /// [`Journal::search`], in its turn.
    pub async fn page(
        &self,
        tenant: Tenant,
        scope: Scope,
        first: MessageId,
        is_wanted: impl Fn(&Status) -> bool + Send + 'static,
    ) -> Result<Page<FoundMessage>> {
        let own = match self.tenants.acquire(tenant.id, 1).now_or_never() {
            Some(own) => own,
            None => {
                tracing::debug!("a search of the journal waits for its turn");
                self.tenants.acquire(tenant.id, 1).await
            }
        };
        let turn = [own, self.pages.clone().acquire_owned().await.expect("it is never closed")];
        // The journal reads the page even if the caller has gone, so the turn goes with the command.
        let is_wanted = move |status: &Status| {
            let _turn = &turn;
            is_wanted(status)
        };
        self.journal.search(scope, first, is_wanted).await
    }
}
