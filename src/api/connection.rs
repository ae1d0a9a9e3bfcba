//! Tracks a connection's activity, so that the listener can close one that is stuck or idle.

use std::{
    collections::BTreeSet,
    io,
    net::SocketAddr,
    sync::{Arc, OnceLock},
};

use parking_lot::Mutex;
use tokio::time::Instant;

use super::upload::charge;
use crate::{
    cluster::ChannelBinding,
    config::Limits,
    error::Error,
    gateway::Gateway,
    quota::{Permit, Quota, Tenant},
};

/// A request head up to this size is not metered, because `limits.connections` already bounds the total.
const FREE_HEAD_BYTES: usize = 32 << 10;

pub struct Connection {
    pub peer: SocketAddr,
    /// Set if it was accepted beyond `limits.connections`. Every request but a probe then gets this error.
    pub refusal: Option<Error>,
    /// Set once TLS is up.
    pub channel_binding: OnceLock<ChannelBinding>,
    memory: Quota,
    state: Mutex<State>,
}

struct State {
    requests: usize,
    idle_since: Instant,
    /// Whether it has carried an authenticated request. Until then it may be idle only for `limits.silence`.
    authenticated: bool,
    /// Whether it is HTTP/2, which has traffic between requests and limits the size of headers itself.
    multiplexed: Option<bool>,
    /// When the wait for the next request head began, and how many of its bytes have come.
    head: Option<(Instant, usize)>,
    /// Held until the connection closes, because hyper never shrinks a buffer that grew for a large head.
    large_head: Permit,
    unread: BTreeSet<(Instant, u64)>,
    serial: u64,
}

#[derive(Debug, PartialEq)]
pub enum Health {
    Fine,
    Idle,
    Stuck(&'static str),
}

/// A request in progress.
pub struct ActiveRequest(Arc<Connection>);

/// Part of a response that the client has not read yet.
pub struct UnreadResponse(Arc<Connection>, (Instant, u64));

impl Connection {
    pub fn new(gateway: &Gateway, peer: SocketAddr, refusal: Option<Error>) -> Arc<Self> {
        let (now, memory) = (Instant::now(), gateway.quotas().memory.clone());
        let state = State {
            requests: 0,
            idle_since: now,
            authenticated: false,
            multiplexed: None,
            head: Some((now, 0)),
            large_head: memory.empty_permit(Tenant::LARGE_HEADS),
            unread: BTreeSet::new(),
            serial: 0,
        };
        Arc::new(Self { peer, refusal, channel_binding: OnceLock::new(), memory, state: Mutex::new(state) })
    }

    /// Records bytes read from the client. An error closes the connection.
    pub fn received(&self, bytes: &[u8]) -> io::Result<()> {
        let state = &mut *self.state.lock();
        if bytes.is_empty()
            || state.requests > 0
            || *state.multiplexed.get_or_insert(bytes.starts_with(b"PRI * HTTP/2.0"))
        {
            return Ok(());
        }
        let (_, size) = state.head.get_or_insert_with(|| (Instant::now(), 0));
        *size += bytes.len();
        match size.saturating_sub(FREE_HEAD_BYTES + state.large_head.amount() as usize) {
            0 => Ok(()),
            more => charge(&self.memory, &mut state.large_head, more).map_err(io::Error::other),
        }
    }

    pub fn health(&self, limits: &Limits) -> Health {
        let state = self.state.lock();
        let idle = if state.authenticated { limits.idle } else { limits.idle.min(limits.silence) };
        let no_head = state.head.is_some_and(|(since, _)| since.elapsed() >= limits.silence);
        if state.unread.first().is_some_and(|(since, _)| since.elapsed() >= limits.transfer) {
            Health::Stuck("an answer was not read within limits.transfer")
        } else if no_head && state.multiplexed != Some(true) {
            Health::Stuck("a request's headers did not come within limits.silence")
        } else if no_head || (state.requests == 0 && state.unread.is_empty() && state.idle_since.elapsed() >= idle) {
            Health::Idle
        } else {
            Health::Fine
        }
    }

    pub(super) fn mark_authenticated(&self) {
        self.state.lock().authenticated = true;
    }

    /// Whether it holds an overflow slot or a large buffer, which only closing it frees.
    pub(super) fn should_close(&self) -> bool {
        self.refusal.is_some() || self.state.lock().large_head.amount() > 0
    }

    pub(super) fn begin(self: &Arc<Self>) -> ActiveRequest {
        let mut state = self.state.lock();
        (state.requests, state.head) = (state.requests + 1, None);
        ActiveRequest(self.clone())
    }
}

impl ActiveRequest {
    pub fn binding(&self) -> ChannelBinding {
        self.0.channel_binding.get().copied().unwrap_or_default()
    }

    pub fn unread(&self) -> UnreadResponse {
        let mut state = self.0.state.lock();
        state.serial += 1;
        let key = (Instant::now(), state.serial);
        state.unread.insert(key);
        UnreadResponse(self.0.clone(), key)
    }
}

impl Drop for ActiveRequest {
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        (state.requests, state.idle_since) = (state.requests - 1, Instant::now());
    }
}

impl Drop for UnreadResponse {
    fn drop(&mut self) {
        self.0.state.lock().unread.remove(&self.1);
    }
}
