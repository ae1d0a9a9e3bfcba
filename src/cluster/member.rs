//! One peer: its address, its connections, and the result of its last probe.

use std::{fmt, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::time::{Instant, timeout_at};

use super::{
    Call, CallError, Identity, SETTLED_AFTER,
    session::Session,
    wire::{self, Caller, HelloReply, Lane, PROTOCOL},
};
use crate::{
    error::{Code, Error, Result},
    message::MessageId,
};

/// A peer that does not answer may only be slow, or be starting again, so it keeps its keys for this long.
const FAILOVER_AFTER: Duration = Duration::from_secs(10);
/// A gap this long between two successful probes means that this replica itself was stalled.
const STALL_GAP: Duration = Duration::from_secs(5);

/// With the default heartbeat.
const BROKER_GIVES_UP_AFTER: Duration = Duration::from_secs(30);

pub struct Peer {
    pub address: String,
    own: Arc<Identity>,
    sessions: [Mutex<Option<Session>>; 3],
    connecting: [tokio::sync::Mutex<()>; 3],
    state: Mutex<PeerState>,
}

struct PeerState {
    reply: Option<HelloReply>,
    failure: Option<CallError>,
    /// The time of the last hello reply, or else of the address's discovery.
    heard_at: Instant,
    stable_since: Instant,
}

#[derive(Clone, serde::Serialize, serde::Deserialize, schemars::JsonSchema)]
pub struct PeerStatus {
    /// Not known before it has answered.
    pub node: Option<String>,
    pub address: String,
    /// `up`, `draining`, `silent` or `unreachable`.
    pub state: String,
    pub problem: Option<String>,
    pub version: Option<String>,
}

impl fmt::Display for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.node() {
            Some(node) => write!(f, "replica {node:?}"),
            None => f.write_str("an unnamed replica"),
        }
    }
}

impl Peer {
    pub(super) fn new(address: String, own: Arc<Identity>) -> Self {
        let state = PeerState { reply: None, failure: None, heard_at: Instant::now(), stable_since: Instant::now() };
        Self { address, own, sessions: Default::default(), connecting: Default::default(), state: Mutex::new(state) }
    }

    pub fn node(&self) -> Option<String> {
        self.state.lock().reply.as_ref().map(|reply| reply.node.clone())
    }

    pub fn journal(&self) -> Option<MessageId> {
        self.state.lock().reply.as_ref()?.journal
    }

    /// Whether it takes new work.
    pub fn is_serving(&self) -> bool {
        self.is_answering() && !self.last_reply_has(|reply| reply.draining)
    }

    /// Whether it has answered so lately that it may be back at any moment.
    pub fn was_heard_lately(&self) -> bool {
        let state = self.state.lock();
        state.reply.is_some() && state.heard_at.elapsed() < FAILOVER_AFTER
    }

    /// Whether it has fallen silent so lately that the broker may still keep its connections, and what it had fetched.
    pub fn may_hold_deliveries(&self) -> bool {
        let state = self.state.lock();
        let is_gone = matches!(state.failure, Some(CallError::Unreachable(_)));
        state.reply.is_some() && !is_gone && state.heard_at.elapsed() < BROKER_GIVES_UP_AFTER
    }

    pub fn is_answering(&self) -> bool {
        let state = self.state.lock();
        state.reply.is_some() && state.failure.is_none()
    }

    fn last_reply_has(&self, what: impl FnOnce(&HelloReply) -> bool) -> bool {
        self.state.lock().reply.as_ref().is_some_and(what)
    }

    pub(super) fn has_boot(&self, boot: u64) -> bool {
        self.last_reply_has(|reply| reply.boot == boot)
    }

    pub(super) fn is_this_replica(&self) -> bool {
        self.has_boot(self.own.boot)
    }

    pub(super) fn knows_this_replica(&self) -> bool {
        self.last_reply_has(|reply| reply.knows_caller)
    }

    /// Whether, by its last hello reply, it may have a key that another replica owns and has not heard of.
    pub(super) fn may_hold_fallback_keys(&self) -> bool {
        self.last_reply_has(|reply| reply.stable_for < SETTLED_AFTER)
    }

    /// How long it has been responsive, not draining, and not acting as a fallback.
    pub(super) fn stable_for(&self) -> Duration {
        let state = self.state.lock();
        let recent = state.reply.as_ref().filter(|_| state.failure.is_none() && state.heard_at.elapsed() < STALL_GAP);
        recent.map_or(Duration::ZERO, |reply| reply.stable_for.min(state.stable_since.elapsed()))
    }

    pub fn status(&self) -> PeerStatus {
        let PeerState { reply, failure, .. } = &*self.state.lock();
        PeerStatus {
            node: reply.as_ref().map(|it| it.node.clone()),
            address: self.address.clone(),
            state: match (failure, reply) {
                (Some(CallError::Unreachable(_)), _) | (None, None) => "unreachable",
                (Some(_), _) => "silent",
                (None, Some(HelloReply { draining: true, .. })) => "draining",
                (None, Some(_)) => "up",
            }
            .into(),
            problem: failure.as_ref().map(CallError::to_string),
            version: reply.as_ref().map(|it| it.version.clone()),
        }
    }

