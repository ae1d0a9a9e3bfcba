//! The authenticated caller of one request, and the only way from a request to the gateway's state.
//!
//! Every operation is a method of [`RequestContext`]. The `Gateway` inside it is private to this file, so an operation
//! gets a backend, the journal or the gateway itself only as the result of a grant check.

use std::sync::Arc;

use futures_util::{
    FutureExt,
    future::{BoxFuture, try_join_all},
};
use jiff::Timestamp;
use tokio::{sync::RwLockReadGuard, time::Instant};
use tokio_util::sync::CancellationToken;

use super::{Gateway, dry_runs::Snapshots};
use crate::{
    access::{BrowserHeaders, Digest, Target, Token},
    broker::LinkState,
    cluster::{
        ChannelBinding, Cluster, GroupTurns, Placement, Relay,
        holdings::Holdings,
        key_routing::KeyRouter,
        not_a_peer,
        wire::{CallCredentials, Caller, Hello, HelloReply},
    },
    components::{Backend, Components, Quotas},
    config::{CloudEvents, Limits, Right},
    error::{Code, Error, Result},
    gate::Gate,
    journal::{Journal, State, Status},
    message::{Message, QueueName},
    monitor::Monitor,
    publish::{Candidate, PublishOutcome},
    quota::{Permit, Tenant},
    telemetry::traces::TraceContext,
    topology::KnownSchedule,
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
        &self.0.components.journal
    }

    pub fn backend(self, name: &str) -> Result<&'a Arc<Backend>> {
        self.0.components.backend(name)
    }

    pub fn backends(self) -> impl Iterator<Item = &'a Backend> {
        self.0.components.backends.values().map(Arc::as_ref)
    }

    /// `None` on a lone gateway.
    pub fn holdings(self) -> Option<&'a Holdings> {
        self.0.components.holdings.as_deref()
    }

    /// Keeps this replica from handing messages over.
    pub async fn hold_handovers(self) -> RwLockReadGuard<'a, ()> {
        self.0.components.handing_over.read().await
    }

    /// Reads what the other gateways have done, on one broker or on all. See [`SharedLog::catch_up`].
    ///
    /// [`SharedLog::catch_up`]: crate::cluster::log::SharedLog::catch_up
    pub async fn catch_up(self, broker: Option<&str>) -> Result<()> {
        let chosen = self.backends().filter(|it| broker.is_none_or(|name| name == &**it.broker.name()));
        try_join_all(chosen.map(|backend| backend.log.catch_up())).await.map(drop)
    }

    pub fn snapshots(self) -> &'a Snapshots {
        &self.0.snapshots
    }

    /// This replica's name, if it is one of several.
    pub fn node(self) -> Option<String> {
        self.0.components.cluster.as_ref().map(|cluster| cluster.node().to_string())
    }

    /// A token that is cancelled when the gateway stops, at the latest.
    pub fn stop_token(self) -> CancellationToken {
        self.0.components.stopping.child_token()
    }

    /// The tenant of the token with this name, if the config has it.
    pub fn tenant_of(self, token: &str) -> Option<Tenant> {
        self.0.components.access.borrow().tenant(token)
    }

    /// The queues that the monitor counts. Those include queues that are gone, and still have dead letters.
    pub fn watched_queues(self, backend: &Backend) -> Vec<QueueName> {
        self.0.monitor.watched_queues(backend)
    }
}

/// The grant checks.
impl RequestContext {
    pub(super) fn may(&self, right: Right, backend: &Backend, target: Target) -> bool {
        self.token().may(right, backend.broker.name(), target)
    }

    /// Checks one grant, without charging the token's rate.
    pub(super) fn require(&self, right: Right, broker: &str, target: Target) -> Result<&Arc<Backend>> {
        let backend = self.components().backend(broker)?;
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

    pub(super) fn authorize_monitor(&self) -> Result<&Monitor> {
        let forbidden = || self.token().forbidden("read the status and the metrics; that takes monitor = true");
        (self.token().admin || self.token().monitor).then_some(&*self.0.gateway.monitor).ok_or_else(forbidden)
    }

    /// For what replicas tell each other, whoever their caller is.
    pub(super) fn authorize_replica(&self) -> Result<&Components> {
        self.0.forwarded.then_some(&**self.components()).ok_or_else(not_a_peer)
    }

    pub(super) fn authorize_admin(&self, action: &str) -> Result<&Components> {
        let forbidden = || self.token().forbidden(format_args!("{action}; that takes admin = true"));
        self.token().admin.then_some(&**self.components()).ok_or_else(forbidden)
    }
}

/// What needs no grant: the caller's own state, the limits, and the probes.
impl RequestContext {
    fn new(gateway: &Arc<Gateway>, token: Arc<Token>, info: RequestInfo, forwarded: bool) -> Self {
        Self(Arc::new(Inner { gateway: gateway.clone(), token, info, forwarded, group_turns: GroupTurns::default() }))
    }

