//! Gives a starting replica the others' catalogs.
//!
//! Its own copy may be empty or old, and the broker may be down. It would then publish without a queue's group, tracking or
//! delay. So clients' requests wait for this, which takes a moment unless a replica is silent.

use bytes::Bytes;
use futures_util::future::join_all;

use super::Components;
use crate::cluster::{PROMPT, call};

call! { CopyCatalog { broker: String } -> Bytes, Control, |_| PROMPT }

impl Components {
    pub async fn copy_catalogs(&self) {
        let copied = self.backends.iter().map(async |(broker, backend)| {
            let copies = self.relay().ask_answering(&CopyCatalog { broker: broker.clone() }).await.partial();
            backend.catalog.apply(copies).await;
        });
        join_all(copied).await;
        let _ = self.has_catalogs.set(());
    }
}
