//! Asks the holders of persisted leases about their waiting copies.

use std::sync::Arc;

use super::Backend;
use crate::{
    broker::LeaseCopy,
    cluster::{PROMPT, Relay, call},
    delay::LeaseState,
    message::MessageId,
};

call! {
    GetLeaseState { broker: String, origin: MessageId, id: MessageId } -> Option<LeaseState>, Control, |_| PROMPT
}

impl Backend {
    /// What has become of a lease. `None` if its holder does not answer, or does not know it.
    pub async fn ask_holder(self: Arc<Self>, relay: Relay, copy: LeaseCopy) -> Option<LeaseState> {
        let LeaseCopy { origin, id, holder, .. } = copy;
        if let Some(state) = self.consumers.persisted().answer_for(origin, id).await {
            return Some(state);
        }
        let peer = relay.others().await.into_iter().find(|peer| peer.is_answering() && peer.node() == holder)?;
        let call = GetLeaseState { broker: String::from(&**self.broker.name()), origin, id };
        relay.call_idempotent(&peer, &call).await.ok()?
    }
}
