//! Calls other replicas on a caller's behalf. Each [`Call`] is declared beside the operation that makes it.

use std::sync::Arc;

use futures_util::future::join_all;

use super::RequestContext;
use crate::{
    cluster::{Call, CallError, Peer},
    error::{Code, Error, Result},
};

/// Which replicas a fan-out calls.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Reach {
    All,
    /// The others fail at once, so that a replica which is away delays nothing.
    Answering,
}

/// What each of the other replicas answered, or why it did not.
pub(super) struct Replies<T>(pub Vec<(Arc<Peer>, Result<T>)>);

impl<T> Replies<T> {
    /// Fails unless every replica has answered.
    pub fn complete(self) -> Result<Vec<T>> {
        self.0.into_iter().map(|(_, reply)| reply).collect()
    }

    /// Leaves out the replicas that did not answer, so nothing that follows from these can be reported as complete.
    pub fn partial(self) -> Vec<T> {
        self.0.into_iter().filter_map(|(_, reply)| reply.ok()).collect()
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

    pub(super) async fn call<C: Call>(&self, peer: &Peer, call: &C) -> Result<Result<C::Reply>, CallError> {
        peer.call(self.caller(), call).await
    }

    /// Makes a call that is safe to repeat, so that any failure to answer can be reported as `peer-unavailable`.
    pub(super) async fn call_idempotent<C: Call>(&self, peer: &Peer, call: &C) -> Result<C::Reply> {
        match self.call(peer, call).await {
            Ok(Err(Error { code: Code::ShuttingDown, .. })) => {
                Err(peer.unavailable(&CallError::Unreachable("it is shutting down".into())))
            }
            Ok(answer) => answer,
            Err(error) => Err(peer.unavailable(&error)),
        }
    }

    /// One future for each other replica, which makes an idempotent call.
    pub(super) async fn fan_out<C: Call>(
        &self,
        call: &C,
        reach: Reach,
    ) -> Vec<impl Future<Output = (Arc<Peer>, Result<C::Reply>)> + Send> {
        let ask = |peer: Arc<Peer>| async move {
            let reply = match reach == Reach::All || peer.is_answering() {
                true => self.call_idempotent(&peer, call).await,
                false => Err(peer.unavailable(&CallError::Unresponsive("it has not answered its last probe".into()))),
            };
            (peer, reply)
        };
        self.others().await.into_iter().map(ask).collect()
    }

    pub(super) async fn ask_all<C: Call>(&self, call: &C) -> Replies<C::Reply> {
        Replies(join_all(self.fan_out(call, Reach::All).await).await)
    }

    pub(super) async fn ask_answering<C: Call>(&self, call: &C) -> Replies<C::Reply> {
        Replies(join_all(self.fan_out(call, Reach::Answering).await).await)
    }
}
