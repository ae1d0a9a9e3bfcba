use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, SystemTime},
};

use futures_util::{Stream, StreamExt, TryStreamExt, future::join_all, stream};
use tokio::time::{Instant, sleep};

use super::{RequestContext, at_most, queue_name};
use crate::{
    access::Target,
    cluster::{Call, CallError, LeaseFrame, Peer, call},
    components::{Backend, owned::PullFrame},
    config::Right,
    consume::{Leased, Pull, PullKind, Receipt, SettleResult, Settlement, Subscription, lease_ended_error},
    error::{Code, Error, Result, quoted},
    journal::LateSettlement,
    message::{Death, MessageId, QueueName},
};

const DEFAULT_OUTSTANDING: usize = 10;
const SUBSCRIPTION_POLL: Duration = Duration::from_secs(3600);
/// For how long a subscription rides out a missing queue, broker or owner, or the lease limit.
const RETRY_FOR: Duration = Duration::from_secs(60);
const RETRY_EVERY: Duration = Duration::from_millis(250);

pub struct PullRequest {
    pub max: Option<u32>,
    pub max_per_group: Option<u32>,
    /// The largest response that the caller's protocol accepts.
    pub max_bytes: usize,
    pub wait: Option<Duration>,
    /// The caller's own deadline, if it sent one.
    pub deadline: Option<Instant>,
    pub visibility: Option<Duration>,
    pub kind: PullKind,
}

pub enum Pulled {
    Messages(Vec<Leased>),
    /// One of the acks that came with the pull failed, so nothing was leased.
    AckFailed(Vec<SettleResult>),
    /// The acks took effect, and then the pull failed.
    OnlyAcked(Error),
}

impl PullRequest {
    fn max_per_group(&self) -> Result<usize> {
        let most = Some(self.max_per_group.unwrap_or(1) as usize).filter(|most| *most > 0);
        most.ok_or_else(|| Error::invalid("max_per_group: give at least 1"))
    }
}

call! {
    Settle { broker: String, queue: String, receipts: Vec<String>, how: Settlement } -> Vec<SettleResult>, Control,
    |_| Duration::from_secs(30)
}

impl RequestContext {
    pub async fn pull(&self, broker: &str, queue: &str, request: PullRequest, ack: &[String]) -> Result<Pulled> {
        let (queue, began) = (queue_name(queue)?, SystemTime::now());
        let backend = self.authorize(Right::Consume, broker, Target::Queue(&queue))?;
        let max = request.max.unwrap_or(1) as usize;
        self.check_max(max)?;
        let max_per_group = request.max_per_group()?;
        let wait = at_most("wait", request.wait.unwrap_or_default(), self.limits().wait)?;
        let visibility = backend.visibility(&queue, request.visibility)?;
        if !ack.is_empty() {
            self.check_count("ack", ack.len())?;
            let results = self.end_leases(backend, &queue, ack, Settlement::Ack).await;
            if results.iter().any(Result::is_err) {
                return Ok(Pulled::AckFailed(results));
            }
        }
        let wait =
            request.deadline.map_or(wait, |deadline| wait.min(deadline.saturating_duration_since(Instant::now())));
        let (max_bytes, tenant) = (request.max_bytes, self.tenant());
        let pull = Pull {
            max,
            max_per_group,
            max_bytes,
            wait,
            waited: Duration::ZERO,
            visibility,
            subscription: None,
            tenant,
            kind: request.kind,
        };
        match self.lease(backend, &queue, pull).await {
            Err(error) if !ack.is_empty() => Ok(Pulled::OnlyAcked(error)),
            result => result.inspect(|leases| self.trace_leases(&queue, began, leases)).map(Pulled::Messages),
        }
    }

    /// One result for each receipt, in order.
    pub async fn settle(
        &self,
        broker: &str,
        queue: &str,
        receipts: &[String],
        how: Settlement,
    ) -> Result<Vec<SettleResult>> {
        let queue = self.broker_name(broker).and_then(|_| queue_name(queue))?;
        // Settling is not rate-limited, because it frees the gateway's resources.
        let backend = self.require(Right::Consume, broker, Target::Queue(&queue))?;
        self.check_count("receipts", receipts.len())?;
        let how = match how {
            Settlement::Extend { visibility } => {
                Settlement::Extend { visibility: Some(backend.visibility(&queue, visibility)?) }
            }
            Settlement::Nack { delay, reason } => {
                let delay = delay.map(|delay| at_most("delay", delay, self.limits().delay)).transpose()?;
                Settlement::Nack { delay, reason: Death::shorten(&reason).into() }
            }
            Settlement::Reject { reason } => Settlement::Reject { reason: Death::shorten(&reason).into() },
            Settlement::Ack | Settlement::Release => how,
        };
        Ok(self.end_leases(backend, &queue, receipts, how).await)
    }

