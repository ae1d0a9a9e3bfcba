//! Hands the messages that have become too large for the broker over to the journal.

use std::sync::{Arc, OnceLock};

use futures_util::future::BoxFuture;

use super::route;
use crate::{broker::Delivery, message::Message};

/// Makes a message pending. The future says whether the journal has it.
type Keep = Box<dyn Fn(Message) -> BoxFuture<'static, bool> + Send + Sync>;

#[derive(Clone, Default)]
pub struct Oversized(Arc<OnceLock<Keep>>);

impl Oversized {
    pub fn keep_with(&self, keep: Keep) {
        let _ = self.0.set(keep);
    }

    /// The future says whether the delivery can be acked.
    pub(super) fn keep(&self, delivery: &Delivery) -> impl Future<Output = bool> + use<> {
        let message = delivery.for_journal(route::wait(delivery, Default::default()).copy);
        let keeping = self.0.get().zip(message).map(|(keep, message)| keep(message));
        async {
            match keeping {
                Some(keeping) => keeping.await,
                None => false,
            }
        }
    }
}
