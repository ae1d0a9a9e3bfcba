//! Calls other replicas on a caller's behalf. Each [`Call`] is declared beside the operation that makes it.

use std::sync::Arc;

use futures_util::future::join_all;

use super::{Call, CallError, Cluster, Peer, wire::Caller};
use crate::{
    access,
    error::{Code, Error, Result},
};

/// Which replicas a fan-out calls.
#[derive(Clone, Copy, PartialEq)]
pub enum Reach {
    All,
    /// The others fail at once, so that a replica which is away delays nothing.
    Answering,
}

/// What each of the other replicas answered, or why it did not.
pub struct Replies<T>(pub Vec<(Arc<Peer>, Result<T>)>);

impl<T> Replies<T> {
    /// The answers, and the replicas that gave none.
    pub fn split(self) -> (Vec<T>, Vec<(Arc<Peer>, Error)>) {
        let (mut answers, mut failures) = (Vec::new(), Vec::new());
        for (peer, reply) in self.0 {
            match reply {
                Ok(answer) => answers.push(answer),
                Err(error) => failures.push((peer, error)),
            }
        }
        (answers, failures)
    }

    /// Leaves out the replicas that did not answer, so nothing that follows from these can be reported as complete.
    pub fn partial(self) -> Vec<T> {
        self.0.into_iter().filter_map(|(_, reply)| reply.ok()).collect()
    }
}

/// The other replicas as one caller can reach them. It has none on a lone gateway, or for a call that was forwarded.
#[derive(Clone, Default)]
pub struct Relay(Option<(Arc<Cluster>, Caller)>);

impl Relay {
    pub fn new(cluster: Option<&Arc<Cluster>>, caller: impl FnOnce() -> Caller) -> Self {
        Self(cluster.map(|cluster| (cluster.clone(), caller())))
    }

    /// For this replica's own background work.
    pub fn of_replica(cluster: Option<&Arc<Cluster>>) -> Self {
        Self::new(cluster, || Caller {
            token: access::REPLICA.into(),
            request_id: String::new(),
            address: ([0, 0, 0, 0], 0).into(),
        })
    }

    pub fn cluster(&self) -> Option<&Cluster> {
        self.0.as_ref().map(|(cluster, _)| &**cluster)
    }

    pub async fn others(&self) -> Vec<Arc<Peer>> {
        match self.cluster() {
            Some(cluster) => cluster.others().await,
            None => Vec::new(),
        }
    }

    pub async fn call<C: Call>(&self, peer: &Peer, call: &C) -> Result<Result<C::Reply>, CallError> {
        match &self.0 {
            Some((_, caller)) => peer.call(caller.clone(), call).await,
            None => Err(CallError::Unreachable("this request may not be forwarded".into())),
        }
    }

    /// Makes a call that is safe to repeat, so that any failure to answer can be reported as `peer-unavailable`.
    pub async fn call_idempotent<C: Call>(&self, peer: &Peer, call: &C) -> Result<C::Reply> {
        match self.call(peer, call).await {
            Ok(Err(Error { code: Code::ShuttingDown, .. })) => {
                Err(peer.unavailable(&CallError::Unreachable("it is shutting down".into())))
            }
            Ok(answer) => answer,
            Err(error) => Err(peer.unavailable(&error)),
        }
    }

    /// One future for each other replica, which makes an idempotent call.
    pub async fn fan_out<C: Call>(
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

    pub async fn ask<C: Call>(&self, call: &C, reach: Reach) -> Replies<C::Reply> {
        Replies(join_all(self.fan_out(call, reach).await).await)
    }

    pub async fn ask_all<C: Call>(&self, call: &C) -> Replies<C::Reply> {
        self.ask(call, Reach::All).await
    }

    pub async fn ask_answering<C: Call>(&self, call: &C) -> Replies<C::Reply> {
        self.ask(call, Reach::Answering).await
    }
}
