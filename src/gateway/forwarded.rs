//! Runs the calls that other replicas forward. One that is an ordinary operation checks the caller's grants again.

use std::sync::Arc;

use super::{
    Paging, RequestContext,
    bulk::RunBulkPart,
    cancel::CancelMessage,
    consume::Settle,
    find::SearchReplica,
    invocations::FindInvocations,
    messages::{GetMessage, ListMessages, RetryMessage},
    moves::ListMoves,
    queue_name,
    reply::GetLeasedRequest,
    retrying::FindRetry,
};
use crate::{
    access::Target,
    cluster::{
        Call,
        holdings::ExchangeHoldings,
        key_check::FindKeys,
        key_routing::Publish,
        log::{HasEverything, ShareEvents},
        split_call, wire,
    },
    components::{
        Backend,
        catalogs::CopyCatalog,
        counts::CountHeld,
        groups::{GetGroup, ListGroups, UnblockGroup},
        handover::HandOver,
        owned::{GetWindow, PullFromOwner},
        purge::TakeStep,
        pushes::GetPushStatus,
    },
    config::Right,
    consume::GetQueueUse,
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
                let reply: Result<<$call as Call>::Reply> = async { $reply }.await;
                Ok(wire::encode(&reply))
            })*
            _ => Err(unreadable()),
        }
    }};
}

impl RequestContext {
    /// The replica that asks has checked its caller's grant, if it has a caller.
    pub(super) fn replica_backend(&self, broker: &str) -> Result<&Arc<Backend>> {
        self.authorize_replica()?.backend(broker)
    }

    /// Returns the encoded result. An `Err` means that the call was not run.
    pub async fn handle_peer_call(&self, call: &[u8]) -> Result<Vec<u8>> {
        answer!(call, {
            Publish { broker, messages, wait, timeout } => self.publish_forwarded(&broker, messages, wait, timeout).await,
            FindKeys { broker, keys, as_fallback } => self.find_keys(&broker, &keys, as_fallback).await,
            ExchangeHoldings { reports } => self.exchange_holdings(reports).await,
            CopyCatalog { broker } => Ok(self.replica_backend(&broker)?.catalog.encoded()),
            HasEverything { broker } => self.authorize_replica().map(|it| Some(it.backends.get(&broker)?.log.has_everything())),
            HandOver { messages } => self.take_over(&messages).await,
            ShareEvents { broker, events, passes_on } => self.take_events(&broker, &events, passes_on).await,

            PullFromOwner { broker, queue, pull } => self.pull_forwarded(&broker, &queue, pull).await,
            GetQueueUse { broker, queue } => Ok(self.replica_backend(&broker)?.consumers.queue_use(&queue).await),
            GetPushStatus { broker, queue } => Ok(self.replica_backend(&broker)?.pushes.get(&queue)),
            GetWindow { broker, queue } => Ok(self.replica_backend(&broker)?.consumers.window(&queue_name(&queue)?).await),
            Settle { broker, queue, receipts, how } => self.settle(&broker, &queue, &receipts, how).await,
            GetLeasedRequest { broker, queue, receipt } => self.find_request(&broker, &queue, &receipt).await,

            GetMessage { broker, id } => self.message(&broker, &id).await,
            FindRetry { broker, id } => self.find_retry(self.require_any(&[Right::Inspect, Right::Publish])?, &broker, &id).await,
            RetryMessage { broker, id } => self.retry_message(&broker, &id).await,
            CancelMessage { broker, id } => self.cancel_message(&broker, &id).await,
            ListMessages { search, max, max_bytes, cursor } => {
                self.messages(search, Paging { max, max_bytes, cursor: &cursor }).await
            },
            RunBulkPart { part } => self.run_bulk_part(part).await,
            SearchReplica { query } => self.find_here(&query).await,

            CountHeld { broker, queues } => Ok(self.replica_backend(&broker)?.held(queues).await),
            ListGroups { broker, queue, query } => self.replica_backend(&broker)?.groups_here(&queue, query).await,
            GetGroup { broker, queue, group } => {
                self.require(Right::Inspect, &broker, Target::Queue(&queue))?.group_here(&queue, group).await
            },
            UnblockGroup { broker, queue, unblock } => {
                self.require(Right::Manage, &broker, Target::Queue(&queue))?.unblock_here(&queue, unblock).await
            },
            FindInvocations { digests } => self.authorize_replica()?.journal.find_invocations(digests).await,
            GetAgeBounds { broker } => self.authorize_monitor().and_then(|monitor| monitor.age_bounds(&broker)),
            ListMoves { broker, source, cancel } => {
                self.related_moves(&broker, &source, cancel).await.map(|found| found.moves)
            },

            TakeStep { broker, queue, step } => self.replica_backend(&broker)?.take_step(&queue, step).await,
        })
    }
}
