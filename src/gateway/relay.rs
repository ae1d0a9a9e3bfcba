//! The calls that one replica makes to another on a caller's behalf.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::future::join_all;
use jiff::Timestamp;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tokio::time::Instant;

use super::{
    Candidate, RequestContext, Search, bulk::BulkPart, find::Query, ownership::PullFrame, pending_groups::Reports,
};
use crate::{
    consume::Settlement,
    error::{Code, Error, Result},
    message::{MessageId, QueueName},
    peer::{
        CallError, Peer,
        wire::{self, Lane},
    },
};

/// Part of the format in [`wire`].
#[derive(Serialize, Deserialize)]
pub(super) enum Call {
    Publish {
        broker: String,
        messages: Vec<Candidate>,
        wait: bool,
        timeout: Duration,
    },
    Settle {
        broker: String,
        queue: String,
        receipts: Vec<String>,
        how: Settlement,
    },
    Find {
        broker: String,
        id: String,
    },
    Retry {
        broker: String,
        id: String,
    },
    Cancel {
        broker: String,
        id: String,
    },
    List {
        search: Search,
        max: Option<u32>,
        max_bytes: usize,
        cursor: String,
    },
    Bulk(BulkPart),
    Leased {
        broker: String,
        queue: Option<String>,
    },
    Emptied {
        broker: String,
        queue: String,
        deleted: bool,
        at: Timestamp,
    },
    CatalogChanged {
        broker: String,
        changes: Bytes,
    },
    AgeBounds {
        broker: String,
    },
    PendingGroups {
        reports: Reports,
    },
    Pull {
        broker: String,
        queue: String,
        pull: PullFrame,
    },
    Window {
        broker: String,
        queue: String,
    },
    /// Each key with whom it belongs to.
    Holds {
        keys: Vec<(String, String)>,
    },
    Moves {
        broker: String,
        source: QueueName,
        cancel: Option<MessageId>,
    },
    Scheduled {
        broker: String,
        queue: Option<String>,
    },
    Lease {
        broker: String,
        origin: MessageId,
        id: MessageId,
    },
    Search(Query),
    Scanned {
        broker: String,
    },
}

impl Call {
    /// Slightly longer than the call can take on a healthy replica.
    fn timeout(&self) -> Duration {
        Duration::from_secs(match self {
            Self::Publish { timeout, messages, .. } if messages.iter().all(|it| it.0.properties.group.is_none()) => {
                return *timeout + Duration::from_secs(2);
            }
            // It may have to announce a pending group before it answers.
            Self::Publish { timeout, .. } => return *timeout + Duration::from_secs(6),
            Self::Search(query) => return query.timeout + Duration::from_secs(2),
            Self::Holds { .. }
            | Self::Leased { .. }
            | Self::Emptied { .. }
            | Self::Scheduled { .. }
            | Self::Lease { .. } => 2,
            Self::CatalogChanged { .. } | Self::AgeBounds { .. } | Self::PendingGroups { .. } | Self::Window { .. } => {
                2
            }
            Self::Find { .. } | Self::Retry { .. } | Self::Cancel { .. } | Self::List { .. } => 10,
            Self::Moves { .. } | Self::Scanned { .. } => 2,
            Self::Settle { .. } | Self::Pull { .. } => 30,
            Self::Bulk(_) => 600,
        })
    }
}

impl RequestContext {
    /// The replicas that this request may go to.
    pub(super) async fn others(&self) -> Vec<Arc<Peer>> {
        match self.cluster() {
            Some(cluster) => cluster.others().await,
            None => Vec::new(),
        }
    }

    pub(super) async fn call<T: DeserializeOwned>(&self, peer: &Peer, call: &Call) -> Result<Result<T>, CallError> {
        let lane = match call {
            Call::Publish { .. } => Lane::Publish,
            Call::Pull { .. } => Lane::Pull,
            Call::Retry { .. }
            | Call::Cancel { .. }
            | Call::Bulk(_)
            | Call::Emptied { .. }
            | Call::CatalogChanged { .. } => Lane::Change,
            _ => Lane::Control,
        };
        peer.call(lane, self.caller(), wire::encode(call).into(), Instant::now() + call.timeout()).await
    }

    /// Makes a call that is safe to repeat, so that any failure to answer can be reported as `peer-unavailable`.
    pub(super) async fn call_idempotent<T: DeserializeOwned>(&self, peer: &Peer, call: &Call) -> Result<T> {
        match self.call(peer, call).await {
            Ok(Err(Error { code: Code::ShuttingDown, .. })) => {
                Err(peer.unavailable(&CallError::Unreachable("it is shutting down".into())))
            }
            Ok(answer) => answer,
            Err(error) => Err(peer.unavailable(&error)),
        }
    }

    /// Calls every responsive peer, and returns the answers of those that succeed.
    pub(super) async fn broadcast<T: DeserializeOwned>(&self, call: &Call) -> Vec<T> {
        let others = self.others().await;
        let asked = others.iter().filter(|peer| peer.is_answering()).map(|peer| self.call_idempotent(peer, call));
        join_all(asked).await.into_iter().flatten().collect()
    }
}
