//! Reading many records, a page at a time.
//!
//! The journal's thread also serves the publishes. So a caller's search takes a turn for each page: a publish waits
//! behind only a few pages, and a long search holds up no short one.

use std::sync::Arc;

use futures_util::FutureExt;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::{Command, FoundMessage, Journal, Read, Scope, Status};
use crate::{error::Result, keyed_semaphore::KeyedSemaphore, message::MessageId, quota::Tenant};

const MAX_PAGES_AT_ONCE: usize = 2;

/// The records of a scope in the order of their ids, without their bodies.
pub struct Pages {
    journal: Journal,
    scope: Scope,
    next: Option<MessageId>,
    is_wanted: Arc<dyn Fn(&Status) -> bool + Send + Sync>,
    tenant: Option<Tenant>,
}

pub(super) struct Turns {
    pages: Arc<Semaphore>,
    /// One page at a time for each, so that a tenant's many searches do not all come before another's.
    tenants: KeyedSemaphore<u64>,
}

impl Journal {
    pub fn pages(&self, scope: Scope) -> Pages {
        Pages { journal: self.clone(), scope, next: Some(MessageId::MIN), is_wanted: Arc::new(|_| true), tenant: None }
    }
}

impl Pages {
    pub fn starting_at(self, first: MessageId) -> Self {
        Self { next: Some(first), ..self }
    }

    /// `is_wanted` runs on the journal's thread, before a record's headers are read.
    pub fn matching(self, is_wanted: impl Fn(&Status) -> bool + Send + Sync + 'static) -> Self {
        Self { is_wanted: Arc::new(is_wanted), ..self }
    }

    /// Makes it a search by this tenant, which takes turns with the others.
    pub fn for_tenant(self, tenant: Tenant) -> Self {
        Self { tenant: Some(tenant), ..self }
    }

    /// Where the next page begins. `None` after the last.
    pub fn position(&self) -> Option<MessageId> {
        self.next
    }

    /// `None` after the last page. A page may be empty. Dropping the future loses none.
    pub async fn next(&mut self) -> Result<Option<Vec<FoundMessage>>> {
        let Some(first) = self.next else { return Ok(None) };
        let turn = match self.tenant {
            Some(tenant) => Some(self.journal.turns.take(tenant).await),
            None => None,
        };
        let is_wanted = self.is_wanted.clone();
        // The journal reads the page even if the caller has gone, so the turn goes with the command.
        let is_wanted = Box::new(move |status: &Status| {
            let _turn = &turn;
            is_wanted(status)
        });
        let scope = self.scope;
        let page = self.journal.ask(|done| Command::Read(Read::List { scope, first, is_wanted, done })).await?;
        self.next = page.next;
        Ok(Some(page.items))
    }
}

impl Default for Turns {
    fn default() -> Self {
        Self { pages: Arc::new(Semaphore::new(MAX_PAGES_AT_ONCE)), tenants: KeyedSemaphore::default() }
    }
}

impl Turns {
    async fn take(&self, tenant: Tenant) -> [OwnedSemaphorePermit; 2] {
        let own = match self.tenants.acquire(tenant.id, 1).now_or_never() {
            Some(own) => own,
            None => {
                tracing::debug!("a search of the journal waits for its turn");
                self.tenants.acquire(tenant.id, 1).await
            }
        };
        [own, self.pages.clone().acquire_owned().await.expect("it is never closed")]
    }
}
