//! The queues that a message to an exchange reaches, and which of them can be behind a nack.
//!
//! A nack names no queue, and a count comes only after it. To leave out a queue that did refuse would lose the message
//! there, so a queue is cleared only if it cannot have been full. A queue that is wrongly suspected gets a duplicate.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use tokio::time::{Instant, sleep};

use crate::{
    broker::{Broker, Depth, LinkState, Outgoing, admin::policies::QueueSettings, link::ping::Pinged, wire::fields},
    error::Code,
    message::{ExchangeName, QueueName},
    topology::{Binding, Queue, QueueType, routing},
};

/// How many messages consumers are taken to be able to take between a nack and a count: two of the largest fetches, or
/// this many for each millisecond if that is more.
const DRAIN_MARGIN: usize = 2048;
const DRAINED_PER_MILLISECOND: usize = 40;
/// No consumer of a quorum queue can come, be served, ack and leave in less.
const PROMPT_COUNT: Duration = Duration::from_millis(25);
/// Without the management API, any queue may be full by a policy from this length on.
const SHORTEST_POLICY_LIMIT: usize = 800;
/// A queue that took the message may need this long to show it.
const RECOUNTS: usize = 10;
const RECOUNT_PAUSE: Duration = Duration::from_millis(25);
const TRUST_SETTINGS_FOR: Duration = Duration::from_secs(1);

pub struct Routes {
    pub queues: BTreeSet<QueueName>,
    pub coverage: Coverage,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Coverage {
    /// The management API shows that the message reaches no other queue.
    Complete,
    /// These are the bindings of the config file and the catalog. Other clients may have made more.
    Known,
    /// There are routes that the gateway cannot follow.
    Partial,
}

/// When a queue refuses messages.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Limit {
    Never,
    /// With no length limit, a queue still refuses while its node is down, or while it has no leader.
    Length(QueueType, Option<usize>),
    /// A count cannot tell.
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Suspicion {
    Cleared,
    Possible,
    /// It refuses messages if it has been full since it was last shorter. Only a send to it can show that.
    NearlyFull,
    Full,
}

impl Limit {
    fn new(kind: QueueType, length: Option<usize>, limits_bytes: bool, expires: bool) -> Self {
        // A count would keep a classic queue from expiring.
        let cannot_count = expires && kind == QueueType::Classic;
        if limits_bytes || cannot_count { Self::Unknown } else { Self::Length(kind, length) }
    }

    fn declared(queue: &Queue) -> Self {
        let can_refuse = queue.can_refuse_publishes();
        let length = queue.max_length.filter(|_| can_refuse).map(|length| length as usize);
        let limits_bytes = can_refuse && queue.arguments.contains_key("x-max-length-bytes");
        Self::new(queue.kind, length, limits_bytes, queue.expires())
    }

    fn listed(queue: &QueueSettings) -> Self {
        let kind = match queue.kind.as_str() {
            "stream" => return Self::Never,
            "classic" => QueueType::Classic,
            "quorum" => QueueType::Quorum,
            _ => return Self::Unknown,
        };
        let can_refuse = queue.values("overflow").any(|overflow| overflow != "drop-head");
        let lengths = queue.values("max-length").filter(|_| can_refuse);
        let length = lengths.map(|length| length.as_u64().unwrap_or(0) as usize).min();
        let limits_bytes = can_refuse && queue.values("max-length-bytes").next().is_some();
        Self::new(kind, length, limits_bytes, queue.values("expires").next().is_some())
    }
}

/// A quorum queue takes one message more than its limit. It then refuses more until it is down to four fifths of that.
fn fullness(kind: QueueType, limit: usize, ready: usize) -> Option<Suspicion> {
    match kind {
        QueueType::Classic => (ready >= limit).then_some(Suspicion::Full),
        QueueType::Quorum if ready > limit => Some(Suspicion::Full),
        QueueType::Quorum => (ready > limit.saturating_mul(4) / 5).then_some(Suspicion::NearlyFull),
    }
}

/// `delay` is the time from the nack to the count.
fn suspicion(kind: QueueType, limit: usize, depth: Depth, delay: Duration) -> Suspicion {
    // A pull from a classic queue leaves no consumer behind.
    let may_have_drained = depth.consumers > 0 || kind == QueueType::Classic || delay > PROMPT_COUNT;
    let drained = DRAIN_MARGIN.max(DRAINED_PER_MILLISECOND.saturating_mul(delay.as_millis() as usize));
    let margin = if may_have_drained { drained } else { 0 };
    let otherwise = if depth.ready + margin > limit / 2 { Suspicion::Possible } else { Suspicion::Cleared };
    fullness(kind, limit, depth.ready).unwrap_or(otherwise)
}

impl Broker {
    /// The bindings are read after this call began, so they include all that were there when the message was accepted.
    pub(super) async fn routes(&self, exchange: &ExchangeName, message: &Outgoing) -> Routes {
        let ask = async { self.management()?.routing(exchange).await.ok().map(Arc::new) };
        let listed = self.full.routings.get(exchange, Instant::now(), ask).await;
        let known = self.known();
        let key = &message.routing_key;
        let is_known = |binding: &Binding| known.bindings_of(exchange).any(|other| other.same_as(binding));
        let leads_on = listed.iter().flat_map(|listed| &listed.bindings).any(|it| it.onward_exchange().is_some());
        let coverage = match &listed {
            // The listing does not have the bindings of further exchanges.
            Some(_) if leads_on => Coverage::Partial,
            // JSON loses the types by which a headers exchange compares.
            Some(listed) if listed.is_whole && ["direct", "topic", "fanout"].contains(&listed.kind.as_str()) => {
                let routes = listed.bindings.iter().filter(|it| routing::matches(Some(&listed.kind), it, key, None));
                let queues: BTreeSet<QueueName> = routes.filter_map(Binding::queue).cloned().collect();
                // With none, an alternate exchange may take it.
                let coverage = if queues.is_empty() { Coverage::Partial } else { Coverage::Complete };
                return Routes { queues, coverage };
            }
            // The API is there to rule out unknown queues, so its silence must not do that.
            None if self.management().is_some() => Coverage::Partial,
            Some(listed) if !listed.is_whole || !listed.bindings.iter().all(is_known) => Coverage::Partial,
            _ if known.can_route(exchange) => Coverage::Known,
            _ => Coverage::Partial,
        };
        let headers = fields::headers(&message.headers);
        let queues = known.routed_queues(exchange, key, Some(&headers));
        Routes { queues, coverage }
    }

