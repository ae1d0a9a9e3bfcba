//! Routes each message that has a group or an idempotency key to the replica that owns it.
//!
//! Rendezvous hashing ranks the replicas for each key. The first is the owner and the rest are fallbacks. The message
//! goes to the first that is reachable and not draining, which [checks its key](super::key_check).
//!
//! A message with a group is ranked by that, and its key goes with it. While a replica has
//! [pending messages](super::holdings) in the group's bucket, no other may take it.

use std::{cmp::Reverse, collections::BTreeMap, sync::Arc, time::Duration};

use futures_util::future::join_all;
use tokio::time::Instant;

use super::{
    CallError, Cluster, GroupTurns, PROMPT, Peer, Placement, Relay, call,
    holdings::{Holder, Holdings},
};
use crate::{
    error::{Code, Error},
    publish::{Candidate, PublishOutcome, refuse_all},
    quota::{Permit, Quota, Tenant},
};

/// An index among the other replicas, or `None` for this one.
type ReplicaIndex = Option<usize>;

call! {
    Publish { broker: String, messages: Vec<Candidate>, wait: bool, timeout: Duration } -> Vec<PublishOutcome>, Publish,
    |call| {
        // It may have to ask for keys first, and to announce what is pending before it answers.
        call.timeout + 5 * PROMPT
    }
}

/// Routes the messages of one request.
pub struct KeyRouter<F> {
    /// It must have a cluster.
    pub relay: Relay,
    pub holdings: Arc<Holdings>,
    pub broker: Arc<str>,
    pub tenant: Tenant,
    /// `limits.in_flight_size`, which a message counts against while it is on its way to another replica.
    pub in_flight: Quota,
    pub wait: bool,
    pub deadline: Instant,
    /// Publishes messages on this replica, and gives their outcomes.
    pub publish_here: F,
}

struct Routed {
    index: usize,
    candidate: Candidate,
    /// The replicas to try, in order. This replica is among them.
    route: Vec<ReplicaIndex>,
    /// The replica that has earlier messages of its group. The others can only find it to be a duplicate.
    holder: Option<ReplicaIndex>,
    /// Its part of `limits.request_memory`.
    _permit: Permit,
}

/// Ranks the replicas for each message. One with no group and no key stays on this replica.
fn route(
    cluster: &Cluster,
    pending: &Holdings,
    others: &[Arc<Peer>],
    messages: Vec<Candidate>,
    mut permit: Permit,
) -> Vec<Routed> {
    let named = others.iter().enumerate().filter_map(|(index, peer)| Some((Some(index), peer.node()?)));
    let own = [(None, String::from(&**cluster.node()))];
    let nodes: Vec<(ReplicaIndex, String)> = named.chain(own).collect();
    let routed = messages.into_iter().enumerate().map(|(index, mut candidate)| {
        let (placement, mut route, mut holder) = (Placement::of(&candidate.0), vec![None], None);
        if let Some(placement) = placement {
            let mut ranked: Vec<_> = nodes.iter().map(|(at, node)| (Reverse(placement.score(node)), *at)).collect();
            ranked.sort_unstable();
            route = ranked.into_iter().map(|(_, replica)| replica).collect();
        }
        if let Some(Placement::Group(bucket)) = placement {
            let find = |holder: &Holder| match holder.is_this_replica {
                true => Some(None),
                false => others.iter().position(|peer| holder.is(peer)).map(Some),
            };
            match &pending.holders(bucket)[..] {
                [] => {}
                [only] if let Some(replica) = find(only) => {
                    route.sort_by_key(|other| *other != replica);
                    holder = Some(replica);
                }
                [first, ..] => {
                    _ = candidate.1.get_or_insert_with(|| held_elsewhere(format_args!("replica {:?}", first.node)))
                }
            }
        }
        let _permit = permit.split_off(permit.amount().min(candidate.0.weight() as u64));
        Routed { index, candidate, route, holder, _permit }
    });
    routed.collect()
}

fn held_elsewhere(holder: impl std::fmt::Display) -> Error {
    Code::PeerUnavailable.with(format!(
        "group: {holder} may have earlier messages of it pending, and cannot take this one now; try again shortly, or see /v1/status if it is away"
    ))
}

impl<F: Fn(Vec<Candidate>) -> Published, Published: Future<Output = Vec<PublishOutcome>>> KeyRouter<F> {
    /// The messages take their turns in their groups now, and are routed when the future is polled.
    pub fn outcomes(
        self,
        mut messages: Vec<Candidate>,
        turns: &GroupTurns,
        permit: Permit,
    ) -> impl Future<Output = Vec<PublishOutcome>> + use<F, Published> {
        let group = if let [(message, _)] = &messages[..] { message.properties.group.clone() } else { None };
        let turn = group.map(|group| turns.take(group));
        async move {
            let Some(mut turn) = turn else { return self.route_and_send(messages, permit).await };
            refuse_all(&mut messages, turn.wait().await.as_ref());
            let outcomes = self.route_and_send(messages, permit).await;
            turn.end(
                outcomes.iter().find(|outcome| outcome.accepted.is_none()).and_then(|outcome| outcome.error.clone()),
            );
            outcomes
        }
    }

