//! The authenticated caller of one request, and the only way from a request to the gateway's state.
//!
//! Every operation is a method of [`RequestContext`]. The `Gateway` inside it is private to this file, so an operation
//! gets a backend, the journal or the gateway itself only as the result of a grant check.

use std::{collections::BTreeMap, sync::Arc};

use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::{
    Backend, Candidate, Gateway, Quotas, bulk::Snapshots, pending_groups::PendingGroups, searches::JournalSearches,
};
use crate::{
    access::{BrowserHeaders, Digest, Target, Token},
    broker::LinkState,
    cluster::{
        ChannelBinding, Cluster,
        group_turns::GroupTurns,
        not_a_peer,
        wire::{CallCredentials, Caller, Hello, HelloReply},
    },
    config::{CloudEvents, Limits, Right},
    error::{Code, Error, Result},
    journal::{Journal, State, Status},
    message::group,
    publish::PublishOutcome,
    quota::Tenant,
    telemetry::traces::TraceContext,
};

#[derive(Clone)]
pub struct RequestContext(Arc<Inner>);

struct Inner {
    gateway: Arc<Gateway>,
    token: Arc<Token>,
    info: RequestInfo,
    /// Another replica forwarded the request and has charged its rate. It must not be forwarded again.
    forwarded: bool,
    /// The publishes of a stream that are on their way to other replicas.
    group_turns: GroupTurns,
}

/// What admission reads from a request's headers and connection.
pub struct RequestInfo {
    pub secret: Option<Digest>,
    pub request_id: String,
    pub peer: std::net::SocketAddr,
    pub trace: Option<TraceContext>,
}

/// Access for a caller who has a right on something. The operation must still check each item that it shows or changes.
#[derive(Clone, Copy)]
pub(super) struct PartialAccess<'a>(&'a Gateway);

impl<'a> PartialAccess<'a> {
    pub fn journal(self) -> &'a Journal {
        &self.0.journal
    }

    pub fn backend(self, name: &str) -> Result<&'a Arc<Backend>> {
        self.0.backend(name)
    }

    pub fn backends(self) -> impl Iterator<Item = &'a Backend> {
        self.0.backends.values().map(Arc::as_ref)
    }

    pub fn searches(self) -> &'a JournalSearches {
        &self.0.searches
    }

    pub fn snapshots(self) -> &'a Snapshots {
        &self.0.snapshots
    }

    /// This replica's name, if it is one of several.
    pub fn node(self) -> Option<String> {
        self.0.cluster.as_ref().map(|cluster| cluster.node().to_string())
    }

    /// A token that is cancelled when the gateway stops, at the latest.
    pub fn stop_token(self) -> CancellationToken {
        self.0.stopping.child_token()
    }

    pub async fn check_can_cancel(self, broker: &str, owner: &str) -> Result<()> {
        self.0.check_can_cancel(broker, owner).await
    }
}

/// The grant checks.
impl RequestContext {
    pub(super) fn may(&self, right: Right, backend: &Backend, target: Target) -> bool {
        self.token().may(right, backend.broker.name(), target)
    }

    /// Checks one grant, without charging the token's rate.
    pub(super) fn require(&self, right: Right, broker: &str, target: Target) -> Result<&Arc<Backend>> {
        let backend = self.0.gateway.backend(broker)?;
        if self.may(right, backend, target) {
            return Ok(backend);
        }
        Err(self.token().forbidden(format_args!("{} {target} on broker {:?}", verb(right), backend.broker.name())))
    }

    /// Checks one grant, and charges one request to the token's rate.
    pub(super) fn authorize(&self, right: Right, broker: &str, target: Target) -> Result<&Backend> {
        let backend = self.require(right, broker, target)?;
        self.charge_rate(1).map(|()| &**backend)
    }

    /// Checks that the token has one of `rights` on anything, and charges one request to its rate.
    pub(super) fn authorize_any(&self, rights: &[Right]) -> Result<PartialAccess<'_>> {
        let access = self.require_any(rights)?;
        self.charge_rate(1).map(|()| access)
    }

    /// The same, without charging the token's rate.
    pub(super) fn require_any(&self, rights: &[Right]) -> Result<PartialAccess<'_>> {
        if !rights.iter().any(|right| self.token().may_somewhere(*right)) {
            return Err(self.token().forbidden(format_args!("{} anything", verb(rights[0]))));
        }
        Ok(PartialAccess(&self.0.gateway))
    }

    pub(super) fn authorize_monitor(&self) -> Result<&Gateway> {
        let forbidden = || self.token().forbidden("read the status and the metrics; that takes monitor = true");
        (self.token().admin || self.token().monitor).then_some(&*self.0.gateway).ok_or_else(forbidden)
    }

    /// For what replicas tell each other, whoever their caller is.
    pub(super) fn authorize_replica(&self) -> Result<&Gateway> {
        self.0.forwarded.then_some(&*self.0.gateway).ok_or_else(not_a_peer)
    }

    pub(super) fn authorize_admin(&self, action: &str) -> Result<&Gateway> {
        let forbidden = || self.token().forbidden(format_args!("{action}; that takes admin = true"));
        self.token().admin.then_some(&*self.0.gateway).ok_or_else(forbidden)
    }
}