    /// Authenticates a caller. On a `public` route, one that cannot be authenticated is admitted with no grants.
    pub fn admit(gateway: &Arc<Gateway>, info: RequestInfo, browser: &BrowserHeaders, public: bool) -> Result<Self> {
        let access = gateway.components.access.borrow();
        let token = access
            .identify(info.secret, browser)
            .or_else(|error| if public { Ok(access.unauthenticated()) } else { Err(error) })?;
        Ok(Self::new(gateway, token, info, false))
    }

    /// For reading the body of a signed request, which must come before its signature can be checked. It has no grants.
    pub fn unverified(gateway: &Arc<Gateway>, info: RequestInfo) -> Self {
        let token = gateway.components.access.borrow().unverified();
        Self::new(gateway, token, info, false)
    }

    /// For work that the gateway does by itself, with the grants that the token of this name has now. One that the config
    /// no longer has keeps its name, and has no grants.
    pub fn on_behalf_of(gateway: &Arc<Gateway>, token: &str) -> Self {
        let token = gateway.components.access.borrow().named_or_removed(token);
        let info = RequestInfo { secret: None, request_id: String::new(), peer: ([0, 0, 0, 0], 0).into(), trace: None };
        Self::new(gateway, token, info, false)
    }

    /// Authenticates a forwarded call. The caller gets the grants that its token has in this replica's config.
    pub fn admit_forwarded(
        gateway: &Arc<Gateway>,
        credentials: Option<CallCredentials>,
        binding: &ChannelBinding,
    ) -> Result<Self> {
        let Caller { token, request_id, address } =
            gateway.components.cluster.as_ref().ok_or_else(not_a_peer)?.admit(credentials, binding)?;
        let token = gateway.components.access.borrow().named(&token).cloned();
        let token = token.ok_or_else(|| Code::Unauthenticated.with("its config does not have the caller's token"))?;
        let info = RequestInfo { secret: None, request_id, peer: address, trace: None };
        Ok(Self::new(gateway, token, info, true))
    }

    pub(super) fn caller(&self) -> Caller {
        let RequestInfo { request_id, peer, .. } = &self.0.info;
        Caller { token: String::from(&*self.token().name), request_id: request_id.clone(), address: *peer }
    }

    fn components(&self) -> &Arc<Components> {
        &self.0.gateway.components
    }

    /// Whether another replica has forwarded the request. That one answers for the remote records.
    pub(super) fn is_forwarded(&self) -> bool {
        self.0.forwarded
    }

    /// `None` if the request may not be forwarded.
    pub(super) fn cluster(&self) -> Option<&Arc<Cluster>> {
        self.components().cluster.as_ref().filter(|_| !self.0.forwarded)
    }

    /// What the other replicas hold. `None` on a lone gateway.
    pub(super) fn holdings(&self) -> Option<&Holdings> {
        self.components().holdings.as_deref()
    }

    /// The replicas that this request may go to.
    pub(super) fn relay(&self) -> Relay {
        Relay::new(self.cluster(), || self.caller())
    }

    pub(super) fn charge_rate(&self, cost: usize) -> Result<()> {
        if self.0.forwarded { Ok(()) } else { self.token().charge_rate(cost) }
    }

    pub fn tenant(&self) -> Tenant {
        self.0.token.tenant
    }

    /// Returns when a reload removes the caller's secret or one of its grants. A stream must then end.
    pub async fn revoked(&self) -> Error {
        let mut access = self.components().access.subscribe();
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
        &self.components().limits
    }

    pub fn quotas(&self) -> &Quotas {
        &self.components().quotas
    }

    pub fn cloudevents(&self) -> CloudEvents {
        self.0.gateway.cloudevents
    }

    /// Fails if no broker has this name. An empty name means the default broker, or the only one.
    pub(super) fn broker_name(&self, name: &str) -> Result<&str> {
        Ok(self.components().backend(name)?.broker.name())
    }

