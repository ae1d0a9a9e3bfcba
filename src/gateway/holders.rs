//! Moves due messages, and asks the holders of persisted leases about their waiting copies.

use std::sync::Arc;

use futures_util::FutureExt;

use super::{Backend, Gateway, RequestContext};
use crate::{
    broker::LeaseCopy,
    cluster::{PROMPT, call},
    config::Config,
    delay::{self, AskHolder, Checker, LeaseState},
    error::Result,
    message::MessageId,
};

call! {
    GetLeaseState { broker: String, origin: MessageId, id: MessageId } -> Option<LeaseState>, Control, |_| PROMPT
}

pub(super) fn spawn_mover(gateway: &Arc<Gateway>, backend: &Arc<Backend>, config: &Config) {
    let (context, asking) = (RequestContext::of_replica(gateway), backend.clone());
    let ask_holder: AskHolder = Arc::new(move |copy| context.clone().ask_holder(asking.clone(), copy).boxed());
    let Backend { broker, cancellations, tracker, oversized, tasks, .. } = &**backend;
    let checker = Checker::new(broker.clone(), cancellations.clone(), ask_holder, config);
    let stopping = gateway.stopping.clone();
    tasks.lock().push(delay::spawn(
        broker.clone(),
        tracker.clone(),
        checker,
        config.publish,
        oversized.clone(),
        stopping,
    ));
}

impl RequestContext {
    async fn ask_holder(self, backend: Arc<Backend>, copy: LeaseCopy) -> Option<LeaseState> {
        let LeaseCopy { origin, id, holder, .. } = copy;
        if let Some(state) = backend.consumers.persisted().answer_for(origin, id).await {
            return Some(state);
        }
        let peer = self.others().await.into_iter().find(|peer| peer.is_answering() && peer.node() == holder)?;
        let call = GetLeaseState { broker: String::from(&**backend.broker.name()), origin, id };
        self.call_idempotent(&peer, &call).await.ok()?
    }

    pub(super) async fn lease_state(
        &self,
        broker: &str,
        origin: MessageId,
        id: MessageId,
    ) -> Result<Option<LeaseState>> {
        Ok(self.authorize_replica()?.backend(broker)?.consumers.persisted().answer_for(origin, id).await)
    }
}