    /// Deletes or hides messages whose leases have run out, when they are next fetched.
    pub async fn settle_late(&self, broker: &str, queue: &QueueName, settlements: Vec<LateSettlement>) -> Result<()> {
        let backend = self.require(Right::Consume, broker, Target::Queue(queue))?;
        backend.broker.manager().find_queue(queue).await?;
        backend.consumers.settle_late(queue, settlements).await
    }

    pub fn is_deleted_late(&self, broker: &str, queue: &QueueName, id: MessageId, stay: i64) -> Result<bool> {
        let late = self.require(Right::Consume, broker, Target::Queue(queue))?.consumers.late().get(queue, id);
        Ok(late.is_some_and(|late| late.hidden_until.is_none() && late.stay == stay))
    }

    /// `request.max` is the window. It pulls only when it is polled, so a client that stops reading stops leasing.
    pub async fn subscribe(
        &self,
        broker: &str,
        queue: &str,
        request: PullRequest,
    ) -> Result<impl Stream<Item = Result<Vec<Leased>>> + use<>> {
        let queue = queue_name(queue)?;
        let backend = self.require(Right::Consume, broker, Target::Queue(&queue))?.clone();
        self.charge_rate(1)?;
        let window = request.max.map_or(self.limits().leases.min(DEFAULT_OUTSTANDING), |max| max as usize);
        if window > self.limits().leases {
            return Err(Error::invalid(format!(
                "max_outstanding: the limit is {} (limits.leases)",
                self.limits().leases
            )));
        }
        let visibility = backend.visibility(&queue, request.visibility)?;
        let pull = Pull {
            max: self.limits().batch,
            max_per_group: request.max_per_group()?,
            max_bytes: request.max_bytes,
            wait: Duration::ZERO,
            waited: Duration::ZERO,
            visibility,
            subscription: Some(Subscription { id: rand::random(), max_outstanding: window }),
            tenant: self.tenant(),
            kind: request.kind,
        };
        // The first pull is made now, so that a mistake fails at once.
        let first = self.lease(&backend, &queue, pull).await?;
        let next = move |state: (Self, Arc<Backend>, QueueName)| async move {
            let (context, backend, queue) = &state;
            let leases = tokio::select! {
                biased;
                error = context.revoked() => Err(error),
                leases = context.next_leases(backend, queue, pull) => leases,
            };
            leases.map(|leases| Some((leases, state)))
        };
        let (rest, context) = (stream::try_unfold((self.clone(), backend, queue.clone()), next), self.clone());
        let batches = stream::iter((!first.is_empty()).then_some(Ok(first))).chain(rest);
        Ok(batches.inspect_ok(move |leases| context.trace_leases(&queue, SystemTime::now(), leases)))
    }

    async fn lease(&self, backend: &Backend, queue: &QueueName, pull: Pull) -> Result<Vec<Leased>> {
        backend.lease(|| self.relay(), self.gate(), queue, pull).await
    }

    pub(super) async fn pull_forwarded(&self, broker: &str, queue: &str, frame: PullFrame) -> Result<Vec<LeaseFrame>> {
        let queue = queue_name(queue)?;
        let backend = match frame.kind {
            PullKind::Look => self.replica_backend(broker)?,
            _ => {
                self.check_max(frame.max).and_then(|()| self.require(Right::Consume, broker, Target::Queue(&queue)))?
            }
        };
        backend.lease_for_replica(&queue, frame, self.tenant()).await
    }

    /// Waits for room in a subscription's window, and then for at least one message.
    async fn next_leases(&self, backend: &Backend, queue: &QueueName, pull: Pull) -> Result<Vec<Leased>> {
        use Code::{BrokerUnavailable, Overloaded, PeerUnavailable, QueueNotFound, TooManyLeases};
        let mut failing_since = None;
        loop {
            // After a failure, an empty answer shows that all is well again.
            let wait = if failing_since.is_some() { Duration::ZERO } else { SUBSCRIPTION_POLL };
            match self.lease(backend, queue, Pull { wait, ..pull }).await {
                Ok(leases) if leases.is_empty() => failing_since = None,
                Err(Error {
                    code: QueueNotFound | BrokerUnavailable | PeerUnavailable | TooManyLeases | Overloaded,
                    ..
                }) if failing_since.get_or_insert_with(Instant::now).elapsed() < RETRY_FOR => {
                    sleep(RETRY_EVERY).await;
                }
                result => return result,
            }
        }
    }

    fn trace_leases(&self, queue: &QueueName, began: SystemTime, leases: &[Leased]) {
        if let Some(trace) = self.trace().filter(|_| !leases.is_empty()) {
            trace.received(queue, began, leases.iter().map(|lease| &lease.message.properties.headers));
        }
    }