    /// Why a schedule may not publish now, by the grants of its own token and not the caller's.
    pub(super) fn schedule_refusal(&self, broker: &str, known: &KnownSchedule) -> Option<Error> {
        Self::of_schedule(&self.0.gateway, known).accept_occurrence(broker, &known.schedule, Timestamp::now()).err()
    }

    pub(super) fn has_endpoint(&self, name: &str) -> bool {
        self.components().endpoints.borrow().contains_key(name)
    }

    pub(super) fn broker_names(&self) -> Vec<String> {
        self.components().backends.keys().cloned().collect()
    }

    /// What keeps the gateway from sending this message now, if it has yet to be sent. Only the status has the cause.
    pub fn broker_problem(&self, status: &Status) -> Option<&'static str> {
        if !matches!(status.state(), State::Pending | State::Parked | State::Overdue) {
            return None;
        }
        if status.is_remote() {
            return Some("the replica that has it does not answer");
        }
        let Ok(backend) = self.components().backend(&status.metadata.broker) else {
            return Some("its broker is no longer in the config");
        };
        match *backend.broker.publishing().borrow() {
            LinkState::Up => None,
            LinkState::Blocked => Some("a memory or disk alarm in the broker blocks publishing"),
            _ => Some("the broker is unavailable"),
        }
    }

    pub(super) fn gate(&self) -> &Gate {
        &self.components().gate
    }

    pub async fn until_draining(&self) {
        self.components().gate.closed().await;
    }

    pub(super) fn is_stopping(&self) -> bool {
        self.components().stopping.is_cancelled()
    }

    /// Publishes messages to a backend that a grant check returned. They are submitted at once, or take their turns in
    /// their groups at once. The future ends with their outcomes.
    pub(super) fn enqueue(
        &self,
        backend: &Arc<Backend>,
        messages: Vec<Candidate>,
        wait: bool,
        deadline: Instant,
    ) -> BoxFuture<'static, Vec<PublishOutcome>> {
        let components = self.components();
        let tenant = self.tenant();
        let is_placed =
            components.cluster.is_some() && messages.iter().any(|(message, _)| Placement::of(message).is_some());
        let Some(holdings) = components.holdings.as_ref().filter(|_| is_placed) else {
            return components.enqueue(backend, messages, tenant, wait, deadline).boxed();
        };
        let publish_here = {
            let (components, backend) = (components.clone(), backend.clone());
            move |messages| components.clone().publish_routed(backend.clone(), messages, tenant, wait, deadline)
        };
        if self.0.forwarded {
            return publish_here(messages).boxed();
        }
        let permit = self.charge_request_memory(messages.iter().map(|(message, _)| message));
        let router = KeyRouter {
            relay: self.relay(),
            holdings: holdings.clone(),
            broker: backend.broker.name().clone(),
            in_flight: components.quotas.in_flight.clone(),
            publish_here,
            tenant,
            wait,
            deadline,
        };
        router.outcomes(messages, &self.0.group_turns, permit).boxed()
    }

    /// The same, for messages that no other replica is publishing, so that their keys need no routing.
    pub(super) fn enqueue_here(
        &self,
        backend: &Backend,
        messages: Vec<Candidate>,
        wait: bool,
        deadline: Instant,
    ) -> BoxFuture<'static, Vec<PublishOutcome>> {
        self.components().enqueue(backend, messages, self.tenant(), wait, deadline).boxed()
    }

    /// Meters messages that wait before they get a permit of `limits.in_flight_size`, because their upload's permit may
    /// be released by then.
    pub(super) fn charge_request_memory<'a>(&self, messages: impl Iterator<Item = &'a Message>) -> Permit {
        self.quotas().memory.force_take(self.tenant(), messages.map(|message| message.weight() as u64).sum())
    }

    /// The readiness probe. Only an authenticated monitor is told why a broker is not ready.
    pub async fn ready(&self, broker: Option<&str>) -> Result<()> {
        let Token { admin, monitor, name, .. } = self.token();
        self.0.gateway.monitor.check_ready(broker, *admin || (*monitor && !name.is_empty())).await
    }

    /// Answers another replica's handshake, which the cluster's secret authenticates.
    pub async fn answer_hello(&self, hello: Option<Hello>, binding: &ChannelBinding) -> Result<HelloReply> {
        self.cluster().ok_or_else(not_a_peer)?.answer_hello(hello, binding, self.0.gateway.is_draining()).await
    }
}

fn verb(right: Right) -> &'static str {
    match right {
        Right::Publish => "publish to",
        Right::Consume => "consume from",
        Right::Push => "push to",
        other => other.name(),
    }
}