/// What needs no grant: the caller's own state, the limits, and the probes.
impl RequestContext {
    fn new(gateway: &Arc<Gateway>, token: Arc<Token>, info: RequestInfo, forwarded: bool) -> Self {
        Self(Arc::new(Inner { gateway: gateway.clone(), token, info, forwarded, group_turns: GroupTurns::default() }))
    }

    /// Authenticates a caller. On a `public` route, one that cannot be authenticated is admitted with no grants.
    pub fn admit(gateway: &Arc<Gateway>, info: RequestInfo, browser: &BrowserHeaders, public: bool) -> Result<Self> {
        let access = gateway.access.borrow();
        let token = access
            .identify(info.secret, browser)
            .or_else(|error| if public { Ok(access.unauthenticated()) } else { Err(error) })?;
        Ok(Self::new(gateway, token, info, false))
    }

    /// For reading the body of a signed request, which must come before its signature can be checked. It has no grants.
    pub fn unverified(gateway: &Arc<Gateway>, info: RequestInfo) -> Self {
        let token = gateway.access.borrow().unverified();
        Self::new(gateway, token, info, false)
    }

    /// Authenticates a forwarded call. The caller gets the grants that its token has in this replica's config.
    pub fn admit_forwarded(
        gateway: &Arc<Gateway>,
        credentials: Option<CallCredentials>,
        binding: &ChannelBinding,
    ) -> Result<Self> {
        let Caller { token, request_id, address } =
            gateway.cluster.as_ref().ok_or_else(not_a_peer)?.admit(credentials, binding)?;
        let token = gateway.access.borrow().named(&token).cloned();
        let token = token.ok_or_else(|| Code::Unauthenticated.with("its config does not have the caller's token"))?;
        let info = RequestInfo { secret: None, request_id, peer: address, trace: None };
        Ok(Self::new(gateway, token, info, true))
    }

    /// The context of this replica's own background work, in which it can call the other replicas.
    pub(super) fn of_replica(gateway: &Arc<Gateway>) -> Self {
        let info = RequestInfo { secret: None, request_id: String::new(), peer: ([0, 0, 0, 0], 0).into(), trace: None };
        let token = gateway.access.borrow().replica();
        Self::new(gateway, token, info, false)
    }

    pub(super) fn caller(&self) -> Caller {
        let RequestInfo { request_id, peer, .. } = &self.0.info;
        Caller { token: String::from(&*self.token().name), request_id: request_id.clone(), address: *peer }
    }

    /// `None` if the request may not be forwarded.
    pub(super) fn cluster(&self) -> Option<&Cluster> {
        self.0.gateway.cluster.as_deref().filter(|_| !self.0.forwarded)
    }

    pub(super) fn charge_rate(&self, cost: usize) -> Result<()> {
        if self.0.forwarded { Ok(()) } else { self.token().charge_rate(cost) }
    }

    pub fn tenant(&self) -> Tenant {
        self.0.token.tenant
    }

    /// Returns when a reload removes the caller's secret or one of its grants. A stream must then end.
    pub async fn revoked(&self) -> Error {
        let mut access = self.0.gateway.access.subscribe();
        loop {
            match access.borrow_and_update().token_for(self.0.info.secret) {
                Ok(token) if token.has_the_grants_of(self.token()) => {}
                Ok(_) => return Code::Forbidden.with("the token's grants have changed; open the stream again"),
                Err(error) => return error,
            }
            let _ = access.changed().await;
        }
    }

    pub(super) fn token(&self) -> &Token {
        &self.0.token
    }

    pub(super) fn trace(&self) -> Option<&TraceContext> {
        self.0.info.trace.as_ref()
    }

    pub fn limits(&self) -> &Limits {
        &self.0.gateway.limits
    }

    pub fn quotas(&self) -> &Quotas {
        &self.0.gateway.quotas
    }