    async fn route_and_send(&self, messages: Vec<Candidate>, permit: Permit) -> Vec<PublishOutcome> {
        if messages.iter().any(|(message, _)| message.properties.group.is_some()) {
            self.holdings.started().await;
        }
        let cluster = self.relay.cluster().expect("it is made only in a cluster");
        let others = cluster.others().await;
        let mut remaining = route(cluster, &self.holdings, &others, messages, permit);
        let mut outcomes = BTreeMap::new();
        while !remaining.is_empty() {
            let mut groups: BTreeMap<ReplicaIndex, Vec<Routed>> = BTreeMap::new();
            for mut message in remaining.drain(..) {
                groups.entry(message.route.remove(0)).or_default().push(message);
            }
            let sent = groups.into_iter().map(async |(replica, group)| match replica {
                Some(index) => self.forward_group(index, &others[index], group).await,
                None => (self.publish_locally(group).await, Vec::new()),
            });
            for (answered, untaken) in join_all(sent).await {
                outcomes.extend(answered);
                remaining.extend(untaken);
            }
        }
        outcomes.into_values().collect()
    }

    /// Returns the outcomes by index. The outbox meters the messages from here on, so no copy is kept.
    async fn publish_locally(&self, group: Vec<Routed>) -> Vec<(usize, PublishOutcome)> {
        let (indexes, messages): (Vec<_>, _) = group.into_iter().map(|it| (it.index, it.candidate)).unzip();
        let outcomes = (self.publish_here)(messages).await;
        indexes.into_iter().zip(outcomes).collect()
    }

    /// Returns the outcomes by index, and the messages to try on the next replica.
    async fn forward_group(
        &self,
        replica: usize,
        peer: &Peer,
        group: Vec<Routed>,
    ) -> (Vec<(usize, PublishOutcome)>, Vec<Routed>) {
        let outcomes = self.forward(peer, group.iter().map(|message| message.candidate.clone()).collect()).await;
        let (mut answered, mut untaken) = (Vec::new(), Vec::new());
        for (mut message, outcome) in group.into_iter().zip(outcomes) {
            if outcome.is_none() && message.holder == Some(Some(replica)) {
                message.candidate.1.get_or_insert_with(|| held_elsewhere(peer));
            }
            match outcome {
                Some(outcome) => answered.push((message.index, outcome)),
                None => untaken.push(message),
            }
        }
        (answered, untaken)
    }

    /// Returns `None` for each message to try on the next replica.
    async fn forward(&self, peer: &Peer, mut messages: Vec<Candidate>) -> Vec<Option<PublishOutcome>> {
        let (count, weight) = (messages.len(), messages.iter().map(|(message, _)| message.weight() as u64).sum());
        let room = self.in_flight.take(self.tenant, weight);
        refuse_all(&mut messages, room.as_ref().err());
        let timeout = self.deadline.saturating_duration_since(Instant::now());
        let broker = self.broker.to_string();
        let keyed: Vec<bool> =
            messages.iter().map(|(message, _)| message.properties.idempotency_key.is_some()).collect();
        let call = Publish { broker, messages, wait: self.wait, timeout };
        let error = match self.relay.call(peer, &call).await {
            Ok(Ok(outcomes)) => {
                let took = |it: &PublishOutcome| it.error.as_ref().is_none_or(|error| error.code != Code::ShuttingDown);
                return outcomes.into_iter().map(|outcome| Some(outcome).filter(took)).collect();
            }
            Err(CallError::Unreachable(_)) => return vec![None; count],
            Ok(Err(error)) => error.at(peer),
            Err(error @ CallError::Unresponsive(_)) => peer.unavailable(&error),
            Err(CallError::OutcomeUnknown(cause)) => {
                let detail =
                    format!("the message went to {peer}, which has its key or group, and {cause}; send it again");
                Error { retryable: true, ..Code::OutcomeUnknown.with(detail) }
            }
        };
        // Without a key, sending it again could make a second message.
        let error = |keyed| Error {
            retryable: error.retryable && (keyed || error.code != Code::OutcomeUnknown),
            ..error.clone()
        };
        keyed.into_iter().map(|keyed| Some(PublishOutcome { keyed, ..error(keyed).into() })).collect()
    }
}