    /// The error for a failed call that is safe to repeat.
    pub fn unavailable(&self, error: &CallError) -> Error {
        Code::PeerUnavailable.with(format!("this needs {self}, which is unavailable: {error}; try again shortly"))
    }

    /// The inner result is the peer's answer.
    pub async fn call<C: Call>(&self, caller: Caller, call: &C) -> Result<Result<C::Reply>, CallError> {
        let (lane, deadline) = (C::LANE, Instant::now() + call.timeout());
        let connection = if lane == Lane::Change { Lane::Control } else { lane };
        let session = timeout_at(deadline, self.session(connection)).await;
        let session = session.unwrap_or_else(|_| Err(CallError::Unresponsive("it does not answer".into())))?;
        let answer = timeout_at(deadline, session.call(lane, caller, call.encode())).await;
        let answer = answer.unwrap_or_else(|_| Err(CallError::OutcomeUnknown("it did not answer in time".into())))?;
        wire::decode(&answer).ok_or_else(|| CallError::OutcomeUnknown("its answer cannot be read".into()))
    }

    /// Returns an open session. Only probes reconnect to a failing peer, so that no request waits for a timeout.
    async fn session(&self, lane: Lane) -> Result<Session, CallError> {
        let known = || self.open_session(lane).map(Ok).or_else(|| self.failure().map(Err));
        if let Some(known) = known() {
            return known;
        }
        let _turn = self.connecting[lane as usize].lock().await;
        match known() {
            Some(known) => known,
            None => self.connect(lane, false).await.map_err(|error| self.failure().unwrap_or(error)),
        }
    }

    fn open_session(&self, lane: Lane) -> Option<Session> {
        let current =
            |session: &Session| session.is_open() && Arc::ptr_eq(&session.settings, &self.own.settings.read());
        self.sessions[lane as usize].lock().clone().filter(current)
    }

    fn failure(&self) -> Option<CallError> {
        let state = self.state.lock();
        let error = state.failure.clone()?;
        Some(if state.heard_at.elapsed() >= FAILOVER_AFTER { CallError::Unreachable(error.to_string()) } else { error })
    }

    async fn connect(&self, lane: Lane, first: bool) -> Result<Session, CallError> {
        let settings = self.own.settings.read().clone();
        let own_uptime = self.own.started_at.elapsed();
        let opened = Session::open(&self.address, settings, self.own.boot, first).await.and_then(|(session, reply)| {
            self.check_protocol(&reply, own_uptime)?;
            if reply.node == *self.own.node && reply.boot != self.own.boot {
                return Err(CallError::Unreachable("it has the same cluster.node as this replica".into()));
            }
            Ok((session, reply))
        });
        self.note(opened.as_ref().map(|(_, reply)| reply));
        let session = opened.map(|(session, _)| session);
        *self.sessions[lane as usize].lock() = session.clone().ok();
        session
    }

    /// Of two replicas with different protocols, the later one gives way. A rolling upgrade then ends with its first replica.
    /// `own_uptime` is from before the hello, so that two which started together both give way.
    fn check_protocol(
        &self,
        HelloReply { protocol, uptime, node, .. }: &HelloReply,
        own_uptime: Duration,
    ) -> Result<(), CallError> {
        if *protocol == PROTOCOL {
            return Ok(());
        }
        let difference = format!("has protocol number {protocol}, and this gateway has {PROTOCOL}");
        if uptime.is_none_or(|uptime| uptime > own_uptime) {
            let remedy = "stop every gateway on the vhost, and then start only those of one release";
            self.own.conflict.send_replace(Some(format!("replica {node:?} {difference}; {remedy}")));
        }
        Err(CallError::Unreachable(format!("it {difference}")))
    }

    pub(super) async fn probe(&self, first: bool) {
        let _turn = self.connecting[Lane::Control as usize].lock().await;
        if let Some(session) = self.open_session(Lane::Control) {
            match session.hello(first).await {
                // The connection is lost. Only a new one shows whether the peer is gone.
                Err(CallError::Unreachable(_)) => {}
                result => return self.note(result.as_ref()),
            }
        }
        let _ = self.connect(Lane::Control, first).await;
    }

    fn note(&self, result: Result<&HelloReply, &CallError>) {
        let (mut state, now, address) = (self.state.lock(), Instant::now(), &self.address);
        match result {
            Err(error) => {
                if state.failure.replace(error.clone()).is_none() {
                    let node = state.reply.as_ref().map(|it| it.node.as_str());
                    tracing::warn!(node, address, cause = %error, "a replica is unavailable");
                }
            }
            Ok(reply) => {
                let same = state.reply.replace(reply.clone()).is_some_and(|before| before.boot == reply.boot);
                let back = state.failure.take().is_some() || !same;
                if back && reply.boot != self.own.boot {
                    tracing::info!(node = reply.node, address, "a replica is up");
                }
                if back || reply.draining || now - state.heard_at >= STALL_GAP {
                    state.stable_since = now;
                }
                state.heard_at = now;
            }
        }
    }
}
