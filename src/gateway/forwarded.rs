//! Runs the calls that other replicas forward. Each is an ordinary operation, so it checks the caller's grants again.

use super::{
    Paging, RequestContext,
    bulk::RunBulkPart,
    cancel::CancelMessage,
    consume::Settle,
    find::SearchReplica,
    messages::{GetMessage, ListMessages, RetryMessage},
    moves::ListMoves,
    queues::CountLeased,
    topology::DiscardFetched,
};
use crate::{
    cluster::{
        Call,
        holdings::ExchangeHoldings,
        key_check::FindKeys,
        key_routing::Publish,
        log::{HasEverything, ShareEvents},
        split_call, wire,
    },
    components::{
        catalogs::CopyCatalog,
        counts::CountScanned,
        handover::HandOver,
        ordered::{GetWindow, PullFromOwner},
    },
    error::{Error, Result},
    monitor::depths::GetAgeBounds,
};

fn unreadable() -> Error {
    Error::invalid("the call cannot be read")
}

/// Picks the arm for an encoded call, and encodes what that arm gives, which must be the call's reply.
macro_rules! answer {
    ($encoded:expr, { $($call:ident $fields:tt => $reply:expr,)* }) => {{
        let (name, fields) = split_call($encoded).ok_or_else(unreadable)?;
        match name.as_str() {
            $($call::NAME => {
                let $call $fields = wire::decode(fields).ok_or_else(unreadable)?;
                let reply: Result<<$call as Call>::Reply> = $reply;
                Ok(wire::encode(&reply))
            })*
            _ => Err(unreadable()),
        }
    }};
}

impl RequestContext {
    /// Returns the encoded result. An `Err` means that the call was not run.
    pub async fn handle_peer_call(&self, call: &[u8]) -> Result<Vec<u8>> {
        answer!(call, {
            Publish { broker, messages, wait, timeout } => self.publish_forwarded(&broker, messages, wait, timeout).await,
            FindKeys { broker, keys, as_fallback } => self.find_keys(&broker, &keys, as_fallback).await,
            ExchangeHoldings { reports } => self.exchange_holdings(reports).await,
            CopyCatalog { broker } => self.authorize_replica().and_then(|it| Ok(it.backend(&broker)?.catalog.encoded())),
            HasEverything { broker } => self.authorize_replica().map(|it| Some(it.backends.get(&broker)?.log.has_everything())),
            HandOver { messages } => self.take_over(&messages).await,
            ShareEvents { broker, events, passes_on } => self.take_events(&broker, &events, passes_on).await,

            PullFromOwner { broker, queue, pull } => self.pull_forwarded(&broker, &queue, pull).await,
            GetWindow { broker, queue } => self.window_here(&broker, &queue).await,
            Settle { broker, queue, receipts, how } => self.settle(&broker, &queue, &receipts, how).await,

            GetMessage { broker, id } => self.message(&broker, &id).await,
            RetryMessage { broker, id } => self.retry_message(&broker, &id).await,
            CancelMessage { broker, id } => self.cancel_message(&broker, &id).await,
            ListMessages { search, max, max_bytes, cursor } => {
                self.messages(search, Paging { max, max_bytes, cursor: &cursor }).await
            },
            RunBulkPart { part } => self.run_bulk_part(part).await,
            SearchReplica { query } => self.find_here(&query).await,

            CountLeased { broker, queue } => self.leased_here(&broker, queue.as_deref()).await,
            CountScanned { broker } => self.scanned_here(&broker),
            GetAgeBounds { broker } => self.authorize_monitor().and_then(|monitor| monitor.age_bounds(&broker)),
            ListMoves { broker, source, cancel } => {
                self.related_moves(&broker, &source, cancel).await.map(|found| found.moves)
            },

            DiscardFetched { broker, queue, at } => self.discard_fetched(&broker, &queue, at).await,
        })
    }
}