    pub fn cloudevents(&self) -> CloudEvents {
        self.0.gateway.cloudevents
    }

    /// Fails if no broker has this name. An empty name means the default broker, or the only one.
    pub(super) fn broker_name(&self, name: &str) -> Result<&str> {
        Ok(self.0.gateway.backend(name)?.broker.name())
    }

    pub(super) fn broker_names(&self) -> Vec<String> {
        self.0.gateway.backends.keys().cloned().collect()
    }

    /// What keeps the gateway from sending this message now, if it has yet to be sent. Only the status has the cause.
    pub fn broker_problem(&self, status: &Status) -> Option<&'static str> {
        if !matches!(status.state(), State::Pending | State::Parked | State::Overdue) {
            return None;
        }
        let Ok(backend) = self.0.gateway.backend(&status.metadata.broker) else {
            return Some("its broker is no longer in the config");
        };
        match *backend.broker.publishing().borrow() {
            LinkState::Up => None,
            LinkState::Blocked => Some("a memory or disk alarm in the broker blocks publishing"),
            _ => Some("the broker is unavailable"),
        }
    }

    pub(super) fn check_not_draining(&self) -> Result<()> {
        self.0.gateway.gate.check()
    }

    pub async fn until_draining(&self) {
        self.0.gateway.gate.closed().await;
    }

    pub(super) fn is_stopping(&self) -> bool {
        self.0.gateway.stopping.is_cancelled()
    }

    /// Which idempotency keys this replica has. Each is the caller's own, or belongs to a queue that it may publish to.
    pub(super) async fn holds_keys(&self, keys: &[(String, String)]) -> Result<Vec<bool>> {
        self.0.gateway.journal.has_keys(keys).await
    }

    /// The caller must show only the counts of queues that it has checked a grant for.
    pub(super) async fn scheduled_in_journal(
        &self,
        broker: &str,
        queue: Option<&str>,
    ) -> Result<BTreeMap<String, usize>> {
        self.0.gateway.journal.scheduled(self.0.gateway.backend(broker)?.broker.name(), queue).await
    }

    /// Submits messages at once, to a backend that a grant check returned. The future ends with their outcomes.
    pub(super) fn enqueue(
        &self,
        backend: &Backend,
        messages: Vec<Candidate>,
        wait: bool,
        deadline: Instant,
    ) -> impl Future<Output = Vec<PublishOutcome>> + use<> {
        let gateway = &self.0.gateway;
        let bucket = |(message, _): &Candidate| message.properties.group.as_deref().map(group::bucket);
        let buckets: Vec<_> = gateway.pending_groups.iter().flat_map(|_| messages.iter().map(bucket)).collect();
        let gateway = buckets.iter().any(Option::is_some).then(|| gateway.clone());
        let submission = self.0.gateway.enqueue(backend, messages, self.tenant(), wait);
        async move {
            let outcomes = submission.outcomes(deadline).await;
            if let Some(gateway) = &gateway
                && let Some(pending_groups) = &gateway.pending_groups
                && outcomes.iter().any(PublishOutcome::is_with_gateway)
            {
                let pending = outcomes.iter().zip(buckets).filter(|(outcome, _)| outcome.is_with_gateway());
                let pending: Vec<_> = pending.filter_map(|(_, bucket)| bucket).collect();
                pending_groups.announce(&Self::of_replica(gateway), pending.into_iter()).await;
            }
            outcomes
        }
    }

    /// `None` without a cluster.
    pub(super) fn pending_groups(&self) -> Option<&PendingGroups> {
        self.0.gateway.pending_groups.as_ref()
    }

    pub(super) fn group_turns(&self) -> &GroupTurns {
        &self.0.group_turns
    }

    /// The readiness probe. Only an authenticated monitor is told why a broker is not ready.
    pub async fn ready(&self, broker: Option<&str>) -> Result<()> {
        let Token { admin, monitor, name, .. } = self.token();
        self.0.gateway.check_ready(broker, *admin || (*monitor && !name.is_empty())).await
    }

    /// Answers another replica's handshake, which the cluster's secret authenticates.
    pub async fn answer_hello(&self, hello: Option<Hello>, binding: &ChannelBinding) -> Result<HelloReply> {
        self.cluster().ok_or_else(not_a_peer)?.answer_hello(hello, binding, self.check_not_draining().is_err()).await
    }
}

fn verb(right: Right) -> &'static str {
    match right {
        Right::Publish => "publish to",
        Right::Consume => "consume from",
        other => other.name(),
    }
}