    async fn limit(&self, queue: &QueueName) -> Limit {
        let known = self.known();
        let declared = known.queues().get(queue).filter(|it| it.declare).map(|it| Limit::declared(it));
        let Some(policies) = &self.policy_check else { return declared.unwrap_or(Limit::Unknown) };
        let now = Instant::now();
        let ask = async { policies.queue_settings(queue).await.ok().as_ref().map(Limit::listed) };
        let listed = self.full.limits.get(queue, now.checked_sub(TRUST_SETTINGS_FOR).unwrap_or(now), ask).await;
        // While the API does not answer, any queue may have a limit from a policy.
        listed.or(declared.filter(|limit| matches!(limit, Limit::Length(_, Some(_))))).unwrap_or(Limit::Unknown)
    }

    /// Whether the queues that took a nacked message can be relied on to keep it. The nack does not wait for their
    /// confirms, and a new channel is also nacked by a quorum queue that has no leader.
    pub(super) async fn is_settled(&self) -> bool {
        let ping = async { self.pinger.ping(&QueueName::ping(), "").await.is_ok_and(|it| it == Pinged::Confirmed) };
        // The ping may have gone through another node, so the link is looked at afterwards.
        self.full.pings.get(&(), Instant::now(), ping).await
            && self.publishing.state() == LinkState::Up
            && !self.publishing.may_be_in_election()
    }

    /// Whether `queue` has refused the message that its exchange nacked at `nacked_at`.
    pub(super) async fn suspicion_of(&self, queue: &QueueName, nacked_at: Instant) -> Suspicion {
        let (kind, limit) = match self.limit(queue).await {
            Limit::Never => return Suspicion::Cleared,
            Limit::Unknown => return Suspicion::Possible,
            Limit::Length(kind, limit) => (kind, limit),
        };
        let found = match (self.fresh_depth(queue).await, limit) {
            (Ok(depth), _) => match limit.map(|limit| suspicion(kind, limit, depth, nacked_at.elapsed())) {
                Some(found) if found != Suspicion::Cleared => found,
                _ if self.policy_check.is_none() && depth.ready >= SHORTEST_POLICY_LIMIT => Suspicion::Possible,
                _ => Suspicion::Cleared,
            },
            (Err(error), _) if error.code == Code::QueueNotFound => return Suspicion::Cleared,
            // Another connection's exclusive queue, or one that the gateway's user may not look at.
            (Err(error), None) if error.code == Code::Forbidden => return Suspicion::Cleared,
            (Err(_), _) => Suspicion::Possible,
        };
        if found == Suspicion::Cleared && kind == QueueType::Quorum && !self.shows_life(queue, nacked_at).await {
            return Suspicion::Possible;
        }
        if found == Suspicion::Full {
            self.full.seen_full.note(queue.clone());
        }
        if self.full.seen_full.has(queue) { Suspicion::Full } else { found }
    }

    /// A quorum queue with no leader is counted as empty and unused. One that took the message is neither.
    async fn shows_life(&self, queue: &QueueName, mut since: Instant) -> bool {
        for _ in 0..RECOUNTS {
            let depth = self.full.depths.get(queue, since, self.manager.depth(queue)).await;
            if depth.is_ok_and(|depth| depth != Depth::default()) {
                return true;
            }
            since = Instant::now();
            sleep(RECOUNT_PAUSE).await;
        }
        false
    }

    /// The depth of `queue`, if it would refuse a message.
    pub(super) async fn depth_if_full(&self, queue: &QueueName) -> Option<Depth> {
        let Limit::Length(kind, Some(limit)) = self.limit(queue).await else { return None };
        let depth = self.fresh_depth(queue).await.ok()?;
        (fullness(kind, limit, depth.ready)? == Suspicion::Full || self.full.refusing.has(queue)).then_some(depth)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_queue_that_was_full_is_not_cleared_by_what_its_consumers_took_since(
            limit in prop_oneof![0..20usize, 0..100_000usize],
            taken in 0..=DRAIN_MARGIN,
            is_classic in any::<bool>(),
            is_late in any::<bool>(),
        ) {
            let kind = if is_classic { QueueType::Classic } else { QueueType::Quorum };
            let least_when_refusing = if is_classic { limit } else { limit * 4 / 5 + 1 };
            prop_assert!(fullness(kind, limit, least_when_refusing).is_some());
            let most_with_room = if is_classic { limit.checked_sub(1) } else { Some(limit) };
            prop_assert_ne!(most_with_room.and_then(|ready| fullness(kind, limit, ready)), Some(Suspicion::Full));
            let depth = Depth { ready: least_when_refusing.saturating_sub(taken), consumers: usize::from(!is_classic && !is_late) };
            let delay = if is_late { 2 * PROMPT_COUNT } else { Duration::ZERO };
            prop_assert_ne!(suspicion(kind, limit, depth, delay), Suspicion::Cleared);
        }
    }
}