    /// The replica that a receipt names, unless that is this one or the request has come from another.
    pub(super) fn other_replica(&self, named: Option<String>) -> Option<String> {
        named.filter(|name| self.cluster().is_some_and(|it| **it.node() != **name))
    }

    pub(super) async fn end_leases(
        &self,
        backend: &Backend,
        queue: &QueueName,
        receipts: &[String],
        how: Settlement,
    ) -> Vec<SettleResult> {
        let span = self.trace().and_then(|trace| trace.settling(how.name(), queue));
        let mut results: Vec<SettleResult> = vec![Ok(None); receipts.len()];
        let mut by_holder: BTreeMap<Option<String>, Vec<(usize, Receipt)>> = BTreeMap::new();
        for (index, text) in receipts.iter().enumerate() {
            match Receipt::parse(text, self.tenant()) {
                Ok((receipt, replica)) => {
                    by_holder.entry(self.other_replica(replica)).or_default().push((index, receipt));
                }
                Err(error) => results[index] = Err(error),
            }
        }
        let settled = by_holder.into_iter().map(async |(holder, held)| {
            let (indexes, receipts): (Vec<usize>, Vec<Receipt>) = held.into_iter().unzip();
            let answers = match holder {
                None => backend.consumers.settle(queue, receipts, how.clone()).await,
                Some(holder) => self.settle_elsewhere(backend, queue, &holder, receipts, &how).await,
            };
            indexes.into_iter().zip(answers)
        });
        join_all(settled).await.into_iter().flatten().for_each(|(index, answer)| results[index] = answer);
        span.into_iter()
            .for_each(|span| span.end_batch(results.len(), results.iter().find_map(|it| it.as_ref().err())));
        results
    }

    /// The holder comes first, because only that knows a lease which is not persisted.
    async fn settle_elsewhere(
        &self,
        backend: &Backend,
        queue: &QueueName,
        holder: &str,
        receipts: Vec<Receipt>,
        how: &Settlement,
    ) -> Vec<SettleResult> {
        let (at, texts) = (Instant::now().into_std(), receipts.iter().map(Receipt::to_string).collect());
        let call = Settle {
            broker: String::from(&**backend.broker.name()),
            queue: String::from(&**queue),
            receipts: texts,
            how: how.clone(),
        };
        let mut results =
            self.call_holder(holder, &call).await.unwrap_or_else(|error| vec![Err(error); receipts.len()]);
        let is_unsettled = |(_, result): &(Receipt, &mut SettleResult)| {
            matches!(result, Err(Error { code: Code::PeerUnavailable | Code::ShuttingDown, .. }))
        };
        let (receipts, unsettled): (Vec<_>, Vec<_>) =
            receipts.into_iter().zip(&mut results).filter(is_unsettled).unzip();
        if !receipts.is_empty() {
            let settled = backend.consumers.persisted().settle(queue, receipts, how, at).await;
            let is_gone = self.is_gone(holder);
            for (result, settled) in unsettled.into_iter().zip(settled) {
                settled.or(is_gone.then(|| Err(lease_ended_error()))).into_iter().for_each(|settled| *result = settled);
            }
        }
        results
    }

    /// Whether a replica's leases have ended with it, apart from the persisted ones.
    pub(super) fn is_gone(&self, holder: &str) -> bool {
        self.holdings().is_some_and(|holdings| holdings.has_stopped_by_name(holder)) || self.is_not_listed(holder)
    }

    /// Whether the config lists the replicas, and this one is not among them. A replica leaves DNS while it is replaced.
    fn is_not_listed(&self, node: &str) -> bool {
        let is_other = |peer: &Arc<Peer>| peer.node().is_some_and(|name| name != node);
        self.cluster().is_none_or(|cluster| !cluster.uses_dns() && cluster.known().iter().all(is_other))
    }

    /// A receipt holds a replica's name and no address, so a forged one cannot direct a call outside the cluster.
    pub(super) async fn call_holder<C: Call>(&self, holder: &str, call: &C) -> Result<C::Reply> {
        let others = self.relay().others().await;
        if let Some(peer) = others.iter().find(|peer| peer.node().as_deref() == Some(holder)) {
            // A silent one would use up the lease.
            return match peer.is_answering() {
                true => self.relay().call_idempotent(peer, call).await,
                false => {
                    Err(peer.unavailable(&CallError::Unresponsive("it holds the lease, and does not answer".into())))
                }
            };
        }
        Err(Code::PeerUnavailable
            .with(format!("replica {} holds the lease, and has not been found; try again shortly", quoted(holder))))
    }
}

impl Backend {
    fn visibility(&self, queue: &QueueName, asked: Option<Duration>) -> Result<Duration> {
        match asked {
            None => Ok(self.broker.policy(queue).visibility),
            Some(asked) if asked < Duration::from_millis(1) => {
                Err(Error::invalid("visibility: it must be at least 1ms"))
            }
            Some(asked) => Ok(asked),
        }
    }
}
